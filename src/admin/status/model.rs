//! The relay's status, from which `status`, `drain`, alerts, metrics and the console are rendered.
//! It contains no message data, but a provider's reply or a problem text may contain an address.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use scheduler::Lane;
use scheduler::rate_limit::{LimitUnit, SharedLimiterStatus};

pub use crate::delivery::{QueueTimeHistogram, SendRateSeries};
use crate::duration::format_duration_short;
use crate::problem::Problem;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RelayStatus {
    /// False if the spool was opened by a command that does not send mail.
    pub running: bool,
    pub hostname: String,
    pub paused: bool,
    /// The number of messages still to be sent, including in-flight and deferred messages.
    pub queued: u64,
    pub deferred: u64,
    /// The number of messages waiting for their `X-Pacer-Send-At` time. Not included in `queued`.
    pub scheduled: u64,
    /// The number of messages that `sendmail` wrote to the drop directory and that are not yet
    /// imported.
    pub dropped_off: u64,
    pub held: u64,
    /// The number of retained messages with a permanently failed recipient.
    pub failed: u64,
    /// The number of files in the spool's `damaged` directory.
    pub damaged: usize,
    pub lanes: BTreeMap<Lane, u64>,
    pub oldest_seconds: Option<f64>,
    /// Estimated time until the queue is empty. `None` if waiting alone will not empty it.
    pub empty_in_seconds: Option<f64>,
    /// Like `empty_in_seconds`, but excluding deferred messages.
    pub all_but_deferred_in_seconds: Option<f64>,
    /// Whether at least some queued mail will be sent without operator action.
    pub will_move: bool,
    pub free_disk_bytes: u64,
    /// The reason that new mail is refused, or `None` if it is accepted.
    pub not_accepting: Option<String>,
    pub problems: Vec<Problem>,
    pub upstreams: Vec<UpstreamStatus>,
    /// One entry per `[[sender]]`.
    pub senders: Vec<SenderStatus>,
}

/// Message counts of one `[[sender]]`. All except `waiting` are totals since the relay started.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SenderStatus {
    pub name: String,
    pub accepted: u64,
    pub sent: u64,
    pub failed: u64,
    pub waiting: u64,
    pub limits: Vec<LimitStatus>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UpstreamStatus {
    pub name: String,
    pub state: UpstreamAvailability,
    pub resumes_in_seconds: f64,
    pub queued: u64,
    /// Human-readable description of the upstream's fault, or of why its mail is waiting.
    pub why: Option<String>,
    /// Human-readable remarks: failover to a standby, a reduced rate, or advice on increasing
    /// throughput.
    pub notes: Vec<String>,
    pub connections: usize,
    pub limits: Vec<LimitStatus>,
    pub sharing: Option<SharedLimiterStatus>,
    /// Submission counts since the relay started, keyed by `sent` or by refusal class.
    pub outcomes: BTreeMap<String, u64>,
    pub time_in_queue: QueueTimeHistogram,
    pub sends: SendRateSeries,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum UpstreamAvailability {
    Ready,
    /// Throttled by the provider, not by the relay's own rate limits.
    Throttled,
    Unreachable,
    Refused,
    Paused,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LimitStatus {
    /// Human-readable limit, such as `100 messages per minute`.
    pub limit: String,
    pub unit: LimitUnit,
    pub quota: u64,
    pub left: u64,
}

impl RelayStatus {
    /// Returns a string such as `800 low` for each non-empty lane.
    pub fn format_lane_counts(&self) -> Vec<String> {
        let lanes = self.lanes.iter().filter(|(_, count)| **count > 0);
        lanes
            .map(|(lane, count)| format!("{count} {}", lane.as_str()))
            .collect()
    }

    pub fn format_summary_line(&self) -> String {
        let mut line = format!("{} queued", self.queued);
        if let Some(seconds) = self.empty_in_seconds.filter(|&seconds| seconds >= 1.0) {
            line += &format!(", gone in about {}", format_duration_short(seconds));
        }
        if self.failed > 0 {
            line += &format!(", {} failed", self.failed);
        }
        self.upstreams.iter().fold(line, |line, upstream| {
            format!("{line}; {}", upstream.format_headline())
        })
    }
}

impl UpstreamStatus {
    pub fn format_headline(&self) -> String {
        let headline = match self.state {
            UpstreamAvailability::Refused => format!("{} has refused us", self.name),
            state => format!("{} is {}", self.name, state.as_str()),
        };
        match self.resumes_in_seconds {
            _ if self.state == UpstreamAvailability::Paused => headline,
            0.0 => headline,
            seconds => format!("{headline}, next try in {}", format_duration_short(seconds)),
        }
    }
}

impl UpstreamAvailability {
    pub const ALL: [UpstreamAvailability; 5] = [
        UpstreamAvailability::Ready,
        UpstreamAvailability::Throttled,
        UpstreamAvailability::Unreachable,
        UpstreamAvailability::Refused,
        UpstreamAvailability::Paused,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            UpstreamAvailability::Ready => "ready",
            UpstreamAvailability::Throttled => "throttled",
            UpstreamAvailability::Unreachable => "unreachable",
            UpstreamAvailability::Refused => "refused",
            UpstreamAvailability::Paused => "paused",
        }
    }
}
