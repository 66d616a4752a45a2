//! An HTTP request body that is buffered completely and then streamed in chunks.

use std::io::{self, Read, Seek, Write};
use std::iter;
use std::path::Path;

use ring::digest::{Context, SHA256};
use tempfile::SpooledTempFile;

use crate::transport::activity::ActivityTracker;

const CHUNK_SIZE: u64 = 64 << 10;

pub struct RequestBody {
    buffer: SpooledTempFile,
    size: u64,
    hasher: Context,
}

impl RequestBody {
    /// Creates an empty body that spills to an unnamed temporary file in `directory` when it
    /// exceeds `max_memory_size` bytes.
    pub fn new(max_memory_size: usize, directory: &Path) -> RequestBody {
        RequestBody {
            buffer: tempfile::spooled_tempfile_in(max_memory_size, directory),
            size: 0,
            hasher: Context::new(&SHA256),
        }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// Returns the SHA-256 digest of the body in hexadecimal.
    pub fn compute_sha256(&self) -> String {
        self.hasher
            .clone()
            .finish()
            .as_ref()
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect()
    }

    /// Converts the body to a stream that records `activity` each time the connection reads a
    /// chunk.
    pub fn into_stream(mut self, activity: ActivityTracker) -> io::Result<reqwest::Body> {
        self.buffer.rewind()?;
        let chunks = iter::from_fn(move || {
            activity.record_activity();
            let mut chunk = Vec::with_capacity(self.size.min(CHUNK_SIZE) as usize);
            let read_result = (&mut self.buffer).take(CHUNK_SIZE).read_to_end(&mut chunk);
            read_result
                .map(|len| (len > 0).then_some(chunk))
                .transpose()
        });
        Ok(reqwest::Body::wrap_stream(futures_util::stream::iter(
            chunks,
        )))
    }
}

impl Write for RequestBody {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.buffer.write_all(bytes)?;
        self.hasher.update(bytes);
        self.size += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.buffer.flush()
    }
}
