//! Durable storage for messages and their state, independent of SMTP and rate limits.
//!
//! The journal is the source of truth. sled holds an index into it, which is rebuilt after an
//! unclean shutdown.
//!
//! - Once [`Spool::add_message`] returns `Ok`, the message survives a power failure.
//! - Other changes are visible immediately and reach the disk in order, within milliseconds.
//!   [`Spool::wait_for_sync`] waits for one. A failed write is retried, never dropped.
//! - Adding messages, reading totals, and accessing metadata or the outbox never block on the disk
//!   or the index. Other operations may.
//! - Data that fails its checksum is copied to `damaged/` and logged. Other data stays available.

mod appender;
mod auxiliary_state;
mod catalog;
mod compaction;
mod content_reader;
mod directory;
mod envelope_reader;
mod error;
mod index;
mod journal;
mod message_buffer;
mod migration_v1;
mod options;
mod record;
mod recovery;
mod reserve;
mod scanner;
mod segment;
mod shared;
mod totals;
mod writer;

use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use tokio::sync::oneshot;

pub use content_reader::ContentReader;
pub use directory::MIN_FREE_BYTES;
pub use envelope_reader::SpoolMessage;
pub use error::{Result, SpoolError};
pub use message_buffer::MessageBuffer;
pub use migration_v1::FormatMigration;
pub use options::{DEFAULT_MAX_OUTBOX_BYTES, SpoolOptions};
pub use record::{IndexStatus, SpoolId};
pub use shared::LogSequenceNumber;
pub use totals::{FlowTotals, MessageCounts};

use directory::SpoolDirectory;
use journal::Journal;
use record::JournalRecord;
use shared::{AddRequest, SharedSpoolState};

/// An open spool and its journal writer thread. Dropping it closes the journal.
pub struct Spool {
    shared: Arc<SharedSpoolState>,
    writer: Mutex<Option<JoinHandle<Result<()>>>>,
}

impl Spool {
    /// Opens or creates the spool at `path`, and runs crash recovery if necessary. `migration`
    /// converts format 1 payloads.
    pub fn open_directory(path: &Path, migration: FormatMigration) -> Result<Spool> {
        Spool::open_with_options(path, migration, SpoolOptions::default())
    }

    /// Like [`Spool::open_directory`], with the sizes in `options`.
    pub fn open_with_options(
        path: &Path,
        migration: FormatMigration,
        options: SpoolOptions,
    ) -> Result<Spool> {
        let directory = Arc::new(SpoolDirectory::open_with_lock(path)?);
        let mut recovered = recovery::recover_state(&directory, migration, options)?;
        recovered.auxiliary_state.dropped_event_count = 0;
        let shared = Arc::new(SharedSpoolState::new(
            directory,
            recovered.catalog,
            recovered.auxiliary_state,
            options,
        ));
        let writer = writer::spawn_writer_thread(Journal::new(shared.clone()))?;
        Ok(Spool {
            shared,
            writer: Mutex::new(Some(writer)),
        })
    }

    /// Writes the pending changes and records a clean shutdown. Later changes are not stored.
    pub fn close_journal(&self) -> Result<()> {
        self.shared.request_stop();
        let writer = self
            .writer
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .take();
        match writer.map(JoinHandle::join) {
            Some(Err(_)) => Err(io::Error::other("the journal writer panicked").into()),
            Some(Ok(result)) => result,
            None => Ok(()),
        }
    }

    /// Returns an empty buffer for a message's content. Its memory use is bounded for any message
    /// size.
    pub fn create_message_buffer(&self) -> MessageBuffer {
        MessageBuffer::new(self.shared.directory.clone())
    }

