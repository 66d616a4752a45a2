//! Invocation of `alert_command` when a problem starts and ends.

use super::*;

/// Starts a relay whose `alert_command` appends each call to the file `alerts`. If the file
/// `broken` exists, the command deletes it and fails.
fn start_alerting_relay(provider: &MockProvider) -> TestRelay {
    let command = r#"cd "${SMTP_PACER_CONFIG%/*}"; echo "$ALERT_EVENT $ALERT_KIND $ALERT_UPSTREAM: $ALERT_TEXT" >> alerts; ! rm broken"#;
    let config = ConfigBuilder::new(provider).with_upstream_keys("name = 'mock'");
    TestRelay::start_daemon(config.with_global_keys(&format!(
        "alert_after = '1ms'\nalert_command = '{command} 2>&-'"
    )))
}

fn read_alert_calls(relay: &TestRelay) -> Vec<String> {
    fs::read_to_string(relay.resolve_path("alerts"))
        .unwrap_or_default()
        .lines()
        .map(String::from)
        .collect()
}

#[test]
fn alert_fires_once_at_problem_start_and_end_across_restart() {
    let provider = start_provider();
    reject_all_messages(&provider, "530 5.7.0 Authentication required $(echo run)");
    let mut relay = start_alerting_relay(&provider);
    relay.send_messages([0]);
    relay.wait_for_log_text("alert sent");
    relay.restart_daemon();
    let attempt_count = provider.get_exchanges(MockStage::Mail).len();
    wait_until("the provider rejects two more attempts", || {
        provider.get_exchanges(MockStage::Mail).len() >= attempt_count + 2
    });
    reset_script(&provider);
    relay.run_cli(&["drain"]).expect_success();
    relay.wait_for_log_text("event=\"ended\"");

    let [start_alert, end_alert] = read_alert_calls(&relay).try_into().unwrap();
    assert!(
        start_alert.starts_with("started refusal mock: smtp-pacer on relay.example.com: "),
        "{start_alert}"
    );
    assert!(start_alert.ends_with("$(echo run)"), "{start_alert}");
    assert!(end_alert.starts_with("ended refusal mock: "), "{end_alert}");
}

#[test]
fn failed_alert_command_is_retried() {
    let provider = start_provider();
    reject_all_messages(&provider, AUTH_REQUIRED_REPLY);
    let relay = start_alerting_relay(&provider);
    fs::write(relay.resolve_path("broken"), "").unwrap();
    relay.send_messages([0]);
    relay.wait_for_log_text("alert sent");
    assert!(relay.read_log().contains("alert_command failed"));
    assert_eq!(read_alert_calls(&relay).len(), 2);
}
