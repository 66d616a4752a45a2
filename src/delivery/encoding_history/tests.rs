//! Tests for the storage, lookup and pruning of encoding settings.

use std::path::Path;

use scheduler::{FlowId, Message, MessageId, Recipient, RecipientId, RecipientState, UpstreamId};
use tempfile::{TempDir, tempdir};

use super::*;
use crate::config::Config;
use crate::storage::open_stores;
use crate::transport::outgoing::{OutgoingMessage, resolve_envelope_sender};

fn make_time(minutes: u64) -> MonotonicTime {
    MonotonicTime(Duration::from_mins(minutes))
}

/// Returns settings in which every field is set, and whose addresses contain `version`.
fn build_settings(version: u64) -> Arc<EncodingSettings> {
    let text = format!(
        "hostname = 'host{version}.example.com'
        rewrite = {{ from = 'noreply{version}@example.com', keep = ['*@example.org'] }}
        aliases = {{ root = 'ops{version}@example.net' }}
        recipients = {{ redirect = 'qa{version}@example.net' }}
        [[upstream]]
        name = 'api'
        provider = 'bird'
        transport = 'https'
        password_file = 'key'
        category = 'marketing'
        track_opens = true
        [[upstream]]
        name = 'smtp'
        address = 'smtp.example.com'
        idempotency_header = 'X-Key'"
    );
    let config = Config::from_toml(&text, Path::new("config.toml")).unwrap();
    Arc::new(EncodingSettings::from_config(&config))
}

fn open_history(directory: &TempDir) -> EncodingHistory {
    EncodingHistory::from_store(open_stores(directory.path()).unwrap().metadata)
}

/// Returns a history in which version `n` is recorded at minute `n`, for each of `versions`.
fn build_history(directory: &TempDir, versions: impl IntoIterator<Item = u64>) -> EncodingHistory {
    let mut history = open_history(directory);
    for version in versions {
        history.record_settings(build_settings(version), make_time(version));
    }
    history
}

fn count_entries(history: &EncodingHistory) -> usize {
    history.metadata.list_metadata_keys(KEY_PREFIX).len()
}

#[test]
fn settings_with_10_000_aliases_round_trip_through_journal_replay() {
    let directory = tempdir().unwrap();
    let mut settings = build_settings(1);
    let build_alias = |index| {
        (
            format!("user{index}"),
            vec![format!("user{index}@example.net")],
        )
    };
    let aliases = &mut Arc::get_mut(&mut settings).unwrap().addressing.aliases;
    aliases.extend((0..10_000).map(build_alias));
    open_history(&directory).record_settings(settings.clone(), make_time(1));
    std::fs::remove_file(directory.path().join("clean")).unwrap();

    let restored = build_history(&directory, [2]).find_settings(make_time(1), make_time(2));
    assert_eq!(restored, settings);
    let get_upstream_settings =
        |name: &str| restored.get_upstream_settings(&UpstreamId(name.into()));
    assert!(get_upstream_settings("api").provider_options.track_opens);
    assert_eq!(
        get_upstream_settings("smtp").idempotency_header.as_deref(),
        Some("X-Key")
    );
}

#[test]
fn lookup_returns_settings_that_applied_at_given_time() {
    let directory = tempdir().unwrap();
    // In nanoseconds, 20 minutes sorts after 100 minutes as text.
    drop(build_history(&directory, [10, 20, 100]));
    let mut history = build_history(&directory, [200]);
    for (minutes, expected_version) in [
        (5, 10),
        (19, 10),
        (20, 20),
        (99, 20),
        (100, 100),
        (201, 200),
    ] {
        let settings = history.find_settings(make_time(minutes), make_time(300));
        assert_eq!(settings, build_settings(expected_version), "{minutes}");
    }
}

#[test]
fn unchanged_settings_add_no_entry() {
    let directory = tempdir().unwrap();
    drop(build_history(&directory, [1]));
    let mut history = open_history(&directory);
    history.record_settings(build_settings(1), make_time(2));
    assert_eq!(count_entries(&history), 1);
}

#[test]
fn entry_is_removed_once_superseded_for_longer_than_retention() {
    let directory = tempdir().unwrap();
    let mut history = build_history(&directory, [1, 5000, 5010]);
    for (now, expected_version, expected_count) in [(5000, 1, 3), (5001, 5010, 2), (9000, 5010, 1)]
    {
        let settings = history.find_settings(make_time(4999), make_time(now) + RETENTION);
        assert_eq!(settings, build_settings(expected_version));
        assert_eq!(count_entries(&history), expected_count);
    }
}

#[test]
fn oldest_entries_are_removed_beyond_max_count() {
    let directory = tempdir().unwrap();
    let mut history = build_history(&directory, 1..=40);
    assert_eq!(count_entries(&history), MAX_ENTRY_COUNT);
    for (minutes, expected_version) in [(8, 40), (9, 9)] {
        let settings = history.find_settings(make_time(minutes), make_time(40));
        assert_eq!(settings, build_settings(expected_version));
    }
}

#[test]
fn settings_recorded_at_earlier_time_replace_later_entries() {
    let directory = tempdir().unwrap();
    let mut history = build_history(&directory, [1, 10, 9, 20]);
    assert_eq!(
        history.find_settings(make_time(11), make_time(20)),
        build_settings(9)
    );
}

#[test]
fn undecodable_entry_falls_back_to_current_settings() {
    let directory = tempdir().unwrap();
    let mut history = build_history(&directory, [1, 2, 3]);
    history
        .metadata
        .set_metadata(&format_key(make_time(2)), &"invalid");
    assert_eq!(
        history.find_settings(make_time(2), make_time(3)),
        build_settings(3)
    );
}

#[tokio::test]
async fn replay_has_same_sender_and_bytes_after_settings_change() {
    let directory = tempdir().unwrap();
    let stores = open_stores(directory.path()).unwrap();
    let content = b"From: cron\r\nTo: root\r\n\r\nHello.\r\n";
    let build_recipient = |address: &str, state| Recipient {
        state,
        ..Recipient::new(address.into())
    };
    let message = Message {
        id: MessageId::from_flow(FlowId(1)),
        sender: "cron".into(),
        recipients: vec![
            Recipient::new("qa1@example.net".into()),
            build_recipient("root", RecipientState::Aliased),
            build_recipient("ops1@example.net", RecipientState::Redirected),
        ],
        ..Message::default()
    };
    let mut buffer = stores.messages.create_message_buffer();
    buffer.append_bytes(content).unwrap();
    stores.messages.add_message(&message, buffer).await.unwrap();
    let encode_message = |settings: Arc<EncodingSettings>| {
        let content = stores.messages.open_content(message.id).unwrap().unwrap();
        let outgoing =
            OutgoingMessage::from_stored(&message, &[RecipientId(0)], content, &settings);
        (
            resolve_envelope_sender(&message, &settings.addressing),
            String::from_utf8(outgoing.unwrap().into_bytes().unwrap()).unwrap(),
        )
    };
    let mut history = EncodingHistory::from_store(stores.metadata.clone());
    history.record_settings(build_settings(1), make_time(1));
    let original = encode_message(history.get_current_settings());
    assert!(original.1.starts_with("X-Original-To: "), "{original:?}");

    history.record_settings(build_settings(2), make_time(2));
    assert_ne!(encode_message(history.get_current_settings()), original);
    assert_eq!(
        encode_message(history.find_settings(make_time(1), make_time(2))),
        original
    );
}
