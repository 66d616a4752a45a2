//! Intake of client messages: what is preserved, added, repaired, converted and rejected.

mod programs;

use mail_parser::MessageParser;

use crate::harness::*;

pub const LOCAL_ADDRESS_CONFIG: &str = "[rewrite]\nfrom = 'noreply@example.com'\nkeep = ['*@example.com']\n\
                               [aliases]\nroot = ['ops@example.net']";

/// Runs `action`, waits for `provider` to accept a message, and returns it. Clears the provider's
/// record, which must hold exactly one message.
#[track_caller]
pub fn capture_delivery<T>(provider: &MockProvider, action: impl FnOnce() -> T) -> RecordedMessage {
    let initial_count = provider.count_accepted();
    action();
    wait_until("the message arrives", || {
        provider.count_accepted() > initial_count
    });
    let [mail] = provider.take_recording().messages.try_into().unwrap();
    mail
}

/// Returns the decoded text body of `mail`, with LF line endings.
pub fn decode_body(mail: &RecordedMessage) -> String {
    MessageParser::new()
        .parse(&mail.content)
        .unwrap()
        .body_text(0)
        .unwrap()
        .replace("\r\n", "\n")
}

pub fn build_message_with_content(content: impl Into<Vec<u8>>) -> TestMessage {
    TestMessage {
        content: content.into(),
        ..TestMessage::from_number(0)
    }
}

/// Submits `content` verbatim and returns the reply to the final dot.
pub fn submit_raw_content(client: &mut TestClient, content: impl AsRef<[u8]>) -> String {
    client.begin_transaction();
    client.send_raw_content(content)
}

#[test]
fn complete_message_gains_only_received_header() {
    let provider = start_provider();
    let relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
    let mut client = relay.connect_client();
    client.expect_reply("EHLO app.example.com", "250");
    for size in [0, 100_000, 3_000_000] {
        let (content, mut reply) = (
            TestMessage::from_number(0).with_min_size(size).content,
            String::new(),
        );
        let mail = capture_delivery(&provider, || {
            reply = submit_raw_content(&mut client, &content);
        });
        let id = reply.strip_prefix("250 2.0.0 Ok: queued as ").unwrap();
        let added_header =
            str::from_utf8(mail.content.strip_suffix(&content[..]).unwrap()).unwrap();
        let expected_prefix = format!(
            "Received: from app.example.com ([127.0.0.1])\r\n\tby relay.example.com with ESMTP id {id};"
        );
        assert!(
            added_header.starts_with(&expected_prefix) && added_header.lines().count() == 3,
            "{added_header}"
        );
    }
}

#[test]
fn intake_adds_missing_headers_and_strips_private_headers() {
    let provider = start_provider();
    let relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
    let content =
        "Bcc: secret@example.org\r\nX-Pacer-Priority: high\r\nSubject: bare\r\n\r\nBcc: text\r\n";
    let mail = capture_delivery(&provider, || {
        relay.send_message(
            build_message_with_content(content).with_recipients(["a@example.net", "a@example.net"]),
        );
    });
    assert!(
        mail.get_header("Date").is_some()
            && mail.get_header("From").unwrap().contains("app@example.com")
    );
    assert!(
        relay
            .read_log()
            .contains(&mail.get_header("Message-ID").unwrap())
    );
    assert_eq!(
        (mail.get_header("Bcc"), mail.get_header("X-Pacer-Priority")),
        (None, None)
    );
    assert_eq!(
        (decode_body(&mail), mail.recipients),
        ("Bcc: text\n".into(), vec!["a@example.net".into()])
    );
}

