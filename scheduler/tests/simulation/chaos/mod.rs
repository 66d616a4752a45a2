//! Randomized test with messages, faults, crashes, reloads and commands. It asserts that no
//! recipient is lost or duplicated, and that no limit is exceeded.

mod injector;
mod invariants;

use std::cell::RefCell;
use std::collections::HashSet;
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use scheduler::*;

use crate::faults::choose_item;
use crate::run_seeds;
use crate::simulator::*;
use injector::{FaultInjector, choose_random_fault};

const UPSTREAM_NAMES: [&str; 3] = ["first", "second", "third"];
const STEP_COUNT: usize = 40;
/// A lifetime of batch keys that can end within a run.
const SHORT_KEY_TTL: Duration = Duration::from_mins(1);

struct ChaosRun {
    simulation: Simulation,
    rng: Rng,
    /// If true, every submission has a key that stays valid, so only an operator's retry of failed
    /// mail may duplicate it.
    expects_exactly_once: bool,
    /// If true, only expiry may fail a message.
    has_only_transient_faults: bool,
    injectors: [Rc<RefCell<FaultInjector>>; 3],
    submitted: Vec<(MessageId, Vec<String>)>,
    deleted: HashSet<MessageId>,
    /// Each failed recipient that an operator retried, and when.
    retried_failures: Vec<(MessageId, String, MonotonicTime)>,
}

fn build_random_config(rng: &mut Rng, expects_exactly_once: bool) -> SimulationConfig {
    let upstreams = UPSTREAM_NAMES[..rng.usize(1..=3)].iter().map(|name| {
        let quotas: [&[&str]; 4] = [
            &[],
            &["10/2s"],
            &["5/s", "20 recipients/4s"],
            &["30/10s", "4 batches/5s"],
        ];
        let mut upstream = build_upstream(name, quotas[rng.usize(..4)]);
        upstream.max_connections = rng.usize(1..=4);
        upstream.failover_after = from_secs(rng.u64(1..30));
        upstream.spill_over = rng.u8(..4) == 0;
        upstream.single.max_recipients = [2, 1000][rng.usize(..2)];
        upstream.single.idempotency = [
            Idempotency::AcceptancesOnly,
            Idempotency::AllResponses,
            Idempotency::None,
        ][rng.usize(..if expects_exactly_once { 2 } else { 3 })];
        upstream.batch = rng.bool().then(|| BatchRules {
            max_messages: rng.usize(2..10),
            key_ttl: if expects_exactly_once || rng.bool() {
                BATCH_RULES.key_ttl
            } else {
                SHORT_KEY_TTL
            },
            ..BATCH_RULES
        });
        upstream
    });
    let mut config = SimulationConfig::from_upstreams(upstreams.collect::<Vec<_>>());
    config.senders = vec![("news.example.com", parse_limits(&["8/5s"]), Lane::Low)];
    config.address_limits = parse_limits(&["5/10s"][..rng.usize(..2)]);
    config
}

impl ChaosRun {
    fn new(seed: u64) -> ChaosRun {
        let mut rng = Rng::with_seed(seed);
        let expects_exactly_once = seed.is_multiple_of(2);
        let mut simulation =
            Simulation::new(build_random_config(&mut rng, expects_exactly_once), seed);
        let injectors = UPSTREAM_NAMES.map(|name| {
            let injector = Rc::new(RefCell::new(FaultInjector::default()));
            let (script_injector, mut rng) = (injector.clone(), rng.fork());
            simulation.set_script(name, move |request| {
                script_injector
                    .borrow_mut()
                    .choose_response(&request, &mut rng)
            });
            injector
        });
        ChaosRun {
            simulation,
            rng,
            expects_exactly_once,
            injectors,
            submitted: Vec::new(),
            deleted: HashSet::new(),
            retried_failures: Vec::new(),
            has_only_transient_faults: seed.is_multiple_of(4),
        }
    }

    fn run_random_step(&mut self) {
        match self.rng.u8(..20) {
            0..5 => self.submit_random_messages(),
            5..9 => {
                let index = self
                    .rng
                    .usize(..self.simulation.config.upstreams.len().max(2));
                self.injectors[index].borrow_mut().fault =
                    choose_random_fault(&mut self.rng, self.has_only_transient_faults);
            }
            9..12 => self.interrupt_batch(),
            12..19 => self.run_random_operation(),
            _ => {}
        }
        let max_millis = [5, 30, 1000, 25_000][self.rng.usize(..4)];
        self.simulation
            .advance_time_by(Duration::from_millis(self.rng.u64(..max_millis)));
    }

    /// Runs an operation when a batch reaches a random step.
    fn interrupt_batch(&mut self) {
        let is_replay = self.rng.bool();
        let steps = [
            BatchStep::Filling,
            BatchStep::Submitted { is_replay },
            BatchStep::Committed { is_replay },
            BatchStep::Unconfirmed,
        ];
        let step = choose_item(&mut self.rng, &steps);
        self.submit_random_messages();
        if self
            .simulation
            .advance_time_until(from_secs(5), |simulation| simulation.has_batch_at(step))
        {
            self.run_random_operation();
        }
    }

