//! Parses and formats a provider's limit: `100/min`, `5000 recipients/24h`, `50 MB per hour`.
//!
//! Ambiguous input is rejected. A formatted limit parses back to the same value.
use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::sync::LazyLock;
use std::time::Duration;

use bytesize::{ByteSize, GB, GIB, KB, KIB, MB, MIB, PB, TB};
use regex_lite::Regex;
use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

const SECONDS_PER_DAY: u64 = 24 * 60 * 60;
/// The longest month, so that the quota is exceeded in no calendar month.
const MONTH: Duration = Duration::from_secs(31 * SECONDS_PER_DAY);
const WINDOW_RANGE: RangeInclusive<Duration> = Duration::from_secs(1)..=MONTH;

/// The unit that a limit counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum LimitUnit {
    Messages,
    Recipients,
    Bytes,
    /// API requests that each contain several messages.
    Batches,
}

impl LimitUnit {
    pub fn as_str(self) -> &'static str {
        self.into()
    }

    fn as_singular_str(self) -> &'static str {
        match self {
            LimitUnit::Batches => "batch",
            _ => self.as_str().trim_suffix('s'),
        }
    }
}

/// At most `quota` units in any interval of length `window`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Limit {
    pub quota: u64,
    pub unit: LimitUnit,
    pub window: Duration,
}

impl Limit {
    /// Returns whether the window is an hour or more. A long limit has no burst limiting, and has a
    /// reserve for urgent messages.
    pub fn is_long(&self) -> bool {
        self.window >= Duration::from_hours(1)
    }

    /// Returns whether the unit is messages or recipients.
    pub fn is_count_limit(&self) -> bool {
        matches!(self.unit, LimitUnit::Messages | LimitUnit::Recipients)
    }

    /// Returns whether `self` and `other` differ at most in their quota.
    pub fn has_same_unit_and_window(&self, other: &Limit) -> bool {
        self.unit == other.unit && self.window == other.window
    }

    /// Returns whether the quota and window are in the ranges that the parser accepts. A provider
    /// may report any value.
    pub fn is_within_bounds(&self) -> bool {
        (1..=PB).contains(&self.quota) && WINDOW_RANGE.contains(&self.window)
    }
}

/// Why a limit could not be parsed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LimitError {
    #[error(r#"a limit needs a quota and a window, as in "100/min" or "5000 recipients per day""#)]
    InvalidSyntax,
    #[error(r#""{0}" is ambiguous, as countries differ on "." and ","; write it as in "1000/h" or "3/2s""#)]
    AmbiguousNumber(String),
    #[error(
        r#"unknown unit "{0}"; count messages, recipients or bytes, as in "500 recipients/h" or "50MB/h""#
    )]
    UnknownUnit(String),
    #[error(r#"the quota must be a whole number; widen the window, as in "3/2s""#)]
    FractionalQuota,
    #[error(r#"a quota of zero would never send; allow at least one, as in "1/min""#)]
    ZeroQuota,
    #[error(
        r#"the quota is over a billion, or a petabyte; leave the limit out, or write one like "10k/day""#
    )]
    QuotaTooLarge,
    #[error(
        r#""M" is ambiguous between minute and month; write it as in "100/min" or "100/month""#
    )]
    AmbiguousWindow,
    #[error(
        r#"unknown window "{0}"; write it as in "100/30s", "100/min", "100/24h" or "100/month""#
    )]
    UnknownWindow(String),
    #[error(r#"the window must be from one second to 31 days, as in "10/s" or "1000/month""#)]
    WindowOutOfRange,
}

impl FromStr for Limit {
    type Err = LimitError;

    fn from_str(text: &str) -> Result<Self, LimitError> {
        static LIMIT_PATTERN: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r"(?i)^(\d(?:[\d.,_ ]*\d)?) ?([a-z -]*?) ?(?:/|per|every|each|\b(?:an?|in) ) ?(.+)$")
                .expect("a valid pattern")
        });
        let text = text.split_whitespace().collect::<Vec<_>>().join(" ");
        let (_, [number, unit, window]) = LIMIT_PATTERN
            .captures(&text)
            .ok_or(LimitError::InvalidSyntax)?
            .extract();
        let (quota, unit) =
            parse_quota(&strip_thousands_separators(number)?, &unit.to_lowercase())?;
        Ok(Limit {
            quota,
            unit,
            window: parse_window(window)?,
        })
    }
}

/// A `LimitError` with the text that caused it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?}: {reason}")]
pub struct InvalidLimitError {
    text: String,
    reason: LimitError,
}

impl TryFrom<String> for Limit {
    type Error = InvalidLimitError;

    fn try_from(text: String) -> Result<Self, InvalidLimitError> {
        text.parse()
            .map_err(|reason| InvalidLimitError { text, reason })
    }
}

