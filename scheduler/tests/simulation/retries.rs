//! Tests when a message is retried, and when it expires or is given up.

use std::time::Duration;

use scheduler::*;

use crate::simulator::*;
use crate::{build_password_reset, build_simulation, set_high_priority, submit_digest};

#[test]
fn throttle_without_delay_doubles_backoff_for_urgent_mail_too() {
    let mut simulation = build_simulation([build_upstream("only", &["10/s"])]);
    simulation.set_script(
        "only",
        respond_at_stage(
            SmtpStage::End,
            refuse_request(SmtpStage::End, RefusalClass::Throttle),
        ),
    );
    for index in 0..60 {
        simulation.submit_message(set_high_priority(build_password_reset(index)));
        simulation.advance_time_by(from_secs(60));
    }
    // Nine doublings reach the maximum of five minutes, less up to 20% of jitter.
    let attempt_count = simulation.get_provider("only").attempt_times.len();
    assert!(attempt_count <= 9 + 15, "{attempt_count} attempts");
    simulation.set_script("only", |_| SimulatedResponse::Accept);
    simulation.advance_time_by(from_secs(320));
    assert_eq!(simulation.deliveries.len(), 60);
}

#[test]
fn repeat_without_idempotency_key_uses_message_backoff() {
    let mut simulation = build_simulation([build_upstream("only", &[])]);
    simulation.set_script("only", |_| SimulatedResponse::DropReply);
    simulation.submit_message(set_high_priority(build_password_reset(0)));
    simulation.advance_time_by(from_secs(300));
    assert!(simulation.deliveries.len() >= 3);
    for (index, [previous, next]) in simulation.deliveries.array_windows().enumerate() {
        assert!(next.delivered_at - previous.delivered_at >= from_secs(24 << index));
    }
}

#[test]
fn message_that_waits_for_daily_limit_expires_on_time() {
    let mut simulation = build_simulation([build_upstream("only", &["10/24h"])]);
    simulation.config.max_age = Lane::ALL.map(|lane| (lane, from_secs(600))).into();
    simulation.reload_config();
    submit_digest(&mut simulation, "news@example.org", 50);
    simulation.advance_time_by(from_secs(599));
    assert_eq!(simulation.count_failed_messages(), 0);
    simulation.advance_time_by(from_secs(4));
    assert_eq!(
        simulation.count_failed_messages() + simulation.deliveries.len(),
        50
    );
    assert_eq!(simulation.build_overview().drain_time, Some(Duration::ZERO));
}

#[test]
fn flushes_do_not_shorten_give_up_after() {
    let mut simulation = build_simulation([build_upstream("only", &[])]);
    let refusal = Refusal {
        is_specific: true,
        ..build_refusal(SmtpStage::Rcpt, RefusalClass::Defer, None)
    };
    simulation.set_script(
        "only",
        respond_at_stage(SmtpStage::Rcpt, SimulatedResponse::Refuse(refusal)),
    );
    let id = simulation.submit_message(build_password_reset(0));
    for _ in 0..500 {
        simulation.advance_time_by(from_secs(1));
        simulation.edit_message(MessageEdit::FlushDeferred, id);
    }
    simulation.advance_time_to(START_TIME + simulation.config.retry.give_up_after);
    assert_eq!(simulation.count_failed_messages(), 0);
    simulation.advance_time_by(from_secs(1801));
    assert_eq!(simulation.count_failed_messages(), 1);
}

#[test]
fn urgent_message_is_sent_once_soon_after_stall_ends() {
    for stall_secs in [15, 100, 400, 1000] {
        let mut simulation = build_simulation([build_upstream("only", &[])]);
        simulation.set_script(
            "only",
            respond_at_stage(SmtpStage::Mail, SimulatedResponse::Stall),
        );
        simulation.submit_message(set_high_priority(build_password_reset(0)));
        simulation.advance_time_by(from_secs(stall_secs));
        simulation.set_script("only", |_| SimulatedResponse::Accept);
        simulation.advance_time_by(STALL_TIMEOUT + from_secs(3));
        assert_eq!(simulation.deliveries.len(), 1, "stall of {stall_secs} s");
        simulation.advance_time_by(from_secs(1000));
        assert_eq!(simulation.deliveries.len(), 1, "stall of {stall_secs} s");
    }
}

#[test]
fn message_deleted_in_flight_has_no_later_event() {
    let mut simulation = build_simulation([build_upstream("only", &[])]);
    simulation.set_script(
        "only",
        respond_at_stage(SmtpStage::End, SimulatedResponse::Stall),
    );
    let id = simulation.submit_message(build_password_reset(0));
    simulation.advance_time_by(from_secs(1));
    simulation.edit_message(MessageEdit::Delete, id);
    simulation.advance_time_by(from_secs(1000));
    let last_event = &simulation.mail_events.last().unwrap().kind;
    assert!(
        matches!(
            last_event,
            MailEventKind::Edited {
                edit: MessageEdit::Delete,
                ..
            }
        ),
        "{last_event:?}"
    );
    assert!(simulation.spool.current.messages.is_empty());
}

#[test]
fn max_age_of_new_lane_is_measured_from_lane_change() {
    let mut simulation = build_simulation([build_upstream("only", &[])]);
    simulation.config.max_age.insert(Lane::High, from_secs(60));
    simulation.reload_config();
    simulation.run_command(SchedulerEvent::SetPaused(true));
    let id = simulation.submit_message(build_message(
        "app@example.com",
        "Reset",
        &["ann@example.net"],
    ));
    let has_expired = |simulation: &Simulation| {
        simulation.spool.current.messages[&id]
            .has_expired(&simulation.config.max_age, simulation.now)
    };
    simulation.advance_time_by(from_secs(600));
    simulation.edit_message(MessageEdit::SetLane(Lane::High), id);
    simulation.advance_time_by(from_secs(59));
    assert!(!has_expired(&simulation));

    // A redundant edit does not extend the deadline, and no edit reverts an expiry.
    simulation.edit_message(MessageEdit::SetLane(Lane::High), id);
    simulation.advance_time_by(from_secs(2));
    assert!(has_expired(&simulation));
    simulation.edit_message(MessageEdit::SetLane(Lane::Normal), id);
    assert!(has_expired(&simulation));
}
