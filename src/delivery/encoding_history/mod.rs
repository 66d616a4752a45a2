//! The recent versions of the [`EncodingSettings`], with which a replay reproduces the bytes of an
//! unconfirmed submission after a reload or a restart.
//!
//! Each version is one metadata entry, so a reload writes at most one. Its key is `encoding`, a tab
//! and its start time in nanoseconds. It applies from that time until the next entry's.

#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use scheduler::MonotonicTime;
use tracing::warn;

use crate::storage::MetadataStore;
use crate::transport::outgoing::EncodingSettings;

const KEY_PREFIX: &str = "encoding\t";
/// How long a superseded entry is kept: the longest idempotency key lifetime of any provider.
const RETENTION: Duration = Duration::from_hours(24);
const MAX_ENTRY_COUNT: usize = 32;

/// The current settings, and an index of the stored ones. A superseded entry is decoded on demand,
/// because its aliases can be large and few submissions need it.
pub struct EncodingHistory {
    metadata: Arc<MetadataStore>,
    /// The start time of each stored entry, in ascending order.
    start_times: Vec<MonotonicTime>,
    current_settings: Arc<EncodingSettings>,
}

impl EncodingHistory {
    /// Reads the index from `metadata`, and writes nothing. Call [`Self::record_settings`] before
    /// the first submission.
    pub fn from_store(metadata: Arc<MetadataStore>) -> EncodingHistory {
        let keys = metadata.list_metadata_keys(KEY_PREFIX);
        let mut start_times: Vec<_> = keys.iter().filter_map(|key| parse_key(key)).collect();
        start_times.sort_unstable();
        EncodingHistory {
            metadata,
            start_times,
            current_settings: Arc::default(),
        }
    }

    /// Makes `settings` current from `now`, and stores them if they differ from the latest entry.
    /// The journal is ordered, so they are durable before the record of any later submission.
    pub fn record_settings(&mut self, settings: Arc<EncodingSettings>, now: MonotonicTime) {
        // After a reboot, the clock can resume slightly before the latest start time.
        while let Some(start_time) = self.start_times.pop_if(|start_time| *start_time > now) {
            self.metadata.remove_metadata(&format_key(start_time));
        }
        let latest_time = self.start_times.last().copied();
        let latest_settings = latest_time.and_then(|start_time| self.load_entry(start_time));
        if latest_settings.as_ref() != Some(&*settings) {
            // The first entry also covers submissions from before the spool had a history.
            let start_time = latest_time.map_or(MonotonicTime::ZERO, |_| now);
            self.metadata
                .set_metadata(&format_key(start_time), &*settings);
            self.start_times.push(start_time);
            self.start_times.dedup();
        }
        self.current_settings = settings;
        self.prune_entries(now);
    }

    pub fn get_current_settings(&self) -> Arc<EncodingSettings> {
        self.current_settings.clone()
    }

    /// Returns the settings that applied at `time`, or the current ones if that entry is no longer
    /// retained at `now`.
    pub fn find_settings(
        &mut self,
        time: MonotonicTime,
        now: MonotonicTime,
    ) -> Arc<EncodingSettings> {
        self.prune_entries(now);
        self.start_times
            .array_windows()
            .find(|&&[start_time, end_time]| (start_time..end_time).contains(&time))
            .and_then(|&[start_time, _]| self.load_entry(start_time))
            .map_or_else(|| self.get_current_settings(), Arc::new)
    }

    fn load_entry(&self, start_time: MonotonicTime) -> Option<EncodingSettings> {
        let entry = self.metadata.get_metadata(&format_key(start_time));
        entry.unwrap_or_else(|error| {
            warn!(%error, "cannot decode stored encoding settings; using the current ones");
            None
        })
    }

    /// Removes the entries that were superseded more than `RETENTION` before `now`, and the oldest
    /// ones beyond `MAX_ENTRY_COUNT`.
    fn prune_entries(&mut self, now: MonotonicTime) {
        while let [start_time, end_time, ..] = self.start_times[..]
            && (now - end_time > RETENTION || self.start_times.len() > MAX_ENTRY_COUNT)
        {
            self.metadata.remove_metadata(&format_key(start_time));
            self.start_times.remove(0);
        }
    }
}

fn format_key(start_time: MonotonicTime) -> String {
    format!("{KEY_PREFIX}{}", start_time.0.as_nanos())
}

fn parse_key(key: &str) -> Option<MonotonicTime> {
    let nanoseconds = key.strip_prefix(KEY_PREFIX)?.parse().ok()?;
    Some(MonotonicTime(Duration::from_nanos(nanoseconds)))
}
