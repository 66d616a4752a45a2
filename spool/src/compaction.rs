//! Journal compaction: reclaims disk space in steps small enough not to delay new mail.
//!
//! Only the oldest segment is deleted, and only after its live data has been copied to a later
//! segment and synced. A `Remove` record therefore always outlives the `Add` record that it
//! cancels.

use std::io::BufReader;
use std::sync::Arc;

use crate::appender::JournalFrame;
use crate::content_reader::ContentReader;
use crate::directory::{self, MIN_FREE_BYTES};
use crate::error::{Result, SpoolError};
use crate::journal::Journal;
use crate::record::{BodyDescriptor, FrameLocation, JournalRecord, SpoolId};
use crate::scanner::{ScanItem, SegmentScanner};
use crate::segment::Segment;
use crate::shared::SharedSpoolState;

const BYTES_PER_STEP: u64 = 1 << 20;
/// sled's files never shrink. Above this size plus 1 KiB per message, they are mostly dead space.
const INDEX_BASE_SIZE_LIMIT: u64 = 16 << 20;
/// Dead bytes tolerated on a nearly full disk, where they may be the only reason that new mail is
/// rejected.
const LOW_SPACE_MAX_DEAD_BYTES: u64 = 4 << 20;

/// Writes and syncs the pending changes.
type CommitFn = fn(&mut Journal) -> Result<()>;

/// Incremental compaction of the oldest segment.
#[derive(Default)]
pub struct Compactor {
    active_scanner: Option<SegmentScanner>,
}

/// A live message, ready to be copied to the active segment.
struct LiveMessage {
    id: SpoolId,
    record: JournalRecord,
    content: BufReader<ContentReader>,
}

impl Compactor {
    /// Runs one compaction step, and returns whether more work may remain.
    pub fn run_step(&mut self, journal: &mut Journal, commit: CommitFn) -> Result<bool> {
        let scanner = match self.active_scanner.take() {
            Some(scanner) => Some(scanner),
            None => select_segment_to_compact(journal)?,
        };
        let Some(mut scanner) = scanner else {
            return Ok(false);
        };
        let shared = journal.shared.clone();
        while get_live_bytes(&shared, &scanner.segment) > 0
            && copy_live_messages(&mut scanner, journal)?
        {
            // On a full disk, the segment must be deleted before delivery records exhaust the
            // reserve.
            if !journal.reserve.is_below_target {
                self.active_scanner = Some(scanner);
                return Ok(true);
            }
        }
        delete_compacted_segment(scanner, journal, commit)?;
        Ok(true)
    }
}

fn get_live_bytes(shared: &SharedSpoolState, segment: &Segment) -> u64 {
    let live_bytes = shared
        .lock_totals()
        .live_bytes
        .get(&segment.number)
        .copied();
    live_bytes.unwrap_or(0)
}

fn select_segment_to_compact(journal: &mut Journal) -> Result<Option<SegmentScanner>> {
    let shared = journal.shared.clone();
    let segments = shared.lock_catalog().segments.clone();
    let Some(oldest) = segments.values().next() else {
        return Ok(None);
    };
    let is_active_segment = segments.len() == 1;
    let bytes_to_copy = get_live_bytes(&shared, oldest);
    let auxiliary_bytes = shared
        .lock_write_queue()
        .auxiliary_state
        .estimate_journal_size();
    let live_bytes = shared.lock_totals().live_bytes.values().sum::<u64>() + auxiliary_bytes;
    let total_bytes: u64 = segments.values().map(|segment| segment.len()).sum();
    let dead_bytes = total_bytes.saturating_sub(live_bytes);
    let excess_bytes = dead_bytes.saturating_sub(live_bytes);
    let free_bytes = shared.directory.get_free_space()?;

    let should_compact = !is_active_segment && bytes_to_copy == 0
        || excess_bytes > 2 * journal.shared.options.segment_size
        || excess_bytes > LOW_SPACE_MAX_DEAD_BYTES && free_bytes < 2 * MIN_FREE_BYTES
        || dead_bytes > LOW_SPACE_MAX_DEAD_BYTES && journal.reserve.is_below_target;
    // An incomplete copy would consume the last space available for delivery records.
    let has_space =
        bytes_to_copy == 0 || free_bytes + journal.reserve.size > bytes_to_copy + BYTES_PER_STEP;
    if !should_compact || !has_space || shared.directory.check_not_moved().is_err() {
        return Ok(None);
    }
    if is_active_segment {
        journal.close_active_segment();
    }
    Ok(Some(SegmentScanner::new(oldest.clone())))
}

