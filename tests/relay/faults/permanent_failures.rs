//! A message that the provider rejects is retained, and its sender receives one bounce.

use super::*;

const REJECTION_REPLY: &str = "550 5.1.1 No such user";

/// Starts a provider that rejects every recipient whose address starts with `gone`.
fn start_rejecting_provider() -> MockProvider {
    let provider = start_provider();
    reject_recipients(&provider, &[("gone", REJECTION_REPLY)]);
    provider
}

fn build_undeliverable_message(number: usize) -> TestMessage {
    TestMessage::from_number(number).with_recipients(["gone@example.net"])
}

fn list_bounces(provider: &MockProvider) -> Vec<RecordedMessage> {
    provider
        .get_messages()
        .into_iter()
        .filter(|mail| mail.parse_number().is_none())
        .collect()
}

/// Waits until `failed_count` messages have failed, then drains the queue to send their bounces.
#[track_caller]
fn wait_for_failed_count(relay: &TestRelay, failed_count: usize) {
    relay.wait_for_status("/failed", failed_count);
    relay.run_cli(&["drain"]).expect_success();
}

#[test]
fn failed_message_keeps_reply_and_retry_sends_only_to_failed_recipients() {
    let provider = start_rejecting_provider();
    let mut relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
    relay.send_message(
        TestMessage::from_number(0).with_recipients(["ok@example.net", "gone@example.net"]),
    );
    wait_for_failed_count(&relay, 1);
    relay.restart_daemon();
    assert!(
        relay
            .run_cli(&["queue", "show", "--failed"])
            .expect_success()
            .contains(REJECTION_REPLY)
    );

    reset_script(&provider);
    relay
        .run_cli(&["queue", "retry", "--failed"])
        .expect_success();
    wait_for_failed_count(&relay, 0);
    let copies: Vec<_> = provider
        .get_messages()
        .into_iter()
        .filter(|mail| mail.parse_number() == Some(0))
        .collect();
    let [first_copy, second_copy] = &copies[..] else {
        panic!("{copies:?}")
    };
    assert!(
        first_copy.recipients == ["ok@example.net"]
            && second_copy.recipients == ["gone@example.net"]
    );
    assert_eq!(first_copy.content, second_copy.content);
}

#[test]
fn delete_failed_keeps_message_with_pending_recipients() {
    let provider = start_provider();
    reject_recipients(
        &provider,
        &[
            ("gone@example.net", REJECTION_REPLY),
            ("full@example.net", MAILBOX_FULL_REPLY),
        ],
    );
    let relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
    relay.send_message(build_undeliverable_message(0));
    relay.send_message(
        TestMessage::from_number(1).with_recipients(["gone@example.net", "full@example.net"]),
    );
    relay.wait_for_status("/failed", 2);
    relay
        .run_cli(&["queue", "delete", "--failed", "--yes"])
        .expect_success();
    let status = relay.get_status();
    assert!(status["failed"] == 1 && status["deferred"] == 1, "{status}");
}

#[test]
fn sender_receives_one_bounce_despite_repeated_failures() {
    let provider = start_rejecting_provider();
    let mut relay = TestRelay::start_daemon(
        ConfigBuilder::new(&provider).with_upstream_keys("max_recipients = 1"),
    );
    relay.send_message(TestMessage::from_number(0).with_recipients([
        "gone1@example.net",
        "ok@example.net",
        "gone2@example.net",
    ]));
    wait_for_failed_count(&relay, 1);
    relay.restart_daemon();
    relay
        .run_cli(&["queue", "retry", "--failed"])
        .expect_success();
    wait_for_failed_count(&relay, 1);

    let [bounce] = &list_bounces(&provider)[..] else {
        panic!("{:?}", list_bounces(&provider))
    };
    assert!(bounce.recipients == ["app@example.com"] && !bounce.sender.is_empty());
    assert!(
        bounce
            .get_header("Content-Type")
            .unwrap()
            .contains("delivery-status")
    );
    let text = bounce.to_text();
    for name in ["gone1", "gone2"] {
        let report = format!(
            "Final-Recipient: rfc822; {name}@example.net\r\nAction: failed\r\nStatus: 5.1.1\r\n\
             Diagnostic-Code: smtp; {REJECTION_REPLY}\r\n"
        );
        assert!(text.contains(&report), "{text}");
    }
    assert!(
        text.contains("Subject: Message 0") && !text.contains("Hello.") && !text.contains("ok@"),
        "{text}"
    );
}

#[test]
fn failed_bounce_generates_no_further_bounce() {
    let provider = start_rejecting_provider();
    let relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
    relay.send_message(build_undeliverable_message(0).with_sender("gone@example.com"));
    wait_for_failed_count(&relay, 2);
    relay.send_message(TestMessage {
        sender: String::new(),
        ..build_undeliverable_message(1)
    });
    wait_for_failed_count(&relay, 3);
    assert_eq!(
        (
            provider.get_exchanges(MockStage::Rcpt).len(),
            provider.count_accepted()
        ),
        (3, 0)
    );
}

#[test]
fn bounce_for_local_or_rewritten_sender_goes_to_postmaster() {
    let provider = start_rejecting_provider();
    let address_keys =
        "rewrite.from = 'noreply@example.com'\naliases.postmaster = ['admin@example.org']";
    let relay =
        TestRelay::start_daemon(ConfigBuilder::new(&provider).with_global_keys(address_keys));
    relay.send_message(build_undeliverable_message(0).with_sender("root@localhost"));
    relay.send_message(build_undeliverable_message(1).with_sender("app@unverified.example"));
    wait_for_failed_count(&relay, 2);
    let envelopes: Vec<_> = list_bounces(&provider)
        .into_iter()
        .map(|mail| (mail.sender, mail.recipients))
        .collect();
    assert_eq!(
        envelopes,
        vec![
            (
                "noreply@example.com".into(),
                vec!["admin@example.org".into()]
            );
            2
        ]
    );
}

#[test]
fn bounces_are_limited_to_30_per_hour_and_10_percent_of_daily_quota() {
    for (upstream_keys, max_bounces) in [("", 30), ("limits = ['100/24h']", 10)] {
        let provider = start_rejecting_provider();
        let relay = TestRelay::start_daemon(
            ConfigBuilder::new(&provider).with_upstream_keys(upstream_keys),
        );
        relay
            .build_load_generator()
            .send_messages(0..40, build_undeliverable_message)
            .into_result()
            .unwrap();
        wait_for_failed_count(&relay, 40);
        assert_eq!(list_bounces(&provider).len(), max_bounces);
        assert_eq!(
            relay.read_log().matches("too many notices").count(),
            40 - max_bounces
        );
    }
}
