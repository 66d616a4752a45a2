//! The rate limit that a relay applies while Redis is unavailable.
//!
//! Each relay may use what it had used at the last cluster snapshot, plus its share of the quota
//! that remained. New usage must also fit `quota / relay_count`, which is the only limit once the
//! snapshot is one window old.

use scheduler::MonotonicTime;
use scheduler::rate_limit::{
    Channel, Cost, Limit, LocalRateLimiter, Quota, QuotaPriority, RateLimitWait, RateLimiter,
    ReserveAccess, UsageRecord,
};

use super::snapshot::ClusterSnapshot;

pub struct FallbackLimiter {
    /// Why the fallback is active, as shown in the status.
    pub reason: String,
    /// Enforces `quota / relay_count` on the usage since the snapshot.
    pub limiter: LocalRateLimiter,
    snapshot: ClusterSnapshot,
    reserve: f64,
}

impl FallbackLimiter {
    pub fn new(
        reason: String,
        local_limiter: &mut LocalRateLimiter,
        snapshot: &ClusterSnapshot,
        now: MonotonicTime,
    ) -> FallbackLimiter {
        let Quota { limits, reserve } = local_limiter.get_effective_quota();
        let limits = limits
            .into_iter()
            .map(|limit| divide_limit(limit, snapshot.membership.relay_count));
        let quota = Quota {
            limits: limits.collect(),
            reserve,
        };
        let mut usage = local_limiter.get_usage();
        let snapshot_record = UsageRecord {
            recorded_at: MonotonicTime(snapshot.taken_at),
            cost: Cost::ZERO,
        };
        for (&window, records) in &mut usage.records {
            // The record that was current at the snapshot may consist mostly of older usage, which
            // the ceiling already counts.
            records.retain(|record| {
                record.compute_bucket_sequence(window)
                    > snapshot_record.compute_bucket_sequence(window)
            });
        }
        let mut limiter = LocalRateLimiter::new(&quota, &usage, now);
        for channel in Channel::ALL {
            if local_limiter.get_pacer_mut(channel).is_pacing_evenly(now) {
                limiter.enable_even_pacing(channel);
            }
        }
        FallbackLimiter {
            reason,
            limiter,
            snapshot: snapshot.clone(),
            reserve,
        }
    }

    /// Checks that `cost` fits both the snapshot's ceiling and `limiter`.
    pub fn check_quota(
        &mut self,
        local_limiter: &mut LocalRateLimiter,
        cost: Cost,
        priority: QuotaPriority,
        now: MonotonicTime,
    ) -> Result<(), RateLimitWait> {
        for (limit, used) in local_limiter.list_used_quota(now) {
            let units = cost.count_units(&limit);
            let ceiling =
                self.snapshot
                    .compute_ceiling(&limit, priority.reserve_access, self.reserve, now);
            let excess = ceiling.map_or(0, |ceiling| {
                used.saturating_add(units).saturating_sub(ceiling)
            });
            if units > 0 && excess > 0 {
                let available_at = local_limiter
                    .find_release_time(excess, &limit)
                    .unwrap_or(MonotonicTime::NEVER);
                return Err(RateLimitWait {
                    until: available_at.min(self.snapshot.compute_expiry_time(&limit)),
                    limit: Some(limit),
                });
            }
        }
        self.limiter.check_quota(cost, priority, now)
    }

    /// Returns the remaining units of each limit, in the order of `local_limiter`'s limits.
    pub fn compute_remaining(
        &mut self,
        local_limiter: &mut LocalRateLimiter,
        now: MonotonicTime,
    ) -> Vec<u64> {
        let compute_for_limit =
            |((limit, used), (_, fallback_remaining)): ((Limit, u64), (Limit, u64))| {
                let ceiling =
                    self.snapshot
                        .compute_ceiling(&limit, ReserveAccess::High, self.reserve, now);
                ceiling.map_or(fallback_remaining, |ceiling| {
                    ceiling.saturating_sub(used).min(fallback_remaining)
                })
            };
        let usage_pairs = local_limiter
            .list_used_quota(now)
            .into_iter()
            .zip(self.limiter.list_remaining_quota(now));
        usage_pairs.map(compute_for_limit).collect()
    }
}

/// Divides `limit` by `relay_count`. If the quota would be 0, uses a quota of 1 and a
/// proportionally longer window.
fn divide_limit(limit: Limit, relay_count: usize) -> Limit {
    match limit.quota / relay_count.max(1) as u64 {
        0 => Limit {
            quota: 1,
            window: limit.window * relay_count as u32 / limit.quota as u32,
            ..limit
        },
        quota => Limit { quota, ..limit },
    }
}
