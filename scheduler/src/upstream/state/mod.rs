//! The state of one upstream: its rate limiter and the circuit breaker of each channel.

mod admission;
mod attribution;

use std::time::Duration;

pub use admission::CircuitAdmission;
pub use attribution::RefusalReport;

use super::channel_state::ChannelState;
use super::circuit_breaker::{CircuitBreaker, SubmissionAttempt};
use super::connection_limit::ConnectionLimit;
use super::sender_circuits::SenderCircuits;
use crate::action::SchedulerContext;
use crate::config::{SchedulerConfig, UpstreamPolicy};
use crate::dispatch::{DispatchDelay, Idempotency, QuotaExhaustion, Refusal, RetryConfig};
use crate::ids::UpstreamId;
use crate::message::{Message, SenderScope, UnconfirmedSubmission};
use crate::queue::compute_slot_interval;
use crate::rate_limit::{
    Channel, Cost, PersistentLimiter, PriorUsage, QuotaPriority, RateLimiter, ReportedQuota,
};
use crate::saved::{BudgetOwner, SavedState, UpstreamFault, UpstreamFaultKind};
use crate::time::MonotonicTime;

/// How often to query a provider that reports its quota on request, while messages are queued for
/// it.
const QUOTA_QUERY_INTERVAL: Duration = Duration::from_mins(10);

pub struct UpstreamState {
    policy: UpstreamPolicy,
    retry_config: RetryConfig,
    persistent_limiter: PersistentLimiter,
    channels: [ChannelState; 2],
    sender_circuits: SenderCircuits,
    slot_interval: Duration,
    /// The minimum retry interval of a message that is repeatedly refused at the final dot.
    min_retry_interval: Duration,
    /// The last full batch was rejected, so batches are being bisected.
    is_batch_rejected: bool,
    connection_limit: ConnectionLimit,
    /// Indexed by `Channel`.
    exhaustions: [Option<QuotaExhaustion>; 2],
    quota_queried_at: Option<MonotonicTime>,
    /// The stall count of the last accepted submission.
    baseline_stall_count: u32,
    /// A reload removed the upstream. It is kept only for its submissions in flight.
    is_retired: bool,
}

impl UpstreamState {
    /// Creates the state for `policy`. Usage and Retry-After deadlines are taken from `previous`,
    /// or else from `saved_state`.
    pub fn new(
        policy: &UpstreamPolicy,
        config: &SchedulerConfig,
        previous: Option<UpstreamState>,
        saved_state: &mut SavedState,
        context: &mut SchedulerContext,
    ) -> UpstreamState {
        let owner = BudgetOwner::Upstream(policy.id.clone());
        let (prior_usage, mut channels, mut sender_circuits) = if let Some(previous) = previous {
            (
                PriorUsage::Limiter(previous.persistent_limiter),
                previous.channels,
                previous.sender_circuits,
            )
        } else {
            let restore_channel = |channel| {
                ChannelState::from_saved_faults(
                    &mut saved_state.faults,
                    (policy.id.clone(), channel),
                )
            };
            let channels = Channel::ALL.map(restore_channel);
            (
                PriorUsage::Saved(saved_state.usage.remove(&owner).unwrap_or_default()),
                channels,
                SenderCircuits::default(),
            )
        };
        for state in &mut channels {
            state.circuit_breaker_mut().apply_config(
                config.retry,
                policy.failover_after,
                context.now,
            );
        }
        for circuit in sender_circuits.iter_circuits_mut() {
            circuit.apply_config(config.retry, policy.failover_after, context.now);
        }
        UpstreamState {
            policy: policy.clone(),
            retry_config: config.retry,
            persistent_limiter: PersistentLimiter::new(
                owner,
                &policy.quota,
                prior_usage,
                config,
                context,
            ),
            channels,
            sender_circuits,
            slot_interval: compute_slot_interval(&policy.quota.limits),
            min_retry_interval: compute_min_retry_interval(policy),
            is_batch_rejected: false,
            connection_limit: ConnectionLimit::default(),
            exhaustions: [None; 2],
            quota_queried_at: None,
            baseline_stall_count: 0,
            is_retired: false,
        }
    }

    pub fn mark_retired(&mut self) {
        self.is_retired = true;
    }

