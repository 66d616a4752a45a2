//! Selects the next message for one channel of one upstream.

use std::sync::Arc;

use super::delay::DispatchDelay;
use super::retry_policy::MAX_UNATTRIBUTED_REFUSALS;
use crate::action::SchedulerContext;
use crate::ids::RecipientId;
use crate::message::{Lane, Message, MessageUpdate};
use crate::queue::{BlockReason, DispatchCandidate, HeadPoll, MessageQueue, RouteId};
use crate::rate_limit::{
    Channel, Cost, LimitUnit, QuotaPriority, RateLimiter, ReserveAccess, SenderLimits,
    SubmissionMember,
};
use crate::time::MonotonicTime;
use crate::upstream::{CircuitAdmission, UpstreamState};

/// Bytes added to each reservation for an idempotency key and a rewritten sender.
const MIN_ENCODING_OVERHEAD: u64 = 300;
/// A larger message is not treated as transactional.
const MAX_TRANSACTIONAL_BYTES: u64 = 1 << 20;

/// The routes that one upstream currently serves.
#[derive(Default)]
pub struct ServedRoutes {
    pub all: Vec<RouteId>,
    /// Those of `all` whose low lane stays with an earlier upstream.
    pub without_low_lane: Vec<RouteId>,
}

pub struct MessageSelector<'a> {
    pub queue: &'a mut MessageQueue,
    pub sender_limits: &'a mut SenderLimits,
    pub upstream: &'a mut UpstreamState,
    pub channel: Channel,
    pub routes: &'a ServedRoutes,
    /// Whether a submission is already probing the channel.
    pub is_probing: bool,
}

/// Why no message or batch was selected.
pub enum NoSelection {
    /// A message is being fetched, or a batch is not ready yet.
    Pending,
    /// Why the ready messages of each priority cannot be sent. Empty if no message is ready.
    Delayed(Vec<(QuotaPriority, DispatchDelay)>),
    /// The next message does not fit in the batch.
    BatchFull,
}

/// The result of evaluating one candidate.
enum AdmissionResult {
    Admitted(Vec<RecipientId>, Cost, QuotaPriority),
    Delayed(QuotaPriority, DispatchDelay),
    /// The message is left for another upstream or channel.
    Declined,
    /// The candidates have changed, so selection must restart.
    QueueChanged,
    BatchFull,
}

