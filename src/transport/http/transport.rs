//! The HTTP transport: encodes, authenticates, commits and sends a submission, then classifies the
//! response.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use scheduler::{
    BatchRules, CommitRequest, Idempotency, RefusalClass, SingleSubmissionRules, SmtpStage,
    Submission, SubmissionOutcome, SubmissionResult,
};
use spool::ContentReader;

use super::api_client::ApiClient;
use super::exchange;
use super::refusal::build_sanitized_refusal;
use super::response::ApiResponse;
use crate::transport::activity::ActivityTracker;
use crate::transport::interface::{CommitHook, Transport, UpstreamTransports};
use crate::transport::outgoing::EncodingSettings;

/// Inactivity timeout for an operation that is safe to retry.
const IDEMPOTENT_TIMEOUT: Duration = Duration::from_mins(1);
/// Inactivity timeout for a request whose retry could duplicate a message. Equals the SMTP timeout
/// after the final dot (RFC 5321 §4.5.3.2.6).
const NON_IDEMPOTENT_TIMEOUT: Duration = Duration::from_mins(10);

/// Creates the transports that send through `api_client`. A submission has at most `max_recipients`
/// recipients, or the API's limit if that is lower.
pub fn create_transports(api_client: ApiClient, max_recipients: usize) -> UpstreamTransports {
    let api_client = Arc::new(api_client);
    let capabilities = api_client.api.get_capabilities();
    let max_recipients = capabilities.max_recipients.min(max_recipients);
    let create_transport = || -> Arc<dyn Transport> {
        Arc::new(HttpTransport {
            api_client: api_client.clone(),
            in_flight: Arc::default(),
        })
    };
    let single_rules = SingleSubmissionRules {
        max_recipients,
        idempotency: capabilities.idempotency,
        probe_reports_quota: capabilities.probe_reports_quota,
        can_pipeline: false,
    };
    let batch_rules = capabilities.batch.map(|batch_capabilities| BatchRules {
        max_messages: batch_capabilities.max_messages,
        // Leaves a 10% margin, because JSON escaping increases the size of text.
        max_bytes: batch_capabilities.max_bytes / 10 * 9,
        max_recipients,
        key_ttl: batch_capabilities.idempotency_key_ttl,
    });
    UpstreamTransports {
        single: (create_transport(), single_rules),
        batch: batch_rules.map(|rules| (create_transport(), rules)),
    }
}

struct HttpTransport {
    api_client: Arc<ApiClient>,
    /// Each in-flight request holds a clone, so the reference count tracks the number of requests.
    in_flight: Arc<()>,
}

impl Transport for HttpTransport {
    fn submit_messages<'a>(
        &'a self,
        submission: &'a Submission,
        settings: &'a Arc<EncodingSettings>,
        contents: Vec<ContentReader>,
        commit_hook: &'a dyn CommitHook,
    ) -> BoxFuture<'a, SubmissionOutcome> {
        Box::pin(async move {
            // The outcome reports no other responsive connections, because an in-flight request may
            // still be connecting.
            match self
                .send_submission(submission, settings, contents, commit_hook)
                .await
            {
                Ok(response) => self.api_client.handle_response(&response, submission).await,
                Err(result) => result.into(),
            }
        })
    }

    fn count_connections(&self) -> usize {
        Arc::strong_count(&self.in_flight) - 1
    }

    /// Does nothing: HTTP has no equivalent of QUIT, and the client closes idle connections itself.
    fn close_connections(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {})
    }
}

impl HttpTransport {
    async fn send_submission(
        &self,
        submission: &Submission,
        settings: &Arc<EncodingSettings>,
        contents: Vec<ContentReader>,
        commit_hook: &dyn CommitHook,
    ) -> Result<ApiResponse, SubmissionResult> {
        let api_client = &self.api_client;
        let body = api_client
            .encode_body(submission, settings, contents)
            .await?;
        let mut request = api_client.build_request(submission, body.size())?;
        let activity = ActivityTracker::default();
        let on_stall = || commit_hook.report_stall();
        let authentication = api_client
            .authenticator
            .authenticate_request(&mut request, &body);
        let secrets = activity
            .monitor_stalls_with_timeout(authentication, IDEMPOTENT_TIMEOUT, on_stall)
            .await;
        let build_timeout_refusal = || {
            build_sanitized_refusal(
                SmtpStage::Auth,
                RefusalClass::Temporary,
                "timed out after 1 minute waiting for an access token or credentials",
            )
        };
        let secrets = secrets
            .unwrap_or_else(|| Err(build_timeout_refusal()))
            .map_err(SubmissionResult::Refused)?;

        let is_probe = submission.parts.is_empty();
        if !is_probe {
            let stream = body.into_stream(activity.clone());
            let to_unreadable_result = |error: std::io::Error| {
                SubmissionResult::Unreadable(submission.parts[0].message.id, error.to_string())
            };
            *request.body_mut() = Some(stream.map_err(to_unreadable_result)?);
            let bytes = submission.parts.iter().map(|part| part.message.size).sum();
            commit_hook
                .commit_submission(CommitRequest {
                    excluded_recipients: Vec::new(),
                    bytes,
                })
                .await;
        }
        let is_idempotent =
            is_probe || api_client.api.get_capabilities().idempotency != Idempotency::None;
        let timeout = if is_idempotent {
            IDEMPOTENT_TIMEOUT
        } else {
            NON_IDEMPOTENT_TIMEOUT
        };
        let _in_flight = self.in_flight.clone();
        let exchange = exchange::send_request(&api_client.http_client, request, &secrets);
        let response = activity
            .monitor_stalls_with_timeout(exchange, timeout, on_stall)
            .await;
        response.unwrap_or_else(|| {
            Err(SubmissionResult::Indeterminate(format!(
                "no response for {}",
                humantime::format_duration(timeout)
            )))
        })
    }
}
