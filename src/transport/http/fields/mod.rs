//! Converts a MIME message to the equivalent fields of a JSON API. A message that the fields cannot
//! represent produces a `ConversionError`.

mod content;
mod error;
mod header;
mod part;
#[cfg(test)]
mod tests;

pub use error::ConversionError;
pub use header::MessageFields;
