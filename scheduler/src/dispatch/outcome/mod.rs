//! Applies a submission's outcome to the rate limiters, the circuit breakers and each recipient.

mod batch;
mod single;

use super::batch::BatchQueue;
use super::in_flight::{InFlightSubmission, SubmissionPayload};
use super::refusal::{Refusal, RefusalClass, RefusalScope, SmtpStage};
use super::submission::{ConnectionStats, SubmissionOutcome, SubmissionResult};
use crate::action::SchedulerContext;
use crate::ids::MessageId;
use crate::message::Message;
use crate::queue::MessageQueue;
use crate::rate_limit::{Channel, Cost, SenderLimits};
use crate::upstream::{RefusalReport, SubmissionAttempt, UpstreamState};

pub struct OutcomeHandler<'a> {
    pub queue: &'a mut MessageQueue,
    pub sender_limits: &'a mut SenderLimits,
    pub batch_queue: &'a mut BatchQueue,
    pub upstream: &'a mut UpstreamState,
}

/// A submission's result, with the state in which the submission ended.
struct OutcomeContext {
    channel: Channel,
    attempt: SubmissionAttempt,
    connection_stats: ConnectionStats,
    is_committed: bool,
    result: SubmissionResult,
}

impl OutcomeContext {
    /// Returns whether it is unknown if the provider accepted the submission.
    fn is_unconfirmed(&self) -> bool {
        self.is_committed
            && matches!(
                self.result,
                SubmissionResult::Indeterminate(_) | SubmissionResult::ServerError(_)
            )
    }

    /// Returns the refusal of the submission as a whole. A lost reply is a temporary refusal.
    fn get_refusal(&self) -> Option<Refusal> {
        match &self.result {
            SubmissionResult::Refused(refusal) | SubmissionResult::ServerError(refusal) => {
                Some(refusal.clone())
            }
            SubmissionResult::Indeterminate(text) => {
                let stage = if self.is_committed {
                    SmtpStage::End
                } else {
                    SmtpStage::Data
                };
                Some(Refusal::from_failure(stage, text.clone()))
            }
            _ => None,
        }
    }

    fn build_report<'a>(
        &self,
        refusal: &'a Refusal,
        message_id: MessageId,
        message: Option<&'a Message>,
    ) -> RefusalReport<'a> {
        // A Retry-After header on a 5xx is about the service (RFC 9110 §10.2.3).
        let is_http = self.channel == Channel::Batch
            || matches!(self.result, SubmissionResult::ServerError(_));
        let is_unavailable =
            is_http && refusal.class == RefusalClass::Temporary && refusal.retry_after.is_some();
        RefusalReport {
            refusal,
            scope: if is_unavailable {
                RefusalScope::Upstream
            } else {
                refusal.get_initial_scope()
            },
            channel: self.channel,
            attempt: self.attempt,
            connection_stats: self.connection_stats,
            message_id,
            message,
        }
    }
}

