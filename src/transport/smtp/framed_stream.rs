//! Buffered SMTP command output and reply input, with a timeout on each operation.
//!
//! Small writes are buffered until a reply is read, so a pipelined command group is sent in one
//! packet. Dropping a `FramedStream` discards the buffer.
//!
//! The `read` method of `mail-send` is not used, because it discards pipelined replies, and fails
//! on a reply that exceeds 4 KiB or contains only a code.

use std::io;
use std::time::Duration;

use mail_send::SmtpClient;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::time::timeout;

use super::reply::{ReplyLine, SmtpReply};
use crate::net::stream::{AsyncReadWrite, BoxedStream};
use crate::transport::activity::ActivityTracker;

/// The data block timeout of RFC 5321 §4.5.3.2.5.
const WRITE_TIMEOUT: Duration = Duration::from_mins(3);
/// Timeout for non-essential operations, such as reading the reply to QUIT.
pub const SHORT_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_REPLY_SIZE: u64 = 1 << 20;
/// Content of at least this size in bytes is written without copying. Smaller content is buffered
/// up to this size.
const WRITE_BUFFER_SIZE: usize = 32 << 10;

pub struct FramedStream<S = BoxedStream> {
    inner: BufReader<S>,
    write_buffer: Vec<u8>,
    pub activity: ActivityTracker,
    /// `true` after an I/O error or a 421 reply.
    pub is_closed: bool,
}

impl<S: AsyncReadWrite> FramedStream<S> {
    pub fn new(stream: S, activity: ActivityTracker) -> FramedStream<S> {
        FramedStream {
            inner: BufReader::new(stream),
            write_buffer: Vec::new(),
            activity,
            is_closed: false,
        }
    }

    /// Returns the underlying stream and discards buffered input, which must not be mistaken for
    /// data received over TLS (RFC 3207 §4.2).
    pub fn into_inner(self) -> S {
        self.inner.into_inner()
    }

    /// Borrows the stream as a `mail-send` client. `write_buffer` must be empty.
    pub fn as_smtp_client(&mut self, timeout: Duration) -> SmtpClient<impl AsyncReadWrite> {
        SmtpClient {
            stream: &mut self.inner,
            timeout,
        }
    }

    /// Appends `command` and CRLF to `write_buffer`, without sending it.
    pub fn write_command(&mut self, command: &str) {
        self.write_buffer.extend_from_slice(command.as_bytes());
        self.write_buffer.extend_from_slice(b"\r\n");
    }

    pub async fn write_content(&mut self, content: &[u8]) -> io::Result<()> {
        if content.len() >= WRITE_BUFFER_SIZE {
            self.drain_write_buffer().await?;
            return self.write_all_bytes(content).await;
        }
        self.write_buffer.extend_from_slice(content);
        if self.write_buffer.len() >= WRITE_BUFFER_SIZE {
            self.drain_write_buffer().await?;
        }
        Ok(())
    }

    pub async fn send_command(
        &mut self,
        command: &str,
        timeout: Duration,
    ) -> io::Result<SmtpReply> {
        self.write_command(command);
        self.read_reply(timeout).await
    }

    pub async fn read_reply(&mut self, timeout: Duration) -> io::Result<SmtpReply> {
        let (code, bytes) = self.read_raw_reply(timeout).await?;
        Ok(SmtpReply::from_wire(code, &bytes))
    }

    /// Flushes the output, then reads a reply within `timeout`. Returns its code and its raw lines.
    pub async fn read_raw_reply(&mut self, timeout: Duration) -> io::Result<(u16, Vec<u8>)> {
        let reply = match self.flush_stream().await {
            Ok(()) => run_with_timeout(timeout, self.read_reply_lines()).await,
            // A server often sends a reply before it closes the connection.
            Err(error) => run_with_timeout(SHORT_TIMEOUT, self.read_reply_lines())
                .await
                .or(Err(error)),
        };
        // RFC 5321 §3.8: after 421 the server closes the connection.
        self.is_closed |= matches!(reply, Err(_) | Ok((421, _)));
        reply
    }

    pub async fn shutdown_stream(&mut self) -> io::Result<()> {
        run_with_timeout(SHORT_TIMEOUT, self.inner.shutdown()).await
    }

    async fn flush_stream(&mut self) -> io::Result<()> {
        if self.is_closed {
            return Err(io::ErrorKind::NotConnected.into());
        }
        self.drain_write_buffer().await?;
        let flush_result = run_with_timeout(WRITE_TIMEOUT, self.inner.flush()).await;
        flush_result.inspect_err(|_| self.is_closed = true)
    }

    async fn drain_write_buffer(&mut self) -> io::Result<()> {
        let mut write_buffer = std::mem::take(&mut self.write_buffer);
        self.write_all_bytes(&write_buffer).await?;
        write_buffer.clear();
        self.write_buffer = write_buffer;
        Ok(())
    }

    async fn write_all_bytes(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            match run_with_timeout(WRITE_TIMEOUT, self.inner.write(bytes)).await {
                Ok(written_size @ 1..) => bytes = &bytes[written_size..],
                write_result => {
                    self.is_closed = true;
                    return Err(write_result
                        .err()
                        .unwrap_or(io::ErrorKind::WriteZero.into()));
                }
            }
            self.activity.record_activity();
        }
        Ok(())
    }

    async fn read_reply_lines(&mut self) -> io::Result<(u16, Vec<u8>)> {
        let mut stream = (&mut self.inner).take(MAX_REPLY_SIZE);
        let mut bytes = Vec::new();
        loop {
            let line_start = bytes.len();
            stream.read_until(b'\n', &mut bytes).await?;
            let line = &bytes[line_start..];
            if !line.ends_with(b"\n") && stream.limit() > 0 {
                return Err(io::Error::other("the provider closed the connection"));
            }
            match ReplyLine::from_bytes(line) {
                Some(ReplyLine::Continued) => {}
                Some(ReplyLine::Last { code }) => {
                    self.activity.record_activity();
                    return Ok((code, bytes));
                }
                None => return Err(io::Error::other("the reply is not SMTP")),
            }
        }
    }
}

pub async fn run_with_timeout<T>(
    duration: Duration,
    future: impl Future<Output = io::Result<T>>,
) -> io::Result<T> {
    let to_timeout_error = |_| Err(io::ErrorKind::TimedOut.into());
    timeout(duration, future)
        .await
        .unwrap_or_else(to_timeout_error)
}
