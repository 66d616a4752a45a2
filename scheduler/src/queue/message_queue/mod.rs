//! The scheduler's view of the queue. Every change to a message goes through this module.
//!
//! A message is either in the backlog, where the spool has the only copy, or in flight (selected
//! for a submission or a batch). An in-flight message has one copy here, which both outcomes and
//! operator edits update.

mod failures;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::backlog::{Backlog, Route};
use super::cursor::BlockReason;
use super::expiry_timer::ExpiryTimer;
use super::fair_queue::{RouteId, SubflowId};
use super::flow_classifier::compute_bulk_threshold;
use super::provisional_failures::ProvisionalFailures;
use crate::action::{SchedulerAction, SchedulerContext};
use crate::config::{AddressResolver, UpstreamPolicy};
use crate::event::{FetchResponse, FetchResult};
use crate::ids::{MessageId, RecipientId, SenderId, UpstreamId};
use crate::message::{
    DsnPolicy, MailEvent, MailEventKind, MaxAgeByLane, Message, MessageChanges, MessageEdit,
    MessageUpdate, RecipientState,
};
use crate::time::MonotonicTime;

pub struct MessageQueue {
    backlog: Backlog,
    in_flight: HashMap<MessageId, InFlightMessage>,
    /// Subflows with messages that were skipped only because of an upstream fault.
    fault_blocked_subflows: BTreeSet<SubflowId>,
    resolver: Box<dyn AddressResolver>,
    upstreams: Vec<UpstreamId>,
    max_age: MaxAgeByLane,
    dsn_policy: DsnPolicy,
    provisional_failures: ProvisionalFailures,
    expiry_timer: ExpiryTimer,
    has_requeued: bool,
}

struct InFlightMessage {
    message: Arc<Message>,
    state: InFlightState,
}

#[derive(Clone, Copy, PartialEq)]
enum InFlightState {
    Selected,
    /// The message is in a batch that was committed, and must stay in the spool for a replay.
    Pinned,
    /// The message was removed from the spool.
    Deleted,
}

impl MessageQueue {
    pub fn new(resolver: Box<dyn AddressResolver>) -> MessageQueue {
        MessageQueue {
            backlog: Backlog::default(),
            in_flight: HashMap::new(),
            fault_blocked_subflows: BTreeSet::new(),
            resolver,
            upstreams: Vec::new(),
            max_age: MaxAgeByLane::new(),
            dsn_policy: DsnPolicy::default(),
            provisional_failures: ProvisionalFailures::default(),
            expiry_timer: ExpiryTimer::default(),
            has_requeued: false,
        }
    }

    /// Applies a new configuration. Discards the backlog, because routes and senders may have
    /// changed.
    pub fn apply_config(
        &mut self,
        resolver: Box<dyn AddressResolver>,
        upstreams: &[UpstreamPolicy],
        max_age: MaxAgeByLane,
    ) {
        let iter_limits = || upstreams.iter().flat_map(|upstream| &upstream.quota.limits);
        self.backlog = Backlog::new(compute_bulk_threshold(iter_limits()));
        self.fault_blocked_subflows.clear();
        self.resolver = resolver;
        self.upstreams = upstreams
            .iter()
            .map(|upstream| upstream.id.clone())
            .collect();
        self.max_age = max_age;
        self.dsn_policy.apply_config(iter_limits());
    }

    /// Returns a read-only view of the messages that are not in flight.
    pub fn backlog(&self) -> &Backlog {
        &self.backlog
    }

    /// Runs the timers that are due: for skipped messages, suspended subflows, expiry and bounces.
    pub fn fire_due_timers(&mut self, context: &mut SchedulerContext) {
        self.backlog.fire_due_timers(context.now);
        self.expiry_timer.request_due_scan(context);
        self.dsn_policy.send_due_summaries(context);
    }

