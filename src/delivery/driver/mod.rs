//! The delivery event loop: collects events, passes them to the scheduler, and executes the
//! resulting actions.

mod commands;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use scheduler::{
    FetchRequest, MessageId, MonotonicTime, Scheduler, SchedulerAction, SchedulerEvent,
    SubmissionId,
};
use spool::LogSequenceNumber;
use tokio::sync::{Notify, mpsc, oneshot};
use tokio::task::{JoinSet, yield_now};
use tokio::time::sleep;
use tracing::error;

use super::clients::{self, DeliveryClients};
use super::command::{DriverCommand, DriverCondition};
use super::encoding_history::EncodingHistory;
use super::statistics::DeliveryStatistics;
use super::workers::WorkerPool;
use super::{bounce, queue_reader, scheduler_log};
use crate::clock::Clock;
use crate::config::Config;
use crate::events::EventPublisher;
use crate::intake::{AcceptedEventReceiver, Enqueuer};
use crate::redis_limiter::RelayCluster;
use crate::storage::{MessageStore, MetadataStore};

/// Maximum number of events per receive, and of fetch rounds per loop iteration, before yielding to
/// other tasks.
const MAX_ITEMS_PER_ITERATION: usize = 64;
/// Tokio's timers do not count a suspend, so a wakeup after one is late by at most this time.
const MAX_SLEEP_TIME: Duration = Duration::from_mins(1);

/// The components that the driver uses.
pub struct DriverResources {
    pub store: Arc<MessageStore>,
    pub metadata: Arc<MetadataStore>,
    pub clock: Arc<Clock>,
    pub events: Arc<EventPublisher>,
    /// Queues bounces.
    pub enqueuer: Arc<Enqueuer>,
}

/// Owns the scheduler, and performs all I/O on its behalf.
pub struct Driver {
    store: Arc<MessageStore>,
    metadata: Arc<MetadataStore>,
    clock: Arc<Clock>,
    events: Arc<EventPublisher>,
    enqueuer: Arc<Enqueuer>,
    config: Arc<Config>,
    is_sending: bool,
    scheduler: Scheduler,
    workers: WorkerPool,
    encoding_history: EncodingHistory,
    worker_event_receiver: mpsc::UnboundedReceiver<SchedulerEvent>,
    bounce_tasks: JoinSet<()>,
    statistics: DeliveryStatistics,
    limiter_changed: Arc<Notify>,
    cluster: Option<RelayCluster>,
    pending_fetches: Vec<FetchRequest>,
    /// The next message id of the full queue scan that follows a reload or an expiry, and the time
    /// at which the scan resumes.
    queue_scan: Option<(MessageId, MonotonicTime)>,
    /// Another scan must follow the current one.
    is_rescan_requested: bool,
    /// Corrupt messages that could not be quarantined, each with its retry time.
    quarantine_retries: Vec<(MessageId, MonotonicTime)>,
    /// Sequence number of the latest change written to the spool.
    last_lsn: LogSequenceNumber,
    waiters: Vec<(DriverCondition, oneshot::Sender<()>)>,
}

impl Driver {
    /// Restores the saved state and applies `config`. Call it inside the runtime that will run the
    /// driver. If `clients` is `None`, sending is disabled.
    pub fn new(
        resources: DriverResources,
        config: Arc<Config>,
        clients: Option<DeliveryClients>,
    ) -> spool::Result<Driver> {
        let DriverResources {
            store,
            metadata,
            clock,
            events,
            enqueuer,
        } = resources;
        let mut saved_state = metadata.load_saved_state()?;
        // Even a command needs the batches, to defer an edit of an unconfirmed one's members.
        let restored_events = std::mem::take(&mut saved_state.batches)
            .into_iter()
            .map(|batch| queue_reader::restore_batch(&store, batch))
            .collect::<spool::Result<_>>()?;
        let mut statistics = DeliveryStatistics::default();
        statistics.apply_config(&config, &saved_state.usage);
        let (worker_event_sender, worker_event_receiver) = mpsc::unbounded_channel();
        let mut driver = Driver {
            workers: WorkerPool::new(store.clone(), worker_event_sender),
            encoding_history: EncodingHistory::from_store(metadata.clone()),
            worker_event_receiver,
            store,
            metadata,
            clock,
            events,
            enqueuer,
            config: config.clone(),
            is_sending: false,
            scheduler: Scheduler::new(saved_state, fastrand::u64(..)),
            bounce_tasks: JoinSet::new(),
            statistics,
            limiter_changed: Arc::default(),
            cluster: None,
            pending_fetches: Vec::new(),
            queue_scan: None,
            is_rescan_requested: false,
            quarantine_retries: Vec::new(),
            last_lsn: LogSequenceNumber::default(),
            waiters: Vec::new(),
        };
        driver.apply_config(config, clients, restored_events);
        Ok(driver)
    }

