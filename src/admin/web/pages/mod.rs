//! The console's pages. `maud` escapes all interpolated values, so message data cannot inject HTML.

pub mod actions;
mod authorization;
mod buttons;
mod chart;
mod layout;
pub mod login;
pub mod message_detail;
pub mod message_list;
pub mod overview;
pub mod top;