#[test]
fn intake_wraps_long_lines_and_preserves_text() {
    let provider = start_provider();
    let relay = TestRelay::start_daemon(
        ConfigBuilder::new(&provider).with_global_keys(LOCAL_ADDRESS_CONFIG),
    );
    for line_length in [999, 1_000_000] {
        let (subject, line) = (
            "word ".repeat(300) + "end",
            "é".to_owned() + &"a".repeat(line_length - 2),
        );
        let content = format!("From: root\r\nSubject: {subject}\r\n\r\n{line}\r\n");
        let mail = capture_delivery(&provider, || {
            relay.send_message(build_message_with_content(content));
        });
        assert!(mail.to_text().lines().all(|line| line.len() <= 998));
        assert!(
            mail.get_header("From")
                .unwrap()
                .contains("noreply@example.com")
        );
        assert_eq!(
            (mail.get_header("Subject").unwrap(), decode_body(&mail)),
            (subject, line + "\n")
        );
    }
}

#[test]
fn invalid_message_is_rejected_with_reason_and_connection_stays_open() {
    let provider = start_provider();
    let relay = TestRelay::start_daemon(
        ConfigBuilder::new(&provider).with_global_keys("max_message_size = '1MB'"),
    );
    let mut client = relay.connect_client();
    let nested_content =
        "Content-Type: message/rfc822\r\n\r\n".repeat(60) + "\r\n" + &"x".repeat(2000) + "\r\n";
    for (content, expected) in [
        (
            "12345678\r\n".repeat(100_001),
            "552 5.3.4 The message is larger than the limit of 1000000 bytes",
        ),
        (
            "Keywords: many\r\n".repeat(20_000),
            "552 5.3.4 The message's header is larger",
        ),
        ("Received: again\r\n".repeat(51), "554 5.4.6"),
        (
            nested_content,
            "554 5.6.0 The message's MIME parts are nested",
        ),
        (
            "X-Pacer-Priority: now\r\n".into(),
            "554 5.6.0 X-Pacer-Priority",
        ),
        (
            "X-Pacer-Expires: soon\r\n".into(),
            "554 5.6.0 X-Pacer-Expires",
        ),
    ] {
        let reply = submit_raw_content(&mut client, content);
        assert!(reply.starts_with(expected), "{reply}");
    }
    let max_size_content = "12345678\r\n".repeat(100_000);
    assert!(
        capture_delivery(&provider, || submit_raw_content(
            &mut client,
            &max_size_content
        ))
        .to_text()
        .ends_with(&max_size_content)
    );
}

#[test]
fn lane_selection_prefers_header_then_listener_then_bulk_detection() {
    let provider = start_provider();
    let relay = TestRelay::start_daemon(
        ConfigBuilder::new(&provider)
            .add_listener("127.0.0.2:0")
            .with_listener_keys("lane = 'high'"),
    );
    for (listener_index, header, expected_lane) in [
        (0, "Subject: plain", "normal"),
        (0, "Precedence: bulk", "low"),
        (1, "List-Unsubscribe: <mailto:leave@example.com>", "high"),
        (1, "X-Pacer-Priority: low", "low"),
    ] {
        let mut client = TestClient::connect_and_read_greeting(
            relay.daemon().listeners[listener_index].parse().unwrap(),
        );
        let reply = submit_raw_content(&mut client, format!("{header}\r\n"));
        let id = reply.rsplit(' ').next().unwrap();
        relay.wait_for_log_text(id);
        assert!(
            relay
                .read_log()
                .lines()
                .find(|line| line.contains(id))
                .unwrap()
                .contains(expected_lane),
            "{header}"
        );
    }
}

#[test]
fn message_expires_by_header_or_lane_max_age() {
    let mut provider = start_provider();
    provider.stop_server();
    let relay = TestRelay::start_daemon(
        ConfigBuilder::new(&provider).with_global_keys("[max_age]\nhigh = '1ms'"),
    );
    let headers = [
        "X-Pacer-Expires: 2001-01-01T00:00:00Z",
        "X-Pacer-Priority: high",
        "X-Pacer-Expires: 1h",
    ];
    for (number, header) in headers.into_iter().enumerate() {
        relay.send_message(TestMessage::from_number(number).with_header(header));
    }
    restart_provider(&mut provider);
    relay.wait_for_status("/failed", 2);
    wait_until("the unexpired message is delivered", || {
        list_message_numbers(&provider) == [2]
    });
}

