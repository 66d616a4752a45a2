//! Publishes each mail event to the log, the history and the webhook.
//!
//! The log is written immediately. For the other two, a record is appended to the spool's outbox
//! before the state change that it describes, so any outcome that survives a crash has its record.
//! A dispatcher thread then forwards the records in batches.

pub mod database;
pub mod history;
mod log;
mod outbox;
pub mod problem_reporting;
pub mod record;
pub mod secure_delete;
pub mod webhook;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, PoisonError, RwLock};
use std::thread::{self, JoinHandle};

use scheduler::MailEvent;
use tokio::sync::oneshot;
use tracing::error;

use crate::clock::Clock;
use crate::config::Config;
use crate::problem::{ProblemKind, ProblemRegistry};
use crate::storage::OutboxStore;
use outbox::{DispatcherCommand, DispatcherConfig, OutboxDispatcher};
use problem_reporting::update_problem;
use record::{HistoryEventKind, HistoryRecord, UnixMillis, to_cbor};
use webhook::backlog::WebhookBacklog;

/// Pending outbox bytes at which dispatch starts without waiting for more records.
const DISPATCH_THRESHOLD_BYTES: usize = spool::DEFAULT_MAX_OUTBOX_BYTES as usize / 8;

/// Publishes mail events, and owns the outbox dispatcher thread.
pub struct EventPublisher {
    outbox: Arc<OutboxStore>,
    clock: Arc<Clock>,
    webhook_backlog: Arc<WebhookBacklog>,
    dispatcher_config: RwLock<DispatcherConfig>,
    /// Bytes appended to the outbox since the last dispatch began.
    pending_bytes: Arc<AtomicUsize>,
    command_sender: Sender<DispatcherCommand>,
    dispatcher_thread: Mutex<Option<JoinHandle<()>>>,
}

impl EventPublisher {
    /// Starts the dispatcher thread, which runs while the spool is open, in the daemon or in a CLI
    /// command.
    pub fn spawn_dispatcher(
        config: &Config,
        outbox: Arc<OutboxStore>,
        clock: Arc<Clock>,
        problems: Arc<ProblemRegistry>,
    ) -> EventPublisher {
        let webhook_backlog = Arc::new(WebhookBacklog::new(&config.spool, problems.clone()));
        let pending_bytes = Arc::new(AtomicUsize::new(0));
        let (command_sender, command_receiver) = mpsc::channel();
        let dispatcher = OutboxDispatcher {
            outbox: outbox.clone(),
            positions: Default::default(),
            clock: clock.clone(),
            problems: problems.clone(),
            config: DispatcherConfig::from_config(config),
            history_writer: history::HistoryWriter::new(&config.spool),
            webhook_backlog: webhook_backlog.clone(),
            pending_bytes: pending_bytes.clone(),
        };
        let thread_builder = thread::Builder::new().name("history".into());
        let spawn_result =
            thread_builder.spawn(move || dispatcher.run_dispatch_loop(&command_receiver));
        if let Err(error) = &spawn_result {
            let text = format!("cannot start the history thread: {error}; restart the relay");
            update_problem(&problems, ProblemKind::History, Some(text));
        }
        EventPublisher {
            outbox,
            clock,
            webhook_backlog,
            dispatcher_config: RwLock::new(DispatcherConfig::from_config(config)),
            pending_bytes,
            command_sender,
            dispatcher_thread: Mutex::new(spawn_result.ok()),
        }
    }

    pub fn apply_config(&self, config: &Config) {
        let dispatcher_config = self.dispatcher_config.write();
        *dispatcher_config.unwrap_or_else(PoisonError::into_inner) =
            DispatcherConfig::from_config(config);
        self.send_command(DispatcherCommand::Configure(DispatcherConfig::from_config(
            config,
        )));
    }

    /// Publishes `event` without blocking. Call it before writing the corresponding state change to
    /// the spool.
    pub fn publish_event(&self, event: &MailEvent) {
        log::log_mail_event(event);
        let dispatcher_config = self
            .dispatcher_config
            .read()
            .unwrap_or_else(PoisonError::into_inner);
        if !dispatcher_config.is_history_enabled()
            && !dispatcher_config
                .is_webhook_subscribed(HistoryEventKind::from_mail_event_kind(&event.kind))
        {
            return;
        }
        let record = HistoryRecord::from_mail_event(
            event,
            UnixMillis::from_timestamp(self.clock.to_wall_time(event.occurred_at)),
        );
        let bytes = to_cbor(&record);
        let size = bytes.len();
        self.outbox.append_event(bytes);
        let previous_pending_bytes = self.pending_bytes.fetch_add(size, Ordering::SeqCst);
        if previous_pending_bytes < DISPATCH_THRESHOLD_BYTES
            && previous_pending_bytes + size >= DISPATCH_THRESHOLD_BYTES
        {
            self.send_command(DispatcherCommand::ThresholdReached);
        } else if previous_pending_bytes == 0 {
            self.send_command(DispatcherCommand::RecordAppended);
        }
    }

    /// Flushes the outbox if `DISPATCH_THRESHOLD_BYTES` are pending. Bulk operations, such as
    /// deleting a long queue, await this every few thousand events so that the outbox does not
    /// overflow.
    pub async fn apply_backpressure(&self) {
        if self.pending_bytes.load(Ordering::SeqCst) >= DISPATCH_THRESHOLD_BYTES {
            self.flush_outbox().await;
        }
    }

    /// Waits until every published event is in the history, or writing it there has failed.
    pub async fn flush_outbox(&self) {
        let (done_sender, done_receiver) = oneshot::channel();
        self.send_command(DispatcherCommand::Flush(done_sender));
        // A dispatcher that has exited ran a final dispatch first.
        done_receiver.await.ok();
    }

    pub fn get_webhook_backlog(&self) -> Arc<WebhookBacklog> {
        self.webhook_backlog.clone()
    }

    /// Dispatches the remaining events and joins the thread. Call it before closing the spool.
    pub fn stop_dispatcher(&self) {
        self.send_command(DispatcherCommand::Stop);
        let mut dispatcher_thread = self
            .dispatcher_thread
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        if let Some(Err(_)) = dispatcher_thread.take().map(JoinHandle::join) {
            error!("the history thread panicked; its records remain in the spool's outbox");
        }
    }

    fn send_command(&self, command: DispatcherCommand) {
        // After the dispatcher exits, records remain in the outbox until the next start.
        self.command_sender.send(command).ok();
    }
}

impl Drop for EventPublisher {
    fn drop(&mut self) {
        self.stop_dispatcher();
    }
}
