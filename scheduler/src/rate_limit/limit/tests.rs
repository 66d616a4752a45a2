//! Tests of limit parsing and formatting.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

#[test]
fn limit_parses_common_notations() {
    for (text, expected) in [
        ("100/1m", "100 messages per minute"),
        (" 100 / MIN ", "100 messages per minute"),
        ("100 Per Minute", "100 messages per minute"),
        ("1,000/hour", "1000 messages per hour"),
        ("5000 recipients/24h", "5000 recipients per 24 hours"),
        ("100 emails a day", "100 messages per 24 hours"),
        ("1 an hour", "1 message per hour"),
        ("1 batch/s", "1 batch per second"),
        ("2 batches/s", "2 batches per second"),
        ("10/s", "10 messages per second"),
        ("3 every 1m 30s", "3 messages per 90 seconds"),
        ("50MB/h", "50 MB per hour"),
        ("1.5 GiB/week", "1536 MiB per 7 days"),
        ("64kb/1.5s", "64 kB per 1s 500ms"),
        ("1000/month", "1000 messages per 31 days"),
        ("10k/day", "10000 messages per 24 hours"),
        ("2.5K recipients/2h", "2500 recipients per 2 hours"),
    ] {
        assert_eq!(
            text.parse::<Limit>().map(|limit| limit.to_string()),
            Ok(expected.into()),
            "{text}"
        );
    }
}

#[test]
fn limit_parser_returns_specific_error_for_invalid_input() {
    use LimitError::*;
    for (text, expected_error) in [
        ("100", InvalidSyntax),
        ("-1/s", InvalidSyntax),
        ("100/1M", AmbiguousWindow),
        ("1.000/h", AmbiguousNumber("1.000".into())),
        ("1,5/s", AmbiguousNumber("1,5".into())),
        ("1.5/s", FractionalQuota),
        ("0/s", ZeroQuota),
        ("99999999999999999999999/s", QuotaTooLarge),
        ("5 pigeons/h", UnknownUnit("pigeons".into())),
        ("5/fortnight", UnknownWindow("fortnight".into())),
        (
            "5/18446744073709551615s1000ms",
            UnknownWindow("18446744073709551615s1000ms".into()),
        ),
        ("5/999ms", WindowOutOfRange),
        ("5/32d", WindowOutOfRange),
    ] {
        assert_eq!(text.parse::<Limit>(), Err(expected_error), "{text}");
    }
}

#[test]
fn limit_deserializes_from_toml_string() {
    let limit = Limit {
        quota: 7,
        unit: LimitUnit::Recipients,
        window: Duration::from_secs(60),
    };
    assert_eq!(toml::Value::from("7 recipients/min").try_into(), Ok(limit));
}

#[test]
fn limit_conversion_error_quotes_input() {
    assert_eq!(
        Limit::try_from("0/s".to_owned()).unwrap_err().to_string(),
        format!(r#""0/s": {}"#, LimitError::ZeroQuota)
    );
}

#[test]
fn limit_unit_names_are_stable() {
    use LimitUnit::*;
    let units = [Messages, Recipients, Bytes, Batches];
    assert_eq!(
        units.map(LimitUnit::as_str),
        ["messages", "recipients", "bytes", "batches"]
    );
    assert_eq!(
        units.map(LimitUnit::as_singular_str),
        ["message", "recipient", "byte", "batch"]
    );
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn limit_parser_keeps_quota_and_window_in_range(text in "[0-9]{1,12}(k|MB|\\PC)?(/| per )([0-9]{0,21}(s|ms|d|\\PC)){1,2}") {
        if let Ok(limit) = text.parse::<Limit>() {
            prop_assert!(limit.quota > 0 && (1..=31 * SECONDS_PER_DAY).contains(&limit.window.as_secs()));
        }
    }

    #[test]
    fn formatted_limit_parses_to_same_value(
        base_quota in 1..=1000u64,
        scale in prop::sample::select(&[1, KB, KIB, MB][..]),
        unit in prop::sample::select(&[LimitUnit::Messages, LimitUnit::Recipients, LimitUnit::Bytes][..]),
        window_multiplier in 1..=31u64,
        base_window_millis in prop::sample::select(&[1000, 1001, 1118, 60_000, 3_600_000, 1000 * SECONDS_PER_DAY][..]),
    ) {
        let limit = Limit { quota: base_quota * scale, unit, window: Duration::from_millis(window_multiplier * base_window_millis) };
        prop_assert_eq!(limit.to_string().parse(), Ok(limit));
    }
}
