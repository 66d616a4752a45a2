//! Replay of an unconfirmed request after a change to its settings or its members.

use std::collections::HashMap;

use super::account::*;
use crate::harness::api::{MockApiAction, MockApiKind};
use crate::harness::*;

const REWRITTEN_SENDER: &str = "rewritten@example.com";

/// Starts a relay, and loses every response until it has repeated a request with `message_count`
/// messages.
fn start_with_unconfirmed_request(message_count: usize) -> (MockAccount, TestRelay) {
    let account = MockAccount::new(MockApiKind::Bird);
    account.api.set_script(|request| {
        if request.body.is_empty() {
            MockApiAction::Default
        } else {
            MockApiAction::DropResponse
        }
    });
    let relay = account.start_relay("https");
    submit_messages_while_paused(&relay, || {
        // Bulk mail uses the batch endpoint, and high-priority mail does not.
        let build_message = move |number| match message_count {
            1 => TestMessage::from_number(number).with_high_priority(),
            _ => TestMessage::from_number(number).with_header("Precedence: bulk"),
        };
        let report = relay
            .build_load_generator()
            .send_messages(0..message_count, build_message);
        report.into_result().unwrap();
    });
    let expected_path = if message_count == 1 {
        "/messages"
    } else {
        "/batches"
    };
    wait_until("a request is repeated", || {
        let requests = account.list_send_requests();
        requests
            .iter()
            .filter(|request| request.path.ends_with(expected_path))
            .count()
            >= 2
    });
    (account, relay)
}

/// Calls `apply_config` with a configuration that changes `track_opens` and `[rewrite]` while a
/// request with `message_count` messages is unconfirmed. Asserts that the request is replayed
/// unchanged, and that only later mail uses the new settings.
fn assert_replay_is_unchanged(
    message_count: usize,
    apply_config: fn(&mut TestRelay, ConfigBuilder),
) {
    let (account, mut relay) = start_with_unconfirmed_request(message_count);
    let changed_config = account
        .build_config("https")
        .with_upstream_keys("track_opens = true")
        .with_global_keys(&format!("[rewrite]\nfrom = '{REWRITTEN_SENDER}'"));
    apply_config(&mut relay, changed_config);
    account.api.set_script(|_| MockApiAction::Default);

    wait_until("the queue is empty", || {
        assert_one_body_per_key(&account);
        relay.get_status()["queued"] == 0
    });
    assert_one_body_per_key(&account);
    assert_eq!(
        list_sorted_numbers(&account.provider),
        Vec::from_iter(0..message_count)
    );
    assert_eq!(relay.get_status()["failed"], 0);

    relay.send_messages([message_count]);
    relay.wait_for_status("/queued", 0);
    let request = account.list_send_requests().pop().unwrap();
    let body: serde_json::Value = serde_json::from_slice(&request.body).unwrap();
    assert_eq!(body["track_opens"], true);
    assert_eq!(body["from"]["email"], REWRITTEN_SENDER);
}

/// Asserts that no idempotency key was reused with another body, to which the provider responds
/// with 409.
fn assert_one_body_per_key(account: &MockAccount) {
    let mut bodies = HashMap::new();
    for request in &account.list_send_requests() {
        let key = request.get_header("idempotency-key");
        let first_body = bodies.entry(key).or_insert(&request.body);
        assert!(**first_body == request.body, "key {key} has two bodies");
    }
}

fn reload_relay(relay: &mut TestRelay, config: ConfigBuilder) {
    assert!(relay.reload_config(config));
}

fn restart_relay(relay: &mut TestRelay, config: ConfigBuilder) {
    relay.stop_daemon();
    relay.write_config(config);
    relay.restart_daemon();
}

#[test]
fn single_request_is_replayed_unchanged_after_reload() {
    assert_replay_is_unchanged(1, reload_relay);
}

#[test]
fn single_request_is_replayed_unchanged_after_restart() {
    assert_replay_is_unchanged(1, restart_relay);
}

#[test]
fn batch_is_replayed_unchanged_after_reload() {
    assert_replay_is_unchanged(100, reload_relay);
}

#[test]
fn batch_is_replayed_unchanged_after_restart() {
    assert_replay_is_unchanged(100, restart_relay);
}

#[test]
fn deleting_batch_member_causes_no_duplicate() {
    for is_daemon_running in [true, false] {
        let (account, mut relay) = start_with_unconfirmed_request(100);
        if !is_daemon_running {
            relay.stop_daemon();
        }
        relay
            .run_cli(&["queue", "delete", "--to", "user7@example.net", "--yes"])
            .expect_success();
        if is_daemon_running {
            relay.stop_daemon();
        }
        account.api.set_script(|_| MockApiAction::Default);
        relay.restart_daemon();

        relay.wait_for_status("/queued", 0);
        assert_one_body_per_key(&account);
        assert_eq!(
            list_sorted_numbers(&account.provider),
            Vec::from_iter(0..100),
            "is_daemon_running: {is_daemon_running}"
        );
        assert_eq!(relay.get_status()["failed"], 0);
    }
}
