//! Validates a message's header, completes it, and builds the [`Message`] metadata that delivery
//! needs.

use std::time::Duration;

use jiff::Timestamp;
use scheduler::{DeliveryState, HeaderSummary, Lane, Message};
use spool::MessageBuffer;

use super::Enqueuer;
use super::envelope::{Envelope, MAX_QUOTED_CHARS, MessageOrigin};
use super::error::IntakeError;
use super::incoming_message::ReceivedContent;
use crate::config::{Config, SenderConfig};
use crate::mime::{
    Charset, MessageHeader, ReceptionInfo, get_default_author, is_address, sanitize_line,
};

/// Validates the header of `content`, assigns a queue id, and adds the submission headers. Returns
/// the message and the buffer with its final content. Nothing is stored yet.
pub fn admit_message(
    content: ReceivedContent,
    envelope: Envelope,
    origin: &MessageOrigin,
    enqueuer: &Enqueuer,
    config: &Config,
) -> Result<(Message, MessageBuffer), IntakeError> {
    let ReceivedContent {
        prefix,
        remainder: mut buffer,
        remainder_charset,
    } = content;
    let header = MessageHeader::parse_client_header(&prefix)?;
    let now = Timestamp::now();
    let created_at = origin
        .created_at
        .map_or(now, |created_at| created_at.min(now));
    let control_headers = header.parse_control_headers(created_at)?;
    let from = header
        .get_from_address()
        .unwrap_or_else(|| envelope.sender.clone());
    check_authors(&header, &from, &envelope.sender, origin, config)?;

    let received_at = enqueuer.clock().now();
    let age = created_at.duration_until(now).unsigned_abs();
    let to_monotonic_time =
        |offset_from_creation: Duration| received_at + offset_from_creation.saturating_sub(age);
    let default_lane = || {
        if header.is_bulk() {
            Lane::Low
        } else {
            Lane::Normal
        }
    };
    let allows_utf8 = envelope.can_use_smtputf8();
    let mut message = Message {
        size: prefix.len() as u64 + buffer.get_size(),
        received_at,
        expires_at: control_headers.expires_in.map(to_monotonic_time),
        lane: control_headers
            .lane
            .or(origin.lane)
            .unwrap_or_else(default_lane),
        login: origin.login.clone(),
        client: origin.peer,
        sender: envelope.sender,
        recipients: envelope.recipients,
        header_summary: HeaderSummary {
            from,
            subject: header.get_subject(),
            is_dsn: header.is_dsn(),
            ..HeaderSummary::default()
        },
        nonce: origin.nonce.unwrap_or_else(|| fastrand::u64(..)),
        delivery_state: DeliveryState {
            scheduled_for: Some(to_monotonic_time(control_headers.send_delay))
                .filter(|&time| time > received_at),
            ..DeliveryState::default()
        },
        ..Message::default()
    };
    message.id = enqueuer.assign_message_id(&message, origin.connection_id, config);

    let hostname = &config.addressing.hostname;
    let queue_id = message.id.to_string();
    let generate_message_id = || format!("<{queue_id}.{:016x}@{hostname}>", message.nonce);
    let message_id = header
        .get_message_id(hostname)
        .unwrap_or_else(generate_message_id);
    let body_prefix = &prefix[header.get_consumed_len()..];
    let body_charset = header
        .detect_consumed_body_charset()
        .max(Charset::from_bytes(body_prefix))
        .max(remainder_charset);
    let mut completed_header = header.add_submission_headers(&ReceptionInfo {
        hostname,
        helo: &origin.helo,
        peer: origin.peer,
        protocol: origin.protocol,
        queue_id: &queue_id,
        timestamp: created_at,
        sender: &message.sender,
        message_id: &message_id,
        sole_recipient: match &message.recipients[..] {
            [recipient] => Some(&recipient.address),
            _ => None,
        },
        allows_utf8,
        body_charset,
    });
    message.header_summary.message_id = message_id;
    message.header_summary.header_len = completed_header.header_len;
    message.header_summary.has_utf8_header = completed_header.needs_utf8;
    message.header_summary.is_8bit =
        body_charset != Charset::Ascii || !completed_header.bytes.is_ascii();
    completed_header.bytes.extend_from_slice(body_prefix);
    buffer.replace_prefix(0, completed_header.bytes);
    message.size = buffer.get_size();
    Ok((message, buffer))
}

/// Checks `may_send_as` for every address that a mail client could display as the author.
fn check_authors(
    header: &MessageHeader,
    from: &str,
    envelope_sender: &str,
    origin: &MessageOrigin,
    config: &Config,
) -> Result<(), IntakeError> {
    if config.senders.as_slice().is_empty() {
        return Ok(());
    }
    let hostname = &config.addressing.hostname;
    let find_sender = |from: &str| {
        config
            .senders
            .find_sender(origin.login.as_deref(), from, origin.peer)
    };
    let mut authors = header.list_authors();
    if authors.is_empty() {
        authors.push(get_default_author(envelope_sender, hostname).into());
    }
    let sender = find_sender(from);
    for author in &authors {
        // Each address must also satisfy the sender that it would select if it were listed first.
        let mut senders = sender.into_iter().chain(find_sender(author));
        if let Some(sender) = senders.find(|sender| !is_author_allowed(sender, author, hostname)) {
            return Err(IntakeError::ForbiddenFrom {
                sender: sanitize_line(&sender.id.0, MAX_QUOTED_CHARS),
                from: sanitize_line(author, MAX_QUOTED_CHARS),
            });
        }
    }
    Ok(())
}

fn is_author_allowed(sender: &SenderConfig, author: &str, hostname: &str) -> bool {
    // Invalid text such as `a@x b@y` could match a pattern's suffix. It is replaced with the empty
    // address, which matches only `*`.
    let address = get_default_author(author, hostname);
    let is_valid = !author.is_empty() && is_address(&address);
    sender.can_send_as(if is_valid { &address } else { "" })
}
