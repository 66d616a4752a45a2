//! The scheduler's output: the actions that the driver executes.

use std::sync::Arc;

use fastrand::Rng;

use crate::dispatch::Submission;
use crate::ids::{BatchKey, MessageId, RecipientId, SubmissionId, UpstreamId};
use crate::message::{DsnSuppression, MailEvent, Message};
use crate::queue::SubflowId;
use crate::rate_limit::Channel;
use crate::saved::{StateChange, UpstreamFault};
use crate::time::MonotonicTime;

/// An effect that the driver must execute. Actions are executed, and persisted, in order.
#[derive(Debug)]
pub enum SchedulerAction {
    /// Read a message. Respond with `SchedulerEvent::Fetched`, after the other actions and before
    /// any other event.
    Fetch(FetchRequest),
    /// Start a worker for `submission`. If `needs_sync`, all earlier writes must be synced before
    /// the submission commits.
    Submit {
        submission: Submission,
        needs_sync: bool,
    },
    /// Let the worker send its final dot or HTTP request. If `needs_sync`, sync earlier writes
    /// first.
    Commit {
        id: SubmissionId,
        needs_sync: bool,
    },
    /// Cancel the worker unless it has committed. It still reports an outcome.
    Withdraw(SubmissionId),
    /// Persist `message`. Of its recipients, only `changed_recipients` differ from the stored ones.
    Store {
        message: Arc<Message>,
        changed_recipients: Vec<RecipientId>,
    },
    Remove(MessageId),
    /// Keep the message's corrupt content for an operator, and remove the message from the queue.
    Quarantine(MessageId),
    Save(StateChange),
    /// Queue a DSN for the unreported failures of `message`. It also summarizes
    /// `other_message_count` failed messages of the same sender, which get no DSN of their own.
    Bounce {
        message: Arc<Message>,
        other_message_count: u64,
    },
    /// Send `SchedulerEvent::Scanned` for every live message, in due course.
    ScanQueue,
    Report(MailEvent),
    Log(LogEvent),
}

/// Requests the first live and due message in `first_id..=last_id`.
#[derive(Clone, Debug)]
pub struct FetchRequest {
    pub(crate) subflow: SubflowId,
    pub first_id: MessageId,
    pub last_id: MessageId,
}

/// A condition that the driver writes to the log.
#[derive(Debug)]
pub enum LogEvent {
    FaultChanged(UpstreamId, Channel, Option<UpstreamFault>),
    BounceSuppressed(MessageId, DsnSuppression),
    Unreadable(MessageId, String),
    /// An unconfirmed batch cannot be replayed with `key`, so its messages may be delivered twice.
    PossibleDuplicates {
        key: BatchKey,
        message_count: usize,
        reason: BatchInvalidation,
    },
}

/// Why a batch cannot be sent again with the same members and idempotency key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BatchInvalidation {
    #[error("one of its messages can no longer be batched")]
    MessageUnbatchable,
    #[error("it draws only server errors while other batches are accepted")]
    RepeatedServerErrors,
    #[error("its upstream no longer sends batches")]
    BatchingDisabled,
    #[error("its idempotency key has expired at the provider")]
    KeyExpired,
    #[error("it was held until its idempotency key expired")]
    HeldBeyondKeyLifetime,
    #[error("its messages were held, deleted or have expired")]
    MessagesWithdrawn,
}

/// The state of one `Scheduler::handle_events` call: the current time and the actions so far.
pub(crate) struct SchedulerContext<'a> {
    pub now: MonotonicTime,
    pub rng: &'a mut Rng,
    actions: Vec<SchedulerAction>,
    /// When the scheduler must run again if no event arrives earlier.
    wake_at: MonotonicTime,
}

impl<'a> SchedulerContext<'a> {
    pub fn new(now: MonotonicTime, rng: &'a mut Rng) -> SchedulerContext<'a> {
        SchedulerContext {
            now,
            rng,
            actions: Vec::new(),
            wake_at: MonotonicTime::NEVER,
        }
    }

    pub fn wake_at(&self) -> MonotonicTime {
        self.wake_at
    }

    pub fn into_actions(self) -> Vec<SchedulerAction> {
        self.actions
    }

    pub fn push_action(&mut self, action: SchedulerAction) {
        self.actions.push(action);
    }

    /// Ensures that the scheduler runs again no later than `deadline`.
    pub fn schedule_wakeup(&mut self, deadline: MonotonicTime) {
        self.wake_at = self.wake_at.min(deadline);
    }
}
