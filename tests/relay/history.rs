//! The `history` command: recorded events, crash recovery, and isolation of delivery from history
//! failures.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::process::Command;

use rusqlite::Connection;
use serde_json::{Value, json};

use crate::faults::disk_image::DiskImage;
use crate::harness::*;

pub fn query_history(relay: &TestRelay, filter: &[&str]) -> Vec<Value> {
    let output = relay
        .run_cli(&[&["history", "--json"], filter].concat())
        .expect_success();
    let parse_line = |line| serde_json::from_str(line).unwrap();
    output.lines().map(parse_line).collect()
}

/// Returns the text of the problem of `kind` in `status`, or an empty string if there is none.
pub fn get_problem_text(relay: &TestRelay, kind: &str) -> String {
    let status = relay.get_status();
    let mut problems = status["problems"].as_array().unwrap().iter();
    let problem = problems.find(|problem| problem["kind"] == kind);
    problem.map_or(String::new(), |problem| {
        problem["text"].as_str().unwrap().into()
    })
}

/// Starts a provider that rejects `gone@example.net` with 550 and defers `full@example.net` with
/// 452.
pub fn start_rejecting_provider() -> MockProvider {
    let provider = start_provider();
    reject_recipients(
        &provider,
        &[
            ("gone@example.net", UNKNOWN_USER_REPLY),
            ("full@example.net", MAILBOX_FULL_REPLY),
        ],
    );
    provider
}

/// Returns whether any spool file whose name starts with `prefix` contains `text`.
pub fn has_text_in_spool_files(relay: &TestRelay, prefix: &str, text: &str) -> bool {
    let files = fs::read_dir(relay.resolve_path("spool")).unwrap().flatten();
    files
        .filter(|file| file.file_name().to_string_lossy().starts_with(prefix))
        .any(|file| String::from_utf8_lossy(&fs::read(file.path()).unwrap()).contains(text))
}

/// Returns a JSON array with the value of `field` for each object in `list`.
fn collect_field(list: &Value, field: &str) -> Value {
    let items = list.as_array().unwrap().iter();
    items.map(|item| item[field].clone()).collect()
}

fn deliver_messages(relay: &TestRelay, numbers: std::ops::Range<usize>) {
    relay.send_messages(numbers);
    relay.wait_for_status("/queued", 0);
}

#[test]
fn history_records_recipient_outcomes_and_attempts() {
    let provider = start_rejecting_provider();
    let relay =
        TestRelay::start_daemon(ConfigBuilder::new(&provider).with_upstream_keys("name = 'mock'"));
    let recipients = ["ann@example.net", "gone@example.net", "full@example.net"];
    relay.send_message(TestMessage::from_number(7).with_recipients(recipients));
    for event in [" sent ", " failed ", " deferred "] {
        relay.wait_for_log_text(event);
    }
    let [record] = &query_history(&relay, &["--to", "ANN@example.net"])[..] else {
        panic!("expected exactly one history record");
    };
    assert_eq!(record["subject"], "Message 7");
    assert_eq!(record["message_id"], "<7@example.com>");
    let states = collect_field(&record["recipients"], "state");
    assert_eq!(states, json!(["delivered", "failed", "deferred"]));
    assert_eq!(record["recipients"][1]["reply"], "550 5.1.1 No such user");
    assert_eq!(record["events"][1]["upstream"], "mock");

    let id = record["id"].as_str().unwrap();
    relay
        .run_cli(&["queue", "delete", "--yes", id])
        .expect_success();
    let record = &query_history(&relay, &[id])[0];
    let states = collect_field(&record["recipients"], "state");
    assert_eq!(states, json!(["delivered", "failed", "deleted"]));
    let text = relay
        .run_cli(&["history", "--message-id", "7@example.com"])
        .expect_success();
    let expected_failure = "failed for gone@example.net via mock: 550 5.1.1 No such user\n";
    assert!(
        text.contains(expected_failure) && text.contains(" deleted by "),
        "{text}"
    );
    assert!(!has_text_in_spool_files(&relay, "history", "Hello."));
    assert!(!relay.read_log().contains("Message 7"));
}

