//! State shared between callers and the writer thread, and the signalling between them.
//!
//! There are three locks. The catalog lock may be held during disk I/O, and is always acquired
//! first. The write queue and totals locks are never held during disk I/O, and are the only ones
//! needed to accept new mail.

use std::io::BufRead;
use std::mem;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tempfile::TempPath;
use tokio::sync::{oneshot, watch};

use crate::auxiliary_state::AuxiliaryState;
use crate::catalog::Catalog;
use crate::directory::SpoolDirectory;
use crate::error::{Result, SpoolError};
use crate::index::MessageIndex;
use crate::options::SpoolOptions;
use crate::record::{JournalRecord, SpoolId};
use crate::recovery;
use crate::totals::IndexTotals;

/// Group-commit delay: a record with no sync waiter is buffered for up to this long.
const GROUP_COMMIT_DELAY: Duration = Duration::from_millis(5);

/// Identifies a change, so that a caller can wait until it is synced. The default value always
/// counts as synced.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct LogSequenceNumber(u64);

/// A new message that is queued for the writer thread.
pub struct AddRequest {
    pub record: JournalRecord,
    /// The content to store in the frame. `content_len` is its length in bytes.
    pub content: Box<dyn BufRead + Send>,
    pub content_len: u64,
    pub body_path: Option<TempPath>,
    pub result_sender: oneshot::Sender<Result<()>>,
}

