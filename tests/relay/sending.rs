//! SMTP delivery: an accepted message reaches the provider despite throttling, deferrals and
//! connection errors.

use std::time::Duration;

use crate::harness::*;

const PASSWORD: &str = "bk_test_not_a_real_key";

fn build_tls_provider_config(tls: MockTlsMode) -> MockProviderConfig {
    MockProviderConfig {
        tls,
        credentials: Some(("app", PASSWORD)),
        ..MockProviderConfig::default()
    }
}

fn list_recipients_per_delivery(provider: &MockProvider, number: usize) -> Vec<Vec<String>> {
    let copies = provider
        .get_messages()
        .into_iter()
        .filter(|mail| mail.parse_number() == Some(number));
    copies.map(|mail| mail.recipients).collect()
}

#[test]
fn message_arrives_unchanged_with_each_tls_mode_and_auth_mechanism() {
    let bodies = [
        "",
        ".\r\n..\r\n.dot\r\n",
        "\r\n\r\n",
        "Grüße\r\n",
        &format!(".{}\r\n", "x".repeat(70)).repeat(9000),
    ];
    let build_message = |number: usize| {
        let mut message = TestMessage::from_number(number)
            .with_sender("App@Example.com")
            .with_recipients(["A.b+c@Example.NET", "d@example.org"]);
        message.content.extend(bodies[number].as_bytes());
        message
    };
    let no_pipelining_config = MockProviderConfig {
        auth_mechanisms: &["LOGIN"],
        extensions: &["8BITMIME"],
        ..build_tls_provider_config(MockTlsMode::Implicit)
    };
    for provider_config in [
        build_tls_provider_config(MockTlsMode::Starttls),
        no_pipelining_config,
    ] {
        let provider = start_provider_with_config(provider_config);
        let relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
        (0..bodies.len()).for_each(|number| relay.send_message(build_message(number)));
        wait_for_accepted_count(&provider, bodies.len());
        for mail in provider.get_messages() {
            let TestMessage {
                sender,
                recipients,
                content,
            } = build_message(mail.parse_number().unwrap());
            assert!(
                mail.content.starts_with(b"Received: from ") && mail.content.ends_with(&content)
            );
            assert_eq!(
                (mail.sender, mail.recipients, mail.username),
                (sender, recipients, Some("app".into()))
            );
        }
    }
}

#[test]
fn log_traces_message_by_id_without_secrets() {
    let provider = start_provider_with_config(build_tls_provider_config(MockTlsMode::Starttls));
    let relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
    let mut client = relay.connect_client();
    client.expect_reply("HELO a", "250");
    client.send_envelope("<a@example.com>", &["<b@example.net>"]);
    let reply = client.expect_reply(
        "Message-ID: <story@example.com>\r\nSubject: private\r\n\r\nprivate\r\n.",
        "250",
    );
    relay.wait_for_log_text(" sent ");

    let (log, id) = (relay.read_log(), reply.rsplit(' ').next().unwrap());
    let log_lines: Vec<_> = log.lines().filter(|line| line.contains(id)).collect();
    assert!(
        log_lines.len() == 2
            && log_lines
                .iter()
                .all(|line| line.contains("<story@example.com>")),
        "{log_lines:?}"
    );
    assert!(
        log_lines[0].contains(" accepted ") && log_lines[1].contains("250 2.0.0 Accepted"),
        "{log_lines:?}"
    );
    assert!(!log.contains(PASSWORD) && !log.contains("private"));
}

