//! Builds the scheduler configuration and the matching network clients from a `Config`.

use std::collections::HashMap;
use std::sync::Arc;

use scheduler::rate_limit::{LocalRateLimiter, Quota};
use scheduler::{
    Idempotency, RateLimiterFactory, SchedulerConfig, SingleSubmissionRules, UpstreamId,
    UpstreamPolicy,
};
use tokio::sync::Notify;

use super::address_resolver::ConfigAddressResolver;
use crate::clock::Clock;
use crate::config::{self, Config, UpstreamConfig};
use crate::redis_limiter::RelayCluster;
use crate::storage::MetadataStore;
use crate::transport::outgoing::EncodingSettings;
use crate::transport::{self, UpstreamTransports};

/// The clients needed to send: everything that requires the configuration's secrets and
/// certificates.
pub struct DeliveryClients {
    pub(super) transports: HashMap<UpstreamId, UpstreamTransports>,
    pub(super) encoding_settings: Arc<EncodingSettings>,
    pub(super) cluster: Option<RelayCluster>,
}

impl DeliveryClients {
    pub fn from_config(config: &Arc<Config>) -> Result<DeliveryClients, config::ConfigError> {
        let build_transports = |upstream| {
            Ok((
                make_upstream_id(upstream),
                transport::create_transports(upstream, config)?,
            ))
        };
        Ok(DeliveryClients {
            transports: config
                .upstreams
                .iter()
                .map(build_transports)
                .collect::<Result<_, _>>()?,
            encoding_settings: Arc::new(EncodingSettings::from_config(config)),
            cluster: config.shared.as_ref().map(RelayCluster::new).transpose()?,
        })
    }
}

pub fn make_upstream_id(upstream: &UpstreamConfig) -> UpstreamId {
    UpstreamId(upstream.name.as_str().into())
}

/// Builds the scheduler configuration. If `clients` is `None`, sending is disabled. A Redis rate
/// limiter notifies `limiter_changed` when its state changes.
pub fn build_scheduler_config(
    config: &Arc<Config>,
    clients: Option<&DeliveryClients>,
    metadata: &Arc<MetadataStore>,
    clock: &Arc<Clock>,
    limiter_changed: &Arc<Notify>,
) -> SchedulerConfig {
    let limiter_factory: Box<RateLimiterFactory> = match clients
        .and_then(|clients| clients.cluster.clone())
    {
        Some(cluster) => {
            let (metadata, clock) = (metadata.clone(), clock.clone());
            let notifier = limiter_changed.clone();
            Box::new(move |owner, quota, usage, _| {
                cluster.create_rate_limiter(
                    owner,
                    quota,
                    usage,
                    metadata.clone(),
                    clock.clone(),
                    notifier.clone(),
                )
            })
        }
        None => Box::new(|_, quota, usage, now| Box::new(LocalRateLimiter::new(quota, usage, now))),
    };
    let limited_senders = config
        .senders
        .as_slice()
        .iter()
        .filter(|sender| !sender.limits.is_empty());
    SchedulerConfig {
        is_sending: clients.is_some(),
        upstreams: config
            .upstreams
            .iter()
            .map(|upstream| build_upstream_policy(upstream, clients))
            .collect(),
        sender_limits: limited_senders
            .map(|sender| (sender.id.clone(), sender.limits.clone()))
            .collect(),
        recipient_limits: config.recipients.limits.clone(),
        max_age: config.max_age.clone(),
        retry: config.retry,
        resolver: Box::new(ConfigAddressResolver {
            config: config.clone(),
            upstream_ids: config.upstreams.iter().map(make_upstream_id).collect(),
        }),
        limiter_factory,
    }
}

fn build_upstream_policy(
    upstream: &UpstreamConfig,
    clients: Option<&DeliveryClients>,
) -> UpstreamPolicy {
    let id = make_upstream_id(upstream);
    let transports = clients.and_then(|clients| clients.transports.get(&id));
    let placeholder_rules = SingleSubmissionRules {
        max_recipients: upstream.max_recipients,
        idempotency: Idempotency::None,
        probe_reports_quota: false,
        can_pipeline: false,
    };
    UpstreamPolicy {
        quota: Quota {
            limits: upstream.limits.clone(),
            reserve: upstream.reserve,
        },
        max_connections: upstream.connections,
        failover_after: upstream.failover_after,
        spill_over: upstream.spill_over,
        single: transports.map_or(placeholder_rules, |transports| transports.single.1),
        batch: transports.and_then(|transports| Some(transports.batch.as_ref()?.1)),
        id,
    }
}
