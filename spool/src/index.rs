//! Ordered index from message id to status and journal location.
//!
//! A sled operation costs about as much as relaying a small message. One sled record therefore
//! holds a page of adjacent ids, and pages stay cached until there are `max_cached_pages`. Mail
//! that is sent as fast as it arrives never reaches sled, and a backlog of any size uses bounded
//! memory.

use std::collections::BTreeMap;
use std::fs;
use std::ops::Bound;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::directory::{self, SpoolDirectory};
use crate::error::{Result, SpoolError};
use crate::record::{FrameLocation, IndexStatus, SpoolId};

/// A random value that is written last when the index is closed. It detects an older copy of the
/// files that replaced them while they were open.
pub type IndexGeneration = [u8; 8];
const GENERATION_KEY: &str = "seal";

const PAGE_SIZE: u32 = 64;

/// The status of one message, and the locations of its frames.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct IndexEntry {
    pub status: IndexStatus,
    /// The frame with the content and the initial envelope.
    pub add_location: FrameLocation,
    /// Length of the content in the body file, in bytes. Zero if there is no body file.
    pub body_len: u32,
    /// The `Update` frames, starting from the last one that replaced the envelope.
    pub update_locations: Box<[FrameLocation]>,
}

impl IndexEntry {
    /// Returns the locations of the frames that form the envelope, oldest first.
    pub fn iter_frame_locations(&self) -> impl Iterator<Item = FrameLocation> {
        [self.add_location]
            .into_iter()
            .chain(self.update_locations.iter().copied())
    }

    /// Returns the content length in bytes.
    pub fn get_content_size(&self) -> u64 {
        u64::from(self.add_location.content_len) + u64::from(self.body_len)
    }
}

#[derive(Default)]
struct IndexPage {
    /// Sorted by the message's index within its flow.
    entries: Vec<(u32, IndexEntry)>,
    is_dirty: bool,
}

/// The index: a write-back page cache in front of a lazily opened sled database.
pub struct MessageIndex {
    directory: Arc<SpoolDirectory>,
    cache: BTreeMap<SpoolId, IndexPage>,
    max_cached_pages: usize,
    db: Option<sled::Db>,
    /// sled errors are persistent, so the index must be rebuilt after the first one.
    has_failed: bool,
}

impl MessageIndex {
    pub fn new(directory: Arc<SpoolDirectory>, max_cached_pages: usize) -> MessageIndex {
        MessageIndex {
            directory,
            cache: BTreeMap::new(),
            max_cached_pages,
            db: None,
            has_failed: false,
        }
    }

    /// Returns an index on which every operation fails with `SpoolError::IndexFailed`.
    pub fn new_failed(directory: Arc<SpoolDirectory>) -> MessageIndex {
        MessageIndex {
            has_failed: true,
            ..MessageIndex::new(directory, 0)
        }
    }

    /// Opens the index files, and fails unless they were closed with `generation`. If `generation`
    /// is `None`, deletes the files and returns an empty index.
    pub fn open_existing_index(
        directory: Arc<SpoolDirectory>,
        generation: Option<IndexGeneration>,
        max_cached_pages: usize,
    ) -> Result<MessageIndex> {
        let mut index = MessageIndex::new(directory, max_cached_pages);
        let Some(generation) = generation else {
            directory::ignore_not_found(fs::remove_dir_all(index.directory.get_index_path()))?;
            return Ok(index);
        };
        let stored_generation = index.run_operation(|index| {
            index
                .get_or_open_database()?
                .open_tree(GENERATION_KEY)?
                .get(GENERATION_KEY)
        })?;
        if stored_generation.is_some_and(|stored_generation| stored_generation == generation) {
            Ok(index)
        } else {
            Err(SpoolError::IndexFailed)
        }
    }

    pub fn has_failed(&self) -> bool {
        self.has_failed
    }

    pub fn get_size_on_disk(&self) -> u64 {
        self.db
            .as_ref()
            .and_then(|db| db.size_on_disk().ok())
            .unwrap_or(0)
    }

