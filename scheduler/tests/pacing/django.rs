//! Simulates one day of a Django site, which sends everything from one address with no priority
//! headers.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;

use crate::backlog_scenario::compute_percentile;
use crate::simulator::{
    START_TIME, Simulation, SimulationConfig, build_message, build_upstream, from_secs,
};

const SLOT_SECONDS: f64 = 2.0;
const DAY_SECONDS: u64 = 24 * 60 * 60;
const DIGEST_COUNT: u64 = 3000;
/// The start of the digest, in seconds. It takes 100 minutes to send, and error reports arrive
/// during 20 of them.
const DIGEST_AT: u64 = 9 * 60 * 60;
const ERRORS_AT: u64 = DIGEST_AT + 600;
const ERROR_COUNT: u64 = 1200;

/// Latency goals for resets and receipts, in seconds.
const URGENT_P90_GOAL: f64 = 2.1 * SLOT_SECONDS;
const URGENT_MAX_GOAL: f64 = 4.1 * SLOT_SECONDS;
/// Regression baselines for the maximum latency, in seconds, just above the measured values. The
/// two backlogs alternate, and then the digest uses the whole quota.
const ERROR_MAX_BASELINE: f64 = 3800.0;
const DIGEST_MAX_BASELINE: f64 = 8600.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum DjangoMessageKind {
    Digest,
    Error,
    Reset,
    Receipt,
}

fn build_schedule(rng: &mut Rng) -> Vec<(Duration, DjangoMessageKind)> {
    let digest = (0..DIGEST_COUNT).map(|index| {
        (
            from_secs(DIGEST_AT) + Duration::from_millis(20 * index),
            DjangoMessageKind::Digest,
        )
    });
    let errors =
        (0..ERROR_COUNT).map(|index| (from_secs(ERRORS_AT + index), DjangoMessageKind::Error));
    let mut schedule = Vec::from_iter(digest.chain(errors));
    for kind in [DjangoMessageKind::Reset, DjangoMessageKind::Receipt] {
        schedule
            .extend((0..600).map(|_| (Duration::from_millis(rng.u64(..DAY_SECONDS * 1000)), kind)));
    }
    schedule.sort();
    schedule
}

/// Returns the latencies in seconds, by kind, of the messages received while the digest was being
/// sent.
fn measure_latencies(
    has_personal_subjects: bool,
    seed: u64,
) -> BTreeMap<DjangoMessageKind, Vec<f64>> {
    let mut simulation = Simulation::new(
        SimulationConfig::from_upstreams([build_upstream("main", &["30/1m"])]),
        seed,
    );
    let (mut rng, mut kinds) = (Rng::with_seed(seed), BTreeMap::new());
    for (number, (offset, kind)) in build_schedule(&mut rng).into_iter().enumerate() {
        simulation.advance_time_to(START_TIME + offset);
        let [name, page] = [(); 2].map(|()| String::from_iter((0..8).map(|_| rng.lowercase())));
        let greeting = if has_personal_subjects {
            &name
        } else {
            "Hello"
        };
        let subject = match kind {
            DjangoMessageKind::Digest => format!("{greeting}, your digest for week 7"),
            DjangoMessageKind::Error => format!("[Django] ERROR: Internal Server Error: /{page}/"),
            DjangoMessageKind::Reset => "Password reset on example.com".into(),
            DjangoMessageKind::Receipt => format!("{greeting}, your receipt for order {number}"),
        };
        let recipient = format!(
            "{}@example.net",
            if kind == DjangoMessageKind::Error {
                "admins"
            } else {
                &name
            }
        );
        kinds.insert(
            simulation.submit_message(build_message("app@example.com", &subject, &[&recipient])),
            kind,
        );
    }
    simulation.advance_time_by(from_secs(60));
    assert_eq!(simulation.deliveries.len(), kinds.len());
    let is_during_digest = |second| (DIGEST_AT..DIGEST_AT + 2 * DIGEST_COUNT).contains(&second);
    let mut latencies = BTreeMap::<_, Vec<_>>::new();
    for delivery in &simulation.deliveries {
        let kind = kinds[&delivery.message.id];
        if is_during_digest((delivery.message.received_at - START_TIME).as_secs()) {
            latencies
                .entry(kind)
                .or_default()
                .push(delivery.compute_latency().as_secs_f64());
        }
    }
    latencies
}

#[test]
fn resets_and_receipts_overtake_digest_and_error_flood() {
    for has_personal_subjects in [false, true] {
        let runs = [0, 1, 2].map(|seed| measure_latencies(has_personal_subjects, seed));
        for kind in [
            DjangoMessageKind::Reset,
            DjangoMessageKind::Receipt,
            DjangoMessageKind::Error,
            DjangoMessageKind::Digest,
        ] {
            let latencies = Vec::from_iter(runs.iter().flat_map(|run| run[&kind].clone()));
            let [median, p90, max] =
                [50, 90, 100].map(|percent| compute_percentile(latencies.clone(), percent));
            println!(
                "personal subjects: {has_personal_subjects}, {kind:?}: {median:.1} s, {p90:.1} s, {max:.1} s"
            );
            let is_within_bounds = match kind {
                DjangoMessageKind::Reset | DjangoMessageKind::Receipt => {
                    p90 <= URGENT_P90_GOAL && max <= URGENT_MAX_GOAL
                }
                DjangoMessageKind::Error => max <= ERROR_MAX_BASELINE,
                DjangoMessageKind::Digest => max <= DIGEST_MAX_BASELINE,
            };
            assert!(is_within_bounds, "{kind:?}: p90 {p90} s, max {max} s");
        }
    }
}
