//! Batches that are not in flight: partial batches, halves of refused batches, and unconfirmed
//! batches.
//!
//! An unconfirmed batch is immutable: it is replayed with the same members, order and key, or not
//! at all. A hold, deletion or expiry of a member takes effect once the batch is resolved.

use std::time::Duration;

use super::delay::DispatchDelay;
use super::selector::{MessageSelector, NoSelection, add_member_cost};
use super::submission::BatchRules;
use crate::action::{BatchInvalidation, LogEvent, SchedulerAction, SchedulerContext};
use crate::ids::{BatchKey, UpstreamId};
use crate::message::Message;
use crate::queue::MessageQueue;
use crate::rate_limit::{
    Cost, Limit, LimitUnit, QuotaPriority, ReserveAccess, SenderLimits, SubmissionMember,
};
use crate::saved::{SavedBatch, StateChange};
use crate::time::MonotonicTime;
use crate::upstream::UpstreamState;

/// A partial batch is sent after this long without a new message, or `MAX_LINGER_TIME` after its
/// first message.
const LINGER_IDLE_TIMEOUT: Duration = Duration::from_millis(250);
const MAX_LINGER_TIME: Duration = Duration::from_secs(2);
/// No new batch is built for an upstream while this many of its batches await a retry.
const MAX_DEFERRED_BATCHES: usize = 3;

pub struct Batch {
    pub key: BatchKey,
    pub upstream: UpstreamId,
    pub members: Vec<SubmissionMember>,
    pub priority: QuotaPriority,
    /// When the batch was first sent, if the provider may have accepted it.
    pub unconfirmed_since: Option<MonotonicTime>,
    /// An attempt ended with no response from the provider, as opposed to an error response.
    pub has_lost_response: bool,
    /// The batch is a part of one that was rejected.
    pub is_fragment: bool,
    pub failure_count: u32,
    pub server_error_count: u32,
    pub not_before: MonotonicTime,
    is_saved: bool,
}

impl Batch {
    pub fn new(
        upstream: UpstreamId,
        members: Vec<SubmissionMember>,
        priority: QuotaPriority,
        context: &mut SchedulerContext,
    ) -> Batch {
        let key = BatchKey(context.rng.u128(..));
        Batch {
            key,
            upstream,
            members,
            priority,
            unconfirmed_since: None,
            has_lost_response: false,
            is_fragment: false,
            failure_count: 0,
            server_error_count: 0,
            not_before: MonotonicTime::ZERO,
            is_saved: false,
        }
    }

    /// Returns a batch of `members`, which were taken from this one, with a new key.
    pub fn create_fragment(
        &self,
        members: Vec<SubmissionMember>,
        context: &mut SchedulerContext,
    ) -> Batch {
        Batch {
            is_fragment: true,
            ..Batch::new(self.upstream.clone(), members, self.priority, context)
        }
    }

    /// Returns the cost of sending the batch. An unconfirmed batch's messages are already charged.
    /// They are charged again only under a short limit on recipients or bytes, because the provider
    /// may count this attempt.
    pub fn compute_cost(&self, upstream: &UpstreamState, queue: &MessageQueue) -> Cost {
        let is_size_limit = |limit: &Limit| {
            !limit.is_long() && matches!(limit.unit, LimitUnit::Recipients | LimitUnit::Bytes)
        };
        let is_charged_again = upstream.policy().quota.limits.iter().any(is_size_limit);
        let compute_member_cost = |member: &SubmissionMember| {
            let compute_replay_cost = || {
                Some(Cost::from_message(
                    member.recipients.len(),
                    queue
                        .get_in_flight_message(member.id)
                        .filter(|_| is_charged_again)?
                        .size,
                ))
            };
            member.reservation.or_else(compute_replay_cost)
        };
        self.members
            .iter()
            .filter_map(compute_member_cost)
            .fold(Cost::from_batch(0, 0, 0), add_member_cost)
    }

