//! Polls a condition and fails the test on timeout.

use std::thread;
use std::time::{Duration, Instant};

/// Timeout for conditions, socket reads and child processes. Only a failing test reaches it.
pub const WAIT_TIMEOUT: Duration = Duration::from_secs(60);

/// Polls `condition` until it returns true. Panics with `description` after [`WAIT_TIMEOUT`]; as on
/// any panic, each `TestRelay` then prints its log.
#[track_caller]
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    let start_time = Instant::now();
    while !condition() {
        assert!(
            start_time.elapsed() < WAIT_TIMEOUT,
            "timed out waiting until {description}"
        );
        thread::sleep(
            (start_time.elapsed() / 10).clamp(Duration::from_millis(5), Duration::from_millis(200)),
        );
    }
}
