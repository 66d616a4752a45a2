//! Interfaces for operators and their tools: the control socket, alerts and systemd notifications.

mod client;
mod protocol;
mod server;
mod spool_access;

pub use client::{ControlClient, ResponseStream};
pub use protocol::{AccessDenied, ControlRequest, ControlResponse};
pub use server::ControlServer;
pub use spool_access::open_spool_unless_served;
