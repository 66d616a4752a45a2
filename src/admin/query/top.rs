//! Computes the most frequent senders, addresses and subjects in the queue, in bounded memory.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::HashMap;

use scheduler::MessageId;
use serde::{Deserialize, Serialize};

use super::queue_search::QueueSearch;

/// At this many distinct values the less frequent half is evicted, so counts can be slightly low.
const MAX_DISTINCT_VALUES: usize = 20_000;

/// The most frequent values of each field. Each value is a valid pattern for the filter option of
/// the same name.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct TopReport {
    pub messages: u64,
    pub sender: Vec<TopEntry>,
    pub from: Vec<TopEntry>,
    pub to: Vec<TopEntry>,
    pub subject: Vec<TopEntry>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct TopEntry {
    pub text: String,
    pub messages: u64,
}

#[derive(Default)]
struct FrequencyCounter(HashMap<String, u64>);

impl TopReport {
    pub fn from_search(search: &QueueSearch, limit: usize) -> spool::Result<TopReport> {
        let [mut sender, mut from, mut to, mut subject]: [FrequencyCounter; 4] = Default::default();
        let mut message_count = 0;
        search.visit_matches(MessageId::default(), |message| {
            message_count += 1;
            if let Some(sender_config) = search.config.senders.find_by_message(&message) {
                sender.count_value(Cow::Borrowed(&sender_config.id.0));
            }
            from.count_value(to_lowercase_cow(message.header_summary.from));
            subject.count_value(mask_numeric_words(&message.header_summary.subject));
            message
                .recipients
                .into_iter()
                .for_each(|recipient| to.count_value(to_lowercase_cow(recipient.address)));
            true
        })?;
        Ok(TopReport {
            messages: message_count,
            sender: sender.into_top_entries(limit),
            from: from.into_top_entries(limit),
            to: to.into_top_entries(limit),
            subject: subject.into_top_entries(limit),
        })
    }
}

impl FrequencyCounter {
    fn count_value(&mut self, text: Cow<str>) {
        if let Some(count) = self.0.get_mut(&*text) {
            *count += 1;
            return;
        }
        if self.0.len() == MAX_DISTINCT_VALUES {
            let mut counts: Vec<_> = self.0.values().copied().collect();
            let median = *counts.select_nth_unstable(MAX_DISTINCT_VALUES / 2).1;
            self.0.retain(|_, count| *count > median);
        }
        self.0.insert(text.into_owned(), 1);
    }

    fn into_top_entries(self, limit: usize) -> Vec<TopEntry> {
        let mut entries: Vec<_> = self
            .0
            .into_iter()
            .map(|(text, count)| (Reverse(count), text))
            .collect();
        entries.sort_unstable();
        entries
            .into_iter()
            .take(limit)
            .map(|(Reverse(message_count), text)| TopEntry {
                text,
                messages: message_count,
            })
            .collect()
    }
}

fn to_lowercase_cow(text: String) -> Cow<'static, str> {
    if text.contains(char::is_uppercase) {
        text.to_lowercase().into()
    } else {
        text.into()
    }
}

/// Replaces each word of `subject` that contains a digit with `*`. Subjects from a looping
/// application usually differ only in a counter, a time or an id.
fn mask_numeric_words(subject: &str) -> Cow<'_, str> {
    let contains_digit = |word: &str| word.bytes().any(|byte| byte.is_ascii_digit());
    // If every word were masked, the pattern would match far more messages than were counted.
    if !contains_digit(subject) || subject.split(' ').all(contains_digit) {
        return subject.into();
    }
    let masked_words: Vec<_> = subject
        .split(' ')
        .map(|word| if contains_digit(word) { "*" } else { word })
        .collect();
    masked_words.join(" ").into()
}
