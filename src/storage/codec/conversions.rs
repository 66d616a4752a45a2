//! Converts between the id and status types of the spool and the scheduler, which do not depend on
//! each other.

use scheduler::{FlowId, MessageId, MonotonicTime, QueueStatus};

pub fn to_spool_id(id: MessageId) -> spool::SpoolId {
    spool::SpoolId {
        flow: id.flow.0,
        index: id.index,
    }
}

pub fn to_message_id(id: spool::SpoolId) -> MessageId {
    MessageId {
        flow: FlowId(id.flow),
        index: id.index,
    }
}

pub fn to_index_status(status: QueueStatus) -> spool::IndexStatus {
    spool::IndexStatus {
        pending_count: status.pending_count,
        due_at: status.due_at.0,
        is_held: status.is_held,
        has_failed: status.has_failed,
        is_scheduled: status.is_scheduled,
    }
}

pub fn to_queue_status(status: spool::IndexStatus) -> QueueStatus {
    QueueStatus {
        pending_count: status.pending_count,
        due_at: MonotonicTime(status.due_at),
        is_held: status.is_held,
        has_failed: status.has_failed,
        is_scheduled: status.is_scheduled,
    }
}
