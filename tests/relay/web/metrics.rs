//! The `/metrics` and `/healthz` endpoints, and the Prometheus alert rules.

use std::process::Command;

use regex_lite::Regex;

use super::console_client::ConsoleClient;
use super::fixtures::*;
use crate::harness::*;

const ALERT_RULES_PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/packaging/alerts.yml");
const SHOP_SENDER_CONFIG: &str =
    "[[sender]]\nname = 'shop'\nfrom = ['*@shop.example.com']\nlimits = ['2/30m']";

#[track_caller]
fn fetch_body(relay: &TestRelay, path: &str) -> String {
    ConsoleClient::new_anonymous(relay)
        .get_page(path)
        .expect_success()
}

#[track_caller]
fn parse_metric_value(metrics: &str, series: &str) -> f64 {
    let value = metrics
        .lines()
        .find_map(|line| line.strip_prefix(&format!("smtp_pacer_{series} ")));
    value
        .unwrap_or_else(|| panic!("no {series} in\n{metrics}"))
        .parse()
        .unwrap()
}

#[test]
fn metrics_report_queue_quota_and_outcomes() {
    let provider = start_provider();
    reject_recipients(&provider, &[("user0@example.net", "450 4.2.0 Greylisted")]);
    let relay = TestRelay::start_daemon(
        build_web_config(&provider).with_upstream_keys("limits = ['100/h']"),
    );
    relay.send_messages(0..4);
    relay.wait_for_status("/deferred", 1);
    relay.wait_for_status("/upstreams/0/outcomes/sent", 3);
    relay.pause_sending();
    (4..6).for_each(|number| {
        relay.send_message(TestMessage::from_number(number).with_high_priority());
    });

    let metrics = fetch_body(&relay, "metrics");
    for (series, expected_value) in [
        (r#"queued_messages{lane="high"}"#, 2),
        (r#"queued_messages{lane="normal"}"#, 1),
        (r#"queued_messages{lane="low"}"#, 0),
        ("deferred_messages", 1),
        ("accepting", 1),
        (r#"problems{kind="outage"}"#, 0),
        (r#"upstream_state{upstream="mock",state="paused"}"#, 1),
        (r#"upstream_state{upstream="mock",state="ready"}"#, 0),
        (
            r#"budget_quota{upstream="mock",limit="100 messages per hour"}"#,
            100,
        ),
        (
            r#"budget_left{upstream="mock",limit="100 messages per hour"}"#,
            97,
        ),
        (r#"outcomes_total{upstream="mock",class="sent"}"#, 3),
        (r#"outcomes_total{upstream="mock",class="defer"}"#, 1),
        (r#"outcomes_total{upstream="mock",class="reject"}"#, 0),
        (r#"time_in_queue_seconds_count{upstream="mock"}"#, 3),
    ] {
        assert_eq!(
            parse_metric_value(&metrics, series),
            f64::from(expected_value),
            "{series}"
        );
    }
    assert!(
        parse_metric_value(&metrics, "oldest_message_age_seconds") > 0.0
            && parse_metric_value(&metrics, "free_disk_bytes") > 0.0
    );
    assert!(parse_metric_value(&metrics, "empty_in_seconds").is_nan());
}

#[test]
fn alert_rules_use_exported_series_and_all_metrics_are_documented() {
    let metrics = fetch_body(
        &TestRelay::start_daemon(
            build_web_config(&start_provider())
                .with_global_keys(SHOP_SENDER_CONFIG)
                .with_upstream_keys("limits = ['1/s']"),
        ),
        "metrics",
    );
    let selector_pattern = Regex::new(r#"(smtp_pacer_\w+)(?:\{(\w+)=~?"([^"]*)"\})?"#).unwrap();
    let selectors: Vec<_> = selector_pattern
        .captures_iter(include_str!("../../../packaging/alerts.yml"))
        .collect();
    assert!(selectors.len() > 5);
    for captures in selectors {
        let mut series = metrics
            .lines()
            .filter(|line| line.split(['{', ' ']).next() == Some(&captures[1]));
        for value in captures
            .get(3)
            .iter()
            .flat_map(|values| values.as_str().split('|'))
        {
            let label = format!("{}=\"{value}\"", &captures[2]);
            assert!(
                series.clone().any(|line| line.contains(&label)),
                "{}",
                &captures[0]
            );
        }
        assert!(series.next().is_some(), "{}", &captures[0]);
    }
    for line in metrics
        .lines()
        .filter_map(|line| line.strip_prefix("# TYPE smtp_pacer_"))
    {
        let name = line.split(' ').next().unwrap();
        assert!(
            include_str!("../../../docs/metrics.md").contains(&format!("`{name}`")),
            "{name}"
        );
    }
}

#[test]
#[ignore = "needs promtool"]
fn promtool_accepts_alert_rules_and_metrics() {
    run_command(
        Command::new("promtool").args(["check", "rules", "--lint-fatal", ALERT_RULES_PATH]),
        "",
    )
    .expect_success();
    let metrics = fetch_body(&start_refused_relay(&start_provider()), "metrics");
    assert_eq!(
        parse_metric_value(&metrics, r#"problems{kind="refusal"}"#),
        1.0
    );
    run_command(Command::new("promtool").args(["check", "metrics"]), metrics).expect_success();
}

#[test]
fn healthz_fails_on_storage_error_but_not_on_provider_outage() {
    let mut provider = start_provider();
    let mut relay = TestRelay::new(build_web_config(&provider));
    let set_file_size_limit = relay.restart_with_file_size_limit();
    provider.stop_server();
    relay.send_message(TestMessage::from_number(0).with_min_size(200_000));
    relay.wait_for_status("/upstreams/0/state", "unreachable");
    assert_eq!(fetch_body(&relay, "healthz"), "ok\n");

    let is_healthy = || {
        ConsoleClient::new_anonymous(&relay)
            .get_page("healthz")
            .status_code
            == 200
    };
    set_file_size_limit(Some(100_000));
    assert!(
        relay
            .build_load_generator()
            .send_message(TestMessage::from_number(1))
            .is_err()
    );
    assert!(!is_healthy());
    assert_eq!(
        parse_metric_value(&fetch_body(&relay, "metrics"), "accepting"),
        0.0
    );
    set_file_size_limit(None);
    wait_until("/healthz returns 200", is_healthy);
}

#[test]
fn metrics_report_named_senders_and_scheduled_messages() {
    let provider = start_provider_rejecting_user(0);
    let relay =
        TestRelay::start_daemon(build_web_config(&provider).with_global_keys(SHOP_SENDER_CONFIG));
    let mut null_sender_message =
        TestMessage::from_number(0).with_sender("orders@shop.example.com");
    null_sender_message.sender.clear();
    relay.send_message(null_sender_message);
    relay.wait_for_status("/failed", 1);
    relay.send_message(TestMessage::from_number(1).with_sender("orders@shop.example.com"));
    relay.wait_for_status("/senders/0/sent", 1);
    relay.pause_sending();
    relay.send_message(TestMessage::from_number(2).with_sender("orders@shop.example.com"));
    relay.send_message(TestMessage::from_number(3).with_header("X-Pacer-Send-At: 8h"));

    let metrics = fetch_body(&relay, "metrics");
    for (series, expected_value) in [
        (r#"sender_accepted_total{sender="shop"}"#, 3),
        (r#"sender_sent_total{sender="shop"}"#, 1),
        (r#"sender_failed_total{sender="shop"}"#, 1),
        (r#"sender_waiting_messages{sender="shop"}"#, 1),
        (
            r#"sender_budget_quota{sender="shop",limit="2 messages per 30 minutes"}"#,
            2,
        ),
        (
            r#"sender_budget_left{sender="shop",limit="2 messages per 30 minutes"}"#,
            1,
        ),
        ("scheduled_messages", 1),
        ("dropped_off_messages", 0),
    ] {
        assert_eq!(
            parse_metric_value(&metrics, series),
            f64::from(expected_value),
            "{series}"
        );
    }
    assert!(!metrics.contains("example.com"), "{metrics}");
}

#[test]
fn every_problem_kind_has_alert_rule() {
    let metrics = fetch_body(
        &TestRelay::start_daemon(build_web_config(&start_provider())),
        "metrics",
    );
    let rules = include_str!("../../../packaging/alerts.yml");
    let kind_pattern = Regex::new(r#"problems\{kind="(\w+)""#).unwrap();
    let kinds: Vec<_> = kind_pattern.captures_iter(&metrics).collect();
    assert!(kinds.len() > 10, "{metrics}");
    for kind in kinds {
        let rule_pattern = Regex::new(&format!(r#"kind=~?"[a-z|]*\b{}\b"#, &kind[1])).unwrap();
        assert!(rule_pattern.is_match(rules), "{}", &kind[1]);
    }
}
