//! Mail events: the single source for the log, the history, the webhook and the metrics.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::lane::Lane;
use super::model::Message;
use crate::dispatch::RefusalClass;
use crate::ids::{RecipientId, SenderId, UpstreamId};
use crate::time::MonotonicTime;

#[derive(Clone, Debug)]
pub struct MailEvent {
    pub occurred_at: MonotonicTime,
    /// The message's state after the event.
    pub message: Arc<Message>,
    /// The `[[sender]]` that the message belongs to, if any.
    pub sender: Option<SenderId>,
    /// The affected recipients. Empty if the event applies to the whole message.
    pub recipients: Vec<RecipientId>,
    pub kind: MailEventKind,
}

#[derive(Clone, Debug, PartialEq)]
pub enum MailEventKind {
    /// The message is durably stored in the spool.
    Accepted,
    Sent {
        upstream: UpstreamId,
        reply: String,
    },
    /// The message keeps its queue position, and the refusal does not count as a deferral.
    Requeued {
        upstream: UpstreamId,
        class: RefusalClass,
        reply: String,
    },
    Deferred {
        upstream: UpstreamId,
        reply: String,
        until: MonotonicTime,
    },
    /// `upstream` is `None` if the relay itself failed the recipients.
    Failed {
        upstream: Option<UpstreamId>,
        reply: String,
    },
    /// The message expired, and is kept as failed.
    Expired,
    /// The recipients were aliased or redirected, and their replacements were added to the message.
    Replaced,
    /// The content is corrupt on disk. The message was quarantined and removed from the queue.
    Corrupt,
    /// `actor` identifies the operator, such as `root` or `ops (console)`.
    Edited {
        edit: MessageEdit,
        actor: Arc<str>,
    },
}

/// An operator's action on a message.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum MessageEdit {
    /// Retry deferred recipients now.
    #[serde(rename = "Hasten")]
    FlushDeferred,
    /// Retry deferred and failed recipients now, unless the message has expired.
    Retry,
    /// Like `Retry`, even if the message has expired.
    RetryExpired,
    Hold,
    /// Release a held or scheduled message.
    Release,
    Delete,
    /// Move the message to this lane, unless it has expired.
    SetLane(Lane),
}

impl MessageEdit {
    pub fn as_past_tense(self) -> &'static str {
        match self {
            MessageEdit::FlushDeferred | MessageEdit::Retry | MessageEdit::RetryExpired => {
                "retried"
            }
            MessageEdit::Hold => "held",
            MessageEdit::Release => "released",
            MessageEdit::Delete => "deleted",
            MessageEdit::SetLane(_) => "moved",
        }
    }
}
