//! Classifies a provider's negative SMTP reply, or the text of an API error. The text is used as
//! well as the code, because many throttling replies are 5xx. A delay in the text never widens the
//! scope of a refusal, except with code 421.
//!
//! Regardless of the text and the configured rules, only a 5xx reply to a message or a recipient
//! fails mail permanently. Addresses, hostnames and URLs in a reply are ignored, because they are
//! third-party text.

mod patterns;

use std::time::Duration;

use jiff::Timestamp;
use scheduler::RefusalClass::{self, *};
use scheduler::SmtpStage::{self, *};
use scheduler::{Message, RecipientId, Refusal};

use super::delay::parse_retry_delay;
use crate::config::upstream::ReplyRule;
use crate::reply_text::normalize_reply_text;
use patterns::{AddressMention, match_phrases};

pub use patterns::PhraseMatch;

/// Lower bound for a parsed retry delay, so that a provider that repeatedly requests 1 ms is not
/// retried 1,000 times per second.
const MIN_RETRY_DELAY: Duration = Duration::from_millis(100);

/// Builds the `Refusal` for a negative `reply` received at `stage` for `recipients`. `reply` has
/// its lines joined, as in `452 4.3.1 the text of all its lines`. A retry date in it is measured
/// from `now`.
pub fn parse_refusal<'a>(
    stage: SmtpStage,
    reply: &str,
    recipients: impl IntoIterator<Item = &'a str>,
    rules: &[ReplyRule],
    now: Timestamp,
) -> Refusal {
    let text = normalize_reply_text(reply);
    // Use the basic reply code, because the enhanced status code often contradicts it.
    let is_permanent = text.starts_with('5');
    let retry_after = parse_bounded_delay(reply, now);
    let phrase = match_phrases(stage, &text, find_address_mention(reply, recipients));
    // A 421 closes the connection (RFC 5321 §3.8), so its delay applies to the whole upstream.
    let is_closing = text.starts_with("421") && !stage.is_before_mail();
    let default_class = match phrase.class {
        Some(Temporary) if is_closing && retry_after.is_some() => Reconnect,
        Some(class) => class,
        None if is_closing => Reconnect,
        // A reply that specifies a delay is not permanent, regardless of its code.
        None if retry_after.is_some() => Defer,
        None => Reject,
    };
    let class = match (
        find_rule_class(stage, reply, rules).unwrap_or(default_class),
        stage,
    ) {
        // No message has been sent at these stages, so the refusal cannot be attributed to one.
        (Reject, Connect | Auth) if is_permanent => Account,
        (Reject, _) if is_permanent => Reject,
        (Reject | Defer, Rcpt) => Defer,
        (Reject | Defer, _) | (Split, Connect | Auth) => Temporary,
        (class, _) => class,
    };
    let is_upstream_wide = class.is_upstream_wide() || stage.is_before_mail();
    Refusal {
        stage,
        class,
        retry_after,
        is_specific: !is_upstream_wide && (phrase.is_specific || class == Split),
        text: reply.into(),
    }
}

/// Returns the class of the first of `rules` that matches a `reply` received at `stage`.
pub fn find_rule_class(stage: SmtpStage, reply: &str, rules: &[ReplyRule]) -> Option<RefusalClass> {
    let text = normalize_reply_text(reply);
    let rule = rules.iter().find(|rule| rule.is_match(stage, &text))?;
    Some(rule.class)
}

/// Matches the `text` of an API error for `recipients` against the built-in patterns, as a
/// permanent reply to the final dot.
pub fn match_api_error_phrases<'a>(
    text: &str,
    recipients: impl IntoIterator<Item = &'a str>,
) -> PhraseMatch {
    let reply = normalize_reply_text(&format!("554 {text}"));
    match_phrases(End, &reply, find_address_mention(text, recipients))
}

/// Returns the retry delay in `reply`, measured from `now` and at least `MIN_RETRY_DELAY`.
pub fn parse_bounded_delay(reply: &str, now: Timestamp) -> Option<Duration> {
    parse_retry_delay(reply, now).map(|delay| delay.max(MIN_RETRY_DELAY))
}

/// Returns the addresses of `recipients`, except that of the sender of `message`. In a reply to the
/// whole message, that address may refer to the sender.
pub fn iter_unambiguous_addresses<'a>(
    message: &'a Message,
    recipients: &'a [RecipientId],
) -> impl Iterator<Item = &'a str> {
    message
        .iter_addresses(recipients)
        .filter(|address| !address.eq_ignore_ascii_case(&message.sender))
}

/// Returns how `reply` mentions the first of `addresses` that it contains.
fn find_address_mention<'a>(
    reply: &str,
    addresses: impl IntoIterator<Item = &'a str>,
) -> AddressMention {
    let reply = reply.to_lowercase();
    let is_address_start = |offset: usize| {
        !reply[..offset].ends_with(|c: char| c.is_alphanumeric() || "._+-".contains(c))
    };
    let suffix = addresses.into_iter().find_map(|address| {
        reply
            .match_indices(&address.to_lowercase())
            .find(|(offset, _)| is_address_start(*offset))
            .map(|(offset, address)| &reply[offset + address.len()..])
    });
    match suffix {
        None => AddressMention::Absent,
        // Sendmail's form of the prefix is `<address>... reason`.
        Some(suffix) if suffix.starts_with(">:") || suffix.starts_with(">...") => {
            AddressMention::Prefix
        }
        Some(_) => AddressMention::InText,
    }
}

#[cfg(test)]
mod tests;
