//! Upstream outages and stalls, and the problems that `status` reports for them. `scheduler/tests/`
//! covers the scheduling decisions.

use serde_json::json;

use crate::harness::*;

fn build_immediate_alert_config(provider: &MockProvider) -> ConfigBuilder {
    ConfigBuilder::new(provider).with_global_keys("alert_after = '1ms'")
}

#[track_caller]
fn wait_for_problem(relay: &TestRelay, kind: &str, expected_text: &str) {
    relay.wait_for_status("/problems/0/kind", kind);
    let check_output = relay.run_cli(&["status", "--check"]);
    assert!(
        check_output.exit_code == 1 && check_output.stdout.contains(expected_text),
        "{check_output:?}"
    );
}

#[test]
fn stalled_provider_raises_outage_and_triggers_failover() {
    let (stalled_provider, standby) = (start_provider(), start_provider());
    set_stage_action(&stalled_provider, MockStage::Rcpt, MockAction::Hold);
    let config =
        build_immediate_alert_config(&stalled_provider).with_upstream_keys("failover_after = '1s'");
    let relay = TestRelay::start_daemon(
        config
            .add_upstream(&standby)
            .with_upstream_keys("name = 'standby'"),
    );
    relay.send_messages(0..20);
    wait_for_accepted_count(&standby, 20);
    wait_for_problem(&relay, "outage", "no answer for 10 seconds");
    assert!(
        relay
            .run_cli(&["status"])
            .expect_success()
            .contains("standby has taken over its mail")
    );
}

#[test]
fn reload_to_new_address_does_not_wait_for_stalled_connections() {
    let (stalled_provider, healthy_provider) = (start_provider(), start_provider());
    set_stage_action(&stalled_provider, MockStage::Dot, MockAction::Hold);
    let upstream_keys = "name = 'only'\nconnections = 1";
    let mut relay = TestRelay::start_daemon(
        ConfigBuilder::new(&stalled_provider).with_upstream_keys(upstream_keys),
    );
    relay.send_messages(0..5);
    wait_until("the provider holds the reply to the final dot", || {
        stalled_provider.count_held_connections() == 1
    });
    assert!(
        relay
            .reload_config(ConfigBuilder::new(&healthy_provider).with_upstream_keys(upstream_keys))
    );
    wait_for_accepted_count(&healthy_provider, 4);
    assert!(!relay.read_log().contains("no answer"));
}

#[test]
fn long_retry_after_raises_problem_until_resume_now() {
    let provider = start_provider();
    set_stage_action(
        &provider,
        MockStage::Dot,
        MockAction::from_reply("452 4.3.1 Retry after 61200 seconds"),
    );
    let relay = TestRelay::start_daemon(build_immediate_alert_config(&provider));
    relay.send_messages([0]);
    wait_for_problem(&relay, "throttle", "`smtp-pacer resume --now`");
    reset_script(&provider);
    relay.run_cli(&["resume", "--now"]).expect_success();
    wait_for_accepted_count(&provider, 1);
    relay.wait_for_status("/problems", json!([]));
}

#[test]
fn identical_rejections_suspend_delivery_and_keep_queue() {
    let provider = start_provider();
    set_stage_action(
        &provider,
        MockStage::Dot,
        MockAction::from_reply("554 5.0.0 Transaction declined, ref 77"),
    );
    let mut relay = TestRelay::start_daemon(build_immediate_alert_config(&provider));
    submit_messages_while_paused(&relay, || relay.send_messages(0..50));
    wait_for_problem(&relay, "refusal", "Transaction declined");
    reset_script(&provider);
    assert!(relay.send_sighup());
    relay.wait_for_status("/queued", 0);
    assert!(
        list_message_numbers(&provider).len() >= 46,
        "{:?}",
        list_message_numbers(&provider)
    );
}

#[test]
fn status_reports_problem_when_all_messages_fail() {
    let provider = start_provider();
    let relay = TestRelay::start_daemon(
        build_immediate_alert_config(&provider).with_upstream_keys("senders = ['*@example.org']"),
    );
    relay.send_messages(0..3);
    wait_for_problem(&relay, "failing", "No upstream's `senders` match");
    relay.send_message(TestMessage::from_number(3).with_sender("app@example.org"));
    relay.wait_for_status("/problems", json!([]));
}

#[test]
fn status_reports_problem_when_daily_quota_blocks_high_lane() {
    let provider = start_provider();
    let relay = TestRelay::start_daemon(
        build_immediate_alert_config(&provider).with_upstream_keys("limits = ['2/24h']"),
    );
    (0..10).for_each(|number| {
        relay.send_message(TestMessage::from_number(number).with_high_priority());
    });
    wait_for_problem(&relay, "quota", "limit of 2 messages per 24 hours");
}

#[test]
fn daily_quota_raises_problem_for_normal_lane_backlog_but_not_for_low_lane() {
    let provider = start_provider();
    let relay = TestRelay::start_daemon(
        build_immediate_alert_config(&provider).with_upstream_keys("limits = ['10/24h']"),
    );
    for number in 0..20 {
        relay.send_message(TestMessage::from_number(number).with_header("Precedence: bulk"));
    }
    relay.wait_for_status("/queued", 11);
    assert_eq!(relay.get_status()["problems"], json!([]));

    submit_messages_while_paused(&relay, || relay.send_messages(20..40));
    wait_for_problem(&relay, "quota", "`smtp-pacer queue set-lane high`");
}

#[test]
fn failed_reload_raises_problem_until_reload_succeeds() {
    let provider = start_provider();
    let mut relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
    assert!(
        !relay.reload_config(ConfigBuilder::new(&provider).with_upstream_keys("limits = ['lots']"))
    );
    relay.write_config(ConfigBuilder::new(&provider));
    wait_for_problem(&relay, "reload", "lots");
    assert!(relay.send_sighup());
    assert_eq!(relay.get_status()["problems"], json!([]));
}

#[test]
fn release_resets_queue_age() {
    let relay = TestRelay::start_paused_daemon(ConfigBuilder::new(&start_provider()));
    relay.send_messages([0]);
    let get_oldest_age = || relay.get_status()["oldest_seconds"].as_f64().unwrap();
    wait_until("oldest_seconds exceeds 2", || get_oldest_age() > 2.0);
    let age_before_hold = get_oldest_age();
    relay.run_cli(&["queue", "hold", "--all"]).expect_success();
    relay
        .run_cli(&["queue", "release", "--all"])
        .expect_success();
    assert!(get_oldest_age() < age_before_hold);
}

#[test]
fn upstream_recovers_from_outage_with_empty_queue() {
    let mut provider = start_provider();
    let config = ConfigBuilder::new(&provider)
        .with_global_keys("[retry]\nupstream_first = '20ms'\nupstream_longest = '50ms'");
    provider.stop_server();
    let relay = TestRelay::start_daemon(config);
    relay.send_messages([0]);
    relay.wait_for_status("/upstreams/0/state", "unreachable");
    relay
        .run_cli(&["queue", "delete", "--all", "--yes"])
        .expect_success();
    restart_provider(&mut provider);
    relay.wait_for_status("/upstreams/0/state", "ready");
}