#[test]
fn throttle_at_any_stage_delays_retry_and_preserves_order() {
    std::thread::scope(|scope| {
        for throttled_stage in [
            MockStage::Mail,
            MockStage::Rcpt,
            MockStage::Data,
            MockStage::Dot,
        ] {
            scope.spawn(move || {
                let provider = start_provider();
                let mut stage_count = 0;
                provider.set_script(move |stage, _| {
                    stage_count += usize::from(stage == throttled_stage);
                    if stage == throttled_stage && stage_count == 3 {
                        MockAction::from_reply(
                            "452 4.3.1 Rate limit exceeded, retry after 1 second",
                        )
                    } else {
                        MockAction::Default
                    }
                });
                let relay = TestRelay::start_daemon(
                    ConfigBuilder::new(&provider).with_upstream_keys("connections = 1"),
                );
                submit_messages_while_paused(&relay, || relay.send_messages(0..5));
                wait_for_accepted_count(&provider, 5);
                assert_eq!(
                    list_message_numbers(&provider),
                    [0, 1, 2, 3, 4],
                    "{throttled_stage:?}"
                );
                let retry_delay = provider.get_messages()[2].received_at
                    - provider.get_exchanges(throttled_stage)[2].replied_at;
                assert!(
                    retry_delay >= Duration::from_secs(1),
                    "{throttled_stage:?}: {retry_delay:?}"
                );
            });
        }
    });
}

#[test]
fn open_transaction_is_aborted_when_other_connection_is_throttled() {
    let provider = start_provider();
    provider.set_script(|stage, session| {
        match (stage, session.recipients.first().map(String::as_str)) {
            (MockStage::Data, Some("user0@example.net")) => MockAction::Hold,
            (MockStage::Dot, _) => MockAction::from_reply("452 4.3.1 Retry after 1 hour"),
            _ => MockAction::Default,
        }
    });
    let relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
    relay.send_messages([0]);
    wait_until("the provider holds the reply to DATA", || {
        provider.count_held_connections() == 1
    });
    relay.send_messages([1]);
    relay.wait_for_status("/upstreams/0/state", "throttled");
    provider.release_connections();
    wait_until("the message is requeued", || {
        !relay
            .run_cli(&["queue", "list"])
            .expect_success()
            .contains("sending")
    });
    assert_eq!(provider.get_exchanges(MockStage::Dot).len(), 1);
    assert_eq!(relay.get_status()["queued"], 2);
}

#[test]
fn next_envelope_is_pipelined_after_final_dot_only_when_supported() {
    let latency = Duration::from_millis(100);
    for (extensions, expects_pipelining) in [(&["PIPELINING"][..], true), (&[], false)] {
        let provider = start_provider_with_config(MockProviderConfig {
            extensions,
            latency,
            ..MockProviderConfig::default()
        });
        let relay = TestRelay::start_daemon(
            ConfigBuilder::new(&provider).with_upstream_keys("connections = 1"),
        );
        submit_messages_while_paused(&relay, || relay.send_messages(0..4));
        wait_for_accepted_count(&provider, 4);
        let (dot_events, mail_events) = (
            provider.get_exchanges(MockStage::Dot),
            provider.get_exchanges(MockStage::Mail),
        );
        let is_pipelined = dot_events
            .iter()
            .zip(&mail_events[1..])
            .any(|(dot, mail)| mail.replied_at - dot.replied_at < latency);
        assert_eq!(is_pipelined, expects_pipelining);
    }
}

#[test]
fn closed_connection_is_replaced_without_consuming_quota() {
    for close_action in [
        MockAction::from_reply("421 4.7.0 Too many messages in this connection"),
        MockAction::Disconnect,
    ] {
        let provider = start_provider_with_config(build_tls_provider_config(MockTlsMode::Starttls));
        provider.set_script(move |stage, session| match stage {
            MockStage::Mail if session.accepted_count > 0 => close_action.clone(),
            _ => MockAction::Default,
        });
        let relay = TestRelay::start_daemon(
            ConfigBuilder::new(&provider).with_upstream_keys("limits = ['100/h']"),
        );
        relay
            .build_load_generator()
            .send_messages(0..10, |number| {
                TestMessage::from_number(number).with_recipients(["a@example.net", "b@example.net"])
            })
            .into_result()
            .unwrap();
        relay.wait_for_status("/queued", 0);
        assert_eq!(list_sorted_numbers(&provider), Vec::from_iter(0..10));
        assert_eq!(relay.get_status()["upstreams"][0]["limits"][0]["left"], 90);
        assert!(
            provider.get_exchanges(MockStage::Auth).len() >= 10
                && !relay.read_log().contains("unreachable")
        );
    }
}

