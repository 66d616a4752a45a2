//! Routing and failover among several upstreams.

use crate::harness::*;

const NEWSLETTER_SENDER: &str = "digest@news.example.com";
const FAST_RETRY_CONFIG: &str = "[retry]\nupstream_first = '20ms'\nupstream_longest = '50ms'";

/// Starts two providers and returns them with a configuration that names them `first` and `second`.
/// `first_keys` apply to `first`; upstream keys set later apply to `second`.
fn start_provider_pair(first_keys: &str) -> (MockProvider, MockProvider, ConfigBuilder) {
    let (first, second) = (start_provider(), start_provider());
    let config = build_pair_config(&first, first_keys, &second);
    (first, second, config)
}

fn build_pair_config(
    first: &MockProvider,
    first_keys: &str,
    second: &MockProvider,
) -> ConfigBuilder {
    let config = ConfigBuilder::new(first)
        .with_global_keys(FAST_RETRY_CONFIG)
        .with_upstream_keys("name = 'first'")
        .with_upstream_keys(first_keys);
    config
        .add_upstream(second)
        .with_upstream_keys("name = 'second'")
}

/// Sends a message that only `second` can deliver, and waits until it is accepted. By then the
/// scheduler has considered every earlier message for `second`.
fn send_sentinel_message(relay: &TestRelay, second: &MockProvider) {
    let initial_count = second.count_accepted();
    relay.send_message(TestMessage::from_number(99).with_sender("other@example.org"));
    wait_for_accepted_count(second, initial_count + 1);
}

#[test]
fn routing_selects_first_upstream_matching_rewritten_from_address() {
    let (first, second, config) = start_provider_pair("senders = ['*@news.example.com']");
    let rewrite_table = format!("[rewrite]\nfrom = '{NEWSLETTER_SENDER}'\nkeep = ['*example.com']");
    let relay = TestRelay::start_daemon(config.with_global_keys(&rewrite_table));
    relay.send_message(TestMessage::from_number(0).with_sender("Digest@NEWS.example.com"));
    relay.send_message(TestMessage {
        sender: "bounce-1@example.com".into(),
        ..TestMessage::from_number(1).with_sender(NEWSLETTER_SENDER)
    });
    relay.send_message(TestMessage::from_number(2).with_sender("root@localhost"));
    relay.send_messages([3]);
    relay.wait_for_status("/queued", 0);
    assert_eq!(
        (list_sorted_numbers(&first), list_message_numbers(&second)),
        (vec![0, 1, 2], vec![3])
    );
}

#[test]
fn reload_reroutes_queued_messages() {
    let (first, second, config) = start_provider_pair("limits = ['2/h']");
    let mut relay = TestRelay::start_daemon(config);
    relay.send_messages(0..6);
    relay.wait_for_status("/queued", 4);
    assert!(relay.reload_config(build_pair_config(
        &first,
        "senders = ['*@news.example.com']",
        &second
    )));
    relay.wait_for_status("/queued", 0);
    assert_eq!(
        (list_sorted_numbers(&first), list_sorted_numbers(&second)),
        (vec![0, 1], vec![2, 3, 4, 5])
    );
}

#[test]
fn backlog_on_one_upstream_does_not_delay_other_upstream() {
    for (limits, stage) in [
        ("limits = ['2/h']", MockStage::Other),
        ("", MockStage::Greeting),
        ("", MockStage::Dot),
    ] {
        let (first, second, config) =
            start_provider_pair(&format!("senders = ['{NEWSLETTER_SENDER}']\n{limits}"));
        set_stage_action(&first, stage, MockAction::Hold);
        let relay = TestRelay::start_daemon(config);
        relay
            .build_load_generator()
            .send_messages(0..100, |number| {
                TestMessage::from_number(number)
                    .with_sender(NEWSLETTER_SENDER)
                    .with_high_priority()
            })
            .into_result()
            .unwrap();
        relay.send_messages(100..120);
        wait_for_accepted_count(&second, 20);
        assert_eq!(list_sorted_numbers(&second), Vec::from_iter(100..120));
        assert!(relay.get_status()["upstreams"][0]["queued"].as_u64() >= Some(98));
    }
}

