//! Converts a submission to a request for an upstream's API, and the response to an outcome.

use std::path::PathBuf;
use std::sync::Arc;

use reqwest::header::{CONTENT_LENGTH, CONTENT_TYPE};
use reqwest::{Client, Request};
use scheduler::rate_limit::Channel;
use scheduler::{Idempotency, Submission, SubmissionOutcome, SubmissionResult};
use spool::ContentReader;
use tokio::sync::Mutex;

use super::api::{ProviderApi, RequestKind};
use super::auth::HttpAuthenticator;
use super::body::RequestBody;
use super::encoder::RequestEncoder;
use super::refusal::build_configuration_refusal;
use super::response::ApiResponse;
use super::response_classifier::{classify_response, should_invalidate_credentials};
use crate::config::upstream::ApiConfig;
use crate::config::{Config, ConfigError, UpstreamConfig};
use crate::net::http_client;
use crate::transport::outgoing::{self, EncodingSettings};

/// Submissions with a message above this size in bytes are encoded one at a time, to bound memory
/// use.
const LARGE_MESSAGE_SIZE: u64 = 256 << 10;

/// The state shared by the single and batch transports of an upstream.
pub struct ApiClient {
    pub(super) api: Box<dyn ProviderApi>,
    pub(super) authenticator: HttpAuthenticator,
    pub(super) http_client: Client,
    upstream: UpstreamConfig,
    api_config: ApiConfig,
    spool_directory: PathBuf,
}

impl ApiClient {
    /// Creates the client for `api`, which `api_config` of `upstream` selects. Reads the secrets and
    /// certificates, but does not connect.
    pub fn new(
        api: Box<dyn ProviderApi>,
        api_config: &ApiConfig,
        upstream: &UpstreamConfig,
        config: &Arc<Config>,
    ) -> Result<ApiClient, ConfigError> {
        upstream.resolve_api_url(api_config)?;
        Ok(ApiClient {
            api,
            http_client: http_client::build_client(upstream.ca.as_ref())?,
            authenticator: HttpAuthenticator::new(upstream, api_config, config)?,
            upstream: upstream.clone(),
            api_config: api_config.clone(),
            spool_directory: config.spool.clone(),
        })
    }

    /// Encodes the request body of `submission` on a blocking thread. A probe has an empty body.
    pub async fn encode_body(
        self: &Arc<Self>,
        submission: &Submission,
        settings: &Arc<EncodingSettings>,
        contents: Vec<ContentReader>,
    ) -> Result<RequestBody, SubmissionResult> {
        static LARGE_ENCODE_LOCK: Mutex<()> = Mutex::const_new(());
        let (Some(first_part), Some(content)) =
            (submission.parts.first().cloned(), contents.first().cloned())
        else {
            return Ok(RequestBody::new(0, &self.spool_directory));
        };
        let is_large = contents
            .iter()
            .any(|content| content.get_size() > LARGE_MESSAGE_SIZE);
        let guard = if is_large {
            Some(LARGE_ENCODE_LOCK.lock().await)
        } else {
            None
        };
        let batch_capabilities = self
            .api
            .get_capabilities()
            .batch
            .filter(|_| submission.channel == Channel::Batch);
        let api_client = self.clone();
        let provider_options = settings
            .get_upstream_settings(&submission.upstream)
            .provider_options;
        let settings = settings.clone();
        let parts = submission.parts.clone();
        let id = first_part.message.id;
        let encode = move || {
            let _guard = guard;
            let encoder = RequestEncoder {
                api: &*api_client.api,
                settings: &settings,
                provider_options,
                spool_directory: &api_client.spool_directory,
            };
            match batch_capabilities {
                Some(capabilities) => encoder.encode_batch(&parts, contents, capabilities),
                None => encoder.encode_single(&first_part, content),
            }
        };
        let encoded = tokio::task::spawn_blocking(encode).await;
        encoded.map_err(|error| SubmissionResult::Unreadable(id, error.to_string()))?
    }

    /// Builds the request for `submission`, without authentication headers and body.
    pub fn build_request(
        &self,
        submission: &Submission,
        body_size: u64,
    ) -> Result<Request, SubmissionResult> {
        let idempotency_key = match (submission.batch_key, submission.parts.first()) {
            (Some(idempotency_key), _) => idempotency_key.to_string(),
            (None, Some(part)) => {
                outgoing::compute_idempotency_key(&part.message, &part.recipients)
            }
            (None, None) => String::new(),
        };
        let endpoint = self.api.get_endpoint(match submission.channel {
            _ if submission.parts.is_empty() => RequestKind::Probe,
            Channel::Single => RequestKind::Single {
                idempotency_key: &idempotency_key,
            },
            Channel::Batch => RequestKind::Batch,
        });
        let mut url = self
            .upstream
            .resolve_api_url(&self.api_config)
            .map_err(|error| {
                SubmissionResult::Refused(build_configuration_refusal(&error.to_string()))
            })?;
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(endpoint.path_segments);
        }
        let mut request = self.http_client.request(endpoint.method, url);
        if let Some(content_type) = endpoint.content_type {
            request = request
                .header(CONTENT_TYPE, content_type)
                .header(CONTENT_LENGTH, body_size);
        }
        if !idempotency_key.is_empty()
            && self.api.get_capabilities().idempotency != Idempotency::None
        {
            request = request.header("Idempotency-Key", idempotency_key);
        }
        request.build().map_err(|error| {
            SubmissionResult::Refused(build_configuration_refusal(&http_client::describe_error(
                &error,
            )))
        })
    }

    /// Returns the outcome of `submission`. Invalidates the cached credentials if `response` refuses
    /// them.
    pub async fn handle_response(
        &self,
        response: &ApiResponse,
        submission: &Submission,
    ) -> SubmissionOutcome {
        let reported_quotas = self.api.parse_quotas(response, submission.channel);
        let result = classify_response(
            &*self.api,
            response,
            submission,
            &self.upstream.rules,
            &reported_quotas,
        );
        if should_invalidate_credentials(response, &result) {
            self.authenticator.invalidate_credentials().await;
        }
        SubmissionOutcome {
            reported_quotas,
            ..result.into()
        }
    }
}
