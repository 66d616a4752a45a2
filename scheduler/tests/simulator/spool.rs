//! An in-memory spool. Writes become durable in order, and a crash discards a random suffix of the
//! unsynced writes.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use scheduler::rate_limit::Usage;
use scheduler::*;

#[derive(Clone, Default)]
pub struct SimulatedSpoolContents {
    pub messages: BTreeMap<MessageId, Arc<Message>>,
    pub saved_state: SavedState,
}

pub enum SimulatedWrite {
    Add(Arc<Message>),
    Store(Arc<Message>, Vec<RecipientId>),
    Remove(MessageId),
    Save(StateChange),
}

#[derive(Default)]
pub struct SimulatedSpool {
    pub current: SimulatedSpoolContents,
    synced: SimulatedSpoolContents,
    unsynced: VecDeque<SimulatedWrite>,
    /// The total number of writes, synced or not.
    pub write_count: usize,
}

impl SimulatedSpool {
    pub fn append_write(&mut self, write: SimulatedWrite) {
        self.current.apply_write(&write);
        if let SimulatedWrite::Store(message, _) = &write {
            assert_eq!(
                self.current.messages.get(&message.id),
                Some(message),
                "the stored message differs: `changed` omits a modified recipient"
            );
        }
        self.unsynced.push_back(write);
        self.write_count += 1;
    }

    /// Makes the first `write_count` writes durable.
    pub fn sync_writes(&mut self, write_count: usize) {
        while self.write_count - self.unsynced.len() < write_count {
            self.synced.apply_write(&self.unsynced.pop_front().unwrap());
        }
    }

    pub fn simulate_crash(&mut self, rng: &mut fastrand::Rng) {
        self.sync_writes(self.write_count - rng.usize(..=self.unsynced.len()));
        self.unsynced.clear();
        self.current = self.synced.clone();
    }

    pub fn list_flow_messages(
        &self,
        flow: FlowId,
    ) -> impl DoubleEndedIterator<Item = &Arc<Message>> {
        let last_id = MessageId {
            flow,
            index: u32::MAX,
        };
        self.current
            .messages
            .range(MessageId::from_flow(flow)..=last_id)
            .map(|(_, message)| message)
    }

    pub fn fetch_message(&self, request: FetchRequest, now: MonotonicTime) -> SchedulerEvent {
        let mut not_due = None::<NotDueSummary>;
        let mut result = FetchResult::NotFound;
        for (_, message) in self
            .current
            .messages
            .range(request.first_id..=request.last_id)
        {
            let queue_status = message.compute_queue_status();
            if queue_status.is_live() && queue_status.due_at <= now {
                result = FetchResult::Message(message.clone());
                break;
            } else if queue_status.is_live() {
                let not_due = not_due.get_or_insert(NotDueSummary {
                    message_count: 0,
                    earliest_due_at: queue_status.due_at,
                });
                not_due.message_count += 1;
                not_due.earliest_due_at = not_due.earliest_due_at.min(queue_status.due_at);
            }
        }
        SchedulerEvent::Fetched(FetchResponse {
            request,
            not_due,
            result,
        })
    }
}

impl SimulatedSpoolContents {
    fn apply_write(&mut self, write: &SimulatedWrite) {
        match write {
            SimulatedWrite::Add(message) => drop(self.messages.insert(message.id, message.clone())),
            SimulatedWrite::Remove(id) => drop(self.messages.remove(id)),
            SimulatedWrite::Store(updated, changed_recipients) => {
                let stored = Arc::make_mut(
                    self.messages
                        .get_mut(&updated.id)
                        .expect("a stored message"),
                );
                stored.delivery_state = updated.delivery_state.clone();
                stored.nonce = updated.nonce;
                stored.lane = updated.lane;
                for &id in changed_recipients {
                    match stored.recipients.get_mut(id.0 as usize) {
                        Some(recipient) => *recipient = updated[id].clone(),
                        None => stored.recipients.push(updated[id].clone()),
                    }
                }
            }
            SimulatedWrite::Save(change) => self.apply_state_change(change.clone()),
        }
    }

    fn apply_state_change(&mut self, change: StateChange) {
        let saved_state = &mut self.saved_state;
        match change {
            StateChange::Paused(is_paused) => saved_state.is_paused = is_paused,
            StateChange::UsageReplaced(owner, usage) => {
                drop(saved_state.usage.insert(owner, usage));
            }
            StateChange::UsageUpdated(owner, Usage { records, reserved }) => {
                let usage = saved_state.usage.entry(owner).or_default();
                usage.reserved = reserved;
                for (window, record) in
                    records
                        .into_iter()
                        .filter_map(|(window, mut latest_records)| {
                            Some((window, latest_records.pop()?))
                        })
                {
                    let stored_records = usage.records.entry(window).or_default();
                    stored_records.pop_if(|last| {
                        last.compute_bucket_sequence(window)
                            == record.compute_bucket_sequence(window)
                    });
                    stored_records.push(record);
                }
            }
            StateChange::Fault(upstream, channel, Some(fault)) => {
                drop(saved_state.faults.insert((upstream, channel), fault));
            }
            StateChange::Fault(upstream, channel, None) => {
                drop(saved_state.faults.remove(&(upstream, channel)));
            }
            StateChange::Batch(batch) => {
                saved_state
                    .batches
                    .retain(|saved_batch| saved_batch.key != batch.key);
                saved_state.batches.push(batch);
            }
            StateChange::BatchResolved(key) => saved_state
                .batches
                .retain(|saved_batch| saved_batch.key != key),
        }
    }
}
