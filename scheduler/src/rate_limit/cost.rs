//! The cost of a submission, in every unit that a limit can count.

use std::ops::{Add, Mul, Sub};

use super::{Limit, LimitUnit};

/// An upstream's submission method. Each channel has its own circuit breaker and its own short
/// request limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Channel {
    /// One message per submission, over SMTP or HTTPS.
    Single,
    Batch,
}

impl Channel {
    pub const ALL: [Channel; 2] = [Channel::Single, Channel::Batch];
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cost {
    /// Single submissions. One DATA command counts once, regardless of its recipient count.
    pub messages: u64,
    pub recipients: u64,
    pub bytes: u64,
    pub batches: u64,
    /// The messages contained in `batches`.
    pub batched_messages: u64,
}

impl Cost {
    pub const ZERO: Cost = Cost {
        messages: 0,
        recipients: 0,
        bytes: 0,
        batches: 0,
        batched_messages: 0,
    };

    pub const fn from_message(recipient_count: usize, bytes: u64) -> Cost {
        Cost {
            messages: 1,
            recipients: recipient_count as u64,
            bytes,
            ..Cost::ZERO
        }
    }

    pub const fn from_batch(message_count: usize, recipient_count: usize, bytes: u64) -> Cost {
        Cost {
            messages: 0,
            batches: 1,
            batched_messages: message_count as u64,
            ..Cost::from_message(recipient_count, bytes)
        }
    }

    /// Returns the units that this cost consumes of `limit`. A short limit on messages counts
    /// single requests only, because batches have a separate limit.
    pub fn count_units(self, limit: &Limit) -> u64 {
        match limit.unit {
            LimitUnit::Messages if limit.is_long() => self.messages + self.batched_messages,
            LimitUnit::Messages => self.messages,
            LimitUnit::Recipients => self.recipients,
            LimitUnit::Bytes => self.bytes,
            LimitUnit::Batches => self.batches,
        }
    }

    pub fn get_channel(self) -> Channel {
        if self.batches > 0 {
            Channel::Batch
        } else {
            Channel::Single
        }
    }

    fn combine_fields(self, other: Cost, operation: impl Fn(u64, u64) -> u64) -> Cost {
        Cost {
            messages: operation(self.messages, other.messages),
            recipients: operation(self.recipients, other.recipients),
            bytes: operation(self.bytes, other.bytes),
            batches: operation(self.batches, other.batches),
            batched_messages: operation(self.batched_messages, other.batched_messages),
        }
    }
}

impl Add for Cost {
    type Output = Cost;

    fn add(self, other: Cost) -> Cost {
        self.combine_fields(other, u64::saturating_add)
    }
}

impl Sub for Cost {
    type Output = Cost;

    fn sub(self, other: Cost) -> Cost {
        self.combine_fields(other, u64::saturating_sub)
    }
}

impl Mul<u64> for Cost {
    type Output = Cost;

    fn mul(self, factor: u64) -> Cost {
        self.combine_fields(self, |units, _| units.saturating_mul(factor))
    }
}
