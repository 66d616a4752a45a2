//! Rate limits, lanes and the circuit breaker in the real binary. `scheduler/tests/` measures their
//! performance.

use std::time::Duration;

use crate::harness::*;

fn build_config_with_limits(provider: &MockProvider, limits: &str) -> ConfigBuilder {
    ConfigBuilder::new(provider).with_upstream_keys(&format!("limits = {limits}"))
}

fn wait_for_rate_limit(relay: &TestRelay) {
    wait_until("the queue is blocked only by a rate limit", || {
        relay
            .run_cli(&["status"])
            .expect_success()
            .contains("keeping to the limit")
            && !relay
                .run_cli(&["queue", "list"])
                .expect_success()
                .contains("sending")
    });
}

#[test]
fn quota_is_never_exceeded_across_kills_and_restarts() {
    let quota = MockQuota::new(QuotaAlgorithm::Sliding, 20, Duration::from_secs(1));
    let provider = start_provider_with_config(MockProviderConfig {
        quota: Some(quota),
        ..MockProviderConfig::default()
    });
    let mut relay = TestRelay::start_daemon(build_config_with_limits(&provider, "['20/s']"));
    relay.send_messages(0..70);
    for (accepted_count, is_clean_shutdown) in [(12, false), (30, true), (45, false)] {
        wait_for_accepted_count(&provider, accepted_count);
        if !is_clean_shutdown {
            relay.kill_daemon();
        }
        relay.restart_daemon();
    }
    relay.wait_for_status("/queued", 0);
    assert_eq!(provider.count_throttled(), 0);
    assert!((0..70).all(|number| list_message_numbers(&provider).contains(&number)));
}

#[test]
fn unconfirmed_submission_keeps_quota_consumed() {
    let provider = start_provider();
    set_stage_action(&provider, MockStage::Dot, MockAction::Hold);
    let mut relay = TestRelay::start_daemon(build_config_with_limits(&provider, "['1/h']"));
    relay.send_messages([0]);
    wait_until("the provider holds the reply to the final dot", || {
        provider.count_held_connections() == 1
    });
    relay.kill_daemon();
    relay.restart_daemon();
    wait_for_rate_limit(&relay);
    assert_eq!(
        (
            provider.get_exchanges(MockStage::Mail).len(),
            &relay.get_status()["upstreams"][0]["limits"][0]["left"]
        ),
        (1, &0.into())
    );
}

#[test]
fn retry_after_survives_restart_reload_and_drain() {
    let provider = start_provider();
    set_stage_action(
        &provider,
        MockStage::Dot,
        MockAction::from_reply("452 4.3.1 Limit of 1000 per 60 seconds reached, retry after 1h30m"),
    );
    let mut relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
    relay.send_messages([0]);
    relay.wait_for_status("/upstreams/0/state", "throttled");
    // `pause` returns only after its record and all earlier records are synced to disk.
    submit_messages_while_paused(&relay, || {});
    relay.kill_daemon();
    assert_eq!(
        relay.run_cli(&["drain", "--timeout", "200ms"]).exit_code,
        75
    );
    relay.restart_daemon();
    assert!(relay.send_sighup());
    relay.send_messages([1]);
    assert_eq!(
        relay.run_cli(&["drain", "--timeout", "200ms"]).exit_code,
        75
    );

    assert_eq!(provider.get_exchanges(MockStage::Mail).len(), 1);
    let resume_seconds = relay.get_status()["upstreams"][0]["resumes_in_seconds"]
        .as_f64()
        .unwrap();
    assert!(
        (5300.0..5400.0).contains(&resume_seconds),
        "{resume_seconds}"
    );
}

#[test]
fn high_lane_preempts_backlog_without_starving_low_lane() {
    let provider = start_provider();
    let relay = TestRelay::start_daemon(
        ConfigBuilder::new(&provider).with_upstream_keys("connections = 1"),
    );
    submit_messages_while_paused(&relay, || {
        let build_bulk_message = |number| {
            TestMessage::from_number(number)
                .with_header("List-Unsubscribe: <https://example.com/u>")
        };
        relay
            .build_load_generator()
            .send_messages(100..130, build_bulk_message)
            .into_result()
            .unwrap();
        relay.send_messages(200..260);
        relay.send_message(TestMessage::from_number(1).with_sender("login@example.org"));
        relay.send_message(TestMessage::from_number(0).with_high_priority());
    });
    wait_for_accepted_count(&provider, 92);
    let delivery_order = list_message_numbers(&provider);
    assert!(
        delivery_order[0] == 0 && delivery_order[1..3].contains(&1),
        "{delivery_order:?}"
    );
    assert!(
        delivery_order[..12].contains(&100) && delivery_order[61..].contains(&110),
        "{delivery_order:?}"
    );
}

