//! A provider's quota, and the other traffic that competes with the relay for it.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use scheduler::{MonotonicTime, SmtpStage};

use crate::quota::MockQuota;
use crate::simulator::{START_TIME, SimulatedResponse, Simulation, from_secs, throttle_request};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TrafficPattern {
    None,
    Steady,
    Random,
    /// Bursts of 5% of the quota, and at least two requests, at random times.
    Bursts,
}

pub struct ContendedQuota {
    pub quota: MockQuota,
    pub traffic: TrafficPattern,
    /// The time of each request from other traffic, and whether it was accepted.
    pub other_requests: Vec<(MonotonicTime, bool)>,
    /// The mean rate of other traffic, in requests per second.
    request_rate: f64,
    next_request_at: MonotonicTime,
    rng: Rng,
}

impl ContendedQuota {
    /// Makes the provider of `simulation` enforce `quota`. Other traffic requests 10 to 30% of it.
    pub fn attach_to_simulation(
        simulation: &mut Simulation,
        quota: MockQuota,
        traffic: TrafficPattern,
    ) -> Rc<RefCell<ContendedQuota>> {
        let mut rng = simulation.rng.fork();
        let contended_quota = Rc::new(RefCell::new(ContendedQuota {
            request_rate: (0.1 + 0.2 * rng.f64()) * quota.quota as f64 / quota.window.as_secs_f64(),
            quota,
            traffic,
            other_requests: Vec::new(),
            next_request_at: START_TIME,
            rng,
        }));
        ContendedQuota::enforce_quota(&contended_quota, simulation);
        contended_quota
    }

    /// Installs the provider script that enforces the quota. Retry delays are rounded up to whole
    /// seconds.
    pub fn enforce_quota(
        contended_quota: &Rc<RefCell<ContendedQuota>>,
        simulation: &mut Simulation,
    ) {
        let contended_quota = contended_quota.clone();
        simulation.set_script("main", move |request| {
            let mut contended_quota = contended_quota.borrow_mut();
            contended_quota.generate_traffic_until(request.now);
            let result = (request.stage == SmtpStage::End)
                .then(|| contended_quota.quota.acquire_unit(request.now - START_TIME));
            match result {
                Some(Err(delay)) => throttle_request(from_secs(delay.as_secs_f64().ceil() as u64)),
                _ => SimulatedResponse::Accept,
            }
        });
    }

    pub fn generate_traffic_until(&mut self, now: MonotonicTime) {
        while self.next_request_at <= now {
            let exponential_sample = -(1.0 - self.rng.f64()).ln();
            let (request_count, spacing) = match self.traffic {
                TrafficPattern::None => return,
                TrafficPattern::Steady => (1, 1.0),
                TrafficPattern::Random => (1, exponential_sample),
                TrafficPattern::Bursts => ((self.quota.quota / 20).max(2), exponential_sample),
            };
            for _ in 0..request_count {
                let is_accepted = self
                    .quota
                    .acquire_unit(self.next_request_at - START_TIME)
                    .is_ok();
                self.other_requests
                    .push((self.next_request_at, is_accepted));
            }
            self.next_request_at = self.next_request_at
                + Duration::from_secs_f64(spacing * request_count as f64 / self.request_rate);
        }
    }
}
