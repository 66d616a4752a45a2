//! OAuth access tokens (RFC 6749): fetched on demand, shared by all connections, and renewed before
//! they expire.
//!
//! A server may rotate the refresh token on each use. The latest one is saved in the spool
//! directory, and is used as long as `refresh_token_file` still contains the token from which it
//! was derived.

mod error;
mod token_file;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, io};

use reqwest::Client;
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use tokio::sync::Mutex;

pub use error::TokenError;

use super::redaction::redact_secret;
use crate::config::{self, OAuthConfig, ReferencedFile};
use crate::mime::sanitize_line;
use crate::net::http_client;
use token_file::{build_token_path, save_refresh_token};

const TOKEN_REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
/// The token lifetime if the response has no valid `expires_in`.
const DEFAULT_TOKEN_LIFETIME: Duration = Duration::from_mins(10);

/// Fetches and caches the access token of an upstream.
pub struct TokenProvider(Arc<Mutex<OAuthSession>>);

struct OAuthSession {
    oauth_config: OAuthConfig,
    client: Client,
    spool_directory: PathBuf,
    /// The destination path and value of a rotated refresh token that could not be saved.
    unsaved_refresh_token: Option<(PathBuf, SecretString)>,
    access_token: Option<AccessToken>,
}

struct AccessToken {
    secret: SecretString,
    renew_at: Instant,
}

/// A successful token response (RFC 6749 §5.1).
#[derive(Deserialize)]
struct TokenResponse {
    access_token: String,
    /// A number of seconds, which some servers encode as a string.
    #[serde(default)]
    expires_in: serde_json::Value,
    refresh_token: Option<String>,
}

impl TokenProvider {
    /// Checks that the secrets in `oauth_config` are readable. `ca_file` has the upstream's
    /// additional CAs. Rotated refresh tokens are saved in `spool_directory`.
    pub fn new(
        oauth_config: &OAuthConfig,
        ca_file: Option<&ReferencedFile>,
        spool_directory: &Path,
    ) -> Result<TokenProvider, config::ConfigError> {
        for secret in oauth_config
            .refresh_token
            .iter()
            .chain([&oauth_config.client_secret])
        {
            secret.read_secret()?;
        }
        Ok(TokenProvider(Arc::new(Mutex::new(OAuthSession {
            oauth_config: oauth_config.clone(),
            client: http_client::build_client(ca_file)?,
            spool_directory: spool_directory.into(),
            unsaved_refresh_token: None,
            access_token: None,
        }))))
    }

    pub async fn get_access_token(&self) -> Result<SecretString, TokenError> {
        let mut session = self.0.clone().lock_owned().await;
        if let Some(token) = session
            .access_token
            .as_ref()
            .filter(|token| Instant::now() < token.renew_at)
        {
            return Ok(token.secret.clone());
        }
        // Renew in a separate task, so that cancelling the caller does not lose a rotated refresh
        // token.
        let renewal = tokio::spawn(async move { session.renew_access_token().await });
        renewal
            .await
            .map_err(|error| TokenError::new_transient(error.to_string()))?
    }

    /// Clears the cached access token after the provider rejects it, so that the next call fetches
    /// a new one.
    pub async fn invalidate_access_token(&self) {
        self.0.lock().await.access_token = None;
    }
}

impl OAuthSession {
    async fn renew_access_token(&mut self) -> Result<SecretString, TokenError> {
        // Serializes renewals, so that the old and new configurations do not both redeem one
        // refresh token during a reload.
        static RENEWAL_LOCK: Mutex<()> = Mutex::const_new(());
        let _guard = RENEWAL_LOCK.lock().await;
        let requested_at = Instant::now();
        let token_response = match &self.oauth_config.refresh_token {
            None => self.request_token(None).await?,
            Some(configured_token) => {
                self.redeem_refresh_token(configured_token.read_secret()?)
                    .await?
            }
        };
        let expires_in = &token_response.expires_in;
        let seconds = expires_in
            .as_u64()
            .or_else(|| expires_in.as_str()?.parse().ok());
        let lifetime = seconds
            .map_or(DEFAULT_TOKEN_LIFETIME, Duration::from_secs)
            .min(Duration::from_hours(24));
        let secret = SecretString::from(token_response.access_token);
        self.access_token = Some(AccessToken {
            secret: secret.clone(),
            renew_at: requested_at + lifetime * 3 / 4,
        });
        Ok(secret)
    }

    async fn redeem_refresh_token(
        &mut self,
        configured_token: SecretString,
    ) -> Result<TokenResponse, TokenError> {
        let path = build_token_path(&self.spool_directory, &configured_token);
        let current_token = match (&self.unsaved_refresh_token, fs::read_to_string(&path)) {
            (Some((unsaved_path, token)), _) if *unsaved_path == path => token.clone(),
            (_, Ok(saved_token)) => saved_token.into(),
            (_, Err(error)) if error.kind() == io::ErrorKind::NotFound => configured_token,
            (_, Err(error)) => {
                tracing::warn!(file = %path.display(), %error, "cannot read the saved refresh token; using the configured token");
                configured_token
            }
        };
        let token_response = self.request_token(Some(&current_token)).await?;
        if let Some(rotated_token) = token_response
            .refresh_token
            .as_deref()
            .filter(|rotated_token| *rotated_token != current_token.expose_secret())
        {
            self.unsaved_refresh_token = None;
            if let Err(error) = save_refresh_token(&self.spool_directory, &path, rotated_token) {
                tracing::warn!(file = %path.display(), %error, "cannot save the rotated refresh token; a new one may be required after a restart");
                self.unsaved_refresh_token = Some((path, rotated_token.into()));
            }
        }
        Ok(token_response)
    }

    async fn request_token(
        &self,
        refresh_token: Option<&SecretString>,
    ) -> Result<TokenResponse, TokenError> {
        let OAuthConfig {
            token_url,
            client_id,
            client_secret,
            scope,
            ..
        } = &self.oauth_config;
        let client_secret = client_secret.read_secret()?;
        let mut form = match refresh_token {
            Some(token) => vec![
                ("grant_type", "refresh_token"),
                ("refresh_token", token.expose_secret()),
            ],
            None => vec![("grant_type", "client_credentials")],
        };
        form.extend([
            ("client_id", &**client_id),
            ("client_secret", client_secret.expose_secret()),
        ]);
        form.extend(scope.as_deref().map(|scope| ("scope", scope)));

        let request = self
            .client
            .post(token_url.clone())
            .header("Accept", "application/json");
        let response = request
            .form(&form)
            .timeout(TOKEN_REQUEST_TIMEOUT)
            .send()
            .await?;
        let status = response.status();
        let body = http_client::read_body(response).await?;
        if let (true, Ok(token_response)) = (status.is_success(), serde_json::from_slice(&body)) {
            return Ok(token_response);
        }
        // Redact the secrets, because a server may echo the request.
        let mut error = TokenError::from_response(status, &body);
        for secret in refresh_token
            .into_iter()
            .chain([&client_secret])
            .map(SecretString::expose_secret)
        {
            let encoded_pair = serde_urlencoded::to_string([("", secret)]).unwrap_or_default();
            error.description = redact_secret(
                &redact_secret(&error.description, secret),
                encoded_pair.trim_prefix('='),
            );
        }
        error.description = sanitize_line(&error.description, 500);
        Err(error)
    }
}
