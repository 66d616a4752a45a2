//! Delivery through providers' HTTP APIs. Every API, token server and credential endpoint is a mock
//! on loopback.

mod account;
mod batches;
mod faults;
mod providers;
mod replay;
mod sdks;
pub mod stub;
