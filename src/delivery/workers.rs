//! Runs one task per submission. Each task requests permission to commit once, and returns one
//! outcome.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use futures_util::future::{BoxFuture, join_all};
use scheduler::rate_limit::Channel;
use scheduler::{
    CommitRequest, SchedulerEvent, Submission, SubmissionId, SubmissionOutcome, SubmissionResult,
    UpstreamId,
};
use spool::{ContentReader, LogSequenceNumber};
use tokio::sync::{Notify, mpsc};

use crate::storage::MessageStore;
use crate::transport::outgoing::EncodingSettings;
use crate::transport::{CommitHook, Transport, UpstreamTransports};

/// The transports, and the submission tasks that use them.
pub struct WorkerPool {
    store: Arc<MessageStore>,
    transports: HashMap<UpstreamId, UpstreamTransports>,
    active_submissions: HashMap<SubmissionId, ActiveSubmission>,
    /// Sequence numbers of each upstream's latest outcomes, newest first.
    outcome_lsns: HashMap<UpstreamId, VecDeque<LogSequenceNumber>>,
    event_sender: mpsc::UnboundedSender<SchedulerEvent>,
}

struct ActiveSubmission {
    upstream: UpstreamId,
    max_connections: usize,
    /// The change that must be synced before the submission commits.
    required_lsn: LogSequenceNumber,
    worker: Arc<SubmissionWorker>,
}

struct SubmissionWorker {
    id: SubmissionId,
    store: Arc<MessageStore>,
    event_sender: mpsc::UnboundedSender<SchedulerEvent>,
    commit_lsn: OnceLock<LogSequenceNumber>,
    commit_allowed: Notify,
    withdrawal_requested: Notify,
    has_committed: AtomicBool,
}

impl WorkerPool {
    pub fn new(
        store: Arc<MessageStore>,
        event_sender: mpsc::UnboundedSender<SchedulerEvent>,
    ) -> WorkerPool {
        WorkerPool {
            store,
            transports: HashMap::new(),
            active_submissions: HashMap::new(),
            outcome_lsns: HashMap::new(),
            event_sender,
        }
    }

    /// Installs `new_transports`, and returns a future that closes the previous ones. Workers that
    /// still use them finish first.
    pub fn replace_transports(
        &mut self,
        new_transports: HashMap<UpstreamId, UpstreamTransports>,
    ) -> impl Future<Output = ()> + use<> {
        let old_transports = std::mem::replace(&mut self.transports, new_transports);
        async move {
            join_all(
                old_transports
                    .values()
                    .flat_map(iter_transports)
                    .map(|transport| transport.close_connections()),
            )
            .await;
        }
    }

    pub fn is_idle(&self) -> bool {
        self.active_submissions.is_empty()
    }

    pub fn count_connections(&self, upstream: &UpstreamId) -> usize {
        self.transports
            .get(upstream)
            .into_iter()
            .flat_map(iter_transports)
            .map(|transport| transport.count_connections())
            .sum()
    }

    /// Spawns a worker for `submission`, which is encoded with `settings` and cannot commit until
    /// `required_lsn` is synced.
    pub fn start_submission(
        &mut self,
        submission: Submission,
        settings: Arc<EncodingSettings>,
        required_lsn: LogSequenceNumber,
    ) {
        let transport = self
            .transports
            .get(&submission.upstream)
            .and_then(|transports| match submission.channel {
                Channel::Single => Some(transports.single.0.clone()),
                Channel::Batch => Some(transports.batch.as_ref()?.0.clone()),
            });
        let worker = Arc::new(SubmissionWorker {
            id: submission.id,
            store: self.store.clone(),
            event_sender: self.event_sender.clone(),
            commit_lsn: OnceLock::new(),
            commit_allowed: Notify::new(),
            withdrawal_requested: Notify::new(),
            has_committed: AtomicBool::new(false),
        });
        let active_submission = ActiveSubmission {
            upstream: submission.upstream.clone(),
            max_connections: submission.max_connections,
            required_lsn,
            worker: worker.clone(),
        };
        self.active_submissions
            .insert(submission.id, active_submission);
        tokio::spawn(async move {
            let outcome = match transport {
                Some(transport) => {
                    worker
                        .run_submission(&*transport, submission, &settings)
                        .await
                }
                None => SubmissionResult::Withdrawn.into(),
            };
            worker.send_event(SchedulerEvent::Completed(worker.id, outcome));
        });
    }

