//! Prepares a stored message for an upstream: rewrites the sender, adds the idempotency key, and
//! converts the encoding if necessary. The same message and [`EncodingSettings`] always produce the
//! same bytes.

mod conversion;
mod idempotency;
mod settings;

use std::borrow::Cow;
use std::io::{self, BufRead, Read};

use scheduler::{Message, MessageId, RecipientId, RecipientState, SubmissionResult};
use spool::ContentReader;

pub use idempotency::compute_idempotency_key;
pub use settings::{EncodingSettings, UpstreamEncodingSettings};

use crate::mime::{
    AddressingConfig, MessageHeader, allocate_message_buffer, convert_address_to_ascii, is_address,
};
use conversion::ConversionGuard;

/// Kept small because editing the header copies the first chunk.
const FIRST_CHUNK_SIZE: usize = 16 << 10;
const CHUNK_SIZE: usize = 256 << 10;
/// Maximum number of redirected recipients listed in `X-Original-To`.
const MAX_ORIGINAL_TO_ADDRESSES: usize = 100;

/// A chunked reader over a message as it is sent to an upstream.
pub struct OutgoingMessage {
    /// The complete header and possibly the start of the body. Empty once it has been read.
    first_chunk: Vec<u8>,
    body_source: BodySource,
    remaining_size: u64,
}

enum BodySource {
    Stored(ContentReader),
    Converted {
        body: Box<dyn BufRead + Send + Sync>,
        /// Held while a large body is in memory, so that at most one exists at a time.
        _guard: Option<ConversionGuard>,
    },
}

/// Returns the envelope sender of `message` after rewriting by `addressing`.
pub fn resolve_envelope_sender(message: &Message, addressing: &AddressingConfig) -> String {
    let sender = addressing.rewrite_sender(&message.sender);
    if !sender.is_empty() || !message.delivery_state.needs_fallback_sender {
        return sender.into_owned();
    }
    let author = addressing.rewrite_sender(&message.header_summary.from);
    if is_address(&author) {
        author.into_owned()
    } else {
        addressing.rewrite_sender("postmaster").into_owned()
    }
}

/// Returns the submission result for a spool `error` in reading the message `id`.
pub fn classify_read_error(id: MessageId, error: spool::SpoolError) -> SubmissionResult {
    match error {
        spool::SpoolError::Corrupt => SubmissionResult::Corrupt(id),
        error => SubmissionResult::Unreadable(id, error.to_string()),
    }
}

impl OutgoingMessage {
    pub fn from_stored(
        message: &Message,
        recipients: &[RecipientId],
        mut content: ContentReader,
        settings: &EncodingSettings,
    ) -> spool::Result<OutgoingMessage> {
        let mut first_chunk =
            content.read_chunk(FIRST_CHUNK_SIZE.max(message.header_summary.header_len))?;
        let remaining_size = content.get_size() - first_chunk.len() as u64;
        let parsed_header = MessageHeader::parse_stored_header(&first_chunk);
        let aliased = list_addresses_in_state(RecipientState::Aliased, message);
        if let Cow::Owned(header) = parsed_header.rewrite_addresses(&settings.addressing, &aliased)
        {
            first_chunk.splice(..parsed_header.get_consumed_len(), header);
        }
        let redirected = list_addresses_in_state(RecipientState::Redirected, message);
        let is_redirect = |address| settings.is_redirect_address(address);
        if !redirected.is_empty() && message.iter_addresses(recipients).all(is_redirect) {
            first_chunk.splice(..0, format_original_to_header(&redirected).into_bytes());
        }
        Ok(OutgoingMessage {
            first_chunk,
            body_source: BodySource::Stored(content),
            remaining_size,
        })
    }

    /// Returns the number of unread bytes.
    pub fn get_remaining_size(&self) -> u64 {
        self.first_chunk.len() as u64 + self.remaining_size
    }

    /// Returns the next chunk, or an empty one at the end of the message. Corruption is detected
    /// before the last chunk is returned.
    pub fn read_chunk(&mut self) -> spool::Result<Vec<u8>> {
        if !self.first_chunk.is_empty() {
            return Ok(std::mem::take(&mut self.first_chunk));
        }
        let len = self.remaining_size.min(CHUNK_SIZE as u64) as usize;
        let chunk = match &mut self.body_source {
            BodySource::Stored(content) => content.read_chunk(len)?,
            BodySource::Converted { body, .. } => read_exact_bytes(len, body)?,
        };
        self.remaining_size -= chunk.len() as u64;
        Ok(chunk)
    }

    pub fn into_bytes(mut self) -> spool::Result<Vec<u8>> {
        let mut message_bytes = allocate_message_buffer(self.get_remaining_size() as usize);
        while let chunk @ [_, ..] = self.read_chunk()?.as_slice() {
            message_bytes.extend_from_slice(chunk);
        }
        Ok(message_bytes)
    }
}

fn read_exact_bytes(len: usize, source: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut chunk = vec![0; len];
    source.read_exact(&mut chunk)?;
    Ok(chunk)
}

fn list_addresses_in_state(state: RecipientState, message: &Message) -> Vec<&str> {
    let recipients = message.recipients.iter();
    recipients
        .filter(|recipient| recipient.state == state)
        .map(|recipient| recipient.address.as_str())
        .collect()
}

/// Formats an `X-Original-To` header with one address on each line. The header is ASCII, so that it
/// adds no SMTP extension requirement.
fn format_original_to_header(addresses: &[&str]) -> String {
    let to_ascii = |address: &&str| match convert_address_to_ascii(address) {
        Ok(ascii) => ascii.into_owned(),
        Err(_) => address.escape_default().to_string(),
    };
    let listed: Vec<String> = addresses
        .iter()
        .take(MAX_ORIGINAL_TO_ADDRESSES)
        .map(to_ascii)
        .collect();
    let suffix = match addresses.len() - listed.len() {
        0 => String::new(),
        omitted_count => format!("\r\n (and {omitted_count} more)"),
    };
    format!("X-Original-To: {}{suffix}\r\n", listed.join(",\r\n "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn original_to_header_lists_ascii_addresses_up_to_limit() {
        assert_eq!(
            format_original_to_header(&["a@bücher.example", "é@example.net"]),
            "X-Original-To: a@xn--bcher-kva.example,\r\n \\u{e9}@example.net\r\n"
        );
        let header = format_original_to_header(&["a@example.net"; 250]);
        assert_eq!(header.matches('@').count(), MAX_ORIGINAL_TO_ADDRESSES);
        assert!(header.ends_with("net\r\n (and 150 more)\r\n"));
    }
}
