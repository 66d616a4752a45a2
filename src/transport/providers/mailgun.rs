//! The Mailgun API: a multipart form (RFC 7578) with the recipients as fields and the MIME message
//! as a file.

use std::io::Write;

use scheduler::RefusalClass;
use scheduler::rate_limit::Channel;

use crate::config::upstream::ProviderOptions;
use crate::transport::http::api::{
    ApiEndpoint, ApiError, ApiErrorClass, ApiMessage, Capabilities, EncodeError, ProviderApi,
    RequestKind, copy_content,
};
use crate::transport::http::response::ApiResponse;

pub struct MailgunApi {
    pub domain: String,
}

impl ProviderApi for MailgunApi {
    fn get_capabilities(&self) -> Capabilities {
        Capabilities::with_max_recipients(1000)
    }

    /// A probe posts an empty form, because a domain sending key may call no other endpoint.
    fn get_endpoint(&self, kind: RequestKind) -> ApiEndpoint {
        let content_type = match kind {
            RequestKind::Single { idempotency_key } => {
                format!("multipart/form-data; boundary={idempotency_key}")
            }
            _ => "application/x-www-form-urlencoded".into(),
        };
        ApiEndpoint::new_post(&["v3", &self.domain, "messages.mime"], &content_type)
    }

    /// The idempotency key is the multipart boundary: it is the same on each attempt, and a sender
    /// cannot predict it to include it in a message.
    fn encode_message(
        &self,
        mut api_message: ApiMessage,
        _: Channel,
        writer: &mut dyn Write,
    ) -> Result<(), EncodeError> {
        let part_prefix = format!(
            "--{}\r\nContent-Disposition: form-data; name=",
            api_message.idempotency_key
        );
        let ProviderOptions {
            track_opens,
            track_clicks,
            ..
        } = api_message.provider_options;
        let tracking_options = [
            ("o:tracking", track_opens || track_clicks),
            ("o:tracking-opens", track_opens),
            ("o:tracking-clicks", track_clicks),
        ];
        for (name, is_enabled) in tracking_options {
            write!(
                writer,
                "{part_prefix}\"{name}\"\r\n\r\n{}\r\n",
                if is_enabled { "yes" } else { "no" }
            )?;
        }
        for recipient in &api_message.recipients {
            write!(writer, "{part_prefix}\"to\"\r\n\r\n{recipient}\r\n")?;
        }
        write!(
            writer,
            "{part_prefix}\"message\"; filename=\"message.mime\"\r\n\r\n"
        )?;
        copy_content(&mut api_message.content, writer)?;
        Ok(write!(
            writer,
            "\r\n--{}--\r\n",
            api_message.idempotency_key
        )?)
    }

    fn parse_accepted_ids(&self, response: &ApiResponse) -> Option<Vec<String>> {
        response.parse_message_ids()
    }

    /// Mailgun validates the key and the domain before it rejects the empty form with status 400.
    fn is_probe_success(&self, response: &ApiResponse) -> bool {
        response.status == 400 && response.get_json_string("/message").is_some()
    }

    fn parse_error(&self, response: &ApiResponse) -> Option<ApiError> {
        let status = response.status.as_u16();
        let text = match response.get_json_string("/message") {
            Some(message) => message,
            None if status == 401 => "the API key is not valid for this domain and region",
            None => return None,
        };
        let class = match status {
            400 => ApiErrorClass::Generic(RefusalClass::Reject),
            403 => ApiErrorClass::Generic(RefusalClass::Account),
            420 => ApiErrorClass::Refused(RefusalClass::Throttle),
            _ => ApiErrorClass::FromStatus,
        };
        Some(ApiError::new(class, text.into()))
    }
}