const UTF8_MESSAGE: &str =
    "Subject: Grüße\r\nContent-Type: text/plain; charset=utf-8\r\n\r\nViele Grüße\r\n";

#[test]
fn utf8_message_is_unchanged_when_upstream_supports_smtputf8() {
    let provider = start_provider();
    let relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
    relay.send_message(
        build_message_with_content(UTF8_MESSAGE).with_recipients(["zoë@example.net"]),
    );
    wait_for_accepted_count(&provider, 1);
    let (mail, command) = (
        &provider.get_messages()[0],
        &provider.get_exchanges(MockStage::Mail)[0].session.command,
    );
    assert!(
        command.contains(" BODY=8BITMIME") && command.contains(" SMTPUTF8"),
        "{command}"
    );
    assert!(mail.to_text().ends_with(UTF8_MESSAGE) && mail.recipients == ["zoë@example.net"]);
}

#[test]
fn utf8_message_is_downgraded_or_fails_without_smtputf8() {
    let provider = start_provider_with_config(MockProviderConfig {
        extensions: &["PIPELINING"],
        ..MockProviderConfig::default()
    });
    let relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
    let mail = capture_delivery(&provider, || {
        relay.send_message(
            build_message_with_content(UTF8_MESSAGE).with_recipients(["zoe@bücher.example"]),
        );
    });
    assert!(mail.content.is_ascii() && mail.recipients == ["zoe@xn--bcher-kva.example"]);
    assert_eq!(
        MessageParser::new().parse(&mail.content).unwrap().subject(),
        Some("Grüße")
    );
    assert_eq!(decode_body(&mail), "Viele Grüße\n");

    relay.send_message(
        build_message_with_content(UTF8_MESSAGE).with_recipients(["zoë@example.net"]),
    );
    relay.wait_for_status("/failed", 1);
    relay.wait_for_log_text("does not offer SMTPUTF8");
}

#[test]
fn intake_rewrites_senders_and_expands_aliases() {
    let provider = start_provider();
    let relay = TestRelay::start_daemon(
        ConfigBuilder::new(&provider).with_global_keys(LOCAL_ADDRESS_CONFIG),
    );
    let send_from = |sender| {
        capture_delivery(&provider, || {
            relay.send_message(
                TestMessage::from_number(0)
                    .with_sender(sender)
                    .with_recipients(["root"]),
            );
        })
    };

    let local_mail = send_from("root");
    assert!(
        local_mail
            .get_header("From")
            .unwrap()
            .ends_with("<noreply@example.com>")
    );
    assert_eq!(
        (&*local_mail.sender, &local_mail.recipients[..]),
        ("noreply@example.com", &["ops@example.net".into()][..])
    );
    let external_mail = send_from("ann@example.org");
    assert!(
        external_mail.sender == "noreply@example.com"
            && external_mail
                .get_header("Reply-To")
                .unwrap()
                .contains("ann@example.org")
    );
    assert_eq!(send_from("shop@example.com").sender, "shop@example.com");
}

#[test]
fn local_recipient_without_alias_is_retryable_after_alias_is_added() {
    let provider = start_provider();
    let mut relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
    relay.send_message(
        TestMessage::from_number(0)
            .with_sender("root")
            .with_recipients(["root@localhost"]),
    );
    relay.wait_for_status("/failed", 1);
    assert!(
        relay.reload_config(ConfigBuilder::new(&provider).with_global_keys(LOCAL_ADDRESS_CONFIG))
    );
    let mail = capture_delivery(&provider, || {
        relay
            .run_cli(&["queue", "retry", "--failed"])
            .expect_success()
    });
    assert!(mail.sender == "noreply@example.com" && mail.recipients == ["ops@example.net"]);
}
