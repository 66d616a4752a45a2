//! A sliding window log of usage. A record never expires early.
//!
//! Records in the same thousandth of the window are merged, and take the latest timestamp. This
//! bounds a log to about 1000 records, and wastes at most 0.1% of the quota.

use std::collections::VecDeque;
use std::time::Duration;

use super::{Cost, Limit};
use crate::time::MonotonicTime;

const BUCKET_COUNT: u32 = 1000;

/// A cost that was charged at `recorded_at`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UsageRecord {
    pub recorded_at: MonotonicTime,
    pub cost: Cost,
}

impl UsageRecord {
    /// Returns this record's bucket index for `window`. Indexes wrap slightly after one window, so
    /// a store that keeps the latest record per index holds the whole log.
    pub fn compute_bucket_index(&self, window: Duration) -> u32 {
        (self.compute_bucket_sequence(window) % u128::from(BUCKET_COUNT + 2)) as u32
    }

    /// Like [`UsageRecord::compute_bucket_index`], but does not wrap.
    pub fn compute_bucket_sequence(&self, window: Duration) -> u128 {
        self.recorded_at.0.as_nanos() / (window / BUCKET_COUNT).as_nanos().max(1)
    }
}

pub struct SlidingWindowLog {
    window: Duration,
    records: VecDeque<UsageRecord>,
    total_cost: Cost,
}

impl SlidingWindowLog {
    pub fn new(window: Duration) -> SlidingWindowLog {
        SlidingWindowLog {
            window,
            records: VecDeque::new(),
            total_cost: Cost::ZERO,
        }
    }

    pub fn total_cost(&self) -> Cost {
        self.total_cost
    }

    pub fn records(&self) -> &VecDeque<UsageRecord> {
        &self.records
    }

    pub fn record_usage(&mut self, record: UsageRecord) {
        self.total_cost = self.total_cost + record.cost;
        match self.records.back_mut() {
            Some(last_record)
                if last_record.compute_bucket_sequence(self.window)
                    >= record.compute_bucket_sequence(self.window) =>
            {
                *last_record = UsageRecord {
                    recorded_at: last_record.recorded_at.max(record.recorded_at),
                    cost: last_record.cost + record.cost,
                };
            }
            _ => self.records.push_back(record),
        }
    }

    /// Removes the records that are at least one window old at `now`, and returns their total cost.
    pub fn remove_expired(&mut self, now: MonotonicTime) -> Cost {
        let previous_total = self.total_cost;
        while let Some(record) = self
            .records
            .pop_front_if(|record| record.recorded_at + self.window <= now)
        {
            self.total_cost = self.total_cost - record.cost;
        }
        previous_total - self.total_cost
    }

    /// Returns when `units` of `limit` will have expired, or `None` if the log contains fewer.
    pub fn find_release_time(&self, units: u64, limit: &Limit) -> Option<MonotonicTime> {
        let mut released_units = 0;
        let last_record = self.records.iter().find(|record| {
            released_units += record.cost.count_units(limit);
            released_units >= units
        });
        last_record.map(|record| record.recorded_at + self.window)
    }
}
