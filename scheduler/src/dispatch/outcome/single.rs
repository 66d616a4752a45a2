//! Applies the outcome of a single-message submission to its recipients.

use std::time::Duration;

use super::{OutcomeContext, OutcomeHandler};
use crate::action::{LogEvent, SchedulerAction, SchedulerContext};
use crate::dispatch::in_flight::ALTERED_REPLAY_CAUSE;
use crate::dispatch::refusal::{Refusal, RefusalClass, RefusalScope, SmtpStage};
use crate::dispatch::retry_policy::{
    DuplicateRisk, MAX_UNATTRIBUTED_REFUSALS, RetryDecision, RetryState, decide_retry,
    may_refuse_null_sender,
};
use crate::dispatch::submission::{Idempotency, SubmissionResult};
use crate::ids::{MessageId, RecipientId};
use crate::message::{Message, MessageUpdate, RefusalCount, UnconfirmedSubmission};
use crate::rate_limit::SubmissionMember;

/// Recipients that received the same refusal.
type RefusedGroup = (Vec<RecipientId>, Refusal);

impl OutcomeHandler<'_> {
    pub(super) fn handle_single_outcome(
        &mut self,
        mut member: SubmissionMember,
        previous_unconfirmed: Option<UnconfirmedSubmission>,
        mut refused_recipients: Vec<(RecipientId, Refusal)>,
        outcome: &OutcomeContext,
        context: &mut SchedulerContext,
    ) {
        refused_recipients.sort_by_key(|(id, _)| *id);
        let is_refused = |id: &RecipientId| {
            refused_recipients
                .binary_search_by_key(id, |(id, _)| *id)
                .is_ok()
        };
        let recipients: Vec<_> = member
            .recipients
            .iter()
            .copied()
            .filter(|id| !is_refused(id))
            .collect();
        let Some(message) = self.queue.get_in_flight_message(member.id) else {
            return;
        };
        let may_be_delivered =
            outcome.is_unconfirmed() || matches!(outcome.result, SubmissionResult::Accepted(_));
        self.sender_limits.settle_reservation(
            &mut member,
            message,
            if may_be_delivered { &recipients } else { &[] },
            context,
        );

        let upstream_id = self.upstream.get_id().clone();
        let has_key = previous_unconfirmed
            .as_ref()
            .is_some_and(|previous| self.upstream.can_deduplicate(previous));
        let unconfirmed = match &outcome.result {
            SubmissionResult::Corrupt(id) => return self.queue.quarantine_message(*id, context),
            _ if outcome.is_unconfirmed() => Some(UnconfirmedSubmission {
                upstream: upstream_id.clone(),
                recipients: recipients.clone(),
                first_sent_at: previous_unconfirmed
                    .map_or(Some(outcome.attempt.started_at), |previous| {
                        previous.first_sent_at
                    }),
            }),
            SubmissionResult::Accepted(_) => None,
            // A committed replay has the same bytes, so the provider refused the first attempt too.
            SubmissionResult::Refused(Refusal {
                class: RefusalClass::Split,
                ..
            }) if outcome.is_committed || !has_key => None,
            SubmissionResult::Unsupported(_) if !has_key => None,
            _ => previous_unconfirmed,
        };
        let mut groups = group_by_refusal(&refused_recipients);
        groups.extend(
            outcome
                .get_refusal()
                .map(|refusal| (recipients.clone(), refusal)),
        );
        let mut decisions =
            self.decide_retries(member.id, groups, unconfirmed.as_ref(), outcome, context);
        decisions.extend(
            self.decide_local_failure(member.id, has_key, outcome, context)
                .map(|(refusal, decision)| (recipients.clone(), refusal, decision)),
        );
        let needs_new_key = self.upstream.policy().single.idempotency == Idempotency::AllResponses
            && unconfirmed.is_none()
            && outcome.is_committed
            && matches!(outcome.result, SubmissionResult::Refused(_));
        let upstream = &*self.upstream;
        self.queue
            .update_and_requeue(member.id, context, |update, context| {
                if let SubmissionResult::Accepted(replies) = &outcome.result {
                    update.mark_delivered(recipients, &upstream_id, replies.concat());
                }
                if needs_new_key {
                    update.regenerate_nonce(context.rng);
                }
                for (recipients, refusal, decision) in decisions {
                    let min_delay = if is_repeatedly_charged(update.message(), &refusal, outcome) {
                        upstream.min_retry_interval()
                    } else {
                        Duration::ZERO
                    };
                    update.apply_retry_decision(
                        decision,
                        recipients,
                        &upstream_id,
                        &refusal,
                        upstream.retry_config().with_min_delay(min_delay),
                        context,
                    );
                }
                if let Some(unconfirmed) = &unconfirmed
                    && upstream.can_deduplicate(unconfirmed)
                {
                    abandon_altered_replay(update, unconfirmed, outcome);
                }
                update.set_unconfirmed_submission(unconfirmed);
            });
    }

    /// Returns the refusal and the decision if the relay itself could not send message `id`.
    /// `is_keyed_replay` is whether only this upstream may send it.
    fn decide_local_failure(
        &mut self,
        id: MessageId,
        is_keyed_replay: bool,
        outcome: &OutcomeContext,
        context: &mut SchedulerContext,
    ) -> Option<(Refusal, RetryDecision)> {
        let (text, decision) = match &outcome.result {
            SubmissionResult::Unsupported(reason) if !is_keyed_replay => {
                let has_other_upstream =
                    self.queue
                        .exclude_upstream(id, self.upstream.get_id(), context);
                (
                    reason.clone(),
                    if has_other_upstream {
                        RetryDecision::Requeue
                    } else {
                        RetryDecision::Fail
                    },
                )
            }
            SubmissionResult::Unreadable(id, error) => {
                context.push_action(SchedulerAction::Log(LogEvent::Unreadable(
                    *id,
                    error.clone(),
                )));
                (
                    format!("the message cannot be read from the spool: {error}"),
                    RetryDecision::DeferWithShortBackoff,
                )
            }
            _ => return None,
        };
        Some((Refusal::from_failure(SmtpStage::Data, text), decision))
    }

    /// Returns the decision for each of `groups` of message `id`. Only the most severe refusal is
    /// evidence about the sender and the upstream. Refusals of the same class share its scope, and
    /// the others concern their own recipients. `unconfirmed` is the submission that remains to be
    /// replayed.
    fn decide_retries(
        &mut self,
        id: MessageId,
        groups: Vec<RefusedGroup>,
        unconfirmed: Option<&UnconfirmedSubmission>,
        outcome: &OutcomeContext,
        context: &mut SchedulerContext,
    ) -> Vec<(Vec<RecipientId>, Refusal, RetryDecision)> {
        let primary_refusal = groups
            .iter()
            .map(|(_, refusal)| refusal)
            .max_by_key(|refusal| refusal.compute_severity());
        let Some(primary_refusal) = primary_refusal.cloned() else {
            return Vec::new();
        };
        let primary_state = if matches!(outcome.result, SubmissionResult::Accepted(_)) {
            if primary_refusal.class == RefusalClass::Throttle {
                self.upstream
                    .apply_retry_after(outcome.channel, &primary_refusal, context.now);
            }
            RetryState::default()
        } else {
            self.record_refusal(id, &primary_refusal, unconfirmed, outcome, context)
        };
        let duplicate_risk = match self.upstream.policy().single.idempotency {
            _ if !outcome.is_unconfirmed() => DuplicateRisk::NotAccepted,
            Idempotency::None => DuplicateRisk::Unprotected,
            _ => DuplicateRisk::Deduplicated,
        };
        let last_index = groups.len() - 1;
        let decide_group = |(index, (recipients, refusal)): (usize, RefusedGroup)| {
            let is_primary = (refusal.class, refusal.is_specific)
                == (primary_refusal.class, primary_refusal.is_specific);
            let state = RetryState {
                // A replay cannot be split.
                recipient_count: if unconfirmed.is_some() {
                    1
                } else {
                    recipients.len()
                },
                // Only the last group, the submission's own, was committed.
                duplicate_risk: if index == last_index {
                    duplicate_risk
                } else {
                    DuplicateRisk::NotAccepted
                },
                ..if is_primary {
                    primary_state
                } else {
                    RetryState::default()
                }
            };
            let decision = decide_retry(&refusal, state);
            (recipients, refusal, decision)
        };
        groups.into_iter().enumerate().map(decide_group).collect()
    }

    /// Reports `refusal` of message `id` to the upstream, and applies what follows for the
    /// message's refusal count and for the provisional failures.
    fn record_refusal(
        &mut self,
        id: MessageId,
        refusal: &Refusal,
        unconfirmed: Option<&UnconfirmedSubmission>,
        outcome: &OutcomeContext,
        context: &mut SchedulerContext,
    ) -> RetryState {
        let Some(message) = self.queue.get_in_flight_message(id).cloned() else {
            return RetryState::default();
        };
        if has_null_sender(&message) && may_refuse_null_sender(refusal) {
            self.queue
                .update_in_flight_message(id, context, |update, _| {
                    update.get_delivery_state_mut().needs_fallback_sender = true;
                });
            // Like a refused connection, it is retried at once and is no evidence of anything.
            return RetryState {
                scope: RefusalScope::Connection,
                ..RetryState::default()
            };
        }
        let report = outcome.build_report(refusal, id, Some(&message));
        let state = self.upstream.attribute_refusal(report, context);
        let upstream_id = self.upstream.get_id();
        if refusal.class == RefusalClass::Reject && state.was_widened {
            let sender_message = (state.scope == RefusalScope::Sender).then_some(&*message);
            self.queue
                .requeue_provisional_failures(upstream_id, refusal, sender_message, context);
        } else if refusal.class == RefusalClass::Reject
            && !refusal.is_specific
            && !message.is_local_dsn()
        {
            self.queue.add_provisional_failure(
                message.clone(),
                upstream_id,
                refusal,
                unconfirmed
                    .filter(|unconfirmed| self.upstream.can_deduplicate(unconfirmed))
                    .cloned(),
                context,
            );
        }
        // A refusal with a stated delay counts against the message only if it was the probe.
        let should_count = state.scope != RefusalScope::Connection
            && state.scope.max(report.scope) >= RefusalScope::Sender
            && !refusal.stage.is_before_mail()
            && (refusal.retry_after.is_none() || outcome.attempt.is_probe || state.was_widened);
        if should_count {
            self.queue
                .update_in_flight_message(id, context, |update, context| {
                    // A refusal that proved to be the message's own keeps its earlier time, so that it
                    // stays attributed to the message.
                    let refusals = update.message().delivery_state.refusals;
                    update.get_delivery_state_mut().refusals = RefusalCount {
                        count: refusals.count.saturating_add(1),
                        last_refused_at: if state.scope == RefusalScope::Message {
                            refusals.last_refused_at
                        } else {
                            context.now
                        },
                    };
                });
        }
        state
    }
}

