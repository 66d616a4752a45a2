//! One relay's state machine for a shared quota: what to report to Redis and when, and what the
//! response permits. It reads no clock and performs no I/O.
//!
//! A submission needs a grant from Redis or, while Redis is unavailable, capacity in the
//! [`FallbackLimiter`]. In both cases it must also pass the relay's local limiter, whose usage
//! records are sufficient to rebuild the state in Redis. The local limiter also receives the other
//! relays' acceptances and throttles, so its adaptive rate is that of the whole cluster.

use std::mem::{replace, take};
use std::time::Duration;

use scheduler::MonotonicTime;
use scheduler::rate_limit::{
    Channel, Cost, Limit, LocalRateLimiter, QuotaPriority, RateLimitWait, RateLimiter,
};

use super::fallback::FallbackLimiter;
use super::peer_updates::PeerUpdates;
use super::protocol::{
    ChannelReport, LimitReport, LimiterResponse, MemberReport, SlotRequestReport,
    format_limit_name, from_millis, to_millis,
};
use super::slot_request::{SlotRequest, SlotRequestState};
use super::snapshot::{ClusterMembership, ClusterSnapshot, LimitSnapshot};

/// The interval between heartbeats. Must equal `HEARTBEAT_INTERVAL` in `limiter.lua`.
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
/// The maximum delay before a change is reported to Redis and an unused grant is returned.
const MAX_REPORT_DELAY: Duration = Duration::from_millis(100);
/// The minimum delay before a denied request is retried. At high rates slots accumulate during it,
/// so one call fetches several.
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(5);
/// How long to wait for the other relays to restore their usage after a Redis outage.
const REJOIN_GRACE_PERIOD: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, PartialEq)]
pub enum MemberRole {
    /// Limits an upstream. Sends heartbeats, from which the relays are counted.
    Upstream,
    /// Limits a sender. There may be thousands of senders, so it sends no reports while idle.
    Sender,
}

/// This relay's state for the shared quota of one upstream or sender.
pub struct ClusterMember {
    relay_name: String,
    role: MemberRole,
    pub local_limiter: LocalRateLimiter,
    pub fallback: Option<FallbackLimiter>,
    pub snapshot: ClusterSnapshot,
    /// The time of the last report, and this relay's usage of each limit at that time. The response
    /// turns it into a snapshot.
    last_reported_usage: (MonotonicTime, Vec<(Limit, u64)>),
    status: MemberStatus,
    /// Usage records from this time onward are unreported. `MonotonicTime::ZERO` requests a full
    /// report.
    unreported_since: MonotonicTime,
    has_changed: bool,
    pub slot_requests: [SlotRequestState; 2],
    pub peer_updates: [PeerUpdates; 2],
    pub last_response: Option<(LimiterResponse, MonotonicTime)>,
}

#[derive(Clone, Copy, PartialEq)]
enum MemberStatus {
    Joining,
    Connected { since: MonotonicTime },
    Disconnected { last_attempt_at: MonotonicTime },
}

impl ClusterMember {
    pub fn new(
        relay_name: String,
        role: MemberRole,
        local_limiter: LocalRateLimiter,
        snapshot: ClusterSnapshot,
    ) -> ClusterMember {
        let mut member = ClusterMember {
            relay_name,
            role,
            local_limiter,
            fallback: None,
            snapshot,
            last_reported_usage: Default::default(),
            status: MemberStatus::Joining,
            unreported_since: MonotonicTime::ZERO,
            has_changed: false,
            slot_requests: Default::default(),
            peer_updates: Default::default(),
            last_response: None,
        };
        member.request_full_report();
        member
    }

    pub fn get_fallback_reason(&self) -> Option<&str> {
        self.fallback
            .as_ref()
            .map(|fallback| fallback.reason.as_str())
    }

