//! Configuration for sending through a provider's HTTP API.

use clap::ValueEnum;
use minicbor::{Decode, Encode};
use serde::Deserialize;

/// The `transport` setting.
#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum)]
pub enum TransportMode {
    #[default]
    Smtp,
    Https,
    /// A backlog is sent in API batches, and other mail by SMTP.
    Both,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ApiKind {
    Bird,
    Resend,
    Graph,
    Ses,
    Mailgun,
}

impl ApiKind {
    pub fn has_batches(self) -> bool {
        matches!(self, ApiKind::Bird | ApiKind::Resend)
    }

    /// Returns whether the API reports its rate limit, which makes `limits` optional.
    pub fn can_report_quota(self) -> bool {
        matches!(self, ApiKind::Bird | ApiKind::Resend | ApiKind::Ses)
    }
}

#[derive(Clone, Debug)]
pub struct ApiConfig {
    pub kind: ApiKind,
    /// May contain the region placeholder: see
    /// [`UpstreamConfig::resolve_api_url`](super::UpstreamConfig::resolve_api_url).
    pub(super) url: String,
    /// The scope of each request: the SES region, the Mailgun domain, or the Graph mailbox.
    pub account: String,
    pub provider_options: ProviderOptions,
}

/// Provider-side processing of a message. Tracking and templating are disabled by default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Encode, Decode)]
#[cbor(map)]
pub struct ProviderOptions {
    #[n(0)]
    pub category: MessageCategory,
    #[n(1)]
    pub track_opens: bool,
    #[n(2)]
    pub track_clicks: bool,
    #[n(3)]
    pub templating: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum, serde::Serialize, Encode, Decode)]
#[serde(rename_all = "lowercase")]
#[cbor(index_only)]
pub enum MessageCategory {
    #[default]
    #[n(0)]
    Transactional,
    #[n(1)]
    Marketing,
}
