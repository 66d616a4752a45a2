//! A rate limiter that several relays share through Redis or Valkey. `docs/shared.md` describes the
//! algorithm.
//!
//! While every relay is connected to Redis, their combined usage stays within the quota. A
//! disconnected relay limits itself to its share of the quota, and reconnects automatically. Each
//! relay's spool stores all of its own usage, so Redis needs no persistence.

mod client_config;
mod connection;
mod fallback;
mod member;
mod outage;
mod peer_updates;
mod protocol;
mod rate_limiter;
mod reporter;
mod slot_request;
mod snapshot;

use std::sync::{Arc, OnceLock};

use tokio::sync::{Notify, watch};

use crate::clock::Clock;
use crate::config;
use crate::storage::MetadataStore;
use client_config::build_redis_client;
pub use connection::RedisAccessError;
use connection::RedisClient;
use member::{ClusterMember, MemberRole};
use outage::OutageTracker;
pub use outage::RedisOutage;
use rate_limiter::RedisRateLimiter;
use reporter::{ClusterReporter, MembershipState, format_snapshot_key};
use scheduler::BudgetOwner;
use scheduler::rate_limit::{LocalRateLimiter, Quota, RateLimiter, Usage};
use snapshot::ClusterSnapshot;

const RELAY_NAME_KEY: &str = "fleet-name";

/// This relay's access to the cluster of relays that use the same Redis server.
#[derive(Clone)]
pub struct RelayCluster {
    connection: Arc<RedisClient>,
    membership_state: watch::Sender<MembershipState>,
    relay_name: Arc<OnceLock<String>>,
    outages: Arc<OutageTracker>,
}

impl RelayCluster {
    /// Validates `redis_config` and reads its secret files, without connecting.
    pub fn new(redis_config: &config::RedisConfig) -> Result<RelayCluster, config::ConfigError> {
        let client = build_redis_client(redis_config)?;
        Ok(RelayCluster {
            connection: Arc::new(RedisClient::new(client)),
            membership_state: watch::Sender::default(),
            relay_name: Arc::default(),
            outages: Arc::default(),
        })
    }

    /// Checks that Redis accepts the credentials and the limiter script, without joining the
    /// cluster. Returns the server's address.
    pub async fn check_access(&self) -> Result<redis::ConnectionAddr, RedisAccessError> {
        self.connection.check_access().await
    }

    /// Returns the longest current outage, or `None` if every upstream's last report succeeded.
    pub fn find_outage(&self) -> Option<RedisOutage> {
        self.outages.find_longest_outage()
    }

    /// Continues the outages that `previous` recorded for `upstreams`, so that a reload does not
    /// end them.
    pub fn inherit_outages(&self, previous: &RelayCluster, upstreams: &[config::UpstreamConfig]) {
        for upstream in upstreams {
            self.outages.copy_outage(&previous.outages, &upstream.name);
        }
    }

    /// Creates the shared rate limiter of `owner`, and spawns its reporter task, so it must be
    /// called inside the tokio runtime. `scheduler_wakeup` is notified when a denied request should
    /// be retried.
    pub fn create_rate_limiter(
        &self,
        owner: &BudgetOwner,
        quota: &Quota,
        usage: &Usage,
        metadata: Arc<MetadataStore>,
        clock: Arc<Clock>,
        scheduler_wakeup: Arc<Notify>,
    ) -> Box<dyn RateLimiter> {
        let (owner_key, role) = match owner {
            BudgetOwner::Upstream(upstream) => (upstream.to_string(), MemberRole::Upstream),
            BudgetOwner::Sender(sender) => (format!("sender/{sender}"), MemberRole::Sender),
        };
        let relay_name = self
            .relay_name
            .get_or_init(|| load_or_create_relay_name(&metadata));
        let snapshot: ClusterSnapshot =
            read_metadata(&metadata, &format_snapshot_key(&owner_key)).unwrap_or_default();
        if role == MemberRole::Upstream {
            self.membership_state
                .send_modify(|state| state.membership = snapshot.membership);
        }
        let local_limiter = LocalRateLimiter::new(quota, usage, clock.now());
        let limiter = RedisRateLimiter::new(ClusterMember::new(
            relay_name.clone(),
            role,
            local_limiter,
            snapshot.clone(),
        ));
        let reporter = ClusterReporter {
            owner_key,
            role,
            member: Arc::downgrade(&limiter.member),
            client: self.connection.clone(),
            membership_state: self.membership_state.clone(),
            outages: self.outages.clone(),
            changed: limiter.changed.clone(),
            scheduler_wakeup,
            metadata,
            clock,
            saved_snapshot: snapshot,
        };
        tokio::spawn(reporter.run_report_loop());
        Box::new(limiter)
    }
}

/// Returns this relay's name in the cluster. It is stored in the spool, because under a new name
/// the relay's usage would be counted twice.
fn load_or_create_relay_name(metadata: &MetadataStore) -> String {
    read_metadata(metadata, RELAY_NAME_KEY).unwrap_or_else(|| {
        let relay_name = format!("{:016x}", fastrand::u64(..));
        metadata.set_metadata(RELAY_NAME_KEY, &relay_name);
        relay_name
    })
}

/// Reads the metadata value `key`. Logs a warning and returns `None` if it cannot be read.
fn read_metadata<T: for<'a> minicbor::Decode<'a, ()>>(
    metadata: &MetadataStore,
    key: &str,
) -> Option<T> {
    metadata.get_metadata(key).unwrap_or_else(|error| {
        tracing::warn!(key, %error, "cannot read the saved cluster state");
        None
    })
}

#[cfg(test)]
mod tests;
