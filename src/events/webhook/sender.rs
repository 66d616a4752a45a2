//! Posts the backlog's events to the endpoint, in rounds of concurrent requests.
//!
//! After a round with no success, the sender backs off and sends one request at a time. Each event
//! also has its own backoff, so an event that is always rejected does not block the others.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::join_all;
use reqwest::header::CONTENT_TYPE;
use reqwest::{Client, StatusCode, Url};
use scheduler::Backoff;
use secrecy::ExposeSecret;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::backlog::{PendingWebhookEvent, QueueSummary, WebhookAttemptResult, WebhookBacklog};
use super::signature::WebhookSigner;
use crate::config::{self, Config};
use crate::duration::format_duration_short;
use crate::events::database::Result;
use crate::events::record::UnixMillis;
use crate::net::http_client;

const MAX_CONCURRENT_REQUESTS: u32 = 16;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
const ENDPOINT_BACKOFF: Backoff = Backoff {
    initial_delay: Duration::from_secs(1),
    max_delay: Duration::from_mins(1),
};
const EVENT_BACKOFF: Backoff = Backoff {
    initial_delay: Duration::from_secs(1),
    max_delay: Duration::from_mins(10),
};

/// The reason that the endpoint did not accept an event.
#[derive(Debug, PartialEq, thiserror::Error)]
enum WebhookRequestError {
    /// Stores only the root cause, because a `reqwest::Error` includes the URL, which may contain a
    /// token.
    #[error("{cause}")]
    NoResponse { cause: String },
    #[error("it answered {0}")]
    UnsuccessfulStatus(StatusCode),
}

pub struct WebhookSender {
    url: Url,
    signer: WebhookSigner,
    client: Client,
    alert_after: Duration,
    /// The number of consecutive rounds with no successful request.
    failed_rounds: u32,
    /// The error of the most recent failed request.
    last_failure: Option<WebhookRequestError>,
    rng: Rng,
}

impl WebhookSender {
    /// Reads the secret and builds the sender. Returns `None` if `config` has no webhook.
    pub fn new(config: &Config) -> Result<Option<WebhookSender>, config::ConfigError> {
        let Some(webhook_config) = &config.webhook else {
            return Ok(None);
        };
        let signer = WebhookSigner::new(webhook_config.secret.read_secret()?.expose_secret());
        let signer = signer.ok_or_else(|| config::ConfigError {
            origin: webhook_config.origin.clone(),
            message: "the webhook's secret must be 24 bytes or more in base64, with or without \
                      \"whsec_\" in front; `openssl rand -base64 32` makes one"
                .into(),
        })?;
        Ok(Some(WebhookSender {
            url: webhook_config.url.clone(),
            signer,
            client: http_client::build_client(webhook_config.ca.as_ref())?,
            alert_after: config.alerts.after,
            failed_rounds: 0,
            last_failure: None,
            rng: Rng::new(),
        }))
    }

    /// Delivers events until the daemon drops the future, at a reload or at shutdown.
    pub async fn run_delivery_loop(mut self, backlog: Arc<WebhookBacklog>) {
        loop {
            let Err(error) = self.deliver_backlog(&backlog).await;
            backlog.update_errors(|errors| {
                errors.delivery_error = Some(error.format_with_advice(&backlog.path));
            });
            sleep(REQUEST_TIMEOUT).await;
        }
    }

