//! The stored form of the scheduler's saved state: many small metadata entries, so that each change
//! writes few bytes.
//!
//! The keys and the field numbers are part of the spool format. The components of a key are joined
//! by tabs, which cannot occur in a name.
//!
//! | Key | Value |
//! | --- | --- |
//! | `paused` | a boolean |
//! | `upstream` or `sender`, the name, `open` | [`StoredCost`] |
//! | `upstream` or `sender`, the name, `spend <window in ms> <bucket>` | [`StoredUsageRecord`] |
//! | `upstream`, the name, `trouble` or `batch trouble` | [`StoredUpstreamFault`] |
//! | `batch`, the idempotency key | [`StoredBatch`] |

use std::collections::HashSet;
use std::time::Duration;

use minicbor::{Decode, Encode, decode};
use scheduler::rate_limit::{self, Channel, Usage};
use scheduler::{
    BatchKey, BudgetOwner, MonotonicTime, RecipientId, SavedBatch, SavedState, SenderId,
    StateChange, UpstreamId,
};
use spool::{LogSequenceNumber, Result, Spool};

use super::cbor::encode_cbor;
use super::conversions::{to_message_id, to_spool_id};

#[derive(Encode, Decode)]
#[cbor(map)]
pub struct StoredCost {
    #[n(0)]
    messages: u64,
    #[n(1)]
    recipients: u64,
    #[n(2)]
    bytes: u64,
    #[n(3)]
    batches: u64,
    #[n(4)]
    batched_messages: u64,
}

#[derive(Encode, Decode)]
#[cbor(map)]
pub struct StoredUsageRecord {
    #[n(0)]
    pub window: Duration,
    #[n(1)]
    pub recorded_at: Duration,
    #[n(2)]
    pub cost: StoredCost,
}

#[derive(Encode, Decode)]
#[cbor(map)]
pub struct StoredUpstreamFault {
    #[n(0)]
    pub kind: StoredUpstreamFaultKind,
    #[n(1)]
    pub reason: String,
    #[n(2)]
    pub since: Duration,
    #[n(3)]
    pub retry_after_deadline: Duration,
}

#[derive(Encode, Decode)]
#[cbor(index_only)]
pub enum StoredUpstreamFaultKind {
    #[n(0)]
    Throttled,
    #[n(1)]
    Unreachable,
    #[n(2)]
    Refused,
}

#[derive(Encode, Decode)]
#[cbor(map)]
struct StoredBatch {
    #[cbor(n(0), with = "minicbor::bytes")]
    key: [u8; 16],
    #[n(1)]
    upstream: String,
    #[n(2)]
    members: Vec<StoredBatchMember>,
    #[n(3)]
    first_sent_at: Duration,
    #[n(4)]
    accepted_replies: Option<Vec<String>>,
}

#[derive(Encode, Decode)]
#[cbor(map)]
struct StoredBatchMember {
    #[n(0)]
    id: spool::SpoolId,
    #[n(1)]
    recipients: Vec<u32>,
}

pub fn load_state(spool: &Spool) -> Result<SavedState> {
    let mut state = SavedState::default();
    for (key, value) in spool.list_metadata("") {
        let to_upstream_id = |name: &str| UpstreamId(name.into());
        match *key.split('\t').collect::<Vec<_>>() {
            ["paused"] => state.is_paused = decode(&value)?,
            ["batch", _] => state.batches.push(decode::<StoredBatch>(&value)?.into()),
            ["upstream", name, key_suffix @ ("trouble" | "batch trouble")] => {
                let channel = if key_suffix == "trouble" {
                    Channel::Single
                } else {
                    Channel::Batch
                };
                let fault = decode::<StoredUpstreamFault>(&value)?.into();
                state.faults.insert((to_upstream_id(name), channel), fault);
            }
            ["upstream", name, key_suffix] => {
                let owner = BudgetOwner::Upstream(to_upstream_id(name));
                load_usage_entry(state.usage.entry(owner).or_default(), key_suffix, &value)?;
            }
            ["sender", name, key_suffix] => {
                let owner = BudgetOwner::Sender(SenderId(name.into()));
                load_usage_entry(state.usage.entry(owner).or_default(), key_suffix, &value)?;
            }
            _ => {}
        }
    }
    for usage in state.usage.values_mut() {
        for usage_records in usage.records.values_mut() {
            usage_records.sort_by_key(|usage_record| usage_record.recorded_at);
        }
    }
    state.batches.sort_by_key(|batch| batch.first_sent_at);
    Ok(state)
}