#[test]
fn unroutable_message_fails_and_is_retryable_after_reload() {
    let (first, second, config) = start_provider_pair("senders = ['*@news.example.com']");
    let mut relay = TestRelay::start_daemon(
        config
            .clone()
            .with_upstream_keys("senders = ['*@example.org']"),
    );
    relay.send_messages([0]);
    // Its bounce matches no upstream either.
    relay.wait_for_status("/failed", 2);
    let stdout = relay
        .run_cli(&["queue", "show", "--to", "user0@example.net"])
        .expect_success();
    assert!(
        stdout.contains("No upstream's `senders` match app@example.com"),
        "{stdout}"
    );

    assert!(relay.reload_config(config));
    relay
        .run_cli(&["queue", "retry", "--failed"])
        .expect_success();
    relay.wait_for_status("/queued", 0);
    assert_eq!(
        (first.count_accepted(), list_message_numbers(&second)),
        (0, vec![0])
    );
}

#[test]
fn failover_starts_after_configured_delay_and_fails_back_on_recovery() {
    for (stage, action, expected_state) in [
        (MockStage::Greeting, MockAction::Disconnect, "unreachable"),
        (
            MockStage::Auth,
            MockAction::from_reply("535 5.7.8 Authentication credentials invalid"),
            "refused",
        ),
        (
            MockStage::Mail,
            MockAction::from_reply("554 5.7.1 Your account is suspended"),
            "refused",
        ),
    ] {
        let login = Some(("app", "secret"));
        let (first, second) = (
            start_provider_with_config(MockProviderConfig {
                credentials: login,
                ..MockProviderConfig::default()
            }),
            start_provider(),
        );
        set_stage_action(&first, stage, action);
        let relay = TestRelay::start_daemon(build_pair_config(
            &first,
            "failover_after = '500ms'",
            &second,
        ));
        relay.send_messages(0..5);
        relay.wait_for_status("/queued", 0);
        assert_eq!(list_sorted_numbers(&second), [0, 1, 2, 3, 4]);
        assert!(
            (second.get_messages()[0].received_at - first.get_exchanges(stage)[0].replied_at)
                .as_millis()
                >= 500
        );
        assert_eq!(relay.get_status()["upstreams"][0]["state"], expected_state);

        reset_script(&first);
        wait_until("the first upstream is ready again", || {
            relay.send_messages([5]);
            relay.get_status()["upstreams"][0]["state"] == "ready"
        });
        relay.send_messages(10..20);
        relay.wait_for_status("/queued", 0);
        assert!(list_sorted_numbers(&first).ends_with(&Vec::from_iter(10..20)));
    }
}

#[test]
fn refused_message_fails_over_with_remaining_queue() {
    let (first, second, config) = start_provider_pair("failover_after = '200ms'");
    set_stage_action(
        &first,
        MockStage::Mail,
        MockAction::from_reply("554 5.7.1 Your account is suspended"),
    );
    let relay = TestRelay::start_daemon(config.with_global_keys("[retry]\nupstream_first = '5m'"));
    relay.send_messages([0]);
    wait_for_accepted_count(&second, 1);
}

#[test]
fn message_too_large_for_standby_waits_for_primary_upstream() {
    let (first, second, config) = start_provider_pair("failover_after = '1ms'");
    set_stage_action(&first, MockStage::Greeting, MockAction::Disconnect);
    let relay = TestRelay::start_daemon(
        config
            .with_global_keys("[retry]\nupstream_first = '5m'")
            .with_upstream_keys("max_message_size = '10kB'"),
    );
    relay.send_message(TestMessage::from_number(0).with_min_size(20_000));
    relay.wait_for_status("/upstreams/0/state", "unreachable");
    send_sentinel_message(&relay, &second);
    assert_eq!(relay.get_status()["failed"], 0);
    reset_script(&first);
    relay.run_cli(&["drain"]).expect_success();
    assert_eq!(list_message_numbers(&first), [0]);
}

