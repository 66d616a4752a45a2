//! Retry backoff and the retry time limit: the `[retry]` configuration table.

use std::time::Duration;

use fastrand::Rng;

use crate::time::MonotonicTime;

/// Exponential backoff from `initial_delay` to `max_delay`, with ±20% jitter to desynchronize
/// retries.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Backoff {
    pub initial_delay: Duration,
    pub max_delay: Duration,
}

impl Backoff {
    /// Returns the delay after `failure_count` earlier failures, without jitter.
    pub fn compute_base_delay(&self, failure_count: u32) -> Duration {
        self.initial_delay
            .saturating_mul(1 << failure_count.min(30))
            .min(self.max_delay)
    }

    pub fn compute_jittered_delay(&self, failure_count: u32, rng: &mut Rng) -> Duration {
        let base_delay = self.compute_base_delay(failure_count);
        base_delay
            .mul_f64(0.8 + 0.4 * rng.f64())
            .min(self.max_delay)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RetryConfig {
    pub upstream_backoff: Backoff,
    pub message_backoff: Backoff,
    pub give_up_after: Duration,
}

impl Default for RetryConfig {
    fn default() -> RetryConfig {
        RetryConfig {
            upstream_backoff: Backoff {
                initial_delay: Duration::from_secs(1),
                max_delay: Duration::from_mins(5),
            },
            message_backoff: Backoff {
                initial_delay: Duration::from_secs(30),
                max_delay: Duration::from_mins(30),
            },
            // RFC 5321 §4.5.4.1 asks for at least four to five days.
            give_up_after: Duration::from_hours(5 * 24),
        }
    }
}

/// The retry state of one recipient after temporary failures.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Deferral {
    pub attempt_count: u32,
    pub due_at: MonotonicTime,
    /// The end of the delay that the provider requested. No retry may precede it.
    pub retry_after_deadline: MonotonicTime,
    /// The time of the first deferral, from which `give_up_after` is measured.
    pub first_deferred_at: Option<MonotonicTime>,
}

impl RetryConfig {
    /// Lowers the initial message delay to the upstream's, for a message that is unlikely to have
    /// caused the failure.
    pub fn with_short_backoff(mut self) -> RetryConfig {
        self.message_backoff.initial_delay = self
            .message_backoff
            .initial_delay
            .min(self.upstream_backoff.initial_delay);
        self
    }

    /// Raises the message backoff, short or not, to at least `min_delay`.
    pub fn with_min_delay(mut self, min_delay: Duration) -> RetryConfig {
        self.upstream_backoff.initial_delay = self.upstream_backoff.initial_delay.max(min_delay);
        self.message_backoff = Backoff {
            initial_delay: self.message_backoff.initial_delay.max(min_delay),
            max_delay: self.message_backoff.max_delay.max(min_delay),
        };
        self
    }

    /// Returns the retry state after one more failure, or `None` if `give_up_after` has
    /// elapsed since the first. The delay is at least `retry_after`.
    pub fn compute_next_deferral(
        &self,
        previous: Deferral,
        retry_after: Option<Duration>,
        now: MonotonicTime,
        rng: &mut Rng,
    ) -> Option<Deferral> {
        let backoff_delay = self
            .message_backoff
            .compute_jittered_delay(previous.attempt_count, rng)
            .max(retry_after.unwrap_or_default());
        let first_deferred_at = previous.first_deferred_at.unwrap_or(now);
        (now - first_deferred_at < self.give_up_after).then(|| Deferral {
            attempt_count: previous.attempt_count + 1,
            due_at: now + backoff_delay,
            retry_after_deadline: retry_after.map_or(MonotonicTime::ZERO, |delay| now + delay),
            first_deferred_at: Some(first_deferred_at),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn message_backoff_grows_exponentially_and_ends_after_five_days() {
        let retry_config = RetryConfig::default();
        let mut rng = Rng::with_seed(1);
        let compute_next = |previous: &Deferral| {
            retry_config.compute_next_deferral(*previous, None, previous.due_at, &mut rng)
        };
        let due_times: Vec<_> = std::iter::successors(Some(Deferral::default()), compute_next)
            .map(|deferral| deferral.due_at)
            .collect();
        let delays: Vec<_> = due_times
            .windows(2)
            .map(|pair| (pair[1] - pair[0]).as_secs())
            .collect();
        assert!(
            (24..=36).contains(&delays[0]) && (48..=72).contains(&delays[1]),
            "{delays:?}"
        );
        assert!(
            delays[7..]
                .iter()
                .all(|delay| (1440..=1800).contains(delay))
                && delays[8..].iter().any(|delay| *delay != delays[7])
        );
        assert_eq!(due_times.last().unwrap().0.as_secs() / 3600, 120);
    }
}
