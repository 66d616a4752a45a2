//! Tests of which fields are repaired on reception and which are preserved.

use std::time::Duration;

use super::*;

const COMPLETE_HEADER: &str = "From: a@example.com\r\nDate: x\r\nMessage-ID: <1@x>\r\n";

/// Returns `message` as it would be stored, without the relay's `Received` field.
fn build_stored_bytes(reception: ReceptionInfo, message: &[u8]) -> Vec<u8> {
    let header = MessageHeader::parse_client_header(message).unwrap();
    let body = &message[header.get_consumed_len()..];
    let completed_header = header.add_submission_headers(&ReceptionInfo {
        body_charset: Charset::from_bytes(body),
        ..reception
    });
    let after_received = split_lines(&completed_header.bytes).skip(3).flatten();
    after_received.chain(body).copied().collect()
}

fn build_stored_message(message: impl AsRef<[u8]>) -> String {
    String::from_utf8_lossy(&build_stored_bytes(
        build_reception_info(),
        message.as_ref(),
    ))
    .into()
}

fn prepend_complete_header(rest: impl AsRef<[u8]>) -> Vec<u8> {
    [COMPLETE_HEADER.as_bytes(), rest.as_ref()].concat()
}

#[test]
fn non_ascii_subject_is_encoded_from_source_charset() {
    let cases: [(&[u8], &str); 5] = [
        ("Subject: Lüfter\r\n".as_bytes(), "Lüfter"),
        (b"Subject: Caf\xe9\r\n", "Café"),
        (b"Subject: =?iso-8859-1?Q?Caf\xe9?=\r\n", "Café"),
        (b"Subject: =?iso-8859-2?q?\xb3?= \xc3\xa9\r\n", "ł é"),
        (
            b"Subject: \xc4\xc1\r\nContent-Type: text/plain; charset=koi8-r\r\n",
            "да",
        ),
    ];
    for (header, subject) in cases {
        let message = [header, CRLF].concat();
        assert_eq!(
            MessageHeader::parse_client_header(&message)
                .unwrap()
                .get_subject(),
            subject
        );
        for converted in [
            build_stored_bytes(build_reception_info(), &message),
            downgrade_message(&message, NO_EXTENSIONS).unwrap(),
        ] {
            assert_valid_7bit_message(&converted);
            assert_eq!(parse_message(&converted).subject(), Some(subject));
        }
    }
}

#[test]
fn header_requires_smtputf8_only_for_client_request_or_utf8_local_part() {
    let cases: [(&[u8], bool, bool); 8] = [
        ("From: Müller, Hans <h@x>\r\n".as_bytes(), false, false),
        ("To: Müller, Hans <h@x>\r\n".as_bytes(), false, false),
        ("Subject: é\r\n".as_bytes(), false, false),
        ("Subject: é\r\n".as_bytes(), true, true),
        (b"Subject: \xe9\r\n", true, false),
        (b"Subject: e\r\n", true, false),
        ("Cc: a@bücher.example\r\n".as_bytes(), false, false),
        ("Cc: zoë@example.com\r\n".as_bytes(), false, true),
    ];
    for (header, allows_utf8, needs_utf8) in cases {
        let completed_header = MessageHeader::parse_client_header(header)
            .unwrap()
            .add_submission_headers(&ReceptionInfo {
                allows_utf8,
                ..build_reception_info()
            });
        let actual = (
            completed_header.needs_utf8,
            !completed_header.bytes.is_ascii(),
        );
        assert_eq!(
            actual,
            (needs_utf8, needs_utf8),
            "{}",
            header.escape_ascii()
        );
    }
}

