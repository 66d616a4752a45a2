//! Console workflows for operators and support staff: search, retry, hold, release and delete.

use super::console_client::ConsoleClient;
use super::fixtures::*;
use crate::harness::*;

#[test]
fn search_finds_sent_and_queued_messages_and_links_to_events() {
    let provider = start_provider();
    let relay = TestRelay::start_daemon(build_web_config(&provider));
    relay.send_message(build_message(
        "app@example.com",
        "ann@example.net",
        "Your invoice",
    ));
    relay.send_message(build_message(
        "app@example.com",
        "bob@example.net",
        "Welcome",
    ));
    relay.wait_for_status("/upstreams/0/outcomes/sent", 2);
    relay.pause_sending();
    relay.send_message(build_message(
        "app@example.com",
        "ann@example.net",
        "A reminder",
    ));

    let mut operator = ConsoleClient::log_in_as_operator(&relay);
    let results_page = operator.get_page("mail?q=+Ann@example.net+");
    results_page
        .assert_contains_text("In the queue")
        .assert_contains_text("A reminder")
        .assert_omits_html("Welcome");
    assert_eq!(results_page.count_message_rows(), 2);
    let message_page = operator.follow_link(&results_page, "Your invoice");
    message_page
        .assert_contains_text("ann@example.net delivered")
        .assert_contains_text("sent through mock250 ");
    message_page
        .assert_omits_html("Delete")
        .assert_omits_html("private body");
    assert_eq!(operator.get_page("mail?q=invoi").count_message_rows(), 1);
    assert_eq!(
        operator.get_page("mail?list=history").count_message_rows(),
        3
    );
    operator
        .get_page("mail?q=nobody")
        .assert_contains_text("No messages.");
    assert_eq!(
        operator
            .get_page("message?id=0000000000001000000")
            .status_code,
        404
    );
}

#[test]
fn search_reports_disabled_history() {
    let provider = start_provider();
    let relay = start_paused_relay(
        build_web_config(&provider).with_global_keys("[history]\nkeep = '0s'"),
        0..1,
    );
    let mut operator = ConsoleClient::log_in_as_operator(&relay);
    let results_page = operator.get_page("mail?q=user0");
    results_page.assert_contains_text("The history is turned off");
    operator
        .follow_link(&results_page, "Message 0")
        .assert_contains_text("user0@example.net queued");
}

#[test]
fn console_shows_failure_reply_and_retries_message() {
    let provider = start_provider_rejecting_user(1);
    let relay = TestRelay::start_daemon(build_web_config(&provider));
    relay.send_messages(0..2);
    relay.wait_for_status("/failed", 1);
    let mut operator = ConsoleClient::log_in_as_operator(&relay);
    let overview = operator.get_page("");
    let failed_page = operator.follow_link(&overview, "Failed 1");
    failed_page
        .assert_contains_text("550 5.1.1 No such user")
        .assert_omits_html("Message 0");
    let message_page = operator.follow_link(&failed_page, "Message 1");

    reset_script(&provider);
    let message_page = operator.press_button(&message_page, "Retry");
    message_page
        .assert_contains_text("1 message retried.")
        .assert_contains_text("retried by ")
        .assert_contains_text(" (console)");
    wait_until("message 1 is delivered", || {
        list_message_numbers(&provider).contains(&1)
    });
    operator.get_page("").assert_omits_html("retried");
}

#[test]
fn console_retries_expired_messages_only_on_request() {
    let provider = start_provider();
    let relay = start_paused_relay(build_web_config(&provider), 0..0);
    relay.send_message(TestMessage::from_number(0).with_header("X-Pacer-Expires: 1s"));
    std::thread::sleep(std::time::Duration::from_secs(1));
    relay.run_cli(&["resume"]).expect_success();
    relay.wait_for_status("/failed", 1);
    let mut operator = ConsoleClient::log_in_as_operator(&relay);
    let failed_page = operator.get_page("mail?list=failed");
    let skipped_page = operator.press_button(&failed_page, "Retry all");
    skipped_page.assert_contains_text("Skipped 1 message that had expired");
    operator.press_button(&skipped_page, "Retry expired mail too");
    wait_until("message 0 is delivered", || {
        list_message_numbers(&provider).contains(&0)
    });
}

#[test]
fn console_lists_queue_despite_corrupt_history() {
    let provider = start_provider();
    let mut relay = start_paused_relay(build_web_config(&provider), 0..1);
    let mut operator = ConsoleClient::log_in_as_operator(&relay);
    assert_eq!(
        operator.get_page("mail?list=history").count_message_rows(),
        1
    );
    relay.stop_daemon();
    std::fs::write(relay.resolve_path("spool/history.db"), [b'x'; 8192]).unwrap();
    relay.restart_daemon();
    let mut operator = ConsoleClient::log_in_as_operator(&relay);
    let results_page = operator.get_page("mail?q=user0");
    operator
        .follow_link(&results_page, "Message 0")
        .assert_contains_text("user0@example.net queued");
}