    /// Crashes, reloads, or runs an operator's command.
    fn run_random_operation(&mut self) {
        match self.rng.u8(..11) {
            0..2 => {
                self.simulation.crash_and_restart();
                // A retry delay received in the last 10 ms may not have been synced.
                self.clear_retry_delays(|(known_at, _), now| {
                    known_at + Duration::from_millis(10) > now
                });
            }
            2..4 => self.reload_random_config(),
            4..8 => self.apply_random_edit(),
            8 => self
                .simulation
                .run_command(SchedulerEvent::SetPaused(self.rng.u8(..3) == 0)),
            9 => self.simulation.run_command(SchedulerEvent::FlushDeferred),
            _ => {
                self.simulation.run_command(SchedulerEvent::ClearRetryAfter);
                self.clear_retry_delays(|_, _| true);
            }
        }
    }

    fn clear_retry_delays(
        &mut self,
        should_clear: impl Fn((MonotonicTime, MonotonicTime), MonotonicTime) -> bool,
    ) {
        for injector in &self.injectors {
            for retry_delay in injector
                .borrow_mut()
                .retry_delays
                .iter_mut()
                .filter(|retry_delay| should_clear(**retry_delay, self.simulation.now))
            {
                *retry_delay = Default::default();
            }
        }
    }

    fn submit_random_messages(&mut self) {
        let from = ["app@example.com", "sale@news.example.com"][self.rng.usize(..2)];
        let subject = ["Reset", "Digest", "Error"][self.rng.usize(..3)];
        let lane = Lane::ALL[self.rng.usize(..3)];
        for _ in 0..[1, 1, 3, 9][self.rng.usize(..4)] {
            let first_index = self.rng.usize(..12);
            let recipients: Vec<_> = (0..[1, 1, 2, 5][self.rng.usize(..4)])
                .map(|offset| format!("user{}@example.net", first_index + offset))
                .collect();
            let mut message = Message {
                lane,
                ..build_message(
                    from,
                    subject,
                    &recipients.iter().map(String::as_str).collect::<Vec<_>>(),
                )
            };
            match self.rng.u8(..12) {
                0 => {
                    message.delivery_state.scheduled_for =
                        Some(self.simulation.now + from_secs(self.rng.u64(1..60)));
                }
                1 | 2 => {
                    let max_millis = choose_item(&mut self.rng, &[40, 400, 20_000]);
                    message.expires_at = Some(
                        self.simulation.now + Duration::from_millis(self.rng.u64(1..max_millis)),
                    );
                }
                _ => {}
            }
            self.submitted
                .push((self.simulation.submit_message(message), recipients));
        }
    }

    /// Reloads a randomly changed configuration. Upstream limits are unchanged, so that they can be
    /// checked at the end.
    fn reload_random_config(&mut self) {
        let config = &mut self.simulation.config;
        let rotation = self.rng.usize(..config.upstreams.len());
        config.upstreams.rotate_left(rotation);
        config.senders[0].2 = Lane::ALL[self.rng.usize(..3)];
        if !self.expects_exactly_once && config.upstreams.len() > 1 && self.rng.u8(..4) == 0 {
            config.upstreams.pop();
        }
        // A shorter `max_age` expires messages at whichever step they have reached.
        config.max_age.clear();
        if self.rng.u8(..4) == 0 {
            config.max_age.insert(
                choose_item(&mut self.rng, &Lane::ALL),
                Duration::from_millis(self.rng.u64(1..5000)),
            );
        }
        self.simulation.reload_config();
    }

    fn apply_random_edit(&mut self) {
        let edit = [
            MessageEdit::FlushDeferred,
            MessageEdit::Retry,
            MessageEdit::RetryExpired,
            MessageEdit::Hold,
            MessageEdit::Release,
            MessageEdit::Delete,
            MessageEdit::SetLane(choose_item(&mut self.rng, &Lane::ALL)),
        ][self.rng.usize(..7)];
        let message_ids: Vec<_> = self
            .simulation
            .spool
            .current
            .messages
            .keys()
            .copied()
            .filter(|_| self.rng.u8(..3) == 0)
            .collect();
        for id in message_ids {
            if matches!(edit, MessageEdit::Retry | MessageEdit::RetryExpired)
                && let Some(message) = self.simulation.spool.current.messages.get(&id)
            {
                self.retried_failures.extend(
                    message
                        .iter_failed_recipients()
                        .map(|recipient| (id, recipient.address.clone(), self.simulation.now)),
                );
            }
            self.simulation.edit_message(edit, id);
            self.deleted
                .extend((edit == MessageEdit::Delete).then_some(id));
        }
    }

    /// Clears the faults, resumes sending, releases held messages, and runs for two hours. The
    /// queue must drain with no other intervention.
    fn clear_faults_and_drain(&mut self) {
        self.injectors
            .iter()
            .for_each(|injector| injector.borrow_mut().fault = None);
        self.simulation
            .run_command(SchedulerEvent::SetPaused(false));
        let stored_messages = self.simulation.spool.current.messages.values();
        for id in stored_messages
            .filter(|message| message.delivery_state.is_held)
            .map(|message| message.id)
            .collect::<Vec<_>>()
        {
            self.simulation.edit_message(MessageEdit::Release, id);
        }
        self.simulation.advance_time_by(Duration::from_hours(2));
    }
}

#[test]
fn random_faults_lose_no_recipient_duplicate_none_and_exceed_no_limit() {
    run_seeds(|seed| {
        let mut run = ChaosRun::new(seed);
        (0..STEP_COUNT).for_each(|_| run.run_random_step());
        run.clear_faults_and_drain();
        run.assert_no_recipient_lost();
        run.assert_no_duplicates();
        run.assert_upstream_limits();
    });
}
