//! The states that `--failed`, `--held` and the like, and the console's lists, select messages by.

use scheduler::QueueStatus;
use serde::{Deserialize, Serialize};

use crate::admin::view::{MessageState, MessageView};

/// A message can match several filters: a deferred message is also queued. The variants are in the
/// order of the console's navigation.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::VariantArray)]
#[serde(rename_all = "lowercase")]
pub enum StateFilter {
    Queued,
    Deferred,
    Scheduled,
    Held,
    Failed,
}

impl StateFilter {
    /// Returns whether a message in the queue matches, by the same rules as the status counts.
    pub fn matches_queue_status(self, queue_status: QueueStatus) -> bool {
        match self {
            StateFilter::Queued => queue_status.is_queued(),
            StateFilter::Deferred => queue_status.is_deferred(),
            StateFilter::Scheduled => queue_status.is_scheduled && queue_status.is_live(),
            StateFilter::Held => queue_status.is_held,
            StateFilter::Failed => queue_status.has_failed,
        }
    }

    /// Returns whether any recipient of `view`, a message from the history, matches.
    pub fn matches_history_view(self, view: &MessageView) -> bool {
        use MessageState::*;
        view.has_recipient_in_state(match self {
            StateFilter::Queued => &[Queued, Deferred],
            StateFilter::Deferred => &[Deferred],
            StateFilter::Scheduled => &[Scheduled],
            StateFilter::Held => &[Held],
            StateFilter::Failed => &[Failed, Expired, Damaged],
        })
    }
}
