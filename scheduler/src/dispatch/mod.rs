//! The life cycle of a submission: selection, batching, the in-flight state and its outcome.

mod backoff;
mod batch;
mod delay;
mod in_flight;
mod outcome;
mod refusal;
mod retry_policy;
mod selector;
mod submission;

pub use backoff::{Backoff, Deferral, RetryConfig};
pub use delay::{DispatchDelay, QuotaExhaustion};
pub use in_flight::STALL_TIMEOUT;
pub use refusal::{Refusal, RefusalClass, SmtpStage};
pub use submission::{
    AbortPolicy, BatchRules, CommitRequest, ConnectionStats, Idempotency, SingleSubmissionRules,
    Submission, SubmissionOutcome, SubmissionPart, SubmissionResult,
};

pub(crate) use batch::{Batch, BatchQueue};
pub(crate) use in_flight::{ChannelOccupancy, InFlightSubmission, SubmissionPayload};
pub(crate) use outcome::OutcomeHandler;
pub(crate) use refusal::RefusalScope;
pub(crate) use retry_policy::{MAX_UNATTRIBUTED_REFUSALS, RetryDecision, RetryState};
pub(crate) use selector::{MessageSelector, NoSelection, ServedRoutes};
