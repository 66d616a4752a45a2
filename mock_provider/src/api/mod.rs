//! Mock HTTP APIs of providers, on loopback. Each is attached to an SMTP
//! [`MockProvider`](crate::MockProvider): it uses that provider's password as its API key, and
//! shares its quota and its recording.

mod http_message;
mod json;
mod server;
mod state;

pub use http_message::{MockApiAction, MockApiRequest, MockApiResponse};
pub use json::{BIRD_API, RESEND_API};
pub use server::MockApi;
pub use state::{MockApiDefinition, MockApiState, MockQuotaStatus};
