//! Provider edge cases: multiline replies, slow replies, and disconnects during a transaction.

use crate::harness::*;

const THREE_RECIPIENTS: [&str; 3] = ["a@example.net", "b@example.net", "c@example.net"];

#[track_caller]
fn wait_for_one_hour_throttle(relay: &TestRelay) {
    wait_until("resumes_in_seconds exceeds 3000", || {
        relay.get_status()["upstreams"][0]["resumes_in_seconds"].as_f64() > Some(3000.0)
    });
    assert_eq!(relay.get_status()["failed"], 0);
}

#[test]
fn retry_after_is_honored_in_multiline_and_mixed_replies() {
    let build_reply = MockAction::from_reply;
    let retry_after_action = build_reply("452 4.3.1 Retry after 1 hour");
    for (mail_action, rcpt_actions, final_dot_action) in [
        (
            None,
            None,
            Some(build_reply(
                "554-5.7.0 Rate limit exceeded. Please try again in\r\n554 5.7.0 60 minutes",
            )),
        ),
        (
            None,
            None,
            Some(build_reply(
                "554 5.7.0 Too many connections, try again in 1 hour",
            )),
        ),
        (
            None,
            Some([
                build_reply("452 4.3.1 Slow down"),
                retry_after_action.clone(),
                MockAction::Default,
            ]),
            None,
        ),
        (
            None,
            Some([
                retry_after_action.clone(),
                MockAction::Default,
                MockAction::Disconnect,
            ]),
            None,
        ),
        (
            Some(retry_after_action.clone()),
            Some([MockAction::Hold, MockAction::Hold, MockAction::Hold]),
            None,
        ),
    ] {
        let provider = start_provider();
        provider.set_script(move |stage, session| {
            let index = THREE_RECIPIENTS
                .iter()
                .position(|&address| address == session.parse_address());
            let override_action = match stage {
                MockStage::Mail if session.parse_address() == "odd@example.com" => {
                    mail_action.clone()
                }
                MockStage::Rcpt => rcpt_actions
                    .as_ref()
                    .zip(index)
                    .map(|(actions, index)| actions[index].clone()),
                MockStage::Dot if session.recipients == THREE_RECIPIENTS => {
                    final_dot_action.clone()
                }
                MockStage::Dot => Some(MockAction::Hold),
                _ => None,
            };
            override_action.unwrap_or(MockAction::Default)
        });
        let relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
        relay.send_messages([0]);
        wait_until("another connection is in use", || {
            provider.count_held_connections() == 1
        });
        relay.send_message(
            TestMessage::from_number(1)
                .with_sender("odd@example.com")
                .with_recipients(THREE_RECIPIENTS),
        );
        wait_for_one_hour_throttle(&relay);
    }
}

#[test]
fn retry_after_in_rset_reply_is_honored() {
    let provider = start_provider();
    provider.set_script(|stage, _| match stage {
        MockStage::Rcpt => MockAction::from_reply("450 4.2.0 Mailbox busy"),
        MockStage::Reset => MockAction::from_reply("421 4.7.0 Too many errors, retry after 1 hour"),
        _ => MockAction::Default,
    });
    let relay = TestRelay::start_daemon(
        ConfigBuilder::new(&provider).with_upstream_keys("connections = 1"),
    );
    relay.send_messages(0..2);
    wait_for_one_hour_throttle(&relay);
}

#[test]
fn stalled_final_dot_does_not_block_queue_after_throttle() {
    let provider = start_provider();
    let mut throttle_action = Some(MockAction::from_reply("452 4.3.1 Retry after 100 ms"));
    provider.set_script(move |stage, session| match stage {
        MockStage::Dot if session.recipients == ["user0@example.net"] => MockAction::Hold,
        MockStage::Dot => throttle_action.take().unwrap_or(MockAction::Default),
        _ => MockAction::Default,
    });
    let relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
    relay.send_messages([0]);
    wait_until("the provider holds the reply to the final dot", || {
        provider.count_held_connections() == 1
    });
    relay.send_messages(1..4);
    wait_for_accepted_count(&provider, 3);
}

