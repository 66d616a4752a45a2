//! A buffered SMTP stream for either client or server: reads and writes lines and message content.
//!
//! Output is buffered until more input must be read, so a pipelined group costs one write and one
//! `latency`.

use std::io;
use std::time::Duration;

use memchr::memmem;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio_rustls::{TlsAcceptor, TlsConnector};

pub trait MockIo: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> MockIo for T {}

type BoxedMockIo = Box<dyn MockIo>;

const READ_SIZE: usize = 64 << 10;
const END_OF_CONTENT: &[u8] = b"\r\n.\r\n";

pub struct BufferedSmtpStream {
    stream: BoxedMockIo,
    latency: Duration,
    input: Vec<u8>,
    /// Offset of the first unread byte in `input`.
    read_offset: usize,
    output: Vec<u8>,
}

impl BufferedSmtpStream {
    pub fn new(stream: BoxedMockIo, latency: Duration) -> BufferedSmtpStream {
        BufferedSmtpStream {
            stream,
            latency,
            input: Vec::new(),
            read_offset: 0,
            output: Vec::new(),
        }
    }

    pub async fn accept_tls(mut self, acceptor: &TlsAcceptor) -> io::Result<BufferedSmtpStream> {
        self.flush_output().await?;
        Ok(BufferedSmtpStream::new(
            Box::new(acceptor.accept(self.stream).await?),
            self.latency,
        ))
    }

    pub async fn connect_tls(self, connector: &TlsConnector) -> io::Result<BufferedSmtpStream> {
        let server_name = "localhost".try_into().map_err(io::Error::other)?;
        let stream = connector.connect(server_name, self.stream).await?;
        Ok(BufferedSmtpStream::new(Box::new(stream), self.latency))
    }

    pub fn write_line(&mut self, line: &str) {
        self.output.extend(line.as_bytes());
        self.output.extend(b"\r\n");
    }

    /// Buffers `content` with dot-stuffing, followed by the final dot.
    pub fn write_content(&mut self, content: &[u8]) -> io::Result<()> {
        smtp_client::write_content(&mut self.output, content)
    }

    pub async fn read_line(&mut self) -> io::Result<String> {
        let length = self.read_until_delimiter(b"\r\n").await?;
        let line = String::from_utf8_lossy(&self.input[self.read_offset..][..length]).into();
        self.read_offset += length + 2;
        Ok(line)
    }

    /// Reads the message content, which is returned still dot-stuffed. Call it directly after
    /// reading the `DATA` line.
    pub async fn read_content(&mut self) -> io::Result<&[u8]> {
        // Include the CRLF of the DATA command, so that the terminator of an empty message matches.
        self.read_offset -= 2;
        let length = self.read_until_delimiter(END_OF_CONTENT).await?;
        let content = &self.input[self.read_offset + 2..][..length];
        self.read_offset += length + END_OF_CONTENT.len();
        Ok(content)
    }

    /// Like [`BufferedSmtpStream::read_content`], but discards the content.
    pub async fn skip_content(&mut self) -> io::Result<()> {
        self.read_offset -= 2;
        loop {
            let unread = &self.input[self.read_offset..];
            if let Some(offset) = memmem::find(unread, END_OF_CONTENT) {
                self.read_offset += offset + END_OF_CONTENT.len();
                return Ok(());
            }
            self.read_offset += unread.len().saturating_sub(END_OF_CONTENT.len());
            self.fill_buffer().await?;
        }
    }

    pub async fn flush_output(&mut self) -> io::Result<()> {
        if self.output.is_empty() {
            return Ok(());
        }
        if !self.latency.is_zero() {
            tokio::time::sleep(self.latency).await;
        }
        self.stream.write_all(&self.output).await?;
        self.output.clear();
        self.stream.flush().await
    }

    /// Reads until the unread input contains `delimiter`, and returns its offset from
    /// `read_offset`.
    async fn read_until_delimiter(&mut self, delimiter: &[u8]) -> io::Result<usize> {
        let mut searched_length = 0;
        loop {
            let unread = &self.input[self.read_offset..];
            if let Some(offset) = memmem::find(&unread[searched_length..], delimiter) {
                return Ok(searched_length + offset);
            }
            searched_length = unread.len().saturating_sub(delimiter.len());
            self.fill_buffer().await?;
        }
    }

    async fn fill_buffer(&mut self) -> io::Result<()> {
        self.input.drain(..std::mem::take(&mut self.read_offset));
        self.input.reserve(READ_SIZE);
        self.flush_output().await?;
        match self.stream.read_buf(&mut self.input).await? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ => Ok(()),
        }
    }
}
