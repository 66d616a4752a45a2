//! A history in a temporary directory, filled with mail events in virtual time.

use std::fs;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use scheduler::{
    FlowId, HeaderSummary, MailEvent, MailEventKind, Message, MessageEdit, MessageId,
    MonotonicTime, RecipientId, RecipientState, UpstreamId,
};
use tempfile::TempDir;

use super::HistoryWriter;
use crate::config::history::HistoryConfig;
use crate::events::record::{HistoryRecord, UnixMillis};

pub const DAY: Duration = Duration::from_hours(24);

pub struct HistoryFixture {
    pub directory: TempDir,
    pub writer: HistoryWriter,
    pub now: MonotonicTime,
}

impl HistoryFixture {
    pub fn new() -> HistoryFixture {
        let directory = TempDir::new().unwrap();
        HistoryFixture {
            writer: HistoryWriter::new(directory.path()),
            directory,
            now: MonotonicTime(1000 * DAY),
        }
    }

    /// Writes `events` in one transaction.
    pub fn write_events(&mut self, events: &[MailEvent]) {
        let records = events
            .iter()
            .map(|event| HistoryRecord::from_mail_event(event, UnixMillis::now()));
        self.writer
            .write_records(records.collect(), 1, self.now)
            .unwrap();
    }

    pub fn deliver_messages(&mut self, numbers: Range<u32>) {
        let build_events = |number| {
            let mut message = build_numbered_message(number);
            [
                build_accepted_event(&message),
                build_sent_event(&mut message, 0..1),
            ]
        };
        self.write_events(&Vec::from_iter(numbers.flat_map(build_events)));
    }

    /// Prunes until no work is due. Returns the delay until the next prune.
    pub fn prune_until_idle(&mut self, config: &HistoryConfig) -> Option<Duration> {
        let mut delays =
            std::iter::repeat_with(|| self.writer.prune_batch(config, self.now).unwrap());
        delays.find(|delay| *delay != Some(Duration::ZERO)).unwrap()
    }

    pub fn read_all_files(&mut self) -> Vec<u8> {
        self.writer.database.close_connection();
        let files = fs::read_dir(self.directory.path()).unwrap();
        let read_file =
            |file: std::io::Result<fs::DirEntry>| fs::read(file.unwrap().path()).unwrap();
        files.map(read_file).collect::<Vec<_>>().concat()
    }
}

impl Default for HistoryFixture {
    fn default() -> Self {
        Self::new()
    }
}

pub fn build_message(number: u32, addresses: impl IntoIterator<Item = String>) -> Message {
    Message {
        id: MessageId {
            flow: FlowId(1 << 50),
            index: number,
        },
        sender: "bounces@example.com".into(),
        recipients: Vec::from_iter(addresses.into_iter().map(scheduler::Recipient::new)),
        header_summary: HeaderSummary {
            from: "app@example.com".into(),
            subject: format!("Order {number} has shipped"),
            message_id: format!("<{number}@example.com>"),
            ..HeaderSummary::default()
        },
        ..Message::default()
    }
}

pub fn format_user_address(number: u32) -> String {
    format!("user{number}@example.net")
}

pub fn build_numbered_message(number: u32) -> Message {
    build_message(number, [format_user_address(number)])
}

pub fn build_upstream_id() -> UpstreamId {
    UpstreamId("provider".into())
}

pub fn build_event(message: &Message, recipients: Range<u32>, kind: MailEventKind) -> MailEvent {
    MailEvent {
        occurred_at: MonotonicTime::ZERO,
        message: Arc::new(message.clone()),
        sender: None,
        recipients: recipients.map(RecipientId).collect(),
        kind,
    }
}

pub fn build_accepted_event(message: &Message) -> MailEvent {
    build_event(message, 0..0, MailEventKind::Accepted)
}

pub fn build_sent_event(message: &mut Message, recipients: Range<u32>) -> MailEvent {
    for id in recipients.clone() {
        message[RecipientId(id)].state = RecipientState::Delivered;
    }
    let kind = MailEventKind::Sent {
        upstream: build_upstream_id(),
        reply: format!("250 Queued for {}", message.recipients[0].address),
    };
    build_event(message, recipients, kind)
}

pub fn build_edited_event(message: &Message, edit: MessageEdit) -> MailEvent {
    let actor = "root".into();
    build_event(message, 0..0, MailEventKind::Edited { edit, actor })
}
