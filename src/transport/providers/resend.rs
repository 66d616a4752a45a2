//! The Resend API: JSON messages, sent individually or in batches of up to 100. Single and batch
//! requests share one rate limit.

use std::io::Write;
use std::time::Duration;

use scheduler::rate_limit::{Channel, LimitUnit, ReportedQuota};
use scheduler::{Idempotency, RefusalClass};

use crate::transport::http::api::{
    ApiEndpoint, ApiError, ApiErrorClass, ApiMessage, BatchCapabilities, Capabilities, EncodeError,
    JSON_CONTENT_TYPE, ProviderApi, RequestKind,
};
use crate::transport::http::fields::{ConversionError, MessageFields};
use crate::transport::http::reported_quota;
use crate::transport::http::response::ApiResponse;

pub struct ResendApi;

impl ProviderApi for ResendApi {
    fn get_capabilities(&self) -> Capabilities {
        Capabilities {
            idempotency: Idempotency::AllResponses,
            batch: Some(BatchCapabilities {
                max_messages: 100,
                // Resend documents no size limit. This value bounds the relay's memory use.
                max_bytes: 20_000_000,
                idempotency_key_ttl: Duration::from_hours(24),
                delimiters: ("[", "]"),
            }),
            ..Capabilities::with_max_recipients(50)
        }
    }

    fn get_endpoint(&self, kind: RequestKind) -> ApiEndpoint {
        match kind {
            RequestKind::Probe => ApiEndpoint::new_get(&["domains"]),
            RequestKind::Single { .. } => ApiEndpoint::new_post(&["emails"], JSON_CONTENT_TYPE),
            RequestKind::Batch => ApiEndpoint::new_post(&["emails", "batch"], JSON_CONTENT_TYPE),
        }
    }

    fn encode_message(
        &self,
        mut api_message: ApiMessage,
        channel: Channel,
        writer: &mut dyn Write,
    ) -> Result<(), EncodeError> {
        let message = api_message.read_mime(channel)?;
        let fields = MessageFields::from_mime(&message, &api_message.recipients, format_mailbox)?;
        if channel == Channel::Batch && !fields.content.attachments.is_empty() {
            return Err(ConversionError::Unsupported("an attachment").into());
        }
        Ok(serde_json::to_writer(writer, &fields)?)
    }

    fn parse_accepted_ids(&self, response: &ApiResponse) -> Option<Vec<String>> {
        response.parse_message_ids()
    }

    /// A send-only key authenticates but may not list domains, so `restricted_api_key` also counts
    /// as success.
    fn is_probe_success(&self, response: &ApiResponse) -> bool {
        response.status.is_success() && response.json.is_object()
            || response.get_json_string("/name") == Some("restricted_api_key")
    }

    fn parse_error(&self, response: &ApiResponse) -> Option<ApiError> {
        let name = response.get_json_string("/name")?;
        let message = response.get_json_string("/message")?;
        let class = match (response.status.as_u16(), name) {
            (_, "monthly_quota_exceeded" | "suspended_api_key") => {
                ApiErrorClass::Refused(RefusalClass::Account)
            }
            (_, "invalid_idempotent_request") => ApiErrorClass::KeyConflict,
            (_, "invalid_idempotency_key") => ApiErrorClass::Refused(RefusalClass::Split),
            // Resend also reports an invalid API key as a validation error.
            (400..=403, _) if message.contains("API key") => ApiErrorClass::InvalidCredentials,
            // The sender domain is not verified, which may affect every message.
            (403, "validation_error") => ApiErrorClass::Generic(RefusalClass::Reject),
            (400 | 422, _) if message.contains("`from`") => {
                ApiErrorClass::Refused(RefusalClass::Reject)
            }
            (400 | 422, _) => ApiErrorClass::InvalidMessage,
            _ => ApiErrorClass::FromStatus,
        };
        Some(ApiError::new(class, format!("{name}: {message}")))
    }

    fn parse_quotas(&self, response: &ApiResponse, channel: Channel) -> Vec<ReportedQuota> {
        let unit = match channel {
            Channel::Single => LimitUnit::Messages,
            Channel::Batch => LimitUnit::Batches,
        };
        reported_quota::parse_draft6_headers(response, unit, 1)
            .into_iter()
            .collect()
    }
}

/// Formats a mailbox with `name` quoted, so that no part of `name` is parsed as another address.
fn format_mailbox(name: Option<String>, address: String) -> String {
    match name {
        Some(name) => format!(
            "\"{}\" <{address}>",
            name.replace('\\', r"\\").replace('"', r#"\""#)
        ),
        None => address,
    }
}