    /// Excludes `subflow` from selection until the time `until`, when its sender has quota.
    pub fn suspend_subflow(&mut self, subflow: &SubflowId, until: MonotonicTime) {
        self.backlog.suspend_subflow(subflow, until);
    }

    /// Ends every suspension early, because sender quota may have become available.
    pub fn resume_all_subflows(&mut self) {
        self.backlog.resume_subflows(MonotonicTime::NEVER);
    }

    /// Returns the senders that have run out of messages since the last call.
    pub fn take_idle_senders(&mut self) -> Vec<SenderId> {
        self.backlog.take_idle_senders()
    }

    /// Returns whether any message has been requeued since the last call.
    pub fn take_requeued_flag(&mut self) -> bool {
        std::mem::take(&mut self.has_requeued)
    }

    pub fn resolve_subflow(&mut self, message: &Message) -> SubflowId {
        let delivery_state = &message.delivery_state;
        let unconfirmed_upstream = delivery_state
            .unconfirmed_submission
            .as_ref()
            .map(|unconfirmed| &unconfirmed.upstream)
            .filter(|id| self.upstreams.contains(id));
        let upstreams = match unconfirmed_upstream {
            _ if delivery_state.scheduled_for.is_some() => Vec::new(),
            Some(unconfirmed_upstream) => vec![unconfirmed_upstream.clone()],
            // `process_unrouted_messages` resolves the route again, and fails the message with the
            // error.
            None => {
                let mut route = self.resolver.resolve_route(message).unwrap_or_default();
                let is_compatible =
                    |id: &UpstreamId| !delivery_state.incompatible_upstreams.contains(id);
                // If no upstream is compatible, one more attempt fails the message with the reason.
                if route.iter().any(is_compatible) {
                    route.retain(is_compatible);
                }
                route
            }
        };
        let is_unbatchable = !upstreams.is_empty()
            && (delivery_state.is_unbatchable || delivery_state.unconfirmed_submission.is_some());
        let (sender, highest_lane) = self.resolver.resolve_sender(message).unzip();
        SubflowId {
            flow: message.id.flow,
            route: self.backlog.intern_route(Route {
                upstreams,
                is_unbatchable,
            }),
            lane: highest_lane.map_or(message.lane, |max_lane| max_lane.max(message.lane)),
            sender,
        }
    }

    /// Adds a live `message` to the backlog, unless its subflow's scan already covers it. Its flow
    /// extends at least to `last_index`.
    pub fn register_message(&mut self, message: &Message, last_index: u32, now: MonotonicTime) {
        self.expiry_timer
            .record_expiry(message.compute_expiry_time(&self.max_age));
        let subflow = self.resolve_subflow(message);
        if last_index > message.id.index
            || !self.backlog.is_index_covered(
                &subflow,
                message.id.index,
                message.compute_queue_status().due_at.max(now),
            )
        {
            self.backlog
                .enqueue_message(&subflow, message, last_index, now);
        }
    }

    /// Expires `message`, which a scan of the queue has just read, or else registers it.
    pub fn handle_scanned_message(
        &mut self,
        message: Arc<Message>,
        context: &mut SchedulerContext,
    ) {
        self.expiry_timer.record_scanned_message();
        if message.has_expired(&self.max_age, context.now)
            && !self.in_flight.contains_key(&message.id)
        {
            let mut update = MessageUpdate::from_message(message);
            update.expire_message();
            self.apply_update(update, context);
        } else {
            self.register_message(&message, message.id.index, context.now);
        }
    }

    /// Records that `upstream` cannot represent the in-flight message `id`. Returns whether another
    /// upstream on its route may.
    pub fn exclude_upstream(
        &mut self,
        id: MessageId,
        upstream: &UpstreamId,
        context: &mut SchedulerContext,
    ) -> bool {
        self.update_in_flight_message(id, context, |update, _| {
            if !update
                .message()
                .delivery_state
                .incompatible_upstreams
                .contains(upstream)
            {
                update
                    .get_delivery_state_mut()
                    .incompatible_upstreams
                    .push(upstream.clone());
            }
        });
        self.get_in_flight_message(id).is_some_and(|message| {
            let route = self.resolver.resolve_route(message).unwrap_or_default();
            route
                .iter()
                .any(|id| !message.delivery_state.incompatible_upstreams.contains(id))
        })
    }

