//! The part of the configuration that determines the bytes of a submission.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use minicbor::{Decode, Encode};
use scheduler::UpstreamId;

use crate::config::upstream::ProviderOptions;
use crate::config::{Config, UpstreamConfig};
use crate::mime::AddressingConfig;

/// Every setting that affects a submission's content, envelope sender or idempotency header.
///
/// It is stored in the spool, so it must contain no secret. Its field numbers, and those of the
/// types that it contains, are part of the spool format: a new field must be an `Option`.
#[derive(Debug, Default, PartialEq, Encode, Decode)]
#[cbor(map)]
pub struct EncodingSettings {
    #[n(0)]
    pub addressing: AddressingConfig,
    /// The `redirect` address of the `[recipients]` table.
    #[n(1)]
    redirect: Option<String>,
    /// Keyed by upstream name.
    #[n(2)]
    upstreams: BTreeMap<String, UpstreamEncodingSettings>,
}

/// The part of [`EncodingSettings`] that is specific to one upstream.
#[derive(Debug, Default, PartialEq, Encode, Decode)]
#[cbor(map)]
pub struct UpstreamEncodingSettings {
    #[n(0)]
    pub provider_options: ProviderOptions,
    /// The name of the header that carries the idempotency key over SMTP.
    #[n(1)]
    pub idempotency_header: Option<String>,
}

impl EncodingSettings {
    pub fn from_config(config: &Config) -> EncodingSettings {
        let build_entry = |upstream: &UpstreamConfig| {
            let upstream_settings = UpstreamEncodingSettings {
                provider_options: upstream
                    .api
                    .as_ref()
                    .map_or_default(|api| api.provider_options),
                idempotency_header: upstream.idempotency_header.clone(),
            };
            (upstream.name.clone(), upstream_settings)
        };
        EncodingSettings {
            addressing: config.addressing.clone(),
            redirect: config.recipients.redirect.clone(),
            upstreams: config.upstreams.iter().map(build_entry).collect(),
        }
    }

    /// Returns the settings of `upstream`, or the defaults if it was not configured.
    pub fn get_upstream_settings(&self, upstream: &UpstreamId) -> &UpstreamEncodingSettings {
        static DEFAULTS: LazyLock<UpstreamEncodingSettings> = LazyLock::new(Default::default);
        self.upstreams
            .get(&*upstream.0)
            .unwrap_or_else(|| &DEFAULTS)
    }

    pub(super) fn is_redirect_address(&self, address: &str) -> bool {
        self.redirect
            .as_ref()
            .is_some_and(|redirect| redirect.eq_ignore_ascii_case(address))
    }
}
