//! Stores each message's delivery events, in an SQLite database in the spool directory.
//!
//! One thread writes, in large transactions. Any number of readers, in any process, run
//! concurrently. Message bodies are not stored.

mod reader;
mod recipient_erasure;
mod retention;
mod schema;
#[cfg(test)]
pub mod test_fixture;
#[cfg(test)]
mod tests;
mod writer;

pub use reader::{HistoryLookup, HistoryReader, read_history};
pub use recipient_erasure::erase_recipient;
pub use schema::{MessageNumber, StoredHistoryEntry, get_database_path, strip_angle_brackets};
pub use writer::HistoryWriter;
