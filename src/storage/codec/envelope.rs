//! The stored form of a message's envelope: a [`StoredEnvelope`], followed by any number of
//! [`StoredAmendment`]s.
//!
//! The field numbers below are part of the spool format and must never be reused. A new field takes
//! a new number, and is an `Option` or has `#[cbor(default)]`, so that older records still decode.

use std::net::IpAddr;
use std::time::Duration;

use minicbor::{Decode, Decoder, Encode};
use scheduler::{Message, MessageId, MonotonicTime, RecipientId, UpstreamId};

use super::cbor;

#[derive(Encode, Decode)]
#[cbor(map)]
struct StoredEnvelope<'a> {
    #[n(0)]
    received_at: Duration,
    #[n(1)]
    expires_at: Option<Duration>,
    #[n(2)]
    lane: StoredLane,
    #[b(3)]
    login: Option<&'a str>,
    #[n(4)]
    client: Option<IpAddr>,
    #[b(5)]
    sender: &'a str,
    #[b(6)]
    recipients: Vec<StoredRecipient<'a>>,
    #[b(7)]
    header_summary: StoredHeaderSummary<'a>,
    #[n(8)]
    nonce: u64,
    /// `None` while the delivery state has its default value.
    #[b(9)]
    delivery_state: Option<StoredDeliveryState<'a>>,
}

/// Replaces the nonce, the lane, the delivery state, and some of the recipients.
#[derive(Encode, Decode)]
#[cbor(map)]
struct StoredAmendment<'a> {
    #[n(0)]
    nonce: u64,
    #[b(1)]
    delivery_state: StoredDeliveryState<'a>,
    /// Sorted by recipient index. The index after the last recipient appends a recipient.
    #[b(2)]
    recipients: Vec<(u32, StoredRecipient<'a>)>,
    /// `None` unless an operator has changed the lane.
    #[n(3)]
    lane: Option<StoredLane>,
}

#[derive(Encode, Decode)]
#[cbor(index_only)]
enum StoredLane {
    #[n(0)]
    High,
    #[n(1)]
    Normal,
    #[n(2)]
    Low,
}

#[derive(Encode, Decode)]
#[cbor(map)]
struct StoredHeaderSummary<'a> {
    #[b(0)]
    from: &'a str,
    #[b(1)]
    subject: &'a str,
    #[b(2)]
    message_id: &'a str,
    #[n(3)]
    header_len: usize,
    #[n(4)]
    is_8bit: bool,
    #[n(5)]
    has_utf8_header: bool,
    #[n(6)]
    is_dsn: bool,
}

#[derive(Encode, Decode)]
#[cbor(map)]
struct StoredDeliveryState<'a> {
    #[n(0)]
    is_held: bool,
    #[n(1)]
    scheduled_for: Option<Duration>,
    #[n(2)]
    released_at: Option<Duration>,
    #[n(3)]
    refusal_count: u32,
    #[n(4)]
    last_refused_at: Duration,
    #[n(5)]
    not_before: Duration,
    #[b(6)]
    unconfirmed_submission: Option<StoredUnconfirmedSubmission<'a>>,
    #[n(7)]
    max_recipients: Option<usize>,
    #[n(8)]
    encoding_overhead: u64,
    #[n(9)]
    is_unbatchable: bool,
    #[n(10)]
    needs_fallback_sender: bool,
    #[n(11)]
    failed_at: Option<Duration>,
    /// Set only by 0.2.0 and earlier, where one bounce covered all recipients.
    #[n(12)]
    was_bounced: bool,
    #[n(13)]
    was_retried_after_failure: bool,
    #[n(14)]
    ignores_expiry: bool,
    #[b(15)]
    incompatible_upstreams: Option<Vec<&'a str>>,
    #[b(16)]
    deleted_by: Option<&'a str>,
    #[n(17)]
    lane_changed_at: Option<Duration>,
}

#[derive(Encode, Decode)]
#[cbor(map)]
struct StoredUnconfirmedSubmission<'a> {
    #[b(0)]
    upstream: &'a str,
    #[n(1)]
    recipients: Vec<u32>,
    #[n(2)]
    first_sent_at: Option<Duration>,
}

#[derive(Encode, Decode)]
#[cbor(map)]
struct StoredRecipient<'a> {
    #[b(0)]
    address: &'a str,
    #[n(1)]
    state: StoredRecipientState,
    /// `None` unless the recipient is pending and has been deferred.
    #[n(2)]
    deferral: Option<StoredDeferral>,
    #[b(3)]
    reply: Option<&'a str>,
    #[n(4)]
    is_from_alias: bool,
    #[n(5)]
    is_dsn_requested: bool,
    /// `None` for false.
    #[n(6)]
    was_bounced: Option<bool>,
}

