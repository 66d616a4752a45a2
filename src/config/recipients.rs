//! The `[recipients]` table: the recipient allowlist, the redirect address and per-recipient rate
//! limits.

use scheduler::rate_limit::Limit;
use serde::Deserialize;
use toml::Spanned;

use super::source::{ConfigError, ConfigSource};
use super::values::OneOrMany;
use crate::mime::{WildcardPattern, is_address};

#[derive(Debug, Default)]
pub struct RecipientsConfig {
    /// Rate limits applied to each address separately.
    pub limits: Vec<Limit>,
    allow: Option<Vec<WildcardPattern>>,
    pub redirect: Option<String>,
}

impl RecipientsConfig {
    pub fn is_allowed(&self, address: &str) -> bool {
        self.allow
            .as_ref()
            .is_none_or(|patterns| patterns.iter().any(|pattern| pattern.is_match(address)))
            || self.is_redirect_address(address)
    }

    pub fn is_redirect_address(&self, address: &str) -> bool {
        self.redirect
            .as_ref()
            .is_some_and(|redirect| redirect.eq_ignore_ascii_case(address))
    }
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct RawRecipients {
    limits: Option<Spanned<OneOrMany<Limit>>>,
    allow: Option<OneOrMany<WildcardPattern>>,
    redirect: Option<Spanned<String>>,
}

impl RawRecipients {
    pub fn validate_config(self, source: &ConfigSource) -> Result<RecipientsConfig, ConfigError> {
        if let Some(limits) = self
            .limits
            .as_ref()
            .filter(|limits| !limits.get_ref().0.iter().all(Limit::is_count_limit))
        {
            return Err(source.build_error(
                limits,
                "per-recipient `limits` must count messages, as in \"100/1h\"",
            ));
        }
        if let Some(redirect) = self
            .redirect
            .as_ref()
            .filter(|redirect| !is_address(redirect.get_ref().trim()))
        {
            return Err(source.build_error(
                redirect,
                "`redirect` must be one address, such as \"qa@example.com\"",
            ));
        }
        Ok(RecipientsConfig {
            limits: self.limits.map_or_default(|limits| limits.into_inner().0),
            // `redirect` without `allow` implies an empty allowlist, so all mail is redirected.
            allow: self
                .allow
                .map(|list| list.0)
                .or(self.redirect.as_ref().map(|_| Vec::new())),
            redirect: self
                .redirect
                .map(|redirect| redirect.get_ref().trim().into()),
        })
    }
}
