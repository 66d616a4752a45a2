//! Message state derived from the journal: the index, its totals, and the unwritten updates.
//!
//! A change takes effect in two steps. `apply_record` makes it visible to readers immediately, and
//! `set_record_location` stores its location in the journal. Recovery runs both steps for every
//! frame.

use std::collections::{HashMap, HashSet, VecDeque};
use std::fs::File;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::content_reader::ContentReader;
use crate::directory::SpoolDirectory;
use crate::envelope_reader::EnvelopeReader;
use crate::error::{Result, SpoolError};
use crate::index::{IndexEntry, MessageIndex};
use crate::record::{FrameLocation, IndexStatus, JournalRecord, SpoolId};
use crate::segment::{Segment, SegmentMap};
use crate::totals::IndexTotals;

/// The cost of reading one additional frame, expressed as a number of bytes.
const FRAME_READ_COST: usize = 1 << 10;

/// A scan page ends once its frames, excluding content, exceed this size.
const SCAN_PAGE_MAX_BYTES: usize = 1 << 20;

/// The journal's segments, and the index of the messages in them.
pub struct Catalog {
    /// Copy-on-write, so that a reader can use a snapshot without holding the catalog lock.
    pub segments: Arc<SegmentMap>,
    pub index: MessageIndex,
    /// Has a separate lock, which is never held during disk I/O.
    pub totals: Arc<Mutex<IndexTotals>>,
    /// Each message's updates that are not in the journal yet.
    unwritten_updates: HashMap<SpoolId, VecDeque<JournalRecord>>,
    /// Messages with a body file whose `Remove` record is not in the journal yet.
    unwritten_removals: HashSet<SpoolId>,
}

impl Catalog {
    pub fn new(segments: Arc<SegmentMap>, index: MessageIndex, totals: IndexTotals) -> Catalog {
        Catalog {
            segments,
            index,
            totals: Arc::new(Mutex::new(totals)),
            unwritten_updates: HashMap::new(),
            unwritten_removals: HashSet::new(),
        }
    }

    pub fn lock_totals(&self) -> MutexGuard<'_, IndexTotals> {
        self.totals.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Replaces the contents with those of `other`. Existing clones of the `totals` handle see the
    /// new totals.
    pub fn replace_contents(&mut self, other: Catalog) {
        std::mem::swap(&mut *self.lock_totals(), &mut *other.lock_totals());
        let totals = self.totals.clone();
        *self = Catalog { totals, ..other };
    }

    /// Returns a reader for the current envelopes of `entries`, which is usable without the catalog
    /// lock.
    pub fn create_envelope_reader(&self, entries: Vec<(SpoolId, IndexEntry)>) -> EnvelopeReader {
        let unwritten_updates = entries
            .iter()
            .filter_map(|(id, _)| Some((*id, self.unwritten_updates.get(id)?.clone())))
            .collect();
        EnvelopeReader {
            segments: self.segments.clone(),
            entries,
            unwritten_updates,
        }
    }

    /// Returns a reader for the messages that match `filter` in the page at `start_id`, and the
    /// first id of the next page, if there is one. A page covers at most `max_count` messages.
    pub fn prepare_scan_page(
        &mut self,
        start_id: SpoolId,
        max_count: usize,
        filter: impl Fn(IndexStatus) -> bool,
    ) -> Result<(EnvelopeReader, Option<SpoolId>)> {
        let mut entries = Vec::new();
        let mut page_size = 0;
        let candidates = self.index.list_entries_from(start_id, max_count + 1)?;
        for (scanned_count, (id, entry)) in candidates.into_iter().enumerate() {
            if scanned_count == max_count || page_size > SCAN_PAGE_MAX_BYTES {
                return Ok((self.create_envelope_reader(entries), Some(id)));
            }
            if filter(entry.status) {
                page_size += entry
                    .iter_frame_locations()
                    .map(|location| location.get_head_len())
                    .sum::<usize>();
                entries.push((id, entry));
            }
        }
        Ok((self.create_envelope_reader(entries), None))
    }

    pub fn get_segment(&self, location: FrameLocation) -> Result<Arc<Segment>> {
        let segment = self.segments.get(&location.segment);
        segment.cloned().ok_or(SpoolError::Corrupt)
    }

