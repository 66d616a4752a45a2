//! The spool directory: its layout, its lock and its free space.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::thread;

use crate::error::{Result, SpoolError};
use crate::record::SpoolId;

/// Minimum free disk space in bytes. Below it, new mail is rejected so that deliveries can still be
/// recorded.
pub const MIN_FREE_BYTES: u64 = 64 << 20;

/// The spool format version. It is stored in the journal directory's name, where file corruption
/// cannot change it.
pub const FORMAT_VERSION: u32 = 2;
const JOURNAL_DIRECTORY_PREFIX: &str = "journal-v";
const RESERVE_FILE_NAME: &str = "reserve";

/// An open spool directory, exclusively locked until this value is dropped.
pub struct SpoolDirectory {
    pub path: PathBuf,
    handle: File,
    /// Kept open so that a replacement directory cannot reuse its inode number.
    journal_handle: File,
}

impl SpoolDirectory {
    /// Creates the directory at `path` if necessary, and locks it. Fails if it is already locked or
    /// has a newer format.
    pub fn open_with_lock(path: &Path) -> Result<SpoolDirectory> {
        create_private_directory(path)?;
        let handle = File::open(path)?;
        handle.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => SpoolError::InUse(path.into()),
            TryLockError::Error(error) => error.into(),
        })?;
        for entry in fs::read_dir(path)? {
            let name = entry?.file_name();
            let version = name.to_str().and_then(|name| {
                name.strip_prefix(JOURNAL_DIRECTORY_PREFIX)?
                    .parse::<u32>()
                    .ok()
            });
            if version > Some(FORMAT_VERSION) {
                return Err(SpoolError::NewerFormat(path.join(name)));
            }
        }
        let journal_path = path.join(format!("{JOURNAL_DIRECTORY_PREFIX}{FORMAT_VERSION}"));
        if !journal_path.exists() {
            // When an older spool's disk is full, deleting the reserve is the only way to free
            // space for the new directory.
            ignore_not_found(fs::remove_file(path.join(RESERVE_FILE_NAME)))?;
            handle.sync_all()?;
            create_private_directory(&journal_path)?;
        }
        Ok(SpoolDirectory {
            path: path.into(),
            handle,
            journal_handle: File::open(journal_path)?,
        })
    }

    pub fn get_journal_path(&self, format_version: u32) -> PathBuf {
        self.path
            .join(format!("{JOURNAL_DIRECTORY_PREFIX}{format_version}"))
    }

    pub fn get_bodies_path(&self) -> PathBuf {
        self.path.join("bodies")
    }

    pub fn get_body_path(&self, id: SpoolId) -> PathBuf {
        self.get_bodies_path().join(id.to_string())
    }

    pub fn get_index_path(&self) -> PathBuf {
        self.path.join("index")
    }

    pub fn get_quarantine_path(&self) -> PathBuf {
        self.path.join("damaged")
    }

    pub fn get_clean_marker_path(&self) -> PathBuf {
        self.path.join("clean")
    }

    pub fn get_reserve_path(&self) -> PathBuf {
        self.path.join(RESERVE_FILE_NAME)
    }

    /// Moves the body file of message `id`, if it has one, to `damaged/`.
    pub fn quarantine_body(&self, id: SpoolId) -> io::Result<()> {
        create_private_directory(&self.get_quarantine_path())?;
        let quarantine_path = self.get_quarantine_path().join(id.to_string());
        ignore_not_found(fs::rename(self.get_body_path(id), quarantine_path))?;
        sync_path(&self.get_quarantine_path())
    }

    pub fn get_free_space(&self) -> io::Result<u64> {
        let filesystem_stats = rustix::fs::fstatvfs(&self.handle)?;
        Ok(filesystem_stats
            .f_bavail
            .saturating_mul(filesystem_stats.f_frsize))
    }

    /// Fails unless the journal path still refers to the open journal directory, which the next
    /// start depends on.
    pub fn check_not_moved(&self) -> Result<()> {
        if is_same_file(&self.journal_handle, &self.get_journal_path(FORMAT_VERSION))? {
            Ok(())
        } else {
            Err(SpoolError::DirectoryMoved(self.path.clone()))
        }
    }

    /// Fails if the directory was moved, or if writing `required_bytes` would leave less than
    /// [`MIN_FREE_BYTES`].
    pub fn check_writable(&self, required_bytes: u64) -> Result<()> {
        self.check_not_moved()?;
        self.check_free_space(required_bytes)
    }

    pub fn check_free_space(&self, required_bytes: u64) -> Result<()> {
        if self.get_free_space()? < MIN_FREE_BYTES + required_bytes {
            Err(SpoolError::DiskFull)
        } else {
            Ok(())
        }
    }
}

/// Returns whether `path` still refers to the open `file`.
pub fn is_same_file(file: &File, path: &Path) -> io::Result<bool> {
    let file_metadata = file.metadata()?;
    match fs::metadata(path) {
        Ok(path_metadata) => Ok(path_metadata.dev() == file_metadata.dev()
            && path_metadata.ino() == file_metadata.ino()),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        Err(error) => Err(error),
    }
}

/// Drops `file` on another thread. Closing a large unlinked file takes milliseconds, which would
/// delay new mail.
pub fn close_file_in_background(file: impl Send + 'static) {
    let thread_builder = thread::Builder::new().name("closer".into());
    if let Err(error) = thread_builder.spawn(move || drop(file)) {
        tracing::debug!(%error, "cannot spawn a thread to close a file; closed it synchronously");
    }
}

/// Returns the paths of the entries in directory `path`, or an empty list if it does not exist.
pub fn list_directory(path: &Path) -> io::Result<Vec<PathBuf>> {
    if !path.try_exists()? {
        return Ok(Vec::new());
    }
    fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect()
}

/// Returns options that create or truncate a read-write file with mode 0600.
pub fn build_private_file_options() -> OpenOptions {
    let mut options = File::options();
    options
        .read(true)
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o600);
    options
}

/// Creates directory `path` and any missing parents with mode 0700, and syncs each parent for
/// durability.
pub fn create_private_directory(path: &Path) -> io::Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    let parent = path
        .parent()
        .filter(|parent| !parent.as_os_str().is_empty())
        .unwrap_or(Path::new("."));
    create_private_directory(parent)?;
    DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    sync_path(parent)
}

pub fn sync_path(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

/// Maps a `NotFound` error in `result` to `Ok`.
pub fn ignore_not_found(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| {
        if error.kind() == io::ErrorKind::NotFound {
            Ok(())
        } else {
            Err(error)
        }
    })
}
