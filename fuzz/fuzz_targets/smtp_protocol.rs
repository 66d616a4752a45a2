//! Feeds a client's bytes to the SMTP server in one chunk and in small chunks, and compares the
//! results.
#![no_main]

use std::path::Path;
use std::sync::{Arc, LazyLock};

use smtp_pacer::config::Config;
use smtp_pacer::mime::is_envelope_address;
use smtp_pacer::smtp_server::{ProtocolEvent, SessionConfig, SmtpServerProtocol};

static SESSION_CONFIG: LazyLock<Arc<SessionConfig>> = LazyLock::new(|| {
    let text = include_str!("../../tests/dialogues/config.toml");
    let config = Arc::new(Config::from_toml(text, Path::new("config.toml")).unwrap());
    // This listener has logins, STARTTLS and a trusted network.
    let listener = config.listeners[2].clone();
    Arc::new(SessionConfig {
        config,
        listener,
        tls: None,
        is_closed: false,
    })
});

/// Sends `bytes` in chunks of `chunk_len`. Returns the replies and the content of each stored
/// message.
fn run_session(bytes: &[u8], chunk_len: usize) -> (Vec<u8>, Vec<Vec<u8>>) {
    let mut protocol = SmtpServerProtocol::new(SESSION_CONFIG.clone(), Some([10, 0, 0, 2].into()));
    let mut input = Vec::new();
    let mut content = Vec::new();
    let mut stored_messages = Vec::new();
    for chunk in bytes.chunks(chunk_len) {
        input.extend_from_slice(chunk);
        loop {
            let mut unread = &input[..];
            let event =
                protocol.process_input(&mut unread, |bytes| content.extend_from_slice(bytes));
            input.drain(..input.len() - unread.len());
            match event {
                ProtocolEvent::ReadInput | ProtocolEvent::Close => break,
                ProtocolEvent::StoreMessage { envelope, .. } => {
                    assert!(envelope.sender.is_empty() || is_envelope_address(&envelope.sender));
                    assert!(!envelope.recipients.is_empty());
                    stored_messages.push(std::mem::take(&mut content));
                    protocol.handle_store_result(Ok("ID"));
                }
                ProtocolEvent::VerifyCredentials(credentials) => protocol
                    .handle_auth_result(Some(credentials.username).filter(|name| name == "app")),
                ProtocolEvent::StartTls => {}
            }
        }
    }
    (protocol.replies, stored_messages)
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let unchunked_result = run_session(bytes, usize::MAX);
    assert_eq!(unchunked_result, run_session(bytes, 1 + bytes.len() % 7));
    let (replies, stored_messages) = unchunked_result;
    assert!(replies.is_ascii());
    for content in stored_messages {
        for line in content.split_inclusive(|&byte| byte == b'\n') {
            assert!(!line.strip_suffix(b"\r\n").unwrap().contains(&b'\r'));
        }
    }
});
