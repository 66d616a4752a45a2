//! The rate limiter interface, for a quota that is local or shared between relays.
//!
//! Quota is reserved from before MAIL until the provider's reply, and stays charged for one window
//! after the reply. However late the provider counts a submission, it therefore cannot exceed the
//! quota of the next window.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Channel, Cost, Limit, UsageRecord};
use crate::time::MonotonicTime;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Quota {
    pub limits: Vec<Limit>,
    /// The fraction of each long limit that a backlog may not use, from 0 to 1.
    pub reserve: f64,
}

/// How much of a long limit's reserve a message may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ReserveAccess {
    /// None of the reserve.
    Backlog,
    /// The first half of the reserve.
    Normal,
    /// The whole reserve.
    High,
}

impl ReserveAccess {
    /// Returns the units of `limit` that this access level may use, at least 1. `reserve` is the
    /// reserved fraction.
    pub fn compute_allowance(self, limit: &Limit, reserve: f64) -> u64 {
        let withheld_fraction = match self {
            _ if !limit.is_long() => 0.0,
            ReserveAccess::Backlog => reserve,
            ReserveAccess::Normal => reserve / 2.0,
            ReserveAccess::High => 0.0,
        };
        // The epsilon prevents 29% of 100 from rounding down to 28.
        let withheld_units = (limit.quota as f64 * withheld_fraction + 1e-6) as u64;
        limit.quota.saturating_sub(withheld_units).max(1)
    }
}

/// A message's priority at a rate limiter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QuotaPriority {
    pub reserve_access: ReserveAccess,
    /// An urgent message does not wait for the pacer, but is charged to it.
    pub is_urgent: bool,
}

/// Why a cost cannot be reserved now, and when to check again.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RateLimitWait {
    pub until: MonotonicTime,
    /// The blocking limit. `None` if the adaptive rate is the cause.
    pub limit: Option<Limit>,
}

/// The limiter state that must survive a restart or a change of limits.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Usage {
    /// Usage records by window length, oldest first.
    pub records: BTreeMap<Duration, Vec<UsageRecord>>,
    pub reserved: Cost,
}

impl Usage {
    /// Returns the records that best cover `window`: those of the shortest window that is at least
    /// as long, or else of the longest.
    pub fn find_records_for_window(&self, window: Duration) -> &[UsageRecord] {
        let next_longer = self.records.range(window..).next();
        let nearest = next_longer.or(self.records.last_key_value());
        nearest.map_or(&[], |(_, records)| records)
    }
}

/// A provider's report on one of its limits. It includes other clients' traffic.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ReportedQuota {
    pub limit: Limit,
    pub remaining: Option<u64>,
    /// `None` for a sliding window.
    pub resets_in: Option<Duration>,
}

/// An adaptive rate below the configured limit, which leaves capacity for other traffic.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ReducedRate {
    pub channel: Channel,
    /// The submissions that a backlog may make per `window`.
    pub submissions_per_window: f64,
    pub window: Duration,
}

/// The status of a limiter that several relays share.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SharedLimiterStatus {
    /// The number of relays last seen, including this one.
    pub relays: usize,
    /// Why this relay has fallen back to its own fraction of the quota, if it has.
    pub problem: Option<String>,
}

/// Ensures that no interval as long as a limit's window contains more than its quota. No method
/// blocks.
pub trait RateLimiter: Send {
    /// Checks whether `cost` may be reserved at `now`. It may be called for several messages with
    /// the same `now`.
    fn check_quota(
        &mut self,
        cost: Cost,
        priority: QuotaPriority,
        now: MonotonicTime,
    ) -> Result<(), RateLimitWait>;

    /// Reserves `cost`, which `check_quota` has just allowed.
    fn reserve_quota(&mut self, cost: Cost, priority: QuotaPriority, now: MonotonicTime);

    /// Ends the reservation of `reserved`: charges `consumed` and refunds the remainder.
    fn settle_reservation(&mut self, reserved: Cost, consumed: Cost, now: MonotonicTime);

    /// Records that nothing on `channel` waits for this limiter: there are no messages, or
    /// something else blocks them.
    fn mark_idle(&mut self, channel: Channel);

    /// Records that messages are waiting through a pause, an outage or a restart. They resume at an
    /// even rate.
    fn enable_even_pacing(&mut self, _channel: Channel) {}

    /// Records a throttle that pauses `channel` until `resumes_at`. Called once per pause.
    fn record_throttle(&mut self, channel: Channel, resumes_at: MonotonicTime, now: MonotonicTime);

    /// Applies the provider's report on a limit. Called after the reservation of the submission
    /// that returned it is settled.
    fn apply_reported_quota(&mut self, reported: ReportedQuota, now: MonotonicTime);

    /// Returns the maximum units of `limit` that one submission with `reserve_access` can use.
    fn compute_allowance(&self, limit: &Limit, reserve_access: ReserveAccess) -> u64;

    /// Returns this relay's own usage.
    fn get_usage(&self) -> Usage;

    /// Returns the part of the usage that one `settle_reservation` call can change: each window's
    /// latest record, and the reserved cost.
    fn get_latest_usage(&self) -> Usage;

    /// Returns each configured or reported limit with its remaining units.
    fn list_remaining_quota(&mut self, now: MonotonicTime) -> Vec<(Limit, u64)>;

    /// Estimates the time to send a backlog of `cost`, considering only limits and pacing.
    fn estimate_drain_time(&mut self, cost: Cost, now: MonotonicTime) -> Duration;

    /// Returns the adaptive rate of `channel`, if it is below the limits.
    fn get_reduced_rate(&self, channel: Channel, now: MonotonicTime) -> Option<ReducedRate>;

    /// Publishes a provider's Retry-After deadline to the other relays. An `_until` in the past
    /// clears it.
    fn publish_retry_after(
        &mut self,
        _channel: Channel,
        _reason: &str,
        _until: MonotonicTime,
        _now: MonotonicTime,
    ) {
    }

    /// Returns the reason and deadline of the latest Retry-After from another relay, which may have
    /// passed. `MonotonicTime::ZERO` means that an operator cleared it there, so this relay must
    /// clear its own.
    fn get_shared_retry_after(&self, _channel: Channel) -> Option<(String, MonotonicTime)> {
        None
    }

    /// Returns `None` unless the limiter is shared between relays.
    fn get_shared_status(&self) -> Option<SharedLimiterStatus> {
        None
    }
}
