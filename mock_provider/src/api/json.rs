//! Mock Bird and Resend APIs, which accept JSON messages singly or in atomic batches.

use serde_json::{Value, json};

use super::http_message::{MockApiRequest, MockApiResponse};
use super::state::{MockApiDefinition, MockApiState, MockQuotaStatus};

pub const BIRD_API: MockApiDefinition = MockApiDefinition {
    preset: "bird",
    handle_request: |state, request| handle_request(JsonApiDialect::Bird, state, request),
};
pub const RESEND_API: MockApiDefinition = MockApiDefinition {
    preset: "resend",
    handle_request: |state, request| handle_request(JsonApiDialect::Resend, state, request),
};

const RESERVED_HEADERS: [&str; 12] = [
    "from",
    "to",
    "cc",
    "bcc",
    "reply-to",
    "subject",
    "content-type",
    "content-transfer-encoding",
    "mime-version",
    "dkim-signature",
    "received",
    "return-path",
];

#[derive(Clone, Copy, PartialEq)]
enum JsonApiDialect {
    Bird,
    Resend,
}

enum JsonApiFailure {
    InvalidApiKey,
    NotFound,
    RateLimited,
    IdempotencyKeyReused,
    InvalidField(String),
}

fn handle_request(
    dialect: JsonApiDialect,
    state: &mut MockApiState,
    request: &MockApiRequest,
) -> MockApiResponse {
    if !state.has_valid_bearer_token(request) {
        return build_error_response(dialect, JsonApiFailure::InvalidApiKey);
    }
    let is_batch = match (dialect, &*request.method, &*request.path) {
        (JsonApiDialect::Bird, "POST", "/v1/email/messages")
        | (JsonApiDialect::Resend, "POST", "/emails") => false,
        (JsonApiDialect::Bird, "POST", "/v1/email/batches")
        | (JsonApiDialect::Resend, "POST", "/emails/batch") => true,
        (JsonApiDialect::Bird, "GET", "/v1/email/messages")
        | (JsonApiDialect::Resend, "GET", "/domains") => {
            return MockApiResponse::new(200, json!({ "data": [] }));
        }
        _ => return build_error_response(dialect, JsonApiFailure::NotFound),
    };
    let idempotency_key = request.get_header("idempotency-key");
    if let Some((first_request, response)) = state.cached_responses.get(idempotency_key) {
        let is_same_request =
            first_request.path == request.path && first_request.body == request.body;
        return if is_same_request {
            response.clone().with_header("idempotency-replay", true)
        } else {
            build_error_response(dialect, JsonApiFailure::IdempotencyKeyReused)
        };
    }
    let uses_batch_quota = is_batch && dialect == JsonApiDialect::Bird;
    let response = match state.consume_quota(uses_batch_quota) {
        Ok(()) => accept_messages(dialect, state, request.parse_json(), is_batch),
        Err(seconds) => build_error_response(dialect, JsonApiFailure::RateLimited)
            .with_header("retry-after", seconds),
    };
    if !idempotency_key.is_empty() && response.status != 429 {
        state
            .cached_responses
            .insert(idempotency_key.into(), (request.clone(), response.clone()));
    }
    let Some(MockQuotaStatus {
        quota,
        window_seconds,
        remaining,
        reset_seconds,
    }) = state.get_quota_status(uses_batch_quota)
    else {
        return response;
    };
    let policy = if is_batch {
        "email_batch"
    } else {
        "email_send"
    };
    match dialect {
        JsonApiDialect::Bird => response
            .with_header(
                "ratelimit-policy",
                format!("{policy:?};q={quota};w={window_seconds}"),
            )
            .with_header(
                "ratelimit",
                format!("{policy:?};r={remaining};t={reset_seconds}"),
            ),
        JsonApiDialect::Resend => response
            .with_header("ratelimit-limit", quota)
            .with_header("ratelimit-remaining", remaining)
            .with_header("ratelimit-reset", reset_seconds),
    }
}

