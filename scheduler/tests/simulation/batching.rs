//! Tests a backlog that is sent in batches while urgent messages are sent individually.

use std::time::Duration;

use scheduler::rate_limit::Channel;
use scheduler::*;

use crate::build_simulation;
use crate::simulator::*;
use crate::{build_password_reset, submit_digest};

fn build_startup_plan_simulation() -> Simulation {
    build_simulation([UpstreamPolicy {
        batch: Some(BATCH_RULES),
        ..build_upstream("bird", &["30/1m", "10 batches/1m"])
    }])
}

#[test]
fn digest_completes_in_five_minutes_without_delaying_resets() {
    let mut simulation = build_startup_plan_simulation();
    submit_digest(&mut simulation, "app@example.com", 5000);
    let forecast = simulation
        .build_forecast()
        .build_overview()
        .drain_time
        .unwrap();
    for index in 0..30 {
        let id = simulation.submit_message(build_password_reset(index));
        simulation.advance_time_by(from_secs(11));
        let delivery = simulation.find_delivery(id).unwrap();
        assert!(delivery.batch_key.is_none() && delivery.compute_latency() < from_secs(1));
    }
    assert_eq!(simulation.deliveries.len(), 5030);
    assert!((240..=330).contains(&forecast.as_secs()), "{forecast:?}");
}

#[test]
fn batch_bisection_isolates_rejected_message() {
    let mut simulation = build_startup_plan_simulation();
    simulation.set_script("bird", |request| {
        let has_invalid_message = request
            .submission
            .parts
            .iter()
            .any(|part| part.message.id.index == 137);
        if request.stage == SmtpStage::End
            && has_invalid_message
            && request.submission.channel == Channel::Batch
        {
            refuse_request(SmtpStage::End, RefusalClass::Reject)
        } else {
            SimulatedResponse::Accept
        }
    });
    let ids = submit_digest(&mut simulation, "app@example.com", 400);
    simulation.advance_time_by(from_secs(180));
    assert_eq!(
        (
            simulation.deliveries.len(),
            simulation.find_delivery(ids[137]).unwrap().batch_key
        ),
        (400, None)
    );
}

#[test]
fn lost_replies_and_crashes_do_not_duplicate_batches() {
    for seed in 0..20 {
        let mut simulation = build_startup_plan_simulation();
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut script_rng = rng.fork();
        simulation.set_script("bird", move |_| {
            if script_rng.u8(..4) == 0 {
                SimulatedResponse::DropReply
            } else {
                SimulatedResponse::Accept
            }
        });
        simulation.run_command(SchedulerEvent::SetPaused(true));
        submit_digest(&mut simulation, "app@example.com", 700);
        simulation.run_command(SchedulerEvent::SetPaused(false));
        for _ in 0..40 {
            let max_millis = [25, 6000][rng.usize(..2)];
            simulation.advance_time_by(Duration::from_millis(rng.u64(..max_millis)));
            simulation.crash_and_restart();
        }
        simulation.advance_time_by(from_secs(600));
        assert_eq!(
            (
                simulation.deliveries.len(),
                simulation.list_live_messages().count()
            ),
            (700, 0),
            "seed {seed}"
        );
    }
}

#[test]
fn unconfirmed_batch_logs_duplicate_warning_after_key_expiry() {
    let mut simulation = build_startup_plan_simulation();
    simulation.run_command(SchedulerEvent::SetPaused(true));
    submit_digest(&mut simulation, "app@example.com", 50);
    simulation.set_script("bird", |request| {
        if request.stage == SmtpStage::End {
            SimulatedResponse::Disconnect
        } else {
            SimulatedResponse::Accept
        }
    });
    simulation.run_command(SchedulerEvent::SetPaused(false));
    simulation.advance_time_by(BATCH_RULES.key_ttl + from_secs(600));
    assert!(simulation.log_events.iter().any(|log_event| matches!(
        log_event,
        LogEvent::PossibleDuplicates {
            message_count: 50,
            ..
        }
    )));
}

#[test]
fn failed_channel_falls_back_to_other_channel() {
    for failing_channel in [Channel::Single, Channel::Batch] {
        let mut simulation = build_startup_plan_simulation();
        simulation.set_script("bird", move |request| {
            if request.submission.channel == failing_channel {
                SimulatedResponse::Disconnect
            } else {
                SimulatedResponse::Accept
            }
        });
        simulation.submit_message(build_password_reset(0));
        submit_digest(&mut simulation, "news@example.org", 40);
        simulation.advance_time_by(from_secs(120));
        assert_eq!(simulation.deliveries.len(), 41, "{failing_channel:?}");
    }
}

#[test]
fn high_priority_messages_bypass_throttled_batch_channel() {
    let mut simulation = build_startup_plan_simulation();
    simulation.set_script("bird", |request| {
        match (request.stage, request.submission.channel) {
            (SmtpStage::End, Channel::Batch) => throttle_request(from_secs(600)),
            _ => SimulatedResponse::Accept,
        }
    });
    submit_digest(&mut simulation, "news@example.org", 500);
    simulation.advance_time_by(from_secs(60));
    let ids: Vec<_> = (0..8)
        .map(|index| {
            simulation.submit_message(crate::set_high_priority(build_password_reset(index)))
        })
        .collect();
    simulation.advance_time_by(from_secs(20));
    assert!(ids.iter().all(|&id| simulation.find_delivery(id).is_some()));
}

#[test]
fn batch_retains_idempotency_key_after_temporary_failure() {
    let mut simulation = build_startup_plan_simulation();
    let keys = std::rc::Rc::new(std::cell::RefCell::new(Vec::new()));
    let recorded_keys = keys.clone();
    simulation.set_script("bird", move |request| {
        recorded_keys.borrow_mut().extend(
            request
                .submission
                .batch_key
                .filter(|_| request.stage == SmtpStage::End),
        );
        match (
            request.stage,
            request.submission.channel,
            recorded_keys.borrow().len(),
        ) {
            (SmtpStage::End, Channel::Batch, 1) => fail_request(Some(from_secs(5))),
            _ => SimulatedResponse::Accept,
        }
    });
    simulation.run_command(SchedulerEvent::SetPaused(true));
    submit_digest(&mut simulation, "app@example.com", 50);
    simulation.run_command(SchedulerEvent::SetPaused(false));
    simulation.advance_time_by(from_secs(60));
    let requeued = simulation
        .mail_events
        .iter()
        .filter(|event| matches!(event.kind, MailEventKind::Requeued { .. }));
    assert_eq!(
        (
            keys.borrow()[0],
            requeued.count(),
            simulation.deliveries.len()
        ),
        (keys.borrow()[1], 50, 50)
    );
}