    /// Stores a message, and returns once it is synced. `envelope` is opaque bytes that the caller
    /// encodes.
    pub async fn add_message(
        &self,
        id: SpoolId,
        status: IndexStatus,
        envelope: Vec<u8>,
        message_buffer: MessageBuffer,
    ) -> Result<()> {
        let (message_buffer, body) = if message_buffer.is_large() {
            let persist_task =
                tokio::task::spawn_blocking(move || message_buffer.persist_body_file(id));
            let (prefix_buffer, body, path) = persist_task.await.map_err(io::Error::other)??;
            (prefix_buffer, Some((body, path)))
        } else {
            self.shared
                .directory
                .check_free_space(message_buffer.get_size())?;
            (message_buffer, None)
        };
        let (body, body_path) = body.unzip();
        let (result_sender, result_receiver) = oneshot::channel();
        self.shared.enqueue_message(AddRequest {
            record: JournalRecord::Add {
                id,
                status,
                envelope,
                body,
            },
            content_len: message_buffer.get_size(),
            content: message_buffer.into_reader()?,
            body_path,
            result_sender,
        });
        let closed_error = |_| Err(io::Error::other("the spool is closed").into());
        result_receiver.await.unwrap_or_else(closed_error)
    }

    /// Sets the `status` of message `id`, and appends `amendment` to its envelope. If accumulated
    /// amendments would slow loading, replaces the envelope with the result of
    /// `encode_full_envelope` instead.
    ///
    /// A reader may see the latest amendments twice, in order, so they must be idempotent.
    pub fn amend_message(
        &self,
        id: SpoolId,
        status: IndexStatus,
        amendment: Vec<u8>,
        encode_full_envelope: impl FnOnce() -> Vec<u8>,
    ) -> LogSequenceNumber {
        let mut catalog = self.shared.lock_catalog();
        let is_amendment = matches!(catalog.should_rewrite_envelope(id), Ok(false));
        let record = JournalRecord::Update {
            id,
            status,
            envelope: if is_amendment {
                amendment
            } else {
                encode_full_envelope()
            },
            is_amendment,
        };
        self.shared.enqueue_message_change(catalog, record)
    }

    /// Removes message `id`, and returns the sequence number of the change.
    pub fn remove_message(&self, id: SpoolId) -> LogSequenceNumber {
        let catalog = self.shared.lock_catalog();
        self.shared
            .enqueue_message_change(catalog, JournalRecord::Remove { id })
    }

    /// Stores a small `value` that belongs to no message, such as a usage record, under `key`.
    /// `None` removes the key.
    pub fn set_metadata(&self, key: String, value: Option<Vec<u8>>) -> LogSequenceNumber {
        let write_queue = self.shared.lock_write_queue();
        if write_queue.auxiliary_state.get_metadata(&key) == value.as_deref() {
            return write_queue.last_lsn;
        }
        self.shared
            .enqueue_record(write_queue, JournalRecord::SetMetadata { key, value })
    }

    pub fn get_metadata(&self, key: &str) -> Option<Vec<u8>> {
        self.shared
            .lock_write_queue()
            .auxiliary_state
            .get_metadata(key)
            .map(Vec::from)
    }

    /// Returns the metadata entries whose keys start with `prefix`.
    pub fn list_metadata(&self, prefix: &str) -> Vec<(String, Vec<u8>)> {
        self.shared
            .lock_write_queue()
            .auxiliary_state
            .list_metadata(prefix)
    }

    /// Appends `bytes` to the outbox, and returns the event's sequence number. Sequence numbers are
    /// consecutive. The event is synced no later than any subsequent change.
    pub fn append_outbox_event(&self, bytes: Vec<u8>) -> u64 {
        let write_queue = self.shared.lock_write_queue();
        let sequence = write_queue.auxiliary_state.last_sequence + 1;
        self.shared.enqueue_record(
            write_queue,
            JournalRecord::AppendOutboxEvent { sequence, bytes },
        );
        sequence
    }

