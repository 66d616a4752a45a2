//! Completes the header of an incoming message. Fields are prepended, so a message that needs no
//! repair is an exact suffix of the result.

use std::borrow::Cow;
use std::net::IpAddr;

use jiff::Timestamp;
use mail_builder::headers::date::Date;

use super::addressing::qualify_address;
use super::content_fields::{Charset, compute_content_fields};
use super::error::MessageError;
use super::field::{HeaderField, sanitize_line};
use super::field_repair;
use super::header::{MessageHeader, is_blank_field, is_private_field};
use super::mailbox::format_mailbox;

/// Maximum length of a domain in bytes (RFC 5321 §4.5.3.1.2).
const MAX_DOMAIN_LEN: usize = 255;
/// Bounds the cost of comparing every field with every DKIM-signed field name.
const MAX_SIGNED_NAMES: usize = 200;

/// The details of a message's reception, from which the `Received` field and any missing fields are
/// generated.
#[derive(Clone, Copy, Debug)]
pub struct ReceptionInfo<'a> {
    pub hostname: &'a str,
    /// The HELO or EHLO argument. Untrusted, and may be empty.
    pub helo: &'a str,
    pub peer: Option<IpAddr>,
    /// A protocol name from RFC 3848, such as `ESMTPSA`.
    pub protocol: &'a str,
    pub queue_id: &'a str,
    /// The time for the `Received` field and a missing `Date` field.
    pub timestamp: Timestamp,
    /// The envelope sender, used for a missing `From` field. May be empty or unqualified.
    pub sender: &'a str,
    /// The value for a missing `Message-ID` field, with or without angle brackets.
    pub message_id: &'a str,
    /// The value for a missing `To` field. `None` if there are several recipients, whose addresses
    /// must not be disclosed to each other.
    pub sole_recipient: Option<&'a str>,
    /// Whether the client requested SMTPUTF8, or an envelope address requires it.
    pub allows_utf8: bool,
    pub body_charset: Charset,
}

/// Returns the `From` address for a message that has none: the envelope `sender`, or
/// `MAILER-DAEMON` if it is empty, qualified with `hostname`.
pub fn get_default_author<'a>(sender: &'a str, hostname: &str) -> Cow<'a, str> {
    qualify_address(
        if sender.is_empty() {
            "MAILER-DAEMON"
        } else {
            sender
        },
        hostname,
    )
}

impl ReceptionInfo<'_> {
    /// Returns the value of the `Received` field (RFC 5321 §4.4).
    fn format_received_value(&self, date: &str) -> String {
        let ReceptionInfo {
            hostname,
            helo,
            protocol,
            queue_id,
            ..
        } = *self;
        let has_safe_characters = helo
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b".-_:[]".contains(&byte));
        let helo = if has_safe_characters && (1..=MAX_DOMAIN_LEN).contains(&helo.len()) {
            helo
        } else {
            "unknown"
        };
        let peer = match self.peer.map(|peer| peer.to_canonical()) {
            Some(IpAddr::V4(peer)) => format!(" ([{peer}])"),
            Some(IpAddr::V6(peer)) => format!(" ([IPv6:{peer}])"),
            None => String::new(),
        };
        format!("from {helo}{peer}\r\n\tby {hostname} with {protocol} id {queue_id};\r\n\t{date}")
    }
}

/// The replacement for the first [`MessageHeader::get_consumed_len`] bytes of a message.
#[derive(Debug)]
pub struct CompletedHeader {
    pub bytes: Vec<u8>,
    /// The length of the header in `bytes`, including the blank line. Any further bytes are the
    /// first lines of the body.
    pub header_len: usize,
    /// Whether the header retains UTF-8 that is permitted or has no ASCII form, and therefore
    /// requires SMTPUTF8.
    pub needs_utf8: bool,
}

