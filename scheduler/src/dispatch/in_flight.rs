//! The state of a submission from its dispatch to a worker until its outcome.

use std::time::Duration;

use super::batch::Batch;
use super::refusal::{Refusal, RefusalClass, SmtpStage};
use super::submission::{AbortPolicy, CommitRequest, Idempotency, Submission, SubmissionPart};
use crate::action::{SchedulerAction, SchedulerContext};
use crate::ids::{SubmissionId, UpstreamId};
use crate::message::{Message, UnconfirmedSubmission};
use crate::queue::MessageQueue;
use crate::rate_limit::{Channel, Cost, LimitUnit, QuotaPriority, SubmissionMember};
use crate::time::MonotonicTime;
use crate::upstream::{SubmissionAttempt, UpstreamState};

/// How long a worker waits without a reply before each `SchedulerEvent::Stalled`.
pub const STALL_TIMEOUT: Duration = Duration::from_secs(10);
/// In units of `STALL_TIMEOUT`. The total is about the five minutes of RFC 5321 §4.5.3.2.
const MAX_STALL_COUNT: u32 = 30;
/// Why a replay that would have another idempotency key is abandoned.
pub const ALTERED_REPLAY_CAUSE: &str =
    "it got no reply, and the upstream now refuses part of the same submission";

pub enum SubmissionPayload {
    /// A probe or quota query, with no message.
    Probe,
    Single {
        member: SubmissionMember,
        /// The message's unconfirmed submission before this one, which replaces it from its commit
        /// until its outcome.
        previous_unconfirmed: Option<UnconfirmedSubmission>,
    },
    Batch(Batch),
}

#[derive(Debug)]
enum SubmissionPhase {
    Preparing,
    CommitRequested(CommitRequest),
    Committed(CommitRequest),
}

pub struct InFlightSubmission {
    id: SubmissionId,
    upstream: UpstreamId,
    channel: Channel,
    payload: SubmissionPayload,
    attempt: SubmissionAttempt,
    /// Upstream quota reserved for this submission. `None` for a probe, and after the reservation
    /// is settled.
    reservation: Option<Cost>,
    phase: SubmissionPhase,
    stall_count: u32,
    /// False after a stall, or after a reload has replaced its connection.
    holds_connection: bool,
    is_withdrawn: bool,
    /// It was withdrawn because the provider did not reply.
    is_timed_out: bool,
    is_urgent: bool,
    /// A second worker that was started beside this stalled one. The first to request its commit
    /// continues, and the other is withdrawn.
    hedge_id: Option<SubmissionId>,
}

/// A summary of the submissions that hold a connection of one channel.
#[derive(Default)]
pub struct ChannelOccupancy {
    pub total_count: usize,
    pub uncommitted_count: usize,
    pub is_probing: bool,
    /// A quota query is in flight. Messages wait for its result, because the quota may already be
    /// exhausted.
    pub is_querying_quota: bool,
}

impl ChannelOccupancy {
    pub fn from_submissions<'a>(
        in_flight_submissions: impl Iterator<Item = &'a InFlightSubmission>,
        upstream: &UpstreamState,
        channel: Channel,
    ) -> ChannelOccupancy {
        let mut occupancy = ChannelOccupancy::default();
        for in_flight in in_flight_submissions.filter(|in_flight| {
            in_flight.holds_connection
                && in_flight.channel == channel
                && in_flight.upstream == *upstream.get_id()
        }) {
            occupancy.total_count += 1;
            occupancy.uncommitted_count += usize::from(!in_flight.is_committed());
            occupancy.is_probing |= in_flight.attempt.is_probe
                && upstream
                    .get_circuit_breaker(channel)
                    .is_current_generation(in_flight.attempt);
            occupancy.is_querying_quota |=
                !in_flight.attempt.is_probe && in_flight.get_members().is_empty();
        }
        occupancy
    }
}

