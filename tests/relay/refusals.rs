//! How the daemon reports a refusal's scope. `scheduler/tests/` covers the retry policy itself.

use serde_json::json;

use crate::harness::*;

#[test]
fn refused_sender_raises_problem_and_does_not_delay_other_senders() {
    let provider = start_provider();
    provider.set_script(|stage, session| {
        if stage == MockStage::Dot && session.sender.as_deref() == Some("app@unverified.example") {
            MockAction::from_reply("554 5.0.0 Absender nicht freigegeben")
        } else {
            MockAction::Default
        }
    });
    let mut relay = TestRelay::start_daemon(
        ConfigBuilder::new(&provider).with_global_keys("alert_after = '1ms'"),
    );
    submit_messages_while_paused(&relay, || {
        for number in 0..40 {
            let message = TestMessage::from_number(number);
            relay.send_message(if number < 20 {
                message.with_sender("app@unverified.example")
            } else {
                message
            });
        }
    });

    wait_for_accepted_count(&provider, 20);
    assert_eq!(list_sorted_numbers(&provider), Vec::from_iter(20..40));
    wait_until("a problem names the sender", || {
        let check_output = relay.run_cli(&["status", "--check"]);
        check_output.exit_code == 1 && check_output.stdout.contains("from unverified.example")
    });
    relay.wait_for_status("/queued", 20);

    reset_script(&provider);
    assert!(relay.send_sighup());
    relay.wait_for_status("/queued", 0);
    assert_eq!(list_sorted_numbers(&provider), Vec::from_iter(0..40));
    assert_eq!(provider.count_accepted(), 40, "a bounce was sent");
    relay.wait_for_status("/problems", json!([]));
}

#[test]
fn messages_expire_while_they_wait_for_daily_limit() {
    let provider = start_provider();
    let relay = TestRelay::start_daemon(
        ConfigBuilder::new(&provider).with_upstream_keys("limits = ['10/24h']"),
    );
    let build_message = |number| {
        TestMessage::from_number(number)
            .with_header("Precedence: bulk")
            .with_header("X-Pacer-Expires: 2s")
    };
    let report = relay
        .build_load_generator()
        .send_messages(0..100, build_message);
    report.into_result().unwrap();

    wait_until("every unsent message has failed", || {
        relay.get_status()["failed"] == 100 - list_message_numbers(&provider).len()
    });
    assert!(provider.count_accepted() <= 10);
}
