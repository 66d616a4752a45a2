//! Enqueues messages: assigns each an id, stores it in the spool, and notifies `delivery`.

use std::sync::{Arc, Mutex, PoisonError};

use scheduler::{FlowClassifier, FlowContext, MailEvent, MailEventKind, Message, MessageId};
use spool::MessageBuffer;
use tokio::sync::mpsc;

use crate::clock::Clock;
use crate::config::Config;
use crate::events::EventPublisher;
use crate::storage::MessageStore;

/// Receives the `Accepted` event of each stored message.
pub type AcceptedEventReceiver = mpsc::UnboundedReceiver<MailEvent>;

/// Adds complete messages to the queue.
pub struct Enqueuer {
    store: Arc<MessageStore>,
    clock: Arc<Clock>,
    events: Arc<EventPublisher>,
    flow_classifier: Mutex<FlowClassifier>,
    accepted_sender: mpsc::UnboundedSender<MailEvent>,
}

impl Enqueuer {
    pub fn new(
        store: Arc<MessageStore>,
        clock: Arc<Clock>,
        events: Arc<EventPublisher>,
        accepted_sender: mpsc::UnboundedSender<MailEvent>,
    ) -> Enqueuer {
        let flow_classifier = Mutex::new(FlowClassifier::from_last_flow(store.get_last_flow_id()));
        Enqueuer {
            store,
            clock,
            events,
            flow_classifier,
            accepted_sender,
        }
    }

    /// Returns the clock that a new message's times must come from.
    pub(super) fn clock(&self) -> &Clock {
        &self.clock
    }

    /// Returns an empty buffer for the content of a new message.
    pub fn create_message_buffer(&self) -> MessageBuffer {
        self.store.create_message_buffer()
    }

    /// Returns the error that currently prevents enqueuing, if any.
    pub fn get_write_error(&self) -> Option<String> {
        self.store.get_write_error()
    }

    /// Classifies `message`, which is complete except for its id, into a flow and returns its id.
    /// An id that is never used leaves nothing in the spool.
    pub(super) fn assign_message_id(
        &self,
        message: &Message,
        connection_id: Option<u64>,
        config: &Config,
    ) -> MessageId {
        let has_waiting_messages = |flow| {
            let flow_totals = self.store.get_flow_totals(flow);
            flow_totals.messages > flow_totals.deferred || flow_totals.scheduled > 0
        };
        let flow_context = FlowContext {
            sender: config
                .senders
                .find_by_message(message)
                .map(|sender| &sender.id),
            connection_id,
            slot_interval: scheduler::compute_slot_interval(
                config
                    .upstreams
                    .iter()
                    .flat_map(|upstream| &upstream.limits),
            ),
            queued_flow_count: self.store.count_flows(),
            has_queued_messages: &has_waiting_messages,
        };
        let mut flow_classifier = self
            .flow_classifier
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        flow_classifier.assign_message_id(message, &flow_context, self.clock.now())
    }

    /// Stores `message`, and publishes its `Accepted` event. Once this returns `Ok`, the message
    /// survives a power failure. The future must be polled to completion.
    pub async fn enqueue_message(
        &self,
        message: Message,
        message_buffer: MessageBuffer,
        config: &Config,
    ) -> spool::Result<()> {
        self.clock.persist_anchor_if_stale();
        self.store.add_message(&message, message_buffer).await?;
        let event = MailEvent {
            occurred_at: message.received_at,
            sender: config
                .senders
                .find_by_message(&message)
                .map(|sender| sender.id.clone()),
            message: Arc::new(message),
            recipients: Vec::new(),
            kind: MailEventKind::Accepted,
        };
        self.events.publish_event(&event);
        // If the delivery thread has stopped, the next start reads the message from the spool.
        self.accepted_sender.send(event).ok();
        Ok(())
    }
}