#[derive(Encode, Decode)]
#[cbor(index_only)]
enum StoredRecipientState {
    #[n(0)]
    Pending,
    #[n(1)]
    Delivered,
    #[n(2)]
    Failed,
    #[n(3)]
    Aliased,
    #[n(4)]
    Redirected,
}

#[derive(Encode, Decode)]
#[cbor(map)]
struct StoredDeferral {
    #[n(0)]
    attempt_count: u32,
    #[n(1)]
    due_at: Duration,
    #[n(2)]
    retry_after_deadline: Duration,
    /// Set only by 0.2.0 and earlier, in place of `first_deferred_at`.
    #[n(3)]
    total_backoff: Option<Duration>,
    #[n(4)]
    first_deferred_at: Option<Duration>,
}

pub fn encode_envelope(message: &Message) -> Vec<u8> {
    let has_delivery_state = message.delivery_state != scheduler::DeliveryState::default();
    cbor::encode_cbor(&StoredEnvelope {
        received_at: message.received_at.0,
        expires_at: message.expires_at.map(|time| time.0),
        lane: message.lane.into(),
        login: message.login.as_deref(),
        client: message.client,
        sender: &message.sender,
        recipients: message
            .recipients
            .iter()
            .map(StoredRecipient::from)
            .collect(),
        header_summary: (&message.header_summary).into(),
        nonce: message.nonce,
        delivery_state: has_delivery_state.then(|| (&message.delivery_state).into()),
    })
}

/// Encodes the nonce, lane and delivery state of `message`, and its `changed_recipients`.
pub fn encode_amendment(message: &Message, changed_recipients: &[RecipientId]) -> Vec<u8> {
    let mut recipients: Vec<_> = changed_recipients
        .iter()
        .map(|&id| (id.0, StoredRecipient::from(&message[id])))
        .collect();
    recipients.sort_by_key(|(recipient_index, _)| *recipient_index);
    cbor::encode_cbor(&StoredAmendment {
        nonce: message.nonce,
        delivery_state: (&message.delivery_state).into(),
        recipients,
        lane: message
            .delivery_state
            .lane_changed_at
            .map(|_| message.lane.into()),
    })
}

/// Decodes the envelope in `bytes`, and applies the amendments that follow it. `size` is the
/// content length in bytes.
pub fn decode_envelope(
    id: MessageId,
    size: u64,
    bytes: &[u8],
) -> Result<Message, minicbor::decode::Error> {
    let mut decoder = Decoder::new(bytes);
    let mut envelope: StoredEnvelope = decoder.decode()?;
    envelope.migrate_bounce_flag();
    while decoder.position() < bytes.len() {
        envelope.apply_amendment(decoder.decode()?);
        envelope.migrate_bounce_flag();
    }
    let mut delivery_state = envelope
        .delivery_state
        .map_or_else(Default::default, scheduler::DeliveryState::from);
    // A corrupt amendment may have been the one that added some of these recipients.
    let is_known = |id: &RecipientId| (id.0 as usize) < envelope.recipients.len();
    delivery_state
        .unconfirmed_submission
        .take_if(|unconfirmed_submission| !unconfirmed_submission.recipients.iter().all(is_known));
    Ok(Message {
        id,
        size,
        received_at: MonotonicTime(envelope.received_at),
        expires_at: envelope.expires_at.map(MonotonicTime),
        lane: envelope.lane.into(),
        login: envelope.login.map(String::from),
        client: envelope.client,
        sender: envelope.sender.into(),
        recipients: envelope.recipients.iter().map(Into::into).collect(),
        header_summary: envelope.header_summary.into(),
        nonce: envelope.nonce,
        delivery_state,
    })
}

/// Returns the time of the first deferral of a recipient that 0.2.0 or earlier deferred until
/// `due_at`, after delays that sum to `total_backoff`. Returns `None` if a flush cleared `due_at`.
pub fn estimate_first_deferral(due_at: Duration, total_backoff: Duration) -> Option<MonotonicTime> {
    due_at
        .checked_sub(total_backoff)
        .filter(|time| !time.is_zero())
        .map(MonotonicTime)
}