    /// Returns the action that persists the batch, and marks it as saved.
    pub fn build_save_action(
        &mut self,
        accepted_replies: Option<Vec<String>>,
        now: MonotonicTime,
    ) -> SchedulerAction {
        self.is_saved = true;
        SchedulerAction::Save(StateChange::Batch(SavedBatch {
            key: self.key,
            upstream: self.upstream.clone(),
            members: self
                .members
                .iter()
                .map(|member| (member.id, member.recipients.clone()))
                .collect(),
            first_sent_at: self.unconfirmed_since.unwrap_or(now),
            accepted_replies,
        }))
    }

    /// Marks the members as delivered. `replies` are saved first, so that a crash during the
    /// updates duplicates no message.
    pub fn record_delivery(
        mut self,
        replies: Vec<String>,
        queue: &mut MessageQueue,
        context: &mut SchedulerContext,
    ) {
        context.push_action(self.build_save_action(Some(replies.clone()), context.now));
        let replies = replies
            .into_iter()
            .chain(std::iter::repeat_with(|| "accepted".into()));
        for (
            SubmissionMember {
                id, mut recipients, ..
            },
            reply,
        ) in self.members.into_iter().zip(replies)
        {
            queue.update_and_requeue(id, context, |update, _| {
                recipients.retain(|&id| update.message()[id].get_deferral().is_some());
                if !recipients.is_empty() {
                    update.mark_delivered(recipients, &self.upstream, reply);
                }
            });
        }
        context.push_action(SchedulerAction::Save(StateChange::BatchResolved(self.key)));
    }

    /// Dissolves a batch that cannot be sent unchanged, for `reason`.
    pub fn invalidate_batch(
        self,
        reason: BatchInvalidation,
        queue: &mut MessageQueue,
        sender_limits: &mut SenderLimits,
        context: &mut SchedulerContext,
    ) {
        match reason {
            _ if self.unconfirmed_since.is_none() => {}
            // The members fail before the key is forgotten, because a reload may raise `max_age`.
            BatchInvalidation::MessagesWithdrawn => {
                for member in &self.members {
                    if queue.get_undeleted_message(member.id).is_some() {
                        queue.update_in_flight_message(member.id, context, |update, _| {
                            update.expire_message();
                        });
                    }
                }
            }
            // A reload or a hold must not repeat mail.
            BatchInvalidation::BatchingDisabled | BatchInvalidation::HeldBeyondKeyLifetime => {
                let cause = format!("its batch got no clear response, and {reason}");
                for member in &self.members {
                    queue.update_in_flight_message(member.id, context, |update, _| {
                        update.abandon_replay(&member.recipients, &cause);
                    });
                }
            }
            BatchInvalidation::KeyExpired
            | BatchInvalidation::MessageUnbatchable
            | BatchInvalidation::RepeatedServerErrors => {
                context.push_action(SchedulerAction::Log(LogEvent::PossibleDuplicates {
                    key: self.key,
                    message_count: self.members.len(),
                    reason,
                }));
                // One member may have caused the missing response, and must not block another batch.
                return self.requeue_members_as_singles(queue, sender_limits, context);
            }
        }
        self.requeue_members(queue, sender_limits, context);
    }

    /// Returns the members to the queue, and forgets the key.
    pub fn requeue_members(
        mut self,
        queue: &mut MessageQueue,
        sender_limits: &mut SenderLimits,
        context: &mut SchedulerContext,
    ) {
        if self.is_saved {
            context.push_action(SchedulerAction::Save(StateChange::BatchResolved(self.key)));
        }
        self.settle_member_reservations(false, queue, sender_limits, context);
        for member in &self.members {
            queue.update_and_requeue(member.id, context, |_, _| {});
        }
    }

