//! Parses a quota from HTTP response headers. Malformed and out-of-range values are ignored.

use std::time::Duration;

use scheduler::rate_limit::{Limit, LimitUnit, ReportedQuota};
use sfv::{List, ListEntry, Parameters, Parser};

use super::response::ApiResponse;

const MAX_QUOTA: u64 = 1_000_000_000;
const MAX_WINDOW: Duration = Duration::from_hours(24);

/// Parses the policy `policy_name` from the `RateLimit-Policy` and `RateLimit` headers
/// (draft-ietf-httpapi-ratelimit-headers).
pub fn parse_policy_headers(
    response: &ApiResponse,
    policy_name: &str,
    unit: LimitUnit,
) -> Option<ReportedQuota> {
    let policy = find_policy_parameters(response, "ratelimit-policy", policy_name)?;
    let state = find_policy_parameters(response, "ratelimit", policy_name).unwrap_or_default();
    // Draft 12 of the specification uses `a` for `r` and `w` for `t`.
    let remaining = get_integer_parameter(&state, "r").or(get_integer_parameter(&state, "a"));
    let resets_in = get_integer_parameter(&state, "t").or(get_integer_parameter(&state, "w"));
    validate_quota(
        get_integer_parameter(&policy, "q")?,
        unit,
        get_integer_parameter(&policy, "w")?,
        remaining,
        resets_in,
    )
}

/// Parses the draft 6 headers `RateLimit-Limit`, `RateLimit-Remaining` and `RateLimit-Reset`. They
/// do not include the window, so the caller supplies `window_seconds`.
pub fn parse_draft6_headers(
    response: &ApiResponse,
    unit: LimitUnit,
    window_seconds: u64,
) -> Option<ReportedQuota> {
    let parse_header_value = |name| response.get_header(name)?.parse().ok();
    let remaining = parse_header_value("ratelimit-remaining");
    let resets_in = parse_header_value("ratelimit-reset");
    validate_quota(
        parse_header_value("ratelimit-limit")?,
        unit,
        window_seconds,
        remaining,
        resets_in,
    )
}

/// Builds a `ReportedQuota`, or returns `None` if `quota` or `window_seconds` is out of range.
/// Clamps `remaining` to `quota`, and `reset_seconds` to the window.
pub fn validate_quota(
    quota: u64,
    unit: LimitUnit,
    window_seconds: u64,
    remaining: Option<u64>,
    reset_seconds: Option<u64>,
) -> Option<ReportedQuota> {
    let window = Duration::from_secs(window_seconds);
    let is_valid = (1..=MAX_QUOTA).contains(&quota) && !window.is_zero() && window <= MAX_WINDOW;
    is_valid.then(|| ReportedQuota {
        limit: Limit {
            quota,
            unit,
            window,
        },
        remaining: remaining.map(|remaining| remaining.min(quota)),
        resets_in: reset_seconds.map(|seconds| Duration::from_secs(seconds).min(window)),
    })
}

fn find_policy_parameters(
    response: &ApiResponse,
    header_name: &str,
    policy_name: &str,
) -> Option<Parameters> {
    let lines = response.headers.get_all(header_name).iter();
    let mut entries = lines
        .filter_map(|line| Parser::new(line.as_bytes()).parse::<List>().ok())
        .flatten();
    entries.find_map(|entry| {
        let ListEntry::Item(item) = entry else {
            return None;
        };
        let quoted = item.bare_item.as_string().map(sfv::StringRef::as_str);
        let bare = item.bare_item.as_token().map(sfv::TokenRef::as_str);
        (quoted.or(bare) == Some(policy_name)).then_some(item.params)
    })
}

fn get_integer_parameter(parameters: &Parameters, key: &str) -> Option<u64> {
    let (_, value) = parameters.iter().find(|(name, _)| name.as_str() == key)?;
    value.as_integer()?.try_into().ok()
}

#[cfg(test)]
mod tests {
    use reqwest::StatusCode;
    use reqwest::header::HeaderMap;

    use super::*;

    /// Returns `(quota, window_seconds, remaining, reset_seconds)` for the policy `send`.
    fn parse_test_headers(
        policy: &str,
        state: &str,
    ) -> Option<(u64, u64, Option<u64>, Option<u64>)> {
        let mut headers = HeaderMap::new();
        for (name, lines) in [("ratelimit-policy", policy), ("ratelimit", state)] {
            for line in lines.lines() {
                headers.append(name, line.parse().unwrap());
            }
        }
        let response = ApiResponse::new(StatusCode::OK, headers, String::new());
        let ReportedQuota {
            limit,
            remaining,
            resets_in,
        } = parse_policy_headers(&response, "send", LimitUnit::Messages)?;
        Some((
            limit.quota,
            limit.window.as_secs(),
            remaining,
            resets_in.map(|duration| duration.as_secs()),
        ))
    }

    #[test]
    fn parse_policy_headers_accepts_each_draft_format() {
        let expected = Some((30, 60, Some(12), Some(35)));
        assert_eq!(
            parse_test_headers(r#""send";q=30;w=60"#, r#""send";r=12;t=35"#),
            expected
        );
        assert_eq!(
            parse_test_headers("send;q=30;w=60", "send;a=12;w=35"),
            expected
        );
        assert_eq!(
            parse_test_headers(
                "read;q=1;w=1\nother;q=2;w=2, send;q=30;w=60",
                "read;r=0, send;r=12;t=35"
            ),
            expected
        );
    }

    #[test]
    fn parse_policy_headers_ignores_or_clamps_invalid_values() {
        for policy in [
            "",
            "((",
            "send",
            "send;q=30",
            "send;q=0;w=60",
            "send;q=-1;w=60",
            "send;q=9;w=0",
            "send;q=9;w=99999999",
        ] {
            assert_eq!(parse_test_headers(policy, "send;r=1;t=1"), None, "{policy}");
        }
        assert_eq!(
            parse_test_headers("send;q=30;w=60", "send;r=-5;t=x"),
            Some((30, 60, None, None))
        );
        assert_eq!(
            parse_test_headers("send;q=30;w=60", "send;r=999;t=99999999"),
            Some((30, 60, Some(30), Some(60)))
        );
    }
}
