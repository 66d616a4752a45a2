//! The admin service, which implements each administrative operation for all front ends.

use std::sync::{Arc, PoisonError, RwLock};

use std::time::Duration;

use anyhow::Result;
use scheduler::{MessageEdit, MessageId, SchedulerEvent};
use spool::{ContentReader, LogSequenceNumber, MessageCounts};
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tracing::{info, warn};

use super::query::filter::MessageFilter;
use super::query::history_search::{self, HistoryPage, HistoryQuery};
use super::query::queue_search::QueueSearch;
use super::query::top::TopReport;
use super::status::model::RelayStatus;
use super::status::report;
use super::view::MessageView;
use crate::clock::Clock;
use crate::components::RelayComponents;
use crate::config::Config;
use crate::delivery::{
    DeliveryClients, DeliveryEstimate, DeliveryHandle, DriverCondition, EditRequest, EditSelector,
    EditSummary, EditTarget,
};
use crate::events::EventPublisher;
use crate::intake::AcceptedEventReceiver;
use crate::problem::ProblemRegistry;
use crate::storage::MessageStore;

/// Messages edited per call to the driver, so that delivery continues between batches.
const EDIT_BATCH_SIZE: usize = 256;
/// Matches fetched per search. A search reads ahead of its page, so small pages would read each
/// message many times.
const SEARCH_BATCH_SIZE: usize = 64 * EDIT_BATCH_SIZE;

/// Queries and controls the queue and its delivery.
pub struct AdminService {
    store: Arc<MessageStore>,
    clock: Arc<Clock>,
    events: Arc<EventPublisher>,
    problems: Arc<ProblemRegistry>,
    config: RwLock<Arc<Config>>,
    delivery: DeliveryHandle,
}

/// One page of search results, in queue order.
pub struct QueuePage {
    pub entries: Vec<MessageView>,
    /// The first id of the next page, or `None` at the end.
    pub next_id: Option<MessageId>,
}

impl AdminService {
    /// Starts the delivery thread, and returns the service that controls it. If `clients` is `None`,
    /// no mail is sent.
    pub fn start_service(
        components: &RelayComponents,
        accepted_receiver: AcceptedEventReceiver,
        config: Arc<Config>,
        clients: Option<DeliveryClients>,
    ) -> Result<Arc<AdminService>> {
        Ok(Arc::new(AdminService {
            store: components.store.clone(),
            clock: components.clock.clone(),
            events: components.events.clone(),
            problems: components.problems.clone(),
            delivery: components.spawn_delivery(accepted_receiver, config.clone(), clients)?,
            config: RwLock::new(config),
        }))
    }

    pub async fn apply_config(&self, config: Arc<Config>, clients: DeliveryClients) -> Result<()> {
        self.events.apply_config(&config);
        *self.config.write().unwrap_or_else(PoisonError::into_inner) = config.clone();
        self.delivery.apply_config(config, clients).await
    }

    /// Returns the current configuration.
    pub fn get_config(&self) -> Arc<Config> {
        self.config
            .read()
            .unwrap_or_else(PoisonError::into_inner)
            .clone()
    }

    pub async fn get_status(&self) -> Result<RelayStatus> {
        let snapshot = self.delivery.take_snapshot().await?;
        let (store, problems, config) =
            (self.store.clone(), self.problems.clone(), self.get_config());
        Ok(
            spawn_blocking(move || report::build_status(snapshot, &store, &problems, &config))
                .await??,
        )
    }

    pub fn get_message_counts(&self) -> MessageCounts {
        self.store.get_message_counts()
    }

    /// Returns the error that currently prevents storing new mail, if any.
    pub fn get_write_error(&self) -> Option<String> {
        self.store.get_write_error()
    }

    /// Returns the elapsed time of the journal write in progress, or zero if there is none.
    pub fn get_write_stall_duration(&self) -> Duration {
        self.store.get_write_stall_duration()
    }

    /// Opens the stored content of message `id`, or returns `None` if it has left the queue.
    pub fn open_content(&self, id: MessageId) -> spool::Result<Option<ContentReader>> {
        self.store.open_content(id)
    }

    /// Waits until every mail event so far is in the history.
    pub async fn flush_events(&self) {
        self.events.flush_outbox().await;
    }

    /// Returns up to `limit` messages that match `filter`, starting at `start_id`.
    pub async fn list_messages(
        &self,
        filter: &MessageFilter,
        start_id: MessageId,
        limit: usize,
    ) -> Result<QueuePage> {
        let search = self.build_search(filter, None);
        let (messages, next_id) =
            spawn_blocking(move || search.read_page(start_id, limit, |message| message)).await??;
        let ids: Vec<_> = messages.iter().map(|message| message.id).collect();
        let delivery_estimates = self.delivery.estimate_delivery(ids);
        let config = self.get_config();
        let entries = messages.into_iter().zip(delivery_estimates.await?).map(
            |(message, DeliveryEstimate { is_in_flight, eta })| {
                MessageView::from_queue(message, is_in_flight, eta, &config, &self.clock)
            },
        );
        Ok(QueuePage {
            entries: entries.collect(),
            next_id,
        })
    }

    /// Returns one page of the messages that match `query`, after flushing all published events to
    /// the history.
    pub async fn search_history(&self, query: HistoryQuery) -> Result<HistoryPage> {
        self.flush_events().await;
        let config = self.get_config();
        spawn_blocking(move || history_search::search_history(&config.spool, &query)).await?
    }

