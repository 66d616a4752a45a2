//! A scenario with a permanent backlog and occasional password resets.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use scheduler::{MonotonicTime, RefusalClass};

use crate::contended_quota::{ContendedQuota, TrafficPattern};
use crate::quota::{MockQuota, QuotaAlgorithm};
use crate::simulator::{
    Simulation, SimulationConfig, build_message, build_upstream, refuse_request,
};

pub const WINDOW: Duration = Duration::from_mins(1);
const RESET_SUBJECT: &str = "Reset your password";

pub struct BacklogScenario {
    pub simulation: Simulation,
    pub contended_quota: Rc<RefCell<ContendedQuota>>,
    submitted_count: usize,
}

#[derive(Debug)]
pub struct PacingMeasurement {
    /// The fraction of the quota that the relay used, of what other traffic did not use.
    pub utilization: f64,
    pub other_request_count: usize,
    pub other_refused_count: usize,
    /// The latency of each password reset, in slots (`WINDOW` divided by the quota).
    pub reset_latencies: Vec<f64>,
}

impl BacklogScenario {
    /// Creates a scenario whose provider enforces `quota` per `WINDOW`. `configured_quota` is the
    /// limit in the relay's configuration.
    pub fn new(
        algorithm: QuotaAlgorithm,
        quota: usize,
        configured_quota: Option<usize>,
        traffic: TrafficPattern,
        seed: u64,
    ) -> BacklogScenario {
        let limit_text = configured_quota.map(|quota| format!("{quota}/1m"));
        let config = SimulationConfig::from_upstreams([build_upstream(
            "main",
            limit_text.as_deref().as_slice(),
        )]);
        let mut simulation = Simulation::new(config, seed);
        let contended_quota = ContendedQuota::attach_to_simulation(
            &mut simulation,
            MockQuota::new(algorithm, quota, WINDOW),
            traffic,
        );
        let phase = WINDOW.mul_f64(simulation.rng.f64());
        simulation.advance_time_by(phase);
        BacklogScenario {
            simulation,
            contended_quota,
            submitted_count: 0,
        }
    }

    /// Makes the provider fail for a random duration of up to 1.5 windows, starting within one
    /// window.
    pub fn simulate_outage(&mut self) {
        let [start, duration] =
            [1.0, 1.5].map(|max_windows| WINDOW.mul_f64(max_windows * self.simulation.rng.f64()));
        self.simulation.advance_time_by(start);
        self.simulation.set_script("main", |request| {
            refuse_request(request.stage, RefusalClass::Temporary)
        });
        self.simulation.advance_time_by(duration);
        ContendedQuota::enforce_quota(&self.contended_quota, &mut self.simulation);
    }

    /// Runs for `window_count` windows while keeping the backlog full, and returns the measurement
    /// for that period.
    pub fn run_windows(&mut self, window_count: u32) -> PacingMeasurement {
        let quota = self.contended_quota.borrow().quota.quota;
        let slot = WINDOW / quota as u32;
        let (start, end) = (
            self.simulation.now,
            self.simulation.now + WINDOW * window_count,
        );
        while self.simulation.now < end {
            while self.submitted_count < self.simulation.deliveries.len() + 3 * quota {
                self.submit_message("Your weekly digest");
            }
            let interval = (slot * 10)
                .max(WINDOW / 30)
                .mul_f64(0.5 + self.simulation.rng.f64());
            self.simulation
                .advance_time_to(end.min(self.simulation.now + interval));
            self.submit_message(RESET_SUBJECT);
        }
        self.compute_measurement(start, quota * window_count as usize, slot)
    }

    fn submit_message(&mut self, subject: &str) {
        self.submitted_count += 1;
        let recipient = format!("{}@example.net", self.submitted_count);
        self.simulation
            .submit_message(build_message("app@example.com", subject, &[&recipient]));
    }

    fn compute_measurement(
        &self,
        start: MonotonicTime,
        quota: usize,
        slot: Duration,
    ) -> PacingMeasurement {
        let now = self.simulation.now;
        let mut contended_quota = self.contended_quota.borrow_mut();
        contended_quota.generate_traffic_until(now);
        let other_requests = Vec::from_iter(
            contended_quota
                .other_requests
                .iter()
                .filter(|(time, _)| *time > start),
        );
        let other_refused_count = other_requests
            .iter()
            .filter(|(_, is_accepted)| !is_accepted)
            .count();
        let deliveries = Vec::from_iter(
            self.simulation
                .deliveries
                .iter()
                .filter(|delivery| delivery.delivered_at > start),
        );
        let sent = deliveries
            .iter()
            .map(|delivery| (&delivery.message, delivery.delivered_at));
        let unsent = self
            .simulation
            .list_live_messages()
            .map(|message| (message, now));
        let resets = sent.chain(unsent).filter(|(message, _)| {
            message.header_summary.subject == RESET_SUBJECT && message.received_at > start
        });
        PacingMeasurement {
            utilization: deliveries.len() as f64
                / (quota - (other_requests.len() - other_refused_count)) as f64,
            other_request_count: other_requests.len(),
            other_refused_count,
            reset_latencies: resets
                .map(|(message, time)| (time - message.received_at).div_duration_f64(slot))
                .collect(),
        }
    }
}

pub fn compute_percentile(mut samples: Vec<f64>, percent: usize) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[(samples.len() - 1) * percent / 100]
}
