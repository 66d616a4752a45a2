//! Helpers that wait for progress and measure elapsed time.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

/// Polls `get_count` until it reaches `expected_count`. Fails if the count is unchanged for two
/// minutes.
pub fn wait_for_count(expected_count: usize, get_count: impl Fn() -> usize) -> Result<()> {
    let mut last_count = get_count();
    let mut last_progress_at = Instant::now();
    while last_count < expected_count {
        std::thread::sleep(Duration::from_millis(2));
        if get_count() != last_count {
            last_count = get_count();
            last_progress_at = Instant::now();
        }
        ensure!(
            last_progress_at.elapsed() < Duration::from_mins(2),
            "no progress for 2 minutes: the count is {last_count}, expected {expected_count}"
        );
    }
    Ok(())
}

pub fn measure_duration(operation: impl FnOnce() -> Result<()>) -> Result<Duration> {
    let started_at = Instant::now();
    operation().map(|()| started_at.elapsed())
}