impl<'a> StoredEnvelope<'a> {
    /// Moves the message-level bounce flag of 0.2.0 to the recipients.
    fn migrate_bounce_flag(&mut self) {
        if self
            .delivery_state
            .as_ref()
            .is_some_and(|state| state.was_bounced)
        {
            self.recipients
                .iter_mut()
                .for_each(|recipient| recipient.was_bounced = Some(true));
        }
    }

    fn apply_amendment(&mut self, amendment: StoredAmendment<'a>) {
        self.nonce = amendment.nonce;
        if let Some(lane) = amendment.lane {
            self.lane = lane;
        }
        self.delivery_state = Some(amendment.delivery_state);
        for (recipient_index, recipient) in amendment.recipients {
            match self.recipients.get_mut(recipient_index as usize) {
                Some(existing) => *existing = recipient,
                None => self.recipients.push(recipient),
            }
        }
    }
}

impl From<scheduler::Lane> for StoredLane {
    fn from(lane: scheduler::Lane) -> StoredLane {
        match lane {
            scheduler::Lane::High => StoredLane::High,
            scheduler::Lane::Normal => StoredLane::Normal,
            scheduler::Lane::Low => StoredLane::Low,
        }
    }
}

impl From<StoredLane> for scheduler::Lane {
    fn from(lane: StoredLane) -> Self {
        match lane {
            StoredLane::High => Self::High,
            StoredLane::Normal => Self::Normal,
            StoredLane::Low => Self::Low,
        }
    }
}

impl<'a> From<&'a scheduler::HeaderSummary> for StoredHeaderSummary<'a> {
    fn from(header_summary: &'a scheduler::HeaderSummary) -> Self {
        StoredHeaderSummary {
            from: &header_summary.from,
            subject: &header_summary.subject,
            message_id: &header_summary.message_id,
            header_len: header_summary.header_len,
            is_8bit: header_summary.is_8bit,
            has_utf8_header: header_summary.has_utf8_header,
            is_dsn: header_summary.is_dsn,
        }
    }
}

impl From<StoredHeaderSummary<'_>> for scheduler::HeaderSummary {
    fn from(header_summary: StoredHeaderSummary) -> Self {
        Self {
            from: header_summary.from.into(),
            subject: header_summary.subject.into(),
            message_id: header_summary.message_id.into(),
            header_len: header_summary.header_len,
            is_8bit: header_summary.is_8bit,
            has_utf8_header: header_summary.has_utf8_header,
            is_dsn: header_summary.is_dsn,
        }
    }
}

impl<'a> From<&'a scheduler::DeliveryState> for StoredDeliveryState<'a> {
    fn from(delivery_state: &'a scheduler::DeliveryState) -> Self {
        StoredDeliveryState {
            is_held: delivery_state.is_held,
            scheduled_for: delivery_state.scheduled_for.map(|time| time.0),
            released_at: delivery_state.released_at.map(|time| time.0),
            lane_changed_at: delivery_state.lane_changed_at.map(|time| time.0),
            refusal_count: delivery_state.refusals.count,
            last_refused_at: delivery_state.refusals.last_refused_at.0,
            not_before: delivery_state.not_before.0,
            unconfirmed_submission: delivery_state.unconfirmed_submission.as_ref().map(
                |unconfirmed_submission| StoredUnconfirmedSubmission {
                    upstream: &unconfirmed_submission.upstream.0,
                    recipients: unconfirmed_submission
                        .recipients
                        .iter()
                        .map(|id| id.0)
                        .collect(),
                    first_sent_at: unconfirmed_submission.first_sent_at.map(|time| time.0),
                },
            ),
            max_recipients: delivery_state.max_recipients,
            encoding_overhead: delivery_state.encoding_overhead,
            is_unbatchable: delivery_state.is_unbatchable,
            needs_fallback_sender: delivery_state.needs_fallback_sender,
            failed_at: delivery_state.failed_at.map(|time| time.0),
            was_bounced: false,
            incompatible_upstreams: (!delivery_state.incompatible_upstreams.is_empty()).then(
                || {
                    delivery_state
                        .incompatible_upstreams
                        .iter()
                        .map(|id| &*id.0)
                        .collect()
                },
            ),
            deleted_by: delivery_state.deleted_by.as_deref(),
            was_retried_after_failure: delivery_state.was_retried_after_failure,
            ignores_expiry: delivery_state.ignores_expiry,
        }
    }
}