#[test]
fn message_too_large_for_first_upstream_uses_next_upstream() {
    let (first, second, config) = start_provider_pair("max_message_size = '10kB'");
    let relay = TestRelay::start_daemon(config);
    relay.send_message(TestMessage::from_number(0).with_min_size(20_000));
    relay.send_messages([1]);
    relay.wait_for_status("/queued", 0);
    assert_eq!(
        (list_message_numbers(&first), list_message_numbers(&second)),
        (vec![1], vec![0])
    );
}

#[test]
fn backlog_routed_by_size_leaves_reserve_of_next_upstream() {
    let (_first, second, config) = start_provider_pair(&format!(
        "max_message_size = '10kB'\nsenders = ['{NEWSLETTER_SENDER}']"
    ));
    let relay = TestRelay::start_daemon(config.with_upstream_keys("limits = ['10/h']"));
    let build_large_message = |number| {
        TestMessage::from_number(number)
            .with_sender(NEWSLETTER_SENDER)
            .with_header("Precedence: bulk")
            .with_min_size(20_000)
    };
    relay
        .build_load_generator()
        .send_messages(0..20, build_large_message)
        .into_result()
        .unwrap();
    relay.wait_for_status("/upstreams/1/queued", 11);
    relay.send_messages([99]);
    wait_until("message 99 is delivered from the reserve", || {
        list_message_numbers(&second).contains(&99)
    });
}

#[test]
fn all_messages_fail_over_on_outage_at_mail_command() {
    for outage_reply in [
        "451 4.3.0 Temporary system problem",
        "421 4.3.2 Service not available",
    ] {
        let (first, second, config) = start_provider_pair("failover_after = '200ms'");
        set_stage_action(
            &first,
            MockStage::Mail,
            MockAction::from_reply("451 4.3.0 Not this one"),
        );
        let relay = TestRelay::start_daemon(
            config.with_global_keys(&format!("{FAST_RETRY_CONFIG}\nmessage_first = '100ms'")),
        );
        relay.send_messages([0]);
        relay.wait_for_status("/deferred", 1);
        relay.run_cli(&["queue", "hold", "--all"]).expect_success();
        reset_script(&first);
        relay.send_messages([1]);
        wait_for_accepted_count(&first, 1);

        set_stage_action(
            &first,
            MockStage::Mail,
            MockAction::from_reply(outage_reply),
        );
        relay
            .run_cli(&["queue", "release", "--all"])
            .expect_success();
        relay.send_messages(2..8);
        wait_for_accepted_count(&second, 7);
        assert!(
            first.get_exchanges(MockStage::Mail).len() < 100 && relay.get_status()["failed"] == 0
        );
    }
}

#[test]
fn backlog_on_other_route_does_not_starve_high_lane_message() {
    let (first, _second, config) = start_provider_pair("limits = ['20 recipients/1s']");
    let relay = TestRelay::start_daemon(config.with_upstream_keys("senders = ['app@example.com']"));
    relay
        .build_load_generator()
        .send_messages(0..200, |number| {
            TestMessage::from_number(number).with_sender(NEWSLETTER_SENDER)
        })
        .into_result()
        .unwrap();
    wait_for_accepted_count(&first, 20);
    let initial_count = first.count_accepted();
    relay.send_message(
        TestMessage::from_number(999)
            .with_high_priority()
            .with_recipients((0..15).map(|index| format!("{index}@example.net"))),
    );
    wait_until("message 999 is delivered", || {
        list_message_numbers(&first).contains(&999)
    });
    assert!(
        list_message_numbers(&first)
            .iter()
            .position(|&number| number == 999)
            < Some(initial_count + 60)
    );
}

