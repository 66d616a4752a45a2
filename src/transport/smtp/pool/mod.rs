//! The connection pool of an SMTP upstream.
//!
//! A submission waits for a permit, which allows it one connection, and receives an idle connection
//! with the permit if one exists. Idle connections plus permits do not exceed `max_connections`. A
//! permit whose connection is stalled is not counted.
//!
//! A waiting submission may be pipelined: its MAIL, RCPT and DATA commands are sent after the final
//! dot of another submission, and it receives that connection next. If it has been cancelled by
//! then, the connection is closed and nothing is delivered.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep_until};

use super::connection::{SmtpConnection, SmtpEnvelope};
use crate::mime::SmtpExtensions;

/// About half of the time after which providers close an idle connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(5);
/// Cancelling a pipelined envelope closes the connection, so envelope pipelining is disabled for
/// this duration after a slow reply to a final dot.
const PIPELINING_COOLDOWN: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct ConnectionPool(Mutex<PoolState>);

#[derive(Default)]
struct PoolState {
    max_connections: usize,
    last_lease_id: LeaseId,
    waiters: VecDeque<PoolWaiter>,
    permits: Vec<ConnectionPermit>,
    /// Idle connections with their expiry times, oldest first.
    idle: VecDeque<(SmtpConnection, Instant)>,
    pipelining_disabled_until: Option<Instant>,
    has_eviction_task: bool,
    is_closed: bool,
}

type LeaseId = u64;

struct PoolWaiter {
    lease_id: LeaseId,
    /// `None` for a probe.
    envelope: Option<Arc<SmtpEnvelope>>,
    is_pipelined: bool,
    grant_sender: oneshot::Sender<Option<SmtpConnection>>,
}

struct ConnectionPermit {
    lease_id: LeaseId,
    is_connected: bool,
    is_stalled: bool,
    pipelined_lease_id: Option<LeaseId>,
}

/// A position in the wait queue, and later a permit. Dropping the lease releases the permit and the
/// connection.
pub struct ConnectionLease<'a> {
    pub handle: LeaseHandle<'a>,
    pub connection: Option<SmtpConnection>,
    grant_receiver: oneshot::Receiver<Option<SmtpConnection>>,
}

/// Provides the pool operations of a lease, even while its connection is borrowed.
#[derive(Clone, Copy)]
pub struct LeaseHandle<'a> {
    pool: &'a Arc<ConnectionPool>,
    lease_id: LeaseId,
}

