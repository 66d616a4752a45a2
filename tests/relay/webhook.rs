//! Webhook delivery to an endpoint that accepts events, rejects them or never responds.

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::{Arc, Mutex};

use axum::Router;
use axum::http::{HeaderMap, StatusCode};
use serde_json::{Value, json};
use tokio::sync::oneshot;

use crate::harness::*;
use crate::history::{get_problem_text, has_text_in_spool_files, start_rejecting_provider};

const WEBHOOK_SECRET: &str = "whsec_c210cC1wYWNlcidzIG93biB0ZXN0IHNlY3JldCEhIQ==";

#[derive(Clone)]
struct ReceivedWebhook {
    headers: BTreeMap<String, String>,
    body: String,
    is_accepted: bool,
}

/// Maps a request body to the response status code. `None` means that the endpoint never responds.
type WebhookResponder = fn(&str) -> Option<u16>;

struct MockWebhookEndpoint {
    port: u16,
    state: Arc<Mutex<(WebhookResponder, Vec<ReceivedWebhook>)>>,
    _shutdown_sender: oneshot::Sender<()>,
}

impl MockWebhookEndpoint {
    fn start_server(responder: WebhookResponder) -> MockWebhookEndpoint {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let port = listener.local_addr().unwrap().port();
        let state = Arc::new(Mutex::new((responder, Vec::new())));
        let shared_state = state.clone();
        let handle_request = async move |headers: HeaderMap, body: String| {
            let status = shared_state.lock().unwrap().0(&body);
            let headers = headers.iter();
            let headers =
                headers.map(|(name, value)| (name.to_string(), value.to_str().unwrap().into()));
            let request = ReceivedWebhook {
                headers: headers.collect(),
                body,
                is_accepted: status == Some(204),
            };
            shared_state.lock().unwrap().1.push(request);
            match status {
                Some(status) => StatusCode::from_u16(status).unwrap(),
                None => std::future::pending().await,
            }
        };
        let router = Router::new().route("/events", axum::routing::post(handle_request));
        let (shutdown_sender, shutdown_receiver) = oneshot::channel();
        std::thread::spawn(move || {
            let mut runtime = tokio::runtime::Builder::new_current_thread();
            runtime.enable_all().build().unwrap().block_on(async {
                let listener = tokio::net::TcpListener::from_std(listener).unwrap();
                tokio::spawn(axum::serve(listener, router).into_future());
                shutdown_receiver.await.ok();
            });
        });
        MockWebhookEndpoint {
            port,
            state,
            _shutdown_sender: shutdown_sender,
        }
    }

    fn build_config(&self, provider: &MockProvider, extra_keys: &str) -> ConfigBuilder {
        let url = format!("http://127.0.0.1:{}/events?token=hush", self.port);
        ConfigBuilder::new(provider).with_file("hook.key", WEBHOOK_SECRET).with_global_keys(&format!(
            "alert_after = '1s'\n[webhook]\nurl = '{url}'\nsecret_file = 'hook.key'\n{extra_keys}"
        ))
    }

    fn set_responder(&self, responder: WebhookResponder) {
        self.state.lock().unwrap().0 = responder;
    }

    fn list_requests(&self) -> Vec<ReceivedWebhook> {
        self.state.lock().unwrap().1.clone()
    }

    /// Waits until the endpoint has accepted at least `event_count` distinct events, and returns
    /// their bodies.
    #[track_caller]
    fn wait_for_accepted_events(&self, event_count: usize) -> Vec<Value> {
        let collect_accepted_events = || -> BTreeMap<String, Value> {
            let requests = self
                .list_requests()
                .into_iter()
                .filter(|request| request.is_accepted);
            let parse_body =
                |request: &ReceivedWebhook| serde_json::from_str(&request.body).unwrap();
            requests
                .map(|request| (request.headers["webhook-id"].clone(), parse_body(&request)))
                .collect()
        };
        wait_until(&format!("{event_count} events are accepted"), || {
            collect_accepted_events().len() >= event_count
        });
        collect_accepted_events().into_values().collect()
    }
}

