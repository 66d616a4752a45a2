//! Encodes the scheduler's types as the spool's tagged CBOR records, and decodes them.

pub mod cbor;
pub mod conversions;
pub mod envelope;
pub mod state;
