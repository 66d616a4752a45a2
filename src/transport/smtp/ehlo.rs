//! Parses the capabilities that a server lists in its EHLO reply.

use smtp_proto::{
    AUTH_LOGIN, AUTH_PLAIN, EXT_8BIT_MIME, EXT_PIPELINING, EXT_SIZE, EXT_SMTP_UTF8, EXT_START_TLS,
};

use super::reply::iter_line_texts;

/// The capabilities in an EHLO reply, as `smtp_proto::EXT_*` and `smtp_proto::AUTH_*` flags.
#[derive(Default)]
pub struct EhloCapabilities {
    pub flags: u32,
    pub mechanisms: u64,
}

impl EhloCapabilities {
    /// Parses an EHLO `reply`. The `smtp-proto` parser is not used, because it stops at 4 KiB and
    /// at a last line that contains only `250`.
    pub fn from_reply(reply: &str) -> EhloCapabilities {
        let mut capabilities = EhloCapabilities::default();
        for line in iter_line_texts(reply).skip(1).map(str::to_ascii_uppercase) {
            // Some servers use the syntax `AUTH=LOGIN` from a draft of the standard.
            let mut tokens = line.split([' ', '\t', '=']);
            match tokens.next().unwrap_or_default() {
                "8BITMIME" => capabilities.flags |= EXT_8BIT_MIME,
                "PIPELINING" => capabilities.flags |= EXT_PIPELINING,
                "SIZE" => capabilities.flags |= EXT_SIZE,
                "SMTPUTF8" => capabilities.flags |= EXT_SMTP_UTF8,
                "STARTTLS" => capabilities.flags |= EXT_START_TLS,
                "AUTH" => {
                    tokens.for_each(|token| capabilities.mechanisms |= parse_mechanism(token));
                }
                _ => {}
            }
        }
        capabilities
    }
}

fn parse_mechanism(name: &str) -> u64 {
    match name {
        "PLAIN" => AUTH_PLAIN,
        "LOGIN" => AUTH_LOGIN,
        _ => 0,
    }
}
