//! The `queue` subcommands.

use serde_json::json;

use super::*;

fn run_queue_command(relay: &TestRelay, arguments: &[&str]) -> CommandOutput {
    relay.run_cli(&[&["queue"], arguments].concat())
}

/// Returns the sorted values of `field` for the messages that `queue list` selects with `filter`.
fn list_field_values(relay: &TestRelay, field: &str, filter: &[&str]) -> Vec<String> {
    let lines = run_queue_command(relay, &[&["list", "--json"], filter].concat()).expect_success();
    let parse_field = |line| {
        serde_json::from_str::<Value>(line).unwrap()[field]
            .as_str()
            .unwrap()
            .to_owned()
    };
    let mut values: Vec<_> = lines.lines().map(parse_field).collect();
    values.sort();
    values
}

#[test]
fn queue_filters_match_same_messages_with_or_without_daemon() {
    let mut relay = TestRelay::start_paused_daemon(ConfigBuilder::new(&start_provider()));
    relay.send_messages(0..3);
    relay.send_message(
        TestMessage::from_number(3)
            .with_sender("Billing@example.com")
            .with_high_priority(),
    );
    let id = list_field_values(&relay, "id", &["--subject", "Message 1"]).remove(0);
    assert_eq!(
        run_queue_command(&relay, &["hold", &id]).expect_success(),
        "1 message held.\n"
    );
    let assert_filters = |relay: &TestRelay| {
        for (filter, numbers) in [
            (&[&*id][..], &[1][..]),
            (&["--held"], &[1]),
            (&["--queued", "--from", "app@*"], &[0, 2]),
            (&["--from", "billing@EXAMPLE.com"], &[3]),
            (&["--to", "user2@*"], &[2]),
            (&["--lane", "high"], &[3]),
            (&["--older-than", "1ms"], &[0, 1, 2, 3]),
            (&["--older-than", "1h"], &[]),
            (&["--failed"], &[]),
            (&["--deferred"], &[]),
        ] {
            let expected_subjects =
                Vec::from_iter(numbers.iter().map(|number| format!("Message {number}")));
            assert_eq!(
                list_field_values(relay, "subject", filter),
                expected_subjects,
                "{filter:?}"
            );
        }
    };
    assert_filters(&relay);
    relay.stop_daemon();
    assert_filters(&relay);
}

#[test]
fn queue_shows_failure_reply_and_retries_only_failed_recipients() {
    let provider = start_provider();
    reject_recipients(&provider, &[("gone@example.net", UNKNOWN_USER_REPLY)]);
    let relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
    relay.send_message(
        TestMessage::from_number(0).with_recipients(["here@example.net", "gone@example.net"]),
    );
    relay.wait_for_status("/failed", 1);
    let line = run_queue_command(&relay, &["list", "--failed"]).expect_success();
    assert!(
        line.ends_with("app@example.com > gone@example.net +1  Message 0\n"),
        "{line}"
    );
    let stdout = run_queue_command(&relay, &["show", "--failed"]).expect_success();
    assert!(
        stdout.contains("here@example.net (delivered): 250 "),
        "{stdout}"
    );
    assert!(
        stdout.contains("gone@example.net (failed): 550 5.1.1 No such user"),
        "{stdout}"
    );
    assert!(
        run_queue_command(&relay, &["hold", &line[..19]])
            .expect_success()
            .contains("Only queued mail")
    );

    reset_script(&provider);
    assert_eq!(
        run_queue_command(&relay, &["retry", "--failed", "--json"]).expect_success(),
        "{\"retried\":1}\n"
    );
    relay.run_cli(&["drain"]).expect_success();
    let copies = provider
        .get_messages()
        .into_iter()
        .filter(|mail| mail.parse_number() == Some(0));
    assert_eq!(
        Vec::from_iter(copies.map(|mail| mail.recipients)),
        [["here@example.net"], ["gone@example.net"]]
    );
}

#[test]
fn queue_top_prints_shell_safe_filter_for_delete() {
    let relay = TestRelay::start_paused_daemon(ConfigBuilder::new(&start_provider()));
    relay.send_messages(0..2);
    let build_alarm_message = |number| {
        TestMessage::from_number(number)
            .with_header(&format!("Subject: It's $HOME: {number}% full"))
    };
    relay
        .build_load_generator()
        .send_messages(2..302, build_alarm_message)
        .into_result()
        .unwrap();
    let top_json: Value = serde_json::from_str(
        &run_queue_command(&relay, &["top", "-n", "1", "--json"]).expect_success(),
    )
    .unwrap();
    assert_eq!(
        top_json["from"],
        json!([{"text": "app@example.com", "messages": 302}])
    );

    let top_output = run_queue_command(&relay, &["top", "-n", "1"]).expect_success();
    let filter = top_output
        .lines()
        .last()
        .unwrap()
        .trim()
        .strip_prefix("300")
        .unwrap();
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("\"$0\" queue delete --yes {filter}"), BINARY]);
    assert_eq!(
        run_command(shell.env("SMTP_PACER_CONFIG", relay.get_config_path()), "").expect_success(),
        "300 messages deleted.\n"
    );
    assert_eq!(
        list_field_values(&relay, "subject", &[]),
        ["Message 0", "Message 1"]
    );
}

