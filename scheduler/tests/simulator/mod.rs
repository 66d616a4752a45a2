//! Runs the real scheduler in virtual time, with a simulated spool, network and clock.
#![allow(
    dead_code,
    unused_imports,
    reason = "each test binary uses a subset of this module"
)]

mod config;
mod provider;
mod spool;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use scheduler::rate_limit::Cost;
use scheduler::*;

pub use config::*;
pub use provider::*;
use spool::{SimulatedSpool, SimulatedWrite};

pub const START_TIME: MonotonicTime = MonotonicTime(Duration::from_hours(500_000));
const SYNC_LATENCY: Duration = Duration::from_millis(1);
const GROUP_COMMIT_DELAY: Duration = Duration::from_millis(5);
/// The number of consecutive stall intervals after which a submission times out.
const MAX_STALL_COUNT: u32 = 60;

pub fn from_secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub struct Simulation {
    pub now: MonotonicTime,
    pub rng: Rng,
    pub config: SimulationConfig,
    pub scheduler: Scheduler,
    pub spool: SimulatedSpool,
    pub deliveries: Vec<SimulatedDelivery>,
    pub mail_events: Vec<MailEvent>,
    pub log_events: Vec<LogEvent>,
    /// Each bounced message, with the number of other messages that its bounce summarizes.
    pub bounces: Vec<(Arc<Message>, u64)>,
    is_scan_requested: bool,
    /// The upstreams, including removed ones, whose single submissions have idempotency keys.
    keyed_upstreams: HashSet<UpstreamId>,
    providers: HashMap<UpstreamId, SimulatedProvider>,
    flow_classifier: FlowClassifier,
    workers: HashMap<SubmissionId, SimulatedWorker>,
    timers: BTreeMap<(MonotonicTime, u64), SimulationTimer>,
    timer_count: u64,
}

struct SimulatedWorker {
    submission: Submission,
    outcome: SubmissionOutcome,
    required_write_count: usize,
    is_committed: bool,
}

/// A step in the life of a batch.
#[derive(Clone, Copy)]
pub enum BatchStep {
    /// It has members, but no worker yet.
    Filling,
    Submitted {
        is_replay: bool,
    },
    Committed {
        is_replay: bool,
    },
    /// It awaits a replay.
    Unconfirmed,
}

enum SimulationTimer {
    SendEnvelope(SubmissionId),
    Commit(SubmissionId),
    Stall(SubmissionId, u32),
    Finish(SubmissionId, SubmissionResult),
    Sync(usize),
}

impl Simulation {
    pub fn new(config: SimulationConfig, seed: u64) -> Simulation {
        let mut simulation = Simulation {
            now: START_TIME,
            rng: Rng::with_seed(seed),
            config,
            scheduler: Scheduler::new(SavedState::default(), seed),
            spool: SimulatedSpool::default(),
            deliveries: Vec::new(),
            mail_events: Vec::new(),
            log_events: Vec::new(),
            bounces: Vec::new(),
            is_scan_requested: false,
            keyed_upstreams: HashSet::new(),
            providers: HashMap::new(),
            flow_classifier: FlowClassifier::from_last_flow(FlowId(0)),
            workers: HashMap::new(),
            timers: BTreeMap::new(),
            timer_count: 0,
        };
        simulation.reload_config();
        simulation
    }

    pub fn get_provider(&mut self, name: &str) -> &mut SimulatedProvider {
        self.providers.entry(UpstreamId(name.into())).or_default()
    }

    pub fn set_script(
        &mut self,
        name: &str,
        script: impl FnMut(SimulatedRequest) -> SimulatedResponse + 'static,
    ) {
        self.get_provider(name).script = Box::new(script);
    }

    /// Classifies and queues `message`, as intake does, and returns its ID.
    pub fn submit_message(&mut self, mut message: Message) -> MessageId {
        let is_waiting = |flow| {
            self.spool.list_flow_messages(flow).rev().any(|message| {
                message.compute_queue_status().is_live()
                    && !message.compute_queue_status().is_deferred()
            })
        };
        let sender = self
            .config
            .resolve_sender(&message)
            .map(|(sender, _)| sender);
        let slot_duration = compute_slot_interval(
            self.config
                .upstreams
                .iter()
                .flat_map(|upstream| &upstream.quota.limits),
        );
        let flow_context = FlowContext {
            sender: sender.as_ref(),
            connection_id: None,
            slot_interval: slot_duration,
            queued_flow_count: 0,
            has_queued_messages: &is_waiting,
        };
        message.id = self
            .flow_classifier
            .assign_message_id(&message, &flow_context, self.now);
        message.received_at = self.now;
        message.nonce = self.rng.u64(..);
        let (id, message) = (message.id, Arc::new(message));
        self.spool
            .append_write(SimulatedWrite::Add(message.clone()));
        self.spool.sync_writes(self.spool.write_count);
        self.send_events([SchedulerEvent::Queued {
            message,
            last_index: id.index,
        }]);
        id
    }

