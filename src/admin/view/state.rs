//! The state that users see for a message or a recipient.

use serde::{Deserialize, Serialize};

use crate::events::record::HistoryState;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[cfg_attr(test, derive(strum::VariantArray))]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum MessageState {
    /// A submission is in flight. Only a message from the queue has this state.
    Sending,
    Queued,
    Deferred,
    Scheduled,
    Held,
    Delivered,
    Failed,
    Expired,
    Deleted,
    Damaged,
    Aliased,
    Redirected,
}

impl From<HistoryState> for MessageState {
    fn from(state: HistoryState) -> MessageState {
        match state {
            HistoryState::Queued => MessageState::Queued,
            HistoryState::Deferred => MessageState::Deferred,
            HistoryState::Scheduled => MessageState::Scheduled,
            HistoryState::Held => MessageState::Held,
            HistoryState::Delivered => MessageState::Delivered,
            HistoryState::Failed => MessageState::Failed,
            HistoryState::Expired => MessageState::Expired,
            HistoryState::Deleted => MessageState::Deleted,
            HistoryState::Damaged => MessageState::Damaged,
            HistoryState::Aliased => MessageState::Aliased,
            HistoryState::Redirected => MessageState::Redirected,
        }
    }
}
