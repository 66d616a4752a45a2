//! Classifies the response of a provider API as a `SubmissionResult`.

use std::time::Duration;

use jiff::Timestamp;
use scheduler::rate_limit::{Channel, ReportedQuota};
use scheduler::{Refusal, RefusalClass, SmtpStage, Submission, SubmissionPart, SubmissionResult};

use super::api::{ApiError, ApiErrorClass, ProviderApi};
use super::refusal::MAX_TEXT_LENGTH;
use super::response::ApiResponse;
use crate::config::upstream::ReplyRule;
use crate::mime::sanitize_line;
use crate::transport::refusal::build_refusal;
use crate::transport::reply_classifier::{
    find_rule_class, iter_unambiguous_addresses, match_api_error_phrases, parse_bounded_delay,
};

/// Classifies the `response` to `submission`. The first match in `rules` takes precedence over the
/// provider's error code, which takes precedence over the built-in phrases.
pub fn classify_response(
    api: &dyn ProviderApi,
    response: &ApiResponse,
    submission: &Submission,
    rules: &[ReplyRule],
    reported_quotas: &[ReportedQuota],
) -> SubmissionResult {
    let status = response.status.as_u16();
    let parts = submission.parts.as_slice();
    let is_probe = parts.is_empty();
    if is_probe && api.is_probe_success(response) {
        return SubmissionResult::Accepted(Vec::new());
    }
    if let Some(ids) = api
        .parse_accepted_ids(response)
        .filter(|ids| ids.len() == parts.len())
    {
        return SubmissionResult::Accepted(
            ids.iter()
                .map(|id| sanitize_line(&format!("HTTP {status} {id}"), MAX_TEXT_LENGTH))
                .collect(),
        );
    }
    let api_error = api.parse_error(response);
    let is_provider_error = api_error.is_some();
    let api_error = api_error.unwrap_or_else(|| describe_unexpected_response(response));
    let text = sanitize_line(
        &format!("HTTP {status} {}", api_error.text),
        MAX_TEXT_LENGTH,
    );
    if api_error.class == ApiErrorClass::KeyConflict && !is_probe {
        return SubmissionResult::KeyConflict(text);
    }
    let stage = if status == 401 || api_error.class == ApiErrorClass::InvalidCredentials {
        SmtpStage::Auth
    } else if is_probe {
        SmtpStage::Connect
    } else {
        SmtpStage::End
    };
    let (default_class, is_specific) = classify_error(&api_error, status, parts);
    let class = find_rule_class(stage, &text, rules).map_or(default_class, |rule_class| {
        apply_rule_class(rule_class, default_class, status)
    });
    let is_batch = submission.channel == Channel::Batch;
    if is_batch && matches!(class, Some(RefusalClass::Reject | RefusalClass::Split)) {
        let named_ids: Vec<_> = parts
            .iter()
            .enumerate()
            .filter(|(index, _)| api_error.item_indexes.contains(index))
            .map(|(_, part)| part.message.id)
            .collect();
        if !named_ids.is_empty() {
            return SubmissionResult::Unbatchable(named_ids);
        }
    }
    let refusal_class = match class {
        Some(RefusalClass::Reject | RefusalClass::Split) if stage.is_before_mail() => {
            RefusalClass::Account
        }
        // Only a batch can be split. A single message is retried with a new idempotency key.
        Some(RefusalClass::Split) if !is_batch => RefusalClass::Temporary,
        Some(RefusalClass::Defer) | None => RefusalClass::Temporary,
        Some(class) => class,
    };
    let now = Timestamp::now();
    let header_delay = response.parse_retry_after(now);
    // A zero delay is treated as absent, because it would cause a retry without backoff.
    let is_nonzero = |delay: &Duration| !delay.is_zero();
    let quota_delay = reported_quotas
        .iter()
        .filter(|quota| quota.remaining == Some(0) && refusal_class == RefusalClass::Throttle)
        .filter_map(|quota| quota.resets_in)
        .max();
    let refusal = Refusal {
        retry_after: header_delay
            .filter(is_nonzero)
            .or(quota_delay.filter(is_nonzero))
            .or_else(|| parse_bounded_delay(&text, now).filter(|_| is_provider_error)),
        is_specific: is_specific && stage == SmtpStage::End && !refusal_class.is_upstream_wide(),
        ..build_refusal(stage, refusal_class, text)
    };
    if class.is_some() || is_probe {
        SubmissionResult::Refused(refusal)
    } else if status >= 500 && (is_provider_error || header_delay.is_some()) {
        SubmissionResult::ServerError(refusal)
    } else {
        SubmissionResult::Indeterminate(refusal.text)
    }
}

