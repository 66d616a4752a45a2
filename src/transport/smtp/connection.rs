//! SMTP transactions on an established connection.
//!
//! Only [`SmtpConnection::send_final_dot`] can deliver a message. If any other call is cancelled,
//! the connection is no longer reusable, and closing it aborts the transaction.
//!
//! The `send` method of `mail-send` is not used, because it modifies the content and stops at the
//! first refused recipient.

use std::io;
use std::time::Duration;

use smtp_proto::{EXT_8BIT_MIME, EXT_PIPELINING, EXT_SIZE, EXT_SMTP_UTF8};

use super::framed_stream::{FramedStream, SHORT_TIMEOUT};
use super::reply::SmtpReply;
use crate::mime::SmtpExtensions;
use crate::net::stream::BoxedStream;
use crate::transport::activity::ActivityTracker;

// The timeouts of RFC 5321 §4.5.3.2.
const COMMAND_TIMEOUT: Duration = Duration::from_mins(5);
const DOT_TIMEOUT: Duration = Duration::from_mins(10);
/// Timeout for the pipelined replies after a refused MAIL. It is short because the refusal may
/// contain a retry delay, which must be reported promptly.
const PIPELINED_REPLY_TIMEOUT: Duration = Duration::from_millis(100);

/// The arguments of the MAIL and RCPT commands. The addresses must be safe inside angle brackets.
#[derive(Clone)]
pub struct SmtpEnvelope {
    pub sender: String,
    pub recipients: Vec<String>,
    pub size: Option<u64>,
    pub is_8bit: bool,
    pub is_utf8: bool,
}

impl SmtpEnvelope {
    /// Returns whether a server with `extensions` accepts the message without conversion.
    pub fn is_supported_by(&self, extensions: SmtpExtensions) -> bool {
        (extensions.has_8bitmime || !self.is_8bit) && (extensions.has_smtputf8 || !self.is_utf8)
    }
}

/// The replies to MAIL, RCPT and DATA, excluding those that only result from an earlier refusal.
pub enum EnvelopeReplies {
    SenderRefused(SmtpReply),
    /// `rcpt_replies` has one reply for each RCPT that the server answered. `data_reply` is set
    /// only if a recipient was accepted.
    SenderAccepted {
        rcpt_replies: Vec<SmtpReply>,
        data_reply: Option<SmtpReply>,
    },
}

/// A connection failure, with the server's final reply if it sent one.
#[derive(Debug)]
pub struct ConnectionLost {
    pub error: io::Error,
    pub reply: Option<SmtpReply>,
}

