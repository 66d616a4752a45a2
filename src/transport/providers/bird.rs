//! The Bird API: JSON messages, sent individually or in batches of up to 100. The response headers
//! report the quota.

use std::io::Write;
use std::time::Duration;

use scheduler::rate_limit::{Channel, LimitUnit, ReportedQuota};
use scheduler::{Idempotency, RefusalClass};
use serde::Serialize;
use serde_json::{Map, Value};

use crate::config::upstream::{MessageCategory, ProviderOptions};
use crate::transport::http::api::{
    ApiEndpoint, ApiError, ApiErrorClass, ApiMessage, BatchCapabilities, Capabilities, EncodeError,
    JSON_CONTENT_TYPE, ProviderApi, RequestKind,
};
use crate::transport::http::fields::{ConversionError, MessageFields};
use crate::transport::http::reported_quota;
use crate::transport::http::response::ApiResponse;

const MAX_BODY_CHARACTERS: usize = 524_288;

pub struct BirdApi;

/// A message in a Bird request. `category` and the tracking flags are always sent, because Bird
/// defaults to `marketing` with tracking enabled.
#[derive(Serialize)]
struct BirdMessage<'a> {
    #[serde(flatten)]
    fields: MessageFields<'a, BirdAddress>,
    category: MessageCategory,
    track_opens: bool,
    track_clicks: bool,
    /// If present, even empty, Bird renders the content as a Liquid template.
    #[serde(skip_serializing_if = "Option::is_none")]
    parameters: Option<Map<String, Value>>,
}

#[derive(Serialize)]
struct BirdAddress {
    email: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
}