    /// Returns the time at which the next report is due.
    pub fn compute_next_report_time(&self) -> MonotonicTime {
        let request_states = || self.slot_requests.iter();
        let has_changed = self.has_changed
            || request_states().any(|state| state.has_grant() || state.pending != state.reported);
        let is_busy = self.peer_updates.iter().any(|updates| updates.is_busy)
            || self.local_limiter.reserved() != Cost::ZERO;
        if self.role == MemberRole::Sender && !has_changed && !is_busy && self.fallback.is_none() {
            return MonotonicTime::NEVER;
        }
        let (response, received_at) = match (self.status, &self.last_response) {
            (MemberStatus::Disconnected { last_attempt_at }, _) => {
                return last_attempt_at + HEARTBEAT_INTERVAL;
            }
            (MemberStatus::Connected { .. }, Some(last_response))
                if self.unreported_since != MonotonicTime::ZERO =>
            {
                last_response
            }
            _ => return MonotonicTime::ZERO,
        };
        if request_states().any(|state| state.pending.is_some() && state.pending != state.reported)
        {
            return MonotonicTime::ZERO;
        }
        let mut delay = if has_changed {
            MAX_REPORT_DELAY
        } else {
            HEARTBEAT_INTERVAL
        };
        for (_, channel_response) in request_states()
            .zip(&response.channels)
            .filter(|(state, _)| state.reported.is_some())
        {
            // If another relay returns a slot, it is available earlier than Redis predicted.
            let poll_intervals = self
                .last_reported_usage
                .1
                .iter()
                .map(|(limit, _)| limit.window / 10);
            let poll_interval =
                poll_intervals.fold(from_millis(channel_response.wait), Duration::min);
            delay = delay.min(poll_interval.max(MIN_POLL_INTERVAL));
        }
        *received_at + delay
    }

    /// Builds the next report, and releases the unused part of the previous grants.
    pub fn build_report(&mut self, now: MonotonicTime) -> MemberReport {
        let since = replace(&mut self.unreported_since, MonotonicTime::NEVER);
        let is_complete = since == MonotonicTime::ZERO;
        self.has_changed = false;
        self.last_reported_usage = (now, self.local_limiter.list_used_quota(now));
        let quota = self.local_limiter.get_effective_quota();
        let usage = self.local_limiter.get_usage();
        let build_limit_report = |limit: Limit| {
            let records = usage.find_records_for_window(limit.window);
            let first_unreported_index =
                records.partition_point(|record| record.recorded_at < since);
            LimitReport::new(
                limit,
                quota.reserve,
                &records[first_unreported_index..],
                now,
            )
        };
        MemberReport {
            relay: self.relay_name.clone(),
            is_complete,
            limits: quota
                .limits
                .iter()
                .copied()
                .map(build_limit_report)
                .collect(),
            open: usage.reserved.into(),
            channels: Channel::ALL
                .map(|channel| self.build_channel_report(channel, is_complete, now)),
        }
    }

    fn build_channel_report(
        &mut self,
        channel: Channel,
        is_complete: bool,
        now: MonotonicTime,
    ) -> ChannelReport {
        let request_state = &mut self.slot_requests[channel as usize];
        let updates = &mut self.peer_updates[channel as usize];
        let pacer = self.local_limiter.get_pacer_mut(channel);
        let refund = take(&mut updates.refund).saturating_add(request_state.release_grant());
        request_state.reported = request_state.pending;
        request_state.slot_interval = request_state.reported.map_or(Duration::ZERO, |request| {
            pacer.compute_charge(request.cost, now)
        });
        ChannelReport {
            is_busy: updates.is_busy,
            request: request_state
                .reported
                .map(|SlotRequest { cost, priority, .. }| SlotRequestReport {
                    cost: cost.into(),
                    reserve_access: priority.reserve_access as usize + 1,
                    is_urgent: priority.is_urgent,
                    has_precedence: priority.is_urgent && !request_state.was_last_grant_urgent,
                    slot_interval: to_millis(request_state.slot_interval),
                    max_pacing_delay: to_millis(pacer.get_max_charge()),
                }),
            delay: is_complete
                .then(|| updates.build_delay_report(now))
                .flatten(),
            throttled_for: updates
                .throttled_until
                .take()
                .map(|until| to_millis(until - now)),
            accepted: take(&mut updates.accepted_count),
            refund: to_millis(refund),
        }
    }

