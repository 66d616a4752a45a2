//! The scheduler's time type.

use std::ops::{Add, Sub};
use std::time::Duration;

/// A time on the relay's monotonic clock, which continues across restarts. Arithmetic saturates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MonotonicTime(pub Duration);

impl MonotonicTime {
    /// The earliest time. A deadline of `ZERO` is always due.
    pub const ZERO: MonotonicTime = MonotonicTime(Duration::ZERO);
    pub const NEVER: MonotonicTime = MonotonicTime(Duration::MAX);
}

impl Add<Duration> for MonotonicTime {
    type Output = MonotonicTime;

    fn add(self, duration: Duration) -> MonotonicTime {
        MonotonicTime(self.0.saturating_add(duration))
    }
}

impl Sub for MonotonicTime {
    type Output = Duration;

    fn sub(self, earlier: MonotonicTime) -> Duration {
        self.0.saturating_sub(earlier.0)
    }
}