impl From<StoredDeliveryState<'_>> for scheduler::DeliveryState {
    fn from(delivery_state: StoredDeliveryState) -> Self {
        Self {
            is_held: delivery_state.is_held,
            scheduled_for: delivery_state.scheduled_for.map(MonotonicTime),
            released_at: delivery_state.released_at.map(MonotonicTime),
            lane_changed_at: delivery_state.lane_changed_at.map(MonotonicTime),
            refusals: scheduler::RefusalCount {
                count: delivery_state.refusal_count,
                last_refused_at: MonotonicTime(delivery_state.last_refused_at),
            },
            not_before: MonotonicTime(delivery_state.not_before),
            unconfirmed_submission: delivery_state.unconfirmed_submission.map(
                |unconfirmed_submission| scheduler::UnconfirmedSubmission {
                    upstream: UpstreamId(unconfirmed_submission.upstream.into()),
                    recipients: unconfirmed_submission
                        .recipients
                        .into_iter()
                        .map(RecipientId)
                        .collect(),
                    first_sent_at: unconfirmed_submission.first_sent_at.map(MonotonicTime),
                },
            ),
            max_recipients: delivery_state.max_recipients,
            encoding_overhead: delivery_state.encoding_overhead,
            is_unbatchable: delivery_state.is_unbatchable,
            needs_fallback_sender: delivery_state.needs_fallback_sender,
            failed_at: delivery_state.failed_at.map(MonotonicTime),
            incompatible_upstreams: delivery_state
                .incompatible_upstreams
                .into_iter()
                .flatten()
                .map(|name| UpstreamId(name.into()))
                .collect(),
            deleted_by: delivery_state.deleted_by.map(String::from),
            was_retried_after_failure: delivery_state.was_retried_after_failure,
            ignores_expiry: delivery_state.ignores_expiry,
        }
    }
}

impl<'a> From<&'a scheduler::Recipient> for StoredRecipient<'a> {
    fn from(recipient: &'a scheduler::Recipient) -> Self {
        let deferral = recipient.get_deferral();
        let deferral = deferral.filter(|deferral| *deferral != scheduler::Deferral::default());
        StoredRecipient {
            address: &recipient.address,
            state: match recipient.state {
                scheduler::RecipientState::Pending(_) => StoredRecipientState::Pending,
                scheduler::RecipientState::Delivered => StoredRecipientState::Delivered,
                scheduler::RecipientState::Failed => StoredRecipientState::Failed,
                scheduler::RecipientState::Aliased => StoredRecipientState::Aliased,
                scheduler::RecipientState::Redirected => StoredRecipientState::Redirected,
            },
            deferral: deferral.map(|deferral| StoredDeferral {
                attempt_count: deferral.attempt_count,
                due_at: deferral.due_at.0,
                retry_after_deadline: deferral.retry_after_deadline.0,
                total_backoff: None,
                first_deferred_at: deferral.first_deferred_at.map(|time| time.0),
            }),
            reply: recipient.reply.as_deref(),
            was_bounced: recipient.was_bounced.then_some(true),
            is_from_alias: recipient.is_from_alias,
            is_dsn_requested: recipient.is_dsn_requested,
        }
    }
}

impl From<&StoredRecipient<'_>> for scheduler::Recipient {
    fn from(recipient: &StoredRecipient) -> Self {
        let deferral = recipient
            .deferral
            .as_ref()
            .map(|deferral| scheduler::Deferral {
                attempt_count: deferral.attempt_count,
                due_at: MonotonicTime(deferral.due_at),
                retry_after_deadline: MonotonicTime(deferral.retry_after_deadline),
                first_deferred_at: deferral
                    .first_deferred_at
                    .map(MonotonicTime)
                    .or_else(|| estimate_first_deferral(deferral.due_at, deferral.total_backoff?)),
            });
        Self {
            address: recipient.address.into(),
            state: match recipient.state {
                StoredRecipientState::Pending => {
                    scheduler::RecipientState::Pending(deferral.unwrap_or_default())
                }
                StoredRecipientState::Delivered => scheduler::RecipientState::Delivered,
                StoredRecipientState::Failed => scheduler::RecipientState::Failed,
                StoredRecipientState::Aliased => scheduler::RecipientState::Aliased,
                StoredRecipientState::Redirected => scheduler::RecipientState::Redirected,
            },
            reply: recipient.reply.map(String::from),
            was_bounced: recipient.was_bounced.unwrap_or_default(),
            is_from_alias: recipient.is_from_alias,
            is_dsn_requested: recipient.is_dsn_requested,
        }
    }
}
