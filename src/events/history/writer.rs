//! Writes records to the history. A message that is accepted and sent within one batch uses one
//! row.

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use rusqlite::{Connection, OptionalExtension};
use scheduler::MonotonicTime;

use super::retention::{Pruner, to_millis};
use super::schema::{self, MessageNumber, key, push_event};
use crate::config::history::HistoryConfig;
use crate::events::database::{EventDatabase, Result};
use crate::events::record::{
    EventRecord, HistoryEventKind, HistoryRecord, MessageAttributes, append_cbor, to_cbor,
};

pub struct HistoryWriter {
    pub database: EventDatabase,
    pruner: Pruner,
}

impl HistoryWriter {
    pub fn new(spool_directory: &Path) -> HistoryWriter {
        HistoryWriter {
            database: EventDatabase::new(
                schema::get_database_path(spool_directory),
                schema::SCHEMA,
            ),
            pruner: Pruner::default(),
        }
    }

    /// Writes `records` atomically. `position` is the outbox sequence number of the last record.
    pub fn write_records(
        &mut self,
        records: Vec<HistoryRecord>,
        position: u64,
        now: MonotonicTime,
    ) -> Result<()> {
        self.database.commit_batch(position, |connection| {
            let mut index_keys = Vec::new();
            for (attributes, events) in group_by_message(records) {
                match schema::find_message(connection, attributes.get_queue_id())? {
                    None => insert_message(connection, &attributes, &events, now, &mut index_keys)?,
                    Some(found) => append_events(connection, found, events, &mut index_keys)?,
                }
            }
            index_keys.sort_unstable();
            let mut insert = connection.prepare_cached("INSERT OR IGNORE INTO keys VALUES (?)")?;
            for key in index_keys {
                insert.execute([key])?;
            }
            Ok(())
        })
    }

    /// Deletes one batch of expired or excess messages. Returns the delay until the next call is
    /// due, or `None` if the history is empty.
    pub fn prune_batch(
        &mut self,
        config: &HistoryConfig,
        now: MonotonicTime,
    ) -> Result<Option<Duration>> {
        self.pruner.prune_batch(&mut self.database, config, now)
    }

    /// Returns the text of a problem that does not prevent writes: a quarantined file or early
    /// eviction.
    pub fn get_problem(&self) -> Option<String> {
        self.database
            .get_corruption_problem()
            .or_else(|| self.pruner.get_problem())
    }
}

/// Groups `records` by message, in order of first appearance.
fn group_by_message(
    records: Vec<HistoryRecord<'_>>,
) -> Vec<(MessageAttributes<'_>, Vec<EventRecord<'_>>)> {
    let mut messages = Vec::new();
    let mut index_by_id = HashMap::with_capacity(records.len());
    for HistoryRecord { attributes, event } in records {
        let index = *index_by_id
            .entry(attributes.get_queue_id())
            .or_insert_with(|| {
                messages.push((attributes, Vec::with_capacity(2)));
                messages.len() - 1
            });
        push_event(&mut messages[index].1, event);
    }
    messages
}

fn insert_message(
    connection: &Connection,
    attributes: &MessageAttributes,
    events: &[EventRecord],
    now: MonotonicTime,
    index_keys: &mut Vec<i64>,
) -> Result<()> {
    let mut initial_record = to_cbor(attributes);
    for event in events {
        append_cbor(event, &mut initial_record);
    }
    let has_all_recipients = events
        .iter()
        .any(|event| event.kind == HistoryEventKind::Accepted);
    let row = (
        attributes.flow as i64,
        attributes.index,
        to_millis(now),
        has_all_recipients,
        initial_record,
    );
    connection
        .prepare_cached("INSERT INTO messages VALUES (NULL, ?, ?, ?, ?, ?)")?
        .execute(row)?;

    let mut terms = vec![attributes.sender, attributes.from, attributes.message_id];
    terms.extend(events.iter().flat_map(iter_addresses));
    terms.sort_unstable();
    terms.dedup();
    let number = connection.last_insert_rowid();
    index_keys.extend(terms.iter().map(|term| key::build_key(number, term)));
    Ok(())
}

fn append_events(
    connection: &Connection,
    (number, has_all_recipients): (MessageNumber, bool),
    events: Vec<EventRecord>,
    index_keys: &mut Vec<i64>,
) -> Result<()> {
    for mut event in events {
        if event.kind == HistoryEventKind::Replaced {
            connection.execute(
                "UPDATE messages SET is_whole = 0 WHERE number = ?",
                [number],
            )?;
        }
        if event.kind == HistoryEventKind::Replaced || !has_all_recipients {
            index_keys
                .extend(iter_addresses(&event).map(|address| key::build_key(number, address)));
        }
        let query = "SELECT turn, step FROM later_steps WHERE message = ? ORDER BY turn DESC";
        let last_row: Option<(i64, Vec<u8>)> = connection
            .prepare_cached(query)?
            .query_row([number], |row| row.try_into())
            .optional()?;
        let sequence_number = match last_row {
            Some((sequence_number, last_event))
                if event.merge_requeue(&minicbor::decode(&last_event)?) =>
            {
                sequence_number
            }
            Some((sequence_number, _)) => sequence_number + 1,
            None => 0,
        };
        connection
            .prepare_cached("INSERT OR REPLACE INTO later_steps VALUES (?, ?, ?)")?
            .execute((number, sequence_number, to_cbor(&event)))?;
    }
    Ok(())
}

fn iter_addresses<'a>(event: &EventRecord<'a>) -> impl Iterator<Item = &'a str> {
    event.recipients.iter().map(|recipient| recipient.address)
}
