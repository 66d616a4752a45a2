//! Tests of delivery status notifications.

use super::*;

fn build_dsn(original_header: &[u8], failures: &[(&str, &str)]) -> Vec<u8> {
    build_summary_dsn(original_header, failures, 0)
}

fn build_summary_dsn(
    original_header: &[u8],
    failures: &[(&str, &str)],
    other_message_count: u64,
) -> Vec<u8> {
    let to = &["app@bücher.example".to_owned()];
    let (hostname, from) = ("relay.test", "noreply@example.com");
    Dsn {
        other_message_count,
        hostname,
        from,
        to,
        queue_id: "Q1",
        arrived_at: get_fixed_timestamp(),
        now: get_fixed_timestamp(),
        original_header,
        failures,
    }
    .build_message()
}

#[test]
fn dsn_states_count_of_other_failed_messages_only_in_summary() {
    let build_text = |other_message_count| {
        let content = build_summary_dsn(b"\r\n", &[("a@x", "550 No")], other_message_count);
        String::from_utf8(content).unwrap()
    };
    assert!(build_text(41).contains("41 more of your messages"));
    assert!(!build_text(0).contains("more of your messages"));
}

#[test]
fn dsn_reports_each_recipient_and_omits_original_body() {
    let failures = [
        ("a@x", "554 5.6.0 No"),
        ("é@x", "5.4.7 Expired"),
        ("c@x", "550 host 5.1.1.1"),
    ];
    let build_content = || build_dsn(b"Subject: hi\r\n\r\nsecret\r\n", &failures);
    let content = build_content();
    assert_valid_7bit_message(&content);
    assert!(
        MessageHeader::parse_client_header(&content)
            .unwrap()
            .is_dsn()
            && content == build_content()
    );
    let message = parse_message(&content);
    assert_eq!(
        decode_utf8(message.part(2).unwrap().decoded()),
        "Reporting-MTA: dns; relay.test\r\nArrival-Date: Tue, 12 Jan 2027 10:00:00 +0000\r\n\r\n\
         Final-Recipient: rfc822; a@x\r\nAction: failed\r\nStatus: 5.6.0\r\nDiagnostic-Code: smtp; 554 5.6.0 No\r\n\r\n\
         Final-Recipient: utf-8; \\x{E9}@x\r\nAction: failed\r\nStatus: 5.4.7\r\n\
         Diagnostic-Code: X-smtp-pacer; 5.4.7 Expired\r\n\r\n\
         Final-Recipient: rfc822; c@x\r\nAction: failed\r\nStatus: 5.0.0\r\nDiagnostic-Code: smtp; 550 host 5.1.1.1\r\n"
    );
    assert_eq!(
        decode_utf8(message.part(3).unwrap().decoded()),
        "Subject: hi\r\n"
    );
}

#[test]
fn dsn_sanitizes_injected_fields_and_long_lines() {
    let reason = format!("550 é\r\nAction: delivered\r\n{}", "x".repeat(5000));
    for subject in ["é".repeat(2000), "a".repeat(2000)] {
        let content = build_dsn(
            format!("Subject: {subject}\r\n").as_bytes(),
            &[("a@x\r\nAction: relayed", &reason)],
        );
        assert_valid_7bit_message(&content);
        assert_eq!(decode_utf8(content).matches("\r\nAction:").count(), 1);
    }
}
