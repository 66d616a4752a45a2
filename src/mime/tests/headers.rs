//! Tests of header parsing, submission headers and address rewriting.

use std::borrow::Cow;
use std::time::Duration;

use super::*;
use scheduler::Lane;

const RECEIVED_FIELD: &str = "Received: from client ([192.0.2.1])\r\n\tby relay.test with ESMTP id Q1;\r\n\
    \tTue, 12 Jan 2027 10:00:00 +0000\r\n";
const GENERATED_FIELDS: &str = "Date: Tue, 12 Jan 2027 10:00:00 +0000\r\nMessage-ID: <Q1@relay.test>\r\nFrom: <root@relay.test>\r\n";
const COMPLETE_HEADER: &str = "from : a@example.com\r\nDATE: x\r\nMessage-Id:\r\n <1@x>\r\n";

fn parse_header(message: &str) -> MessageHeader<'_> {
    MessageHeader::parse_client_header(message.as_bytes()).unwrap()
}

fn build_stored_message(message: &str) -> String {
    let header = parse_header(message);
    decode_utf8(header.add_submission_headers(&build_reception_info()).bytes)
        + &message[header.get_consumed_len()..]
}

#[test]
fn submission_headers_preserve_complete_message_as_suffix() {
    for rest in ["", "\r\n", "\r\nBcc: stays\r\n", "\r\n\r\n"] {
        assert_eq!(
            build_stored_message(&format!("{COMPLETE_HEADER}{rest}")),
            format!("{RECEIVED_FIELD}{COMPLETE_HEADER}{rest}")
        );
    }
}

#[test]
fn submission_headers_remove_private_fields() {
    let message = format!(
        "bcc: a,\r\n b\r\n{COMPLETE_HEADER}x-pacer-priority: low\r\nResent-Bcc: c\r\n\r\nhi\r\n"
    );
    assert_eq!(
        build_stored_message(&message),
        format!("{RECEIVED_FIELD}{COMPLETE_HEADER}\r\nhi\r\n")
    );
}

#[test]
fn submission_headers_preserve_body_when_header_is_missing_or_malformed() {
    for body in [
        "",
        "disk full\r\n",
        "disk full: sda\r\n",
        " indented\r\n",
        "From now on\r\nall is well\r\n",
    ] {
        assert_eq!(
            build_stored_message(body),
            format!("{RECEIVED_FIELD}{GENERATED_FIELDS}\r\n{body}")
        );
    }
    for preamble in ["", "\u{feff}", "From 1a2b Mon Sep 17 00:00:00 2001\r\n"] {
        let message = format!("{preamble}Subject: x\r\nno field\r\n");
        assert_eq!(
            build_stored_message(&message),
            format!("{RECEIVED_FIELD}{GENERATED_FIELDS}Subject: x\r\n\r\nno field\r\n")
        );
    }
}

#[test]
fn received_field_rejects_helo_injection() {
    let reception = ReceptionInfo {
        helo: "a\r\nX: y",
        peer: "::1".parse().ok(),
        sender: "",
        ..build_reception_info()
    };
    let header = decode_utf8(parse_header("").add_submission_headers(&reception).bytes);
    assert!(
        header.starts_with("Received: from unknown ([IPv6:::1])\r\n\tby "),
        "{header}"
    );
    assert!(
        header.ends_with("From: <MAILER-DAEMON@relay.test>\r\n\r\n"),
        "{header}"
    );
}

#[test]
fn header_limits_apply_at_exact_boundary_and_exempt_stored_messages() {
    let build_field_of_size = |size: usize| format!("X: {}\r\n", "a".repeat(size - 5));
    let get_parse_error =
        |message: String| MessageHeader::parse_client_header(message.as_bytes()).err();
    assert_eq!(
        get_parse_error(build_field_of_size(MAX_HEADER_SIZE) + "\r\nbody\r\n"),
        None
    );
    assert_eq!(
        get_parse_error(build_field_of_size(MAX_HEADER_SIZE + 1) + "\r\n"),
        Some(MessageError::HeaderTooLarge)
    );
    assert_eq!(
        get_parse_error(build_field_of_size(MAX_HEADER_SIZE) + "Bcc: cut\r\n\r\n"),
        Some(MessageError::HeaderTooLarge)
    );
    assert_eq!(
        get_parse_error("a".repeat(2 * MAX_HEADER_SIZE) + "\r\n"),
        None
    );
    assert_eq!(
        get_parse_error("Received: x\r\n".repeat(51)),
        Some(MessageError::MailLoop)
    );
    let message_at_hop_limit = build_stored_message(&"Received: x\r\n".repeat(50));
    assert_eq!(
        MessageHeader::parse_stored_header(message_at_hop_limit.as_bytes()).get_consumed_len(),
        message_at_hop_limit.len()
    );
}

#[test]
fn header_values_are_decoded_and_sanitized() {
    let cron_header = parse_header(
        "From: root (Cron Daemon)\r\nSubject: =?utf-8?q?caf=C3=A9=1B=0Ax?=\r\nMessage-ID: a@b\r\n",
    );
    assert_eq!(cron_header.get_from_address().unwrap(), "root");
    assert_eq!(cron_header.get_subject(), "café  x");
    assert_eq!(cron_header.get_message_id("relay.test").unwrap(), "<a@b>");
    assert_eq!(
        parse_header(&format!("Subject: {}\r\n", "é".repeat(300))).get_subject(),
        "é".repeat(200)
    );
    assert_eq!(
        (
            parse_header("").get_from_address(),
            parse_header("").get_message_id("relay.test")
        ),
        (None, None)
    );
}

