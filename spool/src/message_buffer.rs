//! Buffers a message that is being received. All but the most recent bytes are in a temporary file,
//! which bounds memory use. For a large message that file becomes the body file, so the bytes are
//! written to disk only once.

use std::borrow::Cow;
use std::io::{self, BufRead, BufReader, Cursor, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use tempfile::{NamedTempFile, TempPath};

use crate::directory::{self, SpoolDirectory};
use crate::error::Result;
use crate::record::{BodyDescriptor, SpoolId};
use crate::segment::{IO_CHUNK_SIZE, read_file_range};

const MAX_MEMORY_BYTES: usize = 128 << 10;
/// Below this size in bytes, copying the content into the journal costs less than syncing a
/// separate file.
const BODY_FILE_THRESHOLD: u64 = 1 << 20;

/// Write buffer for one message's content, which spills to a temporary file.
pub struct MessageBuffer {
    directory: Arc<SpoolDirectory>,
    /// Replaces the first `replaced_len` bytes.
    new_prefix: Vec<u8>,
    replaced_len: u64,
    file: Option<NamedTempFile>,
    file_len: u64,
    file_checksum: crc32fast::Hasher,
    memory: Vec<u8>,
}

impl MessageBuffer {
    pub(crate) fn new(directory: Arc<SpoolDirectory>) -> MessageBuffer {
        MessageBuffer {
            directory,
            new_prefix: Vec::new(),
            replaced_len: 0,
            file: None,
            file_len: 0,
            file_checksum: crc32fast::Hasher::new(),
            memory: Vec::new(),
        }
    }

    /// Returns the content length in bytes, after prefix replacement.
    pub fn get_size(&self) -> u64 {
        self.new_prefix.len() as u64 + self.file_len + self.memory.len() as u64 - self.replaced_len
    }

    pub fn append_bytes(&mut self, bytes: &[u8]) -> Result<()> {
        let should_write_directly = self.file.is_some() && bytes.len() >= MAX_MEMORY_BYTES / 4;
        if should_write_directly || self.memory.len() + bytes.len() > MAX_MEMORY_BYTES {
            return self.spill_to_file(bytes);
        }
        self.memory.extend_from_slice(bytes);
        Ok(())
    }

    /// Appends the in-memory bytes and then `bytes` to the temporary file.
    fn spill_to_file(&mut self, bytes: &[u8]) -> Result<()> {
        self.directory.check_free_space(bytes.len() as u64)?;
        let file = if let Some(file) = &self.file {
            file
        } else {
            self.directory.check_not_moved()?;
            let bodies_directory = self.directory.get_bodies_path();
            directory::create_private_directory(&bodies_directory)?;
            self.file
                .insert(NamedTempFile::with_prefix_in("draft-", bodies_directory)?)
        };
        for part in [&self.memory, bytes] {
            file.as_file().write_all_at(part, self.file_len)?;
            self.file_checksum.update(part);
            self.file_len += part.len() as u64;
        }
        self.memory.clear();
        Ok(())
    }

    /// Returns at least the first `len` appended bytes, or all of them if there are fewer.
    pub fn read_prefix(&self, len: usize) -> io::Result<Cow<'_, [u8]>> {
        let Some(file) = &self.file else {
            return Ok(Cow::Borrowed(&self.memory));
        };
        let mut prefix = Vec::new();
        let len_from_file = self.file_len.min(len as u64) as usize;
        read_file_range(file.as_file(), 0, len_from_file, &mut prefix)?;
        if prefix.len() < len {
            prefix.extend_from_slice(&self.memory);
        }
        Ok(Cow::Owned(prefix))
    }

    /// Replaces the first `len` appended bytes with `new_prefix`.
    pub fn replace_prefix(&mut self, len: usize, new_prefix: Vec<u8>) {
        self.replaced_len = (len as u64).min(self.file_len + self.memory.len() as u64);
        self.new_prefix = new_prefix;
    }

    pub fn into_reader(self) -> io::Result<Box<dyn BufRead + Send>> {
        let mut memory = Cursor::new(self.memory);
        memory.set_position(self.replaced_len.saturating_sub(self.file_len));
        let prefix = Cursor::new(self.new_prefix);
        let Some(mut file) = self.file.map(NamedTempFile::into_file) else {
            return Ok(Box::new(prefix.chain(memory)));
        };
        file.seek(SeekFrom::Start(self.replaced_len))?;
        let file = BufReader::with_capacity(IO_CHUNK_SIZE / 4, file);
        Ok(Box::new(prefix.chain(file).chain(memory)))
    }

    pub(crate) fn is_large(&self) -> bool {
        self.file_len.saturating_sub(self.replaced_len) >= BODY_FILE_THRESHOLD
    }

    /// Renames the temporary file to the body file of message `id`, and syncs it. The returned
    /// buffer contains only `new_prefix`. Dropping the returned path deletes the body file.
    pub(crate) fn persist_body_file(
        mut self,
        id: SpoolId,
    ) -> Result<(MessageBuffer, BodyDescriptor, TempPath)> {
        self.spill_to_file(&[])?;
        let to_u32 = |number: u64| u32::try_from(number).map_err(io::Error::other);
        let body = BodyDescriptor {
            skipped_len: to_u32(self.replaced_len)?,
            len: to_u32(self.file_len - self.replaced_len)?,
            checksum: self.file_checksum.finalize(),
        };
        let path = self.directory.get_body_path(id);
        let file = self.file.ok_or(io::Error::from(io::ErrorKind::NotFound))?;
        let file = file.persist(&path).map_err(io::Error::from)?;
        let path = TempPath::try_from_path(path)?;
        file.sync_data()?;
        directory::sync_path(&self.directory.get_bodies_path())?;
        let prefix_buffer = MessageBuffer {
            new_prefix: self.new_prefix,
            ..MessageBuffer::new(self.directory)
        };
        Ok((prefix_buffer, body, path))
    }
}
