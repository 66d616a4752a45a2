//! The reasons that a message cannot be accepted or sent. Each error message is a single line of
//! ASCII, suitable for an SMTP reply.

use super::limits::{MAX_HEADER_SIZE, MAX_HOPS, MAX_LINE_LEN, MAX_MIME_DEPTH};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum MessageError {
    #[error("The message's header is larger than {} KiB", MAX_HEADER_SIZE / 1024)]
    HeaderTooLarge,
    #[error("The message has more than {MAX_HOPS} Received headers, so it is probably in a loop")]
    MailLoop,
    #[error("The message's MIME parts are nested more than {MAX_MIME_DEPTH} deep")]
    NestingTooDeep,
    #[error("X-Pacer-Priority must be high, normal or low")]
    InvalidPriority,
    #[error("{0} must be a duration such as 10m, or an RFC 5322 or RFC 3339 date with a zone")]
    InvalidTime(&'static str),
    #[error("X-Pacer-Send-At is more than a year away")]
    ScheduledTooFar,
    #[error(
        "X-Pacer-Send-At must be earlier than X-Pacer-Expires, or the message could never be sent"
    )]
    ScheduledPastExpiry,
    #[error("{name} is not a recognized control header; did you mean {suggestion}?")]
    UnknownControlHeader {
        name: String,
        suggestion: &'static str,
    },
    #[error(
        "The message has a line over {MAX_LINE_LEN} bytes that can be neither folded nor re-encoded"
    )]
    LineTooLong,
    #[error(
        "The upstream does not offer 8BITMIME, and an 8-bit part of the message cannot be re-encoded"
    )]
    Needs8BitMime,
    #[error("The upstream does not offer SMTPUTF8, and an address has no ASCII form")]
    NeedsSmtpUtf8,
}

impl MessageError {
    /// Returns the reply code and the enhanced status code (RFC 3463 §3, RFC 6531 §3.5).
    pub fn get_smtp_status(&self) -> (u16, &'static str) {
        match self {
            MessageError::HeaderTooLarge => (552, "5.3.4"),
            MessageError::MailLoop => (554, "5.4.6"),
            MessageError::NestingTooDeep
            | MessageError::InvalidPriority
            | MessageError::InvalidTime(_)
            | MessageError::ScheduledTooFar
            | MessageError::ScheduledPastExpiry
            | MessageError::UnknownControlHeader { .. }
            | MessageError::LineTooLong => (554, "5.6.0"),
            MessageError::Needs8BitMime => (554, "5.6.3"),
            MessageError::NeedsSmtpUtf8 => (553, "5.6.7"),
        }
    }
}
