//! Tests for the conversion of MIME messages to JSON API fields.

use std::collections::BTreeSet;

use mail_builder::MessageBuilder;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{ConversionError, MessageFields};
use crate::mime::MimeEntity;
use crate::transport::http::recipients::rewrite_recipient_headers;

type NamedAddress = (Option<String>, String);

fn convert_message<'a>(
    message: &'a [u8],
    envelope: &[&str],
) -> Result<MessageFields<'a, NamedAddress>, ConversionError> {
    let envelope: Vec<_> = envelope.iter().map(ToString::to_string).collect();
    MessageFields::from_mime(message, &envelope, |name, address| (name, address))
}

/// Builds a message from a `From` header followed by `rest` (further headers and the body), and
/// converts LF to CRLF.
fn build_message(rest: &str) -> Vec<u8> {
    format!("From: app@example.com\n{rest}")
        .replace('\n', "\r\n")
        .into()
}

fn build_multipart(subtype: &str, parts: &[&str]) -> String {
    let parts: String = parts
        .iter()
        .map(|part| format!("--{subtype}\n{part}\n"))
        .collect();
    format!("Content-Type: multipart/{subtype}; boundary={subtype}\n\n{parts}--{subtype}--\n")
}

fn extract_addresses(mailboxes: &[NamedAddress]) -> Vec<&str> {
    mailboxes.iter().map(|(_, address)| &**address).collect()
}

