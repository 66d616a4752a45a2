//! The requests that the relay sends to each provider's API.

use std::process::Command;
use std::time::Duration;

use serde_json::json;

use super::account::*;
use super::stub::HttpStub;
use crate::harness::api::MockApiKind;
use crate::harness::*;

#[test]
fn every_api_delivers_only_to_envelope_recipients() {
    for kind in API_KINDS {
        let account = MockAccount::new(kind);
        let relay = account.start_relay("https");
        relay.send_message(build_multipart_message());
        wait_for_accepted_count(&account.provider, 1);
        assert_eq!(
            list_sorted_recipients(&account.provider),
            MULTIPART_RECIPIENTS,
            "{kind:?}"
        );
        assert_eq!(
            account.provider.take_recording().connection_count,
            0,
            "{kind:?} used SMTP"
        );
        assert!(!relay.read_log().contains(API_KEY));
    }
}

#[test]
fn raw_mime_api_receives_unmodified_message() {
    for kind in [MockApiKind::Graph, MockApiKind::Ses, MockApiKind::Mailgun] {
        let account = MockAccount::new(kind);
        let relay = account.start_relay("https");
        let message = TestMessage::from_number(1).with_min_size(700_000);
        relay.send_message(message.clone());
        wait_for_accepted_count(&account.provider, 1);
        assert!(
            account.provider.get_messages()[0]
                .content
                .ends_with(&message.content),
            "{kind:?}"
        );
    }
}

#[test]
fn bird_request_disables_tracking_and_templating_by_default() {
    let account = MockAccount::new(MockApiKind::Bird);
    let mut relay = account.start_relay("https");
    let send_and_get_options = |relay: &TestRelay, message_count| {
        relay.send_message(build_multipart_message());
        wait_for_accepted_count(&account.provider, message_count);
        let item = account.list_send_requests().pop().unwrap().parse_json();
        assert_eq!(item["subject"], "Grüße {{ name }}");
        assert_eq!(item["bcc"], json!([{ "email": "hidden@example.net" }]));
        json!([
            item["category"],
            item["track_opens"],
            item["track_clicks"],
            item["parameters"]
        ])
    };
    assert_eq!(
        send_and_get_options(&relay, 1),
        json!(["transactional", false, false, null])
    );
    assert!(
        relay.reload_config(
            account.build_config("https").with_upstream_keys(
                "category = 'marketing'\ntrack_opens = true\ntemplating = true"
            )
        )
    );
    assert_eq!(
        send_and_get_options(&relay, 2),
        json!(["marketing", true, false, {}])
    );
}

#[test]
fn bcc_only_message_is_sent_once_per_recipient() {
    for kind in [MockApiKind::Bird, MockApiKind::Resend] {
        let account = MockAccount::new(kind);
        let relay = account.start_relay("https");
        relay.send_message(TestMessage::from_number(1).with_recipients(MULTIPART_RECIPIENTS));
        wait_for_accepted_count(&account.provider, 3);
        assert_eq!(
            list_sorted_recipients(&account.provider),
            MULTIPART_RECIPIENTS
        );
    }
}

#[test]
fn unsupported_message_fails_and_logs_advice() {
    let signed_message = TestMessage::from_number(1).with_header("DKIM-Signature: v=1");
    for (kind, message, expected_advice) in [
        (MockApiKind::Bird, signed_message, "signed or encrypted"),
        (
            MockApiKind::Graph,
            TestMessage::from_number(1).with_min_size(3_300_000),
            "about 3 MB",
        ),
    ] {
        let account = MockAccount::new(kind);
        let relay = account.start_relay("https");
        relay.send_message(message);
        relay.wait_for_status("/failed", 1);
        relay.wait_for_log_text(expected_advice);
    }
}

#[test]
fn graph_requests_token_with_graph_scope() {
    let account = MockAccount::new(MockApiKind::Graph);
    TestRelay::new(account.build_config("https"))
        .run_cli(&["check"])
        .expect_success();
    assert!(
        account.list_token_requests()[0]
            .contains("scope=https%3A%2F%2Fgraph.microsoft.com%2F.default")
    );
}

