//! Mock Graph, SES and Mailgun APIs, which accept a raw MIME message.

use base64::prelude::{BASE64_STANDARD, Engine};
use mail_parser::MessageParser;
use memchr::memmem;
use mock_provider::api::{MockApiDefinition, MockApiRequest, MockApiResponse, MockApiState};
use serde_json::json;

pub const GRAPH_API: MockApiDefinition = MockApiDefinition {
    preset: "microsoft365",
    handle_request: handle_graph_request,
};
pub const SES_API: MockApiDefinition = MockApiDefinition {
    preset: "ses",
    handle_request: handle_ses_request,
};
pub const MAILGUN_API: MockApiDefinition = MockApiDefinition {
    preset: "mailgun",
    handle_request: handle_mailgun_request,
};

const GRAPH_MAX_REQUEST_BYTES: usize = 4 << 20;

fn handle_graph_request(state: &mut MockApiState, request: &MockApiRequest) -> MockApiResponse {
    let build_error = |status, code| {
        MockApiResponse::new(
            status,
            json!({ "error": { "code": code, "message": "Refused." } }),
        )
    };
    if !state.has_valid_bearer_token(request) {
        return build_error(401, "InvalidAuthenticationToken");
    }
    let mailbox = request
        .path
        .strip_prefix("/v1.0/users/")
        .and_then(|suffix| suffix.strip_suffix("/sendMail"));
    let Some(mailbox) = mailbox else {
        return build_error(403, "ErrorAccessDenied");
    };
    if request.body.len() > GRAPH_MAX_REQUEST_BYTES {
        return build_error(413, "RequestEntityTooLarge");
    }
    let content = BASE64_STANDARD.decode(&request.body).unwrap_or_default();
    let Some(headers) = MessageParser::new().parse_headers(&content) else {
        return build_error(400, "ErrorMimeContentInvalidBase64String");
    };
    let mailboxes = headers
        .all_to()
        .chain(headers.all_cc())
        .chain(headers.all_bcc())
        .flat_map(|field| field.mailboxes());
    let recipients = mailboxes
        .filter_map(|mailbox| Some(mailbox.address()?.into()))
        .collect();
    if let Err(seconds) = state.consume_quota(false) {
        return build_error(429, "ApplicationThrottled").with_header("retry-after", seconds);
    }
    state.accept_message(mailbox.into(), recipients, content);
    MockApiResponse::new(202, "")
}

/// Handles an SES request. The credential's access key must equal the provider's username. The
/// signature is not verified.
fn handle_ses_request(state: &mut MockApiState, request: &MockApiRequest) -> MockApiResponse {
    let build_error = |status, name| {
        MockApiResponse::new(status, json!({ "message": "Refused." }))
            .with_header("x-amzn-errortype", name)
    };
    let access_key = state.get_username();
    if !request
        .get_header("authorization")
        .starts_with(&format!("AWS4-HMAC-SHA256 Credential={access_key}/"))
    {
        return build_error(403, "UnrecognizedClientException");
    }
    match (&*request.method, &*request.path) {
        ("GET", "/v2/email/account") => {
            let rate = state.get_quota_status(false).map_or(1000.0, |status| {
                status.quota as f64 / status.window_seconds as f64
            });
            let sent_count = state.count_accepted() as f64;
            let quota = json!({ "MaxSendRate": rate, "Max24HourSend": 50_000.0, "SentLast24Hours": sent_count });
            MockApiResponse::new(200, json!({ "SendingEnabled": true, "SendQuota": quota }))
        }
        ("POST", "/v2/email/outbound-emails") => {
            let body = request.parse_json();
            let content = body["Content"]["Raw"]["Data"]
                .as_str()
                .and_then(|data| BASE64_STANDARD.decode(data).ok());
            let recipients = serde_json::from_value(body["Destination"]["ToAddresses"].clone());
            let (Some(content), Ok(recipients)) = (content, recipients) else {
                return build_error(400, "BadRequestException");
            };
            if state.consume_quota(false).is_err() {
                return build_error(429, "TooManyRequestsException");
            }
            let sender = body["FeedbackForwardingEmailAddress"]
                .as_str()
                .unwrap_or_default();
            MockApiResponse::new(
                200,
                json!({ "MessageId": format!("ses-{}", state.accept_message(sender.into(), recipients, content)) }),
            )
        }
        _ => build_error(404, "NotFoundException"),
    }
}

fn handle_mailgun_request(state: &mut MockApiState, request: &MockApiRequest) -> MockApiResponse {
    let build_error = |status, message| MockApiResponse::new(status, json!({ "message": message }));
    if request.get_header("authorization")
        != format!(
            "Basic {}",
            BASE64_STANDARD.encode(format!("api:{}", state.get_api_key()))
        )
    {
        return MockApiResponse::new(401, "Forbidden");
    }
    if !request.path.starts_with("/v3/") || !request.path.ends_with("/messages.mime") {
        return build_error(404, "Not found");
    }
    let recipients: Vec<String> = parse_form_values(request, "to")
        .map(|recipient| String::from_utf8_lossy(recipient).into())
        .collect();
    let Some(content) = parse_form_values(request, "message")
        .next()
        .filter(|_| !recipients.is_empty())
    else {
        return build_error(400, "Need a recipient and a message");
    };
    if let Err(seconds) = state.consume_quota(false) {
        return build_error(429, "Too many requests").with_header("retry-after", seconds);
    }
    let number = state.accept_message(String::new(), recipients, content.into());
    MockApiResponse::new(
        200,
        json!({ "id": format!("<{number}@mailgun.example>"), "message": "Queued. Thank you." }),
    )
}

/// Returns the values of the field `name` in the `multipart/form-data` body of `request`.
fn parse_form_values<'a>(
    request: &'a MockApiRequest,
    name: &str,
) -> impl Iterator<Item = &'a [u8]> + use<'a> {
    let (_, boundary) = request
        .get_header("content-type")
        .split_once("boundary=")
        .unwrap_or_default();
    let boundary_offsets: Vec<_> =
        memmem::find_iter(&request.body, &format!("--{boundary}")).collect();
    let name_parameter = format!("; name=\"{name}\"");
    let parse_part = |offsets: &[usize]| {
        let part = request.body[offsets[0]..offsets[1]].strip_suffix(b"\r\n")?;
        let (header, value) = part.split_at(memmem::find(part, b"\r\n\r\n")? + 4);
        memmem::find(header, name_parameter.as_bytes()).map(|_| value)
    };
    boundary_offsets
        .windows(2)
        .filter_map(parse_part)
        .collect::<Vec<_>>()
        .into_iter()
}