#[test]
fn bcc_is_removed_after_malformed_header_line() {
    for (input, expected_kept) in [
        (
            "Subject: one\r\ntwo\r\nBcc: b@x,\r\n c@x\r\nCc: d@x\r\n\r\nBcc: text\r\n",
            "Subject: one\r\n\r\ntwo\r\nCc: d@x\r\n\r\nBcc: text\r\n",
        ),
        (
            "one\r\nbcc: b@x\r\ntwo\r\nX-Pacer-Priority: low\r\n",
            "\r\none\r\ntwo\r\n",
        ),
    ] {
        assert_eq!(
            build_stored_message(prepend_complete_header(input)),
            format!("{COMPLETE_HEADER}{expected_kept}")
        );
    }
    for preamble in [">From root Mon\r\n", "From a Mon\r\n>From b Mon\r\n"] {
        let message = format!("{preamble}{COMPLETE_HEADER}Bcc: b@x\r\n\r\nHi\r\n");
        assert_eq!(
            build_stored_message(message),
            format!("{COMPLETE_HEADER}\r\nHi\r\n")
        );
    }
    assert!(
        build_stored_message("-e To: a@x\r\nBcc: b@x\r\n\r\nHi\r\n")
            .ends_with("\r\n\r\n-e To: a@x\r\n\r\nHi\r\n")
    );

    let header =
        MessageHeader::parse_client_header(b"To: a@x\r\nstray\r\nBcc: b@x\r\nCc: text@x\r\n")
            .unwrap();
    assert_eq!(header.list_recipients(), ["a@x", "b@x"]);
    assert_eq!(
        decode_utf8(header.replace_field("From", "f@x")),
        "From: f@x\r\nTo: a@x\r\nBcc: b@x\r\n\r\nstray\r\n"
    );
}

#[test]
fn submission_headers_add_mime_fields_matching_body_charset() {
    const MIME_VERSION_FIELD: &str = "MIME-Version: 1.0\r\n";
    const ENCODING_8BIT_FIELD: &str = "Content-Transfer-Encoding: 8bit\r\n";
    let format_content_type = |value: &str| format!("Content-Type: {value}\r\n");
    let utf8_content_type = format_content_type("text/plain; charset=utf-8");
    let koi8_fields = format!(
        "{MIME_VERSION_FIELD}{}{ENCODING_8BIT_FIELD}",
        format_content_type("text/plain; charset=koi8-r")
    );
    let cases: [(String, &[u8], String, &str); 8] = [
        (String::new(), b"e", String::new(), ""),
        (
            String::new(),
            "é".as_bytes(),
            format!("{MIME_VERSION_FIELD}{utf8_content_type}{ENCODING_8BIT_FIELD}"),
            "",
        ),
        (
            String::new(),
            b"\xe9",
            format!(
                "{MIME_VERSION_FIELD}{}{ENCODING_8BIT_FIELD}",
                format_content_type("text/plain; charset=windows-1252")
            ),
            "",
        ),
        (koi8_fields.clone(), b"\xe9", String::new(), &koi8_fields),
        (
            format!(
                "{MIME_VERSION_FIELD}{}{ENCODING_8BIT_FIELD}",
                format_content_type("text/plain; charset=ANSI_X3.4-1968")
            ),
            "é".as_bytes(),
            utf8_content_type.clone(),
            &format!("{MIME_VERSION_FIELD}{ENCODING_8BIT_FIELD}"),
        ),
        (
            format!(
                "{MIME_VERSION_FIELD}{}",
                format_content_type("text/html; a=b")
            ),
            "é".as_bytes(),
            format_content_type("text/html; charset=utf-8;\r\n\ta=\"b\"") + ENCODING_8BIT_FIELD,
            MIME_VERSION_FIELD,
        ),
        (
            format!("{MIME_VERSION_FIELD}{utf8_content_type}Content-Transfer-Encoding: 8-bit\r\n"),
            "é".as_bytes(),
            ENCODING_8BIT_FIELD.into(),
            &format!("{MIME_VERSION_FIELD}{utf8_content_type}"),
        ),
        (
            "Content-Transfer-Encoding: BASE64\r\n".into(),
            b"YQ==",
            String::new(),
            "Content-Transfer-Encoding: BASE64\r\n",
        ),
    ];
    for (input, body, expected_added, expected_kept) in cases {
        let message = prepend_complete_header([input.as_bytes(), CRLF, body, CRLF].concat());
        let body = String::from_utf8_lossy(body);
        assert_eq!(
            build_stored_message(message),
            format!("{expected_added}{COMPLETE_HEADER}{expected_kept}\r\n{body}\r\n")
        );
    }
}

