//! The scheduler state that is persisted across restarts, other than the messages.

use std::collections::HashMap;

use crate::ids::{BatchKey, MessageId, RecipientId, SenderId, UpstreamId};
use crate::rate_limit::{Channel, Usage};
use crate::time::MonotonicTime;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct SavedState {
    pub is_paused: bool,
    pub usage: HashMap<BudgetOwner, Usage>,
    pub faults: HashMap<(UpstreamId, Channel), UpstreamFault>,
    pub batches: Vec<SavedBatch>,
}

/// One change to the [`SavedState`].
#[derive(Clone, Debug, PartialEq)]
pub enum StateChange {
    Paused(bool),
    /// Replaces the owner's whole usage.
    UsageReplaced(BudgetOwner, Usage),
    /// Replaces the reserved cost, and each stored record that has the same [bucket
    /// index](crate::rate_limit::UsageRecord::compute_bucket_index) as one of these records.
    UsageUpdated(BudgetOwner, Usage),
    Fault(UpstreamId, Channel, Option<UpstreamFault>),
    Batch(SavedBatch),
    BatchResolved(BatchKey),
}

/// The upstream or sender that a rate limiter belongs to.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum BudgetOwner {
    Upstream(UpstreamId),
    Sender(SenderId),
}

/// Why an upstream's circuit is open. The fault lasts until the upstream accepts messages again.
#[derive(Clone, Debug, PartialEq)]
pub struct UpstreamFault {
    pub kind: UpstreamFaultKind,
    pub reason: String,
    /// When the throttle began or, for other kinds, when the failures began.
    pub since: MonotonicTime,
    /// The end of the delay that the provider requested.
    pub retry_after_deadline: MonotonicTime,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UpstreamFaultKind {
    Throttled,
    Unreachable,
    Refused,
}

/// A batch that the provider may have accepted. It is replayed unchanged until the result is known.
#[derive(Clone, Debug, PartialEq)]
pub struct SavedBatch {
    pub key: BatchKey,
    pub upstream: UpstreamId,
    pub members: Vec<(MessageId, Vec<RecipientId>)>,
    pub first_sent_at: MonotonicTime,
    /// The reply for each member of an accepted batch, kept until every member's delivery is
    /// recorded.
    pub accepted_replies: Option<Vec<String>>,
}