#[test]
fn backlog_leaves_daily_quota_reserve_and_status_reports_limit() {
    let provider = start_provider();
    let relay = TestRelay::start_daemon(build_config_with_limits(&provider, "['50 per day']"));
    relay.send_messages(0..100);
    wait_for_accepted_count(&provider, 45);
    wait_for_rate_limit(&relay);
    assert_eq!(provider.count_accepted(), 45);
    let status = relay.run_cli(&["status"]).expect_success();
    for expected_text in [
        "55 queued",
        "gone in about 2d",
        "limit of 50 messages per 24 hours",
        "5 left of",
    ] {
        assert!(
            status.replace("1d 23h", "2d").contains(expected_text),
            "{status}"
        );
    }

    relay.send_message(TestMessage::from_number(500).with_sender("login@example.org"));
    wait_for_accepted_count(&provider, 46);
    assert_eq!(list_message_numbers(&provider)[45], 500);
}

#[test]
fn message_on_other_connection_overtakes_digest_with_distinct_subjects() {
    let provider = start_provider();
    let relay = TestRelay::start_daemon(build_config_with_limits(&provider, "['20/1s']"));
    let send_with_subject = |client: &mut TestClient, number: usize, subject: &str| {
        client.send_envelope(
            "<app@example.com>",
            &[&format!("<user{number}@example.net>")],
        );
        let content = String::from_utf8(TestMessage::from_number(number).content).unwrap();
        let reply = client.send_raw_content(content.replace(&format!("Message {number}"), subject));
        assert!(reply.starts_with("250"), "{reply}");
    };
    let connect_client = || {
        let mut client = relay.connect_client();
        client.expect_reply("EHLO client.example", "250");
        client
    };
    relay.pause_sending();
    let (mut digest_client, mut reset_client) = (connect_client(), connect_client());
    for (number, subject) in ('a'..='z').enumerate() {
        send_with_subject(&mut digest_client, number, &subject.to_string());
    }
    send_with_subject(&mut reset_client, 100, "Reset your password");
    relay.run_cli(&["resume"]).expect_success();

    wait_for_accepted_count(&provider, 27);
    let reset_index = provider.get_messages().iter().position(|message| {
        message.get_header("Subject").as_deref() == Some("Reset your password")
    });
    assert!(reset_index.unwrap() < 10, "{reset_index:?}");
}

#[test]
fn expired_or_oversized_message_fails_with_reason_without_blocking_queue() {
    let provider = start_provider();
    let relay = TestRelay::start_daemon(
        build_config_with_limits(&provider, "['50kB/s']")
            .with_global_keys("[max_age]\nlow = '1ms'"),
    );
    submit_messages_while_paused(&relay, || {
        relay.send_message(TestMessage::from_number(0).with_min_size(60_000));
        relay.send_message(TestMessage::from_number(1).with_header("X-Pacer-Expires: 1ms"));
        relay.send_message(TestMessage::from_number(2).with_header("Precedence: bulk"));
        relay.send_message(TestMessage::from_number(3).with_header("X-Pacer-Expires: 1h"));
    });
    relay.run_cli(&["drain"]).expect_success();
    assert_eq!(list_message_numbers(&provider), [3]);
    let failed_output = relay
        .run_cli(&["queue", "show", "--failed", "--subject", "Message *"])
        .expect_success();
    assert!(
        failed_output.contains("can never fit the limit of 50 kB per second"),
        "{failed_output}"
    );
    assert_eq!(
        failed_output.matches("expired").count(),
        2,
        "{failed_output}"
    );

    let retry_arguments = ["queue", "retry", "--subject", "Message *"];
    assert!(
        relay
            .run_cli(&retry_arguments)
            .expect_success()
            .contains("Skipped 2 messages that had expired")
    );
    relay.run_cli(&["drain"]).expect_success();
    assert_eq!(list_message_numbers(&provider), [3]);
    relay
        .run_cli(&[&retry_arguments[..], &["--expired"]].concat())
        .expect_success();
    relay.run_cli(&["drain"]).expect_success();
    assert_eq!(list_sorted_numbers(&provider), [1, 2, 3]);
}