impl MessageSelector<'_> {
    /// Marks the next message as in flight, and reserves its sender and recipient quota. The caller
    /// reserves the upstream quota. `batch_cost` is the current cost of the batch being built, or
    /// `None` for a single submission.
    pub fn select_next_message(
        &mut self,
        batch_cost: Option<Cost>,
        context: &mut SchedulerContext,
    ) -> Result<(SubmissionMember, QuotaPriority), NoSelection> {
        'restart: loop {
            let mut delays: Vec<(QuotaPriority, DispatchDelay)> = Vec::new();
            for candidate in self.queue.backlog().list_candidates(&self.routes.all) {
                // Only a message with a higher quota priority may overtake a delayed one.
                let priority = candidate.tier.to_quota_priority();
                let is_blocked_by = |(delayed_priority, _): &(QuotaPriority, DispatchDelay)| {
                    priority.reserve_access <= delayed_priority.reserve_access
                        && priority.is_urgent <= delayed_priority.is_urgent
                };
                if delays.iter().any(is_blocked_by) || !self.can_serve_candidate(&candidate) {
                    continue;
                }
                let message = match self.queue.poll_head(&candidate.subflow, context) {
                    HeadPoll::Ready(message) => message,
                    HeadPoll::Fetching => return Err(NoSelection::Pending),
                    HeadPoll::Changed => continue 'restart,
                };
                match self.admit_message(&candidate, &message, batch_cost, context) {
                    AdmissionResult::Admitted(recipients, cost, priority) => {
                        let mut member = SubmissionMember::new(
                            message.id,
                            recipients,
                            candidate.subflow.sender.clone(),
                        );
                        self.sender_limits.reserve_quota(
                            &mut member,
                            &message,
                            cost,
                            priority,
                            context,
                        );
                        self.upstream.begin_sender_probe(&message, context.now);
                        self.queue
                            .dequeue_head(&candidate.subflow, message, &self.routes.all);
                        return Ok((member, priority));
                    }
                    AdmissionResult::Delayed(priority, delay) => delays.push((priority, delay)),
                    AdmissionResult::Declined => {}
                    AdmissionResult::QueueChanged => continue 'restart,
                    AdmissionResult::BatchFull => return Err(NoSelection::BatchFull),
                }
            }
            return Err(NoSelection::Delayed(delays));
        }
    }

    /// Returns whether this channel may send `candidate`. Urgent messages use the single channel
    /// and backlogs the batch channel, unless one channel is failing. A backlog in the high lane
    /// uses either.
    fn can_serve_candidate(&self, candidate: &DispatchCandidate) -> bool {
        let route = self.queue.backlog().get_route(candidate.subflow.route);
        let is_urgent = candidate.tier.to_quota_priority().is_urgent;
        let circuit_breaker = self.upstream.get_circuit_breaker(self.channel);
        let matches_channel = match self.channel {
            Channel::Single => {
                is_urgent
                    || candidate.tier.lane == Lane::High
                    || route.is_unbatchable
                    || self.upstream.select_bulk_channel() == Channel::Single
                    // Bisection uses the batch quota with little progress.
                    || self.upstream.is_batch_rejected()
            }
            Channel::Batch => {
                !route.is_unbatchable
                    && (!is_urgent
                        || self
                            .upstream
                            .get_circuit_breaker(Channel::Single)
                            .is_failing())
            }
        };
        // Do not probe with an urgent message that a standby could send: the probe could leave it
        // unconfirmed.
        let is_safe_probe = candidate.tier.lane != Lane::High
            && (!is_urgent || circuit_breaker.has_connection_recovered())
            || self.upstream.is_rejecting_one_sender(self.channel);
        let is_lane_served = candidate.tier.lane != Lane::Low
            || !self
                .routes
                .without_low_lane
                .contains(&candidate.subflow.route);
        matches_channel
            && is_lane_served
            && (is_safe_probe || !self.has_standby(candidate) || !circuit_breaker.is_failing())
    }

    /// Returns whether a later upstream may take over `candidate`.
    fn has_standby(&self, candidate: &DispatchCandidate) -> bool {
        let route = self.queue.backlog().get_route(candidate.subflow.route);
        route.upstreams.last() != Some(self.upstream.get_id())
            && !(candidate.tier.lane == Lane::Low && self.upstream.is_low_lane_pinned())
    }

    fn admit_message(
        &mut self,
        candidate: &DispatchCandidate,
        message: &Arc<Message>,
        batch_cost: Option<Cost>,
        context: &mut SchedulerContext,
    ) -> AdmissionResult {
        let subflow = &candidate.subflow;
        let now = context.now;
        let batch_rules = self
            .upstream
            .policy()
            .batch
            .filter(|_| self.channel == Channel::Batch);
        if batch_rules.is_some_and(|rules| message.size > rules.max_bytes) {
            let mut update = MessageUpdate::from_message(message.clone());
            update.get_delivery_state_mut().is_unbatchable = true;
            self.queue.apply_update(update, context);
            return AdmissionResult::QueueChanged;
        }
        match self.upstream.check_message(
            self.channel,
            message,
            candidate.tier.to_quota_priority(),
            self.is_probing,
            now,
        ) {
            CircuitAdmission::Allowed => {}
            CircuitAdmission::Delayed(delay) => {
                return AdmissionResult::Delayed(candidate.tier.to_quota_priority(), delay);
            }
            CircuitAdmission::Skipped(until) => {
                return self.skip_refused_message(candidate, until, context);
            }
        }
        let priority = self.compute_priority(candidate, message, now);
        let recipients =
            match self.select_recipients(candidate, message, priority.reserve_access, now) {
                Ok(recipients) => recipients,
                Err(until) => {
                    self.queue.skip_head_until(
                        subflow,
                        until,
                        BlockReason::RecipientLimit,
                        &self.routes.all,
                        now,
                    );
                    return AdmissionResult::QueueChanged;
                }
            };
        let cost = Cost::from_message(
            recipients.len(),
            message.size
                + message
                    .delivery_state
                    .encoding_overhead
                    .max(MIN_ENCODING_OVERHEAD),
        );
        if let Err(wait) =
            self.sender_limits
                .check_quota(subflow.sender.as_ref(), cost, priority, now)
        {
            self.queue.suspend_subflow(subflow, wait.until);
            return AdmissionResult::QueueChanged;
        }
        // A candidate promoted to prevent starvation bypasses the pacer, whose capacity urgent
        // messages may have consumed.
        let effective_priority = QuotaPriority {
            is_urgent: priority.is_urgent
                || !candidate.is_below_starvation_threshold && batch_cost.is_none(),
            ..priority
        };
        let quota_result = match batch_cost {
            None => self.check_upstream_quota(cost, effective_priority, now),
            Some(Cost::ZERO) => {
                self.check_upstream_quota(add_member_cost(Cost::ZERO, cost), priority, now)
            }
            Some(current_cost) => {
                let total_cost = add_member_cost(current_cost, cost);
                if !self.can_send_batch(total_cost, priority.reserve_access, now) {
                    return AdmissionResult::BatchFull;
                }
                Ok(())
            }
        };
        let Err(delay) = quota_result else {
            return AdmissionResult::Admitted(recipients, cost, effective_priority);
        };
        // A message with less reserve access than the messages after it must not block them until a
        // long limit has quota.
        let has_lower_access_than_flow = priority != candidate.tier.to_quota_priority()
            || priority.is_urgent && self.is_oversized(message);
        if has_lower_access_than_flow && delay.get_long_limit().is_some() {
            self.queue.skip_head_until(
                subflow,
                delay.get_deadline(),
                BlockReason::QuotaReserve,
                &self.routes.all,
                now,
            );
            return AdmissionResult::QueueChanged;
        }
        AdmissionResult::Delayed(priority, delay)
    }

    fn check_upstream_quota(
        &mut self,
        cost: Cost,
        priority: QuotaPriority,
        now: MonotonicTime,
    ) -> Result<(), DispatchDelay> {
        self.upstream
            .get_limiter_mut()
            .check_quota(cost, priority, now)
            .map_err(DispatchDelay::RateLimit)
    }

    /// Passes over the head of `candidate`, which a circuit breaker blocks until `until`.
    fn skip_refused_message(
        &mut self,
        candidate: &DispatchCandidate,
        until: MonotonicTime,
        context: &mut SchedulerContext,
    ) -> AdmissionResult {
        let circuit_breaker = self.upstream.get_circuit_breaker(self.channel);
        let can_spill_over = self.upstream.policy().spill_over && circuit_breaker.fault().is_some();
        let failover_time = circuit_breaker
            .compute_failover_time()
            .or(can_spill_over.then_some(MonotonicTime::ZERO))
            .filter(|_| self.has_standby(candidate))
            .unwrap_or(MonotonicTime::NEVER);
        if failover_time > context.now {
            self.queue.skip_head_until(
                &candidate.subflow,
                until.min(failover_time),
                BlockReason::Refusal,
                &self.routes.all,
                context.now,
            );
            AdmissionResult::QueueChanged
        } else if circuit_breaker.is_failing() {
            // Skipping the message would also hide it from the standby.
            context.schedule_wakeup(until);
            AdmissionResult::Declined
        } else {
            AdmissionResult::Delayed(
                candidate.tier.to_quota_priority(),
                DispatchDelay::Fault(until),
            )
        }
    }

    /// Returns the quota priority of `message`. Retries of refused messages lose reserve access.
    /// Normal access is also denied to oversized messages, and to messages whose recipients are all
    /// frequent.
    fn compute_priority(
        &mut self,
        candidate: &DispatchCandidate,
        message: &Message,
        now: MonotonicTime,
    ) -> QuotaPriority {
        let priority = candidate.tier.to_quota_priority();
        let attempt_count = message
            .iter_pending_recipients()
            .map(|(_, deferral)| deferral.attempt_count)
            .min()
            .unwrap_or(0);
        let is_repeatedly_refused = message.delivery_state.refusals.count
            > MAX_UNATTRIBUTED_REFUSALS
            && self
                .upstream
                .get_circuit_breaker(self.channel)
                .is_failing_after_commit();
        let loses_reserve = match priority.reserve_access {
            ReserveAccess::Backlog => false,
            ReserveAccess::High => {
                is_repeatedly_refused || attempt_count > MAX_UNATTRIBUTED_REFUSALS
            }
            ReserveAccess::Normal => {
                is_repeatedly_refused
                    || attempt_count > 0
                    || self.is_oversized(message)
                    || message.iter_pending_recipients().all(|(id, _)| {
                        self.sender_limits
                            .is_frequent_recipient(&message[id].address, now)
                    })
            }
        };
        QuotaPriority {
            reserve_access: if loses_reserve {
                ReserveAccess::Backlog
            } else {
                priority.reserve_access
            },
            ..priority
        }
    }

    /// Returns whether `message` exceeds `MAX_TRANSACTIONAL_BYTES`, or has more pending recipients
    /// than the bulk threshold.
    fn is_oversized(&self, message: &Message) -> bool {
        message.size > MAX_TRANSACTIONAL_BYTES
            || message
                .iter_pending_recipients()
                .nth(self.queue.backlog().bulk_threshold() as usize)
                .is_some()
    }

    /// Returns the recipients for one submission or, if none is due, the earliest due time.
    fn select_recipients(
        &mut self,
        candidate: &DispatchCandidate,
        message: &Message,
        reserve_access: ReserveAccess,
        now: MonotonicTime,
    ) -> Result<Vec<RecipientId>, MonotonicTime> {
        if let Some(unconfirmed) = &message.delivery_state.unconfirmed_submission {
            return Ok(unconfirmed.recipients.clone());
        }
        let policy = self.upstream.policy();
        let upstream_max = policy
            .batch
            .filter(|_| self.channel == Channel::Batch)
            .map_or(policy.single.max_recipients, |rules| rules.max_recipients);
        let sender_max = self
            .sender_limits
            .get_limiter_mut(candidate.subflow.sender.as_ref())
            .and_then(|limiter| compute_max_recipients(limiter, reserve_access, now));
        let optional_limits = [
            message.delivery_state.max_recipients,
            sender_max,
            compute_max_recipients(self.upstream.get_limiter_mut(), reserve_access, now),
        ];
        let max_recipients = optional_limits
            .into_iter()
            .flatten()
            .fold(upstream_max, usize::min)
            .max(1);
        let mut earliest_due_at = MonotonicTime::NEVER;
        let due_recipients = message.iter_pending_recipients().filter(|&(id, deferral)| {
            let due_at = self
                .sender_limits
                .find_recipient_blocked_until(&message[id].address, now)
                .unwrap_or_default()
                .max(deferral.due_at);
            earliest_due_at = earliest_due_at.min(due_at);
            due_at <= now
        });
        let mut recipient_ids: Vec<_> = due_recipients
            .map(|(id, _)| id)
            .take(max_recipients)
            .collect();
        self.queue
            .isolate_redirect_recipient(message, &mut recipient_ids);
        if recipient_ids.is_empty() {
            Err(earliest_due_at)
        } else {
            Ok(recipient_ids)
        }
    }

    /// Returns whether a batch of `cost` is within the size limit and every allowance, and needs no
    /// wait for a long limit.
    fn can_send_batch(
        &mut self,
        cost: Cost,
        reserve_access: ReserveAccess,
        now: MonotonicTime,
    ) -> bool {
        let is_within_rules = self
            .upstream
            .policy()
            .batch
            .is_some_and(|rules| cost.bytes <= rules.max_bytes);
        let limiter = self.upstream.get_limiter_mut();
        is_within_rules
            && limiter
                .list_remaining_quota(now)
                .iter()
                .all(|(limit, remaining)| {
                    let used_units = if limit.is_long() {
                        limit.quota.saturating_sub(*remaining)
                    } else {
                        0
                    };
                    used_units + cost.count_units(limit)
                        <= limiter.compute_allowance(limit, reserve_access)
                })
    }
}

fn compute_max_recipients(
    limiter: &mut dyn RateLimiter,
    reserve_access: ReserveAccess,
    now: MonotonicTime,
) -> Option<usize> {
    let limits = limiter
        .list_remaining_quota(now)
        .into_iter()
        .filter(|(limit, _)| limit.unit == LimitUnit::Recipients);
    limits
        .map(|(limit, _)| limiter.compute_allowance(&limit, reserve_access) as usize)
        .min()
}

/// Returns `batch_cost` with one more message, of `member_cost`, added.
pub fn add_member_cost(batch_cost: Cost, member_cost: Cost) -> Cost {
    Cost {
        batches: 1,
        batched_messages: batch_cost.batched_messages + 1,
        messages: 0,
        ..batch_cost + member_cost
    }
}
