//! Tests how far a refusal reaches: a recipient, a message, a sender or the upstream.

use scheduler::*;

use crate::simulator::*;
use crate::{build_password_reset, build_simulation, count_deliveries_from, submit_digest};

#[test]
fn recipient_reply_with_duration_delays_no_other_mail() {
    for class in [RefusalClass::Reject, RefusalClass::Defer] {
        let mut simulation = build_simulation([build_upstream("only", &["10/s"])]);
        let refusal = build_refusal(SmtpStage::Rcpt, class, Some(from_secs(1800)));
        simulation.set_script(
            "only",
            respond_if(
                SmtpStage::Rcpt,
                SimulatedResponse::Refuse(refusal),
                |request| request.recipient == Some("user0@example.net"),
            ),
        );
        let refused_id = simulation.submit_message(build_password_reset(0));
        simulation.advance_time_by(from_secs(1));
        submit_digest(&mut simulation, "app@example.com", 20);
        simulation.advance_time_by(from_secs(3));
        assert_eq!(simulation.deliveries.len(), 20);
        simulation.set_script("only", |_| SimulatedResponse::Accept);
        simulation.advance_time_by(from_secs(1790));
        assert!(simulation.find_delivery(refused_id).is_none());
        simulation.advance_time_by(from_secs(10));
        assert_eq!(
            simulation.find_delivery(refused_id).is_some(),
            class == RefusalClass::Defer
        );
    }
}

#[test]
fn unverified_domain_is_held_alone_and_reported() {
    for class in [RefusalClass::Reject, RefusalClass::Account] {
        let mut simulation = build_simulation([build_upstream("only", &["10/s"])]);
        simulation.set_script(
            "only",
            respond_if(
                SmtpStage::End,
                refuse_request(SmtpStage::End, class),
                |request| {
                    request.has_message(|message| message.sender.ends_with("@unverified.example"))
                },
            ),
        );
        submit_digest(&mut simulation, "news@unverified.example", 200);
        submit_digest(&mut simulation, "news@example.org", 200);
        simulation.advance_time_by(from_secs(25));
        assert_eq!(
            count_deliveries_from(&simulation, "@example.org"),
            200,
            "{class:?}"
        );
        simulation.advance_time_by(from_secs(3600));
        let upstream = simulation.build_overview().upstreams.remove(0);
        let senders: Vec<_> = upstream
            .sender_faults
            .iter()
            .map(|(sender, _)| sender.to_string())
            .collect();
        assert_eq!(senders, ["unverified.example"], "{class:?}");
        assert_eq!(
            (simulation.count_failed_messages(), simulation.bounces.len()),
            (0, 0)
        );
        simulation.set_script("only", |_| SimulatedResponse::Accept);
        simulation.advance_time_by(from_secs(400));
        assert_eq!(simulation.deliveries.len(), 400, "{class:?}");
        assert_eq!(
            simulation.build_overview().upstreams[0].sender_faults,
            [] as [(scheduler::SenderScope, scheduler::UpstreamFault); 0]
        );
    }
}

#[test]
fn account_fault_in_unknown_words_fails_and_bounces_nothing() {
    let mut simulation = build_simulation([build_upstream("only", &["30/1m"])]);
    for round in 1..=2 {
        let refusal = Refusal {
            text: "554 Konto gesperrt".into(),
            ..build_refusal(SmtpStage::End, RefusalClass::Reject, None)
        };
        simulation.set_script(
            "only",
            respond_at_stage(SmtpStage::End, SimulatedResponse::Refuse(refusal)),
        );
        submit_digest(&mut simulation, "news@example.org", 20);
        simulation.advance_time_by(from_secs(3600));
        assert_eq!(
            (simulation.count_failed_messages(), simulation.bounces.len()),
            (0, 0)
        );
        simulation.set_script("only", |_| SimulatedResponse::Accept);
        simulation.advance_time_by(from_secs(1900));
        assert_eq!(simulation.deliveries.len(), 20 * round);
    }
}

#[test]
fn member_that_always_draws_server_error_does_not_strand_its_batch() {
    let mut simulation =
        build_simulation([build_batch_upstream("only", &["10/s", "10 batches/1m"])]);
    simulation.set_script(
        "only",
        respond_if(SmtpStage::End, fail_request(None), |request| {
            request.has_message(|message| message.id.index == 50)
        }),
    );
    submit_digest(&mut simulation, "news@example.org", 300);
    simulation.advance_time_by(from_secs(60));
    assert_eq!(
        (
            simulation.deliveries.len(),
            simulation.count_failed_messages()
        ),
        (299, 0)
    );
    assert!(
        simulation
            .log_events
            .iter()
            .any(|event| matches!(event, LogEvent::PossibleDuplicates { .. }))
    );
}

#[test]
fn batches_with_refused_members_are_no_slower_than_single_submissions() {
    for is_member_named in [false, true] {
        let mut simulation =
            build_simulation([build_batch_upstream("only", &["120/1m", "10 batches/1m"])]);
        simulation.set_script("only", move |request| {
            let mut ids = request.submission.parts.iter().map(|part| part.message.id);
            match ids
                .find(|id| id.index % 20 == 19)
                .filter(|_| request.stage == SmtpStage::End)
            {
                None => SimulatedResponse::Accept,
                Some(id) if is_member_named && request.submission.batch_key.is_some() => {
                    SimulatedResponse::Finish(SubmissionResult::Unbatchable(vec![id]))
                }
                Some(_) => SimulatedResponse::Refuse(Refusal {
                    is_specific: true,
                    ..build_refusal(SmtpStage::End, RefusalClass::Reject, None)
                }),
            }
        });
        submit_digest(&mut simulation, "news@example.org", 600);
        // Single submissions alone take 300 seconds.
        simulation.advance_time_by(from_secs(300));
        assert_eq!(
            (
                simulation.deliveries.len(),
                simulation.count_failed_messages()
            ),
            (570, 30),
            "is_member_named: {is_member_named}"
        );
    }
}
