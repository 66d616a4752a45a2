//! A relay's last snapshot of the cluster. It is stored in the spool, so that it survives a restart
//! while Redis is unavailable.

use std::time::Duration;

use minicbor::{Decode, Encode};
use scheduler::MonotonicTime;
use scheduler::rate_limit::{Limit, ReserveAccess};

use super::protocol::format_limit_name;

/// The number of relays in the cluster, and this relay's zero-based rank among them.
#[derive(Clone, Copy, Debug, PartialEq, Encode, Decode)]
pub struct ClusterMembership {
    #[n(0)]
    pub relay_count: usize,
    #[n(1)]
    pub rank: usize,
}

impl Default for ClusterMembership {
    fn default() -> ClusterMembership {
        ClusterMembership {
            relay_count: 1,
            rank: 0,
        }
    }
}

impl ClusterMembership {
    /// Returns this relay's share of `units`. The shares of all relays sum to exactly `units`.
    pub fn compute_share(self, units: u64) -> u64 {
        let relay_count = self.relay_count.max(1) as u64;
        units / relay_count + u64::from((self.rank as u64) < units % relay_count)
    }
}

/// The cluster's membership and usage at `taken_at`.
#[derive(Clone, Debug, Default, PartialEq, Encode, Decode)]
pub struct ClusterSnapshot {
    #[n(0)]
    pub membership: ClusterMembership,
    #[n(1)]
    pub taken_at: Duration,
    #[n(2)]
    pub limits: Vec<LimitSnapshot>,
}

/// The units of one limit that this relay and its peers had in use.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct LimitSnapshot {
    #[n(0)]
    pub name: String,
    #[n(1)]
    pub local_usage: u64,
    #[n(2)]
    pub peer_usage: u64,
}

impl ClusterSnapshot {
    /// Returns the time at which all usage of `limit` in this snapshot has expired.
    pub fn compute_expiry_time(&self, limit: &Limit) -> MonotonicTime {
        MonotonicTime(self.taken_at) + limit.window
    }

    /// Returns the usage of `limit`, or `None` if it is absent or has expired at `now`.
    pub fn find_limit(&self, limit: &Limit, now: MonotonicTime) -> Option<&LimitSnapshot> {
        let name = format_limit_name(limit);
        let snapshot = self.limits.iter().find(|snapshot| snapshot.name == name);
        snapshot.filter(|_| now < self.compute_expiry_time(limit))
    }

    /// Returns the maximum usage of `limit` that this relay may have without Redis: its usage at
    /// the snapshot, plus its share of the remainder.
    pub fn compute_ceiling(
        &self,
        limit: &Limit,
        reserve_access: ReserveAccess,
        reserve: f64,
        now: MonotonicTime,
    ) -> Option<u64> {
        let LimitSnapshot {
            local_usage,
            peer_usage,
            ..
        } = *self.find_limit(limit, now)?;
        let allowance = reserve_access
            .compute_allowance(limit, reserve)
            .saturating_sub(peer_usage);
        let remaining = allowance.saturating_sub(local_usage);
        Some(local_usage.min(allowance) + self.membership.compute_share(remaining))
    }

    /// Returns whether the membership or the peers' usage differs from `older`, which could then
    /// permit too much usage.
    pub fn supersedes_snapshot(&self, older: &ClusterSnapshot) -> bool {
        let list_peer_usage = |snapshot: &ClusterSnapshot| {
            Vec::from_iter(snapshot.limits.iter().map(|snapshot| snapshot.peer_usage))
        };
        self.membership != older.membership || list_peer_usage(self) != list_peer_usage(older)
    }
}
