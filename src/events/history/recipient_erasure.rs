//! Erases a recipient from the history. The records of a message's other recipients are kept.

use std::path::Path;

use rusqlite::Connection;

use super::schema::{self, MessageNumber, StoredHistoryEntry, key};
use crate::events::database::Result;
use crate::events::record::{append_cbor, to_cbor};
use crate::events::secure_delete::erase_address;

/// Erases the lowercase `address`. Returns the number of messages that had it as a recipient.
pub fn erase_recipient(spool_directory: &Path, address: &str) -> anyhow::Result<u64> {
    erase_address(
        &schema::get_database_path(spool_directory),
        address,
        |connection| {
            let Some(numbers) = schema::query_number_range(connection)? else {
                return Ok(0);
            };
            let mut message_count = 0;
            for group in key::get_group(*numbers.start())..=key::get_group(*numbers.end()) {
                for number in schema::find_candidates(connection, group, address)? {
                    message_count += u64::from(erase_from_message(connection, number, address)?);
                }
            }
            Ok(message_count)
        },
    )
}

fn erase_from_message(
    connection: &Connection,
    number: MessageNumber,
    address: &str,
) -> Result<bool> {
    let Some(mut stored) = StoredHistoryEntry::load_initial_record(connection, number)? else {
        return Ok(false);
    };
    stored.load_later_events(connection, number)?;
    let (attributes, mut events) = stored.decode_records()?;
    let mut was_recipient = false;
    for event in &mut events {
        was_recipient |= event.erase_address(address);
    }
    if !was_recipient {
        return Ok(false);
    }
    events.retain(|event| !event.recipients.is_empty());
    connection.execute("DELETE FROM later_steps WHERE message = ?", [number])?;
    let is_sender = [attributes.from, attributes.sender]
        .map(str::to_lowercase)
        .contains(&address.into());
    if events.is_empty() || !is_sender {
        let key = key::build_key(number, address);
        connection.execute("DELETE FROM keys WHERE key = ?", [key])?;
    }
    if events.is_empty() {
        connection.execute("DELETE FROM messages WHERE number = ?", [number])?;
    } else {
        let mut initial_record = to_cbor(&attributes);
        for event in &events {
            append_cbor(event, &mut initial_record);
        }
        // Clear `is_whole`: if the message is still queued, a later event may contain the address
        // again.
        let update = "UPDATE messages SET opening = ?, is_whole = 0 WHERE number = ?";
        connection.execute(update, (initial_record, number))?;
    }
    Ok(true)
}
