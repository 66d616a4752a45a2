//! Wall clock corrections followed by a reboot, and system suspends.

use super::*;

/// Starts the daemon with `boot_id` as the kernel's boot ID, and with the wall clock shifted by the
/// value in the file `offset`.
fn simulate_boot(relay: &mut TestRelay, boot_id: &str) {
    fs::write(relay.resolve_path("boot_id"), boot_id).unwrap();
    let script = "mount --bind boot_id /proc/sys/kernel/random/boot_id && \
                  LD_PRELOAD=$(echo /usr/lib/*/faketime/libfaketimeMT.so.1) exec \"$@\"";
    let mut serve_command = Command::new("unshare");
    serve_command
        .args([
            "--mount", "sh", "-c", script, "sh", BINARY, "serve", "--config",
        ])
        .arg(relay.get_config_path())
        .current_dir(relay.resolve_path(""))
        .env("FAKETIME_TIMESTAMP_FILE", relay.resolve_path("offset"))
        .env("FAKETIME_NO_CACHE", "1")
        .env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
    relay.restart_with_command(&mut serve_command);
}

fn set_clock_offset(relay: &TestRelay, offset: &str) {
    fs::write(relay.resolve_path("next offset"), offset).unwrap();
    fs::rename(
        relay.resolve_path("next offset"),
        relay.resolve_path("offset"),
    )
    .unwrap();
}

#[test]
#[ignore = "needs root and libfaketime"]
fn daily_quota_refills_after_downtime_but_not_after_clock_correction() {
    let provider = start_provider();
    let mut relay =
        TestRelay::new(ConfigBuilder::new(&provider).with_upstream_keys("limits = ['5/24h']"));
    let get_remaining_quota =
        |relay: &TestRelay| relay.get_status()["upstreams"][0]["limits"][0]["left"].clone();
    set_clock_offset(&relay, "-2d");
    simulate_boot(&mut relay, "first");
    for number in 0..5 {
        relay.send_message(TestMessage::from_number(number).with_high_priority());
    }
    relay.wait_for_status("/queued", 0);
    set_clock_offset(&relay, "+0");
    relay.stop_daemon();

    simulate_boot(&mut relay, "second");
    assert_eq!(get_remaining_quota(&relay), 0);
    relay.stop_daemon();

    set_clock_offset(&relay, "+2d");
    simulate_boot(&mut relay, "third");
    assert_eq!(get_remaining_quota(&relay), 5);
}

#[test]
#[ignore = "needs root, for a time namespace"]
fn daily_quota_refills_after_suspend() {
    let provider = start_provider();
    let mut relay = TestRelay::start_daemon(
        ConfigBuilder::new(&provider).with_upstream_keys("limits = ['5/24h']"),
    );
    for number in 0..6 {
        relay.send_message(TestMessage::from_number(number).with_high_priority());
    }
    relay.wait_for_status("/queued", 1);
    relay.stop_daemon();

    // A suspend of 25 hours advances `CLOCK_BOOTTIME`, and not `CLOCK_MONOTONIC`.
    let mut serve_command = Command::new("unshare");
    serve_command
        .args(["--time", "--boottime", "90000", BINARY, "serve", "--config"])
        .arg(relay.get_config_path());
    relay.restart_with_command(&mut serve_command);
    wait_for_accepted_count(&provider, 6);
}
