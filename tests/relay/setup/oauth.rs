//! XOAUTH2 authentication with a mock token server on loopback.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};

use crate::harness::*;
use crate::https::stub::HttpStub;

struct MockTokenServer(HttpStub);

impl MockTokenServer {
    /// Starts a server on loopback. `build_response` receives the 1-based request number and
    /// returns the JSON body. A body with an `error` key is sent with status 400.
    fn start_server(build_response: impl Fn(usize) -> Value + Send + 'static) -> MockTokenServer {
        MockTokenServer(HttpStub::start_server(move |number, _| {
            let body = build_response(number);
            (
                if body["error"].is_null() { 200 } else { 400 },
                body.to_string(),
            )
        }))
    }

    fn list_request_bodies(&self) -> Vec<String> {
        self.0.list_request_bodies()
    }

    fn build_config(&self, provider: &MockProvider, extra_keys: &str) -> ConfigBuilder {
        let oauth = format!(
            "[oauth]\ntoken_url = 'http://{}/token'\nclient_id = 'id'\nclient_secret_file = 'client'\n{extra_keys}",
            self.0.address
        );
        let config = ConfigBuilder::new(provider)
            .remove_upstream_key("password_file")
            .with_upstream_keys(&oauth);
        config
            .with_file("client", "client-secret\n")
            .with_file("refresh", "refresh-0\n")
    }
}

fn build_token_response(number: usize, lifetime_seconds: u64) -> Value {
    json!({
        "token_type": "Bearer",
        "access_token": format!("token-{number}"),
        "refresh_token": format!("refresh-{number}"),
        "expires_in": lifetime_seconds,
    })
}

fn start_provider_with_token(token: &'static str) -> MockProvider {
    start_provider_with_config(MockProviderConfig {
        tls: MockTlsMode::Starttls,
        credentials: Some(("me@example.com", token)),
        ..MockProviderConfig::default()
    })
}

fn list_submitted_tokens(provider: &MockProvider) -> Vec<String> {
    provider
        .get_exchanges(MockStage::Auth)
        .into_iter()
        .map(|event| event.session.secret)
        .collect()
}

#[test]
fn client_credentials_token_is_shared_by_all_connections() {
    let (mut provider, server) = (
        start_provider_with_token("token-1"),
        MockTokenServer::start_server(|number| build_token_response(number, 3600)),
    );
    let relay = TestRelay::start_daemon(server.build_config(&provider, "scope = 'send'"));
    relay.send_messages(0..10);
    relay.wait_for_status("/queued", 0);
    restart_provider(&mut provider);
    relay.send_messages(10..11);
    wait_for_accepted_count(&provider, 11);
    assert!(list_submitted_tokens(&provider).len() > 1);
    assert_eq!(
        server.list_request_bodies(),
        ["grant_type=client_credentials&client_id=id&client_secret=client-secret&scope=send"]
    );
}

#[test]
fn access_token_is_renewed_before_expiry_with_latest_refresh_token() {
    let (mut provider, server) = (
        start_provider_with_token(""),
        MockTokenServer::start_server(|number| build_token_response(number, 4)),
    );
    set_stage_action(&provider, MockStage::Auth, MockAction::from_reply("235 Ok"));
    let relay =
        TestRelay::start_daemon(server.build_config(&provider, "refresh_token_file = 'refresh'"));
    relay.send_messages(0..1);
    relay.wait_for_status("/queued", 0);
    restart_provider(&mut provider);
    // Sleep for three quarters of the token's 4 s lifetime.
    thread::sleep(Duration::from_secs(3));
    relay.send_messages(1..2);
    wait_for_accepted_count(&provider, 2);
    assert_eq!(list_submitted_tokens(&provider).last().unwrap(), "token-2");
    for (number, form) in server.list_request_bodies().iter().enumerate() {
        assert!(
            form.starts_with(&format!(
                "grant_type=refresh_token&refresh_token=refresh-{number}&"
            )),
            "{form}"
        );
    }
}