/// Returns whether `result`, the classification of `response`, may be caused by stale cached
/// credentials.
pub fn should_invalidate_credentials(response: &ApiResponse, result: &SubmissionResult) -> bool {
    matches!(result, SubmissionResult::Refused(refusal) if refusal.stage == SmtpStage::Auth
        || refusal.class == RefusalClass::Account
            && (response.status == 403 || refusal.stage == SmtpStage::Connect))
}

/// Returns the class of a response that matches a rule with `rule_class`. `None`, also as
/// `default_class`, means that the request may have taken effect.
fn apply_rule_class(
    rule_class: RefusalClass,
    default_class: Option<RefusalClass>,
    status: u16,
) -> Option<RefusalClass> {
    let is_permanent = (400..500).contains(&status) && status != 429;
    let class = match rule_class {
        RefusalClass::Reject if is_permanent => rule_class,
        RefusalClass::Reject | RefusalClass::Defer => RefusalClass::Temporary,
        _ => rule_class,
    };
    let is_refused = default_class.is_some() || status >= 500 && class != RefusalClass::Temporary;
    is_refused.then_some(class)
}

/// Returns the class of `error`, and whether it is specific to a message or recipient in `parts`.
/// The class is `None` if the request may have taken effect.
fn classify_error(
    error: &ApiError,
    status: u16,
    parts: &[SubmissionPart],
) -> (Option<RefusalClass>, bool) {
    match (error.class, status) {
        (ApiErrorClass::Refused(class), _) => (Some(class), false),
        (ApiErrorClass::Generic(class), _) => {
            let recipients = parts
                .iter()
                .flat_map(|part| iter_unambiguous_addresses(&part.message, &part.recipients));
            let phrase = match_api_error_phrases(&error.text, recipients);
            (phrase.class.or(Some(class)), phrase.is_specific)
        }
        (ApiErrorClass::InvalidMessage, _) | (ApiErrorClass::FromStatus, 413) => {
            (Some(RefusalClass::Reject), true)
        }
        (ApiErrorClass::FromStatus, 429) => (Some(RefusalClass::Throttle), false),
        (ApiErrorClass::KeyConflict, _)
        | (ApiErrorClass::FromStatus, ..300 | 408 | 409 | 425 | 499..) => (None, false),
        (ApiErrorClass::InvalidCredentials | ApiErrorClass::FromStatus, _) => {
            (Some(RefusalClass::Account), false)
        }
    }
}

/// Builds the error for a `response` that is not in the provider's format, such as a redirect or a
/// proxy error page.
fn describe_unexpected_response(response: &ApiResponse) -> ApiError {
    let words: Vec<_> = response
        .text
        .split_whitespace()
        .take(MAX_TEXT_LENGTH)
        .collect();
    let text = match sanitize_line(&words.join(" "), 200) {
        _ if response.status.is_redirection() => {
            "is a redirect, which is never followed; check `api_url`".into()
        }
        excerpt if excerpt.is_empty() => "with an empty body".into(),
        excerpt => format!("with an unexpected body: {excerpt}"),
    };
    ApiError::new(ApiErrorClass::FromStatus, text)
}