    /// Moves the usage and faults into `saved_state`, in case a later reload restores the upstream.
    pub fn export_state(self, saved_state: &mut SavedState) {
        let id = self.policy.id;
        saved_state.usage.insert(
            BudgetOwner::Upstream(id.clone()),
            self.persistent_limiter.get_usage(),
        );
        for (channel, state) in Channel::ALL.into_iter().zip(self.channels) {
            saved_state.faults.extend(
                state
                    .into_saved_fault()
                    .map(|fault| ((id.clone(), channel), fault)),
            );
        }
    }

    pub fn get_id(&self) -> &UpstreamId {
        &self.policy.id
    }

    pub fn policy(&self) -> &UpstreamPolicy {
        &self.policy
    }

    pub fn retry_config(&self) -> RetryConfig {
        self.retry_config
    }

    pub fn min_retry_interval(&self) -> Duration {
        self.min_retry_interval
    }

    /// Returns whether this upstream would discard an unchanged replay of `unconfirmed`.
    pub fn can_deduplicate(&self, unconfirmed: &UnconfirmedSubmission) -> bool {
        unconfirmed.upstream == self.policy.id
            && self.policy.single.idempotency != Idempotency::None
    }

    pub fn is_batch_rejected(&self) -> bool {
        self.is_batch_rejected
    }

    pub fn set_batch_rejected(&mut self, is_rejected: bool) {
        self.is_batch_rejected = is_rejected;
    }

    /// Returns whether the low lane must not fail over. A campaign may be why the account is
    /// refused, and would put the standby's account at risk too.
    pub fn is_low_lane_pinned(&self) -> bool {
        self.iter_channels()
            .any(|channel| self.get_circuit_breaker(channel).is_account_refused())
    }

    /// Returns whether the circuit of `channel` is open only for rejections of one sender.
    pub fn is_rejecting_one_sender(&self, channel: Channel) -> bool {
        let state = &self.channels[channel as usize];
        state.get_suspected_sender().is_some()
            && state
                .circuit_breaker()
                .fault()
                .is_some_and(|fault| fault.kind == UpstreamFaultKind::Refused)
    }

    /// Returns the senders that this upstream refuses while it accepts others.
    pub fn list_sender_faults(&self, now: MonotonicTime) -> Vec<(SenderScope, UpstreamFault)> {
        self.sender_circuits.list_faults(self.retry_config, now)
    }

    pub fn is_retired(&self) -> bool {
        self.is_retired
    }

    pub fn iter_channels(&self) -> impl Iterator<Item = Channel> + use<> {
        [Channel::Single]
            .into_iter()
            .chain(self.policy.batch.map(|_| Channel::Batch))
    }

    pub fn get_circuit_breaker(&self, channel: Channel) -> &CircuitBreaker {
        self.channels[channel as usize].circuit_breaker()
    }

    pub fn get_circuit_breaker_mut(&mut self, channel: Channel) -> &mut CircuitBreaker {
        self.channels[channel as usize].circuit_breaker_mut()
    }

    pub fn get_limiter_mut(&mut self) -> &mut dyn RateLimiter {
        self.persistent_limiter.get_limiter_mut()
    }

    pub fn get_delay(&self, channel: Channel) -> Option<DispatchDelay> {
        self.channels[channel as usize].delay()
    }

    pub fn exhaustion(&self) -> Option<QuotaExhaustion> {
        self.exhaustions.into_iter().flatten().next()
    }

    pub fn baseline_stall_count(&self) -> u32 {
        self.baseline_stall_count
    }

    pub fn compute_max_connections(&self, now: MonotonicTime) -> usize {
        self.connection_limit
            .compute_max_connections(now)
            .min(self.policy.max_connections)
    }

    /// Returns the channel that backlogs use.
    pub fn select_bulk_channel(&self) -> Channel {
        let can_batch =
            self.policy.batch.is_some() && !self.get_circuit_breaker(Channel::Batch).is_failing();
        if can_batch {
            Channel::Batch
        } else {
            Channel::Single
        }
    }

    pub fn has_failed_over(&self, now: MonotonicTime) -> bool {
        self.get_circuit_breaker(Channel::Single)
            .compute_failover_time()
            .is_some_and(|time| time <= now)
    }

