//! The error type for the conversion of a MIME message to JSON API fields.

/// The reason that a message cannot be converted. Each error message is a clause that follows the
/// word "since".
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum ConversionError {
    #[error("it is signed or encrypted")]
    SignedOrEncrypted,
    #[error("it is a report, such as a bounce")]
    Report,
    #[error("it has an alternative that is neither text nor HTML, such as a calendar invitation")]
    UnsupportedAlternative,
    #[error("one of its parts cannot be decoded")]
    Undecodable,
    #[error("it has no single address in From")]
    InvalidFrom,
    #[error("it has {0}")]
    Unsupported(&'static str),
    /// All of several recipients are Bcc. The APIs require a `to` recipient, and moving them to
    /// `to` would disclose them to each other.
    #[error("it has only Bcc recipients, and each requires a separate request")]
    OnlyBcc,
}