#[test]
fn each_recipient_has_independent_outcome() {
    let provider = start_provider();
    reject_recipients(
        &provider,
        &[
            ("gone@example.net", UNKNOWN_USER_REPLY),
            ("full@example.net", MAILBOX_FULL_REPLY),
        ],
    );
    let relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
    relay.send_message(TestMessage::from_number(0).with_recipients([
        "gone@example.net",
        "ok@example.net",
        "full@example.net",
    ]));
    relay.wait_for_status("/deferred", 1);
    assert_eq!(relay.get_status()["upstreams"][0]["state"], "ready");

    reset_script(&provider);
    relay.run_cli(&["drain"]).expect_success();
    assert_eq!(
        list_recipients_per_delivery(&provider, 0),
        [["ok@example.net"], ["full@example.net"]]
    );
    assert!(
        relay
            .run_cli(&["queue", "show", "--failed"])
            .expect_success()
            .contains("gone@example.net (failed): 550 5.1.1")
    );
}

#[test]
fn recipients_are_split_by_provider_reply_or_configured_limit() {
    let build_recipient_limit_script = |rejecting_stage: MockStage, max_recipients: usize| {
        move |stage, session: &MockSession| {
            if stage == rejecting_stage && session.recipients.len() > max_recipients {
                MockAction::from_reply("452 4.5.3 Too many recipients")
            } else {
                MockAction::Default
            }
        }
    };
    for (rejecting_stage, max_recipients, upstream_keys) in [
        (MockStage::Rcpt, 1, ""),
        (MockStage::Data, 2, ""),
        (MockStage::Dot, 2, ""),
        (MockStage::Other, 0, "max_recipients = 2"),
        (MockStage::Other, 0, "limits = ['2 recipients/s']"),
    ] {
        let provider = start_provider();
        provider.set_script(build_recipient_limit_script(
            rejecting_stage,
            max_recipients,
        ));
        let relay = TestRelay::start_daemon(
            ConfigBuilder::new(&provider).with_upstream_keys(upstream_keys),
        );
        let recipients = ["a", "b", "c", "d"].map(|name| format!("{name}@example.net"));
        relay.send_message(TestMessage::from_number(0).with_recipients(recipients.clone()));
        wait_for_accepted_count(&provider, 2);
        assert_eq!(
            list_recipients_per_delivery(&provider, 0),
            recipients.as_chunks::<2>().0,
            "{rejecting_stage:?} {upstream_keys}"
        );
    }
}

#[test]
fn temporary_failure_is_retried_until_retry_deadline() {
    let provider = start_provider();
    provider.set_script(|stage, session| {
        match (stage, session.recipients.first().map(String::as_str)) {
            (MockStage::Dot, Some("user0@example.net")) => {
                MockAction::from_reply("451 4.3.0 Local error in processing")
            }
            _ => MockAction::Default,
        }
    });
    let retry_table =
        "[retry]\nmessage_first = '20ms'\nmessage_longest = '20ms'\ngive_up_after = '1s'";
    let relay =
        TestRelay::start_daemon(ConfigBuilder::new(&provider).with_global_keys(retry_table));
    let started_at = std::time::Instant::now();
    relay.send_messages(0..2);
    relay.wait_for_status("/failed", 1);
    assert!(
        started_at.elapsed().as_secs() >= 1,
        "it failed before give_up_after"
    );
    // The delays are 16 to 20 ms, so at most 63 of them begin within the second.
    assert!((2..=63).contains(&relay.read_log().matches(" deferred ").count()));
    assert_eq!(list_message_numbers(&provider), [1]);
}

#[test]
fn wrong_password_keeps_messages_queued_and_reports_advice() {
    let provider = start_provider_with_config(build_tls_provider_config(MockTlsMode::Starttls));
    let wrong_password_config = ConfigBuilder::new(&provider)
        .with_upstream_keys("password_file = 'stale'")
        .with_file("stale", "an old password");
    let mut relay = TestRelay::start_daemon(wrong_password_config);
    relay.send_messages(0..20);
    relay.wait_for_status("/upstreams/0/state", "refused");
    assert!(
        relay
            .run_cli(&["status"])
            .expect_success()
            .contains("check `username` and its secret")
    );
    assert_eq!(
        relay.run_cli(&["drain", "--timeout", "100ms"]).exit_code,
        75
    );

    relay.stop_daemon();
    assert_eq!(
        (&relay.get_status()["queued"], &relay.get_status()["failed"]),
        (&20.into(), &0.into())
    );
    relay.write_config(ConfigBuilder::new(&provider));
    relay.run_cli(&["drain"]).expect_success();
    assert_eq!(list_sorted_numbers(&provider), Vec::from_iter(0..20));
}