    /// Like `requeue_members`, and keeps the members out of later batches.
    pub fn requeue_members_as_singles(
        self,
        queue: &mut MessageQueue,
        sender_limits: &mut SenderLimits,
        context: &mut SchedulerContext,
    ) {
        for member in &self.members {
            queue.update_in_flight_message(member.id, context, |update, _| {
                update.get_delivery_state_mut().is_unbatchable = true;
            });
        }
        self.requeue_members(queue, sender_limits, context);
    }

    pub fn settle_member_reservations(
        &mut self,
        was_sent: bool,
        queue: &MessageQueue,
        sender_limits: &mut SenderLimits,
        context: &mut SchedulerContext,
    ) {
        for member in &mut self.members {
            if let Some(message) = queue.get_in_flight_message(member.id) {
                let sent_recipients = if was_sent {
                    member.recipients.clone()
                } else {
                    Vec::new()
                };
                sender_limits.settle_reservation(member, message, &sent_recipients, context);
            }
        }
    }

    /// Returns why the batch cannot be sent unchanged, or `None` if it can.
    fn find_invalidation_reason(
        &self,
        rules: Option<BatchRules>,
        queue: &MessageQueue,
        now: MonotonicTime,
    ) -> Option<BatchInvalidation> {
        let mut member_ids = self.members.iter().map(|member| member.id);
        let is_withdrawn =
            |id| queue.get_undeleted_message(id).is_none() || queue.has_expired(id, now);
        let Some(since) = self.unconfirmed_since else {
            return member_ids
                .any(|id| is_withdrawn(id) || !queue.is_sendable(id))
                .then_some(BatchInvalidation::MessagesWithdrawn);
        };
        match rules {
            _ if member_ids.all(is_withdrawn) => Some(BatchInvalidation::MessagesWithdrawn),
            None => Some(BatchInvalidation::BatchingDisabled),
            Some(rules) if now < since + rules.key_ttl => None,
            Some(_) if self.has_sendable_member(queue, now) => Some(BatchInvalidation::KeyExpired),
            Some(_) => Some(BatchInvalidation::HeldBeyondKeyLifetime),
        }
    }

    fn is_unsent_fragment_for(&self, upstream: &UpstreamId) -> bool {
        self.is_fragment && self.unconfirmed_since.is_none() && self.upstream == *upstream
    }

    /// Returns whether any member is to be sent now. If none is, the batch waits for a release.
    fn has_sendable_member(&self, queue: &MessageQueue, now: MonotonicTime) -> bool {
        self.members
            .iter()
            .any(|member| queue.is_sendable(member.id) && !queue.has_expired(member.id, now))
    }
}

#[derive(Default)]
pub struct BatchQueue {
    /// In dispatch order.
    complete_batches: Vec<Batch>,
    partial_batches: Vec<PartialBatch>,
}

struct PartialBatch {
    batch: Batch,
    cost: Cost,
    started_at: MonotonicTime,
    last_added_at: MonotonicTime,
}

impl BatchQueue {
    pub fn restore_batch(
        &mut self,
        saved_batch: SavedBatch,
        messages: Vec<Message>,
        queue: &mut MessageQueue,
        context: &mut SchedulerContext,
    ) {
        for message in messages {
            let id = message.id;
            queue.mark_in_flight(message.into());
            queue.pin_message(id);
        }
        let members = saved_batch
            .members
            .into_iter()
            .map(|(id, recipients)| SubmissionMember::new(id, recipients, None));
        let priority = QuotaPriority {
            reserve_access: ReserveAccess::High,
            is_urgent: false,
        };
        let new_batch = Batch::new(saved_batch.upstream, members.collect(), priority, context);
        let batch = Batch {
            key: saved_batch.key,
            unconfirmed_since: Some(saved_batch.first_sent_at),
            has_lost_response: true,
            is_saved: true,
            ..new_batch
        };
        match saved_batch.accepted_replies {
            Some(replies) => batch.record_delivery(replies, queue, context),
            None => self.complete_batches.push(batch),
        }
    }

