//! Seeded test that a persistent refusal of some recipients, one message or one sender neither
//! fails nor delays other mail.

use std::time::Duration;

use fastrand::Rng;
use scheduler::*;

use crate::faults::*;
use crate::run_seeds;
use crate::simulator::*;

/// Other mail must arrive within the time that the single channel's quota needs for all the mail,
/// multiplied by `MAX_SLOWDOWN`, plus `MAX_EXTRA_DELAY`.
const MAX_SLOWDOWN: f64 = 1.1;
const MAX_EXTRA_DELAY: Duration = Duration::from_secs(10);

/// Submits a digest of `good@example.com`, with the mail of the returned scope before or within it.
fn submit_mail(simulation: &mut Simulation, rng: &mut Rng) -> FaultScope {
    let message_count = rng.u32(20..80);
    let scope = match rng.u8(..3) {
        0 => FaultScope::Recipient("refused".into()),
        1 => FaultScope::MessageIndex(rng.u32(..message_count)),
        _ => FaultScope::Sender("@unverified.example"),
    };
    let mut submit_message = |from, address: String| {
        simulation.submit_message(build_message(from, "Digest", &[&address]))
    };
    if matches!(scope, FaultScope::Sender(_)) {
        for index in 0..choose_item(rng, &[1, 4, 12, 60]) {
            submit_message(
                "news@unverified.example",
                format!("reader{index}@example.net"),
            );
        }
    }
    for index in 0..message_count {
        let is_refused = matches!(scope, FaultScope::Recipient(_)) && rng.u8(..15) == 0;
        let name = if is_refused { "refused" } else { "reader" };
        submit_message("good@example.com", format!("{name}{index}@example.net"));
    }
    scope
}

/// Returns a refusal for `scope` that has no unambiguous sign of concerning the whole upstream.
fn choose_refusal(rng: &mut Rng, scope: &FaultScope, has_batches: bool) -> Refusal {
    use RefusalClass::{Account, Defer, Reject, Temporary};
    use SmtpStage::{Data, End, Mail, Rcpt};

    let stage = match scope {
        _ if has_batches => End,
        FaultScope::Recipient(_) => choose_item(rng, &[Rcpt, Rcpt, End]),
        _ => choose_item(rng, &[Mail, Rcpt, Data, End]),
    };
    let class = choose_item(rng, &[Reject, Reject, Defer, Temporary, Account]);
    let mut refusal = build_random_refusal(rng, stage, class, 86_400);
    refusal.retry_after.take_if(|_| class == Account);
    refusal
}

#[test]
fn refusal_delays_only_its_scope() {
    run_seeds(|seed| {
        let mut rng = Rng::with_seed(seed);
        let (limit, slot_millis) =
            choose_item(&mut rng, &[("10/s", 100), ("20/10s", 500), ("60/1m", 1000)]);
        let has_batches = rng.u8(..4) == 0;
        let mut upstream = build_keyed_upstream(
            "only",
            &[limit, "10 batches/1m"][..=usize::from(has_batches)],
        );
        upstream.max_connections = rng.usize(1..=4);
        upstream.batch = has_batches.then_some(BATCH_RULES);
        let mut simulation = Simulation::new(SimulationConfig::from_upstreams([upstream]), seed);
        let scope = submit_mail(&mut simulation, &mut rng);
        let refusal = choose_refusal(&mut rng, &scope, has_batches);
        let description =
            format!("seed {seed}, {limit}, batches: {has_batches}, {scope:?}, {refusal:?}");
        let message_count = simulation.list_live_messages().count() as u64;
        let expected_count = simulation
            .list_live_messages()
            .filter(|message| !scope.contains_message(message))
            .count();
        // A reply that claims an account fault is attributed to its recipient only by a second attempt.
        let is_attempted_twice =
            refusal.class == RefusalClass::Account && matches!(scope, FaultScope::Recipient(_));
        let slot_count =
            message_count + u64::from(is_attempted_twice) * (message_count - expected_count as u64);
        simulation.set_script(
            "only",
            respond_if(
                refusal.stage,
                SimulatedResponse::Refuse(refusal),
                move |request| scope.contains_request(request),
            ),
        );

        let bound =
            Duration::from_millis(slot_millis * slot_count).mul_f64(MAX_SLOWDOWN) + MAX_EXTRA_DELAY;
        simulation.advance_time_until(10 * bound, |simulation| {
            simulation.deliveries.len() >= expected_count
        });
        let elapsed = simulation.now - START_TIME;
        assert!(
            elapsed <= bound && simulation.deliveries.len() == expected_count,
            "{} of {expected_count} messages arrived in {elapsed:?}, and the bound is {bound:?}: {description}",
            simulation.deliveries.len()
        );
    });
}
