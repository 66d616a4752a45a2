//! Pickup from the drop directory, and the permissions of other local users.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, SystemTime};

use crate::harness::*;
use crate::listeners::add_listener_login;
use crate::sendmail::run_sendmail;

const SERVICE_UID: u32 = 61000;
const USER_UID: u32 = 61001;
const OTHER_USER_UID: u32 = 61002;

fn build_config(provider: &MockProvider) -> ConfigBuilder {
    ConfigBuilder::new(provider).with_listener_keys("address = './smtp.sock'")
}

/// Returns a stopped relay that has run once, so its drop directory exists.
fn create_stopped_relay(config: ConfigBuilder) -> TestRelay {
    let mut relay = TestRelay::start_daemon(config);
    relay.stop_daemon();
    relay
}

fn submit_messages_with_sendmail(relay: &TestRelay, numbers: impl IntoIterator<Item = usize>) {
    for number in numbers {
        run_sendmail(relay, "-t", TestMessage::from_number(number).content).expect_success();
    }
}

fn list_spool_entries(relay: &TestRelay, directory: &str) -> Vec<PathBuf> {
    let entries = relay
        .resolve_path("spool")
        .join(directory)
        .read_dir()
        .unwrap();
    let mut files = Vec::from_iter(entries.map(|entry| entry.unwrap().path()));
    files.sort();
    files
}

#[test]
fn dropped_messages_are_counted_while_stopped_and_sent_after_start() {
    let provider = start_provider();
    let mut relay = create_stopped_relay(build_config(&provider));
    submit_messages_with_sendmail(&relay, 0..3);
    assert_eq!(relay.get_status()["dropped_off"], 3);
    assert_eq!(
        run_sendmail(&relay, "root", "X-Pacer-Priority: now\n").exit_code,
        65
    );
    relay.restart_daemon();
    wait_for_accepted_count(&provider, 3);
    assert_eq!(list_sorted_numbers(&provider), [0, 1, 2]);
    assert!(provider.get_messages().iter().all(|mail| {
        mail.content
            .ends_with(&TestMessage::from_number(mail.parse_number().unwrap()).content)
    }));
    assert_eq!(relay.get_status()["dropped_off"], 0);
}

#[test]
fn drain_picks_up_dropped_messages() {
    let provider = start_provider();
    let relay = create_stopped_relay(build_config(&provider));
    submit_messages_with_sendmail(&relay, 0..2);
    run_sendmail(&relay, "-q", "").expect_success();
    assert_eq!(list_sorted_numbers(&provider), [0, 1]);
}

#[test]
fn running_relay_picks_up_new_file() {
    let provider = start_provider();
    let relay = TestRelay::start_daemon(build_config(&provider));
    fs::remove_file(relay.resolve_path("smtp.sock")).unwrap();
    submit_messages_with_sendmail(&relay, [0]);
    wait_for_accepted_count(&provider, 1);
}

#[test]
fn pickup_enqueues_each_message_once_across_kills() {
    const MESSAGE_COUNT: usize = 150;
    let mut relay = create_stopped_relay(build_config(&start_provider()));
    relay.pause_sending();
    submit_messages_with_sendmail(&relay, 0..MESSAGE_COUNT);
    while let initial_count @ 1.. = list_spool_entries(&relay, "drop").len() {
        let log = File::create(relay.resolve_path("killed")).unwrap();
        let mut daemon = relay.build_command(&["serve"]).stderr(log).spawn().unwrap();
        wait_until("pickup removes a file", || {
            list_spool_entries(&relay, "drop").len() < initial_count
        });
        daemon.kill().unwrap();
        daemon.wait().unwrap();
    }
    relay.restart_daemon();
    assert_eq!(relay.get_status()["queued"], MESSAGE_COUNT);
}

