//! Builds the bounce message (DSN) that notifies a sender of failed recipients.

use jiff::Timestamp;
use scheduler::{HeaderSummary, Lane, Message, Recipient};

use super::Enqueuer;
use crate::config::Config;
use crate::mime::{Dsn, MessageHeader};

/// A bounce has no recipient, because the sender cannot receive mail from a provider.
#[derive(Debug, thiserror::Error)]
#[error("a local or rewritten sender needs a `postmaster` alias")]
pub struct MissingPostmasterError;

/// Returns the bounce message and its content for `failed_message`, whose stored header is
/// `original_header`.
pub fn build_bounce(
    enqueuer: &Enqueuer,
    config: &Config,
    failed_message: &Message,
    other_message_count: u64,
    original_header: &[u8],
) -> Result<(Message, Vec<u8>), MissingPostmasterError> {
    let failures = failed_message
        .iter_unreported_failures()
        .filter(|failure| failure.is_dsn_requested);
    let failures: Vec<_> = failures
        .map(|failure| {
            (
                failure.address.as_str(),
                failure.reply.as_deref().unwrap_or_default(),
            )
        })
        .collect();
    let route = config.addressing.resolve_dsn_route(&failed_message.sender);
    let (from, to) = route.ok_or(MissingPostmasterError)?;
    let hostname = &config.addressing.hostname;
    let dsn = Dsn {
        hostname,
        from: &from,
        to: &to,
        queue_id: &failed_message.id.to_string(),
        arrived_at: enqueuer.clock().to_wall_time(failed_message.received_at),
        now: Timestamp::now(),
        original_header,
        failures: &failures,
        other_message_count,
    };
    let content = dsn.build_message();
    let header = MessageHeader::parse_stored_header(&content);
    // `resolve_dsn_route` has already expanded any alias.
    let build_recipient = |address| Recipient {
        is_from_alias: true,
        ..Recipient::new(address)
    };
    let mut message = Message {
        size: content.len() as u64,
        received_at: enqueuer.clock().now(),
        lane: Lane::Low,
        header_summary: HeaderSummary {
            from: from.clone(),
            subject: header.get_subject(),
            message_id: header.get_message_id(hostname).unwrap_or_default(),
            header_len: header.get_consumed_len(),
            is_8bit: !content.is_ascii(),
            has_utf8_header: !content.is_ascii(),
            is_dsn: true,
        },
        sender: from,
        recipients: to.into_iter().map(build_recipient).collect(),
        nonce: fastrand::u64(..),
        ..Message::default()
    };
    message.id = enqueuer.assign_message_id(&message, None, config);
    Ok((message, content))
}
