//! Determines the scope of a refusal, and opens the circuit breaker of that scope.
//!
//! A scope starts as narrow as the reply allows. It widens when several of its distinct members get
//! the same refusal with no acceptance between them, and narrows when other mail is accepted.

use super::UpstreamState;
use crate::action::SchedulerContext;
use crate::dispatch::{ConnectionStats, Refusal, RefusalClass, RefusalScope, RetryState};
use crate::ids::MessageId;
use crate::message::{Message, SenderScope};
use crate::queue::compute_hash;
use crate::rate_limit::Channel;
use crate::time::MonotonicTime;
use crate::upstream::circuit_breaker::SubmissionAttempt;
use crate::upstream::evidence::{EvidenceKind, OUTAGE_DURATION, Observation};

/// A refusal, and the submission that received it.
#[derive(Clone, Copy)]
pub struct RefusalReport<'a> {
    pub refusal: &'a Refusal,
    /// The scope that the reply alone indicates.
    pub scope: RefusalScope,
    pub channel: Channel,
    pub attempt: SubmissionAttempt,
    pub connection_stats: ConnectionStats,
    /// The id of the refused message, or of the first message of a batch.
    pub message_id: MessageId,
    /// The refused message. `None` for a probe or a batch, which have no single sender.
    pub message: Option<&'a Message>,
}

impl UpstreamState {
    /// Records the refusal in `report`, and returns its scope and history.
    pub fn attribute_refusal(
        &mut self,
        report: RefusalReport,
        context: &mut SchedulerContext,
    ) -> RetryState {
        let last_accepted_at = self.get_circuit_breaker(report.channel).last_accepted_at();
        let is_recurring = !report.refusal.stage.is_before_mail()
            && report
                .message
                .is_some_and(|message| has_recurred(message, last_accepted_at));
        let scope = if self.absorb_connection_refusal(report, context.now) {
            RefusalScope::Connection
        } else if report.scope == RefusalScope::Upstream {
            self.narrow_scope(report, is_recurring, context)
        } else {
            self.widen_scope(report, context)
        };
        RetryState {
            scope,
            was_widened: scope >= RefusalScope::Sender && report.scope < RefusalScope::Sender,
            is_recurring,
            refusal_count: report
                .message
                .map_or(0, |message| message.delivery_state.refusals.count),
            ..RetryState::default()
        }
    }

    /// Returns whether the refusal concerns only its connection, and if so adjusts the connection
    /// limit.
    fn absorb_connection_refusal(&mut self, report: RefusalReport, now: MonotonicTime) -> bool {
        let RefusalReport {
            refusal,
            connection_stats,
            ..
        } = report;
        if refusal.class == RefusalClass::Reconnect
            && connection_stats.was_reused
            && refusal.retry_after.is_none()
        {
            return true;
        }
        let is_connection_refused = match refusal.class {
            RefusalClass::Connections => true,
            RefusalClass::Temporary | RefusalClass::Reconnect => refusal.stage.is_before_mail(),
            _ => false,
        };
        // Regardless of the reply, a provider that serves other connections is not down.
        if !is_connection_refused || connection_stats.other_connection_count == 0 {
            return false;
        }
        self.connection_limit.record_refusal(
            connection_stats.other_connection_count,
            refusal.class == RefusalClass::Connections,
            now,
        );
        self.apply_retry_after(report.channel, refusal, now);
        true
    }

    /// Handles a refusal that claims to concern the whole upstream.
    fn narrow_scope(
        &mut self,
        report: RefusalReport,
        is_recurring: bool,
        context: &mut SchedulerContext,
    ) -> RefusalScope {
        let RefusalReport {
            refusal, attempt, ..
        } = report;
        let can_narrow = refusal.retry_after.is_none() && !refusal.stage.is_before_mail();
        // What reads like an account fault may concern one sender.
        let sender_message = report
            .message
            .filter(|_| can_narrow && refusal.class == RefusalClass::Account);
        if let Some(circuit) =
            sender_message.and_then(|message| self.sender_circuits.find_open_circuit(message))
        {
            circuit.open_sender_circuit(refusal, attempt, context);
            return RefusalScope::Sender;
        }
        if can_narrow && is_recurring {
            return RefusalScope::Message;
        }
        let channel_state = &mut self.channels[report.channel as usize];
        channel_state
            .update_suspected_sender(sender_message, sender_message.map(SenderScope::from_domain));
        channel_state.circuit_breaker_mut().open_circuit(
            refusal,
            attempt,
            attempt.started_at,
            context,
        );
        RefusalScope::Upstream
    }