#[test]
fn deferred_messages_do_not_block_healthy_upstream() {
    let (first, _second, config) = start_provider_pair("failover_after = '1h'\nconnections = 1");
    reject_recipients(&first, &[("bad", "451 4.3.0 Lookup failure")]);
    let relay = TestRelay::start_paused_daemon(config);
    relay
        .build_load_generator()
        .send_messages(0..3, |number| {
            TestMessage::from_number(number).with_recipients(["bad@example.net"])
        })
        .into_result()
        .unwrap();
    relay.send_messages(3..10);
    relay.run_cli(&["resume"]).expect_success();
    wait_for_accepted_count(&first, 7);
}

#[test]
fn throttled_or_exhausted_upstream_spills_over_only_when_enabled() {
    for (limits, stage, first_count) in [
        ("", MockStage::Dot, 0),
        ("limits = ['2/h']", MockStage::Other, 2),
    ] {
        let keys = format!("senders = ['app@example.com']\nfailover_after = '1ms'\n{limits}");
        let (first, second, config) = start_provider_pair(&keys);
        set_stage_action(
            &first,
            stage,
            MockAction::from_reply("452 4.3.1 Retry after 1 hour"),
        );
        let mut relay = TestRelay::start_daemon(config);
        relay.send_messages(0..6);
        wait_until("the first upstream is throttled or out of quota", || {
            first.count_throttled() > 0 || first.count_accepted() == 2
        });
        send_sentinel_message(&relay, &second);
        assert_eq!(list_message_numbers(&second), [99]);

        assert!(relay.reload_config(build_pair_config(
            &first,
            &format!("{keys}\nspill_over = true"),
            &second
        )));
        relay.wait_for_status("/queued", 0);
        assert_eq!(first.count_accepted(), first_count);
        assert_eq!(
            list_sorted_numbers(&second),
            Vec::from_iter((first_count..6).chain([99]))
        );
    }
}

#[test]
fn spill_over_does_not_accelerate_retries_of_individually_refused_message() {
    let (first, _second, config) = start_provider_pair("spill_over = true\nconnections = 1");
    reject_recipients(
        &first,
        &[("user0@example.net", "452 4.3.1 Rate limit exceeded")],
    );
    // The message is refused once and another message is then delivered, before a second upstream
    // is available for spillover.
    let slow_retry_table = "[retry]\nupstream_first = '5m'";
    let mut relay = TestRelay::start_daemon(
        ConfigBuilder::new(&first)
            .with_global_keys(slow_retry_table)
            .with_upstream_keys("name = 'first'"),
    );
    relay.send_messages([0]);
    relay.wait_for_status("/upstreams/0/state", "throttled");
    relay
        .run_cli(&["queue", "hold", "--queued"])
        .expect_success();
    assert!(relay.reload_config(config.with_global_keys(slow_retry_table)));
    relay.send_messages([1]);
    relay.wait_for_status("/upstreams/0/state", "ready");

    relay
        .run_cli(&["queue", "retry", "--held"])
        .expect_success();
    relay
        .run_cli(&["queue", "release", "--held"])
        .expect_success();
    wait_until("the message is deferred or refused a third time", || {
        relay.get_status()["deferred"] == 1 || first.count_throttled() > 2
    });
    assert_eq!(first.count_throttled(), 2);
}

