//! Message repairs and client control headers, as observed at the provider.

use std::time::{Duration, Instant};

use mail_parser::MessageParser;

use crate::clients::{
    LOCAL_ADDRESS_CONFIG, build_message_with_content, capture_delivery, decode_body,
    submit_raw_content,
};
use crate::harness::*;

/// Runs one SMTP transaction and returns the reply to the final dot. `mail_argument` and each of
/// `recipients` are sent verbatim after `MAIL FROM:` and `RCPT TO:`.
fn submit_transaction(
    relay: &TestRelay,
    mail_argument: &str,
    recipients: &[&str],
    content: &str,
) -> String {
    let mut client = relay.connect_client();
    client.send_envelope(mail_argument, recipients);
    client.send_raw_content(content)
}

#[test]
fn smtputf8_is_requested_only_when_client_requested_it() {
    let provider = start_provider();
    let relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
    for (message_count, mail_argument, expects_smtputf8) in [
        (1, "<a@example.com>", false),
        (2, "<a@example.com> SMTPUTF8", true),
    ] {
        submit_transaction(
            &relay,
            mail_argument,
            &["<b@example.net>"],
            "Subject: Lüfter\r\n\r\nHi\r\n",
        );
        wait_for_accepted_count(&provider, message_count);
        let command = provider
            .get_exchanges(MockStage::Mail)
            .pop()
            .unwrap()
            .session
            .command;
        let content = provider.get_messages().pop().unwrap().content;
        assert_eq!(
            (command.contains("SMTPUTF8"), !content.is_ascii()),
            (expects_smtputf8, expects_smtputf8)
        );
        assert_eq!(
            MessageParser::new().parse(&content).unwrap().subject(),
            Some("Lüfter")
        );
    }
}

#[test]
fn intake_adds_charset_for_8bit_bytes_at_any_offset() {
    let provider = start_provider();
    let relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
    let mut client = relay.connect_client();
    let (ascii_text, multibyte_text) = ("line\r\n".repeat(200_000), "€€€€€€€\r\n".repeat(50_000));
    for (header, text) in [
        ("", "résumé\r\n".to_owned()),
        ("Subject: late\r\n\r\n", ascii_text + "résumé\r\n"),
        ("", format!("ab{multibyte_text}")),
        ("", format!("abc{multibyte_text}")),
    ] {
        let mail = capture_delivery(&provider, || {
            submit_raw_content(&mut client, format!("{header}{text}"))
        });
        assert_eq!(
            mail.get_header("Content-Type").unwrap(),
            "text/plain; charset=utf-8"
        );
        assert_eq!(decode_body(&mail), text.replace('\r', ""));
    }
}

#[test]
fn missing_to_header_is_added_only_for_single_recipient() {
    let provider = start_provider();
    let relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
    let send_and_get_to_header = |recipients: &[&str]| {
        let message = build_message_with_content("Subject: x\r\n\r\nHi\r\n")
            .with_recipients(recipients.iter().copied());
        capture_delivery(&provider, || relay.send_message(message)).get_header("To")
    };
    assert_eq!(
        send_and_get_to_header(&["a@example.net"]).unwrap(),
        "<a@example.net>"
    );
    assert_eq!(
        send_and_get_to_header(&["a@example.net", "b@example.net"]),
        None
    );
}

#[test]
fn invalid_sender_is_accepted_only_with_rewrite() {
    let provider = start_provider();
    let mut relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
    relay
        .connect_client()
        .expect_reply("MAIL FROM:<root@(none)>", "501");
    assert!(
        relay.reload_config(ConfigBuilder::new(&provider).with_global_keys(LOCAL_ADDRESS_CONFIG))
    );
    for sender in ["root@(none)", "root@", "Front door@cam.", "@"] {
        let content = format!("From: <{sender}>\r\n\r\nHi\r\n");
        let mail = capture_delivery(&provider, || {
            submit_transaction(
                &relay,
                &format!("<{sender}>"),
                &["<a@example.net>"],
                &content,
            )
        });
        assert_eq!(mail.sender, "noreply@example.com");
        assert!(
            mail.get_header("From")
                .unwrap()
                .ends_with("<noreply@example.com>")
        );
        assert_eq!(mail.get_header("Reply-To"), None);
    }
}

