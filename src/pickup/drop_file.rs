//! The drop file format: a magic line with the format version, a JSON line with the envelope and
//! the content size, then the message content.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

const MAGIC_LINE: &[u8] = b"smtp-pacer drop 1\n";
const MAX_PREAMBLE_SIZE: u64 = 1 << 20;

/// The envelope of a drop file. The field names are the JSON keys of the file format.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct DropEnvelope {
    pub sender: String,
    pub recipients: Vec<String>,
    /// Set by `sendmail -N never`.
    pub declines_dsn: bool,
}

#[derive(Serialize, Deserialize)]
struct DropFileHeader {
    envelope: DropEnvelope,
    /// Size of the content in bytes, used to detect an incomplete file.
    size: u64,
}

/// A parsed drop file, with the owner and the modification time from its metadata.
pub struct DropFile {
    pub envelope: DropEnvelope,
    pub content: Vec<u8>,
    pub uid: u32,
    pub modified_at: Option<Timestamp>,
}

pub fn write_drop_file(mut file: &File, envelope: &DropEnvelope, content: &[u8]) -> io::Result<()> {
    let header_json = serde_json::to_vec(&DropFileHeader {
        envelope: envelope.clone(),
        size: content.len() as u64,
    })?;
    file.write_all(&[MAGIC_LINE, &header_json, b"\n"].concat())?;
    file.write_all(content)
}

/// Reads and validates the drop file at `path`. Fails if its content exceeds `max_size` bytes.
///
/// The file is untrusted: any user can create any type of file at `path`, and modify it during the
/// read.
pub fn read_drop_file(path: &Path, max_size: u64) -> Result<DropFile> {
    ensure!(path.symlink_metadata()?.is_file(), "not a regular file");
    // `path` may have been replaced since the check above, so do not follow a symlink or block on a
    // FIFO.
    let open_flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY;
    let file = File::options()
        .read(true)
        .custom_flags(open_flags.bits() as i32)
        .open(path)?;
    let metadata = file.metadata()?;
    // A file with a second hard link could be another user's file.
    ensure!(
        metadata.is_file() && metadata.nlink() == 1,
        "not a regular file with exactly one hard link"
    );

    let mut reader = BufReader::new(file).take(MAX_PREAMBLE_SIZE);
    let mut line = Vec::new();
    reader.read_until(b'\n', &mut line)?;
    ensure!(
        line == MAGIC_LINE,
        "not a drop file written by `sendmail`: the first line is invalid"
    );
    line.clear();
    reader.read_until(b'\n', &mut line)?;
    // The serde error is discarded, because it would quote the untrusted file content.
    let DropFileHeader { envelope, size } = serde_json::from_slice(&line)
        .ok()
        .context("the envelope line is corrupt")?;
    ensure!(
        size <= max_size,
        "the content size of {size} bytes exceeds the limit of {max_size} bytes"
    );

    let mut content = Vec::new();
    reader.set_limit(size + 1);
    reader.read_to_end(&mut content)?;
    ensure!(
        content.len() as u64 == size,
        "the content does not have the declared size of {size} bytes"
    );
    Ok(DropFile {
        envelope,
        content,
        uid: metadata.uid(),
        modified_at: Timestamp::try_from(metadata.modified()?)
            .ok()
            .map(|modified_at| modified_at.min(Timestamp::now())),
    })
}