    /// Runs until all senders of `command_receiver` are dropped.
    pub async fn run_event_loop(
        mut self,
        mut accepted_receiver: AcceptedEventReceiver,
        mut command_receiver: mpsc::UnboundedReceiver<DriverCommand>,
    ) {
        let mut accepted_events = Vec::new();
        let mut events = Vec::new();
        loop {
            let now = self.clock.now();
            let wake_at = self.compute_next_wake_time();
            let mut command = None;
            if wake_at <= now {
                yield_now().await;
            } else {
                tokio::select! {
                    biased;
                    _ = self.worker_event_receiver.recv_many(&mut events, MAX_ITEMS_PER_ITERATION) => {}
                    _ = accepted_receiver.recv_many(&mut accepted_events, MAX_ITEMS_PER_ITERATION) => {}
                    received = command_receiver.recv() => if received.is_none() { return } else { command = received },
                    () = self.limiter_changed.notified() => events.push(SchedulerEvent::LimiterChanged),
                    Some(_) = self.bounce_tasks.join_next() => {}
                    () = sleep((wake_at - now).min(MAX_SLEEP_TIME)), if wake_at != MonotonicTime::NEVER => {}
                }
            }
            // Receive the command before draining `accepted_receiver`, so that the command observes every
            // message that its caller saw accepted.
            let command = command.or_else(|| command_receiver.try_recv().ok());
            events.extend(std::iter::from_fn(|| {
                self.worker_event_receiver.try_recv().ok()
            }));
            accepted_events.extend(std::iter::from_fn(|| accepted_receiver.try_recv().ok()));
            for accepted_event in accepted_events.drain(..) {
                self.statistics.record_mail_event(&accepted_event);
                events.push(SchedulerEvent::Queued {
                    last_index: accepted_event.message.id.index,
                    message: accepted_event.message,
                });
            }
            let due_retries: Vec<_> = self
                .quarantine_retries
                .extract_if(.., |(_, due_at)| *due_at <= now)
                .collect();
            due_retries
                .into_iter()
                .for_each(|(id, _)| self.quarantine_message(id));
            self.handle_events(events.drain(..));
            // The page is read only now, so that it reflects the actions of those events.
            let scanned_events = self.advance_queue_scan();
            if !scanned_events.is_empty() {
                self.handle_events(scanned_events);
            }
            for _ in 0..MAX_ITEMS_PER_ITERATION {
                if self.pending_fetches.is_empty() {
                    break;
                }
                self.handle_events([]);
            }
            if let Some(command) = command {
                self.execute_command(command);
            }
            self.notify_waiters();
        }
    }

    /// Applies `config` and `clients`. It neither refills a quota nor shortens a provider's
    /// retry-after delay.
    fn apply_config(
        &mut self,
        config: Arc<Config>,
        clients: Option<DeliveryClients>,
        restored_events: Vec<SchedulerEvent>,
    ) {
        let cluster = clients.as_ref().and_then(|clients| clients.cluster.clone());
        if let (Some(cluster), Some(previous)) = (&cluster, &self.cluster) {
            cluster.inherit_outages(previous, &config.upstreams);
        }
        self.cluster = cluster;
        let scheduler_config = clients::build_scheduler_config(
            &config,
            clients.as_ref(),
            &self.metadata,
            &self.clock,
            &self.limiter_changed,
        );
        if let Some(clients) = &clients {
            self.clock.persist_anchor_if_stale();
            self.encoding_history
                .record_settings(clients.encoding_settings.clone(), self.clock.now());
        }
        self.is_sending = clients.is_some();
        self.queue_scan = self
            .is_sending
            .then_some((MessageId::default(), MonotonicTime::ZERO));
        tokio::spawn(
            self.workers
                .replace_transports(clients.map_or_default(|clients| clients.transports)),
        );
        self.statistics.apply_config(&config, &HashMap::new());
        self.config = config;
        let store = self.store.clone();
        self.handle_events(
            [SchedulerEvent::Configure(scheduler_config.into())]
                .into_iter()
                .chain(restored_events)
                .chain(queue_reader::read_flow_heads(&store)),
        );
    }

    /// Passes `events` to the scheduler and executes its actions. Returns the sequence number that
    /// covers all resulting spool changes.
    fn handle_events(
        &mut self,
        events: impl IntoIterator<Item = SchedulerEvent>,
    ) -> LogSequenceNumber {
        let Driver {
            store,
            clock,
            scheduler,
            workers,
            statistics,
            pending_fetches,
            ..
        } = self;
        let now = clock.now();
        let mut completed_ids = Vec::new();
        let fetch_events = pending_fetches
            .drain(..)
            .map(|fetch| queue_reader::fetch_message(store, fetch, now));
        let events = fetch_events.chain(events).inspect(|event| {
            if let SchedulerEvent::Completed(id, outcome) = event {
                workers
                    .get_upstream_id(*id)
                    .inspect(|upstream| statistics.record_outcome(upstream, outcome));
                completed_ids.push(*id);
            }
        });
        let actions = scheduler.handle_events(events, now);
        if actions.iter().any(|action| {
            matches!(
                action,
                SchedulerAction::Store { .. } | SchedulerAction::Save(_)
            )
        }) {
            clock.persist_anchor_if_stale();
        }
        for action in actions {
            self.execute_action(action, &mut completed_ids);
        }
        self.finish_submissions(&mut completed_ids);
        self.last_lsn
    }