    /// Opens the content of message `id`. Returns `None` if the message is not in the index.
    pub fn open_content(
        &mut self,
        id: SpoolId,
        directory: &SpoolDirectory,
    ) -> Result<Option<ContentReader>> {
        let Some(entry) = self.index.get_entry(id)? else {
            return Ok(None);
        };
        let segment = self.get_segment(entry.add_location)?;
        let content = ContentReader::new(segment.clone(), entry.add_location);
        if entry.body_len == 0 {
            return Ok(Some(content));
        }
        let Some(JournalRecord::Add {
            body: Some(body), ..
        }) = segment.read_record(entry.add_location)?
        else {
            return Err(SpoolError::Corrupt);
        };
        match File::open(directory.get_body_path(id)) {
            Ok(file) => Ok(Some(content.with_body_file(file, body))),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                directory.check_not_moved()?;
                Err(SpoolError::Corrupt)
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Returns whether reading the amendments of message `id` costs enough to justify writing a
    /// full envelope.
    pub fn should_rewrite_envelope(&mut self, id: SpoolId) -> Result<bool> {
        let Some(entry) = self.index.get_entry(id)? else {
            return Ok(false);
        };
        // Skip the first update: it may be a full envelope, which a rewrite would not shorten.
        let written_updates = entry.update_locations.iter().skip(1);
        let read_cost: usize = written_updates
            .map(|location| location.get_head_len() + FRAME_READ_COST)
            .sum();
        let has_no_pending_rewrite = self.unwritten_updates.get(&id).is_none_or(|updates| {
            let is_full_envelope = |update: &JournalRecord| {
                matches!(
                    update,
                    JournalRecord::Update {
                        is_amendment: false,
                        ..
                    }
                )
            };
            !updates.iter().any(is_full_envelope)
        });
        Ok(has_no_pending_rewrite
            && read_cost > 2 * (entry.add_location.get_head_len() + FRAME_READ_COST))
    }

    /// Makes an `Update` or `Remove` record visible to readers, before it is written.
    pub fn apply_record(&mut self, record: &JournalRecord) -> Result<()> {
        match *record {
            JournalRecord::Update { id, status, .. } => {
                let unwritten_updates = self.unwritten_updates.entry(id).or_default();
                unwritten_updates.push_back(record.clone());
                self.modify_entry(id, |entry| entry.status = status)
            }
            JournalRecord::Remove { id } => {
                if self
                    .set_entry(id, None)?
                    .is_some_and(|old_entry| old_entry.body_len > 0)
                {
                    self.unwritten_removals.insert(id);
                }
                Ok(())
            }
            // A new message becomes visible only after it is synced.
            _ => Ok(()),
        }
    }

    /// Stores the `location` at which `record` was written. Returns the id of a removed message
    /// whose body file can be deleted, if any.
    pub fn set_record_location(
        &mut self,
        record: &JournalRecord,
        location: FrameLocation,
    ) -> Result<Option<SpoolId>> {
        match *record {
            JournalRecord::Add {
                id, status, body, ..
            } => {
                let entry = IndexEntry {
                    status,
                    add_location: location,
                    body_len: body.map_or(0, |body| body.len),
                    update_locations: Box::default(),
                };
                self.set_entry(id, Some(entry))?;
            }
            JournalRecord::Update {
                id, is_amendment, ..
            } => {
                match self.unwritten_updates.get_mut(&id) {
                    Some(updates) if updates.len() > 1 => drop(updates.pop_front()),
                    _ => drop(self.unwritten_updates.remove(&id)),
                }
                self.modify_entry(id, |entry| {
                    let previous_locations = if is_amendment {
                        &*entry.update_locations
                    } else {
                        &[]
                    };
                    entry.update_locations = [previous_locations, &[location]].concat().into();
                })?;
            }
            JournalRecord::Remove { id } => return Ok(self.unwritten_removals.take(&id)),
            _ => {}
        }
        Ok(None)
    }

    /// Records that compaction copied message `id` to `location`, unless it was removed in the
    /// meantime.
    pub fn relocate_message(&mut self, id: SpoolId, location: FrameLocation) -> Result<()> {
        self.modify_entry(id, |entry| {
            entry.add_location = location;
            entry.update_locations = Box::default();
        })
    }

    fn modify_entry(&mut self, id: SpoolId, modify: impl FnOnce(&mut IndexEntry)) -> Result<()> {
        if let Some(mut entry) = self.index.get_entry(id)? {
            modify(&mut entry);
            self.set_entry(id, Some(entry))?;
        }
        Ok(())
    }

    fn set_entry(
        &mut self,
        id: SpoolId,
        new_entry: Option<IndexEntry>,
    ) -> Result<Option<IndexEntry>> {
        let old_entry = self.index.set_entry(id, new_entry.clone())?;
        self.lock_totals()
            .replace_entry(id, old_entry.as_ref(), new_entry.as_ref());
        Ok(old_entry)
    }
}