    pub fn get_entry(&mut self, id: SpoolId) -> Result<Option<IndexEntry>> {
        self.run_operation(|index| {
            let entries = index.get_page_entries(compute_page_key(id))?;
            Ok(entries
                .binary_search_by_key(&id.index, |(message_index, _)| *message_index)
                .ok()
                .map(|position| entries[position].1.clone()))
        })
    }

    /// Stores `entry` for `id`, or removes the entry if `None`. Returns the previous entry.
    pub fn set_entry(
        &mut self,
        id: SpoolId,
        entry: Option<IndexEntry>,
    ) -> Result<Option<IndexEntry>> {
        self.run_operation(|index| {
            let page = index.load_page(compute_page_key(id))?;
            page.is_dirty = true;
            let entries = &mut page.entries;
            let old_entry = match (
                entries.binary_search_by_key(&id.index, |(message_index, _)| *message_index),
                entry,
            ) {
                (Ok(position), Some(entry)) => {
                    Some(std::mem::replace(&mut entries[position].1, entry))
                }
                (Ok(position), None) => Some(entries.remove(position).1),
                (Err(position), entry) => {
                    entries.splice(position..position, entry.map(|entry| (id.index, entry)));
                    None
                }
            };
            if entries.is_empty() {
                entries.shrink_to_fit();
                if index.db.is_none() {
                    index.cache.remove(&compute_page_key(id));
                }
            }
            Ok(old_entry)
        })
    }

    /// Returns the first `max_count` entries whose id is at least `start_id`.
    pub fn list_entries_from(
        &mut self,
        start_id: SpoolId,
        max_count: usize,
    ) -> Result<Vec<(SpoolId, IndexEntry)>> {
        self.run_operation(|index| {
            let mut results = Vec::new();
            let mut next_page_key = Some(compute_page_key(start_id));
            while let Some(key) = next_page_key {
                let entries = index.get_page_entries(key)?;
                let skipped_count = entries.partition_point(|&(message_index, _)| {
                    SpoolId {
                        index: message_index,
                        ..key
                    } < start_id
                });
                let selected_entries = entries[skipped_count..]
                    .iter()
                    .take(max_count - results.len());
                results.extend(selected_entries.map(|(message_index, entry)| {
                    (
                        SpoolId {
                            index: *message_index,
                            ..key
                        },
                        entry.clone(),
                    )
                }));
                if results.len() == max_count {
                    break;
                }
                next_page_key = index.find_next_page_key(key)?;
            }
            Ok(results)
        })
    }

    pub fn find_last_id_in_flow(&mut self, flow: u64) -> Result<Option<SpoolId>> {
        self.run_operation(|index| {
            let mut end = SpoolId {
                flow,
                index: u32::MAX,
            };
            while let Some(key) = index
                .find_previous_page_key(end)?
                .filter(|key| key.flow == flow)
            {
                if let Some(&(message_index, _)) = index.get_page_entries(key)?.last() {
                    return Ok(Some(SpoolId {
                        flow,
                        index: message_index,
                    }));
                }
                end = key;
            }
            Ok(None)
        })
    }

    /// Flushes all pages to sled, closes it, and returns the new generation. The caller must sync
    /// the files.
    pub fn flush_and_close_database(&mut self) -> Result<IndexGeneration> {
        let generation = fastrand::u64(..).to_le_bytes();
        self.run_operation(|index| {
            index.write_back_cache()?;
            let db = index.get_or_open_database()?;
            db.open_tree(GENERATION_KEY)?
                .insert(GENERATION_KEY, &generation)?;
            db.flush()
        })?;
        *self = MessageIndex::new_failed(self.directory.clone());
        Ok(generation)
    }

