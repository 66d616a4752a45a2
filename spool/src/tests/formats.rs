//! Tests of compatibility with older and newer formats.

use std::fs;
use std::time::Duration;

use minicbor::Encode;
use tempfile::tempdir;

use super::model::*;
use crate::SpoolId;
use crate::record::{FrameLocation, JournalRecord};

#[test]
fn decoder_skips_unknown_fields_and_variants() {
    #[derive(Encode)]
    #[cbor(map)]
    enum FutureRecord {
        #[n(2)]
        Remove {
            #[n(0)]
            id: SpoolId,
            #[n(7)]
            reason: &'static str,
        },
        #[n(99)]
        UnknownVariant,
    }
    let round_trip = |future_record: FutureRecord| {
        JournalRecord::from_bytes(&minicbor::to_vec(future_record).unwrap())
    };
    let remove = FutureRecord::Remove {
        id: make_id(5),
        reason: "sent",
    };
    assert!(matches!(round_trip(remove), Some(JournalRecord::Remove { id }) if id.index == 5));
    assert!(matches!(
        round_trip(FutureRecord::UnknownVariant),
        Some(JournalRecord::NoOp)
    ));
}

/// Returns a format 1 segment with `message_count` messages and one metadata entry.
fn build_v1_segment(message_count: u32) -> Vec<u8> {
    let status = (1u32, Duration::ZERO, false, false);
    let metadata_record = postcard::to_vec(&(3u8, "kept", Some(&[7u8][..]))).unwrap();
    let encode_add_record =
        |index| postcard::to_vec(&(0u8, (1u64, index), status, &[0u8][..])).unwrap();
    let add_records = (0..message_count).map(|index| (encode_add_record(index), &[b'x'; 1000][..]));
    let mut segment = Vec::new();
    for (record, content) in add_records.chain([(metadata_record, &[][..])]) {
        let location = FrameLocation {
            segment: 1,
            offset: segment.len() as u32,
            record_len: record.len() as u32,
            content_len: content.len() as u32,
        };
        let checksum = crc32fast::hash(content).to_le_bytes();
        segment.extend(
            [
                &location.encode_header(0xAB, &record),
                &record[..],
                content,
                &checksum,
            ]
            .concat(),
        );
    }
    segment
}

#[tokio::test]
async fn v1_segment_stays_readable_until_compaction_deletes_it() {
    let directory = tempdir().unwrap();
    let v1_journal_path = directory.path().join("journal-v1");
    let v1_segment_path = v1_journal_path.join("0000000001-000000ab.log");
    fs::create_dir(&v1_journal_path).unwrap();
    fs::write(&v1_segment_path, build_v1_segment(40)).unwrap();

    let spool = open_test_spool(directory.path());
    spool.amend_message(make_id(0), build_queued_status(), vec![1], Vec::new);
    add_message(&spool, make_id(40), b"new").await;
    let mut model = read_spool_state(&spool);
    assert_eq!((model.messages.len(), model.metadata.len()), (41, 1));
    assert_eq!(model.messages[&make_id(0)].1, [0, 1].into());
    drop(spool);
    assert!(fs::read(v1_segment_path).unwrap() == build_v1_segment(40));
    fs::remove_file(directory.path().join("clean")).unwrap();

    let spool = open_test_spool(directory.path());
    assert_eq!(read_spool_state(&spool), model);
    for index in 1..40 {
        model.messages.remove(&make_id(index));
        spool.remove_message(make_id(index));
    }
    wait_until(|| !v1_journal_path.exists());
    spool.wait_for_sync(get_last_lsn(&spool)).await;
    assert_eq!(
        read_spool_state(&open_test_spool(
            take_crash_snapshot(directory.path()).path()
        )),
        model
    );
}
