//! Initial setup: `init`, `check`, secrets, OAuth tokens, environment variables and the
//! documentation examples.

mod check;
mod examples;
mod init;
mod oauth;

use std::fs;
use std::process::Command;

use argon2::{Argon2, PasswordHash, PasswordVerifier};

use crate::harness::*;

#[test]
fn hash_password_strips_trailing_line_ending() {
    let run_hash_password = |input| run_command(Command::new(BINARY).arg("hash-password"), input);
    let stdout = run_hash_password("correct horse\r\n").expect_success();
    let hash = PasswordHash::new(stdout.trim()).unwrap();
    assert!(stdout.starts_with("$argon2id$"), "{stdout}");
    assert!(
        Argon2::default()
            .verify_password(b"correct horse", &hash)
            .is_ok()
    );
    assert_ne!(
        stdout,
        run_hash_password("correct horse\r\n").expect_success()
    );
    assert_eq!(
        ["", "\n", "two\nlines\n"].map(|input| run_hash_password(input).exit_code),
        [65; 3]
    );
}

#[test]
fn man_page_and_completions_include_subcommands() {
    let render_manual = |arguments: &[&str]| {
        run_command(Command::new(BINARY).arg("manual").args(arguments), "").expect_success()
    };
    let man_page = render_manual(&[]);
    for expected_text in [
        ".TH smtp-pacer 1",
        ".SS \"smtp-pacer init\"",
        r"\-\-provider",
        "EXIT STATUS",
    ] {
        assert!(man_page.contains(expected_text), "{expected_text}");
    }
    assert!(
        ["bash", "zsh", "fish"]
            .iter()
            .all(|shell| render_manual(&[shell]).contains("hash-password"))
    );
}

#[test]
fn relay_starts_from_environment_variables_alone() {
    let provider = start_provider_with_config(MockProviderConfig {
        credentials: Some(("app", "a secret")),
        ..MockProviderConfig::default()
    });
    let mut relay = TestRelay::new(ConfigBuilder::new(&provider));
    fs::remove_file(relay.get_config_path()).unwrap();
    let mut serve_command = Command::new(BINARY);
    serve_command
        .arg("serve")
        .env_clear()
        .env("SMTP_PACER_SPOOL", relay.resolve_path("spool"))
        .envs([
            ("SMTP_PACER_LISTEN_ADDRESS", "127.0.0.1:0"),
            ("SMTP_PACER_UPSTREAM_ADDRESS", &provider.address.to_string()),
            ("SMTP_PACER_UPSTREAM_TLS", "none"),
            ("SMTP_PACER_UPSTREAM_USERNAME", "app"),
            ("SMTP_PACER_UPSTREAM_PASSWORD", "a secret"),
            ("SMTP_PACER_UPSTREAM_LIMITS", "10/s, 1,000/h"),
        ]);
    relay.restart_with_command(&mut serve_command);
    relay.send_messages(0..1);
    wait_for_accepted_count(&provider, 1);
    assert_eq!(provider.get_messages()[0].username.as_deref(), Some("app"));
}

#[test]
fn secret_file_takes_precedence_over_systemd_credential() {
    let provider = start_provider_with_config(MockProviderConfig {
        credentials: Some(("app", "from the file")),
        ..MockProviderConfig::default()
    });
    let config = ConfigBuilder::new(&provider).with_upstream_keys("password_file = 'secrets/key'");
    let relay = TestRelay::new(config.with_file("secrets_key", "from the copy"));
    let run_check_and_get_password = || {
        run_command(
            relay
                .build_command(&["check"])
                .env("CREDENTIALS_DIRECTORY", relay.resolve_path("")),
            "",
        );
        provider
            .get_exchanges(MockStage::Auth)
            .pop()
            .unwrap()
            .session
            .secret
    };
    assert_eq!(run_check_and_get_password(), "from the copy");
    fs::create_dir(relay.resolve_path("secrets")).unwrap();
    fs::write(relay.resolve_path("secrets/key"), "from the file").unwrap();
    assert_eq!(run_check_and_get_password(), "from the file");
}