    /// Applies the `response` to the last report, which is `None` if Redis needs a full report.
    /// Returns whether the scheduler should be woken.
    pub fn handle_response(
        &mut self,
        response: Option<LimiterResponse>,
        now: MonotonicTime,
    ) -> bool {
        let Some(response) = response else {
            self.request_full_report();
            self.has_changed = true;
            self.status = MemberStatus::Joining;
            return false;
        };
        let since = match self.status {
            MemberStatus::Connected { since } => since,
            MemberStatus::Joining | MemberStatus::Disconnected { .. } => now,
        };
        let mut should_wake =
            replace(&mut self.status, MemberStatus::Connected { since }) != self.status;
        let has_missing_relays = response.relays < self.snapshot.membership.relay_count;
        if has_missing_relays
            && now < since + REJOIN_GRACE_PERIOD
            && self.should_wait_for_peers(now)
        {
            self.enter_fallback("waiting for the other relays to rejoin".into(), now);
        } else {
            self.update_snapshot(&response);
            should_wake |= self.fallback.take().is_some();
        }
        let needs_full_report = self.unreported_since == MonotonicTime::ZERO;
        for (channel, channel_response) in Channel::ALL.into_iter().zip(&response.channels) {
            should_wake |=
                self.slot_requests[channel as usize].apply_grant(channel_response.granted);
            should_wake |= self.peer_updates[channel as usize].apply_peer_delay(
                channel_response.delay.as_ref(),
                needs_full_report,
                now,
            );
            self.local_limiter
                .get_pacer_mut(channel)
                .record_acceptances(channel_response.accepted, now);
            if let Some(throttle_millis) = channel_response.throttled_for {
                self.local_limiter.record_throttle(
                    channel,
                    now + from_millis(throttle_millis),
                    now,
                );
            }
        }
        self.last_response = Some((response, now));
        should_wake
    }

    /// Returns whether other relays are expected to rejoin. They report on a sender only if they
    /// have used some of its quota.
    fn should_wait_for_peers(&self, now: MonotonicTime) -> bool {
        let limit_snapshots = self
            .last_reported_usage
            .1
            .iter()
            .filter_map(|(limit, _)| self.snapshot.find_limit(limit, now));
        self.role == MemberRole::Upstream
            || limit_snapshots
                .into_iter()
                .any(|snapshot| snapshot.peer_usage > 0)
    }

    fn update_snapshot(&mut self, response: &LimiterResponse) {
        let (reported_at, used) = &self.last_reported_usage;
        let build_limit_snapshot = |&(limit, local_usage): &(Limit, u64)| LimitSnapshot {
            name: format_limit_name(&limit),
            local_usage,
            peer_usage: response
                .get_usage(&limit)
                .unwrap_or(0)
                .saturating_sub(local_usage),
        };
        self.snapshot.taken_at = reported_at.0;
        self.snapshot.limits = used.iter().map(build_limit_snapshot).collect();
        if self.role == MemberRole::Upstream {
            self.snapshot.membership = ClusterMembership {
                relay_count: response.relays.max(1),
                rank: response.rank,
            };
        }
    }

    /// Makes the next report include all usage, because Redis may have lost earlier reports.
    pub fn request_full_report(&mut self) {
        self.unreported_since = MonotonicTime::ZERO;
        let usage = self.local_limiter.get_latest_usage();
        self.has_changed |= usage.records.values().any(|records| !records.is_empty());
    }

    /// Schedules a report that includes the usage records from `since` onward.
    pub fn mark_changed(&mut self, since: MonotonicTime) {
        self.unreported_since = self.unreported_since.min(since);
        self.has_changed = true;
    }

