//! Decides whether the circuit breakers of an upstream and of a sender allow a submission.

use super::UpstreamState;
use crate::dispatch::DispatchDelay;
use crate::message::Message;
use crate::rate_limit::{Channel, QuotaPriority};
use crate::time::MonotonicTime;
use crate::upstream::circuit_breaker::{CircuitBreaker, CircuitState, ProbeCandidate};

/// Whether a message may be submitted now.
pub enum CircuitAdmission {
    Allowed,
    /// No message of this priority may be submitted.
    Delayed(DispatchDelay),
    /// This message must wait until this time, but others may be submitted.
    Skipped(MonotonicTime),
}

impl UpstreamState {
    /// Checks whether the circuit breaker of `channel` allows a submission with `priority` at
    /// `now`. `is_probing` is whether a probe is in flight.
    pub fn check_circuit(
        &self,
        channel: Channel,
        priority: QuotaPriority,
        is_probing: bool,
        now: MonotonicTime,
    ) -> Result<(), DispatchDelay> {
        match self
            .get_circuit_breaker(channel)
            .get_state(self.build_probe_candidate(priority), now)
        {
            CircuitState::Open(until) => Err(DispatchDelay::Fault(until)),
            CircuitState::HalfOpen if is_probing => Err(DispatchDelay::ProbeInFlight),
            CircuitState::HalfOpen | CircuitState::Closed => Ok(()),
        }
    }

    /// Like `check_circuit`, but also considers the sender and the earlier refusals of `message`.
    pub fn check_message(
        &mut self,
        channel: Channel,
        message: &Message,
        priority: QuotaPriority,
        is_probing: bool,
        now: MonotonicTime,
    ) -> CircuitAdmission {
        let candidate = self.build_probe_candidate(priority);
        let find_candidate_wait = |circuit: &CircuitBreaker, candidate| {
            Some(circuit.compute_probe_time(message, candidate)).filter(|until| *until > now)
        };
        let find_wait = |circuit: &CircuitBreaker| find_candidate_wait(circuit, candidate);
        // A sender's probes that consume quota take it from other senders, so they back off even if
        // they are urgent.
        let find_sender_wait = |circuit: &CircuitBreaker| {
            let is_urgent = candidate.is_urgent && !circuit.is_failing_after_commit();
            find_candidate_wait(
                circuit,
                ProbeCandidate {
                    is_urgent,
                    ..candidate
                },
            )
        };
        let channel_state = &self.channels[channel as usize];
        let channel_wait = match channel_state.get_suspected_sender() {
            // Only one sender has been refused, so any other may show at once whether the fault is
            // the upstream's.
            Some(sender) if !sender.contains(message) => None,
            // So may one more message of the same sender.
            Some(_)
                if channel_state.circuit_breaker().is_first_account_refusal()
                    && message.delivery_state.refusals.count == 0 =>
            {
                None
            }
            Some(_) => find_wait(channel_state.circuit_breaker()),
            None => match self.check_circuit(channel, priority, is_probing, now) {
                Ok(()) => find_wait(channel_state.circuit_breaker()),
                Err(delay) => return CircuitAdmission::Delayed(delay),
            },
        };
        let is_probe_in_flight = is_probing && channel_state.circuit_breaker().fault().is_some();
        let sender_circuit = self.sender_circuits.find_open_circuit(message);
        match channel_wait.max(sender_circuit.as_deref().and_then(find_sender_wait)) {
            Some(until) => CircuitAdmission::Skipped(until),
            None if is_probe_in_flight => CircuitAdmission::Delayed(DispatchDelay::ProbeInFlight),
            None => CircuitAdmission::Allowed,
        }
    }

    /// Records that `message` is being submitted. If it probes its sender's circuit, the sender's
    /// other mail waits for the result.
    pub fn begin_sender_probe(&mut self, message: &Message, now: MonotonicTime) {
        if let Some(circuit) = self.sender_circuits.find_open_circuit(message) {
            circuit.restart_backoff(now);
        }
    }

    fn build_probe_candidate(&self, priority: QuotaPriority) -> ProbeCandidate {
        ProbeCandidate {
            is_urgent: priority.is_urgent,
            slot_interval: self.slot_interval,
            min_retry_interval: self.min_retry_interval,
        }
    }
}