impl OutcomeHandler<'_> {
    pub fn handle_outcome(
        mut self,
        in_flight: InFlightSubmission,
        outcome: SubmissionOutcome,
        context: &mut SchedulerContext,
    ) {
        let outcome_context = OutcomeContext {
            channel: in_flight.channel(),
            attempt: in_flight.attempt(),
            connection_stats: outcome.connection_stats,
            is_committed: in_flight.is_committed(),
            result: interpret_result(outcome.result, &in_flight),
        };
        if let Some(reserved) = in_flight.reservation() {
            let consumed = compute_consumed_cost(&in_flight, &outcome_context.result);
            self.upstream
                .settle_reservation(reserved, consumed, context);
        }
        self.upstream
            .apply_reported_quotas(&outcome.reported_quotas, context.now);
        if matches!(outcome_context.result, SubmissionResult::Accepted(_)) {
            self.record_acceptance(&in_flight, context);
        }
        match in_flight.into_payload() {
            SubmissionPayload::Probe => self.handle_probe_outcome(&outcome_context, context),
            SubmissionPayload::Single {
                member,
                previous_unconfirmed,
            } => {
                self.handle_single_outcome(
                    member,
                    previous_unconfirmed,
                    outcome.refused_recipients,
                    &outcome_context,
                    context,
                );
            }
            SubmissionPayload::Batch(batch) => {
                self.handle_batch_outcome(batch, &outcome_context, context);
            }
        }
    }

    /// Closes the circuits of the accepted messages' scopes, and confirms the failures in them.
    fn record_acceptance(
        &mut self,
        in_flight: &InFlightSubmission,
        context: &mut SchedulerContext,
    ) {
        let members = in_flight.get_members();
        if members.is_empty() {
            return;
        }
        let messages = members
            .iter()
            .filter_map(|member| self.queue.get_in_flight_message(member.id));
        self.upstream.record_acceptance(
            in_flight.channel(),
            in_flight.attempt(),
            in_flight.stall_count(),
            messages.map(AsRef::as_ref),
            context.now,
        );
        for member in members {
            self.queue
                .confirm_provisional_failures(self.upstream.get_id(), member.id, context);
        }
    }

    fn handle_probe_outcome(&mut self, outcome: &OutcomeContext, context: &mut SchedulerContext) {
        let backlog = self.queue.backlog();
        let upstream_id = self.upstream.get_id().clone();
        let circuit_breaker = self.upstream.get_circuit_breaker_mut(outcome.channel);
        match outcome.get_refusal() {
            // A failed quota query does not open the circuit.
            Some(_) if !outcome.attempt.is_probe => {}
            Some(refusal) => {
                let stage = if refusal.stage == SmtpStage::Auth {
                    SmtpStage::Auth
                } else {
                    SmtpStage::Connect
                };
                circuit_breaker.open_circuit(
                    &Refusal { stage, ..refusal },
                    outcome.attempt,
                    outcome.attempt.started_at,
                    context,
                );
            }
            None if matches!(outcome.result, SubmissionResult::Accepted(_))
                && circuit_breaker.is_current_generation(outcome.attempt) =>
            {
                circuit_breaker.record_probe_success(
                    backlog.has_messages_for(&upstream_id)
                        || self.queue.has_sendable_message_in_flight(),
                    backlog.has_standby_for(&upstream_id),
                    context.now,
                );
            }
            None => {}
        }
    }
}

/// Resolves the results whose meaning depends on the history of `in_flight`.
fn interpret_result(result: SubmissionResult, in_flight: &InFlightSubmission) -> SubmissionResult {
    match result {
        SubmissionResult::Withdrawn if in_flight.is_timed_out() => {
            SubmissionResult::Indeterminate(in_flight.build_stall_refusal().text)
        }
        // The request that completed under this key is the one whose reply was lost.
        SubmissionResult::KeyConflict(reply) if in_flight.get_first_send_time().is_some() => {
            SubmissionResult::Accepted(vec![reply; in_flight.get_members().len()])
        }
        SubmissionResult::KeyConflict(reply) => {
            SubmissionResult::Refused(Refusal::from_failure(SmtpStage::End, reply))
        }
        result => result,
    }
}

/// Returns the cost to charge. Nothing before the commit and no throttle costs anything. A refused
/// batch costs only its request.
fn compute_consumed_cost(in_flight: &InFlightSubmission, result: &SubmissionResult) -> Cost {
    match result {
        SubmissionResult::Refused(refusal)
            if refusal.class == RefusalClass::Throttle || refusal.stage.is_before_mail() =>
        {
            Cost::ZERO
        }
        SubmissionResult::Refused(_) | SubmissionResult::Unbatchable(_)
            if in_flight.channel() == Channel::Batch && in_flight.is_committed() =>
        {
            Cost::from_batch(0, 0, 0)
        }
        SubmissionResult::Accepted(_)
        | SubmissionResult::Refused(_)
        | SubmissionResult::Indeterminate(_)
        | SubmissionResult::ServerError(_) => in_flight.compute_committed_cost(),
        _ => Cost::ZERO,
    }
}
