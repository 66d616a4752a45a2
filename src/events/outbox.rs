//! The thread that forwards records from the spool's outbox to the history and the webhook backlog.
//!
//! Each consumer stores its own position, and a record is acknowledged once both have it. While a
//! consumer cannot be written to, its records remain in the outbox. The thread blocks when idle.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use tokio::sync::oneshot;
use tracing::error;

use super::database::{EventDatabase, Result};
use super::history::HistoryWriter;
use super::problem_reporting::update_problem;
use super::record::{HistoryEventKind, HistoryRecord};
use super::webhook::backlog::WebhookBacklog;
use super::webhook::payload::get_topic;
use crate::clock::Clock;
use crate::config::Config;
use crate::config::history::HistoryConfig;
use crate::config::webhook::WebhookTopic;
use crate::problem::{ProblemKind, ProblemRegistry};
use crate::storage::OutboxStore;

/// Delay before dispatching a new record. Most messages are accepted and sent within it, and so
/// need only one history write.
const BATCH_DELAY: Duration = Duration::from_millis(500);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
const SPOOL_SYNC_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_BATCH_RECORDS: usize = 4096;

/// The parts of the configuration that the dispatcher uses.
#[derive(Clone)]
pub struct DispatcherConfig {
    history: HistoryConfig,
    topics: Vec<WebhookTopic>,
}

impl DispatcherConfig {
    pub fn from_config(config: &Config) -> DispatcherConfig {
        let topics = config
            .webhook
            .as_ref()
            .map(|webhook| webhook.events.clone());
        DispatcherConfig {
            history: config.history.clone(),
            topics: topics.unwrap_or_default(),
        }
    }

    pub fn is_history_enabled(&self) -> bool {
        !self.history.retention.is_zero()
    }

    pub fn is_webhook_subscribed(&self, kind: HistoryEventKind) -> bool {
        get_topic(kind).is_some_and(|topic| self.topics.contains(&topic))
    }
}

pub enum DispatcherCommand {
    /// A record was appended, and more may follow.
    RecordAppended,
    /// Enough records are pending for a large transaction.
    ThresholdReached,
    Flush(oneshot::Sender<()>),
    Configure(DispatcherConfig),
    Stop,
}

/// State of the dispatcher thread.
pub struct OutboxDispatcher {
    pub outbox: Arc<OutboxStore>,
    pub clock: Arc<Clock>,
    pub problems: Arc<ProblemRegistry>,
    pub config: DispatcherConfig,
    pub history_writer: HistoryWriter,
    pub webhook_backlog: Arc<WebhookBacklog>,
    pub pending_bytes: Arc<AtomicUsize>,
    pub positions: ConsumerPositions,
}

/// The last outbox sequence number that each consumer has processed. `None` until it is read from
/// the consumer's database.
#[derive(Default)]
pub struct ConsumerPositions {
    history: Option<u64>,
    webhook: Option<u64>,
}

impl OutboxDispatcher {
    pub fn run_dispatch_loop(mut self, command_receiver: &Receiver<DispatcherCommand>) {
        let mut next_dispatch_at = self.dispatch_records();
        loop {
            let command = match next_dispatch_at {
                Some(next_dispatch_at) => command_receiver
                    .recv_timeout(next_dispatch_at.saturating_duration_since(Instant::now())),
                None => command_receiver.recv().map_err(Into::into),
            };
            match command {
                Ok(DispatcherCommand::RecordAppended) => {
                    next_dispatch_at = next_dispatch_at
                        .into_iter()
                        .chain([Instant::now() + BATCH_DELAY])
                        .min();
                }
                Ok(DispatcherCommand::Flush(done_sender)) => {
                    next_dispatch_at = self.dispatch_records();
                    // The requester may have dropped the receiver.
                    done_sender.send(()).ok();
                }
                Ok(DispatcherCommand::Configure(config)) => {
                    self.dispatch_records();
                    self.config = config;
                    next_dispatch_at = self.dispatch_records();
                }
                Ok(DispatcherCommand::ThresholdReached) | Err(RecvTimeoutError::Timeout) => {
                    next_dispatch_at = self.dispatch_records();
                }
                Ok(DispatcherCommand::Stop) | Err(RecvTimeoutError::Disconnected) => break,
            }
        }
        self.dispatch_records();
        self.webhook_backlog.lock_database().close_connection();
    }