impl ConnectionPool {
    /// Waits for a permit. `max_connections` replaces the limit of the entire pool. `envelope` may
    /// be pipelined while the lease waits, and is `None` for a probe.
    pub async fn acquire_lease(
        self: &Arc<ConnectionPool>,
        max_connections: usize,
        envelope: Option<Arc<SmtpEnvelope>>,
    ) -> ConnectionLease<'_> {
        let (grant_sender, grant_receiver) = oneshot::channel();
        let lease_id = self.update_state(|state| {
            state.max_connections = max_connections.max(1);
            state.last_lease_id += 1;
            state.waiters.push_back(PoolWaiter {
                lease_id: state.last_lease_id,
                envelope,
                is_pipelined: false,
                grant_sender,
            });
            state.last_lease_id
        });
        let mut lease = ConnectionLease {
            handle: LeaseHandle {
                pool: self,
                lease_id,
            },
            connection: None,
            grant_receiver,
        };
        lease.connection = (&mut lease.grant_receiver).await.ok().flatten();
        lease
    }

    pub fn count_connections(&self) -> usize {
        let state = self.lock_state();
        state.idle.len()
            + state
                .permits
                .iter()
                .filter(|permit| permit.is_connected)
                .count()
    }

    /// Closes the idle connections, and disables the retention of released connections.
    pub async fn close_connections(&self) {
        let idle = {
            let mut state = self.lock_state();
            state.is_closed = true;
            std::mem::take(&mut state.idle)
        };
        join_all(
            idle.into_iter()
                .map(|(connection, _)| connection.send_quit()),
        )
        .await;
    }

    fn lock_state(&self) -> MutexGuard<'_, PoolState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Applies `update`, then grants available permits to waiters and closes expired or excess idle
    /// connections.
    fn update_state<T>(self: &Arc<ConnectionPool>, update: impl FnOnce(&mut PoolState) -> T) -> T {
        let mut state = self.lock_state();
        let result = update(&mut state);
        state.grant_available_permits();
        let evicted = state.evict_idle_connections();
        let needs_eviction_task = !state.idle.is_empty() && !state.has_eviction_task;
        state.has_eviction_task |= needs_eviction_task;
        drop(state);
        // Without a runtime the process is exiting, which closes all connections.
        if let Ok(runtime) = Handle::try_current() {
            for connection in evicted {
                runtime.spawn(connection.send_quit());
            }
            if needs_eviction_task {
                runtime.spawn(self.clone().run_idle_eviction());
            }
        }
        result
    }

    /// Closes each idle connection when it expires. Returns when no idle connection remains.
    async fn run_idle_eviction(self: Arc<ConnectionPool>) {
        while let Some(expires_at) = self.schedule_next_eviction() {
            sleep_until(expires_at).await;
            self.update_state(|_| ());
        }
    }

    /// Returns the expiry time of the oldest idle connection. If there is none, marks the eviction
    /// task as stopped.
    fn schedule_next_eviction(&self) -> Option<Instant> {
        let mut state = self.lock_state();
        state.has_eviction_task = !state.idle.is_empty();
        state.idle.front().map(|&(_, expires_at)| expires_at)
    }
}

impl PoolState {
    fn count_active_permits(&self) -> usize {
        self.permits
            .iter()
            .filter(|permit| !permit.is_stalled)
            .count()
    }

    fn find_permit(&mut self, lease_id: LeaseId) -> Option<&mut ConnectionPermit> {
        self.permits
            .iter_mut()
            .find(|permit| permit.lease_id == lease_id)
    }

    fn grant_available_permits(&mut self) {
        while self.count_active_permits() < self.max_connections
            && let Some(waiter_index) = self.waiters.iter().position(|waiter| !waiter.is_pipelined)
        {
            let connection = self.idle.pop_back().map(|(connection, _)| connection);
            self.grant_permit(waiter_index, connection);
        }
    }

    fn grant_permit(&mut self, waiter_index: usize, connection: Option<SmtpConnection>) {
        let Some(waiter) = self.waiters.remove(waiter_index) else {
            return;
        };
        let permit = ConnectionPermit {
            lease_id: waiter.lease_id,
            is_connected: connection.is_some(),
            is_stalled: false,
            pipelined_lease_id: None,
        };
        if waiter.grant_sender.send(connection).is_ok() {
            self.permits.push(permit);
        }
    }

    fn evict_idle_connections(&mut self) -> Vec<SmtpConnection> {
        let max_connections = if self.is_closed {
            0
        } else {
            self.max_connections
        };
        let idle_capacity = max_connections.saturating_sub(self.count_active_permits());
        let now = Instant::now();
        let expired_count = self
            .idle
            .partition_point(|&(_, expires_at)| expires_at <= now);
        let evict_count = expired_count.max(self.idle.len().saturating_sub(idle_capacity));
        let evicted = self.idle.drain(..evict_count);
        evicted.map(|(connection, _)| connection).collect()
    }

    /// Makes the waiter that is pipelined after `lease_id` eligible for any permit. Returns its
    /// index in `waiters` if it is still waiting.
    fn clear_pipelined_waiter(&mut self, lease_id: LeaseId) -> Option<usize> {
        let pipelined_lease_id = self.find_permit(lease_id)?.pipelined_lease_id?;
        let waiter_index = self
            .waiters
            .iter()
            .position(|other| other.lease_id == pipelined_lease_id)?;
        self.waiters[waiter_index].is_pipelined = false;
        Some(waiter_index)
    }

