//! The scheduler's configuration, supplied at startup and on each reload.

use std::time::Duration;

use crate::dispatch::{BatchRules, RetryConfig, SingleSubmissionRules};
use crate::ids::{SenderId, UpstreamId};
use crate::message::{Lane, MaxAgeByLane, Message, Recipient};
use crate::rate_limit::{Limit, Quota, RateLimiter, Usage};
use crate::saved::BudgetOwner;
use crate::time::MonotonicTime;

pub struct SchedulerConfig {
    /// False for a command that only inspects or edits the queue.
    pub is_sending: bool,
    /// In priority order.
    pub upstreams: Vec<UpstreamPolicy>,
    /// Only the senders that have limits.
    pub sender_limits: Vec<(SenderId, Vec<Limit>)>,
    /// Applied to each recipient address separately.
    pub recipient_limits: Vec<Limit>,
    pub max_age: MaxAgeByLane,
    pub retry: RetryConfig,
    pub resolver: Box<dyn AddressResolver>,
    pub limiter_factory: Box<RateLimiterFactory>,
}

/// Creates the local or shared rate limiter of an upstream or sender from its quota and earlier
/// usage.
pub type RateLimiterFactory =
    dyn Fn(&BudgetOwner, &Quota, &Usage, MonotonicTime) -> Box<dyn RateLimiter> + Send;

/// The scheduling configuration of one upstream.
#[derive(Clone, Debug)]
pub struct UpstreamPolicy {
    pub id: UpstreamId,
    pub quota: Quota,
    pub max_connections: usize,
    pub failover_after: Duration,
    pub spill_over: bool,
    pub single: SingleSubmissionRules,
    pub batch: Option<BatchRules>,
}

/// Resolves senders, routes and recipients from addresses. Results must be deterministic until the
/// next reload.
pub trait AddressResolver: Send {
    /// Returns the `[[sender]]` that `message` belongs to, and that sender's highest lane.
    fn resolve_sender(&self, message: &Message) -> Option<(SenderId, Lane)>;

    /// Returns the upstreams that may send `message`, in priority order, or the reason why none
    /// may.
    fn resolve_route(&self, message: &Message) -> Result<Vec<UpstreamId>, RouteError>;

    /// Applies aliases and the allow list to `recipient`.
    fn resolve_recipient(&self, recipient: &Recipient) -> AddressResolution;

    /// Returns whether `_address` is the configured redirect address.
    fn is_redirect_address(&self, _address: &str) -> bool {
        false
    }
}

/// Why no upstream may send a message. The text is the reply recorded for its recipients.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RouteError {
    #[error("5.7.1 No upstream's `senders` match {from_address}")]
    SenderNotAllowed { from_address: String },
    /// The message is too large for every upstream that allows its sender. `reply` names the size
    /// limit of the first one.
    #[error("{reply}")]
    TooLarge { reply: String },
}

pub enum AddressResolution {
    /// The address is sent upstream unchanged.
    Direct,
    Alias(Vec<String>),
    Redirect(String),
    Refused(String),
}

/// The placeholder resolver before the first configuration.
pub(crate) struct NullResolver;

impl AddressResolver for NullResolver {
    fn resolve_sender(&self, _: &Message) -> Option<(SenderId, Lane)> {
        None
    }

    fn resolve_route(&self, _: &Message) -> Result<Vec<UpstreamId>, RouteError> {
        Ok(Vec::new())
    }

    fn resolve_recipient(&self, _: &Recipient) -> AddressResolution {
        AddressResolution::Direct
    }
}