fn build_proptest_config() -> ProptestConfig {
    ProptestConfig {
        cases: 200,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}

proptest! {
    #![proptest_config(build_proptest_config())]

    /// `mail-builder` generates the message and selects its MIME structure and encodings.
    #[test]
    fn conversion_preserves_generated_mime_content(
        name in "[\\p{L}]([\\p{L},.<@]{0,20}[\\p{L}])?",
        subject in "[\\p{L}{}]{1,30}( [\\p{L}\\p{N}=?]{1,30}){0,5}",
        text in proptest::option::of("([\\PC]{0,120}\r\n){1,6}"),
        html in "<p>[\\p{L} =]{1,200}</p>",
        image in proptest::option::of(vec(any::<u8>(), 1..300)),
        files in vec(("[\\p{L}]{1,20}\\.pdf", vec(any::<u8>(), 1..500)), 0..4),
    ) {
        let build_html = |id| if image.is_some() { format!("{html}<img src=\"cid:{id}\">") } else { html.clone() };
        let mut builder = MessageBuilder::new()
            .from((&*name, "app@example.com"))
            .to((&*name, "a@example.net"))
            .subject(&*subject)
            .message_id("1@example.com")
            .html_body(build_html("logo@example.com"));
        if let Some(text) = &text {
            builder = builder.text_body(&**text);
        }
        if let Some(image) = &image {
            builder = builder.inline("image/png", "logo@example.com", &**image);
        }
        for (filename, content) in &files {
            builder = builder.attachment("application/pdf", &**filename, &**content);
        }
        let mime = builder.write_to_vec().unwrap();

        let fields = convert_message(&mime, &["a@example.net"]).unwrap();
        prop_assert_eq!(fields.from, (Some(name.clone()), "app@example.com".into()));
        prop_assert_eq!(fields.to, [(Some(name.clone()), "a@example.net".into())]);
        prop_assert_eq!(fields.subject, &*subject);
        prop_assert_eq!(&fields.headers["Message-ID"], "<1@example.com>");
        prop_assert_eq!(fields.content.body.text, text.clone().unwrap_or_default());
        prop_assert_eq!(fields.content.body.html, build_html("inline-1"));
        let (inline, attached): (Vec<_>, Vec<_>) = fields.content.attachments.into_iter().partition(|file| file.content_id.is_some());
        prop_assert_eq!(inline.first().map(|file| file.content.to_vec()), image.clone());
        let attached: Vec<_> = attached.into_iter().map(|file| (file.filename, file.content.to_vec())).collect();
        prop_assert_eq!(attached, files.clone());
    }

    #[test]
    fn conversion_addresses_only_envelope_recipients_and_hides_bcc(
        to in vec(0..8u8, 0..4),
        cc in vec(0..8u8, 0..4),
        envelope in proptest::collection::btree_set(0..8u8, 1..5),
    ) {
        let format_address = |number: &u8| format!("user{number}@example.net");
        let format_address_list = |numbers: &[u8]| numbers.iter().map(|n| format!("N <{}>", format_address(n).to_uppercase())).collect::<Vec<_>>().join(", ");
        let mime = build_message(&format!("To: {}\nCc: Team: {};\nBcc: user0@example.net\n\nHi\n", format_address_list(&to), format_address_list(&cc)));
        let header_addresses: BTreeSet<_> = to.iter().chain(&cc).map(format_address).collect();
        let envelope: Vec<_> = envelope.iter().map(format_address).collect();

        let header = rewrite_recipient_headers(&MimeEntity::from_bytes(&mime), &envelope);
        let header = [&header[..], b"\r\n"].concat();
        let parsed = mail_parser::MessageParser::new().parse_headers(&header).unwrap();
        let collect_lowercase_addresses = |fields: Vec<mail_parser::AddressList>| -> BTreeSet<String> {
            fields.iter().flat_map(mail_parser::AddressList::mailboxes).filter_map(|mailbox| Some(mailbox.address()?.to_lowercase())).collect()
        };
        let visible = collect_lowercase_addresses(parsed.all_to().chain(parsed.all_cc()).collect());
        prop_assert!(visible.is_subset(&header_addresses));
        prop_assert_eq!(Vec::from_iter(&visible | &collect_lowercase_addresses(parsed.all_bcc().collect())), envelope.clone());

        match MessageFields::from_mime(&mime, &envelope, |_, address| address) {
            Ok(fields) => {
                let mut visible = [fields.to.clone(), fields.cc].concat();
                prop_assert!(!fields.to.is_empty() && fields.headers.is_empty());
                prop_assert!(envelope.len() == 1 || visible.iter().all(|address| header_addresses.contains(address)));
                visible.extend(fields.bcc);
                visible.sort();
                prop_assert_eq!(visible, envelope);
            }
            Err(error) => prop_assert!(error == ConversionError::OnlyBcc && visible.is_empty() && envelope.len() > 1),
        }
    }

    #[test]
    fn conversion_does_not_panic_on_malformed_mime(fragments in vec(prop::sample::select(&[
        "Content-Type: multipart/mixed; boundary=b\n", "Content-Type: multipart/related; boundary=b\n", "\n", "--b\n", "--b--\n",
        "Content-Transfer-Encoding: base64\n", "Content-Transfer-Encoding: quoted-printable\n", "Content-ID: <é>\n",
        "Content-Type: text/html; charset=utf-16\n", "=", "é", "cid:é", "To: \"", "References: é<",
    ][..]), 0..30)) {
        if let Ok(fields) = convert_message(&build_message(&fragments.concat()), &["a@example.net"]) {
            prop_assert_eq!(extract_addresses(&fields.to), ["a@example.net"]);
        }
    }
}

#[test]
fn conversion_rejects_unrepresentable_messages() {
    let text = "\nHi";
    let nested: String = (0..100)
        .map(|n| format!("Content-Type: multipart/mixed; boundary=b{n}\n\n--b{n}\n"))
        .collect();
    for (rest, expected_error) in [
        (
            "DKIM-Signature: v=1\n\nHi".into(),
            ConversionError::SignedOrEncrypted,
        ),
        (
            build_multipart("mixed", &[&build_multipart("signed", &[text, text])]),
            ConversionError::SignedOrEncrypted,
        ),
        (
            "Content-Type: application/pkcs7-mime\n\nAAAA".into(),
            ConversionError::SignedOrEncrypted,
        ),
        (build_multipart("report", &[text]), ConversionError::Report),
        (
            build_multipart(
                "alternative",
                &[text, "Content-Type: text/calendar\n\nBEGIN"],
            ),
            ConversionError::UnsupportedAlternative,
        ),
        (
            "Content-Transfer-Encoding: x-uuencode\n\nHi".into(),
            ConversionError::Undecodable,
        ),
        (
            build_multipart("mixed", &[text; 300]),
            ConversionError::Unsupported("too many parts"),
        ),
        (nested, ConversionError::Unsupported("too many parts")),
    ] {
        assert_eq!(
            convert_message(&build_message(&rest), &["a@example.net"]).unwrap_err(),
            expected_error,
            "{rest}"
        );
    }
}

#[test]
fn conversion_normalizes_empty_fields_and_invalid_headers() {
    let references: String = (0..100).map(|n| format!("\n <{n}@example.com>")).collect();
    let mime = build_message(&format!(
        "Received: by x\nX-Tag: a\nx-tag: b\nResent-Bcc: b@example.net\nReferences:{references}\n\n"
    ));
    let fields = convert_message(&mime, &["a@example.net"]).unwrap();
    assert_eq!(
        (&*fields.subject, &*fields.content.body.text),
        ("(no subject)", " ")
    );
    assert_eq!(
        Vec::from_iter(fields.headers.keys()),
        ["References", "X-Tag"]
    );
    assert_eq!(fields.headers["X-Tag"], "a, b");
    let references = &fields.headers["References"];
    assert!(
        references.len() <= 998
            && references.starts_with('<')
            && references.ends_with(" <99@example.com>")
    );
}

#[test]
fn conversion_decodes_text_and_preserves_attachment_bytes() {
    let latin1_header =
        "Content-Type: text/plain; charset=iso-8859-1\nContent-Transfer-Encoding: quoted-printable";
    let mime = build_message(&build_multipart(
        "mixed",
        &[
            &format!("{latin1_header}\n\nCaf=E9, 1 = 1"),
            &format!(
                "{latin1_header}\nContent-ID: <unused@x>\nContent-Disposition: attachment; filename=a.csv\n\nCaf=E9"
            ),
            "\nA list's footer",
            "Content-Type: text/html\n\n<p>More</p>",
            "Content-Type: message/rfc822\n\nSubject: Inner\n\nHi",
        ],
    ));
    let content = convert_message(&mime, &["a@example.net"]).unwrap().content;
    assert_eq!(content.body.text, "Café, 1 = 1\r\nA list's footer");
    let files: Vec<_> = content
        .attachments
        .iter()
        .map(|file| (&*file.filename, &*file.content_type, &*file.content))
        .collect();
    assert_eq!(
        files,
        [
            (
                "a.csv",
                "text/plain; charset=\"iso-8859-1\"",
                &b"Caf\xe9"[..]
            ),
            (
                "attachment-2.html",
                "text/html; charset=utf-8",
                b"<p>More</p>"
            ),
            (
                "attachment-3.eml",
                "message/rfc822",
                b"Subject: Inner\r\n\r\nHi"
            ),
        ]
    );
    assert!(
        content
            .attachments
            .iter()
            .all(|file| file.content_id.is_none())
    );
}

#[test]
fn base64_body_tolerates_bad_padding_but_not_foreign_characters() {
    for (body, expected) in [
        ("SG k=", Ok("Hi")),
        ("SGk", Ok("Hi")),
        ("SGk===", Ok("Hi")),
        ("SGk=\nSGk=", Ok("HiHi")),
        ("SG*k=", Err(&ConversionError::Undecodable)),
    ] {
        let message = build_message(&format!("Content-Transfer-Encoding: base64\n\n{body}\n"));
        let fields = convert_message(&message, &["a@example.net"]);
        let text = fields.as_ref().map(|fields| &*fields.content.body.text);
        assert_eq!(text, expected, "{body:?}");
    }
}

#[test]
fn subject_keeps_bidirectional_controls() {
    let message = build_message("Subject: a\u{2067}b\u{2069}\u{1}c\n\nHi");
    let fields = convert_message(&message, &["a@example.net"]).unwrap();
    assert_eq!(fields.subject, "a\u{2067}b\u{2069} c");
}