impl From<io::Error> for ConnectionLost {
    fn from(error: io::Error) -> ConnectionLost {
        ConnectionLost { error, reply: None }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum ConnectionPhase {
    Ready,
    /// The envelope of the next transaction was pipelined after the previous final dot.
    EnvelopePipelined,
    NeedsReset,
    /// Replies or content are outstanding. After a 354 reply, a dot would deliver an empty message,
    /// so the transaction can only be aborted by closing the connection.
    Busy,
}

/// An SMTP client connection that has completed the greeting, TLS and authentication.
pub struct SmtpConnection {
    stream: FramedStream,
    extension_flags: u32,
    phase: ConnectionPhase,
    is_at_line_start: bool,
}

impl SmtpConnection {
    /// `extension_flags` is a bit set of the `smtp_proto::EXT_*` constants.
    pub fn new(stream: BoxedStream, extension_flags: u32) -> SmtpConnection {
        SmtpConnection::from_framed_stream(
            FramedStream::new(stream, ActivityTracker::default()),
            extension_flags,
        )
    }

    pub(super) fn from_framed_stream(stream: FramedStream, extension_flags: u32) -> SmtpConnection {
        SmtpConnection {
            stream,
            extension_flags,
            phase: ConnectionPhase::Ready,
            is_at_line_start: true,
        }
    }

    pub(super) fn get_activity_tracker(&self) -> ActivityTracker {
        self.stream.activity.clone()
    }

    pub fn get_extensions(&self) -> SmtpExtensions {
        SmtpExtensions {
            has_8bitmime: self.has_extension(EXT_8BIT_MIME),
            has_smtputf8: self.has_extension(EXT_SMTP_UTF8),
        }
    }

    pub fn can_pipeline(&self) -> bool {
        self.has_extension(EXT_PIPELINING)
    }

    /// Returns whether the connection can start a transaction for any message.
    pub fn is_reusable(&self) -> bool {
        !self.stream.is_closed
            && matches!(
                self.phase,
                ConnectionPhase::Ready | ConnectionPhase::NeedsReset
            )
    }

    /// Returns whether the connection is open and reserved for the envelope that
    /// [`SmtpConnection::send_final_dot`] pipelined.
    pub fn has_pipelined_envelope(&self) -> bool {
        !self.stream.is_closed && self.phase == ConnectionPhase::EnvelopePipelined
    }

    /// Sends MAIL, RCPT and DATA for `envelope`, unless [`SmtpConnection::send_final_dot`] already
    /// pipelined them, and reads the replies.
    pub async fn send_envelope(
        &mut self,
        envelope: &SmtpEnvelope,
    ) -> Result<EnvelopeReplies, ConnectionLost> {
        let phase = std::mem::replace(&mut self.phase, ConnectionPhase::Busy);
        if phase == ConnectionPhase::NeedsReset {
            let reply = self.stream.send_command("RSET", COMMAND_TIMEOUT).await?;
            if reply.code == 421 {
                return Ok(EnvelopeReplies::SenderRefused(reply));
            } else if !reply.is_positive() {
                return Err(io::Error::other(reply.text).into());
            }
        }
        if self.can_pipeline() && phase != ConnectionPhase::EnvelopePipelined {
            self.write_envelope(envelope);
        }
        let mail_reply = self
            .execute_command(&self.format_mail_command(envelope), COMMAND_TIMEOUT)
            .await?;
        let mut rcpt_replies = Vec::new();
        let data_reply = self
            .read_rcpt_and_data_replies(envelope, &mail_reply, &mut rcpt_replies)
            .await;
        let data_reply = match data_reply {
            // If the connection closes after a refusal, report the refusal and not the I/O error.
            Err(_)
                if !rcpt_replies
                    .iter()
                    .chain([&mail_reply])
                    .all(SmtpReply::is_positive) =>
            {
                None
            }
            data_reply => data_reply?,
        };
        if data_reply.as_ref().is_none_or(|reply| reply.code != 354) {
            self.phase = ConnectionPhase::NeedsReset;
        }
        self.is_at_line_start = true;
        if !mail_reply.is_positive() {
            return Ok(EnvelopeReplies::SenderRefused(mail_reply));
        }
        let data_reply = data_reply.filter(|_| rcpt_replies.iter().any(SmtpReply::is_positive));
        Ok(EnvelopeReplies::SenderAccepted {
            rcpt_replies,
            data_reply,
        })
    }

    /// Sends a `chunk` of content with dot-stuffing (RFC 5321 §4.5.2).
    pub async fn write_content(&mut self, chunk: &[u8]) -> Result<(), ConnectionLost> {
        let Err(error) = self.write_dot_stuffed(chunk).await else {
            return Ok(());
        };
        // A server often sends a reply before it closes the connection on an oversized message.
        let final_reply = self.stream.read_reply(SHORT_TIMEOUT).await.ok();
        let reply = final_reply.filter(|reply| reply.code >= 400);
        Err(ConnectionLost { error, reply })
    }

    /// Sends the final dot and returns its reply. `next_envelope` is pipelined after the dot, which
    /// saves a round trip (RFC 2920 §3.1).
    pub async fn send_final_dot(
        &mut self,
        next_envelope: Option<&SmtpEnvelope>,
    ) -> io::Result<SmtpReply> {
        if !self.is_at_line_start {
            self.stream.write_command("");
        }
        self.stream.write_command(".");
        if let Some(next_envelope) = next_envelope {
            self.write_envelope(next_envelope);
        }
        let reply = self.stream.read_reply(DOT_TIMEOUT).await?;
        self.phase = next_envelope.map_or(ConnectionPhase::Ready, |_| {
            ConnectionPhase::EnvelopePipelined
        });
        Ok(reply)
    }

    /// Closes the connection, and sends QUIT first if it is reusable.
    pub async fn send_quit(mut self) {
        if !self.is_reusable() {
            return;
        }
        let quit_reply = self.stream.send_command("QUIT", SHORT_TIMEOUT).await;
        if let Err(error) = quit_reply.and(self.stream.shutdown_stream().await) {
            tracing::debug!(%error, "cannot close the SMTP connection gracefully");
        }
    }

    fn has_extension(&self, extension: u32) -> bool {
        self.extension_flags & extension != 0
    }

    fn write_envelope(&mut self, envelope: &SmtpEnvelope) {
        self.stream
            .write_command(&self.format_mail_command(envelope));
        for address in &envelope.recipients {
            self.stream.write_command(&format_rcpt_command(address));
        }
        self.stream.write_command("DATA");
    }

    fn format_mail_command(&self, envelope: &SmtpEnvelope) -> String {
        let mut command = format!("MAIL FROM:<{}>", envelope.sender);
        if let Some(size) = envelope.size.filter(|_| self.has_extension(EXT_SIZE)) {
            command += &format!(" SIZE={size}");
        }
        if envelope.is_8bit && self.has_extension(EXT_8BIT_MIME) {
            command += " BODY=8BITMIME";
        }
        if envelope.is_utf8 && self.has_extension(EXT_SMTP_UTF8) {
            command += " SMTPUTF8";
        }
        command
    }

    /// Appends the RCPT replies to `rcpt_replies`, and returns the DATA reply if that command is
    /// reached. The server replies to pipelined commands even after a refusal.
    async fn read_rcpt_and_data_replies(
        &mut self,
        envelope: &SmtpEnvelope,
        mail_reply: &SmtpReply,
        rcpt_replies: &mut Vec<SmtpReply>,
    ) -> io::Result<Option<SmtpReply>> {
        let timeout = match (mail_reply.is_positive(), self.can_pipeline()) {
            (true, _) => COMMAND_TIMEOUT,
            (false, true) => PIPELINED_REPLY_TIMEOUT,
            (false, false) => return Ok(None),
        };
        for address in &envelope.recipients {
            if self.stream.is_closed {
                break;
            }
            rcpt_replies.push(
                self.execute_command(&format_rcpt_command(address), timeout)
                    .await?,
            );
        }
        let has_accepted_recipient = rcpt_replies.iter().any(SmtpReply::is_positive);
        if self.stream.is_closed || !has_accepted_recipient && !self.can_pipeline() {
            return Ok(None);
        }
        self.execute_command("DATA", timeout).await.map(Some)
    }

    /// Returns the reply to `command`. Sends `command` first unless it was already pipelined.
    async fn execute_command(&mut self, command: &str, timeout: Duration) -> io::Result<SmtpReply> {
        if !self.can_pipeline() {
            self.stream.write_command(command);
        }
        self.stream.read_reply(timeout).await
    }

    async fn write_dot_stuffed(&mut self, chunk: &[u8]) -> io::Result<()> {
        if self.is_at_line_start && chunk.starts_with(b".") {
            self.stream.write_content(b".").await?;
        }
        // Each slice ends with the leading dot of a line and the next slice starts with the same
        // dot, which doubles it.
        let mut start = 0;
        for line_feed in memchr::memmem::find_iter(chunk, b"\n.") {
            self.stream
                .write_content(&chunk[start..line_feed + 2])
                .await?;
            start = line_feed + 1;
        }
        if let Some(&last) = chunk.last() {
            self.is_at_line_start = last == b'\n';
        }
        self.stream.write_content(&chunk[start..]).await
    }
}

fn format_rcpt_command(address: &str) -> String {
    format!("RCPT TO:<{address}>")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

    use super::*;

    /// Returns the bytes that the server receives when `content` is written in chunks of
    /// `chunk_size` bytes.
    #[tokio::main(flavor = "current_thread")]
    async fn capture_sent_bytes(content: &str, chunk_size: usize) -> String {
        let (client_stream, mut server_stream) = duplex(1 << 20);
        server_stream.write_all(b"250\r\n").await.unwrap();
        let mut connection = SmtpConnection::new(Box::new(client_stream), 0);
        for chunk in content.as_bytes().chunks(chunk_size) {
            connection.write_content(chunk).await.unwrap();
        }
        connection.send_final_dot(None).await.unwrap();
        drop(connection);
        let mut received = String::new();
        server_stream.read_to_string(&mut received).await.unwrap();
        received
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn dot_stuffing_is_independent_of_chunk_boundaries(
            lines in prop::collection::vec("[.L]{0,2}", 0..8),
            chunk_size in prop_oneof![1..5_usize, 40_000..100_000_usize],
        ) {
            let long_text = "x".repeat(chunk_size.min(40_000));
            let lines = lines.iter().map(|line| line.replace('L', &long_text) + "\r\n");
            let dot_stuff = |line: String| if line.starts_with('.') { format!(".{line}") } else { line };
            let expected = String::from_iter(lines.clone().map(dot_stuff)) + ".\r\n";
            prop_assert!(capture_sent_bytes(&String::from_iter(lines), chunk_size) == expected);
        }
    }
}