impl ProviderApi for BirdApi {
    fn get_capabilities(&self) -> Capabilities {
        Capabilities {
            idempotency: Idempotency::AllResponses,
            batch: Some(BatchCapabilities {
                max_messages: 100,
                max_bytes: 20_000_000,
                idempotency_key_ttl: Duration::from_hours(3),
                delimiters: (r#"{"messages":["#, "]}"),
            }),
            ..Capabilities::with_max_recipients(50)
        }
    }

    fn get_endpoint(&self, kind: RequestKind) -> ApiEndpoint {
        match kind {
            RequestKind::Probe => ApiEndpoint::new_get(&["v1", "email", "messages"]),
            RequestKind::Single { .. } => {
                ApiEndpoint::new_post(&["v1", "email", "messages"], JSON_CONTENT_TYPE)
            }
            RequestKind::Batch => {
                ApiEndpoint::new_post(&["v1", "email", "batches"], JSON_CONTENT_TYPE)
            }
        }
    }

    fn encode_message(
        &self,
        mut api_message: ApiMessage,
        channel: Channel,
        writer: &mut dyn Write,
    ) -> Result<(), EncodeError> {
        let ProviderOptions {
            category,
            track_opens,
            track_clicks,
            templating,
        } = api_message.provider_options;
        let message = api_message.read_mime(channel)?;
        let mut fields =
            MessageFields::from_mime(&message, &api_message.recipients, |name, email| {
                BirdAddress { email, name }
            })?;
        if category == MessageCategory::Marketing {
            // Bird adds its own `List-Unsubscribe` headers to marketing mail, and has been observed
            // to reject the sender's.
            fields
                .headers
                .retain(|name, _| !name.to_lowercase().starts_with("list-unsubscribe"));
        }
        validate_limits(&fields)?;
        let bird_message = BirdMessage {
            fields,
            category,
            track_opens,
            track_clicks,
            parameters: templating.then(Map::new),
        };
        Ok(serde_json::to_writer(writer, &bird_message)?)
    }

    fn parse_accepted_ids(&self, response: &ApiResponse) -> Option<Vec<String>> {
        response.parse_message_ids()
    }

    /// A send-only key authenticates but may not list messages, so that error also counts as
    /// success.
    fn is_probe_success(&self, response: &ApiResponse) -> bool {
        // A long list is truncated by the body size limit, so it may not be valid JSON.
        response.status.is_success() && response.text.trim_start().starts_with('{')
            || matches!(
                response.get_json_string("/error/type"),
                Some("permission_error" | "not_found_error")
            )
    }

    fn parse_error(&self, response: &ApiResponse) -> Option<ApiError> {
        let error_type = response.get_json_string("/error/type")?;
        let code = response.get_json_string("/error/code")?;
        let error = &response.json["error"];
        let get_string = |value: &Value, key| value[key].as_str().unwrap_or_default().to_owned();
        let details = error["details"].as_array().map_or(&[][..], Vec::as_slice);
        let invalid_params: Vec<_> = details
            .iter()
            .chain([error])
            .filter_map(|detail| detail["param"].as_str())
            .collect();
        let name = get_string(error, "name").to_lowercase();
        let class = match (error_type, code) {
            (_, "E01005") => ApiErrorClass::KeyConflict,
            // The request was not executed.
            (_, "E01033") => ApiErrorClass::Refused(RefusalClass::Temporary),
            ("bad_request_error", _) => ApiErrorClass::Refused(RefusalClass::Split),
            ("validation_error", _) if name.contains("allowance") || name.contains("quota") => {
                ApiErrorClass::Refused(RefusalClass::Account)
            }
            ("validation_error", _) if invalid_params.is_empty() => {
                ApiErrorClass::Generic(RefusalClass::Reject)
            }
            // A `from` error is not attributed to this message, because an unverified sender domain
            // may affect every message.
            ("validation_error", _)
                if invalid_params.iter().any(|field| !field.contains("from")) =>
            {
                ApiErrorClass::InvalidMessage
            }
            ("validation_error", _) => ApiErrorClass::Refused(RefusalClass::Reject),
            _ => ApiErrorClass::FromStatus,
        };
        let mut text = format!("{error_type} {code}: {}", get_string(error, "message"));
        for detail in details {
            text += &format!(
                " {}: {}",
                get_string(detail, "param"),
                get_string(detail, "message")
            );
        }
        Some(ApiError {
            class,
            text: format!("{text} {}", get_string(error, "remediation")),
            item_indexes: invalid_params
                .into_iter()
                .filter_map(parse_item_index)
                .collect(),
        })
    }

    fn parse_quotas(&self, response: &ApiResponse, _: Channel) -> Vec<ReportedQuota> {
        // A replayed response may describe an expired rate limit window.
        if response.get_header("idempotency-replay") == Some("true") {
            return Vec::new();
        }
        let policies = [
            ("email_send", LimitUnit::Messages),
            ("email_batch", LimitUnit::Batches),
        ];
        policies
            .into_iter()
            .filter_map(|(name, unit)| reported_quota::parse_policy_headers(response, name, unit))
            .collect()
    }
}

/// Returns the index of the batch item in a `param` path such as `messages[3].to` or
/// `messages.3.to`.
fn parse_item_index(param: &str) -> Option<usize> {
    let path = param.strip_prefix("messages")?.strip_prefix(['[', '.'])?;
    path.split([']', '.']).next()?.parse().ok()
}

/// Checks `fields` against Bird's per-message limits, because one violation fails the entire batch.
fn validate_limits(fields: &MessageFields<BirdAddress>) -> Result<(), ConversionError> {
    let body = &fields.content.body;
    let attachments = &fields.content.attachments;
    let is_too_long = |text: &str| text.chars().count() > MAX_BODY_CHARACTERS;
    let violations = [
        (
            is_too_long(&body.text) || is_too_long(&body.html),
            "a body of over 524,288 characters",
        ),
        (attachments.len() > 20, "over 20 attachments"),
        (
            attachments
                .iter()
                .any(|attachment| attachment.content.is_empty()),
            "an empty attachment",
        ),
        (fields.headers.len() > 25, "over 25 other header fields"),
        (fields.reply_to.len() > 25, "over 25 addresses in Reply-To"),
    ];
    violations
        .into_iter()
        .find(|(is_violated, _)| *is_violated)
        .map_or(Ok(()), |(_, description)| {
            Err(ConversionError::Unsupported(description))
        })
}
