//! Parses, repairs and rewrites messages, and builds DSNs.
//!
//! All functions are pure: they use no sockets, files or clocks. Input must have CRLF line endings,
//! except in `line_ending`. Content that needs no change is preserved byte for byte, so that
//! DKIM signatures remain valid.

mod address;
mod address_list;
mod addressing;
mod buffer;
mod content_fields;
mod control_headers;
mod downgrade;
mod dsn;
mod error;
mod field;
mod field_repair;
mod header;
mod limits;
mod line_ending;
mod mailbox;
mod parameters;
mod rewrite;
mod submission_headers;
#[cfg(test)]
mod tests;
mod transfer_encoding;

pub use address::{
    WildcardPattern, WildcardPatternError, convert_address_to_ascii, is_address,
    is_envelope_address, strip_source_route,
};
pub use addressing::{AddressingConfig, RewriteConfig};
pub use buffer::allocate_message_buffer;
pub use content_fields::{Charset, CharsetDetector};
pub use control_headers::ControlHeaders;
pub use downgrade::{
    BoundaryDelimiter, SmtpExtensions, downgrade_message, downgrade_message_in_chunks,
    parse_boundary_delimiter,
};
pub use dsn::Dsn;
pub use error::MessageError;
pub use field::{
    HeaderField, MimeEntity, decode_header_bytes, parse_fields, sanitize_field_value,
    sanitize_line, split_line_end, split_lines,
};
pub use header::MessageHeader;
pub use limits::{MAX_HEADER_SIZE, MAX_LINE_LEN, MAX_RECIPIENTS};
pub use line_ending::{LineEnding, scan_line, visit_lines};
pub use mailbox::{Mailbox, MailboxList, format_mailbox};
pub use parameters::ParameterizedValue;
pub use submission_headers::{CompletedHeader, ReceptionInfo, get_default_author};
pub use transfer_encoding::TransferEncoding;
