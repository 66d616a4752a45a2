//! Formats the details of a message, for `queue show` and `history`.

use bytesize::ByteSize;
use jiff::Timestamp;

use crate::admin::view::{EventView, MessageView};
use crate::duration::format_duration_short;
use crate::events::history::strip_angle_brackets;
use crate::mime::WildcardPattern;

/// Formats `message` as labelled lines. If it has more than 10 recipients, only those that match
/// `to_filter` are listed.
pub fn format_message_details(message: &MessageView, to_filter: Option<&str>) -> String {
    let to_filter = to_filter.filter(|_| message.recipients.len() > 10);
    let to_pattern = WildcardPattern::from_text(strip_angle_brackets(to_filter.unwrap_or("*")));
    let mut lines = vec![
        ("Id", message.id.clone()),
        ("State", format_state(message)),
        ("Received", format_received_time(message)),
        ("Lane", message.lane.as_str().into()),
        ("Size", ByteSize(message.size).display().si().to_string()),
        (
            "Belongs to",
            message.sender_name.clone().unwrap_or_default(),
        ),
        ("Login", message.login.clone().unwrap_or_default()),
        ("Sender", format!("<{}>", message.sender)),
        ("From", message.from.clone()),
        ("Subject", message.subject.clone()),
        ("Message-ID", message.message_id.clone()),
    ];
    let recipients = message.recipients.iter();
    let (matching, omitted): (Vec<_>, Vec<_>) =
        recipients.partition(|recipient| to_pattern.is_match(&recipient.address));
    for recipient in matching {
        let reply = format_with_prefix(": ", recipient.reply.as_deref());
        let line = format!("{} ({}){reply}", recipient.address, recipient.state);
        lines.push(("To", line));
    }
    if !omitted.is_empty() {
        lines.push(("To", format!("{} others", omitted.len())));
    }
    let events = message.events.iter();
    let events = events.filter(|event| {
        event
            .recipients
            .iter()
            .any(|address| to_pattern.is_match(address))
    });
    lines.extend(events.map(|event| ("Event", format_event(event, message))));
    let format_line = |(name, value): (&str, String)| {
        format!("{name:11}{}\n", value.replace(char::is_control, " "))
    };
    let lines = lines.into_iter().filter(|(_, value)| !value.is_empty());
    lines.map(format_line).collect()
}

fn format_state(message: &MessageView) -> String {
    let state = message.state;
    match (message.get_retry_in_seconds(), message.get_eta_seconds()) {
        (Some(delay), _) => format!("{state}, next try in {}", format_seconds(delay)),
        (None, Some(eta)) => format!("{state}, sent in about {}", format_seconds(eta)),
        (None, None) => state.to_string(),
    }
}

fn format_received_time(message: &MessageView) -> String {
    let age_suffix = message
        .timing
        .map_or_default(|timing| format!(", {} ago", format_seconds(timing.age_seconds)));
    format_timestamp(message.received) + &age_suffix
}

pub fn format_seconds(seconds: u64) -> String {
    format_duration_short(seconds as f64)
}

fn format_event(event: &EventView, message: &MessageView) -> String {
    let recipients_text = match &event.recipients[..] {
        recipients if recipients.len() == message.recipients.len() => None,
        recipients if recipients.len() <= 3 => Some(recipients.join(", ")),
        recipients => Some(format!("{} recipients", recipients.len())),
    };
    let repeat_text = (event.times > 1).then(|| format!("{} times", event.times));
    [
        format!("{} {}", format_timestamp(event.at), event.event),
        format_with_prefix(" ", repeat_text.as_deref()),
        format_with_prefix(" for ", recipients_text.as_deref()),
        format_with_prefix(" via ", event.upstream.as_deref()),
        format_with_prefix(" to lane ", event.lane.map(scheduler::Lane::as_str)),
        format_with_prefix(" by ", event.by.as_deref()),
        format_with_prefix(" until ", event.until.map(format_timestamp).as_deref()),
        format_with_prefix(": ", event.reply.as_deref()),
    ]
    .concat()
}

/// Returns `text` preceded by `prefix`, or an empty string if `text` is `None`.
fn format_with_prefix(prefix: &str, text: Option<&str>) -> String {
    text.map_or_default(|text| format!("{prefix}{text}"))
}

fn format_timestamp(timestamp: Timestamp) -> String {
    format!("{timestamp:.0}")
}
