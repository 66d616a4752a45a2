//! Deletes an address from a database and removes its remaining copies from the file's bytes.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{anyhow, ensure};
use memchr::memmem::Finder;
use rusqlite::Connection;

use super::database::{self, DatabaseError, Result};

/// Runs `delete_rows` in a transaction, scrubs the lowercase `address` from the file at `path`, and
/// returns the count from `delete_rows`.
///
/// This process must have no other connection to the database, because reading it as a plain file
/// releases all of the process's POSIX locks on it.
pub fn erase_address(
    path: &Path,
    address: &str,
    delete_rows: impl FnOnce(&Connection) -> Result<u64>,
) -> anyhow::Result<u64> {
    let deleted_count = delete_and_scrub(path, address, delete_rows);
    let deleted_count = deleted_count.map_err(|error| anyhow!(error.format_with_advice(path)))?;
    let quarantine_path = database::get_quarantine_path(path);
    ensure!(
        !quarantine_path.exists() || !file_contains_address(&quarantine_path, address)?,
        "{} is corrupt and still contains the address; delete it, and run this again",
        quarantine_path.display()
    );
    Ok(deleted_count.unwrap_or(0))
}

fn delete_and_scrub(
    path: &Path,
    address: &str,
    delete_rows: impl FnOnce(&Connection) -> Result<u64>,
) -> Result<Option<u64>> {
    let deleted_count = modify_and_checkpoint(path, |connection| {
        let transaction = database::begin_transaction(connection)?;
        let deleted_count = delete_rows(&transaction)?;
        transaction.commit()?;
        Ok(deleted_count)
    })?;
    // `PRAGMA secure_delete` zeroes a deleted row, but not stale copies from when SQLite moved the
    // row.
    if deleted_count.is_some() && file_contains_address(path, address)? {
        modify_and_checkpoint(path, |connection| {
            database::vacuum_database(connection, path)
        })?;
    }
    Ok(deleted_count)
}

/// Runs `operation` and then truncates the write-ahead log. Returns `None` if the database does not
/// exist.
fn modify_and_checkpoint<T>(
    path: &Path,
    operation: impl FnOnce(&mut Connection) -> Result<T>,
) -> Result<Option<T>> {
    let Some(mut connection) = database::open_if_exists(path)? else {
        return Ok(None);
    };
    let result = operation(&mut connection)?;
    if database::truncate_wal(&connection)? {
        Ok(Some(result))
    } else {
        Err(DatabaseError::CheckpointBlocked)
    }
}

fn file_contains_address(path: &Path, address: &str) -> io::Result<bool> {
    let finder = Finder::new(address);
    let mut file = File::open(path)?;
    let mut pages = Vec::new();
    // Each 1 MiB chunk is a whole number of pages, so no row spans two chunks.
    while file.by_ref().take(1 << 20).read_to_end(&mut pages)? > 0 {
        pages.make_ascii_lowercase();
        if finder.find(&pages).is_some() {
            return Ok(true);
        }
        pages.clear();
    }
    Ok(false)
}
