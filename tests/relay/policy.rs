//! Sender limits, recipient policies and scheduled messages.

use serde_json::json;

use crate::harness::*;

const MARKETING_SENDER_CONFIG: &str =
    "[[sender]]\nname = 'marketing'\nfrom = ['*@news.example.com']\nlimits = ['3/24h']";

fn build_marketing_message(number: usize) -> TestMessage {
    TestMessage::from_number(number).with_sender(&format!("offer{number}@news.example.com"))
}

#[test]
fn sender_limit_survives_crash_and_appears_in_status_queue_and_log() {
    let provider = start_provider();
    let mut relay = TestRelay::start_daemon(
        ConfigBuilder::new(&provider).with_global_keys(MARKETING_SENDER_CONFIG),
    );
    relay
        .build_load_generator()
        .send_messages(0..8, build_marketing_message)
        .into_result()
        .unwrap();
    relay.wait_for_status("/senders/0/sent", 3);
    let sender = &relay.get_status()["senders"][0];
    assert_eq!(
        [
            &sender["accepted"],
            &sender["waiting"],
            &sender["limits"][0]["left"]
        ],
        [8, 5, 0]
    );
    assert!(
        relay
            .run_cli(&["status"])
            .expect_success()
            .contains("5 waiting: keeping to the limits of the sender marketing")
    );
    assert!(
        relay
            .run_cli(&["queue", "top"])
            .expect_success()
            .contains("5  --sender 'marketing'")
    );
    assert!(
        relay
            .read_log()
            .lines()
            .any(|line| line.contains(" sent ") && line.contains("sender=\"marketing\""))
    );

    // The 250 reply to this message implies that all earlier records are synced to disk.
    relay.send_messages([100]);
    relay.kill_daemon();
    relay.restart_daemon();
    relay.send_messages([101]);
    wait_until("message 101 from another sender is delivered", || {
        list_message_numbers(&provider).contains(&101)
    });
    assert_eq!(
        relay
            .run_cli(&["queue", "list", "--sender", "Market*"])
            .expect_success()
            .lines()
            .count(),
        5
    );
    let stdout = relay
        .run_cli(&["queue", "show", "--subject", "Message 3"])
        .expect_success();
    assert!(
        stdout.contains("queued, sent in about 23h 59m")
            || stdout.contains("queued, sent in about 1d"),
        "{stdout}"
    );
}

#[test]
fn message_is_assigned_to_first_matching_sender() {
    let senders = "[[sender]]\nname = 'elsewhere'\nfrom = ['*@example.com']\nnetworks = ['10.0.0.0/8']\n\
                   [[sender]]\nname = 'shop'\nfrom = ['Shop@Example.com']\n\
                   [[sender]]\nname = 'local'\nnetworks = ['127.0.0.1']\nfrom = ['*@*.com']\n\
                   [[sender]]\nname = 'rest'";
    let relay = TestRelay::start_paused_daemon(
        ConfigBuilder::new(&start_provider()).with_global_keys(senders),
    );
    for (number, from) in ["shop@EXAMPLE.com", "app@example.com", "app@example.org"]
        .into_iter()
        .enumerate()
    {
        relay.send_message(TestMessage::from_number(number).with_sender(from));
    }
    let status = relay.get_status();
    let waiting_counts = status["senders"]
        .as_array()
        .unwrap()
        .iter()
        .map(|sender| sender["waiting"].clone());
    assert_eq!(waiting_counts.collect::<Vec<_>>(), [0, 1, 1, 1]);
}

#[test]
fn invalid_sender_or_recipient_config_is_rejected_with_advice() {
    for (toml, expected_text) in [
        (
            "[[sender]]\nname = 'a'\n[[sender]]\nname = 'a'",
            "two senders are named",
        ),
        (
            "[[sender]]\nname = 'a'\nnetworks = ['office']",
            "is not a valid network",
        ),
        (
            "[[sender]]\nname = 'a'\nhighest_lane = 'urgent'",
            "high, normal, low",
        ),
        (
            "[[sender]]\nname = 'a'\nlimits = ['5 batches/1m']",
            "not batches",
        ),
        ("[recipients]\nlimits = ['1MB/1h']", "count messages"),
        ("[recipients]\nredirect = 'qa'", "one address"),
        ("[recipients]\nallow = ['example.com']", "*@example.com"),
    ] {
        let output = TestRelay::new(ConfigBuilder::new(&start_provider()).with_global_keys(toml))
            .run_cli(&["status"]);
        assert!(
            output.exit_code == 78 && output.stderr.contains(expected_text),
            "{output:?}"
        );
    }
}