    pub fn handle_fetch_response(
        &mut self,
        FetchResponse {
            request,
            not_due,
            result,
        }: FetchResponse,
        now: MonotonicTime,
    ) {
        match result {
            FetchResult::NotFound => self.backlog.apply_fetch_result(
                &request,
                not_due,
                request.last_id.index + 1,
                None,
                now,
            ),
            FetchResult::ContinueFrom(next_index) => self
                .backlog
                .apply_fetch_result(&request, not_due, next_index, None, now),
            FetchResult::Message(message) => {
                let index = message.id.index;
                if self.in_flight.contains_key(&message.id) {
                    return self.backlog.apply_fetch_result(
                        &request,
                        not_due,
                        index + 1,
                        None,
                        now,
                    );
                }
                let subflow = self.resolve_subflow(&message);
                if subflow == request.subflow {
                    return self.backlog.apply_fetch_result(
                        &request,
                        not_due,
                        index,
                        Some(message),
                        now,
                    );
                }
                self.backlog
                    .apply_fetch_result(&request, not_due, index + 1, None, now);
                if !self
                    .backlog
                    .is_index_covered(&subflow, index, MonotonicTime::NEVER)
                {
                    self.backlog.enqueue_message(&subflow, &message, index, now);
                }
            }
        }
    }

    /// Processes due messages that have no upstream: releases scheduled messages, and fails
    /// unroutable ones.
    pub fn process_unrouted_messages(&mut self, context: &mut SchedulerContext) {
        let route = self.backlog.intern_route(Route::default());
        while let Some(candidate) = self.backlog.list_candidates(&[route]).into_iter().next()
            && let Some((message, _)) = self.backlog.poll_head(&candidate.subflow, context)
        {
            self.backlog.advance_cursor(&candidate.subflow, &[route]);
            let mut update = MessageUpdate::from_message(message);
            if update.message().delivery_state.scheduled_for.is_some() {
                update.release_message(&self.max_age, context.now);
            } else if let Err(error) = self.resolver.resolve_route(update.message()) {
                update.fail_pending_recipients(&error.to_string());
            }
            self.apply_update(update, context);
        }
    }

    /// Returns the next message of `subflow`, after checking its expiry and resolving its
    /// recipients.
    pub fn poll_head(&mut self, subflow: &SubflowId, context: &mut SchedulerContext) -> HeadPoll {
        let Some((message, needs_resolution)) = self.backlog.poll_head(subflow, context) else {
            return HeadPoll::Fetching;
        };
        let mut update = MessageUpdate::from_message(message);
        if update.message().has_expired(&self.max_age, context.now) {
            update.expire_message();
        } else if needs_resolution {
            update.resolve_recipients(&*self.resolver);
        }
        if !update.is_changed() && update.message().delivery_state.deleted_by.is_none() {
            return HeadPoll::Ready(update.into_message());
        }
        self.apply_update(update, context);
        HeadPoll::Changed
    }

    /// Moves `message`, the head of `subflow`, from the backlog to the in-flight messages.
    /// `competing_routes` are the routes that it was selected from.
    pub fn dequeue_head(
        &mut self,
        subflow: &SubflowId,
        message: Arc<Message>,
        competing_routes: &[RouteId],
    ) {
        self.backlog.advance_cursor(subflow, competing_routes);
        self.mark_in_flight(message);
    }

