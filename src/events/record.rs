//! The stored form of a mail event, shared by the spool's outbox, the history and the webhook
//! backlog.
//!
//! The CBOR field numbers define the format. Add new fields as `Option`s, and never reuse a number.

use std::borrow::Cow;
use std::time::Duration;

use jiff::Timestamp;
use minicbor::{Decode, Encode};
use regex_lite::RegexBuilder;
use scheduler::{
    FlowId, Lane, MailEvent, MailEventKind, MessageEdit, MessageId, MonotonicTime, RecipientState,
};
use serde::{Deserialize, Serialize};

/// One event with its message's attributes. Each record is self-contained, because earlier records
/// of the message may be missing.
#[derive(Clone, Debug, Encode, Decode)]
pub struct HistoryRecord<'a> {
    #[b(0)]
    pub attributes: MessageAttributes<'a>,
    #[b(1)]
    pub event: EventRecord<'a>,
}

/// The attributes of a message. Only `lane` can change, which a `Moved` event records.
#[derive(Clone, Debug, Encode, Decode)]
pub struct MessageAttributes<'a> {
    #[n(0)]
    pub flow: u64,
    #[n(1)]
    pub index: u32,
    #[n(2)]
    pub received_at: UnixMillis,
    #[n(3)]
    pub size: u64,
    #[n(4)]
    #[cbor(with = "lane")]
    pub lane: Lane,
    #[b(5)]
    pub sender: &'a str,
    #[b(6)]
    pub from: &'a str,
    #[b(7)]
    pub subject: &'a str,
    #[b(8)]
    pub message_id: &'a str,
    #[b(9)]
    pub login: Option<&'a str>,
    #[b(10)]
    pub sender_name: Option<&'a str>,
}

/// One event in a message's history.
#[derive(Clone, Debug, Encode, Decode)]
pub struct EventRecord<'a> {
    #[n(0)]
    pub occurred_at: UnixMillis,
    #[n(1)]
    pub kind: HistoryEventKind,
    /// Only the affected recipients, so that events of a message with many recipients stay small.
    #[b(2)]
    pub recipients: Vec<RecipientRecord<'a>>,
    #[b(3)]
    pub upstream: Option<&'a str>,
    #[b(4)]
    pub reply: Option<Cow<'a, str>>,
    /// The end of a deferral, or the scheduled send time.
    #[n(5)]
    pub due_at: Option<UnixMillis>,
    #[b(6)]
    pub actor: Option<&'a str>,
    /// `Held` or `Scheduled` if the whole message is in that state after the event.
    #[n(7)]
    pub wait_state: Option<HistoryState>,
    /// The number of consecutive requeues merged into this record. `None` means 1.
    #[n(8)]
    pub repeat_count: Option<u32>,
    /// The new lane of a `Moved` event.
    #[n(9)]
    pub lane: Option<LaneRecord>,
}

/// The stored form of a lane.
#[derive(Clone, Copy, Debug, Encode, Decode)]
#[cbor(transparent)]
pub struct LaneRecord(
    #[n(0)]
    #[cbor(with = "lane")]
    pub Lane,
);

/// A recipient and its state after an event.
#[derive(Clone, Debug, Encode, Decode)]
pub struct RecipientRecord<'a> {
    #[b(0)]
    pub address: &'a str,
    #[n(1)]
    pub state: HistoryState,
}