#[test]
fn charset_detection_is_independent_of_chunk_boundaries() {
    let cases: [&[u8]; 5] = [
        b"abc",
        "a€😀é".as_bytes(),
        b"a\xe2\x82",
        b"\xe2\x82a\xc3\xa9",
        b"\xff\xc3\xa9",
    ];
    for bytes in cases {
        for chunk_len in 1..=bytes.len() {
            let mut detector = CharsetDetector::default();
            bytes
                .chunks(chunk_len)
                .for_each(|chunk| detector.scan_chunk(chunk));
            assert_eq!(detector.get_charset(), Charset::from_bytes(bytes));
        }
    }
}

#[test]
fn downgrade_reencodes_part_with_misspelled_transfer_encoding() {
    for encoding_name in [
        "8-bit", "8 bit", "8bits", "\"8bit\"", "7-BIT", "utf-8", "none", "",
    ] {
        let message = format!(
            "Content-Type: multipart/mixed; boundary=b\r\n\r\n--b\r\nContent-Transfer-Encoding: {encoding_name}\r\n\r\nun café\r\n--b--\r\n"
        );
        let converted = downgrade_message(message.as_bytes(), NO_EXTENSIONS).unwrap();
        assert_valid_7bit_message(&converted);
        assert_eq!(
            parse_message(&converted).body_text(0).unwrap(),
            "un café",
            "{encoding_name}"
        );
    }
}

#[test]
fn downgrade_emits_large_message_in_bounded_chunks() {
    let body = "é\r\n".repeat(200_000);
    let mut chunks = Vec::new();
    let message = format!("Subject: x\r\n\r\n{body}");
    downgrade_message_in_chunks(message.as_bytes(), NO_EXTENSIONS, &mut |chunk| {
        chunks.push(chunk.to_vec());
    })
    .unwrap();
    assert!(chunks.iter().all(|chunk| chunk.len() < 150_000));
    assert_eq!(parse_message(&chunks.concat()).body_text(0).unwrap(), body);
}

#[test]
fn submission_headers_add_missing_message_id_brackets() {
    for (input, expected) in [
        ("Message-ID: 1@x", "Message-ID: <1@x>"),
        ("Message-Id: <1@x", "Message-Id: <1@x>"),
        ("Message-ID: 0f8e", "Message-ID: <0f8e@relay.test>"),
        ("Message-ID:  <1@x> (kept)", "Message-ID:  <1@x> (kept)"),
        ("References: 1@x\r\n 2@x", "References: <1@x> <2@x>"),
        ("In-Reply-To: your letter", "In-Reply-To: your letter"),
    ] {
        assert!(
            build_stored_message(format!("{input}\r\n")).ends_with(&format!("\r\n{expected}\r\n")),
            "{input}"
        );
    }
    let stored_message = build_stored_message("Message-ID: <>\r\n");
    assert!(
        stored_message.contains("Message-ID: <Q1@relay.test>") && !stored_message.contains("<>")
    );
}

#[test]
fn submission_headers_add_sole_recipient_and_remove_return_path() {
    let store_with_recipient = |sole_recipient, rest| {
        decode_utf8(build_stored_bytes(
            ReceptionInfo {
                sole_recipient,
                ..build_reception_info()
            },
            &prepend_complete_header(rest),
        ))
    };
    assert_eq!(
        store_with_recipient(Some("b@x"), ""),
        format!("To: <b@x>\r\n{COMPLETE_HEADER}")
    );
    assert_eq!(
        store_with_recipient(Some("root"), "To: \r\n"),
        format!("To: <root@relay.test>\r\n{COMPLETE_HEADER}")
    );
    assert_eq!(
        store_with_recipient(Some("b@x"), "To: c@x\r\n"),
        format!("{COMPLETE_HEADER}To: c@x\r\n")
    );
    assert_eq!(
        store_with_recipient(None, "Return-Path: <www@web1>\r\n"),
        COMPLETE_HEADER
    );
}

