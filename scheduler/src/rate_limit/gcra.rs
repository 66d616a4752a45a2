//! Computes when the next evenly paced submission is due, with the generic cell rate algorithm
//! (GCRA).
//!
//! `governor` keeps a token bucket that holds about one window of time, and each submission
//! consumes its interval. A backlog sends only when the bucket is full, so it never bursts to catch
//! up. Urgent messages consume tokens at any level, so they delay the backlog by at most about one
//! window.

use std::num::NonZeroU32;
use std::time::Duration;

use governor::clock::FakeRelativeClock;
use governor::middleware::StateInformationMiddleware;
use governor::state::{InMemoryState, NotKeyed};
use governor::{Quota, RateLimiter};

use crate::time::MonotonicTime;

/// A timer may fire this late without loss of throughput. At high rates, this covers many
/// submissions.
const TIMER_TOLERANCE: Duration = Duration::from_millis(20);
const CELLS_PER_WINDOW: u32 = 1_000_000_000;
/// 10% more than a window, so that a submission that costs a whole window always fits.
const CAPACITY: NonZeroU32 = NonZeroU32::new(CELLS_PER_WINDOW / 10 * 11).unwrap();

pub struct GcraLimiter {
    governor: RateLimiter<NotKeyed, InMemoryState, FakeRelativeClock, StateInformationMiddleware>,
    cell_duration: Duration,
    /// The current time of governor's fake clock, which only `charge_time` advances.
    clock_time: MonotonicTime,
    due_at: MonotonicTime,
}

impl GcraLimiter {
    pub fn new(window: Duration) -> GcraLimiter {
        let cell_duration = Duration::from_secs(window.as_secs() + 1) / CELLS_PER_WINDOW;
        let quota = Quota::with_period(cell_duration).expect("cell_duration is non-zero");
        let clock = FakeRelativeClock::default();
        GcraLimiter {
            governor: RateLimiter::direct_with_clock(quota.allow_burst(CAPACITY), clock)
                .with_middleware(),
            cell_duration,
            clock_time: MonotonicTime::ZERO,
            due_at: MonotonicTime::ZERO,
        }
    }

    pub fn due_at(&self) -> MonotonicTime {
        self.due_at
    }

    /// Charges `duration`, at most one window, and updates `due_at`.
    pub fn charge_time(&mut self, duration: Duration, now: MonotonicTime) {
        let earliest = MonotonicTime(now.0.saturating_sub(TIMER_TOLERANCE));
        self.governor.clock().advance(earliest - self.clock_time);
        self.clock_time = self.clock_time.max(earliest);
        let cell_count =
            (duration.as_nanos() / self.cell_duration.as_nanos()).min(CELLS_PER_WINDOW.into());
        // A charge that exceeds the bucket's remaining capacity is dropped.
        if let Some(cell_count) = NonZeroU32::new(cell_count as u32)
            && let Ok(Ok(state)) = self.governor.check_n(cell_count)
        {
            let used_cell_count = CAPACITY
                .get()
                .saturating_sub(state.remaining_burst_capacity());
            self.due_at = self.clock_time + self.cell_duration * used_cell_count;
        }
    }

    /// Refunds `duration`. `governor` has no refund, so this creates a new limiter and charges it
    /// the outstanding time.
    pub fn refund_time(&mut self, duration: Duration, now: MonotonicTime) {
        if !duration.is_zero() {
            let outstanding_charge = (self.due_at + TIMER_TOLERANCE - now).saturating_sub(duration);
            *self = GcraLimiter::new(self.cell_duration * CELLS_PER_WINDOW);
            self.charge_time(outstanding_charge, now);
        }
    }
}
