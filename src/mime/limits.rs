//! Limits on the size and structure of a message.

/// Maximum size of a client's header in bytes, excluding the terminating blank line.
pub const MAX_HEADER_SIZE: usize = 256 * 1024;
/// Maximum length of a line in bytes, excluding the CRLF (RFC 5322 §2.1.1).
pub const MAX_LINE_LEN: usize = 998;
pub const MAX_RECIPIENTS: usize = 1000;
/// Maximum number of `Received` fields. More indicate a mail loop (RFC 5321 §6.3).
pub const MAX_HOPS: usize = 50;
/// Maximum MIME nesting depth that a downgrade processes. This bounds its stack usage and running
/// time.
pub const MAX_MIME_DEPTH: usize = 50;
