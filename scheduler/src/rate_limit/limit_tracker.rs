//! Tracks the local and provider-reported usage of one limit.

use std::time::Duration;

use super::burst::BurstLimiter;
use super::provider_usage::ProviderUsage;
use super::{
    Cost, Limit, QuotaPriority, ReportedQuota, ReserveAccess, SlidingWindowLog, Usage, UsageRecord,
};
use crate::time::MonotonicTime;

pub struct LimitTracker {
    limit: Limit,
    window_log: SlidingWindowLog,
    reserve: f64,
    burst_limiter: Option<BurstLimiter>,
    provider_usage: Option<ProviderUsage>,
}

impl LimitTracker {
    pub fn new(limit: Limit, reserve: f64, usage: &Usage, now: MonotonicTime) -> LimitTracker {
        let mut tracker = LimitTracker {
            limit,
            window_log: SlidingWindowLog::new(limit.window),
            reserve,
            burst_limiter: BurstLimiter::new(limit),
            provider_usage: None,
        };
        for &record in usage.find_records_for_window(limit.window) {
            tracker.record_usage(record);
        }
        tracker.remove_expired(now);
        tracker
    }

    pub fn limit(&self) -> Limit {
        self.limit
    }

    pub fn window_log(&self) -> &SlidingWindowLog {
        &self.window_log
    }

    pub fn record_usage(&mut self, record: UsageRecord) {
        self.window_log.remove_expired(record.recorded_at);
        self.window_log.record_usage(record);
        if let Some(burst_limiter) = &mut self.burst_limiter {
            burst_limiter.record_usage(record);
        }
        if let Some(provider_usage) = &mut self.provider_usage {
            provider_usage.record_units(record.cost.count_units(&self.limit));
        }
    }

    pub fn apply_reported_quota(
        &mut self,
        reported: ReportedQuota,
        reserved: Cost,
        now: MonotonicTime,
    ) {
        self.remove_expired(now);
        let reserved_units = reserved.count_units(&self.limit);
        self.provider_usage = ProviderUsage::new(
            reported,
            self.provider_usage,
            &self.window_log,
            reserved_units,
            now,
        )
        .or(self.provider_usage);
    }

    /// Returns when to check again, or `None` if `cost` can be reserved at `now` in addition to
    /// `reserved`.
    pub fn find_blocked_until(
        &mut self,
        cost: Cost,
        reserved: Cost,
        priority: QuotaPriority,
        now: MonotonicTime,
    ) -> Option<MonotonicTime> {
        let units = cost.count_units(&self.limit);
        if units == 0 {
            return None;
        }
        self.remove_expired(now);
        let reserved_units = reserved.count_units(&self.limit);
        let required_units = reserved_units.saturating_add(units);
        // A cost that exceeds the allowance is allowed in an otherwise empty window, or it could
        // never be sent.
        let compute_excess = |used_units: u64, quota| {
            let allowance = self
                .compute_allowance(quota, priority.reserve_access)
                .max(units);
            used_units
                .saturating_add(required_units)
                .saturating_sub(allowance)
        };
        let log_deadline = self.compute_release_time(
            compute_excess(self.count_recorded_units(), self.limit.quota),
            now,
        );
        let provider_deadline = self.provider_usage.map(|provider_usage| {
            match compute_excess(
                provider_usage.estimate_used_units(self.count_recorded_units()),
                provider_usage.get_quota(),
            ) {
                0 if priority.is_urgent => now,
                0 => provider_usage.compute_earliest_send_time(required_units),
                excess_units if provider_usage.get_rolling_external_units() > 0 => self
                    .compute_release_time(excess_units, now)
                    .min(provider_usage.expires_at()),
                _ => provider_usage.expires_at(),
            }
        });
        let burst_deadline = self
            .burst_limiter
            .as_mut()
            .and_then(|burst_limiter| burst_limiter.find_blocked_until(units, reserved_units, now));
        Some(log_deadline)
            .max(provider_deadline)
            .max(burst_deadline)
            .filter(|until| *until > now)
    }

    /// Returns the units that this relay has used, plus `reserved`.
    pub fn count_used_units(&mut self, reserved: Cost, now: MonotonicTime) -> u64 {
        self.remove_expired(now);
        self.count_recorded_units()
            .saturating_add(reserved.count_units(&self.limit))
    }

    pub fn count_remaining_units(&mut self, reserved: Cost, now: MonotonicTime) -> u64 {
        self.remove_expired(now);
        let local_remaining = self.limit.quota.saturating_sub(self.count_recorded_units());
        let compute_provider_remaining = |provider_usage: ProviderUsage| {
            provider_usage
                .get_quota()
                .saturating_sub(provider_usage.estimate_used_units(self.count_recorded_units()))
        };
        let remaining_units = self
            .provider_usage
            .map_or(local_remaining, compute_provider_remaining)
            .min(local_remaining);
        remaining_units.saturating_sub(reserved.count_units(&self.limit))
    }

    /// Estimates the time to send a backlog of `cost`. Each window repeats the pattern of the
    /// coming one: available units first, then used units as they expire.
    pub fn estimate_drain_time(&mut self, cost: Cost, now: MonotonicTime) -> Duration {
        let Some(units_before_last) = cost.count_units(&self.limit).checked_sub(1) else {
            return Duration::ZERO;
        };
        let used_units = self.limit.quota - self.count_remaining_units(Cost::ZERO, now);
        let allowance = self.compute_allowance(self.limit.quota, ReserveAccess::Backlog);
        let window_count = u32::try_from(units_before_last / allowance).unwrap_or(u32::MAX);
        let final_window_units = used_units.saturating_add(units_before_last % allowance + 1);
        let final_window_time = match (
            final_window_units.saturating_sub(allowance),
            &self.burst_limiter,
        ) {
            (0, None) => Duration::ZERO,
            (0, Some(burst_limiter)) => burst_limiter
                .compute_min_interval(final_window_units)
                .saturating_sub(burst_limiter.compute_min_interval(used_units)),
            (excess, _) => self.compute_release_time(excess, now) - now,
        };
        // Other clients' usage, which the provider reported, is not in the log.
        let reset_time = self.provider_usage.filter(|provider_usage| {
            final_window_units > allowance
                && provider_usage.estimate_used_units(self.count_recorded_units())
                    > self.count_recorded_units()
                && provider_usage.get_rolling_external_units() == 0
        });
        let final_window_time = reset_time.map_or(final_window_time, |provider_usage| {
            provider_usage.expires_at() - now
        });
        self.limit
            .window
            .saturating_mul(window_count)
            .saturating_add(final_window_time)
    }

    fn compute_allowance(&self, quota: u64, reserve_access: ReserveAccess) -> u64 {
        reserve_access.compute_allowance(
            &Limit {
                quota,
                ..self.limit
            },
            self.reserve,
        )
    }

    fn count_recorded_units(&self) -> u64 {
        self.window_log.total_cost().count_units(&self.limit)
    }

    /// Returns when `units` will have expired. Units that are still reserved take a whole window.
    fn compute_release_time(&self, units: u64, now: MonotonicTime) -> MonotonicTime {
        if units == 0 {
            return now;
        }
        let release_time = self.window_log.find_release_time(units, &self.limit);
        release_time.unwrap_or(now + self.limit.window)
    }

    fn remove_expired(&mut self, now: MonotonicTime) {
        self.window_log.remove_expired(now);
        self.provider_usage
            .take_if(|provider_usage| provider_usage.expires_at() <= now);
    }
}
