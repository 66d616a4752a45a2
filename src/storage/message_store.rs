//! Stores queued messages and their content.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use scheduler::{FlowId, Message, MessageId, QueueStatus, RecipientId};
use spool::{
    ContentReader, FlowTotals, LogSequenceNumber, MessageBuffer, MessageCounts, Result, Spool,
};

use super::codec::conversions::{self, to_index_status, to_message_id, to_spool_id};
use super::codec::envelope;

/// The spool's messages, accessed with the scheduler's types.
pub struct MessageStore {
    spool: Arc<Spool>,
}

impl MessageStore {
    pub(super) fn new(spool: Arc<Spool>) -> MessageStore {
        MessageStore { spool }
    }

    /// Returns an empty buffer for a message's content. Its memory use is bounded.
    pub fn create_message_buffer(&self) -> MessageBuffer {
        self.spool.create_message_buffer()
    }

    /// Stores `message` with the content in `message_buffer`. Once this returns `Ok`, the message
    /// survives a power failure.
    pub async fn add_message(
        &self,
        message: &Message,
        message_buffer: MessageBuffer,
    ) -> Result<()> {
        let status = to_index_status(message.compute_queue_status());
        let envelope = envelope::encode_envelope(message);
        self.spool
            .add_message(to_spool_id(message.id), status, envelope, message_buffer)
            .await
    }

    /// Stores the delivery state, lane and nonce of `message`, and its `changed_recipients`, which
    /// may include new ones.
    pub fn update_message(
        &self,
        message: &Message,
        changed_recipients: &[RecipientId],
    ) -> LogSequenceNumber {
        self.spool.amend_message(
            to_spool_id(message.id),
            to_index_status(message.compute_queue_status()),
            envelope::encode_amendment(message, changed_recipients),
            || envelope::encode_envelope(message),
        )
    }

    pub fn remove_message(&self, id: MessageId) -> LogSequenceNumber {
        self.spool.remove_message(to_spool_id(id))
    }

    pub fn load_message(&self, id: MessageId) -> Result<Option<Message>> {
        self.spool
            .load_message(to_spool_id(id))?
            .map(decode_message)
            .transpose()
    }

    pub fn open_content(&self, id: MessageId) -> Result<Option<ContentReader>> {
        self.spool.open_content(to_spool_id(id))
    }

    /// Moves message `id` to `damaged/`. Call it when its content fails the checksum.
    pub fn quarantine_message(&self, id: MessageId) -> Result<()> {
        self.spool.quarantine_message(to_spool_id(id))
    }

    /// Returns the id and status of the first message whose id is at least `start_id`.
    pub fn find_next_message(
        &self,
        start_id: MessageId,
    ) -> Result<Option<(MessageId, QueueStatus)>> {
        let next = self.spool.find_next_message(to_spool_id(start_id))?;
        Ok(next.map(|(id, status)| (to_message_id(id), conversions::to_queue_status(status))))
    }

    /// Calls `visit` in id order for each message from `start_id` whose status matches `filter`,
    /// until `visit` returns `false`. Much faster than loading each message. Skips corrupt
    /// messages, and holds no lock during `visit`.
    pub fn scan_messages(
        &self,
        start_id: MessageId,
        filter: impl Fn(QueueStatus) -> bool,
        mut visit: impl FnMut(Message) -> bool,
    ) -> Result<()> {
        let index_filter = |status| filter(conversions::to_queue_status(status));
        self.spool
            .scan_messages(to_spool_id(start_id), index_filter, |spool_message| {
                decode_message(spool_message).map(&mut visit)
            })
    }

    /// Returns the flows with queued or scheduled messages, oldest first.
    pub fn list_flows(&self) -> Vec<(FlowId, FlowTotals)> {
        let flows = self.spool.list_flows().into_iter();
        flows
            .map(|(flow, flow_totals)| (FlowId(flow), flow_totals))
            .collect()
    }

    pub fn get_flow_totals(&self, flow: FlowId) -> FlowTotals {
        self.spool.get_flow_totals(flow.0)
    }

    pub fn count_flows(&self) -> usize {
        self.spool.count_flows()
    }

    /// Returns the highest flow id that was stored. After an index rebuild, only the records still
    /// in the journal count.
    pub fn get_last_flow_id(&self) -> FlowId {
        FlowId(self.spool.get_last_flow_id())
    }

    /// Returns the highest stored id in `flow`.
    pub fn find_last_id_in_flow(&self, flow: FlowId) -> Result<Option<MessageId>> {
        Ok(self.spool.find_last_id_in_flow(flow.0)?.map(to_message_id))
    }

    pub fn get_message_counts(&self) -> MessageCounts {
        self.spool.get_message_counts()
    }

    /// Returns the number of files in `damaged/`.
    pub fn count_quarantined_files(&self) -> usize {
        self.spool.count_quarantined_files()
    }

    /// Returns the free space on the spool's file system, in bytes.
    pub fn get_free_space(&self) -> io::Result<u64> {
        self.spool.get_free_space()
    }

    /// Returns the error that currently prevents storing new mail, if any.
    pub fn get_write_error(&self) -> Option<String> {
        self.spool.get_write_error()
    }

    /// Returns the elapsed time of the journal write in progress, or zero if there is none.
    pub fn get_write_stall_duration(&self) -> Duration {
        self.spool.get_write_stall_duration()
    }

    /// Starts writing without the group-commit delay, ahead of a call to [`Self::wait_for_sync`].
    pub fn request_flush(&self) {
        self.spool.request_flush();
    }

    /// Waits until the change `lsn` and all earlier changes of every store are synced.
    pub async fn wait_for_sync(&self, lsn: LogSequenceNumber) {
        self.spool.wait_for_sync(lsn).await;
    }

    /// Writes the pending changes of every store and records a clean shutdown. Later changes are
    /// not stored.
    pub fn close_journal(&self) -> Result<()> {
        self.spool.close_journal()
    }
}

fn decode_message(spool_message: spool::SpoolMessage) -> Result<Message> {
    Ok(envelope::decode_envelope(
        to_message_id(spool_message.id),
        spool_message.size,
        &spool_message.envelope,
    )?)
}
