//! The requests that other threads send to the driver, and their replies.

use std::sync::Arc;
use std::time::Duration;

use scheduler::{Message, MessageEdit, MessageId, SchedulerEvent};
use serde::{Deserialize, Serialize};
use spool::LogSequenceNumber;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use super::clients::DeliveryClients;
use super::snapshot::DeliverySnapshot;
use crate::config::Config;

/// A request to the driver, which handles it between two iterations of its event loop. It observes
/// every message whose acceptance preceded it. [`super::DeliveryHandle`] documents each one.
pub enum DriverCommand {
    Configure {
        config: Arc<Config>,
        clients: DeliveryClients,
        reply: oneshot::Sender<()>,
    },
    TakeSnapshot(oneshot::Sender<DeliverySnapshot>),
    EstimateDelivery {
        ids: Vec<MessageId>,
        reply: oneshot::Sender<Vec<DeliveryEstimate>>,
    },
    EditMessages {
        request: EditRequest,
        reply: oneshot::Sender<spool::Result<(EditSummary, LogSequenceNumber)>>,
    },
    IsPaused(oneshot::Sender<bool>),
    HandleEvent {
        event: SchedulerEvent,
        reply: oneshot::Sender<LogSequenceNumber>,
    },
    StopSending(oneshot::Sender<()>),
    CloseConnections(oneshot::Sender<JoinHandle<()>>),
    WaitUntil {
        condition: DriverCondition,
        reply: oneshot::Sender<()>,
    },
}

/// A state of the driver that another thread can wait for.
#[derive(Clone, Copy)]
pub enum DriverCondition {
    /// The event loop has completed an iteration.
    Responsive,
    /// No submission or bounce task is running.
    Idle,
    /// Only held, scheduled or failed messages remain.
    QueueEmpty,
}

/// The delivery progress of one queued message.
pub struct DeliveryEstimate {
    pub is_in_flight: bool,
    /// Estimated time until the message is sent, if known.
    pub eta: Option<Duration>,
}

/// An edit of the messages `ids`, each of which `selector` checks again before it is changed.
pub struct EditRequest {
    pub edit: MessageEdit,
    /// The user name for the log and the history.
    pub actor: Arc<str>,
    pub ids: Vec<MessageId>,
    pub selector: Arc<dyn EditSelector>,
}

/// Decides whether an edit still applies to a message. The driver calls it on the delivery thread,
/// so no submission outcome can change the message between the check and the edit.
pub trait EditSelector: Send + Sync {
    /// Loads the current state of message `id`, and classifies it for the edit.
    fn select_message(&self, id: MessageId) -> spool::Result<EditTarget>;
}

/// The result of [`EditSelector::select_message`].
pub enum EditTarget {
    Selected(Arc<Message>),
    /// The message matches, but the edit skips expired messages.
    Expired,
    /// The message has left the queue, or no longer matches.
    Unselected,
}

/// The number of messages that an edit affected.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct EditSummary {
    pub changed: u64,
    /// The number of messages that the edit skipped because they have expired.
    pub expired: u64,
}