/// Groups the consecutive `refused_recipients` that received the same refusal.
fn group_by_refusal(refused_recipients: &[(RecipientId, Refusal)]) -> Vec<RefusedGroup> {
    refused_recipients
        .chunk_by(|(_, refusal), (_, next_refusal)| refusal == next_refusal)
        .map(|group| {
            (
                group.iter().map(|(id, _)| *id).collect(),
                group[0].1.clone(),
            )
        })
        .collect()
}

/// Abandons the replay of `unconfirmed` if it can no longer have the same idempotency key: some of
/// its recipients have failed, or the upstream cannot represent it.
fn abandon_altered_replay(
    update: &mut MessageUpdate,
    unconfirmed: &UnconfirmedSubmission,
    outcome: &OutcomeContext,
) {
    let is_settled = |&id: &RecipientId| update.message()[id].get_deferral().is_none();
    if matches!(outcome.result, SubmissionResult::Unsupported(_))
        || unconfirmed.recipients.iter().any(is_settled)
    {
        update.abandon_replay(&unconfirmed.recipients, ALTERED_REPLAY_CAUSE);
    }
}

/// Returns whether `message` keeps consuming quota, as each attempt that reaches the final dot does.
fn is_repeatedly_charged(message: &Message, refusal: &Refusal, outcome: &OutcomeContext) -> bool {
    outcome.is_committed
        && refusal.class != RefusalClass::Throttle
        && message
            .iter_pending_recipients()
            .all(|(_, deferral)| deferral.attempt_count >= MAX_UNATTRIBUTED_REFUSALS)
}

fn has_null_sender(message: &Message) -> bool {
    message.sender.is_empty() && !message.delivery_state.needs_fallback_sender
}
