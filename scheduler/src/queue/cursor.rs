//! The scan position of one subflow.

use std::sync::Arc;

use super::fair_queue::QueuePosition;
use super::flow_classifier::FairnessKey;
use crate::message::Message;
use crate::time::MonotonicTime;

pub struct SubflowCursor {
    pub fairness_key: FairnessKey,
    /// `next_index..=last_index` is the range that remains to be scanned.
    pub next_index: u32,
    pub last_index: u32,
    /// The subflow's size is measured from this index.
    pub first_index: u32,
    /// The position in the fair queue. `None` once the scan is complete.
    pub position: Option<QueuePosition>,
    pub suspended_until: Option<MonotonicTime>,
    pub head: HeadState,
    pub skipped: Option<SkippedRange>,
}

/// The load state of the message at `next_index`.
pub enum HeadState {
    NotLoaded,
    Fetching,
    /// Loaded, but not yet returned by `Backlog::poll_head` for recipient resolution.
    Unresolved(Arc<Message>),
    Resolved(Arc<Message>),
}

/// The skipped messages of a subflow: their first index, their earliest due time, and the earliest
/// time that the rescan delay allows.
#[derive(Clone, Copy)]
pub struct SkippedRange {
    pub first_index: u32,
    pub earliest_due_at: MonotonicTime,
    pub rescan_not_before: MonotonicTime,
    /// Why the last of them that was due was skipped, if any was due.
    pub block_reason: Option<BlockReason>,
}

/// Why a message that is due was skipped.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BlockReason {
    /// Each of its recipients has reached a `[recipients]` limit.
    RecipientLimit,
    /// A long limit has only its reserve left, which the message may not use.
    QuotaReserve,
    /// The upstream has refused the message or its sender.
    Refusal,
}

impl SkippedRange {
    pub fn compute_rescan_time(self) -> MonotonicTime {
        self.earliest_due_at.max(self.rescan_not_before)
    }
}

impl SubflowCursor {
    pub fn is_backlog(&self, bulk_threshold: u32) -> bool {
        self.last_index.saturating_sub(self.first_index) >= bulk_threshold
    }

    pub fn rewind_to_index(&mut self, index: u32) {
        if index <= self.next_index {
            self.next_index = index;
            self.head = HeadState::NotLoaded;
        }
    }
}
