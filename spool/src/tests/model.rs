//! A reference model that receives the same operations as the spool, and other test helpers.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use fastrand::Rng;
use tempfile::{TempDir, tempdir};

use crate::{
    FlowTotals, FormatMigration, IndexStatus, LogSequenceNumber, MessageCounts, Spool, SpoolId,
    SpoolOptions,
};

/// Small sizes, so that a few messages cross every segment, page and cache boundary.
pub const TEST_OPTIONS: SpoolOptions = SpoolOptions {
    segment_size: 8 << 10,
    max_scan_page_messages: NonZeroUsize::new(7).unwrap(),
    max_cached_pages: 4,
    max_outbox_bytes: 16 << 10,
};
pub const IDENTITY_MIGRATION: FormatMigration = FormatMigration {
    migrate_envelope: |envelope| Some(envelope.into()),
    migrate_metadata: |_, value| Some(Some(value.into())),
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct SpoolModel {
    /// An envelope is modelled as a set, because amendments must be idempotent.
    pub messages: BTreeMap<SpoolId, (IndexStatus, BTreeSet<u8>, Vec<u8>)>,
    pub metadata: BTreeMap<String, Vec<u8>>,
    pub outbox_events: Vec<(u64, Vec<u8>)>,
    pub last_outbox_sequence: u64,
}

pub fn open_test_spool(path: &Path) -> Spool {
    Spool::open_with_options(path, IDENTITY_MIGRATION, TEST_OPTIONS).unwrap()
}

pub fn build_queued_status() -> IndexStatus {
    IndexStatus {
        pending_count: 1,
        ..IndexStatus::default()
    }
}

pub async fn add_message(spool: &Spool, id: SpoolId, content: &[u8]) {
    let mut message_buffer = spool.create_message_buffer();
    message_buffer.append_bytes(content).unwrap();
    spool
        .add_message(id, build_queued_status(), vec![0], message_buffer)
        .await
        .unwrap();
}

/// Reads the entire state of `spool`, and asserts that its totals and scans are consistent with
/// that state.
pub fn read_spool_state(spool: &Spool) -> SpoolModel {
    let mut model = SpoolModel {
        metadata: spool.list_metadata("").into_iter().collect(),
        outbox_events: spool.read_outbox_events(0, usize::MAX),
        last_outbox_sequence: spool.get_last_outbox_sequence(),
        ..SpoolModel::default()
    };
    let mut start_id = SpoolId::default();
    while let Some((id, _)) = spool.find_next_message(start_id).unwrap() {
        start_id = SpoolId {
            index: id.index + 1,
            ..id
        };
        let (Ok(Some(message)), Ok(Some(mut content))) =
            (spool.load_message(id), spool.open_content(id))
        else {
            continue;
        };
        let Ok(content) = content.read_chunk(usize::MAX) else {
            spool.quarantine_message(id).unwrap();
            continue;
        };
        assert_eq!(message.size, content.len() as u64);
        let envelope = message.envelope.into_iter().collect();
        model
            .messages
            .insert(id, (message.status, envelope, content));
    }
    check_totals(spool, &model);
    check_bulk_reads(spool, &model);
    model
}

fn check_totals(spool: &Spool, model: &SpoolModel) {
    let count_matching = |predicate: fn(&IndexStatus) -> bool| {
        model
            .messages
            .values()
            .filter(|(status, ..)| predicate(status))
            .count() as u64
    };
    let counts = MessageCounts {
        stored: count_matching(|_| true),
        queued: count_matching(|status| status.is_deliverable() && !status.is_scheduled),
        deferred: count_matching(|status| {
            status.is_deliverable() && !status.is_scheduled && !status.due_at.is_zero()
        }),
        scheduled: count_matching(|status| status.is_deliverable() && status.is_scheduled),
        held: count_matching(|status| status.is_held),
        failed: count_matching(|status| status.has_failed),
    };
    assert_eq!(spool.get_message_counts(), counts);
    let sum_over_flows = |get_field: fn(&FlowTotals) -> u64| {
        spool
            .list_flows()
            .iter()
            .map(|(_, flow_totals)| get_field(flow_totals))
            .sum::<u64>()
    };
    assert_eq!(
        [
            sum_over_flows(|flow_totals| flow_totals.messages),
            sum_over_flows(|flow_totals| flow_totals.deferred),
            sum_over_flows(|flow_totals| flow_totals.scheduled)
        ],
        [counts.queued, counts.deferred, counts.scheduled]
    );
}

fn check_bulk_reads(spool: &Spool, model: &SpoolModel) {
    for flow in 0..7 {
        let last_id = model.messages.keys().rfind(|id| id.flow == flow);
        assert_eq!(spool.find_last_id_in_flow(flow).unwrap().as_ref(), last_id);
    }
    let mut scanned_messages = Vec::new();
    let collect = |message: crate::SpoolMessage| {
        scanned_messages.push((message.id, BTreeSet::from_iter(message.envelope)));
        Ok(true)
    };
    spool
        .scan_messages(SpoolId::default(), |status| !status.is_held, collect)
        .unwrap();
    let mut visited_count = 0;
    let stop_at_ten = |_| {
        visited_count += 1;
        Ok(visited_count < 10)
    };
    spool
        .scan_messages(SpoolId::default(), |_| true, stop_at_ten)
        .unwrap();
    assert_eq!(visited_count, model.messages.len().min(10));
    let unheld_messages = model
        .messages
        .iter()
        .filter(|(_, (status, ..))| !status.is_held);
    assert_eq!(
        scanned_messages,
        Vec::from_iter(unheld_messages.map(|(id, message)| (*id, message.1.clone())))
    );
}

/// Returns the sequence number that covers all changes so far.
pub fn get_last_lsn(spool: &Spool) -> LogSequenceNumber {
    spool.shared.lock_write_queue().last_lsn
}

pub async fn apply_random_operation(
    spool: &Spool,
    model: &mut SpoolModel,
    rng: &mut Rng,
    step: u32,
) -> LogSequenceNumber {
    let ids: Vec<_> = model.messages.keys().copied().collect();
    match (rng.u8(..16), rng.choice(ids.clone())) {
        (0..=2, Some(id)) => {
            model.messages.remove(&id);
            spool.remove_message(id)
        }
        (operation_index @ 3..=7, Some(id)) => {
            // Favour the first message, so that it accumulates enough amendments to trigger an
            // envelope rewrite.
            let id = if operation_index < 6 { ids[0] } else { id };
            let (status, envelope, _) = model.messages.get_mut(&id).unwrap();
            *status = IndexStatus {
                pending_count: rng.u32(..3),
                due_at: Duration::from_secs(rng.u64(..2)),
                is_held: rng.bool(),
                has_failed: rng.bool(),
                is_scheduled: rng.bool(),
            };
            envelope.insert(step as u8);
            spool.amend_message(id, *status, vec![step as u8], || {
                envelope.iter().copied().collect()
            })
        }
        (8, _) => {
            let key = format!("note {}", rng.u8(..4));
            model.metadata.insert(key.clone(), vec![step as u8]);
            spool.set_metadata(key, Some(vec![step as u8]))
        }
        (9..=10, _) => {
            model.last_outbox_sequence += 1;
            model
                .outbox_events
                .push((model.last_outbox_sequence, vec![step as u8]));
            assert_eq!(
                spool.append_outbox_event(vec![step as u8]),
                model.last_outbox_sequence
            );
            spool.wait_for_sync(get_last_lsn(spool)).await;
            get_last_lsn(spool)
        }
        (11, _) => {
            let last_sequence = rng.u64(..=model.last_outbox_sequence);
            model
                .outbox_events
                .retain(|(sequence, _)| *sequence > last_sequence);
            spool.acknowledge_outbox_events(last_sequence);
            get_last_lsn(spool)
        }
        _ => {
            let id = SpoolId {
                flow: rng.u64(1..6),
                index: step,
            };
            let content: Vec<u8> = (0..rng.usize(1..1500)).map(|_| rng.u8(1..)).collect();
            add_message(spool, id, &content).await;
            model
                .messages
                .insert(id, (build_queued_status(), [0].into(), content));
            get_last_lsn(spool)
        }
    }
}

pub fn list_segments(path: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(path.join("journal-v2"))
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    paths.sort();
    paths
}

/// Copies the journal of the spool at `path` as a crash would leave it, even during compaction.
pub fn take_crash_snapshot(path: &Path) -> TempDir {
    loop {
        let (snapshot, segments_before) = (tempdir().unwrap(), list_segments(path));
        let journal = snapshot.path().join("journal-v2");
        fs::create_dir(&journal).unwrap();
        let is_copied = segments_before.iter().all(|source_path| {
            fs::copy(source_path, journal.join(source_path.file_name().unwrap())).is_ok()
        });
        if is_copied && list_segments(path) == segments_before {
            return snapshot;
        }
    }
}

pub async fn create_spool_with_ten_messages() -> (TempDir, SpoolModel) {
    let directory = tempdir().unwrap();
    let spool = open_test_spool(directory.path());
    for index in 0..10 {
        add_message(
            &spool,
            SpoolId {
                flow: u64::from(index) + 1,
                index,
            },
            &[b'a' + index as u8; 1000],
        )
        .await;
    }
    let model = read_spool_state(&spool);
    (directory, model)
}

pub fn wait_until(condition: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(20);
    while !condition() {
        assert!(Instant::now() < deadline);
        std::thread::sleep(Duration::from_millis(1));
    }
}

pub fn make_id(index: u32) -> SpoolId {
    SpoolId { flow: 1, index }
}