    /// Lets submission `id` commit once `required_lsn` is synced.
    ///
    /// With one unsynced outcome and one unanswered final dot per connection, a crash duplicates at
    /// most two messages per connection. Any older outcome must therefore also be synced first.
    pub fn allow_commit(&mut self, id: SubmissionId, required_lsn: LogSequenceNumber) {
        let Some(active_submission) = self.active_submissions.get(&id) else {
            return;
        };
        let connection_count = self
            .count_connections(&active_submission.upstream)
            .clamp(1, active_submission.max_connections.max(1));
        let overdue_lsn = self
            .outcome_lsns
            .get(&active_submission.upstream)
            .and_then(|outcome_lsns| outcome_lsns.get(connection_count));
        let lsn = required_lsn
            .max(active_submission.required_lsn)
            .max(overdue_lsn.copied().unwrap_or_default());
        active_submission.worker.commit_lsn.get_or_init(|| lsn);
        active_submission.worker.commit_allowed.notify_one();
    }

    pub fn withdraw_submission(&self, id: SubmissionId) {
        if let Some(active_submission) = self.active_submissions.get(&id) {
            active_submission.worker.withdrawal_requested.notify_one();
        }
    }

    pub fn get_upstream_id(&self, id: SubmissionId) -> Option<&UpstreamId> {
        self.active_submissions
            .get(&id)
            .map(|active_submission| &active_submission.upstream)
    }

    /// Removes submission `id`. `outcome_lsn` is the spool change that covers its outcome.
    pub fn finish_submission(&mut self, id: SubmissionId, outcome_lsn: LogSequenceNumber) {
        if let Some(ActiveSubmission {
            upstream,
            max_connections,
            ..
        }) = self.active_submissions.remove(&id)
        {
            let outcome_lsns = self.outcome_lsns.entry(upstream).or_default();
            outcome_lsns.truncate(max_connections);
            outcome_lsns.push_front(outcome_lsn);
        }
    }
}

fn iter_transports(transports: &UpstreamTransports) -> impl Iterator<Item = &Arc<dyn Transport>> {
    [&transports.single.0]
        .into_iter()
        .chain(transports.batch.iter().map(|(transport, _)| transport))
}

impl SubmissionWorker {
    async fn run_submission(
        &self,
        transport: &dyn Transport,
        submission: Submission,
        settings: &Arc<EncodingSettings>,
    ) -> SubmissionOutcome {
        let withdrawal = async {
            self.withdrawal_requested.notified().await;
            if self.has_committed.load(Ordering::Relaxed) {
                std::future::pending::<()>().await;
            }
        };
        let submit_future = async {
            match self.open_contents(&submission) {
                Ok(contents) => {
                    transport
                        .submit_messages(&submission, settings, contents, self)
                        .await
                }
                Err(result) => result.into(),
            }
        };
        tokio::select! {
            biased;
            () = withdrawal => SubmissionResult::Withdrawn.into(),
            outcome = submit_future => outcome,
        }
    }

    fn open_contents(
        &self,
        submission: &Submission,
    ) -> Result<Vec<ContentReader>, SubmissionResult> {
        let open_content = |id| match self.store.open_content(id) {
            Ok(Some(content)) => Ok(content),
            Ok(None) | Err(spool::SpoolError::Corrupt) => Err(SubmissionResult::Corrupt(id)),
            Err(error) => Err(SubmissionResult::Unreadable(id, error.to_string())),
        };
        submission
            .parts
            .iter()
            .map(|part| open_content(part.message.id))
            .collect()
    }

    fn send_event(&self, event: SchedulerEvent) {
        // The receiver is dropped only when the relay shuts down without waiting for this worker.
        self.event_sender.send(event).ok();
    }
}

impl CommitHook for SubmissionWorker {
    fn commit_submission(&self, commit_request: CommitRequest) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            self.send_event(SchedulerEvent::CommitRequested(self.id, commit_request));
            self.commit_allowed.notified().await;
            self.store
                .wait_for_sync(self.commit_lsn.get().copied().unwrap_or_default())
                .await;
            self.has_committed.store(true, Ordering::Relaxed);
        })
    }

    fn report_stall(&self) {
        self.send_event(SchedulerEvent::Stalled(self.id));
    }
}
