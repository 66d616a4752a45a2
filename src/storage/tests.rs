//! Round-trip and format compatibility tests of the message store.

use std::collections::HashMap;
use std::fs;
use std::path::Path;
use std::time::Duration;

use scheduler::rate_limit::{Channel, Cost, Usage, UsageRecord};
use scheduler::*;
use tempfile::{TempDir, tempdir};

use super::codec::envelope;
use super::{MessageStore, Stores, open_stores};

const HOUR: Duration = Duration::from_hours(1);

fn make_time(seconds: u64) -> MonotonicTime {
    MonotonicTime(Duration::from_secs(seconds))
}

/// Returns a message in which every field is set and adjacent fields differ, so that swapped fields
/// are detected.
fn build_populated_message() -> Message {
    let build_recipient = |address: &str, recipient_state| Recipient {
        state: recipient_state,
        ..Recipient::new(address.into())
    };
    let deferral = Deferral {
        attempt_count: 1,
        due_at: make_time(2),
        retry_after_deadline: make_time(3),
        first_deferred_at: Some(make_time(4)),
    };
    Message {
        id: MessageId::from_flow(FlowId(1)),
        size: 4,
        received_at: make_time(5),
        expires_at: Some(make_time(6)),
        lane: Lane::Low,
        login: Some("login".into()),
        client: Some([192, 0, 2, 1].into()),
        sender: "sender".into(),
        recipients: vec![
            build_recipient("a", RecipientState::Pending(deferral)),
            build_recipient("b", RecipientState::Delivered),
            Recipient {
                reply: Some("550".into()),
                is_from_alias: true,
                is_dsn_requested: false,
                was_bounced: true,
                ..build_recipient("c", RecipientState::Failed)
            },
            build_recipient("d", RecipientState::Aliased),
            build_recipient("e", RecipientState::Redirected),
        ],
        header_summary: HeaderSummary {
            from: "from".into(),
            subject: "subject".into(),
            message_id: "id".into(),
            header_len: 7,
            is_8bit: true,
            has_utf8_header: false,
            is_dsn: true,
        },
        nonce: 8,
        delivery_state: DeliveryState {
            is_held: true,
            scheduled_for: Some(make_time(9)),
            released_at: Some(make_time(10)),
            lane_changed_at: Some(make_time(18)),
            refusals: RefusalCount {
                count: 11,
                last_refused_at: make_time(12),
            },
            not_before: make_time(13),
            unconfirmed_submission: Some(UnconfirmedSubmission {
                upstream: UpstreamId("main".into()),
                recipients: vec![RecipientId(0)],
                first_sent_at: Some(make_time(17)),
            }),
            max_recipients: Some(14),
            encoding_overhead: 15,
            is_unbatchable: true,
            needs_fallback_sender: false,
            failed_at: Some(make_time(16)),
            incompatible_upstreams: vec![UpstreamId("api".into())],
            deleted_by: Some("root".into()),
            was_retried_after_failure: false,
            ignores_expiry: true,
        },
    }
}

async fn add_message(store: &MessageStore, message: &Message) {
    let mut message_buffer = store.create_message_buffer();
    message_buffer.append_bytes(b"text").unwrap();
    store.add_message(message, message_buffer).await.unwrap();
}

/// Reopens `store` without the clean-shutdown marker, which forces a journal replay.
fn reopen_with_replay(stores: Stores, directory: &TempDir) -> Stores {
    drop(stores);
    fs::remove_file(directory.path().join("clean")).unwrap();
    open_stores(directory.path()).unwrap()
}

fn get_fixture_path(name: &str) -> std::path::PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/fixtures")
        .join(name)
}

#[test]
fn first_deferral_is_estimated_from_old_backoff_total() {
    let estimate = |due_at| envelope::estimate_first_deferral(Duration::from_secs(due_at), HOUR);
    assert_eq!([estimate(5000), estimate(0)], [Some(make_time(1400)), None]);
}

