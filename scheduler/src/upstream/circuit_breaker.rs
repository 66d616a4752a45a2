//! The circuit breaker of an upstream's channel or of a sender. It decides when to probe, with a
//! backoff that doubles until something is accepted. It never shortens a Retry-After delay.

use std::time::Duration;

use super::evidence::{EvidenceKind, RefusalEvidence};
use crate::action::SchedulerContext;
use crate::dispatch::{MAX_UNATTRIBUTED_REFUSALS, Refusal, RefusalClass, RetryConfig, SmtpStage};
use crate::message::Message;
use crate::saved::{UpstreamFault, UpstreamFaultKind};
use crate::time::MonotonicTime;

/// How long empty probes must succeed before urgent messages fail back from a standby.
const FAILBACK_DELAY: Duration = Duration::from_mins(1);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CircuitState {
    Closed,
    /// Nothing is submitted until this time.
    Open(MonotonicTime),
    /// One submission at a time probes whether the fault has ended.
    HalfOpen,
}

/// The properties of a submission and its upstream that determine when it may probe.
#[derive(Clone, Copy)]
pub struct ProbeCandidate {
    pub is_urgent: bool,
    pub slot_interval: Duration,
    /// The minimum interval between a message's attempts that consume quota.
    pub min_retry_interval: Duration,
}

/// A submission's start time, and the circuit's state at that time.
#[derive(Clone, Copy, Debug)]
pub struct SubmissionAttempt {
    pub started_at: MonotonicTime,
    pub is_probe: bool,
    generation: u64,
}

#[derive(Default)]
pub struct CircuitBreaker {
    retry_config: RetryConfig,
    failover_after: Duration,
    fault: Option<UpstreamFault>,
    /// The stage of the failure that last opened the circuit. `None` after a restart.
    stage: Option<SmtpStage>,
    opened_at: MonotonicTime,
    /// Incremented when the circuit opens. A failure from an earlier generation does not open it
    /// again.
    generation: u64,
    is_newly_opened: bool,
    backoff_until: MonotonicTime,
    backoff_count: u32,
    backoff_reset_at: MonotonicTime,
    last_accepted_at: MonotonicTime,
    evidence: RefusalEvidence,
    /// The times of the first and the latest of the consecutive successful empty probes.
    probe_success_period: Option<(MonotonicTime, MonotonicTime)>,
}

impl CircuitBreaker {
    pub fn new(fault: Option<UpstreamFault>) -> CircuitBreaker {
        CircuitBreaker {
            fault,
            ..CircuitBreaker::default()
        }
    }

    pub fn with_retry_config(retry_config: RetryConfig) -> CircuitBreaker {
        CircuitBreaker {
            retry_config,
            ..CircuitBreaker::default()
        }
    }

    pub fn apply_config(
        &mut self,
        retry_config: RetryConfig,
        failover_after: Duration,
        now: MonotonicTime,
    ) {
        self.retry_config = retry_config;
        self.failover_after = failover_after;
        self.generation += 1;
        self.reset_backoff(now);
    }

    pub fn fault(&self) -> Option<&UpstreamFault> {
        self.fault.as_ref()
    }

    pub fn last_accepted_at(&self) -> MonotonicTime {
        self.last_accepted_at
    }

    pub fn evidence_mut(&mut self) -> &mut RefusalEvidence {
        &mut self.evidence
    }

    /// Returns whether the provider refuses the account or this host, and not merely the login.
    pub fn is_account_refused(&self) -> bool {
        self.get_fault_kind() == Some(UpstreamFaultKind::Refused)
            && self.stage != Some(SmtpStage::Auth)
    }

    /// Returns whether the account has been refused only once since the backoff was reset.
    pub fn is_first_account_refusal(&self) -> bool {
        self.is_account_refused() && self.backoff_count == 1
    }

    /// Returns whether a reply to a message opened the circuit, with no delay for the whole
    /// upstream, as opposed to a failed connection or a stall.
    pub fn is_caused_by_reply(&self) -> bool {
        self.stage.is_some_and(|stage| !stage.is_before_mail())
            && self.get_retry_after_deadline() <= self.opened_at
    }