    /// Returns whether the next upstream on a route may send this one's messages, by failover or
    /// spillover. This upstream still attempts them, to detect recovery.
    pub fn should_fail_over(&self, now: MonotonicTime) -> bool {
        if self.get_circuit_breaker(Channel::Single).is_failing() {
            return self.has_failed_over(now);
        }
        self.policy.spill_over && self.channels.iter().any(|state| state.delay().is_some())
    }

    /// Reserves `cost`. Returns whether the reservation was saved.
    pub fn reserve_quota(
        &mut self,
        cost: Cost,
        priority: QuotaPriority,
        context: &mut SchedulerContext,
    ) -> bool {
        self.channels[cost.get_channel() as usize].clear_delay();
        // Mail that overtakes the blocked mail by using the reserve does not end its wait.
        self.exhaustions[cost.get_channel() as usize]
            .take_if(|exhaustion| priority.reserve_access <= exhaustion.reserve_access);
        self.persistent_limiter
            .reserve_quota(cost, priority, context)
    }

    pub fn settle_reservation(
        &mut self,
        reserved: Cost,
        consumed: Cost,
        context: &mut SchedulerContext,
    ) {
        self.persistent_limiter
            .settle_reservation(reserved, consumed, context);
    }

    /// Records why `channel` has nothing more to submit, and schedules a wakeup. `delays` is empty
    /// if no message is ready.
    pub fn record_delays(
        &mut self,
        channel: Channel,
        delays: &[(QuotaPriority, DispatchDelay)],
        context: &mut SchedulerContext,
    ) {
        self.channels[channel as usize].end_busy_period(delays.first().map(|(_, delay)| *delay));
        delays
            .iter()
            .for_each(|(_, delay)| context.schedule_wakeup(delay.get_deadline()));
        if !delays
            .iter()
            .any(|(_, delay)| matches!(delay, DispatchDelay::RateLimit(_)))
        {
            self.get_limiter_mut().mark_idle(channel);
            if !delays.is_empty() {
                self.get_limiter_mut().enable_even_pacing(channel);
            }
        }
    }

    /// Records whether a long limit among `delays` blocks mail on `channel`, other than the low
    /// lane's. `is_low_lane_only` returns whether all the mail that is ready is in that lane.
    pub fn update_exhaustion(
        &mut self,
        channel: Channel,
        delays: &[(QuotaPriority, DispatchDelay)],
        is_low_lane_only: impl FnOnce() -> bool,
        now: MonotonicTime,
    ) {
        let exhaustion = &mut self.exhaustions[channel as usize];
        let since = exhaustion.map_or(now, |exhaustion| exhaustion.since);
        *exhaustion = delays
            .iter()
            .find_map(|(priority, delay)| {
                Some(QuotaExhaustion {
                    limit: delay.get_long_limit()?,
                    reserve_access: priority.reserve_access,
                    since,
                    until: delay.get_deadline(),
                })
            })
            .filter(|_| !is_low_lane_only());
    }

    /// Estimates the time for `submission_count` submissions at the measured throughput, if there
    /// is one.
    pub fn estimate_time_from_throughput(
        &self,
        channel: Channel,
        submission_count: u64,
        now: MonotonicTime,
    ) -> Option<Duration> {
        self.channels[channel as usize].estimate_time_from_throughput(submission_count, now)
    }

    /// Returns whether a quota query is due. If so, records it as sent, and the caller must send
    /// it.
    pub fn poll_quota_query(
        &mut self,
        has_messages: impl Fn(&UpstreamId) -> bool,
        context: &mut SchedulerContext,
    ) -> bool {
        if !self.policy.single.probe_reports_quota
            || self.get_circuit_breaker(Channel::Single).fault().is_some()
        {
            return false;
        }
        match self
            .quota_queried_at
            .map(|queried_at| queried_at + QUOTA_QUERY_INTERVAL)
        {
            Some(_) if !has_messages(self.get_id()) => return false,
            Some(due_at) if context.now < due_at => {
                context.schedule_wakeup(due_at);
                return false;
            }
            _ => self.quota_queried_at = Some(context.now),
        }
        true
    }

