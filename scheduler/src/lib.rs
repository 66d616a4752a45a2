//! Decides which message is sent next, to which upstream and when, and what an outcome means for
//! each recipient.
//!
//! [`Scheduler::handle_events`] takes events and the current time, and returns actions. This crate
//! performs no I/O and reads no clock, so the simulation in `tests/` runs the production code.
//!
//! ```text
//! SchedulerEvent ─▶ scheduler ─▶ SchedulerAction
//!                       │
//!                       ▼
//!                   dispatch     selector ─▶ batch ─▶ in_flight ─▶ outcome ─▶ retry_policy
//!                       ├─▶ queue        MessageQueue: backlog, cursor, fair_queue
//!                       │     └─▶ message      model, update, dsn_policy
//!                       ├─▶ upstream     evidence, circuit_breaker, sender_circuits, connection_limit, a limiter
//!                       │     ▼
//!                       └─▶ rate_limit   limiters, sender_limits, recipient_limits
//! ```
//!
//! Each group's submodules are private, and its `mod.rs` lists what the rest of the crate may use.

mod action;
mod config;
mod dispatch;
mod event;
mod forecast;
mod ids;
mod message;
mod overview;
mod queue;
pub mod rate_limit;
mod saved;
mod scheduler;
mod time;
mod upstream;

pub use action::{FetchRequest, LogEvent, SchedulerAction};
pub use config::{
    AddressResolution, AddressResolver, RateLimiterFactory, RouteError, SchedulerConfig,
    UpstreamPolicy,
};
pub use dispatch::{
    AbortPolicy, Backoff, BatchRules, CommitRequest, ConnectionStats, Deferral, DispatchDelay,
    Idempotency, QuotaExhaustion, Refusal, RefusalClass, RetryConfig, STALL_TIMEOUT,
    SingleSubmissionRules, SmtpStage, Submission, SubmissionOutcome, SubmissionPart,
    SubmissionResult,
};
pub use event::{FetchResponse, FetchResult, NotDueSummary, SchedulerEvent};
pub use forecast::Forecast;
pub use ids::{
    BatchKey, FlowId, MessageId, ParseMessageIdError, RecipientId, SenderId, SubmissionId,
    UpstreamId,
};
pub use message::{
    DeliveryState, HeaderSummary, Lane, MailEvent, MailEventKind, MaxAgeByLane, Message,
    MessageEdit, QueueStatus, Recipient, RecipientState, RefusalCount, SenderScope,
    UnconfirmedSubmission,
};
pub use overview::{
    ChannelOverview, FlowSummary, SchedulerOverview, UnconfirmedBatches, UpstreamOverview,
};
pub use queue::{BlockReason, FlowClassifier, FlowContext, compute_slot_interval};
pub use rate_limit::RecipientFlood;
pub use saved::{
    BudgetOwner, SavedBatch, SavedState, StateChange, UpstreamFault, UpstreamFaultKind,
};
pub use scheduler::Scheduler;
pub use time::MonotonicTime;
