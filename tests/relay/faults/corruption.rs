//! Spool files that are corrupted or replaced while the relay is stopped.

use super::*;

/// Returns a paused relay with ten queued messages, after a graceful shutdown.
fn create_relay_with_backlog(provider: &MockProvider) -> TestRelay {
    let mut relay = TestRelay::start_paused_daemon(ConfigBuilder::new(provider));
    relay.send_messages(0..10);
    relay.stop_daemon();
    relay
}

/// Rewrites the newest journal segment. `corrupt_bytes` receives its content and the byte offset of
/// the subject of message `number`.
fn corrupt_journal(
    relay: &TestRelay,
    number: usize,
    corrupt_bytes: impl FnOnce(&mut Vec<u8>, usize),
) {
    let segment = list_files(&relay.resolve_path("spool/journal-v2"))
        .pop()
        .unwrap();
    let mut bytes = fs::read(&segment).unwrap();
    let offset =
        memchr::memmem::find(&bytes, format!("Subject: Message {number}").as_bytes()).unwrap();
    corrupt_bytes(&mut bytes, offset);
    fs::write(segment, bytes).unwrap();
}

fn deliver_backlog(relay: &mut TestRelay) {
    relay.restart_daemon();
    relay.run_cli(&["resume"]).expect_success();
    relay.wait_for_status("/queued", 0);
}

#[test]
fn journal_truncates_torn_tail_and_accepts_new_records() {
    let provider = start_provider();
    let mut relay = create_relay_with_backlog(&provider);
    corrupt_journal(&relay, 9, std::vec::Vec::truncate);
    relay.restart_daemon();
    relay.send_messages([10]);
    relay.kill_daemon();
    deliver_backlog(&mut relay);
    assert_eq!(
        list_sorted_numbers(&provider),
        [0, 1, 2, 3, 4, 5, 6, 7, 8, 10]
    );
    assert_eq!(relay.get_status()["damaged"], 0);
}

#[test]
fn bit_flip_quarantines_and_reports_one_message() {
    // After a clean shutdown the corruption is detected at delivery, and otherwise at startup.
    for is_clean_shutdown in [true, false] {
        let provider = start_provider();
        let mut relay = create_relay_with_backlog(&provider);
        corrupt_journal(&relay, 4, |bytes, offset| bytes[offset] ^= 1);
        if !is_clean_shutdown {
            fs::remove_file(relay.resolve_path("spool/clean")).unwrap();
        }
        deliver_backlog(&mut relay);
        assert_eq!(list_sorted_numbers(&provider), [0, 1, 2, 3, 5, 6, 7, 8, 9]);
        assert_eq!(provider.count_accepted(), 9);

        let [quarantined_file] = &list_files(&relay.resolve_path("spool/damaged"))[..] else {
            panic!("expected exactly one file in spool/damaged")
        };
        assert!(
            String::from_utf8_lossy(&fs::read(quarantined_file).unwrap())
                .contains("Rubject: Message 4")
        );
        assert!(
            relay
                .read_log()
                .contains(quarantined_file.to_str().unwrap())
        );
        assert_eq!(relay.get_status()["problems"][0]["kind"], "damage");
        fs::remove_file(quarantined_file).unwrap();
        relay.run_cli(&["status", "--check"]).expect_success();
    }
}

#[test]
fn quarantine_is_retried_after_io_error() {
    let provider = start_provider();
    let mut relay = create_relay_with_backlog(&provider);
    corrupt_journal(&relay, 0, |bytes, offset| bytes[offset] ^= 1);
    relay.write_config(
        ConfigBuilder::new(&provider).with_global_keys("[retry]\nmessage_first = '50ms'"),
    );
    fs::write(
        relay.resolve_path("spool/damaged"),
        "a regular file at the path of the directory",
    )
    .unwrap();
    relay.restart_daemon();
    relay.run_cli(&["resume"]).expect_success();
    wait_for_accepted_count(&provider, 9);
    relay.wait_for_log_text("ERROR");
    fs::remove_file(relay.resolve_path("spool/damaged")).unwrap();
    relay.wait_for_status("/queued", 0);
    assert_eq!(relay.get_status()["damaged"], 1);
}

#[test]
fn corrupt_or_missing_index_is_rebuilt() {
    let index_faults: [fn(PathBuf); 2] = [
        |index_directory| fs::remove_dir_all(index_directory).unwrap(),
        |index_directory| {
            list_files(&index_directory)
                .iter()
                .for_each(|file| fs::write(file, "nonsense").unwrap());
        },
    ];
    for corrupt_index in index_faults {
        let provider = start_provider();
        let mut relay = create_relay_with_backlog(&provider);
        corrupt_index(relay.resolve_path("spool/index"));
        deliver_backlog(&mut relay);
        assert_eq!(list_sorted_numbers(&provider), Vec::from_iter(0..10));
        assert!(relay.read_log().contains("reading its journal"));
    }
}

#[test]
fn newer_spool_format_is_rejected_and_unmodified() {
    let relay = create_relay_with_backlog(&start_provider());
    fs::rename(
        relay.resolve_path("spool/journal-v2"),
        relay.resolve_path("spool/journal-v3"),
    )
    .unwrap();
    let read_spool_files = || -> Vec<_> {
        list_files(&relay.resolve_path("spool"))
            .into_iter()
            .map(|file| (fs::read(&file).ok(), file))
            .collect()
    };
    let original_files = read_spool_files();
    for command in ["serve", "status", "drain"] {
        let CommandOutput {
            exit_code, stderr, ..
        } = relay.run_cli(&[command]);
        assert!(
            exit_code != 0 && stderr.contains("written by a newer smtp-pacer"),
            "{command}: {exit_code} {stderr}"
        );
    }
    assert!(
        read_spool_files() == original_files && !relay.resolve_path("spool/journal-v2").exists()
    );
}
