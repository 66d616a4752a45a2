//! The scheduler's entry point: applies events, then starts as many submissions as each upstream
//! allows.

use std::collections::BTreeMap;

use fastrand::Rng;

use crate::action::{SchedulerAction, SchedulerContext};
use crate::config::{NullResolver, SchedulerConfig};
use crate::dispatch::{
    BatchQueue, ChannelOccupancy, CommitRequest, InFlightSubmission, MessageSelector, NoSelection,
    OutcomeHandler, ServedRoutes, SubmissionOutcome, SubmissionPayload,
};
use crate::event::SchedulerEvent;
use crate::forecast::Forecast;
use crate::ids::{MessageId, SubmissionId, UpstreamId};
use crate::overview::{FlowSummary, UnconfirmedBatches};
use crate::queue::MessageQueue;
use crate::rate_limit::{Channel, QuotaPriority, SenderLimits};
use crate::saved::{SavedState, StateChange};
use crate::time::MonotonicTime;
use crate::upstream::UpstreamState;

/// A state machine that turns `SchedulerEvent`s into `SchedulerAction`s.
pub struct Scheduler {
    queue: MessageQueue,
    /// In priority order, followed by the upstreams that a reload removed while they had
    /// submissions in flight.
    upstreams: Vec<UpstreamState>,
    sender_limits: SenderLimits,
    batch_queue: BatchQueue,
    in_flight_submissions: BTreeMap<SubmissionId, InFlightSubmission>,
    submission_count: u64,
    /// The pause flag, and the saved state of upstreams and senders that are not in the
    /// configuration.
    saved_state: SavedState,
    is_sending: bool,
    rng: Rng,
    next_wake_at: MonotonicTime,
}

impl Scheduler {
    /// Creates an unconfigured scheduler. Its first event must be [`SchedulerEvent::Configure`].
    /// Pass each of `saved_state.batches` in a [`SchedulerEvent::Restored`].
    pub fn new(saved_state: SavedState, seed: u64) -> Scheduler {
        Scheduler {
            queue: MessageQueue::new(Box::new(NullResolver)),
            upstreams: Vec::new(),
            sender_limits: SenderLimits::default(),
            batch_queue: BatchQueue::default(),
            in_flight_submissions: BTreeMap::new(),
            submission_count: 0,
            saved_state,
            is_sending: false,
            rng: Rng::with_seed(seed),
            next_wake_at: MonotonicTime::NEVER,
        }
    }

    /// Applies `events` at time `now`, and returns the actions to execute. Also call it, with no
    /// events, at [`Scheduler::next_wake_at`].
    pub fn handle_events(
        &mut self,
        events: impl IntoIterator<Item = SchedulerEvent>,
        now: MonotonicTime,
    ) -> Vec<SchedulerAction> {
        let mut rng = self.rng.fork();
        let mut context = SchedulerContext::new(now, &mut rng);
        let is_first_call = self.upstreams.is_empty();
        let was_paused = self.saved_state.is_paused;
        for event in events {
            self.handle_event(event, &mut context);
        }
        // A backlog that waited through a restart or a pause resumes at an even rate.
        if (is_first_call || was_paused) && !self.queue.backlog().is_empty() {
            self.upstreams
                .iter_mut()
                .for_each(UpstreamState::enable_even_pacing);
        }
        if self.is_sending {
            self.dispatch_submissions(&mut context);
        } else {
            self.dissolve_invalid_batches(&mut context);
            self.queue.release_all_bounces(&mut context);
            self.reconcile_upstreams(&mut context);
        }
        self.next_wake_at = context.wake_at();
        context.into_actions()
    }

    pub fn next_wake_at(&self) -> MonotonicTime {
        self.next_wake_at
    }

    pub fn is_paused(&self) -> bool {
        self.saved_state.is_paused
    }

    pub fn is_in_flight(&self, id: MessageId) -> bool {
        self.queue.get_in_flight_message(id).is_some()
    }

