//! Fault injection: every acknowledged message is delivered or retained, and the relay restarts
//! without manual repair.

mod clocks;
mod corruption;
mod crashes;
pub mod disk_image;
mod disks;
mod full_disks;
mod permanent_failures;
mod shutdown;
mod spool_formats;
mod spool_replacement;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::harness::*;

/// Asserts that `provider` received every number in `acknowledged`, and returns the count of
/// duplicate deliveries.
#[track_caller]
fn assert_no_message_lost(provider: &MockProvider, acknowledged: &[usize]) -> usize {
    let mut delivered_numbers = list_sorted_numbers(provider);
    let delivery_count = delivered_numbers.len();
    delivered_numbers.dedup();
    let lost_numbers: Vec<_> = acknowledged
        .iter()
        .filter(|number| delivered_numbers.binary_search(number).is_err())
        .collect();
    assert!(
        lost_numbers.is_empty(),
        "acknowledged messages were lost: {lost_numbers:?}"
    );
    delivery_count - delivered_numbers.len()
}

/// Submits messages numbered from `first_number` over eight connections, and calls `inject_fault`
/// once `provider` has accepted 200 more. The fault must disconnect the clients. Returns the
/// numbers that were acknowledged with 250.
fn inject_fault_under_load(
    load_generator: LoadGenerator,
    first_number: usize,
    provider: &MockProvider,
    inject_fault: impl FnOnce(),
) -> Vec<usize> {
    let target_count = provider.count_accepted() + 200;
    let load_thread = std::thread::spawn(move || {
        LoadGenerator {
            connection_count: 8,
            ..load_generator
        }
        .send_messages(first_number.., TestMessage::from_number)
    });
    wait_until("the provider accepts 200 more messages", || {
        provider.count_accepted() >= target_count
    });
    inject_fault();
    load_thread.join().unwrap().acknowledged
}

/// Submits `message`, asserts that the submission fails, and returns the error text.
#[track_caller]
fn expect_rejection(relay: &TestRelay, message: TestMessage) -> String {
    relay
        .build_load_generator()
        .send_message(message)
        .unwrap_err()
        .to_string()
}

/// Copies `tests/fixtures/{name}` to `spool_directory`.
fn copy_fixture(name: &str, spool_directory: &Path) {
    let fixtures_directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures");
    copy_directory(&fixtures_directory.join(name), spool_directory);
}

fn copy_directory(source_path: &Path, destination_path: &Path) {
    run_command(
        Command::new("cp")
            .arg("-aT")
            .args([source_path, destination_path]),
        "",
    )
    .expect_success();
}

/// Returns every file at or below `path`, sorted.
fn list_files(path: &Path) -> Vec<PathBuf> {
    let Ok(entries) = fs::read_dir(path) else {
        return vec![path.into()];
    };
    let mut files: Vec<_> = entries
        .flat_map(|entry| list_files(&entry.unwrap().path()))
        .collect();
    files.sort();
    files
}
