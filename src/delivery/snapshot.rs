//! A point-in-time view of delivery state.

use std::collections::HashMap;

use scheduler::rate_limit::{Limit, LimitUnit};
use scheduler::{MonotonicTime, SchedulerOverview, SenderId, UpstreamId};
use serde::{Deserialize, Serialize};
use spool::MessageCounts;

use super::statistics::{ConsecutiveFailures, SenderCounts};
use crate::redis_limiter::RedisOutage;

/// The delivery state that the `status` command reports.
pub struct DeliverySnapshot {
    pub taken_at: MonotonicTime,
    pub message_counts: MessageCounts,
    pub is_sending: bool,
    pub is_paused: bool,
    pub overview: SchedulerOverview,
    pub upstreams: HashMap<UpstreamId, UpstreamTraffic>,
    pub senders: Vec<SenderTraffic>,
    pub consecutive_failures: Option<ConsecutiveFailures>,
    pub redis_outage: Option<RedisOutage>,
}

/// Connection count and delivery statistics of one upstream.
pub struct UpstreamTraffic {
    pub connection_count: usize,
    pub outcomes: Vec<(&'static str, u64)>,
    pub time_in_queue: QueueTimeHistogram,
    pub send_histogram: SendRateSeries,
}

/// Message counts and remaining quota of one sender.
pub struct SenderTraffic {
    pub id: SenderId,
    pub counts: SenderCounts,
    /// Each of the sender's limits, with its remaining units.
    pub limits: Vec<(Limit, u64)>,
}

/// A histogram of the time from arrival to delivery.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct QueueTimeHistogram {
    pub bounds_seconds: Vec<f64>,
    /// One count per bound, plus a final overflow bucket. The counts are not cumulative.
    pub counts: Vec<u64>,
    pub total_seconds: f64,
}

/// Time series of recent sends, measured against the limit with the shortest window.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SendRateSeries {
    pub unit: LimitUnit,
    pub quota: Option<u64>,
    pub window_seconds: f64,
    pub bars_per_window: u32,
    /// Units sent per time bucket, oldest first. The last bucket is incomplete.
    pub bars: Vec<u64>,
}
