//! Delivers mail events to an application's webhook: signed, at least once, and unordered. The
//! sender reads only its own backlog, so an unavailable endpoint does not delay mail.

pub mod backlog;
pub mod payload;
mod sender;
mod signature;

pub use sender::WebhookSender;