fn load_usage_entry(usage: &mut Usage, key_suffix: &str, value: &[u8]) -> Result<()> {
    if key_suffix == "open" {
        usage.reserved = decode::<StoredCost>(value)?.into();
    } else if key_suffix.starts_with("spend ") {
        let usage_record: StoredUsageRecord = decode(value)?;
        let usage_records = usage.records.entry(usage_record.window).or_default();
        usage_records.push(rate_limit::UsageRecord {
            recorded_at: MonotonicTime(usage_record.recorded_at),
            cost: usage_record.cost.into(),
        });
    }
    Ok(())
}

pub fn save_state_change(spool: &Spool, change: &StateChange) -> LogSequenceNumber {
    match change {
        StateChange::Paused(is_paused) => {
            spool.set_metadata("paused".into(), Some(encode_cbor(is_paused)))
        }
        StateChange::UsageReplaced(owner, usage) => replace_usage(spool, owner, usage),
        StateChange::UsageUpdated(owner, usage) => save_usage(spool, owner, usage),
        StateChange::Fault(upstream, channel, fault) => {
            let key = match channel {
                Channel::Single => format!("upstream\t{upstream}\ttrouble"),
                Channel::Batch => format!("upstream\t{upstream}\tbatch trouble"),
            };
            let fault = fault.as_ref().map(StoredUpstreamFault::from);
            spool.set_metadata(key, fault.as_ref().map(encode_cbor))
        }
        StateChange::Batch(batch) => spool.set_metadata(
            format_batch_key(batch.key),
            Some(encode_cbor(&StoredBatch::from(batch))),
        ),
        StateChange::BatchResolved(key) => spool.set_metadata(format_batch_key(*key), None),
    }
}

/// Replaces all usage records of `owner`. The new records are written before the old ones are
/// removed, so that a crash in between overcounts usage and never undercounts it.
fn replace_usage(spool: &Spool, owner: &BudgetOwner, usage: &Usage) -> LogSequenceNumber {
    let mut lsn = save_usage(spool, owner, usage);
    let current_keys: HashSet<_> = iter_usage_entries(owner, usage)
        .map(|(key, _)| key)
        .collect();
    for (key, _) in spool.list_metadata(&format_owner_key(owner, format_args!("spend "))) {
        if !current_keys.contains(&key) {
            lsn = spool.set_metadata(key, None);
        }
    }
    lsn
}

/// Writes the usage records before the reserved cost, so that a crash in between overcounts usage.
fn save_usage(spool: &Spool, owner: &BudgetOwner, usage: &Usage) -> LogSequenceNumber {
    for (key, usage_record) in iter_usage_entries(owner, usage) {
        spool.set_metadata(key, Some(encode_cbor(&usage_record)));
    }
    let reserved = encode_cbor(&StoredCost::from(usage.reserved));
    spool.set_metadata(
        format_owner_key(owner, format_args!("open")),
        Some(reserved),
    )
}

fn iter_usage_entries(
    owner: &BudgetOwner,
    usage: &Usage,
) -> impl Iterator<Item = (String, StoredUsageRecord)> {
    usage
        .records
        .iter()
        .flat_map(move |(&window, usage_records)| {
            usage_records.iter().map(move |usage_record| {
                let key_suffix = format_args!(
                    "spend {} {}",
                    window.as_millis(),
                    usage_record.compute_bucket_index(window)
                );
                let stored_record = StoredUsageRecord {
                    window,
                    recorded_at: usage_record.recorded_at.0,
                    cost: usage_record.cost.into(),
                };
                (format_owner_key(owner, key_suffix), stored_record)
            })
        })
}