    /// Queues `batch` ahead of all other batches.
    pub fn push_front(&mut self, batch: Batch) {
        self.complete_batches.insert(0, batch);
    }

    pub fn push_back(&mut self, batch: Batch) {
        self.complete_batches.push(batch);
    }

    pub fn iter_batches(&self) -> impl Iterator<Item = &Batch> {
        self.complete_batches.iter()
    }

    /// Returns whether a part of a rejected batch waits to be sent to `upstream`.
    pub fn has_unsent_fragment(&self, upstream: &UpstreamId) -> bool {
        self.iter_batches()
            .any(|batch| batch.is_unsent_fragment_for(upstream))
    }

    /// Requeues one member of an unsent fragment for `upstream`, if there is one, as a single
    /// submission.
    pub fn release_fragment_member(
        &mut self,
        upstream: &UpstreamId,
        queue: &mut MessageQueue,
        sender_limits: &mut SenderLimits,
        context: &mut SchedulerContext,
    ) {
        let Some(index) = self
            .iter_batches()
            .position(|batch| batch.is_unsent_fragment_for(upstream))
        else {
            return;
        };
        let mut fragment = self.complete_batches.remove(index);
        let other_members = fragment.members.split_off(1);
        if !other_members.is_empty() {
            self.complete_batches
                .insert(index, fragment.create_fragment(other_members, context));
        }
        fragment.requeue_members_as_singles(queue, sender_limits, context);
    }

    pub fn flush_deferred(&mut self) {
        self.complete_batches
            .iter_mut()
            .for_each(|batch| batch.not_before = MonotonicTime::ZERO);
    }

    /// Requeues the members of every batch that is not unconfirmed.
    pub fn requeue_unsent_batches(
        &mut self,
        queue: &mut MessageQueue,
        sender_limits: &mut SenderLimits,
        context: &mut SchedulerContext,
    ) {
        let partial_batches = self
            .partial_batches
            .drain(..)
            .map(|partial_batch| partial_batch.batch);
        for batch in partial_batches.chain(
            self.complete_batches
                .extract_if(.., |batch| batch.unconfirmed_since.is_none()),
        ) {
            batch.requeue_members(queue, sender_limits, context);
        }
    }

    /// Dissolves each batch that can no longer be sent unchanged. Unless `is_sending`, the rules are
    /// unknown, and only an operator's edit dissolves one.
    pub fn requeue_invalid_batches(
        &mut self,
        get_rules: impl Fn(&UpstreamId) -> Option<BatchRules>,
        is_sending: bool,
        queue: &mut MessageQueue,
        sender_limits: &mut SenderLimits,
        context: &mut SchedulerContext,
    ) {
        for batch in std::mem::take(&mut self.complete_batches) {
            let rules = get_rules(&batch.upstream);
            // A held batch has no other wakeup, and must be dissolved before it is released.
            if let Some((since, rules)) = batch.unconfirmed_since.zip(rules)
                && context.now < since + rules.key_ttl
            {
                context.schedule_wakeup(since + rules.key_ttl);
            }
            match batch.find_invalidation_reason(rules, queue, context.now) {
                Some(reason) if is_sending || reason == BatchInvalidation::MessagesWithdrawn => {
                    batch.invalidate_batch(reason, queue, sender_limits, context);
                }
                _ => self.complete_batches.push(batch),
            }
        }
    }

