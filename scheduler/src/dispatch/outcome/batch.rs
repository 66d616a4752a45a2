//! Applies the outcome of a batch to its members.

use super::{OutcomeContext, OutcomeHandler};
use crate::action::{BatchInvalidation, SchedulerContext};
use crate::dispatch::batch::Batch;
use crate::dispatch::refusal::{Refusal, RefusalClass, RefusalScope};
use crate::dispatch::retry_policy::{RetryDecision, RetryState, decide_retry};
use crate::dispatch::submission::SubmissionResult;
use crate::ids::MessageId;

/// After this many server errors while other batches are accepted, a member must be their cause.
const MAX_SERVER_ERRORS: u32 = 3;

impl OutcomeHandler<'_> {
    pub(super) fn handle_batch_outcome(
        &mut self,
        mut batch: Batch,
        outcome: &OutcomeContext,
        context: &mut SchedulerContext,
    ) {
        if outcome.is_unconfirmed() {
            batch.settle_member_reservations(true, self.queue, self.sender_limits, context);
            batch
                .unconfirmed_since
                .get_or_insert(outcome.attempt.started_at);
            batch.has_lost_response |= matches!(outcome.result, SubmissionResult::Indeterminate(_));
        }
        let is_unconfirmed = batch.unconfirmed_since.is_some();
        match &outcome.result {
            SubmissionResult::Accepted(replies) => {
                if !batch.is_fragment {
                    self.upstream.set_batch_rejected(false);
                }
                batch.settle_member_reservations(true, self.queue, self.sender_limits, context);
                batch.record_delivery(replies.clone(), self.queue, context);
            }
            // A replay has the same bytes, so the provider rejected the first request too.
            SubmissionResult::Refused(Refusal {
                class: RefusalClass::Reject | RefusalClass::Split,
                stage,
                ..
            }) if !stage.is_before_mail() && (outcome.is_committed || !is_unconfirmed) => {
                self.bisect_batch(batch, context);
            }
            SubmissionResult::Unbatchable(ids) if outcome.is_committed || !is_unconfirmed => {
                self.remove_members(batch, ids, context);
            }
            // The single channel detects and handles the same error.
            SubmissionResult::Unreadable(id, _) | SubmissionResult::Corrupt(id)
                if !is_unconfirmed =>
            {
                self.remove_members(batch, &[*id], context);
            }
            SubmissionResult::Unbatchable(_) | SubmissionResult::Corrupt(_) => {
                batch.invalidate_batch(
                    BatchInvalidation::MessageUnbatchable,
                    self.queue,
                    self.sender_limits,
                    context,
                );
            }
            _ if is_unconfirmed => self.schedule_replay(batch, outcome, context),
            _ => self.requeue_refused_members(batch, outcome, context),
        }
    }

    /// Retries each half of the rejected `batch`, to isolate the member that caused the rejection.
    fn bisect_batch(&mut self, mut batch: Batch, context: &mut SchedulerContext) {
        self.upstream.set_batch_rejected(true);
        if let [member] = &batch.members[..] {
            let ids = [member.id];
            return self.remove_members(batch, &ids, context);
        }
        let second_half = batch.members.split_off(batch.members.len() / 2);
        self.batch_queue
            .push_front(batch.create_fragment(second_half, context));
        let first_half = std::mem::take(&mut batch.members);
        self.batch_queue
            .push_front(batch.create_fragment(first_half, context));
        batch.requeue_members(self.queue, self.sender_limits, context);
    }

    /// Sends the members `ids` as single submissions, and the rest of `batch` under a new key.
    /// Refilling the batch would only add more invalid members.
    fn remove_members(
        &mut self,
        mut batch: Batch,
        ids: &[MessageId],
        context: &mut SchedulerContext,
    ) {
        let remaining_members: Vec<_> = batch
            .members
            .extract_if(.., |member| !ids.contains(&member.id))
            .collect();
        if !remaining_members.is_empty() {
            self.batch_queue
                .push_front(batch.create_fragment(remaining_members, context));
        }
        batch.requeue_members_as_singles(self.queue, self.sender_limits, context);
    }

    /// Keeps the unconfirmed `batch` for a replay with the same key.
    fn schedule_replay(
        &mut self,
        mut batch: Batch,
        outcome: &OutcomeContext,
        context: &mut SchedulerContext,
    ) {
        let refusal = outcome.get_refusal();
        if let Some(refusal) = &refusal {
            self.attribute_batch_refusal(&batch, refusal, outcome, context);
            for member in &batch.members {
                self.queue
                    .update_in_flight_message(member.id, context, |update, _| {
                        update.requeue_recipients(
                            member.recipients.clone(),
                            &batch.upstream,
                            refusal,
                        );
                    });
            }
        }
        // The batch's own backoff lets another batch probe the circuit meanwhile.
        if !matches!(outcome.result, SubmissionResult::Withdrawn) {
            let backoff = self.upstream.retry_config().upstream_backoff;
            let retry_after = refusal.and_then(|refusal| refusal.retry_after);
            batch.not_before = context.now
                + retry_after.unwrap_or_else(|| {
                    backoff.compute_jittered_delay(batch.failure_count, context.rng)
                });
            batch.failure_count += 1;
        }
        batch.server_error_count +=
            u32::from(matches!(outcome.result, SubmissionResult::ServerError(_)));
        // A provider stores no 5xx under a key, so after only those the key protects nothing. If the API
        // has worked for other batches meanwhile, a member is the cause, and must not strand the rest.
        let last_accepted_at = self
            .upstream
            .get_circuit_breaker(outcome.channel)
            .last_accepted_at();
        if !batch.has_lost_response
            && matches!(outcome.result, SubmissionResult::ServerError(_))
            && batch.server_error_count >= MAX_SERVER_ERRORS
            && batch.unconfirmed_since < Some(last_accepted_at)
        {
            batch.invalidate_batch(
                BatchInvalidation::RepeatedServerErrors,
                self.queue,
                self.sender_limits,
                context,
            );
        } else {
            self.batch_queue.push_back(batch);
        }
    }

    /// Handles a batch that was certainly not accepted. If a member may have caused the refusal,
    /// bisects it. Otherwise returns its members to the queue, for any channel or upstream.
    fn requeue_refused_members(
        &mut self,
        batch: Batch,
        outcome: &OutcomeContext,
        context: &mut SchedulerContext,
    ) {
        if let Some(refusal) = outcome.get_refusal() {
            let state = self.attribute_batch_refusal(&batch, &refusal, outcome, context);
            if outcome.is_committed && (state.scope == RefusalScope::Message || state.was_widened) {
                return self.bisect_batch(batch, context);
            }
            let decision = match decide_retry(&refusal, state) {
                RetryDecision::Requeue => RetryDecision::Requeue,
                // The refusal cannot be attributed to any one member.
                _ => RetryDecision::DeferWithShortBackoff,
            };
            let retry_config = self.upstream.retry_config();
            for member in &batch.members {
                self.queue
                    .update_in_flight_message(member.id, context, |update, context| {
                        update.apply_retry_decision(
                            decision,
                            member.recipients.clone(),
                            &batch.upstream,
                            &refusal,
                            retry_config,
                            context,
                        );
                    });
            }
        }
        batch.requeue_members(self.queue, self.sender_limits, context);
    }

    fn attribute_batch_refusal(
        &mut self,
        batch: &Batch,
        refusal: &Refusal,
        outcome: &OutcomeContext,
        context: &mut SchedulerContext,
    ) -> RetryState {
        let first_id = batch.members.first().map_or_default(|member| member.id);
        self.upstream
            .attribute_refusal(outcome.build_report(refusal, first_id, None), context)
    }
}
