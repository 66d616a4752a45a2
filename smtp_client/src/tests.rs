//! Tests of the wire format and the blocking client, on in-memory streams.

use std::collections::VecDeque;

use super::*;

#[test]
fn content_is_dot_stuffed_and_terminated() {
    for (content, expected) in [
        ("", ".\r\n"),
        ("a.\r\n", "a.\r\n.\r\n"),
        (".\r\n..\r\n.a\r\n", "..\r\n...\r\n..a\r\n.\r\n"),
        ("a\r\n.", "a\r\n..\r\n.\r\n"),
    ] {
        let mut output = Vec::new();
        write_content(&mut output, content.as_bytes()).unwrap();
        assert_eq!(output, expected.as_bytes(), "{content:?}");
    }
}

#[test]
fn envelope_requests_smtputf8_only_for_non_ascii_address() {
    assert_eq!(
        format_envelope_commands("a", " SIZE=1", &["b".into(), "ë".into()], " NOTIFY=NEVER"),
        [
            "MAIL FROM:<a> SIZE=1 SMTPUTF8",
            "RCPT TO:<b> NOTIFY=NEVER",
            "RCPT TO:<ë> NOTIFY=NEVER",
            "DATA"
        ]
    );
    assert_eq!(
        format_envelope_commands("", "", &["b".into()], ""),
        ["MAIL FROM:<>", "RCPT TO:<b>", "DATA"]
    );
}

#[test]
fn client_writes_commands_content_and_quit() {
    let mut client = BlockingSmtpClient::new(VecDeque::new());
    client.write_commands(&["NOOP", "DATA"]).unwrap();
    client.write_content_and_quit(b".a\r\n").unwrap();
    assert_eq!(
        client.into_stream(),
        b"NOOP\r\nDATA\r\n..a\r\n.\r\nQUIT\r\n"
    );
}

#[test]
fn client_reads_multiline_reply_and_detects_truncation() {
    let mut client = BlockingSmtpClient::new(VecDeque::from(*b"250-a\r\n250 b\r\n250-c\r\n"));
    let expected = RawReply {
        continuation_lines: vec!["250-a".into()],
        last_line: "250 b".into(),
    };
    assert_eq!(client.read_reply().unwrap(), Some(expected));
    assert_eq!(client.read_reply().unwrap(), None);
}
