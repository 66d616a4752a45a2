//! Administrative commands, with the daemon running or stopped, on a terminal and in a pipe.

mod alerts;
mod drain;
mod queue;
mod status;
mod terminal;

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::process::Command;

use serde_json::Value;

use crate::harness::*;
use terminal::TerminalProcess;

const AUTH_REQUIRED_REPLY: &str = "530 5.7.0 Authentication required";

fn reject_all_messages(provider: &MockProvider, reply: &'static str) {
    set_stage_action(provider, MockStage::Mail, MockAction::from_reply(reply));
}

/// Runs the binary with `arguments` and with standard output connected to a closed pipe. Returns
/// the exit code and standard error.
fn run_cli_with_closed_stdout(relay: &TestRelay, arguments: &[&str]) -> (Option<i32>, String) {
    let (_, writer) = std::io::pipe().unwrap();
    let output = relay
        .build_command(arguments)
        .stdout(writer)
        .output()
        .unwrap();
    (
        output.status.code(),
        String::from_utf8_lossy(&output.stderr).into(),
    )
}

#[test]
fn pause_and_resume_survive_restart() {
    let provider = start_provider();
    let mut relay = TestRelay::start_paused_daemon(ConfigBuilder::new(&provider));
    relay.send_messages(0..2);
    relay.kill_daemon();
    relay.restart_daemon();
    let drain_output = relay.run_cli(&["drain"]);
    assert!(
        drain_output.exit_code == 75 && drain_output.stderr.contains("smtp-pacer resume"),
        "{drain_output:?}"
    );
    assert_eq!(provider.count_accepted(), 0);

    relay.stop_daemon();
    relay.run_cli(&["resume"]).expect_success();
    relay.restart_daemon();
    wait_for_accepted_count(&provider, 2);
}

#[test]
fn closed_stdout_pipe_does_not_change_exit_code() {
    let mut relay = TestRelay::start_paused_daemon(ConfigBuilder::new(&start_provider()));
    relay.send_messages(0..200);
    for arguments in [
        &["queue", "list"][..],
        &["queue", "show"],
        &["queue", "top"],
        &["status", "--watch"],
    ] {
        assert_eq!(
            run_cli_with_closed_stdout(&relay, arguments),
            (Some(0), String::new()),
            "{arguments:?}"
        );
    }
    assert_eq!(run_cli_with_closed_stdout(&relay, &["drain"]).0, Some(75));
    relay.stop_daemon();
    assert_eq!(
        run_cli_with_closed_stdout(&relay, &["status", "--check"]).0,
        Some(1)
    );
}

#[test]
fn cli_output_and_log_contain_no_untrusted_control_characters() {
    let provider = start_provider();
    reject_all_messages(
        &provider,
        "530 5.7.0 Authentication required \x1b]0;title\x07\u{9b}2J provider",
    );
    let relay = TestRelay::start_daemon(
        ConfigBuilder::new(&provider).with_global_keys("alert_after = '1ms'"),
    );
    relay.send_message(
        TestMessage::from_number(0)
            .with_header("Subject: =?utf-8?q?=1B[2J=0D=0A=C2=9B=7F?= sender"),
    );
    relay.wait_for_status("/problems/0/kind", "refusal");
    let mut outputs = vec![("provider", relay.read_log())];
    for (expected_text, command) in [
        ("provider", "status"),
        ("provider", "status --check"),
        ("provider", "status --json"),
        ("provider", "drain --timeout 200ms"),
        ("provider", "queue show"),
        ("sender", "queue show"),
        ("sender", "queue list"),
        ("sender", "queue list --json"),
        ("sender", "queue top"),
    ] {
        let command_output = relay.run_cli(&Vec::from_iter(command.split(' ')));
        outputs.push((
            expected_text,
            command_output.stdout + &command_output.stderr,
        ));
    }
    for (expected_text, output) in outputs {
        assert!(output.contains(&format!(" {expected_text}")), "{output}");
        assert!(
            !output.contains(|character: char| character.is_control() && character != '\n'),
            "{output:?}"
        );
    }
}

#[test]
fn json_log_writes_one_object_per_line() {
    let provider = start_provider();
    let mut relay = TestRelay::start_daemon(
        ConfigBuilder::new(&provider).with_global_keys("log_format = 'json'"),
    );
    relay.send_messages([0]);
    wait_for_accepted_count(&provider, 1);
    relay.stop_daemon();
    let events: Vec<Value> = relay
        .read_log()
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    let find_event = |name: &str| {
        events
            .iter()
            .find(|event| event["message"] == name)
            .unwrap()
    };
    assert!(
        find_event("sent")["id"].is_string()
            && find_event("sent")["id"] == find_event("accepted")["id"]
    );
    assert_eq!(find_event("sent")["to"], "user0@example.net");
}

#[test]
#[ignore = "needs root"]
fn root_commands_preserve_spool_ownership() {
    const OWNER_UID: u32 = 65534;
    let provider = start_provider();
    let mut relay = TestRelay::new(ConfigBuilder::new(&provider));
    fs::create_dir(relay.resolve_path("spool")).unwrap();
    chown(
        relay.resolve_path("spool"),
        Some(OWNER_UID),
        Some(OWNER_UID),
    )
    .unwrap();
    let mut serve_command = Command::new(relay.copy_binary_for_other_users());
    serve_command
        .arg("serve")
        .env("SMTP_PACER_CONFIG", relay.get_config_path())
        .uid(OWNER_UID)
        .gid(OWNER_UID);

    relay.pause_sending();
    relay.restart_with_command(&mut serve_command);
    relay.send_messages(0..3);
    relay.kill_daemon();
    relay
        .run_cli(&[
            "queue",
            "export",
            "--output",
            relay.resolve_path("out").to_str().unwrap(),
        ])
        .expect_success();
    assert_eq!(relay.resolve_path("out").metadata().unwrap().uid(), 0);
    for command in [
        "status",
        "queue hold --to user0@*",
        "resume",
        "drain",
        "queue release --all",
    ] {
        relay
            .run_cli(&Vec::from_iter(command.split(' ')))
            .expect_success();
        let mut find_command = Command::new("find");
        find_command
            .arg(relay.resolve_path("spool"))
            .args(["!", "-uid", &OWNER_UID.to_string()]);
        assert_eq!(
            run_command(&mut find_command, "").expect_success(),
            "",
            "after {command}"
        );
    }
    relay.restart_with_command(&mut serve_command);
    wait_for_accepted_count(&provider, 3);
}

#[test]
fn operations_manual_documents_every_option_and_status_key() {
    let manual = include_str!("../../../docs/operations.md");
    let relay = TestRelay::new(ConfigBuilder::new(&start_provider()));
    let queue_commands = "list show top retry hold release delete export"
        .split(' ')
        .map(|name| vec!["queue", name]);
    for command in ["status", "drain", "pause", "resume"]
        .map(|name| vec![name])
        .into_iter()
        .chain(queue_commands)
    {
        assert!(
            manual.contains(&format!("`{}", command.join(" "))),
            "{command:?}"
        );
        let help = relay
            .run_cli(&[&command[..], &["--help"]].concat())
            .expect_success();
        for option in help
            .split_whitespace()
            .filter(|word| word.starts_with("--"))
        {
            assert!(
                manual.contains(&format!("`{option}")),
                "{command:?} {option}"
            );
        }
    }
    let status = relay.get_status();
    for key in [&status, &status["upstreams"][0]]
        .iter()
        .flat_map(|object| object.as_object().unwrap().keys())
    {
        assert!(manual.contains(&format!("`{key}`")), "{key}");
    }
}