#[test]
fn ses_delivery_is_paced_by_reported_rate() {
    let account = MockAccount::with_quotas(
        MockApiKind::Ses,
        Some(MockQuota::new(
            QuotaAlgorithm::Sliding,
            10,
            Duration::from_secs(1),
        )),
        None,
    );
    let relay = account.start_relay("https");
    let stdout = relay.run_cli(&["check"]).expect_success();
    assert!(
        stdout.contains("10 recipients per second") && stdout.contains("50000 left"),
        "{stdout}"
    );
    wait_until("the daemon also requests the quota", || {
        account.api.get_requests().len() >= 2
    });
    relay.send_messages(0..30);
    wait_for_accepted_count(&account.provider, 30);
    assert_eq!(account.provider.count_throttled(), 0);
}

/// Runs `check` with no access key in the configuration. The environment is cleared, so `variable`
/// is the only AWS variable that the command sees.
fn run_check_with_aws_chain(account: &MockAccount, variable: &str, value: &str) -> CommandOutput {
    let relay = TestRelay::new(
        account
            .build_config("https")
            .remove_upstream_key("username")
            .remove_upstream_key("password_file"),
    );
    let mut check_command = Command::new(BINARY);
    check_command
        .arg("check")
        .env_clear()
        .env("SMTP_PACER_CONFIG", relay.get_config_path());
    run_command(
        check_command
            .env("HOME", relay.resolve_path(""))
            .env(variable, value),
        "",
    )
}

#[test]
fn ses_uses_instance_role_credentials() {
    let account = MockAccount::new(MockApiKind::Ses);
    let role_credentials = json!({
        "Code": "Success", "AccessKeyId": USERNAME, "SecretAccessKey": API_KEY,
        "Token": "the-session", "Expiration": "2100-01-01T00:00:00Z",
    });
    let metadata_stub = HttpStub::start_server(move |_, line| {
        (
            200,
            if line.contains("/sender") {
                role_credentials.to_string()
            } else {
                "sender".into()
            },
        )
    });
    let endpoint = format!("http://{}", metadata_stub.address);
    run_check_with_aws_chain(&account, "AWS_EC2_METADATA_SERVICE_ENDPOINT", &endpoint)
        .expect_success();
    assert_eq!(
        account.api.get_requests()[0].get_header("x-amz-security-token"),
        "the-session"
    );

    let output = run_check_with_aws_chain(&account, "AWS_EC2_METADATA_DISABLED", "true");
    assert!(
        output.exit_code != 0 && output.stdout.contains("found no AWS credentials"),
        "{output:#?}"
    );
}

#[test]
fn check_probes_each_api_without_sending() {
    for kind in API_KINDS {
        let account = MockAccount::new(kind);
        let stdout = TestRelay::new(account.build_config("https"))
            .run_cli(&["check"])
            .expect_success();
        assert!(stdout.contains("ok      API"), "{stdout}");
        assert_eq!(
            (
                account.api.get_requests().len(),
                account.list_send_requests().len()
            ),
            (1, 0)
        );
    }
    for kind in [MockApiKind::Bird, MockApiKind::Resend, MockApiKind::Mailgun] {
        let account = MockAccount::new(kind);
        let output = TestRelay::new(account.build_config("https").with_file("key", "wrong"))
            .run_cli(&["check"]);
        assert!(
            output.exit_code == 77 && output.stdout.contains("FAILED  API"),
            "{output:#?}"
        );
    }
}

#[test]
fn check_suggests_https_when_smtp_is_unreachable() {
    let mut account = MockAccount::new(MockApiKind::Bird);
    account.provider.stop_server();
    let output = TestRelay::new(account.build_config("smtp")).run_cli(&["check"]);
    assert!(
        output.exit_code == 69 && output.stdout.contains("transport = \"https\""),
        "{output:#?}"
    );
}
