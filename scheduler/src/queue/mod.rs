//! The order of queued mail: flows, their cursors and fair queueing among them.

mod backlog;
mod burst_detector;
mod cursor;
mod expiry_timer;
mod fair_queue;
mod flow_classifier;
mod message_queue;
mod provisional_failures;

pub use cursor::BlockReason;
pub use flow_classifier::{FlowClassifier, FlowContext, compute_slot_interval};

pub(crate) use fair_queue::{DispatchCandidate, RouteId, SubflowId};
pub(crate) use flow_classifier::{FairnessKey, MIN_BULK_THRESHOLD, compute_hash};
pub(crate) use message_queue::{HeadPoll, MessageQueue};
