//! Tracks recent messages per recipient address, for recipient limits, reserve access and flood
//! detection.
//!
//! Memory is bounded. Above the bound, the least used addresses are evicted, because they are
//! furthest from any limit.

use std::collections::HashMap;
use std::time::Duration;

use crate::queue::MIN_BULK_THRESHOLD;
use crate::rate_limit::{Cost, Limit, SlidingWindowLog, UsageRecord};
use crate::time::MonotonicTime;

/// Memory bound, in log records of about 56 bytes. Each log also counts as `WEIGHT_PER_LOG`
/// records.
const MAX_WEIGHT: usize = 160_000;
const WEIGHT_PER_LOG: usize = 4;
/// Recheck delay for a limit that is exceeded only because of messages in flight.
const IN_FLIGHT_RECHECK_DELAY: Duration = Duration::from_secs(1);
const SINGLE_MESSAGE_COST: Cost = Cost::from_message(1, 0);

/// Usage per recipient address. Addresses are compared case-insensitively.
#[derive(Default)]
pub struct RecipientLimits {
    limits: Vec<Limit>,
    /// The upstream limit that a flood would exhaust: the long limit on messages or recipients with
    /// the smallest quota.
    flood_limit: Option<Limit>,
    windows: Vec<Duration>,
    usage_by_address: HashMap<Box<str>, AddressUsage>,
    weight: usize,
}

struct AddressUsage {
    /// One log per entry of `RecipientLimits::windows`.
    window_logs: Vec<SlidingWindowLog>,
    in_flight_count: u64,
}

/// A recipient address that has used a large fraction of a long limit.
#[derive(Clone, Debug, PartialEq)]
pub struct RecipientFlood {
    pub address: String,
    pub message_count: u64,
    pub limit: Limit,
}

impl RecipientLimits {
    /// Sets the per-address `limits`, and selects the flood limit from `upstream_limits`. If the
    /// set of windows changes, each address's logs are rebuilt from its longest log.
    pub fn apply_config<'a>(
        &mut self,
        limits: &[Limit],
        upstream_limits: impl Iterator<Item = &'a Limit>,
    ) {
        self.limits = limits.into();
        self.flood_limit = upstream_limits
            .filter(|limit| limit.is_long() && limit.is_count_limit())
            .min_by_key(|limit| limit.quota)
            .copied();
        let mut windows: Vec<_> = limits
            .iter()
            .chain(&self.flood_limit)
            .map(|limit| limit.window)
            .collect();
        windows.sort();
        windows.dedup();
        if windows != self.windows {
            for usage in self.usage_by_address.values_mut() {
                let longest_log = usage.window_logs.pop();
                usage.window_logs = windows
                    .iter()
                    .map(|&window| SlidingWindowLog::new(window))
                    .collect();
                for &record in longest_log.iter().flat_map(SlidingWindowLog::records) {
                    usage
                        .window_logs
                        .iter_mut()
                        .for_each(|window_log| window_log.record_usage(record));
                }
            }
            self.windows = windows;
            self.weight = self
                .usage_by_address
                .values()
                .map(AddressUsage::compute_weight)
                .sum();
        }
    }

    /// Returns when `address` may next receive a message, or `None` if it may at `now`.
    pub fn find_blocked_until(
        &mut self,
        address: &str,
        now: MonotonicTime,
    ) -> Option<MonotonicTime> {
        if self.limits.is_empty() {
            return None;
        }
        let usage = self.usage_by_address.get_mut(&*address.to_lowercase())?;
        let find_release_time = |limit: &Limit| {
            let window_log = usage
                .window_logs
                .get_mut(self.windows.binary_search(&limit.window).ok()?)?;
            window_log.remove_expired(now);
            let excess = (window_log.total_cost().messages + usage.in_flight_count + 1)
                .checked_sub(limit.quota)
                .filter(|&excess| excess > 0)?;
            Some(if excess <= usage.in_flight_count {
                now + IN_FLIGHT_RECHECK_DELAY
            } else {
                window_log.find_release_time(excess - usage.in_flight_count, limit)?
            })
        };
        self.limits.iter().filter_map(find_release_time).max()
    }

    /// Returns whether `address` has received more than `MIN_BULK_THRESHOLD` messages in the flood
    /// limit's window.
    pub fn is_frequent_recipient(&mut self, address: &str, now: MonotonicTime) -> bool {
        let Some(window_index) = self.find_flood_window_index() else {
            return false;
        };
        self.usage_by_address
            .get_mut(&*address.to_lowercase())
            .is_some_and(|usage| {
                usage.count_messages(window_index, now) > MIN_BULK_THRESHOLD.into()
            })
    }

    /// Counts one message in flight to `address`, until `settle_reservation`.
    pub fn reserve_quota(&mut self, address: &str) {
        if !self.windows.is_empty() {
            let usage = self
                .usage_by_address
                .entry(address.to_lowercase().into())
                .or_insert_with(|| {
                    self.weight += WEIGHT_PER_LOG * self.windows.len();
                    AddressUsage {
                        window_logs: self
                            .windows
                            .iter()
                            .map(|&window| SlidingWindowLog::new(window))
                            .collect(),
                        in_flight_count: 0,
                    }
                });
            usage.in_flight_count += 1;
        }
    }

    pub fn settle_reservation(&mut self, address: &str, was_sent: bool, now: MonotonicTime) {
        if self.usage_by_address.is_empty() {
            return;
        }
        if let Some(usage) = self.usage_by_address.get_mut(&*address.to_lowercase()) {
            usage.in_flight_count = usage.in_flight_count.saturating_sub(1);
            for window_log in usage.window_logs.iter_mut().filter(|_| was_sent) {
                window_log.record_usage(UsageRecord {
                    recorded_at: now,
                    cost: SINGLE_MESSAGE_COST,
                });
                self.weight += 1;
            }
        }
        if self.weight > MAX_WEIGHT {
            self.evict_least_used(now);
        }
    }

    /// Returns the most used active address, if it has used over a quarter of the flood limit and
    /// more than `4 * MIN_BULK_THRESHOLD` messages.
    pub fn detect_flood(&mut self, now: MonotonicTime) -> Option<RecipientFlood> {
        let (limit, window_index) = self.flood_limit.zip(self.find_flood_window_index())?;
        // A flood that has been inactive for an hour needs no operator action.
        let is_active = |usage: &AddressUsage| {
            usage.window_logs[window_index]
                .records()
                .back()
                .is_some_and(|last_record| now - last_record.recorded_at < Duration::from_hours(1))
        };
        let active_addresses = self
            .usage_by_address
            .iter_mut()
            .filter(|(_, usage)| is_active(usage));
        let (message_count, address) = active_addresses
            .map(|(address, usage)| (usage.count_messages(window_index, now), address))
            .max()?;
        let exceeds_threshold =
            message_count > limit.quota / 4 && message_count > 4 * u64::from(MIN_BULK_THRESHOLD);
        exceeds_threshold.then(|| RecipientFlood {
            address: address.to_string(),
            message_count,
            limit,
        })
    }

    fn find_flood_window_index(&self) -> Option<usize> {
        self.windows.binary_search(&self.flood_limit?.window).ok()
    }

    fn evict_least_used(&mut self, now: MonotonicTime) {
        let count_total_messages = |usage: &mut AddressUsage| {
            (0..usage.window_logs.len())
                .map(|window_index| usage.count_messages(window_index, now))
                .sum::<u64>()
        };
        let mut ranked_addresses: Vec<_> = self
            .usage_by_address
            .drain()
            .map(|(address, mut usage)| {
                (
                    usage.in_flight_count > 0,
                    count_total_messages(&mut usage),
                    address,
                    usage,
                )
            })
            .collect();
        ranked_addresses.sort_unstable_by_key(|(is_in_flight, message_count, ..)| {
            std::cmp::Reverse((*is_in_flight, *message_count))
        });
        self.weight = 0;
        for (is_in_flight, _, address, usage) in ranked_addresses {
            if is_in_flight || self.weight < MAX_WEIGHT / 2 {
                self.weight += usage.compute_weight();
                self.usage_by_address.insert(address, usage);
            }
        }
    }
}