fn accept_messages(
    dialect: JsonApiDialect,
    state: &MockApiState,
    body: Value,
    is_batch: bool,
) -> MockApiResponse {
    let items = match dialect {
        _ if !is_batch => std::slice::from_ref(&body),
        JsonApiDialect::Bird => get_array(&body["messages"]),
        JsonApiDialect::Resend => get_array(&body),
    };
    let allows_attachments = dialect == JsonApiDialect::Bird || !is_batch;
    let item_count_error = (!(1..=100).contains(&items.len())).then(|| "messages".into());
    if let Some(field) = item_count_error.or_else(|| {
        items.iter().enumerate().find_map(|(index, item)| {
            let field = find_invalid_field(item, allows_attachments)?;
            Some(if is_batch {
                format!("messages[{index}].{field}")
            } else {
                field.into()
            })
        })
    }) {
        return build_error_response(dialect, JsonApiFailure::InvalidField(field));
    }
    let accept_item = |item: &Value| {
        let sender = parse_address(&item["from"]);
        let subject = get_string(&item["subject"]);
        let content = format!(
            "From: {sender}\r\nSubject: {subject}\r\n\r\n{}",
            get_string(&item["text"])
        );
        json!({ "id": format!("em_{:026}", state.accept_message(sender, list_recipients(item), content.into())), "status": "accepted" })
    };
    let mut accepted_items: Vec<_> = items.iter().map(accept_item).collect();
    let body = if is_batch {
        json!({ "data": accepted_items })
    } else {
        accepted_items.remove(0)
    };
    MockApiResponse::new(
        if dialect == JsonApiDialect::Bird {
            202
        } else {
            200
        },
        body,
    )
}

fn find_invalid_field(item: &Value, allows_attachments: bool) -> Option<&'static str> {
    let mut headers = item["headers"].as_object().into_iter().flatten();
    let is_reserved = |name: &str| RESERVED_HEADERS.contains(&&*name.to_lowercase());
    let is_valid_attachment = |attachment: &Value| {
        allows_attachments
            && !get_string(&attachment["filename"]).is_empty()
            && !get_string(&attachment["content"]).is_empty()
            && !get_string(&attachment["content_id"]).contains('@')
    };
    let rules = [
        ("from", parse_address(&item["from"]).contains('@')),
        ("to", (1..=50).contains(&get_array(&item["to"]).len())),
        (
            "to",
            !list_recipients(item)
                .iter()
                .any(|address| address.ends_with(".invalid")),
        ),
        ("subject", !get_string(&item["subject"]).is_empty()),
        (
            "text",
            !get_string(&item["text"]).is_empty() || !get_string(&item["html"]).is_empty(),
        ),
        (
            "headers",
            !headers
                .any(|(name, value)| is_reserved(name) || get_string(value).contains(['\r', '\n'])),
        ),
        (
            "attachments",
            get_array(&item["attachments"])
                .iter()
                .all(is_valid_attachment),
        ),
    ];
    rules
        .into_iter()
        .find(|(_, is_valid)| !is_valid)
        .map(|(field, _)| field)
}

fn build_error_response(dialect: JsonApiDialect, failure: JsonApiFailure) -> MockApiResponse {
    let (status, bird_type, bird_code, resend_name) = match failure {
        JsonApiFailure::InvalidApiKey => (401, "auth_error", "E01000", "invalid_api_key"),
        JsonApiFailure::NotFound => (404, "not_found_error", "E01000", "not_found"),
        JsonApiFailure::RateLimited => (429, "rate_limit_error", "E01003", "rate_limit_exceeded"),
        JsonApiFailure::IdempotencyKeyReused => (
            409,
            "conflict_error",
            "E01005",
            "invalid_idempotent_request",
        ),
        JsonApiFailure::InvalidField(_) => (422, "validation_error", "E01001", "validation_error"),
    };
    let mut bird_error = json!({ "type": bird_type, "code": bird_code, "message": "Refused." });
    if let JsonApiFailure::InvalidField(field) = failure {
        bird_error["details"] = json!([{ "param": field, "message": "is not valid" }]);
    }
    match dialect {
        JsonApiDialect::Bird => MockApiResponse::new(status, json!({ "error": bird_error })),
        JsonApiDialect::Resend => MockApiResponse::new(
            status,
            json!({ "statusCode": status, "name": resend_name, "message": "Refused." }),
        ),
    }
}

fn list_recipients(item: &Value) -> Vec<String> {
    ["to", "cc", "bcc"]
        .iter()
        .flat_map(|field| get_array(&item[field]))
        .map(parse_address)
        .collect()
}

/// Extracts the address from `value`, which is `{"email": …}`, `Name <address>` or a bare address.
fn parse_address(value: &Value) -> String {
    let mailbox = value["email"].as_str().unwrap_or(get_string(value));
    mailbox
        .rsplit('<')
        .next()
        .unwrap_or_default()
        .trim_end_matches('>')
        .into()
}

fn get_array(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn get_string(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
