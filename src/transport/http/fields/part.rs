//! Parses one MIME part: its media type, child parts and decoded content.
//!
//! The message tree of `mail-parser` is not used, because it transcodes text attachments and has no
//! size limit.

use std::borrow::Cow;

use mail_parser::{Charset, Encoding};

use super::error::ConversionError;
use crate::mime::{
    BoundaryDelimiter, HeaderField, MAX_HEADER_SIZE, MimeEntity, ParameterizedValue,
    TransferEncoding, decode_header_bytes, parse_boundary_delimiter, parse_fields, split_line_end,
    split_lines,
};

pub const MAX_PARTS: usize = 200;

pub struct MimePart<'a> {
    pub entity: MimeEntity<'a>,
    /// The lowercase media type, such as `text/plain`.
    pub media_type: String,
    content_type: Option<ParameterizedValue<'a>>,
    disposition: Option<ParameterizedValue<'a>>,
}

impl<'a> MimePart<'a> {
    pub fn from_bytes(
        bytes: &'a [u8],
        default_type: &str,
    ) -> Result<MimePart<'a>, ConversionError> {
        if parse_fields(bytes)
            .map(|field| field.raw.len())
            .sum::<usize>()
            > 2 * MAX_HEADER_SIZE
        {
            return Err(ConversionError::Unsupported(
                "a part with an oversized header",
            ));
        }
        let entity = MimeEntity::from_bytes(bytes);
        let parse_parameters = |name| {
            entity
                .find_field(name)
                .and_then(HeaderField::parse_parameterized_value)
        };
        let content_type = parse_parameters("Content-Type");
        let disposition = parse_parameters("Content-Disposition");
        let declared_type = content_type
            .as_ref()
            .and_then(|media| Some(format!("{}/{}", media.get_type(), media.get_subtype()?)));
        Ok(MimePart {
            media_type: declared_type.unwrap_or(default_type.into()).to_lowercase(),
            entity,
            content_type,
            disposition,
        })
    }

    pub fn get_parameter(&self, name: &str) -> Option<&str> {
        self.content_type.as_ref()?.get_parameter(name)
    }

    pub fn get_filename(&self) -> Option<&str> {
        let disposition_filename = self
            .disposition
            .as_ref()
            .and_then(|disposition| disposition.get_parameter("filename"));
        disposition_filename.or(self.get_parameter("name"))
    }

    pub fn is_attachment(&self) -> bool {
        self.disposition
            .as_ref()
            .is_some_and(|disposition| disposition.get_type() == "attachment")
    }

    /// Returns the Content-ID without its angle brackets.
    pub fn get_content_id(&self) -> Option<String> {
        Some(
            decode_header_bytes(self.entity.find_field("Content-ID")?.value)
                .trim()
                .trim_matches(['<', '>'])
                .into(),
        )
    }

    /// Splits the body of a multipart into its child parts (RFC 2046 §5.1.1).
    pub fn split_parts(&self) -> Result<Vec<&'a [u8]>, ConversionError> {
        let boundary = self
            .get_parameter("boundary")
            .ok_or(ConversionError::Undecodable)?;
        let body = self.entity.body;
        let mut parts = Vec::new();
        let mut start = None;
        let mut offset = 0;
        for line in split_lines(body) {
            if let Some(delimiter) = parse_boundary_delimiter(line, boundary) {
                // The CRLF before a delimiter is not part of the content.
                parts.extend(start.map(|start| split_line_end(&body[start..offset]).0));
                start = (delimiter == BoundaryDelimiter::Next).then_some(offset + line.len());
                if start.is_none() || parts.len() > MAX_PARTS {
                    break;
                }
            }
            offset += line.len();
        }
        parts.extend(start.map(|start| &body[start..]));
        if parts.is_empty() {
            Err(ConversionError::Undecodable)
        } else {
            Ok(parts)
        }
    }

    pub fn decode_bytes(&self) -> Result<Cow<'a, [u8]>, ConversionError> {
        let body = self.entity.body;
        match TransferEncoding::from_entity(&self.entity) {
            Some(TransferEncoding::Identity) => Ok(body.into()),
            Some(TransferEncoding::Base64) => match Encoding::Base64.decode_checked(body) {
                (decoded, false) => Ok(decoded),
                (_, true) => Err(ConversionError::Undecodable),
            },
            // A `=` that starts no valid escape is kept, as mail clients display it.
            Some(TransferEncoding::QuotedPrintable) => Ok(Encoding::QuotedPrintable.decode(body)),
            None => Err(ConversionError::Undecodable),
        }
    }

    pub fn decode_text(&self) -> Result<String, ConversionError> {
        let bytes = self.decode_bytes()?;
        let charset = self
            .get_parameter("charset")
            .unwrap_or_default()
            .to_lowercase();
        Ok(match (&*charset, Charset::from_label(charset.as_bytes())) {
            // Content with an ASCII charset or no charset is often UTF-8.
            ("us-ascii" | "ascii", _) | (_, None) => decode_header_bytes(&bytes).into(),
            (_, Some(charset)) => charset.decode(&bytes).into(),
        })
    }
}
