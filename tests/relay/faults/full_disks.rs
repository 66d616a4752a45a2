//! Behavior when the spool's file system is full.

use std::net::TcpListener;

use super::disk_image::DiskImage;
use super::*;

#[test]
#[ignore = "needs root and e2fsprogs"]
fn full_disk_replies_452_and_delivery_continues_until_space_is_freed() {
    let (disk, provider) = (DiskImage::with_size("400M"), start_provider());
    let metrics_address = TcpListener::bind("127.0.0.45:0")
        .unwrap()
        .local_addr()
        .unwrap();
    let config = disk
        .build_config(&provider)
        .with_global_keys(&format!("metrics.address = '{metrics_address}'"))
        .with_upstream_keys("limits = ['9000/h']");
    let mut relay = TestRelay::start_daemon(config);
    let check_health = |relay: &TestRelay| {
        let response = TestClient::connect_tcp(metrics_address)
            .send_command("GET /healthz HTTP/1.1\r\nHost: localhost\r\n");
        (
            response.contains(" 200 "),
            relay.run_cli(&["status", "--check"]).exit_code == 0,
        )
    };
    relay.pause_sending();
    // The delivery records of these messages exceed the journal's preallocated space.
    relay.send_messages(0..3000);
    assert_eq!(check_health(&relay), (true, true));

    disk.fill_free_space();
    assert!(expect_rejection(&relay, TestMessage::from_number(9999)).starts_with("452"));
    relay.run_cli(&["resume"]).expect_success();
    relay.wait_for_status("/queued", 0);
    assert_eq!(check_health(&relay), (false, false));

    relay.stop_daemon();
    assert_eq!(relay.get_status()["queued"], 0);
    relay.restart_daemon();
    fs::remove_file(disk.resolve_path("filler")).unwrap();
    wait_until("both health checks pass", || {
        check_health(&relay) == (true, true)
    });
    relay.send_messages([3000]);
    relay.wait_for_status("/queued", 0);
    assert_eq!(list_sorted_numbers(&provider), Vec::from_iter(0..=3000));
}

#[test]
#[ignore = "needs root and e2fsprogs"]
fn disk_filled_by_backlog_accepts_messages_after_delivery() {
    let (disk, provider) = (DiskImage::with_size("100M"), start_provider());
    let relay = TestRelay::start_daemon(disk.build_config(&provider));
    let build_message = |number| TestMessage::from_number(number).with_min_size(100_000);
    relay.pause_sending();
    let LoadResult {
        acknowledged,
        error,
    } = relay
        .build_load_generator()
        .send_messages(0..1000, build_message);
    assert!(error.unwrap().to_string().starts_with("452"));
    relay.run_cli(&["resume"]).expect_success();
    wait_for_accepted_count(&provider, acknowledged.len());
    wait_until("the relay accepts a message again", || {
        relay
            .build_load_generator()
            .send_message(build_message(0))
            .is_ok()
    });
}

#[test]
#[ignore = "needs root and e2fsprogs"]
fn large_backlog_on_full_disk_is_delivered_and_frees_space() {
    const MESSAGE_COUNT: usize = 50_000;
    let provider = start_provider_with_config(MockProviderConfig {
        records_details: false,
        ..MockProviderConfig::default()
    });
    let disk = DiskImage::with_size("400M");
    let limits = "limits = ['90000/h', '90000/24h']\nconnections = 20";
    let relay =
        TestRelay::start_paused_daemon(disk.build_config(&provider).with_upstream_keys(limits));
    // The held messages are distributed across the journal, so delivery alone empties no segment.
    let build_message = |number| match number % 1000 {
        0 => TestMessage::from_number(number).with_sender("held@example.org"),
        _ => TestMessage::from_number(number),
    };
    let load_generator = LoadGenerator {
        connection_count: 20,
        ..relay.build_load_generator()
    };
    load_generator
        .send_messages(0..MESSAGE_COUNT, build_message)
        .into_result()
        .unwrap();
    relay
        .run_cli(&["queue", "hold", "--from", "held@example.org"])
        .expect_success();

    disk.fill_free_space();
    relay.run_cli(&["resume"]).expect_success();
    for decile in 1..10 {
        wait_for_accepted_count(&provider, MESSAGE_COUNT / 10 * decile);
    }
    relay.wait_for_status("/queued", 0);
    wait_until("more than 16 MiB is free", || {
        disk.get_free_bytes() > 16 << 20
    });
    relay
        .run_cli(&["queue", "release", "--held"])
        .expect_success();
    relay.wait_for_status("/queued", 0);
    assert_eq!(provider.count_accepted(), MESSAGE_COUNT);
}

#[test]
#[ignore = "needs root and e2fsprogs"]
fn spool_format_1_migrates_and_delivers_on_full_disk() {
    let (disk, provider) = (DiskImage::with_size("100M"), start_provider());
    copy_fixture("spool-v1", &disk.resolve_path("spool"));
    // Version 0.1.0 leaves this reserve file in the spool.
    disk.run_script("fallocate -l 8M mount/spool/reserve");
    disk.fill_free_space();
    let relay = TestRelay::start_daemon(
        disk.build_config(&provider)
            .with_upstream_keys("name = 'main'"),
    );
    relay.run_cli(&["resume", "--now"]).expect_success();
    relay
        .run_cli(&["drain", "--timeout", "1m"])
        .expect_success();
    assert_eq!(list_sorted_numbers(&provider), [2, 3, 4, 5]);
}

#[test]
#[ignore = "needs root and e2fsprogs"]
fn compaction_relocates_held_messages_on_full_disk() {
    let (disk, provider) = (DiskImage::with_size("400M"), start_provider());
    let relay = TestRelay::start_paused_daemon(disk.build_config(&provider));
    // Every message in the oldest segment is held, so compaction must copy that whole segment
    // before it can free any space.
    let build_message = |number| {
        let sender = if number < 70 {
            "held@example.org"
        } else {
            "app@example.com"
        };
        TestMessage::from_number(number)
            .with_sender(sender)
            .with_min_size(500_000)
    };
    relay
        .build_load_generator()
        .send_messages(0..120, build_message)
        .into_result()
        .unwrap();
    relay
        .run_cli(&["queue", "hold", "--from", "held@example.org"])
        .expect_success();
    disk.fill_free_space();
    relay.run_cli(&["resume"]).expect_success();
    relay.wait_for_status("/queued", 0);
    let is_first_segment = |file: &PathBuf| file.to_string_lossy().contains("0000000001-");
    wait_until("the oldest segment is deleted", || {
        !list_files(&disk.resolve_path("spool"))
            .iter()
            .any(is_first_segment)
    });

    relay
        .run_cli(&["queue", "release", "--held"])
        .expect_success();
    relay.wait_for_status("/queued", 0);
    assert_eq!(list_sorted_numbers(&provider), Vec::from_iter(0..120));
    assert!(!relay.read_log().contains("the spool cannot be written"));
}
