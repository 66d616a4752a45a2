//! Filters that select messages in the queue or in the history.

use std::time::Duration;

use scheduler::{Lane, MessageId};
use serde::{Deserialize, Serialize};

use super::state_filter::StateFilter;
use crate::duration::parse_duration;
use crate::events::history::strip_angle_brackets;
use crate::mime::WildcardPattern;

/// Selects the messages that match all of the given criteria.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, clap::Args)]
#[command(next_help_heading = "Filters (in a TEXT, * matches any characters, and case is ignored)")]
pub struct MessageFilter {
    /// Only these messages
    #[arg(value_name = "ID")]
    pub ids: Vec<MessageId>,
    /// Mail with a permanently failed recipient
    #[arg(long)]
    pub failed: bool,
    /// Mail that is on hold
    #[arg(long)]
    pub held: bool,
    /// Mail that was deferred after a temporary refusal
    #[arg(long)]
    pub deferred: bool,
    /// Mail that is waiting for its X-Pacer-Send-At
    #[arg(long)]
    pub scheduled: bool,
    /// Mail that is still to be sent
    #[arg(long)]
    pub queued: bool,
    /// The From address, or the envelope sender
    #[arg(long, value_name = "TEXT")]
    pub from: Option<String>,
    /// Any recipient
    #[arg(long, value_name = "TEXT")]
    pub to: Option<String>,
    /// The whole subject
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub subject: Option<String>,
    /// The Message-ID, with or without its brackets
    #[arg(long, value_name = "TEXT")]
    pub message_id: Option<String>,
    #[arg(help = "The name of a [[sender]]")]
    #[arg(long, value_name = "TEXT")]
    pub sender: Option<String>,
    /// The login that it was submitted with
    #[arg(long, value_name = "TEXT")]
    pub login: Option<String>,
    /// Mail in this lane: high, normal or low
    #[arg(long)]
    pub lane: Option<Lane>,
    /// Mail that arrived longer ago than this, such as 2h
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub older_than: Option<Duration>,
    /// A substring of an address, the subject, the Message-ID or the queue id.
    #[arg(skip)]
    pub anywhere: Option<String>,
    /// Minimum time since the message failed with no pending recipients left.
    #[arg(skip)]
    pub failed_for: Option<Duration>,
}

impl MessageFilter {
    /// Returns the filter that selects only by `state_filter`, or every message if it is `None`.
    pub fn from_state_filter(state_filter: Option<StateFilter>) -> MessageFilter {
        MessageFilter {
            queued: state_filter == Some(StateFilter::Queued),
            deferred: state_filter == Some(StateFilter::Deferred),
            scheduled: state_filter == Some(StateFilter::Scheduled),
            held: state_filter == Some(StateFilter::Held),
            failed: state_filter == Some(StateFilter::Failed),
            ..MessageFilter::default()
        }
    }

    /// Returns the state filters that are set.
    pub fn iter_state_filters(&self) -> impl Iterator<Item = StateFilter> {
        let flags = [
            (self.queued, StateFilter::Queued),
            (self.deferred, StateFilter::Deferred),
            (self.scheduled, StateFilter::Scheduled),
            (self.held, StateFilter::Held),
            (self.failed, StateFilter::Failed),
        ];
        flags
            .into_iter()
            .filter_map(|(is_set, state_filter)| is_set.then_some(state_filter))
    }
}

/// The text criteria of a [`MessageFilter`], compiled once to match many messages.
pub struct TextFilter {
    from: Option<WildcardPattern>,
    to: Option<WildcardPattern>,
    subject: Option<WildcardPattern>,
    message_id: Option<WildcardPattern>,
    sender: Option<WildcardPattern>,
    login: Option<WildcardPattern>,
    anywhere: Option<WildcardPattern>,
}

/// The message fields that a [`TextFilter`] matches against.
pub struct SearchFields<'a, Recipients> {
    pub id: MessageId,
    pub from: &'a str,
    /// The envelope sender.
    pub sender: &'a str,
    pub recipients: Recipients,
    pub subject: &'a str,
    pub message_id: &'a str,
    pub sender_name: Option<&'a str>,
    pub login: Option<&'a str>,
}

impl TextFilter {
    pub fn new(filter: &MessageFilter) -> TextFilter {
        let exact_pattern = |text: &String| WildcardPattern::from_text(text);
        let unbracketed_pattern =
            |text: &String| WildcardPattern::from_text(strip_angle_brackets(text));
        let substring_pattern = |text: &String| {
            WildcardPattern::from_text(&format!("*{}*", strip_angle_brackets(text)))
        };
        TextFilter {
            from: filter.from.as_ref().map(unbracketed_pattern),
            to: filter.to.as_ref().map(unbracketed_pattern),
            subject: filter.subject.as_ref().map(exact_pattern),
            message_id: filter.message_id.as_ref().map(unbracketed_pattern),
            sender: filter.sender.as_ref().map(exact_pattern),
            login: filter.login.as_ref().map(exact_pattern),
            anywhere: filter.anywhere.as_ref().map(substring_pattern),
        }
    }

    pub fn matches_fields<'a>(
        &self,
        fields: SearchFields<'a, impl Iterator<Item = &'a str> + Clone>,
    ) -> bool {
        let message_id = strip_angle_brackets(fields.message_id);
        let scalar_fields = [fields.subject, fields.from, fields.sender, message_id];
        let matches_any_field = |pattern: &WildcardPattern| {
            let mut all_fields = scalar_fields.into_iter().chain(fields.recipients.clone());
            all_fields.any(|text| pattern.is_match(text))
                || pattern.is_match(&fields.id.to_string())
        };
        matches_optional_pattern(self.from.as_ref(), [fields.from, fields.sender])
            && matches_optional_pattern(self.subject.as_ref(), [fields.subject])
            && matches_optional_pattern(self.message_id.as_ref(), [message_id])
            && matches_optional_pattern(self.sender.as_ref(), fields.sender_name)
            && matches_optional_pattern(self.login.as_ref(), fields.login)
            && matches_optional_pattern(self.to.as_ref(), fields.recipients.clone())
            && self.anywhere.as_ref().is_none_or(matches_any_field)
    }
}

/// Returns whether `pattern` is `None` or matches any of `values`.
fn matches_optional_pattern<'a>(
    pattern: Option<&WildcardPattern>,
    values: impl IntoIterator<Item = &'a str>,
) -> bool {
    let matches_any =
        |pattern: &WildcardPattern| values.into_iter().any(|text| pattern.is_match(text));
    pattern.is_none_or(matches_any)
}

/// Quotes `text` as one shell word. Suggested commands contain sender-controlled text, and
/// operators paste them into a shell.
pub fn quote_for_shell(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}
