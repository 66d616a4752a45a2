//! Paces a backlog evenly after a pause, and below the limits after a throttle.
//!
//! Quota that became available during a pause must not be used in one burst. It would then expire
//! in one burst in every later window, leaving no quota for other traffic.

use std::time::Duration;

use super::adaptive_rate::AdaptiveRate;
use super::gcra::GcraLimiter;
use super::{Channel, Cost, Limit, QuotaPriority, RateLimitWait, ReducedRate};
use crate::time::MonotonicTime;

/// Paces the submissions of one channel.
pub struct Pacer {
    channel: Channel,
    /// The short limits that apply to this channel's submissions.
    limits: Vec<Limit>,
    adaptive_rate: AdaptiveRate,
    /// Even pacing lasts until the backlog has not had to wait for one whole window.
    even_pacing_until: MonotonicTime,
    is_even_pacing_pending: bool,
    gcra: GcraLimiter,
}

impl Pacer {
    pub fn new(channel: Channel, limits: &[Limit]) -> Pacer {
        let mut pacer = Pacer {
            channel,
            limits: Vec::new(),
            adaptive_rate: AdaptiveRate::new(Duration::ZERO),
            even_pacing_until: MonotonicTime::ZERO,
            is_even_pacing_pending: false,
            gcra: GcraLimiter::new(Duration::ZERO),
        };
        pacer.set_limits(limits);
        pacer
    }

    pub fn set_limits(&mut self, limits: &[Limit]) {
        let min_cost = self.get_min_cost();
        let is_applicable = |limit: &&Limit| !limit.is_long() && min_cost.count_units(limit) > 0;
        self.limits = limits.iter().filter(is_applicable).copied().collect();
        if self.get_longest_window() > self.adaptive_rate.window() {
            self.adaptive_rate = AdaptiveRate::new(self.get_longest_window());
            self.gcra = GcraLimiter::new(self.get_longest_window());
        }
    }

    /// Records that messages are blocked by something other than a short limit. Even pacing starts
    /// at the next `find_blocked_until`.
    pub fn enable_even_pacing(&mut self) {
        self.is_even_pacing_pending = true;
    }

    /// Extends even pacing to one window after `resumes_at`.
    pub fn extend_even_pacing(&mut self, resumes_at: MonotonicTime) {
        self.even_pacing_until = self
            .even_pacing_until
            .max(resumes_at + self.get_longest_window());
    }

    pub fn record_throttle(&mut self, resumes_at: MonotonicTime, now: MonotonicTime) {
        self.enable_even_pacing();
        let tightest_limit = self.find_tightest_limit(self.get_min_cost());
        let allowed_rate =
            tightest_limit.map(|(slot_interval, _)| slot_interval.as_secs_f64().recip());
        self.adaptive_rate
            .record_throttle(allowed_rate, resumes_at, now);
        self.gcra = GcraLimiter::new(self.adaptive_rate.window());
    }

    /// Returns when a backlog's next submission is due, if that is after `now`, and the limit that
    /// determines the rate (`None` for the adaptive rate).
    pub fn find_blocked_until(
        &mut self,
        cost: Cost,
        now: MonotonicTime,
    ) -> Option<(MonotonicTime, Option<Limit>)> {
        if std::mem::take(&mut self.is_even_pacing_pending) {
            self.extend_even_pacing(now);
        }
        let (_, limit) = self.compute_interval(cost, now)?;
        (self.gcra.due_at() > now).then_some((self.gcra.due_at(), limit))
    }

    /// Records that a message must wait. A wait for a long limit counts as a pause. Any other
    /// non-urgent wait shows that the backlog persists, and extends even pacing.
    pub fn record_wait(
        &mut self,
        wait: RateLimitWait,
        priority: QuotaPriority,
        now: MonotonicTime,
    ) {
        if wait.limit.is_some_and(|limit| limit.is_long()) {
            self.enable_even_pacing();
        } else if !priority.is_urgent && self.is_pacing_evenly(now) {
            self.extend_even_pacing(wait.until);
        }
    }

    pub fn is_pacing_evenly(&self, now: MonotonicTime) -> bool {
        self.is_even_pacing_pending
            || now < self.even_pacing_until
            || self.adaptive_rate.get_confirmed_rate(now).is_some()
    }

    /// Returns the time to charge for `cost`. Zero while pacing is inactive.
    pub fn compute_charge(&self, cost: Cost, now: MonotonicTime) -> Duration {
        self.compute_interval(cost, now)
            .map_or(Duration::ZERO, |paced_interval| paced_interval.0)
    }

