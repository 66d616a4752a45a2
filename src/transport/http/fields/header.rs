//! Converts the header of a message to JSON API fields, and combines them with its content.

use std::collections::BTreeMap;
use std::mem::take;

use serde::Serialize;

use super::content::MessageContent;
use super::error::ConversionError;
use super::part::MimePart;
use crate::mime::{
    MAX_LINE_LEN, Mailbox, MailboxList, MimeEntity, convert_address_to_ascii, decode_header_bytes,
    is_address, sanitize_field_value,
};
use crate::transport::http::recipients::HeaderRecipients;

const MAX_DISPLAY_NAME_LENGTH: usize = 256;
/// Headers excluded from `MessageFields::headers`: those with a dedicated field, those that the
/// provider generates, and trace headers. An entry that ends in `-` is a prefix.
const OMITTED_HEADERS: &[&str] = &[
    "from",
    "sender",
    "to",
    "cc",
    "bcc",
    "reply-to",
    "subject",
    "resent-",
    "mime-version",
    "content-",
    "return-path",
    "received",
    "received-spf",
    "x-received",
    "delivered-to",
    "authentication-results",
    "arc-",
    "x-bird-idempotency-key",
    "resend-idempotency-key",
];

/// The JSON message fields common to Bird and Resend. `A` is the provider's address representation.
#[derive(Debug, Serialize)]
pub struct MessageFields<'a, A> {
    pub from: A,
    pub to: Vec<A>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub cc: Vec<A>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub bcc: Vec<A>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub reply_to: Vec<A>,
    pub subject: String,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub headers: BTreeMap<String, String>,
    #[serde(flatten)]
    pub content: MessageContent<'a>,
}

impl<'a, A> MessageFields<'a, A> {
    /// Converts the MIME `message`, addressed to `envelope_recipients`. `format_address` builds an
    /// `A` from an optional non-empty display name and an address.
    pub fn from_mime(
        message: &'a [u8],
        envelope_recipients: &[String],
        format_address: fn(Option<String>, String) -> A,
    ) -> Result<Self, ConversionError> {
        let message = MimePart::from_bytes(message, "text/plain")?;
        let header = &message.entity;
        if header.find_field("DKIM-Signature").is_some() {
            return Err(ConversionError::SignedOrEncrypted);
        }
        let format_mailbox = |Mailbox { name, address }| {
            let name = name
                .map(|name| sanitize_field_value(&name, MAX_DISPLAY_NAME_LENGTH))
                .filter(|name| !name.is_empty());
            format_address(
                name,
                convert_address_to_ascii(&address)
                    .unwrap_or((&address).into())
                    .into_owned(),
            )
        };
        let format_mailboxes =
            |mailboxes: Vec<Mailbox>| mailboxes.into_iter().map(format_mailbox).collect();
        let filter_valid = |mailboxes: Option<MailboxList>| -> Vec<Mailbox> {
            let all_mailboxes = mailboxes.iter().flat_map(MailboxList::iter);
            all_mailboxes
                .filter(|mailbox| is_address(&mailbox.address))
                .cloned()
                .collect()
        };
        let authors = filter_valid(
            header
                .find_field("From")
                .map(MailboxList::from_author_field),
        );
        let [author] = authors
            .try_into()
            .map_err(|_| ConversionError::InvalidFrom)?;
        let content = MessageContent::from_mime(&message)?;
        let HeaderRecipients { to, cc, bcc } =
            ensure_to_recipient(HeaderRecipients::from_envelope(header, envelope_recipients))?;
        let subject = header
            .find_field("Subject")
            .map(|field| sanitize_field_value(&field.decode_text(), MAX_LINE_LEN));
        Ok(MessageFields {
            from: format_mailbox(author),
            to: format_mailboxes(to),
            cc: format_mailboxes(cc),
            bcc: format_mailboxes(bcc),
            reply_to: format_mailboxes(filter_valid(
                header.find_field("Reply-To").map(MailboxList::from_field),
            )),
            subject: subject
                .filter(|subject| !subject.is_empty())
                .unwrap_or("(no subject)".into()),
            headers: collect_extra_headers(header)?,
            content,
        })
    }
}

/// Fills an empty `to`, which the APIs reject, from `cc` or from a single `bcc` recipient.
fn ensure_to_recipient(
    mut recipients: HeaderRecipients,
) -> Result<HeaderRecipients, ConversionError> {
    if recipients.to.is_empty() {
        recipients.to = match (recipients.cc.len(), recipients.bcc.len()) {
            (0, 1) => take(&mut recipients.bcc),
            (0, _) => return Err(ConversionError::OnlyBcc),
            _ => take(&mut recipients.cc),
        };
    }
    Ok(recipients)
}

/// Returns the headers that are not in `OMITTED_HEADERS`, unfolded and with encoded words
/// unchanged. The values of a repeated header are joined with commas, because JSON keys must be
/// unique.
fn collect_extra_headers(header: &MimeEntity) -> Result<BTreeMap<String, String>, ConversionError> {
    let mut by_name = BTreeMap::<String, (String, String)>::new();
    for field in &header.fields {
        let name = String::from_utf8_lossy(field.name).into_owned();
        let key = name.to_lowercase();
        let is_omitted =
            |pattern: &&str| key == *pattern || pattern.ends_with('-') && key.starts_with(pattern);
        let mut value = sanitize_field_value(
            &decode_header_bytes(field.value).replace("\r\n", ""),
            usize::MAX,
        );
        if value.is_empty() || OMITTED_HEADERS.iter().any(is_omitted) && key != "content-language" {
            continue;
        }
        if key == "references" {
            value = truncate_references(&value).into();
        }
        by_name
            .entry(key)
            .and_modify(|(_, joined_values)| joined_values.extend([", ", &value]))
            .or_insert((name, value));
    }
    if by_name
        .values()
        .any(|(_, value)| value.chars().count() > MAX_LINE_LEN)
    {
        return Err(ConversionError::Unsupported(
            "a header field of over 998 characters",
        ));
    }
    Ok(by_name.into_values().collect())
}

/// Removes the oldest message IDs from the `References` value `ids` until it fits on one line. The
/// latest IDs are sufficient for threading.
fn truncate_references(ids: &str) -> &str {
    let id_offsets = ids.match_indices('<').map(|(offset, _)| offset);
    let start_offset = std::iter::once(0)
        .chain(id_offsets)
        .find(|offset| ids.len() - offset <= MAX_LINE_LEN);
    &ids[start_offset.unwrap_or(0)..]
}