#[test]
fn history_records_hold_and_expiry_events() {
    let provider = start_provider();
    let relay = TestRelay::start_paused_daemon(
        ConfigBuilder::new(&provider).with_global_keys("[max_age]\nnormal = '1ms'"),
    );
    relay.send_message(TestMessage::from_number(0).with_high_priority());
    relay
        .run_cli(&["queue", "hold", "--lane", "high"])
        .expect_success();
    relay.send_messages(1..2);
    relay.run_cli(&["resume"]).expect_success();
    relay.wait_for_status("/failed", 1);
    assert_eq!(
        query_history(&relay, &["--held"])[0]["subject"],
        "Message 0"
    );
    relay
        .run_cli(&["queue", "delete", "--yes", "--failed"])
        .expect_success();
    let record = &query_history(&relay, &["--to", "user1@example.net"])[0];
    assert_eq!(record["state"], "expired");
    let events = collect_field(&record["events"], "event");
    assert_eq!(events, json!(["accepted", "expired", "deleted"]));
}

#[test]
fn history_applies_filters_and_lists_newest_first() {
    let provider = start_provider();
    let relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
    deliver_messages(&relay, 0..12);
    let query_subjects = |filter| collect_field(&query_history(&relay, filter).into(), "subject");
    assert_eq!(
        query_subjects(&["-n", "2"]),
        json!(["Message 11", "Message 10"])
    );
    assert_eq!(
        query_subjects(&["--subject", "message 1*", "--since", "1h"]),
        json!(["Message 11", "Message 10", "Message 1"])
    );
    for filter in [
        &["--since", "0s"][..],
        &["--older-than", "1h"],
        &["--failed"],
    ] {
        assert_eq!(query_history(&relay, filter).len(), 0, "{filter:?}");
    }
    let no_match_output = relay.run_cli(&["history", "--to", "user1"]);
    assert!(
        no_match_output.stderr.contains("put * on each side"),
        "{no_match_output:?}"
    );
    assert_eq!(
        relay.run_cli(&["history", "6643C7A47FB22000000"]).exit_code,
        66
    );
}

/// Calls `crash_relay` during delivery, three times. After each crash, asserts that every message
/// is queued or recorded as delivered, and that the history has no more `sent` events than
/// `provider` accepted messages.
fn assert_history_survives_crashes(
    provider: &MockProvider,
    config: ConfigBuilder,
    crash_relay: impl Fn(&mut TestRelay),
) {
    let mut relay = TestRelay::start_daemon(config);
    for round in 1..=3 {
        submit_messages_while_paused(&relay, || {
            relay.send_messages(round * 200 - 200..round * 200);
        });
        wait_for_accepted_count(provider, round * 200 - 100);
        crash_relay(&mut relay);
        let records = query_history(&relay, &[]);
        let queue_json = relay.run_cli(&["queue", "list", "--json"]).expect_success();
        for number in 0..round * 200 {
            let subject = format!("Message {number}");
            let record = records.iter().find(|record| record["subject"] == subject);
            let is_delivered = record.is_some_and(|record| record["state"] == "delivered");
            assert!(
                is_delivered || queue_json.contains(&format!("{subject:?}")),
                "{subject}"
            );
        }
        let events = records
            .iter()
            .map(|record| collect_field(&record["events"], "event"));
        let sent_counts = events.map(|events| events.to_string().matches("sent").count());
        assert!(sent_counts.sum::<usize>() <= provider.count_accepted());
        relay.restart_daemon();
    }
}

#[test]
fn history_loses_no_outcome_after_crash() {
    let provider = start_provider();
    assert_history_survives_crashes(
        &provider,
        ConfigBuilder::new(&provider),
        TestRelay::kill_daemon,
    );
}