#[test]
fn submission_headers_preserve_dkim_signed_fields() {
    let message = format!(
        "DKIM-Signature: v=1; bh=x; h = from:to:Subject:references:\r\n mime-version:content-type: content-transfer-encoding; b=y\r\n\
         {COMPLETE_HEADER}Subject: é\r\nReferences: 1@x\r\n\r\né\r\n"
    );
    let reception = ReceptionInfo {
        sole_recipient: Some("b@x"),
        ..build_reception_info()
    };
    assert_eq!(
        decode_utf8(build_stored_bytes(reception, message.as_bytes())),
        message
    );
    assert!(
        !MessageHeader::parse_client_header(message.as_bytes())
            .unwrap()
            .add_submission_headers(&reception)
            .needs_utf8
    );
}

fn parse_control_headers(header: &str) -> Result<ControlHeaders, MessageError> {
    MessageHeader::parse_client_header(format!("{header}\r\n").as_bytes())?
        .parse_control_headers(get_fixed_timestamp())
}

#[test]
fn unknown_control_header_error_suggests_closest_name() {
    for (input, suggestion) in [
        ("X-Pacer-Expire", "X-Pacer-Expires"),
        ("x-pacer-sendat", "X-Pacer-Send-At"),
        ("X-PACER-PRIO", "X-Pacer-Priority"),
    ] {
        assert_eq!(
            parse_control_headers(&format!("{input}: 1s"))
                .unwrap_err()
                .to_string(),
            format!("{input} is not a recognized control header; did you mean {suggestion}?")
        );
    }
}

#[test]
fn send_at_header_requires_time_within_one_year_and_before_expiry() {
    let parse_send_delay = |value| {
        parse_control_headers(&format!("X-Pacer-Send-At: {value}"))
            .map(|control_headers| control_headers.send_delay)
    };
    for value in [
        "8h",
        "2027-01-12T19:00:00+01:00",
        "Tue, 12 Jan 2027 18:00:00 +0000",
        "8h\r\nX-Pacer-Expires: 9h",
    ] {
        assert_eq!(
            parse_send_delay(value),
            Ok(Duration::from_hours(8)),
            "{value}"
        );
    }
    assert_eq!(parse_send_delay("2020-01-01T00:00:00Z"), Ok(Duration::ZERO));
    assert!(parse_send_delay("1 year").is_ok());
    assert_eq!(parse_send_delay("367d"), Err(MessageError::ScheduledTooFar));
    assert_eq!(
        parse_send_delay("8h\r\nX-Pacer-Expires: 7h"),
        Err(MessageError::ScheduledPastExpiry)
    );
    assert_eq!(
        parse_send_delay("2027-01-12T19:00:00"),
        Err(MessageError::InvalidTime("X-Pacer-Send-At"))
    );
}

#[test]
fn list_recipients_accepts_obsolete_and_nonconforming_syntax() {
    let cases: [(&str, &[&str]); 12] = [
        ("a@x via B <b@x>", &["a@x via B", "b@x"]),
        ("a@x, ((b) c@x (d)", &["a@x", "((b) c@x (d)"]),
        ("Ann <@a.example,@b.example:ann@x>", &["ann@x"]),
        ("john . doe (J) @ example . com", &["john.doe@example.com"]),
        (
            "\"john\".doe@x, \"a b\".c@x",
            &["john.doe@x", "\"a b.c\"@x"],
        ),
        ("a@x b@x\r\n\tc@x", &["a@x", "b@x", "c@x"]),
        ("A <a@x> B <b@x><c@x>", &["a@x", "b@x", "c@x"]),
        ("a@x; b@[IPv6:::1]", &["a@x", "b@[IPv6:::1]"]),
        (
            "John Q. Public <j@x>, name@x <k@x>, \"l@x\" <m@x>",
            &["j@x", "k@x", "m@x"],
        ),
        (
            "=?utf-8?q?Doe,_J?= <j@x>, root (Cron, (daily))",
            &["j@x", "root"],
        ),
        ("Undisclosed recipients, <>", &[]),
        ("John Smith j@x", &["John Smith j@x"]),
    ];
    for (value, expected_addresses) in cases {
        let header = format!("To: {value}\r\n");
        assert_eq!(
            MessageHeader::parse_stored_header(header.as_bytes()).list_recipients(),
            expected_addresses
        );
    }
}