    /// Returns the next batch for the upstream of `selector`, if its circuit breaker and limiter
    /// allow it.
    pub fn poll_next_batch(
        &mut self,
        mut selector: MessageSelector,
        rules: BatchRules,
        context: &mut SchedulerContext,
    ) -> Result<Batch, NoSelection> {
        let id = selector.upstream.get_id().clone();
        let now = context.now;
        let is_waiting =
            |batch: &Batch| batch.upstream == id && batch.has_sendable_member(selector.queue, now);
        let index = if let Some(index) = self
            .complete_batches
            .iter()
            .position(|batch| batch.not_before <= now && is_waiting(batch))
        {
            index
        } else {
            let deferred_batches = self
                .complete_batches
                .iter()
                .filter(|batch| is_waiting(batch));
            if deferred_batches
                .inspect(|batch| context.schedule_wakeup(batch.not_before))
                .count()
                >= MAX_DEFERRED_BATCHES
            {
                return Err(NoSelection::Pending);
            }
            let new_batch = self.fill_partial_batch(&mut selector, rules, context)?;
            if let Some(reason) =
                new_batch.find_invalidation_reason(Some(rules), selector.queue, now)
            {
                new_batch.invalidate_batch(reason, selector.queue, selector.sender_limits, context);
                return Err(NoSelection::Pending);
            }
            self.push_front(new_batch);
            0
        };
        let MessageSelector {
            upstream,
            channel,
            is_probing,
            ..
        } = selector;
        let batch = &self.complete_batches[index];
        let cost = batch.compute_cost(upstream, selector.queue);
        upstream
            .check_circuit(channel, batch.priority, is_probing, now)
            .and_then(|()| {
                upstream
                    .get_limiter_mut()
                    .check_quota(cost, batch.priority, now)
                    .map_err(DispatchDelay::RateLimit)
            })
            .map_err(|delay| NoSelection::Delayed(vec![(batch.priority, delay)]))?;
        Ok(self.complete_batches.remove(index))
    }

    /// Adds ready messages to the upstream's partial batch, and returns the batch once it is
    /// complete.
    fn fill_partial_batch(
        &mut self,
        selector: &mut MessageSelector,
        rules: BatchRules,
        context: &mut SchedulerContext,
    ) -> Result<Batch, NoSelection> {
        let id = selector.upstream.get_id().clone();
        let index = if let Some(index) = self
            .partial_batches
            .iter()
            .position(|partial_batch| partial_batch.batch.upstream == id)
        {
            index
        } else {
            let (member, priority) = selector.select_next_message(Some(Cost::ZERO), context)?;
            let batch = Batch::new(id, Vec::new(), priority, context);
            let partial_batch = PartialBatch {
                batch,
                cost: Cost::ZERO,
                started_at: context.now,
                last_added_at: context.now,
            };
            self.partial_batches
                .push_mut(partial_batch)
                .add_member(member, priority, context.now);
            self.partial_batches.len() - 1
        };
        let partial_batch = &mut self.partial_batches[index];
        while partial_batch.batch.members.len() < rules.max_messages {
            match selector.select_next_message(Some(partial_batch.cost), context) {
                Ok((member, priority)) => partial_batch.add_member(member, priority, context.now),
                Err(NoSelection::Pending) => return Err(NoSelection::Pending),
                Err(NoSelection::Delayed(_))
                    if context.now < partial_batch.compute_linger_deadline() =>
                {
                    context.schedule_wakeup(partial_batch.compute_linger_deadline());
                    return Err(NoSelection::Pending);
                }
                Err(_) => break,
            }
        }
        Ok(self.partial_batches.remove(index).batch)
    }
}

impl PartialBatch {
    fn add_member(
        &mut self,
        member: SubmissionMember,
        priority: QuotaPriority,
        now: MonotonicTime,
    ) {
        self.cost = add_member_cost(self.cost, member.reservation.unwrap_or_default());
        self.last_added_at = now;
        self.batch.members.push(member);
        self.batch.priority.reserve_access = self
            .batch
            .priority
            .reserve_access
            .max(priority.reserve_access);
        self.batch.priority.is_urgent |= priority.is_urgent;
    }

    fn compute_linger_deadline(&self) -> MonotonicTime {
        if self.batch.priority.is_urgent {
            MonotonicTime::ZERO
        } else {
            (self.last_added_at + LINGER_IDLE_TIMEOUT).min(self.started_at + MAX_LINGER_TIME)
        }
    }
}
