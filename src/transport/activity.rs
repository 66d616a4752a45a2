//! Tracks connection activity, to distinguish a slow provider from a stalled one.

use std::ops::ControlFlow;
use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use scheduler::STALL_TIMEOUT;
use tokio::time::{Instant, timeout_at};

/// The time at which the peer last replied or accepted bytes.
#[derive(Clone, Default)]
pub struct ActivityTracker(Arc<Mutex<Option<Instant>>>);

impl ActivityTracker {
    pub fn record_activity(&self) {
        *self.lock_last_activity() = Some(Instant::now());
    }

    /// Awaits `future`, and calls `on_stall` after each [`STALL_TIMEOUT`] without recorded
    /// activity.
    pub async fn monitor_stalls<T>(
        &self,
        future: impl Future<Output = T>,
        on_stall: impl Fn(),
    ) -> T {
        let handle_stall = |_| {
            on_stall();
            ControlFlow::<!>::Continue(())
        };
        let Ok(output) = self.run_watchdog(pin!(future), handle_stall).await;
        output
    }

    /// Like [`ActivityTracker::monitor_stalls`], but drops `future` and returns `None` after
    /// `timeout` without recorded activity. `timeout` is rounded up to a multiple of
    /// [`STALL_TIMEOUT`].
    pub async fn monitor_stalls_with_timeout<T>(
        &self,
        future: impl Future<Output = T>,
        timeout: Duration,
        on_stall: impl Fn(),
    ) -> Option<T> {
        let handle_stall = |stall_duration| {
            on_stall();
            if stall_duration < timeout {
                ControlFlow::Continue(())
            } else {
                ControlFlow::Break(())
            }
        };
        self.run_watchdog(pin!(future), handle_stall).await.ok()
    }

    /// Awaits `future`. After each [`STALL_TIMEOUT`] without recorded activity, calls
    /// `handle_stall` with the total duration of the stall, and returns `Err` if it breaks.
    async fn run_watchdog<T, B>(
        &self,
        mut future: Pin<&mut impl Future<Output = T>>,
        handle_stall: impl Fn(Duration) -> ControlFlow<B>,
    ) -> Result<T, B> {
        let mut idle_since = Instant::now();
        let mut stall_duration = Duration::ZERO;
        loop {
            if let Ok(output) = timeout_at(idle_since + STALL_TIMEOUT, &mut future).await {
                return Ok(output);
            }
            let last_activity = *self.lock_last_activity();
            if let Some(active_at) = last_activity.filter(|&active_at| active_at > idle_since) {
                idle_since = active_at;
                stall_duration = Duration::ZERO;
                continue;
            }
            stall_duration += STALL_TIMEOUT;
            if let ControlFlow::Break(reason) = handle_stall(stall_duration) {
                return Err(reason);
            }
            idle_since = Instant::now();
        }
    }

    fn lock_last_activity(&self) -> MutexGuard<'_, Option<Instant>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