#[test]
fn unverified_server_receives_no_credentials_or_messages() {
    let (untrusted_provider, plaintext_provider, other_provider) = (
        start_provider_with_config(build_tls_provider_config(MockTlsMode::Starttls)),
        start_provider(),
        start_provider(),
    );
    let [(_, other_ca), _] = other_provider.list_upstream_files();
    let login_keys = "tls = 'starttls'\nca_file = 'ca'\nusername = 'app'\npassword_file = 'key'";
    for (provider, expected_advice) in [
        (&untrusted_provider, "`ca_file`"),
        (&plaintext_provider, "does not offer STARTTLS"),
    ] {
        let relay = TestRelay::start_daemon(
            ConfigBuilder::new(provider)
                .with_upstream_keys(login_keys)
                .with_file("ca", other_ca)
                .with_file("key", PASSWORD),
        );
        relay.send_messages([0]);
        relay.wait_for_status("/upstreams/0/state", "refused");
        assert!(relay.read_log().contains(expected_advice));
        assert!(
            provider.get_exchanges(MockStage::Auth).is_empty()
                && provider.get_exchanges(MockStage::Mail).is_empty()
        );
        assert_eq!(relay.get_status()["queued"], 1);
    }
}

#[test]
fn idle_connection_is_reused_then_closed() {
    let provider = start_provider();
    let relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
    for number in 0..2 {
        relay.send_messages([number]);
        relay.wait_for_status("/queued", 0);
    }
    wait_until("the relay sends QUIT", || {
        !provider.get_exchanges(MockStage::Quit).is_empty()
    });
    assert_eq!(provider.get_exchanges(MockStage::Greeting).len(), 1);
}

#[test]
fn invalid_config_reports_line_number_and_exits_78() {
    let relay = TestRelay::new(ConfigBuilder::new(&start_provider()));
    std::fs::write(
        relay.get_config_path(),
        "[[upstream]]\naddress = '127.0.0.1:9'\nlimits = ['fast']\n",
    )
    .unwrap();
    let CommandOutput {
        exit_code, stderr, ..
    } = relay.run_cli(&["serve"]);
    assert!(
        exit_code == 78 && stderr.contains("config.toml:3: ") && stderr.contains("100/min"),
        "{exit_code} {stderr}"
    );
    assert_eq!(relay.run_cli(&["serve", "--fast"]).exit_code, 64);
}

#[test]
fn rotated_password_is_used_without_reload() {
    let provider = start_provider_with_config(build_tls_provider_config(MockTlsMode::Starttls));
    let config = ConfigBuilder::new(&provider)
        .with_upstream_keys("password_file = 'key'")
        .with_file("key", "an old password")
        .with_global_keys("[retry]\nupstream_first = '20ms'\nupstream_longest = '20ms'");
    let relay = TestRelay::start_daemon(config);
    relay.send_messages([0]);
    relay.wait_for_status("/upstreams/0/state", "refused");
    std::fs::write(relay.resolve_path("key"), PASSWORD).unwrap();
    wait_for_accepted_count(&provider, 1);
}

#[test]
fn deleted_password_file_does_not_stop_delivery() {
    let provider = start_provider_with_config(build_tls_provider_config(MockTlsMode::Starttls));
    let config = ConfigBuilder::new(&provider).with_upstream_keys("password_file = 'key'");
    let relay = TestRelay::start_daemon(config.with_file("key", PASSWORD));
    std::fs::remove_file(relay.resolve_path("key")).unwrap();
    relay.send_messages([0]);
    wait_for_accepted_count(&provider, 1);
    relay.wait_for_log_text("the key that was last read");
}
