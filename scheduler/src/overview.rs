//! Status summaries of the queue, the upstreams and the senders.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use crate::dispatch::{Batch, DispatchDelay, QuotaExhaustion};
use crate::ids::{FlowId, SenderId, UpstreamId};
use crate::message::{Lane, SenderScope};
use crate::queue::{BlockReason, MessageQueue};
use crate::rate_limit::{Channel, Cost, Limit, RecipientFlood, ReducedRate, SharedLimiterStatus};
use crate::saved::UpstreamFault;
use crate::time::MonotonicTime;

/// Totals of one flow's queued messages, from the spool.
#[derive(Clone, Copy, Debug)]
pub struct FlowSummary {
    pub flow: FlowId,
    /// The cost of sending them as single submissions.
    pub cost: Cost,
    pub deferred_count: u64,
}

pub struct SchedulerOverview {
    pub count_by_lane: BTreeMap<Lane, u64>,
    pub upstreams: Vec<UpstreamOverview>,
    /// The number of queued messages per sender. Senders with none are omitted.
    pub count_by_sender: HashMap<SenderId, u64>,
    pub flood: Option<RecipientFlood>,
    /// Estimated time until the queue is empty. `None` if it cannot be predicted.
    pub drain_time: Option<Duration>,
    /// Like `drain_time`, but excludes deferred messages, whose send time is unknown.
    pub ready_drain_time: Option<Duration>,
    /// Whether at least some messages will be sent without operator action.
    pub can_make_progress: bool,
}

pub struct UpstreamOverview {
    pub id: UpstreamId,
    pub queued_count: u64,
    /// The queued messages that await a retry.
    pub deferred_count: u64,
    /// Why some queued messages are being passed over, if any are.
    pub block_reason: Option<BlockReason>,
    /// The senders that this upstream refuses while it accepts others.
    pub sender_faults: Vec<(SenderScope, UpstreamFault)>,
    pub unconfirmed_batches: Option<UnconfirmedBatches>,
    /// The senders whose own limits delay their messages.
    pub limited_senders: Vec<SenderId>,
    pub in_flight_count: usize,
    pub channels: Vec<ChannelOverview>,
    pub exhaustion: Option<QuotaExhaustion>,
    pub remaining_quota: Vec<(Limit, u64)>,
    pub has_reserve: bool,
    pub shared_status: Option<SharedLimiterStatus>,
    /// The standbys that currently send this upstream's messages.
    pub active_standbys: Vec<UpstreamId>,
    /// Estimated time to send the queued messages, excluding deferred ones.
    pub drain_time: Option<Duration>,
}

/// The batches of one upstream that await a replay, which no other channel or upstream can send.
#[derive(Clone)]
pub struct UnconfirmedBatches {
    /// When the oldest was first sent.
    pub since: MonotonicTime,
    /// The members that are neither held nor deleted.
    pub message_count: u64,
    /// The reply to the latest attempt of one of them.
    pub reply: Option<String>,
}

impl UnconfirmedBatches {
    pub(crate) fn from_batches<'a>(
        batches: impl Iterator<Item = &'a Batch>,
        queue: &MessageQueue,
    ) -> HashMap<UpstreamId, UnconfirmedBatches> {
        let mut summaries = HashMap::new();
        for (batch, since) in batches.filter_map(|batch| Some((batch, batch.unconfirmed_since?))) {
            for member in batch
                .members
                .iter()
                .filter(|member| queue.is_sendable(member.id))
            {
                let summary = summaries.entry(batch.upstream.clone()).or_insert_with(|| {
                    let message = queue
                        .get_in_flight_message(member.id)
                        .zip(member.recipients.first());
                    UnconfirmedBatches {
                        since,
                        message_count: 0,
                        reply: message.and_then(|(message, &id)| message[id].reply.clone()),
                    }
                });
                summary.since = summary.since.min(since);
                summary.message_count += 1;
            }
        }
        summaries
    }
}

pub struct ChannelOverview {
    pub channel: Channel,
    pub fault: Option<UpstreamFault>,
    pub resumes_at: MonotonicTime,
    pub delay: Option<DispatchDelay>,
    pub reduced_rate: Option<ReducedRate>,
}
