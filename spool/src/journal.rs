//! The write side of the journal: selects the active segment and manages the disk reserve.

use std::io;
use std::sync::Arc;

use crate::appender::{JournalFrame, SegmentAppender};
use crate::directory::{self, FORMAT_VERSION};
use crate::error::Result;
use crate::record::FrameLocation;
use crate::reserve::DiskReserve;
use crate::segment::Segment;
use crate::shared::SharedSpoolState;

/// Write access to the journal. Owned by the writer thread.
pub struct Journal {
    pub shared: Arc<SharedSpoolState>,
    pub reserve: DiskReserve,
    /// Whether the last write failed.
    pub is_failing: bool,
    appender: Option<SegmentAppender>,
}

impl Journal {
    pub fn new(shared: Arc<SharedSpoolState>) -> Journal {
        let last_segment = shared.lock_catalog().segments.values().next_back().cloned();
        Journal {
            reserve: DiskReserve::new(shared.directory.clone()),
            shared,
            is_failing: false,
            appender: last_segment
                .filter(|last_segment| last_segment.get_format_version() == FORMAT_VERSION)
                .map(SegmentAppender::new),
        }
    }

    /// Writes `frames`, syncs, and returns their locations. After a failure, the next write starts
    /// a new segment.
    ///
    /// If the spool directory was moved or removed, writing continues to the open segment file so
    /// that the queued mail can still be sent.
    pub fn append_frames<'a>(
        &mut self,
        frames: impl Iterator<Item = JournalFrame<'a>>,
    ) -> Result<Vec<FrameLocation>> {
        let frames: Vec<_> = frames.collect();
        let is_at_original_path = self.shared.directory.check_not_moved().is_ok();
        if is_at_original_path {
            self.adjust_reserve(frames.iter().map(JournalFrame::estimate_size).sum());
        }
        self.is_failing = true;
        let mut appender = match self.appender.take() {
            Some(appender)
                if appender.segment.len() < self.shared.options.segment_size
                    || !is_at_original_path =>
            {
                appender
            }
            _ => self.create_segment()?,
        };
        let locations = appender.append_frames(frames.into_iter())?;
        let segment = &appender.segment;
        if is_at_original_path && !directory::is_same_file(&segment.file, &segment.path)? {
            let path = segment.path.display();
            return Err(io::Error::other(format!("{path} was removed or replaced")).into());
        }
        self.appender = Some(appender);
        self.is_failing = false;
        Ok(locations)
    }

    /// Makes the next write start a new segment.
    pub fn close_active_segment(&mut self) {
        self.appender = None;
    }

    pub fn adjust_reserve(&mut self, next_write_size: u64) {
        let result = if self.is_failing {
            self.reserve.release_increment()
        } else {
            let max_live_bytes = self.shared.lock_totals().live_bytes.values().copied().max();
            let auxiliary_bytes = self
                .shared
                .lock_write_queue()
                .auxiliary_state
                .estimate_journal_size();
            self.reserve.adjust_size(
                max_live_bytes.unwrap_or(0) + auxiliary_bytes,
                next_write_size,
            )
        };
        if let Err(error) = result {
            tracing::debug!(%error, "the disk reserve could not be adjusted");
        }
    }

    fn create_segment(&mut self) -> Result<SegmentAppender> {
        let directory = &self.shared.directory;
        directory.check_not_moved()?;
        let last_segment = self
            .shared
            .lock_catalog()
            .segments
            .values()
            .next_back()
            .cloned();
        let number = last_segment
            .as_ref()
            .map_or(1, |last_segment| last_segment.number + 1);
        let segment = Arc::new(Segment::create_file(directory, number)?);
        Arc::make_mut(&mut self.shared.lock_catalog().segments).insert(number, segment.clone());
        // Delete an empty predecessor, or a failing disk would accumulate one empty file per
        // attempt.
        if let Some(empty_segment) = last_segment.filter(|last_segment| last_segment.len() == 0) {
            Arc::make_mut(&mut self.shared.lock_catalog().segments).remove(&empty_segment.number);
            empty_segment.delete_file(directory)?;
        }
        directory::sync_path(&directory.get_journal_path(FORMAT_VERSION))?;
        Ok(SegmentAppender::new(segment))
    }
}
