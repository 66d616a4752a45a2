//! Tests of message buffers, and of the body files of large messages.

use std::fs;
use std::io::Read;
use std::path::Path;

use tempfile::tempdir;

use super::model::*;
use crate::{Spool, SpoolError, directory};

#[test]
fn message_buffer_reads_back_replaced_prefix_at_any_size() {
    let directory = tempdir().unwrap();
    let spool = open_test_spool(directory.path());
    for (size, replaced_len) in [(0, 0), (100, 100), (1_000_000, 10), (140_000, 135_000)] {
        let bytes: Vec<u8> = (0..size).map(|offset| (offset % 251) as u8).collect();
        let mut message_buffer = spool.create_message_buffer();
        bytes
            .chunks(999)
            .for_each(|chunk| message_buffer.append_bytes(chunk).unwrap());
        assert!(
            message_buffer
                .read_prefix(replaced_len)
                .unwrap()
                .starts_with(&bytes[..replaced_len])
        );
        message_buffer.replace_prefix(replaced_len, b"new".to_vec());
        let (reported_size, mut actual) = (message_buffer.get_size(), Vec::new());
        message_buffer
            .into_reader()
            .unwrap()
            .read_to_end(&mut actual)
            .unwrap();
        assert!(
            actual == [b"new", &bytes[replaced_len..]].concat()
                && reported_size == actual.len() as u64
        );
    }
}

/// Adds a 1.5 MB message at `index`, and returns its expected content.
async fn add_large_message(spool: &Spool, index: u32) -> Vec<u8> {
    let bytes: Vec<u8> = (0..1_500_000).map(|offset| (offset % 251) as u8).collect();
    let mut message_buffer = spool.create_message_buffer();
    for chunk in bytes.chunks(40_000).flat_map(|chunk| chunk.chunks(39_000)) {
        message_buffer.append_bytes(chunk).unwrap();
    }
    message_buffer.replace_prefix(100, b"new start".to_vec());
    spool
        .add_message(
            make_id(index),
            build_queued_status(),
            vec![0],
            message_buffer,
        )
        .await
        .unwrap();
    [b"new start", &bytes[100..]].concat()
}

fn count_body_files(path: &Path) -> usize {
    directory::list_directory(&path.join("bodies"))
        .unwrap()
        .len()
}

#[tokio::test]
async fn large_message_is_written_once_and_readable_at_any_chunk_size() {
    let directory = tempdir().unwrap();
    let spool = open_test_spool(directory.path());
    let expected = add_large_message(&spool, 0).await;
    assert!(spool.shared.lock_totals().live_bytes.values().sum::<u64>() < 200);
    assert_eq!(spool.get_flow_totals(1).bytes, expected.len() as u64);
    for first_chunk_len in [0, 1, 9, 10, 70_000] {
        let mut content = spool.open_content(make_id(0)).unwrap().unwrap();
        let mut actual = content.read_chunk(first_chunk_len).unwrap();
        assert_eq!(actual.len(), first_chunk_len);
        content.read_to_end(&mut actual).unwrap();
        assert!(actual == expected);
    }
}

#[tokio::test]
async fn body_file_survives_compaction_and_is_deleted_with_message() {
    let directory = tempdir().unwrap();
    let spool = open_test_spool(directory.path());
    let expected = add_large_message(&spool, 0).await;
    let first_segment = list_segments(directory.path()).remove(0);
    for index in 1..60 {
        add_message(&spool, make_id(index), &[b'x'; 1000]).await;
        spool.remove_message(make_id(index));
    }
    wait_until(|| !first_segment.exists());
    drop(spool);
    fs::remove_file(directory.path().join("clean")).unwrap();

    let spool = open_test_spool(directory.path());
    let mut content = spool.open_content(make_id(0)).unwrap().unwrap();
    spool.remove_message(make_id(0));
    wait_until(|| count_body_files(directory.path()) == 0);
    assert!(content.read_chunk(usize::MAX).unwrap() == expected);
}

#[tokio::test]
async fn recovery_deletes_orphaned_body_files() {
    let directory = tempdir().unwrap();
    add_large_message(&open_test_spool(directory.path()), 0).await;
    for name in ["draft-abc".into(), make_id(1).to_string()] {
        fs::write(directory.path().join("bodies").join(name), "orphaned").unwrap();
    }
    let spool = open_test_spool(directory.path());
    assert_eq!(
        (
            count_body_files(directory.path()),
            read_spool_state(&spool).messages.len()
        ),
        (1, 1)
    );
}

#[tokio::test]
async fn corrupt_body_file_is_quarantined() {
    let corruptions: [fn(&mut Vec<u8>); 2] =
        [|bytes| bytes[500_000] ^= 1, |bytes| bytes.truncate(1000)];
    for corrupt in corruptions {
        let directory = tempdir().unwrap();
        let spool = open_test_spool(directory.path());
        add_large_message(&spool, 0).await;
        let path = spool.shared.directory.get_body_path(make_id(0));
        let mut bytes = fs::read(&path).unwrap();
        corrupt(&mut bytes);
        fs::write(path, bytes).unwrap();
        assert!(read_spool_state(&spool).messages.is_empty());
        assert_eq!(
            (
                spool.count_quarantined_files(),
                count_body_files(directory.path())
            ),
            (2, 0)
        );
    }
}

#[tokio::test]
async fn missing_body_file_quarantines_message() {
    let directory = tempdir().unwrap();
    let spool = open_test_spool(directory.path());
    add_large_message(&spool, 0).await;
    fs::remove_file(spool.shared.directory.get_body_path(make_id(0))).unwrap();
    assert!(matches!(
        spool.open_content(make_id(0)),
        Err(SpoolError::Corrupt)
    ));
    assert_eq!(
        (
            spool.count_quarantined_files(),
            spool.get_message_counts().stored
        ),
        (1, 0)
    );
}

#[tokio::test]
async fn recovery_quarantines_body_file_of_corrupt_frame() {
    let directory = tempdir().unwrap();
    add_large_message(&open_test_spool(directory.path()), 0).await;
    let segment = list_segments(directory.path()).remove(0);
    let mut bytes = fs::read(&segment).unwrap();
    bytes[20] ^= 1;
    fs::write(segment, bytes).unwrap();
    fs::remove_file(directory.path().join("clean")).unwrap();
    drop(open_test_spool(directory.path()));
    assert!(
        directory
            .path()
            .join("damaged")
            .join(make_id(0).to_string())
            .exists()
    );
}