    /// Returns whether `refusal` repeats what opened the circuit, and so needs no further evidence.
    pub fn is_cause_of_fault(&self, refusal: &Refusal) -> bool {
        self.is_failing() && EvidenceKind::from_refusal(refusal) == Some(EvidenceKind::Deferral)
            || self.fault().is_some_and(|fault| {
                Refusal::compute_fingerprint(&fault.reason)
                    == Refusal::compute_fingerprint(&refusal.text)
            })
    }

    /// Returns whether there is a fault other than a throttle.
    pub fn is_failing(&self) -> bool {
        self.compute_failover_time().is_some()
    }

    /// Returns when a standby takes over if the fault persists.
    pub fn compute_failover_time(&self) -> Option<MonotonicTime> {
        let fault = self
            .fault()
            .filter(|fault| fault.kind != UpstreamFaultKind::Throttled)?;
        Some(fault.since + self.failover_after)
    }

    pub fn begin_attempt(&self, now: MonotonicTime) -> SubmissionAttempt {
        SubmissionAttempt {
            started_at: now,
            is_probe: self.fault.is_some(),
            generation: self.generation,
        }
    }

    pub fn is_current_generation(&self, attempt: SubmissionAttempt) -> bool {
        attempt.generation == self.generation
    }

    /// Returns whether the circuit has opened since the last call.
    pub fn take_newly_opened_flag(&mut self) -> bool {
        std::mem::take(&mut self.is_newly_opened)
    }

    pub fn get_retry_after_deadline(&self) -> MonotonicTime {
        self.fault()
            .map_or(MonotonicTime::ZERO, |fault| fault.retry_after_deadline)
    }

    pub fn compute_resume_time(&self) -> MonotonicTime {
        self.fault().map_or(MonotonicTime::ZERO, |fault| {
            fault.retry_after_deadline.max(self.backoff_until)
        })
    }

    /// Returns the state at `now` for `candidate`.
    pub fn get_state(&self, candidate: ProbeCandidate, now: MonotonicTime) -> CircuitState {
        match self.compute_candidate_resume_time(candidate) {
            _ if self.fault.is_none() => CircuitState::Closed,
            until if now < until => CircuitState::Open(until),
            _ => CircuitState::HalfOpen,
        }
    }

    /// Returns whether the fault was in connecting or authenticating, and a probe has since
    /// succeeded.
    pub fn has_connection_recovered(&self) -> bool {
        self.probe_success_period.is_some() && self.has_failed_before_mail()
    }

    /// Returns when to send an empty probe to a failing upstream that has no message to probe with.
    pub fn compute_empty_probe_time(&self) -> Option<MonotonicTime> {
        let next_probe_after_success = self
            .probe_success_period
            .map_or(MonotonicTime::ZERO, |(_, last_success_at)| {
                last_success_at + FAILBACK_DELAY
            });
        self.is_failing()
            .then(|| self.compute_resume_time().max(next_probe_after_success))
    }

    /// Returns whether the fault occurs at the final dot, where each attempt consumes quota.
    pub fn is_failing_after_commit(&self) -> bool {
        self.is_failing() && self.stage == Some(SmtpStage::End)
    }

    /// Returns when `message` may probe. A message that was refused also has a backoff of its own,
    /// so that others probe first.
    pub fn compute_probe_time(
        &self,
        message: &Message,
        candidate: ProbeCandidate,
    ) -> MonotonicTime {
        let resume_time = self.compute_candidate_resume_time(candidate);
        let refusals = message.delivery_state.refusals;
        if self.fault.is_none() || refusals.count == 0 {
            return resume_time;
        }
        let RetryConfig {
            upstream_backoff,
            message_backoff,
            ..
        } = self.retry_config;
        // Only a message that was not refused yet can show that the refusals are those of a few
        // messages, so it probes first. After a lost reply, that would only risk another duplicate.
        let resume_time = if self.is_failing()
            && self.is_caused_by_reply()
            && message.delivery_state.unconfirmed_submission.is_none()
        {
            resume_time + upstream_backoff.initial_delay / 4
        } else {
            resume_time
        };
        if refusals.last_refused_at < self.backoff_reset_at {
            return resume_time;
        }
        let attributed_count = refusals.count.checked_sub(MAX_UNATTRIBUTED_REFUSALS + 1);
        if self.get_retry_after_deadline() > self.opened_at {
            return resume_time
                + attributed_count.map_or_default(|_| upstream_backoff.initial_delay);
        }
        // An attempt that reaches the final dot consumes quota, and may deliver a duplicate.
        let is_costly = self.is_failing_after_commit();
        let is_harmful = is_costly
            && (message.delivery_state.unconfirmed_submission.is_some()
                || !candidate.min_retry_interval.is_zero());
        let backoff = match attributed_count {
            _ if candidate.is_urgent
                && !is_harmful
                && self.get_fault_kind() == Some(UpstreamFaultKind::Unreachable) =>
            {
                2 * upstream_backoff.initial_delay.max(candidate.slot_interval)
            }
            Some(count) if is_costly => message_backoff
                .compute_base_delay(count)
                .max(candidate.min_retry_interval),
            _ => upstream_backoff.compute_base_delay(refusals.count),
        };
        resume_time.max(refusals.last_refused_at + backoff)
    }

