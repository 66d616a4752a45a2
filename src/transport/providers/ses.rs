//! The Amazon SES v2 API: a base64-encoded MIME message and its envelope. A probe reads the account
//! quota.

use std::io::Write;

use base64::prelude::BASE64_STANDARD;
use base64::write::EncoderWriter;
use scheduler::RefusalClass;
use scheduler::rate_limit::{Channel, LimitUnit, ReportedQuota};
use serde_json::json;

use crate::transport::http::api::{
    ApiEndpoint, ApiError, ApiErrorClass, ApiMessage, Capabilities, EncodeError, JSON_CONTENT_TYPE,
    ProviderApi, RequestKind, copy_content,
};
use crate::transport::http::reported_quota;
use crate::transport::http::response::ApiResponse;

pub struct SesApi;

impl ProviderApi for SesApi {
    fn get_capabilities(&self) -> Capabilities {
        Capabilities {
            probe_reports_quota: true,
            ..Capabilities::with_max_recipients(50)
        }
    }

    fn get_endpoint(&self, kind: RequestKind) -> ApiEndpoint {
        match kind {
            RequestKind::Probe => ApiEndpoint::new_get(&["v2", "email", "account"]),
            _ => ApiEndpoint::new_post(&["v2", "email", "outbound-emails"], JSON_CONTENT_TYPE),
        }
    }

    fn encode_message(
        &self,
        mut api_message: ApiMessage,
        _: Channel,
        writer: &mut dyn Write,
    ) -> Result<(), EncodeError> {
        // For a raw message, `Destination` is the envelope and does not appear in the header.
        // `FeedbackForwardingEmailAddress` is the closest equivalent of the envelope sender.
        write!(
            writer,
            r#"{{"Destination":{}"#,
            json!({ "ToAddresses": api_message.recipients })
        )?;
        if !api_message.sender.is_empty() {
            write!(
                writer,
                r#","FeedbackForwardingEmailAddress":{}"#,
                json!(api_message.sender)
            )?;
        }
        writer.write_all(br#","Content":{"Raw":{"Data":""#)?;
        let mut encoder = EncoderWriter::new(writer, &BASE64_STANDARD);
        copy_content(&mut api_message.content, &mut encoder)?;
        Ok(encoder.finish()?.write_all(br#""}}}"#)?)
    }

    fn parse_accepted_ids(&self, response: &ApiResponse) -> Option<Vec<String>> {
        response
            .get_json_string("/MessageId")
            .filter(|_| response.status.is_success())
            .map(|id| vec![id.into()])
    }

    /// A send-only role authenticates but may not call `GetAccount`, so `AccessDeniedException`
    /// also counts as success.
    fn is_probe_success(&self, response: &ApiResponse) -> bool {
        response.json["SendingEnabled"] == true
            || get_error_name(response) == Some("AccessDeniedException")
    }

    fn parse_error(&self, response: &ApiResponse) -> Option<ApiError> {
        if response.json["SendingEnabled"] == false {
            let text = "sending is disabled for this account in this region".into();
            return Some(ApiError::new(
                ApiErrorClass::Refused(RefusalClass::Account),
                text,
            ));
        }
        let name = get_error_name(response)?;
        let message = response
            .get_json_string("/message")
            .or(response.get_json_string("/Message"))
            .unwrap_or_default();
        let class = match name {
            "ThrottlingException" | "LimitExceededException" => {
                ApiErrorClass::Refused(RefusalClass::Throttle)
            }
            "MessageRejected" => ApiErrorClass::Generic(RefusalClass::Reject),
            "InvalidSignatureException"
            | "SignatureDoesNotMatch"
            | "UnrecognizedClientException"
            | "InvalidClientTokenId"
            | "ExpiredTokenException"
            | "ExpiredToken" => ApiErrorClass::InvalidCredentials,
            "BadRequestException" => ApiErrorClass::InvalidMessage,
            _ => ApiErrorClass::FromStatus,
        };
        let text = match name {
            // The SES error message is omitted because it echoes the signed request.
            "InvalidSignatureException" | "SignatureDoesNotMatch" => {
                format!(
                    "{name}: check this host's clock, and that the secret is an access key's, not an SMTP password"
                )
            }
            _ => format!("{name}: {message}"),
        };
        Some(ApiError::new(class, text))
    }

    fn parse_quotas(&self, response: &ApiResponse, _: Channel) -> Vec<ReportedQuota> {
        // A daily quota of -1 means unlimited.
        let get_quota_value = |name| {
            response.json["SendQuota"][name]
                .as_f64()
                .filter(|number| *number >= 0.0)
                .map(|number| number as u64)
        };
        let per_second_quota = get_quota_value("MaxSendRate").and_then(|rate| {
            reported_quota::validate_quota(rate, LimitUnit::Recipients, 1, None, None)
        });
        let daily_quota = get_quota_value("Max24HourSend").and_then(|quota| {
            let remaining =
                get_quota_value("SentLast24Hours").map(|sent| quota.saturating_sub(sent));
            reported_quota::validate_quota(
                quota,
                LimitUnit::Recipients,
                24 * 60 * 60,
                remaining,
                None,
            )
        });
        per_second_quota.into_iter().chain(daily_quota).collect()
    }
}

fn get_error_name(response: &ApiResponse) -> Option<&str> {
    response.get_header("x-amzn-errortype")?.split(':').next()
}
