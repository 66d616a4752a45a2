//! Removes secrets from text that a server may have echoed.

/// Replaces each occurrence of `secret` in `text` with `***`, unless `secret` is shorter than 6
/// bytes.
pub fn redact_secret(text: &str, secret: &str) -> String {
    // Redacting a very short secret would reveal it through the gaps in the surrounding text.
    if secret.len() < 6 {
        text.into()
    } else {
        text.replace(secret, "***")
    }
}
