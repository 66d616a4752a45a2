//! The rate limiter for a quota that only this relay uses: one tracker per limit, and one pacer per
//! channel.

use std::time::Duration;

use super::limit_tracker::LimitTracker;
use super::pacer::Pacer;
use super::{
    Channel, Cost, Limit, Quota, QuotaPriority, RateLimitWait, RateLimiter, ReducedRate,
    ReportedQuota, ReserveAccess, Usage, UsageRecord,
};
use crate::time::MonotonicTime;

pub struct LocalRateLimiter {
    configured_quota: Quota,
    /// The limits that the provider reported: at most one short and one long limit per unit.
    reported_limits: Vec<Limit>,
    trackers: Vec<LimitTracker>,
    pacers: [Pacer; 2],
    reserved: Cost,
    /// With no limits there is no log, but the first reported limit must count the submission that
    /// returned it.
    last_record: Option<UsageRecord>,
}

impl LocalRateLimiter {
    /// Creates a limiter from earlier `usage`. `usage.reserved` stays reserved until it is settled.
    pub fn new(quota: &Quota, usage: &Usage, now: MonotonicTime) -> LocalRateLimiter {
        let create_tracker = |&limit| LimitTracker::new(limit, quota.reserve, usage, now);
        let mut limiter = LocalRateLimiter {
            configured_quota: quota.clone(),
            reported_limits: Vec::new(),
            trackers: quota.limits.iter().map(create_tracker).collect(),
            pacers: Channel::ALL.map(|channel| Pacer::new(channel, &quota.limits)),
            reserved: usage.reserved,
            last_record: None,
        };
        let was_sending = |tracker: &LimitTracker| {
            !tracker.limit().is_long() && tracker.window_log().total_cost() != Cost::ZERO
        };
        if limiter.trackers.iter().any(was_sending) {
            limiter
                .pacers
                .iter_mut()
                .for_each(|pacer| pacer.extend_even_pacing(now));
        }
        limiter
    }

    /// Returns the quota with the limits currently in effect, including reported ones.
    pub fn get_effective_quota(&self) -> Quota {
        Quota {
            limits: self
                .trackers
                .iter()
                .map(super::limit_tracker::LimitTracker::limit)
                .collect(),
            reserve: self.configured_quota.reserve,
        }
    }

    /// Returns each limit with the units that this relay has used or reserved.
    pub fn list_used_quota(&mut self, now: MonotonicTime) -> Vec<(Limit, u64)> {
        let count_used = |tracker: &mut LimitTracker| {
            (
                tracker.limit(),
                tracker.count_used_units(self.reserved, now),
            )
        };
        self.trackers.iter_mut().map(count_used).collect()
    }

    /// Returns when `units` of `limit` will have expired, or `None` if fewer are recorded.
    pub fn find_release_time(&self, units: u64, limit: &Limit) -> Option<MonotonicTime> {
        let tracker = self
            .trackers
            .iter()
            .find(|tracker| tracker.limit() == *limit)?;
        tracker.window_log().find_release_time(units, limit)
    }

    pub fn reserved(&self) -> Cost {
        self.reserved
    }

    /// Returns the configured limits, lowered where the provider reports less, followed by the
    /// limits that are only reported.
    fn compute_effective_limits(&self) -> Vec<Limit> {
        let mut limits = self.configured_quota.limits.clone();
        for reported in &self.reported_limits {
            match limits
                .iter_mut()
                .find(|limit| limit.has_same_unit_and_window(reported))
            {
                Some(configured) => configured.quota = configured.quota.min(reported.quota),
                None => limits.push(*reported),
            }
        }
        limits
    }

    fn add_reported_limit(&mut self, limit: Limit, now: MonotonicTime) {
        self.reported_limits.retain(|existing| {
            existing.unit != limit.unit || existing.is_long() != limit.is_long()
        });
        self.reported_limits.push(limit);
        let limits = self.compute_effective_limits();
        let mut usage = self.get_usage();
        if usage.records.is_empty() {
            usage
                .records
                .insert(limit.window, Vec::from_iter(self.last_record));
        }
        let mut previous_trackers = std::mem::take(&mut self.trackers);
        for &limit in &limits {
            self.trackers.push(
                match previous_trackers
                    .iter()
                    .position(|tracker| tracker.limit() == limit)
                {
                    Some(index) => previous_trackers.swap_remove(index),
                    None => LimitTracker::new(limit, self.configured_quota.reserve, &usage, now),
                },
            );
        }
        self.pacers
            .iter_mut()
            .for_each(|pacer| pacer.set_limits(&limits));
    }

