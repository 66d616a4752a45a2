//! Builds the view of a message in the queue.

use std::time::Duration;

use jiff::Timestamp;
use scheduler::{Message, Recipient};

use super::{MessageState, MessageView, QueueTiming, RecipientView};
use crate::clock::Clock;
use crate::config::Config;
use crate::events::record::HistoryState;

impl MessageView {
    /// Builds the view of `message`. `eta`, the estimated time until it is sent, is shown only in
    /// the state `Queued`.
    pub fn from_queue(
        message: Message,
        is_in_flight: bool,
        eta: Option<Duration>,
        config: &Config,
        clock: &Clock,
    ) -> MessageView {
        let queue_status = message.compute_queue_status();
        let now = clock.now();
        let state = match queue_status.pending_count {
            0 => MessageState::Failed,
            _ if queue_status.is_held => MessageState::Held,
            _ if queue_status.is_scheduled => MessageState::Scheduled,
            _ if is_in_flight => MessageState::Sending,
            _ if queue_status.is_deferred() => MessageState::Deferred,
            _ => MessageState::Queued,
        };
        let received = clock.to_wall_time(message.received_at);
        MessageView {
            id: message.id.to_string(),
            state,
            lane: message.lane,
            received: Timestamp::from_second(received.as_second()).unwrap_or(received),
            timing: Some(QueueTiming {
                age_seconds: (now - message.received_at).as_secs(),
                retry_in_seconds: (queue_status.due_at > now)
                    .then(|| (queue_status.due_at - now).as_secs()),
                eta_seconds: eta
                    .filter(|_| state == MessageState::Queued)
                    .map(|eta| eta.as_secs()),
            }),
            size: message.size,
            sender_name: config
                .senders
                .find_by_message(&message)
                .map(|sender| sender.id.to_string()),
            login: message.login,
            sender: message.sender,
            from: message.header_summary.from,
            subject: message.header_summary.subject,
            message_id: message.header_summary.message_id,
            recipients: message
                .recipients
                .into_iter()
                .map(build_recipient_view)
                .collect(),
            events: Vec::new(),
        }
    }
}

fn build_recipient_view(recipient: Recipient) -> RecipientView {
    RecipientView {
        address: recipient.address,
        state: HistoryState::from_recipient_state(recipient.state, None).into(),
        reply: recipient.reply,
    }
}
