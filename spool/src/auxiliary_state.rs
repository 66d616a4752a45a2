//! Journal state that belongs to no message: key-value metadata and the event outbox. All of it is
//! also in memory, with the number of the segment that holds each value, so that compaction can
//! copy it.

use std::collections::BTreeMap;
use std::ops::Bound;

use serde::{Deserialize, Serialize};

use crate::record::{FrameLocation, JournalRecord};

/// Upper bound on the overhead of one metadata entry or outbox event, in memory or in the journal,
/// in bytes.
const VALUE_OVERHEAD_BYTES: u64 = 80;

/// A metadata value or an outbox event.
#[derive(Default, Serialize, Deserialize)]
struct AuxiliaryValue {
    bytes: Vec<u8>,
    /// The segment to which the value was last written.
    segment: Option<u32>,
}

impl AuxiliaryValue {
    fn estimate_size(&self) -> u64 {
        self.bytes.len() as u64 + VALUE_OVERHEAD_BYTES
    }
}

/// The in-memory copy of the metadata and the outbox.
#[derive(Default, Serialize, Deserialize)]
pub struct AuxiliaryState {
    metadata: BTreeMap<String, AuxiliaryValue>,
    metadata_size: u64,
    /// Synced events only, by sequence number. After a crash, the sequence numbers of unsynced
    /// events are reused.
    outbox: BTreeMap<u64, AuxiliaryValue>,
    outbox_size: u64,
    pub acknowledged_sequence: u64,
    pub last_sequence: u64,
    #[serde(skip)]
    pub dropped_event_count: u64,
}

impl AuxiliaryState {
    pub fn get_metadata(&self, key: &str) -> Option<&[u8]> {
        self.metadata.get(key).map(|entry| &entry.bytes[..])
    }

    pub fn list_metadata(&self, prefix: &str) -> Vec<(String, Vec<u8>)> {
        self.metadata
            .range::<str, _>((Bound::Included(prefix), Bound::Unbounded))
            .take_while(|(key, _)| key.starts_with(prefix))
            .map(|(key, entry)| (key.clone(), entry.bytes.clone()))
            .collect()
    }

    pub fn read_outbox_events(&self, after_sequence: u64, max_count: usize) -> Vec<(u64, Vec<u8>)> {
        self.outbox
            .range((Bound::Excluded(after_sequence), Bound::Unbounded))
            .take(max_count)
            .map(|(&sequence, event)| (sequence, event.bytes.clone()))
            .collect()
    }

    /// Returns an upper bound on the journal size of the metadata and the outbox, in bytes.
    pub fn estimate_journal_size(&self) -> u64 {
        self.metadata_size + self.outbox_size
    }

    /// Makes the change in `record` visible to readers, before it is written.
    pub fn apply_record(&mut self, record: &JournalRecord) {
        match record {
            JournalRecord::SetMetadata { key, value } => self.set_metadata(key, value.as_deref()),
            JournalRecord::AppendOutboxEvent { sequence, .. } => {
                self.last_sequence = self.last_sequence.max(*sequence);
            }
            JournalRecord::AcknowledgeOutboxEvents { last_sequence } => {
                self.acknowledged_sequence = self.acknowledged_sequence.max(*last_sequence);
                self.last_sequence = self.last_sequence.max(*last_sequence);
                while self
                    .outbox
                    .keys()
                    .next()
                    .is_some_and(|sequence| sequence <= last_sequence)
                {
                    self.remove_oldest_event();
                }
            }
            _ => {}
        }
    }

    /// Stores the `location` at which `record` was written. An outbox event becomes readable at
    /// this point, and the oldest events are dropped while the outbox exceeds `max_outbox_bytes`.
    pub fn set_record_location(
        &mut self,
        record: JournalRecord,
        location: FrameLocation,
        max_outbox_bytes: u64,
    ) {
        let segment = Some(location.segment);
        match record {
            JournalRecord::SetMetadata { key, .. } => {
                if let Some(entry) = self.metadata.get_mut(&key) {
                    entry.segment = segment;
                }
            }
            JournalRecord::AppendOutboxEvent { sequence, bytes }
                if sequence > self.acknowledged_sequence =>
            {
                let event = AuxiliaryValue { bytes, segment };
                self.outbox_size += event.estimate_size();
                self.outbox_size -= self
                    .outbox
                    .insert(sequence, event)
                    .map_or(0, |old_event| old_event.estimate_size());
                while self.outbox_size > max_outbox_bytes && self.outbox.len() > 1 {
                    self.remove_oldest_event();
                    self.dropped_event_count += 1;
                }
            }
            _ => {}
        }
    }

    /// Returns the records that must be rewritten before `segment` is deleted.
    pub fn list_records_in_segment(&self, segment: u32) -> Vec<JournalRecord> {
        let is_in_segment = |value: &AuxiliaryValue| value.segment == Some(segment);
        let metadata_records = self
            .metadata
            .iter()
            .filter(|(_, entry)| is_in_segment(entry));
        let metadata_records = metadata_records.map(|(key, entry)| JournalRecord::SetMetadata {
            key: key.clone(),
            value: Some(entry.bytes.clone()),
        });
        let outbox_records = self.outbox.iter().filter(|(_, event)| is_in_segment(event));
        let outbox_records =
            outbox_records.map(|(&sequence, event)| JournalRecord::AppendOutboxEvent {
                sequence,
                bytes: event.bytes.clone(),
            });
        // When the outbox is empty, only this record preserves the last sequence number.
        let last_sequence = self.acknowledged_sequence;
        metadata_records
            .chain(outbox_records)
            .chain([JournalRecord::AcknowledgeOutboxEvents { last_sequence }])
            .collect()
    }

    fn set_metadata(&mut self, key: &str, value: Option<&[u8]>) {
        let entry_size = |entry: &AuxiliaryValue| key.len() as u64 + entry.estimate_size();
        let old_entry = self.metadata.remove_entry(key);
        self.metadata_size -= old_entry.as_ref().map_or(0, |(_, entry)| entry_size(entry));
        if let Some(value) = value {
            let (owned_key, mut entry) =
                old_entry.unwrap_or_else(|| (key.into(), AuxiliaryValue::default()));
            value.clone_into(&mut entry.bytes);
            self.metadata_size += entry_size(&entry);
            self.metadata.insert(owned_key, entry);
        }
    }

    fn remove_oldest_event(&mut self) {
        self.outbox_size -= self
            .outbox
            .pop_first()
            .map_or(0, |(_, event)| event.estimate_size());
    }
}