#[test]
fn pipelined_message_is_not_blocked_by_stalled_final_dot() {
    let provider = start_provider();
    provider.set_script(|stage, session| match stage {
        MockStage::Dot if session.recipients == ["user0@example.net"] => MockAction::Hold,
        _ => MockAction::Default,
    });
    let relay = TestRelay::start_daemon(
        ConfigBuilder::new(&provider).with_upstream_keys("connections = 2"),
    );
    submit_messages_while_paused(&relay, || relay.send_messages(0..20));
    wait_for_accepted_count(&provider, 19);
    provider.release_connections();
    relay.wait_for_status("/queued", 0);
    assert_eq!(list_sorted_numbers(&provider), Vec::from_iter(0..20));
}

#[test]
fn message_expiring_in_flight_is_aborted_before_final_dot() {
    let provider = start_provider();
    set_stage_action(&provider, MockStage::Data, MockAction::Hold);
    let relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
    relay.send_message(TestMessage::from_number(0).with_header("X-Pacer-Expires: 1s"));
    wait_until("the message expires", || {
        relay.get_status()["oldest_seconds"]
            .as_f64()
            .is_none_or(|age| age > 1.0)
    });
    reset_script(&provider);
    provider.release_connections();
    relay.wait_for_status("/queued", 0);
    assert!(list_message_numbers(&provider).is_empty() && relay.get_status()["failed"] == 1);
}

#[test]
fn recipient_causing_disconnects_fails_without_affecting_others() {
    let provider = start_provider();
    provider.set_script(|stage, session| match (stage, session.parse_address()) {
        (MockStage::Rcpt, "b@example.net") => MockAction::Disconnect,
        _ => MockAction::Default,
    });
    let retry_table =
        "[retry]\nupstream_first = '5ms'\nmessage_first = '5ms'\ngive_up_after = '10ms'";
    let relay =
        TestRelay::start_daemon(ConfigBuilder::new(&provider).with_global_keys(retry_table));
    relay.send_message(TestMessage::from_number(0).with_recipients(THREE_RECIPIENTS));
    wait_until("the recipient fails permanently", || {
        relay.send_messages([1]);
        relay.get_status()["failed"] == 1
    });
    relay.wait_for_status("/queued", 0);
    let copies = provider
        .get_messages()
        .into_iter()
        .filter(|mail| mail.parse_number() == Some(0));
    assert_eq!(
        Vec::from_iter(copies.flat_map(|mail| mail.recipients)),
        [THREE_RECIPIENTS[0], THREE_RECIPIENTS[2]]
    );
}

#[test]
fn unconfirmed_retry_waits_for_deferred_recipient_to_keep_idempotency_key() {
    for temporary_reply in ["450 4.2.0 Mailbox busy", "452 4.3.1 Slow down"] {
        let provider = start_provider();
        let mut final_dot_count = 0;
        let mut has_deferred = false;
        provider.set_script(move |stage, session| {
            final_dot_count += usize::from(stage == MockStage::Dot);
            match (stage, final_dot_count) {
                (MockStage::Dot, 1) => MockAction::DropReply,
                (MockStage::Rcpt, 1)
                    if session.parse_address() == THREE_RECIPIENTS[1]
                        && !std::mem::replace(&mut has_deferred, true) =>
                {
                    MockAction::from_reply(temporary_reply)
                }
                _ => MockAction::Default,
            }
        });
        let retry_table = "[retry]\nupstream_first = '5ms'\nmessage_first = '5ms'";
        let relay = TestRelay::start_daemon(
            ConfigBuilder::new(&provider)
                .with_global_keys(retry_table)
                .with_upstream_keys("idempotency_header = 'X-Key'"),
        );
        relay.send_message(TestMessage::from_number(0).with_recipients(THREE_RECIPIENTS));
        relay.wait_for_status("/queued", 0);
        let [first_attempt, second_attempt] = &provider.get_messages()[..] else {
            panic!("{:?}", provider.get_messages())
        };
        assert_eq!(
            (&first_attempt.recipients, first_attempt.to_text()),
            (&second_attempt.recipients, second_attempt.to_text())
        );
    }
}