impl InFlightSubmission {
    /// Reserves upstream quota for `payload`, and emits `SchedulerAction::Submit`.
    pub fn start_submission(
        id: SubmissionId,
        payload: SubmissionPayload,
        priority: Option<QuotaPriority>,
        upstream: &mut UpstreamState,
        channel: Channel,
        queue: &MessageQueue,
        context: &mut SchedulerContext,
    ) -> InFlightSubmission {
        let reservation = match &payload {
            SubmissionPayload::Probe => None,
            SubmissionPayload::Single { member, .. } => member.reservation,
            SubmissionPayload::Batch(batch) => Some(batch.compute_cost(upstream, queue)),
        };
        let is_reservation_saved = reservation
            .zip(priority)
            .is_some_and(|(cost, priority)| upstream.reserve_quota(cost, priority, context));
        let in_flight = InFlightSubmission {
            id,
            upstream: upstream.get_id().clone(),
            channel,
            payload,
            attempt: upstream
                .get_circuit_breaker(channel)
                .begin_attempt(context.now),
            reservation,
            phase: SubmissionPhase::Preparing,
            stall_count: 0,
            holds_connection: true,
            is_withdrawn: false,
            is_timed_out: false,
            is_urgent: priority.is_some_and(|priority| priority.is_urgent),
            hedge_id: None,
        };
        let submission = in_flight.build_submission(id, upstream, queue, context.now);
        let needs_sync = is_reservation_saved
            || in_flight
                .get_members()
                .iter()
                .any(|member| member.is_reservation_saved);
        context.push_action(SchedulerAction::Submit {
            submission,
            needs_sync,
        });
        in_flight
    }

    /// Returns the input of worker `id`.
    fn build_submission(
        &self,
        id: SubmissionId,
        upstream: &UpstreamState,
        queue: &MessageQueue,
        now: MonotonicTime,
    ) -> Submission {
        let build_part = |member: &SubmissionMember| {
            Some(SubmissionPart {
                message: queue.get_in_flight_message(member.id)?.clone(),
                recipients: member.recipients.clone(),
            })
        };
        let parts: Vec<_> = self.get_members().iter().filter_map(build_part).collect();
        Submission {
            id,
            upstream: self.upstream.clone(),
            channel: self.channel,
            batch_key: self.get_batch().map(|batch| batch.key),
            first_sent_at: self.get_first_send_time(),
            max_connections: upstream.compute_max_connections(now),
            abort_policy: parts.first().map_or(AbortPolicy::Never, |part| {
                select_abort_policy(&part.message, upstream)
            }),
            parts,
        }
    }

    pub fn get_batch(&self) -> Option<&Batch> {
        match &self.payload {
            SubmissionPayload::Batch(batch) => Some(batch),
            _ => None,
        }
    }

    /// Returns when the submission was first sent, if this is the replay of an unconfirmed one.
    pub fn get_first_send_time(&self) -> Option<MonotonicTime> {
        match &self.payload {
            SubmissionPayload::Probe => None,
            SubmissionPayload::Single {
                previous_unconfirmed,
                ..
            } => previous_unconfirmed
                .as_ref()
                .map(|previous| previous.first_sent_at.unwrap_or(self.attempt.started_at)),
            SubmissionPayload::Batch(batch) => batch.unconfirmed_since,
        }
    }

    pub fn hedge_id(&self) -> Option<SubmissionId> {
        self.hedge_id
    }

    /// Returns whether to start a second worker, because an urgent message would otherwise wait
    /// out its timeout after the provider has recovered.
    pub fn should_hedge(&self) -> bool {
        self.is_urgent
            && !self.is_withdrawn
            && matches!(
                (&self.phase, &self.payload),
                (SubmissionPhase::Preparing, SubmissionPayload::Single { .. })
            )
    }

    /// Starts worker `id` for the same message and reservation, in place of any earlier hedge.
    pub fn start_hedge(
        &mut self,
        id: SubmissionId,
        upstream: &UpstreamState,
        queue: &MessageQueue,
        context: &mut SchedulerContext,
    ) {
        self.withdraw_hedge(context);
        self.hedge_id = Some(id);
        let submission = self.build_submission(id, upstream, queue, context.now);
        context.push_action(SchedulerAction::Submit {
            submission,
            needs_sync: true,
        });
    }

    /// Continues with the hedge, which is ready to commit, and withdraws the stalled worker.
    pub fn promote_hedge(&mut self, upstream: &UpstreamState, context: &mut SchedulerContext) {
        if let Some(hedge_id) = self.hedge_id.take() {
            context.push_action(SchedulerAction::Withdraw(std::mem::replace(
                &mut self.id,
                hedge_id,
            )));
            self.attempt = upstream
                .get_circuit_breaker(self.channel)
                .begin_attempt(context.now);
            self.stall_count = 0;
            self.holds_connection = true;
        }
    }

    pub fn withdraw_hedge(&mut self, context: &mut SchedulerContext) {
        if let Some(hedge_id) = self.hedge_id.take() {
            context.push_action(SchedulerAction::Withdraw(hedge_id));
        }
    }

    pub fn upstream(&self) -> &UpstreamId {
        &self.upstream
    }

    pub fn channel(&self) -> Channel {
        self.channel
    }