#[test]
fn webhook_sends_only_failures_and_expiries_by_default_without_history() {
    let (provider, endpoint) = (
        start_rejecting_provider(),
        MockWebhookEndpoint::start_server(|_| Some(204)),
    );
    let extra_keys = "[history]\nkeep = '0s'\n[max_age]\nhigh = '1ms'";
    let relay = TestRelay::start_daemon(endpoint.build_config(&provider, extra_keys));
    let recipients = ["ann@example.net", "full@example.net", "gone@example.net"];
    relay.send_message(TestMessage::from_number(7).with_recipients(recipients));
    let failure_event = &endpoint.wait_for_accepted_events(1)[0];
    assert_eq!(failure_event["type"], "mail.failed");
    let data = &failure_event["data"];
    assert_eq!(data["recipients"], json!(["gone@example.net"]));
    assert_eq!(data["reply"], "550 5.1.1 No such user");
    assert_eq!(data["message_id"], "<7@example.com>");
    assert_eq!(data["cause"], "refused");

    submit_messages_while_paused(&relay, || {
        relay.send_message(TestMessage::from_number(8).with_high_priority());
    });
    let events = endpoint.wait_for_accepted_events(2);
    assert_eq!(events.len(), 2);
    assert!(
        events
            .iter()
            .any(|event| event["data"]["cause"] == "expired")
    );
}

#[test]
fn webhook_sends_sent_and_deferred_events_when_configured() {
    let (provider, endpoint) = (
        start_rejecting_provider(),
        MockWebhookEndpoint::start_server(|_| Some(204)),
    );
    let relay =
        TestRelay::start_daemon(endpoint.build_config(&provider, "events = ['Sent', 'deferred']"));
    let recipients = ["ann@example.net", "full@example.net", "gone@example.net"];
    relay.send_message(TestMessage::from_number(0).with_recipients(recipients));
    let mut events = endpoint.wait_for_accepted_events(3);
    events.sort_by_key(|event| event["type"].to_string());
    let summarize_event = |event: &Value| {
        let data = &event["data"];
        json!([
            event["type"],
            data["recipients"],
            data["retry_at"].is_string()
        ])
    };
    assert_eq!(
        Vec::from_iter(events.iter().map(summarize_event)),
        [
            json!(["mail.deferred", ["full@example.net"], true]),
            json!(["mail.sent", ["ann@example.net"], false]),
            // The bounce for the rejected recipient.
            json!(["mail.sent", ["app@example.com"], false]),
        ]
    );
}

#[test]
fn failing_endpoint_raises_problem_without_delaying_delivery_and_events_survive_crash() {
    let (provider, endpoint) = (
        start_provider(),
        MockWebhookEndpoint::start_server(|_| Some(503)),
    );
    let mut relay = TestRelay::start_daemon(endpoint.build_config(&provider, "events = ['sent']"));
    relay.send_messages(0..100);
    relay.wait_for_status("/queued", 0);
    wait_until("the status reports HTTP 503", || {
        get_problem_text(&relay, "webhook").contains("503")
    });
    assert!(
        endpoint.list_requests().len() < 30,
        "expected fewer than 30 requests with backoff"
    );
    assert!(!(get_problem_text(&relay, "webhook") + &relay.read_log()).contains("hush"));

    relay.kill_daemon();
    endpoint.set_responder(|_| Some(204));
    relay.restart_daemon();
    endpoint.wait_for_accepted_events(100);
    wait_until("the webhook problem clears", || {
        get_problem_text(&relay, "webhook").is_empty()
    });
    let requests = endpoint.list_requests();
    let is_same_event = |request: &&ReceivedWebhook| {
        request.headers["webhook-id"] == requests[0].headers["webhook-id"]
    };
    let last_retry = requests.iter().rfind(is_same_event).unwrap();
    assert!(last_retry.is_accepted && last_retry.body == requests[0].body);
}