#[test]
fn byte_limit_counts_size_after_conversion() {
    let provider = start_provider_with_config(MockProviderConfig {
        extensions: &["PIPELINING"],
        ..MockProviderConfig::default()
    });
    let relay = TestRelay::start_daemon(
        ConfigBuilder::new(&provider).with_upstream_keys("limits = ['100kB/h']"),
    );
    let build_message = |number| {
        let mut message = TestMessage::from_number(number).with_high_priority();
        message
            .content
            .extend("Привет, как дела?\r\n".repeat(700).bytes());
        message
    };
    submit_messages_while_paused(&relay, || {
        relay
            .build_load_generator()
            .send_messages(0..4, build_message)
            .into_result()
            .unwrap();
    });
    wait_until("three messages are delivered and none is in flight", || {
        provider.count_accepted() >= 3
            && !relay
                .run_cli(&["queue", "list"])
                .expect_success()
                .contains("sending")
    });
    let sent_bytes: usize = provider
        .get_messages()
        .iter()
        .map(|mail| mail.content.len())
        .sum();
    assert!(sent_bytes <= 100_000, "{sent_bytes} bytes");
}

#[test]
fn long_positive_reply_counts_as_success() {
    let provider = start_provider();
    let continuation_lines = format!("250-{}\r\n", "x".repeat(70)).repeat(1000);
    let reply = format!("{continuation_lines}250 {}", "y".repeat(10_000));
    set_stage_action(&provider, MockStage::Dot, MockAction::from_reply(reply));
    let relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
    relay.send_messages([0]);
    relay.wait_for_status("/queued", 0);
    assert_eq!(list_message_numbers(&provider), [0]);
}

#[test]
fn ehlo_reply_may_end_with_bare_code() {
    let provider = start_provider_with_config(MockProviderConfig {
        credentials: Some(("app", "the password")),
        ..MockProviderConfig::default()
    });
    let ehlo_reply = "250-old.example\r\n250-size\r\n250-AUTH=LOGIN\r\n250";
    set_stage_action(
        &provider,
        MockStage::Hello,
        MockAction::from_reply(ehlo_reply),
    );
    let relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
    relay.send_messages([0]);
    wait_for_accepted_count(&provider, 1);
    let mail_session = &provider.get_exchanges(MockStage::Mail)[0].session;
    assert!(mail_session.command.contains(" SIZE=") && mail_session.username.is_some());
}

fn start_helo_only_provider(provider_config: MockProviderConfig) -> MockProvider {
    let provider = start_provider_with_config(provider_config);
    provider.set_script(|stage, session| match stage {
        MockStage::Hello if session.command.starts_with("EHLO") => {
            MockAction::from_reply("502 Eh?")
        }
        MockStage::Hello => MockAction::from_reply("250 old.example"),
        _ => MockAction::Default,
    });
    provider
}

#[test]
fn relay_falls_back_to_helo_when_ehlo_is_rejected() {
    for tls in [MockTlsMode::None, MockTlsMode::Implicit] {
        let provider = start_helo_only_provider(MockProviderConfig {
            tls,
            ..MockProviderConfig::default()
        });
        let relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
        relay.send_messages([0]);
        wait_for_accepted_count(&provider, 1);
        let command = &provider.get_exchanges(MockStage::Hello)[1].session.command;
        assert_eq!(command, "HELO relay.example.com");
    }
}

#[test]
fn helo_fallback_is_disabled_with_starttls_or_auth() {
    let login = Some(("app", "the password"));
    for (tls, login) in [
        (MockTlsMode::Starttls, None),
        (MockTlsMode::Implicit, login),
    ] {
        let provider = start_helo_only_provider(MockProviderConfig {
            tls,
            credentials: login,
            ..MockProviderConfig::default()
        });
        let relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
        relay.send_messages([0]);
        relay.wait_for_status("/upstreams/0/state", "refused");
        let hello_events = provider.get_exchanges(MockStage::Hello);
        assert!(
            hello_events
                .iter()
                .all(|hello| hello.reply.starts_with("502"))
        );
        assert!(provider.get_exchanges(MockStage::Mail).is_empty());
    }
}

