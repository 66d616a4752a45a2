//! Tests which mail moves to a standby upstream.

use scheduler::*;

use crate::simulator::*;
use crate::{build_password_reset, build_simulation, submit_digest};

#[test]
fn message_that_standby_cannot_represent_waits_for_primary() {
    let mut simulation = build_simulation([
        build_upstream("primary", &[]),
        build_upstream("standby", &[]),
    ]);
    simulation.set_script(
        "primary",
        respond_at_stage(SmtpStage::Connect, SimulatedResponse::Disconnect),
    );
    let unsupported = SimulatedResponse::Finish(SubmissionResult::Unsupported("signed".into()));
    simulation.set_script("standby", respond_at_stage(SmtpStage::Data, unsupported));
    let id = simulation.submit_message(build_password_reset(0));
    simulation.advance_time_by(from_secs(600));
    assert_eq!(simulation.count_failed_messages(), 0);
    assert_eq!(simulation.get_provider("standby").attempt_times.len(), 1);
    simulation.set_script("primary", |_| SimulatedResponse::Accept);
    simulation.advance_time_by(from_secs(10));
    assert_eq!(
        &*simulation.find_delivery(id).unwrap().upstream.0,
        "primary"
    );
}

#[test]
fn low_lane_fails_over_after_failed_login_but_not_after_account_refusal() {
    for (stage, expected_count) in [
        (SmtpStage::Mail, 0),
        (SmtpStage::End, 0),
        (SmtpStage::Auth, 50),
    ] {
        let mut simulation = build_simulation([
            build_upstream("primary", &[]),
            build_upstream("standby", &[]),
        ]);
        simulation.config.senders = vec![("@example.org", parse_limits(&["1000/s"]), Lane::Low)];
        simulation.reload_config();
        simulation.set_script(
            "primary",
            respond_at_stage(stage, refuse_request(stage, RefusalClass::Account)),
        );
        submit_digest(&mut simulation, "news@example.org", 50);
        let urgent_id = simulation.submit_message(build_password_reset(0));
        simulation.advance_time_by(from_secs(3600));
        simulation.crash_and_restart();
        simulation.advance_time_by(from_secs(3600));
        assert!(simulation.find_delivery(urgent_id).is_some(), "{stage:?}");
        assert_eq!(simulation.deliveries.len() - 1, expected_count, "{stage:?}");
    }
}

#[test]
fn throttled_batch_spills_over() {
    let primary = UpstreamPolicy {
        spill_over: true,
        ..build_batch_upstream("primary", &[])
    };
    let mut simulation = build_simulation([primary, build_upstream("standby", &[])]);
    simulation.set_script(
        "primary",
        respond_if(
            SmtpStage::End,
            throttle_request(from_secs(3600)),
            |request| request.submission.batch_key.is_some(),
        ),
    );
    submit_digest(&mut simulation, "news@example.org", 300);
    simulation.advance_time_by(from_secs(10));
    assert_eq!(simulation.deliveries.len(), 300);
}
