//! The spool directory is removed, moved or replaced while the relay is running.

use super::*;

/// Submits ten messages numbered from `first_number` and returns the numbers acknowledged with 250.
/// Asserts that every rejection is a 4xx reply.
fn submit_ten_messages(relay: &TestRelay, first_number: usize) -> Vec<usize> {
    let is_acknowledged = |number: &usize| match relay
        .build_load_generator()
        .send_message(TestMessage::from_number(*number))
    {
        Ok(()) => true,
        Err(error) => {
            assert!(error.to_string().starts_with('4'), "{error}");
            false
        }
    };
    (first_number..first_number + 10)
        .filter(is_acknowledged)
        .collect()
}

#[test]
fn spool_replacement_loses_no_subsequently_acknowledged_message() {
    let fault_scripts = [
        "rm -r spool",
        "mv spool elsewhere",
        "rm -r spool && mv copy spool",
        "rm -r spool/* && mv copy/* spool",
        "rm spool/journal-v2/*",
        "mv copy/journal-v2/* spool/journal-v2",
        "cp copy/journal-v2/* spool/journal-v2",
    ];
    for (fault_script, is_clean_shutdown) in fault_scripts
        .iter()
        .flat_map(|fault_script| [(fault_script, true), (fault_script, false)])
    {
        let provider = start_provider();
        set_stage_action(
            &provider,
            MockStage::Greeting,
            MockAction::from_reply("421 4.3.2 Down"),
        );
        let mut relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
        relay.send_messages(0..3);
        copy_directory(&relay.resolve_path("spool"), &relay.resolve_path("copy"));
        relay.send_messages(3..6);
        let mut shell = Command::new("sh");
        run_command(
            shell
                .args(["-c", fault_script])
                .current_dir(relay.resolve_path("")),
            "",
        )
        .expect_success();

        let acknowledged = submit_ten_messages(&relay, 10);
        if is_clean_shutdown {
            relay.stop_daemon();
        } else {
            relay.kill_daemon();
        }
        reset_script(&provider);
        relay.run_cli(&["drain", "--timeout", "1m"]);
        let delivered_numbers = list_message_numbers(&provider);
        assert!(
            acknowledged
                .iter()
                .all(|number| delivered_numbers.contains(number)),
            "{fault_script}: {acknowledged:?}, {delivered_numbers:?}"
        );
    }
}

#[test]
fn moved_spool_continues_delivery_and_logs_rejection_reason() {
    let provider = start_provider();
    set_stage_action(&provider, MockStage::Greeting, MockAction::Hold);
    let relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
    relay.send_messages(0..10);
    fs::rename(relay.resolve_path("spool"), relay.resolve_path("elsewhere")).unwrap();
    assert_eq!(submit_ten_messages(&relay, 10), Vec::<usize>::new());
    relay.wait_for_log_text("was moved, removed or replaced");
    provider.release_connections();
    wait_for_accepted_count(&provider, 10);

    fs::rename(relay.resolve_path("elsewhere"), relay.resolve_path("spool")).unwrap();
    relay.send_messages([20]);
    relay.wait_for_status("/queued", 0);
    assert_eq!(
        list_sorted_numbers(&provider),
        Vec::from_iter((0..10).chain([20]))
    );
}
