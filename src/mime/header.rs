//! Parses the header at the start of a message, and extracts the values that the relay needs
//! without reading the whole body.

use std::collections::HashSet;

use jiff::Timestamp;

use super::address::MAX_ADDRESS_LEN;
use super::address_list::parse_address_list;
use super::content_fields::Charset;
use super::control_headers::{ControlHeaders, is_control_header};
use super::error::MessageError;
use super::field::{
    CRLF, HeaderField, MimeEntity, decode_header_bytes, sanitize_line, split_lines,
};
use super::field_repair::add_message_id_brackets;
use super::limits::{MAX_HEADER_SIZE, MAX_HOPS, MAX_LINE_LEN};
use super::mailbox::MailboxList;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
const MAX_SUBJECT_CHARS: usize = 200;
const MAX_MESSAGE_ID_CHARS: usize = 250;

/// The parsed header of a message, borrowed from its content.
#[derive(Debug)]
pub struct MessageHeader<'a> {
    pub(super) entity: MimeEntity<'a>,
    /// The fields and the blank line, including any skipped byte order mark or mbox separator.
    pub(super) raw: &'a [u8],
    /// Body lines that `raw` includes because a private field follows them.
    consumed_body_lines: Vec<&'a [u8]>,
}

impl<'a> MessageHeader<'a> {
    /// The maximum number of bytes that [`MessageHeader::parse_client_header`] examines.
    pub const PARSE_WINDOW_SIZE: usize = MAX_HEADER_SIZE + CRLF.len();

    /// Parses the header of a client's message, and enforces the size and hop limits. `content`
    /// must extend through the first blank line, or have at least
    /// [`MessageHeader::PARSE_WINDOW_SIZE`] bytes.
    ///
    /// The first line that is not a header field starts the body, so text without a header is
    /// entirely body.
    pub fn parse_client_header(content: &'a [u8]) -> Result<Self, MessageError> {
        let window = content.get(..Self::PARSE_WINDOW_SIZE);
        let content = window.unwrap_or(content);
        let header = Self::from_content(content, skip_preamble(content));
        let MimeEntity {
            fields,
            blank_line,
            body,
            ..
        } = &header.entity;
        // A short body at the end of the window may be the truncated name of another field.
        let may_be_truncated =
            window.is_some() && blank_line.is_empty() && body.len() < MAX_LINE_LEN;
        if may_be_truncated || header.get_fields_end_offset() > MAX_HEADER_SIZE {
            Err(MessageError::HeaderTooLarge)
        } else if fields
            .iter()
            .filter(|field| field.has_name("Received"))
            .count()
            > MAX_HOPS
        {
            Err(MessageError::MailLoop)
        } else {
            Ok(header.extract_misplaced_private_fields(content))
        }
    }

    /// Returns whether a `To` or `Cc` field is among the consumed body lines: after the non-field
    /// line that ended the header, and before a private field such as `Bcc`.
    pub fn has_misplaced_recipients(&self) -> bool {
        let mut misplaced_fields = self
            .consumed_body_lines
            .iter()
            .filter_map(|line| HeaderField::parse_first_field(line));
        misplaced_fields.any(|field| field.has_name("To") || field.has_name("Cc"))
    }

    /// Moves the private fields between the end of the header and the first blank line from the
    /// body to the header. A non-field line ends the header early, which would otherwise expose a
    /// following `Bcc` to all recipients.
    fn extract_misplaced_private_fields(mut self, content: &'a [u8]) -> Self {
        if !self.entity.blank_line.is_empty() {
            return self;
        }
        let mut rest = self.entity.body;
        let mut skipped_lines = Vec::new();
        while let Some(line) = split_lines(rest).next().filter(|line| *line != CRLF) {
            if let Some(field) = HeaderField::parse_first_field(rest).filter(is_private_field) {
                rest = &rest[field.raw.len()..];
                self.entity.fields.push(field);
                self.consumed_body_lines.append(&mut skipped_lines);
                self.entity.body = rest;
            } else {
                rest = &rest[line.len()..];
                skipped_lines.push(line);
            }
        }
        self.raw = &content[..content.len() - self.entity.body.len()];
        self
    }

