//! Configuration of a mock provider.

use std::time::Duration;

use super::quota::MockQuota;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MockTlsMode {
    None,
    Starttls,
    Implicit,
}

#[derive(Clone)]
pub struct MockProviderConfig {
    /// One unit is consumed at each final dot.
    pub quota: Option<MockQuota>,
    pub tls: MockTlsMode,
    /// The required username, and its password or token.
    pub credentials: Option<(&'static str, &'static str)>,
    pub auth_mechanisms: &'static [&'static str],
    pub extensions: &'static [&'static str],
    /// Simulated round-trip time.
    pub latency: Duration,
    /// If false, only the counters are recorded, and the script receives no message content.
    pub records_details: bool,
}

impl Default for MockProviderConfig {
    fn default() -> MockProviderConfig {
        MockProviderConfig {
            quota: None,
            tls: MockTlsMode::None,
            credentials: None,
            auth_mechanisms: &["PLAIN", "LOGIN", "XOAUTH2"],
            extensions: &["PIPELINING", "8BITMIME", "SMTPUTF8"],
            latency: Duration::ZERO,
            records_details: true,
        }
    }
}
