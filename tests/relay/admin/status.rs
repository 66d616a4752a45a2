//! The `status` command.

use super::*;

#[test]
fn status_reports_backlog_reason_and_drain_estimate() {
    let provider = start_provider();
    let mut relay = TestRelay::start_daemon(
        ConfigBuilder::new(&provider).with_upstream_keys("name = 'mock'\nlimits = ['2/30m']"),
    );
    relay.send_messages(0..6);
    relay.wait_for_status("/queued", 5);
    let text = relay.run_cli(&["status"]).expect_success();
    for expected_text in [
        "5 queued (5 normal), the oldest for ",
        "\nIt will all be gone in about ",
        "\nmock is ready\n  5 waiting: keeping to the limit of 2 messages per 30 minutes\n",
        "  1 left of 2 messages per 30 minutes\n",
    ] {
        assert!(
            text.contains(expected_text),
            "no {expected_text:?} in {text}"
        );
    }
    assert!(
        relay
            .run_cli(&["status", "--check"])
            .expect_success()
            .starts_with("OK: 5 queued")
    );

    relay.stop_daemon();
    let text = relay.run_cli(&["status"]).expect_success();
    assert!(
        text.starts_with("Problem: the relay is not running\n5 queued") && !text.contains("gone"),
        "{text}"
    );
}

#[test]
fn status_check_fails_for_persistent_outage_or_stuck_message_but_not_transient_fault() {
    let mut provider = start_provider();
    let config = ConfigBuilder::new(&provider);
    provider.stop_server();
    let mut relay = TestRelay::start_daemon(config.clone());
    relay.send_messages([0]);
    relay.wait_for_status("/upstreams/0/state", "unreachable");
    relay.run_cli(&["status", "--check"]).expect_success();
    for (setting, expected_text) in [
        ("alert_after", "has been unreachable"),
        ("stuck_after", "has waited"),
    ] {
        assert!(
            relay.reload_config(
                config
                    .clone()
                    .with_global_keys(&format!("{setting} = '1ms'"))
            )
        );
        let check_output = relay.run_cli(&["status", "--check"]);
        assert!(
            check_output.exit_code == 1 && check_output.stdout.contains(expected_text),
            "{check_output:?}"
        );
        assert_eq!(relay.run_cli(&["status", "--check", "--json"]).exit_code, 1);
    }
}

#[test]
#[ignore = "needs script, from util-linux"]
fn status_watch_redraws_and_survives_daemon_restart() {
    let mut relay = TestRelay::start_paused_daemon(ConfigBuilder::new(&start_provider()));
    let terminal = TerminalProcess::spawn_command(&relay, "status --watch");
    terminal.wait_for_text("\x1b[H\x1b[JNothing is queued.");
    relay.stop_daemon();
    terminal.wait_for_text("the relay is not running");
    relay.restart_daemon();
    relay.send_messages(0..2);
    terminal.wait_for_text("\x1b[H\x1b[J2 queued");
}

#[test]
fn status_omits_drain_estimate_while_provider_only_defers() {
    let provider = start_provider();
    provider.set_script(|stage, session| match (stage, session.parse_address()) {
        (MockStage::Rcpt, "user0@example.net") => MockAction::from_reply("450 4.2.0 Greylisted"),
        (MockStage::Rcpt, _) => MockAction::Hold,
        _ => MockAction::Default,
    });
    let relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
    relay.send_messages(0..2);
    relay.wait_for_status("/deferred", 1);
    assert!(relay.get_status()["empty_in_seconds"].is_null());
}
