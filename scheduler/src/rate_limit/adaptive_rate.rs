//! Estimates the rate that a provider accepts from its throttles.

use std::time::Duration;

use super::{Cost, SlidingWindowLog, UsageRecord};
use crate::time::MonotonicTime;

/// A throttle sets the rate to this fraction of the achieved rate.
const DECREASE_FACTOR: f64 = 0.97;
/// The relative rate increase for each window without a throttle. After the last entry, the
/// estimate is discarded.
const INCREASE_SCHEDULE: [f64; 13] = [
    0.01, 0.01, 0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64, 1.0, 1.0, 1.0, 1.0,
];
/// The start index in `INCREASE_SCHEDULE` after the maximum decrease (to half), whose cause is
/// probably transient.
const FAST_RECOVERY_INDEX: usize = 6;
/// A pause longer than both this and the window is attributed to a long quota, and does not change
/// the rate.
const MAX_RATE_PAUSE: Duration = Duration::from_mins(2);
const MAX_ESTIMATED_WINDOW: Duration = Duration::from_secs(64);
/// Throttles that have recurred for this long are expected to continue.
const MIN_STABLE_PERIOD: Duration = Duration::from_mins(1);

pub struct AdaptiveRate {
    /// The provider's window: taken from a limit, or else estimated from the pauses.
    window: Duration,
    acceptance_log: SlidingWindowLog,
    /// When sending last started, after a pause or a long idle period.
    sending_started_at: MonotonicTime,
    /// The first throttle since the last acceptance.
    first_throttle: Option<FirstThrottle>,
    /// Submissions per second, and the end of the pause that ended the measurement.
    rate: Option<(f64, MonotonicTime)>,
    /// With no limit, a single throttle may be transient. The rate applies only after a second
    /// throttle while the estimate is still valid.
    is_confirmed: bool,
    /// The first and the latest of the throttles that each came while the previous estimate applied.
    throttle_period: (MonotonicTime, MonotonicTime),
    increase_schedule: &'static [f64],
}

#[derive(Clone, Copy)]
struct FirstThrottle {
    throttled_at: MonotonicTime,
    sending_started_at: MonotonicTime,
    rate: Option<f64>,
}

impl AdaptiveRate {
    pub fn new(window: Duration) -> AdaptiveRate {
        AdaptiveRate {
            window,
            acceptance_log: SlidingWindowLog::new(window.max(MAX_RATE_PAUSE) * 2),
            sending_started_at: MonotonicTime::ZERO,
            first_throttle: None,
            rate: None,
            is_confirmed: false,
            throttle_period: Default::default(),
            increase_schedule: &INCREASE_SCHEDULE,
        }
    }

    pub fn window(&self) -> Duration {
        self.window
    }

    /// Returns the rate in submissions per second, or `None` if no confirmed estimate applies at
    /// `now`.
    pub fn get_confirmed_rate(&self, now: MonotonicTime) -> Option<f64> {
        self.estimate_rate(now).filter(|_| self.is_confirmed)
    }

    /// Estimates when `submission_count` submissions that start at `start` end, at no more than
    /// `max_rate` per second. The rate rises on schedule, unless throttles keep it where it is.
    pub fn estimate_end_time(
        &self,
        submission_count: u64,
        max_rate: f64,
        start: MonotonicTime,
    ) -> MonotonicTime {
        let Some((_, since)) = self.rate else {
            return start;
        };
        let (first_throttled_at, last_throttled_at) = self.throttle_period;
        let is_stable = last_throttled_at - first_throttled_at >= MIN_STABLE_PERIOD
            && self.increase_schedule.len() == INCREASE_SCHEDULE.len();
        let mut time = start.max(since);
        let mut remaining_count = submission_count as f64;
        loop {
            let rate = self
                .estimate_rate(time)
                .map_or(max_rate, |rate| rate.min(max_rate));
            let remaining_time =
                Duration::try_from_secs_f64(remaining_count / rate).unwrap_or(Duration::MAX);
            if is_stable || rate == max_rate || remaining_time <= self.window {
                return time + remaining_time;
            }
            let step = self
                .window
                .mul_f64(1.0 - (time - since).div_duration_f64(self.window).fract())
                + Duration::from_millis(1);
            remaining_count = (remaining_count - rate * step.as_secs_f64()).max(0.0);
            time = time + step;
        }
    }

