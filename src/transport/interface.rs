//! The interface that every transport provides to `delivery`.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use scheduler::{BatchRules, CommitRequest, SingleSubmissionRules, Submission, SubmissionOutcome};
use spool::ContentReader;

use super::outgoing::EncodingSettings;

/// The transports of an upstream, each with its submission limits.
#[derive(Clone)]
pub struct UpstreamTransports {
    pub single: (Arc<dyn Transport>, SingleSubmissionRules),
    pub batch: Option<(Arc<dyn Transport>, BatchRules)>,
}

/// Sends submissions to one upstream over one protocol.
pub trait Transport: Send + Sync {
    /// Makes one attempt at `submission`. `contents` has one reader for each part. The same
    /// submission with the same `settings` always produces the same bytes.
    ///
    /// If the future is dropped before [`CommitHook::commit_submission`] returns, nothing is
    /// delivered.
    fn submit_messages<'a>(
        &'a self,
        submission: &'a Submission,
        settings: &'a Arc<EncodingSettings>,
        contents: Vec<ContentReader>,
        commit_hook: &'a dyn CommitHook,
    ) -> BoxFuture<'a, SubmissionOutcome>;

    /// Returns the number of open connections.
    fn count_connections(&self) -> usize;

    /// Closes idle connections gracefully, and busy connections when they are released.
    fn close_connections(&self) -> BoxFuture<'_, ()>;
}

/// The callbacks from an in-flight submission to the scheduler.
pub trait CommitHook: Send + Sync {
    /// Call immediately before the irreversible step (the final dot or the HTTP request). Returns
    /// once the commit is recorded.
    fn commit_submission(&self, request: CommitRequest) -> BoxFuture<'_, ()>;

    /// Call after each [`scheduler::STALL_TIMEOUT`] in which the provider neither replied nor
    /// accepted any bytes.
    fn report_stall(&self);
}
