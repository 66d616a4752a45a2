//! The journal format, version 2. The frame layout is:
//!
//! ```text
//! magic | record length | content length | checksum | record | content | content checksum
//! ```
//!
//! Integers are 32-bit little-endian. The record is CBOR, with numbered fields and variants. A
//! reader skips unknown numbers, so a number must never be reused.

use std::fmt;
use std::time::Duration;

use minicbor::{Decode, Encode};
use serde::{Deserialize, Serialize};

pub const MAGIC: [u8; 4] = *b"\xF5SPL";
pub const HEADER_LEN: usize = 16;
pub const TRAILER_LEN: usize = 4;

/// A message's queue id. The index is ordered by it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Encode, Decode)]
pub struct SpoolId {
    #[n(0)]
    pub flow: u64,
    #[n(1)]
    pub index: u32,
}

impl SpoolId {
    /// The highest index that fits in the text form.
    const MAX_INDEX: u32 = 0xFF_FFFF;

    /// Parses the `name` of a body file, which is the id's text form. Returns `None` for any other
    /// name.
    pub(crate) fn from_file_name(name: &str) -> Option<SpoolId> {
        let number = u128::from_str_radix(name, 16)
            .ok()
            .filter(|_| name.len() >= 19)?;
        Some(SpoolId {
            flow: (number >> 24).try_into().ok()?,
            index: number as u32 & SpoolId::MAX_INDEX,
        })
    }
}

/// Fixed width, so that searching a log for one id matches no other id.
impl fmt::Display for SpoolId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:013X}{:06X}", self.flow, self.index)
    }
}

/// The message state that the index holds, available without reading the envelope.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Encode, Decode)]
#[cbor(map)]
pub struct IndexStatus {
    /// Number of recipients that still await delivery.
    #[n(0)]
    pub pending_count: u32,
    /// Earliest time of the next attempt, on the caller's clock. Zero unless deferred or scheduled.
    #[n(1)]
    pub due_at: Duration,
    #[n(2)]
    pub is_held: bool,
    /// Whether at least one recipient failed permanently.
    #[n(3)]
    pub has_failed: bool,
    #[n(4)]
    pub is_scheduled: bool,
}

impl IndexStatus {
    /// Returns whether the message will be sent without operator action.
    pub fn is_deliverable(&self) -> bool {
        self.pending_count > 0 && !self.is_held
    }
}

/// Describes a large message's body file, which holds the content that follows the content in its
/// frame.
#[derive(Clone, Copy, Debug, Encode, Decode)]
#[cbor(map)]
pub struct BodyDescriptor {
    /// Number of leading bytes in the file that are not content. The frame holds their replacement.
    #[n(0)]
    pub skipped_len: u32,
    /// Number of content bytes that follow the skipped bytes.
    #[n(1)]
    pub len: u32,
    /// CRC-32 of the entire file.
    #[n(2)]
    pub checksum: u32,
}

/// One change to the spool, as stored in a frame.
#[derive(Clone, Debug, Encode, Decode)]
#[cbor(map)]
pub enum JournalRecord {
    #[n(0)]
    Add {
        #[n(0)]
        id: SpoolId,
        #[n(1)]
        status: IndexStatus,
        #[cbor(n(2), with = "minicbor::bytes")]
        envelope: Vec<u8>,
        #[n(3)]
        body: Option<BodyDescriptor>,
    },
    #[n(1)]
    Update {
        #[n(0)]
        id: SpoolId,
        #[n(1)]
        status: IndexStatus,
        #[cbor(n(2), with = "minicbor::bytes")]
        envelope: Vec<u8>,
        /// Whether `envelope` is appended to the stored envelope. Otherwise it replaces the stored
        /// envelope.
        #[n(3)]
        is_amendment: bool,
    },
    #[n(2)]
    Remove {
        #[n(0)]
        id: SpoolId,
    },
    #[n(3)]
    SetMetadata {
        #[n(0)]
        key: String,
        /// `None` removes the key.
        #[cbor(n(1), with = "minicbor::bytes")]
        value: Option<Vec<u8>>,
    },
    #[n(4)]
    AppendOutboxEvent {
        #[n(0)]
        sequence: u64,
        #[cbor(n(1), with = "minicbor::bytes")]
        bytes: Vec<u8>,
    },
    #[n(5)]
    AcknowledgeOutboxEvents {
        #[n(0)]
        last_sequence: u64,
    },
    /// Changes nothing. An unknown variant is decoded as this.
    #[n(6)]
    NoOp,
}

impl JournalRecord {
    pub fn from_bytes(bytes: &[u8]) -> Option<JournalRecord> {
        match minicbor::decode(bytes) {
            Ok(record) => Some(record),
            Err(error) => error.is_unknown_variant().then_some(JournalRecord::NoOp),
        }
    }
}

/// The position and lengths of a frame in the journal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FrameLocation {
    pub segment: u32,
    pub offset: u32,
    pub record_len: u32,
    pub content_len: u32,
}

impl FrameLocation {
    /// Parses the lengths in `header`. They are unverified until [`FrameLocation::extract_record`]
    /// succeeds.
    pub fn parse_header(header: &[u8], segment: u32, offset: u64) -> Option<FrameLocation> {
        let ([magic, record_len, content_len, _], _) = header.get(..HEADER_LEN)?.as_chunks() else {
            return None;
        };
        (*magic == MAGIC).then_some(FrameLocation {
            segment,
            offset: offset.try_into().ok()?,
            record_len: u32::from_le_bytes(*record_len),
            content_len: u32::from_le_bytes(*content_len),
        })
    }

    /// Returns the length in bytes of the frame's head: the header and the record.
    pub fn get_head_len(&self) -> usize {
        HEADER_LEN + self.record_len as usize
    }

    pub fn len(&self) -> u64 {
        self.get_head_len() as u64 + u64::from(self.content_len) + TRAILER_LEN as u64
    }

    pub fn get_end_offset(&self) -> u64 {
        u64::from(self.offset) + self.len()
    }

    /// Encodes the frame header for `record`. The checksum covers the segment's secret `salt` and
    /// the offset, so that message content cannot be mistaken for a frame while recovery scans past
    /// corruption.
    pub fn encode_header(&self, salt: u32, record: &[u8]) -> [u8; HEADER_LEN] {
        let mut checksum = crc32fast::Hasher::new_with_initial(salt);
        checksum.update(
            [self.offset, self.record_len, self.content_len]
                .map(u32::to_le_bytes)
                .as_flattened(),
        );
        checksum.update(record);
        let header_fields = [
            u32::from_le_bytes(MAGIC),
            self.record_len,
            self.content_len,
            checksum.finalize(),
        ];
        let mut header = [0; HEADER_LEN];
        header.copy_from_slice(header_fields.map(u32::to_le_bytes).as_flattened());
        header
    }

    /// Returns the record bytes in `head`, if they are complete and match the header checksum.
    pub fn extract_record<'a>(&self, salt: u32, head: &'a [u8]) -> Option<&'a [u8]> {
        let (header, record) = head.get(..self.get_head_len())?.split_at(HEADER_LEN);
        (header == self.encode_header(salt, record)).then_some(record)
    }
}
