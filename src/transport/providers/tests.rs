//! Tests for the classification of each provider's HTTP responses.

use std::sync::Arc;

use reqwest::StatusCode;
use reqwest::header::HeaderMap;
use scheduler::rate_limit::Channel;
use scheduler::{
    AbortPolicy, RecipientId, Refusal, SmtpStage, Submission, SubmissionId, SubmissionPart,
    SubmissionResult,
};

use super::*;
use crate::config::upstream::ReplyRule;
use crate::events::history::test_fixture::{build_numbered_message, build_upstream_id};
use crate::transport::http::response::ApiResponse;
use crate::transport::http::response_classifier::{
    classify_response, should_invalidate_credentials,
};

/// Parses `raw_response`: a status code, optional `name: value` header lines and a body.
fn parse_raw_response(raw_response: &str) -> ApiResponse {
    let (status, rest) = raw_response.split_at(3);
    let (head, body) = rest.trim().rsplit_once('\n').unwrap_or(("", rest.trim()));
    let mut headers = HeaderMap::new();
    for (name, value) in head.lines().filter_map(|line| line.split_once(": ")) {
        headers.insert(
            name.parse::<http::HeaderName>().unwrap(),
            value.parse().unwrap(),
        );
    }
    ApiResponse::new(
        StatusCode::from_bytes(status.as_bytes()).unwrap(),
        headers,
        body.into(),
    )
}

/// Classifies `raw_response` to a request with `message_count` messages.
fn classify_raw_response(
    api: &dyn ProviderApi,
    message_count: u32,
    raw_response: &str,
    rules: &[ReplyRule],
) -> SubmissionResult {
    let response = parse_raw_response(raw_response);
    let channel = if message_count > 1 {
        Channel::Batch
    } else {
        Channel::Single
    };
    let build_part = |number| SubmissionPart {
        message: Arc::new(build_numbered_message(number)),
        recipients: vec![RecipientId(0)],
    };
    let submission = Submission {
        id: SubmissionId(0),
        upstream: build_upstream_id(),
        channel,
        parts: (0..message_count).map(build_part).collect(),
        batch_key: None,
        first_sent_at: None,
        max_connections: 1,
        abort_policy: AbortPolicy::Never,
    };
    classify_response(
        api,
        &response,
        &submission,
        rules,
        &api.parse_quotas(&response, channel),
    )
}

fn summarize_result(result: SubmissionResult) -> String {
    match result {
        SubmissionResult::KeyConflict(_) => "conflict".into(),
        SubmissionResult::ServerError(refusal) => format!(
            "server error, {}",
            summarize_result(SubmissionResult::Refused(refusal))
        ),
        SubmissionResult::Unbatchable(ids) => format!(
            "unbatchable {:?}",
            Vec::from_iter(ids.iter().map(|id| id.index))
        ),
        SubmissionResult::Accepted(_) => "accepted".into(),
        SubmissionResult::Indeterminate(_) => "lost".into(),
        SubmissionResult::Refused(Refusal {
            class,
            retry_after: delay,
            is_specific,
            ..
        }) => {
            let delay = delay.map_or_default(|delay| format!(" {}s", delay.as_secs()));
            format!(
                "{}{delay}{}",
                class.as_str(),
                if is_specific { " specific" } else { "" }
            )
        }
        other => panic!("{other:?}"),
    }
}

#[track_caller]
fn assert_classifications(api: &dyn ProviderApi, cases: &[(u32, &str, &str)]) {
    for (message_count, raw_response, expected) in cases {
        assert_eq!(
            summarize_result(classify_raw_response(
                api,
                *message_count,
                raw_response,
                &[]
            )),
            *expected,
            "{raw_response}"
        );
    }
}

fn build_bird_api() -> BirdApi {
    BirdApi
}

fn build_graph_api() -> GraphApi {
    GraphApi {
        mailbox: String::new(),
    }
}

fn build_mailgun_api() -> MailgunApi {
    MailgunApi {
        domain: String::new(),
    }
}

