//! Implements the scheduler's [`RateLimiter`] trait for a [`ClusterMember`], which is shared with
//! the task that reports to Redis.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use scheduler::MonotonicTime;
use scheduler::rate_limit::{
    Channel, Cost, Limit, LocalRateLimiter, QuotaPriority, RateLimitWait, RateLimiter, ReducedRate,
    ReportedQuota, ReserveAccess, SharedLimiterStatus, Usage,
};
use tokio::sync::Notify;

use super::member::ClusterMember;

/// A rate limiter whose quota is shared through Redis. Dropping it stops its reporter task.
pub struct RedisRateLimiter {
    pub member: Arc<Mutex<ClusterMember>>,
    /// Notifies the reporter task that the next report may be due earlier.
    pub changed: Arc<Notify>,
}

pub fn lock_member(member: &Mutex<ClusterMember>) -> MutexGuard<'_, ClusterMember> {
    member.lock().unwrap_or_else(PoisonError::into_inner)
}

impl RedisRateLimiter {
    pub fn new(member: ClusterMember) -> RedisRateLimiter {
        RedisRateLimiter {
            member: Arc::new(member.into()),
            changed: Arc::default(),
        }
    }

    /// Applies `update` to the member, and notifies the reporter task if that makes the next report
    /// due earlier.
    fn update_member<T>(&self, update: impl FnOnce(&mut ClusterMember) -> T) -> T {
        let mut member = lock_member(&self.member);
        let report_due_at = member.compute_next_report_time();
        let result = update(&mut member);
        if member.compute_next_report_time() < report_due_at {
            self.changed.notify_one();
        }
        result
    }
}

impl Drop for RedisRateLimiter {
    fn drop(&mut self) {
        self.changed.notify_one();
    }
}

fn list_local_limiters(member: &mut ClusterMember) -> impl Iterator<Item = &mut LocalRateLimiter> {
    let fallback_limiter = member
        .fallback
        .as_mut()
        .map(|fallback| &mut fallback.limiter);
    std::iter::once(&mut member.local_limiter).chain(fallback_limiter)
}

impl RateLimiter for RedisRateLimiter {
    fn check_quota(
        &mut self,
        cost: Cost,
        priority: QuotaPriority,
        now: MonotonicTime,
    ) -> Result<(), RateLimitWait> {
        self.update_member(|member| member.check_quota(cost, priority, now))
    }

    fn reserve_quota(&mut self, cost: Cost, priority: QuotaPriority, now: MonotonicTime) {
        self.update_member(|member| {
            list_local_limiters(member)
                .for_each(|limiter| limiter.reserve_quota(cost, priority, now));
            member.slot_requests[cost.get_channel() as usize].consume_slot(cost);
        });
    }

    fn settle_reservation(&mut self, reserved: Cost, consumed: Cost, now: MonotonicTime) {
        self.update_member(|member| {
            list_local_limiters(member)
                .for_each(|limiter| limiter.settle_reservation(reserved, consumed, now));
            let updates = &mut member.peer_updates[reserved.get_channel() as usize];
            let refund = member
                .local_limiter
                .get_pacer_mut(reserved.get_channel())
                .compute_refund(reserved, consumed, now);
            updates.refund = updates.refund.saturating_add(refund);
            updates.accepted_count += u64::from(consumed != Cost::ZERO);
            member.mark_changed(now);
        });
    }

    fn mark_idle(&mut self, channel: Channel) {
        self.update_member(|member| {
            let request_state = &mut member.slot_requests[channel as usize];
            request_state.pending = None;
            request_state.was_last_grant_urgent = false;
            if std::mem::take(&mut member.peer_updates[channel as usize].is_busy) {
                member.mark_changed(MonotonicTime::NEVER);
            }
        });
    }

    fn enable_even_pacing(&mut self, channel: Channel) {
        list_local_limiters(&mut lock_member(&self.member))
            .for_each(|limiter| limiter.enable_even_pacing(channel));
    }

