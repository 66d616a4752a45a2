//! The provider's latest report on a limit. It reveals other clients' traffic before a throttle
//! does.

use std::time::Duration;

use super::{Limit, ReportedQuota, SlidingWindowLog};
use crate::time::MonotonicTime;

/// Providers round the time until a reset up to a multiple of this.
const RESET_GRANULARITY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub struct ProviderUsage {
    limit: Limit,
    reported_at: MonotonicTime,
    /// The report does not apply after this time.
    expires_at: MonotonicTime,
    /// The units that the provider had counted. `external_units` of them came from other clients.
    reported_units: u64,
    external_units: u64,
    units_since_report: u64,
    is_sliding_window: bool,
}

impl ProviderUsage {
    pub fn new(
        reported: ReportedQuota,
        previous: Option<ProviderUsage>,
        window_log: &SlidingWindowLog,
        reserved_units: u64,
        now: MonotonicTime,
    ) -> Option<ProviderUsage> {
        let limit = reported.limit;
        let reported_units = limit.quota.saturating_sub(reported.remaining?);
        let mut expires_at = now + reported.resets_in.unwrap_or(limit.window).min(limit.window);
        let is_sliding_window = reported.resets_in.is_none();
        // Of several rounded reports on one window, the earliest reset time is the most accurate.
        if let Some(previous) = previous
            && !is_sliding_window
            && previous.reported_units < reported_units
            && previous.expires_at > now
            && previous.expires_at + RESET_GRANULARITY > expires_at
        {
            expires_at = expires_at.min(previous.expires_at);
        }
        let records = window_log.records().iter().rev();
        let local_units = records
            .take_while(|record| {
                is_sliding_window
                    || record.recorded_at + limit.window + RESET_GRANULARITY > expires_at
            })
            .fold(0, |sum: u64, record| {
                sum.saturating_add(record.cost.count_units(&limit))
            });
        Some(ProviderUsage {
            limit,
            reported_at: now,
            expires_at,
            reported_units,
            external_units: reported_units
                .saturating_sub(local_units.saturating_add(reserved_units)),
            units_since_report: 0,
            is_sliding_window,
        })
    }

    pub fn expires_at(&self) -> MonotonicTime {
        self.expires_at
    }

    pub fn record_units(&mut self, units: u64) {
        self.units_since_report = self.units_since_report.saturating_add(units);
    }

    pub fn get_quota(&self) -> u64 {
        self.limit.quota
    }

    /// Estimates the provider's current count, given the `local_units` in this relay's log.
    pub fn estimate_used_units(&self, local_units: u64) -> u64 {
        if self.is_sliding_window {
            self.external_units.saturating_add(local_units)
        } else {
            self.reported_units.saturating_add(self.units_since_report)
        }
    }

    /// Returns other clients' usage of a sliding window, whose expiry time is unknown. Zero for a
    /// fixed window.
    pub fn get_rolling_external_units(&self) -> u64 {
        if self.is_sliding_window {
            self.external_units
        } else {
            0
        }
    }

    /// Returns when a backlog may use `units` more, leaving enough quota for the external traffic
    /// expected until the reset.
    pub fn compute_earliest_send_time(&self, units: u64) -> MonotonicTime {
        if self.external_units == 0 || self.is_sliding_window || self.limit.is_long() {
            return MonotonicTime::ZERO;
        }
        let remaining_time = self.expires_at - self.reported_at;
        let elapsed_time = self
            .limit
            .window
            .saturating_sub(remaining_time)
            .max(self.limit.window / 10);
        let expected_external_units =
            self.external_units as f64 * remaining_time.div_duration_f64(elapsed_time);
        // The standard deviation of a Poisson arrival count is the square root of its mean.
        let available_units = (self.limit.quota - self.reported_units) as f64
            - expected_external_units
            - expected_external_units.sqrt();
        let required_units = self.units_since_report.saturating_add(units) as f64;
        self.reported_at
            + remaining_time.mul_f64(required_units / available_units.max(required_units).max(1.0))
    }
}
