//! Running totals of the index entries.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::index::IndexEntry;
use crate::record::SpoolId;

/// Totals of one flow's unsent messages, excluding held messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FlowTotals {
    /// Number of queued messages. `recipients` and `bytes` cover only these messages.
    pub messages: u64,
    pub recipients: u64,
    pub bytes: u64,
    /// Number of queued messages that are deferred.
    pub deferred: u64,
    /// Number of scheduled messages, which do not count as queued.
    pub scheduled: u64,
}

/// Message counts by state. A message with several recipients can be both queued and failed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MessageCounts {
    pub stored: u64,
    pub queued: u64,
    /// Number of queued messages that are deferred.
    pub deferred: u64,
    /// Number of messages that await the send time requested by their sender, excluding held
    /// messages.
    pub scheduled: u64,
    pub held: u64,
    pub failed: u64,
}

/// Aggregates that are updated on every index change.
#[derive(Default, Serialize, Deserialize)]
pub struct IndexTotals {
    pub counts: MessageCounts,
    /// The flows with queued or scheduled messages.
    pub flows: BTreeMap<u64, FlowTotals>,
    pub last_flow_id: u64,
    /// Total frame size of the stored messages in each segment, by segment number.
    pub live_bytes: BTreeMap<u32, u64>,
}

impl IndexTotals {
    pub fn replace_entry(
        &mut self,
        id: SpoolId,
        old_entry: Option<&IndexEntry>,
        new_entry: Option<&IndexEntry>,
    ) {
        if let Some(new_entry) = new_entry {
            self.last_flow_id = self.last_flow_id.max(id.flow);
            self.adjust_totals(id, new_entry, u64::saturating_add);
        }
        if let Some(old_entry) = old_entry {
            self.adjust_totals(id, old_entry, u64::saturating_sub);
        }
    }

    fn adjust_totals(&mut self, id: SpoolId, entry: &IndexEntry, operation: fn(u64, u64) -> u64) {
        let adjust = |total: &mut u64, amount: u64| *total = operation(*total, amount);
        let status = entry.status;
        let live_bytes = self
            .live_bytes
            .entry(entry.add_location.segment)
            .or_default();
        adjust(live_bytes, entry.add_location.len());
        adjust(&mut self.counts.stored, 1);
        adjust(&mut self.counts.held, status.is_held.into());
        adjust(&mut self.counts.failed, status.has_failed.into());
        if !status.is_deliverable() {
            return;
        }
        let flow_totals = self.flows.entry(id.flow).or_default();
        if status.is_scheduled {
            adjust(&mut self.counts.scheduled, 1);
            adjust(&mut flow_totals.scheduled, 1);
        } else {
            let deferred_count = u64::from(!status.due_at.is_zero());
            adjust(&mut self.counts.queued, 1);
            adjust(&mut self.counts.deferred, deferred_count);
            adjust(&mut flow_totals.messages, 1);
            adjust(&mut flow_totals.deferred, deferred_count);
            adjust(&mut flow_totals.recipients, status.pending_count.into());
            adjust(&mut flow_totals.bytes, entry.get_content_size());
        }
        if flow_totals.messages + flow_totals.scheduled == 0 {
            self.flows.remove(&id.flow);
        }
    }
}