impl AddressUsage {
    /// Returns this address's part of `RecipientLimits::weight`.
    fn compute_weight(&self) -> usize {
        self.window_logs
            .iter()
            .map(|window_log| WEIGHT_PER_LOG + window_log.records().len())
            .sum()
    }

    fn count_messages(&mut self, window_index: usize, now: MonotonicTime) -> u64 {
        self.window_logs[window_index].remove_expired(now);
        self.window_logs[window_index].total_cost().messages
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn apply_config_recomputes_weight_of_rebuilt_logs() {
        let mut recipient_limits = RecipientLimits::default();
        let now = MonotonicTime(Duration::from_hours(1));
        let limits = ["3/1h", "5/2h", "9/3h"].map(|text| text.parse().unwrap());
        recipient_limits.apply_config(&limits[..1], std::iter::empty());
        recipient_limits.reserve_quota("user@example.net");
        recipient_limits.settle_reservation("user@example.net", true, now);
        for log_count in [3, 1, 0] {
            recipient_limits.apply_config(&limits[..log_count], std::iter::empty());
            assert_eq!(recipient_limits.weight, log_count * (WEIGHT_PER_LOG + 1));
        }
    }

    #[test]
    fn recipient_limit_holds_in_bounded_memory_with_many_addresses() {
        let mut recipient_limits = RecipientLimits::default();
        let now = MonotonicTime(Duration::from_hours(1));
        recipient_limits.apply_config(&["3/1h".parse().unwrap()], std::iter::empty());
        let mut try_send = |address: &str| {
            let is_allowed = recipient_limits.find_blocked_until(address, now).is_none();
            if is_allowed {
                recipient_limits.reserve_quota(address);
                recipient_limits.settle_reservation(address, true, now);
            }
            is_allowed
        };
        let mut flood_sent_count = 0;
        for index in 0..100_000 {
            assert!(try_send(&format!("user{index}@example.net")));
            flood_sent_count += u32::from(
                index % 1000 == 0
                    && try_send(["admins@example.com", "Admins@Example.com"][index / 1000 % 2]),
            );
        }
        assert_eq!(flood_sent_count, 3);
        assert!(recipient_limits.usage_by_address.len() <= MAX_WEIGHT / WEIGHT_PER_LOG);
        assert_eq!(
            recipient_limits.find_blocked_until("admins@example.com", now),
            Some(now + Duration::from_hours(1))
        );
    }
}
