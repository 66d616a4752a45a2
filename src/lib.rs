//! An SMTP relay that sends mail at the highest rate that a provider's quota allows.

pub mod admin;
pub mod auth;
pub mod cli;
mod clock;
pub mod components;
pub mod config;
mod delivery;
mod duration;
pub mod events;
pub mod intake;
pub mod mime;
mod net;
pub mod pickup;
mod problem;
mod redis_limiter;
mod reply_text;
pub mod smtp_server;
pub mod storage;
pub mod transport;