#[test]
fn v2_envelope_fixture_decodes_every_field() {
    // The fixture lacks the fields added after 0.2.0, and has a bounce flag for the whole message.
    let mut message = build_populated_message();
    let delivery_state = &mut message.delivery_state;
    delivery_state.incompatible_upstreams.clear();
    delivery_state.deleted_by = None;
    delivery_state.lane_changed_at = None;
    delivery_state
        .unconfirmed_submission
        .as_mut()
        .unwrap()
        .first_sent_at = None;
    for recipient in &mut message.recipients {
        recipient.was_bounced = true;
        if let RecipientState::Pending(deferral) = &mut recipient.state {
            deferral.first_deferred_at = None;
        }
    }
    let encoded = fs::read(get_fixture_path("envelope-v2.cbor")).unwrap();
    assert_eq!(
        envelope::decode_envelope(message.id, message.size, &encoded).unwrap(),
        message
    );
}

#[tokio::test]
async fn message_round_trips_with_updates_and_new_recipients() {
    let directory = tempdir().unwrap();
    let stores = open_stores(directory.path()).unwrap();
    let mut message = build_populated_message();
    add_message(&stores.messages, &message).await;
    assert_eq!(
        stores.messages.load_message(message.id).unwrap().unwrap(),
        message
    );
    for iteration in 0..20 {
        message.nonce += 1;
        message.lane = Lane::ALL[iteration as usize % 3];
        message.delivery_state.is_held = iteration % 2 == 0;
        message[RecipientId(0)].reply = Some(format!("451 try {iteration}"));
        message
            .recipients
            .extend(["x", "y"].map(|prefix| Recipient::new(format!("{prefix}{iteration}"))));
        let changed_recipients = [6 + 2 * iteration, 0, 5 + 2 * iteration].map(RecipientId);
        let lsn = stores
            .messages
            .update_message(&message, &changed_recipients);
        assert_eq!(
            stores.messages.load_message(message.id).unwrap().unwrap(),
            message
        );
        if iteration % 3 > 0 {
            stores.messages.wait_for_sync(lsn).await;
        }
    }
    let stores = reopen_with_replay(stores, &directory);
    assert_eq!(
        stores
            .messages
            .find_next_message(MessageId::default())
            .unwrap(),
        Some((message.id, message.compute_queue_status()))
    );
    let mut scanned_messages = Vec::new();
    let collect = |message| {
        scanned_messages.push(message);
        true
    };
    stores
        .messages
        .scan_messages(MessageId::default(), |_| true, collect)
        .unwrap();
    assert_eq!(scanned_messages, [message]);
}

#[tokio::test]
async fn journal_size_stays_linear_for_split_message_updates() {
    let directory = tempdir().unwrap();
    let stores = open_stores(directory.path()).unwrap();
    let recipients = (0..10_000).map(|index| Recipient::new(format!("user{index}@example.net")));
    let mut message = Message {
        size: 4,
        recipients: recipients.collect(),
        ..Message::default()
    };
    add_message(&stores.messages, &message).await;
    for part in Vec::from_iter(message.iter_recipient_ids()).chunks(50) {
        for &id in part {
            message[id].state = RecipientState::Delivered;
        }
        stores
            .messages
            .wait_for_sync(stores.messages.update_message(&message, part))
            .await;
    }
    let stores = reopen_with_replay(stores, &directory);
    let journal = fs::read_dir(directory.path().join("journal-v2")).unwrap();
    let journal_size: u64 = journal
        .map(|file| file.unwrap().metadata().unwrap().len())
        .sum();
    assert!(
        journal_size < 4 * envelope::encode_envelope(&message).len() as u64,
        "{journal_size}"
    );
    assert_eq!(
        stores.messages.load_message(message.id).unwrap().unwrap(),
        message
    );
}

fn build_usage(seconds: &[u64], reserved: Cost) -> Usage {
    let cost = Cost {
        messages: 1,
        recipients: 2,
        bytes: 3,
        batches: 4,
        batched_messages: 5,
    };
    let usage_records = seconds.iter().map(|&seconds| UsageRecord {
        recorded_at: make_time(seconds),
        cost,
    });
    Usage {
        records: [(HOUR, usage_records.collect())].into(),
        reserved,
    }
}

