//! Downgrades a message to the SMTP extensions of an upstream, changing only the fields and parts
//! that violate its limits.
//!
//! The decoded content is preserved, and the output is deterministic. Each nesting level takes a
//! few passes, and the output is emitted in chunks.

use super::buffer::allocate_message_buffer;
use super::content_fields::Charset;
use super::error::MessageError;
use super::field::{
    CRLF, HeaderField, MimeEntity, has_long_line, parse_fields, split_line_end, split_lines,
};
use super::field_repair;
use super::limits::{MAX_HEADER_SIZE, MAX_LINE_LEN, MAX_MIME_DEPTH};
use super::transfer_encoding::{
    TRANSFER_ENCODING_FIELD, TransferEncoding, rewrap_base64, write_base64, write_quoted_printable,
};

/// Approximate size of an output chunk in bytes. It is a multiple of 57, so a chunk encodes to
/// complete base64 lines.
const CHUNK_SIZE: usize = 57 << 10;

/// The SMTP extensions that an upstream supports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SmtpExtensions {
    /// 8BITMIME (RFC 6152).
    pub has_8bitmime: bool,
    /// SMTPUTF8 (RFC 6531).
    pub has_smtputf8: bool,
}

impl SmtpExtensions {
    /// All extensions. With these, [`downgrade_message`] only shortens long lines.
    pub const ALL: SmtpExtensions = SmtpExtensions {
        has_8bitmime: true,
        has_smtputf8: true,
    };
}

/// Converts the content of `message` that requires an extension missing from `extensions`. Also
/// folds the fields and re-encodes the parts that have a line over [`MAX_LINE_LEN`] bytes.
pub fn downgrade_message(
    message: &[u8],
    extensions: SmtpExtensions,
) -> Result<Vec<u8>, MessageError> {
    let mut output = allocate_message_buffer(message.len() + message.len() / 16);
    downgrade_message_in_chunks(message, extensions, &mut |chunk| {
        output.extend_from_slice(chunk);
    })?;
    Ok(output)
}

/// Like [`downgrade_message`], but passes the output to `on_chunk` without accumulating it. After
/// an error, the caller must discard the chunks that it has received.
pub fn downgrade_message_in_chunks(
    message: &[u8],
    extensions: SmtpExtensions,
    on_chunk: &mut dyn FnMut(&[u8]),
) -> Result<(), MessageError> {
    let mut output = ChunkWriter {
        // Each line is encoded as a unit, and one line may be the entire message.
        pending: allocate_message_buffer(message.len()),
        on_chunk,
    };
    Downgrader {
        extensions,
        depth: 0,
    }
    .downgrade_entity(message, EntityPosition::Message, &mut output)?;
    output.flush_chunk();
    Ok(())
}

/// Coalesces small writes into chunks of about [`CHUNK_SIZE`] bytes.
struct ChunkWriter<'a> {
    pending: Vec<u8>,
    on_chunk: &'a mut dyn FnMut(&[u8]),
}

impl ChunkWriter<'_> {
    fn write_bytes(&mut self, bytes: &[u8]) {
        for chunk in bytes.chunks(CHUNK_SIZE) {
            self.get_buffer().extend_from_slice(chunk);
        }
    }

    /// Returns the buffer for appending a small amount of data, after flushing it if it holds a
    /// full chunk.
    fn get_buffer(&mut self) -> &mut Vec<u8> {
        if self.pending.len() >= CHUNK_SIZE {
            self.flush_chunk();
        }
        &mut self.pending
    }

    fn flush_chunk(&mut self) {
        (self.on_chunk)(&self.pending);
        self.pending.clear();
    }
}

/// The position of an entity in the MIME tree, which determines its default content type and
/// required fields.
#[derive(Clone, Copy, PartialEq)]
enum EntityPosition {
    Message,
    Part,
    /// A part of a `multipart/digest`, whose default type is `message/rfc822` (RFC 2046 §5.1.5).
    DigestPart,
}

