//! Validates recorded requests with the providers' Python SDKs. The SDKs only parse the requests
//! and open no connection.

use std::collections::BTreeMap;
use std::process::Command;

use serde_json::json;

use super::account::*;
use crate::harness::api::MockApiKind;
use crate::harness::*;

/// Passes every recorded request of `account` to the validator for `provider_name` in `sdks.py`,
/// and returns the request paths that the script prints.
fn validate_requests_with_sdk(account: &MockAccount, provider_name: &str) -> String {
    let serialize_request = |request: &api::MockApiRequest| {
        let headers: BTreeMap<_, _> = request
            .headers
            .keys()
            .map(|name| (name.as_str(), request.get_header(name.as_str())))
            .collect();
        json!({ "method": request.method, "path": request.path, "headers": headers, "body": String::from_utf8_lossy(&request.body) })
    };
    let requests: Vec<_> = account
        .api
        .get_requests()
        .iter()
        .map(serialize_request)
        .collect();
    let mut python = Command::new("python3");
    python
        .args([
            "-c",
            include_str!("sdks.py"),
            provider_name,
            USERNAME,
            API_KEY,
        ])
        .env("AWS_EC2_METADATA_DISABLED", "true");
    run_command(&mut python, json!(requests).to_string()).expect_success()
}

#[test]
#[ignore = "needs Python's messagebird-sdk"]
fn bird_sdk_models_accept_requests() {
    let account = MockAccount::new(MockApiKind::Bird);
    let relay = account.start_relay("https");
    relay.send_message(build_multipart_message());
    wait_for_accepted_count(&account.provider, 1);
    submit_messages_while_paused(&relay, || {
        relay
            .build_load_generator()
            .send_messages(0..100, |_| {
                build_multipart_message().with_header("Precedence: bulk")
            })
            .into_result()
            .unwrap();
    });
    wait_for_accepted_count(&account.provider, 101);
    assert_eq!(
        validate_requests_with_sdk(&account, "bird").trim(),
        "/v1/email/batches /v1/email/messages"
    );
}

#[test]
#[ignore = "needs Python's botocore"]
fn botocore_accepts_requests_and_computes_same_signature() {
    let account = MockAccount::new(MockApiKind::Ses);
    let relay = account.start_relay("https");
    relay.run_cli(&["check"]).expect_success();
    relay.send_message(build_multipart_message());
    wait_for_accepted_count(&account.provider, 1);
    assert_eq!(
        validate_requests_with_sdk(&account, "ses").trim(),
        "/v2/email/account /v2/email/outbound-emails"
    );
}
