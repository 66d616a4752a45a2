//! Mutates one message, and records what must be stored and reported as a result.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;

use super::lane::Lane;
use super::mail_event::{MailEventKind, MessageEdit};
use super::model::{
    DeliveryState, Message, QueueStatus, Recipient, RecipientState, RefusalCount,
    UnconfirmedSubmission,
};
use crate::action::SchedulerContext;
use crate::config::{AddressResolution, AddressResolver};
use crate::dispatch::{Deferral, Refusal, RefusalClass, RetryConfig, RetryDecision};
use crate::ids::{RecipientId, UpstreamId};
use crate::time::MonotonicTime;

/// The maximum time that a message may wait in each lane before it expires.
pub type MaxAgeByLane = BTreeMap<Lane, Duration>;

impl Message {
    pub fn has_expired(&self, max_age: &MaxAgeByLane, now: MonotonicTime) -> bool {
        self.compute_expiry_time(max_age)
            .is_some_and(|expires_at| expires_at <= now)
    }

    /// Returns when the message expires, by its own deadline or its lane's `max_age`.
    pub(crate) fn compute_expiry_time(&self, max_age: &MaxAgeByLane) -> Option<MonotonicTime> {
        let start = self
            .delivery_state
            .scheduled_for
            .unwrap_or(self.get_wait_start_time())
            .max(self.delivery_state.lane_changed_at.unwrap_or_default());
        let age_deadline = max_age.get(&self.lane).map(|&age| start + age);
        self.expires_at
            .into_iter()
            .chain(age_deadline)
            .min()
            .filter(|_| !self.delivery_state.ignores_expiry)
    }
}

impl MessageEdit {
    pub fn is_applicable_to(self, queue_status: QueueStatus) -> bool {
        let is_deferred = queue_status.pending_count > 0
            && !queue_status.is_scheduled
            && queue_status.due_at != MonotonicTime::ZERO;
        match self {
            MessageEdit::FlushDeferred => is_deferred,
            MessageEdit::Retry | MessageEdit::RetryExpired => {
                is_deferred || queue_status.has_failed
            }
            MessageEdit::Hold => queue_status.is_live(),
            MessageEdit::Release => queue_status.is_held || queue_status.is_scheduled,
            MessageEdit::Delete | MessageEdit::SetLane(_) => true,
        }
    }

    /// Returns whether this edit moves `message` to the lane that it is already in.
    pub fn is_redundant_for(self, message: &Message) -> bool {
        self == MessageEdit::SetLane(message.lane)
    }

    /// Returns whether this edit skips `message`. `Retry` skips expired messages, because a late
    /// password reset is worse than none. `SetLane` skips them, because the new lane's `max_age`
    /// would make them valid again.
    pub fn should_skip(
        self,
        message: &Message,
        max_age: &MaxAgeByLane,
        now: MonotonicTime,
    ) -> bool {
        matches!(self, MessageEdit::Retry | MessageEdit::SetLane(_))
            && message.has_expired(max_age, now)
    }
}

/// The result of a `MessageUpdate`.
pub(crate) struct MessageChanges {
    pub message: Arc<Message>,
    /// Sorted, without duplicates.
    pub changed_recipients: Vec<RecipientId>,
    /// Each event with its affected recipients, in order.
    pub events: Vec<(Vec<RecipientId>, MailEventKind)>,
}

/// A copy-on-write message that records each change made to it.
pub(crate) struct MessageUpdate {
    message: Arc<Message>,
    changed_recipients: Vec<RecipientId>,
    events: Vec<(Vec<RecipientId>, MailEventKind)>,
    is_changed: bool,
}

impl MessageUpdate {
    pub fn from_message(message: Arc<Message>) -> MessageUpdate {
        MessageUpdate {
            message,
            changed_recipients: Vec::new(),
            events: Vec::new(),
            is_changed: false,
        }
    }

    pub fn message(&self) -> &Arc<Message> {
        &self.message
    }