    /// Skips the head of `subflow` until the time `until`, so that later messages can be sent. A
    /// skip for a refusal also ends with the fault.
    pub fn skip_head_until(
        &mut self,
        subflow: &SubflowId,
        until: MonotonicTime,
        reason: BlockReason,
        competing_routes: &[RouteId],
        now: MonotonicTime,
    ) {
        self.backlog
            .skip_head_until(subflow, until, reason, competing_routes, now);
        if reason == BlockReason::Refusal {
            self.fault_blocked_subflows.insert(subflow.clone());
        }
    }

    /// Makes the messages that were skipped for a refusal eligible again, as when a fault
    /// ends.
    pub fn rescan_fault_blocked_subflows(&mut self) {
        for subflow in std::mem::take(&mut self.fault_blocked_subflows) {
            self.backlog.rescan_subflow(&subflow);
        }
    }

    pub fn mark_in_flight(&mut self, message: Arc<Message>) {
        self.backlog.invalidate_head(message.id);
        self.in_flight.insert(
            message.id,
            InFlightMessage {
                message,
                state: InFlightState::Selected,
            },
        );
    }

    /// Defers any deletion of the in-flight message `id` until it is requeued.
    pub fn pin_message(&mut self, id: MessageId) {
        if let Some(entry) = self
            .in_flight
            .get_mut(&id)
            .filter(|entry| entry.state == InFlightState::Selected)
        {
            entry.state = InFlightState::Pinned;
        }
    }

    pub fn get_in_flight_message(&self, id: MessageId) -> Option<&Arc<Message>> {
        self.in_flight.get(&id).map(|entry| &entry.message)
    }

    pub fn iter_in_flight_messages(&self) -> impl Iterator<Item = &Arc<Message>> {
        self.in_flight.values().map(|entry| &entry.message)
    }

    pub fn has_sendable_message_in_flight(&self) -> bool {
        self.in_flight.keys().any(|&id| self.is_sendable(id))
    }

    /// Returns whether message `id` is in flight and neither held nor deleted.
    pub fn is_sendable(&self, id: MessageId) -> bool {
        self.get_undeleted_message(id)
            .is_some_and(|message| !message.delivery_state.is_held)
    }

    /// Returns the in-flight message `id`, unless an operator has deleted it.
    pub fn get_undeleted_message(&self, id: MessageId) -> Option<&Arc<Message>> {
        let entry = self
            .in_flight
            .get(&id)
            .filter(|entry| entry.state != InFlightState::Deleted)?;
        Some(&entry.message).filter(|message| message.delivery_state.deleted_by.is_none())
    }

    /// If `recipients` includes the redirect address, reduces it to that address. The redirected
    /// copy lists all original recipients, including Bcc, so no other recipient may receive it.
    pub fn isolate_redirect_recipient(&self, message: &Message, recipients: &mut Vec<RecipientId>) {
        if recipients.len() > 1
            && message
                .recipients
                .iter()
                .any(|recipient| recipient.state == RecipientState::Redirected)
        {
            let redirect = recipients
                .iter()
                .find(|&&id| self.resolver.is_redirect_address(&message[id].address));
            if let Some(&redirect) = redirect {
                *recipients = vec![redirect];
            }
        }
    }

    pub fn has_expired(&self, id: MessageId, now: MonotonicTime) -> bool {
        self.get_in_flight_message(id)
            .is_some_and(|message| message.has_expired(&self.max_age, now))
    }

    /// Applies `mutate` to the in-flight message `id`, which stays in flight.
    pub fn update_in_flight_message(
        &mut self,
        id: MessageId,
        context: &mut SchedulerContext,
        mutate: impl FnOnce(&mut MessageUpdate, &mut SchedulerContext),
    ) {
        if let Some(InFlightMessage { message, state }) = self.in_flight.remove(&id) {
            let mut update = MessageUpdate::from_message(message);
            mutate(&mut update, context);
            let message = self.emit_update_actions(update, state, context);
            self.in_flight
                .insert(id, InFlightMessage { message, state });
        }
    }