#[test]
fn stalled_connection_does_not_count_against_connection_limit() {
    std::thread::scope(|scope| {
        for stalled_stage in [
            MockStage::Greeting,
            MockStage::Auth,
            MockStage::Rcpt,
            MockStage::Dot,
        ] {
            scope.spawn(move || {
                let provider = start_provider_with_config(MockProviderConfig {
                    credentials: Some(("app", "the password")),
                    ..MockProviderConfig::default()
                });
                provider.set_script(move |stage, session| match session.connection_index {
                    0 if stage == stalled_stage => MockAction::Hold,
                    _ => MockAction::Default,
                });
                let relay = TestRelay::start_daemon(
                    ConfigBuilder::new(&provider).with_upstream_keys("connections = 1"),
                );
                relay.send_messages(0..3);
                wait_for_accepted_count(&provider, 2);
                provider.release_connections();
                relay.run_cli(&["drain"]).expect_success();
                assert_eq!(
                    list_sorted_numbers(&provider),
                    [0, 1, 2],
                    "{stalled_stage:?}"
                );
            });
        }
    });
}

#[test]
fn large_messages_are_fully_converted_and_keep_idempotency_key() {
    let provider = start_provider_with_config(MockProviderConfig {
        extensions: &["PIPELINING"],
        ..MockProviderConfig::default()
    });
    let relay = TestRelay::start_daemon(
        ConfigBuilder::new(&provider).with_upstream_keys("idempotency_header = 'X-Key'"),
    );
    let build_body = |number| format!(".Grüße {number}\r\n").repeat(50_000);
    let build_message = move |number| {
        let mut message = TestMessage::from_number(number)
            .with_header("MIME-Version: 1.0\r\nContent-Type: text/plain; charset=utf-8");
        message.content.extend(build_body(number).bytes());
        message
    };
    submit_messages_while_paused(&relay, || {
        relay
            .build_load_generator()
            .send_messages(0..3, build_message)
            .into_result()
            .unwrap();
    });
    wait_for_accepted_count(&provider, 3);
    for mail in provider.get_messages() {
        assert!(mail.content.is_ascii() && mail.get_header("X-Key").is_some());
        let parsed = mail_parser::MessageParser::new().parse(&mail.content);
        let text = parsed.unwrap().body_text(0).unwrap().into_owned();
        assert!(text.ends_with(&build_body(mail.parse_number().unwrap())));
    }
}

#[test]
fn recipient_without_ascii_form_fails_without_affecting_others() {
    let provider = start_provider_with_config(MockProviderConfig {
        extensions: &["PIPELINING", "8BITMIME"],
        ..MockProviderConfig::default()
    });
    let relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
    relay.send_message(
        TestMessage::from_number(0).with_recipients(["zoë@example.net", "a@bücher.example"]),
    );
    relay.wait_for_status("/failed", 1);
    wait_for_accepted_count(&provider, 1);
    assert_eq!(
        provider.get_messages()[0].recipients,
        ["a@xn--bcher-kva.example"]
    );
}

#[test]
fn bounce_uses_from_address_when_null_sender_is_rejected() {
    let provider = start_provider();
    provider.set_script(|stage, session| match (stage, session.parse_address()) {
        (MockStage::Mail, "") => MockAction::from_reply("501 Invalid MAIL FROM address"),
        _ => MockAction::Default,
    });
    let relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
    relay.send_message(TestMessage {
        sender: String::new(),
        ..TestMessage::from_number(0).with_sender("mailer-daemon@example.com")
    });
    wait_for_accepted_count(&provider, 1);
    assert_eq!(
        provider.get_messages()[0].sender,
        "mailer-daemon@example.com"
    );
}
