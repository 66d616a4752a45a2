//! Selects messages: the filter, and searches of the queue and the history.

pub mod filter;
pub mod history_search;
pub mod queue_search;
pub mod state_filter;
pub mod top;