    pub fn is_changed(&self) -> bool {
        self.is_changed
    }

    pub fn into_message(self) -> Arc<Message> {
        self.message
    }

    pub fn into_changes(mut self) -> MessageChanges {
        self.changed_recipients.sort_unstable();
        self.changed_recipients.dedup();
        MessageChanges {
            message: self.message,
            changed_recipients: self.changed_recipients,
            events: self.events,
        }
    }

    pub fn get_delivery_state_mut(&mut self) -> &mut DeliveryState {
        &mut self.get_message_mut().delivery_state
    }

    /// Replaces the nonce, which changes the message's idempotency key.
    pub fn regenerate_nonce(&mut self, rng: &mut Rng) {
        self.get_message_mut().nonce = rng.u64(..);
    }

    pub fn push_event(&mut self, recipients: Vec<RecipientId>, kind: MailEventKind) {
        self.events.push((recipients, kind));
    }

    pub fn mark_delivered(
        &mut self,
        recipients: Vec<RecipientId>,
        upstream: &UpstreamId,
        reply: String,
    ) {
        self.set_recipient_state(&recipients, RecipientState::Delivered, Some(&reply));
        self.get_delivery_state_mut().refusals = Default::default();
        self.push_event(
            recipients,
            MailEventKind::Sent {
                upstream: upstream.clone(),
                reply,
            },
        );
    }

    pub fn fail_recipients(
        &mut self,
        recipients: Vec<RecipientId>,
        upstream: Option<&UpstreamId>,
        reply: &str,
    ) {
        if !recipients.is_empty() {
            self.set_recipient_state(&recipients, RecipientState::Failed, Some(reply));
            self.push_event(
                recipients,
                MailEventKind::Failed {
                    upstream: upstream.cloned(),
                    reply: reply.into(),
                },
            );
        }
    }

    pub fn fail_pending_recipients(&mut self, reason: &str) {
        self.fail_recipients(self.list_pending_ids(), None, reason);
    }

    pub fn expire_message(&mut self) {
        let pending_ids = self.list_pending_ids();
        self.set_recipient_state(
            &pending_ids,
            RecipientState::Failed,
            Some("5.4.7 The message expired before its turn came"),
        );
        self.push_event(pending_ids, MailEventKind::Expired);
    }

    /// Records `refusal` without deferring `recipients`. A repeated connection or authentication
    /// failure emits no event.
    pub fn requeue_recipients(
        &mut self,
        recipients: Vec<RecipientId>,
        upstream: &UpstreamId,
        refusal: &Refusal,
    ) {
        let reply = Some(refusal.text.clone());
        let is_same_reply = recipients.iter().all(|&id| self.message[id].reply == reply);
        if is_same_reply && refusal.stage.is_before_mail() {
            return;
        }
        for &id in recipients.iter().filter(|_| !is_same_reply) {
            self.get_recipient_mut(id).reply.clone_from(&reply);
        }
        let upstream = upstream.clone();
        let class = refusal.class;
        self.push_event(
            recipients,
            MailEventKind::Requeued {
                upstream,
                class,
                reply: refusal.text.clone(),
            },
        );
    }

    /// Carries out `decision` for the `recipients` that received `refusal` from `upstream`.
    pub fn apply_retry_decision(
        &mut self,
        decision: RetryDecision,
        recipients: Vec<RecipientId>,
        upstream: &UpstreamId,
        refusal: &Refusal,
        retry_config: RetryConfig,
        context: &mut SchedulerContext,
    ) {
        let retry_config = match decision {
            RetryDecision::Fail => {
                return self.fail_recipients(recipients, Some(upstream), &refusal.text);
            }
            RetryDecision::Requeue => {
                return self.requeue_recipients(recipients, upstream, refusal);
            }
            RetryDecision::SplitRecipients => {
                self.get_delivery_state_mut().max_recipients = Some(recipients.len().div_ceil(2));
                let refusal = Refusal {
                    class: RefusalClass::Split,
                    ..refusal.clone()
                };
                return self.requeue_recipients(recipients, upstream, &refusal);
            }
            RetryDecision::DeferWithShortBackoff => retry_config.with_short_backoff(),
            RetryDecision::Defer => retry_config,
        };
        self.defer_recipients(
            recipients,
            upstream,
            refusal,
            &retry_config,
            context.rng,
            context.now,
        );
    }

