//! The Microsoft Graph API: a base64-encoded MIME message. Graph has no envelope and reads the
//! recipients from the header.

use std::io::Write;

use base64::prelude::BASE64_STANDARD;
use base64::write::EncoderWriter;
use scheduler::RefusalClass;
use scheduler::rate_limit::Channel;

use crate::mime::MimeEntity;
use crate::transport::http::api::{
    ApiEndpoint, ApiError, ApiErrorClass, ApiMessage, Capabilities, EncodeError, ProviderApi,
    RequestKind, copy_content,
};
use crate::transport::http::recipients::rewrite_recipient_headers;
use crate::transport::http::response::ApiResponse;

pub struct GraphApi {
    pub mailbox: String,
}

impl ProviderApi for GraphApi {
    fn get_capabilities(&self) -> Capabilities {
        Capabilities::with_max_recipients(500)
    }

    fn get_endpoint(&self, kind: RequestKind) -> ApiEndpoint {
        match kind {
            RequestKind::Probe => {
                ApiEndpoint::new_get(&["v1.0", "users", &self.mailbox, "mailFolders", "sentitems"])
            }
            _ => ApiEndpoint::new_post(&["v1.0", "users", &self.mailbox, "sendMail"], "text/plain"),
        }
    }

    fn encode_message(
        &self,
        mut api_message: ApiMessage,
        _: Channel,
        writer: &mut dyn Write,
    ) -> Result<(), EncodeError> {
        // The first chunk contains the complete header.
        let first_chunk = api_message.content.read_chunk()?;
        let message = MimeEntity::from_bytes(&first_chunk);
        let mut encoder = EncoderWriter::new(writer, &BASE64_STANDARD);
        encoder.write_all(&rewrite_recipient_headers(
            &message,
            &api_message.recipients,
        ))?;
        encoder.write_all(&first_chunk[message.header.len()..])?;
        copy_content(&mut api_message.content, &mut encoder)?;
        encoder.finish()?;
        Ok(())
    }

    /// Requires status 202, because Graph has been observed to return 200 for messages that it did
    /// not send.
    fn parse_accepted_ids(&self, response: &ApiResponse) -> Option<Vec<String>> {
        let id = response.get_header("request-id").unwrap_or("Accepted");
        (response.status == 202 && response.text.trim().is_empty()).then(|| vec![id.into()])
    }

    /// A send-only app authenticates but may not read `sentitems`, so `ErrorAccessDenied` also
    /// counts as success.
    fn is_probe_success(&self, response: &ApiResponse) -> bool {
        response.status.is_success() && response.get_json_string("/id").is_some()
            || response.get_json_string("/error/code") == Some("ErrorAccessDenied")
    }

    fn parse_error(&self, response: &ApiResponse) -> Option<ApiError> {
        let code = response.get_json_string("/error/code")?;
        let mut text = format!(
            "{code}: {}",
            response
                .get_json_string("/error/message")
                .unwrap_or_default()
        );
        let class = match (response.status.as_u16(), code) {
            (413, _) | (_, "ErrorMessageSizeExceeded") => {
                text += " Graph accepts messages of up to about 3 MB. For larger messages, use `transport = \"smtp\"`";
                ApiErrorClass::InvalidMessage
            }
            (_, "ErrorInvalidRecipients") => ApiErrorClass::InvalidMessage,
            (_, "ErrorExceededMessageLimit" | "ErrorSubmissionQuotaExceeded") => {
                ApiErrorClass::Refused(RefusalClass::Throttle)
            }
            (_, "ErrorSendAsDenied") => ApiErrorClass::Refused(RefusalClass::Reject),
            (400, _) => ApiErrorClass::Generic(RefusalClass::Reject),
            _ => ApiErrorClass::FromStatus,
        };
        Some(ApiError::new(class, text))
    }
}
