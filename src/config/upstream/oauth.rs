//! The `[upstream.oauth]` table.

use std::path::PathBuf;

use reqwest::Url;
use serde::Deserialize;
use toml::Spanned;

use super::url::parse_secure_url;
use crate::config::source::{ConfigSource, SecretFile};

#[derive(Clone, Debug)]
pub struct OAuthConfig {
    pub token_url: Url,
    pub client_id: String,
    pub client_secret: SecretFile,
    /// If `None`, the client credentials grant is used.
    pub refresh_token: Option<SecretFile>,
    pub scope: Option<String>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct RawOAuth {
    token_url: Option<String>,
    tenant: Option<String>,
    client_id: Option<String>,
    client_secret_file: Option<Spanned<PathBuf>>,
    refresh_token_file: Option<Spanned<PathBuf>>,
    pub scope: Option<String>,
}

/// The reason that an `[upstream.oauth]` table is invalid.
#[derive(Debug, thiserror::Error)]
pub enum OAuthConfigError {
    #[error("`oauth` needs a `token_url`")]
    MissingTokenUrl,
    #[error("`oauth` needs your tenant (directory) id as `tenant`")]
    MissingTenant,
    #[error("`token_url` must start with https://")]
    InsecureTokenUrl,
    #[error("`oauth` needs a `client_id`")]
    MissingClientId,
    #[error("`oauth` needs a `client_secret_file`")]
    MissingClientSecret,
}

impl RawOAuth {
    pub fn validate_config(
        self,
        preset_defaults: RawOAuth,
        source: &ConfigSource,
    ) -> Result<OAuthConfig, OAuthConfigError> {
        let url = self
            .token_url
            .or(preset_defaults.token_url)
            .ok_or(OAuthConfigError::MissingTokenUrl)?;
        let url = match self.tenant {
            Some(tenant) => url.replace("{tenant}", tenant.trim()),
            None if url.contains("{tenant}") => {
                return Err(OAuthConfigError::MissingTenant);
            }
            None => url,
        };
        let resolve_secret = |path| SecretFile(source.resolve_file(path));
        Ok(OAuthConfig {
            token_url: parse_secure_url(&url).ok_or(OAuthConfigError::InsecureTokenUrl)?,
            client_id: self
                .client_id
                .ok_or(OAuthConfigError::MissingClientId)?
                .trim()
                .into(),
            client_secret: self
                .client_secret_file
                .map(resolve_secret)
                .ok_or(OAuthConfigError::MissingClientSecret)?,
            refresh_token: self.refresh_token_file.map(resolve_secret),
            scope: self.scope.or(preset_defaults.scope),
        })
    }
}