#[test]
fn recipient_flood_is_rate_limited_and_reported_with_delete_command() {
    let provider = start_provider();
    let relay = TestRelay::start_daemon(
        ConfigBuilder::new(&provider)
            .with_global_keys("alert_after = '1ms'\n[recipients]\nlimits = ['5/1h']"),
    );
    let build_error_report =
        |number| TestMessage::from_number(number).with_recipients(["admins@example.com"]);
    LoadGenerator {
        connection_count: 8,
        ..relay.build_load_generator()
    }
    .send_messages(0..250, build_error_report)
    .into_result()
    .unwrap();
    relay.send_messages([999]);
    wait_until("message 999 to another recipient is delivered", || {
        list_message_numbers(&provider).contains(&999)
    });
    relay.wait_for_status("/queued", 245);
    let check_output = relay.run_cli(&["status", "--check"]);
    assert!(
        check_output
            .stdout
            .contains("`smtp-pacer queue delete --queued --to 'admins@example.com'`"),
        "{check_output:?}"
    );
    relay
        .run_cli(&[
            "queue",
            "delete",
            "--queued",
            "--to",
            "admins@example.com",
            "--yes",
        ])
        .expect_success();
    assert_eq!(
        (provider.count_accepted(), &relay.get_status()["problems"]),
        (6, &json!([]))
    );
}

#[test]
fn allowlist_applies_to_aliases_bounces_and_queued_messages() {
    let provider = start_provider();
    let aliases = "[aliases]\nroot = ['ops@example.com', 'boss@example.net']";
    let mut relay =
        TestRelay::start_paused_daemon(ConfigBuilder::new(&provider).with_global_keys(aliases));
    relay.send_message(
        TestMessage::from_number(0)
            .with_sender("customer@example.net")
            .with_recipients(["root@localhost", "x@example.com.example.org"]),
    );
    assert!(
        relay.reload_config(
            ConfigBuilder::new(&provider)
                .with_global_keys(aliases)
                .with_global_keys("[recipients]\nallow = ['*@example.com']")
        )
    );
    relay.run_cli(&["resume"]).expect_success();
    // Both the message and its bounce fail.
    relay.wait_for_status("/failed", 2);
    relay.wait_for_status("/queued", 0);
    assert_eq!(list_sorted_recipients(&provider), ["ops@example.com"]);
}

#[test]
fn redirected_message_is_sent_once_with_original_recipients_header() {
    let provider = start_provider();
    let relay = TestRelay::start_daemon(
        ConfigBuilder::new(&provider).with_global_keys("[recipients]\nredirect = 'qa@example.com'"),
    );
    relay.send_message(
        TestMessage::from_number(0).with_recipients(["a@example.net", "b@example.net"]),
    );
    relay.wait_for_status("/queued", 0);
    assert_eq!(list_sorted_recipients(&provider), ["qa@example.com"]);
    let original_recipients = provider.get_messages()[0]
        .get_header("X-Original-To")
        .unwrap();
    assert!(
        original_recipients.contains("a@example.net")
            && original_recipients.contains("b@example.net"),
        "{original_recipients}"
    );
}

#[test]
fn scheduled_message_is_counted_separately_and_survives_restart_and_drain() {
    let provider = start_provider();
    let mut relay = TestRelay::start_daemon(
        ConfigBuilder::new(&provider).with_global_keys("stuck_after = '1ms'"),
    );
    relay.send_message(TestMessage::from_number(0).with_header("X-Pacer-Send-At: 8h"));
    relay.kill_daemon();
    relay.restart_daemon();
    assert!(
        relay
            .run_cli(&["drain"])
            .expect_success()
            .contains("1 scheduled")
    );
    let status = relay.get_status();
    assert_eq!(
        [&status["scheduled"], &status["queued"], &status["problems"]],
        [&json!(1), &json!(0), &json!([])]
    );

    relay.send_message(TestMessage::from_number(1).with_header("X-Pacer-Send-At: 300ms"));
    wait_for_accepted_count(&provider, 1);
    relay
        .run_cli(&["queue", "release", "--scheduled"])
        .expect_success();
    wait_for_accepted_count(&provider, 2);
    assert_eq!(list_message_numbers(&provider), [1, 0]);
}

#[test]
fn filter_without_matches_suggests_alternatives() {
    let relay = TestRelay::start_daemon(ConfigBuilder::new(&start_provider()));
    let output = relay.run_cli(&["queue", "show", "--to", "ann"]);
    assert!(
        output.stderr.contains("--to '*ann*'")
            && output.stderr.contains("smtp-pacer history --to 'ann'"),
        "{output:?}"
    );
}

#[test]
fn original_recipients_are_disclosed_only_to_redirect_address() {
    let provider = start_provider();
    let staging_table = "[recipients]\nallow = ['*@example.com']\nredirect = 'qa@example.com'";
    let relay =
        TestRelay::start_daemon(ConfigBuilder::new(&provider).with_global_keys(staging_table));
    relay.send_message(
        TestMessage::from_number(0).with_recipients(["dev@example.com", "hidden@example.net"]),
    );
    relay.wait_for_status("/queued", 0);
    assert_eq!(
        list_sorted_recipients(&provider),
        ["dev@example.com", "qa@example.com"]
    );
    for mail in provider.get_messages() {
        assert_eq!(
            mail.to_text().contains("hidden@"),
            mail.recipients == ["qa@example.com"]
        );
    }
}
