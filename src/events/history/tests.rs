//! Tests of the history's stored format, its retention and the erasure of recipients.

use std::time::Duration;

use super::test_fixture::*;
use super::{HistoryLookup, StoredHistoryEntry, erase_recipient, read_history};
use crate::config::history::HistoryConfig;
use crate::events::record::{HistoryEventKind, HistoryRecord, UnixMillis, to_cbor};

impl HistoryFixture {
    /// Returns the messages that `lookup` selects, each with all of its events.
    fn load_entries(&self, lookup: HistoryLookup) -> Vec<StoredHistoryEntry> {
        let entries = read_history(self.directory.path(), |reader| {
            let mut entries = Vec::new();
            for number in reader.find_numbers(lookup, None)? {
                let number = number?;
                if let Some(mut entry) = reader.load_initial_record(number)? {
                    reader.load_later_events(number, &mut entry)?;
                    entries.push(entry);
                }
            }
            Ok(entries)
        });
        entries.unwrap().unwrap()
    }

    fn load_by_recipient(&self, address: &str) -> Vec<StoredHistoryEntry> {
        self.load_entries(HistoryLookup::Term(address))
    }
}

fn contains_text(bytes: &[u8], text: &str) -> bool {
    memchr::memmem::find(bytes, text.as_bytes()).is_some()
}

#[test]
fn record_encoding_and_key_hash_are_stable() {
    let event = build_sent_event(&mut build_numbered_message(7), 0..1);
    let bytes = to_cbor(&HistoryRecord::from_mail_event(&event, UnixMillis(5)));
    let expected: &[u8] = b"\x82\x89\x1b\0\x04\0\0\0\0\0\0\x07\x05\0\x01\x73bounces@example.com\
        \x6fapp@example.com\x73Order 7 has shipped\x6f<7@example.com>\
        \x85\x05\x01\x81\x82\x71user7@example.net\x04\x68provider\
        \x78\x20250 Queued for user7@example.net";
    assert_eq!(
        bytes.escape_ascii().to_string(),
        expected.escape_ascii().to_string()
    );
    assert_eq!(super::schema::key::build_key(1, "A"), 0xc_2915 << 14 | 1);
}

#[test]
fn prune_deletes_expired_messages_and_reclaims_space() {
    let mut fixture = HistoryFixture::new();
    let config = HistoryConfig::default();
    assert_eq!(fixture.prune_until_idle(&config), None);
    fixture.deliver_messages(0..20_000);
    fixture.now = fixture.now + 10 * DAY;
    fixture.deliver_messages(20_000..20_010);
    let full_size = fixture.read_all_files().len();

    let delay = fixture.prune_until_idle(&config).unwrap();
    assert_eq!(delay, 4 * DAY + Duration::from_hours(1));
    assert_eq!(fixture.load_by_recipient(&format_user_address(0)).len(), 1);
    fixture.now = fixture.now + delay;
    assert_eq!(fixture.prune_until_idle(&config), Some(10 * DAY));
    assert_eq!(fixture.load_entries(HistoryLookup::All).len(), 10);
    assert_eq!(
        fixture
            .load_by_recipient(&format_user_address(20_000))
            .len(),
        1
    );
    assert!(fixture.read_all_files().len() < full_size / 30);
    assert_eq!(fixture.writer.get_problem(), None);

    fixture.now = fixture.now + 10 * DAY;
    assert_eq!(fixture.prune_until_idle(&config), None);
}

#[test]
fn prune_evicts_oldest_messages_and_reports_size_limit() {
    let mut fixture = HistoryFixture::new();
    let small_config = HistoryConfig {
        max_size: 1_000_000,
        ..HistoryConfig::default()
    };
    for batch_index in 0..10 {
        fixture.deliver_messages(batch_index * 1000..batch_index * 1000 + 1000);
        fixture.prune_until_idle(&small_config);
    }
    let size = fixture.read_all_files().len();
    assert!((800_000..1_250_000).contains(&size), "{size}");
    assert_eq!(
        (
            fixture.load_by_recipient(&format_user_address(0)).len(),
            fixture.load_by_recipient(&format_user_address(9999)).len()
        ),
        (0, 1)
    );
    assert!(fixture.writer.get_problem().unwrap().contains("`max_size`"));
    fixture.prune_until_idle(&HistoryConfig::default());
    assert_eq!(fixture.writer.get_problem(), None);
}

#[test]
fn erase_recipient_preserves_other_recipients() {
    let mut fixture = HistoryFixture::new();
    let mut message = build_message(0, ["Ann@example.net".into(), format_user_address(1)]);
    fixture.write_events(&[build_accepted_event(&message)]);
    fixture.write_events(&[build_sent_event(&mut message, 0..2)]);
    assert_eq!(
        erase_recipient(fixture.directory.path(), "ann@example.net").unwrap(),
        1
    );
    assert!(!contains_text(&fixture.read_all_files(), "Ann@"));
    let entry = &fixture.load_by_recipient(&format_user_address(1))[0];
    let (_, events) = entry.decode_records().unwrap();
    assert_eq!(
        Vec::from_iter(events.iter().map(|event| event.kind)),
        [HistoryEventKind::Accepted, HistoryEventKind::Sent]
    );
    assert_eq!(events[1].recipients[0].address, format_user_address(1));
    let reply = events[1].reply.as_deref();
    assert_eq!(reply, Some("250 Queued for [erased]"));
}

#[test]
fn erase_recipient_removes_stale_copy_from_file() {
    let mut fixture = HistoryFixture::new();
    fixture.deliver_messages(0..100);
    // Create a stale copy explicitly: SQLite leaves one only occasionally, when it rebalances a
    // page.
    let stale_copy_sql = "PRAGMA secure_delete = OFF;
                 INSERT INTO later_steps VALUES (0, 0, 'first user7@example.net');
                 DELETE FROM later_steps;";
    let connection = rusqlite::Connection::open(&fixture.writer.database.path).unwrap();
    connection.execute_batch(stale_copy_sql).unwrap();
    drop(connection);
    assert!(contains_text(&fixture.read_all_files(), "first user7@"));
    assert_eq!(
        erase_recipient(fixture.directory.path(), &format_user_address(7)).unwrap(),
        1
    );
    assert!(!contains_text(&fixture.read_all_files(), "user7@"));
    assert_eq!(fixture.load_entries(HistoryLookup::All).len(), 99);
}
