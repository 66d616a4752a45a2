//! Tracks since when, and why, this relay's reports to Redis have been failing.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use scheduler::MonotonicTime;

use super::connection::RedisAccessError;

/// An uninterrupted series of failed reports.
#[derive(Clone)]
pub struct RedisOutage {
    pub since: MonotonicTime,
    pub last_error: RedisAccessError,
}

/// The current outages by upstream name. The script can fail on the keys of one upstream only.
#[derive(Default)]
pub struct OutageTracker(Mutex<BTreeMap<String, RedisOutage>>);

impl OutageTracker {
    /// Records a report for `upstream`. An `error` starts or continues its outage, and `None` ends
    /// it.
    pub fn record_report(
        &self,
        upstream: &str,
        error: Option<&RedisAccessError>,
        now: MonotonicTime,
    ) {
        let mut outages = self.lock_outages();
        let since = outages.remove(upstream).map_or(now, |outage| outage.since);
        if let Some(last_error) = error.cloned() {
            outages.insert(upstream.into(), RedisOutage { since, last_error });
        }
    }

    pub fn find_longest_outage(&self) -> Option<RedisOutage> {
        self.lock_outages()
            .values()
            .min_by_key(|outage| outage.since)
            .cloned()
    }

    /// Copies the outage of `upstream` from `previous`, if there is one.
    pub fn copy_outage(&self, previous: &OutageTracker, upstream: &str) {
        let outage = previous.lock_outages().get(upstream).cloned();
        self.lock_outages()
            .extend(outage.map(|outage| (upstream.into(), outage)));
    }

    fn lock_outages(&self) -> MutexGuard<'_, BTreeMap<String, RedisOutage>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
