//! Tests the circuit breaker and failover: outages, stalls, and upstreams that refuse every
//! message.

use std::time::Duration;

use scheduler::*;

use crate::build_simulation;
use crate::simulator::*;
use crate::{build_password_reset, set_high_priority, submit_digest};

fn build_simulation_with_standby() -> Simulation {
    build_simulation([
        build_upstream("primary", &["20/s"]),
        build_upstream("standby", &[]),
    ])
}

fn get_fault_kind(simulation: &mut Simulation) -> Option<UpstreamFaultKind> {
    simulation.build_forecast().build_overview().upstreams[0].channels[0]
        .fault
        .as_ref()
        .map(|fault| fault.kind)
}

#[test]
fn failover_starts_on_time_for_every_fault_kind() {
    let retry_later = SimulatedResponse::Refuse(build_refusal(
        SmtpStage::Connect,
        RefusalClass::Temporary,
        Some(from_secs(10)),
    ));
    for (stage, response) in [
        (SmtpStage::Connect, SimulatedResponse::Stall),
        (SmtpStage::Rcpt, SimulatedResponse::Stall),
        (SmtpStage::End, SimulatedResponse::Stall),
        (SmtpStage::Connect, retry_later),
        (
            SmtpStage::Rcpt,
            refuse_request(SmtpStage::Rcpt, RefusalClass::Defer),
        ),
        (
            SmtpStage::Rcpt,
            SimulatedResponse::Refuse(Refusal {
                is_specific: true,
                ..build_refusal(SmtpStage::Rcpt, RefusalClass::Defer, None)
            }),
        ),
        (
            SmtpStage::End,
            refuse_request(SmtpStage::End, RefusalClass::Temporary),
        ),
        (
            SmtpStage::End,
            refuse_request(SmtpStage::End, RefusalClass::Reject),
        ),
        (SmtpStage::End, SimulatedResponse::Disconnect),
    ] {
        let mut simulation = build_simulation_with_standby();
        simulation.set_script("primary", respond_at_stage(stage, response));
        submit_digest(&mut simulation, "app@example.com", 100);
        simulation.advance_time_by(from_secs(29));
        assert!(
            simulation.deliveries.is_empty() && get_fault_kind(&mut simulation).is_some(),
            "{stage:?}"
        );
        assert_eq!(
            simulation.build_forecast().build_overview().drain_time,
            None
        );
        simulation.advance_time_by(from_secs(3));
        assert!(
            simulation.deliveries.len() >= 80,
            "{} after {stage:?}",
            simulation.deliveries.len()
        );
        assert_eq!(
            simulation.build_forecast().build_overview().upstreams[0].active_standbys,
            [UpstreamId("standby".into())]
        );
    }
}

#[test]
fn throttle_does_not_trigger_failover() {
    let mut simulation = build_simulation_with_standby();
    simulation.set_script(
        "primary",
        respond_at_stage(SmtpStage::End, throttle_request(from_secs(20))),
    );
    submit_digest(&mut simulation, "app@example.com", 10);
    simulation.advance_time_by(from_secs(600));
    assert!(simulation.deliveries.is_empty() && simulation.count_failed_messages() == 0);
    assert_eq!(
        get_fault_kind(&mut simulation),
        Some(UpstreamFaultKind::Throttled)
    );
}

#[test]
fn stalled_probe_does_not_block_urgent_message() {
    let mut simulation = build_simulation([build_upstream("only", &[])]);
    let mut responses = vec![SimulatedResponse::Stall, throttle_request(from_secs(1))];
    simulation.set_script("only", move |request| {
        responses
            .pop_if(|_| request.stage == SmtpStage::End)
            .unwrap_or(SimulatedResponse::Accept)
    });
    simulation.submit_message(build_password_reset(0));
    simulation.advance_time_by(from_secs(2));
    let urgent_id = simulation.submit_message(set_high_priority(build_password_reset(1)));
    simulation.advance_time_by(from_secs(11));
    assert!(simulation.find_delivery(urgent_id).is_some());
}