    fn release_lease(&mut self, lease_id: LeaseId, connection: Option<SmtpConnection>) {
        let pipelined_index = self.clear_pipelined_waiter(lease_id);
        self.permits.retain(|permit| permit.lease_id != lease_id);
        match (connection, pipelined_index) {
            (Some(connection), _) if connection.is_reusable() => {
                let expires_at = Instant::now() + IDLE_TIMEOUT;
                self.idle.push_back((connection, expires_at));
            }
            (Some(connection), Some(pipelined_index))
                if connection.has_pipelined_envelope()
                    && self.count_active_permits() < self.max_connections =>
            {
                self.grant_permit(pipelined_index, Some(connection));
            }
            _ => {}
        }
        self.waiters.retain(|waiter| waiter.lease_id != lease_id);
    }
}

impl Drop for ConnectionLease<'_> {
    fn drop(&mut self) {
        self.handle.pool.update_state(|state| {
            // A permit may have been granted since the lease was last polled.
            let granted_connection = self.grant_receiver.try_recv().ok().flatten();
            state.release_lease(
                self.handle.lease_id,
                self.connection.take().or(granted_connection),
            );
        });
    }
}

impl LeaseHandle<'_> {
    pub fn set_connected(self, is_connected: bool) {
        if let Some(permit) = self.pool.lock_state().find_permit(self.lease_id) {
            permit.is_connected = is_connected;
        }
    }

    pub fn mark_stalled(self) {
        self.pool.update_state(|state| {
            if let Some(permit) = state.find_permit(self.lease_id) {
                permit.is_stalled = true;
            }
        });
    }

    /// Returns the number of other connections that are open and not stalled.
    pub fn count_other_connections(self) -> usize {
        let state = self.pool.lock_state();
        let other_permits = state
            .permits
            .iter()
            .filter(|permit| permit.lease_id != self.lease_id);
        let responsive_permits =
            other_permits.filter(|permit| permit.is_connected && !permit.is_stalled);
        state.idle.len() + responsive_permits.count()
    }

    /// Returns whether all permits are in use and no waiter is available for pipelining yet.
    pub fn should_yield_for_waiter(self) -> bool {
        let state = self.pool.lock_state();
        state.count_active_permits() == state.max_connections
            && state.waiters.iter().all(|waiter| waiter.is_pipelined)
    }

    /// Returns the envelope to pipeline after this lease's final dot: that of the first waiter that
    /// is not already pipelined, if `extensions` supports it without conversion.
    pub fn take_pipelined_envelope(self, extensions: SmtpExtensions) -> Option<Arc<SmtpEnvelope>> {
        let mut state = self.pool.lock_state();
        let is_pipelining_disabled = state.pipelining_disabled_until > Some(Instant::now());
        if is_pipelining_disabled
            || state.count_active_permits() > state.max_connections
            || state.find_permit(self.lease_id)?.is_stalled
        {
            return None;
        }
        let waiter = state
            .waiters
            .iter_mut()
            .find(|waiter| !waiter.is_pipelined)?;
        let envelope = waiter.envelope.clone();
        let envelope = envelope.filter(|next| next.is_supported_by(extensions))?;
        waiter.is_pipelined = true;
        let pipelined_lease_id = waiter.lease_id;
        state.find_permit(self.lease_id)?.pipelined_lease_id = Some(pipelined_lease_id);
        Some(envelope)
    }

    /// Makes the pipelined waiter eligible for any permit, and disables envelope pipelining for
    /// `PIPELINING_COOLDOWN`. Call when the reply to this lease's final dot is slow.
    pub fn cancel_pipelining(self) {
        self.pool.update_state(|state| {
            state.pipelining_disabled_until = Some(Instant::now() + PIPELINING_COOLDOWN);
            state.clear_pipelined_waiter(self.lease_id);
        });
    }
}

#[cfg(test)]
mod tests;