    fn record_throttle(&mut self, channel: Channel, resumes_at: MonotonicTime, now: MonotonicTime) {
        self.update_member(|member| {
            list_local_limiters(member)
                .for_each(|limiter| limiter.record_throttle(channel, resumes_at, now));
            member.peer_updates[channel as usize].throttled_until = Some(resumes_at);
            member.mark_changed(now);
        });
    }

    fn apply_reported_quota(&mut self, reported_quota: ReportedQuota, now: MonotonicTime) {
        self.update_member(|member| {
            let previous_quota = member.local_limiter.get_effective_quota();
            member
                .local_limiter
                .apply_reported_quota(reported_quota, now);
            if member.local_limiter.get_effective_quota() != previous_quota {
                member.handle_limit_change(now);
            }
        });
    }

    fn compute_allowance(&self, limit: &Limit, reserve_access: ReserveAccess) -> u64 {
        lock_member(&self.member)
            .local_limiter
            .compute_allowance(limit, reserve_access)
    }

    fn get_usage(&self) -> Usage {
        lock_member(&self.member).local_limiter.get_usage()
    }

    fn get_latest_usage(&self) -> Usage {
        lock_member(&self.member).local_limiter.get_latest_usage()
    }

    fn list_remaining_quota(&mut self, now: MonotonicTime) -> Vec<(Limit, u64)> {
        let member = &mut *lock_member(&self.member);
        let mut remaining_by_limit = member.local_limiter.list_remaining_quota(now);
        if let Some(fallback) = &mut member.fallback {
            for ((_, remaining), fallback_remaining) in remaining_by_limit
                .iter_mut()
                .zip(fallback.compute_remaining(&mut member.local_limiter, now))
            {
                *remaining = fallback_remaining.min(*remaining);
            }
        }
        for ((limit, remaining), (_, local_usage)) in remaining_by_limit
            .iter_mut()
            .zip(member.local_limiter.list_used_quota(now))
        {
            let peer_usage = member
                .snapshot
                .find_limit(limit, now)
                .map_or(0, |snapshot| snapshot.peer_usage);
            *remaining = limit
                .quota
                .saturating_sub(local_usage + peer_usage)
                .min(*remaining);
        }
        remaining_by_limit
    }

    /// Assumes that the relays that are currently busy remain busy.
    fn estimate_drain_time(&mut self, cost: Cost, now: MonotonicTime) -> Duration {
        let member = &mut *lock_member(&self.member);
        if let Some(fallback) = &mut member.fallback {
            return fallback.limiter.estimate_drain_time(cost, now);
        }
        let channel = cost.get_channel();
        let last_response = member.last_response.as_ref();
        let busy_peer_count = last_response.map_or(0, |(response, _)| {
            response.channels[channel as usize].busy_peer_count
        });
        let first_slot_delay = member
            .get_expected_wait(channel)
            .map(|wait| wait.until - now);
        let total_duration = member
            .local_limiter
            .estimate_drain_time(cost * busy_peer_count.saturating_add(1), now);
        total_duration.max(first_slot_delay.unwrap_or_default())
    }

    fn get_reduced_rate(&self, channel: Channel, now: MonotonicTime) -> Option<ReducedRate> {
        lock_member(&self.member)
            .local_limiter
            .get_reduced_rate(channel, now)
    }

    fn publish_retry_after(
        &mut self,
        channel: Channel,
        reason: &str,
        until: MonotonicTime,
        now: MonotonicTime,
    ) {
        self.update_member(|member| {
            if member.peer_updates[channel as usize].set_delay(reason, until, now) {
                member.mark_changed(MonotonicTime::ZERO);
            }
        });
    }

    fn get_shared_retry_after(&self, channel: Channel) -> Option<(String, MonotonicTime)> {
        lock_member(&self.member).peer_updates[channel as usize]
            .peer_delay
            .clone()
    }

    fn get_shared_status(&self) -> Option<SharedLimiterStatus> {
        let member = lock_member(&self.member);
        Some(SharedLimiterStatus {
            relays: member.snapshot.membership.relay_count,
            problem: member.get_fallback_reason().map(String::from),
        })
    }
}
