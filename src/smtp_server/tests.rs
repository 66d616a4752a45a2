//! Tests [`SmtpServerProtocol`] with the transcripts in `tests/dialogues` and with arbitrary bytes.

use std::path::Path;
use std::sync::{Arc, LazyLock};
use std::{fs, mem};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use secrecy::ExposeSecret;

use super::protocol::{ProtocolEvent, SmtpServerProtocol};
use super::session_config::SessionConfig;
use crate::config::Config;

const TRANSCRIPT_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/dialogues");
const LOOPBACK_CONNECTION: &str = "127.0.0.1 to 127.0.0.1:25";

static CONFIG: LazyLock<Arc<Config>> = LazyLock::new(|| {
    Config::load_config(Some(&Path::new(TRANSCRIPT_DIRECTORY).join("config.toml")))
        .unwrap()
        .into()
});

/// Drives the protocol without I/O, and records its replies and events in transcript format.
struct ProtocolHarness {
    protocol: SmtpServerProtocol,
    input: Vec<u8>,
    content: Vec<u8>,
    stored_messages: Vec<Vec<u8>>,
    is_closed: bool,
    transcript: Vec<String>,
}

impl ProtocolHarness {
    /// Starts a session. `connection` has the form `<peer> to <listener address>`.
    fn open_session(connection: &str) -> ProtocolHarness {
        let (peer, address) = connection.split_once(" to ").unwrap();
        let listener = CONFIG
            .listeners
            .iter()
            .find(|candidate| candidate.endpoint.to_string() == address)
            .unwrap()
            .clone();
        let session_config = SessionConfig {
            config: CONFIG.clone(),
            listener,
            tls: None,
            is_closed: false,
        };
        let protocol = SmtpServerProtocol::new(session_config.into(), peer.parse().ok());
        let (input, content, stored_messages, transcript) = Default::default();
        let mut harness = ProtocolHarness {
            protocol,
            input,
            content,
            stored_messages,
            is_closed: false,
            transcript,
        };
        harness.send_bytes(b"");
        harness
    }

    fn send_bytes(&mut self, bytes: &[u8]) {
        self.input.extend(bytes);
        while !self.is_closed {
            let mut unread = &self.input[..];
            let event = self
                .protocol
                .process_input(&mut unread, |bytes| self.content.extend(bytes));
            self.input.drain(..self.input.len() - unread.len());
            let replies = String::from_utf8(mem::take(&mut self.protocol.replies)).unwrap();
            self.transcript.extend(
                replies
                    .split_terminator("\r\n")
                    .map(|line| format!("S: {}", line.trim_end())),
            );
            match event {
                ProtocolEvent::ReadInput => return,
                ProtocolEvent::StoreMessage {
                    envelope,
                    has_long_line,
                } => {
                    let repair_suffix = if has_long_line { ", to repair" } else { "" };
                    let addresses = envelope
                        .recipients
                        .iter()
                        .map(|recipient| recipient.address.as_str());
                    let recipients = addresses.collect::<Vec<_>>().join("> <");
                    let content = self.content.escape_ascii();
                    self.transcript.push(format!(
                        "stored <{}> <{recipients}> \"{content}\"{repair_suffix}",
                        envelope.sender
                    ));
                    self.stored_messages.push(mem::take(&mut self.content));
                    self.protocol.handle_store_result(Ok("ID"));
                }
                ProtocolEvent::VerifyCredentials(credentials) => {
                    self.protocol.handle_auth_result(
                        (credentials.password.expose_secret() == b"secret")
                            .then_some(credentials.username),
                    );
                }
                ProtocolEvent::StartTls => self.transcript.push("handshake".into()),
                ProtocolEvent::Close => {
                    self.transcript.push("closed".into());
                    self.is_closed = true;
                }
            }
        }
    }
}

