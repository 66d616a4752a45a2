//! Tests of the mock provider and the load generator.

use std::time::Duration;

use super::*;

#[test]
fn provider_records_exact_message_bytes() {
    let provider = MockProvider::start_server(MockProviderConfig {
        tls: MockTlsMode::Starttls,
        ..MockProviderConfig::default()
    })
    .unwrap();
    let starttls = provider.certificates.build_connector().ok();
    let generator = LoadGenerator {
        starttls,
        ..LoadGenerator::new(provider.address)
    };
    let large_message = TestMessage::from_number(7)
        .with_sender("other@example.com")
        .with_min_size(300_000);
    for content in [
        b"".to_vec(),
        b".\r\n..\r\n".to_vec(),
        large_message.content.clone(),
    ] {
        generator
            .send_message(TestMessage {
                content: content.clone(),
                ..large_message.clone()
            })
            .unwrap();
        assert_eq!(provider.get_messages().pop().unwrap().content, content);
    }
    let recorded = provider.get_messages().pop().unwrap();
    assert_eq!(
        (recorded.parse_number(), recorded.get_header("from")),
        (Some(7), Some(recorded.sender))
    );
}

#[test]
fn exhausted_quota_returns_452_after_restart() {
    let quota = Some(MockQuota::new(
        QuotaAlgorithm::Sliding,
        5,
        Duration::from_hours(1),
    ));
    let mut provider = MockProvider::start_server(MockProviderConfig {
        quota,
        ..MockProviderConfig::default()
    })
    .unwrap();
    let generator = LoadGenerator {
        uses_pipelining: false,
        ..LoadGenerator::new(provider.address)
    };
    assert_eq!(provider.consume_quota(2), 2);
    provider.stop_server();
    assert!(generator.send_message(TestMessage::from_number(0)).is_err());
    provider.restart_server().unwrap();
    let result = generator.send_messages(0..9, TestMessage::from_number);
    assert_eq!(result.acknowledged, [0, 1, 2]);
    assert!(
        result
            .into_result()
            .unwrap_err()
            .to_string()
            .starts_with("452 4.3.1 Rate limit exceeded, retry after")
    );
}

#[test]
fn hold_action_blocks_reply_until_release() {
    let provider = MockProvider::start_server(MockProviderConfig::default()).unwrap();
    provider.set_script(|stage, _| {
        if stage == MockStage::Dot {
            MockAction::Hold
        } else {
            MockAction::Default
        }
    });
    let generator = LoadGenerator {
        connection_count: 2,
        ..LoadGenerator::new(provider.address)
    };
    let sender_thread = std::thread::spawn(move || {
        generator
            .send_messages(0..5, TestMessage::from_number)
            .into_result()
    });
    while provider.count_held_connections() < 2 {
        std::thread::yield_now();
    }
    assert_eq!(provider.count_accepted(), 0);
    provider.release_connections();
    sender_thread.join().unwrap().unwrap();
    assert_eq!(provider.count_accepted(), 5);
}
