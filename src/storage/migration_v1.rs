//! Converts the envelopes and metadata that version 0.1.0 stored to the current format.
//!
//! They are encoded with postcard, so the order of the fields and variants below defines the
//! format. `tests/fixtures/spool-v1` holds a spool that every version must be able to open.

use std::time::Duration;

use minicbor::Encode;
use scheduler::{
    Message, MonotonicTime, RecipientId, RecipientState, UnconfirmedSubmission, UpstreamId,
    rate_limit,
};
use serde::Deserialize;
use spool::FormatMigration;

use super::codec::cbor::encode_cbor;
use super::codec::{envelope, state};

pub const MIGRATION: FormatMigration = FormatMigration {
    migrate_envelope,
    migrate_metadata,
};

#[derive(Deserialize)]
struct EnvelopeV1 {
    received_at: Duration,
    expires_at: Option<Duration>,
    lane: LaneV1,
    login: Option<String>,
    sender: String,
    recipients: Vec<RecipientV1>,
    header_summary: HeaderSummaryV1,
    nonce: u64,
    delivery_state: DeliveryStateV1,
}

#[derive(Deserialize)]
enum LaneV1 {
    High,
    Normal,
    Low,
}

#[derive(Deserialize)]
struct RecipientV1 {
    address: String,
    state: RecipientStateV1,
    reply: Option<String>,
    is_from_alias: bool,
}

#[derive(Deserialize)]
enum RecipientStateV1 {
    Pending {
        attempt_count: u32,
        due_at: Duration,
        retry_after_deadline: Duration,
        total_backoff: Duration,
    },
    Delivered,
    Failed,
    Aliased,
}

#[derive(Deserialize)]
struct HeaderSummaryV1 {
    from: String,
    subject: String,
    message_id: String,
    header_len: usize,
    is_8bit: bool,
    has_utf8_header: bool,
    is_dsn: bool,
}

#[derive(Deserialize)]
struct DeliveryStateV1 {
    is_held: bool,
    refusal_count: u32,
    last_refused_at: Duration,
    not_before: Duration,
    /// The upstream name and the recipient indexes.
    unconfirmed_submission: Option<(String, Vec<u32>)>,
    max_recipients: Option<usize>,
    encoding_overhead: u64,
    failed_at: Option<Duration>,
    was_bounced: bool,
    was_retried_after_failure: bool,
}

#[derive(Deserialize)]
struct CostV1 {
    messages: u64,
    recipients: u64,
    bytes: u64,
}

#[derive(Deserialize)]
struct UpstreamFaultV1 {
    kind: UpstreamFaultKindV1,
    reason: String,
    since: Duration,
    retry_after_deadline: Duration,
}

#[derive(Deserialize)]
enum UpstreamFaultKindV1 {
    Throttled,
    Unreachable,
    Refused,
}

// The metadata types below belong to other modules, which decode them by these field numbers.

#[derive(Deserialize, Encode)]
#[cbor(map)]
struct ClockAnchorV1 {
    #[n(0)]
    relay_time: Duration,
    #[n(1)]
    boot_id: String,
    #[n(2)]
    monotonic_time: Duration,
    #[n(3)]
    wall_time: Duration,
}

#[derive(Encode)]
#[cbor(map)]
struct MigratedAlert<'a> {
    #[b(0)]
    kind: &'a str,
    #[b(1)]
    upstream: Option<&'a str>,
    #[b(2)]
    text: &'a str,
}

const ALERT_KINDS: [&str; 6] = ["outage", "refusal", "stuck", "disk", "damage", "stopped"];

fn decode_postcard<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Option<T> {
    postcard::from_bytes(bytes).ok()
}

fn migrate_envelope(bytes: &[u8]) -> Option<Vec<u8>> {
    let v1: EnvelopeV1 = decode_postcard(bytes)?;
    Some(envelope::encode_envelope(&Message {
        received_at: MonotonicTime(v1.received_at),
        expires_at: v1.expires_at.map(MonotonicTime),
        lane: match v1.lane {
            LaneV1::High => scheduler::Lane::High,
            LaneV1::Normal => scheduler::Lane::Normal,
            LaneV1::Low => scheduler::Lane::Low,
        },
        login: v1.login,
        sender: v1.sender,
        recipients: v1
            .recipients
            .into_iter()
            .map(|recipient| scheduler::Recipient {
                was_bounced: v1.delivery_state.was_bounced,
                ..recipient.into()
            })
            .collect(),
        header_summary: v1.header_summary.into(),
        nonce: v1.nonce,
        delivery_state: v1.delivery_state.into(),
        ..Message::default()
    }))
}

