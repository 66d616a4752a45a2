//! Limits bursts within a short limit's window, so that quota keeps becoming available for urgent
//! messages.
//!
//! No interval may contain more than half the quota, plus the other half in proportion to the
//! interval's length. Half the quota may therefore be sent at once, and the next unit is always
//! available within two slot intervals (`window / quota`).

use std::collections::VecDeque;
use std::time::Duration;

use super::{Limit, UsageRecord};
use crate::time::MonotonicTime;

pub struct BurstLimiter {
    limit: Limit,
    /// The sum of all units ever recorded.
    total_units: u64,
    /// The starts of the intervals that may become the tightest constraint. The oldest is currently
    /// the tightest.
    interval_starts: VecDeque<IntervalStart>,
}

#[derive(Clone, Copy)]
struct IntervalStart {
    record: UsageRecord,
    units_before: u64,
}

impl BurstLimiter {
    /// Returns `None` for a long limit, which has no burst limiting.
    pub fn new(limit: Limit) -> Option<BurstLimiter> {
        (!limit.is_long()).then(|| BurstLimiter {
            limit,
            total_units: 0,
            interval_starts: VecDeque::new(),
        })
    }

    pub fn record_usage(&mut self, record: UsageRecord) {
        let Limit { window, .. } = self.limit;
        self.remove_expired(record.recorded_at);
        let is_same_bucket = |last_start: &IntervalStart| {
            last_start.record.compute_bucket_sequence(window)
                >= record.compute_bucket_sequence(window)
        };
        if !self.interval_starts.back().is_some_and(is_same_bucket) {
            // An interval that is within the refill rate so far can never be tighter than one that
            // starts now.
            while let Some(last_start) = self.interval_starts.back()
                && last_start.record.recorded_at
                    + self.compute_refill_time(self.total_units - last_start.units_before)
                    <= record.recorded_at
            {
                self.interval_starts.pop_back();
            }
            self.interval_starts.push_back(IntervalStart {
                record,
                units_before: self.total_units,
            });
        }
        self.total_units = self
            .total_units
            .saturating_add(record.cost.count_units(&self.limit));
    }

    /// Returns when to check again, or `None` if `units` can be sent at `now` in addition to
    /// `reserved_units`.
    pub fn find_blocked_until(
        &mut self,
        units: u64,
        reserved_units: u64,
        now: MonotonicTime,
    ) -> Option<MonotonicTime> {
        self.remove_expired(now);
        // A cost above the burst size would never be allowed, so it is capped at the burst size.
        let required_units = reserved_units.saturating_add(units.min(self.get_burst_size()));
        let tightest_deadline = self.interval_starts.front().map(|start| {
            let used_units = self.total_units - start.units_before;
            start.record.recorded_at
                + self.compute_min_interval(used_units.saturating_add(required_units))
        });
        let until = tightest_deadline
            .unwrap_or(now)
            .max(now + self.compute_min_interval(required_units));
        (until > now).then_some(until)
    }

    /// Returns the length of the shortest interval that may contain `units`.
    pub fn compute_min_interval(&self, units: u64) -> Duration {
        self.compute_refill_time(units.saturating_sub(self.get_burst_size()))
            .min(self.limit.window)
    }

    pub fn get_burst_size(&self) -> u64 {
        self.limit.quota.div_ceil(2)
    }

    /// Returns the number of equal steps in which the second half of the quota is released. The
    /// last step ends the window.
    pub fn count_steps(&self) -> u64 {
        self.limit.quota - self.get_burst_size() + 1
    }

    /// Returns the time to refill `units` at the rate that releases the second half of the quota.
    fn compute_refill_time(&self, units: u64) -> Duration {
        let nanos =
            self.limit.window.as_nanos() * u128::from(units) / u128::from(self.count_steps());
        Duration::from_nanos(nanos.try_into().unwrap_or(u64::MAX))
    }

    fn remove_expired(&mut self, now: MonotonicTime) {
        let is_expired =
            |start: &mut IntervalStart| start.record.recorded_at + self.limit.window <= now;
        while self.interval_starts.pop_front_if(is_expired).is_some() {}
    }
}
