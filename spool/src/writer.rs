//! Group commit: one thread takes all pending records, writes them, and syncs once.
//!
//! When a write fails, the new messages in the group are rejected, and all other changes stay in
//! the write queue to be retried in a new segment.

use std::fs::{self, File};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{io, mem};

use crate::appender::JournalFrame;
use crate::compaction::Compactor;
use crate::error::{Result, SpoolError};
use crate::journal::Journal;
use crate::record::{FrameLocation, JournalRecord, SpoolId};
use crate::shared::{AddRequest, SharedSpoolState};
use crate::{directory, recovery};

const WRITE_RETRY_DELAY: Duration = Duration::from_millis(250);

pub fn spawn_writer_thread(journal: Journal) -> io::Result<JoinHandle<Result<()>>> {
    thread::Builder::new()
        .name("journal".into())
        .spawn(|| run_writer_loop(journal))
}

fn run_writer_loop(mut journal: Journal) -> Result<()> {
    let shared = journal.shared.clone();
    let mut compactor = Compactor::default();
    loop {
        let is_stopping = shared.lock_write_queue().is_stopping;
        let commit_result = commit_pending_records(&mut journal);
        if is_stopping {
            return commit_result.and_then(|()| shut_down_writer(&shared));
        }
        let has_more = commit_result
            .and_then(|()| recover_from_errors(&journal))
            .and_then(|()| compactor.run_step(&mut journal, commit_pending_records));
        match has_more {
            Ok(true) => {}
            Ok(false) => shared.wait_for_work(),
            Err(error) => {
                if shared
                    .lock_write_queue()
                    .write_error
                    .replace(error.to_string())
                    .is_none()
                {
                    tracing::error!(%error, "the spool cannot be written; retrying");
                }
                thread::sleep(WRITE_RETRY_DELAY);
                // Only a successful write clears `write_error`, and clients may have stopped
                // submitting, so queue a no-op record.
                let write_queue = shared.lock_write_queue();
                if write_queue.changes.is_empty() {
                    shared.enqueue_record(write_queue, JournalRecord::NoOp);
                }
            }
        }
    }
}

fn shut_down_writer(shared: &SharedSpoolState) -> Result<()> {
    let mut catalog = shared.lock_catalog();
    let write_queue = shared.lock_write_queue();
    // A change queued after the last group is in the catalog but not in the journal, so the
    // shutdown is not clean.
    if write_queue.changes.is_empty() {
        recovery::record_clean_shutdown(
            &shared.directory,
            &mut catalog,
            &write_queue.auxiliary_state,
        )?;
    }
    Ok(())
}

fn commit_pending_records(journal: &mut Journal) -> Result<()> {
    let shared = journal.shared.clone();
    let mut write_queue = shared.lock_write_queue();
    let mut messages = mem::take(&mut write_queue.messages);
    let changes = mem::take(&mut write_queue.changes);
    let lsn = write_queue.last_lsn;
    write_queue.is_flush_requested = write_queue.is_stopping;
    if messages.is_empty() && changes.is_empty() {
        return Ok(());
    }
    write_queue.write_started_at = Some(Instant::now());
    drop(write_queue);

    if !messages.is_empty()
        && let Err(error) = shared.directory.check_not_moved()
    {
        send_results(mem::take(&mut messages), Some(&error));
    }
    let message_frames = messages.iter_mut().map(|message_frames| JournalFrame {
        record: &message_frames.record,
        content: Some((&mut message_frames.content, message_frames.content_len)),
    });
    let write_result = journal.append_frames(
        changes
            .iter()
            .map(JournalFrame::from_record)
            .chain(message_frames),
    );
    shared.lock_write_queue().write_started_at = None;
    let locations = match write_result {
        Ok(locations) => locations,
        Err(error) => {
            shared.lock_write_queue().changes.splice(..0, changes);
            send_results(messages, Some(&error));
            return Err(error);
        }
    };
    // A new message is durable only if the next start finds it, and the directory may have been
    // moved during the write.
    let moved_error = shared.directory.check_not_moved().err();
    let accepted_messages = if moved_error.is_none() {
        &messages[..]
    } else {
        &[]
    };
    let removed_ids = set_record_locations(&shared, changes, accepted_messages, &locations);
    shared.publish_synced_lsn(lsn);
    send_results(messages, moved_error.as_ref());
    if moved_error.is_none() {
        delete_bodies(&shared, removed_ids);
    }
    Ok(())
}

/// Stores the `locations` of the written `changes` and `messages`. Returns the ids of the removed
/// messages that have a body file.
fn set_record_locations(
    shared: &SharedSpoolState,
    changes: Vec<JournalRecord>,
    messages: &[AddRequest],
    locations: &[FrameLocation],
) -> Vec<SpoolId> {
    let records = changes
        .iter()
        .chain(messages.iter().map(|request| &request.record));
    let mut catalog = shared.lock_catalog();
    // An error marks the index as failed, and the rebuild replays these records from the journal.
    let removed_ids = records
        .zip(locations)
        .filter_map(|(record, &location)| {
            catalog.set_record_location(record, location).ok().flatten()
        })
        .collect();
    drop(catalog);
    let mut write_queue = shared.lock_write_queue();
    for (record, &location) in changes.into_iter().zip(locations) {
        write_queue.auxiliary_state.set_record_location(
            record,
            location,
            shared.options.max_outbox_bytes,
        );
    }
    removed_ids
}

fn send_results(messages: Vec<AddRequest>, error: Option<&SpoolError>) {
    for message in messages {
        let result = match error {
            None => Ok(()),
            Some(SpoolError::DirectoryMoved(path)) => Err(SpoolError::DirectoryMoved(path.clone())),
            Some(SpoolError::Io(error)) => {
                Err(io::Error::new(error.kind(), error.to_string()).into())
            }
            Some(error) => Err(io::Error::other(error.to_string()).into()),
        };
        message.send_result(result);
    }
}

fn delete_bodies(shared: &SharedSpoolState, removed_ids: Vec<SpoolId>) {
    for id in removed_ids {
        let path = shared.directory.get_body_path(id);
        let delete_result = File::open(&path).and_then(|file| {
            fs::remove_file(path)?;
            directory::close_file_in_background(file);
            Ok(())
        });
        if let Err(error) = directory::ignore_not_found(delete_result) {
            tracing::warn!(%id, %error, "cannot delete the body file; it will be deleted at the next start");
        }
    }
}

fn recover_from_errors(journal: &Journal) -> Result<()> {
    let shared = &journal.shared;
    if shared.lock_catalog().index.has_failed() {
        shared.rebuild_index()?;
    }
    if !journal.is_failing && shared.lock_write_queue().write_error.take().is_some() {
        tracing::info!("the spool can be written again");
    }
    Ok(())
}
