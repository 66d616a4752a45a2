//! Container deployments: configuration from environment variables, the Compose file and the Helm
//! chart.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::harness::*;

const REPOSITORY_ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn build_command_with_env(command: &str, variables: &[(&str, &str)]) -> Command {
    let mut binary = Command::new(BINARY);
    binary
        .args(command.split(' '))
        .env_clear()
        .envs(variables.iter().copied());
    binary
}

#[test]
fn health_command_checks_only_daemon_liveness() {
    let mut provider = start_provider();
    provider.stop_server();
    let mut relay = TestRelay::new(ConfigBuilder::new(&provider));
    assert_eq!(relay.run_cli(&["health"]).exit_code, 1);
    assert!(!relay.resolve_path("spool").exists());
    relay.restart_daemon();
    relay.send_messages(0..1);
    relay.wait_for_status("/upstreams/0/state", "unreachable");
    relay.run_cli(&["health"]).expect_success();
    relay.kill_daemon();
    assert_eq!(relay.run_cli(&["health"]).exit_code, 1);
}

#[test]
fn startup_error_is_logged_as_json() {
    let json_config = ConfigBuilder::new(&start_provider()).with_global_keys("log_format = 'json'");
    let serve_with_config = |config| TestRelay::new(config).run_cli(&["serve"]);
    let variables = [
        ("SMTP_PACER_LOG_FORMAT", "json"),
        ("SMTP_PACER_UPSTREAM_ADRESS", "x"),
    ];
    for (output, expected_error) in [
        (
            serve_with_config(json_config.clone().with_global_keys("unknown = 1")),
            "unknown field",
        ),
        (
            serve_with_config(
                json_config.with_listener_keys("certificate_file = 'absent'\nkey_file = 'absent'"),
            ),
            "absent",
        ),
        (
            run_command(&mut build_command_with_env("serve", &variables), ""),
            "ADRESS",
        ),
    ] {
        let lines = output
            .stderr
            .lines()
            .map(|line| serde_json::from_str(line).unwrap());
        let last_entry = Vec::<Value>::from_iter(lines).pop().unwrap();
        assert!(
            output.exit_code == 78
                && last_entry["error"]
                    .as_str()
                    .unwrap()
                    .contains(expected_error),
            "{output:?}"
        );
    }
}

#[test]
fn startup_error_maps_boky_postfix_variables_to_equivalents() {
    let variables = [
        ("RELAYHOST", "smtp.example.com:587"),
        ("RELAYHOST_PASSWORD", "hunter2"),
    ];
    let output = run_command(&mut build_command_with_env("serve", &variables), "");
    assert!(
        output.exit_code == 78 && !output.stderr.contains("hunter2"),
        "{output:?}"
    );
    assert!(
        output
            .stderr
            .contains("RELAYHOST_PASSWORD becomes SMTP_PACER_UPSTREAM_PASSWORD\n"),
        "{output:?}"
    );
}

#[test]
fn spool_on_tmpfs_logs_warning() {
    let tmpfs_directory = tempfile::tempdir_in("/dev/shm").unwrap();
    let spool_key = format!("spool = {:?}", tmpfs_directory.path().join("spool"));
    let relay =
        TestRelay::start_daemon(ConfigBuilder::new(&start_provider()).with_global_keys(&spool_key));
    relay.wait_for_log_text("is in memory (tmpfs)");
    let check_output = relay.run_cli(&["check", "--offline"]);
    assert!((check_output.stdout + &check_output.stderr).contains("is in memory (tmpfs)"));
}

#[test]
#[ignore = "needs root"]
fn root_owned_volume_error_suggests_fix() {
    let relay = TestRelay::new(ConfigBuilder::new(&start_provider()));
    fs::create_dir(relay.resolve_path("spool")).unwrap();
    let mut serve_command = Command::new(relay.copy_binary_for_other_users());
    let output = run_command(
        serve_command
            .args(["serve", "--config"])
            .arg(relay.get_config_path())
            .uid(65532)
            .gid(65532),
        "",
    );
    for expected_text in ["belongs to root", "chown -R 65532:65532", "fsGroup: 65532"] {
        assert!(
            output.exit_code == 77 && output.stderr.contains(expected_text),
            "{output:?}"
        );
    }
}