fn format_owner_key(owner: &BudgetOwner, key_suffix: std::fmt::Arguments) -> String {
    match owner {
        BudgetOwner::Upstream(name) => format!("upstream\t{name}\t{key_suffix}"),
        BudgetOwner::Sender(name) => format!("sender\t{name}\t{key_suffix}"),
    }
}

fn format_batch_key(key: BatchKey) -> String {
    format!("batch\t{key}")
}

impl From<rate_limit::Cost> for StoredCost {
    fn from(cost: rate_limit::Cost) -> StoredCost {
        StoredCost {
            messages: cost.messages,
            recipients: cost.recipients,
            bytes: cost.bytes,
            batches: cost.batches,
            batched_messages: cost.batched_messages,
        }
    }
}

impl From<StoredCost> for rate_limit::Cost {
    fn from(cost: StoredCost) -> Self {
        Self {
            messages: cost.messages,
            recipients: cost.recipients,
            bytes: cost.bytes,
            batches: cost.batches,
            batched_messages: cost.batched_messages,
        }
    }
}

impl From<&scheduler::UpstreamFault> for StoredUpstreamFault {
    fn from(fault: &scheduler::UpstreamFault) -> StoredUpstreamFault {
        StoredUpstreamFault {
            kind: match fault.kind {
                scheduler::UpstreamFaultKind::Throttled => StoredUpstreamFaultKind::Throttled,
                scheduler::UpstreamFaultKind::Unreachable => StoredUpstreamFaultKind::Unreachable,
                scheduler::UpstreamFaultKind::Refused => StoredUpstreamFaultKind::Refused,
            },
            reason: fault.reason.clone(),
            since: fault.since.0,
            retry_after_deadline: fault.retry_after_deadline.0,
        }
    }
}

impl From<StoredUpstreamFault> for scheduler::UpstreamFault {
    fn from(fault: StoredUpstreamFault) -> Self {
        Self {
            kind: match fault.kind {
                StoredUpstreamFaultKind::Throttled => scheduler::UpstreamFaultKind::Throttled,
                StoredUpstreamFaultKind::Unreachable => scheduler::UpstreamFaultKind::Unreachable,
                StoredUpstreamFaultKind::Refused => scheduler::UpstreamFaultKind::Refused,
            },
            reason: fault.reason,
            since: MonotonicTime(fault.since),
            retry_after_deadline: MonotonicTime(fault.retry_after_deadline),
        }
    }
}

impl From<&SavedBatch> for StoredBatch {
    fn from(batch: &SavedBatch) -> StoredBatch {
        let members = batch
            .members
            .iter()
            .map(|(id, recipients)| StoredBatchMember {
                id: to_spool_id(*id),
                recipients: recipients.iter().map(|id| id.0).collect(),
            });
        StoredBatch {
            key: batch.key.0.to_be_bytes(),
            upstream: batch.upstream.to_string(),
            members: members.collect(),
            first_sent_at: batch.first_sent_at.0,
            accepted_replies: batch.accepted_replies.clone(),
        }
    }
}

impl From<StoredBatch> for SavedBatch {
    fn from(batch: StoredBatch) -> SavedBatch {
        let members = batch.members.into_iter().map(|member| {
            let recipients = member.recipients.into_iter().map(RecipientId);
            (to_message_id(member.id), recipients.collect())
        });
        SavedBatch {
            key: BatchKey(u128::from_be_bytes(batch.key)),
            upstream: UpstreamId(batch.upstream.into()),
            members: members.collect(),
            first_sent_at: MonotonicTime(batch.first_sent_at),
            accepted_replies: batch.accepted_replies,
        }
    }
}
