//! The messages and SMTP exchanges that a mock provider has recorded.

use std::time::Instant;

use super::script::{MockSession, MockStage};

#[derive(Clone, Debug, Default)]
pub struct ProviderRecording {
    pub connection_count: usize,
    pub accepted_count: usize,
    /// The number of SMTP replies with code 452, plus the API requests that exceeded a quota.
    pub throttled_count: usize,
    pub messages: Vec<RecordedMessage>,
    pub exchanges: Vec<RecordedExchange>,
}

/// A message that the mock provider accepted.
#[derive(Clone, Debug)]
pub struct RecordedMessage {
    pub received_at: Instant,
    pub username: Option<String>,
    pub sender: String,
    pub recipients: Vec<String>,
    pub content: Vec<u8>,
}

/// One SMTP stage and its reply. `reply` is empty for [`crate::MockAction::Disconnect`].
#[derive(Clone, Debug)]
pub struct RecordedExchange {
    pub replied_at: Instant,
    pub stage: MockStage,
    pub session: MockSession,
    pub reply: String,
}
