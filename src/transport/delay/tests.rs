//! Tests for retry delay parsing.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn parse_test_delay(text: &str) -> Option<f64> {
    let now = "2030-01-01T12:00:00Z".parse().unwrap();
    parse_retry_delay(&format!("452 4.3.1 {text}"), now).map(|delay| delay.as_secs_f64())
}

#[test]
fn parse_retry_delay_accepts_common_formats() {
    for (text, seconds) in [
        ("retry after 35 seconds", 35.0),
        ("in 35s", 35.0),
        ("Try again in 1m30s.", 90.0),
        ("wait 1 minute and 30 seconds", 90.0),
        ("retry in 2.5s", 2.5),
        ("back off for 500ms", 0.5),
        ("Retry-After: 42", 42.0),
        ("retry_after=42 limit=10", 42.0),
        ("{\"retry_after_ms\": 1500}", 1.5),
        ("r=0;t=35", 35.0),
        ("try again in an hour", 3600.0),
        ("try again in 5-10 minutes", 600.0),
        ("retry in 1,200 second(s)", 1200.0),
        ("quota resets in 00:01:30", 90.0),
        ("100 per 60 seconds allowed; next slot in 7s", 7.0),
        ("wait 5s, or better wait 9s", 9.0),
        ("retry in 3 days", 86400.0),
        ("retry in 99999999999999999999999 seconds", 86400.0),
    ] {
        assert_eq!(parse_test_delay(text), Some(seconds), "{text}");
    }
}

#[test]
fn parse_retry_delay_measures_dates_from_now() {
    for text in [
        "try again after Tue, 01 Jan 2030 12:02:00 UTC",
        "Retry-After: Tue, 01 Jan 2030 12:02:00 GMT",
        "blocked until 1 Jan 2030 13:02:00 +0100",
        "blocked until 1 Jan 2030 07:02:00 EST",
        "resets at 2030-01-01T12:02:00.000Z",
        "resets at 2030-01-01T14:02:00+02:00",
        "until 2030-01-01 12:02:00",
        "X-RateLimit-Reset: 1893499320",
        "reset=1893499320000",
    ] {
        assert_eq!(parse_test_delay(text), Some(120.0), "{text}");
    }
}

#[test]
fn parse_retry_delay_ignores_quotas_trace_timestamps_and_past_dates() {
    for text in [
        "1000 per 60 seconds",
        "try again later: 100 messages in 1 hour",
        "too many in the last 24 hours",
        "the quota resets every 60 seconds",
        "timed out after 30 seconds",
        "blocked after 5 attempts",
        "limit=100",
        "retry 3",
        "try again later [mx1 2030-01-01T12:00:05Z]",
        "try again later. 2030-01-01T12:00:05Z",
        "resets at 00:30:00",
        "see https://example.test/?t=35",
        "retry after 0 seconds",
        "Retry-After: -5",
        "retry after 2030-01-01T11:59:00Z",
    ] {
        assert_eq!(parse_test_delay(text), None, "{text}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn parse_retry_delay_returns_positive_delay_within_maximum(text in "\\PC{0,9} (wait |t=|until )([0-9]{1,25}(ms|s|h|d|:|\\.|-| )){1,3}\\PC{0,9}") {
        prop_assert!(parse_test_delay(&text).is_none_or(|seconds| seconds > 0.0 && seconds <= 86400.0));
    }
}
