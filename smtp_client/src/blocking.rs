//! An SMTP client with blocking I/O.

use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};

use crate::wire_format::{is_last_reply_line, write_content};

const CONTENT_BUFFER_BYTES: usize = 64 << 10;

/// The client end of an SMTP connection. Writes and reads are separate calls, so the caller decides
/// what is pipelined. Timeouts are those of the stream.
pub struct BlockingSmtpClient<S>(BufReader<S>);

/// The unparsed lines of one reply, without their line endings.
#[derive(Debug, Default, PartialEq)]
pub struct RawReply {
    pub continuation_lines: Vec<String>,
    pub last_line: String,
}

impl<S: Read + Write> BlockingSmtpClient<S> {
    pub fn new(stream: S) -> BlockingSmtpClient<S> {
        BlockingSmtpClient(BufReader::new(stream))
    }

    /// Returns the stream, for example to start TLS. Buffered input is discarded.
    pub fn into_stream(self) -> S {
        self.0.into_inner()
    }

    /// Writes `bytes` verbatim.
    pub fn write_bytes(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.0.get_mut().write_all(bytes)
    }

    /// Writes `commands`, each followed by CRLF, in one write.
    pub fn write_commands(&mut self, commands: &[impl AsRef<str>]) -> io::Result<()> {
        let text: String = commands
            .iter()
            .flat_map(|command| [command.as_ref(), "\r\n"])
            .collect();
        self.write_bytes(text.as_bytes())
    }

    /// Writes the dot-stuffed `content`, the final dot and QUIT. A small message takes one write.
    pub fn write_content_and_quit(&mut self, content: &[u8]) -> io::Result<()> {
        let mut output = BufWriter::with_capacity(CONTENT_BUFFER_BYTES, self.0.get_mut());
        write_content(&mut output, content)?;
        output.write_all(b"QUIT\r\n")?;
        output.flush()
    }

    /// Reads one reply. Returns `None` if the stream ends before the reply's last line.
    pub fn read_reply(&mut self) -> io::Result<Option<RawReply>> {
        let mut continuation_lines = Vec::new();
        for line in self.0.by_ref().lines() {
            let line = line?;
            if is_last_reply_line(&line) {
                return Ok(Some(RawReply {
                    continuation_lines,
                    last_line: line,
                }));
            }
            continuation_lines.push(line);
        }
        Ok(None)
    }
}
