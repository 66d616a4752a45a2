//! The relay's clock. Wall-clock steps do not affect it, so they cannot refill a quota or expire
//! mail.
//!
//! It follows `CLOCK_BOOTTIME`, the monotonic clock that counts a suspend, including across restarts.
//! It uses the wall clock only to measure the time elapsed across a reboot, and never goes
//! backwards.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use jiff::Timestamp;
use minicbor::{Decode, Encode};
use rustix::time::{ClockId, clock_gettime};

use scheduler::MonotonicTime;

use crate::storage::MetadataStore;

const METADATA_KEY: &str = "clock";

/// Simultaneous readings of the relay's clock, the system's monotonic clock and the wall clock. The
/// latest one is stored in the spool.
#[derive(Clone, Debug, Encode, Decode)]
#[cbor(map)]
pub struct ClockAnchor {
    #[n(0)]
    relay_time: Duration,
    /// Names the kernel's boot and its clock. Monotonic times are comparable only if it is equal.
    #[n(1)]
    clock_id: String,
    #[n(2)]
    monotonic_time: Duration,
    #[n(3)]
    wall_time: Duration,
}

/// Source of `MonotonicTime` values that stay comparable across restarts and reboots.
pub struct Clock {
    metadata: Arc<MetadataStore>,
    start_anchor: ClockAnchor,
    /// The last anchor that this clock wrote to the spool.
    stored_anchor: Mutex<Option<ClockAnchor>>,
}

impl Clock {
    /// Continues from the anchor in `metadata`, or starts at the wall-clock time if there is none.
    pub fn from_store(metadata: Arc<MetadataStore>) -> spool::Result<Clock> {
        let anchor: Option<ClockAnchor> = metadata.get_metadata(METADATA_KEY)?;
        let mut start_anchor = ClockAnchor {
            relay_time: read_wall_clock(),
            clock_id: std::fs::read_to_string("/proc/sys/kernel/random/boot_id")
                .map_or_default(|id| format!("boottime:{id}")),
            monotonic_time: read_monotonic_clock(),
            wall_time: read_wall_clock(),
        };
        if let Some(anchor) = anchor {
            start_anchor.relay_time = anchor
                .relay_time
                .saturating_add(anchor.compute_elapsed_time(&start_anchor));
        }
        Ok(Clock {
            metadata,
            start_anchor,
            stored_anchor: Mutex::default(),
        })
    }

    pub fn now(&self) -> MonotonicTime {
        self.compute_relay_time(read_monotonic_clock())
    }

    /// Writes a new anchor to the spool if the last one is stale. Call it before storing a
    /// `MonotonicTime` and at shutdown, so that stored times remain valid after a reboot.
    pub fn persist_anchor_if_stale(&self) {
        let mut stored_anchor = self
            .stored_anchor
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        let monotonic_time = read_monotonic_clock();
        let wall_time = read_wall_clock();
        if stored_anchor
            .as_ref()
            .is_none_or(|anchor| anchor.is_stale(monotonic_time, wall_time))
        {
            let anchor = ClockAnchor {
                relay_time: self.compute_relay_time(monotonic_time).0,
                clock_id: self.start_anchor.clock_id.clone(),
                monotonic_time,
                wall_time,
            };
            self.metadata
                .set_metadata(METADATA_KEY, stored_anchor.insert(anchor));
        }
    }

    /// Converts a past or future `time` to a timestamp, relative to the current wall clock.
    pub fn to_wall_time(&self, time: MonotonicTime) -> Timestamp {
        let (now, wall_time) = (self.now(), Timestamp::now());
        if time < now {
            wall_time
                .checked_sub(now - time)
                .unwrap_or(Timestamp::UNIX_EPOCH)
        } else {
            wall_time.checked_add(time - now).unwrap_or(Timestamp::MAX)
        }
    }

    fn compute_relay_time(&self, monotonic_time: Duration) -> MonotonicTime {
        MonotonicTime(self.start_anchor.relay_time)
            + monotonic_time.saturating_sub(self.start_anchor.monotonic_time)
    }
}

impl ClockAnchor {
    fn compute_elapsed_time(&self, later_anchor: &ClockAnchor) -> Duration {
        if !later_anchor.clock_id.is_empty() && later_anchor.clock_id == self.clock_id {
            later_anchor
                .monotonic_time
                .saturating_sub(self.monotonic_time)
        } else {
            later_anchor.wall_time.saturating_sub(self.wall_time)
        }
    }

    /// Returns whether the anchor is over a minute old or the wall clock has stepped by over a
    /// second. Either would make the elapsed time across a reboot inaccurate.
    fn is_stale(&self, monotonic_time: Duration, wall_time: Duration) -> bool {
        let elapsed = monotonic_time.saturating_sub(self.monotonic_time);
        elapsed > Duration::from_mins(1)
            || wall_time.abs_diff(self.wall_time + elapsed) > Duration::from_secs(1)
    }
}

fn read_monotonic_clock() -> Duration {
    clock_gettime(ClockId::Boottime)
        .try_into()
        .unwrap_or_default()
}

fn read_wall_clock() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_anchor(clock_id: &str, monotonic_time: u64, wall_time: u64) -> ClockAnchor {
        ClockAnchor {
            relay_time: Duration::ZERO,
            clock_id: clock_id.into(),
            monotonic_time: Duration::from_secs(monotonic_time),
            wall_time: Duration::from_secs(wall_time),
        }
    }

    #[test]
    fn elapsed_time_uses_wall_clock_only_across_reboot_and_clamps_to_zero() {
        let later_anchors = [
            build_anchor("first", 15, 90_000),
            build_anchor("second", 3, 1060),
            build_anchor("second", 3, 0),
        ];
        let elapsed = later_anchors.map(|later_anchor| {
            build_anchor("first", 10, 1000)
                .compute_elapsed_time(&later_anchor)
                .as_secs()
        });
        assert_eq!(elapsed, [5, 60, 0]);
    }

    #[test]
    fn anchor_is_stale_after_forward_or_backward_wall_clock_step() {
        let secs = Duration::from_secs;
        let is_stale =
            |wall_time| build_anchor("first", 10, 1000).is_stale(secs(15), secs(wall_time));
        assert_eq!([1005, 173_805, 900].map(is_stale), [false, true, true]);
    }

    #[test]
    fn to_wall_time_converts_past_and_future_times() {
        let directory = tempfile::tempdir().unwrap();
        let stores = crate::storage::open_stores(directory.path()).unwrap();
        let clock = Clock::from_store(stores.metadata).unwrap();
        let hour = Duration::from_hours(1);
        let compute_offset_minutes = |time| {
            let offset = clock.to_wall_time(time).duration_since(Timestamp::now());
            (offset.as_secs_f64() / 60.0).round()
        };
        assert_eq!(compute_offset_minutes(clock.now() + hour), 60.0);
        assert_eq!(
            compute_offset_minutes(MonotonicTime(clock.now().0.saturating_sub(hour))),
            -60.0
        );
        assert_eq!(clock.to_wall_time(MonotonicTime::NEVER), Timestamp::MAX);
    }
}
