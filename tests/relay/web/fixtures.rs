//! Configurations, providers and relays shared by the web tests.

use std::net::SocketAddr;

use crate::harness::*;

pub const MARKUP_UPSTREAM_NAME: &str = r#"<i>"odd"\name"#;
pub const PASSWORD: &str = "correct horse";

pub fn build_web_config(provider: &MockProvider) -> ConfigBuilder {
    build_web_config_with_keys(provider, "")
}

/// Returns a configuration with the web server on an ephemeral port and `keys` added to
/// `[metrics]`.
pub fn build_web_config_with_keys(provider: &MockProvider, keys: &str) -> ConfigBuilder {
    ConfigBuilder::new(provider)
        .with_global_keys(&format!("[metrics]\naddress = '127.0.0.1:0'\n{keys}"))
        .with_upstream_keys("name = 'mock'")
}

/// Returns `[metrics]` keys that define the read-write login `ops` and the read-only viewer
/// `support`, both with `PASSWORD`.
pub fn build_account_keys() -> String {
    let mut command = std::process::Command::new(BINARY);
    let hash = run_command(command.arg("hash-password"), PASSWORD).expect_success();
    let hash = hash.trim();
    format!("logins = {{ ops = '{hash}' }}\nviewers = {{ support = '{hash}' }}")
}

/// Returns the address in the most recent `console url=` entry of the log.
pub fn get_web_address(relay: &TestRelay) -> SocketAddr {
    let log = relay.read_log();
    let (_, url) = log.rsplit_once("console url=").unwrap();
    let authority = url.split('/').nth(2).unwrap();
    authority.replace("localhost", "127.0.0.1").parse().unwrap()
}

pub fn create_login_link(relay: &TestRelay) -> String {
    relay.run_cli(&["console"]).expect_success().trim().into()
}

pub fn start_provider_rejecting_user(number: usize) -> MockProvider {
    let provider = start_provider();
    let address = format!("user{number}@example.net");
    reject_recipients(&provider, &[(&address, UNKNOWN_USER_REPLY)]);
    provider
}

/// Starts a relay whose upstream is named `MARKUP_UPSTREAM_NAME` and refuses every message with a
/// reply that contains HTML and email addresses.
pub fn start_refused_relay(provider: &MockProvider) -> TestRelay {
    start_refused_relay_with_name(provider, MARKUP_UPSTREAM_NAME)
}

pub fn start_refused_relay_with_name(provider: &MockProvider, name: &str) -> TestRelay {
    let reply = r#"530 5.7.0 Authentication required <img src=x> for <"ann smith"@example.com>, see https://help.example.com/530?user=bob@example.net"#;
    set_stage_action(provider, MockStage::Mail, MockAction::from_reply(reply));
    let config = build_web_config(provider).with_global_keys("alert_after = '1ms'");
    let upstream_keys = format!("name = '{name}'\nlimits = ['100/m', '5MB/h']");
    let relay = TestRelay::start_daemon(config.with_upstream_keys(&upstream_keys));
    relay.send_messages(0..3);
    relay.wait_for_status("/problems/0/kind", "refusal");
    relay
}

/// Starts a relay with one queued message, which `provider` has throttled for ten minutes.
pub fn start_throttled_relay(provider: &MockProvider) -> TestRelay {
    let reply = "452 4.3.1 Rate limit exceeded, retry in 600 seconds";
    set_stage_action(provider, MockStage::Mail, MockAction::from_reply(reply));
    let relay = TestRelay::start_daemon(build_web_config(provider));
    relay.send_messages([0]);
    relay.wait_for_status("/upstreams/0/state", "throttled");
    relay
}

/// Starts a paused relay and queues one test message for each of `numbers`.
pub fn start_paused_relay(config: ConfigBuilder, numbers: std::ops::Range<usize>) -> TestRelay {
    let relay = TestRelay::start_paused_daemon(config);
    relay.send_messages(numbers);
    relay
}

pub fn build_message(from: &str, to: &str, subject: &str) -> TestMessage {
    TestMessage {
        sender: from.into(),
        recipients: vec![to.into()],
        content: format!(
            "From: {from}\r\nTo: {to}\r\nSubject: {subject}\r\n\r\nA private body.\r\n"
        )
        .into(),
    }
}
