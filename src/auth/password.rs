//! Password verification against Argon2 hashes.

use std::collections::BTreeMap;

use argon2::{Argon2, PasswordVerifier};
use secrecy::{ExposeSecret, SecretSlice};
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;

/// Each verification occupies one core, and 19 MiB with the default Argon2 parameters.
const MAX_CONCURRENT_VERIFICATIONS: usize = 2;

/// An unverified username and password.
pub struct LoginCredentials {
    pub username: String,
    pub password: SecretSlice<u8>,
}

impl LoginCredentials {
    /// Returns `None` if `username` is not UTF-8.
    pub(super) fn from_bytes(username: Vec<u8>, password: Vec<u8>) -> Option<LoginCredentials> {
        Some(LoginCredentials {
            username: String::from_utf8(username).ok()?,
            password: password.into(),
        })
    }
}

/// Verifies passwords on the blocking pool, with bounded concurrency.
pub struct PasswordChecker(Semaphore);

impl Default for PasswordChecker {
    fn default() -> PasswordChecker {
        PasswordChecker::new()
    }
}

impl PasswordChecker {
    pub fn new() -> PasswordChecker {
        PasswordChecker(Semaphore::new(MAX_CONCURRENT_VERIFICATIONS))
    }

    /// Returns whether `credentials` match an entry of `logins`, which maps usernames to password
    /// hashes.
    pub async fn verify_credentials(
        &self,
        credentials: LoginCredentials,
        logins: &BTreeMap<String, String>,
    ) -> bool {
        let user_hash = logins.get(&credentials.username);
        // An unknown username is verified against another user's hash, so that timing does not
        // reveal which usernames exist.
        let Some(hash) = user_hash.or(logins.values().next()).cloned() else {
            return false;
        };
        let _permit = self.0.acquire().await;
        let verify =
            move || Argon2::default().verify_password(credentials.password.expose_secret(), &*hash);
        matches!(spawn_blocking(verify).await, Ok(Ok(()))) && user_hash.is_some()
    }
}