#[test]
fn compose_file_variables_pass_check() {
    let relay =
        TestRelay::new(ConfigBuilder::new(&start_provider()).with_file("key", "bk_eu1_secret"));
    let compose_yaml = fs::read_to_string(Path::new(REPOSITORY_ROOT).join("compose.yaml")).unwrap();
    let compose_yaml =
        compose_yaml.replace("/run/secrets/", relay.resolve_path("").to_str().unwrap());
    let lines = compose_yaml
        .lines()
        .filter_map(|line| line.trim().split_once(": "));
    let mut variables = Vec::from_iter(lines.filter(|(name, _)| name.starts_with("SMTP_PACER_")));
    variables.push(("SMTP_PACER_LISTEN_ADDRESS", "0.0.0.0:2525"));
    let output = run_command(
        &mut build_command_with_env("check --offline", &variables),
        "",
    )
    .expect_success();
    assert!(output.contains("are valid"), "{output}");
}

fn run_helm(command: &[&str], values: &str) -> CommandOutput {
    let chart = Path::new(REPOSITORY_ROOT).join("packaging/helm");
    run_command(
        Command::new("helm")
            .args(command)
            .arg(chart)
            .args(["--values", "-"]),
        values,
    )
}

#[test]
#[ignore = "needs helm"]
fn helm_chart_passes_lint_and_rejects_replicas_without_shared_url() {
    let values = "upstream: {provider: bird}\npassword: key\nreplicas: 2\n\
                  metrics: {enabled: true, podMonitor: {enabled: true}}\n";
    let failed_output = run_helm(&["template"], values);
    assert!(
        failed_output.exit_code != 0 && failed_output.stderr.contains("needs shared.url"),
        "{failed_output:?}"
    );
    let values = format!("{values}shared: {{url: 'redis://redis'}}");
    run_helm(&["lint", "--strict"], &values).expect_success();
    let rendered_yaml = run_helm(&["template"], &values).expect_success();
    for expected_text in [
        "kind: NetworkPolicy",
        "kind: PodMonitor",
        "[smtp-pacer, drain, --timeout, 300s]",
    ] {
        assert!(rendered_yaml.contains(expected_text), "{expected_text}");
    }
}

#[test]
#[ignore = "needs helm"]
fn relay_delivers_with_config_rendered_by_helm_chart() {
    let provider = start_provider();
    let mut relay = TestRelay::new(ConfigBuilder::new(&provider));
    let upstream: toml::Table = provider
        .format_upstream_table()
        .trim_start_matches("[[upstream]]")
        .parse()
        .unwrap();
    let mut values = serde_json::json!({
        "upstream": upstream,
        "metrics": { "enabled": true },
        "config": { "sender": [{ "name": "all", "limits": ["100/1s"] }], "history": { "keep": "1d" } },
    });
    values["upstream"]["connections"] = 2.into();
    let rendered_yaml = run_helm(
        &["template", "--show-only", "templates/configmap.yaml"],
        &values.to_string(),
    )
    .expect_success();
    // Only the paths and listen addresses differ from a pod's configuration.
    let config = rendered_yaml
        .split_once("config.toml: |")
        .unwrap()
        .1
        .replace("/var/lib/smtp-pacer/", "")
        .replace("0.0.0.0:2525", "127.0.0.1:0")
        .replace("0.0.0.0:9525", "127.0.0.1:0");
    fs::write(relay.get_config_path(), config).unwrap();
    relay.restart_daemon();
    relay.run_cli(&["health"]).expect_success();
    relay.send_messages(0..1);
    wait_for_accepted_count(&provider, 1);
    relay
        .run_cli(&["drain", "--timeout", "300s"])
        .expect_success();
}