    /// Applies `mutate` to the in-flight message `id`, then returns it to the backlog if it is
    /// still live.
    pub fn update_and_requeue(
        &mut self,
        id: MessageId,
        context: &mut SchedulerContext,
        mutate: impl FnOnce(&mut MessageUpdate, &mut SchedulerContext),
    ) {
        if let Some(InFlightMessage { message, state }) = self.in_flight.remove(&id) {
            let mut update = MessageUpdate::from_message(message);
            mutate(&mut update, context);
            if state == InFlightState::Deleted {
                self.emit_update_actions(update, state, context);
            } else {
                self.store_and_requeue(update, context);
            }
        }
    }

    /// Quarantines the in-flight message `id`, whose content is corrupt.
    pub fn quarantine_message(&mut self, id: MessageId, context: &mut SchedulerContext) {
        self.update_in_flight_message(id, context, |update, _| {
            update.push_event(Vec::new(), MailEventKind::Corrupt);
        });
        if self
            .in_flight
            .remove(&id)
            .is_some_and(|entry| entry.state != InFlightState::Deleted)
        {
            self.provisional_failures.remove_message(id);
            context.push_action(SchedulerAction::Quarantine(id));
        }
    }

    pub fn apply_edit(
        &mut self,
        edit: MessageEdit,
        actor: Arc<str>,
        stored_message: Arc<Message>,
        context: &mut SchedulerContext,
    ) {
        let id = stored_message.id;
        if !edit.is_applicable_to(stored_message.compute_queue_status())
            || edit.is_redundant_for(&stored_message)
            || edit.should_skip(&stored_message, &self.max_age, context.now)
        {
            return;
        }
        if matches!(edit, MessageEdit::SetLane(_)) {
            // The forecast takes a flow's lane from its cursors, even while sending is paused.
            let previous_subflow = self.resolve_subflow(&stored_message);
            self.backlog.remove_head(&previous_subflow, id.index);
        }
        let max_age = self.max_age.clone();
        if edit != MessageEdit::Delete {
            return self.update_message(stored_message, context, |update, context| {
                update.apply_edit(edit, &max_age, context.rng, context.now);
                update.push_event(Vec::new(), MailEventKind::Edited { edit, actor });
            });
        }
        match self.in_flight.get_mut(&id) {
            Some(entry) if entry.state == InFlightState::Pinned => {
                self.update_in_flight_message(id, context, |update, _| {
                    update.get_delivery_state_mut().deleted_by = Some(actor.to_string());
                });
            }
            Some(entry) => {
                entry.state = InFlightState::Deleted;
                let update = MessageUpdate::from_message(entry.message.clone());
                self.delete_message(update, actor, context);
            }
            None => {
                self.backlog.invalidate_head(id);
                self.delete_message(MessageUpdate::from_message(stored_message), actor, context);
            }
        }
    }

    /// Applies `mutate` to the in-flight copy of `message` if there is one, and otherwise to
    /// `message`, which must be its current state.
    fn update_message(
        &mut self,
        message: Arc<Message>,
        context: &mut SchedulerContext,
        mutate: impl FnOnce(&mut MessageUpdate, &mut SchedulerContext),
    ) {
        if self.in_flight.contains_key(&message.id) {
            return self.update_in_flight_message(message.id, context, mutate);
        }
        let mut update = MessageUpdate::from_message(message);
        mutate(&mut update, context);
        self.apply_update(update, context);
    }

    /// Reports the events of `update` and the deletion by `actor`, and removes the message.
    fn delete_message(
        &mut self,
        mut update: MessageUpdate,
        actor: Arc<str>,
        context: &mut SchedulerContext,
    ) {
        update.push_event(
            Vec::new(),
            MailEventKind::Edited {
                edit: MessageEdit::Delete,
                actor,
            },
        );
        let MessageChanges {
            message, events, ..
        } = update.into_changes();
        self.report_events(&message, events, context);
        self.provisional_failures.remove_message(message.id);
        context.push_action(SchedulerAction::Remove(message.id));
    }

