//! Parses the retry delay from the text of an SMTP reply. The delay is above zero and at most 24
//! hours.
//!
//! A time is matched only after a keyword that requests a delay, so neither a quota (`1000 per 60
//! seconds`) nor a trace timestamp is parsed as a delay. If several delays match, the longest is
//! used, so that no retry is early.
use std::sync::LazyLock;
use std::time::Duration;

use jiff::Timestamp;
use jiff::fmt::rfc2822;
use regex_lite::{Captures, Regex};

use crate::reply_text::normalize_reply_text;

const MAX_DELAY: Duration = Duration::from_hours(24);

/// Pattern for the keywords that request a delay.
const DELAY_KEYWORD: &str = r"(?x: (?:re-?)?try(?:ing|after)? | again | wait | back[\ -]?off | come\ back | cool[\ -]?down
    | re(?:set|send|submit|sume|connect|fill|new|open)s? | available | enabled | lifted | expires | until
    | (?:un)?(?:b?locked|paused) | throttled | suspended | deferred | delay(?:ed)? | gr[ae]ylisted | banned
    | limited\ for | not\ before | next\ [a-z]+(?:\ [a-z]+)? | (?:^|[\d,;:.]\ )in )";

/// Pattern for the words allowed between the keyword and the time. Any other word could start a
/// description of the quota.
const FILLER_WORD: &str = r"(?x: after | in | for | at | on | until | least | about | approx(?:imately|\.)? | another
    | the | next | later | time | is | please | sending | your | this | it | message | request | seconds | ms )";

const AMOUNT: &str =
    r"(?:\d+(?:,\d{3})*(?:\.\d+)?|(?:an?|one|two|three|five|ten|fifteen|thirty)\b)";
const UNIT: &str =
    r"(?:milliseconds?|msec|ms|seconds?|secs?|s|minutes?|mins?|m|hours?|hrs?|h|days?|d|weeks?)";

static DELAY_REGEX: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = format!(
        r#"(?x) \b (?<lead> (?: {DELAY_KEYWORD} (?:[\ ,:-]+{FILLER_WORD})* [\ :="'(~]+ | t= ) ) (?:
            (?:[a-z]{{3}},?\ )? (?<mail_date> \d\d?\ [a-z]{{3}}\ \d{{4}}\ [\d:]{{4,7}}\d ) (?<mail_zone> \ (?:[+-]\d{{4}}|[a-z]{{1,2}}t\b) )?
          | (?<iso_date> \d{{4}}-\d\d-\d\d[t\ ]\d\d:\d\d(?::\d\d(?:\.\d+)?)? ) \ ? (?<iso_zone> [+-]\d\d:?\d\d )?
          | (?<clock> \d\d?:\d\d:\d\d ) (?<clock_zone> \ ?(?:z|utc|gmt|[ap]m)\b )?
          | (?:\d+\ ?(?:-|to)\ ?)? (?<span> (?:{AMOUNT}\ ?{UNIT}(?:,?\ and\ |,?\ )?)* {AMOUNT}\ ?{UNIT} ) \b
          | (?<number> \d+(?:\.\d+)? ) (?: $ | [;)\]}}"'] | [,.](?:\D|$) | \ (?:[^a-z\d]|[a-z-]+[=:]) )
        )"#
    );
    Regex::new(&pattern).expect("a valid pattern")
});

/// Returns the retry delay in `reply`, or `None` if it has no delay, a zero delay, or a date that
/// is not after `now`.
pub fn parse_retry_delay(reply: &str, now: Timestamp) -> Option<Duration> {
    let text = normalize_reply_text(reply)
        .replace('_', "-")
        .replace("(s)", "s");
    let seconds = DELAY_REGEX
        .captures_iter(&text)
        .filter_map(|captures| parse_delay_seconds(&captures, now))
        .reduce(f64::max)?;
    Duration::try_from_secs_f64(seconds.min(MAX_DELAY.as_secs_f64()))
        .ok()
        .filter(|delay| !delay.is_zero())
}

fn parse_delay_seconds(captures: &Captures, now: Timestamp) -> Option<f64> {
    let get_group = |name| captures.name(name).map(|group| group.as_str());
    let seconds_until = |timestamp: Timestamp| timestamp.duration_since(now).as_secs_f64();
    let has_prefix_word = |words: &[&str]| {
        captures["lead"]
            .split(|c: char| !c.is_alphabetic())
            .any(|word| words.contains(&word))
    };

    if let Some(date) = get_group("mail_date") {
        let date = format!("{date}{}", get_group("mail_zone").unwrap_or(" gmt"));
        rfc2822::DateTimeParser::new()
            .parse_timestamp(date)
            .ok()
            .map(seconds_until)
    } else if let Some(date) = get_group("iso_date") {
        format!("{date}{}", get_group("iso_zone").unwrap_or("z"))
            .parse()
            .ok()
            .map(seconds_until)
    } else if let Some(clock) = get_group("clock") {
        let is_time_of_day =
            get_group("clock_zone").is_some() || has_prefix_word(&["at", "until", "before"]);
        let duration = clock.parse::<jiff::SignedDuration>().ok()?;
        (!is_time_of_day).then(|| duration.as_secs_f64())
    } else if let Some(span) = get_group("span") {
        parse_span_seconds(span)
    } else {
        let number: f64 = get_group("number")?.parse().ok()?;
        match number {
            // A delay of 30 years or more is implausible, so these values are Unix timestamps in
            // seconds or milliseconds.
            1e9..1e10 => Some(number - now.as_duration().as_secs_f64()),
            1e12..1e13 => Some(number / 1000.0 - now.as_duration().as_secs_f64()),
            _ if has_prefix_word(&["ms"]) => Some(number / 1000.0),
            // After any other prefix, as in `retry 3`, a number without a unit may be a count.
            _ => has_prefix_word(&[
                "after",
                "retryafter",
                "in",
                "t",
                "reset",
                "wait",
                "delay",
                "seconds",
            ])
            .then_some(number),
        }
    }
}

/// Sums the terms of a `span` such as `1 minute and 30 seconds`. Uses floating point so that a very
/// large amount cannot overflow.
fn parse_span_seconds(span: &str) -> Option<f64> {
    static TERM_REGEX: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(&format!("({AMOUNT}) ?({UNIT})")).expect("a valid pattern"));

    let parse_term_seconds = |term: Captures| {
        let amount = match &term[1] {
            "a" | "an" | "one" => 1.0,
            "two" => 2.0,
            "three" => 3.0,
            "five" => 5.0,
            "ten" => 10.0,
            "fifteen" => 15.0,
            "thirty" => 30.0,
            digits => digits.replace(',', "").parse().ok()?,
        };
        let unit = if term[2].starts_with("milli") {
            "ms"
        } else {
            &term[2]
        };
        Some(
            amount
                * humantime::parse_duration(&format!("1{unit}"))
                    .ok()?
                    .as_secs_f64(),
        )
    };
    TERM_REGEX.captures_iter(span).map(parse_term_seconds).sum()
}

#[cfg(test)]
mod tests;
