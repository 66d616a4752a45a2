//! The `[webhook]` table.

use std::path::PathBuf;

use reqwest::Url;
use serde::Deserialize;
use toml::Spanned;

use super::source::{ConfigError, ConfigSource, ReferencedFile, SecretFile};
use super::values::{EnumValue, OneOrMany};

#[derive(Clone, Debug)]
pub struct WebhookConfig {
    pub url: Url,
    pub secret: SecretFile,
    pub ca: Option<ReferencedFile>,
    pub events: Vec<WebhookTopic>,
    /// Source location of `url`, for error messages.
    pub origin: String,
}

/// The event types that a webhook can subscribe to.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum WebhookTopic {
    Failed,
    Sent,
    Deferred,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct RawWebhook {
    url: Spanned<String>,
    secret_file: Option<Spanned<PathBuf>>,
    ca_file: Option<Spanned<PathBuf>>,
    events: Option<Spanned<OneOrMany<EnumValue<WebhookTopic>>>>,
}

impl RawWebhook {
    pub fn validate_config(self, source: &ConfigSource) -> Result<WebhookConfig, ConfigError> {
        let url = Url::parse(self.url.get_ref().trim()).ok();
        let Some(url) = url.filter(|url| ["https", "http"].contains(&url.scheme())) else {
            let hint = "`url` must be an HTTP or HTTPS URL, such as \"https://app.example.com/mail-events\"";
            return Err(source.build_error(&self.url, hint));
        };
        let secret = self
            .secret_file
            .map(|path| SecretFile(source.resolve_file(path)));
        let Some(secret) = secret else {
            let hint =
                "the webhook needs a `secret_file`; `openssl rand -base64 32` makes a secret";
            return Err(source.build_error(&self.url, hint));
        };
        let events = match self.events {
            None => vec![WebhookTopic::Failed],
            Some(list) if list.get_ref().0.is_empty() => {
                let hint = "`events` needs one or more of \"failed\", \"sent\" and \"deferred\"";
                return Err(source.build_error(&list, hint));
            }
            Some(list) => list.get_ref().0.iter().map(|value| value.0).collect(),
        };
        Ok(WebhookConfig {
            url,
            secret,
            ca: self.ca_file.map(|path| source.resolve_file(path)),
            events,
            origin: source.format_origin(self.url.span().start),
        })
    }
}
