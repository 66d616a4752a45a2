//! Symmetric webhook signatures, as specified by <https://www.standardwebhooks.com>.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD};
use ring::hmac;

/// The minimum secret length that the specification allows.
const MIN_SECRET_BYTES: usize = 24;

pub struct WebhookSigner(hmac::Key);

impl WebhookSigner {
    /// Parses `secret`: base64 with an optional `whsec_` prefix. Returns `None` if it is invalid or
    /// too short.
    pub fn new(secret: &str) -> Option<WebhookSigner> {
        let encoded = secret.strip_prefix("whsec_").unwrap_or(secret);
        let key = STANDARD_NO_PAD.decode(encoded.trim_end_matches('=')).ok()?;
        (key.len() >= MIN_SECRET_BYTES)
            .then(|| WebhookSigner(hmac::Key::new(hmac::HMAC_SHA256, &key)))
    }

    /// Returns the `webhook-signature` header value for the event `id`, `timestamp` (Unix seconds)
    /// and `body`.
    pub fn sign_payload(&self, id: &str, timestamp: i64, body: &str) -> String {
        let tag = hmac::sign(&self.0, format!("{id}.{timestamp}.{body}").as_bytes());
        format!("v1,{}", STANDARD.encode(tag))
    }
}
