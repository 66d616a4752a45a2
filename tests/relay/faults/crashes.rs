//! State that must survive SIGKILL.

use super::*;

#[test]
fn kill_under_load_loses_no_messages_and_duplicates_at_most_two_per_connection() {
    let provider = start_provider();
    let mut relay = TestRelay::start_daemon(
        ConfigBuilder::new(&provider).with_upstream_keys("connections = 3"),
    );
    for round in 0..3 {
        let acknowledged = inject_fault_under_load(
            relay.build_load_generator(),
            round * 1_000_000,
            &provider,
            || relay.kill_daemon(),
        );
        relay.restart_daemon();
        relay.wait_for_status("/queued", 0);
        let duplicate_count = assert_no_message_lost(&provider, &acknowledged);
        assert!(
            duplicate_count <= 2 * 3,
            "{duplicate_count} duplicate deliveries"
        );
        assert_eq!(relay.get_status()["damaged"], 0);
        provider.take_recording();
    }
}

#[test]
fn unconfirmed_submission_counts_against_quota_after_kill() {
    let provider = start_provider();
    set_stage_action(&provider, MockStage::Dot, MockAction::Hold);
    let mut relay = TestRelay::start_daemon(
        ConfigBuilder::new(&provider).with_upstream_keys("limits = ['2/h']"),
    );
    relay.send_messages(0..3);
    wait_until("the provider holds two replies", || {
        provider.count_held_connections() == 2
    });
    for _ in 0..2 {
        relay.kill_daemon();
        relay.restart_daemon();
        assert_eq!(relay.get_status()["upstreams"][0]["limits"][0]["left"], 0);
    }
    assert_eq!(provider.get_exchanges(MockStage::Mail).len(), 2);
}

#[test]
fn recipient_retry_after_survives_restart_and_drain() {
    let provider = start_provider();
    set_stage_action(
        &provider,
        MockStage::Rcpt,
        MockAction::from_reply("451 4.7.1 Greylisted, try again in 900 seconds"),
    );
    let mut relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
    relay.send_messages([0]);
    relay.wait_for_status("/deferred", 1);
    relay.restart_daemon();
    reset_script(&provider);
    assert_eq!(
        relay.run_cli(&["drain", "--timeout", "500ms"]).exit_code,
        75
    );
    assert_eq!(provider.get_exchanges(MockStage::Rcpt).len(), 1);
}

#[test]
fn second_daemon_exits_without_affecting_first() {
    let provider = start_provider();
    let relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
    let CommandOutput {
        exit_code, stderr, ..
    } = relay.run_cli(&["serve"]);
    assert!(
        exit_code != 0 && stderr.contains("another smtp-pacer is using the spool"),
        "{exit_code} {stderr}"
    );
    relay.send_messages([0]);
    wait_for_accepted_count(&provider, 1);
    assert_eq!(relay.get_status()["running"], true);
}
