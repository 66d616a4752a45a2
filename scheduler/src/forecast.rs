//! Estimates when queued messages will be sent. Gives no estimate where it would be unreliable.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use crate::dispatch::{DispatchDelay, STALL_TIMEOUT};
use crate::ids::{MessageId, SenderId, UpstreamId};
use crate::message::Lane;
use crate::overview::{
    ChannelOverview, FlowSummary, SchedulerOverview, UnconfirmedBatches, UpstreamOverview,
};
use crate::queue::{FairnessKey, MessageQueue};
use crate::rate_limit::{Channel, Cost, Limit, SenderLimits};
use crate::time::MonotonicTime;
use crate::upstream::UpstreamState;

/// If a submission has had no reply for this long and no throughput has been measured, there is no
/// estimate. With a measured throughput, there is none while a submission is stalled.
const SLOW_REPLY_THRESHOLD: Duration = Duration::from_secs(2);

/// Another sender's flow that is suspended for longer than this is not counted as competing.
const LONG_SUSPENSION_THRESHOLD: Duration = Duration::from_mins(1);

/// There is no estimate if it would grow by more than this factor, should a reduced rate persist.
const MAX_RECOVERY_FACTOR: f64 = 1.2;

/// A view of the scheduler's state, for status reports and time estimates.
pub struct Forecast<'a> {
    queue: &'a MessageQueue,
    upstreams: &'a mut [UpstreamState],
    sender_limits: &'a mut SenderLimits,
    flows: Vec<QueuedFlow>,
    /// The upstream and start time of each submission in flight.
    in_flight_submissions: Vec<(UpstreamId, MonotonicTime)>,
    unconfirmed_batches: HashMap<UpstreamId, UnconfirmedBatches>,
    now: MonotonicTime,
}

/// A flow with queued messages, and the upstream that currently serves it.
struct QueuedFlow {
    summary: FlowSummary,
    lane: Lane,
    sender: Option<SenderId>,
    fairness_key: FairnessKey,
    upstream: Option<UpstreamId>,
    /// The flow uses the single channel, as urgent mail does while that works.
    is_unbatchable: bool,
    /// A later upstream on the route may send an unknown fraction of the flow.
    can_spill_over: bool,
    /// The index of the next message to send.
    next_index: u32,
}

impl QueuedFlow {
    fn compute_ready_cost(&self) -> Cost {
        scale_cost(
            self.summary.cost,
            self.summary
                .cost
                .messages
                .saturating_sub(self.summary.deferred_count),
        )
    }
}