#[test]
fn saved_state_round_trips_through_journal() {
    let directory = tempdir().unwrap();
    let stores = open_stores(directory.path()).unwrap();
    let upstream_id = UpstreamId("main".into());
    let upstream_owner = BudgetOwner::Upstream(upstream_id.clone());
    let sender_owner = BudgetOwner::Sender(SenderId("main".into()));
    let fault = UpstreamFault {
        kind: UpstreamFaultKind::Refused,
        reason: "535".into(),
        since: make_time(1),
        retry_after_deadline: make_time(2),
    };
    let build_batch = |key| SavedBatch {
        key: BatchKey(key),
        upstream: upstream_id.clone(),
        members: vec![(MessageId::from_flow(FlowId(3)), vec![RecipientId(4)])],
        first_sent_at: make_time(5),
        accepted_replies: Some(vec!["202".into()]),
    };
    let reserved = Cost::from_message(1, 1);
    for change in [
        StateChange::Paused(true),
        StateChange::UsageReplaced(upstream_owner.clone(), build_usage(&[10, 20], reserved)),
        StateChange::UsageReplaced(upstream_owner.clone(), build_usage(&[20, 30], reserved)),
        StateChange::UsageUpdated(upstream_owner.clone(), build_usage(&[31], reserved)),
        StateChange::UsageUpdated(upstream_owner.clone(), build_usage(&[400], Cost::ZERO)),
        StateChange::UsageUpdated(sender_owner.clone(), build_usage(&[50], reserved)),
        StateChange::Fault(upstream_id.clone(), Channel::Single, Some(fault.clone())),
        StateChange::Fault(upstream_id.clone(), Channel::Batch, Some(fault.clone())),
        StateChange::Fault(upstream_id.clone(), Channel::Single, None),
        StateChange::Batch(build_batch(u128::MAX)),
        StateChange::Batch(build_batch(7)),
        StateChange::BatchResolved(BatchKey(7)),
    ] {
        stores.metadata.save_state_change(&change);
    }
    let expected = SavedState {
        is_paused: true,
        usage: HashMap::from([
            (upstream_owner, build_usage(&[20, 31, 400], Cost::ZERO)),
            (sender_owner, build_usage(&[50], reserved)),
        ]),
        faults: HashMap::from([((upstream_id.clone(), Channel::Batch), fault)]),
        batches: vec![build_batch(u128::MAX)],
    };
    assert_eq!(
        reopen_with_replay(stores, &directory)
            .metadata
            .load_saved_state()
            .unwrap(),
        expected
    );
}

#[test]
fn migration_preserves_v1_saved_state() {
    let directory = tempdir().unwrap();
    let segment = "journal-v1/0000000001-8df1625f.log";
    fs::create_dir(directory.path().join("journal-v1")).unwrap();
    fs::copy(
        get_fixture_path("spool-v1").join(segment),
        directory.path().join(segment),
    )
    .unwrap();
    let stores = open_stores(directory.path()).unwrap();
    let state = stores.metadata.load_saved_state().unwrap();
    let upstream_id = UpstreamId("main".into());
    let usage_records = &state.usage[&BudgetOwner::Upstream(upstream_id.clone())].records[&HOUR];
    let fault = &state.faults[&(upstream_id, Channel::Single)];
    assert!(state.is_paused);
    assert_eq!(
        usage_records
            .iter()
            .map(|usage_record| usage_record.cost.messages)
            .sum::<u64>(),
        4
    );
    assert!(fault.kind == UpstreamFaultKind::Throttled && fault.retry_after_deadline > fault.since);
    assert!(
        stores
            .metadata
            .get_metadata::<crate::clock::ClockAnchor>("clock")
            .unwrap()
            .is_some()
    );
}

#[test]
fn migration_converts_v1_alerts_to_numbered_fields() {
    let v1_bytes =
        postcard::to_vec(&vec![(1u8, Some("main"), "refused"), (3, None, "full")]).unwrap();
    let migrated_bytes = (super::migration_v1::MIGRATION.migrate_metadata)("alerts", &v1_bytes)
        .unwrap()
        .unwrap();
    assert_eq!(
        minicbor::decode::<Vec<HashMap<u8, &str>>>(&migrated_bytes).unwrap(),
        [
            HashMap::from([(0, "refusal"), (1, "main"), (2, "refused")]),
            HashMap::from([(0, "disk"), (2, "full")]),
        ]
    );
}
