//! Re-encodes an outgoing message for an upstream that lacks 8BITMIME or SMTPUTF8.

use std::io::{self, BufRead, BufReader, Cursor, Seek, Write};
use std::path::Path;

use tokio::sync::{Mutex, MutexGuard};

use super::{BodySource, CHUNK_SIZE, OutgoingMessage};
use crate::mime::{MessageError, SmtpExtensions, downgrade_message, downgrade_message_in_chunks};
use crate::transport::memory_fallback::fall_back_to_memory;

/// Serializes the conversion of large messages, because conversion loads the entire message into
/// memory.
static CONVERSION_LOCK: Mutex<()> = Mutex::const_new(());
pub type ConversionGuard = MutexGuard<'static, ()>;

/// The outer error is a storage failure. The inner error means that the message cannot be
/// converted.
type ConversionResult = spool::Result<Result<OutgoingMessage, MessageError>>;

impl OutgoingMessage {
    /// Re-encodes the content that requires an SMTP extension missing from `extensions`. A large
    /// result is stored in an unnamed temporary file in `directory`.
    pub async fn convert_encoding(
        self,
        extensions: SmtpExtensions,
        directory: &Path,
    ) -> ConversionResult {
        if self.get_remaining_size() <= CHUNK_SIZE as u64 {
            return convert_in_memory(&self.into_bytes()?, extensions, None);
        }
        // The guard moves into the blocking task, which continues even if this future is dropped.
        let guard = CONVERSION_LOCK.lock().await;
        let directory = directory.to_owned();
        let conversion_task = tokio::task::spawn_blocking(move || {
            self.convert_large_message(extensions, &directory, guard)
        });
        conversion_task.await.map_err(io::Error::other)?
    }

    fn convert_large_message(
        self,
        extensions: SmtpExtensions,
        directory: &Path,
        guard: ConversionGuard,
    ) -> ConversionResult {
        let message_bytes = self.into_bytes()?;
        let file_result = convert_to_file(&message_bytes, extensions, directory);
        fall_back_to_memory(file_result.map(Ok), "the converted message", || {
            convert_in_memory(&message_bytes, extensions, Some(guard))
        })
    }

    /// Reads the header of a converted message of `size` bytes from `source`. The body is read on
    /// demand.
    fn from_reader(
        mut source: Box<dyn BufRead + Send + Sync>,
        size: u64,
        guard: Option<ConversionGuard>,
    ) -> io::Result<OutgoingMessage> {
        let mut first_chunk = Vec::new();
        while source.read_until(b'\n', &mut first_chunk)? > b"\r\n".len() {}
        Ok(OutgoingMessage {
            remaining_size: size - first_chunk.len() as u64,
            first_chunk,
            body_source: BodySource::Converted {
                body: source,
                _guard: guard,
            },
        })
    }
}

fn convert_to_file(
    message: &[u8],
    extensions: SmtpExtensions,
    directory: &Path,
) -> ConversionResult {
    let mut file = tempfile::tempfile_in(directory)?;
    let mut write_result = Ok(());
    let converted = downgrade_message_in_chunks(message, extensions, &mut |chunk| {
        if write_result.is_ok() {
            write_result = file.write_all(chunk);
        }
    });
    if let Err(error) = converted {
        return Ok(Err(error));
    }
    write_result?;
    let size = file.stream_position()?;
    file.rewind()?;
    Ok(Ok(OutgoingMessage::from_reader(
        Box::new(BufReader::new(file)),
        size,
        None,
    )?))
}

fn convert_in_memory(
    message: &[u8],
    extensions: SmtpExtensions,
    guard: Option<ConversionGuard>,
) -> ConversionResult {
    let converted = match downgrade_message(message, extensions) {
        Ok(converted) => converted,
        Err(error) => return Ok(Err(error)),
    };
    let size = converted.len() as u64;
    Ok(Ok(OutgoingMessage::from_reader(
        Box::new(Cursor::new(converted)),
        size,
        guard,
    )?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn large_message_conversion_matches_on_disk_and_in_memory() {
        let content = format!(
            "Subject: Hello\r\n\r\n{}",
            "Grüße\r\n".repeat(CHUNK_SIZE / 8)
        );
        let extensions = SmtpExtensions {
            has_8bitmime: false,
            has_smtputf8: false,
        };
        let expected = downgrade_message(content.as_bytes(), extensions).unwrap();
        let directory = tempfile::tempdir().unwrap();
        for directory in [directory.path(), &directory.path().join("absent")] {
            let source = Box::new(Cursor::new(content.clone()));
            let outgoing =
                OutgoingMessage::from_reader(source, content.len() as u64, None).unwrap();
            let converted = outgoing
                .convert_encoding(extensions, directory)
                .await
                .unwrap()
                .unwrap();
            assert_eq!(converted.get_remaining_size(), expected.len() as u64);
            assert!(converted.into_bytes().unwrap() == expected);
        }
    }
}
