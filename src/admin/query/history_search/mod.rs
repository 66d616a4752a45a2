//! Searches the history, newest message first.
//!
//! A queue id, a complete address or a complete Message-ID is looked up in an index. Other queries
//! scan at most `MAX_MESSAGES_SCANNED` messages per call.

#[cfg(test)]
mod tests;

use std::path::Path;
use std::time::Duration;

use scheduler::MessageId;

use super::filter::{MessageFilter, SearchFields, TextFilter};
use crate::admin::view::MessageView;
use crate::events::database::Result;
use crate::events::history::{HistoryLookup, HistoryReader, MessageNumber, read_history};
use crate::events::record::{EventRecord, MessageAttributes, UnixMillis};

const MAX_MESSAGES_SCANNED: usize = 50_000;

#[derive(Clone, Debug, Default)]
pub struct HistoryQuery {
    pub filter: MessageFilter,
    /// Matches only messages received within this duration.
    pub max_age: Option<Duration>,
    /// The previous page's `next_cursor`.
    pub cursor: Option<MessageNumber>,
    /// Maximum number of messages in the page.
    pub limit: usize,
}

#[derive(Debug, Default)]
pub struct HistoryPage {
    pub messages: Vec<MessageView>,
    /// The cursor for the next page, or `None` at the end. An empty page can also have a next page.
    pub next_cursor: Option<MessageNumber>,
}

/// Returns one page of the messages that match `query`. Performs blocking I/O.
pub fn search_history(spool_directory: &Path, query: &HistoryQuery) -> anyhow::Result<HistoryPage> {
    let page = read_history(spool_directory, |reader| read_page(reader, query))?;
    Ok(page.unwrap_or_default())
}

fn read_page(reader: &HistoryReader, query: &HistoryQuery) -> Result<HistoryPage> {
    let matcher = QueryMatcher::new(query);
    let mut page = HistoryPage::default();
    let numbers = reader.find_numbers(select_lookup(&query.filter), query.cursor)?;
    for (scanned_count, number) in numbers.enumerate() {
        let number = number?;
        if scanned_count == MAX_MESSAGES_SCANNED || page.messages.len() == query.limit {
            page.next_cursor = Some(number + 1);
            break;
        }
        let Some(mut stored) = reader.load_initial_record(number)? else {
            continue;
        };
        let (attributes, events) = stored.decode_records()?;
        // Messages are numbered in the order of their first events, so the remaining ones are
        // older.
        if events
            .first()
            .is_some_and(|event| event.occurred_at < matcher.earliest)
        {
            break;
        }
        if stored.has_all_recipients && !matcher.matches_attributes(&attributes, &events) {
            continue;
        }
        reader.load_later_events(number, &mut stored)?;
        let (attributes, events) = stored.decode_records()?;
        if matcher.matches_lane(&attributes, &events)
            && matcher.matches_attributes(&attributes, &events)
        {
            let view = Some(MessageView::from_history(&attributes, &events));
            page.messages
                .extend(view.filter(|view| matcher.matches_states(view)));
        }
    }
    Ok(page)
}

/// Returns the most selective lookup that finds every match of `filter`.
fn select_lookup(filter: &MessageFilter) -> HistoryLookup<'_> {
    let parse_search_id = || filter.anywhere.as_ref()?.trim().parse::<MessageId>().ok();
    if !filter.ids.is_empty() {
        HistoryLookup::QueueIds(filter.ids.clone())
    } else if let Some(id) = parse_search_id() {
        HistoryLookup::QueueIds(vec![id])
    } else {
        select_indexed_term(filter).map_or(HistoryLookup::All, HistoryLookup::Term)
    }
}

/// Returns the most selective term of `filter` that the history indexes.
fn select_indexed_term(filter: &MessageFilter) -> Option<&str> {
    let is_complete_identifier = |text: &&str| {
        let is_address = |(local, domain): (&str, &str)| {
            !local.is_empty() && domain.trim_end_matches('.').contains('.')
        };
        let text = text.trim();
        !text.contains(char::is_whitespace)
            && (text.starts_with('<') || text.split_once('@').is_some_and(is_address))
    };
    let terms = [
        filter.message_id.as_deref(),
        filter.to.as_deref(),
        filter.anywhere.as_deref().filter(is_complete_identifier),
        filter.from.as_deref(),
    ];
    terms.into_iter().flatten().find(|text| !text.contains('*'))
}

/// A query, compiled once to match many messages.
struct QueryMatcher<'a> {
    filter: &'a MessageFilter,
    earliest: UnixMillis,
    latest: UnixMillis,
    text_filter: TextFilter,
}

impl QueryMatcher<'_> {
    fn new(query: &HistoryQuery) -> QueryMatcher<'_> {
        let filter = &query.filter;
        let subtract_from_now = |age| UnixMillis::now().subtract_duration(age);
        QueryMatcher {
            filter,
            earliest: query
                .max_age
                .map_or(UnixMillis(i64::MIN), subtract_from_now),
            latest: filter
                .older_than
                .map_or(UnixMillis(i64::MAX), subtract_from_now),
            text_filter: TextFilter::new(filter),
        }
    }

    fn matches_attributes(&self, attributes: &MessageAttributes, events: &[EventRecord]) -> bool {
        let recipients = events.iter().flat_map(|event| &event.recipients);
        let fields = SearchFields {
            id: attributes.get_queue_id(),
            from: attributes.from,
            sender: attributes.sender,
            recipients: recipients.map(|recipient| recipient.address),
            subject: attributes.subject,
            message_id: attributes.message_id,
            sender_name: attributes.sender_name,
            login: attributes.login,
        };
        (self.earliest..=self.latest).contains(&attributes.received_at)
            && self.text_filter.matches_fields(fields)
    }

    /// `events` must be complete, because any of them may change the lane.
    fn matches_lane(&self, attributes: &MessageAttributes, events: &[EventRecord]) -> bool {
        self.filter
            .lane
            .is_none_or(|lane| lane == attributes.find_current_lane(events))
    }

    fn matches_states(&self, view: &MessageView) -> bool {
        let mut state_filters = self.filter.iter_state_filters();
        state_filters.all(|state_filter| state_filter.matches_history_view(view))
    }
}
