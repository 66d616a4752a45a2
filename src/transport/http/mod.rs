//! Submits mail through providers' HTTP APIs.
//!
//! The request body is encoded completely before anything is sent. Encoding is deterministic, so a
//! retry with the same idempotency key is safe. Only the envelope recipients receive the message. A
//! response that is not in the provider's format never fails a message permanently, except for HTTP
//! 413.

pub(super) mod api;
mod api_client;
mod auth;
mod aws;
mod body;
mod encoder;
mod exchange;
pub(super) mod fields;
pub(super) mod recipients;
mod refusal;
pub(super) mod reported_quota;
mod reqsign_context;
pub(super) mod response;
pub(super) mod response_classifier;
mod transport;

pub(super) use api_client::ApiClient;
pub(super) use transport::create_transports;