    pub fn get_pacer_mut(&mut self, channel: Channel) -> &mut Pacer {
        &mut self.pacers[channel as usize]
    }

    fn collect_usage(&self, max_record_count: usize) -> Usage {
        let collect_records = |tracker: &LimitTracker| {
            let records = tracker.window_log().records();
            let records = records.range(records.len().saturating_sub(max_record_count)..);
            (tracker.limit().window, records.copied().collect())
        };
        Usage {
            records: self.trackers.iter().map(collect_records).collect(),
            reserved: self.reserved,
        }
    }
}

impl RateLimiter for LocalRateLimiter {
    fn check_quota(
        &mut self,
        cost: Cost,
        priority: QuotaPriority,
        now: MonotonicTime,
    ) -> Result<(), RateLimitWait> {
        let pacer = &mut self.pacers[cost.get_channel() as usize];
        let pacer_wait = pacer
            .find_blocked_until(cost, now)
            .filter(|_| !priority.is_urgent);
        let limit_waits = self.trackers.iter_mut().filter_map(|tracker| {
            let until = tracker.find_blocked_until(cost, self.reserved, priority, now)?;
            Some((until, Some(tracker.limit())))
        });
        let Some((until, limit)) = limit_waits
            .chain(pacer_wait)
            .max_by_key(|(until, _)| *until)
        else {
            return Ok(());
        };
        let wait = RateLimitWait { until, limit };
        pacer.record_wait(wait, priority, now);
        Err(wait)
    }

    fn reserve_quota(&mut self, cost: Cost, _priority: QuotaPriority, now: MonotonicTime) {
        self.reserved = self.reserved + cost;
        self.get_pacer_mut(cost.get_channel())
            .charge_cost(cost, now);
    }

    fn settle_reservation(&mut self, reserved: Cost, consumed: Cost, now: MonotonicTime) {
        self.reserved = self.reserved - reserved;
        self.get_pacer_mut(reserved.get_channel())
            .settle_reservation(reserved, consumed, now);
        if consumed != Cost::ZERO {
            let record = UsageRecord {
                recorded_at: now,
                cost: consumed,
            };
            self.trackers
                .iter_mut()
                .for_each(|tracker| tracker.record_usage(record));
            self.last_record = Some(record);
        }
    }

    /// Does nothing: no other relay waits for this limiter.
    fn mark_idle(&mut self, _channel: Channel) {}

    fn enable_even_pacing(&mut self, channel: Channel) {
        self.get_pacer_mut(channel).enable_even_pacing();
    }

    fn record_throttle(&mut self, channel: Channel, resumes_at: MonotonicTime, now: MonotonicTime) {
        self.get_pacer_mut(channel).record_throttle(resumes_at, now);
    }

    fn apply_reported_quota(&mut self, reported: ReportedQuota, now: MonotonicTime) {
        if !reported.limit.is_within_bounds() {
            return;
        }
        if !self.reported_limits.contains(&reported.limit) {
            self.add_reported_limit(reported.limit, now);
        }
        for tracker in &mut self.trackers {
            if tracker.limit().has_same_unit_and_window(&reported.limit) {
                tracker.apply_reported_quota(reported, self.reserved, now);
            }
        }
    }

    fn compute_allowance(&self, limit: &Limit, reserve_access: ReserveAccess) -> u64 {
        reserve_access.compute_allowance(limit, self.configured_quota.reserve)
    }

    fn get_usage(&self) -> Usage {
        self.collect_usage(usize::MAX)
    }

    fn get_latest_usage(&self) -> Usage {
        self.collect_usage(1)
    }

    fn list_remaining_quota(&mut self, now: MonotonicTime) -> Vec<(Limit, u64)> {
        let count_remaining = |tracker: &mut LimitTracker| {
            (
                tracker.limit(),
                tracker.count_remaining_units(self.reserved, now),
            )
        };
        self.trackers.iter_mut().map(count_remaining).collect()
    }

    fn estimate_drain_time(&mut self, cost: Cost, now: MonotonicTime) -> Duration {
        let limit_times = self
            .trackers
            .iter_mut()
            .map(|tracker| tracker.estimate_drain_time(cost, now));
        let pacer_times = self
            .pacers
            .iter()
            .map(|pacer| pacer.estimate_drain_time(cost, now));
        limit_times.chain(pacer_times).max().unwrap_or_default()
    }

    fn get_reduced_rate(&self, channel: Channel, now: MonotonicTime) -> Option<ReducedRate> {
        self.pacers[channel as usize].get_reduced_rate(now)
    }
}

#[cfg(test)]
mod tests;
