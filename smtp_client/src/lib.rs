//! A minimal SMTP client for a local server.
//!
//! [`BlockingSmtpClient`] works on any `Read + Write` stream. The wire format functions need no
//! socket, so an asynchronous client can use them too.

mod blocking;
mod wire_format;

pub use blocking::{BlockingSmtpClient, RawReply};
pub use wire_format::{format_envelope_commands, is_last_reply_line, write_content};

#[cfg(test)]
mod tests;
