//! Power loss and disk write failures.

use serde_json::Value;

use super::disk_image::DiskImage;
use super::*;

#[test]
#[ignore = "needs root, e2fsprogs and python3"]
fn power_loss_under_load_loses_no_messages_and_duplicates_at_most_two_per_connection() {
    let (disk, provider) = (DiskImage::with_size("256M"), start_provider());
    let mut relay = TestRelay::start_daemon(
        disk.build_config(&provider)
            .with_upstream_keys("connections = 3"),
    );
    for round in 0..3 {
        let acknowledged = inject_fault_under_load(
            relay.build_load_generator(),
            round * 1_000_000,
            &provider,
            || disk.simulate_power_loss(&mut relay),
        );
        relay.restart_daemon();
        relay.wait_for_status("/queued", 0);
        let duplicate_count = assert_no_message_lost(&provider, &acknowledged);
        assert!(
            duplicate_count <= 2 * 3,
            "{duplicate_count} duplicate deliveries"
        );
        provider.take_recording();
    }
}

#[test]
#[ignore = "needs root, e2fsprogs and python3"]
fn large_message_survives_power_loss_after_acknowledgement() {
    let (disk, provider) = (DiskImage::with_size("256M"), start_provider());
    let mut relay = TestRelay::start_daemon(disk.build_config(&provider));
    let build_message = || TestMessage::from_number(0).with_min_size(3_000_000);
    relay.pause_sending();
    relay.send_message(build_message());
    disk.simulate_power_loss(&mut relay);
    relay.restart_daemon();
    relay.run_cli(&["resume"]).expect_success();
    wait_for_accepted_count(&provider, 1);
    assert!(
        provider.get_messages()[0]
            .content
            .ends_with(&build_message().content)
    );
    wait_until("the body file is deleted", || {
        list_files(&disk.resolve_path("spool/bodies")).is_empty()
    });
}

#[test]
#[ignore = "needs root, e2fsprogs and python3"]
fn power_loss_preserves_quota_usage_and_clean_shutdown_marker() {
    let (disk, provider) = (DiskImage::with_size("256M"), start_provider());
    let mut relay = TestRelay::start_daemon(
        disk.build_config(&provider)
            .with_upstream_keys("limits = ['8/h']"),
    );
    let is_quota_exhausted = |status: Value| status["upstreams"][0]["limits"][0]["left"] == 0;
    relay.send_messages(0..20);
    wait_for_accepted_count(&provider, 8);
    disk.simulate_power_loss(&mut relay);
    relay.restart_daemon();
    assert!(is_quota_exhausted(relay.get_status()));

    relay.stop_daemon();
    disk.shut_down_file_system();
    disk.remount_image();
    relay.restart_daemon();
    assert!(is_quota_exhausted(relay.get_status()) && provider.count_accepted() == 8);
    assert_eq!(relay.read_log().matches("reading its journal").count(), 1);
    assert!(relay.reload_config(disk.build_config(&provider)));
    relay.wait_for_status("/queued", 0);
    assert_no_message_lost(&provider, &Vec::from_iter(0..20));
}

#[test]
#[ignore = "needs root, e2fsprogs and python3"]
fn failed_disk_rejects_new_messages_and_allows_shutdown_without_loss() {
    let (disk, provider) = (DiskImage::with_size("256M"), start_provider());
    set_stage_action(&provider, MockStage::Greeting, MockAction::Hold);
    let mut relay = TestRelay::start_daemon(
        disk.build_config(&provider)
            .with_upstream_keys("connections = 1"),
    );
    relay.send_messages(0..10);
    disk.shut_down_file_system();
    assert!(expect_rejection(&relay, TestMessage::from_number(10)).starts_with("451"));
    provider.release_connections();
    relay.wait_for_log_text("the spool cannot be written");
    relay.stop_daemon();

    disk.remount_image();
    relay.restart_daemon();
    relay.wait_for_status("/queued", 0);
    assert!(assert_no_message_lost(&provider, &Vec::from_iter(0..10)) <= 2);
    assert!(!list_message_numbers(&provider).contains(&10));
}

#[test]
#[ignore = "needs root and e2fsprogs"]
fn failed_sync_is_never_acknowledged() {
    // The image is sparse and its backing tmpfs is smaller than the file system, so each write
    // succeeds and only the sync fails.
    let (disk, provider) = (DiskImage::with_size("256M"), start_provider());
    disk.run_script(
        "umount mount && mkdir small && mount -t tmpfs -o size=256M tmpfs small && rm image && \
         mkfs.ext4 -q -E lazy_journal_init=0,lazy_itable_init=0 small/image 256M && \
         fallocate -l 48M small/image && ln -s small/image image && mount -o loop image mount && \
         mount -o remount,size=52M small",
    );
    let mut relay = TestRelay::start_paused_daemon(disk.build_config(&provider));
    let build_message = |number| TestMessage::from_number(number).with_min_size(100_000);
    let LoadResult {
        acknowledged,
        error,
    } = relay
        .build_load_generator()
        .send_messages(0..1500, build_message);
    // The client may receive the error before it is logged.
    relay.wait_for_log_text("the spool cannot be written");
    relay.kill_daemon();
    disk.run_script(
        "mount -o remount,size=256M small && umount mount && mount -o loop image mount",
    );
    assert!(error.unwrap().to_string().starts_with("45") && !acknowledged.is_empty());

    relay.restart_daemon();
    relay.run_cli(&["resume"]).expect_success();
    relay.wait_for_status("/queued", 0);
    assert_eq!(assert_no_message_lost(&provider, &acknowledged), 0);
}

#[test]
fn unwritable_journal_limits_delivery_to_two_messages_per_connection() {
    let provider = start_provider();
    set_stage_action(&provider, MockStage::Greeting, MockAction::Hold);
    let mut relay =
        TestRelay::new(ConfigBuilder::new(&provider).with_upstream_keys("connections = 1"));
    let set_file_size_limit = relay.restart_with_file_size_limit();
    relay.send_messages(0..10);
    set_file_size_limit(Some(0));
    provider.release_connections();
    wait_until("the third message reaches DATA", || {
        provider.get_exchanges(MockStage::Data).len() >= 3
    });
    wait_until("the status sets not_accepting", || {
        relay.get_status()["not_accepting"].is_string()
    });
    assert_eq!(list_message_numbers(&provider), [0, 1]);

    set_file_size_limit(None);
    relay.wait_for_status("/queued", 0);
    assert_eq!(list_sorted_numbers(&provider), Vec::from_iter(0..10));
}

#[test]
fn failed_write_is_never_acknowledged_and_spool_recovers_automatically() {
    let provider = start_provider();
    let mut relay = TestRelay::new(ConfigBuilder::new(&provider));
    let set_file_size_limit = relay.restart_with_file_size_limit();
    relay.pause_sending();
    relay.send_messages([0]);

    set_file_size_limit(Some(50_000));
    assert!(
        expect_rejection(&relay, TestMessage::from_number(1).with_min_size(100_000))
            .starts_with("451")
    );
    wait_until("the status sets not_accepting", || {
        relay.get_status()["not_accepting"].is_string()
    });
    set_file_size_limit(None);
    relay.wait_for_status("/not_accepting", Value::Null);
    relay.send_messages([2]);

    relay.kill_daemon();
    relay.restart_daemon();
    relay.run_cli(&["resume"]).expect_success();
    relay.wait_for_status("/queued", 0);
    assert_eq!(list_sorted_numbers(&provider), [0, 2]);
    assert_eq!(relay.get_status()["damaged"], 0);
}