#[derive(Clone, Copy)]
struct Downgrader {
    extensions: SmtpExtensions,
    depth: usize,
}

impl Downgrader {
    fn can_send_unchanged(self, body: &[u8]) -> bool {
        (self.extensions.has_8bitmime || body.is_ascii()) && !has_long_line(body)
    }

    /// Returns the downgrader for nested entities. Their headers are body content to SMTP, so UTF-8
    /// in them requires 8BITMIME in addition to `allows_utf8_header`.
    fn enter_nested_level(self, allows_utf8_header: bool) -> Self {
        Downgrader {
            extensions: SmtpExtensions {
                has_smtputf8: allows_utf8_header && self.extensions.has_8bitmime,
                ..self.extensions
            },
            depth: self.depth + 1,
        }
    }

    fn downgrade_entity(
        self,
        bytes: &[u8],
        position: EntityPosition,
        output: &mut ChunkWriter,
    ) -> Result<(), MessageError> {
        if self.can_send_unchanged(bytes) && (self.extensions.has_smtputf8 || bytes.is_ascii()) {
            output.write_bytes(bytes);
            return Ok(());
        }
        if self.depth > MAX_MIME_DEPTH {
            return Err(MessageError::NestingTooDeep);
        }
        // This is the only limit on the header size of a part. The factor of 2 allows for the
        // fields that the relay adds.
        if parse_fields(bytes)
            .map(|field| field.raw.len())
            .sum::<usize>()
            > 2 * MAX_HEADER_SIZE
        {
            return Err(MessageError::HeaderTooLarge);
        }
        let entity = MimeEntity::from_bytes(bytes);
        let content_type = entity
            .find_field("Content-Type")
            .and_then(HeaderField::parse_parameterized_value);
        let media_type = match &content_type {
            Some(content_type) => (
                content_type.get_type(),
                content_type.get_subtype().unwrap_or_default(),
            ),
            None if position == EntityPosition::DigestPart => ("message", "rfc822"),
            None => ("text", "plain"),
        };
        let boundary = content_type
            .as_ref()
            .and_then(|content_type| content_type.get_parameter("boundary"))
            .filter(|boundary| {
                media_type.0 == "multipart"
                    && split_lines(entity.body)
                        .any(|line| parse_boundary_delimiter(line, boundary).is_some())
            });
        let encoding = TransferEncoding::from_entity(&entity);

        if let Some(boundary) = boundary {
            self.write_container_header(&entity, output)?;
            let position = if media_type.1 == "digest" {
                EntityPosition::DigestPart
            } else {
                EntityPosition::Part
            };
            self.enter_nested_level(self.extensions.has_smtputf8)
                .downgrade_multipart_body(entity.body, boundary, position, output)
        } else if self.can_send_unchanged(entity.body) {
            self.write_header(&entity, output)?;
            output.write_bytes(entity.body);
            Ok(())
        } else if media_type == ("message", "rfc822")
            && encoding == Some(TransferEncoding::Identity)
        {
            self.write_container_header(&entity, output)?;
            self.enter_nested_level(true).downgrade_entity(
                entity.body,
                EntityPosition::Message,
                output,
            )
        } else {
            // Always write the blank line, because without it the encoded body could parse as
            // header fields.
            self.reencode_leaf_entity(
                &MimeEntity {
                    blank_line: CRLF,
                    ..entity
                },
                media_type,
                encoding,
                position,
                output,
            )
        }
    }