    /// Returns whether to send an empty probe now. Without one, a fault would never end while no
    /// message is queued. Also ends an elapsed throttle if there are no messages.
    pub fn poll_empty_probe(
        &mut self,
        channel: Channel,
        delays: &[(QuotaPriority, DispatchDelay)],
        has_messages: impl Fn() -> bool,
        context: &mut SchedulerContext,
    ) -> bool {
        let circuit_breaker = self.get_circuit_breaker_mut(channel);
        let has_waiting_messages = delays
            .iter()
            .any(|(_, delay)| !matches!(delay, DispatchDelay::RateLimit(_)));
        if circuit_breaker.fault().is_none() || has_waiting_messages {
            return false;
        }
        let due_at = circuit_breaker
            .compute_empty_probe_time()
            .unwrap_or(circuit_breaker.compute_resume_time());
        if context.now < due_at {
            context.schedule_wakeup(due_at);
            return false;
        }
        if !circuit_breaker.is_failing() && !has_messages() {
            circuit_breaker.end_throttle(context.now);
        }
        circuit_breaker.is_failing()
    }

    pub fn apply_reported_quotas(&mut self, reported_quotas: &[ReportedQuota], now: MonotonicTime) {
        reported_quotas
            .iter()
            .for_each(|&reported| self.get_limiter_mut().apply_reported_quota(reported, now));
    }

    /// Records that `attempt` was accepted with `messages`, after `stall_count` stalls.
    pub fn record_acceptance<'a>(
        &mut self,
        channel: Channel,
        attempt: SubmissionAttempt,
        stall_count: u32,
        messages: impl Iterator<Item = &'a Message>,
        now: MonotonicTime,
    ) {
        self.baseline_stall_count = stall_count;
        let state = &mut self.channels[channel as usize];
        // The fault passes to the suspected sender, unless one of `messages` is from that sender.
        if let Some(sender) = state.get_suspected_sender() {
            self.sender_circuits
                .get_or_create_circuit(sender, self.retry_config)
                .adopt_fault(state.circuit_breaker(), now);
        }
        state.record_acceptance(attempt, now);
        messages.for_each(|message| self.sender_circuits.record_acceptance(message, now));
    }

    /// Applies the stated delay of a `refusal` that did not open the circuit, because other
    /// submissions or recipients succeeded.
    pub fn apply_retry_after(&mut self, channel: Channel, refusal: &Refusal, now: MonotonicTime) {
        if let Some(retry_after) = refusal.retry_after {
            self.get_circuit_breaker_mut(channel).apply_retry_after(
                &refusal.text,
                now + retry_after,
                now,
            );
        }
    }

    pub fn enable_even_pacing(&mut self) {
        self.iter_channels()
            .for_each(|channel| self.get_limiter_mut().enable_even_pacing(channel));
    }

    pub fn reset_backoff(&mut self, now: MonotonicTime) {
        self.channels
            .iter_mut()
            .map(ChannelState::circuit_breaker_mut)
            .chain(self.sender_circuits.iter_circuits_mut())
            .for_each(|circuit| circuit.reset_backoff(now));
    }

    pub fn clear_retry_after(&mut self, now: MonotonicTime) {
        self.quota_queried_at = None;
        self.reset_backoff(now);
        for channel in Channel::ALL {
            self.get_circuit_breaker_mut(channel).clear_retry_after(now);
            self.get_limiter_mut()
                .publish_retry_after(channel, "", MonotonicTime::ZERO, now);
        }
    }

    /// Persists and propagates any change to the circuit breaker of `channel`. Returns whether its
    /// fault or a sender's has just ended.
    pub fn reconcile_channel(&mut self, channel: Channel, context: &mut SchedulerContext) -> bool {
        let state = &mut self.channels[channel as usize];
        if state.sync_with_limiter(
            self.persistent_limiter.get_limiter_mut(),
            channel,
            context.now,
        ) {
            self.connection_limit = ConnectionLimit::default();
        }
        state.save_fault_change(&self.policy.id, channel, context)
            | self.sender_circuits.take_closed_flag()
    }
}

/// Returns the interval at which one message's attempts use a tenth of each long limit of `policy`.
fn compute_min_retry_interval(policy: &UpstreamPolicy) -> Duration {
    let limits = policy.quota.limits.iter();
    limits
        .filter(|limit| limit.is_long() && limit.is_count_limit())
        .map(|limit| limit.window.div_f64((limit.quota as f64 / 10.0).max(1.0)))
        .max()
        .unwrap_or_default()
}
