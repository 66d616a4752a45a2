//! Tests of downgrading long lines and 8-bit content.

use super::*;

fn build_multipart_message(preamble: &str, part: &str) -> String {
    format!(
        "Content-Type: multipart/mixed; boundary=b\r\n\r\n{preamble}\r\n--b\r\nX:  1\r\n\r\nsame \r\n--b \r\n{part}\r\n--b--\r\n"
    )
}

fn downgrade_to_7bit(message: &str) -> Vec<u8> {
    let converted = downgrade_message(message.as_bytes(), NO_EXTENSIONS).unwrap();
    assert_valid_7bit_message(&converted);
    converted
}

#[test]
fn downgrade_reencodes_only_lines_over_998_bytes() {
    let build_message = |length| format!("Subject: é\r\n\r\n{}\r\n", "a".repeat(length));
    assert_eq!(
        decode_utf8(repair_long_lines(build_message(998).as_bytes()).unwrap()),
        build_message(998)
    );
    let repaired = repair_long_lines(build_message(999).as_bytes()).unwrap();
    assert!(decode_utf8(&repaired).starts_with(
        "Subject: é\r\nMIME-Version: 1.0\r\nContent-Type: text/plain; charset=utf-8\r\n\
         Content-Transfer-Encoding: quoted-printable\r\n\r\n"
    ));
    assert_eq!(
        parse_message(&repaired).body_text(0).unwrap(),
        "a".repeat(999) + "\r\n"
    );
}

#[test]
fn downgrade_changes_only_nonconforming_part() {
    let build_part = |encoding_name, body| {
        format!(
            "Content-Type: text/html\r\nContent-Transfer-Encoding: {encoding_name}\r\n\r\n{body}"
        )
    };
    let original = build_multipart_message("é", &build_part("8BIT", "un café = deux thés, merci "));
    assert_eq!(
        decode_utf8(downgrade_to_7bit(&original)),
        build_multipart_message(
            "??",
            &build_part(
                "quoted-printable",
                "un caf=C3=A9 =3D deux th=C3=A9s, merci=20"
            )
        )
    );
}

#[test]
fn downgrade_repairs_encoded_body_without_double_encoding() {
    for (encoding_name, body, expected_content) in [
        ("base64", "YWJj".repeat(500), "abc".repeat(500)),
        (
            "quoted-printable",
            "=C3=A9é".repeat(300) + "=\r\na==",
            "éé".repeat(300) + "a=",
        ),
    ] {
        let header = format!(
            "Content-Type: text/plain; charset=utf-8\r\nContent-Transfer-Encoding: {encoding_name}\r\n\r\n"
        );
        let repaired = downgrade_to_7bit(&format!("{header}{body}\r\n"));
        assert!(repaired.starts_with(header.as_bytes()));
        assert_eq!(
            parse_message(&repaired).body_text(0).unwrap(),
            expected_content
        );
    }
}

#[test]
fn line_wrapping_never_creates_boundary_delimiter() {
    for length in 990..1070 {
        let line = "a".repeat(length) + "--b";
        let repaired = decode_utf8(downgrade_to_7bit(&build_multipart_message(
            &line,
            &format!("\r\n{line}"),
        )));
        assert_eq!(repaired.matches("\r\n--b").count(), 3);
    }
}

#[test]
fn downgrade_recurses_into_attached_message() {
    let message = build_multipart_message(
        "",
        "Content-Type: message/rfc822\r\n\r\nSubject: é\r\n\r\nñ",
    );
    let repaired = downgrade_to_7bit(&message);
    let outer = parse_message(&repaired);
    let inner = outer.part(2).unwrap().nested().unwrap();
    assert_eq!(
        (inner.subject().unwrap(), &*inner.body_text(0).unwrap()),
        ("é", "ñ")
    );
    assert_eq!(
        decode_utf8(
            downgrade_message(
                message.as_bytes(),
                SmtpExtensions {
                    has_8bitmime: true,
                    has_smtputf8: false
                }
            )
            .unwrap()
        ),
        message
    );
}

#[test]
fn downgrade_folds_or_encodes_long_fields() {
    let (words, word) = ("word ".repeat(400) + "end", "x".repeat(3000));
    assert_eq!(
        decode_utf8(downgrade_to_7bit(&format!("X: {words}\r\n"))).replace("\r\n", ""),
        format!("X: {words}")
    );
    let repaired = downgrade_to_7bit(&format!(
        "Subject: {word}\r\nTo: {}a@b\r\nReferences: {}\r\n\r\n",
        "a@b,".repeat(399),
        "<a@b>".repeat(300)
    ));
    let message = parse_message(&repaired);
    assert_eq!(message.subject().unwrap(), word);
    assert_eq!(message.to().unwrap().iter().count(), 400);
    assert_eq!(message.references().unwrap().len(), 300);
}

#[test]
fn downgrade_converts_utf8_fields_to_ascii() {
    let repaired = downgrade_to_7bit(
        "From: Zoë <z@bücher.example>\r\nSubject: Grüße =?utf-8?q?=C3=A9?=\r\nList-Unsubscribe: <https://x/é>\r\n\
         Content-Disposition: attachment; filename=\"résumé.txt\"\r\n\r\nhi\r\n",
    );
    let message = parse_message(&repaired);
    let from = message.from().unwrap().first().unwrap();
    assert_eq!(
        (from.name(), from.address()),
        (Some("Zoë"), Some("z@xn--bcher-kva.example"))
    );
    assert_eq!(
        (message.subject(), message.attachment_name()),
        (Some("Grüße é"), Some("résumé.txt"))
    );
    assert!(decode_utf8(&repaired).contains("<https://x/%C3%A9>"));
}

#[test]
fn downgrade_returns_specific_error_for_unconvertible_message() {
    let get_downgrade_error =
        |message: &str| downgrade_message(message.as_bytes(), NO_EXTENSIONS).err();
    assert_eq!(
        get_downgrade_error("To: zoë@example.com\r\n"),
        Some(MessageError::NeedsSmtpUtf8)
    );
    assert_eq!(
        get_downgrade_error("Content-Transfer-Encoding: x-own\r\n\r\né\r\n"),
        Some(MessageError::Needs8BitMime)
    );
    assert_eq!(
        get_downgrade_error(&format!("Message-ID: <{}>\r\n", "a".repeat(999))),
        Some(MessageError::LineTooLong)
    );
    assert_eq!(
        get_downgrade_error(&("X: é\r\n".repeat(MAX_HEADER_SIZE))),
        Some(MessageError::HeaderTooLarge)
    );
    let build_nested_message =
        |depth| "Content-Type: message/rfc822\r\n\r\n".repeat(depth) + "\r\né\r\n";
    assert_eq!(get_downgrade_error(&build_nested_message(50)), None);
    assert_eq!(
        get_downgrade_error(&build_nested_message(51)),
        Some(MessageError::NestingTooDeep)
    );
}