#[test]
#[ignore = "needs root, to mount a disk"]
fn history_loses_no_outcome_after_power_loss() {
    let (provider, disk) = (start_provider(), DiskImage::with_size("512M"));
    assert_history_survives_crashes(&provider, disk.build_config(&provider), |relay| {
        disk.simulate_power_loss(relay);
    });
}

#[test]
fn locked_history_raises_problem_and_loses_no_events_after_crash() {
    let provider = start_provider();
    let mut relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
    deliver_messages(&relay, 0..1);
    assert_eq!(query_history(&relay, &[]).len(), 1);
    let locking_connection = Connection::open(relay.resolve_path("spool/history.db")).unwrap();
    locking_connection.execute_batch("BEGIN IMMEDIATE").unwrap();
    deliver_messages(&relay, 1..50);
    wait_until("the status reports a locked history", || {
        get_problem_text(&relay, "history").contains("locked")
    });
    assert!(relay.run_cli(&["history"]).stderr.contains("locked"));
    relay.kill_daemon();
    relay.restart_daemon();
    drop(locking_connection);
    let records = query_history(&relay, &[]);
    assert_eq!(
        collect_field(&records.into(), "state"),
        json!(vec!["delivered"; 50])
    );
    assert_eq!(get_problem_text(&relay, "history"), "");
}

#[test]
fn corrupt_history_is_quarantined_and_recreated() {
    let provider = start_provider();
    let mut relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
    deliver_messages(&relay, 0..1);
    relay.stop_daemon();
    fs::write(relay.resolve_path("spool/history.db"), [b'x'; 8192]).unwrap();
    relay.restart_daemon();
    deliver_messages(&relay, 1..3);
    assert_eq!(query_history(&relay, &[]).len(), 2);
    assert!(get_problem_text(&relay, "history").contains("history.db.damaged"));
    fs::remove_file(relay.resolve_path("spool/history.db.damaged")).unwrap();
    wait_until("the history problem clears", || {
        get_problem_text(&relay, "history").is_empty()
    });
}

#[test]
fn history_with_newer_schema_is_unmodified_and_deletable_while_running() {
    let provider = start_provider();
    let mut relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
    deliver_messages(&relay, 0..1);
    relay.stop_daemon();
    let path = relay.resolve_path("spool/history.db");
    let connection = Connection::open(&path).unwrap();
    connection.pragma_update(None, "user_version", 2).unwrap();
    drop(connection);
    let original_bytes = fs::read(&path).unwrap();
    relay.restart_daemon();
    deliver_messages(&relay, 1..3);
    assert!(relay.run_cli(&["history"]).stderr.contains("newer"));
    assert!(get_problem_text(&relay, "history").contains("newer"));
    assert!(fs::read(&path).unwrap() == original_bytes);

    fs::remove_file(&path).unwrap();
    assert_eq!(query_history(&relay, &[]).len(), 2);
    fs::remove_file(&path).unwrap();
    deliver_messages(&relay, 3..4);
    assert_eq!(query_history(&relay, &[]).len(), 1);
    assert_eq!(get_problem_text(&relay, "history"), "");
}

#[test]
fn history_database_works_with_new_journal() {
    let provider = start_provider();
    let mut old_relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
    deliver_messages(&old_relay, 0..20);
    old_relay.stop_daemon();
    let mut new_relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
    new_relay.stop_daemon();
    fs::copy(
        old_relay.resolve_path("spool/history.db"),
        new_relay.resolve_path("spool/history.db"),
    )
    .unwrap();
    new_relay.restart_daemon();
    deliver_messages(&new_relay, 20..21);
    assert_eq!(query_history(&new_relay, &[]).len(), 21);
}