    /// Stores `update` to a message that is not in flight, and requeues the message if it is live.
    pub fn apply_update(&mut self, update: MessageUpdate, context: &mut SchedulerContext) {
        self.backlog.invalidate_head(update.message().id);
        self.store_and_requeue(update, context);
    }

    /// Stores `update` to a message that is not in flight, and completes a deferred deletion.
    fn store_and_requeue(&mut self, update: MessageUpdate, context: &mut SchedulerContext) {
        let status = update.message().compute_queue_status();
        // A message that was delivered meanwhile needs no deletion.
        if let Some(actor) = &update.message().delivery_state.deleted_by
            && (status.pending_count > 0 || status.has_failed)
        {
            let actor = actor.as_str().into();
            return self.delete_message(update, actor, context);
        }
        let message = self.emit_update_actions(update, InFlightState::Selected, context);
        if message.compute_queue_status().is_live() {
            self.has_requeued = true;
            self.expiry_timer
                .record_expiry(message.compute_expiry_time(&self.max_age));
            let subflow = self.resolve_subflow(&message);
            self.backlog
                .enqueue_message(&subflow, &message, message.id.index, context.now);
        }
    }

    /// Emits the actions for `update`, and returns the updated message. Mail events precede the
    /// store action, so that no change is persisted without its event.
    fn emit_update_actions(
        &mut self,
        mut update: MessageUpdate,
        state: InFlightState,
        context: &mut SchedulerContext,
    ) -> Arc<Message> {
        if state == InFlightState::Deleted {
            let MessageChanges {
                message,
                mut events,
                ..
            } = update.into_changes();
            // Only a delivery can change what became of a deleted message.
            events.retain(|(_, kind)| matches!(kind, MailEventKind::Sent { .. }));
            self.report_events(&message, events, context);
            return message;
        }
        let queue_status = update.message().compute_queue_status();
        if update.is_changed() {
            update.set_unconfirmed_submission(
                update
                    .message()
                    .delivery_state
                    .unconfirmed_submission
                    .clone(),
            );
            if queue_status.pending_count == 0 && queue_status.has_failed {
                let delivery_state = update.get_delivery_state_mut();
                delivery_state.failed_at.get_or_insert(context.now);
                delivery_state.is_held = false;
            }
        }
        let bounce_action = queue_status
            .has_failed
            .then(|| self.take_bounce_action(&mut update, context.now))
            .flatten();
        let is_changed = update.is_changed();
        let MessageChanges {
            message,
            changed_recipients,
            events,
        } = update.into_changes();
        self.report_events(&message, events, context);
        if is_changed && queue_status.pending_count == 0 && !queue_status.has_failed {
            self.provisional_failures.remove_message(message.id);
            context.push_action(SchedulerAction::Remove(message.id));
        } else if is_changed {
            self.provisional_failures.update_message(&message);
            context.push_action(SchedulerAction::Store {
                message: message.clone(),
                changed_recipients,
            });
        }
        bounce_action
            .into_iter()
            .for_each(|action| context.push_action(action));
        message
    }

    fn report_events(
        &self,
        message: &Arc<Message>,
        events: Vec<(Vec<RecipientId>, MailEventKind)>,
        context: &mut SchedulerContext,
    ) {
        for (recipients, kind) in events {
            let sender = self
                .resolver
                .resolve_sender(message)
                .map(|(sender, _)| sender);
            context.push_action(SchedulerAction::Report(MailEvent {
                occurred_at: context.now,
                message: message.clone(),
                sender,
                recipients,
                kind,
            }));
        }
    }
}

/// The result of `MessageQueue::poll_head`.
pub enum HeadPoll {
    Ready(Arc<Message>),
    Fetching,
    /// The message expired or its recipients changed. Poll again.
    Changed,
}