    pub fn record_acceptance(&mut self, attempt: SubmissionAttempt, now: MonotonicTime) {
        self.last_accepted_at = now;
        self.evidence.clear();
        let was_unreachable = self.get_fault_kind() == Some(UpstreamFaultKind::Unreachable);
        if self.is_current_generation(attempt) || was_unreachable {
            self.close_circuit(now);
        }
    }

    /// Records a successful empty probe, which is weaker evidence than an accepted message.
    pub fn record_probe_success(
        &mut self,
        has_messages: bool,
        has_standby: bool,
        now: MonotonicTime,
    ) {
        let Some(failover_time) = self.compute_failover_time() else {
            return;
        };
        let since = self.probe_success_period.map_or(now, |(since, _)| since);
        self.probe_success_period = Some((since, now));
        let has_active_standby = has_standby && failover_time <= now;
        let is_probe_sufficient =
            !has_active_standby && (self.has_failed_before_mail() || !has_messages);
        if is_probe_sufficient || has_standby && since + FAILBACK_DELAY <= now {
            self.close_circuit(now);
        }
    }

    /// Ends a throttle whose backoff has elapsed, when there is no message to probe with.
    pub fn end_throttle(&mut self, now: MonotonicTime) {
        self.close_circuit(now);
    }

    /// Records that a connection has received no reply since `since`.
    pub fn record_stall(
        &mut self,
        attempt: SubmissionAttempt,
        since: MonotonicTime,
        refusal: &Refusal,
        context: &mut SchedulerContext,
    ) {
        if self.last_accepted_at <= since {
            self.open_circuit(refusal, attempt, attempt.started_at, context);
        }
    }

    /// Opens the circuit because `attempt` received `refusal`, as submissions have since `since`.
    /// Of concurrent attempts, only the first to fail increases the backoff.
    pub fn open_circuit(
        &mut self,
        refusal: &Refusal,
        attempt: SubmissionAttempt,
        since: MonotonicTime,
        context: &mut SchedulerContext,
    ) {
        let now = context.now;
        if self.is_current_generation(attempt) {
            let (kind, since) = match refusal.class {
                RefusalClass::Throttle | RefusalClass::Connections => {
                    (UpstreamFaultKind::Throttled, now)
                }
                RefusalClass::Account | RefusalClass::Reject => (UpstreamFaultKind::Refused, since),
                _ => (UpstreamFaultKind::Unreachable, since),
            };
            self.set_fault(kind, &refusal.text, since.max(self.last_accepted_at), now);
            self.stage = Some(refusal.stage);
            self.backoff_until = MonotonicTime::ZERO;
            if refusal.retry_after.is_none() {
                self.backoff_until = now
                    + self
                        .retry_config
                        .upstream_backoff
                        .compute_jittered_delay(self.backoff_count, context.rng);
                self.backoff_count = self.backoff_count.saturating_add(1);
            }
        }
        match refusal.retry_after {
            Some(retry_after) if self.fault.is_some() => self.extend_retry_after(now + retry_after),
            Some(retry_after) => self.apply_retry_after(&refusal.text, now + retry_after, now),
            None => {}
        }
    }

    /// Like `open_circuit`, for a sender's circuit. `attempt` carries the generation of its
    /// channel's circuit, so its start time shows whether it preceded this circuit's opening.
    pub fn open_sender_circuit(
        &mut self,
        refusal: &Refusal,
        attempt: SubmissionAttempt,
        context: &mut SchedulerContext,
    ) {
        if self.fault.is_none() || attempt.started_at >= self.opened_at {
            self.open_circuit(
                refusal,
                self.begin_attempt(attempt.started_at),
                attempt.started_at,
                context,
            );
        }
    }

