//! The systemd unit files, socket activation and `sd_notify` messages.

use std::fs;
use std::os::unix::net::UnixDatagram;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::harness::*;

const SERVICE_UNITS: [&str; 2] = ["smtp-pacer.service", "smtp-pacer-drain.service"];

fn get_unit_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("systemd")
        .join(name)
}

#[test]
#[ignore = "needs systemd-analyze"]
fn unit_files_pass_systemd_analyze_verify() {
    let directory = TempDir::new().unwrap();
    let mut verify_command = Command::new("systemd-analyze");
    verify_command.args(["verify", "--man=no", "--recursive-errors=no"]);
    for name in SERVICE_UNITS.into_iter().chain(["smtp-pacer.socket"]) {
        let text = fs::read_to_string(get_unit_path(name))
            .unwrap()
            .replace("/usr/bin/smtp-pacer", BINARY);
        fs::write(directory.path().join(name), text).unwrap();
        verify_command.arg(directory.path().join(name));
    }
    let output = run_command(&mut verify_command, "");
    assert!(
        output.exit_code == 0 && !output.stderr.contains("smtp-pacer"),
        "{output:#?}"
    );
}

#[test]
#[ignore = "needs systemd-analyze"]
fn service_exposure_score_is_at_most_1_5() {
    for name in SERVICE_UNITS {
        run_command(
            Command::new("systemd-analyze")
                .args(["security", "--offline=true", "--threshold=15"])
                .arg(get_unit_path(name)),
            "",
        )
        .expect_success();
    }
}

#[test]
#[ignore = "needs systemd-socket-activate"]
fn socket_activation_starts_relay_on_first_connection() {
    let provider = start_provider();
    let relay =
        TestRelay::new(ConfigBuilder::new(&provider).with_listener_keys("address = './smtp.sock'"));
    let mut activate_command = Command::new("systemd-socket-activate");
    activate_command
        .arg("--listen")
        .arg(relay.resolve_path("smtp.sock"))
        .args([BINARY, "serve", "--config"])
        .arg(relay.get_config_path());
    std::thread::scope(|scope| {
        let daemon = scope.spawn(|| {
            RelayProcess::spawn_process(&mut activate_command, &relay.resolve_path("log")).unwrap()
        });
        relay.wait_for_log_text("Listening on");
        let mut client = TestClient::connect_unix_socket(&relay.resolve_path("smtp.sock"));
        assert!(client.read_reply().starts_with("220"));
        daemon.join().unwrap().stop_process().unwrap();
    });
}

#[test]
fn daemon_notifies_systemd_of_each_state_change() {
    let provider = start_provider();
    let mut relay = TestRelay::new(ConfigBuilder::new(&provider));
    let notify_socket = UnixDatagram::bind(relay.resolve_path("notify")).unwrap();
    notify_socket.set_nonblocking(true).unwrap();
    let wait_for_notifications = |expected_fields: &[&str]| {
        let (mut received_text, mut buffer) = (String::new(), [0; 4096]);
        wait_until(
            &format!("the notify socket receives {expected_fields:?}"),
            || {
                while let Ok(length) = notify_socket.recv(&mut buffer) {
                    received_text += &String::from_utf8_lossy(&buffer[..length]);
                }
                expected_fields
                    .iter()
                    .all(|field| received_text.contains(field))
            },
        );
    };
    let mut serve_command = relay.build_command(&["serve"]);
    relay.restart_with_command(
        serve_command
            .env("NOTIFY_SOCKET", relay.resolve_path("notify"))
            .env("WATCHDOG_USEC", "2000000"),
    );
    wait_for_notifications(&["READY=1", "STATUS=", "WATCHDOG=1"]);
    assert!(relay.send_sighup());
    wait_for_notifications(&["RELOADING=1", "READY=1"]);
    relay.stop_daemon();
    wait_for_notifications(&["STOPPING=1"]);
}
