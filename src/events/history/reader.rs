//! Read access to the history's rows, newest message first.

use std::path::Path;

use rusqlite::Connection;
use scheduler::MessageId;

use super::schema::{self, MessageNumber, StoredHistoryEntry, key};
use crate::events::database::{self, Result};

/// Selects the rows to read, and the index that finds them.
pub enum HistoryLookup<'a> {
    All,
    QueueIds(Vec<MessageId>),
    /// A complete address or Message-ID. The index stores hashes, so the caller must verify each
    /// message found.
    Term(&'a str),
}

/// A read transaction on the history.
pub struct HistoryReader<'a>(&'a Connection);

/// Runs `operation` in one read transaction. Returns `None` if the history does not exist. Performs
/// blocking I/O.
pub fn read_history<T>(
    spool_directory: &Path,
    operation: impl FnOnce(&HistoryReader) -> Result<T>,
) -> anyhow::Result<Option<T>> {
    let path = schema::get_database_path(spool_directory);
    let run_operation =
        |mut connection: Connection| operation(&HistoryReader(&*connection.transaction()?));
    database::open_if_exists(&path)
        .and_then(|connection| connection.map(run_operation).transpose())
        .map_err(|error| anyhow::anyhow!(error.format_with_advice(&path)))
}

impl HistoryReader<'_> {
    /// Returns the message numbers below `cursor` that `lookup` selects, newest first.
    pub fn find_numbers<'a>(
        &'a self,
        lookup: HistoryLookup<'a>,
        cursor: Option<MessageNumber>,
    ) -> Result<Box<dyn Iterator<Item = Result<MessageNumber>> + 'a>> {
        let Some(range) = schema::query_number_range(self.0)? else {
            return Ok(Box::new(std::iter::empty()));
        };
        let (first, last) = range.into_inner();
        let last = last.min(cursor.map_or(last, |cursor| cursor.saturating_sub(1)));
        match lookup {
            HistoryLookup::All => Ok(Box::new((first..=last).rev().map(Ok))),
            HistoryLookup::QueueIds(ids) => {
                let mut numbers = Vec::new();
                for id in ids {
                    numbers.extend(schema::find_message(self.0, id)?.map(|(number, _)| number));
                }
                numbers.retain(|number| *number <= last);
                numbers.sort_unstable();
                numbers.dedup();
                Ok(Box::new(numbers.into_iter().rev().map(Ok)))
            }
            HistoryLookup::Term(text) => {
                let find_in_group = move |group| match schema::find_candidates(self.0, group, text)
                {
                    Ok(numbers) => {
                        Vec::from_iter(numbers.into_iter().filter(|number| *number <= last).map(Ok))
                    }
                    Err(error) => vec![Err(error)],
                };
                let groups = key::get_group(first)..=key::get_group(last);
                Ok(Box::new(groups.rev().flat_map(find_in_group)))
            }
        }
    }

    /// Loads the attributes and the first events of message `number`.
    pub fn load_initial_record(&self, number: MessageNumber) -> Result<Option<StoredHistoryEntry>> {
        StoredHistoryEntry::load_initial_record(self.0, number)
    }

    /// Appends the remaining events of message `number` to its initial record, `entry`.
    pub fn load_later_events(
        &self,
        number: MessageNumber,
        entry: &mut StoredHistoryEntry,
    ) -> Result<()> {
        entry.load_later_events(self.0, number)
    }
}