    /// Returns the charset of the body lines within the [consumed](Self::get_consumed_len) bytes.
    pub fn detect_consumed_body_charset(&self) -> Charset {
        let charsets = self
            .consumed_body_lines
            .iter()
            .map(|line| Charset::from_bytes(line));
        charsets.max().unwrap_or_default()
    }

    /// Appends the part of `raw` that is not header fields to `output`: the blank line and the
    /// consumed body lines.
    pub(super) fn write_header_end(&self, output: &mut Vec<u8>) {
        // RFC 5322 §3.5: a message without a body needs no blank line, and none is added.
        let has_body = !self.entity.body.is_empty() || !self.consumed_body_lines.is_empty();
        let is_header_only = !self.entity.fields.is_empty() && !has_body;
        output.extend_from_slice(if is_header_only {
            self.entity.blank_line
        } else {
            CRLF
        });
        output.extend(self.consumed_body_lines.iter().copied().flatten());
    }

    /// Parses `content` that starts with a complete header from [`Self::add_submission_headers`].
    /// No limit is enforced, because the added fields may make an accepted message exceed one.
    pub fn parse_stored_header(content: &'a [u8]) -> Self {
        Self::from_content(content, content)
    }

    fn from_content(content: &'a [u8], after_preamble: &'a [u8]) -> Self {
        let entity = MimeEntity::from_bytes(after_preamble);
        MessageHeader {
            raw: content
                .get(..content.len() - entity.body.len())
                .unwrap_or_default(),
            entity,
            consumed_body_lines: Vec::new(),
        }
    }

    /// Returns the number of leading bytes that the output of `add_submission_headers`,
    /// `rewrite_addresses` or `replace_field` replaces. The rest of the message follows unchanged.
    pub fn get_consumed_len(&self) -> usize {
        self.raw.len()
    }

    /// Returns the length of `raw` without the blank line.
    fn get_fields_end_offset(&self) -> usize {
        self.raw.len() - self.entity.blank_line.len()
    }

    pub fn has_field(&self, name: &str) -> bool {
        self.entity.find_field(name).is_some()
    }

    /// Returns the first address in `From`, which may be an unqualified name.
    pub fn get_from_address(&self) -> Option<String> {
        let address = MailboxList::from_author_field(self.entity.find_field("From")?)
            .into_addresses()
            .next()?;
        Some(sanitize_line(&address, MAX_ADDRESS_LEN))
    }

    /// Returns every address in every non-blank `From` field, untruncated. A field without an
    /// address yields an empty string.
    pub fn list_authors(&self) -> Vec<String> {
        let mut authors = Vec::new();
        for field in self
            .entity
            .fields
            .iter()
            .filter(|field| field.has_name("From") && !is_blank_field(field))
        {
            let previous_len = authors.len();
            authors.extend(MailboxList::from_author_field(field).into_addresses());
            authors.resize(authors.len().max(previous_len + 1), String::new());
        }
        authors
    }

    /// Returns the decoded subject, truncated and sanitized for display.
    pub fn get_subject(&self) -> String {
        let Some(field) = self.entity.find_field("Subject") else {
            return String::new();
        };
        if field.value.is_ascii() {
            return sanitize_line(&field.decode_text(), MAX_SUBJECT_CHARS);
        }
        let value = field.decode_value_to_utf8(self.entity.get_fallback_charset());
        sanitize_line(
            &HeaderField {
                value: value.as_bytes(),
                ..*field
            }
            .decode_text(),
            MAX_SUBJECT_CHARS,
        )
    }