    pub fn handle_connection_failure(&mut self, reason: String, now: MonotonicTime) {
        self.request_full_report();
        self.status = MemberStatus::Disconnected {
            last_attempt_at: now,
        };
        self.last_response = None;
        self.slot_requests = Default::default();
        self.enter_fallback(reason, now);
    }

    /// Handles a change in the limits that the provider reports. Discards grants and pending
    /// requests, which were for the previous limits.
    pub fn handle_limit_change(&mut self, now: MonotonicTime) {
        self.request_full_report();
        self.slot_requests = Default::default();
        if let Some(fallback) = self.fallback.take() {
            self.enter_fallback(fallback.reason, now);
        }
    }

    fn enter_fallback(&mut self, reason: String, now: MonotonicTime) {
        match &mut self.fallback {
            Some(fallback) => fallback.reason = reason,
            None => {
                self.fallback = Some(FallbackLimiter::new(
                    reason,
                    &mut self.local_limiter,
                    &self.snapshot,
                    now,
                ));
            }
        }
    }

    /// Checks whether `cost` can be reserved at `now`. If it needs a grant that this relay does not
    /// hold, records a request for the next report.
    pub fn check_quota(
        &mut self,
        cost: Cost,
        priority: QuotaPriority,
        now: MonotonicTime,
    ) -> Result<(), RateLimitWait> {
        let channel = cost.get_channel();
        self.has_changed |= !replace(&mut self.peer_updates[channel as usize].is_busy, true);
        self.slot_requests[channel as usize].discard_stale_request(now);
        self.local_limiter.check_quota(cost, priority, now)?;
        if let Some(fallback) = &mut self.fallback {
            fallback.check_quota(&mut self.local_limiter, cost, priority, now)?;
        }
        let quota = self.local_limiter.get_effective_quota();
        let is_unlimited = quota
            .limits
            .iter()
            .all(|limit| cost.count_units(limit) == 0)
            && self
                .local_limiter
                .get_pacer_mut(channel)
                .compute_charge(cost, now)
                .is_zero();
        if is_unlimited
            || matches!(self.status, MemberStatus::Disconnected { .. })
            || self.slot_requests[channel as usize].is_granted(cost, priority, &quota.limits)
        {
            return Ok(());
        }
        let fits_long_limits = quota
            .limits
            .iter()
            .filter(|limit| limit.is_long())
            .all(|limit| {
                let used = self
                    .last_response
                    .as_ref()
                    .and_then(|(response, _)| response.get_usage(limit));
                let allowance = priority
                    .reserve_access
                    .compute_allowance(limit, quota.reserve);
                used.is_none_or(|used| {
                    used == 0 || used.saturating_add(cost.count_units(limit)) <= allowance
                })
            });
        self.slot_requests[channel as usize].offer_request(SlotRequest {
            cost,
            priority,
            fits_long_limits,
        });
        let expected_wait = self.get_expected_wait(channel);
        // The reporter task wakes the scheduler as soon as a grant arrives.
        let wait = RateLimitWait {
            until: expected_wait
                .map_or(now, |expected| expected.until)
                .max(now + MAX_REPORT_DELAY),
            limit: expected_wait
                .and_then(|expected| expected.limit)
                .filter(|limit| !(fits_long_limits && limit.is_long())),
        };
        self.local_limiter
            .get_pacer_mut(channel)
            .record_wait(wait, priority, now);
        Err(wait)
    }

    /// Returns when Redis expects to grant a slot on `channel`, and which limit blocks it.
    pub fn get_expected_wait(&self, channel: Channel) -> Option<RateLimitWait> {
        let (response, received_at) = self.last_response.as_ref()?;
        let channel_response = &response.channels[channel as usize];
        let mut limits = self.last_reported_usage.1.iter().map(|(limit, _)| *limit);
        Some(RateLimitWait {
            until: *received_at + from_millis(channel_response.wait),
            limit: limits
                .find(|limit| Some(format_limit_name(limit)) == channel_response.blocking_limit),
        })
    }
}
