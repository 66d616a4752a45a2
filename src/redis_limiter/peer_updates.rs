//! The per-channel state that a relay exchanges with its peers: retry delays, throttles and
//! acceptance counts.

use std::time::Duration;

use scheduler::MonotonicTime;

use super::protocol::{DelayReport, PeerDelay, from_millis, to_millis};

#[derive(Default)]
pub struct PeerUpdates {
    /// Whether messages are waiting for this channel's rate limiter.
    pub is_busy: bool,
    /// The number of submissions accepted since the last report.
    pub accepted_count: u64,
    /// Pacing time to refund in the next report.
    pub refund: Duration,
    pub throttled_until: Option<MonotonicTime>,
    /// The reason and end time of the retry delay that this relay received. It is resent in every
    /// full report. An end time of `MonotonicTime::ZERO` cancels the delay, and is cleared after
    /// Redis responds.
    local_delay: Option<(String, MonotonicTime)>,
    is_cancellation_in_flight: bool,
    /// The reason and end time of the latest retry delay that another relay received.
    pub peer_delay: Option<(String, MonotonicTime)>,
    last_peer_delay_id: f64,
}

impl PeerUpdates {
    /// Records a retry delay that ends at `until`, or a cancellation if `until` is not after `now`.
    /// Returns whether it must be reported to the other relays.
    pub fn set_delay(&mut self, reason: &str, until: MonotonicTime, now: MonotonicTime) -> bool {
        let is_already_covered = |(_, known_until): &(String, MonotonicTime)| *known_until >= until;
        if until > now && self.local_delay.as_ref().is_some_and(is_already_covered) {
            return false;
        }
        let until = if until > now {
            until
        } else {
            MonotonicTime::ZERO
        };
        self.local_delay = Some((reason.into(), until));
        self.is_cancellation_in_flight = false;
        // A cancellation replaces any earlier peer delay, and a new delay replaces a peer's
        // cancellation.
        self.peer_delay
            .take_if(|(_, peer_until)| until.min(*peer_until) == MonotonicTime::ZERO);
        true
    }

    pub fn build_delay_report(&mut self, now: MonotonicTime) -> Option<DelayReport> {
        let (reason, until) = self.local_delay.clone()?;
        self.is_cancellation_in_flight = until == MonotonicTime::ZERO;
        let remaining = to_millis(until - now);
        (self.is_cancellation_in_flight || until > now).then_some(DelayReport { reason, remaining })
    }

    /// Applies the peer `delay` from a response. Returns whether it is new.
    pub fn apply_peer_delay(
        &mut self,
        delay: Option<&PeerDelay>,
        needs_full_report: bool,
        now: MonotonicTime,
    ) -> bool {
        if std::mem::take(&mut self.is_cancellation_in_flight) {
            self.local_delay = None;
        }
        // A response that was generated before Redis received the local delay must not cancel it.
        let Some(delay) = delay
            .filter(|candidate| candidate.ends_at != self.last_peer_delay_id && !needs_full_report)
        else {
            return false;
        };
        self.last_peer_delay_id = delay.ends_at;
        let mut until = now + from_millis(delay.remaining);
        if delay.is_cancelled {
            self.local_delay = None;
            until = MonotonicTime::ZERO;
        }
        self.peer_delay = Some((delay.reason.clone(), until));
        true
    }
}