/// Wall-clock time in milliseconds since the Unix epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
#[cbor(transparent)]
pub struct UnixMillis(#[n(0)] pub i64);

/// The type of a history event. The lowercase variant names are shown to users.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode, Serialize, Deserialize, strum::Display)]
#[cfg_attr(test, derive(strum::VariantArray))]
#[cbor(index_only)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
#[rustfmt::skip]
pub enum HistoryEventKind {
    #[n(0)] Accepted,
    #[n(1)] Sent,
    #[n(2)] Requeued,
    #[n(3)] Deferred,
    #[n(4)] Failed,
    #[n(5)] Expired,
    #[n(6)] Replaced,
    #[n(7)] Damaged,
    #[n(8)] Retried,
    #[n(9)] Held,
    #[n(10)] Released,
    #[n(11)] Deleted,
    #[n(12)] Moved,
}

/// The stored state of a recipient or a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(index_only)]
#[rustfmt::skip]
pub enum HistoryState {
    #[n(0)] Queued,
    #[n(1)] Deferred,
    #[n(2)] Scheduled,
    #[n(3)] Held,
    #[n(4)] Delivered,
    #[n(5)] Failed,
    #[n(6)] Expired,
    #[n(7)] Deleted,
    #[n(8)] Damaged,
    #[n(9)] Aliased,
    #[n(10)] Redirected,
}

impl<'a> HistoryRecord<'a> {
    /// Builds the record of `event`, which occurred at `wall_time`.
    pub fn from_mail_event(event: &'a MailEvent, wall_time: UnixMillis) -> HistoryRecord<'a> {
        let message = &*event.message;
        let attributes = MessageAttributes {
            flow: message.id.flow.0,
            index: message.id.index,
            received_at: wall_time.subtract_duration(event.occurred_at - message.received_at),
            size: message.size,
            lane: message.lane,
            sender: &message.sender,
            from: &message.header_summary.from,
            subject: &message.header_summary.subject,
            message_id: &message.header_summary.message_id,
            login: message.login.as_deref(),
            sender_name: event.sender.as_ref().map(|sender| &*sender.0),
        };
        let event_record = EventRecord::from_mail_event(event, wall_time);
        HistoryRecord {
            attributes,
            event: event_record,
        }
    }
}

impl MessageAttributes<'_> {
    /// Returns the message's lane after `events`.
    pub fn find_current_lane(&self, events: &[EventRecord]) -> Lane {
        let last_move = events.iter().rev().find_map(|event| event.lane);
        last_move.map_or(self.lane, |LaneRecord(lane)| lane)
    }

    pub fn get_queue_id(&self) -> MessageId {
        MessageId {
            flow: FlowId(self.flow),
            index: self.index,
        }
    }
}

impl<'a> EventRecord<'a> {
    fn from_mail_event(event: &'a MailEvent, wall_time: UnixMillis) -> EventRecord<'a> {
        let delivery_state = &event.message.delivery_state;
        let to_wall_time = |time: MonotonicTime| wall_time.add_duration(time - event.occurred_at);
        let kind = HistoryEventKind::from_mail_event_kind(&event.kind);
        let (upstream, reply) = get_upstream_and_reply(event);
        EventRecord {
            occurred_at: wall_time,
            kind,
            recipients: build_recipient_records(event, kind),
            upstream,
            reply: reply.map(Cow::Borrowed),
            due_at: match event.kind {
                MailEventKind::Deferred { until, .. } => Some(to_wall_time(until)),
                MailEventKind::Accepted => delivery_state.scheduled_for.map(to_wall_time),
                _ => None,
            },
            actor: match &event.kind {
                MailEventKind::Edited { actor, .. } => Some(actor),
                _ => None,
            },
            wait_state: if delivery_state.is_held {
                Some(HistoryState::Held)
            } else {
                delivery_state
                    .scheduled_for
                    .map(|_| HistoryState::Scheduled)
            },
            repeat_count: None,
            lane: (kind == HistoryEventKind::Moved).then_some(LaneRecord(event.message.lane)),
        }
    }

    /// Adds the repeat count of `earlier` to this record if both are requeues, and returns whether
    /// they are. This bounds the history of a throttled message, which can be requeued
    /// indefinitely.
    pub fn merge_requeue(&mut self, earlier: &EventRecord) -> bool {
        let are_both_requeues =
            self.kind == HistoryEventKind::Requeued && earlier.kind == HistoryEventKind::Requeued;
        if are_both_requeues {
            self.repeat_count = Some(
                self.get_repeat_count()
                    .saturating_add(earlier.get_repeat_count()),
            );
        }
        are_both_requeues
    }

    pub fn get_repeat_count(&self) -> u32 {
        self.repeat_count.unwrap_or(1)
    }

    /// Removes the lowercase `address` from the recipients and redacts it in the reply. Returns
    /// whether it was a recipient.
    pub fn erase_address(&mut self, address: &str) -> bool {
        let previous_count = self.recipients.len();
        self.recipients
            .retain(|recipient| recipient.address.to_lowercase() != address);
        if let Some(reply) = &mut self.reply
            && reply.to_lowercase().contains(address)
        {
            let regex = RegexBuilder::new(&regex_lite::escape(address))
                .case_insensitive(true)
                .build();
            let redacted_reply =
                regex.map(|regex| regex.replace_all(reply, "[erased]").into_owned());
            *reply = redacted_reply.unwrap_or_default().into();
        }
        self.recipients.len() < previous_count
    }
}

/// Returns the name of the upstream that replied, and its reply or the relay's own failure reason.
pub fn get_upstream_and_reply(event: &MailEvent) -> (Option<&str>, Option<&str>) {
    match &event.kind {
        MailEventKind::Sent { upstream, reply }
        | MailEventKind::Requeued {
            upstream, reply, ..
        }
        | MailEventKind::Deferred {
            upstream, reply, ..
        } => (Some(&upstream.0), Some(reply)),
        MailEventKind::Failed { upstream, reply } => {
            (upstream.as_ref().map(|name| &*name.0), Some(reply))
        }
        MailEventKind::Expired => {
            let first_recipient = event.recipients.first().map(|&id| &event.message[id]);
            let first_recipient =
                first_recipient.or_else(|| event.message.iter_failed_recipients().next());
            (
                None,
                first_recipient.and_then(|first_recipient| first_recipient.reply.as_deref()),
            )
        }
        _ => (None, None),
    }
}

fn build_recipient_records(event: &MailEvent, kind: HistoryEventKind) -> Vec<RecipientRecord<'_>> {
    let message = &*event.message;
    let build_record = |id| RecipientRecord {
        address: &message[id].address,
        state: HistoryState::from_recipient_state(message[id].state, Some(kind)),
    };
    // A `Replaced` event also affects the recipients that the replacement added.
    if event.recipients.is_empty() || kind == HistoryEventKind::Replaced {
        message.iter_recipient_ids().map(build_record).collect()
    } else {
        event.recipients.iter().copied().map(build_record).collect()
    }
}

impl HistoryEventKind {
    pub fn from_mail_event_kind(kind: &MailEventKind) -> HistoryEventKind {
        match kind {
            MailEventKind::Accepted => HistoryEventKind::Accepted,
            MailEventKind::Sent { .. } => HistoryEventKind::Sent,
            MailEventKind::Requeued { .. } => HistoryEventKind::Requeued,
            MailEventKind::Deferred { .. } => HistoryEventKind::Deferred,
            MailEventKind::Failed { .. } => HistoryEventKind::Failed,
            MailEventKind::Expired => HistoryEventKind::Expired,
            MailEventKind::Replaced => HistoryEventKind::Replaced,
            MailEventKind::Corrupt => HistoryEventKind::Damaged,
            MailEventKind::Edited { edit, .. } => match edit {
                MessageEdit::FlushDeferred | MessageEdit::Retry | MessageEdit::RetryExpired => {
                    HistoryEventKind::Retried
                }
                MessageEdit::Hold => HistoryEventKind::Held,
                MessageEdit::Release => HistoryEventKind::Released,
                MessageEdit::Delete => HistoryEventKind::Deleted,
                MessageEdit::SetLane(_) => HistoryEventKind::Moved,
            },
        }
    }
}

impl HistoryState {
    /// Derives the state of a recipient, just after an event of `event_kind` if there is one.
    ///
    /// A recipient is deferred while it has a due time, as in `QueueStatus::is_deferred`. A retry
    /// clears that time unless the provider requested the delay.
    pub fn from_recipient_state(
        recipient_state: RecipientState,
        event_kind: Option<HistoryEventKind>,
    ) -> HistoryState {
        match (recipient_state, event_kind) {
            (RecipientState::Pending(_), Some(HistoryEventKind::Deleted)) => HistoryState::Deleted,
            (RecipientState::Pending(_), Some(HistoryEventKind::Damaged)) => HistoryState::Damaged,
            (RecipientState::Pending(deferral), _) if deferral.due_at != MonotonicTime::ZERO => {
                HistoryState::Deferred
            }
            (RecipientState::Pending(_), Some(HistoryEventKind::Deferred)) => {
                HistoryState::Deferred
            }
            (RecipientState::Pending(_), _) => HistoryState::Queued,
            (RecipientState::Delivered, _) => HistoryState::Delivered,
            (RecipientState::Failed, Some(HistoryEventKind::Expired)) => HistoryState::Expired,
            (RecipientState::Failed, _) => HistoryState::Failed,
            (RecipientState::Aliased, _) => HistoryState::Aliased,
            (RecipientState::Redirected, _) => HistoryState::Redirected,
        }
    }
}

impl UnixMillis {
    pub fn now() -> UnixMillis {
        UnixMillis::from_timestamp(Timestamp::now())
    }

    pub fn from_timestamp(time: Timestamp) -> UnixMillis {
        UnixMillis(time.as_millisecond())
    }

    pub fn add_duration(self, duration: Duration) -> UnixMillis {
        UnixMillis(self.0.saturating_add(to_saturating_millis(duration)))
    }

    pub fn subtract_duration(self, duration: Duration) -> UnixMillis {
        UnixMillis(self.0.saturating_sub(to_saturating_millis(duration)))
    }

    pub fn duration_since(self, earlier: UnixMillis) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0).max(0) as u64)
    }

    pub fn to_timestamp(self) -> Timestamp {
        Timestamp::from_millisecond(self.0).unwrap_or(Timestamp::MAX)
    }
}

