//! Authenticates clients: decodes their credentials, and verifies them against password hashes.

mod password;
mod sasl;

pub use password::{LoginCredentials, PasswordChecker};
pub use sasl::{AuthMechanism, SaslState, SaslStep};
