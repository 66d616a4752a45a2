//! Reads a segment's frames in order, and resynchronizes after corrupt data.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use crate::content_reader::ContentReader;
use crate::error::SpoolError;
use crate::record::{FrameLocation, HEADER_LEN, JournalRecord, MAGIC};
use crate::segment::Segment;

const READ_BUFFER_SIZE: usize = 64 << 10;

/// A valid frame or an invalid range in a segment.
pub enum ScanItem {
    Frame(JournalRecord, FrameLocation),
    CorruptRange(Range<u64>),
    /// A partially written frame with no data after it.
    TornTail,
}

/// Buffered sequential reader of one segment.
pub struct SegmentScanner {
    pub segment: Arc<Segment>,
    /// Expected offset of the next frame. After the scan, the end offset of the segment's data.
    pub position: u64,
    verifies_content: bool,
    buffer: Vec<u8>,
    buffer_offset: u64,
}

impl SegmentScanner {
    pub fn new(segment: Arc<Segment>) -> SegmentScanner {
        SegmentScanner {
            segment,
            position: 0,
            verifies_content: false,
            buffer: Vec::new(),
            buffer_offset: 0,
        }
    }

    /// Creates a scanner that also verifies content checksums. Use it for the last segment, where a
    /// power failure can preserve a header and lose its content.
    pub fn with_content_verification(segment: Arc<Segment>) -> SegmentScanner {
        SegmentScanner {
            verifies_content: true,
            ..SegmentScanner::new(segment)
        }
    }

    pub fn read_next_item(&mut self) -> io::Result<Option<ScanItem>> {
        let start = self.position;
        if let Some((record, location)) = self.read_frame_at(start)? {
            self.position = location.get_end_offset();
            return Ok(Some(ScanItem::Frame(record, location)));
        }
        if let Some(next_frame_offset) = self.find_next_frame(start + 1)? {
            self.position = next_frame_offset;
            return Ok(Some(ScanItem::CorruptRange(start..next_frame_offset)));
        }
        let Some(end) = self.find_end_of_data(start)? else {
            return Ok(None);
        };
        let declared_end = self
            .read_unverified_location(start)?
            .map_or(start + HEADER_LEN as u64, |location| {
                location.get_end_offset()
            });
        if end < declared_end && !self.has_wrong_length(start..end)? {
            return Ok(Some(ScanItem::TornTail));
        }
        self.position = end;
        Ok(Some(ScanItem::CorruptRange(start..end)))
    }

    fn read_unverified_location(&mut self, offset: u64) -> io::Result<Option<FrameLocation>> {
        let segment_number = self.segment.number;
        Ok(FrameLocation::parse_header(
            self.read_bytes_at(offset, HEADER_LEN)?,
            segment_number,
            offset,
        ))
    }

    /// Returns whether the frame in `data_range` has a corrupt length field, which can make a
    /// complete frame appear torn. The header checksum distinguishes the two cases.
    fn has_wrong_length(&mut self, data_range: Range<u64>) -> io::Result<bool> {
        let Some(location) = self.read_unverified_location(data_range.start)? else {
            return Ok(false);
        };
        Ok(location.content_len > 0
            && data_range.start + location.get_head_len() as u64 <= data_range.end
            && self.read_record_at(location)?.is_none())
    }

    fn read_record_at(&mut self, location: FrameLocation) -> io::Result<Option<JournalRecord>> {
        let segment = self.segment.clone();
        Ok(segment.decode_record(
            location,
            self.read_bytes_at(location.offset.into(), location.get_head_len())?,
        ))
    }

    fn read_frame_at(&mut self, offset: u64) -> io::Result<Option<(JournalRecord, FrameLocation)>> {
        let Some(location) = self
            .read_unverified_location(offset)?
            .filter(|location| location.get_end_offset() <= self.segment.len())
        else {
            return Ok(None);
        };
        let Some(record) = self.read_record_at(location)? else {
            return Ok(None);
        };
        match self
            .verifies_content
            .then(|| ContentReader::new(self.segment.clone(), location).verify_checksum())
        {
            Some(Err(SpoolError::Io(error))) => Err(error),
            Some(Err(_)) => Ok(None),
            _ => Ok(Some((record, location))),
        }
    }

    fn find_next_frame(&mut self, mut offset: u64) -> io::Result<Option<u64>> {
        while offset < self.segment.len() {
            let bytes = self.read_bytes_at(offset, HEADER_LEN)?;
            let Some(magic_offset) = memchr::memmem::find(bytes, &MAGIC) else {
                offset += bytes.len().saturating_sub(MAGIC.len()).max(1) as u64;
                continue;
            };
            offset += magic_offset as u64;
            if self.read_frame_at(offset)?.is_some() {
                return Ok(Some(offset));
            }
            offset += 1;
        }
        Ok(None)
    }

    /// Returns the offset after the last byte at or after `start` that is not zero padding.
    fn find_end_of_data(&mut self, start: u64) -> io::Result<Option<u64>> {
        let mut offset = start;
        let mut end = None;
        while offset < self.segment.len() {
            let bytes = self.read_bytes_at(offset, 1)?;
            end = bytes
                .iter()
                .rposition(|&byte| byte != 0)
                .map(|last_index| offset + last_index as u64 + 1)
                .or(end);
            offset += bytes.len().max(1) as u64;
        }
        Ok(end)
    }

    /// Returns the bytes starting at `offset`: at least `len` of them, unless the file ends first.
    fn read_bytes_at(&mut self, offset: u64, len: usize) -> io::Result<&[u8]> {
        if offset < self.buffer_offset
            || offset + len as u64 > self.buffer_offset + self.buffer.len() as u64
        {
            self.buffer.clear();
            self.segment
                .read_at(offset, len.max(READ_BUFFER_SIZE), &mut self.buffer)?;
            self.buffer_offset = offset;
        }
        Ok(&self.buffer[(offset - self.buffer_offset) as usize..])
    }
}
