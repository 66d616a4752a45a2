//! Reads a stored message's content, and verifies its checksum before returning the last chunk.

use std::fs::File;
use std::io::{self, Read};
use std::sync::Arc;

use crc32fast::Hasher;

use crate::error::{Result, SpoolError};
use crate::record::{BodyDescriptor, FrameLocation, TRAILER_LEN};
use crate::segment::{IO_CHUNK_SIZE, Segment, read_file_range};

/// Reader for one message's content. It stays valid after the message is removed or relocated. A
/// clone has an independent position.
#[derive(Clone)]
pub struct ContentReader {
    segment: Arc<Segment>,
    location: FrameLocation,
    body: Option<(Arc<File>, BodyDescriptor)>,
    position: u64,
    /// Running checksum of the frame's content, and subsequently of the body file.
    checksum: Hasher,
}

impl ContentReader {
    /// Creates a reader for the content in the frame at `location`, which for most messages is the
    /// entire content.
    pub(crate) fn new(segment: Arc<Segment>, location: FrameLocation) -> ContentReader {
        ContentReader {
            checksum: segment.create_content_hasher(location),
            segment,
            location,
            body: None,
            position: 0,
        }
    }

    pub(crate) fn with_body_file(self, file: File, body: BodyDescriptor) -> ContentReader {
        ContentReader {
            body: Some((Arc::new(file), body)),
            ..self
        }
    }

    /// Returns the total content length in bytes.
    pub fn get_size(&self) -> u64 {
        let body_len = self.body.as_ref().map_or(0, |(_, body)| body.len);
        u64::from(self.location.content_len) + u64::from(body_len)
    }

    /// Reads the next `max_len` bytes, or all remaining bytes if there are fewer. If the content is
    /// corrupt, fails with [`SpoolError::Corrupt`] no later than on the last chunk.
    pub fn read_chunk(&mut self, max_len: usize) -> Result<Vec<u8>> {
        let len = (self.get_size() - self.position).min(max_len as u64) as usize;
        let mut chunk = Vec::with_capacity(len + TRAILER_LEN);
        let remaining_in_frame =
            u64::from(self.location.content_len).saturating_sub(self.position) as usize;
        if remaining_in_frame > 0 {
            self.read_from_frame(
                len.min(remaining_in_frame),
                len >= remaining_in_frame,
                &mut chunk,
            )?;
        }
        if len > remaining_in_frame {
            self.read_from_body_file(len - remaining_in_frame, &mut chunk)?;
        }
        Ok(chunk)
    }

    fn read_from_frame(&mut self, len: usize, is_last: bool, chunk: &mut Vec<u8>) -> Result<()> {
        let offset =
            u64::from(self.location.offset) + self.location.get_head_len() as u64 + self.position;
        self.segment.read_at(offset, len + TRAILER_LEN, chunk)?;
        let (bytes, trailer) = chunk.split_at_checked(len).ok_or(SpoolError::Corrupt)?;
        self.checksum.update(bytes);
        if is_last && trailer != std::mem::take(&mut self.checksum).finalize().to_le_bytes() {
            return Err(SpoolError::Corrupt);
        }
        chunk.truncate(len);
        self.position += len as u64;
        Ok(())
    }

    fn read_from_body_file(&mut self, len: usize, chunk: &mut Vec<u8>) -> Result<()> {
        let (file, body) = self.body.as_ref().ok_or(SpoolError::Corrupt)?;
        let body_position = self.position - u64::from(self.location.content_len);
        if body_position == 0 {
            let mut skipped_bytes = Vec::new();
            read_file_range(file, 0, body.skipped_len as usize, &mut skipped_bytes)?;
            self.checksum = Hasher::new();
            self.checksum.update(&skipped_bytes);
        }
        let start = chunk.len();
        read_file_range(
            file,
            u64::from(body.skipped_len) + body_position,
            len,
            chunk,
        )?;
        self.checksum.update(&chunk[start..]);
        let is_last = body_position + len as u64 == u64::from(body.len);
        if chunk.len() < start + len || is_last && self.checksum.clone().finalize() != body.checksum
        {
            return Err(SpoolError::Corrupt);
        }
        self.position += len as u64;
        Ok(())
    }

    pub(crate) fn verify_checksum(mut self) -> Result<()> {
        while !self.read_chunk(IO_CHUNK_SIZE)?.is_empty() {}
        Ok(())
    }
}

impl Read for ContentReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let chunk = self.read_chunk(buffer.len()).map_err(io::Error::other)?;
        buffer[..chunk.len()].copy_from_slice(&chunk);
        Ok(chunk.len())
    }
}
