//! Administrative queries and operations, shared by the command line and the console.

pub mod alerts;
pub mod query;
mod service;
pub mod socket;
pub mod status;
pub mod systemd;
pub mod view;
pub mod web;

pub use query::top::{TopEntry, TopReport};
pub use service::{AdminService, QueuePage};
pub use view::{MessageState, MessageView};

pub use crate::delivery::{DeliveryClients, EditSummary};
