//! Startup recovery and clean shutdown. The index is trusted only if the last shutdown wrote a
//! marker file and no file has changed since. Otherwise it is deleted and rebuilt from the journal.
//!
//! sled's `flush` is not durable across a power failure, so sled never holds the only copy of any
//! data.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::path::Path;
use std::sync::Arc;

use crate::auxiliary_state::AuxiliaryState;
use crate::catalog::Catalog;
use crate::directory::{self, FORMAT_VERSION, SpoolDirectory};
use crate::error::Result;
use crate::index::{IndexGeneration, MessageIndex};
use crate::migration_v1::FormatMigration;
use crate::options::SpoolOptions;
use crate::record::SpoolId;
use crate::scanner::{ScanItem, SegmentScanner};
use crate::segment::{Segment, SegmentMap};
use crate::totals::IndexTotals;

/// The spool state at startup, restored from the clean-shutdown marker or by replaying the journal.
pub struct RecoveredState {
    pub catalog: Catalog,
    pub auxiliary_state: AuxiliaryState,
    found_corruption: bool,
}

/// Restores the spool state, and deletes the clean-shutdown marker and any orphaned body files.
pub fn recover_state(
    directory: &Arc<SpoolDirectory>,
    migration: FormatMigration,
    options: SpoolOptions,
) -> Result<RecoveredState> {
    let segments = Arc::new(Segment::open_all_segments(directory, migration)?);
    let summary = read_clean_marker(directory, &segments);
    directory::ignore_not_found(fs::remove_file(directory.get_clean_marker_path()))?;
    directory::sync_path(&directory.path)?;
    let mut recovered = if let Some((totals, auxiliary_state, generation)) = summary
        && let Ok(index) = MessageIndex::open_existing_index(
            directory.clone(),
            generation,
            options.max_cached_pages,
        ) {
        RecoveredState {
            catalog: Catalog::new(segments, index, totals),
            auxiliary_state,
            found_corruption: false,
        }
    } else {
        match segments.values().next_back() {
            Some(last_segment) if last_segment.get_format_version() == FORMAT_VERSION => {
                tracing::warn!(
                    "the spool was not closed cleanly, or has changed since; reading its journal"
                );
            }
            Some(_) => tracing::info!("migrating the spool to format {FORMAT_VERSION}"),
            None => {}
        }
        replay_journal(directory, segments, options)?
    };
    delete_orphaned_bodies(directory, &mut recovered)?;
    Ok(recovered)
}

/// Rebuilds the index from `segments`. Quarantines corrupt ranges and truncates a torn tail.
pub fn replay_journal(
    directory: &Arc<SpoolDirectory>,
    segments: Arc<SegmentMap>,
    options: SpoolOptions,
) -> Result<RecoveredState> {
    directory::ignore_not_found(fs::remove_dir_all(directory.get_index_path()))?;
    let index = MessageIndex::new(directory.clone(), options.max_cached_pages);
    let mut catalog = Catalog::new(segments.clone(), index, IndexTotals::default());
    let mut auxiliary_state = AuxiliaryState::default();
    let mut found_corruption = false;
    let last_segment_number = segments.keys().next_back();
    for (number, segment) in segments.iter() {
        let is_last = Some(number) == last_segment_number;
        let mut scanner = if is_last {
            SegmentScanner::with_content_verification(segment.clone())
        } else {
            SegmentScanner::new(segment.clone())
        };
        while let Some(item) = scanner.read_next_item()? {
            let corrupt_range = match item {
                ScanItem::Frame(record, location) => {
                    catalog.apply_record(&record)?;
                    catalog.set_record_location(&record, location)?;
                    auxiliary_state.apply_record(&record);
                    auxiliary_state.set_record_location(record, location, options.max_outbox_bytes);
                    continue;
                }
                ScanItem::TornTail if is_last => break,
                ScanItem::TornTail => {
                    let start = scanner.position;
                    scanner.position = segment.len();
                    start..segment.len()
                }
                ScanItem::CorruptRange(range) => range,
            };
            found_corruption = true;
            if let Err(error) = segment.quarantine_range(directory, corrupt_range) {
                tracing::error!(%error, "cannot copy a corrupt journal range to the quarantine directory");
            }
        }
        if is_last {
            // Truncating also syncs the writes of a killed process, before later writes depend on
            // them.
            segment.truncate_file(scanner.position)?;
        }
    }
    Ok(RecoveredState {
        catalog,
        auxiliary_state,
        found_corruption,
    })
}

