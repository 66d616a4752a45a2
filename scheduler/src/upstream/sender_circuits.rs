//! The circuit breakers of the senders that one upstream has refused, such as an unverified domain.

use std::collections::BTreeMap;

use super::circuit_breaker::CircuitBreaker;
use crate::dispatch::RetryConfig;
use crate::message::{Message, SenderScope};
use crate::saved::UpstreamFault;
use crate::time::MonotonicTime;

/// Bounds memory when `From` addresses are unique. Closed circuits are evicted first.
const MAX_CIRCUITS: usize = 1000;

#[derive(Default)]
pub struct SenderCircuits {
    /// A closed circuit is kept for its evidence and the time of its last acceptance.
    circuits: BTreeMap<SenderScope, CircuitBreaker>,
    has_closed_circuit: bool,
}

impl SenderCircuits {
    /// Returns the circuit of `scope`, which is created if it is new.
    pub fn get_or_create_circuit(
        &mut self,
        scope: &SenderScope,
        retry_config: RetryConfig,
    ) -> &mut CircuitBreaker {
        if self.circuits.len() >= MAX_CIRCUITS && !self.circuits.contains_key(scope) {
            self.circuits.retain(|_, circuit| circuit.fault().is_some());
            if self.circuits.len() >= MAX_CIRCUITS {
                self.circuits.pop_first();
            }
        }
        self.circuits
            .entry(scope.clone())
            .or_insert_with(|| CircuitBreaker::with_retry_config(retry_config))
    }

    /// Returns the open circuit of the address or the domain of `message`, if there is one.
    pub fn find_open_circuit(&mut self, message: &Message) -> Option<&mut CircuitBreaker> {
        let scope = self.list_scopes(message).into_iter().find(|scope| {
            self.circuits
                .get(scope)
                .is_some_and(|circuit| circuit.fault().is_some())
        })?;
        self.circuits.get_mut(&scope)
    }

    pub fn record_acceptance(&mut self, message: &Message, now: MonotonicTime) {
        for scope in self.list_scopes(message) {
            if let Some(circuit) = self.circuits.get_mut(&scope) {
                self.has_closed_circuit |= circuit.fault().is_some();
                circuit.record_acceptance(circuit.begin_attempt(now), now);
            }
        }
    }

    /// Returns whether a circuit has closed since the last call.
    pub fn take_closed_flag(&mut self) -> bool {
        std::mem::take(&mut self.has_closed_circuit)
    }

    pub fn iter_circuits_mut(&mut self) -> impl Iterator<Item = &mut CircuitBreaker> {
        self.circuits.values_mut()
    }

    /// Returns the faults of the senders that still have mail waiting. A circuit that nothing has
    /// probed for a whole maximum backoff has none.
    pub fn list_faults(
        &self,
        retry_config: RetryConfig,
        now: MonotonicTime,
    ) -> Vec<(SenderScope, UpstreamFault)> {
        self.circuits
            .iter()
            .filter(|(_, circuit)| {
                now < circuit.compute_resume_time() + retry_config.upstream_backoff.max_delay
            })
            .filter_map(|(scope, circuit)| Some((scope.clone(), circuit.fault()?.clone())))
            .collect()
    }

    /// Returns the scopes of `message`. Returns none, without allocating, while no sender has been
    /// refused.
    fn list_scopes(&self, message: &Message) -> Vec<SenderScope> {
        if self.circuits.is_empty() {
            return Vec::new();
        }
        vec![
            SenderScope::from_address(message),
            SenderScope::from_domain(message),
        ]
    }
}
