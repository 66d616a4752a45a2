//! Identifier newtypes.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// Identifies a flow: similar messages from one sender. The value is the flow's start time in
/// microseconds.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct FlowId(pub u64);

/// A message's queue id: its flow and its index in that flow.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct MessageId {
    pub flow: FlowId,
    pub index: u32,
}

/// An index into `Message::recipients`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RecipientId(pub u32);

/// The name of an `[[upstream]]`. It is stable across reloads.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct UpstreamId(pub Arc<str>);

/// The name of a `[[sender]]`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SenderId(pub Arc<str>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SubmissionId(pub u64);

/// The random idempotency key of a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BatchKey(pub u128);

impl MessageId {
    /// The highest index that fits in the text form.
    pub const MAX_INDEX: u32 = 0xFF_FFFF;

    /// Returns the id of the first message of `flow`.
    pub fn from_flow(flow: FlowId) -> MessageId {
        MessageId { flow, index: 0 }
    }

    pub fn get_next_id(self) -> MessageId {
        MessageId {
            index: self.index.saturating_add(1),
            ..self
        }
    }
}

/// The width is fixed, so that no id is a substring of another in a log search.
impl fmt::Display for MessageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:013X}{:06X}", self.flow.0, self.index)
    }
}

/// The text that could not be parsed as a `MessageId`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a queue id, which is 19 hexadecimal digits")]
pub struct ParseMessageIdError(String);

impl FromStr for MessageId {
    type Err = ParseMessageIdError;

    fn from_str(text: &str) -> Result<MessageId, ParseMessageIdError> {
        let number = u128::from_str_radix(text, 16)
            .ok()
            .filter(|_| text.len() >= 19);
        let id = number.and_then(|number| {
            let flow = FlowId((number >> 24).try_into().ok()?);
            Some(MessageId {
                flow,
                index: number as u32 & MessageId::MAX_INDEX,
            })
        });
        id.ok_or_else(|| ParseMessageIdError(text.into()))
    }
}

impl fmt::Display for UpstreamId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Display for SenderId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Display for BatchKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn message_id_parse_error_quotes_input() {
        assert_eq!(
            "1F".parse::<MessageId>().unwrap_err().to_string(),
            r#""1F" is not a queue id, which is 19 hexadecimal digits"#
        );
    }
}
