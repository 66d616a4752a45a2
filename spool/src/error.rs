//! The spool's error type.

use std::io;
use std::path::PathBuf;

/// Failure of a spool operation.
#[derive(Debug, thiserror::Error)]
pub enum SpoolError {
    #[error("another smtp-pacer is using the spool {0}")]
    InUse(PathBuf),
    #[error("{0} was written by a newer smtp-pacer; upgrade to open it")]
    NewerFormat(PathBuf),
    #[error("the spool's disk is nearly full")]
    DiskFull,
    #[error(
        "the spool {0} was moved, removed or replaced while in use; restore the directory, or restart the relay"
    )]
    DirectoryMoved(PathBuf),
    #[error("the message is corrupt on disk and has been quarantined")]
    Corrupt,
    #[error("cannot decode a stored record: {0}")]
    Encoding(#[from] minicbor::decode::Error),
    #[error("the spool's index failed and is being rebuilt")]
    IndexFailed,
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub type Result<T, E = SpoolError> = std::result::Result<T, E>;
