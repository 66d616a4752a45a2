//! Reduces the connection count to what a provider accepts, then increases it gradually.

use std::time::Duration;

use crate::time::MonotonicTime;

/// Interval between increments of the limit, after an explicit or repeated refusal.
const SLOW_INCREASE_INTERVAL: Duration = Duration::from_secs(30);
/// Interval between increments after a single refusal with no stated cause, which is probably
/// transient.
const FAST_INCREASE_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct ConnectionLimit(Option<ReducedConnectionLimit>);

struct ReducedConnectionLimit {
    connection_count: usize,
    reduced_at: MonotonicTime,
    increase_interval: Duration,
}

impl ConnectionLimit {
    /// Records that a connection was refused while `other_connection_count` others were open.
    /// `is_explicit` is true if the reply cited a connection limit.
    pub fn record_refusal(
        &mut self,
        other_connection_count: usize,
        is_explicit: bool,
        now: MonotonicTime,
    ) {
        let recent_limit = self
            .0
            .as_ref()
            .filter(|limit| now - limit.reduced_at < 2 * SLOW_INCREASE_INTERVAL);
        let increase_interval = if is_explicit {
            SLOW_INCREASE_INTERVAL
        } else {
            recent_limit.map_or(FAST_INCREASE_INTERVAL, |limit| {
                SLOW_INCREASE_INTERVAL.min(2 * limit.increase_interval)
            })
        };
        self.0 = Some(ReducedConnectionLimit {
            connection_count: other_connection_count,
            reduced_at: now,
            increase_interval,
        });
    }

    pub fn compute_max_connections(&self, now: MonotonicTime) -> usize {
        let compute_current_limit = |limit: &ReducedConnectionLimit| {
            limit.connection_count
                + (now - limit.reduced_at).div_duration_f64(limit.increase_interval) as usize
        };
        self.0.as_ref().map_or(usize::MAX, compute_current_limit)
    }
}
