//! Decodes format 1 records as current records.
//!
//! Format 1 has the same frame layout. Its segments remain in their directory, as the oldest
//! segments of the journal, until normal compaction deletes them. Migration therefore performs no
//! write that a crash or a full disk could interrupt.
//!
//! The records are encoded with postcard, so the order of the fields and variants below defines the
//! format.

use std::time::Duration;

use serde::Deserialize;

use crate::record::{IndexStatus, JournalRecord, SpoolId};

/// Functions that convert the caller's format 1 payloads to the current format. Each returns `None`
/// for corrupt input.
#[derive(Clone, Copy)]
pub struct FormatMigration {
    pub migrate_envelope: fn(&[u8]) -> Option<Vec<u8>>,
    /// Takes the metadata key and value.
    pub migrate_metadata: fn(&str, &[u8]) -> Option<MetadataValue>,
}

/// `None` removes the metadata entry.
type MetadataValue = Option<Vec<u8>>;

#[derive(Deserialize)]
enum JournalRecordV1<'a> {
    Add(SpoolIdV1, IndexStatusV1, &'a [u8]),
    Update(SpoolIdV1, IndexStatusV1, &'a [u8]),
    Remove(SpoolIdV1),
    Metadata(&'a str, Option<&'a [u8]>),
}

#[derive(Deserialize)]
struct SpoolIdV1 {
    flow: u64,
    index: u32,
}

#[derive(Deserialize)]
struct IndexStatusV1 {
    pending_count: u32,
    due_at: Duration,
    is_held: bool,
    has_failed: bool,
}

impl FormatMigration {
    pub(crate) fn decode_record(&self, bytes: &[u8]) -> Option<JournalRecord> {
        Some(match postcard::from_bytes(bytes).ok()? {
            JournalRecordV1::Add(id, status, envelope) => JournalRecord::Add {
                id: id.into(),
                status: status.into(),
                envelope: (self.migrate_envelope)(envelope)?,
                body: None,
            },
            JournalRecordV1::Update(id, status, envelope) => JournalRecord::Update {
                id: id.into(),
                status: status.into(),
                envelope: (self.migrate_envelope)(envelope)?,
                is_amendment: false,
            },
            JournalRecordV1::Remove(id) => JournalRecord::Remove { id: id.into() },
            JournalRecordV1::Metadata(key, value) => JournalRecord::SetMetadata {
                key: key.into(),
                value: match value {
                    Some(value) => (self.migrate_metadata)(key, value)?,
                    None => None,
                },
            },
        })
    }
}

impl From<SpoolIdV1> for SpoolId {
    fn from(SpoolIdV1 { flow, index }: SpoolIdV1) -> SpoolId {
        SpoolId { flow, index }
    }
}

impl From<IndexStatusV1> for IndexStatus {
    fn from(status_v1: IndexStatusV1) -> IndexStatus {
        IndexStatus {
            pending_count: status_v1.pending_count,
            due_at: status_v1.due_at,
            is_held: status_v1.is_held,
            has_failed: status_v1.has_failed,
            is_scheduled: false,
        }
    }
}
