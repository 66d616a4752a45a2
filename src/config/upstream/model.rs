//! The validated configuration of an upstream.

use std::time::Duration;

use bytesize::ByteSize;
use reqwest::Url;
use scheduler::rate_limit::{Limit, LimitUnit};
use secrecy::ExposeSecret;

use super::api::{ApiConfig, TransportMode};
use super::oauth::OAuthConfig;
use super::reply_rule::ReplyRule;
use super::url::parse_secure_url;
use crate::config::source::{ConfigError, ReferencedFile, SecretFile};
use crate::config::values::TlsMode;
use crate::mime::WildcardPattern;

/// Placeholder for the region in a preset's address or URL.
pub const REGION_PLACEHOLDER: &str = "{region}";

/// One validated `[[upstream]]` table, merged with its preset.
#[derive(Clone, Debug)]
pub struct UpstreamConfig {
    pub name: String,
    pub transport: TransportMode,
    /// May contain the region placeholder: see [`UpstreamConfig::resolve_host`].
    pub(super) host: String,
    pub port: u16,
    pub tls: TlsMode,
    pub ca: Option<ReferencedFile>,
    /// The username and credentials. The username is empty if the API needs none.
    pub login: Option<(String, UpstreamCredentials)>,
    /// The provider's API, if it has one, whether or not `transport` uses it.
    pub api: Option<ApiConfig>,
    pub limits: Vec<Limit>,
    /// The fraction, from 0 to 1, of each limit with a window of an hour or more that is reserved
    /// for urgent mail.
    pub reserve: f64,
    pub connections: usize,
    pub max_recipients: usize,
    pub max_message_size: Option<u64>,
    pub idempotency_header: Option<String>,
    pub(super) senders: Option<Vec<WildcardPattern>>,
    pub failover_after: Duration,
    pub spill_over: bool,
    pub rules: Vec<ReplyRule>,
    pub(super) origin: String,
}

#[derive(Clone, Debug)]
pub enum UpstreamCredentials {
    Password(SecretFile),
    OAuth(Box<OAuthConfig>),
}

impl UpstreamConfig {
    pub fn is_sender_allowed(&self, address: &str) -> bool {
        self.senders
            .as_ref()
            .is_none_or(|patterns| patterns.iter().any(|pattern| pattern.is_match(address)))
    }

    /// Returns the failure reason if a message of `size` bytes, `header_len` of them in the header,
    /// can never be sent through this upstream.
    pub fn find_size_violation(&self, size: u64, header_len: usize) -> Option<String> {
        let format_size = |size| ByteSize(size).display().si();
        if let Some(limit) = self
            .limits
            .iter()
            .find(|limit| limit.unit == LimitUnit::Bytes && limit.quota < size)
        {
            return Some(format!(
                "5.3.4 At {}, the message can never fit the limit of {limit}",
                format_size(size)
            ));
        }
        // If only the header puts the message over `max_message_size`, let the provider decide.
        let max_size = self
            .max_message_size
            .filter(|&max_size| max_size < size.saturating_sub(header_len as u64))?;
        Some(format!(
            "5.3.4 At {}, the message is over the {} that {} takes",
            format_size(size),
            format_size(max_size),
            self.name
        ))
    }

    /// Returns whether the provider supports batches but `transport` is SMTP only.
    pub fn has_unused_batch_support(&self) -> bool {
        self.transport == TransportMode::Smtp
            && self.api.as_ref().is_some_and(|api| api.kind.has_batches())
    }

    /// Returns the SMTP host. Reads the password file if the region must be derived from the key.
    pub fn resolve_host(&self) -> Result<String, ConfigError> {
        self.substitute_region(&self.host)
    }

    /// Returns the base URL of `api`. Reads the password file if the region must be derived from
    /// the key.
    pub fn resolve_api_url(&self, api: &ApiConfig) -> Result<Url, ConfigError> {
        parse_secure_url(&self.substitute_region(&api.url)?)
            .ok_or_else(|| self.build_error("`region` is not valid in a hostname"))
    }

    fn substitute_region(&self, text: &str) -> Result<String, ConfigError> {
        let (true, Some((_, UpstreamCredentials::Password(key)))) =
            (text.contains(REGION_PLACEHOLDER), &self.login)
        else {
            return Ok(text.into());
        };
        let substituted = parse_bird_region(key.read_secret()?.expose_secret())
            .map(|region| text.replace(REGION_PLACEHOLDER, region));
        substituted.ok_or_else(|| {
            self.build_error(
                "the key has no region prefix such as bk_eu1_; add `region = \"eu1\"` or \"us1\"",
            )
        })
    }

    /// Builds an error with `message` at the source location of the table.
    pub fn build_error(&self, message: &str) -> ConfigError {
        ConfigError::new(&self.origin, message)
    }
}

/// Extracts the region from a Bird `key` of the form `bk_{region}_…` or `bm_{region}_…`.
fn parse_bird_region(key: &str) -> Option<&str> {
    let (region, _) = key
        .strip_prefix("bk_")
        .or(key.strip_prefix("bm_"))?
        .split_once('_')?;
    let is_region = region.len() <= 8 && region.ends_with(|c: char| c.is_ascii_digit());
    (is_region && region.bytes().all(|byte| byte.is_ascii_alphanumeric())).then_some(region)
}