    /// Returns the number of messages that `apply_edit` would change, and the ids of the first
    /// `limit`.
    pub async fn count_editable_messages(
        &self,
        edit: MessageEdit,
        filter: &MessageFilter,
        limit: usize,
    ) -> Result<(u64, Vec<MessageId>)> {
        let search = self.build_search(filter, Some(edit));
        let count_matches = move || {
            let mut message_count = 0;
            let mut ids = Vec::new();
            search.visit_matches(MessageId::default(), |message| {
                if !search.should_skip_expired(&message) {
                    message_count += 1;
                    ids.extend((ids.len() < limit).then_some(message.id));
                }
                true
            })?;
            Ok((message_count, ids))
        };
        spawn_blocking(count_matches).await?
    }

    pub async fn compute_top_report(
        &self,
        filter: &MessageFilter,
        limit: usize,
    ) -> Result<TopReport> {
        let search = self.build_search(filter, None);
        Ok(spawn_blocking(move || TopReport::from_search(&search, limit)).await??)
    }

    /// Applies `edit` to the messages that match `filter`, and returns when the changes are
    /// durable. `actor` is the user name for the log and the history.
    pub async fn apply_edit(
        &self,
        edit: MessageEdit,
        filter: &MessageFilter,
        actor: &str,
    ) -> Result<EditSummary> {
        let search = Arc::new(self.build_search(filter, Some(edit)));
        let actor: Arc<str> = actor.into();
        let mut summary = EditSummary::default();
        let mut latest_lsn = LogSequenceNumber::default();
        let mut next_id = Some(MessageId::default());
        while let Some(start_id) = next_id {
            let page_search = search.clone();
            let (ids, next_page_id) = spawn_blocking(move || {
                page_search.read_page(start_id, SEARCH_BATCH_SIZE, |message| message.id)
            })
            .await??;
            next_id = next_page_id;
            for ids in ids.chunks(EDIT_BATCH_SIZE) {
                let request = EditRequest {
                    edit,
                    actor: actor.clone(),
                    ids: ids.to_vec(),
                    selector: search.clone(),
                };
                let (batch_summary, lsn) = self.delivery.edit_messages(request).await?;
                summary.changed += batch_summary.changed;
                summary.expired += batch_summary.expired;
                // Backpressure: wait until the previous batch is durable before starting the next.
                self.events.apply_backpressure().await;
                self.store.request_flush();
                self.store
                    .wait_for_sync(std::mem::replace(&mut latest_lsn, lsn))
                    .await;
            }
        }
        self.store.wait_for_sync(latest_lsn).await;
        Ok(summary)
    }

    pub async fn set_paused(&self, is_paused: bool, actor: &str) -> Result<()> {
        if self.delivery.is_paused().await? != is_paused {
            info!(
                by = actor,
                "sending {}",
                if is_paused { "paused" } else { "resumed" }
            );
        }
        self.send_scheduler_event(SchedulerEvent::SetPaused(is_paused))
            .await
    }

    /// Clears all retry delays that providers have requested.
    pub async fn clear_retry_after(&self, actor: &str) -> Result<()> {
        info!(by = actor, "provider retry delays cleared");
        self.send_scheduler_event(SchedulerEvent::ClearRetryAfter)
            .await
    }

    /// Cancels the relay's own retry delays. Rate limits and provider-requested delays still apply.
    pub async fn flush_deferred(&self, actor: &str) -> Result<()> {
        if self.store.get_message_counts().deferred > 0 {
            self.apply_edit(
                MessageEdit::FlushDeferred,
                &MessageFilter {
                    deferred: true,
                    ..MessageFilter::default()
                },
                actor,
            )
            .await?;
        }
        self.send_scheduler_event(SchedulerEvent::FlushDeferred)
            .await
    }

    /// Waits until only held, scheduled or failed messages remain.
    pub async fn wait_until_empty(&self) {
        self.wait_until(DriverCondition::QueueEmpty).await;
    }

    /// Waits for the scheduler to respond, as a liveness check.
    pub async fn ping_scheduler(&self) {
        self.wait_until(DriverCondition::Responsive).await;
    }

    /// Stops new submissions, waits up to `stop_timeout` for those in flight, and closes the
    /// connections.
    pub async fn stop_delivery(&self) {
        let shutdown = async {
            self.delivery.stop_sending().await?;
            if timeout(
                self.get_config().stop_timeout,
                self.delivery.wait_until(DriverCondition::Idle),
            )
            .await
            .is_err()
            {
                warn!("stopping with replies outstanding; their messages may be sent twice");
            }
            self.delivery.close_connections().await
        };
        if let Err(error) = shutdown.await {
            warn!(%error, "delivery did not stop cleanly");
        }
    }

    async fn wait_until(&self, condition: DriverCondition) {
        if let Err(error) = self.delivery.wait_until(condition).await {
            warn!(%error, "the delivery thread is not responding");
            std::future::pending::<()>().await;
        }
    }

    async fn send_scheduler_event(&self, event: SchedulerEvent) -> Result<()> {
        let lsn = self.delivery.send_event(event).await?;
        self.store.wait_for_sync(lsn).await;
        Ok(())
    }

    fn build_search(&self, filter: &MessageFilter, edit: Option<MessageEdit>) -> QueueSearch {
        QueueSearch::new(
            filter,
            edit,
            self.store.clone(),
            self.clock.clone(),
            self.get_config(),
        )
    }
}

impl EditSelector for QueueSearch {
    fn select_message(&self, id: MessageId) -> spool::Result<EditTarget> {
        Ok(match self.load_if_matching(id)? {
            Some(message) if self.should_skip_expired(&message) => EditTarget::Expired,
            Some(message) => EditTarget::Selected(Arc::new(message)),
            None => EditTarget::Unselected,
        })
    }
}