#[test]
fn urgent_messages_use_standby_until_primary_recovers() {
    let mut simulation = build_simulation_with_standby();
    simulation.set_script(
        "primary",
        respond_at_stage(SmtpStage::Connect, SimulatedResponse::Disconnect),
    );
    simulation.submit_message(build_password_reset(0));
    simulation.advance_time_by(from_secs(31));
    simulation.set_script(
        "primary",
        respond_at_stage(SmtpStage::End, SimulatedResponse::Disconnect),
    );
    for index in 1..50 {
        let id = simulation.submit_message(set_high_priority(build_password_reset(index)));
        simulation.advance_time_by(from_secs(1));
        assert_eq!(
            &*simulation.find_delivery(id).unwrap().upstream.0,
            "standby"
        );
    }
    simulation.set_script("primary", |_| SimulatedResponse::Accept);
    simulation.advance_time_by(from_secs(120));
    let id = simulation.submit_message(set_high_priority(build_password_reset(50)));
    simulation.advance_time_by(from_secs(1));
    assert_eq!(
        &*simulation.find_delivery(id).unwrap().upstream.0,
        "primary"
    );
}

#[test]
fn uncommitted_messages_fail_over_after_crash() {
    let mut simulation = build_simulation_with_standby();
    simulation.set_script(
        "primary",
        respond_at_stage(SmtpStage::Rcpt, SimulatedResponse::Stall),
    );
    submit_digest(&mut simulation, "app@example.com", 4);
    simulation.advance_time_by(from_secs(1));
    simulation.crash_and_restart();
    simulation.advance_time_by(from_secs(45));
    assert_eq!(simulation.deliveries.len(), 4);
}

#[test]
fn unconfirmed_urgent_message_is_retried_before_bulk() {
    let mut simulation = build_simulation([
        build_keyed_upstream("primary", &["1/s"]),
        build_upstream("standby", &[]),
    ]);
    simulation.set_script(
        "primary",
        respond_at_stage(SmtpStage::End, SimulatedResponse::Disconnect),
    );
    submit_digest(&mut simulation, "app@example.com", 20);
    simulation.advance_time_by(from_secs(1));
    let urgent_id = simulation.submit_message(set_high_priority(build_password_reset(0)));
    simulation.advance_time_by(from_secs(20));
    assert!(
        simulation.spool.current.messages[&urgent_id]
            .delivery_state
            .unconfirmed_submission
            .is_some()
    );
    simulation.set_script("primary", |_| SimulatedResponse::Accept);
    simulation.reload_config();
    simulation.advance_time_by(from_secs(60));
    assert!(
        simulation.deliveries[..2]
            .iter()
            .any(|delivery| delivery.message.id == urgent_id)
    );
}

#[test]
fn circuit_breaker_distinguishes_account_rejection_from_message_rejection() {
    let mut simulation = build_simulation([build_upstream("only", &[])]);
    simulation.set_script(
        "only",
        respond_at_stage(
            SmtpStage::End,
            refuse_request(SmtpStage::End, RefusalClass::Reject),
        ),
    );
    submit_digest(&mut simulation, "app@example.com", 200);
    simulation.advance_time_by(Duration::from_hours(2));
    assert_eq!(
        (
            simulation.count_failed_messages(),
            get_fault_kind(&mut simulation)
        ),
        (0, Some(UpstreamFaultKind::Refused))
    );

    // The provider changes to rejecting only the first eight messages.
    simulation.set_script("only", |request| {
        let is_rejected =
            request.stage == SmtpStage::End && request.submission.parts[0].message.id.index < 8;
        if is_rejected {
            refuse_request(SmtpStage::End, RefusalClass::Reject)
        } else {
            SimulatedResponse::Accept
        }
    });
    simulation.reload_config();
    simulation.advance_time_by(from_secs(600));
    assert_eq!(
        (
            simulation.count_failed_messages(),
            simulation.deliveries.len(),
            get_fault_kind(&mut simulation)
        ),
        (8, 192, None)
    );
}