    fn estimate_rate(&self, now: MonotonicTime) -> Option<f64> {
        let (rate, since) = self.rate?;
        let elapsed_window_count = (now - since).div_duration_f64(self.window) as usize;
        let increases = self.increase_schedule.get(..elapsed_window_count)?;
        Some(
            increases
                .iter()
                .fold(rate, |rate, increase| rate * (1.0 + increase)),
        )
    }

    pub fn record_acceptances(&mut self, submission_count: u64, now: MonotonicTime) {
        self.acceptance_log.remove_expired(now);
        if self.acceptance_log.records().is_empty() {
            self.sending_started_at = now;
        }
        self.acceptance_log.record_usage(UsageRecord {
            recorded_at: now,
            cost: Cost::from_message(0, 0) * submission_count,
        });
        if now >= self.sending_started_at {
            self.first_throttle = None;
        }
    }

    /// Updates the estimate for a throttle that pauses sending until `resumes_at`. `allowed_rate`
    /// is the submissions per second that the limits allow, if there are any.
    pub fn record_throttle(
        &mut self,
        allowed_rate: Option<f64>,
        resumes_at: MonotonicTime,
        now: MonotonicTime,
    ) {
        let rate = self.get_confirmed_rate(now).or(allowed_rate);
        if self.first_throttle.is_none() {
            let is_recurring = self.estimate_rate(now).is_some();
            self.is_confirmed = allowed_rate.is_some() || is_recurring;
            self.throttle_period = (
                if is_recurring {
                    self.throttle_period.0
                } else {
                    now
                },
                now,
            );
        }
        let first_throttle = *self.first_throttle.get_or_insert(FirstThrottle {
            throttled_at: now,
            sending_started_at: self.sending_started_at,
            rate,
        });
        self.sending_started_at = resumes_at;
        let pause = resumes_at - first_throttle.throttled_at;
        if pause > self.window.max(MAX_RATE_PAUSE) {
            return;
        }
        let cycle_duration = resumes_at - first_throttle.sending_started_at;
        if pause > self.window {
            self.window = cycle_duration.clamp(pause, pause * 2);
        } else if allowed_rate.is_none()
            && cycle_duration > self.window * 2
            && self.window * 2 <= MAX_ESTIMATED_WINDOW
        {
            // A token bucket returns short delays regardless of its window. A longer window tests
            // its rate less often.
            self.window *= 2;
        }
        // The time between the ends of two pauses is a whole number of fixed windows.
        let measurement_interval = if cycle_duration < self.window * 2 {
            cycle_duration.max(self.window)
        } else {
            self.window
        };
        // Retry-After is rounded up, which must not exclude the window's first submission from the
        // interval.
        let measurement_interval =
            measurement_interval + (measurement_interval / 50).min(Duration::from_secs(1));
        let records = self.acceptance_log.records().iter().rev();
        let recent_records =
            records.take_while(|record| record.recorded_at + measurement_interval >= resumes_at);
        let accepted_count: u64 = recent_records.map(|record| record.cost.messages).sum();
        let achieved_rate = accepted_count as f64 / measurement_interval.as_secs_f64();
        // One window that other traffic filled does not predict the next, so decrease by at most
        // half.
        let half_rate = first_throttle.rate.unwrap_or(0.0) / 2.0;
        let rate = (achieved_rate * DECREASE_FACTOR).max(half_rate);
        self.increase_schedule = &INCREASE_SCHEDULE[if rate > half_rate {
            0
        } else {
            FAST_RECOVERY_INDEX
        }..];
        self.rate = rate.is_normal().then(|| {
            (
                rate.max(1.0 / measurement_interval.as_secs_f64()),
                resumes_at,
            )
        });
    }
}
