//! The state of one upstream channel. Propagates its changes to the limiter, the log and storage.

use std::collections::HashMap;
use std::time::Duration;

use super::circuit_breaker::{CircuitBreaker, SubmissionAttempt};
use crate::action::{LogEvent, SchedulerAction, SchedulerContext};
use crate::dispatch::DispatchDelay;
use crate::ids::UpstreamId;
use crate::message::{Message, SenderScope};
use crate::rate_limit::{Channel, RateLimiter};
use crate::saved::{StateChange, UpstreamFault, UpstreamFaultKind};
use crate::time::MonotonicTime;

#[derive(Default)]
pub struct ChannelState {
    circuit_breaker: CircuitBreaker,
    /// While the circuit is open, the sender of all the refusals that opened it, if they had one.
    suspected_sender: Option<SenderScope>,
    saved_fault: Option<UpstreamFault>,
    /// The last Retry-After deadline received from another relay. `MonotonicTime::ZERO` if that
    /// relay cleared it.
    shared_retry_after: Option<MonotonicTime>,
    delay: Option<DispatchDelay>,
    /// When the current period of continuous sending began, and the number of submissions accepted
    /// after the first.
    busy_period: Option<(MonotonicTime, u32)>,
}

impl ChannelState {
    pub fn from_saved_faults(
        faults: &mut HashMap<(UpstreamId, Channel), UpstreamFault>,
        key: (UpstreamId, Channel),
    ) -> ChannelState {
        let fault = faults.remove(&key);
        ChannelState {
            circuit_breaker: CircuitBreaker::new(fault.clone()),
            saved_fault: fault,
            ..ChannelState::default()
        }
    }

    /// Returns the fault that was last persisted.
    pub fn into_saved_fault(self) -> Option<UpstreamFault> {
        self.saved_fault
    }

    pub fn circuit_breaker(&self) -> &CircuitBreaker {
        &self.circuit_breaker
    }

    pub fn delay(&self) -> Option<DispatchDelay> {
        self.delay
    }

    pub fn circuit_breaker_mut(&mut self) -> &mut CircuitBreaker {
        &mut self.circuit_breaker
    }

    /// Returns the only sender that the open circuit has refused, if there is one.
    pub fn get_suspected_sender(&self) -> Option<&SenderScope> {
        let is_conclusive =
            self.circuit_breaker.is_failing() && self.circuit_breaker.is_caused_by_reply();
        self.suspected_sender.as_ref().filter(|_| is_conclusive)
    }

    /// Call it before opening the circuit for a refusal of `message`. A circuit that was not
    /// failing suspects `sender`. A refusal of any other sender ends the suspicion.
    pub fn update_suspected_sender(
        &mut self,
        message: Option<&Message>,
        sender: Option<SenderScope>,
    ) {
        if self.circuit_breaker.is_failing() {
            self.suspected_sender
                .take_if(|suspected| !message.is_some_and(|message| suspected.contains(message)));
        } else {
            self.suspected_sender = sender;
        }
    }

    /// Records that a submission has started, which ends any delay.
    pub fn clear_delay(&mut self) {
        self.delay = None;
    }

    /// Records that the channel has nothing more to submit. `delay` is the cause, or `None` if no
    /// message is ready.
    pub fn end_busy_period(&mut self, delay: Option<DispatchDelay>) {
        self.delay = delay;
        self.busy_period = None;
    }

    /// Records the acceptance of `attempt` in the circuit breaker and the throughput measurement.
    pub fn record_acceptance(&mut self, attempt: SubmissionAttempt, now: MonotonicTime) {
        self.circuit_breaker.record_acceptance(attempt, now);
        self.busy_period = Some(self.busy_period.map_or((now, 0), |(since, sent_count)| {
            (since, sent_count.saturating_add(1))
        }));
    }

    /// Estimates the time for `submission_count` submissions at the throughput of the current busy
    /// period, if there is one.
    pub fn estimate_time_from_throughput(
        &self,
        submission_count: u64,
        now: MonotonicTime,
    ) -> Option<Duration> {
        let (since, sent_count) = self.busy_period.filter(|&(_, sent_count)| sent_count > 0)?;
        Duration::try_from_secs_f64(
            (now - since).as_secs_f64() * submission_count as f64 / f64::from(sent_count),
        )
        .ok()
    }

    /// Reports a new throttle or Retry-After deadline to `limiter`, and applies the deadline shared
    /// by other relays. Returns whether the circuit has just opened for a fault other than a
    /// throttle.
    pub fn sync_with_limiter(
        &mut self,
        limiter: &mut dyn RateLimiter,
        channel: Channel,
        now: MonotonicTime,
    ) -> bool {
        let saved_deadline = self
            .saved_fault
            .as_ref()
            .map_or(MonotonicTime::ZERO, |fault| fault.retry_after_deadline);
        if let Some(fault) = self
            .circuit_breaker
            .fault()
            .filter(|fault| fault.retry_after_deadline > saved_deadline.max(now))
        {
            limiter.publish_retry_after(channel, &fault.reason, fault.retry_after_deadline, now);
        }
        let has_opened = self.circuit_breaker.take_newly_opened_flag();
        let has_failed = has_opened && self.circuit_breaker.is_failing();
        if has_opened
            && self
                .circuit_breaker
                .fault()
                .is_some_and(|fault| fault.kind == UpstreamFaultKind::Throttled)
        {
            limiter.record_throttle(channel, self.circuit_breaker.compute_resume_time(), now);
        }

        let shared_retry_after = limiter.get_shared_retry_after(channel);
        let until = shared_retry_after.as_ref().map(|(_, until)| *until);
        let has_changed = std::mem::replace(&mut self.shared_retry_after, until) != until;
        match shared_retry_after.filter(|_| has_changed) {
            Some((_, MonotonicTime::ZERO)) => self.circuit_breaker.clear_retry_after(now),
            Some((reason, until)) => self.circuit_breaker.apply_retry_after(&reason, until, now),
            None => {}
        }
        // Clear the flag: a throttle that came from the limiter must not be reported back to it.
        self.circuit_breaker.take_newly_opened_flag();
        has_failed
    }

    /// Persists the fault if it has changed, and logs a change of kind. Returns whether the fault
    /// has just ended.
    pub fn save_fault_change(
        &mut self,
        id: &UpstreamId,
        channel: Channel,
        context: &mut SchedulerContext,
    ) -> bool {
        self.suspected_sender
            .take_if(|_| !self.circuit_breaker.is_failing());
        let fault = self.circuit_breaker.fault();
        if fault == self.saved_fault.as_ref() {
            return false;
        }
        if fault.map(|current| current.kind) != self.saved_fault.as_ref().map(|saved| saved.kind) {
            context.push_action(SchedulerAction::Log(LogEvent::FaultChanged(
                id.clone(),
                channel,
                fault.cloned(),
            )));
        }
        context.push_action(SchedulerAction::Save(StateChange::Fault(
            id.clone(),
            channel,
            fault.cloned(),
        )));
        self.saved_fault = fault.cloned();
        fault.is_none()
    }
}