#[test]
fn noninteractive_delete_requires_id_or_yes_flag() {
    let relay = TestRelay::start_paused_daemon(ConfigBuilder::new(&start_provider()));
    relay.send_messages(0..3);
    assert_eq!(
        run_queue_command(&relay, &["delete", "--yes"]).exit_code,
        64
    );
    let unconfirmed_output = relay.run_cli_with_input(&["queue", "delete", "--all"], "y\n");
    assert!(
        unconfirmed_output.exit_code == 64
            && unconfirmed_output.stderr.contains("3 messages; add --yes"),
        "{unconfirmed_output:?}"
    );

    let ids = list_field_values(&relay, "id", &[]);
    run_queue_command(&relay, &["delete", &ids[0]]).expect_success();
    let partial_output = run_queue_command(&relay, &["delete", &ids[0], &ids[1]]);
    assert!(
        partial_output.exit_code == 66 && partial_output.stderr.contains(&ids[0]),
        "{partial_output:?}"
    );
    assert_eq!(list_field_values(&relay, "id", &[]), ids[2..]);
}

#[test]
#[ignore = "needs script, from util-linux"]
fn interactive_delete_prompts_and_removes_only_counted_messages() {
    let relay = TestRelay::start_paused_daemon(ConfigBuilder::new(&start_provider()));
    relay.send_messages(0..3);
    run_queue_command(&relay, &["hold", "--to", "user0@*"]).expect_success();
    let start_delete_prompt = || {
        let terminal = TerminalProcess::spawn_command(&relay, "queue delete --held");
        terminal.wait_for_text("Delete 1 message permanently? [y/N] ");
        terminal
    };
    let mut terminal = start_delete_prompt();
    terminal.send_keys("\n");
    assert_eq!(terminal.wait_for_exit(), Some(1));

    let mut terminal = start_delete_prompt();
    run_queue_command(&relay, &["hold", "--all"]).expect_success();
    terminal.send_keys("y\n");
    assert_eq!(terminal.wait_for_exit(), Some(0));
    assert_eq!(
        list_field_values(&relay, "subject", &[]),
        ["Message 1", "Message 2"]
    );
    TerminalProcess::spawn_command(&relay, "queue list")
        .wait_for_text("ID                   STATE");
}

#[test]
fn queue_export_writes_complete_private_files_and_keeps_messages() {
    let relay = TestRelay::start_paused_daemon(ConfigBuilder::new(&start_provider()));
    let message = TestMessage::from_number(0).with_min_size(500_000);
    relay.send_message(message.clone());
    relay.send_messages([1]);
    let directory = relay.resolve_path("out");
    run_queue_command(
        &relay,
        &[
            "export",
            "--to",
            "user0@*",
            "-o",
            directory.to_str().unwrap(),
        ],
    )
    .expect_success();
    let file =
        directory.join(list_field_values(&relay, "id", &["--to", "user0@*"]).remove(0) + ".eml");
    assert!(fs::read(&file).unwrap().ends_with(&message.content));
    assert_eq!(
        (
            file.metadata().unwrap().mode() & 0o777,
            directory.read_dir().unwrap().count()
        ),
        (0o600, 1)
    );
    assert_eq!(
        run_queue_command(&relay, &["export", "-o", file.to_str().unwrap()]).exit_code,
        73
    );
}

fn run_set_lane(relay: &TestRelay, arguments: &[&str]) -> String {
    run_queue_command(relay, &[&["set-lane"], arguments].concat()).expect_success()
}

#[test]
fn set_lane_lets_blocked_mail_use_reserve_with_or_without_daemon() {
    let provider = start_provider();
    let mut relay = TestRelay::start_daemon(
        ConfigBuilder::new(&provider).with_upstream_keys("limits = ['50 per day']"),
    );
    submit_messages_while_paused(&relay, || relay.send_messages(0..100));
    wait_for_accepted_count(&provider, 45);
    relay.wait_for_status("/queued", 55);
    assert_eq!(
        run_set_lane(&relay, &["HIGH", "--to", "user80@*"]),
        "1 message moved.\n"
    );
    relay.wait_for_status("/queued", 54);

    relay.stop_daemon();
    assert_eq!(
        run_set_lane(&relay, &["High", "--to", "user90@*", "--json"]),
        "{\"moved\":1}\n"
    );
    relay.restart_daemon();
    relay.wait_for_status("/queued", 53);
    assert_eq!(list_message_numbers(&provider)[45..], [80, 90]);
}

