//! The assertions at the end of a chaos run.

use std::collections::{HashMap, HashSet};

use scheduler::rate_limit::Cost;
use scheduler::*;

use super::{ChaosRun, SHORT_KEY_TTL};
use crate::simulator::*;

impl ChaosRun {
    pub fn assert_no_recipient_lost(&self) {
        assert_eq!(
            self.simulation.list_live_messages().next(),
            None,
            "the queue did not drain"
        );
        assert_eq!(
            self.simulation.scheduler.next_wake_at(),
            MonotonicTime::NEVER,
            "an idle scheduler has a wake-up time"
        );
        assert!(
            self.simulation.spool.current.saved_state.batches.is_empty()
                && self
                    .simulation
                    .spool
                    .current
                    .saved_state
                    .faults
                    .iter()
                    .all(|((id, _), _)| self
                        .simulation
                        .config
                        .upstreams
                        .iter()
                        .all(|upstream| upstream.id != *id))
        );
        let mut delivery_counts: HashMap<_, u32> = HashMap::new();
        for delivery in &self.simulation.deliveries {
            delivery.recipients.iter().for_each(|address| {
                *delivery_counts
                    .entry((delivery.message.id, address))
                    .or_default() += 1;
            });
        }
        for (id, recipients) in self
            .submitted
            .iter()
            .filter(|(id, _)| !self.deleted.contains(id))
        {
            for address in recipients {
                let delivery_count = delivery_counts.get(&(*id, address)).copied().unwrap_or(0);
                let stored_message = self.simulation.spool.current.messages.get(id);
                let has_failed = stored_message.is_some_and(|message| {
                    message
                        .iter_failed_recipients()
                        .any(|failure| failure.address == *address)
                });
                assert!(
                    delivery_count > 0 || has_failed,
                    "{id} to {address} was lost"
                );
                assert!(
                    !self.has_only_transient_faults
                        || !has_failed
                        || stored_message.is_some_and(|message| has_only_expired(message)),
                    "{id} to {address} failed after transient faults: {stored_message:?}"
                );
            }
        }
    }

    /// Asserts that a recipient who got a message under an idempotency key never gets it again,
    /// apart from the documented exceptions.
    pub fn assert_no_duplicates(&self) {
        let mut latest_deliveries = HashMap::new();
        for delivery in &self.simulation.deliveries {
            let id = delivery.message.id;
            for address in &delivery.recipients {
                if let Some(previous) = latest_deliveries.insert((id, address), delivery) {
                    assert!(
                        self.is_repeat_allowed(previous, delivery, address),
                        "{id} reached {address} twice:\n{}",
                        self.format_history(id)
                    );
                }
            }
        }
    }

    fn is_repeat_allowed(
        &self,
        previous: &SimulatedDelivery,
        repeat: &SimulatedDelivery,
        address: &str,
    ) -> bool {
        let is_between = |time| (previous.delivered_at..=repeat.delivered_at).contains(time);
        let has_key_expired = self.simulation.log_events.iter().any(|event| {
            matches!(event, LogEvent::PossibleDuplicates { key, .. } if Some(*key) == previous.batch_key)
        }) && repeat.delivered_at >= previous.message.received_at + SHORT_KEY_TTL;
        let was_retried = self
            .retried_failures
            .iter()
            .any(|(id, retried_address, time)| {
                *id == previous.message.id && retried_address == address && is_between(time)
            });
        let was_upstream_removed = previous.batch_key.is_none()
            && self
                .simulation
                .config
                .upstreams
                .iter()
                .all(|upstream| upstream.id != previous.upstream);
        !previous.has_key || has_key_expired || was_retried || was_upstream_removed
    }

    /// Returns the events and deliveries of message `id`, one on each line.
    fn format_history(&self, id: MessageId) -> String {
        let events = self
            .simulation
            .mail_events
            .iter()
            .filter(|event| event.message.id == id)
            .map(|event| {
                (
                    event.occurred_at,
                    format!("{:?} {:?}", event.recipients, event.kind),
                )
            });
        let deliveries = self
            .simulation
            .deliveries
            .iter()
            .filter(|delivery| delivery.message.id == id)
            .map(|delivery| {
                (
                    delivery.delivered_at,
                    format!(
                        "delivered by {} to {:?}, batch {:?}",
                        delivery.upstream, delivery.recipients, delivery.batch_key
                    ),
                )
            });
        let mut lines: Vec<_> = events.chain(deliveries).collect();
        lines.sort_by_key(|(time, _)| *time);
        lines
            .iter()
            .map(|(time, line)| format!("{:?} {line}\n", *time - START_TIME))
            .collect()
    }

    pub fn assert_upstream_limits(&self) {
        for upstream in &self.simulation.config.upstreams {
            let mut batch_keys = HashSet::new();
            let compute_cost = |delivery: &SimulatedDelivery| match delivery.batch_key {
                Some(key) => Cost {
                    batches: batch_keys.insert(key).into(),
                    ..Cost::from_batch(1, delivery.recipients.len(), 0)
                },
                None => Cost::from_message(delivery.recipients.len(), 0),
            };
            let deliveries = self
                .simulation
                .deliveries
                .iter()
                .filter(|delivery| delivery.upstream == upstream.id);
            let records: Vec<_> = deliveries
                .clone()
                .map(|delivery| delivery.delivered_at)
                .zip(deliveries.map(compute_cost))
                .collect();
            upstream
                .quota
                .limits
                .iter()
                .for_each(|limit| assert_within_limit(limit, &records));
        }
    }
}

fn assert_within_limit(limit: &rate_limit::Limit, records: &[(MonotonicTime, Cost)]) {
    for (start_index, (start, _)) in records.iter().enumerate() {
        let in_window = records[start_index..]
            .iter()
            .take_while(|(time, _)| *time < *start + limit.window);
        let units: u64 = in_window.map(|(_, cost)| cost.count_units(limit)).sum();
        assert!(
            units <= limit.quota,
            "{units} units in one window exceed {limit}"
        );
    }
}

/// Returns whether expiry is the cause of every failure of `message`.
fn has_only_expired(message: &Message) -> bool {
    message.iter_failed_recipients().all(|recipient| {
        recipient
            .reply
            .as_ref()
            .is_some_and(|reply| reply.starts_with("5.4.7"))
    })
}
