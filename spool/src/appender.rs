//! Appends frames to one segment. Each group of frames is either synced or rolled back.

use std::io::{self, BufRead};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use crate::record::{FrameLocation, HEADER_LEN, JournalRecord};
use crate::segment::{IO_CHUNK_SIZE, Segment};

/// Zero padding that is written ahead of small groups. Syncing an overwrite is about twice as fast
/// as syncing an append, which also changes the file size.
static ZEROS: [u8; IO_CHUNK_SIZE] = [0; IO_CHUNK_SIZE];
/// Minimum length in bytes of a slice that bypasses the buffer: copying it costs more than a
/// separate system call.
const DIRECT_WRITE_THRESHOLD: usize = 32 << 10;

/// A record and its optional content, to be written as one frame.
pub struct JournalFrame<'a> {
    pub record: &'a JournalRecord,
    /// A reader for the message content, and the content length in bytes.
    pub content: Option<(&'a mut dyn BufRead, u64)>,
}

impl JournalFrame<'_> {
    pub fn from_record(record: &JournalRecord) -> JournalFrame<'_> {
        JournalFrame {
            record,
            content: None,
        }
    }

    /// Returns the approximate size of the frame on disk, in bytes.
    pub fn estimate_size(&self) -> u64 {
        let record_len = match self.record {
            JournalRecord::Add { envelope, .. } | JournalRecord::Update { envelope, .. } => {
                envelope.len()
            }
            JournalRecord::AppendOutboxEvent { bytes, .. } => bytes.len(),
            _ => 0,
        };
        (4 * HEADER_LEN + record_len) as u64 + self.content.as_ref().map_or(0, |(_, len)| *len)
    }
}

/// Buffered writer for the active segment.
pub struct SegmentAppender {
    pub segment: Arc<Segment>,
    /// File offset at which `buffer` will be written.
    write_offset: u64,
    zero_padding_end: u64,
    buffer: Vec<u8>,
}

impl SegmentAppender {
    pub fn new(segment: Arc<Segment>) -> SegmentAppender {
        SegmentAppender {
            write_offset: segment.len(),
            zero_padding_end: segment.len(),
            segment,
            buffer: Vec::new(),
        }
    }

    /// Writes `frames`, syncs once, and returns their locations. After an error the appender must
    /// not be reused: Linux may have dropped the pages that it failed to write.
    pub fn append_frames<'a>(
        &mut self,
        frames: impl Iterator<Item = JournalFrame<'a>>,
    ) -> io::Result<Vec<FrameLocation>> {
        let start = self.write_offset;
        self.write_and_sync_frames(frames).inspect_err(|_| {
            if let Err(error) = self.segment.truncate_file(start) {
                tracing::debug!(%error, "cannot truncate the segment after a failed write");
            }
        })
    }

    fn write_and_sync_frames<'a>(
        &mut self,
        frames: impl Iterator<Item = JournalFrame<'a>>,
    ) -> io::Result<Vec<FrameLocation>> {
        let start = self.write_offset;
        let locations = frames
            .map(|frame| self.write_frame(frame))
            .collect::<io::Result<_>>()?;
        self.flush_buffer()?;
        if self.write_offset > self.zero_padding_end
            && self.write_offset - start < IO_CHUNK_SIZE as u64 / 8
        {
            self.segment.file.write_all_at(&ZEROS, self.write_offset)?;
            self.zero_padding_end = self.write_offset + IO_CHUNK_SIZE as u64;
        }
        self.segment.file.sync_data()?;
        self.segment.set_len(self.write_offset);
        Ok(locations)
    }

    fn write_frame(&mut self, frame: JournalFrame) -> io::Result<FrameLocation> {
        let start = self.buffer.len();
        self.buffer.extend([0; HEADER_LEN]);
        minicbor::encode(frame.record, &mut self.buffer).map_err(io::Error::other)?;
        let (header, record) = self.buffer[start..].split_at_mut(HEADER_LEN);
        let to_u32 = |number: u64| u32::try_from(number).map_err(io::Error::other);
        let location = FrameLocation {
            segment: self.segment.number,
            offset: to_u32(self.write_offset + start as u64)?,
            record_len: to_u32(record.len() as u64)?,
            content_len: to_u32(frame.content.as_ref().map_or(0, |(_, len)| *len))?,
        };
        header.copy_from_slice(&location.encode_header(self.segment.salt, record));

        let mut checksum = self.segment.create_content_hasher(location);
        if let Some((content, mut remaining_len)) = frame.content {
            while remaining_len > 0 {
                let chunk = content.fill_buf()?;
                let len = chunk.len().min(remaining_len as usize);
                if len == 0 {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
                checksum.update(&chunk[..len]);
                self.write_bytes(&chunk[..len])?;
                content.consume(len);
                remaining_len -= len as u64;
            }
        }
        self.write_bytes(&checksum.finalize().to_le_bytes())?;
        Ok(location)
    }

    fn write_bytes(&mut self, bytes: &[u8]) -> io::Result<()> {
        if bytes.len() < DIRECT_WRITE_THRESHOLD && self.buffer.len() < IO_CHUNK_SIZE {
            self.buffer.extend_from_slice(bytes);
            return Ok(());
        }
        self.flush_buffer()?;
        self.segment.file.write_all_at(bytes, self.write_offset)?;
        self.write_offset += bytes.len() as u64;
        Ok(())
    }

    fn flush_buffer(&mut self) -> io::Result<()> {
        self.segment
            .file
            .write_all_at(&self.buffer, self.write_offset)?;
        self.write_offset += self.buffer.len() as u64;
        self.buffer.clear();
        Ok(())
    }
}
