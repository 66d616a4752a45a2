//! The `init` command. These tests never connect to the providers that they name.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use smtp_pacer::config::upstream::TransportMode;
use smtp_pacer::config::{Config, Preset, UpstreamCredentials};
use tempfile::TempDir;

use crate::harness::*;

/// A temporary directory in which `init` writes `etc/config.toml`.
struct InitDirectory(TempDir);

impl InitDirectory {
    fn new() -> InitDirectory {
        InitDirectory(TempDir::new().unwrap())
    }

    fn resolve_path(&self, name: &str) -> PathBuf {
        self.0.path().join("etc").join(name)
    }

    /// Runs `init` with the space-separated `flags` under umask 077, which must not make the
    /// configuration unreadable to other users.
    fn run_init(&self, flags: &str) -> CommandOutput {
        let mut shell = Command::new("sh");
        shell
            .args(["-c", "umask 077 && exec \"$0\" init \"$@\"", BINARY])
            .args(flags.split(' '));
        run_command(
            shell.env("SMTP_PACER_CONFIG", self.resolve_path("config.toml")),
            "",
        )
    }

    fn load_config(&self) -> Config {
        Config::load_config(Some(&self.resolve_path("config.toml"))).unwrap()
    }
}

#[test]
fn init_writes_valid_config_for_every_preset() {
    for Preset { name, .. } in Preset::list_presets() {
        let directory = InitDirectory::new();
        let common_flags = "--username me@example.com --tenant t --client-id c --limits 7/1m,9/1h";
        let provider_flags = match name.as_str() {
            "other" => " --address smtp.example.com:465",
            "ses" => " --region eu-west-1",
            _ => "",
        };
        let stdout = directory
            .run_init(&format!("--provider {name} {common_flags}{provider_flags}"))
            .expect_success();
        assert!(
            stdout.contains(&format!("secrets/{name}.key")) && stdout.contains("smtp-pacer check"),
            "{stdout}"
        );
        let quotas: Vec<_> = directory.load_config().upstreams[0]
            .limits
            .iter()
            .map(|limit| limit.quota)
            .collect();
        assert_eq!(quotas, [7, 9], "{name}");
    }
}

#[test]
fn init_https_requires_no_quota_and_ses_requires_no_secret() {
    for (flags, has_secret) in [
        ("bird", true),
        ("resend", true),
        ("ses --region eu-west-1", false),
    ] {
        let directory = InitDirectory::new();
        directory
            .run_init(&format!("--transport https --provider {flags}"))
            .expect_success();
        let upstream = &directory.load_config().upstreams[0];
        assert_eq!(
            (upstream.transport, upstream.login.is_some()),
            (TransportMode::Https, has_secret)
        );
    }
}

#[test]
fn init_sets_recipient_limit_and_accepts_aliases_file() {
    let directory = InitDirectory::new();
    fs::create_dir(directory.resolve_path("")).unwrap();
    fs::write(directory.resolve_path("aliases"), "root: ops@example.net\n").unwrap();
    directory
        .run_init("--provider bird --limits none --aliases-file aliases")
        .expect_success();
    let config = directory.load_config();
    assert_eq!(config.recipients.limits[0].quota, 100);
    assert_eq!(config.addressing.aliases["root"], ["ops@example.net"]);
}

#[test]
fn init_makes_config_world_readable_and_secrets_private() {
    let directory = InitDirectory::new();
    directory
        .run_init("--provider bird --limits none")
        .expect_success();
    let get_mode = |name| {
        fs::metadata(directory.resolve_path(name))
            .unwrap()
            .permissions()
            .mode()
            & 0o777
    };
    assert_eq!(
        ["", "config.toml", "secrets", "secrets/bird.key"].map(get_mode),
        [0o755, 0o644, 0o700, 0o600]
    );
    assert_eq!(directory.load_config().upstreams[0].limits, []);
}

