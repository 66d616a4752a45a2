//! Logs one line per mail event. Searching for a queue id finds all events of that message. No line
//! contains a secret, a subject or a body. Users parse these lines, so the event and field names
//! must not change.

use scheduler::{MailEvent, MailEventKind, MessageEdit};
use tracing::{error, info, warn};

use super::record::get_upstream_and_reply;

pub fn log_mail_event(event: &MailEvent) {
    let message = &*event.message;
    let id = message.id;
    let message_id = &message.header_summary.message_id;
    let sender = event.sender.as_ref().map(|sender| &*sender.0);
    let (upstream, reply) = get_upstream_and_reply(event);
    let format_recipients = || Vec::from_iter(message.iter_addresses(&event.recipients)).join(", ");
    match &event.kind {
        MailEventKind::Accepted => {
            let from_address = &message.sender;
            let recipients = message.recipients.len();
            let size = message.size;
            let lane = message.lane.as_str();
            let login = &message.login;
            info!(%id, message_id, from = from_address, recipients, size, lane, login, sender, "accepted");
        }
        MailEventKind::Sent { .. } => {
            let waited_ms = (event.occurred_at - message.received_at).as_millis() as u64;
            info!(%id, message_id, to = format_recipients(), upstream, waited_ms, reply, sender, "sent");
        }
        MailEventKind::Requeued { class, .. } => {
            let class = class.as_str();
            info!(%id, message_id, to = format_recipients(), upstream, class, reply, "requeued");
        }
        MailEventKind::Deferred {
            until: retry_at, ..
        } => {
            let retry_in_seconds = (*retry_at - event.occurred_at).as_secs();
            info!(%id, message_id, to = format_recipients(), upstream, retry_in_seconds, reply, "deferred");
        }
        MailEventKind::Failed { .. } | MailEventKind::Expired => {
            warn!(%id, message_id, to = format_recipients(), upstream, reply, "failed");
        }
        MailEventKind::Replaced => info!(%id, message_id, to = format_recipients(), "replaced"),
        MailEventKind::Corrupt => error!(%id, message_id, "damaged"),
        MailEventKind::Edited { edit, actor } => {
            let lane = matches!(edit, MessageEdit::SetLane(_)).then(|| message.lane.as_str());
            info!(%id, message_id, lane, by = &**actor, "{}", edit.as_past_tense());
        }
    }
}