#[test]
fn console_holds_and_releases_flood_and_toggles_pause() {
    let provider = start_provider();
    let relay = start_paused_relay(build_web_config(&provider), 0..1);
    for disk_number in 0..3 {
        let subject = format!("Disk {disk_number} & more is full");
        relay.send_message(build_message(
            "monitor@example.com",
            "ops@example.net",
            &subject,
        ));
    }
    let mut operator = ConsoleClient::log_in_as_operator(&relay);
    let top_page = operator.get_page("top");
    let flood_page = operator.follow_link(&top_page, "Disk * & more is full");
    operator
        .press_button(&flood_page, "Hold all")
        .assert_contains_text("3 messages held.");
    let overview = operator.get_page("");
    let overview = operator.press_button(&overview, "Resume sending");
    relay.wait_for_status("/queued", 0);
    assert_eq!(provider.count_accepted(), 1);

    let held_page = operator.follow_link(&overview, "Held 3");
    operator
        .press_button(&held_page, "Release all")
        .assert_contains_text("3 messages released.");
    wait_for_accepted_count(&provider, 4);
    operator
        .press_button(&overview, "Pause sending")
        .assert_contains_text("Sending is paused");
    assert_eq!(relay.get_status()["paused"], true);
}

#[test]
fn console_lists_and_releases_scheduled_messages() {
    let provider = start_provider();
    let relay = TestRelay::start_daemon(build_web_config(&provider));
    relay.send_message(TestMessage::from_number(0).with_header("X-Pacer-Send-At: 8h"));
    let mut operator = ConsoleClient::log_in_as_operator(&relay);
    let scheduled_page = operator.get_page("mail?list=scheduled");
    let message_page =
        operator.follow_link(scheduled_page.assert_contains_text("due in "), "Message 0");
    operator.press_button(&message_page, "Release");
    wait_for_accepted_count(&provider, 1);
}

#[test]
fn try_now_button_clears_retry_after() {
    let provider = start_provider();
    let relay = start_throttled_relay(&provider);
    reset_script(&provider);
    let mut operator = ConsoleClient::log_in_as_operator(&relay);
    let overview = operator.get_page("");
    operator.press_button(&overview, "Try now");
    wait_for_accepted_count(&provider, 1);
}

#[test]
fn console_delete_confirms_count_and_removes_only_counted_messages() {
    let provider = start_provider();
    let relay = start_paused_relay(build_web_config(&provider), 0..60);
    let mut operator = ConsoleClient::log_in_as_operator(&relay);
    let list_page = operator.get_page("mail?list=queued");
    assert_eq!(
        (
            list_page.count_message_rows(),
            operator
                .follow_link(&list_page, "Next page")
                .count_message_rows()
        ),
        (50, 10)
    );
    let stale_confirmation = operator.press_button(&list_page, "Delete all…");
    relay.send_messages([60]);
    let confirmation = operator.press_button(&list_page, "Delete all…");
    confirmation.assert_contains_text("Delete 61 messages for good?");
    relay.send_messages(61..63);
    assert_eq!(
        operator
            .press_button(&stale_confirmation, "Delete 60 messages")
            .status_code,
        409
    );
    assert_eq!(relay.get_status()["queued"], 63);

    let remaining_page = operator.press_button(&confirmation, "Delete 61 messages");
    remaining_page
        .assert_contains_text("61 messages deleted.")
        .assert_contains_text("Message 61")
        .assert_contains_text("Message 62");
    assert_eq!(
        operator
            .press_button(&confirmation, "Delete 61 messages")
            .status_code,
        409
    );
    assert_eq!(relay.get_status()["queued"], 2);
}

#[test]
fn invalid_selection_never_matches_all_messages() {
    let provider = start_provider();
    let relay = start_paused_relay(build_web_config(&provider), 0..1);
    let mut operator = ConsoleClient::log_in_as_operator(&relay);
    for url in ["edit?id=", "edit?id=7", "edit?list=falied", "edit?too=ann"] {
        assert_eq!(
            operator.post_form(url, &[("edit", "Hold")]).status_code,
            400,
            "{url}"
        );
    }
    let empty_result_page = operator.post_form("edit?list=failed", &[("edit", "Delete")]);
    empty_result_page.assert_contains_text("There is nothing to delete");
    assert_eq!(relay.get_status()["queued"], 1);
}

#[test]
fn overview_shows_sender_shares_and_links_to_messages() {
    let provider = start_provider();
    let senders = "[[sender]]\nname = 'shop'\nfrom = ['shop@*']\nlimits = ['1/30m']\n\
                   [[sender]]\nname = 'app'\nfrom = ['app@*']";
    let relay = TestRelay::start_daemon(build_web_config(&provider).with_global_keys(senders));
    relay.send_messages(0..3);
    (3..5).for_each(|number| {
        relay.send_message(TestMessage::from_number(number).with_sender("shop@example.com"));
    });
    relay.wait_for_status("/upstreams/0/outcomes/sent", 4);
    let mut operator = ConsoleClient::log_in_as_operator(&relay);
    let overview = operator.get_page("");
    overview
        .assert_contains_text("25%")
        .assert_contains_text("75%")
        .assert_contains_text("0 left of 1 message");
    assert_eq!(
        operator.follow_link(&overview, "shop").count_message_rows(),
        2
    );
}