#[test]
fn init_microsoft_365_sets_quota_rewrite_and_oauth() {
    let directory = InitDirectory::new();
    directory
        .run_init(
            "--provider microsoft365 --username me@example.com --tenant ours --client-id a\"b",
        )
        .expect_success();
    let config = directory.load_config();
    let Some((_, UpstreamCredentials::OAuth(oauth))) = &config.upstreams[0].login else {
        panic!("{config:?}")
    };
    assert!(
        oauth.token_url.as_str().contains("/ours/") && oauth.client_id == "a\"b",
        "{oauth:?}"
    );
    assert_eq!(config.upstreams[0].limits[0].quota, 30);
    assert_eq!(config.addressing.rewrite.unwrap().from, "me@example.com");
}

#[test]
fn init_reports_missing_or_invalid_flag_and_writes_no_files() {
    for (flags, expected_error) in [
        ("--limits 1/s", "--provider"),
        ("--provider pigeon", "choose from bird"),
        ("--provider bird", "--limits"),
        ("--provider bird --limits fast", "--limits"),
        ("--provider ses --username u --limits 1/s", "--region"),
        ("--provider mailgun --limits 1/s", "--username"),
        ("--provider gmail --username u --limits 1/s", "--client-id"),
        (
            "--provider microsoft365 --username u@example.com",
            "--tenant",
        ),
        (
            "--provider microsoft365 --username u --tenant t --client-id c",
            "not an address",
        ),
        ("--provider other", "--address"),
        ("--provider bird --transport pigeon", "--transport"),
        (
            "--provider mailgun --transport https --limits 1/s",
            "--domain",
        ),
        (
            "--provider sendgrid --transport https --limits 1/s",
            "HTTPS needs one of",
        ),
        (
            "--provider ses --region r --username u --transport both --limits 1/s",
            "supports batches",
        ),
    ] {
        let directory = InitDirectory::new();
        let output = directory.run_init(flags);
        assert!(
            output.exit_code == 64
                && output.stderr.contains(expected_error)
                && !directory.resolve_path("").exists(),
            "{flags}: {output:?}"
        );
    }
}

#[test]
fn init_never_overwrites_existing_files() {
    let directory = InitDirectory::new();
    fs::create_dir_all(directory.resolve_path("secrets")).unwrap();
    fs::write(directory.resolve_path("secrets/bird.key"), "bk_us1_mine").unwrap();
    directory
        .run_init("--provider bird --limits 10/1m")
        .expect_success();
    assert_eq!(
        directory
            .run_init("--provider resend --limits 2/1s")
            .exit_code,
        73
    );
    assert_eq!(
        directory.load_config().upstreams[0].resolve_host().unwrap(),
        "us1.smtp.bird.com"
    );
}

#[test]
#[ignore = "needs script"]
fn interactive_init_prompts_until_input_is_valid() {
    let directory = InitDirectory::new();
    let mut script = Command::new("script");
    script.args([
        "--quiet",
        "--return",
        "--command",
        &format!("'{BINARY}' init"),
        "/dev/null",
    ]);
    script.env("SMTP_PACER_CONFIG", directory.resolve_path("config.toml"));
    let mut script = script
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let (mut stdin, mut stdout) = (
        script.stdin.take().unwrap(),
        BufReader::new(script.stdout.take().unwrap()),
    );

    stdin.write_all(b"bird\nboth\nfast\n30/1m\n").unwrap();
    if Path::new("/etc/aliases").exists() {
        stdin.write_all(b"no\n").unwrap();
    }
    let mut terminal_output = Vec::new();
    while !terminal_output.ends_with(b"later):") {
        assert_ne!(
            stdout.read_until(b':', &mut terminal_output).unwrap(),
            0,
            "{}",
            terminal_output.escape_ascii()
        );
    }
    stdin.write_all(b"bk_eu1_typed\n").unwrap();
    stdout.read_to_end(&mut terminal_output).unwrap();
    let terminal_output = String::from_utf8_lossy(&terminal_output);
    assert!(script.wait().unwrap().success(), "{terminal_output}");
    assert!(
        terminal_output.contains("a limit needs") && !terminal_output.contains("bk_eu1_typed"),
        "{terminal_output}"
    );
    let upstream = &directory.load_config().upstreams[0];
    assert_eq!(upstream.transport, TransportMode::Both);
    assert_eq!(
        (
            upstream.limits[0].quota,
            upstream.resolve_host().unwrap().as_str()
        ),
        (30, "eu1.smtp.bird.com")
    );
}