    /// Requeues the recipients that failed with a reply like `refusal`, which has proved to concern
    /// more than this message. If the refusal was of the replay of `unconfirmed`, they are requeued
    /// only if that replay can be restored unchanged.
    pub fn revoke_failures(
        &mut self,
        upstream: &UpstreamId,
        refusal: &Refusal,
        unconfirmed: Option<UnconfirmedSubmission>,
        now: MonotonicTime,
    ) {
        let fingerprint = Refusal::compute_fingerprint(&refusal.text);
        let is_revoked = |recipient: &Recipient| {
            recipient.state == RecipientState::Failed
                && recipient.reply.as_deref().map(Refusal::compute_fingerprint) == Some(fingerprint)
        };
        let ids: Vec<_> = self
            .message
            .iter_recipient_ids()
            .filter(|&id| is_revoked(&self.message[id]))
            .collect();
        let Some(reply) = ids.first().and_then(|&id| self.message[id].reply.clone()) else {
            return;
        };
        if let Some(unconfirmed) = unconfirmed {
            if self.message.delivery_state.unconfirmed_submission.is_some()
                || !unconfirmed.recipients.iter().all(|id| ids.contains(id))
            {
                return;
            }
            self.get_delivery_state_mut().unconfirmed_submission = Some(unconfirmed);
        }
        self.set_recipient_state(&ids, RecipientState::Pending(Deferral::default()), None);
        let delivery_state = self.get_delivery_state_mut();
        delivery_state.failed_at = None;
        delivery_state.refusals = RefusalCount {
            count: 1,
            last_refused_at: now,
        };
        self.push_event(
            ids,
            MailEventKind::Requeued {
                upstream: upstream.clone(),
                class: refusal.class,
                reply,
            },
        );
    }

    /// Fails the pending ones of `recipients`, whose unconfirmed submission cannot be replayed
    /// unchanged because of `cause`. A new submission could duplicate it, so an operator decides.
    /// The sender gets no bounce for mail that may have arrived.
    pub fn abandon_replay(&mut self, recipients: &[RecipientId], cause: &str) {
        let mut ids = self.list_pending_ids();
        ids.retain(|id| recipients.contains(id));
        for &id in &ids {
            self.get_recipient_mut(id).was_bounced = true;
        }
        let reply = format!(
            "5.4.0 The message may have been delivered: {cause}. Retry it to send it again"
        );
        self.fail_recipients(ids, None, &reply);
    }

    /// Records that a bounce has covered, or is not to cover, the failed recipients.
    pub fn mark_failures_reported(&mut self) {
        for id in self.message.iter_recipient_ids() {
            if self.message[id].state == RecipientState::Failed && !self.message[id].was_bounced {
                self.get_recipient_mut(id).was_bounced = true;
            }
        }
    }