#[test]
fn full_history_evicts_oldest_and_raises_problem_until_limit_grows() {
    let provider = start_provider();
    let build_config = |size| {
        ConfigBuilder::new(&provider).with_global_keys(&format!("[history]\nmax_size = '{size}'"))
    };
    let mut relay = TestRelay::start_daemon(build_config("1MB"));
    let padding = "x".repeat(50);
    for number in 0..150 {
        let addresses = (0..100).map(|index| format!("{number}.{index}.{padding}@example.net"));
        relay.send_message(TestMessage::from_number(number).with_recipients(addresses));
    }
    relay.wait_for_status("/queued", 0);
    wait_until("the status reports a full history", || {
        get_problem_text(&relay, "history").contains("full at 1.0 MB")
    });
    assert_eq!(
        query_history(&relay, &["--subject", "Message 149"]).len(),
        1
    );
    assert_eq!(query_history(&relay, &["--subject", "Message 0"]).len(), 0);
    assert!(relay.reload_config(build_config("1GB")));
    wait_until("the history problem clears", || {
        get_problem_text(&relay, "history").is_empty()
    });
}

#[test]
fn history_retention_purges_records_and_zero_deletes_database() {
    let provider = start_provider();
    let build_config = |keep| {
        ConfigBuilder::new(&provider).with_global_keys(&format!("[history]\nkeep = '{keep}'"))
    };
    let mut relay = TestRelay::start_daemon(build_config("1h"));
    deliver_messages(&relay, 0..1);
    assert_eq!(query_history(&relay, &[]).len(), 1);
    assert!(relay.reload_config(build_config("1s")));
    wait_until("the record is purged", || {
        !has_text_in_spool_files(&relay, "history", "user0@")
    });
    assert!(relay.reload_config(build_config("0s")));
    deliver_messages(&relay, 1..2);
    assert!(
        relay
            .run_cli(&["history"])
            .stderr
            .contains("No history is kept")
    );
    assert!(!relay.resolve_path("spool/history.db").exists());
    assert!(!relay.reload_config(build_config("soon")));
}

#[test]
fn history_forget_erases_address_and_files_stay_private() {
    let provider = start_provider();
    let relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
    deliver_messages(&relay, 0..20);
    let output = relay.run_cli(&["history", "forget", "--to", "User3@example.net"]);
    assert!(
        output
            .expect_success()
            .contains("Messages in the history: 1.")
    );
    assert!(!has_text_in_spool_files(&relay, "history", "user3@"));
    assert!(has_text_in_spool_files(&relay, "history", "user4@"));
    assert_eq!(query_history(&relay, &[]).len(), 19);
    assert_eq!(
        relay.run_cli(&["history", "forget", "--to", "*"]).exit_code,
        64
    );
    for name in ["history.db", "history.db-wal", "history.db-shm"] {
        let file = relay.resolve_path("spool").join(name).metadata().unwrap();
        assert_eq!(file.permissions().mode() & 0o777, 0o600, "{name}");
    }

    relay.pause_sending();
    relay.send_messages(3..4);
    let output = relay.run_cli(&["history", "forget", "--to", "user3@example.net"]);
    assert!(output.expect_success().contains("The queue still has mail"));
}

#[test]
#[ignore = "needs root"]
fn history_preserves_file_ownership_under_root_and_denies_other_users() {
    const NOBODY: u32 = 65534;
    let provider = start_provider();
    let mut relay = TestRelay::start_paused_daemon(
        ConfigBuilder::new(&provider).with_global_keys("[history]\nkeep = '0s'"),
    );
    relay.send_messages(0..2);
    relay.stop_daemon();
    relay.write_config(ConfigBuilder::new(&provider));
    let mut chown = Command::new("chown");
    run_command(chown.args(["-R", "65534"]).arg(relay.resolve_path("")), "").expect_success();

    relay
        .run_cli(&["queue", "hold", "--to", "*"])
        .expect_success();
    assert_eq!(query_history(&relay, &["--held"]).len(), 2);
    relay
        .run_cli(&["history", "forget", "--to", "user0@example.net"])
        .expect_success();
    for file in fs::read_dir(relay.resolve_path("spool")).unwrap().flatten() {
        assert_eq!(file.metadata().unwrap().uid(), NOBODY, "{file:?}");
    }

    let mut unprivileged_command = Command::new(relay.copy_binary_for_other_users());
    unprivileged_command.env("SMTP_PACER_CONFIG", relay.get_config_path());
    let denied_output = run_command(unprivileged_command.arg("history").uid(NOBODY - 1), "");
    assert!(
        denied_output.exit_code == 77 && denied_output.stderr.contains("only the relay's user"),
        "{denied_output:?}"
    );
}

