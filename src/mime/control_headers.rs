//! Parses the `X-Pacer-*` control headers, which set the priority, expiry and send time of one
//! message.

use std::time::Duration;

use jiff::Timestamp;
use jiff::fmt::rfc2822;
use scheduler::Lane;

use super::error::MessageError;
use super::field::{HeaderField, sanitize_line};
use crate::duration::parse_duration;

const CONTROL_HEADER_PREFIX: &[u8] = b"X-Pacer-";
const PRIORITY_HEADER: &str = "X-Pacer-Priority";
const EXPIRES_HEADER: &str = "X-Pacer-Expires";
const SEND_AT_HEADER: &str = "X-Pacer-Send-At";
const MAX_SEND_DELAY: Duration = Duration::from_hours(366 * 24);
/// Maximum number of characters of an unknown header name that are compared and quoted in the
/// error.
const MAX_HEADER_NAME_CHARS: usize = 60;

/// The values of a message's control headers. Durations are relative to the creation time of the
/// message, and an earlier date yields zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ControlHeaders {
    pub lane: Option<Lane>,
    pub expires_in: Option<Duration>,
    pub send_delay: Duration,
}

impl ControlHeaders {
    /// Parses the control headers among `fields`, relative to `created_at`. If a header is
    /// repeated, the first occurrence takes precedence.
    pub(super) fn from_fields(
        fields: &[HeaderField],
        created_at: Timestamp,
    ) -> Result<ControlHeaders, MessageError> {
        let mut control_headers = ControlHeaders::default();
        for field in fields.iter().rev().filter(|field| is_control_header(field)) {
            let text = field.decode_text();
            let parse_time = |name| {
                parse_time_offset(text.trim(), created_at).ok_or(MessageError::InvalidTime(name))
            };
            if field.has_name(PRIORITY_HEADER) {
                control_headers.lane =
                    Some(text.parse().map_err(|_| MessageError::InvalidPriority)?);
            } else if field.has_name(EXPIRES_HEADER) {
                control_headers.expires_in = Some(parse_time(EXPIRES_HEADER)?);
            } else if field.has_name(SEND_AT_HEADER) {
                control_headers.send_delay = parse_time(SEND_AT_HEADER)?;
            } else {
                return Err(build_unknown_header_error(field));
            }
        }
        let expires_before_send = control_headers
            .expires_in
            .is_some_and(|lifetime| lifetime <= control_headers.send_delay);
        if control_headers.send_delay > MAX_SEND_DELAY {
            Err(MessageError::ScheduledTooFar)
        } else if expires_before_send && !control_headers.send_delay.is_zero() {
            Err(MessageError::ScheduledPastExpiry)
        } else {
            Ok(control_headers)
        }
    }
}

pub fn is_control_header(field: &HeaderField) -> bool {
    let name_prefix = field.name.get(..CONTROL_HEADER_PREFIX.len());
    name_prefix.is_some_and(|name_prefix| name_prefix.eq_ignore_ascii_case(CONTROL_HEADER_PREFIX))
}

/// Parses `text` as a duration, or as an RFC 3339 or RFC 5322 date, and returns the offset from
/// `base_time`. A date before `base_time` yields zero.
fn parse_time_offset(text: &str, base_time: Timestamp) -> Option<Duration> {
    if let Ok(duration) = parse_duration(text) {
        return Some(duration);
    }
    let date = text
        .parse()
        .or_else(|_| rfc2822::DateTimeParser::new().parse_timestamp(text));
    Some(
        base_time
            .duration_until(date.ok()?)
            .try_into()
            .unwrap_or_default(),
    )
}

fn build_unknown_header_error(field: &HeaderField) -> MessageError {
    let name = sanitize_line(&String::from_utf8_lossy(field.name), MAX_HEADER_NAME_CHARS);
    let distance =
        |known_name: &&str| strsim::levenshtein(&known_name.to_lowercase(), &name.to_lowercase());
    let suggestion = [PRIORITY_HEADER, EXPIRES_HEADER, SEND_AT_HEADER]
        .into_iter()
        .min_by_key(distance);
    MessageError::UnknownControlHeader {
        suggestion: suggestion.unwrap_or(PRIORITY_HEADER),
        name,
    }
}