#[test]
fn pickup_quarantines_invalid_files_and_sends_valid_files() {
    let provider = start_provider();
    let size_limited_config = build_config(&provider).with_global_keys("max_message_size = '10KB'");
    let mut relay = create_stopped_relay(size_limited_config);
    submit_messages_with_sendmail(&relay, 0..3);
    run_sendmail(&relay, "a@example.net", "large\n".repeat(5000)).expect_success();
    let (dropped_files, drop_directory) = (
        list_spool_entries(&relay, "drop"),
        relay.resolve_path("spool/drop"),
    );
    let valid_content = fs::read(&dropped_files[0]).unwrap();
    fs::rename(&dropped_files[1], relay.resolve_path("link-target")).unwrap();
    symlink(
        relay.resolve_path("link-target"),
        drop_directory.join("link"),
    )
    .unwrap();
    fs::hard_link(&dropped_files[2], relay.resolve_path("second-name")).unwrap();
    run_command(Command::new("mkfifo").arg(drop_directory.join("pipe")), "").expect_success();
    fs::create_dir(drop_directory.join("directory")).unwrap();
    fs::write(
        drop_directory.join("truncated"),
        &valid_content[..valid_content.len() - 1],
    )
    .unwrap();
    File::create(drop_directory.join("huge"))
        .unwrap()
        .set_len(1 << 36)
        .unwrap();
    let injected_content = String::from_utf8_lossy(&valid_content).replacen(
        "@example.net",
        "@x>\\r\\nRCPT TO:<y@z",
        1,
    );
    fs::write(drop_directory.join("injected"), injected_content).unwrap();
    let stale_time = SystemTime::now() - Duration::from_hours(1);
    File::create(drop_directory.join("old.part"))
        .unwrap()
        .set_modified(stale_time)
        .unwrap();
    fs::write(drop_directory.join("new.part"), &valid_content).unwrap();

    relay.restart_daemon();
    relay.wait_for_status("/problems/0/kind", "drop");
    relay.wait_for_status("/queued", 0);
    assert_eq!(
        (provider.count_accepted(), list_message_numbers(&provider)),
        (1, vec![0])
    );
    assert_eq!(
        list_spool_entries(&relay, "drop"),
        [drop_directory.join("new.part")]
    );
    assert_eq!(list_spool_entries(&relay, "set-aside").len(), 9);

    assert!(relay.reload_config(build_config(&provider)));
    for file in list_spool_entries(&relay, "set-aside") {
        match file.symlink_metadata().unwrap() {
            metadata if metadata.is_dir() => fs::remove_dir(file),
            metadata if (30_000..40_000).contains(&metadata.len()) => {
                fs::rename(file, drop_directory.join("again"))
            }
            _ => fs::remove_file(file),
        }
        .unwrap();
    }
    wait_for_accepted_count(&provider, 2);
    relay.wait_for_status("/problems", serde_json::json!([]));
}

#[test]
fn pickup_rejects_files_when_all_listeners_require_login() {
    let provider = start_provider();
    let mut relay = create_stopped_relay(build_config(&provider));
    submit_messages_with_sendmail(&relay, [0]);
    relay.write_config(add_listener_login(build_config(&provider), "app", "secret"));
    assert_eq!(run_sendmail(&relay, "a@example.net", "hi\n").exit_code, 78);
    relay.restart_daemon();
    relay.wait_for_log_text("no listener accepts mail from");
    assert_eq!(
        (
            list_spool_entries(&relay, "set-aside").len(),
            provider.count_accepted()
        ),
        (1, 0)
    );
}

#[test]
fn spool_entries_are_private_except_drop_and_control() {
    let provider = start_provider();
    let relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
    relay.send_messages(0..1);
    wait_for_accepted_count(&provider, 1);
    relay.run_cli(&["history"]).expect_success();
    for path in list_spool_entries(&relay, "") {
        let is_shared = path.ends_with("drop") || path.ends_with("control");
        assert!(
            is_shared || path.metadata().unwrap().mode() & 0o077 == 0,
            "{path:?}"
        );
    }
}

/// Starts a relay as `SERVICE_UID` in a directory that other users can traverse.
fn start_relay_as_service_user(config: ConfigBuilder) -> TestRelay {
    let mut relay = TestRelay::new(config);
    chown(relay.resolve_path(""), Some(SERVICE_UID), Some(SERVICE_UID)).unwrap();
    relay.copy_binary_for_other_users();
    relay.restart_with_command(&mut build_command_as_user(
        &relay,
        SERVICE_UID,
        SERVICE_UID,
        "./binary serve",
    ));
    relay
}

fn build_command_as_user(relay: &TestRelay, uid: u32, gid: u32, script: &str) -> Command {
    let mut command = Command::new("sh");
    command
        .args(["-c", &format!("exec {script}")])
        .current_dir(relay.resolve_path(""));
    command
        .env("SMTP_PACER_CONFIG", relay.get_config_path())
        .env("HOME", "/nonexistent")
        .uid(uid)
        .gid(gid);
    command
}

