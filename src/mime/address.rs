//! Envelope address validation, and wildcard patterns that match addresses.

use std::borrow::Cow;
use std::str::FromStr;

use minicbor::{Decode, Encode};
use serde::Deserialize;

use super::error::MessageError;

/// The maximum path length of RFC 5321 §4.5.3.1.3 in bytes, excluding the angle brackets.
pub(super) const MAX_ADDRESS_LEN: usize = 254;

/// Returns whether `text` is a `local@domain` address that is safe between `<` and `>` in an SMTP
/// command.
///
/// The syntax is RFC 5321 §4.1.2 with UTF-8 (RFC 6531 §3.3), except that dots are allowed at any
/// position in the local part, because some real mailboxes have them.
pub fn is_address(text: &str) -> bool {
    text.len() <= MAX_ADDRESS_LEN
        && !text.contains(|c: char| c.is_control() || c == '<' || c == '>')
        && text
            .rsplit_once('@')
            .is_some_and(|(local, domain)| is_local_part(local) && is_domain(domain))
}

/// Returns whether `text` is a valid address or an unqualified local name, and is safe between
/// angle brackets.
pub fn is_envelope_address(text: &str) -> bool {
    // U+FFFD indicates that the input was not valid UTF-8.
    !text.contains(char::REPLACEMENT_CHARACTER)
        && if text.contains('@') {
            is_address(text)
        } else {
            is_address(&format!("{text}@localhost"))
        }
}

/// Removes the obsolete source route, as in `@a,@b:user@c`, from `path`. It must be ignored (RFC
/// 5321 §4.1.1.3, RFC 5322 §4.4).
pub fn strip_source_route(path: &str) -> &str {
    path.strip_prefix('@')
        .and_then(|route| route.split_once(':'))
        .map_or(path, |(_, address)| address)
}

fn is_local_part(text: &str) -> bool {
    match text.strip_circumfix('"', '"') {
        Some(quoted) => is_quoted_text(quoted),
        None => is_token(text, ".!#$%&'*+-/=?^_`{|}~"),
    }
}

/// Returns whether `text` is valid inside a quoted string: it has no unescaped quote, and does not
/// escape the closing quote.
fn is_quoted_text(text: &str) -> bool {
    let mut is_escaped = false;
    for c in text.chars() {
        if c == '"' && !is_escaped {
            return false;
        }
        is_escaped = c == '\\' && !is_escaped;
    }
    !is_escaped
}

fn is_domain(text: &str) -> bool {
    match text.strip_circumfix('[', ']') {
        Some(literal) => is_token(literal, ".:"),
        None => text.split('.').all(|label| is_token(label, "-_")),
    }
}

/// Returns whether `text` is non-empty and contains only ASCII alphanumerics, non-ASCII characters
/// other than whitespace, and characters from `punctuation`.
fn is_token(text: &str, punctuation: &str) -> bool {
    let is_token_char = |c: char| c.is_ascii_alphanumeric() || !(c.is_ascii() || c.is_whitespace());
    !text.is_empty()
        && text
            .chars()
            .all(|c| is_token_char(c) || punctuation.contains(c))
}

/// Converts `address` to ASCII for an upstream without SMTPUTF8. The domain is converted with IDNA
/// (RFC 5890 §2.3.2.1). A non-ASCII local part has no ASCII form, and is an error.
pub fn convert_address_to_ascii(address: &str) -> Result<Cow<'_, str>, MessageError> {
    if address.is_ascii() {
        return Ok(address.into());
    }
    let (local, domain) = address
        .rsplit_once('@')
        .ok_or(MessageError::NeedsSmtpUtf8)?;
    let domain = idna::domain_to_ascii(domain).map_err(|_| MessageError::NeedsSmtpUtf8)?;
    // IDNA maps full-width punctuation to ASCII, so the result must be validated again.
    let converted = format!("{local}@{domain}");
    if local.is_ascii() && is_address(&converted) {
        Ok(converted.into())
    } else {
        Err(MessageError::NeedsSmtpUtf8)
    }
}

/// A case-insensitive pattern, such as `*@example.com`, in which `*` matches any sequence of
/// characters.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Encode, Decode)]
#[serde(try_from = "String")]
#[cbor(transparent)]
pub struct WildcardPattern(#[n(0)] String);

impl WildcardPattern {
    /// Creates a pattern for arbitrary `text`, such as a subject, without validating it as an
    /// address.
    pub fn from_text(text: &str) -> WildcardPattern {
        WildcardPattern(text.to_lowercase())
    }

    /// Returns the pattern in lowercase.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn is_match(&self, text: &str) -> bool {
        let text = text.to_lowercase();
        let mut segments = self.0.split('*');
        let Some(rest) = segments.next().and_then(|prefix| text.strip_prefix(prefix)) else {
            return false;
        };
        let Some(suffix) = segments.next_back() else {
            return rest.is_empty();
        };
        segments
            .try_fold(rest, |rest, segment| Some(rest.split_once(segment)?.1))
            .is_some_and(|rest| rest.ends_with(suffix))
    }
}

/// The reason that `text` is not a [`WildcardPattern`].
#[derive(Debug, thiserror::Error)]
pub enum WildcardPatternError {
    #[error("{text:?} matches no address: for the whole domain, write \"*@{domain}\"")]
    DomainOnly { text: String, domain: String },
    #[error("{text:?} is not a pattern such as \"app@example.com\", \"*@example.com\" or \"*\"")]
    Malformed { text: String },
}

impl FromStr for WildcardPattern {
    type Err = WildcardPatternError;

    fn from_str(text: &str) -> Result<Self, WildcardPatternError> {
        let example = text.replace('*', "x");
        let domain = text.trim_start_matches('@');
        if is_address(&example) || (text.contains('*') && is_local_part(&example)) {
            Ok(WildcardPattern(text.to_lowercase()))
        } else if domain.contains('.') && is_domain(domain) {
            Err(WildcardPatternError::DomainOnly {
                text: text.into(),
                domain: domain.into(),
            })
        } else {
            Err(WildcardPatternError::Malformed { text: text.into() })
        }
    }
}

impl TryFrom<String> for WildcardPattern {
    type Error = WildcardPatternError;

    fn try_from(text: String) -> Result<Self, WildcardPatternError> {
        text.parse()
    }
}
