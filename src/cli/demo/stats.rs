//! Statistics on the messages that the provider has accepted.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use super::environment::QUOTA_WINDOW;
use mock_provider::RecordedMessage;

/// The demo fails if no message arrives for this duration.
const ARRIVAL_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct ArrivalStats {
    message_numbers: HashSet<usize>,
    arrival_times: Vec<Instant>,
}

impl ArrivalStats {
    pub fn record_arrival(&mut self, message: &RecordedMessage) {
        self.message_numbers.extend(message.parse_number());
        self.arrival_times.push(message.received_at);
    }

    pub fn count_distinct(&self) -> usize {
        self.message_numbers.len()
    }

    pub fn count_duplicates(&self) -> usize {
        self.arrival_times.len() - self.count_distinct()
    }

    pub fn get_last_arrival_time(&self) -> Option<Instant> {
        self.arrival_times.last().copied()
    }

    /// Returns the maximum number of arrivals in any interval of length `QUOTA_WINDOW`.
    pub fn compute_peak_window_count(&self) -> usize {
        let count_in_window = |(start_index, &window_start)| {
            self.arrival_times
                .partition_point(|&arrived_at| arrived_at < window_start + QUOTA_WINDOW)
                - start_index
        };
        self.arrival_times
            .iter()
            .enumerate()
            .map(count_in_window)
            .max()
            .unwrap_or(0)
    }

    /// Returns whether `ARRIVAL_TIMEOUT` has elapsed since the last arrival, or since `started_at`
    /// if there was none.
    pub fn is_stalled(&self, started_at: Instant) -> bool {
        self.get_last_arrival_time().unwrap_or(started_at).elapsed() >= ARRIVAL_TIMEOUT
    }
}