    fn execute_action(&mut self, action: SchedulerAction, completed_ids: &mut Vec<SubmissionId>) {
        let store = &self.store;
        let get_required_lsn = |needs_sync| {
            if needs_sync {
                self.last_lsn
            } else {
                LogSequenceNumber::default()
            }
        };
        match action {
            SchedulerAction::Fetch(fetch) => self.pending_fetches.push(fetch),
            SchedulerAction::Submit {
                submission,
                needs_sync,
            } => {
                // Start the sync now, so that it overlaps with the wait for the reply to MAIL.
                if needs_sync {
                    store.request_flush();
                }
                let settings = match submission.first_sent_at {
                    Some(time) => self.encoding_history.find_settings(time, self.clock.now()),
                    None => self.encoding_history.get_current_settings(),
                };
                self.workers
                    .start_submission(submission, settings, get_required_lsn(needs_sync));
            }
            SchedulerAction::Commit { id, needs_sync } => {
                let required_lsn = get_required_lsn(needs_sync);
                self.finish_submissions(completed_ids);
                self.workers.allow_commit(id, required_lsn);
            }
            SchedulerAction::Withdraw(id) => self.workers.withdraw_submission(id),
            SchedulerAction::Store {
                message,
                changed_recipients,
            } => self.last_lsn = store.update_message(&message, &changed_recipients),
            SchedulerAction::Remove(id) => self.last_lsn = store.remove_message(id),
            SchedulerAction::Quarantine(id) => self.quarantine_message(id),
            SchedulerAction::Save(change) => {
                self.last_lsn = self.last_lsn.max(self.metadata.save_state_change(&change));
            }
            SchedulerAction::ScanQueue => {
                self.is_rescan_requested = self.queue_scan.is_some();
                self.queue_scan.get_or_insert_default();
            }
            SchedulerAction::Bounce {
                message,
                other_message_count,
            } => {
                self.bounce_tasks.spawn(bounce::send_bounce(
                    message,
                    other_message_count,
                    self.store.clone(),
                    self.enqueuer.clone(),
                    self.config.clone(),
                ));
            }
            SchedulerAction::Report(event) => {
                self.statistics.record_mail_event(&event);
                self.events.publish_event(&event);
            }
            SchedulerAction::Log(log_event) => scheduler_log::write_log_event(log_event),
        }
    }

    /// Releases the workers in `completed_ids`. The scheduler emits outcome changes before commit
    /// actions, so `last_lsn` covers their outcomes.
    fn finish_submissions(&mut self, completed_ids: &mut Vec<SubmissionId>) {
        completed_ids
            .drain(..)
            .for_each(|id| self.workers.finish_submission(id, self.last_lsn));
    }

    fn quarantine_message(&mut self, id: MessageId) {
        if let Err(error) = self.store.quarantine_message(id) {
            error!(%id, %error, "cannot quarantine a corrupt message; retrying");
            self.quarantine_retries.push((
                id,
                self.clock.now() + self.config.retry.message_backoff.initial_delay,
            ));
        }
    }

    fn compute_next_wake_time(&self) -> MonotonicTime {
        let fetch_wake_at = if self.pending_fetches.is_empty() {
            MonotonicTime::NEVER
        } else {
            MonotonicTime::ZERO
        };
        let scan_wake_at = self
            .queue_scan
            .map_or(MonotonicTime::NEVER, |(_, due_at)| due_at);
        let quarantine_retry_times = self.quarantine_retries.iter().map(|(_, due_at)| *due_at);
        quarantine_retry_times
            .chain([fetch_wake_at, scan_wake_at])
            .fold(self.scheduler.next_wake_at(), MonotonicTime::min)
    }

    fn advance_queue_scan(&mut self) -> Vec<SchedulerEvent> {
        let now = self.clock.now();
        let Some((start_id, _)) = self.queue_scan.filter(|(_, due_at)| *due_at <= now) else {
            return Vec::new();
        };
        match queue_reader::scan_queue_page(&self.store, start_id) {
            Ok((events, next_id)) => {
                // Pause for as long as the page took, which limits the scan to half of the thread's
                // time.
                let finished_at = self.clock.now();
                let next_id = next_id.or_else(|| {
                    std::mem::take(&mut self.is_rescan_requested).then(MessageId::default)
                });
                self.queue_scan =
                    next_id.map(|next_id| (next_id, finished_at + (finished_at - now)));
                events
            }
            Err(error) => {
                error!(%error, "cannot read the queue; retrying");
                self.queue_scan = Some((start_id, now + queue_reader::INDEX_ERROR_RETRY_DELAY));
                Vec::new()
            }
        }
    }
}
