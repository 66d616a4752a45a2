//! Enforces quotas and paces backlogs. See `docs/pacing.md` for the algorithm.

mod adaptive_rate;
mod burst;
mod cost;
mod gcra;
mod limit;
mod limit_tracker;
mod limiter;
mod local;
mod pacer;
mod persistent_limiter;
mod provider_usage;
mod recipient_limits;
mod sender_limits;
mod sliding_window;

pub use burst::BurstLimiter;
pub use cost::{Channel, Cost};
pub use limit::{InvalidLimitError, Limit, LimitUnit};
pub use limiter::{
    Quota, QuotaPriority, RateLimitWait, RateLimiter, ReducedRate, ReportedQuota, ReserveAccess,
    SharedLimiterStatus, Usage,
};
pub use local::LocalRateLimiter;
pub use recipient_limits::RecipientFlood;
pub use sliding_window::UsageRecord;

pub(crate) use persistent_limiter::{PersistentLimiter, PriorUsage};
pub(crate) use sender_limits::{SenderLimits, SubmissionMember};
pub(crate) use sliding_window::SlidingWindowLog;
