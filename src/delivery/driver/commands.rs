//! Executes each [`DriverCommand`] on the delivery thread.

use std::collections::HashMap;

use scheduler::rate_limit::Cost;
use scheduler::{FlowSummary, Forecast, MessageId, MonotonicTime, Scheduler, SchedulerEvent};
use spool::{FlowTotals, LogSequenceNumber};
use tokio::sync::oneshot;

use super::Driver;
use crate::delivery::command::{
    DeliveryEstimate, DriverCommand, DriverCondition, EditRequest, EditSummary, EditTarget,
};
use crate::delivery::snapshot::{DeliverySnapshot, SenderTraffic, UpstreamTraffic};
use crate::redis_limiter::RelayCluster;
use crate::storage::MessageStore;

/// Computing an ETA visits every flow, so longer lists of messages get no ETAs.
const MAX_ETA_COUNT: usize = 20;

impl Driver {
    pub(super) fn execute_command(&mut self, command: DriverCommand) {
        match command {
            DriverCommand::Configure {
                config,
                clients,
                reply,
            } => {
                self.apply_config(config, Some(clients), Vec::new());
                send_reply(reply, ());
            }
            DriverCommand::TakeSnapshot(reply) => send_reply(reply, self.take_snapshot()),
            DriverCommand::EstimateDelivery { ids, reply } => {
                send_reply(reply, self.estimate_delivery(&ids));
            }
            DriverCommand::EditMessages { request, reply } => {
                send_reply(reply, self.edit_messages(request));
            }
            DriverCommand::IsPaused(reply) => send_reply(reply, self.scheduler.is_paused()),
            DriverCommand::HandleEvent { event, reply } => {
                send_reply(reply, self.handle_events([event]));
            }
            DriverCommand::StopSending(reply) => {
                self.is_sending = false;
                self.queue_scan = None;
                self.handle_events([SchedulerEvent::Stop]);
                send_reply(reply, ());
            }
            DriverCommand::CloseConnections(reply) => {
                let close_task = tokio::spawn(self.workers.replace_transports(HashMap::new()));
                send_reply(reply, close_task);
            }
            DriverCommand::WaitUntil { condition, reply } => self.waiters.push((condition, reply)),
        }
    }

    /// Replies to each `WaitUntil` command whose condition holds.
    pub(super) fn notify_waiters(&mut self) {
        while self.bounce_tasks.try_join_next().is_some() {}
        for (condition, reply) in std::mem::take(&mut self.waiters) {
            if self.is_condition_met(condition) {
                send_reply(reply, ());
            } else if !reply.is_closed() {
                self.waiters.push((condition, reply));
            }
        }
    }

    fn is_condition_met(&self, condition: DriverCondition) -> bool {
        match condition {
            DriverCondition::Responsive => true,
            DriverCondition::Idle => self.workers.is_idle() && self.bounce_tasks.is_empty(),
            DriverCondition::QueueEmpty => {
                self.pending_fetches.is_empty()
                    && !self.scheduler.has_withheld_bounces()
                    && self.bounce_tasks.is_empty()
                    && self.store.get_message_counts().queued == 0
            }
        }
    }

    fn edit_messages(
        &mut self,
        request: EditRequest,
    ) -> spool::Result<(EditSummary, LogSequenceNumber)> {
        let mut summary = EditSummary::default();
        let mut events = Vec::new();
        for id in request.ids {
            match request.selector.select_message(id)? {
                EditTarget::Selected(message) => events.push(SchedulerEvent::Edit {
                    edit: request.edit,
                    actor: request.actor.clone(),
                    message,
                }),
                EditTarget::Expired => summary.expired += 1,
                EditTarget::Unselected => {}
            }
        }
        summary.changed = events.len() as u64;
        Ok((summary, self.handle_events(events)))
    }

    fn estimate_delivery(&mut self, ids: &[MessageId]) -> Vec<DeliveryEstimate> {
        let build_estimate = |&id| DeliveryEstimate {
            is_in_flight: self.scheduler.is_in_flight(id),
            eta: None,
        };
        let mut estimates: Vec<_> = ids.iter().map(build_estimate).collect();
        if ids.len() <= MAX_ETA_COUNT && self.is_sending && !self.scheduler.is_paused() {
            let mut forecast = build_forecast(&mut self.scheduler, &self.store, self.clock.now());
            for (estimate, &id) in estimates.iter_mut().zip(ids) {
                estimate.eta = forecast.estimate_wait_time(id);
            }
        }
        estimates
    }

    fn take_snapshot(&mut self) -> DeliverySnapshot {
        let now = self.clock.now();
        let is_paused = self.scheduler.is_paused();
        let mut forecast = build_forecast(&mut self.scheduler, &self.store, now);
        let senders = self.config.senders.as_slice().iter().map(|sender| {
            let counts = self
                .statistics
                .senders
                .get(&sender.id)
                .copied()
                .unwrap_or_default();
            SenderTraffic {
                id: sender.id.clone(),
                counts,
                limits: forecast.list_remaining_quota(&sender.id),
            }
        });
        let upstreams = self.statistics.upstreams.iter().map(|(id, statistics)| {
            let traffic = UpstreamTraffic {
                connection_count: self.workers.count_connections(id),
                outcomes: statistics.outcomes.clone().into_iter().collect(),
                time_in_queue: statistics.build_queue_time_histogram(),
                send_histogram: statistics.build_send_histogram(now),
            };
            (id.clone(), traffic)
        });
        DeliverySnapshot {
            is_sending: self.is_sending,
            is_paused,
            taken_at: now,
            message_counts: self.store.get_message_counts(),
            senders: senders.collect(),
            overview: forecast.build_overview(),
            upstreams: upstreams.collect(),
            consecutive_failures: self.statistics.consecutive_failures.clone(),
            redis_outage: self.cluster.as_ref().and_then(RelayCluster::find_outage),
        }
    }
}

fn send_reply<T>(reply: oneshot::Sender<T>, value: T) {
    // The caller may have stopped waiting.
    reply.send(value).ok();
}

fn build_forecast<'a>(
    scheduler: &'a mut Scheduler,
    store: &MessageStore,
    now: MonotonicTime,
) -> Forecast<'a> {
    let to_flow_summary = |(flow, totals): (_, FlowTotals)| FlowSummary {
        flow,
        cost: Cost {
            messages: totals.messages,
            recipients: totals.recipients,
            bytes: totals.bytes,
            ..Cost::ZERO
        },
        deferred_count: totals.deferred,
    };
    let flows: Vec<_> = store
        .list_flows()
        .into_iter()
        .map(to_flow_summary)
        .collect();
    scheduler.build_forecast(&flows, now)
}