#[test]
fn token_rejected_with_challenge_is_replaced() {
    let (provider, server) = (
        start_provider_with_token("token-2"),
        MockTokenServer::start_server(|number| build_token_response(number, 3600)),
    );
    provider.set_script(|stage, session| match stage {
        MockStage::Auth if session.secret == "token-1" => {
            MockAction::from_reply("334 eyJzdGF0dXMiOiI0MDEifQ==")
        }
        MockStage::Other => MockAction::from_reply("535 5.7.8 Not accepted"),
        _ => MockAction::Default,
    });
    let relay = TestRelay::start_daemon(server.build_config(&provider, ""));
    relay.send_messages(0..1);
    wait_for_accepted_count(&provider, 1);
    assert_eq!(list_submitted_tokens(&provider), ["token-1", "token-2"]);
    assert_eq!(
        provider.get_exchanges(MockStage::Other)[0].session.command,
        ""
    );
}

#[test]
fn messages_stay_queued_while_token_request_fails() {
    let response = Arc::new(Mutex::new(
        json!({"error": "invalid_client", "error_description": "Not client-secret, nor 1%2F%2Frefresh"}),
    ));
    let shared_response = response.clone();
    let (provider, server) = (
        start_provider_with_token("token-1"),
        MockTokenServer::start_server(move |_| shared_response.lock().unwrap().clone()),
    );
    let relay = TestRelay::start_daemon(
        server
            .build_config(&provider, "refresh_token_file = 'refresh'")
            .with_file("refresh", "1//refresh")
            .with_global_keys("[retry]\nupstream_longest = '1s'"),
    );
    relay.send_messages(0..3);
    relay.wait_for_status("/upstreams/0/state", "refused");
    let check_output = relay.run_cli(&["check"]);
    assert!(
        check_output.exit_code == 78
            && check_output
                .stdout
                .contains("invalid_client: Not ***, nor ***"),
        "{check_output:#?}"
    );

    *response.lock().unwrap() = build_token_response(1, 3600);
    wait_for_accepted_count(&provider, 3);
    assert_eq!(list_sorted_numbers(&provider), [0, 1, 2]);
    assert!(!relay.read_log().contains("client-secret") && !relay.read_log().contains("token-1"));
}

#[test]
fn rotated_refresh_token_persists_until_token_file_changes() {
    let provider = start_provider_with_token("");
    set_stage_action(&provider, MockStage::Auth, MockAction::from_reply("235 Ok"));
    let server = MockTokenServer::start_server(|number| build_token_response(number, 3600));
    let config = server
        .build_config(&provider, "refresh_token_file = 'refresh'")
        .with_upstream_keys("connections = 1");
    let mut relay = TestRelay::start_daemon(config.clone());
    let deliver_message = |relay: &TestRelay| {
        relay.send_messages(0..1);
        relay.wait_for_status("/queued", 0);
    };
    deliver_message(&relay);
    assert!(relay.reload_config(config.clone().with_upstream_keys("max_recipients = 9")));
    deliver_message(&relay);
    relay.restart_daemon();
    deliver_message(&relay);
    relay.write_config(config.with_file("refresh", "refresh-new"));
    relay.run_cli(&["check"]).expect_success();

    let forms = server.list_request_bodies();
    let refresh_tokens: Vec<_> = forms
        .iter()
        .filter_map(|form| form.split(['=', '&']).nth(3))
        .collect();
    assert_eq!(
        refresh_tokens,
        ["refresh-0", "refresh-1", "refresh-2", "refresh-new"]
    );
    let files = fs::read_dir(relay.resolve_path("spool")).unwrap().flatten();
    let token_files = files.filter(|file| file.path().extension() == Some("token".as_ref()));
    let modes: Vec<_> = token_files
        .map(|file| file.metadata().unwrap().permissions().mode() & 0o777)
        .collect();
    assert_eq!(modes, [0o600; 2]);
}

#[test]
fn check_distinguishes_token_server_outage_from_expired_secret() {
    let provider = start_provider_with_token("token-1");
    let expired_response = json!({"error": "invalid_client", "error_description": "AADSTS7000222: The keys are too old."});
    for (status, body, expected_code, expected_text) in [
        (503, "<html>".into(), 69, "HTTP status 503"),
        (
            401,
            expired_response.to_string(),
            78,
            "the client secret has expired",
        ),
    ] {
        let server = MockTokenServer(HttpStub::start_server(move |_, _| (status, body.clone())));
        let output = TestRelay::new(server.build_config(&provider, "")).run_cli(&["check"]);
        assert!(
            output.exit_code == expected_code && output.stdout.contains(expected_text),
            "{output:#?}"
        );
    }
}
