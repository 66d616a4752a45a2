//! A message from the queue or the history, as shown by the commands and the console.
//!
//! The field names and their order define the JSON of the commands and of the control socket.

mod history;
mod queue;
mod state;
#[cfg(test)]
mod tests;

use jiff::Timestamp;
use scheduler::Lane;
use serde::{Deserialize, Serialize};

use crate::events::record::HistoryEventKind;
pub use state::MessageState;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MessageView {
    pub id: String,
    pub state: MessageState,
    pub lane: Lane,
    /// In whole seconds for a message from the queue, and in milliseconds for one from the history.
    pub received: Timestamp,
    /// `None` for a message from the history.
    #[serde(flatten)]
    pub timing: Option<QueueTiming>,
    pub size: u64,
    pub login: Option<String>,
    /// The name of the matching `[[sender]]`.
    pub sender_name: Option<String>,
    /// The envelope sender.
    pub sender: String,
    pub from: String,
    pub subject: String,
    pub message_id: String,
    pub recipients: Vec<RecipientView>,
    /// Empty for a message from the queue. A message in the history has at least one event.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub events: Vec<EventView>,
}

/// The times of a message in the queue, relative to when its view was built.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct QueueTiming {
    pub age_seconds: u64,
    /// Seconds until a deferred or scheduled message is due.
    pub retry_in_seconds: Option<u64>,
    /// Estimated seconds until the message is sent. Computed only for short lists.
    pub eta_seconds: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RecipientView {
    pub address: String,
    pub state: MessageState,
    /// The provider's last reply, or the relay's own failure reason.
    pub reply: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EventView {
    pub at: Timestamp,
    pub event: HistoryEventKind,
    pub recipients: Vec<String>,
    pub upstream: Option<String>,
    pub reply: Option<String>,
    /// The end of a deferral, or the scheduled send time.
    pub until: Option<Timestamp>,
    /// The new lane of a `moved` event.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lane: Option<Lane>,
    /// The user who made an edit.
    pub by: Option<String>,
    /// The number of consecutive requeues merged into this event. The other fields describe the
    /// last one.
    pub times: u32,
}

impl MessageView {
    /// Returns whether any recipient is in one of `states`.
    pub fn has_recipient_in_state(&self, states: &[MessageState]) -> bool {
        let mut recipients = self.recipients.iter();
        recipients.any(|recipient| states.contains(&recipient.state))
    }

    pub fn get_retry_in_seconds(&self) -> Option<u64> {
        self.timing?.retry_in_seconds
    }

    pub fn get_eta_seconds(&self) -> Option<u64> {
        self.timing?.eta_seconds
    }
}