impl<'a> Forecast<'a> {
    pub(crate) fn new(
        queue: &'a mut MessageQueue,
        upstreams: &'a mut [UpstreamState],
        sender_limits: &'a mut SenderLimits,
        summaries: &[FlowSummary],
        in_flight_submissions: Vec<(UpstreamId, MonotonicTime)>,
        unconfirmed_batches: HashMap<UpstreamId, UnconfirmedBatches>,
        now: MonotonicTime,
    ) -> Forecast<'a> {
        let in_flight_by_flow: HashMap<_, _> = queue
            .iter_in_flight_messages()
            .map(|message| (message.id.flow, message.clone()))
            .collect();
        let mut flows = Vec::with_capacity(summaries.len());
        for &summary in summaries.iter().filter(|summary| summary.cost.messages > 0) {
            let main_subflow = queue.backlog().find_main_subflow(summary.flow).map(
                |(subflow, fairness_key, next_index)| (subflow.clone(), fairness_key, next_index),
            );
            let Some((subflow, fairness_key, next_index)) = main_subflow.or_else(|| {
                let message = in_flight_by_flow.get(&summary.flow)?;
                let subflow = queue.resolve_subflow(message);
                Some((
                    subflow.clone(),
                    FairnessKey::from_message(message, subflow.sender.as_ref()),
                    message.id.index,
                ))
            }) else {
                continue;
            };
            let route = queue.backlog().get_route(subflow.route);
            let iter_route_upstreams = || {
                route
                    .upstreams
                    .iter()
                    .filter_map(|id| upstreams.iter().find(|upstream| upstream.get_id() == id))
            };
            let active_upstream = iter_route_upstreams()
                .find(|upstream| {
                    !upstream.has_failed_over(now)
                        || subflow.lane == Lane::Low && upstream.is_low_lane_pinned()
                })
                .or(iter_route_upstreams().next());
            flows.push(QueuedFlow {
                summary,
                lane: subflow.lane,
                sender: subflow.sender,
                fairness_key,
                upstream: active_upstream.map(|upstream| upstream.get_id().clone()),
                is_unbatchable: route.is_unbatchable
                    || queue.backlog().is_flow_urgent(summary.flow)
                        && active_upstream.is_some_and(|upstream| {
                            !upstream.get_circuit_breaker(Channel::Single).is_failing()
                        }),
                can_spill_over: active_upstream.is_some_and(|upstream| {
                    upstream.policy().spill_over
                        && route.upstreams.last() != Some(upstream.get_id())
                }),
                next_index,
            });
        }
        Forecast {
            queue,
            upstreams,
            sender_limits,
            flows,
            in_flight_submissions,
            unconfirmed_batches,
            now,
        }
    }

    pub fn build_overview(&mut self) -> SchedulerOverview {
        let mut count_by_lane: BTreeMap<_, _> = Lane::ALL.map(|lane| (lane, 0)).into();
        let mut cost_by_sender: HashMap<SenderId, Cost> = HashMap::new();
        for flow in &self.flows {
            *count_by_lane.entry(flow.lane).or_default() += flow.summary.cost.messages;
            if let Some(sender) = &flow.sender {
                let total = cost_by_sender.entry(sender.clone()).or_default();
                *total = *total + flow.summary.cost;
            }
        }
        let sender_times: HashMap<_, _> = cost_by_sender
            .iter()
            .map(|(sender, &cost)| {
                (
                    sender.clone(),
                    self.estimate_sender_time(Some(sender), cost),
                )
            })
            .collect();
        let active_count = self
            .upstreams
            .partition_point(|upstream| !upstream.is_retired());
        let upstreams: Vec<_> = (0..active_count)
            .map(|upstream_index| self.build_upstream_overview(upstream_index, &sender_times))
            .collect();
        let is_predictable = self.flows.iter().all(|flow| self.is_predictable(flow));
        let max_sender_time = sender_times.into_values().max().unwrap_or_default();
        let max_time = upstreams
            .iter()
            .try_fold(max_sender_time, |max_time, upstream| {
                Some(upstream.drain_time?.max(max_time))
            });
        let ready_drain_time = max_time.filter(|_| is_predictable);
        SchedulerOverview {
            count_by_lane,
            drain_time: ready_drain_time.filter(|_| {
                upstreams
                    .iter()
                    .all(|upstream| upstream.deferred_count == 0)
            }),
            ready_drain_time,
            can_make_progress: upstreams.iter().any(can_make_progress),
            upstreams,
            count_by_sender: cost_by_sender
                .into_iter()
                .map(|(sender, cost)| (sender, cost.messages))
                .collect(),
            flood: self.sender_limits.detect_recipient_flood(self.now),
        }
    }

    /// Returns each limit of `sender` with its remaining units.
    pub fn list_remaining_quota(&mut self, sender: &SenderId) -> Vec<(Limit, u64)> {
        self.sender_limits
            .get_limiter_mut(Some(sender))
            .map_or_else(Vec::new, |limiter| limiter.list_remaining_quota(self.now))
    }

    /// Estimates how long the queued message `id` waits, assuming that no more messages arrive.
    pub fn estimate_wait_time(&mut self, id: MessageId) -> Option<Duration> {
        let target_flow = self
            .flows
            .iter()
            .find(|flow| flow.summary.flow == id.flow)
            .filter(|flow| self.is_predictable(flow))?;
        let flow_position = u64::from(id.index.saturating_sub(target_flow.next_index) + 1)
            .min(target_flow.summary.cost.messages);
        let is_blocked = |flow: &QueuedFlow| {
            let backlog = self.queue.backlog();
            backlog.find_block_reason(flow.summary.flow).is_some()
                || flow.fairness_key != target_flow.fairness_key
                    && backlog.is_suspended_beyond(
                        flow.summary.flow,
                        self.now + LONG_SUSPENSION_THRESHOLD,
                    )
        };
        let iter_competing_flows = || {
            self.flows
                .iter()
                .filter(|flow| flow.upstream == target_flow.upstream && !is_blocked(flow))
        };
        // Meanwhile, each flow of the same sender sends up to `flow_position` messages, and each
        // other sender sends up to their sum.
        let mut count_by_key: HashMap<FairnessKey, u64> = HashMap::new();
        for flow in iter_competing_flows().filter(|flow| flow.lane == target_flow.lane) {
            let max_count = if flow.fairness_key == target_flow.fairness_key {
                flow_position
            } else {
                u64::MAX
            };
            *count_by_key.entry(flow.fairness_key).or_default() +=
                flow.compute_ready_cost().messages.min(max_count);
        }
        let sender_message_count = count_by_key
            .get(&target_flow.fairness_key)
            .copied()
            .unwrap_or(flow_position);
        let same_lane_count: u64 = count_by_key
            .values()
            .map(|&message_count| message_count.min(sender_message_count))
            .sum();
        let count_in_lanes = |matches_lane: &dyn Fn(Lane) -> bool| {
            iter_competing_flows()
                .filter(|flow| matches_lane(flow.lane))
                .map(|flow| flow.compute_ready_cost().messages)
                .sum::<u64>()
        };
        // A lower lane gets one dequeue in ten.
        let higher_lane_count =
            count_in_lanes(&|lane| lane < target_flow.lane).min(9 * same_lane_count);
        let lower_lane_count =
            count_in_lanes(&|lane| lane > target_flow.lane).min(same_lane_count / 9);
        let sample_cost = target_flow.summary.cost;
        let is_unbatchable = target_flow.is_unbatchable;
        let sender = target_flow.sender.clone();
        let upstream_index = self
            .upstreams
            .iter()
            .position(|upstream| Some(upstream.get_id()) == target_flow.upstream.as_ref())?;
        let cost = scale_cost(
            sample_cost,
            higher_lane_count + same_lane_count + lower_lane_count,
        );
        let (unbatchable_cost, batchable_cost) = if is_unbatchable {
            (cost, Cost::ZERO)
        } else {
            (Cost::ZERO, cost)
        };
        let sender_time = self.estimate_sender_time(
            sender.as_ref(),
            scale_cost(sample_cost, sender_message_count),
        );
        Some(
            self.estimate_upstream_time(upstream_index, unbatchable_cost, batchable_cost)?
                .max(sender_time),
        )
    }

    fn is_predictable(&self, flow: &QueuedFlow) -> bool {
        !flow.can_spill_over
            && self
                .queue
                .backlog()
                .find_block_reason(flow.summary.flow)
                .is_none()
    }

    fn estimate_sender_time(&mut self, sender: Option<&SenderId>, cost: Cost) -> Duration {
        self.sender_limits
            .get_limiter_mut(sender)
            .map_or(Duration::ZERO, |limiter| {
                limiter.estimate_drain_time(cost, self.now)
            })
    }

    fn build_upstream_overview(
        &mut self,
        upstream_index: usize,
        sender_times: &HashMap<SenderId, Duration>,
    ) -> UpstreamOverview {
        let id = self.upstreams[upstream_index].get_id().clone();
        let now = self.now;
        let iter_upstream_flows = || {
            self.flows
                .iter()
                .filter(|flow| flow.upstream.as_ref() == Some(&id))
        };
        let sum_ready_cost = |is_unbatchable| {
            iter_upstream_flows()
                .filter(|flow| flow.is_unbatchable == is_unbatchable)
                .fold(Cost::ZERO, |sum, flow| sum + flow.compute_ready_cost())
        };
        let unbatchable_cost = sum_ready_cost(true);
        let batchable_cost = sum_ready_cost(false);
        let queued_count = iter_upstream_flows()
            .map(|flow| flow.summary.cost.messages)
            .sum();
        let deferred_count = iter_upstream_flows()
            .map(|flow| flow.summary.deferred_count)
            .sum();
        let block_reason = iter_upstream_flows()
            .find_map(|flow| self.queue.backlog().find_block_reason(flow.summary.flow));
        let mut limited_senders: Vec<_> = iter_upstream_flows()
            .filter_map(|flow| flow.sender.clone())
            .filter(|sender| sender_times.get(sender).is_some_and(|time| !time.is_zero()))
            .collect();
        limited_senders.sort();
        limited_senders.dedup();
        let active_standbys = self.list_active_standbys(upstream_index);
        let drain_time =
            self.estimate_upstream_time(upstream_index, unbatchable_cost, batchable_cost);
        let upstream = &mut self.upstreams[upstream_index];
        let channels = upstream.iter_channels().map(|channel| ChannelOverview {
            channel,
            reduced_rate: upstream.get_limiter_mut().get_reduced_rate(channel, now),
            fault: upstream.get_circuit_breaker(channel).fault().cloned(),
            resumes_at: upstream.get_circuit_breaker(channel).compute_resume_time(),
            delay: upstream.get_delay(channel),
        });
        UpstreamOverview {
            channels: channels.collect(),
            in_flight_count: self
                .in_flight_submissions
                .iter()
                .filter(|(upstream, _)| *upstream == id)
                .count(),
            exhaustion: upstream.exhaustion(),
            remaining_quota: upstream.get_limiter_mut().list_remaining_quota(now),
            has_reserve: upstream.policy().quota.reserve > 0.0,
            shared_status: upstream.get_limiter_mut().get_shared_status(),
            sender_faults: upstream.list_sender_faults(now),
            unconfirmed_batches: self.unconfirmed_batches.get(&id).cloned(),
            id,
            queued_count,
            deferred_count,
            block_reason,
            limited_senders,
            active_standbys,
            drain_time,
        }
    }

    fn list_active_standbys(&self, upstream_index: usize) -> Vec<UpstreamId> {
        let upstream = &self.upstreams[upstream_index];
        let is_available = |id: &&UpstreamId| {
            self.upstreams
                .iter()
                .any(|other| other.get_id() == *id && !other.has_failed_over(self.now))
        };
        let routes = self
            .queue
            .backlog()
            .iter_routes()
            .filter(|_| upstream.has_failed_over(self.now));
        let mut standbys: Vec<_> = routes
            .filter_map(|(_, route)| {
                route
                    .upstreams
                    .iter()
                    .skip_while(|id| *id != upstream.get_id())
                    .find(is_available)
                    .cloned()
            })
            .collect();
        standbys.sort();
        standbys.dedup();
        standbys
    }

    /// Estimates the time to send `unbatchable_cost` as single submissions and `batchable_cost` on
    /// the upstream's bulk channel.
    fn estimate_upstream_time(
        &mut self,
        upstream_index: usize,
        unbatchable_cost: Cost,
        batchable_cost: Cost,
    ) -> Option<Duration> {
        let upstream = &self.upstreams[upstream_index];
        // Nothing predicts when a replay succeeds, when the batch channel recovers, or how many
        // requests a bisection takes. If single submissions fail, batches may too until one is
        // accepted.
        let single_fault = upstream
            .get_circuit_breaker(Channel::Single)
            .fault()
            .filter(|_| upstream.get_circuit_breaker(Channel::Single).is_failing());
        let is_batching_uncertain = self.unconfirmed_batches.contains_key(upstream.get_id())
            || upstream.is_batch_rejected()
            || upstream.policy().batch.is_some()
                && upstream.get_circuit_breaker(Channel::Batch).is_failing()
            || single_fault.is_some_and(|fault| {
                upstream
                    .get_circuit_breaker(Channel::Batch)
                    .last_accepted_at()
                    < fault.since
            });
        if is_batching_uncertain && batchable_cost.messages > 0 {
            return None;
        }
        let (single_cost, batch_cost) = match upstream
            .policy()
            .batch
            .filter(|_| upstream.select_bulk_channel() == Channel::Batch)
        {
            Some(rules) => {
                let batch_count = batchable_cost
                    .messages
                    .div_ceil(rules.max_messages as u64)
                    .max(batchable_cost.bytes.div_ceil(rules.max_bytes));
                (
                    unbatchable_cost,
                    Cost {
                        messages: 0,
                        batches: batch_count,
                        batched_messages: batchable_cost.messages,
                        ..batchable_cost
                    },
                )
            }
            None => (unbatchable_cost + batchable_cost, Cost::ZERO),
        };
        let single_time = self.estimate_channel_time(
            upstream_index,
            Channel::Single,
            single_cost.messages,
            single_cost,
        )?;
        let batch_time = self.estimate_channel_time(
            upstream_index,
            Channel::Batch,
            batch_cost.batches,
            batch_cost,
        )?;
        Some(single_time.max(batch_time))
    }

    fn estimate_channel_time(
        &mut self,
        upstream_index: usize,
        channel: Channel,
        submission_count: u64,
        cost: Cost,
    ) -> Option<Duration> {
        if submission_count == 0 {
            return Some(Duration::ZERO);
        }
        let upstream = &mut self.upstreams[upstream_index];
        let now = self.now;
        let circuit_breaker = upstream.get_circuit_breaker(channel);
        let pause = circuit_breaker.compute_resume_time() - now;
        // A throttle with no Retry-After has an unknown duration.
        let is_pause_indefinite = circuit_breaker.is_failing()
            || circuit_breaker.fault().is_some()
                && circuit_breaker.get_retry_after_deadline()
                    < circuit_breaker.compute_resume_time().max(now);
        let throughput_time =
            upstream.estimate_time_from_throughput(channel, submission_count, now);
        let max_reply_time = match throughput_time {
            Some(_) => STALL_TIMEOUT * (upstream.baseline_stall_count() + 1),
            None => SLOW_REPLY_THRESHOLD,
        };
        let has_slow_submission = self
            .in_flight_submissions
            .iter()
            .any(|(id, started_at)| id == upstream.get_id() && now - *started_at > max_reply_time);
        if is_pause_indefinite || has_slow_submission {
            return None;
        }
        let limiter_time = upstream.get_limiter_mut().estimate_drain_time(cost, now);
        // A pause does not count towards the time that the short limits need.
        let resumed_time = if pause.is_zero() {
            Duration::ZERO
        } else {
            pause.saturating_add(estimate_paced_time(upstream, cost, now))
        };
        // The current wait can be for what the provider reported, which no configured limit shows.
        let pause = match upstream.get_delay(channel) {
            Some(DispatchDelay::RateLimit(wait)) if wait.until != MonotonicTime::NEVER => {
                pause.max(wait.until - now)
            }
            _ => pause,
        };
        let estimate = pause
            .saturating_add(throughput_time.unwrap_or_default())
            .max(limiter_time)
            .max(resumed_time);
        // The estimate lets a newly reduced rate recover. It is unreliable if much depends on that.
        let reduced_rate_secs = upstream
            .get_limiter_mut()
            .get_reduced_rate(channel, now)
            .map_or(0.0, |rate| {
                rate.window.as_secs_f64() * (submission_count - 1) as f64
                    / rate.submissions_per_window
            });
        (reduced_rate_secs <= estimate.as_secs_f64() * MAX_RECOVERY_FACTOR).then_some(estimate)
    }
}

