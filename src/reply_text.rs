//! Normalizes reply text for pattern matching. Addresses, URLs and hostnames are removed, because
//! they are third-party text that could cause false matches.

use std::sync::LazyLock;

use regex_lite::Regex;

/// Returns the first 1,024 bytes of `reply` in lowercase, without addresses, URLs and hostnames,
/// and with whitespace collapsed.
pub fn normalize_reply_text(reply: &str) -> String {
    const MAX_INPUT_SIZE: usize = 1024;
    static IGNORED_TOKEN_REGEX: LazyLock<Regex> = LazyLock::new(|| {
        let address = r#"<[^<>]*@[^<>]*>|(?:"[^"]*"|[^\s<>:;,]+)@[^\s<>:;,]+"#;
        let url = r"(?i:https?://|www\.)\S+";
        let host = r"\b(?:[a-z\d-]+\.)+(?:com|net|org|[a-z]{2})\b(?:/\S*)?";
        Regex::new(&format!("{address}|{url}|{host}")).expect("a valid pattern")
    });
    let prefix = &reply[..reply.floor_char_boundary(MAX_INPUT_SIZE)];
    IGNORED_TOKEN_REGEX
        .replace_all(prefix, " ")
        .to_lowercase()
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ")
}
