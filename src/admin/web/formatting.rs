//! Formats numbers, times and status texts for the console's pages.

use std::fmt::Display;

use bytesize::ByteSize;
use indicatif::HumanCount;
use jiff::Timestamp;
use maud::{Html, html};
use scheduler::rate_limit::LimitUnit;

/// Formats `count` with thousands separators, such as `1,234,103`.
pub fn format_number(count: u64) -> String {
    HumanCount(count).to_string()
}

pub fn format_message_count(count: u64) -> String {
    match count {
        1 => "1 message".into(),
        _ => format!("{} messages", format_number(count)),
    }
}

pub fn format_size(bytes: u64) -> String {
    ByteSize(bytes).display().si().to_string()
}

pub fn format_amount(units: u64, unit: LimitUnit) -> String {
    match unit {
        LimitUnit::Bytes => format_size(units),
        _ => format_number(units),
    }
}

/// Renders `timestamp` in UTC. `console.js` converts it to the browser's time zone.
pub fn render_time(timestamp: Timestamp) -> Html {
    html! { time datetime=(timestamp) { (timestamp.strftime("%Y-%m-%d %H:%M:%S UTC")) } }
}

/// Renders `text`, with each span between paired backticks as a `<code>` element.
pub fn render_inline_code(text: &str) -> Html {
    let segments: Vec<_> = text.split('`').collect();
    html! {
        @for pair in segments.chunks(2).enumerate() {
            @match pair {
                (index, [plain_text, command]) if 2 * index + 2 < segments.len() => {
                    (plain_text) code { (command) }
                }
                (_, rest) => (rest.join("`")),
            }
        }
    }
}

/// Renders the `state` of a message, a recipient or an upstream. The style sheet assigns each state
/// a colour.
pub fn render_badge(state: impl Display) -> Html {
    html! { span.badge data-state=(state) { (state) } }
}

pub fn format_subject(subject: &str) -> &str {
    match subject.trim() {
        "" => "(no subject)",
        subject => subject,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn render_inline_code_ignores_unpaired_backtick() {
        let html = render_inline_code("run `a <b>` or `c`, isn`t it").into_string();
        assert_eq!(
            html,
            "run <code>a &lt;b&gt;</code> or <code>c</code>, isn`t it"
        );
    }
}
