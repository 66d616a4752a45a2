//! State of a mock HTTP API: its key, quotas, idempotency cache and accepted messages.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::http_message::{MockApiRequest, MockApiResponse};
use crate::state::MockProviderContext;
use crate::{MockQuota, RecordedMessage};

/// The behavior of one provider's HTTP API.
#[derive(Clone, Copy)]
pub struct MockApiDefinition {
    /// The value of `provider` in the relay's configuration.
    pub preset: &'static str,
    /// Processes a request and returns its default response.
    pub handle_request: fn(&mut MockApiState, &MockApiRequest) -> MockApiResponse,
}

/// The state that [`MockApiDefinition::handle_request`] reads and updates.
pub struct MockApiState {
    pub(super) provider: Arc<MockProviderContext>,
    pub(super) batch_quota: Option<MockQuota>,
    /// The first request and its response for each idempotency key.
    pub(super) cached_responses: HashMap<String, (MockApiRequest, MockApiResponse)>,
}

/// Quota status, as reported in the rate-limit headers of a response.
pub struct MockQuotaStatus {
    pub quota: usize,
    pub window_seconds: u64,
    pub remaining: usize,
    pub reset_seconds: u64,
}

impl MockApiState {
    /// Returns the username of the SMTP provider.
    pub fn get_username(&self) -> &'static str {
        self.provider.config.credentials.unwrap_or_default().0
    }

    /// Returns the API key, which is the password of the SMTP provider.
    pub fn get_api_key(&self) -> &'static str {
        self.provider.config.credentials.unwrap_or_default().1
    }

    pub fn has_valid_bearer_token(&self, request: &MockApiRequest) -> bool {
        request.get_header("authorization").strip_prefix("Bearer ") == Some(self.get_api_key())
    }

    /// Consumes one unit of `batch_quota` if `is_batch`, or else of the provider's quota. If that
    /// quota is exhausted, the error is the retry delay in seconds.
    pub fn consume_quota(&mut self, is_batch: bool) -> Result<(), u64> {
        let result = match &mut self.batch_quota {
            _ if !is_batch => self.provider.consume_quota_unit(),
            Some(quota) => quota.acquire_unit(self.provider.started_at.elapsed()),
            None => Ok(()),
        };
        self.provider.lock_state().recording.throttled_count += usize::from(result.is_err());
        result.map_err(round_up_seconds)
    }

    /// Returns the status of `batch_quota` if `is_batch`, or else of the provider's quota. Returns
    /// `None` if that quota is not configured.
    pub fn get_quota_status(&self, is_batch: bool) -> Option<MockQuotaStatus> {
        let mut quota_copy = if is_batch {
            self.batch_quota.clone()
        } else {
            self.provider.lock_state().quota.clone()
        }?;
        let now = self.provider.started_at.elapsed();
        let (remaining, retry_after) =
            (0..).find_map(|remaining| Some((remaining, quota_copy.acquire_unit(now).err()?)))?;
        Some(MockQuotaStatus {
            quota: quota_copy.quota,
            window_seconds: round_up_seconds(quota_copy.window),
            remaining,
            reset_seconds: round_up_seconds(retry_after),
        })
    }

    /// Returns the number of messages accepted by SMTP and by HTTP.
    pub fn count_accepted(&self) -> usize {
        self.provider.lock_state().recording.accepted_count
    }

    /// Records a message as accepted, and returns its sequence number, starting at 1.
    pub fn accept_message(
        &self,
        sender: String,
        recipients: Vec<String>,
        content: Vec<u8>,
    ) -> usize {
        let recording = &mut self.provider.lock_state().recording;
        if self.provider.config.records_details {
            recording.messages.push(RecordedMessage {
                received_at: Instant::now(),
                username: None,
                sender,
                recipients,
                content,
            });
        }
        recording.accepted_count += 1;
        recording.accepted_count
    }
}

fn round_up_seconds(duration: Duration) -> u64 {
    duration.as_secs_f64().ceil() as u64
}