#[test]
fn set_lane_keeps_ids_and_states_across_crash() {
    let provider = start_provider();
    reject_recipients(
        &provider,
        &[
            ("user0@example.net", UNKNOWN_USER_REPLY),
            ("user1@example.net", "452 4.2.2 Mailbox full"),
        ],
    );
    let mut relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
    let build_message = |number| TestMessage::from_number(number).with_high_priority();
    relay.send_message(build_message(1));
    relay.wait_for_status("/deferred", 1);
    relay.send_message(build_message(0));
    relay.wait_for_status("/failed", 1);
    relay.pause_sending();
    relay.send_message(build_message(2).with_header("X-Pacer-Send-At: 8h"));
    relay.send_message(build_message(3));
    relay.send_message(build_message(4));
    run_queue_command(&relay, &["hold", "--to", "user3@*"]).expect_success();
    let list_ids_by_state = |relay: &TestRelay, lane| {
        [
            "--failed",
            "--deferred",
            "--scheduled",
            "--held",
            "--queued",
        ]
        .map(|state| list_field_values(relay, "id", &[state, "--lane", lane, "--to", "user*"]))
    };
    let expected_ids = list_ids_by_state(&relay, "high");
    assert_eq!(expected_ids.each_ref().map(Vec::len), [1, 1, 1, 1, 2]);

    assert_eq!(
        run_set_lane(&relay, &["low", "--lane", "high", "--to", "user*"]),
        "5 messages moved.\n"
    );
    assert_eq!(list_ids_by_state(&relay, "low"), expected_ids);
    relay.kill_daemon();
    relay.restart_daemon();
    assert_eq!(list_ids_by_state(&relay, "low"), expected_ids);
}

#[test]
fn set_lane_validates_arguments_and_updates_status_and_history() {
    let relay = TestRelay::start_paused_daemon(ConfigBuilder::new(&start_provider()));
    relay.send_messages(0..3);
    for arguments in [
        &["set-lane", "high"][..],
        &["set-lane", "urgent", "--all"],
        &["set-lane", "--all"],
    ] {
        assert_eq!(
            run_queue_command(&relay, arguments).exit_code,
            64,
            "{arguments:?}"
        );
    }
    // The search writes the `accepted` events to the history, so `moved` is in a later record.
    relay.run_cli(&["history"]).expect_success();
    let id = list_field_values(&relay, "id", &[]).remove(0);
    assert_eq!(run_set_lane(&relay, &["high", &id]), "1 message moved.\n");
    assert_eq!(
        run_set_lane(&relay, &["high", &id]),
        "0 messages moved. Only mail in another lane can be moved.\n"
    );

    let search_history = |lane| {
        relay
            .run_cli(&["history", "--json", "--lane", lane])
            .expect_success()
    };
    assert_eq!(search_history("normal").lines().count(), 2);
    let message: Value = serde_json::from_str(&search_history("high")).unwrap();
    assert_eq!([&message["id"], &message["lane"]], [&*id, "high"]);
    let events = message["events"].as_array().unwrap();
    assert_eq!(events.len(), 2);
    assert_eq!([&events[1]["event"], &events[1]["lane"]], ["moved", "high"]);
    assert!(events[1]["by"].is_string());
    let text = relay.run_cli(&["history", &id]).expect_success();
    assert!(text.contains(" moved to lane high by "), "{text}");

    assert_eq!(
        run_set_lane(&relay, &["high", "--all"]),
        "2 messages moved.\n"
    );
    let status = relay.run_cli(&["status"]).expect_success();
    assert!(status.contains("3 high"), "{status}");
}

#[test]
fn set_lane_does_not_duplicate_message_in_flight() {
    let provider = start_provider();
    set_stage_action(&provider, MockStage::Dot, MockAction::Hold);
    let relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
    relay.send_messages([0]);
    wait_until("the provider withholds its reply", || {
        provider.count_held_connections() == 1
    });
    assert_eq!(
        run_set_lane(&relay, &["high", "--all"]),
        "1 message moved.\n"
    );
    assert_eq!(list_field_values(&relay, "lane", &[]), ["high"]);
    provider.release_connections();
    relay.run_cli(&["drain"]).expect_success();
    assert_eq!(list_message_numbers(&provider), [0]);
}

#[test]
fn set_lane_skips_expired_mail() {
    let provider = start_provider();
    let relay = TestRelay::start_daemon(
        ConfigBuilder::new(&provider).with_global_keys("max_age.high = '1ms'"),
    );
    submit_messages_while_paused(&relay, || {
        relay.send_message(TestMessage::from_number(0).with_high_priority());
    });
    relay.wait_for_status("/failed", 1);
    assert_eq!(
        run_set_lane(&relay, &["normal", "--failed"]),
        "0 messages moved. Skipped 1 message that had expired.\n"
    );
    assert_eq!(list_field_values(&relay, "lane", &["--failed"]), ["high"]);
}
