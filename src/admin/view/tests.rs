//! Pins the JSON of the views, which the commands print and the control socket carries.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use regex_lite::Regex;
use scheduler::{
    Deferral, FlowId, HeaderSummary, MailEvent, MailEventKind, Message, MessageId, MonotonicTime,
    Recipient, RecipientState,
};
use strum::VariantArray;

use super::*;
use crate::clock::Clock;
use crate::config::Config;
use crate::events::record::{HistoryRecord, UnixMillis};

const COMMON_FIELDS: &str = concat!(
    r#""size":325,"login":"app","sender_name":null,"sender":"bounces@example.com","#,
    r#""from":"app@example.com","subject":"Hello","message_id":"<1@example.com>","#,
    r#""recipients":[{"address":"ann@example.net","state":"queued","reply":null}]"#,
);

fn build_message() -> Message {
    Message {
        id: MessageId {
            flow: FlowId(1 << 50),
            index: 7,
        },
        size: 325,
        login: Some("app".into()),
        sender: "bounces@example.com".into(),
        recipients: vec![Recipient::new("ann@example.net".into())],
        header_summary: HeaderSummary {
            from: "app@example.com".into(),
            subject: "Hello".into(),
            message_id: "<1@example.com>".into(),
            ..HeaderSummary::default()
        },
        ..Message::default()
    }
}

/// Returns the view of `message` as if it were received 100 s ago and is still in the queue.
fn build_queue_view(mut message: Message) -> MessageView {
    let config_text = "[[upstream]]\naddress = \"smtp.example.com\"\n";
    let config = Config::from_toml(config_text, Path::new("/etc/relay/config.toml")).unwrap();
    let spool_directory = tempfile::tempdir().unwrap();
    let stores = crate::storage::open_stores(spool_directory.path()).unwrap();
    let clock = Clock::from_store(stores.metadata).unwrap();
    message.received_at = MonotonicTime(clock.now().0.saturating_sub(Duration::from_secs(100)));
    MessageView::from_queue(message, false, None, &config, &clock)
}

#[test]
fn queue_json_is_stable() {
    let json = serde_json::to_string(&build_queue_view(build_message())).unwrap();
    let whole_second_time = Regex::new(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ").unwrap();
    let expected = [
        r#"{"id":"4000000000000000007","state":"queued","lane":"normal","received":"TIME","#,
        r#""age_seconds":100,"retry_in_seconds":null,"eta_seconds":null,"#,
        COMMON_FIELDS,
        "}",
    ];
    assert_eq!(whole_second_time.replace(&json, "TIME"), expected.concat());
    let decoded: MessageView = serde_json::from_str(&json).unwrap();
    assert_eq!(serde_json::to_string(&decoded).unwrap(), json);
}

#[test]
fn history_json_is_stable() {
    let event = MailEvent {
        occurred_at: MonotonicTime::ZERO,
        message: Arc::new(build_message()),
        sender: None,
        recipients: Vec::new(),
        kind: MailEventKind::Accepted,
    };
    let record = HistoryRecord::from_mail_event(&event, UnixMillis(1_250));
    let view = MessageView::from_history(&record.attributes, &[record.event]);
    let expected = [
        r#"{"id":"4000000000000000007","state":"queued","lane":"normal","#,
        r#""received":"1970-01-01T00:00:01.25Z","#,
        COMMON_FIELDS,
        r#","events":[{"at":"1970-01-01T00:00:01.25Z","event":"accepted","#,
        r#""recipients":["ann@example.net"],"upstream":null,"reply":null,"until":null,"#,
        r#""by":null,"times":1}]}"#,
    ];
    assert_eq!(serde_json::to_string(&view).unwrap(), expected.concat());
}

#[test]
fn state_names_are_stable() {
    let expected = "sending queued deferred scheduled held delivered failed expired deleted \
                    damaged aliased redirected";
    let expected = Vec::from_iter(expected.split(' '));
    let states = MessageState::VARIANTS;
    assert_eq!(
        Vec::from_iter(states.iter().map(ToString::to_string)),
        expected
    );
    assert_eq!(serde_json::json!(states), serde_json::json!(expected));
    assert_eq!(format!("{:9}|", MessageState::Held), "held     |");
}

#[test]
fn recipient_is_deferred_only_while_it_has_due_time() {
    for (due_at, expected) in [
        (
            MonotonicTime(Duration::from_secs(1)),
            MessageState::Deferred,
        ),
        (MonotonicTime::ZERO, MessageState::Queued),
    ] {
        let mut message = build_message();
        message.recipients[0].state = RecipientState::Pending(Deferral {
            attempt_count: 1,
            due_at,
            ..Deferral::default()
        });
        let view = build_queue_view(message);
        assert_eq!((view.state, view.recipients[0].state), (expected, expected));
    }
}
