//! A segment: one file of the journal.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::buffer::spare_capacity;

use crate::directory::{self, FORMAT_VERSION, SpoolDirectory};
use crate::migration_v1::FormatMigration;
use crate::record::{FrameLocation, JournalRecord};

/// Size of one bulk read or write, in bytes.
pub const IO_CHUNK_SIZE: usize = 256 << 10;

pub type SegmentMap = BTreeMap<u32, Arc<Segment>>;

/// An open segment file.
pub struct Segment {
    pub number: u32,
    pub salt: u32,
    pub file: File,
    pub path: PathBuf,
    /// `Some` if the segment has format 1.
    migration: Option<FormatMigration>,
    len: AtomicU64,
}

impl Segment {
    pub fn open_all_segments(
        directory: &SpoolDirectory,
        migration: FormatMigration,
    ) -> io::Result<SegmentMap> {
        let mut segments = SegmentMap::new();
        for (format_version, migration) in [(1, Some(migration)), (FORMAT_VERSION, None)] {
            for path in directory::list_directory(&directory.get_journal_path(format_version))? {
                let Some((number, salt)) = parse_file_name(&path) else {
                    continue;
                };
                let file = File::options().read(true).write(true).open(&path)?;
                let segment = Segment {
                    number,
                    salt,
                    len: file.metadata()?.len().into(),
                    file,
                    path: path.clone(),
                    migration,
                };
                if let Some(duplicate) = segments.insert(number, Arc::new(segment)) {
                    return Err(io::Error::other(format!(
                        "{} and {} come from different spools; move one of them out of the spool directory",
                        duplicate.path.display(),
                        path.display()
                    )));
                }
            }
        }
        Ok(segments)
    }

    /// Creates segment `number`. The file is durable once the journal directory is synced.
    pub fn create_file(directory: &SpoolDirectory, number: u32) -> io::Result<Segment> {
        let salt = fastrand::u32(..);
        let name = format!("{number:010}-{salt:08x}.log");
        let path = directory.get_journal_path(FORMAT_VERSION).join(name);
        Ok(Segment {
            number,
            salt,
            file: directory::build_private_file_options().open(&path)?,
            path,
            migration: None,
            len: 0.into(),
        })
    }

    /// Unlinks the file. Open handles remain readable.
    pub fn delete_file(&self, directory: &SpoolDirectory) -> io::Result<()> {
        directory::ignore_not_found(fs::remove_file(&self.path))?;
        let journal_path = directory.get_journal_path(self.get_format_version());
        directory::ignore_not_found(directory::sync_path(&journal_path))?;
        if self.get_format_version() != FORMAT_VERSION
            && directory::list_directory(&journal_path)?.is_empty()
        {
            directory::ignore_not_found(fs::remove_dir(journal_path))?;
        }
        Ok(())
    }

    /// Returns a hasher seeded with the salt and the offset in `location`, so that another
    /// message's content and checksum fail verification. The seed is zero for format 1 and for
    /// empty content.
    pub fn create_content_hasher(&self, location: FrameLocation) -> crc32fast::Hasher {
        let is_seeded = self.get_format_version() != 1 && location.content_len > 0;
        crc32fast::Hasher::new_with_initial(if is_seeded {
            self.salt ^ location.offset
        } else {
            0
        })
    }

    pub fn get_format_version(&self) -> u32 {
        if self.migration.is_some() {
            1
        } else {
            FORMAT_VERSION
        }
    }

    /// Returns the end offset of the last frame.
    pub fn len(&self) -> u64 {
        self.len.load(Ordering::Relaxed)
    }

    pub fn set_len(&self, len: u64) {
        self.len.store(len, Ordering::Relaxed);
    }

    /// Truncates the file to `len` bytes, and syncs it.
    pub fn truncate_file(&self, len: u64) -> io::Result<()> {
        self.set_len(len);
        self.file.set_len(len)?;
        self.file.sync_data()
    }

    pub fn read_at(&self, offset: u64, len: usize, buffer: &mut Vec<u8>) -> io::Result<()> {
        read_file_range(&self.file, offset, len, buffer)
    }

    /// Decodes the record of the frame at the start of `head`. Returns `None` if it is incomplete
    /// or corrupt.
    pub fn decode_record(&self, location: FrameLocation, head: &[u8]) -> Option<JournalRecord> {
        let bytes = location.extract_record(self.salt, head)?;
        match &self.migration {
            Some(migration) => migration.decode_record(bytes),
            None => JournalRecord::from_bytes(bytes),
        }
    }

    pub fn read_record(&self, location: FrameLocation) -> io::Result<Option<JournalRecord>> {
        let mut head = Vec::new();
        self.read_at(location.offset.into(), location.get_head_len(), &mut head)?;
        Ok(self.decode_record(location, &head))
    }

    /// Copies the corrupt bytes in `range` to a file in `damaged/`, for an operator to inspect.
    pub fn quarantine_range(
        &self,
        directory: &SpoolDirectory,
        range: Range<u64>,
    ) -> io::Result<()> {
        let path = directory
            .get_quarantine_path()
            .join(format!("{:010}-{}", self.number, range.start));
        tracing::error!(file = %path.display(), "quarantining a corrupt range of the spool's journal");
        directory::create_private_directory(&directory.get_quarantine_path())?;
        let mut quarantine_file = directory::build_private_file_options().open(path)?;
        for offset in range.clone().step_by(IO_CHUNK_SIZE) {
            let mut chunk = Vec::new();
            let len = (range.end - offset).min(IO_CHUNK_SIZE as u64);
            self.read_at(offset, len as usize, &mut chunk)?;
            quarantine_file.write_all(&chunk)?;
        }
        quarantine_file.sync_all()?;
        directory::sync_path(&directory.get_quarantine_path())
    }
}

fn parse_file_name(path: &Path) -> Option<(u32, u32)> {
    let name = path.file_name()?.to_str()?;
    let (number, salt) = name.strip_suffix(".log")?.split_once('-')?;
    Some((number.parse().ok()?, u32::from_str_radix(salt, 16).ok()?))
}

/// Appends `len` bytes of `file` at `offset` to `buffer`, or fewer if the file ends first. Does not
/// zero the memory first.
pub fn read_file_range(
    file: &File,
    offset: u64,
    len: usize,
    buffer: &mut Vec<u8>,
) -> io::Result<()> {
    let start = buffer.len();
    buffer.reserve_exact(len);
    while buffer.len() < start + len {
        let position = offset + (buffer.len() - start) as u64;
        if rustix::io::pread(file, spare_capacity(buffer), position)? == 0 {
            break;
        }
    }
    buffer.truncate(start + len);
    Ok(())
}
