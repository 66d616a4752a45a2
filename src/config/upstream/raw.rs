//! An `[[upstream]]` table as parsed from the configuration or a preset, before validation.

use std::path::PathBuf;

use scheduler::rate_limit::Limit;
use serde::Deserialize;
use toml::Spanned;

use super::api::{MessageCategory, TransportMode};
use super::oauth::RawOAuth;
use super::reply_rule::ReplyRule;
use crate::config::values::{EnumValue, MessageSize, NonZeroDuration, OneOrMany, TlsMode};
use crate::mime::WildcardPattern;

#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct RawUpstream {
    pub(super) provider: Option<Spanned<String>>,
    pub(super) name: Option<String>,
    pub(super) address: Option<Spanned<String>>,
    pub(super) region: Option<String>,
    pub(super) tls: Option<EnumValue<TlsMode>>,
    pub(super) ca_file: Option<Spanned<PathBuf>>,
    pub(super) username: Option<String>,
    pub(super) password_file: Option<Spanned<PathBuf>>,
    pub(super) oauth: Option<RawOAuth>,
    pub(super) limits: Option<OneOrMany<Limit>>,
    pub(super) reserve: Option<Spanned<toml::Value>>,
    pub(super) connections: Option<Spanned<usize>>,
    pub(super) max_recipients: Option<Spanned<usize>>,
    pub(super) max_message_size: Option<MessageSize>,
    pub(super) idempotency_header: Option<Spanned<String>>,
    pub(super) senders: Option<OneOrMany<WildcardPattern>>,
    pub(super) failover_after: Option<NonZeroDuration>,
    pub(super) spill_over: Option<bool>,
    #[serde(default)]
    pub(super) rules: Vec<ReplyRule>,
    pub(super) transport: Option<EnumValue<TransportMode>>,
    pub(super) api_url: Option<Spanned<String>>,
    pub(super) domain: Option<String>,
    pub(super) category: Option<EnumValue<MessageCategory>>,
    pub(super) track_opens: Option<bool>,
    pub(super) track_clicks: Option<bool>,
    pub(super) templating: Option<bool>,
}
