//! The slot requests that one channel of a relay sends to Redis, and the grants that it receives.

use std::time::Duration;

use scheduler::MonotonicTime;
use scheduler::rate_limit::{Cost, Limit, QuotaPriority};

#[derive(Clone, Copy, PartialEq)]
pub struct SlotRequest {
    pub cost: Cost,
    pub priority: QuotaPriority,
    /// Whether `cost` fitted every long-window limit in the last response.
    pub fits_long_limits: bool,
}

#[derive(Default)]
pub struct SlotRequestState {
    /// The request to send in the next report.
    pub pending: Option<SlotRequest>,
    /// The request that is queued in Redis.
    pub reported: Option<SlotRequest>,
    /// The unused part of the last grant.
    grant: Option<SlotRequest>,
    unused_slot_count: u64,
    /// The pacing time that each granted slot was charged.
    pub slot_interval: Duration,
    /// An urgent request moves ahead of the other relays' requests, but not twice in succession.
    pub was_last_grant_urgent: bool,
    last_offer_at: MonotonicTime,
}

impl SlotRequestState {
    /// Discards `pending` if it was offered before `now`. The scheduler offers every waiting
    /// message again.
    pub fn discard_stale_request(&mut self, now: MonotonicTime) {
        if std::mem::replace(&mut self.last_offer_at, now) != now {
            self.pending = None;
        }
    }

    /// Offers `request` as the pending request. Of those offered at the same time, the first with
    /// the highest rank is kept: fitting the long-window limits ranks first, and urgency second.
    pub fn offer_request(&mut self, request: SlotRequest) {
        let rank = |request: SlotRequest| (request.fits_long_limits, request.priority.is_urgent);
        if self
            .pending
            .is_none_or(|pending| rank(request) > rank(pending))
        {
            self.pending = Some(request);
        }
    }

    pub fn has_grant(&self) -> bool {
        self.grant.is_some()
    }

    pub fn is_granted(&self, cost: Cost, priority: QuotaPriority, limits: &[Limit]) -> bool {
        self.grant.is_some_and(|grant| {
            self.unused_slot_count > 0
                && priority.reserve_access >= grant.priority.reserve_access
                && priority.is_urgent >= grant.priority.is_urgent
                && limits
                    .iter()
                    .all(|limit| cost.count_units(limit) <= grant.cost.count_units(limit))
        })
    }

    /// Records a grant of `slot_count` slots for the reported request. Returns whether any slot was
    /// granted.
    pub fn apply_grant(&mut self, slot_count: u64) -> bool {
        let Some(reported) = self.reported.take_if(|_| slot_count > 0) else {
            return false;
        };
        self.grant = Some(SlotRequest {
            cost: reported.cost * slot_count,
            ..reported
        });
        self.unused_slot_count = slot_count;
        self.pending = None;
        self.was_last_grant_urgent = reported.priority.is_urgent;
        true
    }

    pub fn consume_slot(&mut self, cost: Cost) {
        if let Some(grant) = &mut self.grant {
            grant.cost = grant.cost - cost;
            self.unused_slot_count = self.unused_slot_count.saturating_sub(1);
        }
    }

    /// Releases the unused slots of the grant, and returns the pacing time to refund.
    pub fn release_grant(&mut self) -> Duration {
        self.grant = None;
        let slot_count = std::mem::take(&mut self.unused_slot_count);
        self.slot_interval.saturating_mul(slot_count as u32)
    }
}