/// Sends the client lines of `transcript` in chunks of `chunk_len` bytes, and returns the resulting
/// transcript lines.
fn replay_transcript(transcript: &str, chunk_len: usize) -> Vec<String> {
    let (mut harness, mut actual) = (
        ProtocolHarness::open_session(LOOPBACK_CONNECTION),
        Vec::new(),
    );
    for line in transcript.lines() {
        match line.split_once(' ').unwrap_or((line, "")) {
            ("connect", connection) => harness = ProtocolHarness::open_session(connection),
            (kind @ ("C:" | "raw:"), text) => {
                let text = text
                    .replace(r"\r", "\r")
                    .replace(r"\n", "\n")
                    .replace(r"\t", "\t");
                let bytes = text + if kind == "C:" { "\r\n" } else { "" };
                bytes
                    .as_bytes()
                    .chunks(chunk_len)
                    .for_each(|chunk| harness.send_bytes(chunk));
            }
            ("#" | "", _) => {
                actual.push(line.into());
                continue;
            }
            _ => continue,
        }
        actual.push(line.into());
        actual.append(&mut harness.transcript);
    }
    actual
}

#[test]
fn protocol_matches_transcripts_for_any_chunk_size() {
    let paths = fs::read_dir(TRANSCRIPT_DIRECTORY)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let paths: Vec<_> = paths
        .filter(|path| path.extension().is_some_and(|extension| extension == "txt"))
        .collect();
    assert_ne!(paths, Vec::<std::path::PathBuf>::new());
    for path in paths {
        let transcript = fs::read_to_string(&path).unwrap();
        let expected: Vec<_> = transcript.lines().collect();
        for actual in [usize::MAX, 1, 2].map(|chunk_len| replay_transcript(&transcript, chunk_len))
        {
            for line_index in 0..expected.len().max(actual.len()) {
                let (actual, expected) = (
                    actual.get(line_index).map(String::as_str),
                    expected.get(line_index).copied(),
                );
                assert_eq!(actual, expected, "{}:{}", path.display(), line_index + 1);
            }
        }
    }
}

/// Sends `input` and returns the first three characters of each transcript line after the greeting,
/// such as `250`, or `clo` for `closed`.
fn collect_reply_codes(input: impl AsRef<[u8]>) -> Vec<String> {
    let mut harness = ProtocolHarness::open_session(LOOPBACK_CONNECTION);
    harness.send_bytes(input.as_ref());
    harness.transcript[1..]
        .iter()
        .map(|line| line.trim_start_matches("S: ")[..3].into())
        .collect()
}

#[test]
fn protocol_rejects_overlong_command_with_single_reply() {
    let build_noop = |len: usize| format!("NOOP {}\r\n", "x".repeat(len - 7));
    assert_eq!(
        collect_reply_codes([12_288, 12_289, 100_000, 8].map(build_noop).concat()),
        ["250", "500", "500", "250"]
    );
}

#[test]
fn protocol_closes_connection_on_http_or_tls_input() {
    assert_eq!(
        collect_reply_codes(format!("POST /{} HTTP/1.1\r\nNOOP\r\n", "x".repeat(20_000))),
        ["421", "clo"]
    );
    assert_eq!(collect_reply_codes(b"\x16\x03\x01"), ["421", "clo"]);
}

#[test]
fn protocol_rejects_non_utf8_address() {
    assert_eq!(
        collect_reply_codes(b"HELO caf\xe9\r\nMAIL FROM:<caf\xe9@example.com>\r\n"),
        ["250", "501"]
    );
}

#[test]
fn protocol_defers_recipients_above_limit() {
    let recipients: String = (0..1200)
        .map(|number| format!("RCPT TO:<{number}@example.net>\r\n"))
        .collect();
    let reply_codes = collect_reply_codes(format!("MAIL FROM:<>\r\n{recipients}DATA\r\n.\r\n"));
    assert_eq!(
        reply_codes,
        [
            vec!["250"; 1001],
            vec!["452"; 200],
            vec!["354", "sto", "250"]
        ]
        .concat()
    );
}

