//! The task that sends one member's reports to Redis and applies the responses, until its rate
//! limiter is dropped.

use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use scheduler::MonotonicTime;
use tokio::sync::{Notify, watch};
use tokio::time::sleep;

use super::connection::{RedisAccessError, RedisClient};
use super::member::{ClusterMember, HEARTBEAT_INTERVAL, MemberRole};
use super::outage::OutageTracker;
use super::protocol::LimiterResponse;
use super::rate_limiter::lock_member;
use super::snapshot::{ClusterMembership, ClusterSnapshot};
use crate::clock::Clock;
use crate::storage::MetadataStore;

/// Cluster state that upstream members learn from their heartbeats, published for sender members,
/// which send no heartbeats.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct MembershipState {
    pub membership: ClusterMembership,
    /// The number of times that Redis may have lost this relay's state.
    pub state_loss_count: u64,
}

pub struct ClusterReporter {
    /// The upstream's name, or `sender/` and the sender's name. It is part of the Redis and
    /// metadata keys.
    pub owner_key: String,
    pub role: MemberRole,
    pub member: Weak<Mutex<ClusterMember>>,
    pub client: Arc<RedisClient>,
    pub membership_state: watch::Sender<MembershipState>,
    pub outages: Arc<OutageTracker>,
    pub changed: Arc<Notify>,
    pub scheduler_wakeup: Arc<Notify>,
    pub metadata: Arc<MetadataStore>,
    pub clock: Arc<Clock>,
    /// The snapshot that is stored in the spool.
    pub saved_snapshot: ClusterSnapshot,
}

pub fn format_snapshot_key(owner_key: &str) -> String {
    format!("fleet-sight/{owner_key}")
}

impl ClusterReporter {
    pub async fn run_report_loop(mut self) {
        let mut state_receiver = self.membership_state.subscribe();
        let mut state_loss_count = state_receiver.borrow().state_loss_count;
        loop {
            let state = *state_receiver.borrow_and_update();
            let Some(report_due_at) = self.access_member(|member| {
                if self.role == MemberRole::Sender {
                    member.snapshot.membership = state.membership;
                    if state.state_loss_count != state_loss_count {
                        member.request_full_report();
                    }
                }
                member.compute_next_report_time()
            }) else {
                return;
            };
            state_loss_count = state.state_loss_count;
            let delay = report_due_at - self.clock.now();
            if delay.is_zero() {
                self.exchange_report().await;
                continue;
            }
            tokio::select! {
                () = sleep(delay), if report_due_at != MonotonicTime::NEVER => {}
                () = self.changed.notified() => {}
                _ = state_receiver.changed() => {}
            }
        }
    }

    /// Runs `operation` on the locked member. Returns `None` if the rate limiter has been dropped.
    fn access_member<T>(&self, operation: impl FnOnce(&mut ClusterMember) -> T) -> Option<T> {
        self.member
            .upgrade()
            .map(|member| operation(&mut lock_member(&member)))
    }

    async fn exchange_report(&mut self) -> Option<()> {
        let started_at = Instant::now();
        let response = loop {
            let handle = match self.client.get_connection().await {
                Ok(handle) => handle,
                Err(error) => break Err(error),
            };
            let is_new_connection = handle.opened_at >= started_at;
            let report = self.access_member(|member| member.build_report(self.clock.now()))?;
            match self
                .client
                .send_report(handle, &self.owner_key, &report)
                .await
            {
                // A failure on an existing connection is not an outage: retry immediately on a new
                // one.
                Err(_) if !is_new_connection => {
                    self.access_member(|member| member.mark_changed(MonotonicTime::ZERO))?;
                }
                response => break response,
            }
        };
        let member = self.member.upgrade()?;
        self.handle_response(&mut lock_member(&member), response);
        Some(())
    }

    fn handle_response(
        &mut self,
        member: &mut ClusterMember,
        response: Result<Option<LimiterResponse>, RedisAccessError>,
    ) {
        let now = self.clock.now();
        let previous_fallback_reason = member.get_fallback_reason().map(String::from);
        let previous_delays = member
            .peer_updates
            .each_ref()
            .map(|updates| updates.peer_delay.clone());
        if self.role == MemberRole::Upstream {
            self.outages
                .record_report(&self.owner_key, response.as_ref().err(), now);
        }
        let may_have_lost_state = matches!(response, Ok(None) | Err(_));
        let mut should_wake = false;
        match response {
            Ok(response) => should_wake = member.handle_response(response, now),
            Err(error) => member.handle_connection_failure(error.to_string(), now),
        }
        if should_wake || previous_fallback_reason.as_deref() != member.get_fallback_reason() {
            self.scheduler_wakeup.notify_one();
        }
        self.save_snapshot(
            &member.snapshot,
            member.compute_next_report_time() == MonotonicTime::NEVER,
        );
        if self.role == MemberRole::Sender {
            return;
        }
        let membership = member.snapshot.membership;
        let has_recovered =
            previous_fallback_reason.is_some() && member.get_fallback_reason().is_none();
        self.membership_state.send_if_modified(|state| {
            let previous_state = *state;
            state.membership = membership;
            state.state_loss_count += u64::from(
                has_recovered || may_have_lost_state && member.get_fallback_reason().is_none(),
            );
            *state != previous_state
        });
        self.log_state_changes(member, previous_fallback_reason.is_some(), &previous_delays);
    }

    fn log_state_changes(
        &self,
        member: &ClusterMember,
        was_in_fallback: bool,
        previous_delays: &[Option<(String, MonotonicTime)>],
    ) {
        let upstream = self.owner_key.as_str();
        let relays = member.snapshot.membership.relay_count;
        match (was_in_fallback, member.get_fallback_reason()) {
            (false, Some(problem)) => tracing::warn!(
                upstream,
                relays,
                problem,
                "falling back to this relay's share of the quota"
            ),
            (true, None) => tracing::info!(upstream, relays, "sharing the quota again"),
            _ => {}
        }
        for (updates, previous_delay) in member.peer_updates.iter().zip(previous_delays) {
            match &updates.peer_delay {
                delay if delay == previous_delay => {}
                Some((_, MonotonicTime::ZERO)) => {
                    tracing::info!(upstream, "another relay cancelled the retry delay");
                }
                Some((reason, _)) => {
                    tracing::info!(upstream, reason, "another relay was told to wait");
                }
                None => {}
            }
        }
    }

    /// Stores `snapshot` in the spool if it supersedes the stored one. In a busy cluster every
    /// response changes the usage, so that is stored at most once per `HEARTBEAT_INTERVAL`, unless
    /// `is_idle`.
    fn save_snapshot(&mut self, snapshot: &ClusterSnapshot, is_idle: bool) {
        let is_due =
            is_idle || snapshot.taken_at >= self.saved_snapshot.taken_at + HEARTBEAT_INTERVAL;
        if snapshot.membership != self.saved_snapshot.membership
            || is_due && snapshot.supersedes_snapshot(&self.saved_snapshot)
        {
            self.saved_snapshot = snapshot.clone();
            self.metadata
                .set_metadata(&format_snapshot_key(&self.owner_key), snapshot);
        }
    }
}
