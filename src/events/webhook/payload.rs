//! Builds webhook payloads in the format that Standard Webhooks recommends.

use serde_json::{Value, json};

use crate::config::webhook::WebhookTopic;
use crate::events::record::{HistoryEventKind, HistoryRecord, HistoryState, UnixMillis};

/// Returns the webhook topic for `kind`, or `None` if such events are never sent.
pub fn get_topic(kind: HistoryEventKind) -> Option<WebhookTopic> {
    match kind {
        HistoryEventKind::Failed | HistoryEventKind::Expired | HistoryEventKind::Damaged => {
            Some(WebhookTopic::Failed)
        }
        HistoryEventKind::Sent => Some(WebhookTopic::Sent),
        HistoryEventKind::Deferred => Some(WebhookTopic::Deferred),
        _ => None,
    }
}

pub fn build_payload(HistoryRecord { attributes, event }: &HistoryRecord) -> Value {
    let (event_type, cause) = match event.kind {
        HistoryEventKind::Sent => ("mail.sent", None),
        HistoryEventKind::Deferred => ("mail.deferred", None),
        HistoryEventKind::Expired => ("mail.failed", Some("expired")),
        HistoryEventKind::Damaged => ("mail.failed", Some("damaged")),
        _ => ("mail.failed", Some("refused")),
    };
    // A `Damaged` event lists all recipients, so include only those that were still pending.
    let is_affected =
        |state| event.kind != HistoryEventKind::Damaged || state == HistoryState::Damaged;
    let recipients = event
        .recipients
        .iter()
        .filter(|recipient| is_affected(recipient.state));
    json!({
        "type": event_type,
        "timestamp": event.occurred_at.to_timestamp(),
        "data": {
            "id": attributes.get_queue_id().to_string(),
            "message_id": attributes.message_id,
            "sender": attributes.sender,
            "sender_name": attributes.sender_name,
            "login": attributes.login,
            "from": attributes.from,
            "subject": attributes.subject,
            "recipients": Vec::from_iter(recipients.map(|recipient| recipient.address)),
            "upstream": event.upstream,
            "reply": event.reply,
            "cause": cause,
            "retry_at": event.due_at.map(UnixMillis::to_timestamp),
        },
    })
}
