//! Rewrites one header field with shorter lines or in ASCII, preserving its meaning.

use encoding_rs::Encoding;
use mail_builder::headers::content_type::ContentType;
use mail_builder::headers::text::Text;

use super::address::convert_address_to_ascii;
use super::error::MessageError;
use super::field::{
    CRLF, HeaderField, is_linear_whitespace, split_line_end, split_lines, write_field,
};
use super::limits::MAX_LINE_LEN;
use super::mailbox::MailboxList;
use super::transfer_encoding::TRANSFER_ENCODING_FIELD;

/// The address fields of RFC 5322 §3.6 and RFC 8098 §2.1, and `List-Id` (RFC 2919 §3), which has
/// the same syntax.
const ADDRESS_FIELDS: &[&str] = &[
    "From",
    "Sender",
    "Reply-To",
    "To",
    "Cc",
    "Bcc",
    "Resent-From",
    "Resent-Sender",
    "Resent-To",
    "Resent-Cc",
    "Disposition-Notification-To",
    "List-Id",
];
const PARAMETERIZED_FIELDS: &[&str] = &["Content-Type", "Content-Disposition"];
/// Fields in which RFC 2047 §5 allows no encoded words.
const STRUCTURED_FIELDS: &[&str] = &[
    "Received",
    "Return-Path",
    "Date",
    "Resent-Date",
    "Message-ID",
    "Resent-Message-ID",
    "In-Reply-To",
    "References",
    "Content-ID",
    TRANSFER_ENCODING_FIELD,
    "MIME-Version",
    "DKIM-Signature",
    "List-Unsubscribe",
    "List-Subscribe",
    "List-Help",
    "List-Post",
    "List-Owner",
    "List-Archive",
];

/// Folds `field` to the line length limit. If it has no whitespace to fold at, it is re-encoded
/// first.
pub fn shorten_field_lines(
    field: &HeaderField,
    fallback_charset: &'static Encoding,
) -> Result<Vec<u8>, MessageError> {
    fold_field(field.raw)
        .or_else(|| {
            fold_field(
                &encode_field(field, &field.decode_value_to_utf8(fallback_charset), Ok).ok()?,
            )
        })
        .ok_or(MessageError::LineTooLong)
}

/// Converts the 8-bit text in `field` to encoded words, RFC 2231 parameters and Punycode. Text that
/// is not UTF-8 is decoded with `fallback_charset`.
pub fn convert_field_to_ascii(
    field: &HeaderField,
    fallback_charset: &'static Encoding,
) -> Result<Vec<u8>, MessageError> {
    let to_ascii = |address: String| convert_address_to_ascii(&address).map(String::from);
    let encoded = encode_field(
        field,
        &field.decode_value_to_utf8(fallback_charset),
        to_ascii,
    )?;
    if encoded.is_ascii() {
        fold_field(&encoded).ok_or(MessageError::LineTooLong)
    } else {
        Err(MessageError::NeedsSmtpUtf8)
    }
}

/// Folds `field` to the line length limit, or returns `None` if that is impossible. RFC 5322 §2.2.3
/// allows a CRLF before any whitespace, but no line that is only whitespace.
fn fold_field(field: &[u8]) -> Option<Vec<u8>> {
    let mut output = Vec::with_capacity(field.len());
    for line in split_lines(field) {
        let (mut rest, line_end) = split_line_end(line);
        let padding_len = rest.len() - rest.trim_ascii_end().len();
        while rest.len() > MAX_LINE_LEN {
            let search_range = rest.get(..(rest.len() - padding_len).min(MAX_LINE_LEN + 1))?;
            let segment = rest.split_off(..search_range.iter().rposition(is_linear_whitespace)?)?;
            if segment.iter().all(is_linear_whitespace) {
                return None;
            }
            output.extend_from_slice(segment);
            output.extend_from_slice(CRLF);
        }
        output.extend_from_slice(rest);
        output.extend_from_slice(line_end);
    }
    Some(output)
}

/// Re-encodes `field` from its UTF-8 `value`, and applies `convert_address` to each address in it.
fn encode_field(
    field: &HeaderField,
    value: &str,
    convert_address: impl Fn(String) -> Result<String, MessageError>,
) -> Result<Vec<u8>, MessageError> {
    let field = HeaderField {
        value: value.as_bytes(),
        ..*field
    };
    let mut output = Vec::new();
    if field.has_any_name(ADDRESS_FIELDS) {
        let mut mailboxes = if field.has_any_name(&["From", "Sender"]) {
            MailboxList::from_author_field(&field)
        } else {
            MailboxList::from_field(&field)
        };
        for mailbox in mailboxes.iter_mut() {
            // In `Müller, Hans <h@x>` the first word parses as an unqualified local name, but is
            // part of the display name.
            if !mailbox.address.is_ascii()
                && !mailbox.address.contains('@')
                && !field.has_name("List-Id")
            {
                mailbox.name = Some(std::mem::take(&mut mailbox.address));
            }
            mailbox.address = convert_address(std::mem::take(&mut mailbox.address))?;
        }
        mailboxes.write_as_field(field.name, &mut output);
    } else if field.has_any_name(PARAMETERIZED_FIELDS)
        && let Some(parsed) = field.parse_parameterized_value()
    {
        let subtype = parsed
            .get_subtype()
            .map_or_default(|subtype| format!("/{subtype}"));
        let mut content_type = ContentType::new(format!("{}{subtype}", parsed.get_type()));
        content_type.attributes.extend(
            parsed
                .iter_parameters()
                .map(|(name, value)| (name.into(), value.into())),
        );
        write_field(field.name, &content_type, &mut output);
    } else if field.has_any_name(STRUCTURED_FIELDS) {
        // Percent-encoding is correct in a URL (RFC 3987 §3.1), and syntactically valid in a
        // message id or a comment.
        output.extend_from_slice(field.name);
        output.push(b':');
        for byte in value.replace("><", "> <").replace(">,<", ">, <").bytes() {
            if byte.is_ascii() {
                output.push(byte);
            } else {
                output.extend(format!("%{byte:02X}").bytes());
            }
        }
    } else {
        write_field(field.name, &Text::new(field.decode_text()), &mut output);
    }
    Ok(output)
}

/// Returns `field` with angle brackets around its message ids (RFC 5322 §3.6.4), or `None` if it is
/// left unchanged. A `Message-ID` without a domain is qualified with `hostname`.
pub fn add_message_id_brackets(field: &HeaderField, hostname: &str) -> Option<Vec<u8>> {
    let is_message_id_field = field.has_name("Message-ID");
    if !is_message_id_field && !field.has_any_name(&["In-Reply-To", "References"]) {
        return None;
    }
    let value = str::from_utf8(field.value).ok()?;
    if value.contains('<') && value.contains('>') {
        return None;
    }
    let words = value.split(|c: char| c.is_ascii_whitespace() || "<>".contains(c));
    let mut ids: Vec<_> = words
        .filter(|word| !word.is_empty())
        .map(String::from)
        .collect();
    if is_message_id_field {
        let id = ids.concat();
        ids = vec![if id.contains('@') {
            id
        } else {
            format!("{id}@{hostname}")
        }];
    } else if ids.is_empty() || !ids.iter().all(|id| id.contains('@')) {
        // RFC 5322 §4.5.4: these fields may contain a phrase instead of message ids.
        return None;
    }
    fold_field(&[field.name, b": <", ids.join("> <").as_bytes(), b">\r\n"].concat())
}
