//! The state of one upstream: its rate limiter, circuit breakers and connection limit.

mod channel_state;
mod circuit_breaker;
mod connection_limit;
mod evidence;
mod sender_circuits;
mod state;

pub(crate) use circuit_breaker::SubmissionAttempt;
pub(crate) use state::{CircuitAdmission, RefusalReport, UpstreamState};
