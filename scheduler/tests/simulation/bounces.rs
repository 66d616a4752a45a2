//! Tests when bounces are sent, and their limit for each sender.

use scheduler::*;

use crate::simulator::*;
use crate::{build_simulation, submit_digest};

/// Returns a simulation whose provider defers `full@example.net`, and rejects other recipients.
fn build_rejecting_simulation() -> Simulation {
    let mut simulation = build_simulation([build_upstream("only", &[])]);
    simulation.set_script("only", |request| {
        let class = match request.recipient {
            None => return SimulatedResponse::Accept,
            Some("full@example.net") => RefusalClass::Defer,
            Some(_) => RefusalClass::Reject,
        };
        SimulatedResponse::Refuse(Refusal {
            is_specific: true,
            ..build_refusal(SmtpStage::Rcpt, class, None)
        })
    });
    simulation
}

#[test]
fn bounce_does_not_wait_for_deferred_recipient() {
    let mut simulation = build_rejecting_simulation();
    simulation.submit_message(build_message(
        "app@example.com",
        "Report",
        &["unknown@example.net", "full@example.net"],
    ));
    simulation.advance_time_by(from_secs(1));
    assert_eq!(simulation.bounces.len(), 1);
    simulation.advance_time_by(from_secs(3600));
    assert_eq!(
        (
            simulation.bounces.len(),
            simulation.list_live_messages().count()
        ),
        (1, 1)
    );
}

#[test]
fn sender_over_bounce_limit_gets_hourly_summary_and_others_get_bounces() {
    let mut simulation = build_rejecting_simulation();
    submit_digest(&mut simulation, "news@example.org", 100);
    simulation.advance_time_by(from_secs(60));
    assert_eq!(simulation.bounces.len(), 30);
    submit_digest(&mut simulation, "app@example.com", 1);
    simulation.advance_time_by(from_secs(3 * 3600));
    let later_bounces: Vec<_> = simulation.bounces[30..]
        .iter()
        .map(|(message, other_count)| (message.sender.as_str(), *other_count))
        .collect();
    assert_eq!(
        later_bounces,
        [("app@example.com", 0), ("news@example.org", 69)]
    );
}
