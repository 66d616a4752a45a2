//! Submits mail to a provider over SMTP or HTTPS and returns the outcome. Independent of the queue.
//!
//! TLS certificates are verified, and there is no fallback to plaintext. Every network operation
//! has a timeout.

mod activity;
pub mod delay;
pub mod http;
mod interface;
mod memory_fallback;
mod oauth;
pub mod outgoing;
pub mod providers;
mod redaction;
mod refusal;
pub mod reply_classifier;
pub mod smtp;

use std::sync::Arc;

pub use interface::{CommitHook, Transport, UpstreamTransports};

use crate::config::upstream::TransportMode;
use crate::config::{self, Config, UpstreamConfig};

/// Creates the transports for `upstream`. Reads its secrets and certificates, but does not connect.
pub fn create_transports(
    upstream: &UpstreamConfig,
    config: &Arc<Config>,
) -> Result<UpstreamTransports, config::ConfigError> {
    let batch = match upstream.transport {
        TransportMode::Https => return create_http_transports(upstream, config),
        TransportMode::Both => create_http_transports(upstream, config)?.batch,
        TransportMode::Smtp => None,
    };
    let single = smtp::create_transport(upstream, config)?;
    Ok(UpstreamTransports { single, batch })
}

/// Creates the transports that use the HTTP API of the provider of `upstream`. Reads its secrets
/// and certificates, but does not connect.
pub fn create_http_transports(
    upstream: &UpstreamConfig,
    config: &Arc<Config>,
) -> Result<UpstreamTransports, config::ConfigError> {
    let api_config = upstream
        .api
        .as_ref()
        .ok_or_else(|| upstream.build_error("this provider has no API"))?;
    let api = providers::create_provider_api(api_config);
    let api_client = http::ApiClient::new(api, api_config, upstream, config)?;
    Ok(http::create_transports(api_client, upstream.max_recipients))
}
