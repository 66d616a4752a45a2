//! Detects the charset of a body, and computes the MIME fields that a mail client needs to display
//! it correctly.

use super::field::{HeaderField, MimeEntity};
use super::transfer_encoding::{TRANSFER_ENCODING_FIELD, TransferEncoding};

/// The narrowest charset in which a byte sequence is valid. The variants are ordered from narrowest
/// to widest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Charset {
    #[default]
    Ascii,
    Utf8,
    Other,
}

impl Charset {
    pub fn from_bytes(bytes: &[u8]) -> Charset {
        match bytes.is_ascii() {
            true => Charset::Ascii,
            false if str::from_utf8(bytes).is_ok() => Charset::Utf8,
            false => Charset::Other,
        }
    }

    /// Returns the `Content-Type` for text that has none. Windows-1252 is a heuristic default, but
    /// decodes every byte.
    pub fn get_plain_text_content_type(self) -> &'static str {
        match self {
            Charset::Ascii | Charset::Utf8 => "text/plain; charset=utf-8",
            Charset::Other => "text/plain; charset=windows-1252",
        }
    }
}

/// Detects the [`Charset`] of content incrementally.
#[derive(Default)]
pub struct CharsetDetector {
    detected: Charset,
    /// The incomplete UTF-8 sequence at the end of the previous chunk.
    partial_character: Vec<u8>,
}

impl CharsetDetector {
    pub fn scan_chunk(&mut self, mut bytes: &[u8]) {
        while !self.partial_character.is_empty()
            && let Some(&byte) = bytes.split_off_first()
        {
            let mut character = std::mem::take(&mut self.partial_character);
            character.push(byte);
            self.validate_utf8(&character);
        }
        if self.detected != Charset::Other && !bytes.is_ascii() {
            self.validate_utf8(bytes);
        }
    }

    pub fn get_charset(&self) -> Charset {
        if self.partial_character.is_empty() {
            self.detected
        } else {
            Charset::Other
        }
    }

    fn validate_utf8(&mut self, bytes: &[u8]) {
        self.detected = Charset::Utf8;
        match str::from_utf8(bytes) {
            Ok(_) => {}
            Err(error) if error.error_len().is_some() => self.detected = Charset::Other,
            Err(error) => self.partial_character = bytes[error.valid_up_to()..].into(),
        }
    }
}

/// Returns the names and values of the MIME fields that `entity` needs for a body in
/// `body_charset`. Each replaces any existing field of the same name.
pub fn compute_content_fields(
    entity: &MimeEntity,
    body_charset: Charset,
) -> Vec<(&'static str, String)> {
    let mut fields = Vec::new();
    let declared_name = entity.get_field_keyword(TRANSFER_ENCODING_FIELD);
    let encoding = TransferEncoding::from_entity(entity);
    let is_8bit = body_charset != Charset::Ascii && encoding == Some(TransferEncoding::Identity);
    if is_8bit && entity.find_field("MIME-Version").is_none() {
        fields.push(("MIME-Version", "1.0".into()));
    }
    if is_8bit && let Some(content_type) = correct_content_type(entity, body_charset) {
        fields.push(("Content-Type", content_type));
    }
    let (canonical_name, is_acceptable) = match (encoding, declared_name.as_deref()) {
        (Some(TransferEncoding::Identity), Some("8bit" | "binary")) | (None, _) => return fields,
        (Some(TransferEncoding::Identity), _) if is_8bit => ("8bit", false),
        (Some(TransferEncoding::Identity), declared_name) => {
            ("7bit", matches!(declared_name, None | Some("7bit")))
        }
        (Some(TransferEncoding::Base64), declared_name) => {
            ("base64", declared_name == Some("base64"))
        }
        (Some(TransferEncoding::QuotedPrintable), declared_name) => (
            "quoted-printable",
            declared_name == Some("quoted-printable"),
        ),
    };
    if !is_acceptable {
        fields.push((TRANSFER_ENCODING_FIELD, canonical_name.into()));
    }
    fields
}

/// Returns a `Content-Type` for an 8-bit body if `entity` has none, or if it declares or implies
/// ASCII for UTF-8 text. Otherwise returns `None`.
fn correct_content_type(entity: &MimeEntity, body_charset: Charset) -> Option<String> {
    let Some(content_type) = entity
        .find_field("Content-Type")
        .and_then(HeaderField::parse_parameterized_value)
    else {
        return Some(body_charset.get_plain_text_content_type().into());
    };
    // cron uses `ANSI_X3.4-1968` for ASCII in the C locale.
    let is_ascii_charset = |name: &str| {
        let names = ["us-ascii", "ascii", "ANSI_X3.4-1968"];
        names
            .iter()
            .any(|ascii_name| name.eq_ignore_ascii_case(ascii_name))
    };
    // Other subtypes, such as text/calendar, default to UTF-8.
    let defaults_to_ascii = matches!(content_type.get_subtype(), None | Some("plain" | "html"));
    let is_mislabelled = body_charset == Charset::Utf8
        && content_type.get_type() == "text"
        && content_type
            .get_parameter("charset")
            .map_or(defaults_to_ascii, is_ascii_charset);
    if !is_mislabelled {
        return None;
    }
    let mut value = format!(
        "text/{}; charset=utf-8",
        content_type.get_subtype().unwrap_or("plain")
    );
    for (name, text) in content_type
        .iter_parameters()
        .filter(|(name, _)| *name != "charset")
    {
        let text = text.replace(|c: char| c.is_control() || "\\\"".contains(c), "");
        value += &format!(";\r\n\t{name}=\"{text}\"");
    }
    // Keep the original field if a parameter would need encoding or folding.
    (value.is_ascii() && value.len() < super::limits::MAX_LINE_LEN / 2).then_some(value)
}
