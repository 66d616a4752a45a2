//! Splits a message or a MIME part into raw header fields and a body, without copying or decoding.
//! This code runs for every message, so values are parsed only on demand.

use std::borrow::Cow;
use std::iter;

use encoding_rs::{Encoding, UTF_8, WINDOWS_1252};
use mail_builder::headers::Header;
use mail_parser::HeaderForm;
use memchr::{memchr, memchr_iter};

use super::limits::MAX_LINE_LEN;
use super::parameters::ParameterizedValue;

pub const CRLF: &[u8] = b"\r\n";
/// Initial capacity of the field list, which is sufficient for most headers.
const INITIAL_FIELD_CAPACITY: usize = 24;

/// One undecoded header field, borrowed from the message.
#[derive(Clone, Copy, Debug)]
pub struct HeaderField<'a> {
    /// The entire field, including its continuation lines and its final CRLF.
    pub raw: &'a [u8],
    pub name: &'a [u8],
    /// All bytes after the colon.
    pub value: &'a [u8],
}

impl<'a> HeaderField<'a> {
    /// Parses the field at the start of `bytes` (RFC 5322 §2.2). Returns `None` if `bytes` does not
    /// start with a field.
    pub fn parse_first_field(bytes: &'a [u8]) -> Option<Self> {
        let colon_index = bytes
            .iter()
            .take(MAX_LINE_LEN)
            .position(|byte| matches!(byte, b':' | b'\r' | b'\n'))?;
        let (name, rest) = bytes.split_at_checked(colon_index)?;
        // RFC 5322 §4.5: whitespace before the colon is obsolete syntax, but must be accepted.
        let name = name.trim_ascii_end();
        let rest = rest.strip_prefix(b":")?;
        if name.is_empty() || !name.iter().all(u8::is_ascii_graphic) {
            return None;
        }
        let mut line_ends = memchr_iter(b'\n', rest).map(|newline_index| newline_index + 1);
        let value_len = line_ends
            .find(|&end| !rest.get(end).is_some_and(is_linear_whitespace))
            .unwrap_or(rest.len());
        Some(HeaderField {
            raw: bytes.get(..colon_index + 1 + value_len)?,
            name,
            value: rest.get(..value_len)?,
        })
    }

    pub fn has_name(&self, name: &str) -> bool {
        self.name.eq_ignore_ascii_case(name.as_bytes())
    }

    pub fn has_any_name(&self, names: &[&str]) -> bool {
        names.iter().any(|name| self.has_name(name))
    }

    /// Returns the unfolded value with its encoded words decoded.
    pub fn decode_text(&self) -> String {
        HeaderForm::Text
            .parse(self.value)
            .value()
            .as_text()
            .map_or_default(String::from)
    }

    /// Returns the value as UTF-8, terminated by CRLF. A value that is not valid UTF-8 is decoded
    /// with `fallback_charset`. 8-bit bytes inside an encoded word are escaped instead, because the
    /// word declares their charset.
    pub fn decode_value_to_utf8(&self, fallback_charset: &'static Encoding) -> String {
        let value = escape_8bit_in_encoded_words(self.value.trim_ascii_end());
        decode_utf8_or(&value, fallback_charset).into_owned() + "\r\n"
    }

    /// Parses the value as `type/subtype; name=value`, in which only the type is required.
    pub fn parse_parameterized_value(&self) -> Option<ParameterizedValue<'a>> {
        ParameterizedValue::from_bytes(self.value)
    }
}

/// A header and its body. The header ends at the first line that is not a field, even if that line
/// is not blank.
#[derive(Debug)]
pub struct MimeEntity<'a> {
    pub fields: Vec<HeaderField<'a>>,
    /// The raw bytes of all fields.
    pub header: &'a [u8],
    /// The CRLF that separates the header from the body. Empty if it is missing.
    pub blank_line: &'a [u8],
    pub body: &'a [u8],
}

impl<'a> MimeEntity<'a> {
    pub fn from_bytes(bytes: &'a [u8]) -> Self {
        let mut parsed_fields = Vec::with_capacity(INITIAL_FIELD_CAPACITY);
        parsed_fields.extend(parse_fields(bytes));
        let header_len = parsed_fields.iter().map(|field| field.raw.len()).sum();
        let (header, rest) = bytes.split_at_checked(header_len).unwrap_or_default();
        let (blank_line, body) = rest
            .strip_prefix(CRLF)
            .map_or((&[][..], rest), |body| (CRLF, body));
        MimeEntity {
            fields: parsed_fields,
            header,
            blank_line,
            body,
        }
    }

