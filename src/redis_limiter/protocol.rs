//! The JSON messages between a relay and `limiter.lua`. Times are in milliseconds. The serialized
//! field names must match the script, which also stores some of them in Redis.

use std::collections::HashMap;
use std::time::Duration;

use scheduler::MonotonicTime;
use scheduler::rate_limit::{BurstLimiter, Cost, Limit, LimitUnit, ReserveAccess, UsageRecord};
use serde::{Deserialize, Serialize};

pub const LIMITER_SCRIPT: &str = include_str!("limiter.lua");

/// The script's input: one relay's usage and slot requests for one upstream or sender.
#[derive(Serialize)]
pub struct MemberReport {
    pub relay: String,
    /// Whether `limits` lists every usage record in the window. Required if Redis has no record of
    /// this relay, or has evicted usage records.
    pub is_complete: bool,
    pub limits: Vec<LimitReport>,
    /// Quota that is reserved for submissions in flight.
    pub open: CostReport,
    pub channels: [ChannelReport; 2],
}

#[derive(Serialize)]
pub struct LimitReport {
    name: String,
    quota: u64,
    /// The name of the [`CostReport`] field that this limit counts.
    #[serde(rename = "counts")]
    unit: &'static str,
    window: u128,
    /// The usable part of the quota for each [`ReserveAccess`] level.
    allowances: [u64; 3],
    #[serde(rename = "spread")]
    #[serde(skip_serializing_if = "Option::is_none")]
    burst_limit: Option<BurstReport>,
    #[serde(rename = "spends")]
    usage_records: Vec<UsageReport>,
}

/// Parameters of the burst limiter: `burst` units at once, and one more every `step` milliseconds.
#[derive(Serialize)]
struct BurstReport {
    burst: u64,
    step: f64,
}

#[derive(Serialize)]
struct UsageReport {
    /// A string, because a Lua number would lose precision.
    serial: String,
    units: u64,
    ends_in: f64,
}

#[derive(Serialize)]
pub struct CostReport {
    singles: u64,
    messages: u64,
    recipients: u64,
    bytes: u64,
    batches: u64,
}

#[derive(Serialize)]
pub struct ChannelReport {
    pub is_busy: bool,
    #[serde(rename = "want")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request: Option<SlotRequestReport>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub delay: Option<DelayReport>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub throttled_for: Option<f64>,
    /// The number of submissions that the provider accepted since the last report.
    pub accepted: u64,
    /// Pacing time to refund, accumulated since the last report.
    pub refund: f64,
}

#[derive(Serialize)]
pub struct SlotRequestReport {
    pub cost: CostReport,
    /// Index into `allowances`, starting at 1 as in Lua.
    #[serde(rename = "reach")]
    pub reserve_access: usize,
    pub is_urgent: bool,
    /// Whether this request moves ahead of those that were queued earlier.
    #[serde(rename = "goes_first")]
    pub has_precedence: bool,
    /// The pacing time that one slot is charged. Zero while pacing is inactive.
    #[serde(rename = "price")]
    pub slot_interval: f64,
    /// How far into the future urgent requests can move the next paced slot.
    #[serde(rename = "longest_debt")]
    pub max_pacing_delay: f64,
}

/// A retry delay that this relay received. A `remaining` of zero cancels the delay.
#[derive(Serialize)]
pub struct DelayReport {
    pub reason: String,
    #[serde(rename = "left")]
    pub remaining: f64,
}

/// The script's output.
#[derive(Deserialize)]
pub struct LimiterResponse {
    pub relays: usize,
    /// This relay's zero-based index among the live relays, ordered by name.
    pub rank: usize,
    /// The cluster's usage by limit name, excluding the grants in this response.
    used: HashMap<String, f64>,
    pub channels: [ChannelResponse; 2],
}

#[derive(Deserialize)]
pub struct ChannelResponse {
    /// The number of slots granted, each for the requested cost. If it is zero, `wait` is the
    /// expected delay and `blocking_limit` is its cause.
    pub granted: u64,
    pub wait: f64,
    #[serde(rename = "tightest")]
    pub blocking_limit: Option<String>,
    /// This field and those below describe the other relays.
    #[serde(rename = "others_busy")]
    pub busy_peer_count: u64,
    pub accepted: u64,
    pub throttled_for: Option<f64>,
    pub delay: Option<PeerDelay>,
}

/// A retry delay that another relay received or cancelled.
#[derive(Deserialize)]
pub struct PeerDelay {
    /// The end time on Redis's clock. Used only to identify the delay.
    #[serde(rename = "ends")]
    pub ends_at: f64,
    #[serde(rename = "left")]
    pub remaining: f64,
    pub reason: String,
    #[serde(rename = "is_lifted")]
    pub is_cancelled: bool,
}

impl MemberReport {
    /// Returns the script's `KEYS`. The braces are a hash tag, which keeps all keys of `owner_key`
    /// on one shard if a proxy shards them.
    pub fn list_redis_keys(&self, owner_key: &str) -> Vec<String> {
        let state_key = format!("smtp-pacer:2:{{{owner_key}}}");
        let list_limit_keys = |limit: &LimitReport| {
            ["ends", "sizes", "starts"].map(|suffix| format!("{state_key}:{}:{suffix}", limit.name))
        };
        let limit_keys = self.limits.iter().flat_map(list_limit_keys);
        std::iter::once(state_key.clone())
            .chain(limit_keys)
            .collect()
    }
}

impl LimitReport {
    pub fn new(
        limit: Limit,
        reserve: f64,
        records: &[UsageRecord],
        now: MonotonicTime,
    ) -> LimitReport {
        let build_usage_report = |record: &UsageRecord| UsageReport {
            serial: record.compute_bucket_sequence(limit.window).to_string(),
            units: record.cost.count_units(&limit),
            ends_in: to_millis(record.recorded_at + limit.window - now),
        };
        let entries = records.iter().map(build_usage_report);
        LimitReport {
            name: format_limit_name(&limit),
            quota: limit.quota,
            unit: match limit.unit {
                LimitUnit::Messages if !limit.is_long() => "singles",
                unit => unit.as_str(),
            },
            window: limit.window.as_millis(),
            allowances: [
                ReserveAccess::Backlog,
                ReserveAccess::Normal,
                ReserveAccess::High,
            ]
            .map(|reserve_access| reserve_access.compute_allowance(&limit, reserve)),
            burst_limit: BurstLimiter::new(limit).map(|burst_limiter| BurstReport {
                burst: burst_limiter.get_burst_size(),
                step: to_millis(limit.window) / burst_limiter.count_steps() as f64,
            }),
            usage_records: entries.filter(|entry| entry.ends_in > 0.0).collect(),
        }
    }
}

impl From<Cost> for CostReport {
    fn from(cost: Cost) -> CostReport {
        CostReport {
            singles: cost.messages,
            messages: cost.messages.saturating_add(cost.batched_messages),
            recipients: cost.recipients,
            bytes: cost.bytes,
            batches: cost.batches,
        }
    }
}

impl LimiterResponse {
    pub fn get_usage(&self, limit: &Limit) -> Option<u64> {
        self.used
            .get(&format_limit_name(limit))
            .map(|used| *used as u64)
    }
}

/// Returns the name of `limit` in Redis. It omits the quota, so that changing the quota preserves
/// the recorded usage.
pub fn format_limit_name(limit: &Limit) -> String {
    format!("{}/{}ms", limit.unit.as_str(), limit.window.as_millis())
}

pub fn to_millis(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1000.0
}

pub fn from_millis(millis: f64) -> Duration {
    Duration::try_from_secs_f64(millis / 1000.0).unwrap_or_default()
}
