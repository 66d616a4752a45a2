//! Builders for the configuration and the messages of a simulated relay.

use std::time::Duration;

use scheduler::rate_limit::{Limit, LocalRateLimiter, Quota};
use scheduler::*;

#[derive(Clone, Default)]
pub struct SimulationConfig {
    pub upstreams: Vec<UpstreamPolicy>,
    /// The name, limits and lane of each sender. A sender matches `From` addresses that end with
    /// its name.
    pub senders: Vec<(&'static str, Vec<Limit>, Lane)>,
    pub address_limits: Vec<Limit>,
    /// Addresses with this suffix are redirected to `qa@example.com`.
    pub redirected_domain: Option<&'static str>,
    pub retry: RetryConfig,
    pub max_age: MaxAgeByLane,
}

pub fn parse_limits(limit_texts: &[&str]) -> Vec<Limit> {
    limit_texts
        .iter()
        .map(|text| text.parse().unwrap())
        .collect()
}

/// Builds an upstream with the limits in `limit_texts`, and default values for everything else.
pub fn build_upstream(name: &str, limit_texts: &[&str]) -> UpstreamPolicy {
    UpstreamPolicy {
        id: UpstreamId(name.into()),
        quota: Quota {
            limits: parse_limits(limit_texts),
            reserve: 0.1,
        },
        max_connections: 4,
        failover_after: Duration::from_secs(30),
        spill_over: false,
        single: SingleSubmissionRules {
            max_recipients: 1000,
            idempotency: Idempotency::None,
            probe_reports_quota: false,
            can_pipeline: true,
        },
        batch: None,
    }
}

/// Like `build_upstream`, with idempotency keys for single submissions.
pub fn build_keyed_upstream(name: &str, limit_texts: &[&str]) -> UpstreamPolicy {
    let mut upstream = build_upstream(name, limit_texts);
    upstream.single.idempotency = Idempotency::AcceptancesOnly;
    upstream
}

/// Like `build_keyed_upstream`, with a batch channel.
pub fn build_batch_upstream(name: &str, limit_texts: &[&str]) -> UpstreamPolicy {
    UpstreamPolicy {
        batch: Some(BATCH_RULES),
        ..build_keyed_upstream(name, limit_texts)
    }
}

pub const BATCH_RULES: BatchRules = BatchRules {
    max_messages: 100,
    max_bytes: 14_000_000,
    max_recipients: 50,
    key_ttl: Duration::from_hours(3),
};

pub fn build_message(from: &str, subject: &str, recipients: &[&str]) -> Message {
    Message {
        size: 4000,
        sender: from.into(),
        recipients: recipients
            .iter()
            .map(|address| Recipient::new(address.to_string()))
            .collect(),
        header_summary: HeaderSummary {
            from: from.into(),
            subject: subject.into(),
            ..HeaderSummary::default()
        },
        ..Message::default()
    }
}

impl SimulationConfig {
    pub fn from_upstreams(upstreams: impl IntoIterator<Item = UpstreamPolicy>) -> SimulationConfig {
        SimulationConfig {
            upstreams: upstreams.into_iter().collect(),
            ..SimulationConfig::default()
        }
    }

    pub fn to_scheduler_config(&self) -> SchedulerConfig {
        SchedulerConfig {
            is_sending: true,
            upstreams: self.upstreams.clone(),
            sender_limits: self
                .senders
                .iter()
                .map(|(name, limits, _)| (SenderId((*name).into()), limits.clone()))
                .collect(),
            recipient_limits: self.address_limits.clone(),
            max_age: self.max_age.clone(),
            retry: self.retry,
            resolver: Box::new(self.clone()),
            limiter_factory: Box::new(|_, quota, usage, now| {
                Box::new(LocalRateLimiter::new(quota, usage, now))
            }),
        }
    }
}

impl AddressResolver for SimulationConfig {
    fn resolve_sender(&self, message: &Message) -> Option<(SenderId, Lane)> {
        let (name, _, lane) = self
            .senders
            .iter()
            .find(|(name, ..)| message.header_summary.from.ends_with(name))?;
        Some((SenderId((*name).into()), *lane))
    }

    fn resolve_route(&self, _: &Message) -> Result<Vec<UpstreamId>, RouteError> {
        Ok(self
            .upstreams
            .iter()
            .map(|upstream| upstream.id.clone())
            .collect())
    }

    fn resolve_recipient(&self, recipient: &Recipient) -> AddressResolution {
        match self.redirected_domain {
            Some(domain) if recipient.address.ends_with(domain) => {
                AddressResolution::Redirect("qa@example.com".into())
            }
            _ => AddressResolution::Direct,
        }
    }
}