#[test]
fn unconfirmed_message_is_resent_unchanged_to_same_upstream() {
    for is_killed in [false, true] {
        let (first, second, config) =
            start_provider_pair("failover_after = '1ms'\nidempotency_header = 'X-Key'");
        let mut has_failed = false;
        first.set_script(move |stage, _| match stage {
            MockStage::Dot => {
                has_failed = true;
                if is_killed {
                    MockAction::Hold
                } else {
                    MockAction::DropReply
                }
            }
            _ if has_failed => MockAction::Disconnect,
            _ => MockAction::Default,
        });
        let mut relay = TestRelay::start_daemon(config);
        relay.send_message(
            TestMessage::from_number(0).with_recipients(["a@example.net", "b@example.net"]),
        );
        if is_killed {
            wait_until("the provider holds the reply to the final dot", || {
                first.count_held_connections() == 1
            });
            relay.kill_daemon();
            first.release_connections();
            relay.restart_daemon();
        }
        relay.wait_for_status("/upstreams/0/state", "unreachable");
        relay.send_messages(1..4);
        wait_for_accepted_count(&second, 3);
        assert_eq!(
            relay.run_cli(&["drain", "--timeout", "300ms"]).exit_code,
            75
        );

        reset_script(&first);
        relay.wait_for_status("/queued", 0);
        assert_eq!(list_sorted_numbers(&second), [1, 2, 3]);
        let [first_attempt, second_attempt] = &first.get_messages()[..] else {
            panic!("{:?}", first.get_messages())
        };
        assert!(first_attempt.get_header("X-Key").is_some());
        assert_eq!(
            (&first_attempt.recipients, first_attempt.to_text()),
            (&second_attempt.recipients, second_attempt.to_text())
        );
    }
}

#[test]
fn unconfirmed_message_keeps_upstream_when_senders_change() {
    for second_keys in ["", "senders = ['*@example.org']"] {
        let (first, second, config) = start_provider_pair("");
        set_stage_action(&first, MockStage::Dot, MockAction::DropReply);
        let mut relay =
            TestRelay::start_daemon(config.with_global_keys("[retry]\nupstream_first = '5m'"));
        relay.send_messages([0]);
        relay.wait_for_status("/deferred", 1);
        reset_script(&first);
        assert!(
            relay.reload_config(
                build_pair_config(&first, "senders = ['*@example.org']", &second)
                    .with_upstream_keys(second_keys)
            )
        );
        relay.run_cli(&["drain"]).expect_success();
        assert_eq!(
            (list_message_numbers(&first), second.count_accepted()),
            (vec![0, 0], 0)
        );
    }
}

#[test]
fn kill_during_connect_does_not_pin_message_to_upstream() {
    let (mut first, second, config) = start_provider_pair("failover_after = '1ms'");
    set_stage_action(&first, MockStage::Greeting, MockAction::Hold);
    let mut relay = TestRelay::start_daemon(config);
    relay.send_messages([0]);
    wait_until("the relay waits for a greeting", || {
        first.count_held_connections() == 1
    });
    // The 250 reply to this message implies that all earlier records are synced to disk.
    relay.send_messages([1]);
    relay.kill_daemon();
    first.stop_server();
    relay.restart_daemon();
    wait_for_accepted_count(&second, 2);
}

#[test]
fn removed_upstream_completes_in_flight_submission_and_backlog_is_rerouted() {
    for receives_reply in [true, false] {
        let (mut first, second, config) = start_provider_pair("connections = 1");
        set_stage_action(&first, MockStage::Dot, MockAction::Hold);
        let mut relay = TestRelay::start_daemon(config);
        submit_messages_while_paused(&relay, || relay.send_messages(0..6));
        wait_until("the provider holds the reply to the final dot", || {
            first.count_held_connections() == 1
        });
        assert!(
            relay.reload_config(
                ConfigBuilder::new(&second)
                    .with_global_keys(FAST_RETRY_CONFIG)
                    .with_upstream_keys("name = 'second'")
            )
        );
        wait_for_accepted_count(&second, 4);
        if receives_reply {
            first.release_connections();
        } else {
            first.stop_server();
        }
        relay.wait_for_status("/queued", 0);
        let first_count = usize::from(receives_reply);
        assert_eq!(list_message_numbers(&first), Vec::from_iter(0..first_count));
        assert_eq!(list_sorted_numbers(&second), Vec::from_iter(first_count..6));
    }
}
