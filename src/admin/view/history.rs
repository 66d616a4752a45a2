//! Builds the view of a message in the history, by replaying its events.

use std::collections::HashMap;

use super::{EventView, MessageState, MessageView, RecipientView};
use crate::events::record::{EventRecord, MessageAttributes, UnixMillis};

impl MessageView {
    /// Builds the view of a message after `events`. Its state is the highest-priority state among
    /// its recipients.
    pub fn from_history(attributes: &MessageAttributes, events: &[EventRecord]) -> MessageView {
        let recipients = build_recipient_views(events);
        MessageView {
            id: attributes.get_queue_id().to_string(),
            state: compute_message_state(&recipients),
            lane: attributes.find_current_lane(events),
            received: attributes.received_at.to_timestamp(),
            timing: None,
            size: attributes.size,
            login: attributes.login.map(Into::into),
            sender_name: attributes.sender_name.map(Into::into),
            sender: attributes.sender.into(),
            from: attributes.from.into(),
            subject: attributes.subject.into(),
            message_id: attributes.message_id.into(),
            recipients,
            events: events.iter().map(EventView::new).collect(),
        }
    }
}

impl EventView {
    fn new(event: &EventRecord) -> EventView {
        EventView {
            at: event.occurred_at.to_timestamp(),
            event: event.kind,
            recipients: event
                .recipients
                .iter()
                .map(|recipient| recipient.address.into())
                .collect(),
            upstream: event.upstream.map(Into::into),
            reply: event.reply.as_deref().map(Into::into),
            until: event.due_at.map(UnixMillis::to_timestamp),
            lane: event.lane.map(|record| record.0),
            by: event.actor.map(Into::into),
            times: event.get_repeat_count(),
        }
    }
}

fn build_recipient_views(events: &[EventRecord]) -> Vec<RecipientView> {
    let mut recipients = Vec::new();
    let mut index_by_address = HashMap::new();
    for event in events {
        for recipient_record in &event.recipients {
            let index = *index_by_address
                .entry(recipient_record.address)
                .or_insert_with(|| {
                    recipients.push(RecipientView {
                        address: recipient_record.address.into(),
                        state: MessageState::Queued,
                        reply: None,
                    });
                    recipients.len() - 1
                });
            let recipient = &mut recipients[index];
            let state = MessageState::from(recipient_record.state);
            // The queue stores expired recipients as failed, so events after an expiry report
            // `Failed`.
            if (recipient.state, state) != (MessageState::Expired, MessageState::Failed) {
                recipient.state = state;
            }
            if let Some(reply) = &event.reply {
                recipient.reply = Some(reply.to_string());
            }
        }
    }
    if let Some(wait_state) = events.last().and_then(|event| event.wait_state) {
        for recipient in &mut recipients {
            if matches!(
                recipient.state,
                MessageState::Queued | MessageState::Deferred
            ) {
                recipient.state = wait_state.into();
            }
        }
    }
    recipients
}

fn compute_message_state(recipients: &[RecipientView]) -> MessageState {
    use MessageState::*;
    let states_by_priority = [
        Held, Scheduled, Queued, Deferred, Damaged, Deleted, Failed, Expired, Delivered, Redirected,
    ];
    let has_recipient_in =
        |state: &MessageState| recipients.iter().any(|recipient| recipient.state == *state);
    states_by_priority
        .into_iter()
        .find(has_recipient_in)
        .unwrap_or(Aliased)
}