    /// Applies `config` to the scheduler.
    pub fn reload_config(&mut self) {
        self.configure_scheduler(Vec::new());
    }

    /// Simulates a power failure followed by an immediate restart.
    pub fn crash_and_restart(&mut self) {
        self.spool.simulate_crash(&mut self.rng);
        self.workers.clear();
        self.timers.clear();
        let mut saved_state = self.spool.current.saved_state.clone();
        let build_restore_event = |batch: SavedBatch| {
            let stored = batch
                .members
                .iter()
                .filter_map(|(id, _)| self.spool.current.messages.get(id));
            let messages = stored.map(|message| Message::clone(message)).collect();
            SchedulerEvent::Restored(batch, messages)
        };
        let restore_events = std::mem::take(&mut saved_state.batches)
            .into_iter()
            .map(build_restore_event)
            .collect();
        self.scheduler = Scheduler::new(saved_state, self.rng.u64(..));
        self.now = self.now + SYNC_LATENCY;
        self.flow_classifier =
            FlowClassifier::from_last_flow(FlowId(self.now.0.as_micros() as u64 + 100_000));
        self.configure_scheduler(restore_events);
    }

    pub fn edit_message(&mut self, edit: MessageEdit, id: MessageId) {
        if let Some(message) = self.spool.current.messages.get(&id) {
            self.run_command(SchedulerEvent::Edit {
                edit,
                actor: "root".into(),
                message: message.clone(),
            });
        }
    }

    /// Sends `event` as an operator command, which returns after its writes are synced.
    pub fn run_command(&mut self, event: SchedulerEvent) {
        self.send_events([event]);
        self.spool.sync_writes(self.spool.write_count);
    }

    pub fn advance_time_by(&mut self, duration: Duration) {
        self.advance_time_to(self.now + duration);
    }

    pub fn advance_time_to(&mut self, deadline: MonotonicTime) {
        self.advance_time_until(deadline - self.now, |_| false);
    }

    /// Runs events until `condition` holds, or for `timeout`. Returns whether `condition` holds.
    pub fn advance_time_until(
        &mut self,
        timeout: Duration,
        condition: impl Fn(&Simulation) -> bool,
    ) -> bool {
        let deadline = self.now + timeout;
        let mut iterations_without_progress = 0;
        while !condition(self) {
            let next_timer_at = self
                .timers
                .first_key_value()
                .map_or(MonotonicTime::NEVER, |((fires_at, _), _)| *fires_at);
            let next_event_at = next_timer_at.min(self.scheduler.next_wake_at());
            if next_event_at > deadline {
                self.now = deadline;
                return false;
            }
            iterations_without_progress = if next_event_at > self.now {
                0
            } else {
                iterations_without_progress + 1
            };
            assert!(
                iterations_without_progress < 100_000,
                "the scheduler is in a busy loop: virtual time does not advance"
            );
            self.now = self.now.max(next_event_at);
            match self
                .timers
                .first_entry()
                .filter(|_| next_timer_at == next_event_at)
            {
                Some(entry) => {
                    let timer = entry.remove();
                    self.fire_timer(timer);
                }
                None => self.send_events([]),
            }
        }
        true
    }

    /// Returns whether any batch is at `step`.
    pub fn has_batch_at(&self, step: BatchStep) -> bool {
        let iter_workers = || {
            self.workers
                .values()
                .filter(|worker| worker.submission.batch_key.is_some())
        };
        let saved_batches = &self.spool.current.saved_state.batches;
        match step {
            BatchStep::Filling => {
                self.workers.is_empty()
                    && saved_batches.is_empty()
                    && self
                        .list_live_messages()
                        .any(|message| self.scheduler.is_in_flight(message.id))
            }
            BatchStep::Unconfirmed => saved_batches.len() > iter_workers().count(),
            BatchStep::Submitted { is_replay } => iter_workers().any(|worker| {
                !worker.is_committed && worker.submission.first_sent_at.is_some() == is_replay
            }),
            BatchStep::Committed { is_replay } => iter_workers().any(|worker| {
                worker.is_committed && worker.submission.first_sent_at.is_some() == is_replay
            }),
        }
    }

