//! Finds the queued messages that match a filter, in queue order. Messages that arrive after the
//! search starts are excluded.

use std::sync::Arc;

use scheduler::{Message, MessageEdit, MessageId, MonotonicTime, QueueStatus};

use super::filter::{MessageFilter, SearchFields, TextFilter};
use crate::clock::Clock;
use crate::config::Config;
use crate::storage::MessageStore;

pub struct QueueSearch {
    filter: MessageFilter,
    /// If set, only messages that this edit would change match.
    edit: Option<MessageEdit>,
    text_filter: TextFilter,
    started_at: MonotonicTime,
    store: Arc<MessageStore>,
    clock: Arc<Clock>,
    pub config: Arc<Config>,
}

impl QueueSearch {
    pub fn new(
        filter: &MessageFilter,
        edit: Option<MessageEdit>,
        store: Arc<MessageStore>,
        clock: Arc<Clock>,
        config: Arc<Config>,
    ) -> QueueSearch {
        let mut filter = filter.clone();
        filter.ids.sort_unstable();
        filter.ids.dedup();
        QueueSearch {
            edit,
            text_filter: TextFilter::new(&filter),
            filter,
            started_at: clock.now(),
            store,
            clock,
            config,
        }
    }

    /// Calls `visitor` with each match from `start_id` on, until it returns false. Performs
    /// blocking I/O.
    pub fn visit_matches(
        &self,
        start_id: MessageId,
        mut visitor: impl FnMut(Message) -> bool,
    ) -> spool::Result<()> {
        let ids = &self.filter.ids;
        if ids.is_empty() {
            return self.store.scan_messages(
                start_id,
                |queue_status| self.matches_status(queue_status),
                |message| !self.matches_message(&message) || visitor(message),
            );
        }
        for &id in &ids[ids.partition_point(|&id| id < start_id)..] {
            if self
                .load_if_matching(id)?
                .is_some_and(|message| !visitor(message))
            {
                break;
            }
        }
        Ok(())
    }

    /// Returns up to `limit` matches from `start_id` on, converted by `map_message`, and the id of
    /// the next match, if any.
    pub fn read_page<T>(
        &self,
        start_id: MessageId,
        limit: usize,
        mut map_message: impl FnMut(Message) -> T,
    ) -> spool::Result<(Vec<T>, Option<MessageId>)> {
        let mut page = Vec::new();
        let mut next_id = None;
        self.visit_matches(start_id, |message| {
            if page.len() < limit {
                page.push(map_message(message));
            } else {
                next_id = Some(message.id);
            }
            next_id.is_none()
        })?;
        Ok((page, next_id))
    }

    /// Loads the current state of message `id`. Returns `None` if it is missing, corrupt or does
    /// not match.
    pub fn load_if_matching(&self, id: MessageId) -> spool::Result<Option<Message>> {
        match self.store.load_message(id) {
            Ok(message) => Ok(message.filter(|message| {
                self.matches_status(message.compute_queue_status()) && self.matches_message(message)
            })),
            // The store has already quarantined the message and logged the error.
            Err(spool::SpoolError::Corrupt) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Returns whether the edit skips `message` because it has expired.
    pub fn should_skip_expired(&self, message: &Message) -> bool {
        self.edit
            .is_some_and(|edit| edit.should_skip(message, &self.config.max_age, self.clock.now()))
    }

    fn matches_status(&self, queue_status: QueueStatus) -> bool {
        // Deleting failed mail must not delete a message that still has pending recipients.
        let is_delete_exempt = self.edit == Some(MessageEdit::Delete)
            && self.filter.failed
            && queue_status.pending_count > 0;
        let mut state_filters = self.filter.iter_state_filters();
        state_filters.all(|state_filter| state_filter.matches_queue_status(queue_status))
            && self
                .edit
                .is_none_or(|edit| edit.is_applicable_to(queue_status))
            && !is_delete_exempt
    }

    fn matches_message(&self, message: &Message) -> bool {
        let has_failed_for = |duration| {
            let failed_at = message.delivery_state.failed_at;
            failed_at.is_some_and(|failure_time| failure_time + duration <= self.started_at)
        };
        // Resolving a message's `[[sender]]` is expensive, so it is done only if the filter has a
        // sender.
        let sender_filter = self.filter.sender.as_ref();
        let sender = sender_filter.and_then(|_| self.config.senders.find_by_message(message));
        let fields = SearchFields {
            id: message.id,
            from: &message.header_summary.from,
            sender: &message.sender,
            recipients: message
                .recipients
                .iter()
                .map(|recipient| recipient.address.as_str()),
            subject: &message.header_summary.subject,
            message_id: &message.header_summary.message_id,
            sender_name: sender.map(|sender| &*sender.id.0),
            login: message.login.as_deref(),
        };
        message.received_at + self.filter.older_than.unwrap_or_default() <= self.started_at
            && self.filter.failed_for.is_none_or(has_failed_for)
            && self.filter.lane.is_none_or(|lane| lane == message.lane)
            && !self.edit.is_some_and(|edit| edit.is_redundant_for(message))
            && self.text_filter.matches_fields(fields)
    }
}
