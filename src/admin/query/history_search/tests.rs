//! Tests of the history search, and of the views that it returns.

use scheduler::{MailEventKind, MessageEdit, RecipientState, RefusalClass};

use super::*;
use crate::admin::view::MessageState;
use crate::events::history::test_fixture::*;
use crate::events::record::HistoryEventKind;

impl HistoryFixture {
    /// Returns all matches of the filter set by `configure_filter`, reading them page by page.
    fn find_messages(&self, configure_filter: impl FnOnce(&mut MessageFilter)) -> Vec<MessageView> {
        let mut query = HistoryQuery {
            limit: 700,
            ..HistoryQuery::default()
        };
        configure_filter(&mut query.filter);
        let mut views = Vec::new();
        loop {
            let page = search_history(self.directory.path(), &query).unwrap();
            views.extend(page.messages);
            query.cursor = page.next_cursor;
            if page.next_cursor.is_none() {
                return views;
            }
        }
    }

    fn find_by_recipient(&self, address: &str) -> Vec<MessageView> {
        self.find_messages(|filter| filter.to = Some(address.into()))
    }
}

fn list_event_kinds(view: &MessageView) -> Vec<HistoryEventKind> {
    view.events.iter().map(|event| event.event).collect()
}

#[test]
fn search_finds_message_by_each_filter_type() {
    let mut fixture = HistoryFixture::new();
    fixture.deliver_messages(0..17_000);
    fixture.write_events(&[build_accepted_event(&build_message(
        20_000,
        [format_user_address(5)],
    ))]);
    let list_subjects =
        |views: Vec<MessageView>| Vec::from_iter(views.into_iter().map(|view| view.subject));
    let search_all_fields = |text: &str| {
        list_subjects(fixture.find_messages(|filter| filter.anywhere = Some(text.into())))
    };

    let expected_subjects = ["Order 20000 has shipped", "Order 5 has shipped"];
    assert_eq!(
        list_subjects(fixture.find_by_recipient("USER5@example.net")),
        expected_subjects
    );
    assert_eq!(search_all_fields(" user5@Example.net "), expected_subjects);
    let id = build_numbered_message(16_999).id.to_string().to_lowercase();
    for text in [&id, "<16999@example.com>", "16999@example.com", "DER 16999"] {
        assert_eq!(
            search_all_fields(text),
            ["Order 16999 has shipped"],
            "{text}"
        );
    }
    assert_eq!(search_all_fields("nobody@example.net"), [""; 0]);
    assert_eq!(fixture.find_by_recipient("user1699*").len(), 11);
    let sender_matches =
        fixture.find_messages(|filter| filter.from = Some("bounces@example.com".into()));
    assert_eq!(sender_matches.len(), 17_001);
    assert_eq!(
        list_subjects(fixture.find_messages(|filter| filter.queued = true)),
        expected_subjects[..1]
    );
}

#[test]
fn history_indexes_recipients_without_accepted_event() {
    let mut fixture = HistoryFixture::new();
    let mut message = build_message(0, (0..3).map(format_user_address));
    fixture.write_events(&[build_sent_event(&mut message, 0..1)]);
    fixture.write_events(&[build_sent_event(&mut message, 1..2)]);
    fixture.write_events(&[build_edited_event(&message, MessageEdit::Delete)]);
    for number in 0..3 {
        let [view] = &fixture.find_by_recipient(&format_user_address(number))[..] else {
            panic!("expected exactly one message for recipient {number}");
        };
        assert_eq!(
            list_event_kinds(view),
            [
                HistoryEventKind::Sent,
                HistoryEventKind::Sent,
                HistoryEventKind::Deleted
            ]
        );
        let states = Vec::from_iter(view.recipients.iter().map(|recipient| recipient.state));
        assert_eq!(
            states,
            [
                MessageState::Delivered,
                MessageState::Delivered,
                MessageState::Deleted
            ]
        );
    }
}

#[test]
fn search_finds_alias_by_original_and_replacement_address() {
    let mut fixture = HistoryFixture::new();
    let mut message = build_message(0, ["root".into()]);
    fixture.write_events(&[build_accepted_event(&message)]);
    message.recipients[0].state = RecipientState::Aliased;
    message
        .recipients
        .push(scheduler::Recipient::new(format_user_address(1)));
    let replaced = build_event(&message, 0..1, MailEventKind::Replaced);
    fixture.write_events(&[replaced, build_sent_event(&mut message, 1..2)]);
    for address in ["root", "user1@example.net", "user1*"] {
        assert_eq!(
            fixture.find_by_recipient(address)[0].state,
            MessageState::Delivered
        );
    }
}

#[test]
fn history_merges_consecutive_requeues() {
    let mut fixture = HistoryFixture::new();
    let mut message = build_numbered_message(0);
    let kind = MailEventKind::Requeued {
        upstream: build_upstream_id(),
        class: RefusalClass::Throttle,
        reply: "451 Slow down".into(),
    };
    let requeues = vec![build_event(&message, 0..1, kind); 10];
    fixture.write_events(&requeues);
    let size = fixture.read_all_files().len();
    for _ in 0..99 {
        fixture.write_events(&requeues);
    }
    fixture.write_events(&[build_sent_event(&mut message, 0..1)]);
    let view = &fixture.find_by_recipient(&format_user_address(0))[0];
    assert_eq!(
        list_event_kinds(view),
        [HistoryEventKind::Requeued, HistoryEventKind::Sent]
    );
    assert_eq!(view.events[0].times, 1000);
    assert_eq!(fixture.read_all_files().len(), size);
}

#[test]
fn history_size_is_linear_in_recipient_count() {
    let mut fixture = HistoryFixture::new();
    let mut message = build_message(0, (0..10_000).map(format_user_address));
    fixture.write_events(&[build_accepted_event(&message)]);
    for part in 0..100 {
        fixture.write_events(&[build_sent_event(&mut message, part * 100..part * 100 + 100)]);
    }
    assert_eq!(
        fixture.find_by_recipient(&format_user_address(9999))[0].state,
        MessageState::Delivered
    );
    let size = fixture.read_all_files().len();
    assert!(
        size < 5 * 10_000 * format_user_address(9999).len(),
        "{size}"
    );
}