#[test]
fn history_records_schedule_time_and_releasing_user() {
    let provider = start_provider();
    let relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
    relay.send_message(TestMessage::from_number(0).with_header("X-Pacer-Send-At: 8h"));
    let accepted_event = &query_history(&relay, &["--scheduled"])[0]["events"][0];
    let parse_timestamp = |name: &str| {
        accepted_event[name]
            .as_str()
            .unwrap()
            .parse::<jiff::Timestamp>()
            .unwrap()
    };
    let delay = parse_timestamp("until").duration_since(parse_timestamp("at"));
    assert_eq!((delay.as_secs_f64() / 3600.0).round(), 8.0);
    relay
        .run_cli(&["queue", "release", "--scheduled"])
        .expect_success();
    relay.wait_for_log_text(" sent ");
    let events = &query_history(&relay, &[])[0]["events"];
    assert_eq!(
        collect_field(events, "event"),
        json!(["accepted", "released", "sent"])
    );
    assert!(events[1]["by"].is_string());
}

#[test]
fn long_running_reader_cannot_grow_wal_without_bound() {
    let provider = start_provider();
    let relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
    deliver_messages(&relay, 0..1);
    assert_eq!(query_history(&relay, &[]).len(), 1);
    let open_database = || Connection::open(relay.resolve_path("spool/history.db")).unwrap();
    let reader = open_database();
    let begin_read_sql = "BEGIN; CREATE TEMP TABLE seen AS SELECT * FROM outbox";
    reader.execute_batch(begin_read_sql).unwrap();
    let grow_wal_sql = "PRAGMA synchronous = OFF; CREATE TABLE filler AS SELECT zeroblob(70000000)";
    open_database().execute_batch(grow_wal_sql).unwrap();
    deliver_messages(&relay, 1..2);
    wait_until("the status reports the long-running reader", || {
        get_problem_text(&relay, "history").contains("keeps reading")
    });
    drop(reader);
    assert_eq!(query_history(&relay, &[]).len(), 2);
    assert!(
        relay
            .resolve_path("spool/history.db-wal")
            .metadata()
            .unwrap()
            .len()
            < 1_000_000
    );
}

#[test]
#[ignore = "needs root, to mount a small disk"]
fn full_disk_defers_history_events_and_delivery_continues() {
    let (provider, disk) = (start_provider(), DiskImage::with_size("128M"));
    let relay = TestRelay::start_daemon(disk.build_config(&provider));
    submit_messages_while_paused(&relay, || {
        relay.send_messages(0..5);
        let size = disk.get_free_bytes() as usize - (40 << 20);
        fs::write(disk.resolve_path("filler"), vec![1; size]).unwrap();
    });
    relay.wait_for_status("/queued", 0);
    wait_until("the status reports low disk space", || {
        get_problem_text(&relay, "history").contains("free some space")
    });
    fs::remove_file(disk.resolve_path("filler")).unwrap();
    wait_until("the history problem clears", || {
        get_problem_text(&relay, "history").is_empty()
    });
    let records = query_history(&relay, &[]);
    assert_eq!(
        collect_field(&records.into(), "state"),
        json!(vec!["delivered"; 5])
    );
}
