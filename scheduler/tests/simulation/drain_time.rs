//! Tests that the estimated drain time is right or absent.

use std::time::Duration;

use fastrand::Rng;
use scheduler::rate_limit::ReportedQuota;
use scheduler::*;

use crate::faults::*;
use crate::simulator::*;
use crate::{build_simulation, run_seeds, submit_digest};

/// An estimate may differ from the real drain time by `RELATIVE_TOLERANCE` of the real time, plus
/// `ABSOLUTE_TOLERANCE`.
const RELATIVE_TOLERANCE: f64 = 0.2;
const ABSOLUTE_TOLERANCE: Duration = Duration::from_secs(10);

/// Asserts that the current estimate is absent, or within the tolerance of the real drain time.
fn assert_estimate_right_or_absent(simulation: &mut Simulation, description: &str) {
    let Some(estimate) = simulation.build_overview().drain_time else {
        return;
    };
    let (sampled_at, message_count) = (simulation.now, simulation.list_live_messages().count());
    simulation.advance_time_until(2 * estimate + from_secs(600), |simulation| {
        simulation.list_live_messages().next().is_none()
    });
    let actual = simulation.now - sampled_at;
    assert!(
        actual.abs_diff(estimate) <= actual.mul_f64(RELATIVE_TOLERANCE) + ABSOLUTE_TOLERANCE,
        "estimated {estimate:?} for {message_count} messages, which took {actual:?}: {description}"
    );
}

fn choose_fault(rng: &mut Rng) -> (SmtpStage, SimulatedResponse) {
    let stage = choose_item(rng, &ALL_STAGES);
    match rng.u8(..8) {
        0 => (stage, SimulatedResponse::Accept),
        1 => (stage, SimulatedResponse::Stall),
        2 => (stage, SimulatedResponse::Disconnect),
        3 => (SmtpStage::End, fail_request(None)),
        4 => (SmtpStage::End, throttle_request(from_secs(rng.u64(1..300)))),
        _ => {
            let class = choose_item(rng, &RefusalClass::ALL);
            (
                stage,
                SimulatedResponse::Refuse(build_random_refusal(rng, stage, class, 300)),
            )
        }
    }
}

#[test]
fn estimate_is_right_or_absent_after_random_fault() {
    run_seeds(|seed| {
        let mut rng = Rng::with_seed(seed);
        let limit = choose_item(&mut rng, &["2/s", "10/10s", "30/1m"]);
        let has_batches = rng.u8(..3) == 0;
        let mut upstream = build_keyed_upstream(
            "only",
            &[limit, "2 batches/10s"][..=usize::from(has_batches)],
        );
        upstream.batch = has_batches.then_some(BatchRules {
            max_messages: 10,
            ..BATCH_RULES
        });
        let mut simulation = Simulation::new(SimulationConfig::from_upstreams([upstream]), seed);
        for from in &["news@example.org", "app@example.com"][..rng.usize(1..=2)] {
            submit_digest(&mut simulation, from, rng.usize(1..100));
        }
        simulation.advance_time_by(Duration::from_millis(rng.u64(..5000)));

        let (stage, response) = choose_fault(&mut rng);
        let scope = choose_item(
            &mut rng,
            &[
                FaultScope::Everything,
                FaultScope::Everything,
                FaultScope::Sender("@example.org"),
                FaultScope::MessageIndex(20),
            ],
        );
        // An outage is sampled while it lasts. Any other fault ends just before the sample.
        let is_outage = matches!(scope, FaultScope::Everything)
            && stage.is_before_mail()
            && matches!(
                response,
                SimulatedResponse::Stall | SimulatedResponse::Disconnect
            );
        let duration =
            Duration::from_millis(rng.u64(..40_000)) + from_secs(if is_outage { 70 } else { 0 });
        let reply_timeout = if matches!(response, SimulatedResponse::Stall) {
            STALL_TIMEOUT
        } else {
            Duration::ZERO
        };
        let description = format!(
            "seed {seed}, {limit}, batches: {has_batches}, {scope:?}, {stage:?}, {response:?} for {duration:?}"
        );
        simulation.set_script(
            "only",
            respond_if(stage, response, move |request| {
                scope.contains_request(request)
            }),
        );
        simulation.advance_time_by(duration);
        if !is_outage {
            simulation.set_script("only", |_| SimulatedResponse::Accept);
            // The replies in transit arrive, and missing ones are noticed.
            simulation.advance_time_by(reply_timeout + Duration::from_millis(50));
        }
        assert_estimate_right_or_absent(&mut simulation, &description);
    });
}

#[test]
fn estimate_is_absent_while_batch_is_unconfirmed() {
    let mut simulation = build_simulation([build_batch_upstream("only", &["30/1m"])]);
    simulation.set_script(
        "only",
        respond_if(SmtpStage::End, SimulatedResponse::DropReply, |request| {
            request.submission.batch_key.is_some()
        }),
    );
    simulation.run_command(SchedulerEvent::SetPaused(true));
    submit_digest(&mut simulation, "news@example.org", 50);
    simulation.run_command(SchedulerEvent::SetPaused(false));
    simulation.advance_time_by(from_secs(20));
    let overview = simulation.build_overview();
    assert_eq!(
        (overview.drain_time, overview.can_make_progress),
        (None, false)
    );
    assert_eq!(
        overview.upstreams[0]
            .unconfirmed_batches
            .as_ref()
            .unwrap()
            .message_count,
        50
    );
}

#[test]
fn estimate_includes_reset_of_quota_reported_as_zero() {
    let mut simulation = build_simulation([build_upstream("only", &["1/s"])]);
    let resets_at = START_TIME + from_secs(3600);
    simulation.set_script("only", move |request| {
        if request.stage == SmtpStage::End && request.now < resets_at {
            request.reported_quotas.push(ReportedQuota {
                limit: "1000/24h".parse().unwrap(),
                remaining: Some(0),
                resets_in: Some(resets_at - request.now),
            });
        }
        SimulatedResponse::Accept
    });
    submit_digest(&mut simulation, "news@example.org", 50);
    simulation.advance_time_by(from_secs(10));
    assert!(simulation.build_overview().drain_time > Some(from_secs(3500)));
    assert_estimate_right_or_absent(&mut simulation, "remaining quota of 0");
}
