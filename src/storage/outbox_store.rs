//! Stores mail events until the history and the webhook backlog have them.

use std::sync::Arc;
use std::time::Duration;

use spool::Spool;

/// The spool's outbox: a bounded log of encoded events with consecutive sequence numbers.
pub struct OutboxStore {
    spool: Arc<Spool>,
}

impl OutboxStore {
    pub(super) fn new(spool: Arc<Spool>) -> OutboxStore {
        OutboxStore { spool }
    }

    /// Appends the event `bytes`, which is synced no later than any subsequent change to the spool.
    pub fn append_event(&self, bytes: Vec<u8>) {
        self.spool.append_outbox_event(bytes);
    }

    /// Returns up to `max_count` synced events that follow `after_sequence`, oldest first. A gap in
    /// the sequence means that the outbox overflowed.
    pub fn read_events(&self, after_sequence: u64, max_count: usize) -> Vec<(u64, Vec<u8>)> {
        self.spool.read_outbox_events(after_sequence, max_count)
    }

    /// Deletes the events up to and including `last_sequence`.
    pub fn acknowledge_events(&self, last_sequence: u64) {
        self.spool.acknowledge_outbox_events(last_sequence);
    }

    /// Returns the sequence number of the latest event, which may not be synced yet.
    pub fn get_last_sequence(&self) -> u64 {
        self.spool.get_last_outbox_sequence()
    }

    pub fn get_acknowledged_sequence(&self) -> u64 {
        self.spool.get_acknowledged_outbox_sequence()
    }

    /// Blocks until all events so far are synced. Returns `false` if `timeout` expires first.
    pub fn block_until_synced(&self, timeout: Duration) -> bool {
        self.spool.block_until_synced(timeout)
    }
}