fn to_saturating_millis(duration: Duration) -> i64 {
    duration.as_millis().try_into().unwrap_or(i64::MAX)
}

/// Appends the CBOR encoding of `value` to `bytes`.
pub fn append_cbor(value: &impl Encode<()>, bytes: &mut Vec<u8>) {
    minicbor::encode(value, bytes).expect("encoding these types into a Vec cannot fail");
}

pub fn to_cbor(value: &impl Encode<()>) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(320);
    append_cbor(value, &mut bytes);
    bytes
}

/// CBOR codec that stores a lane as its index in `Lane::ALL`. minicbor's `with` attribute requires
/// the function names `encode` and `decode`.
mod lane {
    use minicbor::decode::{Decoder, Error as DecodeError};
    use minicbor::encode::{Encoder, Error as EncodeError, Write};
    use scheduler::Lane;

    pub fn encode<C, W: Write>(
        lane: &Lane,
        encoder: &mut Encoder<W>,
        _: &mut C,
    ) -> Result<(), EncodeError<W::Error>> {
        encoder.u8(*lane as u8)?.ok()
    }

    pub fn decode<C>(decoder: &mut Decoder, _: &mut C) -> Result<Lane, DecodeError> {
        let lane = Lane::ALL.get(usize::from(decoder.u8()?));
        lane.copied()
            .ok_or(DecodeError::message("invalid lane index"))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use strum::VariantArray;

    use super::*;

    #[test]
    fn event_without_lane_field_decodes() {
        // An array of fields 0 to 8: a requeue with no recipients and a repeat count of 2.
        let bytes = [0x89, 0, 2, 0x80, 0xf6, 0xf6, 0xf6, 0xf6, 0xf6, 2];
        let event: EventRecord = minicbor::decode(&bytes).unwrap();
        assert_eq!(event.get_repeat_count(), 2);
        assert!(event.lane.is_none());
    }

    #[test]
    fn event_kind_names_are_stable() {
        let expected = "accepted sent requeued deferred failed expired replaced damaged retried \
                        held released deleted moved";
        let expected = Vec::from_iter(expected.split(' '));
        let kinds = HistoryEventKind::VARIANTS;
        assert_eq!(
            Vec::from_iter(kinds.iter().map(ToString::to_string)),
            expected
        );
        assert_eq!(json!(kinds), json!(expected));
        assert_eq!(format!("{:6}|", HistoryEventKind::Sent), "sent  |");
    }
}