/// Copies the live messages in the next `BYTES_PER_STEP` of the segment, and returns whether the
/// segment has more data.
fn copy_live_messages(scanner: &mut SegmentScanner, journal: &mut Journal) -> Result<bool> {
    let shared = journal.shared.clone();
    let end_offset = scanner.position + BYTES_PER_STEP;
    let mut messages = Vec::new();
    let mut has_more = true;
    while has_more && scanner.position < end_offset {
        match scanner.read_next_item()? {
            Some(ScanItem::Frame(JournalRecord::Add { id, body, .. }, location)) => {
                match load_live_message(&shared, id, body, location) {
                    Err(SpoolError::Corrupt) => shared.quarantine_message(id)?,
                    message => messages.extend(message?),
                }
            }
            Some(ScanItem::Frame(..)) => {}
            Some(ScanItem::CorruptRange(range)) => {
                scanner.segment.quarantine_range(&shared.directory, range)?;
            }
            Some(ScanItem::TornTail) | None => has_more = false,
        }
    }
    if !messages.is_empty() {
        let locations = journal.append_frames(messages.iter_mut().map(|message| {
            let size = message.content.get_ref().get_size();
            JournalFrame {
                record: &message.record,
                content: Some((&mut message.content, size)),
            }
        }))?;
        let mut catalog = shared.lock_catalog();
        for (message, location) in messages.iter().zip(locations) {
            catalog.relocate_message(message.id, location)?;
        }
    }
    Ok(has_more)
}

/// Loads message `id` if the index still points to its frame at `location`.
fn load_live_message(
    shared: &SharedSpoolState,
    id: SpoolId,
    body: Option<BodyDescriptor>,
    location: FrameLocation,
) -> Result<Option<LiveMessage>> {
    let mut catalog = shared.lock_catalog();
    let Some(entry) = catalog
        .index
        .get_entry(id)?
        .filter(|entry| entry.add_location == location)
    else {
        return Ok(None);
    };
    let content = ContentReader::new(catalog.get_segment(location)?, location);
    let envelope_reader = catalog.create_envelope_reader(vec![(id, entry)]);
    drop(catalog);
    let message = envelope_reader
        .read_messages()?
        .pop()
        .ok_or(SpoolError::Corrupt)?;
    content.clone().verify_checksum()?;
    Ok(Some(LiveMessage {
        id,
        record: JournalRecord::Add {
            id,
            status: message.status,
            envelope: message.envelope,
            body,
        },
        content: BufReader::with_capacity(location.content_len.min(64 << 10) as usize, content),
    }))
}

fn delete_compacted_segment(
    scanner: SegmentScanner,
    journal: &mut Journal,
    commit: CommitFn,
) -> Result<()> {
    let shared = journal.shared.clone();
    let segment_number = scanner.segment.number;
    let records = shared
        .lock_write_queue()
        .auxiliary_state
        .list_records_in_segment(segment_number);
    let locations = journal.append_frames(records.iter().map(JournalFrame::from_record))?;
    let mut write_queue = shared.lock_write_queue();
    for (record, location) in records.into_iter().zip(locations) {
        write_queue.auxiliary_state.set_record_location(
            record,
            location,
            shared.options.max_outbox_bytes,
        );
    }
    drop(write_queue);
    // Deleting the segment makes a pending metadata removal durable, so the changes queued before
    // that removal must be written first. On a full disk the segment is deleted even if that fails,
    // because the deletion frees space.
    if let Err(error) = commit(journal) {
        tracing::debug!(%error, "cannot write pending changes before deleting a segment");
    }
    shared.directory.check_not_moved()?;
    scanner.segment.delete_file(&shared.directory)?;

    let mut catalog = shared.lock_catalog();
    Arc::make_mut(&mut catalog.segments).remove(&segment_number);
    catalog.lock_totals().live_bytes.remove(&segment_number);
    let stored_count = catalog.lock_totals().counts.stored;
    let should_rebuild_index =
        catalog.index.get_size_on_disk() > INDEX_BASE_SIZE_LIMIT + 1024 * stored_count;
    drop(catalog);
    // The space of an unlinked file is freed only when the file is closed.
    if journal.reserve.is_below_target {
        drop(scanner);
    } else {
        directory::close_file_in_background(scanner);
    }
    journal.adjust_reserve(0);
    if should_rebuild_index {
        shared.rebuild_index()?;
    }
    Ok(())
}
