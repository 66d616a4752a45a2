//! What follows a permanent failure: its bounce, or its revocation if the refusal widens.

use std::sync::Arc;
use std::time::Duration;

use super::MessageQueue;
use crate::action::{SchedulerAction, SchedulerContext};
use crate::dispatch::Refusal;
use crate::ids::{MessageId, UpstreamId};
use crate::message::{Message, MessageUpdate, SenderScope, UnconfirmedSubmission};
use crate::time::MonotonicTime;

/// An older failure is final, because its sender has had time to act on the bounce.
const MAX_REVOCATION_AGE: Duration = Duration::from_hours(1);

impl MessageQueue {
    /// Records that `message` is about to fail with a `refusal` that may widen. `unconfirmed` is
    /// the submission that it replayed, if any.
    pub fn add_provisional_failure(
        &mut self,
        message: Arc<Message>,
        upstream: &UpstreamId,
        refusal: &Refusal,
        unconfirmed: Option<UnconfirmedSubmission>,
        context: &mut SchedulerContext,
    ) {
        let evicted = self.provisional_failures.add_failure(
            message,
            upstream.clone(),
            refusal.text.clone(),
            unconfirmed,
            context.now,
        );
        self.send_bounces(evicted, context);
    }

    /// Requeues the messages that `upstream` failed with a reply like `refusal`, which has widened:
    /// those of the sender of `sender_message`, or all if that is `None`.
    pub fn requeue_provisional_failures(
        &mut self,
        upstream: &UpstreamId,
        refusal: &Refusal,
        sender_message: Option<&Message>,
        context: &mut SchedulerContext,
    ) {
        let fingerprint = Refusal::compute_fingerprint(&refusal.text);
        let domain = sender_message.map(SenderScope::from_domain);
        let failures = self.provisional_failures.take_matching(|failure| {
            failure.upstream == *upstream
                && context.now < failure.failed_at + MAX_REVOCATION_AGE
                && Refusal::compute_fingerprint(&failure.reply) == fingerprint
                && domain
                    .as_ref()
                    .is_none_or(|domain| domain.contains(&failure.message))
        });
        for failure in failures {
            // The outcome of a submission in flight would replace the restored replay.
            let can_revoke =
                failure.unconfirmed.is_none() || !self.in_flight.contains_key(&failure.message.id);
            self.update_message(failure.message, context, |update, context| {
                if can_revoke {
                    update.revoke_failures(upstream, refusal, failure.unconfirmed, context.now);
                }
            });
        }
    }

    /// Makes final the failures that share a sender with the in-flight message `accepted_id`, which
    /// `upstream` has accepted.
    pub fn confirm_provisional_failures(
        &mut self,
        upstream: &UpstreamId,
        accepted_id: MessageId,
        context: &mut SchedulerContext,
    ) {
        if let Some(entry) = self.in_flight.get(&accepted_id) {
            let failures = self
                .provisional_failures
                .take_confirmed(upstream, &entry.message);
            self.send_bounces(failures.into_iter().map(|failure| failure.message), context);
        }
    }

    /// Sends the withheld bounces for which no more evidence is expected.
    pub fn release_due_bounces(&mut self, context: &mut SchedulerContext) {
        if self.has_withheld_bounces() {
            let is_busy = !self.in_flight.is_empty() || !self.backlog.is_empty();
            let (messages, next_due_at) = self
                .provisional_failures
                .release_due_bounces(is_busy, context.now);
            context.schedule_wakeup(next_due_at);
            self.send_bounces(messages, context);
        }
    }

    pub fn release_all_bounces(&mut self, context: &mut SchedulerContext) {
        let failures = self.provisional_failures.take_matching(|_| true);
        self.send_bounces(failures.into_iter().map(|failure| failure.message), context);
    }

    pub fn has_withheld_bounces(&self) -> bool {
        self.provisional_failures.has_withheld_bounces()
    }

    /// Returns the action for the unreported failures in `update`, and marks them as reported. The
    /// bounce waits for recipients not yet tried, so that it can list them too, but not for
    /// deferred ones.
    pub(super) fn take_bounce_action(
        &mut self,
        update: &mut MessageUpdate,
        now: MonotonicTime,
    ) -> Option<SchedulerAction> {
        let message = update.message().clone();
        if message.iter_unreported_failures().next().is_none()
            || message
                .iter_pending_recipients()
                .any(|(_, deferral)| deferral.attempt_count == 0)
            || message.delivery_state.deleted_by.is_some()
            || self.provisional_failures.is_bounce_withheld(message.id)
        {
            return None;
        }
        update.mark_failures_reported();
        Some(self.dsn_policy.build_bounce_action(message, now))
    }

    /// Storing a message sends its bounce, unless that is withheld.
    fn send_bounces(
        &mut self,
        messages: impl IntoIterator<Item = Arc<Message>>,
        context: &mut SchedulerContext,
    ) {
        for message in messages {
            self.update_message(message, context, |_, _| {});
        }
    }
}