/// Removes thousands separators from `number`. A dot before three digits may also be one, so it is
/// rejected as ambiguous.
fn strip_thousands_separators(number: &str) -> Result<String, LimitError> {
    static UNAMBIGUOUS_NUMBER_PATTERN: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"^(?:\d+|[1-9]\d{0,2}(?:[,_ ]\d{3})+)(?:\.\d\d?)?$").expect("a valid pattern")
    });
    if !UNAMBIGUOUS_NUMBER_PATTERN.is_match(number) {
        return Err(LimitError::AmbiguousNumber(number.into()));
    }
    Ok(number.replace([',', '_', ' '], ""))
}

fn parse_quota(number: &str, unit: &str) -> Result<(u64, LimitUnit), LimitError> {
    let build_unknown_unit_error = || LimitError::UnknownUnit(unit.into());
    let (multiplier_prefix, unit_name) = unit
        .strip_prefix('k')
        .map_or(("", unit), |remainder| ("k", remainder.trim()));
    let (scale, limit_unit, max_quota) = match unit_name.trim_end_matches('s') {
        "" | "message" | "msg" | "email" | "e-mail" | "mail" | "request" => {
            (multiplier_prefix, LimitUnit::Messages, GB)
        }
        "batch" | "batche" => (multiplier_prefix, LimitUnit::Batches, GB),
        "recipient" | "rcpt" => (multiplier_prefix, LimitUnit::Recipients, GB),
        "byte" => (multiplier_prefix, LimitUnit::Bytes, PB),
        _ if unit.ends_with('b') => (unit, LimitUnit::Bytes, PB),
        _ => return Err(build_unknown_unit_error()),
    };
    if scale.is_empty()
        && number
            .split_once('.')
            .is_some_and(|(_, fraction)| !fraction.trim_matches('0').is_empty())
    {
        return Err(LimitError::FractionalQuota);
    }
    // `ByteSize` also parses "k" as 1000, and its parser is exact where floating point is not.
    match format!("{number}{scale}")
        .parse::<ByteSize>()
        .map_err(|_| build_unknown_unit_error())?
        .as_u64()
    {
        0 => Err(LimitError::ZeroQuota),
        quota if quota > max_quota => Err(LimitError::QuotaTooLarge),
        quota => Ok((quota, limit_unit)),
    }
}

fn parse_window(text: &str) -> Result<Duration, LimitError> {
    let implied_count = if text.starts_with(|c: char| c.is_ascii_digit()) {
        ""
    } else {
        "1"
    };
    let normalized = format!("{implied_count}{}", text.replace(' ', ""));
    if normalized.trim_start_matches(|c: char| c.is_ascii_digit()) == "M" {
        return Err(LimitError::AmbiguousWindow);
    }
    let window = match normalized.to_lowercase().as_str() {
        "1month" | "1months" | "1mo" => MONTH,
        // humantime can panic on a sum near `Duration::MAX`, which requires more than 24
        // characters.
        long_text if long_text.len() > 24 => return Err(LimitError::UnknownWindow(text.into())),
        other => {
            humantime::parse_duration(other).map_err(|_| LimitError::UnknownWindow(text.into()))?
        }
    };
    WINDOW_RANGE
        .contains(&window)
        .then_some(window)
        .ok_or(LimitError::WindowOutOfRange)
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        // Use only a unit that divides the quota exactly: a rounded value would not parse back.
        let size_units = [
            (TB, "TB"),
            (GB, "GB"),
            (GIB, "GiB"),
            (MB, "MB"),
            (MIB, "MiB"),
            (KB, "kB"),
            (KIB, "KiB"),
        ];
        match size_units
            .iter()
            .find(|(size, _)| self.unit == LimitUnit::Bytes && self.quota.is_multiple_of(*size))
        {
            Some((size, name)) => write!(f, "{} {name}", self.quota / size)?,
            None if self.quota == 1 => write!(f, "1 {}", self.unit.as_singular_str())?,
            None => write!(f, "{} {}", self.quota, self.unit.as_str())?,
        }
        let seconds = self.window.as_secs();
        let time_units = [(SECONDS_PER_DAY, "day"), (3600, "hour"), (60, "minute")];
        match time_units
            .into_iter()
            .find(|(unit_seconds, _)| seconds.is_multiple_of(*unit_seconds))
            .unwrap_or((1, "second"))
        {
            _ if self.window.subsec_nanos() > 0 => {
                write!(f, " per {}", humantime::format_duration(self.window))
            }
            // "Per day" would suggest that the quota resets at midnight.
            _ if seconds == SECONDS_PER_DAY => write!(f, " per 24 hours"),
            (unit_seconds, name) if seconds == unit_seconds => write!(f, " per {name}"),
            (unit_seconds, name) => write!(f, " per {} {name}s", seconds / unit_seconds),
        }
    }
}

#[cfg(test)]
mod tests;