    /// Returns whether a bounce is waiting for evidence that its message's failure is final.
    pub fn has_withheld_bounces(&self) -> bool {
        self.queue.has_withheld_bounces()
    }

    /// Returns a forecast for `flow_summaries`, the spool's totals of queued messages.
    pub fn build_forecast(
        &mut self,
        flow_summaries: &[FlowSummary],
        now: MonotonicTime,
    ) -> Forecast<'_> {
        let start_times = self
            .in_flight_submissions
            .values()
            .map(|in_flight| (in_flight.upstream().clone(), in_flight.attempt().started_at));
        let in_flight_batches = self
            .in_flight_submissions
            .values()
            .filter_map(InFlightSubmission::get_batch);
        let unconfirmed_batches = UnconfirmedBatches::from_batches(
            self.batch_queue.iter_batches().chain(in_flight_batches),
            &self.queue,
        );
        Forecast::new(
            &mut self.queue,
            &mut self.upstreams,
            &mut self.sender_limits,
            flow_summaries,
            start_times.collect(),
            unconfirmed_batches,
            now,
        )
    }

    fn handle_event(&mut self, event: SchedulerEvent, context: &mut SchedulerContext) {
        let now = context.now;
        match event {
            SchedulerEvent::Configure(config) => self.apply_config(*config, context),
            SchedulerEvent::Queued {
                message,
                last_index,
            } => self.queue.register_message(&message, last_index, now),
            SchedulerEvent::Scanned(message) => self.queue.handle_scanned_message(message, context),
            SchedulerEvent::Restored(batch, messages) => {
                self.batch_queue
                    .restore_batch(batch, messages, &mut self.queue, context);
            }
            SchedulerEvent::Fetched(response) => self.queue.handle_fetch_response(response, now),
            SchedulerEvent::CommitRequested(id, commit) => {
                self.handle_commit_request(id, commit, context);
            }
            SchedulerEvent::Stalled(id) => self.handle_stall(id, context),
            SchedulerEvent::Completed(id, outcome) => self.handle_completion(id, outcome, context),
            SchedulerEvent::Edit {
                edit,
                actor,
                message,
            } => {
                let id = message.id;
                self.queue.apply_edit(edit, actor, message, context);
                if self.is_in_flight(id) && !self.queue.is_sendable(id) {
                    self.withdraw_submissions(
                        |in_flight| in_flight.get_members().iter().any(|member| member.id == id),
                        context,
                    );
                }
            }
            SchedulerEvent::SetPaused(is_paused) => {
                self.saved_state.is_paused = is_paused;
                context.push_action(SchedulerAction::Save(StateChange::Paused(is_paused)));
                self.withdraw_submissions(|_| is_paused, context);
            }
            SchedulerEvent::FlushDeferred | SchedulerEvent::ClearRetryAfter => {
                for upstream in &mut self.upstreams {
                    if matches!(event, SchedulerEvent::FlushDeferred) {
                        upstream.reset_backoff(now);
                    } else {
                        upstream.clear_retry_after(now);
                    }
                }
                self.batch_queue.flush_deferred();
                self.queue.rescan_fault_blocked_subflows();
            }
            SchedulerEvent::LimiterChanged => self.queue.resume_all_subflows(),
            SchedulerEvent::Stop => {
                self.is_sending = false;
                self.withdraw_submissions(|_| true, context);
                self.batch_queue.requeue_unsent_batches(
                    &mut self.queue,
                    &mut self.sender_limits,
                    context,
                );
            }
        }
    }

    fn handle_commit_request(
        &mut self,
        id: SubmissionId,
        commit: CommitRequest,
        context: &mut SchedulerContext,
    ) {
        let is_hedge =
            |_: &SubmissionId, in_flight: &mut InFlightSubmission| in_flight.hedge_id() == Some(id);
        let hedged = self.in_flight_submissions.extract_if(.., is_hedge).next();
        if let Some((_, mut in_flight)) = hedged {
            if let Some(upstream) = find_upstream_mut(&mut self.upstreams, in_flight.upstream()) {
                in_flight.promote_hedge(upstream, context);
            }
            self.in_flight_submissions.insert(id, in_flight);
        }
        if let Some(in_flight) = self.in_flight_submissions.get_mut(&id) {
            in_flight.record_commit_request(commit, context);
        }
    }

    fn handle_stall(&mut self, id: SubmissionId, context: &mut SchedulerContext) {
        if let Some(in_flight) = self.in_flight_submissions.get_mut(&id)
            && let Some(upstream) = find_upstream_mut(&mut self.upstreams, in_flight.upstream())
        {
            in_flight.handle_stall(upstream, &self.queue, context);
            if in_flight.should_hedge() {
                self.submission_count += 1;
                in_flight.start_hedge(
                    SubmissionId(self.submission_count),
                    upstream,
                    &self.queue,
                    context,
                );
            }
        }
    }

    /// Applies the `outcome` of worker `id`. That of a hedge that was not promoted is ignored.
    fn handle_completion(
        &mut self,
        id: SubmissionId,
        outcome: SubmissionOutcome,
        context: &mut SchedulerContext,
    ) {
        if let Some(mut in_flight) = self.in_flight_submissions.remove(&id)
            && let Some(upstream) = find_upstream_mut(&mut self.upstreams, in_flight.upstream())
        {
            in_flight.withdraw_hedge(context);
            let Scheduler {
                queue,
                sender_limits,
                batch_queue,
                ..
            } = self;
            OutcomeHandler {
                queue,
                sender_limits,
                batch_queue,
                upstream,
            }
            .handle_outcome(in_flight, outcome, context);
        }
    }

    fn dissolve_invalid_batches(&mut self, context: &mut SchedulerContext) {
        let get_batch_rules = |id: &UpstreamId| {
            let mut active_upstreams = self
                .upstreams
                .iter()
                .filter(|upstream| !upstream.is_retired());
            active_upstreams
                .find(|upstream| upstream.get_id() == id)?
                .policy()
                .batch
        };
        self.batch_queue.requeue_invalid_batches(
            get_batch_rules,
            self.is_sending,
            &mut self.queue,
            &mut self.sender_limits,
            context,
        );
    }

    fn apply_config(&mut self, config: SchedulerConfig, context: &mut SchedulerContext) {
        self.withdraw_submissions(|_| true, context);
        self.in_flight_submissions
            .values_mut()
            .for_each(InFlightSubmission::release_connection);
        self.batch_queue
            .requeue_unsent_batches(&mut self.queue, &mut self.sender_limits, context);
        self.batch_queue.flush_deferred();
        let mut previous_upstreams = std::mem::take(&mut self.upstreams);
        for policy in &config.upstreams {
            let previous_state = previous_upstreams
                .iter()
                .position(|upstream| *upstream.get_id() == policy.id)
                .map(|index| previous_upstreams.remove(index));
            self.upstreams.push(UpstreamState::new(
                policy,
                &config,
                previous_state,
                &mut self.saved_state,
                context,
            ));
        }
        previous_upstreams
            .iter_mut()
            .for_each(UpstreamState::mark_retired);
        self.upstreams.extend(previous_upstreams);
        self.sender_limits
            .apply_config(&config, &mut self.saved_state.usage, context);
        self.is_sending = config.is_sending;
        self.queue
            .apply_config(config.resolver, &config.upstreams, config.max_age);
    }

    fn withdraw_submissions(
        &mut self,
        should_withdraw: impl Fn(&InFlightSubmission) -> bool,
        context: &mut SchedulerContext,
    ) {
        self.in_flight_submissions
            .values_mut()
            .filter(|in_flight| should_withdraw(in_flight))
            .for_each(|in_flight| in_flight.request_withdrawal(context));
    }

    /// Persists and propagates changes to each upstream's circuit breakers.
    fn reconcile_upstreams(&mut self, context: &mut SchedulerContext) {
        for upstream in &mut self.upstreams {
            for channel in Channel::ALL {
                if upstream.reconcile_channel(channel, context) {
                    self.queue.rescan_fault_blocked_subflows();
                }
            }
        }
    }

    fn dispatch_submissions(&mut self, context: &mut SchedulerContext) {
        self.reconcile_upstreams(context);
        let is_unused = |upstream: &mut UpstreamState| {
            upstream.is_retired()
                && self
                    .in_flight_submissions
                    .values()
                    .all(|in_flight| in_flight.upstream() != upstream.get_id())
        };
        self.upstreams
            .extract_if(.., is_unused)
            .for_each(|upstream| upstream.export_state(&mut self.saved_state));
        let has_alternatives = self.upstreams.len() > 1;
        for in_flight in self.in_flight_submissions.values_mut() {
            if let Some(upstream) = find_upstream_mut(&mut self.upstreams, in_flight.upstream()) {
                in_flight.commit_or_withdraw(upstream, has_alternatives, &mut self.queue, context);
            }
        }
        self.dissolve_invalid_batches(context);
        if self.saved_state.is_paused {
            self.batch_queue.requeue_unsent_batches(
                &mut self.queue,
                &mut self.sender_limits,
                context,
            );
            for upstream in &mut self.upstreams {
                for channel in upstream.iter_channels() {
                    upstream.record_delays(channel, &[], context);
                    upstream.update_exhaustion(channel, &[], || true, context.now);
                }
            }
            return;
        }
        if self.sender_limits.take_refunded_flag() {
            self.queue.resume_all_subflows();
        }
        self.queue.fire_due_timers(context);
        self.queue.process_unrouted_messages(context);
        self.queue.take_requeued_flag();
        for upstream_index in 0..self
            .upstreams
            .partition_point(|upstream| !upstream.is_retired())
        {
            let routes = self.list_served_routes(upstream_index, context.now);
            for channel in self.upstreams[upstream_index].iter_channels() {
                self.fill_channel(upstream_index, channel, &routes, context);
            }
        }
        self.queue.release_due_bounces(context);
        self.queue
            .take_idle_senders()
            .iter()
            .for_each(|sender| self.sender_limits.mark_idle(sender));
        context.schedule_wakeup(self.queue.backlog().get_next_wake_time());
        self.reconcile_upstreams(context);
        // A message that was just requeued may be routed to an upstream that this call has already
        // processed.
        if self.queue.take_requeued_flag() {
            context.schedule_wakeup(context.now);
        }
    }

    /// Returns the routes that the upstream at `upstream_index` serves: those on which all earlier
    /// upstreams fail over or spill over.
    fn list_served_routes(&self, upstream_index: usize, now: MonotonicTime) -> ServedRoutes {
        let id = self.upstreams[upstream_index].get_id();
        let mut served_routes = ServedRoutes::default();
        for (route_id, route) in self.queue.backlog().iter_routes() {
            let Some(position) = route.upstreams.iter().position(|other| other == id) else {
                continue;
            };
            let mut earlier_upstreams = self
                .upstreams
                .iter()
                .filter(|upstream| route.upstreams[..position].contains(upstream.get_id()));
            if earlier_upstreams
                .clone()
                .all(|upstream| upstream.should_fail_over(now))
            {
                served_routes.all.push(route_id);
                if earlier_upstreams.any(UpstreamState::is_low_lane_pinned) {
                    served_routes.without_low_lane.push(route_id);
                }
            }
        }
        served_routes
    }

    /// Starts submissions on `channel` until it runs out of connections, messages or quota.
    fn fill_channel(
        &mut self,
        upstream_index: usize,
        channel: Channel,
        routes: &ServedRoutes,
        context: &mut SchedulerContext,
    ) {
        while let Some((payload, priority)) =
            self.select_next_payload(upstream_index, channel, routes, context)
        {
            self.submission_count += 1;
            let id = SubmissionId(self.submission_count);
            let in_flight = InFlightSubmission::start_submission(
                id,
                payload,
                priority,
                &mut self.upstreams[upstream_index],
                channel,
                &self.queue,
                context,
            );
            self.in_flight_submissions.insert(id, in_flight);
        }
        let failover_time = self.upstreams[upstream_index]
            .get_circuit_breaker(channel)
            .compute_failover_time();
        context.schedule_wakeup(
            failover_time
                .filter(|&time| time > context.now)
                .unwrap_or(MonotonicTime::NEVER),
        );
    }

    fn select_next_payload(
        &mut self,
        upstream_index: usize,
        channel: Channel,
        routes: &ServedRoutes,
        context: &mut SchedulerContext,
    ) -> Option<(SubmissionPayload, Option<QuotaPriority>)> {
        let Scheduler {
            queue,
            sender_limits,
            batch_queue,
            in_flight_submissions,
            ..
        } = self;
        let upstream = &mut self.upstreams[upstream_index];
        let ChannelOccupancy {
            total_count,
            uncommitted_count,
            is_probing,
            is_querying_quota,
        } = ChannelOccupancy::from_submissions(in_flight_submissions.values(), upstream, channel);
        let max_connections = upstream.compute_max_connections(context.now);
        let has_capacity = match channel {
            Channel::Single if upstream.policy().single.can_pipeline => {
                uncommitted_count < max_connections && total_count < 2 * max_connections
            }
            Channel::Single => total_count < max_connections,
            Channel::Batch => total_count == 0,
        };
        if !has_capacity || is_querying_quota {
            return None;
        }
        if channel == Channel::Single
            && upstream.poll_quota_query(|id| queue.backlog().has_messages_for(id), context)
        {
            return Some((SubmissionPayload::Probe, None));
        }
        let batch_rules = upstream
            .policy()
            .batch
            .filter(|_| channel == Channel::Batch);
        let mut selector = MessageSelector {
            queue,
            sender_limits,
            upstream,
            channel,
            routes,
            is_probing,
        };
        let selected = match batch_rules {
            Some(rules) => batch_queue
                .poll_next_batch(selector, rules, context)
                .map(|batch| (batch.priority, SubmissionPayload::Batch(batch))),
            None => selector
                .select_next_message(None, context)
                .map(|(member, priority)| {
                    let previous_unconfirmed = queue
                        .get_in_flight_message(member.id)
                        .and_then(|message| message.delivery_state.unconfirmed_submission.clone());
                    (
                        priority,
                        SubmissionPayload::Single {
                            member,
                            previous_unconfirmed,
                        },
                    )
                }),
        };
        match selected {
            Ok((priority, payload)) => Some((payload, Some(priority))),
            Err(NoSelection::Pending | NoSelection::BatchFull) => None,
            Err(NoSelection::Delayed(delays)) => {
                let id = upstream.get_id().clone();
                // While bisection waits for the batch channel, an idle single channel takes over.
                match (
                    channel,
                    upstream.get_delay(Channel::Batch),
                    delays.is_empty(),
                ) {
                    (Channel::Single, Some(_), true) => {
                        batch_queue.release_fragment_member(&id, queue, sender_limits, context);
                    }
                    (Channel::Batch, None, false) if batch_queue.has_unsent_fragment(&id) => {
                        context.schedule_wakeup(context.now);
                    }
                    _ => {}
                }
                upstream.record_delays(channel, &delays, context);
                let is_low_lane_only = || queue.backlog().is_low_lane_only(&routes.all);
                upstream.update_exhaustion(channel, &delays, is_low_lane_only, context.now);
                let has_messages = || total_count > 0 || queue.backlog().has_messages_for(&id);
                let should_probe = !is_probing
                    && upstream.poll_empty_probe(channel, &delays, has_messages, context);
                should_probe.then_some((SubmissionPayload::Probe, None))
            }
        }
    }
}

fn find_upstream_mut<'a>(
    upstreams: &'a mut [UpstreamState],
    id: &UpstreamId,
) -> Option<&'a mut UpstreamState> {
    upstreams
        .iter_mut()
        .find(|upstream| upstream.get_id() == id)
}