    pub fn find_field(&self, name: &str) -> Option<&HeaderField<'a>> {
        self.fields.iter().find(|field| field.has_name(name))
    }

    /// Returns the charset for header text that is not UTF-8: the body's charset if it is
    /// ASCII-compatible and not UTF-8, otherwise Windows-1252.
    pub fn get_fallback_charset(&self) -> &'static Encoding {
        let content_type = self
            .find_field("Content-Type")
            .and_then(HeaderField::parse_parameterized_value);
        content_type
            .and_then(|content_type| {
                Encoding::for_label(content_type.get_parameter("charset")?.as_bytes())
            })
            .filter(|charset| charset.is_ascii_compatible() && *charset != UTF_8)
            .unwrap_or(WINDOWS_1252)
    }

    /// Returns the first token of the value of the field `name` in lowercase, without comments or
    /// parameters.
    pub fn get_field_keyword(&self, name: &str) -> Option<String> {
        Some(
            self.find_field(name)?
                .parse_parameterized_value()?
                .get_type()
                .into(),
        )
    }
}

/// Returns an iterator over the header fields at the start of `rest`.
pub fn parse_fields(mut rest: &[u8]) -> impl Iterator<Item = HeaderField<'_>> {
    iter::from_fn(move || {
        let field = HeaderField::parse_first_field(rest)?;
        rest = rest.get(field.raw.len()..)?;
        Some(field)
    })
}

/// Appends the field `name` to `output`. mail-builder encodes and folds `value`.
pub fn write_field(name: &[u8], value: &impl Header, output: &mut Vec<u8>) {
    output.extend_from_slice(name);
    output.extend_from_slice(b": ");
    value.write_header(output, name.len() + 2);
}

/// Returns an iterator over the lines of `rest`, including their line endings.
pub fn split_lines(mut rest: &[u8]) -> impl Iterator<Item = &[u8]> {
    iter::from_fn(move || {
        let line_len = memchr(b'\n', rest).map_or(rest.len(), |newline_index| newline_index + 1);
        rest.split_off(..line_len).filter(|line| !line.is_empty())
    })
}

/// Splits `line` into its text and its CRLF. The second slice is empty if there is no CRLF.
pub fn split_line_end(line: &[u8]) -> (&[u8], &[u8]) {
    line.strip_suffix(CRLF)
        .map_or((line, &[]), |text| (text, CRLF))
}

pub fn has_long_line(bytes: &[u8]) -> bool {
    split_lines(bytes).any(|line| split_line_end(line).0.len() > MAX_LINE_LEN)
}

pub fn is_linear_whitespace(byte: &u8) -> bool {
    matches!(byte, b' ' | b'\t')
}

/// Returns at most `max_chars` characters of the trimmed `text`, with control characters, line
/// separators and bidirectional controls replaced by spaces.
pub fn sanitize_line(text: &str, max_chars: usize) -> String {
    let is_unsafe =
        |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    truncate_and_replace(text, max_chars, is_unsafe)
}

/// Like [`sanitize_line`], but for text that recipients read: it replaces only control characters,
/// because right-to-left text needs its bidirectional controls. The result is trimmed.
pub fn sanitize_field_value(text: &str, max_chars: usize) -> String {
    truncate_and_replace(text, max_chars, char::is_control)
        .trim()
        .into()
}

/// Returns at most `max_chars` characters of the trimmed `text`, with a space for each character
/// that satisfies `is_unsafe`.
fn truncate_and_replace(text: &str, max_chars: usize, is_unsafe: impl Fn(char) -> bool) -> String {
    text.trim()
        .chars()
        .take(max_chars)
        .map(|c| if is_unsafe(c) { ' ' } else { c })
        .collect()
}

/// Decodes `bytes` as UTF-8 (RFC 6532 §3.2). Invalid UTF-8 is decoded as Windows-1252, which is
/// lossless.
pub fn decode_header_bytes(bytes: &[u8]) -> Cow<'_, str> {
    decode_utf8_or(bytes, WINDOWS_1252)
}

/// Decodes `bytes` as UTF-8 if they are valid UTF-8, and otherwise with `fallback_charset`.
fn decode_utf8_or<'a>(bytes: &'a [u8], fallback_charset: &'static Encoding) -> Cow<'a, str> {
    str::from_utf8(bytes).map_or_else(
        |_| fallback_charset.decode_without_bom_handling(bytes).0,
        Cow::Borrowed,
    )
}

/// Escapes the 8-bit bytes that a nonconforming encoder left in `=?charset?Q?text?=` (RFC 2047
/// §4.2).
fn escape_8bit_in_encoded_words(mut rest: &[u8]) -> Vec<u8> {
    let mut output = Vec::with_capacity(rest.len());
    while let Some((&byte, after)) = rest.split_first() {
        let Some((word, after_word)) = split_q_encoded_word(rest) else {
            output.push(byte);
            rest = after;
            continue;
        };
        for &byte in word {
            if byte.is_ascii() {
                output.push(byte);
            } else {
                output.extend(format!("={byte:02X}").bytes());
            }
        }
        rest = after_word;
    }
    output
}

fn split_q_encoded_word(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let mut parts = bytes.strip_prefix(b"=?")?.splitn(4, |&byte| byte == b'?');
    let [charset, encoding, _text, after] = [(); 4].map(|()| parts.next());
    let after = after?.strip_prefix(b"=")?;
    (charset?.is_ascii() && encoding?.eq_ignore_ascii_case(b"Q"))
        .then(|| bytes.split_at(bytes.len() - after.len()))
}
