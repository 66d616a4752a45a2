//! Property tests. The seed is fixed, so failures are reproducible.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::*;

const SYNTAX_TOKENS: &[&str] = &[
    "\r\n",
    "\r\n",
    "\r\n\r\n",
    " ",
    "\t",
    "é",
    "=",
    "=?utf-8?q?",
    "?=",
    "\"",
    "\\",
    "(",
    ")",
    "<",
    ">",
    "@",
    ",",
    ":",
    ";",
    "*0*=",
    "root",
    "\r\nFrom: ",
    "\r\nTo: ",
    "\r\nSubject: ",
    "\r\nX-Pacer-Expires: ",
    "\r\nContent-Type: ",
    "\r\nContent-Type: multipart/mixed; boundary=b\r\n",
    "\r\nContent-Type: message/rfc822\r\n\r\n",
    "\r\n--b\r\n",
    "\r\n--b--\r\n",
    "\r\nContent-Transfer-Encoding: base64\r\n",
    "\r\nContent-Transfer-Encoding: quoted-printable\r\n",
];
const CONTENT_TOKENS: &[&str] = &["\r\n", " ", "\t", "é", "=", "=41", "-", ".", "\0", "x--b"];

/// Returns a strategy that concatenates `tokens`, long words and single bytes. All line endings are
/// CRLF.
fn generate_token_sequence(tokens: &'static [&str]) -> impl Strategy<Value = Vec<u8>> {
    let chunk = prop_oneof![
        12 => select(tokens).prop_map(Vec::from),
        1 => (1..1200usize).prop_map(|length| vec![b'a'; length]),
        1 => (14..=255u8).prop_map(|byte| vec![byte]),
    ];
    vec(chunk, 0..40).prop_map(|chunks| chunks.concat())
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn header_parsing_and_downgrade_never_panic(message in prop_oneof![generate_token_sequence(SYNTAX_TOKENS), vec(any::<u8>(), 0..200)]) {
        let header = MessageHeader::parse_client_header(&message).unwrap();
        prop_assert!(header.get_consumed_len() <= message.len());
        let _ = (header.get_from_address(), header.get_subject(), header.get_message_id("h"), header.list_authors(), header.parse_control_headers(get_fixed_timestamp()));
        let _ = (header.is_bulk(), header.is_dsn(), header.list_recipients(), header.add_submission_headers(&build_reception_info()));
        let _ = (header.rewrite_addresses(&build_addressing_config(), &["Root@localhost"]), repair_long_lines(&message), downgrade_message(&message, NO_EXTENSIONS));
    }

    #[test]
    fn successful_downgrade_produces_valid_7bit_message(input in generate_token_sequence(SYNTAX_TOKENS)) {
        let message = [b"To: ", &input[..], CRLF].concat();
        if let Ok(repaired) = downgrade_message(&message, NO_EXTENSIONS) {
            assert_valid_7bit_message(&repaired);
        }
    }

    #[test]
    fn downgrade_preserves_decoded_content(content in generate_token_sequence(CONTENT_TOKENS), content_type in select(&["text/plain", "image/png"][..])) {
        // mail-parser matches a boundary even in the middle of a line, so this boundary is one that
        // the generated content does not contain.
        let header = format!("Content-Type: multipart/mixed; boundary=z9\r\n\r\n--z9\r\nContent-Type: {content_type}; charset=latin1\r\n\r\n");
        let message = [header.as_bytes(), &content, b"\r\n--z9--\r\n"].concat();
        let repaired = downgrade_message(&message, NO_EXTENSIONS).unwrap();
        assert_valid_7bit_message(&repaired);
        let (original, downgraded) = (parse_message(&message), parse_message(&repaired));
        prop_assert_eq!(downgraded.part(1).unwrap().decoded(), original.part(1).unwrap().decoded());
    }
}