    /// Returns the `Message-ID` as `add_submission_headers` repairs it, truncated and sanitized for
    /// display.
    pub fn get_message_id(&self, hostname: &str) -> Option<String> {
        let field = self
            .entity
            .find_field("Message-ID")
            .filter(|candidate| !is_blank_field(candidate))?;
        let bracketed_field = add_message_id_brackets(field, hostname);
        let value = decode_header_bytes(bracketed_field.as_deref().unwrap_or(field.value));
        let after_bracket = value.split_once('<').map_or(&*value, |(_, rest)| rest);
        let id = sanitize_line(after_bracket.split('>').next()?, MAX_MESSAGE_ID_CHARS);
        (!id.is_empty()).then(|| format!("<{id}>"))
    }

    /// Parses the `X-Pacer-*` fields. Dates in them are converted to durations since `created_at`.
    pub fn parse_control_headers(
        &self,
        created_at: Timestamp,
    ) -> Result<ControlHeaders, MessageError> {
        ControlHeaders::from_fields(&self.entity.fields, created_at)
    }

    /// Returns whether the message has `List-Unsubscribe`, or a `Precedence` of `bulk` or `list`.
    pub fn is_bulk(&self) -> bool {
        self.has_field("List-Unsubscribe")
            || matches!(
                self.entity.get_field_keyword("Precedence").as_deref(),
                Some("bulk" | "list")
            )
    }

    /// Returns whether the message is a report (RFC 6522) or an automatic reply (RFC 3834 §5).
    /// `Auto-Submitted: auto-generated`, which cron sets, does not qualify.
    pub fn is_dsn(&self) -> bool {
        let content_type = self
            .entity
            .find_field("Content-Type")
            .and_then(HeaderField::parse_parameterized_value);
        content_type.is_some_and(|content_type| {
            content_type.get_type() == "multipart" && content_type.get_subtype() == Some("report")
        }) || self.entity.get_field_keyword("Auto-Submitted").as_deref() == Some("auto-replied")
    }

    /// Returns the deduplicated recipients for `sendmail -t`. If a `Resent-*` recipient field is
    /// present, only those fields are used (RFC 5322 §3.6.6).
    pub fn list_recipients(&self) -> Vec<String> {
        let resent_names = ["Resent-To", "Resent-Cc", "Resent-Bcc"];
        let names = if resent_names.iter().any(|name| self.has_field(name)) {
            resent_names
        } else {
            ["To", "Cc", "Bcc"]
        };
        let fields = self
            .entity
            .fields
            .iter()
            .filter(|field| field.has_any_name(&names));
        let mut seen = HashSet::new();
        let addresses =
            fields.flat_map(|field| parse_address_list(decode_header_bytes(field.value).trim()));
        addresses
            .filter(|address| seen.insert(address.clone()))
            .collect()
    }
}

/// Returns whether `field` must be hidden from recipients: a blind copy field (RFC 5322 §3.6.3) or
/// an `X-Pacer-*` control header.
pub fn is_private_field(field: &HeaderField) -> bool {
    field.has_any_name(&["Bcc", "Resent-Bcc"]) || is_control_header(field)
}

/// Returns whether `field` has an empty value, as `To:` and `Message-ID: <>` do.
pub fn is_blank_field(field: &HeaderField) -> bool {
    let value = field.value.trim_ascii();
    value.is_empty() || (value == b"<>" && field.has_name("Message-ID"))
}

/// Skips a byte order mark and mbox separator lines (RFC 4155 §2), with or without a `>` prefix. A
/// line that starts with "From " is a separator only if a header field follows it.
fn skip_preamble(content: &[u8]) -> &[u8] {
    let content = content.strip_prefix(BYTE_ORDER_MARK).unwrap_or(content);
    let is_separator = |line: &&[u8]| {
        let unquoted = line.strip_prefix(b">").unwrap_or(line);
        unquoted.starts_with(b"From ") && HeaderField::parse_first_field(line).is_none()
    };
    let separators_len = split_lines(content)
        .take_while(is_separator)
        .map(<[u8]>::len)
        .sum();
    match content.split_at(separators_len) {
        ([_, ..], rest) if HeaderField::parse_first_field(rest).is_some() => rest,
        _ => content,
    }
}
