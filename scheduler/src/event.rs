//! The scheduler's input events.

use std::sync::Arc;

use crate::action::FetchRequest;
use crate::config::SchedulerConfig;
use crate::dispatch::{CommitRequest, SubmissionOutcome};
use crate::ids::SubmissionId;
use crate::message::{Message, MessageEdit};
use crate::saved::SavedBatch;
use crate::time::MonotonicTime;

/// An input to `Scheduler::handle_events`.
pub enum SchedulerEvent {
    /// A new configuration may change routes, so the scheduler discards its backlog. Send `Queued`
    /// for each flow's first live message immediately, and `Scanned` for every live message eventually.
    Configure(Box<SchedulerConfig>),
    /// A live message is in the spool, and its flow extends at least to `last_index`.
    Queued {
        message: Arc<Message>,
        last_index: u32,
    },
    /// A live message, read from the spool after all earlier actions were executed.
    Scanned(Arc<Message>),
    /// A batch saved before a restart, with its members that are still in the spool.
    Restored(SavedBatch, Vec<Message>),
    Fetched(FetchResponse),
    /// A worker requests permission to commit.
    CommitRequested(SubmissionId, CommitRequest),
    /// A worker has received no reply for another `STALL_TIMEOUT`.
    Stalled(SubmissionId),
    Completed(SubmissionId, SubmissionOutcome),
    /// `actor` edits a message. `message` is its current state in the spool.
    Edit {
        edit: MessageEdit,
        actor: Arc<str>,
        message: Arc<Message>,
    },
    SetPaused(bool),
    /// Reset the backoff of all upstreams and batches. Retry-After deadlines still apply.
    FlushDeferred,
    /// Like `FlushDeferred`, and also clear the upstreams' Retry-After deadlines.
    ClearRetryAfter,
    /// The state of a shared limiter has changed.
    LimiterChanged,
    /// Stop sending.
    Stop,
}

/// The response to `SchedulerAction::Fetch`.
pub struct FetchResponse {
    pub request: FetchRequest,
    /// The live messages that were skipped because they are not due.
    pub not_due: Option<NotDueSummary>,
    pub result: FetchResult,
}

pub struct NotDueSummary {
    pub message_count: u32,
    pub earliest_due_at: MonotonicTime,
}

pub enum FetchResult {
    Message(Arc<Message>),
    /// The scan stopped early to yield to other work. It continues from this index.
    ContinueFrom(u32),
    NotFound,
}