    /// Defers `recipients`, and fails those that were first deferred `give_up_after` ago.
    fn defer_recipients(
        &mut self,
        recipients: Vec<RecipientId>,
        upstream: &UpstreamId,
        refusal: &Refusal,
        retry_config: &RetryConfig,
        rng: &mut Rng,
        now: MonotonicTime,
    ) {
        // All recipients use the same jitter, so that those refused together are retried together.
        let jitter_rng = rng.fork();
        let mut deferred_ids = Vec::new();
        let mut failed_ids = Vec::new();
        let mut earliest_due_at = MonotonicTime::NEVER;
        for id in recipients {
            let Some(previous) = self.message[id].get_deferral() else {
                continue;
            };
            match retry_config.compute_next_deferral(
                previous,
                refusal.retry_after,
                now,
                &mut jitter_rng.clone(),
            ) {
                Some(deferral) => {
                    self.set_recipient_state(
                        &[id],
                        RecipientState::Pending(deferral),
                        Some(&refusal.text),
                    );
                    earliest_due_at = earliest_due_at.min(deferral.due_at);
                    deferred_ids.push(id);
                }
                None => failed_ids.push(id),
            }
        }
        if !deferred_ids.is_empty() {
            let reply = refusal.text.clone();
            self.push_event(
                deferred_ids,
                MailEventKind::Deferred {
                    upstream: upstream.clone(),
                    reply,
                    until: earliest_due_at,
                },
            );
        }
        self.fail_recipients(failed_ids, Some(upstream), &refusal.text);
    }

    /// Sets or clears the unconfirmed submission, keeping only its pending recipients. The other
    /// recipients wait for it, because the next submission must replay it.
    pub fn set_unconfirmed_submission(&mut self, mut unconfirmed: Option<UnconfirmedSubmission>) {
        let get_due_time = |&id: &RecipientId| Some(self.message[id].get_deferral()?.due_at);
        let earliest_due_at = unconfirmed.as_mut().and_then(|unconfirmed| {
            unconfirmed
                .recipients
                .retain(|id| get_due_time(id).is_some());
            unconfirmed.recipients.iter().filter_map(get_due_time).min()
        });
        let unconfirmed = earliest_due_at.and(unconfirmed);
        let not_before = earliest_due_at.unwrap_or_default();
        if self.message.delivery_state.unconfirmed_submission != unconfirmed
            || self.message.delivery_state.not_before != not_before
        {
            self.get_delivery_state_mut().unconfirmed_submission = unconfirmed;
            self.get_delivery_state_mut().not_before = not_before;
        }
    }

    /// Applies aliases and the allow list to the pending recipients.
    pub fn resolve_recipients(&mut self, resolver: &dyn AddressResolver) {
        for id in self.list_pending_ids() {
            match resolver.resolve_recipient(&self.message[id]) {
                AddressResolution::Direct => {}
                AddressResolution::Alias(addresses) => {
                    self.replace_recipient(id, RecipientState::Aliased, addresses);
                }
                AddressResolution::Redirect(address) => {
                    self.replace_recipient(id, RecipientState::Redirected, vec![address]);
                }
                AddressResolution::Refused(reason) => self.fail_recipients(vec![id], None, &reason),
            }
        }
    }

    /// Clears the message's schedule, and records its release time.
    pub fn release_message(&mut self, max_age: &MaxAgeByLane, now: MonotonicTime) {
        // `max_age` is measured from the release, which must not make an expired message valid
        // again.
        if !self.message.has_expired(max_age, now) {
            self.get_delivery_state_mut().released_at = Some(now);
        } else if let Some(scheduled_time) = self.message.delivery_state.scheduled_for {
            self.get_delivery_state_mut().released_at = Some(scheduled_time);
        }
        self.get_delivery_state_mut().scheduled_for = None;
    }

    pub fn apply_edit(
        &mut self,
        edit: MessageEdit,
        max_age: &MaxAgeByLane,
        rng: &mut Rng,
        now: MonotonicTime,
    ) {
        match edit {
            MessageEdit::FlushDeferred => self.flush_deferred(),
            MessageEdit::Retry | MessageEdit::RetryExpired => {
                self.get_delivery_state_mut().ignores_expiry |= edit == MessageEdit::RetryExpired;
                self.requeue_failed_recipients(rng, now);
                self.flush_deferred();
            }
            MessageEdit::Hold => self.get_delivery_state_mut().is_held = true,
            // A scheduled message that was held stays scheduled.
            MessageEdit::Release
                if self.message.delivery_state.is_held
                    && self.message.delivery_state.scheduled_for.is_some() =>
            {
                self.get_delivery_state_mut().is_held = false;
            }
            MessageEdit::Release => {
                self.get_delivery_state_mut().is_held = false;
                self.release_message(max_age, now);
            }
            MessageEdit::SetLane(lane) => {
                self.get_message_mut().lane = lane;
                self.get_delivery_state_mut().lane_changed_at = Some(now);
            }
            MessageEdit::Delete => {}
        }
    }