    /// Re-encodes the body of a non-container `entity` that cannot be sent unchanged.
    fn reencode_leaf_entity(
        self,
        entity: &MimeEntity,
        media_type: (&str, &str),
        encoding: Option<TransferEncoding>,
        position: EntityPosition,
        output: &mut ChunkWriter,
    ) -> Result<(), MessageError> {
        let body = entity.body;
        // RFC 2046 §5.2 forbids encoding a `message/*` type. RFC 6532 §3.7 allows it for
        // `message/global*`.
        let can_encode = media_type.0 != "message" || media_type.1.starts_with("global");
        match encoding {
            Some(TransferEncoding::Base64) => {
                self.write_header(entity, output)?;
                split_lines(body).for_each(|line| rewrap_base64(line, output.get_buffer()));
            }
            Some(TransferEncoding::QuotedPrintable) => {
                self.write_header(entity, output)?;
                write_quoted_printable_lines(body, TransferEncoding::QuotedPrintable, output);
            }
            // Quoted-printable is larger than base64 if more than one byte in six needs an escape.
            Some(TransferEncoding::Identity)
                if media_type.0 == "text" && count_8bit_bytes(body) <= body.len() / 6 =>
            {
                self.write_header_with_encoding(entity, "quoted-printable", position, output)?;
                write_quoted_printable_lines(body, TransferEncoding::Identity, output);
            }
            Some(TransferEncoding::Identity) if can_encode => {
                self.write_header_with_encoding(entity, "base64", position, output)?;
                body.chunks(CHUNK_SIZE)
                    .for_each(|chunk| write_base64(chunk, output.get_buffer()));
            }
            _ if has_long_line(body) => return Err(MessageError::LineTooLong),
            _ => return Err(MessageError::Needs8BitMime),
        }
        Ok(())
    }

    /// Downgrades each section between the delimiters of the multipart `body` (RFC 2046 §5.1.1).
    fn downgrade_multipart_body(
        self,
        body: &[u8],
        boundary: &str,
        position: EntityPosition,
        output: &mut ChunkWriter,
    ) -> Result<(), MessageError> {
        let mut rest = body;
        let mut section_len = 0;
        let mut is_in_part = false;
        for line in split_lines(body) {
            let Some(delimiter) = parse_boundary_delimiter(line, boundary) else {
                section_len += line.len();
                continue;
            };
            // The CRLF before a delimiter is not part of the content.
            let (content, line_end) = split_line_end(rest.get(..section_len).unwrap_or_default());
            self.downgrade_section(content, is_in_part.then_some(position), output)?;
            output.write_bytes(line_end);
            if !self.can_send_unchanged(line) {
                return Err(if has_long_line(line) {
                    MessageError::LineTooLong
                } else {
                    MessageError::Needs8BitMime
                });
            }
            output.write_bytes(line);
            rest = rest.get(section_len + line.len()..).unwrap_or_default();
            (section_len, is_in_part) = (0, delimiter == BoundaryDelimiter::Next);
            if !is_in_part {
                break;
            }
        }
        self.downgrade_section(rest, is_in_part.then_some(position), output)
    }

    /// Downgrades a part, or a preamble or epilogue if `position` is `None`. Those have no transfer
    /// encoding and are never displayed, so long lines are split and unsupported 8-bit bytes become
    /// `?`.
    fn downgrade_section(
        self,
        bytes: &[u8],
        position: Option<EntityPosition>,
        output: &mut ChunkWriter,
    ) -> Result<(), MessageError> {
        if let Some(position) = position {
            return self.downgrade_entity(bytes, position, output);
        }
        for (text, line_end) in split_lines(bytes).map(split_line_end) {
            let width = if text.len() > MAX_LINE_LEN {
                MAX_LINE_LEN / 2
            } else {
                MAX_LINE_LEN
            };
            for (index, chunk) in text.chunks(width).enumerate() {
                if index > 0 {
                    // The leading space prevents the new line from matching a boundary delimiter.
                    output.write_bytes(b"\r\n ");
                }
                output.get_buffer().extend(chunk.iter().map(|&byte| {
                    if byte.is_ascii() || self.extensions.has_8bitmime {
                        byte
                    } else {
                        b'?'
                    }
                }));
            }
            output.write_bytes(line_end);
        }
        Ok(())
    }