impl MessageHeader<'_> {
    /// Returns the header to store: the relay's `Received` field, the missing fields, then the
    /// client's fields. Private fields are removed, and fields that a provider would reject or
    /// corrupt are repaired.
    pub fn add_submission_headers(&self, reception: &ReceptionInfo) -> CompletedHeader {
        let signed_names = self.list_dkim_signed_names();
        let is_signed = |name: &[u8]| {
            signed_names
                .iter()
                .any(|signed_name| signed_name.eq_ignore_ascii_case(name))
        };
        let date = Date::new(reception.timestamp.as_second()).to_rfc822();
        let mut added_fields = vec![("Received", reception.format_received_value(&date))];
        added_fields.extend(self.build_required_fields(reception, date));
        // A DKIM signature also covers the absence of a field (RFC 6376 §5.4).
        let recommended_fields = self.build_recommended_fields(reception).into_iter();
        added_fields.extend(recommended_fields.filter(|(name, _)| !is_signed(name.as_bytes())));

        let mut output = Vec::with_capacity(self.get_consumed_len() + 512);
        for (name, value) in &added_fields {
            for segment in [name, ": ", value, "\r\n"] {
                output.extend_from_slice(segment.as_bytes());
            }
        }
        let mut needs_utf8 = !output.is_ascii();
        let fallback_charset = std::cell::LazyCell::new(|| self.entity.get_fallback_charset());
        for field in &self.entity.fields {
            let is_replaced = added_fields[1..]
                .iter()
                .any(|(name, _)| field.has_name(name));
            // RFC 5321 §4.4: only the final delivery adds a `Return-Path` field.
            if is_replaced || is_private_field(field) || field.has_name("Return-Path") {
                continue;
            }
            let can_modify = !is_signed(field.name);
            let bracketed = field_repair::add_message_id_brackets(field, reception.hostname)
                .filter(|_| can_modify);
            let field = bracketed
                .as_deref()
                .and_then(HeaderField::parse_first_field)
                .unwrap_or(*field);
            let mut bytes = Cow::Borrowed(field.raw);
            match Charset::from_bytes(field.raw) {
                Charset::Ascii => {}
                Charset::Utf8 if reception.allows_utf8 => needs_utf8 = true,
                _ if !can_modify => {}
                _ => match field_repair::convert_field_to_ascii(&field, *fallback_charset) {
                    Ok(encoded) => bytes = encoded.into(),
                    Err(error) => needs_utf8 |= error == MessageError::NeedsSmtpUtf8,
                },
            }
            output.extend_from_slice(&bytes);
        }
        let fields_end_offset = output.len();
        self.write_header_end(&mut output);
        CompletedHeader {
            header_len: output.len().min(fields_end_offset + "\r\n".len()),
            bytes: output,
            needs_utf8,
        }
    }

    /// Returns the mandatory fields (RFC 6409 §8) that this header lacks.
    fn build_required_fields(
        &self,
        reception: &ReceptionInfo,
        date: String,
    ) -> Vec<(&'static str, String)> {
        let mut fields = Vec::new();
        if self.is_field_missing("Date") {
            fields.push(("Date", date));
        }
        if self.is_field_missing("Message-ID") {
            let id = sanitize_line(
                reception.message_id.trim_matches(['<', '>']),
                2 * MAX_DOMAIN_LEN,
            );
            fields.push(("Message-ID", format!("<{id}>")));
        }
        if self.is_field_missing("From") {
            fields.push((
                "From",
                format_mailbox(
                    "",
                    &get_default_author(reception.sender, reception.hostname),
                ),
            ));
        }
        fields
    }

    /// Returns the `To` and MIME fields to add, which are optional in the standard but required by
    /// some providers and mail clients.
    fn build_recommended_fields(&self, reception: &ReceptionInfo) -> Vec<(&'static str, String)> {
        let mut fields = compute_content_fields(&self.entity, reception.body_charset);
        if let Some(recipient) = reception
            .sole_recipient
            .filter(|_| self.is_field_missing("To"))
        {
            fields.insert(
                0,
                (
                    "To",
                    format_mailbox("", &qualify_address(recipient, reception.hostname)),
                ),
            );
        }
        fields
    }

    /// Returns whether the field `name` is absent or has only blank values.
    fn is_field_missing(&self, name: &str) -> bool {
        let mut matching_fields = self
            .entity
            .fields
            .iter()
            .filter(|field| field.has_name(name));
        matching_fields.all(is_blank_field)
    }

    /// Returns the field names in the `h=` tags of the message's DKIM signatures (RFC 6376 §3.5).
    fn list_dkim_signed_names(&self) -> Vec<&[u8]> {
        let fields = self.entity.fields.iter();
        let signatures = fields.filter(|field| field.has_name("DKIM-Signature"));
        let tags = signatures.flat_map(|field| field.value.split(|&byte| byte == b';'));
        let lists = tags.filter_map(|tag| {
            let after_name = tag.trim_ascii().strip_prefix(b"h")?;
            after_name.trim_ascii().strip_prefix(b"=")
        });
        let names = lists.flat_map(|list| list.split(|&byte| byte == b':'));
        names
            .map(<[u8]>::trim_ascii)
            .take(MAX_SIGNED_NAMES)
            .collect()
    }
}