    /// Returns up to `max_count` events that follow `after_sequence`, oldest first. An event is
    /// visible only after it is synced, so a reader never sees a sequence number reused. A gap in
    /// the sequence means that events were dropped.
    pub fn read_outbox_events(&self, after_sequence: u64, max_count: usize) -> Vec<(u64, Vec<u8>)> {
        self.shared
            .lock_write_queue()
            .auxiliary_state
            .read_outbox_events(after_sequence, max_count)
    }

    /// Returns the sequence number of the latest outbox event, which may not be synced yet.
    pub fn get_last_outbox_sequence(&self) -> u64 {
        self.shared.lock_write_queue().auxiliary_state.last_sequence
    }

    /// Deletes the outbox events up to and including `last_sequence`. Later events get higher
    /// sequence numbers.
    pub fn acknowledge_outbox_events(&self, last_sequence: u64) {
        let write_queue = self.shared.lock_write_queue();
        self.shared.enqueue_record(
            write_queue,
            JournalRecord::AcknowledgeOutboxEvents { last_sequence },
        );
    }

    /// Returns the highest acknowledged outbox sequence number.
    pub fn get_acknowledged_outbox_sequence(&self) -> u64 {
        self.shared
            .lock_write_queue()
            .auxiliary_state
            .acknowledged_sequence
    }

    /// Returns the number of events dropped from a full outbox since the spool was opened.
    pub fn get_dropped_event_count(&self) -> u64 {
        self.shared
            .lock_write_queue()
            .auxiliary_state
            .dropped_event_count
    }

    /// Waits until the change `lsn` and all earlier changes are synced.
    pub async fn wait_for_sync(&self, lsn: LogSequenceNumber) {
        self.shared.wait_for_sync(lsn).await;
    }

    /// Blocks until all changes and outbox events so far are synced. Returns `false` if `timeout`
    /// expires first.
    pub fn block_until_synced(&self, timeout: Duration) -> bool {
        self.shared.block_until_synced(timeout)
    }

    /// Starts writing without the group-commit delay, for a caller that will soon call
    /// [`Spool::wait_for_sync`].
    pub fn request_flush(&self) {
        self.shared.request_flush();
    }

    /// Returns the id and status of the first message whose id is at least `start_id`.
    pub fn find_next_message(&self, start_id: SpoolId) -> Result<Option<(SpoolId, IndexStatus)>> {
        let mut entries = self
            .shared
            .read_catalog(|catalog| catalog.index.list_entries_from(start_id, 1))?;
        Ok(entries.pop().map(|(id, entry)| (id, entry.status)))
    }

    /// Returns the highest stored id in `flow`.
    pub fn find_last_id_in_flow(&self, flow: u64) -> Result<Option<SpoolId>> {
        self.shared
            .read_catalog(|catalog| catalog.index.find_last_id_in_flow(flow))
    }

    /// Loads message `id` without its content. Quarantines the message if its envelope is corrupt.
    pub fn load_message(&self, id: SpoolId) -> Result<Option<SpoolMessage>> {
        let envelope_reader = self.shared.read_catalog(|catalog| {
            let entry = catalog.index.get_entry(id)?;
            Ok(entry.map(|entry| catalog.create_envelope_reader(vec![(id, entry)])))
        })?;
        let Some(envelope_reader) = envelope_reader else {
            return Ok(None);
        };
        let message = envelope_reader.read_messages()?.pop();
        self.quarantine_if_corrupt(id, message.ok_or(SpoolError::Corrupt))
            .map(Some)
    }

