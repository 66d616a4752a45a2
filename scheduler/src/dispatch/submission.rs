//! The input and output types of a delivery worker.

use std::sync::Arc;
use std::time::Duration;

use super::refusal::{Refusal, RefusalClass};
use crate::ids::{BatchKey, MessageId, RecipientId, SubmissionId, UpstreamId};
use crate::message::Message;
use crate::rate_limit::{Channel, ReportedQuota};
use crate::time::MonotonicTime;

/// One SMTP transaction or HTTP request. With no `parts` it is a probe, which connects and
/// authenticates but sends no message.
#[derive(Clone, Debug)]
pub struct Submission {
    pub id: SubmissionId,
    pub upstream: UpstreamId,
    pub channel: Channel,
    /// At most one, except in a batch.
    pub parts: Vec<SubmissionPart>,
    pub batch_key: Option<BatchKey>,
    /// For the replay of an unconfirmed submission, when it was first sent. The transport must
    /// encode it with the settings that applied at that time.
    pub first_sent_at: Option<MonotonicTime>,
    /// The maximum number of open connections, excluding stalled ones.
    pub max_connections: usize,
    pub abort_policy: AbortPolicy,
}

/// A message, and its recipients in this submission.
#[derive(Clone, Debug)]
pub struct SubmissionPart {
    pub message: Arc<Message>,
    pub recipients: Vec<RecipientId>,
}

/// Which refusal of one recipient aborts the transaction for all recipients.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AbortPolicy {
    /// The message was refused before, and one recipient may be the cause.
    Never,
    /// An upstream-wide refusal, such as a throttle.
    OnUpstreamRefusal,
    /// Any temporary refusal, because a replay must list the same recipients to keep its
    /// idempotency key.
    OnTemporaryRefusal,
}

impl AbortPolicy {
    pub fn should_abort(self, refusal: &Refusal) -> bool {
        match self {
            AbortPolicy::Never => false,
            AbortPolicy::OnUpstreamRefusal => refusal.class.is_upstream_wide(),
            AbortPolicy::OnTemporaryRefusal => {
                !matches!(refusal.class, RefusalClass::Reject | RefusalClass::Split)
            }
        }
    }
}

/// What a worker is about to commit by sending the final dot or the HTTP request.
#[derive(Clone, Debug, Default)]
pub struct CommitRequest {
    /// The recipients of a single message that were refused, and are therefore excluded.
    pub excluded_recipients: Vec<RecipientId>,
    /// The size of the content as transmitted.
    pub bytes: u64,
}

#[derive(Clone, Debug)]
pub struct SubmissionOutcome {
    /// The recipients of a single message that were refused individually.
    pub refused_recipients: Vec<(RecipientId, Refusal)>,
    /// The result for all other recipients.
    pub result: SubmissionResult,
    pub connection_stats: ConnectionStats,
    pub reported_quotas: Vec<ReportedQuota>,
}

#[derive(Clone, Debug)]
pub enum SubmissionResult {
    /// The provider's reply for each part, including the provider's message id.
    Accepted(Vec<String>),
    /// Nothing was accepted. For a batch, `Reject` and `Split` mean that half of it may be
    /// accepted.
    Refused(Refusal),
    /// There was no clear reply. After a commit, the provider may have accepted the message.
    Indeterminate(String),
    /// An HTTP API answered with a 5xx error of its own. The request may have taken effect.
    ServerError(Refusal),
    /// The provider has already completed a different request with this idempotency key.
    KeyConflict(String),
    /// This upstream cannot represent the message, and nothing was sent. Another upstream may. The
    /// text is the failure reason if none can.
    Unsupported(String),
    /// The submission ended before its commit: it was cancelled, or no recipient remained.
    Withdrawn,
    /// These messages cannot be encoded in a batch, or the provider named them in refusing it.
    /// Nothing was accepted.
    Unbatchable(Vec<MessageId>),
    /// The content temporarily cannot be read from the spool.
    Unreadable(MessageId, String),
    /// The content failed its checksum.
    Corrupt(MessageId),
}

/// The state of the upstream's connections when a submission ended.
#[derive(Clone, Copy, Debug, Default)]
pub struct ConnectionStats {
    /// Whether this submission's connection was used for an earlier transaction.
    pub was_reused: bool,
    /// The number of other connections that are open and responsive.
    pub other_connection_count: usize,
}

impl From<SubmissionResult> for SubmissionOutcome {
    fn from(result: SubmissionResult) -> SubmissionOutcome {
        SubmissionOutcome {
            refused_recipients: Vec::new(),
            result,
            connection_stats: ConnectionStats::default(),
            reported_quotas: Vec::new(),
        }
    }
}

/// The capabilities of an upstream's single-message channel.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SingleSubmissionRules {
    pub max_recipients: usize,
    pub idempotency: Idempotency,
    /// A probe's outcome reports the quota, so probes are useful even without a fault.
    pub probe_reports_quota: bool,
    /// A submission can be pipelined behind a committed one on the same connection, which saves a
    /// round trip (RFC 2920 §3.1).
    pub can_pipeline: bool,
}

/// Which responses a provider caches under an idempotency key.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Idempotency {
    None,
    /// The provider discards a duplicate of an accepted submission.
    AcceptancesOnly,
    /// The provider also replays refusals, so a retry after a refusal needs a new key.
    AllResponses,
}

/// The limits of an upstream's batch channel.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BatchRules {
    pub max_messages: usize,
    /// The maximum total stored size of the messages.
    pub max_bytes: u64,
    /// Per message.
    pub max_recipients: usize,
    /// How long the provider retains an idempotency key.
    pub key_ttl: Duration,
}
