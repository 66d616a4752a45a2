//! Tests of an open spool: compaction, locking, the outbox, and replaced files.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use tempfile::tempdir;

use super::model::*;
use crate::{Spool, SpoolError, SpoolId};

const SYNC_TIMEOUT: Duration = Duration::from_secs(20);

#[tokio::test]
async fn compaction_reclaims_space_and_preserves_live_data() {
    let directory = tempdir().unwrap();
    let spool = open_test_spool(directory.path());
    spool.set_metadata("kept".into(), Some(vec![7]));
    for index in 0..200 {
        add_message(&spool, SpoolId { flow: 1, index }, &[b'x'; 1000]).await;
    }
    (1..200).for_each(|index| _ = spool.remove_message(SpoolId { flow: 1, index }));
    wait_until(|| list_segments(directory.path()).len() <= 3);
    let recovered = read_spool_state(&open_test_spool(
        take_crash_snapshot(directory.path()).path(),
    ));
    assert_eq!(
        (recovered.messages.len(), recovered.metadata["kept"][0]),
        (1, 7)
    );
}

#[tokio::test]
async fn spool_enforces_lock_permissions_and_format_version() {
    let (directory, _) = create_spool_with_ten_messages().await;
    let spool = open_test_spool(directory.path());
    assert!(matches!(
        Spool::open_directory(directory.path(), IDENTITY_MIGRATION),
        Err(SpoolError::InUse(_))
    ));
    drop(spool);
    for entry in fs::read_dir(directory.path()).unwrap() {
        assert_eq!(
            entry.unwrap().metadata().unwrap().permissions().mode() & 0o077,
            0
        );
    }
    fs::create_dir(directory.path().join("journal-v3")).unwrap();
    assert!(matches!(
        Spool::open_directory(directory.path(), IDENTITY_MIGRATION),
        Err(SpoolError::NewerFormat(_))
    ));
    assert!(directory.path().join("clean").exists());
}

#[test]
fn spool_id_round_trips_through_file_name() {
    let id = SpoolId {
        flow: 1_798_916_136_000_000,
        index: 0x1F,
    };
    assert_eq!(
        SpoolId::from_file_name(&id.to_string().to_lowercase()),
        Some(id)
    );
    assert_eq!(SpoolId::from_file_name("1F"), None);
}

#[tokio::test]
async fn accepting_mail_does_not_block_on_catalog_lock() {
    let (directory, _) = create_spool_with_ten_messages().await;
    let spool = open_test_spool(directory.path());
    let catalog_guard = spool.shared.lock_catalog();
    assert_eq!(
        (
            spool.get_message_counts().queued,
            spool.count_flows(),
            spool.get_flow_totals(1).messages
        ),
        (10, 10, 1)
    );
    assert_eq!(spool.get_write_error(), None);
    spool.set_metadata("note".into(), Some(vec![1]));
    spool.append_outbox_event(vec![1]);
    let mut add_future = std::pin::pin!(add_message(&spool, make_id(99), b"new"));
    let mut context = std::task::Context::from_waker(std::task::Waker::noop());
    assert!(add_future.as_mut().poll(&mut context).is_pending());
    drop(catalog_guard);
    add_future.await;
    assert_eq!(spool.get_message_counts().queued, 11);
}

#[test]
fn full_outbox_drops_and_counts_oldest_events() {
    let directory = tempdir().unwrap();
    let spool = open_test_spool(directory.path());
    for _ in 0..100 {
        spool.append_outbox_event(vec![7; 1000]);
    }
    assert!(spool.block_until_synced(SYNC_TIMEOUT));
    let retained_events = spool.read_outbox_events(0, usize::MAX);
    assert!((10..=TEST_OPTIONS.max_outbox_bytes / 1000).contains(&(retained_events.len() as u64)));
    assert_eq!(
        spool.get_dropped_event_count(),
        100 - retained_events.len() as u64
    );
    assert_eq!(retained_events[0].0, spool.get_dropped_event_count() + 1);
    assert_eq!(
        open_test_spool(take_crash_snapshot(directory.path()).path())
            .read_outbox_events(0, usize::MAX),
        retained_events
    );
}

#[tokio::test]
async fn outbox_sequence_survives_compaction_of_last_event() {
    let directory = tempdir().unwrap();
    let spool = open_test_spool(directory.path());
    spool.acknowledge_outbox_events(spool.append_outbox_event(vec![1]));
    assert!(spool.block_until_synced(SYNC_TIMEOUT));
    let first_segment = list_segments(directory.path()).remove(0);
    for index in 0..20 {
        add_message(&spool, make_id(index), &[b'x'; 1000]).await;
        spool.remove_message(make_id(index));
    }
    wait_until(|| !first_segment.exists());
    assert_eq!(
        open_test_spool(take_crash_snapshot(directory.path()).path()).append_outbox_event(vec![2]),
        2
    );
}

#[tokio::test]
async fn add_message_fails_while_directory_is_moved() {
    let parent = tempdir().unwrap();
    let (path, moved_path) = (parent.path().join("spool"), parent.path().join("moved"));
    let spool = open_test_spool(&path);
    add_message(&spool, make_id(0), b"before").await;
    fs::rename(&path, &moved_path).unwrap();
    let add_result = spool
        .add_message(
            make_id(1),
            build_queued_status(),
            vec![0],
            spool.create_message_buffer(),
        )
        .await;
    assert!(matches!(add_result, Err(SpoolError::DirectoryMoved(_))));
    assert!(
        spool
            .get_write_error()
            .unwrap()
            .contains("moved, removed or replaced")
    );
    spool.wait_for_sync(spool.remove_message(make_id(0))).await;
    assert!(!path.exists());

    fs::rename(&moved_path, &path).unwrap();
    add_message(&spool, make_id(2), b"after").await;
    let recovered = read_spool_state(&open_test_spool(take_crash_snapshot(&path).path())).messages;
    assert_eq!(Vec::from_iter(recovered.into_keys()), [make_id(2)]);
}

#[tokio::test]
async fn add_message_fails_on_replaced_segment() {
    let directory = tempdir().unwrap();
    let spool = open_test_spool(directory.path());
    add_message(&spool, make_id(0), b"before").await;
    let (segment, copy_path) = (
        list_segments(directory.path()).remove(0),
        directory.path().join("copy"),
    );
    fs::copy(&segment, &copy_path).unwrap();
    fs::rename(copy_path, segment).unwrap();
    assert!(
        spool
            .add_message(
                make_id(1),
                build_queued_status(),
                vec![0],
                spool.create_message_buffer()
            )
            .await
            .is_err()
    );
    add_message(&spool, make_id(2), b"after").await;
    let recovered = read_spool_state(&open_test_spool(
        take_crash_snapshot(directory.path()).path(),
    ))
    .messages;
    assert_eq!(
        Vec::from_iter(recovered.into_keys()),
        [make_id(0), make_id(2)]
    );
}
