//! Tests the production scheduler in virtual time.

mod batching;
mod bounces;
mod chaos;
mod circuit_breaker;
mod drain_time;
mod failover;
mod fair_queue;
mod faults;
mod refusal_scope;
mod retries;
mod scope_isolation;
mod sender_limits;
#[path = "../simulator/mod.rs"]
mod simulator;
mod unconfirmed_submissions;

use scheduler::{Lane, Message, MessageId, UpstreamPolicy};
use simulator::{Simulation, SimulationConfig, build_message};

/// Calls `run_seed` with each seed below the `SEEDS` variable, by default 2,000, or only with the
/// `SEED` variable. Stops after ten failed seeds.
fn run_seeds(run_seed: fn(u64)) {
    let read_variable = |name| {
        std::env::var(name)
            .ok()
            .map(|text| text.parse::<u64>().unwrap())
    };
    let seeds = read_variable("SEED").map_or(0..read_variable("SEEDS").unwrap_or(2000), |seed| {
        seed..seed + 1
    });
    let failed_seeds: Vec<_> = seeds
        .filter(|&seed| std::panic::catch_unwind(|| run_seed(seed)).is_err())
        .take(10)
        .collect();
    assert!(failed_seeds.is_empty(), "failed seeds: {failed_seeds:?}");
}

fn build_simulation(upstreams: impl IntoIterator<Item = UpstreamPolicy>) -> Simulation {
    Simulation::new(SimulationConfig::from_upstreams(upstreams), 1)
}

/// Submits a newsletter: `message_count` messages with the same subject, each to a different
/// recipient.
fn submit_digest(simulation: &mut Simulation, from: &str, message_count: usize) -> Vec<MessageId> {
    (0..message_count)
        .map(|index| {
            simulation.submit_message(build_message(
                from,
                "Your weekly digest",
                &[&format!("reader{index}@example.net")],
            ))
        })
        .collect()
}

fn build_password_reset(index: usize) -> Message {
    build_message(
        "app@example.com",
        "Reset your password",
        &[&format!("user{index}@example.net")],
    )
}

fn set_high_priority(message: Message) -> Message {
    Message {
        lane: Lane::High,
        ..message
    }
}

fn count_deliveries_from(simulation: &Simulation, from_suffix: &str) -> usize {
    simulation
        .deliveries
        .iter()
        .filter(|delivery| delivery.message.header_summary.from.ends_with(from_suffix))
        .count()
}