    fn write_header(
        self,
        entity: &MimeEntity,
        output: &mut ChunkWriter,
    ) -> Result<(), MessageError> {
        self.write_fields(entity, |_| true, output)?;
        output.write_bytes(entity.blank_line);
        Ok(())
    }

    /// Writes the header of a container. Its transfer encoding describes its contents (RFC 2045
    /// §6.4), so it becomes `7bit` if the upstream lacks 8BITMIME.
    fn write_container_header(
        self,
        entity: &MimeEntity,
        output: &mut ChunkWriter,
    ) -> Result<(), MessageError> {
        if self.extensions.has_8bitmime || entity.find_field(TRANSFER_ENCODING_FIELD).is_none() {
            return self.write_header(entity, output);
        }
        self.write_header_with_encoding(entity, "7bit", EntityPosition::Part, output)
    }

    /// Writes the header with `encoding_name` as its transfer encoding. Adds `MIME-Version` and
    /// `Content-Type` where a mail client needs them to decode the body.
    fn write_header_with_encoding(
        self,
        entity: &MimeEntity,
        encoding_name: &str,
        position: EntityPosition,
        output: &mut ChunkWriter,
    ) -> Result<(), MessageError> {
        self.write_fields(
            entity,
            |field| !field.has_name(TRANSFER_ENCODING_FIELD),
            output,
        )?;
        if position == EntityPosition::Message && entity.find_field("MIME-Version").is_none() {
            output.write_bytes(b"MIME-Version: 1.0\r\n");
        }
        if encoding_name != "7bit" && entity.find_field("Content-Type").is_none() {
            let content_type = Charset::from_bytes(entity.body).get_plain_text_content_type();
            output.write_bytes(format!("Content-Type: {content_type}\r\n").as_bytes());
        }
        output.write_bytes(format!("{TRANSFER_ENCODING_FIELD}: {encoding_name}\r\n").as_bytes());
        output.write_bytes(CRLF);
        Ok(())
    }

    /// Downgrades and writes the fields of `entity` for which `should_include` returns true.
    fn write_fields(
        self,
        entity: &MimeEntity,
        should_include: fn(&&HeaderField) -> bool,
        output: &mut ChunkWriter,
    ) -> Result<(), MessageError> {
        let fallback_charset = entity.get_fallback_charset();
        for field in entity.fields.iter().filter(should_include) {
            if !self.extensions.has_smtputf8 && !field.raw.is_ascii() {
                output.write_bytes(&field_repair::convert_field_to_ascii(
                    field,
                    fallback_charset,
                )?);
            } else if has_long_line(field.raw) {
                output.write_bytes(&field_repair::shorten_field_lines(field, fallback_charset)?);
            } else {
                output.write_bytes(field.raw);
            }
        }
        Ok(())
    }
}

fn write_quoted_printable_lines(
    body: &[u8],
    current_encoding: TransferEncoding,
    output: &mut ChunkWriter,
) {
    split_lines(body)
        .for_each(|line| write_quoted_printable(line, current_encoding, output.get_buffer()));
}

/// A multipart delimiter line: `--boundary` starts the next part, and `--boundary--` follows the
/// last part.
#[derive(PartialEq)]
pub enum BoundaryDelimiter {
    Next,
    Close,
}

/// Returns the kind of delimiter that `line` is for `boundary`, or `None` if it is not a delimiter.
pub fn parse_boundary_delimiter(line: &[u8], boundary: &str) -> Option<BoundaryDelimiter> {
    match line
        .strip_prefix(b"--")?
        .strip_prefix(boundary.as_bytes())?
        .trim_ascii_end()
    {
        b"" => Some(BoundaryDelimiter::Next),
        b"--" => Some(BoundaryDelimiter::Close),
        _ => None,
    }
}

fn count_8bit_bytes(bytes: &[u8]) -> usize {
    bytes.iter().filter(|byte| !byte.is_ascii()).count()
}
