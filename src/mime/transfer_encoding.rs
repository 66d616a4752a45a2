//! Encodes the body of a MIME part as short 7-bit lines that decode to the same content. No new
//! line starts with a hyphen, so none can be mistaken for a MIME boundary.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::field::{CRLF, MimeEntity, is_linear_whitespace, split_line_end, split_lines};

pub const TRANSFER_ENCODING_FIELD: &str = "Content-Transfer-Encoding";
/// Maximum length of an encoded line (RFC 2045 §6.7 and §6.8).
const MAX_ENCODED_LINE_LEN: usize = 76;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransferEncoding {
    /// `7bit`, `8bit` or `binary`: the body is not encoded.
    Identity,
    QuotedPrintable,
    Base64,
}

impl TransferEncoding {
    /// Parses a `Content-Transfer-Encoding` value (RFC 2045 §6.1), tolerating misspellings. Returns
    /// `None` if `name` is an unsupported encoding.
    ///
    /// Clients write `8-bit`, `utf-8` or `none` for an unencoded body. Therefore only private names
    /// such as `x-own`, uuencode and `BinHex` are unsupported, and any other unknown name is
    /// `Identity`.
    pub fn from_name(name: &str) -> Option<Self> {
        let normalized_name = name
            .to_ascii_lowercase()
            .replace(|c: char| !c.is_ascii_alphanumeric(), "");
        let has_prefix = |prefix| normalized_name.starts_with(prefix);
        if has_prefix("base64") {
            Some(TransferEncoding::Base64)
        } else if has_prefix("quot") {
            Some(TransferEncoding::QuotedPrintable)
        } else if has_prefix("x") || has_prefix("uu") || normalized_name.contains("binhex") {
            None
        } else {
            Some(TransferEncoding::Identity)
        }
    }

    /// Returns the encoding that `entity` declares, `Identity` if it declares none, or `None` if it
    /// is unsupported.
    pub fn from_entity(entity: &MimeEntity) -> Option<Self> {
        let name = entity.get_field_keyword(TRANSFER_ENCODING_FIELD);
        name.map_or(Some(TransferEncoding::Identity), |name| {
            TransferEncoding::from_name(&name)
        })
    }
}

pub fn write_base64(content: &[u8], output: &mut Vec<u8>) {
    let mut line = String::with_capacity(MAX_ENCODED_LINE_LEN);
    for chunk in content.chunks(MAX_ENCODED_LINE_LEN / 4 * 3) {
        line.clear();
        BASE64_STANDARD.encode_string(chunk, &mut line);
        output.extend_from_slice(line.as_bytes());
        output.extend_from_slice(CRLF);
    }
}

/// Rewraps a base64 `body` to the maximum line length. Bytes outside the base64 alphabet are
/// removed, because decoders ignore them (RFC 2045 §6.8).
pub fn rewrap_base64(body: &[u8], output: &mut Vec<u8>) {
    for line in split_lines(body) {
        let symbols = line
            .iter()
            .filter(|byte| byte.is_ascii_alphanumeric() || b"+/=".contains(byte));
        for (index, &symbol) in symbols.enumerate() {
            if index > 0 && index % MAX_ENCODED_LINE_LEN == 0 {
                output.extend_from_slice(CRLF);
            }
            output.push(symbol);
        }
        output.extend_from_slice(split_line_end(line).1);
    }
}

/// Writes `body` as quoted-printable (RFC 2045 §6.7). If `current_encoding` is already
/// quoted-printable, only invalid bytes and long lines are repaired.
///
/// mail-parser cannot decode all malformed quoted-printable text, so existing escapes are copied
/// without decoding.
pub fn write_quoted_printable(
    body: &[u8],
    current_encoding: TransferEncoding,
    output: &mut Vec<u8>,
) {
    let is_encoded = current_encoding == TransferEncoding::QuotedPrintable;
    for line in split_lines(body) {
        let (text, line_end) = split_line_end(line);
        // Rule 3: trailing whitespace on an encoded line is padding.
        let mut rest = if is_encoded {
            text.trim_ascii_end()
        } else {
            text
        };
        let mut column = 0;
        while let Some((&byte, following)) = rest.split_first() {
            if column + "=XX=".len() > MAX_ENCODED_LINE_LEN && !(is_encoded && rest == b"=") {
                output.extend_from_slice(b"=\r\n");
                column = 0;
            }
            let (token_len, is_literal) = match (byte, following) {
                (b'=', [high, low, ..])
                    if is_encoded && high.is_ascii_hexdigit() && low.is_ascii_hexdigit() =>
                {
                    (3, true)
                }
                (b'=', _) => (1, is_encoded && following.is_empty()),
                (b'-', _) => (1, column > 0),
                _ => (
                    1,
                    byte.is_ascii_graphic()
                        || (is_linear_whitespace(&byte) && !following.is_empty()),
                ),
            };
            let token = rest.split_off(..token_len).unwrap_or_default();
            let escape = [
                b'=',
                encode_hex_digit(byte >> 4),
                encode_hex_digit(byte & 0xf),
            ];
            let encoded = if is_literal { token } else { &escape };
            output.extend_from_slice(encoded);
            column += encoded.len();
        }
        output.extend_from_slice(line_end);
    }
}

fn encode_hex_digit(nibble: u8) -> u8 {
    if nibble < 10 {
        b'0' + nibble
    } else {
        b'A' + nibble - 10
    }
}
