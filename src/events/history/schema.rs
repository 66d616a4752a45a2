//! The history's SQLite schema, designed so that almost every write appends to a table.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use minicbor::Decoder;
use rusqlite::{Connection, OptionalExtension};
use scheduler::MessageId;

use crate::events::database::Result;
use crate::events::record::{EventRecord, MessageAttributes};

pub const SCHEMA: &str = "
    CREATE TABLE messages (
        number INTEGER PRIMARY KEY, -- in order of arrival in the history
        flow INTEGER NOT NULL,      -- with `position`, the queue id
        position INTEGER NOT NULL,
        kept_at INTEGER NOT NULL,   -- milliseconds on the relay's own clock
        is_whole INTEGER NOT NULL,  -- whether `opening` names every recipient
        opening BLOB NOT NULL       -- the facts, and then the first steps
    );
    CREATE UNIQUE INDEX queue_ids ON messages (flow, position);
    CREATE TABLE later_steps (
        message INTEGER,
        turn INTEGER,
        step BLOB NOT NULL,
        PRIMARY KEY (message, turn)
    ) WITHOUT ROWID;
    CREATE TABLE keys (key INTEGER PRIMARY KEY);";

pub fn get_database_path(spool_directory: &Path) -> PathBuf {
    spool_directory.join("history.db")
}

/// A message's primary key in the `messages` table.
pub type MessageNumber = i64;

/// Trims whitespace and angle brackets from an address or a Message-ID, for comparison.
pub fn strip_angle_brackets(text: &str) -> &str {
    text.trim().trim_matches(['<', '>'])
}

/// Key encoding for the `keys` table, which indexes messages by address and Message-ID.
///
/// A single global index would cause one random page write per entry. Instead, each group of 16,384
/// messages has its own key range, and a search does one lookup per group. A key consists of the
/// group, a hash of the text, and the message's offset in the group. Hashes can collide, so the
/// caller must verify each message found.
pub mod key {
    use super::{MessageNumber, RangeInclusive, strip_angle_brackets};

    const OFFSET_BITS: u32 = 14;
    const HASH_BITS: u32 = 26;
    pub const LAST_OFFSET: i64 = (1 << OFFSET_BITS) - 1;

    pub fn get_group(number: MessageNumber) -> i64 {
        number >> OFFSET_BITS
    }

    pub fn get_first_key(group: i64) -> i64 {
        group << (HASH_BITS + OFFSET_BITS)
    }

    pub fn build_key(number: MessageNumber, text: &str) -> i64 {
        get_key_range(get_group(number), text).start() | number & LAST_OFFSET
    }

    pub fn get_key_range(group: i64, text: &str) -> RangeInclusive<i64> {
        let first = get_first_key(group) | hash_text(text) << OFFSET_BITS;
        first..=first | LAST_OFFSET
    }

    pub fn get_message_number(key: i64) -> MessageNumber {
        key >> (HASH_BITS + OFFSET_BITS) << OFFSET_BITS | key & LAST_OFFSET
    }

    /// Uses FNV-1a, because stored hashes must be stable across versions.
    fn hash_text(text: &str) -> i64 {
        let mix_byte = |hash: u32, byte: u8| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
        let text = strip_angle_brackets(text).to_lowercase();
        let hash = text.bytes().fold(0x811c_9dc5, mix_byte);
        i64::from((hash ^ hash >> HASH_BITS) & ((1 << HASH_BITS) - 1))
    }
}

/// Returns the range from the oldest to the newest message number, or `None` if the history is
/// empty.
pub fn query_number_range(
    connection: &Connection,
) -> Result<Option<RangeInclusive<MessageNumber>>> {
    let query = "SELECT (SELECT min(number) FROM messages), (SELECT max(number) FROM messages)";
    let (first, last): (Option<MessageNumber>, Option<MessageNumber>) =
        connection.query_one(query, [], |row| row.try_into())?;
    Ok(first.zip(last).map(|(first, last)| first..=last))
}

/// Returns the number of the message with queue id `id`, and whether its `opening` column lists
/// every recipient.
pub fn find_message(
    connection: &Connection,
    id: MessageId,
) -> Result<Option<(MessageNumber, bool)>> {
    let query = "SELECT number, is_whole FROM messages WHERE flow = ? AND position = ?";
    let mut query = connection.prepare_cached(query)?;
    let found = query.query_row((id.flow.0 as i64, id.index), |row| row.try_into());
    Ok(found.optional()?)
}

/// Returns the messages in `group` that may have `text` as an address or Message-ID, newest first.
pub fn find_candidates(
    connection: &Connection,
    group: i64,
    text: &str,
) -> Result<Vec<MessageNumber>> {
    let query = "SELECT key FROM keys WHERE key BETWEEN ? AND ? ORDER BY key DESC";
    let mut query = connection.prepare_cached(query)?;
    let range = key::get_key_range(group, text).into_inner();
    let numbers = query.query_map(range, |row| row.get(0).map(key::get_message_number))?;
    Ok(numbers.collect::<Result<_, _>>()?)
}

/// A message's encoded attributes, followed by its encoded events.
pub struct StoredHistoryEntry {
    pub bytes: Vec<u8>,
    /// Whether the `opening` column lists every recipient.
    pub has_all_recipients: bool,
}

impl StoredHistoryEntry {
    /// Loads the `opening` column of message `number`, without the events in `later_steps`.
    pub fn load_initial_record(
        connection: &Connection,
        number: MessageNumber,
    ) -> Result<Option<StoredHistoryEntry>> {
        let query = "SELECT opening, is_whole FROM messages WHERE number = ?";
        let stored = connection
            .prepare_cached(query)?
            .query_row([number], |row| {
                Ok(StoredHistoryEntry {
                    bytes: row.get(0)?,
                    has_all_recipients: row.get(1)?,
                })
            });
        Ok(stored.optional()?)
    }

    pub fn load_later_events(
        &mut self,
        connection: &Connection,
        number: MessageNumber,
    ) -> Result<()> {
        let query = "SELECT step FROM later_steps WHERE message = ? ORDER BY turn";
        let mut query = connection.prepare_cached(query)?;
        for event in query.query_map([number], |row| row.get::<_, Vec<u8>>(0))? {
            self.bytes.extend(event?);
        }
        Ok(())
    }

    pub fn decode_records(&self) -> Result<(MessageAttributes<'_>, Vec<EventRecord<'_>>)> {
        let mut decoder = Decoder::new(&self.bytes);
        let attributes = decoder.decode()?;
        let mut events = Vec::new();
        while decoder.position() < self.bytes.len() {
            push_event(&mut events, decoder.decode()?);
        }
        Ok((attributes, events))
    }
}

/// Appends `event` to `events`, merging it with the last event if both are requeues.
pub fn push_event<'a>(events: &mut Vec<EventRecord<'a>>, mut event: EventRecord<'a>) {
    events.pop_if(|last| event.merge_requeue(last));
    events.push(event);
}
