//! Reads the spool for the scheduler. An unreadable message never blocks the other messages.

use std::sync::Arc;
use std::time::Duration;

use scheduler::{
    FetchRequest, FetchResponse, FetchResult, FlowId, LogEvent, Message, MessageId, MonotonicTime,
    NotDueSummary, SavedBatch, SchedulerEvent,
};
use tracing::error;

use super::scheduler_log;
use crate::storage::MessageStore;

/// Maximum number of messages that one fetch or one queue scan page examines before yielding.
const PAGE_SIZE: usize = 256;
const READ_ERROR_RETRY_DELAY: Duration = Duration::from_secs(30);
pub const INDEX_ERROR_RETRY_DELAY: Duration = Duration::from_secs(1);

/// Returns an event with the first message in the range of `request` that is due at `now`.
pub fn fetch_message(
    store: &MessageStore,
    request: FetchRequest,
    now: MonotonicTime,
) -> SchedulerEvent {
    let mut not_due = None::<NotDueSummary>;
    let mut record_not_due = |due_at: MonotonicTime| {
        let not_due = not_due.get_or_insert(NotDueSummary {
            message_count: 0,
            earliest_due_at: due_at,
        });
        not_due.message_count += 1;
        not_due.earliest_due_at = not_due.earliest_due_at.min(due_at);
    };
    let result =
        find_first_due_message(store, &request, &mut record_not_due, now).unwrap_or_else(|error| {
            error!(%error, "cannot read the queue; retrying");
            record_not_due(now + INDEX_ERROR_RETRY_DELAY);
            FetchResult::NotFound
        });
    SchedulerEvent::Fetched(FetchResponse {
        request,
        not_due,
        result,
    })
}

fn find_first_due_message(
    store: &MessageStore,
    request: &FetchRequest,
    record_not_due: &mut impl FnMut(MonotonicTime),
    now: MonotonicTime,
) -> spool::Result<FetchResult> {
    let mut start_id = request.first_id;
    for _ in 0..PAGE_SIZE {
        let Some((id, status)) = store
            .find_next_message(start_id)?
            .filter(|(id, _)| *id <= request.last_id)
        else {
            return Ok(FetchResult::NotFound);
        };
        start_id = id.get_next_id();
        if !status.is_live() {
            continue;
        }
        if status.due_at > now {
            record_not_due(status.due_at);
            continue;
        }
        match store.load_message(id) {
            Ok(Some(message)) => return Ok(FetchResult::Message(Arc::new(message))),
            // The store has already quarantined a corrupt message.
            Ok(None) | Err(spool::SpoolError::Corrupt) => {}
            Err(error @ spool::SpoolError::IndexFailed) => return Err(error),
            Err(error) => {
                scheduler_log::write_log_event(LogEvent::Unreadable(id, error.to_string()));
                record_not_due(now + READ_ERROR_RETRY_DELAY);
            }
        }
    }
    Ok(FetchResult::ContinueFrom(start_id.index))
}

/// Returns `Queued` events for the first deliverable messages of each flow, with the flow's last
/// index. The full queue scan finds any messages that this misses.
pub fn read_flow_heads(store: &MessageStore) -> impl Iterator<Item = SchedulerEvent> {
    store.list_flows().into_iter().flat_map(|(flow, _)| {
        read_flow_head(store, flow).unwrap_or_else(|error| {
            error!(%error, "cannot read the first messages of a flow");
            Vec::new()
        })
    })
}

/// Reads `flow` up to its first representative message. Messages with an unconfirmed submission are
/// at the front of the flow and differ from the rest, so each one's event covers only that message.
fn read_flow_head(store: &MessageStore, flow: FlowId) -> spool::Result<Vec<SchedulerEvent>> {
    let mut events = Vec::new();
    let mut start_id = MessageId::from_flow(flow);
    while let Some((id, status)) = store
        .find_next_message(start_id)?
        .filter(|(id, _)| id.flow == flow && events.len() < PAGE_SIZE)
    {
        start_id = id.get_next_id();
        let Some(message) = status
            .is_live()
            .then(|| store.load_message(id))
            .transpose()?
            .flatten()
        else {
            continue;
        };
        let is_representative = message.delivery_state.unconfirmed_submission.is_none();
        let last_id = if is_representative {
            store.find_last_id_in_flow(flow)?.unwrap_or(id)
        } else {
            id
        };
        events.push(SchedulerEvent::Queued {
            message: Arc::new(message),
            last_index: last_id.index,
        });
        if is_representative {
            break;
        }
    }
    Ok(events)
}

/// Returns `Scanned` events for one page of deliverable messages from `start_id`, and the first id
/// of the next page.
pub fn scan_queue_page(
    store: &MessageStore,
    start_id: MessageId,
) -> spool::Result<(Vec<SchedulerEvent>, Option<MessageId>)> {
    let mut events = Vec::new();
    let mut next_id = None;
    store.scan_messages(
        start_id,
        |status| status.is_live(),
        |message| {
            next_id = (events.len() + 1 == PAGE_SIZE).then(|| message.id.get_next_id());
            events.push(SchedulerEvent::Scanned(Arc::new(message)));
            next_id.is_none()
        },
    )?;
    Ok((events, next_id))
}

/// Loads the members of `batch` into a `Restored` event, omitting missing and corrupt messages.
pub fn restore_batch(store: &MessageStore, batch: SavedBatch) -> spool::Result<SchedulerEvent> {
    let mut messages = Vec::<Message>::new();
    for (id, _) in &batch.members {
        match store.load_message(*id) {
            Err(spool::SpoolError::Corrupt) => {}
            load_result => messages.extend(load_result?),
        }
    }
    Ok(SchedulerEvent::Restored(batch, messages))
}
