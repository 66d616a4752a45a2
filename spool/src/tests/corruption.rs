//! Tests of corrupt journal and index files.

use std::fs;
use std::path::Path;

use fastrand::Rng;

use super::model::*;
use crate::index;

#[tokio::test]
async fn bit_flip_quarantines_exactly_one_message() {
    let mut rng = Rng::with_seed(1);
    for iteration in 0..60 {
        let (directory, model) = create_spool_with_ten_messages().await;
        let segment = rng.choice(list_segments(directory.path())).unwrap();
        let mut bytes = fs::read(&segment).unwrap();
        let byte_offset = if iteration % 3 == 0 {
            rng.usize(..32)
        } else {
            rng.usize(..bytes.len())
        };
        bytes[byte_offset] ^= 1 << rng.u8(..8);
        fs::write(segment, bytes).unwrap();
        if iteration % 2 == 0 {
            fs::remove_file(directory.path().join("clean")).unwrap();
        }
        let spool = open_test_spool(directory.path());
        let remaining_messages = read_spool_state(&spool).messages;
        assert_eq!(
            (remaining_messages.len(), spool.count_quarantined_files()),
            (9, 1),
            "iteration {iteration}, byte {byte_offset}"
        );
        assert!(
            remaining_messages
                .iter()
                .all(|(id, message)| model.messages[id] == *message)
        );
    }
}

#[tokio::test]
async fn corrupt_or_missing_index_is_rebuilt() {
    let corruptions: [fn(&Path); 3] = [
        |index_path| fs::remove_dir_all(index_path).unwrap(),
        |index_path| fs::write(index_path.join("db"), b"invalid!").unwrap(),
        |index_path| {
            let mut bytes = fs::read(index_path.join("db")).unwrap();
            bytes[200] ^= 1;
            fs::write(index_path.join("db"), bytes).unwrap();
        },
    ];
    for corrupt in corruptions {
        let (directory, model) = create_spool_with_ten_messages().await;
        corrupt(&directory.path().join("index"));
        assert_eq!(read_spool_state(&open_test_spool(directory.path())), model);
    }
}

#[tokio::test]
async fn index_is_rebuilt_after_runtime_failure() {
    let (directory, mut model) = create_spool_with_ten_messages().await;
    let spool = open_test_spool(directory.path());
    spool.shared.lock_catalog().index =
        index::MessageIndex::new_failed(spool.shared.directory.clone());
    let (id, _) = model.messages.pop_first().unwrap();
    spool.wait_for_sync(spool.remove_message(id)).await;
    wait_until(|| spool.find_next_message(id).is_ok());
    assert_eq!(read_spool_state(&spool), model);
}

#[tokio::test]
async fn stale_index_restored_at_runtime_is_rejected() {
    let (directory, _) = create_spool_with_ten_messages().await;
    let (index_path, copy_path) = (
        directory.path().join("index"),
        directory.path().join("copy"),
    );
    let copy_status = std::process::Command::new("cp")
        .arg("-a")
        .args([&index_path, &copy_path])
        .status();
    assert!(copy_status.unwrap().success());
    let spool = open_test_spool(directory.path());
    fs::remove_dir_all(&index_path).unwrap();
    fs::rename(copy_path, index_path).unwrap();
    add_message(&spool, make_id(99), b"new").await;
    drop(spool);
    assert_eq!(
        read_spool_state(&open_test_spool(directory.path()))
            .messages
            .len(),
        11
    );
}

#[tokio::test]
async fn checksum_rejects_content_copied_from_another_frame() {
    let (directory, _) = create_spool_with_ten_messages().await;
    let segment = list_segments(directory.path()).remove(0);
    let mut bytes = fs::read(&segment).unwrap();
    let find_content_offset = |fill_byte| {
        bytes
            .windows(1000)
            .position(|content| content == [fill_byte; 1000])
            .unwrap()
    };
    let (first_offset, second_offset) = (find_content_offset(b'a'), find_content_offset(b'b'));
    bytes.copy_within(second_offset..second_offset + 1004, first_offset);
    fs::write(segment, bytes).unwrap();
    let spool = open_test_spool(directory.path());
    assert_eq!(
        (
            read_spool_state(&spool).messages.len(),
            spool.count_quarantined_files()
        ),
        (9, 1)
    );
}
