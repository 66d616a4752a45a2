//! Reasons why ready messages are not being sent.

use crate::rate_limit::{Limit, RateLimitWait, ReserveAccess};
use crate::time::MonotonicTime;

/// Why a ready message cannot be sent to an upstream now.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DispatchDelay {
    /// The circuit breaker blocks the message until this time.
    Fault(MonotonicTime),
    /// The circuit is open, and one submission is already probing the upstream.
    ProbeInFlight,
    RateLimit(RateLimitWait),
}

impl DispatchDelay {
    pub fn get_deadline(self) -> MonotonicTime {
        match self {
            DispatchDelay::Fault(until) | DispatchDelay::RateLimit(RateLimitWait { until, .. }) => {
                until
            }
            DispatchDelay::ProbeInFlight => MonotonicTime::NEVER,
        }
    }

    pub fn get_long_limit(self) -> Option<Limit> {
        match self {
            DispatchDelay::RateLimit(wait) => wait.limit.filter(Limit::is_long),
            _ => None,
        }
    }
}

/// Mail of the normal or high lane is waiting for a long limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct QuotaExhaustion {
    pub limit: Limit,
    /// How much of the reserve the first blocked message may use. That part is exhausted too.
    pub reserve_access: ReserveAccess,
    pub since: MonotonicTime,
    pub until: MonotonicTime,
}
