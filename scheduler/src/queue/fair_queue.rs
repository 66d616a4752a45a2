//! Orders the subflows of one route. Operates on subflows only, never on messages.
//!
//! Higher lanes are served first, and within a lane, small flows precede backlogs (as in RFC 8290).
//! To prevent starvation, a tier that was bypassed nine times is served next. Within a tier,
//! senders are served round-robin, and so are the flows of one sender.

use std::collections::{BTreeSet, HashMap};

use super::flow_classifier::FairnessKey;
use crate::ids::{FlowId, SenderId};
use crate::message::Lane;
use crate::rate_limit::{QuotaPriority, ReserveAccess};

/// A tier that has been bypassed this many times is served next.
const STARVATION_THRESHOLD: u8 = 9;

/// Identifies one list of upstreams until the next reload.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct RouteId(pub usize);

/// Identifies the messages of a flow that share a route, lane and sender. That is the whole flow,
/// unless some messages are unconfirmed, too large for an upstream, or matched by a rule that a
/// reload added.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct SubflowId {
    pub flow: FlowId,
    pub route: RouteId,
    pub lane: Lane,
    pub sender: Option<SenderId>,
}

/// A priority level of the fair queue. Sorts in dispatch order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PriorityTier {
    pub lane: Lane,
    pub is_backlog: bool,
}

impl PriorityTier {
    pub fn to_quota_priority(self) -> QuotaPriority {
        let is_urgent = self.lane != Lane::Low && !self.is_backlog;
        let reserve_access = match self.lane {
            Lane::High => ReserveAccess::High,
            _ if is_urgent => ReserveAccess::Normal,
            _ => ReserveAccess::Backlog,
        };
        QuotaPriority {
            reserve_access,
            is_urgent,
        }
    }

    fn to_index(self) -> usize {
        2 * self.lane as usize + usize::from(self.is_backlog)
    }
}

/// A position in a tier. The lowest `sequence` is served first.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct QueuePosition {
    pub tier: PriorityTier,
    sequence: u64,
}

/// The first subflow of one tier. Sorts in dispatch order.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct DispatchCandidate {
    /// False once the tier has been bypassed `STARVATION_THRESHOLD` times, which sorts it first.
    pub is_below_starvation_threshold: bool,
    pub tier: PriorityTier,
    /// Breaks ties between routes that share an upstream: the least recently served sorts first.
    last_dequeue_count: u64,
    pub subflow: SubflowId,
}

#[derive(Default)]
pub(crate) struct FairQueue {
    tiers: [TierQueue; 6],
}

#[derive(Default)]
struct TierQueue {
    entries: BTreeSet<(u64, SubflowId)>,
    /// The sequence number last served. A key's next position follows both this and its entry in
    /// `max_sequence_by_key`, so a sender with many flows gets the same share as a sender with one.
    current_sequence: u64,
    max_sequence_by_key: HashMap<FairnessKey, u64>,
    bypass_count: u8,
    last_dequeue_count: u64,
}

impl FairQueue {
    /// Returns the next position in `tier` for `fairness_key`.
    pub fn allocate_position(
        &mut self,
        tier: PriorityTier,
        fairness_key: FairnessKey,
    ) -> QueuePosition {
        let TierQueue {
            entries,
            current_sequence,
            max_sequence_by_key,
            ..
        } = &mut self.tiers[tier.to_index()];
        if max_sequence_by_key.len() > 2 * entries.len() + 64 {
            max_sequence_by_key
                .retain(|_, sequence| sequence > current_sequence && !entries.is_empty());
        }
        let sequence = max_sequence_by_key.entry(fairness_key).or_default();
        *sequence = (*sequence).max(*current_sequence) + 1;
        QueuePosition {
            tier,
            sequence: *sequence,
        }
    }

    pub fn insert_subflow(&mut self, position: QueuePosition, subflow: &SubflowId) {
        self.tiers[position.tier.to_index()]
            .entries
            .insert((position.sequence, subflow.clone()));
    }

    pub fn remove_subflow(&mut self, position: QueuePosition, subflow: &SubflowId) {
        self.tiers[position.tier.to_index()]
            .entries
            .remove(&(position.sequence, subflow.clone()));
    }

    /// Records that `position` was served. `dequeue_count` increases with each dequeue on any
    /// route.
    pub fn record_dequeue(&mut self, position: QueuePosition, dequeue_count: u64) {
        let tier_queue = &mut self.tiers[position.tier.to_index()];
        tier_queue.current_sequence = tier_queue.current_sequence.max(position.sequence);
        tier_queue.bypass_count = 0;
        tier_queue.last_dequeue_count = dequeue_count;
    }

    /// Records that `tier` was served ahead of all lower tiers.
    pub fn record_lower_tier_bypass(&mut self, tier: PriorityTier) {
        for tier_queue in &mut self.tiers[tier.to_index() + 1..] {
            tier_queue.bypass_count = if tier_queue.entries.is_empty() {
                0
            } else {
                tier_queue.bypass_count.saturating_add(1)
            };
        }
    }

    pub fn iter_candidates(&self) -> impl Iterator<Item = DispatchCandidate> {
        let tiers = Lane::ALL
            .into_iter()
            .flat_map(|lane| [false, true].map(|is_backlog| PriorityTier { lane, is_backlog }));
        tiers.zip(&self.tiers).filter_map(|(tier, tier_queue)| {
            let (_, subflow) = tier_queue.entries.first()?;
            let is_below_starvation_threshold = tier_queue.bypass_count < STARVATION_THRESHOLD;
            Some(DispatchCandidate {
                is_below_starvation_threshold,
                tier,
                last_dequeue_count: tier_queue.last_dequeue_count,
                subflow: subflow.clone(),
            })
        })
    }
}
