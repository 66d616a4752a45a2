//! The message model, the updates to it and the events that they produce.

mod dsn_policy;
mod lane;
mod mail_event;
mod model;
mod sender_scope;
mod update;

pub use lane::Lane;
pub use mail_event::{MailEvent, MailEventKind, MessageEdit};
pub use model::{
    DeliveryState, HeaderSummary, Message, QueueStatus, Recipient, RecipientState, RefusalCount,
    UnconfirmedSubmission,
};
pub use sender_scope::SenderScope;
pub use update::MaxAgeByLane;

pub(crate) use dsn_policy::{DsnPolicy, DsnSuppression};
pub(crate) use update::{MessageChanges, MessageUpdate};
