//! The messages that a URL's query string selects. A list and its edit buttons share one selection,
//! so both refer to the same messages.

use maud::{Html, html};
use scheduler::MessageId;
use serde::{Deserialize, Serialize};

use crate::admin::query::filter::MessageFilter;
use crate::admin::query::state_filter::StateFilter;
use crate::admin::status::model::RelayStatus;

/// URL query parameters. Unknown keys are rejected, because ignoring a misspelt key would select
/// more messages than intended.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MessageSelection {
    pub list: Option<MessageListKind>,
    /// The text of the search box.
    pub q: Option<String>,
    pub sender: Option<String>,
    pub from: Option<String>,
    pub to: Option<String>,
    pub subject: Option<String>,
    pub id: Option<QueueIdParameter>,
    /// Pagination cursor for the queue.
    pub start: Option<QueueIdParameter>,
    /// Pagination cursor for the history.
    pub before: Option<i64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[serde(expecting = "`list` must be `history` or a state, such as `failed`")]
pub enum MessageListKind {
    History,
    /// The messages in the queue that match a state filter.
    #[serde(untagged)]
    Queue(StateFilter),
}

/// A queue id, serialized in its display form.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct QueueIdParameter(pub MessageId);

impl MessageSelection {
    pub fn from_list(list: MessageListKind) -> MessageSelection {
        MessageSelection {
            list: Some(list),
            ..MessageSelection::default()
        }
    }

    pub fn from_id(id: MessageId) -> MessageSelection {
        MessageSelection {
            id: Some(QueueIdParameter(id)),
            ..MessageSelection::default()
        }
    }

    pub fn get_search_text(&self) -> Option<&str> {
        let text = self.q.as_deref().map(str::trim);
        text.filter(|text| !text.is_empty())
    }

    pub fn to_filter(&self) -> MessageFilter {
        let state_filter = match self.list {
            Some(MessageListKind::Queue(state_filter)) => Some(state_filter),
            Some(MessageListKind::History) | None => None,
        };
        MessageFilter {
            ids: self.id.iter().map(|id| id.0).collect(),
            sender: self.sender.clone(),
            from: self.from.clone(),
            to: self.to.clone(),
            subject: self.subject.clone(),
            anywhere: self.get_search_text().map(String::from),
            ..MessageFilter::from_state_filter(state_filter)
        }
    }

    pub fn get_title(&self) -> &'static str {
        self.list.map_or("Mail", MessageListKind::get_title)
    }

    /// Renders the title, followed by each text filter that is set.
    pub fn render_heading(&self) -> Html {
        let terms = [
            ("with", self.get_search_text()),
            ("of the sender", self.sender.as_deref()),
            ("from", self.from.as_deref()),
            ("to", self.to.as_deref()),
            ("with the subject", self.subject.as_deref()),
        ];
        html! {
            (self.get_title())
            @for (label, text) in terms {
                @if let Some(text) = text { " " (label) " " q { (text) } }
            }
        }
    }

    pub fn to_first_page(&self) -> MessageSelection {
        MessageSelection {
            start: None,
            before: None,
            ..self.clone()
        }
    }

    pub fn build_url(&self, page: &str) -> String {
        let query = serde_urlencoded::to_string(self).expect("every field is a plain value");
        format!("{page}?{query}")
    }
}

impl MessageListKind {
    pub fn get_title(self) -> &'static str {
        match self {
            MessageListKind::Queue(StateFilter::Queued) => "Queued",
            MessageListKind::Queue(StateFilter::Deferred) => "Deferred",
            MessageListKind::Queue(StateFilter::Scheduled) => "Scheduled",
            MessageListKind::Queue(StateFilter::Held) => "Held",
            MessageListKind::Queue(StateFilter::Failed) => "Failed",
            MessageListKind::History => "History",
        }
    }

    /// Returns the number of messages in the list. The history is not counted, and has 0.
    pub fn get_message_count(self, status: &RelayStatus) -> u64 {
        match self {
            MessageListKind::Queue(StateFilter::Queued) => status.queued,
            MessageListKind::Queue(StateFilter::Deferred) => status.deferred,
            MessageListKind::Queue(StateFilter::Scheduled) => status.scheduled,
            MessageListKind::Queue(StateFilter::Held) => status.held,
            MessageListKind::Queue(StateFilter::Failed) => status.failed,
            MessageListKind::History => 0,
        }
    }

    pub fn get_description(self) -> &'static str {
        match self {
            MessageListKind::Queue(StateFilter::Queued) => "Mail that is still to be sent.",
            MessageListKind::Queue(StateFilter::Deferred) => {
                "Mail that was refused for now, and will be tried again."
            }
            MessageListKind::Queue(StateFilter::Scheduled) => {
                "Mail that is waiting for the time that its sender chose."
            }
            MessageListKind::Queue(StateFilter::Held) => {
                "Mail that is not sent until someone releases it."
            }
            MessageListKind::Queue(StateFilter::Failed) => {
                "Mail with a recipient that failed permanently."
            }
            MessageListKind::History => "All recent mail, newest first.",
        }
    }
}

impl TryFrom<String> for QueueIdParameter {
    type Error = scheduler::ParseMessageIdError;

    fn try_from(text: String) -> Result<QueueIdParameter, scheduler::ParseMessageIdError> {
        text.parse().map(QueueIdParameter)
    }
}

impl From<QueueIdParameter> for String {
    fn from(id: QueueIdParameter) -> String {
        id.0.to_string()
    }
}

#[cfg(test)]
mod tests {
    use strum::VariantArray;

    use super::*;

    #[test]
    fn list_names_are_stable() {
        let names = ["queued", "deferred", "scheduled", "held", "failed"];
        assert_eq!(StateFilter::VARIANTS.len(), names.len());
        let lists = StateFilter::VARIANTS
            .iter()
            .copied()
            .map(MessageListKind::Queue);
        for (list, name) in lists
            .zip(names)
            .chain([(MessageListKind::History, "history")])
        {
            let query = format!("list={name}");
            assert_eq!(
                MessageSelection::from_list(list).build_url("mail"),
                format!("mail?{query}")
            );
            let selection: MessageSelection = serde_urlencoded::from_str(&query).unwrap();
            assert_eq!(selection.list, Some(list));
        }
    }

    #[test]
    fn list_selects_only_its_state_filter() {
        for &state_filter in StateFilter::VARIANTS {
            let filter =
                MessageSelection::from_list(MessageListKind::Queue(state_filter)).to_filter();
            assert_eq!(Vec::from_iter(filter.iter_state_filters()), [state_filter]);
        }
    }

    #[test]
    fn invalid_parameter_error_names_expected_value() {
        for (query, expected) in [("list=faild", "`list` must be"), ("id=7", "not a queue id")] {
            let error = serde_urlencoded::from_str::<MessageSelection>(query)
                .err()
                .unwrap();
            assert!(error.to_string().contains(expected), "{error}");
        }
    }
}