    pub fn attempt(&self) -> SubmissionAttempt {
        self.attempt
    }

    pub fn reservation(&self) -> Option<Cost> {
        self.reservation
    }

    pub fn stall_count(&self) -> u32 {
        self.stall_count
    }

    pub fn is_timed_out(&self) -> bool {
        self.is_timed_out
    }

    pub fn into_payload(self) -> SubmissionPayload {
        self.payload
    }

    pub fn get_members(&self) -> &[SubmissionMember] {
        match &self.payload {
            SubmissionPayload::Probe => &[],
            SubmissionPayload::Single { member, .. } => std::slice::from_ref(member),
            SubmissionPayload::Batch(batch) => &batch.members,
        }
    }

    pub fn is_committed(&self) -> bool {
        matches!(self.phase, SubmissionPhase::Committed(_))
    }

    /// Records the worker's `commit` request, which `commit_or_withdraw` answers.
    pub fn record_commit_request(&mut self, commit: CommitRequest, context: &mut SchedulerContext) {
        self.withdraw_hedge(context);
        self.phase = SubmissionPhase::CommitRequested(commit);
    }

    /// Stops counting the submission against the connection limit.
    pub fn release_connection(&mut self) {
        self.holds_connection = false;
    }

    pub fn request_withdrawal(&mut self, context: &mut SchedulerContext) {
        self.withdraw_hedge(context);
        if !std::mem::replace(&mut self.is_withdrawn, true) {
            context.push_action(SchedulerAction::Withdraw(self.id));
        }
    }

    /// Withdraws the submission if it is no longer valid, and otherwise grants a pending commit
    /// request. `has_alternatives` is whether the message could be routed to another upstream after
    /// a crash.
    pub fn commit_or_withdraw(
        &mut self,
        upstream: &UpstreamState,
        has_alternatives: bool,
        queue: &mut MessageQueue,
        context: &mut SchedulerContext,
    ) {
        let circuit_breaker = upstream.get_circuit_breaker(self.channel);
        // A slow submission's own stall opens the circuit, which must not cancel that submission.
        let is_outdated = !circuit_breaker.is_current_generation(self.attempt)
            && circuit_breaker.fault().is_some()
            && self.stall_count == 0;
        if is_outdated || circuit_breaker.get_retry_after_deadline() > context.now {
            self.request_withdrawal(context);
        }
        let SubmissionPhase::CommitRequested(commit) = &self.phase else {
            return;
        };
        let commit = commit.clone();
        if self.is_withdrawn || !self.validate_commit(&commit, upstream, queue, context) {
            self.phase = SubmissionPhase::Preparing;
            return self.request_withdrawal(context);
        }
        let first_sent_at = Some(
            self.get_first_send_time()
                .unwrap_or(self.attempt.started_at),
        );
        let needs_sync = match &mut self.payload {
            SubmissionPayload::Probe => false,
            SubmissionPayload::Batch(batch) => {
                batch
                    .members
                    .iter()
                    .for_each(|member| queue.pin_message(member.id));
                context.push_action(batch.build_save_action(None, self.attempt.started_at));
                true
            }
            SubmissionPayload::Single { .. }
                if !has_alternatives
                    && upstream.policy().single.idempotency == Idempotency::None =>
            {
                false
            }
            // After a crash, the retry needs the same upstream and recipients to have the same
            // idempotency key.
            SubmissionPayload::Single { member, .. } => {
                let recipients = member
                    .recipients
                    .iter()
                    .filter(|id| !commit.excluded_recipients.contains(id))
                    .copied()
                    .collect();
                let unconfirmed = UnconfirmedSubmission {
                    upstream: self.upstream.clone(),
                    recipients,
                    first_sent_at,
                };
                queue.update_in_flight_message(member.id, context, |update, _| {
                    update.set_unconfirmed_submission(Some(unconfirmed));
                });
                true
            }
        };
        self.phase = SubmissionPhase::Committed(commit);
        context.push_action(SchedulerAction::Commit {
            id: self.id,
            needs_sync,
        });
    }

    /// Returns the cost to charge unless the submission is throttled. Zero before the commit.
    pub fn compute_committed_cost(&self) -> Cost {
        match (&self.phase, &self.payload) {
            (SubmissionPhase::Committed(commit), SubmissionPayload::Single { member, .. }) => {
                Cost::from_message(
                    member
                        .recipients
                        .len()
                        .saturating_sub(commit.excluded_recipients.len()),
                    commit.bytes,
                )
            }
            (SubmissionPhase::Committed(_), SubmissionPayload::Batch(_)) => {
                self.reservation.unwrap_or_default()
            }
            _ => Cost::ZERO,
        }
    }

