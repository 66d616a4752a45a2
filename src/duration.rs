//! Parsing and formatting of human-readable durations.

use std::time::Duration;

/// The reason that a text is not a duration. Each variant holds the text.
#[derive(Debug, thiserror::Error)]
pub enum DurationError {
    #[error("{0:?} could be minutes or months; use the full unit name")]
    AmbiguousUnit(String),
    #[error("{0:?} is too long for a duration")]
    TooLong(String),
    #[error("{0:?} is not a duration, such as \"30s\", \"10m\" or \"5d\"")]
    Malformed(String),
}

/// Parses a duration in a configuration value, option or header. Units are case-insensitive, except
/// that `M` is rejected as ambiguous.
pub fn parse_duration(text: &str) -> Result<Duration, DurationError> {
    if text
        .split(|c: char| !c.is_alphabetic())
        .any(|unit| unit == "M")
    {
        return Err(DurationError::AmbiguousUnit(text.into()));
    }
    // humantime panics on a sum just above `Duration::MAX`, which requires a number of more than 10
    // digits.
    let has_too_many_digits = |number: &str| number.bytes().filter(u8::is_ascii_digit).count() > 10;
    if text.len() > 64
        || text
            .split(|c: char| c.is_alphabetic() || c == '.')
            .any(has_too_many_digits)
    {
        return Err(DurationError::TooLong(text.into()));
    }
    humantime::parse_duration(text.to_lowercase().trim())
        .map_err(|_| DurationError::Malformed(text.into()))
}

/// Formats `seconds`, rounded up, in its two largest units, such as `3h 20m` or `45d 2h`.
pub fn format_duration_short(seconds: f64) -> String {
    let total_seconds = seconds.ceil() as u64;
    let parts = [
        (total_seconds / 86_400, 'd'),
        (total_seconds / 3600 % 24, 'h'),
        (total_seconds / 60 % 60, 'm'),
        (total_seconds % 60, 's'),
    ];
    let largest_parts = parts.iter().skip_while(|(amount, _)| *amount == 0).take(2);
    let formatted_parts: Vec<_> = largest_parts
        .filter(|(amount, _)| *amount > 0)
        .map(|(amount, unit)| format!("{amount}{unit}"))
        .collect();
    if formatted_parts.is_empty() {
        "0s".into()
    } else {
        formatted_parts.join(" ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_duration_rejects_overflow_without_panic() {
        assert!(parse_duration("18446744073709551615s 1000ms").is_err());
        assert!(parse_duration("1844674407 3709551615s 1000ms").is_err());
    }

    #[test]
    fn format_duration_short_prints_two_largest_units() {
        let formatted =
            [0.0, 0.2, 3601.0, 12_000.0, 431_000.0, 3_800_000.0].map(format_duration_short);
        assert_eq!(formatted, ["0s", "1s", "1h", "3h 20m", "4d 23h", "43d 23h"]);
    }
}