    pub fn compute_refund(&self, reserved: Cost, consumed: Cost, now: MonotonicTime) -> Duration {
        self.compute_charge(reserved, now)
            .saturating_sub(self.compute_charge(consumed, now))
    }

    /// Returns the maximum outstanding charge that urgent messages can accumulate: one window.
    pub fn get_max_charge(&self) -> Duration {
        self.adaptive_rate.window()
    }

    pub fn charge_cost(&mut self, cost: Cost, now: MonotonicTime) {
        self.gcra.charge_time(self.compute_charge(cost, now), now);
    }

    pub fn settle_reservation(&mut self, reserved: Cost, consumed: Cost, now: MonotonicTime) {
        self.gcra
            .refund_time(self.compute_refund(reserved, consumed, now), now);
        if consumed != Cost::ZERO {
            self.record_acceptances(1, now);
        }
    }

    /// Records `submission_count` accepted submissions, from this relay or one that shares its
    /// rate.
    pub fn record_acceptances(&mut self, submission_count: u64, now: MonotonicTime) {
        if submission_count > 0 {
            self.adaptive_rate.record_acceptances(submission_count, now);
        }
    }

    pub fn estimate_drain_time(&self, cost: Cost, now: MonotonicTime) -> Duration {
        let submission_count = self.count_submissions(cost);
        match self.compute_interval(cost, now) {
            Some((_, None)) if submission_count > 0 => {
                let max_rate = self
                    .find_tightest_limit(cost)
                    .map_or(f64::INFINITY, |(interval, _)| {
                        submission_count as f64 / interval.as_secs_f64()
                    });
                self.adaptive_rate.estimate_end_time(
                    submission_count - 1,
                    max_rate,
                    self.gcra.due_at().max(now),
                ) - now
            }
            Some((total_interval, _)) if submission_count > 0 => {
                let last_interval = total_interval.div_f64(submission_count as f64);
                (self.gcra.due_at() - now)
                    .saturating_add(total_interval.saturating_sub(last_interval))
            }
            _ => Duration::ZERO,
        }
    }

    pub fn get_reduced_rate(&self, now: MonotonicTime) -> Option<ReducedRate> {
        let rate = self.adaptive_rate.get_confirmed_rate(now)?;
        let (_, limit) = self.compute_interval(self.get_min_cost(), now)?;
        let window = match self.get_longest_window() {
            Duration::ZERO => Duration::from_mins(1),
            window => window,
        };
        limit.is_none().then_some(ReducedRate {
            channel: self.channel,
            submissions_per_window: rate * window.as_secs_f64(),
            window,
        })
    }

    /// Returns the pacing interval for `cost` and the limit that determines it (`None` for the
    /// adaptive rate). Returns `None` while pacing is inactive.
    fn compute_interval(
        &self,
        cost: Cost,
        now: MonotonicTime,
    ) -> Option<(Duration, Option<Limit>)> {
        if !self.is_pacing_evenly(now) {
            return None;
        }
        let rate = self.adaptive_rate.get_confirmed_rate(now);
        let adaptive_interval = rate.map(|rate| {
            (
                convert_seconds_to_duration(self.count_submissions(cost) as f64 / rate),
                None,
            )
        });
        let limit_interval = self
            .find_tightest_limit(cost)
            .map(|(interval, limit)| (interval, Some(limit)));
        adaptive_interval
            .into_iter()
            .chain(limit_interval)
            .max_by_key(|paced_interval| paced_interval.0)
    }

    fn find_tightest_limit(&self, cost: Cost) -> Option<(Duration, Limit)> {
        let compute_limit_interval = |&limit: &Limit| {
            let window_fraction = cost.count_units(&limit) as f64 / limit.quota as f64;
            (
                convert_seconds_to_duration(window_fraction * limit.window.as_secs_f64()),
                limit,
            )
        };
        self.limits
            .iter()
            .map(compute_limit_interval)
            .max_by_key(|paced_interval| paced_interval.0)
    }

    fn get_longest_window(&self) -> Duration {
        let windows = self.limits.iter().map(|limit| limit.window);
        windows.max().unwrap_or_default()
    }

    fn count_submissions(&self, cost: Cost) -> u64 {
        match self.channel {
            Channel::Single => cost.messages,
            Channel::Batch => cost.batches,
        }
    }

    fn get_min_cost(&self) -> Cost {
        match self.channel {
            Channel::Single => Cost::from_message(1, 1),
            Channel::Batch => Cost::from_batch(1, 1, 1),
        }
    }
}

/// Returns `Duration::MAX` if `seconds` is out of range.
fn convert_seconds_to_duration(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)
}