#[test]
fn classification_fields_parse_case_insensitively() {
    assert_eq!(
        parse_header("x-pacer-priority:\r\n  HIGH \r\n")
            .parse_control_headers(get_fixed_timestamp())
            .map(|control_headers| control_headers.lane),
        Ok(Some(Lane::High))
    );
    assert_eq!(
        parse_header("X-Pacer-Priority: 1\r\n")
            .parse_control_headers(get_fixed_timestamp())
            .map(|control_headers| control_headers.lane),
        Err(MessageError::InvalidPriority)
    );
    assert_eq!(
        parse_header("")
            .parse_control_headers(get_fixed_timestamp())
            .map(|control_headers| control_headers.lane),
        Ok(None)
    );
    assert!(
        parse_header("Precedence: Bulk\r\n").is_bulk()
            && parse_header("List-Unsubscribe: <x>\r\n").is_bulk()
    );
    assert!(!parse_header("Precedence: first-class\r\n").is_bulk());
    assert!(parse_header("Content-Type: Multipart/Report; a=b\r\n").is_dsn());
    assert!(parse_header("Auto-Submitted: Auto-Replied (away)\r\n").is_dsn());
    assert!(!parse_header("Auto-Submitted: auto-generated\r\n").is_dsn());
}

#[test]
fn expires_header_accepts_duration_or_date() {
    let parse_expiry = |value| {
        parse_header(&format!("X-Pacer-Expires: {value}\r\n"))
            .parse_control_headers(get_fixed_timestamp())
            .map(|control_headers| control_headers.expires_in)
    };
    for value in [
        "10m",
        "2027-01-12T11:10:00+01:00",
        "Tue, 12 Jan 2027 10:10:00 GMT",
    ] {
        assert_eq!(
            parse_expiry(value),
            Ok(Some(Duration::from_secs(600))),
            "{value}"
        );
    }
    assert_eq!(
        parse_expiry("2020-01-01T00:00:00Z"),
        Ok(Some(Duration::ZERO))
    );
    assert_eq!(parse_expiry("10 MINUTES"), parse_expiry("10m"));
    assert_eq!(
        [parse_expiry("soon"), parse_expiry("10M")],
        [(); 2].map(|()| Err(MessageError::InvalidTime("X-Pacer-Expires")))
    );
}

#[test]
fn list_recipients_includes_groups_and_unqualified_names() {
    let header =
        "To: root, \"Doe, J\" <j@x>\r\nCc: team: a@x, www;, none:;\r\nBcc: j@x,\r\n \"a b\"@x\r\n";
    assert_eq!(
        parse_header(header).list_recipients(),
        ["root", "j@x", "a@x", "www", "\"a b\"@x"]
    );
    assert_eq!(
        parse_header(&format!("Resent-To: r@x\r\n{header}")).list_recipients(),
        ["r@x"]
    );
}

#[test]
fn rewrite_addresses_preserves_display_name_and_adds_reply_to() {
    for (input, expected) in [
        (
            "From: root (Cron Daemon)",
            "From: \"Cron Daemon\" <noreply@example.com>",
        ),
        (
            "From: a@other.org",
            "From: \"a@other.org\" <noreply@example.com>\r\nReply-To: <a@other.org>",
        ),
        (
            "From: A <a@other.org>\r\nReply-To: r@x",
            "From: \"A\" <noreply@example.com>\r\nReply-To: r@x",
        ),
        (
            "Sender: A <a@other.org>",
            "Sender: \"A\" <noreply@example.com>",
        ),
        ("From: <>", "From: <noreply@example.com>"),
        (
            "From: Doe, J <a@other.org>\r\nReply-To: r@x",
            "From: \"Doe, J\" <noreply@example.com>\r\nReply-To: r@x",
        ),
        (
            "From: Acme, Inc. <app@example.com>",
            "From: Acme, Inc. <app@example.com>",
        ),
        (
            "Sender: =?gb2312?B?1cXI/Q==?= <a@other.org>",
            "Sender: =?utf-8?B?5byg5LiJ?= <noreply@example.com>",
        ),
        ("To: postmaster", "To: postmaster"),
        (
            "To: root, root@x",
            "To: <a@example.net>, <b@example.net>, <root@x>",
        ),
    ] {
        let message = format!("X: 1\r\n{input}\r\nY: 2\r\n\r\nbody\r\n");
        assert_eq!(
            decode_utf8(
                parse_header(&message)
                    .rewrite_addresses(&build_addressing_config(), &["Root@localhost"])
            ),
            format!("X: 1\r\n{expected}\r\nY: 2\r\n\r\n")
        );
    }
}

#[test]
fn rewrite_addresses_borrows_unchanged_header() {
    let header = "From: app@example.com (App)\r\nTo: www, undisclosed:;\r\n\r\n";
    assert!(
        matches!(parse_header(header).rewrite_addresses(&build_addressing_config(), &["Root@localhost"]), Cow::Borrowed(borrowed) if borrowed == header.as_bytes())
    );
}

#[test]
fn address_parsing_handles_unquoted_punctuation_in_display_name() {
    for from in ["Doe, John <j@x>", "Alert: disk <j@x>", "j@x, k@x"] {
        assert_eq!(
            parse_header(&format!("From: {from}\r\n"))
                .get_from_address()
                .unwrap(),
            "j@x"
        );
    }
    // Invalid text is returned unchanged, for the caller to reject.
    let recipients = parse_header("To: a@x, Bob :( <b@x>, c@x\r\n").list_recipients();
    assert!(
        recipients.len() > 1 && !is_address(&recipients[1]),
        "{recipients:?}"
    );
}
