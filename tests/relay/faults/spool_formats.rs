//! Compatibility with spools written by earlier versions. Never regenerate a fixture: a change that
//! breaks one requires a new format version and a migration.

use serde_json::Value;

use super::*;

/// A spool in `tests/fixtures`. Each is paused and throttled, with message 0 sent, 1 partially
/// failed, 2 deferred, 3 unconfirmed, 4 queued, 5 in the high lane and 6 held.
struct SpoolFixture {
    name: &'static str,
    /// The idempotency key sent with message 3 before the provider closed the connection.
    unconfirmed_key: &'static str,
    message_4: TestMessage,
}

#[test]
fn spool_format_1_loads_without_data_loss() {
    assert_fixture_loads(SpoolFixture {
        name: "spool-v1",
        unconfirmed_key: "6643D4061900D000003-027c26a863d45495-af63bd4c8601b7df",
        message_4: TestMessage::from_number(4),
    });
}

#[test]
fn spool_format_2_loads_without_data_loss() {
    assert_fixture_loads(SpoolFixture {
        name: "spool-v2",
        unconfirmed_key: "6644073AC22D9000003-9e7d25af80f59365-af63bd4c8601b7df",
        // Large enough for the body to be stored in a separate file.
        message_4: TestMessage::from_number(4).with_min_size(1_200_000),
    });
}

fn assert_fixture_loads(fixture: SpoolFixture) {
    let provider = start_provider();
    let upstream_keys = "name = 'main'\nlimits = ['100/h']\nidempotency_header = 'X-Key'";
    let mut relay = TestRelay::new(ConfigBuilder::new(&provider).with_upstream_keys(upstream_keys));
    copy_fixture(fixture.name, &relay.resolve_path("spool"));
    // The first run is killed, and the second shuts down gracefully.
    relay.restart_daemon();
    relay.kill_daemon();
    relay.restart_daemon();
    relay.restart_daemon();

    let status = relay.get_status();
    assert!(
        status["paused"] == true && status["damaged"] == 0,
        "{status}"
    );
    let list_output = relay.run_cli(&["queue", "list", "--json"]).expect_success();
    let entries = list_output
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap());
    let summaries = entries.map(|entry| {
        ["subject", "state", "lane"]
            .map(|key| entry[key].as_str().unwrap())
            .join(" ")
    });
    let mut summaries = Vec::from_iter(summaries);
    summaries.sort();
    assert_eq!(
        summaries,
        [
            "Message 1 failed normal",
            "Message 2 deferred normal",
            "Message 3 deferred normal",
            "Message 4 queued normal",
            "Message 5 queued high",
            "Message 6 held low",
        ]
    );
    assert!(list_output.contains("550 5.1.1 No such user"));

    for command in [
        "queue release --held",
        "queue retry --failed",
        "resume",
        "drain --timeout 1m",
    ] {
        relay
            .run_cli(&Vec::from_iter(command.split(' ')))
            .expect_success();
    }
    assert_eq!(list_sorted_numbers(&provider), [1, 2, 3, 4, 5, 6]);
    let find_delivery = |number| {
        provider
            .get_messages()
            .into_iter()
            .find(|mail| mail.parse_number() == Some(number))
            .unwrap()
    };
    let queue_id = &fixture.unconfirmed_key[..19];
    assert!(list_output.contains(queue_id));
    assert_eq!(find_delivery(1).recipients, ["gone@example.net"]);
    assert_eq!(
        find_delivery(3).get_header("X-Key").unwrap(),
        fixture.unconfirmed_key
    );
    assert!(
        find_delivery(4)
            .content
            .ends_with(&fixture.message_4.content)
    );
}