#[test]
fn configured_rule_overrides_reply_classification() {
    let provider = start_provider();
    set_stage_action(
        &provider,
        MockStage::Dot,
        MockAction::from_reply("550 Nicht so hastig"),
    );
    let relay = TestRelay::start_daemon(
        ConfigBuilder::new(&provider)
            .with_upstream_keys("rules = [{ contains = 'so hastig', class = 'throttle' }]"),
    );
    relay.send_messages([0]);
    relay.wait_for_status("/upstreams/0/state", "throttled");
    assert_eq!(relay.get_status()["failed"], 0);
}

#[test]
fn outage_is_probed_with_single_connection() {
    let provider = start_provider();
    let mut greeting_count = 0;
    provider.set_script(move |stage, _| {
        greeting_count += usize::from(stage == MockStage::Greeting);
        match (stage, greeting_count) {
            (MockStage::Greeting, ..=6) => {
                MockAction::from_reply("421 4.3.2 Service not available")
            }
            (MockStage::Greeting, _) => MockAction::Hold,
            _ => MockAction::Default,
        }
    });
    let relay = TestRelay::start_daemon(
        ConfigBuilder::new(&provider).with_global_keys("[retry]\nupstream_first = '10ms'"),
    );
    relay.send_messages(0..50);
    wait_until("the provider holds a probe's greeting", || {
        provider.count_held_connections() > 0
    });
    assert_eq!(
        (
            &relay.get_status()["upstreams"][0]["state"],
            provider.count_held_connections()
        ),
        (&"unreachable".into(), 1)
    );
    provider.release_connections();
    relay.wait_for_status("/queued", 0);
    assert_eq!(list_sorted_numbers(&provider), Vec::from_iter(0..50));
    assert_eq!(relay.get_status()["upstreams"][0]["state"], "ready");
}

#[test]
fn connection_limit_adapts_to_provider_maximum() {
    let provider = start_provider_with_config(MockProviderConfig {
        latency: Duration::from_millis(5),
        ..MockProviderConfig::default()
    });
    provider.set_script(|stage, session| match (stage, session.connection_index) {
        (MockStage::Greeting, 1..) => {
            MockAction::from_reply("421 4.7.0 Too many concurrent connections")
        }
        _ => MockAction::Default,
    });
    let relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
    relay.send_messages([0]);
    wait_for_accepted_count(&provider, 1);
    relay.send_messages(1..100);
    wait_for_accepted_count(&provider, 100);
    assert!((2..=5).contains(&provider.get_exchanges(MockStage::Greeting).len()));
}

#[test]
fn persistently_deferred_message_does_not_block_queue() {
    let provider = start_provider();
    provider.set_script(|stage, session| {
        match (stage, session.recipients.first().map(String::as_str)) {
            (MockStage::Dot, Some("user0@example.net")) => {
                MockAction::from_reply("452 4.3.1 Insufficient system storage")
            }
            (MockStage::Dot, Some("user1@example.net")) => MockAction::Disconnect,
            _ => MockAction::Default,
        }
    });
    let relay = TestRelay::start_daemon(
        ConfigBuilder::new(&provider)
            .with_upstream_keys("connections = 1")
            .with_global_keys("[retry]\nupstream_first = '20ms'"),
    );
    relay.send_messages(0..30);
    wait_for_accepted_count(&provider, 28);
    assert_eq!(
        (&relay.get_status()["queued"], &relay.get_status()["failed"]),
        (&2.into(), &0.into())
    );
}

