//! The `check` command against a mock provider, with one fault per case.

use crate::harness::*;

fn start_tls_provider(tls: MockTlsMode) -> MockProvider {
    start_provider_with_config(MockProviderConfig {
        tls,
        credentials: Some(("app", "the password")),
        ..MockProviderConfig::default()
    })
}

fn run_check(config: ConfigBuilder) -> CommandOutput {
    TestRelay::new(config).run_cli(&["check"])
}

#[track_caller]
fn assert_check_fails(
    config: ConfigBuilder,
    expected_code: i32,
    expected_step: &str,
    expected_advice: &str,
) {
    let output = run_check(config);
    let is_reported = output.stdout.contains(&format!("FAILED  {expected_step}"))
        && output.stdout.contains(expected_advice);
    assert!(
        output.exit_code == expected_code && is_reported,
        "{output:#?}"
    );
}

#[test]
fn check_authenticates_without_sending() {
    for tls in [MockTlsMode::Starttls, MockTlsMode::Implicit] {
        let provider = start_tls_provider(tls);
        let relay =
            TestRelay::new(ConfigBuilder::new(&provider).with_upstream_keys("limits = ['100/1m']"));
        let stdout = relay.run_cli(&["check"]).expect_success();
        assert!(
            stdout.matches("  ok  ").count() == 4 && stdout.contains("100 messages per minute"),
            "{stdout}"
        );
        assert_eq!(
            (
                provider.get_exchanges(MockStage::Auth).len(),
                provider.get_exchanges(MockStage::Mail).len()
            ),
            (1, 0)
        );
        assert!(!relay.resolve_path("spool").exists());
    }
}

#[test]
fn check_reports_failed_step_with_advice() {
    let (mut provider, plaintext_provider) =
        (start_tls_provider(MockTlsMode::Starttls), start_provider());
    let config = ConfigBuilder::new(&provider);
    let untrusted_config = config
        .clone()
        .with_upstream_keys("ca_file = 'other.ca'")
        .with_file("other.ca", plaintext_provider.certificates.ca.clone());
    assert_check_fails(untrusted_config.clone(), 78, "TLS", "`ca_file`");
    assert_check_fails(
        untrusted_config.with_upstream_keys(&format!("address = '{}'", plaintext_provider.address)),
        78,
        "TLS",
        "not offer STARTTLS",
    );
    assert_check_fails(
        config.clone().with_upstream_keys("tls = 'implicit'"),
        69,
        "TLS",
        "matches the port",
    );
    assert!(provider.get_exchanges(MockStage::Auth).is_empty());

    assert_check_fails(
        config.clone().with_upstream_keys("username = 'other'"),
        77,
        "login",
        "`username`",
    );
    set_stage_action(
        &provider,
        MockStage::Auth,
        MockAction::from_reply("454 4.7.0 Later"),
    );
    assert_check_fails(config.clone(), 75, "login", "454 4.7.0 Later");
    provider.stop_server();
    assert_check_fails(config, 69, "connection", "firewall");
}

#[test]
fn check_continues_after_failed_upstream() {
    let (mut stopped_provider, running_provider) =
        (start_provider(), start_tls_provider(MockTlsMode::Starttls));
    stopped_provider.stop_server();
    let output = run_check(ConfigBuilder::new(&stopped_provider).add_upstream(&running_provider));
    assert!(
        output.exit_code == 69 && output.stdout.contains("as app"),
        "{output:#?}"
    );
}

#[test]
fn check_redacts_password_echoed_by_provider() {
    let provider = start_tls_provider(MockTlsMode::Starttls);
    provider.set_script(|stage, session| match stage {
        MockStage::Auth => MockAction::from_reply(format!(
            "535 5.7.8 Not {} in {}",
            session.secret, session.command
        )),
        _ => MockAction::Default,
    });
    assert_check_fails(
        ConfigBuilder::new(&provider),
        77,
        "login",
        "Not *** in AUTH PLAIN ***",
    );

    let login = Some(("app", "hunter2hunter2"));
    let provider = start_provider_with_config(MockProviderConfig {
        credentials: login,
        auth_mechanisms: &["LOGIN"],
        ..MockProviderConfig::default()
    });
    let echo_action = MockAction::from_reply("535 5.7.8 Not aHVudGVyMmh1bnRlcjI=");
    set_stage_action(&provider, MockStage::Auth, echo_action);
    assert_check_fails(ConfigBuilder::new(&provider), 77, "login", "Not ***");
}

#[test]
fn check_detects_invalid_file_before_connecting() {
    let provider = start_tls_provider(MockTlsMode::Starttls);
    let config = ConfigBuilder::new(&provider).with_file("empty", "\n");
    let listener_config = config
        .clone()
        .with_listener_keys("certificate_file = 'cert'\nkey_file = 'key'");
    let listener_config =
        listener_config.with_file("cert", provider.certificates.certificate.clone());
    for (config, expected_error) in [
        (
            config
                .clone()
                .with_upstream_keys("password_file = 'absent'"),
            "absent: No such file",
        ),
        (
            config.clone().with_upstream_keys("password_file = 'empty'"),
            "is empty",
        ),
        (
            config.with_upstream_keys("ca_file = 'empty'"),
            "no certificate",
        ),
        (
            listener_config.with_file("key", TestCertificates::generate_chain().unwrap().key),
            "cannot be used with",
        ),
    ] {
        let output = run_check(config);
        assert!(
            output.exit_code == 78 && output.stderr.contains(expected_error),
            "{output:#?}"
        );
    }
    TestRelay::new(ConfigBuilder::new(&provider))
        .run_cli(&["check", "--offline"])
        .expect_success();
    assert_eq!(provider.take_recording().connection_count, 0);
}