    /// Calls `visit` in id order for each message from `start_id` whose status matches `filter`,
    /// until `visit` returns `false`. Skips corrupt messages, and holds no lock while reading or
    /// visiting.
    pub fn scan_messages(
        &self,
        start_id: SpoolId,
        filter: impl Fn(IndexStatus) -> bool,
        mut visit: impl FnMut(SpoolMessage) -> Result<bool>,
    ) -> Result<()> {
        let max_count = self.shared.options.max_scan_page_messages.get();
        let prepare_page = |start_id| {
            self.shared
                .read_catalog(|catalog| catalog.prepare_scan_page(start_id, max_count, &filter))
        };
        let mut visit_all = |messages: Vec<SpoolMessage>| {
            let mut results = messages.into_iter().map(&mut visit);
            results
                .find(|result| !matches!(result, Ok(true)))
                .unwrap_or(Ok(true))
        };
        let (first_page_reader, mut next_start_id) = prepare_page(start_id)?;
        let mut messages = first_page_reader.read_messages()?;
        while let Some(start_id) = next_start_id {
            let envelope_reader;
            (envelope_reader, next_start_id) = prepare_page(start_id)?;
            let (should_continue, next_messages) =
                envelope_reader.read_messages_concurrently(|| visit_all(messages))?;
            if !should_continue? {
                return Ok(());
            }
            messages = next_messages;
        }
        visit_all(messages).map(drop)
    }

    /// Opens the content of message `id`. Quarantines the message if its body file is missing.
    pub fn open_content(&self, id: SpoolId) -> Result<Option<ContentReader>> {
        let directory = &self.shared.directory;
        let content = self
            .shared
            .read_catalog(|catalog| catalog.open_content(id, directory));
        self.quarantine_if_corrupt(id, content)
    }

    /// Moves message `id` to `damaged/`. Call it when its [`ContentReader`] reports a checksum
    /// failure.
    pub fn quarantine_message(&self, id: SpoolId) -> Result<()> {
        self.shared.quarantine_message(id)
    }

    fn quarantine_if_corrupt<T>(&self, id: SpoolId, read_result: Result<T>) -> Result<T> {
        if matches!(read_result, Err(SpoolError::Corrupt)) {
            self.quarantine_message(id)?;
        }
        read_result
    }

    pub fn get_message_counts(&self) -> MessageCounts {
        self.shared.lock_totals().counts
    }

    pub fn get_flow_totals(&self, flow: u64) -> FlowTotals {
        let flow_totals = self.shared.lock_totals().flows.get(&flow).copied();
        flow_totals.unwrap_or_default()
    }

    /// Returns the flows with queued or scheduled messages, oldest first.
    pub fn list_flows(&self) -> Vec<(u64, FlowTotals)> {
        let totals = self.shared.lock_totals();
        let flows = totals.flows.iter();
        flows
            .map(|(&flow, &flow_totals)| (flow, flow_totals))
            .collect()
    }

    pub fn count_flows(&self) -> usize {
        self.shared.lock_totals().flows.len()
    }

    /// Returns the highest flow id that was stored. After an index rebuild, only the records still
    /// in the journal count.
    pub fn get_last_flow_id(&self) -> u64 {
        self.shared.lock_totals().last_flow_id
    }

    /// Returns the free space on the spool's file system, in bytes.
    pub fn get_free_space(&self) -> io::Result<u64> {
        self.shared.directory.get_free_space()
    }

    /// Returns the number of files in `damaged/`.
    pub fn count_quarantined_files(&self) -> usize {
        self.shared
            .directory
            .get_quarantine_path()
            .read_dir()
            .map_or(0, Iterator::count)
    }

    /// Returns the elapsed time of the journal write in progress, or zero if there is none.
    pub fn get_write_stall_duration(&self) -> Duration {
        self.shared
            .lock_write_queue()
            .write_started_at
            .map_or(Duration::ZERO, |started_at| started_at.elapsed())
    }

    /// Returns the error that currently prevents storing new mail, if any.
    pub fn get_write_error(&self) -> Option<String> {
        let directory_error = self.shared.directory.check_writable(0).err();
        directory_error
            .map(|error| error.to_string())
            .or_else(|| self.shared.lock_write_queue().write_error.clone())
    }
}

impl Drop for Spool {
    fn drop(&mut self) {
        if let Err(error) = self.close_journal() {
            tracing::warn!(%error, "the spool did not close cleanly, and will be recovered at the next start");
        }
    }
}

#[cfg(test)]
mod tests;