#[test]
fn retry_reuses_idempotency_key_and_other_recipients_get_new_key() {
    let provider = start_provider();
    let mut final_dot_count = 0;
    provider.set_script(move |stage, session| {
        final_dot_count += usize::from(stage == MockStage::Dot);
        match stage {
            MockStage::Rcpt if session.recipients.len() == 2 => {
                MockAction::from_reply("452 4.5.3 Too many recipients")
            }
            MockStage::Dot if final_dot_count == 1 => MockAction::DropReply,
            _ => MockAction::Default,
        }
    });
    let config = ConfigBuilder::new(&provider)
        .with_upstream_keys("idempotency_header = 'X-Key'")
        .with_global_keys("[retry]\nupstream_first = '10ms'");
    let relay = TestRelay::start_daemon(config);
    let build_keyed_message =
        |number| TestMessage::from_number(number).with_header("X-Key: the application's");
    relay.send_message(build_keyed_message(0).with_recipients([
        "a@example.net",
        "b@example.net",
        "c@example.net",
    ]));
    wait_for_accepted_count(&provider, 3);
    relay.send_message(build_keyed_message(1));
    wait_for_accepted_count(&provider, 4);

    let [
        unconfirmed_attempt,
        retry_attempt,
        remaining_part,
        unsplit_message,
    ] = &provider.get_messages()[..]
    else {
        panic!("expected exactly four submissions")
    };
    assert_eq!(
        (
            &unconfirmed_attempt.content,
            &unconfirmed_attempt.recipients
        ),
        (&retry_attempt.content, &retry_attempt.recipients)
    );
    assert_eq!(remaining_part.recipients, ["c@example.net"]);
    assert_ne!(
        remaining_part.get_header("X-Key"),
        retry_attempt.get_header("X-Key")
    );
    assert!(
        provider
            .get_messages()
            .iter()
            .all(|mail| mail.to_text().matches("X-Key").count() == 1)
    );
    assert_eq!(
        unsplit_message.get_header("X-Key").unwrap(),
        "the application's"
    );
}

#[test]
fn message_exceeding_remaining_quota_does_not_block_smaller_messages() {
    for priority_header in ["X-Pacer-Priority: normal", "X-Pacer-Priority: high"] {
        let provider = start_provider();
        let relay = TestRelay::start_daemon(build_config_with_limits(
            &provider,
            "['100 recipients/24h']",
        ));
        let build_60_recipient_message = move |number| {
            TestMessage::from_number(number)
                .with_header(priority_header)
                .with_recipients((0..60).map(|index| format!("{index}@example.net")))
        };
        relay
            .build_load_generator()
            .send_messages(0..2, build_60_recipient_message)
            .into_result()
            .unwrap();
        relay.send_message(TestMessage::from_number(2).with_sender("other@example.com"));
        relay.wait_for_status("/queued", 1);
        assert_eq!(list_sorted_numbers(&provider), [0, 2]);
    }
}

#[test]
fn throttled_high_lane_message_is_retried_while_backlog_waits_for_quota() {
    let provider = start_provider();
    let relay = TestRelay::start_daemon(
        build_config_with_limits(&provider, "['10/24h']")
            .with_global_keys("[retry]\nupstream_first = '20ms'"),
    );
    relay
        .build_load_generator()
        .send_messages(0..20, |number| {
            TestMessage::from_number(number).with_header("Precedence: bulk")
        })
        .into_result()
        .unwrap();
    relay.wait_for_status("/queued", 11);
    let throttle_action = MockAction::from_reply("452 4.3.1 Slow down");
    set_stage_action_once(&provider, MockStage::Mail, throttle_action);
    relay.send_message(TestMessage::from_number(99).with_high_priority());
    wait_until("message 99 is delivered", || {
        list_message_numbers(&provider).contains(&99)
    });
}

#[test]
fn small_flow_may_use_reserve_of_large_daily_quota() {
    let provider = start_provider();
    let relay = TestRelay::start_daemon(build_config_with_limits(&provider, "['2000/24h']"));
    let build_newsletter =
        |number| TestMessage::from_number(number).with_sender("digest@news.example.com");
    LoadGenerator {
        connection_count: 8,
        ..relay.build_load_generator()
    }
    .send_messages(0..1900, build_newsletter)
    .into_result()
    .unwrap();
    relay.wait_for_status("/queued", 100);
    relay.send_messages(5000..5015);
    wait_for_accepted_count(&provider, 1815);
}

#[test]
fn probe_message_is_retried_promptly_after_outage() {
    let provider = start_provider();
    set_stage_action(
        &provider,
        MockStage::Mail,
        MockAction::from_reply("451 4.3.0 Trouble"),
    );
    let relay = TestRelay::start_daemon(
        ConfigBuilder::new(&provider)
            .with_global_keys("[retry]\nupstream_first = '20ms'\nmessage_first = '1h'"),
    );
    relay.send_messages(0..3);
    relay.wait_for_status("/upstreams/0/state", "unreachable");
    relay.send_message(TestMessage::from_number(99).with_high_priority());
    relay.wait_for_log_text("to=\"user99@example.net\"");
    reset_script(&provider);
    wait_until("message 99 is delivered", || {
        list_message_numbers(&provider).contains(&99)
    });
}