/// Converts the value of `key`, which is the same in both formats. The relay's cluster member name
/// is dropped, because the Redis keys differ between the versions.
fn migrate_metadata(key: &str, bytes: &[u8]) -> Option<Option<Vec<u8>>> {
    Some(match *key.split('\t').collect::<Vec<_>>() {
        ["paused"] => Some(encode_cbor(&decode_postcard::<bool>(bytes)?)),
        ["clock"] => Some(encode_cbor(&decode_postcard::<ClockAnchorV1>(bytes)?)),
        ["alerts"] => Some(migrate_alerts(bytes)?),
        ["upstream", _, "open"] => Some(encode_cbor(&state::StoredCost::from(decode_postcard::<
            CostV1,
        >(bytes)?))),
        ["upstream", _, "trouble"] => decode_postcard::<Option<UpstreamFaultV1>>(bytes)?
            .map(|v1| encode_cbor(&state::StoredUpstreamFault::from(v1))),
        ["upstream", _, _usage_key] => {
            let (window, recorded_at, cost): (_, _, CostV1) = decode_postcard(bytes)?;
            let cost = cost.into();
            Some(encode_cbor(&state::StoredUsageRecord {
                window,
                recorded_at,
                cost,
            }))
        }
        _ => None,
    })
}

fn migrate_alerts(bytes: &[u8]) -> Option<Vec<u8>> {
    let v1: Vec<(usize, Option<&str>, &str)> = decode_postcard(bytes)?;
    let alerts = v1.into_iter().map(|(kind, upstream, text)| {
        Some(MigratedAlert {
            kind: ALERT_KINDS.get(kind)?,
            upstream,
            text,
        })
    });
    Some(encode_cbor(&alerts.collect::<Option<Vec<_>>>()?))
}

impl From<RecipientV1> for scheduler::Recipient {
    fn from(v1: RecipientV1) -> Self {
        Self {
            state: match v1.state {
                RecipientStateV1::Pending {
                    attempt_count,
                    due_at,
                    retry_after_deadline,
                    total_backoff,
                } => RecipientState::Pending(scheduler::Deferral {
                    attempt_count,
                    due_at: MonotonicTime(due_at),
                    retry_after_deadline: MonotonicTime(retry_after_deadline),
                    first_deferred_at: envelope::estimate_first_deferral(due_at, total_backoff),
                }),
                RecipientStateV1::Delivered => RecipientState::Delivered,
                RecipientStateV1::Failed => RecipientState::Failed,
                RecipientStateV1::Aliased => RecipientState::Aliased,
            },
            reply: v1.reply,
            is_from_alias: v1.is_from_alias,
            ..Self::new(v1.address)
        }
    }
}

impl From<HeaderSummaryV1> for scheduler::HeaderSummary {
    fn from(v1: HeaderSummaryV1) -> Self {
        Self {
            from: v1.from,
            subject: v1.subject,
            message_id: v1.message_id,
            header_len: v1.header_len,
            is_8bit: v1.is_8bit,
            has_utf8_header: v1.has_utf8_header,
            is_dsn: v1.is_dsn,
        }
    }
}

impl From<DeliveryStateV1> for scheduler::DeliveryState {
    fn from(v1: DeliveryStateV1) -> Self {
        Self {
            is_held: v1.is_held,
            refusals: scheduler::RefusalCount {
                count: v1.refusal_count,
                last_refused_at: MonotonicTime(v1.last_refused_at),
            },
            not_before: MonotonicTime(v1.not_before),
            unconfirmed_submission: v1.unconfirmed_submission.map(|(upstream, recipients)| {
                UnconfirmedSubmission {
                    upstream: UpstreamId(upstream.into()),
                    recipients: recipients.into_iter().map(RecipientId).collect(),
                    first_sent_at: None,
                }
            }),
            max_recipients: v1.max_recipients,
            encoding_overhead: v1.encoding_overhead,
            failed_at: v1.failed_at.map(MonotonicTime),
            was_retried_after_failure: v1.was_retried_after_failure,
            // In 0.1.0, a manual retry sent the message even if it had expired.
            ignores_expiry: v1.was_retried_after_failure,
            lane_changed_at: None,
            ..Self::default()
        }
    }
}

impl From<CostV1> for state::StoredCost {
    fn from(v1: CostV1) -> Self {
        Self::from(rate_limit::Cost {
            messages: v1.messages,
            recipients: v1.recipients,
            bytes: v1.bytes,
            ..rate_limit::Cost::ZERO
        })
    }
}

impl From<UpstreamFaultV1> for state::StoredUpstreamFault {
    fn from(v1: UpstreamFaultV1) -> Self {
        Self {
            kind: match v1.kind {
                UpstreamFaultKindV1::Throttled => state::StoredUpstreamFaultKind::Throttled,
                UpstreamFaultKindV1::Unreachable => state::StoredUpstreamFaultKind::Unreachable,
                UpstreamFaultKindV1::Refused => state::StoredUpstreamFaultKind::Refused,
            },
            reason: v1.reason,
            since: v1.since,
            retry_after_deadline: v1.retry_after_deadline,
        }
    }
}