    /// Forwards all records appended so far. Returns the time of the next dispatch if a retry or
    /// pruning requires one.
    fn dispatch_records(&mut self) -> Option<Instant> {
        self.pending_bytes.store(0, Ordering::SeqCst);
        let outbox = &self.outbox;
        let last_sequence = outbox.get_last_sequence();
        // A record is readable only after it is synced.
        let is_synced = last_sequence == outbox.get_acknowledged_sequence()
            || outbox.block_until_synced(SPOOL_SYNC_TIMEOUT);

        let dispatch_error = self.dispatch_to_webhook(last_sequence).err();
        let webhook_error =
            dispatch_error.map(|error| error.format_with_advice(&self.webhook_backlog.path));
        let webhook_error = webhook_error.or_else(|| {
            self.webhook_backlog
                .lock_database()
                .get_corruption_problem()
        });
        self.webhook_backlog.update_errors(|errors| {
            errors.storage_error.clone_from(&webhook_error);
            errors
                .delivery_error
                .take_if(|_| self.config.topics.is_empty());
        });

        let (prune_delay, history_error) = match self.dispatch_to_history(last_sequence) {
            Ok(prune_delay) => (prune_delay, self.history_writer.get_problem()),
            Err(error) => (
                None,
                Some(error.format_with_advice(&self.history_writer.database.path)),
            ),
        };
        let has_error = history_error.is_some() || webhook_error.is_some();
        update_problem(&self.problems, ProblemKind::History, history_error);

        let processed_sequence = self.positions.history.min(self.positions.webhook);
        if let Some(processed_sequence) = processed_sequence.filter(|processed_sequence| {
            *processed_sequence > self.outbox.get_acknowledged_sequence()
        }) {
            self.outbox.acknowledge_events(processed_sequence);
        }
        let needs_retry = has_error || !is_synced;
        let delays = [prune_delay, needs_retry.then_some(RETRY_INTERVAL)];
        Instant::now().checked_add(delays.into_iter().flatten().min()?)
    }

    fn dispatch_to_webhook(&mut self, last_sequence: u64) -> Result<()> {
        let position = &mut self.positions.webhook;
        if self.config.topics.is_empty() {
            *position = Some(last_sequence);
            return Ok(());
        }
        let position = load_position(
            position,
            &mut self.webhook_backlog.lock_database(),
            &self.outbox,
        )?;
        forward_batches(
            &self.outbox,
            position,
            last_sequence,
            |mut records, position| {
                records.retain(|(_, record)| self.config.is_webhook_subscribed(record.event.kind));
                if records.is_empty() {
                    Ok(())
                } else {
                    self.webhook_backlog.enqueue_records(&records, position)
                }
            },
        )
    }

    /// Writes the records up to `last_sequence` to the history, and returns the delay until it next
    /// needs pruning.
    fn dispatch_to_history(&mut self, last_sequence: u64) -> Result<Option<Duration>> {
        let position = &mut self.positions.history;
        let history_config = &self.config.history;
        if self.config.is_history_enabled() {
            let position =
                load_position(position, &mut self.history_writer.database, &self.outbox)?;
            forward_batches(
                &self.outbox,
                position,
                last_sequence,
                |records, position| {
                    let records = records.into_iter().map(|(_, record)| record).collect();
                    // Prune first, in case the history has filled the disk.
                    self.history_writer
                        .prune_batch(history_config, self.clock.now())?;
                    self.history_writer
                        .write_records(records, position, self.clock.now())
                },
            )?;
        } else {
            *position = Some(last_sequence);
            self.history_writer.database.delete_database()?;
        }
        self.history_writer
            .prune_batch(history_config, self.clock.now())
    }
}

/// Returns `position`, after loading it from `database` if it is `None`.
fn load_position<'a>(
    position: &'a mut Option<u64>,
    database: &mut EventDatabase,
    outbox: &OutboxStore,
) -> Result<&'a mut u64> {
    if let Some(position) = position {
        return Ok(position);
    }
    let mut stored_position = database.read_outbox_position()?;
    // The database belongs to another spool, or is newer than the backup from which this spool was
    // restored.
    if stored_position > outbox.get_last_sequence() {
        stored_position = 0;
        database.commit_batch(stored_position, |_| Ok(()))?;
    }
    Ok(position.insert(stored_position.max(outbox.get_acknowledged_sequence())))
}

/// Passes the records after `position` to `consume` in batches, each with its last sequence number,
/// until `position` reaches `last_sequence`.
fn forward_batches(
    outbox: &OutboxStore,
    position: &mut u64,
    last_sequence: u64,
    mut consume: impl FnMut(Vec<(u64, HistoryRecord)>, u64) -> Result<()>,
) -> Result<()> {
    while *position < last_sequence {
        let events = outbox.read_events(*position, MAX_BATCH_RECORDS);
        let Some((&(batch_start, _), &(batch_end, _))) = events.first().zip(events.last()) else {
            break;
        };
        if batch_start > *position + 1 {
            let lost_count = batch_start - *position - 1;
            error!(
                lost = lost_count,
                "the outbox overflowed, so the oldest mail events are lost"
            );
            *position = batch_start - 1;
        }
        let records = events.iter().filter_map(|(sequence, bytes)| {
            let record = minicbor::decode(bytes);
            let log_decode_error =
                |error: &_| error!(%error, "cannot decode a mail event; it is discarded");
            Some((*sequence, record.inspect_err(log_decode_error).ok()?))
        });
        consume(records.collect(), batch_end)?;
        *position = batch_end;
    }
    Ok(())
}