    /// Runs `operation`, and marks the index as failed if it returns an error.
    fn run_operation<T>(
        &mut self,
        operation: impl FnOnce(&mut MessageIndex) -> sled::Result<T>,
    ) -> Result<T> {
        if self.has_failed {
            return Err(SpoolError::IndexFailed);
        }
        operation(self).map_err(|error| {
            tracing::error!(%error, "the spool's index failed");
            self.has_failed = true;
            SpoolError::IndexFailed
        })
    }

    fn get_page_entries(&mut self, key: SpoolId) -> sled::Result<&[(u32, IndexEntry)]> {
        if self.db.is_none() && !self.cache.contains_key(&key) {
            return Ok(&[]);
        }
        Ok(&self.load_page(key)?.entries)
    }

    fn load_page(&mut self, key: SpoolId) -> sled::Result<&mut IndexPage> {
        if !self.cache.contains_key(&key) {
            // sled does not recover from a full disk, so the cache grows until space is available.
            if self.cache.len() >= self.max_cached_pages && self.directory.check_writable(0).is_ok()
            {
                self.write_back_cache()?;
            }
            if let Some(stored) = self
                .db
                .as_ref()
                .map(|db| db.get(encode_page_key(key)))
                .transpose()?
                .flatten()
            {
                let entries = postcard::from_bytes(&stored).map_err(std::io::Error::other)?;
                self.cache.insert(
                    key,
                    IndexPage {
                        entries,
                        is_dirty: false,
                    },
                );
            }
        }
        Ok(self.cache.entry(key).or_default())
    }

    fn find_next_page_key(&self, key: SpoolId) -> sled::Result<Option<SpoolId>> {
        let cached = self
            .cache
            .range((Bound::Excluded(key), Bound::Unbounded))
            .next()
            .map(|(key, _)| *key);
        let stored = self
            .db
            .as_ref()
            .map(|db| db.get_gt(encode_page_key(key)))
            .transpose()?
            .flatten();
        Ok(cached
            .into_iter()
            .chain(stored.and_then(|(key, _)| decode_page_key(&key)))
            .min())
    }

    fn find_previous_page_key(&self, key: SpoolId) -> sled::Result<Option<SpoolId>> {
        let cached = self.cache.range(..key).next_back().map(|(key, _)| *key);
        let stored = match &self.db {
            Some(db) => db.get_lt(encode_page_key(key))?,
            None => None,
        };
        Ok(cached.max(stored.and_then(|(key, _)| decode_page_key(&key))))
    }

    fn write_back_cache(&mut self) -> sled::Result<()> {
        for (key, page) in std::mem::take(&mut self.cache)
            .into_iter()
            .filter(|(_, page)| page.is_dirty)
        {
            if !page.entries.is_empty() {
                let entries = postcard::to_vec(&page.entries).map_err(std::io::Error::other)?;
                self.get_or_open_database()?
                    .insert(encode_page_key(key), entries)?;
            } else if let Some(db) = &self.db {
                db.remove(encode_page_key(key))?;
            }
        }
        Ok(())
    }

    fn get_or_open_database(&mut self) -> sled::Result<&sled::Db> {
        let db = if let Some(db) = self.db.take() {
            db
        } else {
            directory::create_private_directory(&self.directory.get_index_path())?;
            // Background flushes are disabled: the files are needed only after a clean
            // shutdown.
            let config = sled::Config::new()
                .cache_capacity(4 << 20)
                .flush_every_ms(None);
            config.path(self.directory.get_index_path()).open()?
        };
        Ok(self.db.insert(db))
    }
}

fn compute_page_key(id: SpoolId) -> SpoolId {
    SpoolId {
        index: id.index - id.index % PAGE_SIZE,
        ..id
    }
}

fn encode_page_key(key: SpoolId) -> [u8; 16] {
    (u128::from(key.flow) << 32 | u128::from(key.index)).to_be_bytes()
}

fn decode_page_key(key: &[u8]) -> Option<SpoolId> {
    let number = u128::from_be_bytes(key.try_into().ok()?);
    Some(SpoolId {
        flow: (number >> 32) as u64,
        index: number as u32,
    })
}
