//! An SQLite database that is filled from the spool's outbox: the history or the webhook backlog.
//!
//! The file has mode 0600 and stores a schema version and its outbox position. Commits survive a
//! power failure. A corrupt file is quarantined, and the next write creates a new one.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rusqlite::{Connection, ErrorCode, OpenFlags, Transaction, TransactionBehavior};
use spool::MIN_FREE_BYTES;

const SCHEMA_VERSION: i64 = 1;
const BUSY_TIMEOUT: Duration = Duration::from_secs(2);
/// Below this much free disk space the file stops growing, well before the spool refuses mail.
pub const LOW_DISK_BYTES: u64 = 4 * MIN_FREE_BYTES;
/// Low disk space never reduces the size limit below this value.
const MIN_SIZE_LIMIT_BYTES: u64 = 4 << 20;
/// The write-ahead log grows while any read transaction is open. Above this size, writes fail until
/// the log can be truncated.
const MAX_WAL_BYTES: u64 = 64 << 20;

#[derive(Debug, thiserror::Error)]
pub enum DatabaseError {
    #[error("it was written by a newer smtp-pacer")]
    UnsupportedVersion,
    #[error("its disk is nearly full")]
    DiskFull,
    #[error("another program keeps reading it")]
    CheckpointBlocked,
    #[error("it contains a corrupt record: {0}")]
    CorruptRecord(#[from] minicbor::decode::Error),
    #[error("{0}")]
    Sqlite(rusqlite::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub type Result<T, E = DatabaseError> = std::result::Result<T, E>;

/// Implemented manually because, with `#[from]`, the error chain would repeat SQLite's message.
impl From<rusqlite::Error> for DatabaseError {
    fn from(error: rusqlite::Error) -> DatabaseError {
        DatabaseError::Sqlite(error)
    }
}

impl DatabaseError {
    fn get_sqlite_code(&self) -> Option<ErrorCode> {
        match self {
            DatabaseError::Sqlite(error) => error.sqlite_error_code(),
            _ => None,
        }
    }

    fn is_corruption(&self) -> bool {
        use ErrorCode::{DatabaseCorrupt, NotADatabase};
        matches!(self, DatabaseError::CorruptRecord(_))
            || matches!(self.get_sqlite_code(), Some(DatabaseCorrupt | NotADatabase))
    }

    /// Formats this error for the database at `path`, with advice on how to fix it.
    pub fn format_with_advice(&self, path: &Path) -> String {
        let advice = match (self, self.get_sqlite_code()) {
            (DatabaseError::UnsupportedVersion, _) => {
                "upgrade, or delete the file to create a new one"
            }
            (DatabaseError::DiskFull, _) | (_, Some(ErrorCode::DiskFull)) => "free some space",
            (DatabaseError::CheckpointBlocked, _) | (_, Some(ErrorCode::DatabaseBusy)) => {
                "stop the program that has it open"
            }
            _ if self.is_corruption() => "delete the file to create a new one",
            _ => "check the disk, and that the relay's user owns the file",
        };
        format!("cannot use {}: {self}; {advice}", path.display())
    }
}

/// The writer's handle to a database. The file is created on the first write.
pub struct EventDatabase {
    pub path: PathBuf,
    schema: &'static str,
    /// The connection and the file's inode, to detect that an operator deleted or replaced the
    /// file.
    open_connection: Option<(Connection, u64)>,
    /// The used size in bytes at the time that free disk space fell below `LOW_DISK_BYTES`.
    frozen_size: Option<u64>,
}

impl EventDatabase {
    pub fn new(path: PathBuf, schema: &'static str) -> EventDatabase {
        EventDatabase {
            path,
            schema,
            open_connection: None,
            frozen_size: None,
        }
    }

    /// Runs `operation`, or returns `None` if the file does not exist. Quarantines the file if the
    /// error indicates corruption.
    pub fn with_connection<T>(
        &mut self,
        operation: impl FnOnce(&mut Connection) -> Result<T>,
    ) -> Result<Option<T>> {
        let result = self
            .get_connection()
            .and_then(|connection| connection.map(operation).transpose());
        if result.as_ref().is_err_and(DatabaseError::is_corruption) {
            self.close_connection();
            fs::rename(&self.path, get_quarantine_path(&self.path))?;
            self.remove_files(&["-wal", "-shm"])?;
        }
        result
    }

    fn get_connection(&mut self) -> Result<Option<&mut Connection>> {
        let inode = ignore_not_found(self.path.metadata())?.map(|metadata| metadata.ino());
        self.open_connection
            .take_if(|(_, opened_inode)| Some(*opened_inode) != inode);
        if let (None, Some(inode)) = (&self.open_connection, inode) {
            let connection = open_connection(&self.path)?;
            if !has_schema(&connection)? {
                connection.execute_batch(&format!(
                    "PRAGMA auto_vacuum = INCREMENTAL;
                     PRAGMA journal_mode = WAL;
                     BEGIN IMMEDIATE;
                     CREATE TABLE outbox (position INTEGER NOT NULL);
                     INSERT INTO outbox VALUES (0);
                     {}
                     PRAGMA user_version = {SCHEMA_VERSION};
                     COMMIT;",
                    self.schema
                ))?;
            }
            self.open_connection = Some((connection, inode));
        }
        let Some((connection, _)) = &mut self.open_connection else {
            return Ok(None);
        };
        let wal_metadata = ignore_not_found(append_suffix(&self.path, "-wal").metadata())?;
        if wal_metadata.is_some_and(|wal_metadata| wal_metadata.len() > MAX_WAL_BYTES)
            && !truncate_wal(connection)?
        {
            return Err(DatabaseError::CheckpointBlocked);
        }
        Ok(Some(connection))
    }

    /// Returns the sequence number of the last stored outbox record, or 0 if there is none.
    pub fn read_outbox_position(&mut self) -> Result<u64> {
        let position = self.with_connection(|connection| {
            query_integer(connection, "SELECT position FROM outbox")
        })?;
        Ok(position.unwrap_or(0))
    }

    /// Runs `operation` and sets the outbox position to `position` in one transaction. Creates the
    /// file if necessary.
    pub fn commit_batch(
        &mut self,
        position: u64,
        operation: impl FnOnce(&Transaction) -> Result<()>,
    ) -> Result<()> {
        // The last `MIN_FREE_BYTES` are reserved for the spool's delivery records.
        if get_free_bytes(&self.path)? < MIN_FREE_BYTES {
            return Err(DatabaseError::DiskFull);
        }
        if !self.path.try_exists()? {
            // SQLite creates the -wal and -shm files with the same mode.
            let mut options = File::options();
            let options = options.write(true).create_new(true).mode(0o600);
            options.open(&self.path)?;
        }
        let committed = self.with_connection(|connection| {
            let transaction = begin_transaction(connection)?;
            operation(&transaction)?;
            transaction.execute("UPDATE outbox SET position = ?", [position as i64])?;
            Ok(transaction.commit()?)
        })?;
        committed.ok_or_else(|| io::Error::from(ErrorKind::NotFound).into())
    }

    /// Returns the size limit in bytes: `max_size`, or less while free disk space is low.
    pub fn compute_size_limit(&mut self, max_size: u64) -> Result<u64> {
        if get_free_bytes(&self.path)? >= LOW_DISK_BYTES {
            self.frozen_size = None;
        } else if self.frozen_size.is_none() {
            self.frozen_size = self.with_connection(|connection| get_used_bytes(connection))?;
        }
        let frozen_limit = self.frozen_size.map(|size| size.max(MIN_SIZE_LIMIT_BYTES));
        Ok(frozen_limit.map_or(max_size, |frozen_limit| frozen_limit.min(max_size)))
    }

    /// Returns a problem text while a quarantined copy of this database exists.
    pub fn get_corruption_problem(&self) -> Option<String> {
        let quarantine_path = get_quarantine_path(&self.path);
        quarantine_path.exists().then(|| {
            format!(
                "{} was corrupt, so a new file was created; check the disk, and delete {}",
                self.path.display(),
                quarantine_path.display()
            )
        })
    }

    pub fn close_connection(&mut self) {
        self.open_connection = None;
    }

    pub fn delete_database(&mut self) -> Result<()> {
        self.close_connection();
        self.remove_files(&["", "-wal", "-shm", ".damaged"])
    }

    fn remove_files(&self, suffixes: &[&str]) -> Result<()> {
        for suffix in suffixes {
            ignore_not_found(fs::remove_file(append_suffix(&self.path, suffix)))?;
        }
        Ok(())
    }
}

fn get_parent_directory(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

fn get_free_bytes(path: &Path) -> io::Result<u64> {
    let statistics = rustix::fs::statvfs(get_parent_directory(path))?;
    Ok(statistics.f_bavail.saturating_mul(statistics.f_frsize))
}

pub fn get_quarantine_path(path: &Path) -> PathBuf {
    append_suffix(path, ".damaged")
}

fn append_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

fn ignore_not_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

/// Opens a connection for any user other than the writer. Returns `None` if the database has not
/// been created. Safe to call as root, because SQLite gives its auxiliary files the database file's
/// owner.
pub fn open_if_exists(path: &Path) -> Result<Option<Connection>> {
    if !path.try_exists()? {
        return Ok(None);
    }
    let connection = open_connection(path)?;
    Ok(has_schema(&connection)?.then_some(connection))
}

fn open_connection(path: &Path) -> Result<Connection> {
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let connection = Connection::open_with_flags(path, flags)?;
    connection.busy_timeout(BUSY_TIMEOUT)?;
    connection.execute_batch(
        "PRAGMA synchronous = FULL;
         PRAGMA secure_delete = ON;
         PRAGMA journal_size_limit = 8000000;",
    )?;
    Ok(connection)
}

fn has_schema(connection: &Connection) -> Result<bool> {
    match connection.pragma_query_value(None, "user_version", |row| row.get(0))? {
        0 => Ok(false),
        SCHEMA_VERSION => Ok(true),
        _ => Err(DatabaseError::UnsupportedVersion),
    }
}

/// Begins an immediate transaction, because SQLite does not wait for the write lock when it
/// upgrades a read transaction.
pub fn begin_transaction(connection: &mut Connection) -> Result<Transaction<'_>> {
    Ok(connection.transaction_with_behavior(TransactionBehavior::Immediate)?)
}

fn query_integer(connection: &Connection, query: &str) -> Result<u64> {
    Ok(connection.query_one(query, [], |row| row.get::<_, i64>(0))? as u64)
}

pub fn get_used_bytes(connection: &Connection) -> Result<u64> {
    let page_count = query_integer(connection, "PRAGMA page_count")?;
    let free_page_count = query_integer(connection, "PRAGMA freelist_count")?;
    Ok(page_count.saturating_sub(free_page_count) * query_integer(connection, "PRAGMA page_size")?)
}

/// Runs an incremental vacuum if more than about 1/8 of the pages are free. Returns whether it ran.
pub fn reclaim_free_pages(connection: &Connection) -> Result<bool> {
    let free_page_count = query_integer(connection, "PRAGMA freelist_count")?;
    if free_page_count <= 16 + query_integer(connection, "PRAGMA page_count")? / 8 {
        return Ok(false);
    }
    // The pragma frees one page per result row, so all rows must be read.
    let mut vacuum = connection.prepare("PRAGMA incremental_vacuum(2048)")?;
    let mut rows = vacuum.query([])?;
    while rows.next()?.is_some() {}
    drop(rows);
    truncate_wal(connection)?;
    Ok(true)
}

/// Rebuilds the database at `path` with `VACUUM`. Needs free space of twice its size, for a
/// temporary copy and the write-ahead log.
pub fn vacuum_database(connection: &Connection, path: &Path) -> Result<()> {
    if get_free_bytes(path)? < 2 * get_used_bytes(connection)? + MIN_FREE_BYTES {
        return Err(DatabaseError::DiskFull);
    }
    let directory = get_parent_directory(path).to_string_lossy();
    connection.pragma_update(None, "temp_store_directory", directory)?;
    Ok(connection.execute_batch("VACUUM")?)
}

/// Checkpoints and truncates the write-ahead log, which holds old page versions. Returns false if a
/// reader blocked the checkpoint.
pub fn truncate_wal(connection: &Connection) -> Result<bool> {
    Ok(query_integer(connection, "PRAGMA wal_checkpoint(TRUNCATE)")? == 0)
}