    /// Handles one `STALL_TIMEOUT` without a reply. An uncommitted submission can be withdrawn at
    /// no cost. A committed one keeps waiting, but releases its connection slot so that other
    /// messages are sent.
    pub fn handle_stall(
        &mut self,
        upstream: &mut UpstreamState,
        queue: &MessageQueue,
        context: &mut SchedulerContext,
    ) {
        self.stall_count += 1;
        if std::mem::replace(&mut self.holds_connection, false) {
            let silent_since = MonotonicTime(context.now.0.saturating_sub(STALL_TIMEOUT));
            upstream.get_circuit_breaker_mut(self.channel).record_stall(
                self.attempt,
                silent_since,
                &self.build_stall_refusal(),
                context,
            );
        }
        if self.is_committed() {
            // By now the provider has received the message or never will, and an unsettled
            // reservation would block other messages.
            let consumed = self.compute_committed_cost();
            self.reservation
                .take()
                .inspect(|&reserved| upstream.settle_reservation(reserved, consumed, context));
            return;
        }
        // The timeout doubles with each failure, so that a slow provider eventually has time to
        // reply.
        let message = self
            .get_members()
            .first()
            .and_then(|member| queue.get_in_flight_message(member.id));
        let failure_count = message.map_or(0, |message| {
            message.delivery_state.refusals.count + get_max_attempt_count(message)
        });
        let max_stall_count = (2 * upstream.baseline_stall_count())
            .max(1 << failure_count.min(5))
            .min(MAX_STALL_COUNT);
        let has_active_standby = upstream.has_failed_over(context.now)
            && queue.backlog().has_standby_for(&self.upstream);
        let is_obsolete_probe = self.attempt.is_probe
            && upstream.get_circuit_breaker(self.channel).fault().is_none()
            && upstream.baseline_stall_count() == 0;
        if self.stall_count >= max_stall_count || has_active_standby || is_obsolete_probe {
            self.is_timed_out = true;
            self.request_withdrawal(context);
        }
    }

    pub fn build_stall_refusal(&self) -> Refusal {
        let text = format!(
            "no answer for {} seconds",
            STALL_TIMEOUT.as_secs() * u64::from(self.stall_count)
        );
        Refusal {
            stage: SmtpStage::Mail,
            class: RefusalClass::Temporary,
            retry_after: None,
            is_specific: false,
            text,
        }
    }

    /// Returns whether `commit` may proceed: a replay keeps its key, the message has not expired
    /// and, under a byte limit, it fits its reservation. If it does not fit, records its encoding
    /// overhead for the next attempt.
    fn validate_commit(
        &self,
        commit: &CommitRequest,
        upstream: &UpstreamState,
        queue: &mut MessageQueue,
        context: &mut SchedulerContext,
    ) -> bool {
        let SubmissionPayload::Single {
            member,
            previous_unconfirmed,
        } = &self.payload
        else {
            return true;
        };
        if !commit.excluded_recipients.is_empty()
            && previous_unconfirmed
                .as_ref()
                .is_some_and(|previous| upstream.can_deduplicate(previous))
        {
            queue.update_in_flight_message(member.id, context, |update, _| {
                update.abandon_replay(&member.recipients, ALTERED_REPLAY_CAUSE);
            });
            return false;
        }
        let has_byte_limit = upstream
            .policy()
            .quota
            .limits
            .iter()
            .any(|limit| limit.unit == LimitUnit::Bytes);
        if has_byte_limit
            && self
                .reservation
                .is_some_and(|reservation| commit.bytes > reservation.bytes)
        {
            queue.update_in_flight_message(member.id, context, |update, _| {
                update.get_delivery_state_mut().encoding_overhead =
                    commit.bytes.saturating_sub(update.message().size);
            });
            return false;
        }
        !queue.has_expired(member.id, context.now)
    }
}

fn get_max_attempt_count(message: &Message) -> u32 {
    message
        .iter_pending_recipients()
        .map(|(_, deferral)| deferral.attempt_count)
        .max()
        .unwrap_or(0)
}

fn select_abort_policy(message: &Message, upstream: &UpstreamState) -> AbortPolicy {
    let has_key = upstream.policy().single.idempotency != Idempotency::None;
    if message.delivery_state.unconfirmed_submission.is_some() && has_key {
        AbortPolicy::OnTemporaryRefusal
    } else if message.delivery_state.refusals.count > 0 {
        AbortPolicy::Never
    } else {
        AbortPolicy::OnUpstreamRefusal
    }
}