    fn flush_deferred(&mut self) {
        self.get_delivery_state_mut().not_before = MonotonicTime::ZERO;
        let deferred_recipients: Vec<_> = self
            .message
            .iter_pending_recipients()
            .filter(|(_, deferral)| deferral.due_at != MonotonicTime::ZERO)
            .collect();
        for (id, deferral) in deferred_recipients {
            self.set_recipient_state(
                &[id],
                RecipientState::Pending(Deferral {
                    due_at: deferral.retry_after_deadline,
                    ..deferral
                }),
                None,
            );
        }
    }

    /// Resets the failed recipients to pending, with no retry history.
    fn requeue_failed_recipients(&mut self, rng: &mut Rng, now: MonotonicTime) {
        let failed_ids: Vec<_> = self
            .message
            .iter_recipient_ids()
            .filter(|&id| self.message[id].state == RecipientState::Failed)
            .collect();
        if failed_ids.is_empty() {
            return;
        }
        self.set_recipient_state(
            &failed_ids,
            RecipientState::Pending(Deferral::default()),
            None,
        );
        let delivery_state = self.get_delivery_state_mut();
        delivery_state.was_retried_after_failure = true;
        delivery_state.incompatible_upstreams.clear();
        delivery_state.refusals = Default::default();
        if delivery_state.failed_at.take().is_some() {
            delivery_state.released_at = Some(now);
            // A provider may have cached its refusal under the old idempotency key.
            self.regenerate_nonce(rng);
        }
    }

    fn replace_recipient(
        &mut self,
        id: RecipientId,
        state: RecipientState,
        addresses: Vec<String>,
    ) {
        self.set_recipient_state(&[id], state, None);
        for address in addresses {
            let is_pending_or_delivered = |other: &Recipient| {
                matches!(
                    other.state,
                    RecipientState::Pending(_) | RecipientState::Delivered
                )
            };
            if !self.message.recipients.iter().any(|other| {
                other.address.eq_ignore_ascii_case(&address) && is_pending_or_delivered(other)
            }) {
                let is_dsn_requested = self.message[id].is_dsn_requested;
                self.changed_recipients
                    .push(RecipientId(self.message.recipients.len() as u32));
                self.get_message_mut().recipients.push(Recipient {
                    is_from_alias: true,
                    is_dsn_requested,
                    ..Recipient::new(address)
                });
            }
        }
        match self.events.last_mut() {
            Some((replaced_ids, MailEventKind::Replaced)) => replaced_ids.push(id),
            _ => self.push_event(vec![id], MailEventKind::Replaced),
        }
    }

    fn list_pending_ids(&self) -> Vec<RecipientId> {
        self.message
            .iter_pending_recipients()
            .map(|(id, _)| id)
            .collect()
    }

    fn set_recipient_state(
        &mut self,
        ids: &[RecipientId],
        state: RecipientState,
        reply: Option<&str>,
    ) {
        for &id in ids {
            let recipient = self.get_recipient_mut(id);
            recipient.state = state;
            if let Some(reply) = reply {
                recipient.reply = Some(reply.into());
            }
        }
    }

    fn get_recipient_mut(&mut self, id: RecipientId) -> &mut Recipient {
        self.changed_recipients.push(id);
        &mut self.get_message_mut()[id]
    }

    fn get_message_mut(&mut self) -> &mut Message {
        self.is_changed = true;
        Arc::make_mut(&mut self.message)
    }
}