    /// Takes over the fault of `other`, with no backoff.
    pub fn adopt_fault(&mut self, other: &CircuitBreaker, now: MonotonicTime) {
        self.fault.clone_from(&other.fault);
        self.stage = other.stage;
        self.evidence.clear();
        self.clear_retry_after(now);
        self.backoff_until = now;
    }

    /// Keeps the circuit open for another backoff period from `now`, while a probe is in flight.
    pub fn restart_backoff(&mut self, now: MonotonicTime) {
        self.opened_at = now;
        self.backoff_until = now
            + self
                .retry_config
                .upstream_backoff
                .compute_base_delay(self.backoff_count);
    }

    /// Applies a Retry-After deadline, such as one that came with an acceptance or from another
    /// relay.
    pub fn apply_retry_after(&mut self, reason: &str, until: MonotonicTime, now: MonotonicTime) {
        if until > self.get_retry_after_deadline().max(now) {
            self.set_fault(UpstreamFaultKind::Throttled, reason, now, now);
            self.backoff_until = MonotonicTime::ZERO;
            self.extend_retry_after(until);
        }
    }

    /// Resets the local backoff. The Retry-After deadline still applies.
    pub fn reset_backoff(&mut self, now: MonotonicTime) {
        self.backoff_until = MonotonicTime::ZERO;
        self.backoff_count = 0;
        self.backoff_reset_at = now;
        self.probe_success_period = None;
    }

    pub fn clear_retry_after(&mut self, now: MonotonicTime) {
        self.fault
            .iter_mut()
            .for_each(|fault| fault.retry_after_deadline = MonotonicTime::ZERO);
        self.reset_backoff(now);
    }

    fn has_failed_before_mail(&self) -> bool {
        self.stage.is_some_and(SmtpStage::is_before_mail)
    }

    fn get_fault_kind(&self) -> Option<UpstreamFaultKind> {
        self.fault().map(|fault| fault.kind)
    }

    /// Caps the backoff of an urgent `candidate` at two slot intervals, to detect recovery early.
    /// A throttle and a refused login are exempt, because providers penalize repeated attempts.
    fn compute_candidate_resume_time(&self, candidate: ProbeCandidate) -> MonotonicTime {
        let is_capped = match self.get_fault_kind() {
            Some(UpstreamFaultKind::Unreachable) => candidate.is_urgent,
            Some(UpstreamFaultKind::Refused) => {
                candidate.is_urgent && !self.has_failed_before_mail()
            }
            _ => false,
        };
        let max_backoff = if is_capped {
            self.retry_config
                .upstream_backoff
                .initial_delay
                .max(2 * candidate.slot_interval)
        } else {
            Duration::MAX
        };
        self.compute_resume_time()
            .min(self.opened_at + max_backoff)
            .max(self.get_retry_after_deadline())
    }

    fn set_fault(
        &mut self,
        kind: UpstreamFaultKind,
        reason: &str,
        since: MonotonicTime,
        now: MonotonicTime,
    ) {
        let is_throttle = kind == UpstreamFaultKind::Throttled;
        let is_same_category = |previous_fault: &&UpstreamFault| {
            (previous_fault.kind == UpstreamFaultKind::Throttled) == is_throttle
        };
        let since = self
            .fault()
            .filter(is_same_category)
            .map_or(since, |previous_fault| previous_fault.since);
        self.fault = Some(UpstreamFault {
            kind,
            reason: reason.into(),
            since,
            retry_after_deadline: self.get_retry_after_deadline(),
        });
        self.evidence.clear();
        self.stage = None;
        self.probe_success_period = None;
        self.opened_at = now;
        self.is_newly_opened = true;
        self.generation += 1;
    }

    fn extend_retry_after(&mut self, until: MonotonicTime) {
        self.fault
            .iter_mut()
            .for_each(|fault| fault.retry_after_deadline = fault.retry_after_deadline.max(until));
    }

    fn close_circuit(&mut self, now: MonotonicTime) {
        // Another connection may have received a Retry-After in the meantime.
        if self
            .fault
            .take_if(|fault| fault.retry_after_deadline <= now)
            .is_some()
        {
            self.reset_backoff(now);
        }
    }
}