#[test]
fn non_provider_response_neither_accepts_nor_rejects_message() {
    let cases = [
        (1, "200 <html>Sign in to the guest network</html>", "lost"),
        (1, "202 <html>", "lost"),
        (1, "200 {}", "lost"),
        (1, "302 ", "account"),
        (1, "400 <html>", "account"),
        (1, "422 <html>", "account"),
        (1, "407 ", "account"),
        (1, "502 <html>", "lost"),
        (1, "503 ", "lost"),
        (1, "503 Retry-After: 7\n.", "server error, temporary 7s"),
        (1, "429 Retry-After: 99999999999\n.", "throttle 86400s"),
        (
            1,
            "429 Retry-After: Fri, 31 Dec 2100 23:59:59 GMT\n.",
            "throttle 86400s",
        ),
        (1, "429 Retry-After: 0\n.", "throttle"),
        (
            1,
            "429 RateLimit-Policy: email_send;q=9;w=60\nRateLimit: email_send;r=0;t=0\n.",
            "throttle",
        ),
        (1, "429 Retry-After: -1\n.", "throttle"),
        (1, "429 Retry-After: NaN\n.", "throttle"),
        (0, "200 <html>", "temporary"),
        (0, "404 <html>", "account"),
    ];
    for api in [
        &build_bird_api() as &dyn ProviderApi,
        &ResendApi,
        &build_graph_api(),
        &SesApi,
        &build_mailgun_api(),
    ] {
        assert_classifications(api, &cases);
    }
}