/// Deletes the temporary files, and the body files of removed messages, that remain after a crash.
fn delete_orphaned_bodies(
    directory: &SpoolDirectory,
    recovered: &mut RecoveredState,
) -> Result<()> {
    for path in directory::list_directory(&directory.get_bodies_path())? {
        let id = path
            .file_name()
            .and_then(|name| SpoolId::from_file_name(name.to_str()?));
        match id {
            Some(id) if recovered.catalog.index.get_entry(id)?.is_some() => {}
            // The corrupt range may have contained this message's frame.
            Some(id) if recovered.found_corruption => directory.quarantine_body(id)?,
            _ => fs::remove_file(path)?,
        }
    }
    Ok(())
}

/// Syncs the index, and writes the clean-shutdown marker that lets the next start skip journal
/// replay.
pub fn record_clean_shutdown(
    directory: &Arc<SpoolDirectory>,
    catalog: &mut Catalog,
    auxiliary_state: &AuxiliaryState,
) -> Result<()> {
    for segment in catalog.segments.values() {
        if segment.file.metadata()?.len() != segment.len() {
            segment.truncate_file(segment.len())?;
        }
    }
    // sled does not recover from a full disk. Without a marker, the next start replays the journal.
    if directory.check_writable(0).is_err() {
        return Ok(());
    }
    // Once sled is opened, its threads wake every second, so an empty spool avoids opening it.
    let mut generation = None;
    if catalog.lock_totals().counts.stored == 0 {
        catalog.index = MessageIndex::new_failed(directory.clone());
        directory::ignore_not_found(fs::remove_dir_all(directory.get_index_path()))?;
    } else {
        generation = Some(catalog.index.flush_and_close_database()?);
        visit_files(&directory.get_index_path(), &mut directory::sync_path)?;
        directory::sync_path(&directory.get_index_path())?;
    }
    let summary = (&*catalog.lock_totals(), auxiliary_state, generation);
    let summary = postcard::to_vec(&summary).map_err(io::Error::other)?;
    let mut marker =
        directory::build_private_file_options().open(directory.get_clean_marker_path())?;
    marker.write_all(&compute_fingerprint(
        directory,
        &catalog.segments,
        &summary,
    )?)?;
    marker.write_all(&summary)?;
    marker.sync_all()?;
    Ok(directory::sync_path(&directory.path)?)
}

fn read_clean_marker(
    directory: &SpoolDirectory,
    segments: &SegmentMap,
) -> Option<(IndexTotals, AuxiliaryState, Option<IndexGeneration>)> {
    let marker = fs::read(directory.get_clean_marker_path()).ok()?;
    let (expected, summary) = marker.split_first_chunk()?;
    (compute_fingerprint(directory, segments, summary).ok()? == *expected)
        .then(|| postcard::from_bytes(summary).ok())?
}

/// Returns a checksum of `summary`, the salts and lengths of `segments`, and all of sled's files,
/// because sled can return wrong results from corrupt files. It includes the crate version so that
/// the index layout can change between releases.
fn compute_fingerprint(
    directory: &SpoolDirectory,
    segments: &SegmentMap,
    summary: &[u8],
) -> io::Result<[u8; 4]> {
    let mut checksum = crc32fast::Hasher::new();
    checksum.update(env!("CARGO_PKG_VERSION").as_bytes());
    checksum.update(&FORMAT_VERSION.to_le_bytes());
    checksum.update(summary);
    for segment in segments.values() {
        checksum.update(&segment.salt.to_le_bytes());
        checksum.update(&segment.len().to_le_bytes());
    }
    if directory.get_index_path().exists() {
        visit_files(&directory.get_index_path(), &mut |path| {
            let mut file = BufReader::with_capacity(256 << 10, File::open(path)?);
            while let bytes @ [_, ..] = file.fill_buf()? {
                checksum.update(bytes);
                let len = bytes.len();
                file.consume(len);
            }
            Ok(())
        })?;
    }
    Ok(checksum.finalize().to_le_bytes())
}

fn visit_files(path: &Path, visit: &mut dyn FnMut(&Path) -> io::Result<()>) -> io::Result<()> {
    if !path.is_dir() {
        return visit(path);
    }
    let mut paths = directory::list_directory(path)?;
    paths.sort();
    paths.iter().try_for_each(|path| visit_files(path, visit))
}
