//! Disk space preallocated in a file, for use when another process fills the disk.
//!
//! The reserve is large enough to keep recording deliveries and to compact one segment. It is
//! released incrementally, so that the process that filled the disk cannot consume all of it.

use std::fs;
use std::io;
use std::sync::Arc;

use rustix::fs::{FallocateFlags, fallocate};

use crate::directory::{self, SpoolDirectory};

/// The file is resized in multiples of this many bytes, and leaves at least this many bytes free.
const RESIZE_INCREMENT: u64 = 4 << 20;
/// Bytes reserved for delivery records, in addition to the space for compaction.
const RECORD_RESERVE_BYTES: u64 = 8 << 20;

/// The reserve file and its current size in bytes.
pub struct DiskReserve {
    directory: Arc<SpoolDirectory>,
    pub size: u64,
    /// Whether the disk lacks space for the full reserve.
    pub is_below_target: bool,
    can_grow: bool,
}

impl DiskReserve {
    pub fn new(directory: Arc<SpoolDirectory>) -> DiskReserve {
        DiskReserve {
            size: fs::metadata(directory.get_reserve_path()).map_or(0, |metadata| metadata.len()),
            directory,
            is_below_target: false,
            can_grow: true,
        }
    }

    /// Resizes the reserve so that compaction can copy `live_bytes`, limited by the free space that
    /// remains after writing `next_write_size` bytes.
    pub fn adjust_size(&mut self, live_bytes: u64, next_write_size: u64) -> io::Result<()> {
        // A copy can be larger than the original, because it includes later updates.
        let target_size = RECORD_RESERVE_BYTES
            + (live_bytes + live_bytes / 4) / RESIZE_INCREMENT * RESIZE_INCREMENT;
        let available_size = (self.size + self.directory.get_free_space()?)
            .saturating_sub(RESIZE_INCREMENT + next_write_size);
        self.is_below_target = available_size < target_size;
        self.resize_file(target_size.min(available_size / RESIZE_INCREMENT * RESIZE_INCREMENT))
    }

    /// Releases `RESIZE_INCREMENT` bytes after a failed write, whose cause may be a disk quota that
    /// the free space does not reflect.
    pub fn release_increment(&mut self) -> io::Result<()> {
        self.resize_file(self.size.saturating_sub(RESIZE_INCREMENT))
    }

    fn resize_file(&mut self, size: u64) -> io::Result<()> {
        if size == self.size || size > self.size && !self.can_grow {
            return Ok(());
        }
        let file = directory::build_private_file_options()
            .truncate(false)
            .open(self.directory.get_reserve_path())?;
        if size > self.size {
            let allocation_result = fallocate(&file, FallocateFlags::empty(), 0, size);
            self.can_grow = allocation_result != Err(rustix::io::Errno::OPNOTSUPP);
            allocation_result?;
        } else {
            file.set_len(size)?;
            if self.is_below_target {
                // ext4 reuses freed blocks only after a sync.
                file.sync_all()?;
            }
        }
        self.size = size;
        Ok(())
    }
}