#[test]
fn bounce_omits_recipients_without_notify_failure() {
    let provider = start_provider();
    reject_recipients(&provider, &[("gone", UNKNOWN_USER_REPLY)]);
    let relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
    let content = "To: list@example.net\r\n\r\nHi\r\n";
    let notify_never_recipient = "<gone1@example.net> NOTIFY=NEVER";
    submit_transaction(
        &relay,
        "<app@example.com>",
        &[notify_never_recipient],
        content,
    );
    relay.wait_for_status("/failed", 1);
    let recipients = [
        notify_never_recipient,
        "<gone2@example.net> NOTIFY=SUCCESS",
        "<gone3@example.net> NOTIFY=DELAY,FAILURE",
        "<gone4@example.net>",
    ];
    submit_transaction(&relay, "<app@example.com>", &recipients, content);
    wait_for_accepted_count(&provider, 1);
    let bounce = provider.get_messages()[0].to_text();
    let is_listed = ["gone1", "gone2", "gone3", "gone4"].map(|name| bounce.contains(name));
    assert_eq!(is_listed, [false, false, true, true]);
}

#[test]
fn send_at_header_delays_delivery_unless_time_is_past() {
    let provider = start_provider();
    let relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
    let build_scheduled_message = |number, time| {
        TestMessage::from_number(number).with_header(&format!("X-Pacer-Send-At: {time}"))
    };
    let start_time = Instant::now();
    relay.send_message(build_scheduled_message(0, "8h"));
    relay.send_message(build_scheduled_message(1, "2020-01-01T00:00:00Z"));
    relay.send_message(build_scheduled_message(2, "1s"));
    wait_for_accepted_count(&provider, 2);
    assert_eq!(list_message_numbers(&provider), [1, 2]);
    assert!(provider.get_messages()[1].received_at - start_time >= Duration::from_secs(1));
    for header in [
        "X-Pacer-Send-At: 2 years",
        "X-Pacer-Send-At: 2h\r\nX-Pacer-Expires: 1h",
        "X-Pacer-SendAt: 1h",
    ] {
        let reply = submit_raw_content(&mut relay.connect_client(), format!("{header}\r\n\r\n"));
        assert!(
            reply.starts_with("554") && reply.contains("X-Pacer-Send-At"),
            "{reply}"
        );
    }
}

#[test]
fn may_send_as_applies_to_every_from_address() {
    let provider = start_provider();
    let sender_table =
        "[[sender]]\nname = 'news'\nnetworks = ['127.0.0.1']\nmay_send_as = ['*@news.example']";
    let relay =
        TestRelay::start_daemon(ConfigBuilder::new(&provider).with_global_keys(sender_table));
    for (envelope_sender, header, expected_code) in [
        ("ceo@example.com", "From: Doe, J <J@News.example>", "250"),
        (
            "a@news.example",
            "From: a@news.example, b@news.example",
            "250",
        ),
        ("a@news.example", "Subject: no From", "250"),
        ("ceo@example.com", "Subject: no From", "550"),
        ("ceo@example.com", "From:", "550"),
        ("", "Subject: no From", "550"),
        ("a@news.example", "From: ceo@example.com", "550"),
        (
            "a@news.example",
            "From: a@news.example <ceo@example.com>",
            "550",
        ),
        (
            "a@news.example",
            "From: a@news.example, ceo@example.com",
            "550",
        ),
        (
            "a@news.example",
            "From: a@news.example\r\nfrom : ceo@example.com",
            "550",
        ),
        (
            "a@news.example",
            "From: ceo@example.com a@news.example",
            "550",
        ),
        (
            "a@news.example",
            "From: <ceo@example.com> <a@news.example>",
            "550",
        ),
        ("a@news.example", "From: The CEO", "550"),
    ] {
        let content = format!("{header}\r\n\r\nHi\r\n");
        let reply = submit_transaction(
            &relay,
            &format!("<{envelope_sender}>"),
            &["<b@example.net>"],
            &content,
        );
        assert!(
            reply.starts_with(expected_code),
            "unexpected reply for {header}: {reply}"
        );
    }
}
