//! Recognizes a campaign whose subjects differ by the rate at which its messages arrive.

use std::time::Duration;

use super::flow_classifier::{MIN_BULK_THRESHOLD, compute_hash};
use crate::time::MonotonicTime;

const MAX_TEMPLATE_WORDS: usize = 16;

/// Detects a run of messages that match no signature and arrive within the idle gap of each other.
#[derive(Default)]
pub struct BurstDetector {
    message_count: u32,
    last_arrived_at: MonotonicTime,
    /// Hashes of the words common to the first `MIN_BULK_THRESHOLD` subjects, as in "Ann, your
    /// weekly digest".
    template: Vec<u64>,
    from_hash: CommonAttribute,
    connection_id: CommonAttribute,
}

/// An attribute that the first `MIN_BULK_THRESHOLD` messages of a burst may have in common.
#[derive(Default)]
struct CommonAttribute {
    value: Option<u64>,
    mismatch_count: u32,
}

impl CommonAttribute {
    /// Records the `value` of a message that follows `message_count` messages of the burst. Returns
    /// whether it excludes the message. After `MIN_BULK_THRESHOLD` exclusions, the attribute is
    /// assumed to vary within the burst.
    fn record_value(&mut self, value: Option<u64>, message_count: u32) -> bool {
        if message_count == 0 {
            *self = CommonAttribute {
                value,
                mismatch_count: 0,
            };
        } else if self.value.is_some() && self.value != value {
            if message_count >= MIN_BULK_THRESHOLD && self.mismatch_count < MIN_BULK_THRESHOLD {
                self.mismatch_count += 1;
                return true;
            }
            self.value = None;
        }
        false
    }
}

impl BurstDetector {
    /// Records a message. Returns whether it belongs to a burst of more than `MIN_BULK_THRESHOLD`
    /// messages.
    pub fn classify_message(
        &mut self,
        subject: &str,
        from_hash: u64,
        connection_id: Option<u64>,
        idle_gap: Duration,
        now: MonotonicTime,
    ) -> bool {
        let word_hashes: Vec<_> = subject
            .split(|c: char| !c.is_alphabetic())
            .filter(|word| !word.is_empty())
            .take(MAX_TEMPLATE_WORDS)
            .map(compute_hash)
            .collect();
        let common_word_count = self
            .template
            .iter()
            .filter(|word| word_hashes.contains(word))
            .count();
        if now - self.last_arrived_at >= idle_gap || self.message_count == 0 {
            self.message_count = 0;
            self.template = word_hashes;
        } else if self.message_count < MIN_BULK_THRESHOLD {
            self.template.retain(|word| word_hashes.contains(word));
        } else if !self.template.is_empty() && 2 * common_word_count <= self.template.len() {
            return false;
        }
        let is_other_address = self
            .from_hash
            .record_value(Some(from_hash), self.message_count);
        let is_other_connection = self
            .connection_id
            .record_value(connection_id, self.message_count);
        if is_other_address || is_other_connection {
            return false;
        }
        self.message_count = self.message_count.saturating_add(1);
        self.last_arrived_at = now;
        self.message_count > MIN_BULK_THRESHOLD
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn burst_excludes_only_first_messages_of_other_connections() {
        let mut burst = BurstDetector::default();
        let mut count_exclusions = |connection_id| {
            let mut is_in_burst = || {
                burst.classify_message(
                    "",
                    0,
                    Some(connection_id),
                    Duration::from_secs(1),
                    MonotonicTime::ZERO,
                )
            };
            (0..100).filter(|_| !is_in_burst()).count()
        };
        assert_eq!([1, 2, 3].map(&mut count_exclusions), [5, 5, 0]);
    }
}