#[test]
fn recipient_specific_rejections_do_not_open_circuit() {
    let mut simulation = build_simulation([build_upstream("only", &[])]);
    simulation.set_script(
        "only",
        respond_at_stage(
            SmtpStage::Rcpt,
            SimulatedResponse::Refuse(Refusal {
                is_specific: true,
                ..build_refusal(SmtpStage::Rcpt, RefusalClass::Reject, None)
            }),
        ),
    );
    submit_digest(&mut simulation, "app@example.com", 50);
    simulation.advance_time_by(from_secs(5));
    assert_eq!(
        (
            simulation.count_failed_messages(),
            get_fault_kind(&mut simulation)
        ),
        (50, None)
    );
}

#[test]
fn circuit_closes_with_empty_queue() {
    let mut simulation = build_simulation([build_upstream("only", &[])]);
    simulation.set_script(
        "only",
        respond_at_stage(SmtpStage::Connect, SimulatedResponse::Disconnect),
    );
    let id = simulation.submit_message(build_password_reset(0));
    simulation.advance_time_by(from_secs(5));
    simulation.edit_message(MessageEdit::Delete, id);
    simulation.advance_time_by(from_secs(60));
    assert_eq!(
        get_fault_kind(&mut simulation),
        Some(UpstreamFaultKind::Unreachable)
    );
    simulation.set_script("only", |_| SimulatedResponse::Accept);
    simulation.advance_time_by(from_secs(300));
    assert_eq!(get_fault_kind(&mut simulation), None);
}

#[test]
fn urgent_message_is_sent_within_three_slots_after_outage() {
    let mut simulation = build_simulation([build_upstream("only", &["60/1m"])]);
    simulation.set_script(
        "only",
        respond_at_stage(SmtpStage::Connect, SimulatedResponse::Disconnect),
    );
    submit_digest(&mut simulation, "news@example.org", 500);
    simulation.advance_time_by(from_secs(3000));
    assert!(
        simulation.get_provider("only").attempt_times.len() < 30,
        "probes must back off when only a backlog is queued"
    );
    let id = simulation.submit_message(build_password_reset(0));
    simulation.advance_time_by(from_secs(601));
    simulation.set_script("only", |_| SimulatedResponse::Accept);
    simulation.advance_time_by(from_secs(3));
    assert!(simulation.find_delivery(id).is_some());
}

#[test]
fn reload_retries_immediately_and_only_operator_clears_retry_delay() {
    let mut simulation = build_simulation([build_upstream("only", &[])]);
    simulation.set_script(
        "only",
        respond_at_stage(
            SmtpStage::Rcpt,
            refuse_request(SmtpStage::Rcpt, RefusalClass::Account),
        ),
    );
    simulation.submit_message(build_password_reset(0));
    simulation.advance_time_by(from_secs(1000));
    simulation.set_script(
        "only",
        respond_at_stage(SmtpStage::End, throttle_request(Duration::from_hours(17))),
    );
    simulation.reload_config();
    simulation.advance_time_by(from_secs(1));
    assert_eq!(
        get_fault_kind(&mut simulation),
        Some(UpstreamFaultKind::Throttled)
    );
    simulation.set_script("only", |_| SimulatedResponse::Accept);
    simulation.crash_and_restart();
    simulation.run_command(SchedulerEvent::FlushDeferred);
    simulation.advance_time_by(from_secs(3600));
    assert!(simulation.deliveries.is_empty());
    simulation.run_command(SchedulerEvent::ClearRetryAfter);
    simulation.advance_time_by(from_secs(1));
    assert_eq!(simulation.deliveries.len(), 1);
}