/// Returns whether `upstream` will send some of its queued messages without operator action.
fn can_make_progress(upstream: &UpstreamOverview) -> bool {
    let unconfirmed_count = upstream
        .unconfirmed_batches
        .as_ref()
        .map_or(0, |batches| batches.message_count);
    // A failing batch channel, or a reduced rate, prevents an estimate but not single submissions.
    let is_sending_singles = upstream.channels.first().is_some_and(|single| {
        single.fault.is_none() && (upstream.channels.len() > 1 || single.reduced_rate.is_some())
    });
    upstream.drain_time.is_some() && upstream.queued_count > upstream.deferred_count
        || is_sending_singles && upstream.queued_count > upstream.deferred_count + unconfirmed_count
}

/// Returns the time to send `cost`, evenly paced at the rate of the short limits of `upstream`.
fn estimate_paced_time(upstream: &mut UpstreamState, cost: Cost, now: MonotonicTime) -> Duration {
    let limits = upstream
        .get_limiter_mut()
        .list_remaining_quota(now)
        .into_iter()
        .map(|(limit, _)| limit);
    let paced_secs = limits
        .filter(|limit| !limit.is_long())
        .map(|limit| {
            limit.window.as_secs_f64() * cost.count_units(&limit).saturating_sub(1) as f64
                / limit.quota as f64
        })
        .fold(0.0, f64::max);
    Duration::try_from_secs_f64(paced_secs).unwrap_or(Duration::MAX)
}

/// Returns the cost of `message_count` messages with the average size and recipient count of
/// `sample`.
fn scale_cost(sample: Cost, message_count: u64) -> Cost {
    let scale_units = |units: u64| {
        (u128::from(units) * u128::from(message_count) / u128::from(sample.messages.max(1))) as u64
    };
    Cost {
        messages: message_count,
        recipients: scale_units(sample.recipients),
        bytes: scale_units(sample.bytes),
        ..Cost::ZERO
    }
}