#[test]
fn bird_response_is_classified_by_error_type_and_code() {
    let exhausted_quota_head =
        "429 RateLimit-Policy: email_send;q=9;w=60\nRateLimit: email_send;r=0;t=35";
    assert_classifications(
        &build_bird_api(),
        &[
            (1, r#"202 {"id":"em_1"}"#, "accepted"),
            (
                2,
                r#"202 {"data":[{"id":"em_1"},{"id":"em_2"}]}"#,
                "accepted",
            ),
            (2, r#"202 {"data":[{"id":"em_1"}]}"#, "lost"),
            (
                2,
                r#"409 {"error":{"type":"conflict_error","code":"E01004"}}"#,
                "lost",
            ),
            (
                2,
                r#"409 {"error":{"type":"conflict_error","code":"E01005"}}"#,
                "conflict",
            ),
            (
                1,
                r#"409 {"error":{"type":"conflict_error","code":"E01005"}}"#,
                "conflict",
            ),
            (
                1,
                r#"500 {"error":{"type":"internal_error","code":"E01033"}}"#,
                "temporary",
            ),
            (
                1,
                r#"500 {"error":{"type":"internal_error","code":"E01000"}}"#,
                "server error, temporary",
            ),
            (
                1,
                r#"402 {"error":{"type":"billing_error","code":"E1"}}"#,
                "account",
            ),
            (
                1,
                r#"421 {"error":{"type":"a_new_error","code":"E1"}}"#,
                "account",
            ),
            (
                1,
                r#"422 {"error":{"type":"validation_error","code":"E1","param":"from"}}"#,
                "reject",
            ),
            (
                1,
                r#"422 {"error":{"type":"validation_error","code":"E1","details":[{"param":"to[0]"}]}}"#,
                "reject specific",
            ),
            (
                0,
                r#"403 {"error":{"type":"permission_error","code":"E1"}}"#,
                "accepted",
            ),
            (1, &format!("{exhausted_quota_head}\n."), "throttle 35s"),
            (
                1,
                &format!("{exhausted_quota_head}\nRetry-After: 5\n."),
                "throttle 5s",
            ),
        ],
    );
}

#[test]
fn resend_graph_ses_and_mailgun_responses_are_classified_by_provider_error() {
    assert_classifications(
        &ResendApi,
        &[
            (
                1,
                r#"429 {"name":"daily_quota_exceeded","message":""}"#,
                "throttle",
            ),
            (
                1,
                r#"429 {"name":"monthly_quota_exceeded","message":""}"#,
                "account",
            ),
            (
                1,
                r#"400 {"name":"validation_error","message":"API key is invalid"}"#,
                "account",
            ),
            (
                1,
                r#"403 {"name":"validation_error","message":"The domain is not verified"}"#,
                "reject",
            ),
            (
                2,
                r#"409 {"name":"concurrent_idempotent_requests","message":""}"#,
                "lost",
            ),
            (
                2,
                r#"409 {"name":"invalid_idempotent_request","message":""}"#,
                "conflict",
            ),
            (
                0,
                r#"401 {"name":"restricted_api_key","message":"This API key can only send"}"#,
                "accepted",
            ),
        ],
    );
    assert_classifications(
        &build_graph_api(),
        &[
            (1, "202 ", "accepted"),
            (1, "200 ", "lost"),
            (
                1,
                r#"400 {"error":{"code":"ErrorMessageSizeExceeded"}}"#,
                "reject specific",
            ),
            (
                1,
                r#"403 {"error":{"code":"ErrorAccessDenied"}}"#,
                "account",
            ),
        ],
    );
    assert_classifications(
        &SesApi,
        &[
            (
                1,
                "400 x-amzn-ErrorType: MessageRejected:http://internal\n{}",
                "reject",
            ),
            (
                1,
                "400 x-amzn-ErrorType: SendingPausedException\n{}",
                "account",
            ),
            (
                1,
                "400 x-amzn-ErrorType: ThrottlingException\n{}",
                "throttle",
            ),
            (
                0,
                "403 x-amzn-ErrorType: AccessDeniedException\n{}",
                "accepted",
            ),
            (0, r#"200 {"SendingEnabled":false}"#, "account"),
        ],
    );
    assert_classifications(
        &build_mailgun_api(),
        &[
            (1, "401 Forbidden", "account"),
            (
                1,
                r#"420 {"message":"Recipient limit exceeded"}"#,
                "throttle",
            ),
            (
                1,
                r#"400 {"message":"to is not a valid address"}"#,
                "reject",
            ),
        ],
    );
}

#[test]
fn batch_refusal_returns_named_items_as_unbatchable() {
    for (fields, expected) in [
        (r#""param":"messages.2.from""#, "unbatchable [2]"),
        (
            r#""details":[{"param":"messages[3].to[0]"},{"param":"messages[1]"},{"param":"messages[3].cc"}]"#,
            "unbatchable [1, 3]",
        ),
        (r#""param":"messages[4].to""#, "reject specific"),
        (r#""param":"to[1].email""#, "reject specific"),
        (
            r#""name":"QuotaExceeded","param":"messages[1].to""#,
            "account",
        ),
    ] {
        let response =
            format!(r#"422 {{"error":{{"type":"validation_error","code":"E1",{fields}}}}}"#);
        assert_classifications(&build_bird_api(), &[(4, &response, expected)]);
    }
}

#[test]
fn phrases_apply_only_to_generic_error_codes() {
    assert_classifications(
        &build_mailgun_api(),
        &[
            (
                1,
                r#"403 {"message":"Hourly limit hit, retry in 9s"}"#,
                "throttle 9s",
            ),
            (1, r#"403 {"message":"No"}"#, "account"),
            (
                1,
                r#"400 {"message":"Your account is suspended"}"#,
                "account",
            ),
            (
                1,
                r#"400 {"message":"user0@example.net is over its rate"}"#,
                "temporary",
            ),
            (
                1,
                r#"400 {"message":"user0@example.net is not a valid address"}"#,
                "reject specific",
            ),
            (
                1,
                r#"500 {"message":"Slow down"}"#,
                "server error, temporary",
            ),
        ],
    );
    assert_classifications(
        &ResendApi,
        &[(
            1,
            r#"422 {"name":"validation_error","message":"Invalid tag: slow down"}"#,
            "reject specific",
        )],
    );
}

#[test]
fn configured_rule_overrides_error_code_of_refusal() {
    for (class, status, name, expected) in [
        ("throttle", 422, "validation_error", "throttle"),
        ("throttle", 500, "application_error", "throttle"),
        ("defer", 403, "forbidden", "temporary"),
        ("reject", 403, "forbidden", "reject"),
        ("reject", 429, "rate_limit_exceeded", "temporary"),
        (
            "reject",
            500,
            "application_error",
            "server error, temporary",
        ),
        ("throttle", 409, "concurrent_idempotent_requests", "lost"),
        ("reject", 409, "invalid_idempotent_request", "conflict"),
    ] {
        let rule = toml::from_str(&format!("contains = 'zu viel'\nclass = '{class}'")).unwrap();
        let response = format!(r#"{status} {{"name":"{name}","message":"Zu viel"}}"#);
        let result = classify_raw_response(&ResendApi, 1, &response, &[rule]);
        assert_eq!(summarize_result(result), expected, "{class}: {response}");
    }
}

#[test]
fn only_failed_login_has_auth_stage() {
    let invalid_key = r#"403 {"name":"validation_error","message":"API key is invalid"}"#;
    for (message_count, raw_response, expected_stage, expects_invalidation) in [
        (1, "401 ", SmtpStage::Auth, true),
        (1, invalid_key, SmtpStage::Auth, true),
        (1, "403 ", SmtpStage::End, true),
        (0, "403 ", SmtpStage::Connect, true),
        (1, "402 ", SmtpStage::End, false),
    ] {
        let result = classify_raw_response(&ResendApi, message_count, raw_response, &[]);
        assert!(
            matches!(&result, SubmissionResult::Refused(refusal) if refusal.stage == expected_stage),
            "{result:?}"
        );
        assert_eq!(
            should_invalidate_credentials(&parse_raw_response(raw_response), &result),
            expects_invalidation,
            "{raw_response}"
        );
    }
}
