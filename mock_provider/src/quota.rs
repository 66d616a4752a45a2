//! The three rate-limiting algorithms that providers use. The caller supplies the time.

use std::collections::VecDeque;
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum QuotaAlgorithm {
    /// Fixed window: the count resets at each multiple of `window`.
    Fixed,
    /// Sliding window: no interval of length `window` contains more than `quota` units.
    Sliding,
    /// Token bucket: `quota` tokens refill evenly over `window`.
    Bucket,
}

/// A provider-side limit of `quota` units per `window`.
#[derive(Clone, Debug)]
pub struct MockQuota {
    pub algorithm: QuotaAlgorithm,
    pub quota: usize,
    pub window: Duration,
    expiry_times: VecDeque<Duration>,
    /// The time at which the token bucket is full again.
    full_at: Duration,
}

impl MockQuota {
    pub fn new(algorithm: QuotaAlgorithm, quota: usize, window: Duration) -> MockQuota {
        MockQuota {
            algorithm,
            quota,
            window,
            expiry_times: VecDeque::new(),
            full_at: Duration::ZERO,
        }
    }

    /// Consumes one unit at `now`. If none is available, the error is the delay until one is.
    pub fn acquire_unit(&mut self, now: Duration) -> Result<(), Duration> {
        let window = self.window;
        let expires_at = match self.algorithm {
            QuotaAlgorithm::Fixed => window * (now.div_duration_f64(window) as u32 + 1),
            QuotaAlgorithm::Sliding => now + window,
            QuotaAlgorithm::Bucket => {
                let full_at = self.full_at.max(now) + window / self.quota as u32;
                if full_at > now + window {
                    return Err(full_at.saturating_sub(now).saturating_sub(window));
                }
                self.full_at = full_at;
                return Ok(());
            }
        };
        while self
            .expiry_times
            .pop_front_if(|expiry| *expiry <= now)
            .is_some()
        {}
        if let Some(excess) = self.expiry_times.len().checked_sub(self.quota) {
            return Err(self
                .expiry_times
                .get(excess)
                .map_or(window, |expiry| (*expiry).saturating_sub(now)));
        }
        self.expiry_times.push_back(expires_at);
        Ok(())
    }
}