    /// Handles a refusal of a recipient or a message.
    fn widen_scope(
        &mut self,
        report: RefusalReport,
        context: &mut SchedulerContext,
    ) -> RefusalScope {
        let RefusalReport {
            attempt, message, ..
        } = report;
        let Some(kind) = EvidenceKind::from_refusal(report.refusal) else {
            return report.scope;
        };
        // A stated delay says how long, not for whom, so it stays with the refused message.
        let refusal = &Refusal {
            retry_after: None,
            ..report.refusal.clone()
        };
        let first_address = message.and_then(|message| {
            Some(&message[message.iter_pending_recipients().next()?.0].address)
        });
        let observation = Observation {
            kind,
            member: match first_address {
                Some(address) if kind == EvidenceKind::RecipientDeferral => compute_hash(address),
                _ => compute_hash(report.message_id),
            },
            started_at: attempt.started_at,
        };
        // The relay's own bounce repeats the sender and the header of a failed message, so it is
        // not a distinct member. A deferral that other mail has overtaken is the message's own.
        let is_evidence = |last_accepted_at| {
            !message.is_some_and(|message| {
                message.is_local_dsn() || was_deferred_before(message, last_accepted_at)
            })
        };
        let is_repeat = message.is_some_and(|message| is_repeated_rejection(message, kind));

        let mut refused_sender = None;
        if let Some(message) = message {
            let scopes = [
                SenderScope::from_reply(message, &refusal.text),
                SenderScope::from_domain(message),
            ];
            let circuit = self
                .sender_circuits
                .get_or_create_circuit(&scopes[0], self.retry_config);
            if kind != EvidenceKind::Deferral && has_recurred(message, circuit.last_accepted_at()) {
                return report.scope;
            }
            if let Some(circuit) = self
                .sender_circuits
                .find_open_circuit(message)
                .filter(|circuit| circuit.is_cause_of_fault(refusal))
            {
                circuit.open_sender_circuit(refusal, attempt, context);
                return RefusalScope::Sender;
            }
            refused_sender = scopes.into_iter().find(|scope| {
                let circuit = self
                    .sender_circuits
                    .get_or_create_circuit(scope, self.retry_config);
                is_evidence(circuit.last_accepted_at())
                    && (circuit.evidence_mut().record_observation(observation) || is_repeat)
            });
        }

        let channel_state = &mut self.channels[report.channel as usize];
        let circuit = channel_state.circuit_breaker_mut();
        let since = circuit.evidence_mut().find_start_time(kind);
        let is_upstream_wide = circuit.is_cause_of_fault(refusal)
            || is_evidence(circuit.last_accepted_at())
                && circuit.evidence_mut().record_observation(observation)
            || kind == EvidenceKind::Deferral
                && since.is_some_and(|since| since + OUTAGE_DURATION <= context.now)
            || is_repeat
                && !message
                    .is_some_and(|message| has_recurred(message, circuit.last_accepted_at()));
        if is_upstream_wide {
            channel_state.update_suspected_sender(message, refused_sender);
            channel_state.circuit_breaker_mut().open_circuit(
                refusal,
                attempt,
                since.unwrap_or(attempt.started_at),
                context,
            );
            RefusalScope::Upstream
        } else if let Some(scope) = refused_sender {
            self.sender_circuits
                .get_or_create_circuit(&scope, self.retry_config)
                .open_sender_circuit(refusal, attempt, context);
            RefusalScope::Sender
        } else {
            report.scope
        }
    }
}

/// Returns whether `message` is refused although its scope has had an acceptance, at
/// `last_accepted_at`, since the message's previous refusal.
fn has_recurred(message: &Message, last_accepted_at: MonotonicTime) -> bool {
    let refusals = message.delivery_state.refusals;
    refusals.count > 0 && last_accepted_at > refusals.last_refused_at
}

/// Returns whether every pending recipient of `message` was first deferred before `time`.
fn was_deferred_before(message: &Message, time: MonotonicTime) -> bool {
    message.iter_pending_recipients().all(|(_, deferral)| {
        deferral
            .first_deferred_at
            .is_some_and(|deferred_at| deferred_at < time)
    })
}

/// Returns whether `message` was already requeued after a rejection of this `kind`. That stands in
/// for the evidence, which a restart loses.
fn is_repeated_rejection(message: &Message, kind: EvidenceKind) -> bool {
    let is_same_reply =
        |reply: &String| kind == EvidenceKind::Rejection(Refusal::compute_fingerprint(reply));
    message.delivery_state.refusals.count > 0
        && message
            .iter_pending_recipients()
            .any(|(id, _)| message[id].reply.as_ref().is_some_and(is_same_reply))
}
