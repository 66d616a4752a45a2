//! Decides when to scan the queue for expired messages. Without the scan, a message that waits for
//! a long limit would expire only when its turn came.

use std::time::Duration;

use crate::action::{SchedulerAction, SchedulerContext};
use crate::time::MonotonicTime;

const MIN_SCAN_INTERVAL: Duration = Duration::from_secs(2);
/// Added to the interval for each scanned message, which limits scans to a small part of the time.
const SCAN_INTERVAL_PER_MESSAGE: Duration = Duration::from_micros(500);

#[derive(Default)]
pub struct ExpiryTimer {
    /// The earliest expiry time of any message seen since the last scan began.
    earliest_expiry: Option<MonotonicTime>,
    scan_not_before: MonotonicTime,
}

impl ExpiryTimer {
    pub fn record_expiry(&mut self, expires_at: Option<MonotonicTime>) {
        self.earliest_expiry = self.earliest_expiry.into_iter().chain(expires_at).min();
    }

    pub fn record_scanned_message(&mut self) {
        self.scan_not_before = self.scan_not_before + SCAN_INTERVAL_PER_MESSAGE;
    }

    /// Requests a scan if one is due, and otherwise schedules a wakeup for it.
    pub fn request_due_scan(&mut self, context: &mut SchedulerContext) {
        let Some(due_at) = self
            .earliest_expiry
            .map(|time| time.max(self.scan_not_before))
        else {
            return;
        };
        if due_at > context.now {
            return context.schedule_wakeup(due_at);
        }
        self.earliest_expiry = None;
        self.scan_not_before = context.now + MIN_SCAN_INTERVAL;
        context.push_action(SchedulerAction::ScanQueue);
    }
}