#[test]
fn repeatedly_refused_messages_fail_without_exhausting_daily_quota() {
    let mut simulation = build_simulation([build_upstream("only", &["20/24h"])]);
    simulation.set_script("only", |request| {
        let is_old_sender = request.stage == SmtpStage::End
            && request.submission.parts[0]
                .message
                .sender
                .starts_with("old@");
        if is_old_sender {
            refuse_request(SmtpStage::End, RefusalClass::Account)
        } else {
            SimulatedResponse::Accept
        }
    });
    for index in 0..3 {
        simulation.submit_message(build_message(
            "old@example.com",
            "Report",
            &[&format!("boss{index}@example.net")],
        ));
    }
    for hour in 0..24 * 8 {
        let id = (hour % 24 == 1)
            .then(|| simulation.submit_message(set_high_priority(build_password_reset(hour))));
        simulation.advance_time_by(from_secs(5));
        assert!(
            id.is_none_or(|id| simulation.find_delivery(id).is_some()),
            "hour {hour}"
        );
        simulation.advance_time_by(from_secs(3595));
    }
    assert_eq!(simulation.count_failed_messages(), 3);
}

#[test]
fn rejected_null_sender_bounce_is_retried_once_with_sender() {
    let mut simulation = build_simulation([build_upstream("only", &[])]);
    simulation.set_script(
        "only",
        respond_at_stage(
            SmtpStage::End,
            refuse_request(SmtpStage::End, RefusalClass::Reject),
        ),
    );
    let id =
        simulation.submit_message(build_message("", "Undeliverable", &["someone@example.net"]));
    simulation.advance_time_by(from_secs(60));
    assert!(
        simulation.spool.current.messages[&id]
            .delivery_state
            .needs_fallback_sender
    );
    assert_eq!(
        (
            simulation.count_failed_messages(),
            simulation.get_provider("only").attempt_times.len()
        ),
        (1, 2)
    );
}

#[test]
fn full_mailbox_does_not_open_circuit() {
    let mut simulation = build_simulation_with_standby();
    simulation.set_script(
        "primary",
        respond_at_stage(
            SmtpStage::Rcpt,
            SimulatedResponse::Refuse(Refusal {
                is_specific: true,
                ..build_refusal(SmtpStage::Rcpt, RefusalClass::Defer, None)
            }),
        ),
    );
    (0..50).for_each(|_| _ = simulation.submit_message(build_password_reset(0)));
    simulation.advance_time_by(from_secs(3600));
    assert!(simulation.deliveries.is_empty() && get_fault_kind(&mut simulation).is_none());
}

#[test]
fn urgent_probe_message_retains_reserve_access_after_outage() {
    let mut simulation = build_simulation([build_upstream("only", &["60/1m", "100/24h"])]);
    submit_digest(&mut simulation, "news@example.org", 200);
    simulation.advance_time_by(from_secs(600));
    simulation.set_script(
        "only",
        respond_at_stage(SmtpStage::Rcpt, SimulatedResponse::Disconnect),
    );
    let id = simulation.submit_message(set_high_priority(build_password_reset(0)));
    simulation.advance_time_by(from_secs(600));
    simulation.set_script("only", |_| SimulatedResponse::Accept);
    simulation.advance_time_by(from_secs(3));
    assert!(simulation.find_delivery(id).is_some());
}

#[test]
fn message_deferred_after_data_does_not_exhaust_daily_quota() {
    let mut simulation = build_simulation([build_upstream("only", &["100/24h"])]);
    simulation.set_script(
        "only",
        respond_at_stage(
            SmtpStage::End,
            refuse_request(SmtpStage::End, RefusalClass::Temporary),
        ),
    );
    simulation.submit_message(build_password_reset(0));
    simulation.advance_time_by(Duration::from_hours(23));
    let (_, remaining) =
        simulation.build_forecast().build_overview().upstreams[0].remaining_quota[0];
    assert!(remaining >= 80, "{remaining}");
}

#[test]
fn reported_quota_is_polled_while_messages_are_queued() {
    let mut upstream = build_upstream("only", &["1/24h"]);
    upstream.single.probe_reports_quota = true;
    let mut simulation = build_simulation([upstream]);
    submit_digest(&mut simulation, "app@example.com", 2);
    simulation.advance_time_by(from_secs(3500));
    assert_eq!(simulation.get_provider("only").attempt_times.len(), 1 + 6);
}