#[test]
#[ignore = "needs root"]
fn drop_directory_denies_access_to_other_users_files() {
    let provider = start_provider();
    let mut relay = start_relay_as_service_user(build_config(&provider));
    relay.stop_daemon();
    run_command(
        &mut build_command_as_user(&relay, USER_UID, USER_UID, "./binary sendmail -t"),
        TestMessage::from_number(0).content,
    )
    .expect_success();
    let file = list_spool_entries(&relay, "drop")[0].display().to_string();
    for shell_command in [
        "cat FILE",
        "tee -a FILE",
        "rm -f FILE",
        "mv FILE spool/drop/mine",
        "ls spool/drop",
    ] {
        let output = run_command(
            &mut build_command_as_user(
                &relay,
                OTHER_USER_UID,
                OTHER_USER_UID,
                &shell_command.replace("FILE", &file),
            ),
            "",
        );
        assert_ne!(output.exit_code, 0, "{shell_command}");
    }
    assert_ne!(
        run_command(
            &mut build_command_as_user(&relay, OTHER_USER_UID, SERVICE_UID, "ls spool/drop"),
            ""
        )
        .exit_code,
        0
    );
    relay.restart_with_command(&mut build_command_as_user(
        &relay,
        SERVICE_UID,
        SERVICE_UID,
        "./binary serve",
    ));
    wait_for_accepted_count(&provider, 1);
}

#[test]
#[ignore = "needs root"]
fn pickup_rejects_user_without_socket_access() {
    let provider = start_provider();
    let mut relay = start_relay_as_service_user(
        ConfigBuilder::new(&provider).with_listener_keys("address = './closed/smtp.sock'"),
    );
    relay.stop_daemon();
    let submit_message = |number| {
        run_command(
            &mut build_command_as_user(&relay, USER_UID, USER_UID, "./binary sendmail -t"),
            TestMessage::from_number(number).content,
        )
    };
    submit_message(0).expect_success();
    fs::set_permissions(relay.resolve_path("closed"), Permissions::from_mode(0o750)).unwrap();
    assert_eq!(submit_message(1).exit_code, 75);
    relay.restart_with_command(&mut build_command_as_user(
        &relay,
        SERVICE_UID,
        SERVICE_UID,
        "./binary serve",
    ));
    relay.wait_for_log_text("no listener accepts mail from uid 61001");
    assert_eq!(
        (
            list_spool_entries(&relay, "set-aside").len(),
            provider.count_accepted()
        ),
        (1, 0)
    );
}

#[test]
#[ignore = "needs root"]
fn service_group_has_read_only_access() {
    let relay = start_relay_as_service_user(ConfigBuilder::new(&start_provider()));
    relay.pause_sending();
    assert!(relay.read_log().contains("root"));
    relay.send_messages(0..1);
    let run_cli_with_gid = |gid, command: &str| {
        run_command(
            &mut build_command_as_user(&relay, USER_UID, gid, &format!("./binary {command}")),
            "",
        )
    };
    assert!(
        run_cli_with_gid(SERVICE_UID, "sendmail -bp")
            .expect_success()
            .contains("user0@example.net")
    );
    for read_command in ["status", "queue list", "queue show", "queue top"] {
        run_cli_with_gid(SERVICE_UID, read_command).expect_success();
        assert_eq!(
            run_cli_with_gid(USER_UID, read_command).exit_code,
            77,
            "{read_command}"
        );
    }
    let export_directory = relay.resolve_path("out");
    fs::create_dir(&export_directory).unwrap();
    chown(&export_directory, Some(USER_UID), None).unwrap();
    for write_command in [
        "resume",
        "resume --now",
        "drain",
        "console",
        "queue hold --to user0@*",
        "queue delete -y --to user0@*",
        "queue export -o out",
    ] {
        let output = run_cli_with_gid(SERVICE_UID, write_command);
        assert!(
            output.exit_code == 77 && output.stderr.contains("has read-only access"),
            "{write_command}: {output:?}"
        );
    }
    assert_eq!(
        (
            &relay.get_status()["queued"],
            export_directory.read_dir().unwrap().count()
        ),
        (&1.into(), 0)
    );
}