    async fn deliver_backlog(&mut self, backlog: &Arc<WebhookBacklog>) -> Result<!> {
        // Retry everything immediately, because a reload or a restart may have fixed the fault.
        run_blocking(backlog, WebhookBacklog::reset_due_times).await?;
        loop {
            let limit = if self.failed_rounds == 0 {
                MAX_CONCURRENT_REQUESTS
            } else {
                1
            };
            let due_events =
                run_blocking(backlog, move |backlog| backlog.list_due_events(limit)).await?;
            let has_due_events = !due_events.is_empty();
            let attempts = self.post_events(due_events).await;
            let summary =
                run_blocking(backlog, move |backlog| backlog.record_attempts(&attempts)).await?;
            let problem = summary
                .as_ref()
                .and_then(|summary| self.get_delay_problem(summary));
            backlog.update_errors(|errors| errors.delivery_error = problem);
            let Some(summary) = summary else {
                self.last_failure = None;
                backlog.new_events.notified().await;
                continue;
            };
            if has_due_events && self.failed_rounds > 0 {
                sleep(
                    ENDPOINT_BACKOFF.compute_jittered_delay(self.failed_rounds - 1, &mut self.rng),
                )
                .await;
            }
            let delay = summary.next_due_at.duration_since(UnixMillis::now());
            let delay = delay.min(ENDPOINT_BACKOFF.max_delay);
            // Both a new event and the timeout start the next round.
            timeout(delay, backlog.new_events.notified()).await.ok();
        }
    }

    async fn post_events(
        &mut self,
        due_events: Vec<PendingWebhookEvent>,
    ) -> Vec<(PendingWebhookEvent, WebhookAttemptResult)> {
        let results = join_all(due_events.iter().map(|event| self.post_event(event))).await;
        if results.iter().any(Result::is_ok) {
            self.failed_rounds = 0;
        } else if !results.is_empty() {
            self.failed_rounds = self.failed_rounds.saturating_add(1);
        }
        let to_attempt_result = |(event, result): (
            PendingWebhookEvent,
            Result<(), WebhookRequestError>,
        )| match result {
            Ok(()) => (event, WebhookAttemptResult::Delivered),
            Err(error) => {
                if self.last_failure.as_ref() != Some(&error) {
                    tracing::warn!(
                        reason = error.to_string(),
                        "webhook delivery failed; the event will be retried"
                    );
                }
                self.last_failure = Some(error);
                let delay =
                    EVENT_BACKOFF.compute_jittered_delay(event.attempt_count, &mut self.rng);
                (
                    event,
                    WebhookAttemptResult::RetryAt(UnixMillis::now().add_duration(delay)),
                )
            }
        };
        due_events
            .into_iter()
            .zip(results)
            .map(to_attempt_result)
            .collect()
    }

    async fn post_event(&self, event: &PendingWebhookEvent) -> Result<(), WebhookRequestError> {
        let timestamp = jiff::Timestamp::now().as_second();
        let signature = self.signer.sign_payload(&event.id, timestamp, &event.body);
        let request = self.client.post(self.url.clone()).timeout(REQUEST_TIMEOUT);
        let response = request
            .header(CONTENT_TYPE, "application/json")
            .header("webhook-id", &event.id)
            .header("webhook-timestamp", timestamp)
            .header("webhook-signature", signature)
            .body(event.body.clone())
            .send()
            .await
            .map_err(|error| WebhookRequestError::NoResponse {
                cause: http_client::describe_error(&error),
            })?;
        let status = response.status();
        // Only the status code matters. The body is read so that the connection can be reused.
        drop(http_client::read_body(response).await);
        status
            .is_success()
            .ok_or(WebhookRequestError::UnsuccessfulStatus(status))
    }

    fn get_delay_problem(&self, summary: &QueueSummary) -> Option<String> {
        let age = UnixMillis::now().duration_since(summary.oldest_created_at);
        (age >= self.alert_after).then(|| {
            format!(
                "events have waited {} for the webhook ({}); check the application at {}, \
                 and its secret",
                format_duration_short(age.as_secs_f64()),
                self.last_failure.as_ref().map_or_else(
                    || "delivery is slower than new events arrive".into(),
                    ToString::to_string
                ),
                // Show only the origin, because the rest of the URL may contain a token.
                self.url.origin().ascii_serialization(),
            )
        })
    }
}

async fn run_blocking<T: Send + 'static>(
    backlog: &Arc<WebhookBacklog>,
    operation: impl FnOnce(&WebhookBacklog) -> Result<T> + Send + 'static,
) -> Result<T> {
    let backlog = backlog.clone();
    let join_result = spawn_blocking(move || operation(&backlog)).await;
    join_result.map_err(std::io::Error::from)?
}