    pub fn build_overview(&mut self) -> SchedulerOverview {
        self.build_forecast().build_overview()
    }

    pub fn list_live_messages(&self) -> impl Iterator<Item = &Arc<Message>> {
        self.spool
            .current
            .messages
            .values()
            .filter(|message| message.compute_queue_status().is_live())
    }

    pub fn count_failed_messages(&self) -> usize {
        self.spool
            .current
            .messages
            .values()
            .filter(|message| message.compute_queue_status().has_failed)
            .count()
    }

    pub fn find_delivery(&self, id: MessageId) -> Option<&SimulatedDelivery> {
        self.deliveries
            .iter()
            .rev()
            .find(|delivery| delivery.message.id == id)
    }

    pub fn build_forecast(&mut self) -> Forecast<'_> {
        let mut summaries = BTreeMap::new();
        for message in self
            .list_live_messages()
            .filter(|message| message.compute_queue_status().is_queued())
        {
            let (flow, queue_status) = (message.id.flow, message.compute_queue_status());
            let summary = summaries.entry(flow).or_insert(FlowSummary {
                flow,
                cost: Cost::ZERO,
                deferred_count: 0,
            });
            summary.cost = summary.cost
                + Cost::from_message(queue_status.pending_count as usize, message.size);
            summary.deferred_count += u64::from(queue_status.is_deferred());
        }
        self.scheduler
            .build_forecast(&summaries.into_values().collect::<Vec<_>>(), self.now)
    }

    pub fn send_events(&mut self, events: impl IntoIterator<Item = SchedulerEvent>) {
        let write_count_before = self.spool.write_count;
        let mut actions = self.scheduler.handle_events(events, self.now);
        while !actions.is_empty() {
            let fetch_requests: Vec<_> = actions
                .into_iter()
                .filter_map(|action| self.execute_action(action))
                .collect();
            if fetch_requests.is_empty() {
                break;
            }
            actions = self.scheduler.handle_events(
                fetch_requests
                    .into_iter()
                    .map(|request| self.spool.fetch_message(request, self.now)),
                self.now,
            );
        }
        if std::mem::take(&mut self.is_scan_requested) {
            self.scan_queue();
        }
        if self.spool.write_count > write_count_before {
            self.set_timer(
                GROUP_COMMIT_DELAY,
                SimulationTimer::Sync(self.spool.write_count),
            );
        }
    }

    /// Configures the scheduler and loads the queue as the delivery driver does: first the head of
    /// each flow, then every live message.
    fn configure_scheduler(&mut self, restore_events: Vec<SchedulerEvent>) {
        let upstreams = self.config.upstreams.iter();
        self.keyed_upstreams.extend(
            upstreams
                .filter(|upstream| upstream.single.idempotency != Idempotency::None)
                .map(|upstream| upstream.id.clone()),
        );
        let live_messages: Vec<_> = self.list_live_messages().cloned().collect();
        let heads = live_messages
            .chunk_by(|previous, next| previous.id.flow == next.id.flow)
            .map(|flow| SchedulerEvent::Queued {
                message: flow[0].clone(),
                last_index: flow[flow.len() - 1].id.index,
            });
        self.send_events(
            [SchedulerEvent::Configure(
                self.config.to_scheduler_config().into(),
            )]
            .into_iter()
            .chain(restore_events)
            .chain(heads),
        );
        self.scan_queue();
    }

    fn scan_queue(&mut self) {
        let scan_events: Vec<_> = self
            .list_live_messages()
            .cloned()
            .map(SchedulerEvent::Scanned)
            .collect();
        self.send_events(scan_events);
    }

    fn execute_action(&mut self, action: SchedulerAction) -> Option<FetchRequest> {
        let get_required_write_count = |needs_sync| {
            if needs_sync {
                self.spool.write_count
            } else {
                0
            }
        };
        match action {
            SchedulerAction::Fetch(request) => return Some(request),
            SchedulerAction::Submit {
                submission,
                needs_sync,
            } => {
                let (id, required_write_count) =
                    (submission.id, get_required_write_count(needs_sync));
                let round_trip_time = self.get_provider(&submission.upstream.0).round_trip_time;
                self.workers.insert(
                    id,
                    SimulatedWorker {
                        submission,
                        outcome: SubmissionResult::Withdrawn.into(),
                        required_write_count,
                        is_committed: false,
                    },
                );
                self.set_timer(round_trip_time, SimulationTimer::SendEnvelope(id));
            }
            SchedulerAction::Commit { id, needs_sync } => {
                let write_count = get_required_write_count(needs_sync);
                self.workers.entry(id).and_modify(|worker| {
                    worker.required_write_count = worker.required_write_count.max(write_count);
                });
                self.set_timer(SYNC_LATENCY, SimulationTimer::Commit(id));
            }
            SchedulerAction::Withdraw(id)
                if self
                    .workers
                    .get(&id)
                    .is_some_and(|worker| !worker.is_committed) =>
            {
                self.workers
                    .entry(id)
                    .and_modify(|worker| worker.outcome.refused_recipients.clear());
                self.set_timer(
                    Duration::ZERO,
                    SimulationTimer::Finish(id, SubmissionResult::Withdrawn),
                );
            }
            SchedulerAction::Withdraw(_) => {}
            SchedulerAction::Bounce {
                message,
                other_message_count,
            } => self.bounces.push((message, other_message_count)),
            SchedulerAction::ScanQueue => self.is_scan_requested = true,
            SchedulerAction::Store {
                message,
                changed_recipients: changed,
            } => self
                .spool
                .append_write(SimulatedWrite::Store(message, changed)),
            SchedulerAction::Remove(id) | SchedulerAction::Quarantine(id) => {
                self.spool.append_write(SimulatedWrite::Remove(id));
            }
            SchedulerAction::Save(change) => self.spool.append_write(SimulatedWrite::Save(change)),
            SchedulerAction::Report(event) => self.mail_events.push(event),
            SchedulerAction::Log(log_event) => self.log_events.push(log_event),
        }
        None
    }

    fn set_timer(&mut self, delay: Duration, timer: SimulationTimer) {
        self.timer_count += 1;
        // A timer with zero `delay`, such as a withdrawal, fires before the others with the same
        // deadline.
        let order = if delay.is_zero() {
            self.timer_count
        } else {
            self.timer_count + (1 << 40)
        };
        self.timers.insert((self.now + delay, order), timer);
    }

    fn fire_timer(&mut self, timer: SimulationTimer) {
        match timer {
            SimulationTimer::Sync(write_count) => self.spool.sync_writes(write_count),
            SimulationTimer::SendEnvelope(id) => self.send_envelope(id),
            SimulationTimer::Commit(id) => self.commit_submission(id),
            SimulationTimer::Stall(id, MAX_STALL_COUNT) => {
                self.finish_submission(id, SubmissionResult::Indeterminate("timed out".into()));
            }
            SimulationTimer::Stall(id, stall_count) if self.workers.contains_key(&id) => {
                self.set_timer(STALL_TIMEOUT, SimulationTimer::Stall(id, stall_count + 1));
                self.send_events([SchedulerEvent::Stalled(id)]);
            }
            SimulationTimer::Stall(..) => {}
            SimulationTimer::Finish(id, result) => self.finish_submission(id, result),
        }
    }

    /// Simulates submission `id` up to, but not including, the final dot.
    fn send_envelope(&mut self, id: SubmissionId) {
        let Some(SimulatedWorker {
            submission,
            outcome,
            ..
        }) = self.workers.get_mut(&id)
        else {
            return;
        };
        let provider = self
            .providers
            .entry(submission.upstream.clone())
            .or_default();
        provider.attempt_times.push(self.now);
        let single_part = submission
            .parts
            .first()
            .filter(|_| submission.batch_key.is_none());
        for (stage, recipient) in list_envelope_stages(submission) {
            // A client sends no DATA after every recipient was refused.
            if stage == SmtpStage::Data
                && single_part
                    .is_some_and(|part| part.recipients.len() == outcome.refused_recipients.len())
            {
                break;
            }
            let request = SimulatedRequest {
                now: self.now,
                stage,
                submission,
                recipient: recipient.map(|(_, address)| address),
                is_key_completed: false,
                reported_quotas: &mut outcome.reported_quotas,
            };
            let timer = match ((provider.script)(request), recipient) {
                (
                    SimulatedResponse::Accept
                    | SimulatedResponse::DropReply
                    | SimulatedResponse::AcceptWithServerError,
                    _,
                ) => continue,
                (SimulatedResponse::Refuse(refusal), Some((recipient, _)))
                    if !submission.abort_policy.should_abort(&refusal) =>
                {
                    outcome.refused_recipients.push((recipient, refusal));
                    continue;
                }
                (SimulatedResponse::Refuse(refusal), _) => (
                    Duration::ZERO,
                    SimulationTimer::Finish(id, SubmissionResult::Refused(refusal)),
                ),
                (SimulatedResponse::Disconnect, _) => (
                    Duration::ZERO,
                    SimulationTimer::Finish(
                        id,
                        SubmissionResult::Refused(build_refusal(
                            stage,
                            RefusalClass::Reconnect,
                            None,
                        )),
                    ),
                ),
                (SimulatedResponse::Finish(result), _) => {
                    (Duration::ZERO, SimulationTimer::Finish(id, result))
                }
                (SimulatedResponse::Stall, _) => (STALL_TIMEOUT, SimulationTimer::Stall(id, 1)),
            };
            return self.set_timer(timer.0, timer.1);
        }
        let excluded_recipients: Vec<_> = outcome
            .refused_recipients
            .iter()
            .map(|(id, _)| *id)
            .collect();
        match single_part {
            _ if submission.parts.is_empty() => {
                self.finish_submission(id, SubmissionResult::Accepted(Vec::new()));
            }
            Some(part) if part.recipients.len() == excluded_recipients.len() => {
                self.finish_submission(id, SubmissionResult::Withdrawn);
            }
            _ => {
                let bytes = submission.parts.iter().map(|part| part.message.size).sum();
                self.send_events([SchedulerEvent::CommitRequested(
                    id,
                    CommitRequest {
                        excluded_recipients,
                        bytes,
                    },
                )]);
            }
        }
    }

    fn commit_submission(&mut self, id: SubmissionId) {
        let Some(SimulatedWorker {
            submission,
            outcome,
            required_write_count,
            is_committed,
        }) = self.workers.get_mut(&id)
        else {
            return;
        };
        self.spool.sync_writes(*required_write_count);
        *is_committed = true;
        let provider = self
            .providers
            .entry(submission.upstream.clone())
            .or_default();
        let excluded_recipients: Vec<_> = outcome
            .refused_recipients
            .iter()
            .map(|(id, _)| *id)
            .collect();
        let is_key_completed = provider.check_key(submission, &excluded_recipients);
        let request = SimulatedRequest {
            now: self.now,
            stage: SmtpStage::End,
            submission,
            recipient: None,
            is_key_completed,
            reported_quotas: &mut outcome.reported_quotas,
        };
        let response = (provider.script)(request);
        if !is_key_completed
            && matches!(
                response,
                SimulatedResponse::Accept
                    | SimulatedResponse::DropReply
                    | SimulatedResponse::AcceptWithServerError
            )
        {
            let is_idempotent = self.keyed_upstreams.contains(&submission.upstream);
            self.deliveries.extend(provider.accept_submission(
                submission,
                &excluded_recipients,
                is_idempotent,
                self.now,
            ));
        }
        let round_trip_time = provider.round_trip_time;
        let result = match response {
            SimulatedResponse::Accept => {
                SubmissionResult::Accepted(vec!["250 Ok".into(); submission.parts.len()])
            }
            SimulatedResponse::Refuse(refusal) => SubmissionResult::Refused(refusal),
            SimulatedResponse::Finish(result) => result,
            SimulatedResponse::AcceptWithServerError => SubmissionResult::ServerError(
                build_refusal(SmtpStage::End, RefusalClass::Temporary, None),
            ),
            SimulatedResponse::Disconnect | SimulatedResponse::DropReply => {
                SubmissionResult::Indeterminate("the provider closed the connection".into())
            }
            SimulatedResponse::Stall => {
                return self.set_timer(STALL_TIMEOUT, SimulationTimer::Stall(id, 1));
            }
        };
        self.set_timer(round_trip_time, SimulationTimer::Finish(id, result));
    }

    fn finish_submission(&mut self, id: SubmissionId, result: SubmissionResult) {
        if let Some(SimulatedWorker { outcome, .. }) = self.workers.remove(&id) {
            self.send_events([SchedulerEvent::Completed(
                id,
                SubmissionOutcome { result, ..outcome },
            )]);
        }
    }
}

/// Returns the stages of `submission` before the final dot, with the recipient of each `Rcpt`.
fn list_envelope_stages(submission: &Submission) -> Vec<(SmtpStage, Option<(RecipientId, &str)>)> {
    let mut stages = vec![(SmtpStage::Connect, None), (SmtpStage::Auth, None)];
    if let Some(part) = submission.parts.first() {
        if submission.batch_key.is_none() {
            stages.push((SmtpStage::Mail, None));
            stages.extend(
                part.recipients
                    .iter()
                    .map(|&id| (SmtpStage::Rcpt, Some((id, &*part.message[id].address)))),
            );
        }
        stages.push((SmtpStage::Data, None));
    }
    stages
}