#[test]
fn unresponsive_endpoint_blocks_neither_delivery_nor_shutdown() {
    let (provider, endpoint) = (
        start_provider(),
        MockWebhookEndpoint::start_server(|_| None),
    );
    let mut relay = TestRelay::start_daemon(endpoint.build_config(&provider, "events = ['sent']"));
    relay.send_messages(0..1);
    wait_until("the endpoint receives a request", || {
        !endpoint.list_requests().is_empty()
    });
    relay.send_messages(1..50);
    relay.wait_for_status("/queued", 0);
    relay.stop_daemon();
    endpoint.set_responder(|_| Some(204));
    relay.restart_daemon();
    assert_eq!(endpoint.wait_for_accepted_events(50).len(), 50);
}

#[test]
fn rejected_event_does_not_block_others_and_forget_erases_it() {
    let reject_user0: WebhookResponder =
        |body| Some(if body.contains("user0@") { 400 } else { 204 });
    let (provider, endpoint) = (
        start_provider(),
        MockWebhookEndpoint::start_server(reject_user0),
    );
    let relay = TestRelay::start_daemon(endpoint.build_config(&provider, "events = ['sent']"));
    relay.send_messages(0..1);
    wait_until("the status reports HTTP 400", || {
        get_problem_text(&relay, "webhook").contains("400")
    });
    relay.send_messages(1..40);
    endpoint.wait_for_accepted_events(39);
    assert!(has_text_in_spool_files(&relay, "webhook", "user0@"));
    let output = relay.run_cli(&["history", "forget", "--to", "user0@example.net"]);
    assert!(output.expect_success().contains("Webhook events: 1."));
    assert!(!has_text_in_spool_files(&relay, "webhook", "user0@"));
    wait_until("the webhook problem clears", || {
        get_problem_text(&relay, "webhook").is_empty()
    });
}

#[test]
fn invalid_webhook_config_is_rejected_and_removal_clears_problem() {
    let (provider, endpoint) = (
        start_provider(),
        MockWebhookEndpoint::start_server(|_| Some(500)),
    );
    let build_config = |extra_keys| endpoint.build_config(&provider, extra_keys);
    let mut relay = TestRelay::start_daemon(build_config("events = ['sent']"));
    assert!(!relay.reload_config(build_config("").with_file("hook.key", "hunter2")));
    assert!(relay.read_log().contains("openssl rand") && !relay.read_log().contains("hunter2"));
    assert!(!relay.reload_config(build_config("events = ['opened']")));
    relay.write_config(build_config("events = ['sent']"));
    relay.send_messages(0..1);
    wait_until("the status reports a webhook problem", || {
        !get_problem_text(&relay, "webhook").is_empty()
    });
    assert!(relay.reload_config(ConfigBuilder::new(&provider)));
    wait_until("the webhook problem clears", || {
        get_problem_text(&relay, "webhook").is_empty()
    });
}

#[test]
#[ignore = "needs Python's standardwebhooks"]
fn standardwebhooks_library_accepts_signature_and_rejects_tampered_body() {
    let (provider, endpoint) = (
        start_provider(),
        MockWebhookEndpoint::start_server(|_| Some(204)),
    );
    let relay = TestRelay::start_daemon(endpoint.build_config(&provider, "events = ['sent']"));
    relay.send_message(TestMessage::from_number(0).with_sender("zoe@bücher.example"));
    endpoint.wait_for_accepted_events(1);
    let ReceivedWebhook { headers, body, .. } = &endpoint.list_requests()[0];
    let verify_signature = |body: &str| {
        let script = "import json, sys, standardwebhooks\n\
            standardwebhooks.Webhook(sys.argv[1]).verify(sys.stdin.buffer.read(), json.loads(sys.argv[2]))";
        let mut python = Command::new(std::env::var_os("PYTHON").unwrap_or("python3".into()));
        run_command(
            python.args(["-c", script, WEBHOOK_SECRET, &json!(headers).to_string()]),
            body,
        )
    };
    verify_signature(body).expect_success();
    let tampered_output = verify_signature(&body.replace("mail.sent", "mail.failed"));
    assert!(
        tampered_output.stderr.contains("No matching signature"),
        "{tampered_output:?}"
    );
}
