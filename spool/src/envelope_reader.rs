//! Reads envelopes from the journal without holding a lock, and coalesces reads of adjacent frames.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::thread;

use crate::index::IndexEntry;
use crate::record::{FrameLocation, IndexStatus, JournalRecord, SpoolId};
use crate::segment::SegmentMap;

/// Largest gap in bytes between coalesced frames. Reading this much costs about as much as another
/// system call.
const MAX_GAP_BYTES: u64 = 6 << 10;
/// Approximate size limit of a coalesced read in bytes, small enough to fit in the CPU cache.
const MAX_READ_BYTES: u64 = 128 << 10;

/// The current state of a message, without its content.
pub struct SpoolMessage {
    pub id: SpoolId,
    pub status: IndexStatus,
    /// Content length in bytes.
    pub size: u64,
    /// The latest full envelope, followed by each later amendment.
    pub envelope: Vec<u8>,
}

/// A snapshot of the catalog state that is needed to read the envelopes of `entries`.
pub struct EnvelopeReader {
    pub segments: Arc<SegmentMap>,
    pub entries: Vec<(SpoolId, IndexEntry)>,
    pub unwritten_updates: BTreeMap<SpoolId, VecDeque<JournalRecord>>,
}

impl EnvelopeReader {
    /// Reads the messages, omitting any without a readable envelope. A corrupt update is skipped,
    /// so that its message is still sent.
    pub fn read_messages(mut self) -> io::Result<Vec<SpoolMessage>> {
        let locations = self
            .entries
            .iter()
            .flat_map(|(_, entry)| entry.iter_frame_locations());
        let mut records = read_records(&self.segments, locations)?.into_iter();
        let messages = self.entries.into_iter().filter_map(|(id, entry)| {
            let written_records = records
                .by_ref()
                .take(1 + entry.update_locations.len())
                .flatten();
            let unwritten_updates = self.unwritten_updates.remove(&id).into_iter().flatten();
            Some(SpoolMessage {
                id,
                status: entry.status,
                size: entry.get_content_size(),
                envelope: written_records
                    .chain(unwritten_updates)
                    .fold(None, apply_record_to_envelope)?,
            })
        });
        Ok(messages.collect())
    }

    /// Reads the messages on another thread while the calling thread runs `task`.
    pub fn read_messages_concurrently<T>(
        self,
        task: impl FnOnce() -> T,
    ) -> io::Result<(T, Vec<SpoolMessage>)> {
        if self.entries.is_empty() {
            return Ok((task(), Vec::new()));
        }
        thread::scope(|scope| {
            let reader_thread =
                thread::Builder::new().spawn_scoped(scope, || self.read_messages())?;
            let task_result = task();
            let messages = reader_thread
                .join()
                .map_err(|_| io::Error::other("the envelope reader thread panicked"))?;
            Ok((task_result, messages?))
        })
    }
}

fn apply_record_to_envelope(
    current_envelope: Option<Vec<u8>>,
    record: JournalRecord,
) -> Option<Vec<u8>> {
    match record {
        JournalRecord::Update {
            envelope,
            is_amendment: true,
            ..
        } => {
            let mut amended = current_envelope?;
            amended.extend(envelope);
            Some(amended)
        }
        JournalRecord::Add { envelope, .. } | JournalRecord::Update { envelope, .. } => {
            Some(envelope)
        }
        _ => current_envelope,
    }
}

/// Returns the record at each of `locations`, in the same order, with `None` for a corrupt frame.
fn read_records(
    segments: &SegmentMap,
    locations: impl Iterator<Item = FrameLocation>,
) -> io::Result<Vec<Option<JournalRecord>>> {
    let mut locations: Vec<_> = locations.enumerate().collect();
    locations.sort_unstable_by_key(|(_, location)| (location.segment, location.offset));
    let mut records = vec![None; locations.len()];
    let mut bytes = Vec::new();
    for adjacent_frames in
        locations.chunk_by(|(_, first), (_, second)| can_coalesce_reads(first, second))
    {
        let (_, first) = adjacent_frames[0];
        let (_, last) = adjacent_frames[adjacent_frames.len() - 1];
        let Some(segment) = segments.get(&first.segment) else {
            continue;
        };
        let len = (last.offset - first.offset) as usize + last.get_head_len();
        bytes.clear();
        // `read_at` fills all spare capacity, so limit the capacity to `len`.
        bytes.shrink_to(len);
        segment.read_at(first.offset.into(), len, &mut bytes)?;
        for &(position, location) in adjacent_frames {
            let head = bytes.get((location.offset - first.offset) as usize..);
            records[position] = head.and_then(|head| segment.decode_record(location, head));
        }
    }
    Ok(records)
}

fn can_coalesce_reads(first: &FrameLocation, second: &FrameLocation) -> bool {
    let first_offset = u64::from(first.offset);
    let second_offset = u64::from(second.offset);
    first.segment == second.segment
        && second_offset <= first_offset + first.get_head_len() as u64 + MAX_GAP_BYTES
        && first_offset / MAX_READ_BYTES == second_offset / MAX_READ_BYTES
}
