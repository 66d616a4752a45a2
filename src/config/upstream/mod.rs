//! The `[[upstream]]` tables, each merged with its provider's preset.

mod api;
mod model;
mod oauth;
mod preset;
mod raw;
mod reply_rule;
#[cfg(test)]
mod tests;
mod url;
mod validation;

pub use api::{ApiConfig, ApiKind, MessageCategory, ProviderOptions, TransportMode};
pub use model::{UpstreamConfig, UpstreamCredentials};
pub use oauth::OAuthConfig;
pub use preset::{Preset, UnknownPresetError};
pub use raw::RawUpstream;
pub use reply_rule::ReplyRule;
pub use url::{is_loopback, parse_secure_url};
pub use validation::validate_upstreams;
