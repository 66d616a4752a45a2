//! Tests that an unconfirmed submission is replayed unchanged, or not at all.

use scheduler::*;

use crate::simulator::*;
use crate::{build_simulation, submit_digest};

/// Sends a batch of 50 messages, which gets `response`. Returns their ids. The upstream then refuses
/// connections, and the first `expiring_count` messages expire after a minute.
fn send_unconfirmed_batch(
    response: SimulatedResponse,
    expiring_count: usize,
) -> (Simulation, Vec<MessageId>) {
    let mut simulation = build_simulation([build_batch_upstream("only", &["30/1m"])]);
    simulation.set_script("only", respond_at_stage(SmtpStage::End, response));
    simulation.run_command(SchedulerEvent::SetPaused(true));
    let submit_member = |index| {
        let mut message = build_message(
            "news@example.org",
            "Digest",
            &[&format!("reader{index}@example.net")],
        );
        message.expires_at = (index < expiring_count).then_some(START_TIME + from_secs(60));
        simulation.submit_message(message)
    };
    let ids = (0..50).map(submit_member).collect();
    simulation.run_command(SchedulerEvent::SetPaused(false));
    assert!(simulation.advance_time_until(from_secs(5), |simulation| {
        simulation.has_batch_at(BatchStep::Unconfirmed)
    }));
    simulation.set_script("only", |_| SimulatedResponse::Disconnect);
    (simulation, ids)
}

/// Ends the outage after it has lasted two minutes, and runs for ten more.
fn end_outage(simulation: &mut Simulation) {
    simulation.advance_time_by(from_secs(120));
    simulation.set_script("only", |_| SimulatedResponse::Accept);
    simulation.advance_time_by(from_secs(600));
}

#[test]
fn deletion_hold_or_expiry_of_member_duplicates_no_other() {
    for should_crash in [false, true] {
        for edit in [Some(MessageEdit::Delete), Some(MessageEdit::Hold), None] {
            let (mut simulation, ids) =
                send_unconfirmed_batch(SimulatedResponse::DropReply, usize::from(edit.is_none()));
            if let Some(edit) = edit {
                simulation.edit_message(edit, ids[0]);
            }
            if should_crash {
                simulation.crash_and_restart();
            }
            end_outage(&mut simulation);
            simulation.edit_message(MessageEdit::Release, ids[0]);
            simulation.advance_time_by(from_secs(60));
            assert_eq!(
                (
                    simulation.deliveries.len(),
                    simulation.spool.current.messages.len()
                ),
                (50, 0),
                "{edit:?}, should_crash: {should_crash}"
            );
        }
    }
}

#[test]
fn lane_change_of_members_duplicates_and_loses_none() {
    for should_crash in [false, true] {
        for moved_count in [1, 50] {
            let (mut simulation, ids) = send_unconfirmed_batch(SimulatedResponse::DropReply, 0);
            for &id in &ids[..moved_count] {
                simulation.edit_message(MessageEdit::SetLane(Lane::High), id);
            }
            simulation.advance_time_by(from_secs(1));
            if should_crash {
                simulation.crash_and_restart();
            }
            assert_eq!(simulation.spool.current.messages[&ids[0]].lane, Lane::High);
            end_outage(&mut simulation);
            assert_eq!(
                (
                    simulation.deliveries.len(),
                    simulation.spool.current.messages.len()
                ),
                (50, 0),
                "moved_count: {moved_count}, should_crash: {should_crash}"
            );
        }
    }
}

#[test]
fn batch_is_not_replayed_after_all_members_expired() {
    let (mut simulation, _) = send_unconfirmed_batch(fail_request(None), 50);
    end_outage(&mut simulation);
    assert_eq!(
        (
            simulation.deliveries.len(),
            simulation.count_failed_messages()
        ),
        (0, 50)
    );
}

#[test]
fn reload_that_disables_batches_duplicates_nothing() {
    let (mut simulation, _) = send_unconfirmed_batch(SimulatedResponse::DropReply, 0);
    simulation.config.upstreams[0].batch = None;
    simulation.reload_config();
    end_outage(&mut simulation);
    assert_eq!(
        (
            simulation.deliveries.len(),
            simulation.count_failed_messages(),
            simulation.bounces.len()
        ),
        (50, 50, 0)
    );
}

#[test]
fn replay_that_loses_recipient_is_not_sent_under_new_key() {
    let mut simulation = build_simulation([build_keyed_upstream("only", &[])]);
    simulation.set_script("only", |_| SimulatedResponse::DropReply);
    simulation.submit_message(build_message(
        "app@example.com",
        "Report",
        &["ann@example.net", "bob@example.net"],
    ));
    simulation.advance_time_until(from_secs(1), |simulation| !simulation.deliveries.is_empty());
    simulation.set_script(
        "only",
        respond_if(
            SmtpStage::Rcpt,
            refuse_request(SmtpStage::Rcpt, RefusalClass::Reject),
            |request| request.recipient == Some("bob@example.net"),
        ),
    );
    simulation.advance_time_by(from_secs(600));
    assert_eq!(
        (
            simulation.deliveries.len(),
            simulation.count_failed_messages()
        ),
        (1, 1)
    );
}

#[test]
fn replay_keeps_its_key_when_its_rejection_widens() {
    let mut simulation = build_simulation([
        build_keyed_upstream("only", &["1/s"]),
        build_upstream("standby", &[]),
    ]);
    simulation.set_script("only", |_| SimulatedResponse::DropReply);
    submit_digest(&mut simulation, "news@example.org", 20);
    simulation.advance_time_until(from_secs(1), |simulation| !simulation.deliveries.is_empty());
    simulation.set_script(
        "only",
        respond_at_stage(
            SmtpStage::Mail,
            refuse_request(SmtpStage::Mail, RefusalClass::Reject),
        ),
    );
    end_outage(&mut simulation);
    assert_eq!(
        (
            simulation.deliveries.len(),
            simulation.spool.current.messages.len()
        ),
        (20, 0)
    );
}