impl AddRequest {
    /// Sends `result` to the caller. Deletes the body file if `result` is an error.
    pub fn send_result(mut self, result: Result<()>) {
        if let Some(body_path) = &mut self.body_path {
            body_path.disable_cleanup(result.is_ok());
        }
        if self.result_sender.send(result).is_err() {
            tracing::debug!(
                "cannot send the result of storing a message: the receiver was dropped"
            );
        }
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
enum WriterState {
    #[default]
    Writing,
    Batching,
    Idle,
}

/// The records that await writing, and the state of the writer thread.
#[derive(Default)]
pub struct WriteQueue {
    pub auxiliary_state: AuxiliaryState,
    pub write_error: Option<String>,
    /// Start time of the write in progress.
    pub write_started_at: Option<Instant>,
    pub messages: Vec<AddRequest>,
    pub changes: Vec<JournalRecord>,
    pub last_lsn: LogSequenceNumber,
    pub is_flush_requested: bool,
    pub is_stopping: bool,
    writer_state: WriterState,
}

/// The state that `Spool` and its writer thread share.
pub struct SharedSpoolState {
    pub directory: Arc<SpoolDirectory>,
    pub options: SpoolOptions,
    catalog: Mutex<Catalog>,
    totals: Arc<Mutex<IndexTotals>>,
    write_queue: Mutex<WriteQueue>,
    writer_condvar: Condvar,
    /// Notifies blocked threads when `synced_lsn` advances. Async tasks subscribe to `synced_lsn`
    /// directly.
    sync_condvar: Condvar,
    synced_lsn: watch::Sender<LogSequenceNumber>,
}

impl SharedSpoolState {
    pub fn new(
        directory: Arc<SpoolDirectory>,
        catalog: Catalog,
        auxiliary_state: AuxiliaryState,
        options: SpoolOptions,
    ) -> SharedSpoolState {
        SharedSpoolState {
            directory,
            options,
            totals: catalog.totals.clone(),
            catalog: Mutex::new(catalog),
            write_queue: Mutex::new(WriteQueue {
                auxiliary_state,
                ..WriteQueue::default()
            }),
            writer_condvar: Condvar::new(),
            sync_condvar: Condvar::new(),
            synced_lsn: watch::Sender::default(),
        }
    }

    pub fn lock_catalog(&self) -> MutexGuard<'_, Catalog> {
        self.catalog.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn lock_totals(&self) -> MutexGuard<'_, IndexTotals> {
        self.totals.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn lock_write_queue(&self) -> MutexGuard<'_, WriteQueue> {
        self.write_queue
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs `operation` under the catalog lock. If the index has failed, wakes the writer to
    /// rebuild it.
    pub fn read_catalog<T>(&self, operation: impl FnOnce(&mut Catalog) -> Result<T>) -> Result<T> {
        let result = operation(&mut self.lock_catalog());
        if matches!(result, Err(SpoolError::IndexFailed)) {
            self.wake_writer(self.lock_write_queue());
        }
        result
    }

    /// Queues `message` for the writer. After `request_stop`, drops it without sending a result.
    pub fn enqueue_message(&self, message: AddRequest) {
        let mut write_queue = self.lock_write_queue();
        if !write_queue.is_stopping {
            write_queue.messages.push(message);
            self.wake_writer(write_queue);
        }
    }

    pub fn enqueue_message_change(
        &self,
        mut catalog: MutexGuard<Catalog>,
        record: JournalRecord,
    ) -> LogSequenceNumber {
        if let Err(error) = catalog.apply_record(&record) {
            tracing::debug!(%error, "cannot apply a change to the index; it becomes visible after the index is rebuilt");
        }
        self.enqueue_record(self.lock_write_queue(), record)
    }

    pub fn enqueue_record(
        &self,
        mut write_queue: MutexGuard<WriteQueue>,
        record: JournalRecord,
    ) -> LogSequenceNumber {
        write_queue.auxiliary_state.apply_record(&record);
        write_queue.changes.push(record);
        write_queue.last_lsn.0 += 1;
        if write_queue.writer_state == WriterState::Idle {
            write_queue.writer_state = WriterState::Batching;
            self.writer_condvar.notify_one();
        }
        write_queue.last_lsn
    }

    pub fn quarantine_message(&self, id: SpoolId) -> Result<()> {
        let Some(entry) = self.read_catalog(|catalog| catalog.index.get_entry(id))? else {
            return Ok(());
        };
        self.directory.check_not_moved()?;
        let location = entry.add_location;
        let segment = self.lock_catalog().segments.get(&location.segment).cloned();
        if let Some(segment) = segment {
            segment.quarantine_range(
                &self.directory,
                location.offset.into()..location.get_end_offset(),
            )?;
        }
        if entry.body_len > 0 {
            self.directory.quarantine_body(id)?;
        }
        tracing::error!(%id, "the message is corrupt on disk and cannot be sent");
        self.enqueue_message_change(self.lock_catalog(), JournalRecord::Remove { id });
        Ok(())
    }

    /// Rebuilds the index by replaying the journal. Only the writer thread calls it, so the journal
    /// cannot change concurrently.
    pub fn rebuild_index(&self) -> Result<()> {
        self.directory.check_not_moved()?;
        let mut catalog = self.lock_catalog();
        catalog.index = MessageIndex::new_failed(self.directory.clone());
        let mut rebuilt_catalog =
            recovery::replay_journal(&self.directory, catalog.segments.clone(), self.options)?
                .catalog;
        let unwritten_changes = self.lock_write_queue().changes.clone();
        for change in &unwritten_changes {
            rebuilt_catalog.apply_record(change)?;
        }
        catalog.replace_contents(rebuilt_catalog);
        Ok(())
    }

    pub async fn wait_for_sync(&self, lsn: LogSequenceNumber) {
        if *self.synced_lsn.borrow() < lsn {
            self.request_flush();
            // The watch sender lives as long as `self`, so `wait_for` cannot fail.
            let _ = self
                .synced_lsn
                .subscribe()
                .wait_for(|synced_lsn| *synced_lsn >= lsn)
                .await;
        }
    }

    pub fn request_flush(&self) {
        let write_queue = self.lock_write_queue();
        if !write_queue.changes.is_empty() {
            self.wake_writer(write_queue);
        }
    }

    pub fn request_stop(&self) {
        let mut write_queue = self.lock_write_queue();
        write_queue.is_stopping = true;
        self.wake_writer(write_queue);
    }

    pub fn publish_synced_lsn(&self, lsn: LogSequenceNumber) {
        self.synced_lsn.send_replace(lsn);
        // Holding the lock prevents a lost wakeup between a thread's check of `synced_lsn` and its
        // wait.
        let _write_queue = self.lock_write_queue();
        self.sync_condvar.notify_all();
    }

    pub fn block_until_synced(&self, timeout: Duration) -> bool {
        let write_queue = self.lock_write_queue();
        let lsn = write_queue.last_lsn;
        let is_pending = |_: &mut WriteQueue| *self.synced_lsn.borrow() < lsn;
        let wait_result = self
            .sync_condvar
            .wait_timeout_while(write_queue, timeout, is_pending);
        !wait_result
            .unwrap_or_else(PoisonError::into_inner)
            .1
            .timed_out()
    }

    /// Blocks the writer until a flush is requested, or until `GROUP_COMMIT_DELAY` expires with
    /// changes pending.
    pub fn wait_for_work(&self) {
        let mut write_queue = self.lock_write_queue();
        while !write_queue.is_flush_requested {
            write_queue.writer_state = WriterState::Batching;
            let batching_result = self.writer_condvar.wait_timeout_while(
                write_queue,
                GROUP_COMMIT_DELAY,
                |write_queue| !write_queue.is_flush_requested,
            );
            write_queue = batching_result.unwrap_or_else(PoisonError::into_inner).0;
            if write_queue.is_flush_requested || !write_queue.changes.is_empty() {
                break;
            }
            write_queue.writer_state = WriterState::Idle;
            let idle_result = self.writer_condvar.wait_while(write_queue, |write_queue| {
                write_queue.writer_state == WriterState::Idle
            });
            write_queue = idle_result.unwrap_or_else(PoisonError::into_inner);
        }
        write_queue.writer_state = WriterState::Writing;
    }

    fn wake_writer(&self, mut write_queue: MutexGuard<WriteQueue>) {
        write_queue.is_flush_requested = true;
        if mem::replace(&mut write_queue.writer_state, WriterState::Writing) != WriterState::Writing
        {
            drop(write_queue);
            self.writer_condvar.notify_one();
        }
    }
}