#[test]
fn protocol_closes_at_error_limit_unless_accepted_message_resets_count() {
    let (invalid_commands, transaction) = (
        "WHAT\r\n".repeat(99),
        "MAIL FROM:<>\r\nRCPT TO:<root>\r\nDATA\r\n.\r\n",
    );
    assert!(
        collect_reply_codes(format!("{invalid_commands}WHAT\r\n"))
            .ends_with(&["500", "421", "clo"].map(String::from))
    );
    assert_eq!(
        collect_reply_codes(format!(
            "{invalid_commands}{transaction}{invalid_commands}NOOP\r\n"
        ))
        .last()
        .unwrap(),
        "250"
    );
}

#[test]
fn protocol_flags_only_lines_over_998_bytes() {
    for (len, is_long) in [(998, false), (999, true)] {
        let mut harness = ProtocolHarness::open_session(LOOPBACK_CONNECTION);
        let line = format!("..{}\r\n", "x".repeat(len - 1));
        harness.send_bytes(
            format!("MAIL FROM:<>\r\nRCPT TO:<root>\r\nDATA\r\n{line}{line}.\r\n").as_bytes(),
        );
        assert_eq!(harness.transcript[4].ends_with("to repair"), is_long);
    }
}

/// Returns a strategy that concatenates `tokens`, random bytes and long runs near the line length
/// limits.
fn generate_smtp_input(tokens: &'static [&'static str]) -> impl Strategy<Value = Vec<u8>> {
    let chunk = prop_oneof![
        80 => select(tokens).prop_map(Vec::from),
        10 => vec(any::<u8>(), 1..4),
        1 => select(&[997, 12_280][..]).prop_map(|len| vec![b'x'; len]),
    ];
    vec(chunk, 0..80).prop_map(|chunks| chunks.concat())
}

const TRANSACTION_PREFIX: &str =
    "\r\nMAIL FROM:<a@example.com>\r\nRCPT TO:<b@example.net>\r\nDATA\r\n";
#[rustfmt::skip]
const SMTP_TOKENS: &[&str] = &[
    TRANSACTION_PREFIX, "\r\n.\r\n", "\r\n", "\r\n", "\r", "\n", ".", ".", " ", "<", ">", "@", "\"", "=", "é", "root",
    "\nDATA\n", "\nMAIL FROM:", "\nRCPT TO:", " SIZE=", "9", "\nAUTH PLAIN", "\nAUTH LOGIN", "AGEAYg==", "\nEHLO",
];

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn protocol_output_is_independent_of_chunk_boundaries(bytes in generate_smtp_input(SMTP_TOKENS), chunk_lens in vec(1..9usize, 1..9)) {
        let (mut unchunked, mut chunked) = (ProtocolHarness::open_session(LOOPBACK_CONNECTION), ProtocolHarness::open_session(LOOPBACK_CONNECTION));
        unchunked.send_bytes(&bytes);
        let (mut rest, mut chunk_lens) = (&bytes[..], chunk_lens.into_iter().cycle());
        while !rest.is_empty() {
            chunked.send_bytes(rest.split_off(..chunk_lens.next().unwrap().min(rest.len())).unwrap());
        }
        prop_assert_eq!(&unchunked.transcript, &chunked.transcript);
        for content in unchunked.stored_messages {
            let mut lines = content.split_inclusive(|&byte| byte == b'\n');
            prop_assert!(lines.all(|line| line.strip_suffix(b"\r\n").is_some_and(|text| !text.contains(&b'\r'))));
        }
    }

    #[test]
    fn protocol_removes_dot_stuffing_from_stored_content(lines in vec("[.a ]{0,3}", 0..12)) {
        let content: String = lines.iter().map(|line| format!("{line}\r\n")).collect();
        let mut harness = ProtocolHarness::open_session(LOOPBACK_CONNECTION);
        harness.send_bytes((format!("{TRANSACTION_PREFIX}{content}").replace("\n.", "\n..") + ".\r\n").as_bytes());
        prop_assert_eq!(harness.stored_messages, [content.as_bytes()]);
    }
}
