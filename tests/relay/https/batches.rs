//! Delivery of a backlog through batch APIs.

use std::fs;
use std::time::Duration;

use super::account::*;
use crate::harness::api::{MockApiAction, MockApiKind};
use crate::harness::*;

fn build_bulk_message(number: usize) -> TestMessage {
    TestMessage::from_number(number).with_header("Precedence: bulk")
}

fn enqueue_backlog(
    relay: &TestRelay,
    message_count: usize,
    build_message: fn(usize) -> TestMessage,
) {
    let load_generator = LoadGenerator {
        connection_count: 8,
        ..relay.build_load_generator()
    };
    submit_messages_while_paused(relay, || {
        load_generator
            .send_messages(0..message_count, build_message)
            .into_result()
            .unwrap();
    });
}

fn list_smtp_numbers(account: &MockAccount) -> Vec<usize> {
    let mail = account.provider.get_messages();
    mail.iter()
        .filter(|mail| mail.username.is_some())
        .filter_map(RecordedMessage::parse_number)
        .collect()
}

#[test]
fn backlog_uses_batches_while_high_lane_and_signed_messages_use_smtp() {
    for kind in [MockApiKind::Bird, MockApiKind::Resend] {
        let account = MockAccount::new(kind);
        let relay = TestRelay::start_daemon(
            account
                .build_config("both")
                .with_upstream_keys("limits = ['10/1s']"),
        );
        enqueue_backlog(&relay, 300, |number| match number {
            150 => build_bulk_message(number).with_header("DKIM-Signature: v=1"),
            200 => build_bulk_message(number).with_high_priority(),
            _ => build_bulk_message(number),
        });
        wait_for_accepted_count(&account.provider, 300);
        assert_eq!(
            list_sorted_numbers(&account.provider),
            Vec::from_iter(0..300)
        );
        let smtp_numbers = list_smtp_numbers(&account);
        assert!(
            smtp_numbers.len() < 30 && smtp_numbers.contains(&150) && smtp_numbers.contains(&200),
            "{smtp_numbers:?}"
        );
    }
}

#[test]
fn batch_quota_is_learned_from_responses() {
    let build_per_second_quota = |quota| {
        Some(MockQuota::new(
            QuotaAlgorithm::Fixed,
            quota,
            Duration::from_secs(1),
        ))
    };
    let account = MockAccount::with_quotas(
        MockApiKind::Bird,
        build_per_second_quota(5),
        build_per_second_quota(2),
    );
    let relay = account.start_relay("https");
    enqueue_backlog(&relay, 600, build_bulk_message);
    wait_for_accepted_count(&account.provider, 600);
    assert_eq!(account.provider.count_throttled(), 0);
}

#[test]
fn invalid_message_does_not_fail_whole_batch() {
    let account = MockAccount::new(MockApiKind::Bird);
    let relay = account.start_relay("https");
    enqueue_backlog(&relay, 100, |number| match number {
        37 => build_bulk_message(number).with_recipients(["nobody@example.invalid"]),
        _ => build_bulk_message(number),
    });
    relay.wait_for_status("/failed", 1);
    wait_until("the sender receives a bounce", || {
        list_sorted_recipients(&account.provider).contains(&USERNAME.into())
    });
    relay.wait_for_status("/queued", 0);
    assert_eq!(
        list_sorted_numbers(&account.provider),
        Vec::from_iter((0..100).filter(|&number| number != 37))
    );
}

#[test]
fn retry_after_lost_response_and_crash_delivers_no_duplicates() {
    for message_count in [1, 100] {
        let account = MockAccount::new(MockApiKind::Bird);
        account.api.set_script(|request| {
            if request.body.is_empty() {
                MockApiAction::Default
            } else {
                MockApiAction::DropResponse
            }
        });
        let mut relay = account.start_relay("https");
        enqueue_backlog(&relay, message_count, build_bulk_message);
        wait_until("a request is repeated", || {
            account.list_send_requests().len() >= 2
        });
        relay.kill_daemon();
        account.api.set_script(|_| MockApiAction::Default);
        relay.restart_daemon();
        relay.wait_for_status("/queued", 0);
        assert_eq!(
            list_sorted_numbers(&account.provider),
            Vec::from_iter(0..message_count)
        );
    }
}

#[test]
fn large_batches_keep_peak_memory_below_128_mib() {
    let account = MockAccount::new(MockApiKind::Bird);
    let relay = account.start_relay("https");
    enqueue_backlog(&relay, 100, |number| {
        build_bulk_message(number).with_min_size(400_000)
    });
    wait_for_accepted_count(&account.provider, 100);
    let max_body_size = account
        .list_send_requests()
        .iter()
        .map(|request| request.body.len())
        .max()
        .unwrap();
    assert!(
        (15_000_000..=20_000_000).contains(&max_body_size),
        "{max_body_size}"
    );

    let process_status =
        fs::read_to_string(format!("/proc/{}/status", relay.daemon().get_pid())).unwrap();
    let peak_kib = process_status.lines().find_map(|line| {
        line.strip_prefix("VmHWM:")?
            .trim()
            .strip_suffix(" kB")?
            .parse::<usize>()
            .ok()
    });
    println!("peak memory: {peak_kib:?} KiB");
    assert!(peak_kib.unwrap() < 128 << 10);
}
