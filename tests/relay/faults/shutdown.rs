//! On SIGTERM the daemon waits only for outstanding replies to a final dot.

use rustix::process::Signal;

use super::*;

/// Starts a relay with two queued messages, and waits until the provider withholds its reply for
/// the first at `held_stage`.
fn start_stalled_relay(held_stage: MockStage, stop_timeout: &str) -> (MockProvider, TestRelay) {
    let provider = start_provider();
    set_stage_action(&provider, held_stage, MockAction::Hold);
    let config =
        ConfigBuilder::new(&provider).with_upstream_keys("connections = 1\nlimits = ['100/h']");
    let relay = TestRelay::start_daemon(
        config.with_global_keys(&format!("stop_timeout = '{stop_timeout}'")),
    );
    relay.send_messages(0..2);
    wait_until("the provider holds a reply", || {
        provider.count_held_connections() == 1
    });
    (provider, relay)
}

#[test]
fn shutdown_waits_for_in_flight_reply_and_starts_no_submission() {
    let (provider, mut relay) = start_stalled_relay(MockStage::Dot, "1h");
    relay.send_signal(Signal::TERM);
    relay.wait_for_log_text("stopping");
    assert_eq!(relay.get_status()["queued"], 2);
    provider.release_connections();
    assert_eq!(relay.wait_for_exit(), Some(0));
    assert_eq!(list_message_numbers(&provider), [0]);
    relay.run_cli(&["drain"]).expect_success();
    assert_eq!(list_message_numbers(&provider), [0, 1]);
}

#[test]
fn shutdown_times_out_and_keeps_unconfirmed_message() {
    let (provider, mut relay) = start_stalled_relay(MockStage::Dot, "100ms");
    relay.stop_daemon();
    assert!(relay.read_log().contains("may be sent twice"));
    provider.release_connections();
    wait_for_accepted_count(&provider, 1);
    relay.run_cli(&["drain"]).expect_success();
    assert_eq!(list_message_numbers(&provider), [0, 0, 1]);
}

#[test]
fn shutdown_before_final_dot_aborts_submission_and_releases_quota() {
    for stage in [
        MockStage::Greeting,
        MockStage::Hello,
        MockStage::Mail,
        MockStage::Data,
    ] {
        let (_provider, mut relay) = start_stalled_relay(stage, "1h");
        relay.stop_daemon();
        let status = relay.get_status();
        let upstream = &status["upstreams"][0];
        assert!(
            status["queued"] == 2 && upstream["state"] == "ready",
            "{stage:?}: {status}"
        );
        assert_eq!(upstream["limits"][0]["left"], 100, "{stage:?}");
    }
}
