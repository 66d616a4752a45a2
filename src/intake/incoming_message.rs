//! Buffers a message's content as it is received. The header stays in memory, so validating it
//! needs no disk read.

use spool::MessageBuffer;

use super::error::IntakeError;
use crate::mime::{
    Charset, CharsetDetector, MAX_LINE_LEN, MessageHeader, split_lines, visit_lines,
};

/// Initial capacity of the header buffer, which is sufficient for most headers.
const INITIAL_HEADER_CAPACITY: usize = 2 << 10;

/// A message whose content is still being received.
pub struct IncomingMessage {
    size: u64,
    /// The content through the first blank line, limited to about
    /// [`MessageHeader::PARSE_WINDOW_SIZE`] bytes.
    prefix: Vec<u8>,
    /// The content after `prefix`. After an error, further content is discarded, because the client
    /// receives a reply only at the end of data.
    remainder: Result<MessageBuffer, IntakeError>,
    charset_detector: CharsetDetector,
    /// Whether any line exceeds [`MAX_LINE_LEN`] bytes. The code that splits the lines sets this.
    pub has_long_line: bool,
}

/// The complete content of a message: `prefix` followed by `remainder`.
pub struct ReceivedContent {
    pub prefix: Vec<u8>,
    pub remainder: MessageBuffer,
    pub remainder_charset: Charset,
}

impl IncomingMessage {
    pub(super) fn new(remainder: MessageBuffer) -> IncomingMessage {
        IncomingMessage {
            size: 0,
            prefix: Vec::new(),
            remainder: Ok(remainder),
            charset_detector: CharsetDetector::default(),
            has_long_line: false,
        }
    }

    /// Returns the number of bytes received, including discarded bytes.
    pub fn size(&self) -> u64 {
        self.size
    }

    /// Appends `bytes`, whose line endings must all be CRLF. Records an error if the total exceeds
    /// `max_size` bytes. For a large message, this performs blocking file I/O.
    pub fn append_bytes(&mut self, mut bytes: &[u8], max_size: u64) {
        self.size += bytes.len() as u64;
        let Ok(remainder) = &mut self.remainder else {
            return;
        };
        if self.size > max_size {
            self.remainder = Err(IntakeError::TooLarge(max_size));
            return;
        }
        if remainder.get_size() == 0 && !bytes.is_empty() {
            self.prefix
                .reserve(INITIAL_HEADER_CAPACITY.saturating_sub(self.prefix.len()));
            bytes = extend_to_blank_line(&mut self.prefix, bytes, MessageHeader::PARSE_WINDOW_SIZE);
        }
        self.charset_detector.scan_chunk(bytes);
        if let Err(error) = remainder.append_bytes(bytes) {
            self.remainder = Err(error.into());
        }
    }

    /// Appends the complete lines in `text`, converting LF, CR and CR CR LF line endings to CRLF.
    pub(super) fn append_lines(&mut self, text: &[u8], max_size: u64) {
        visit_lines(text, |line| {
            self.has_long_line |= line.len() > MAX_LINE_LEN;
            self.append_bytes(line, max_size);
            self.append_bytes(b"\r\n", max_size);
        });
    }

    pub(super) fn into_content(self) -> Result<ReceivedContent, IntakeError> {
        Ok(ReceivedContent {
            prefix: self.prefix,
            remainder: self.remainder?,
            remainder_charset: self.charset_detector.get_charset(),
        })
    }
}

/// Appends from `bytes` to `prefix` until `prefix` ends in a blank line or has `max_len` bytes, and
/// returns the unconsumed bytes. Exceeds `max_len` by up to 3 bytes to avoid splitting a UTF-8
/// character.
pub fn extend_to_blank_line<'a>(
    prefix: &mut Vec<u8>,
    mut bytes: &'a [u8],
    max_len: usize,
) -> &'a [u8] {
    while let Some(&next_byte) = bytes.first()
        && prefix != b"\r\n"
        && !prefix.ends_with(b"\r\n\r\n")
    {
        let is_mid_character = (0x80..0xC0).contains(&next_byte);
        let take_len = match max_len.saturating_sub(prefix.len()) {
            0 if is_mid_character && prefix.len() - max_len < 3 => 1,
            0 => break,
            take_len => take_len.min(bytes.len()),
        };
        let line = split_lines(&bytes[..take_len]).next().unwrap_or_default();
        prefix.extend_from_slice(line);
        bytes = &bytes[line.len()..];
    }
    bytes
}
