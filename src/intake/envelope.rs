//! The envelope of an incoming message, and the details of the connection on which it arrived.

use std::net::IpAddr;

use jiff::Timestamp;
use scheduler::{Lane, Recipient};

use super::error::IntakeError;
use crate::mime::{AddressingConfig, MAX_RECIPIENTS, is_envelope_address, sanitize_line};

/// Maximum number of characters of an address or a sender name that an error message quotes.
pub const MAX_QUOTED_CHARS: usize = 40;

/// The sender and the recipients of an incoming message. An empty `sender` is the null reverse
/// path.
#[derive(Debug, Default)]
pub struct Envelope {
    pub sender: String,
    pub recipients: Vec<Recipient>,
    /// Whether the client sent the SMTPUTF8 parameter (RFC 6531 §3.4).
    pub requests_smtputf8: bool,
}

/// The client and the listener through which a message arrived.
#[derive(Clone, Debug, Default)]
pub struct MessageOrigin {
    /// A random id of the client connection. `None` for the drop directory.
    pub connection_id: Option<u64>,
    pub peer: Option<IpAddr>,
    /// The HELO or EHLO argument. Untrusted, and may be empty.
    pub helo: String,
    /// The protocol name for the `Received` field, such as `ESMTPSA` (RFC 3848).
    pub protocol: &'static str,
    /// The authenticated username. Set only if the password was verified.
    pub login: Option<String>,
    /// The listener's lane, used if the message has no `X-Pacer-Priority` field.
    pub lane: Option<Lane>,
    /// The message's nonce. `None` selects a random value.
    pub nonce: Option<u64>,
    /// When the client created the message. `None` means the current time. It supplies a missing
    /// `Date` field, and is the base for the durations in `X-Pacer-*` fields.
    pub created_at: Option<Timestamp>,
}

impl Envelope {
    /// Validates the recipient count and the address syntax. The SMTP server performs the same
    /// checks per command.
    pub(super) fn validate_addresses(&self) -> Result<(), IntakeError> {
        if !(1..=MAX_RECIPIENTS).contains(&self.recipients.len()) {
            return Err(IntakeError::InvalidRecipientCount);
        }
        let sender = Some(&self.sender).filter(|sender| !sender.is_empty());
        let recipients = self.recipients.iter().map(|recipient| &recipient.address);
        match recipients
            .chain(sender)
            .find(|address| !is_envelope_address(address))
        {
            Some(invalid_address) => Err(IntakeError::InvalidAddress(sanitize_line(
                invalid_address,
                MAX_QUOTED_CHARS,
            ))),
            None => Ok(()),
        }
    }

    pub(super) fn can_use_smtputf8(&self) -> bool {
        self.requests_smtputf8
            || !self.sender.is_ascii()
            || self
                .recipients
                .iter()
                .any(|recipient| !recipient.address.is_ascii())
    }
}

/// Returns the envelope sender to store for the client's `raw_sender`, or `None` if it must be
/// rejected.
///
/// A device without a host name sends invalid addresses such as `root@(none)`. If `[rewrite]` is
/// configured, that address never reaches an upstream, so its local part (or `unknown`) is accepted
/// as a local name.
pub fn normalize_sender<'a>(raw_sender: &'a str, addressing: &AddressingConfig) -> Option<&'a str> {
    if raw_sender.is_empty() || is_envelope_address(raw_sender) {
        return Some(raw_sender);
    }
    addressing.rewrite.as_ref()?;
    let local_part = raw_sender
        .split('@')
        .next()
        .filter(|local_part| is_envelope_address(local_part));
    Some(local_part.unwrap_or("unknown"))
}
