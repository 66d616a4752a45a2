//! Messages for the soak test. Each is generated deterministically from its number.

use mock_provider::TestMessage;

/// Every upstream permanently rejects addresses with this prefix.
pub const UNKNOWN_RECIPIENT_PREFIX: &str = "unknown";
/// The soak test periodically deletes the queued messages from this sender.
pub const DELETED_SENDER: &str = "unwanted@example.org";

pub fn build_message(number: usize) -> TestMessage {
    let size = match number {
        _ if number % 5000 == 1 => 2_000_000,
        _ if number % 100 == 1 => 200_000,
        _ => number % 8000,
    };
    let message = TestMessage::from_number(number).with_min_size(size);
    let build_recipients = |recipient_count| {
        (0..recipient_count).map(move |index| format!("user{number}-{index}@example.net"))
    };
    match number % 200 {
        0 => message.with_recipients(build_recipients(150)),
        2 => message.with_recipients(
            build_recipients(2).chain([format!("{UNKNOWN_RECIPIENT_PREFIX}{number}@example.net")]),
        ),
        3..10 => message.with_recipients(build_recipients(3)),
        10..15 => message.with_high_priority(),
        15..20 => message.with_sender(DELETED_SENDER),
        20..80 => message.with_sender("news@news.example.com"),
        _ => message,
    }
}

/// Returns whether `content` ends with the body that was submitted for message `number`.
pub fn is_intact(number: usize, content: &[u8]) -> bool {
    let submitted_content = build_message(number).content;
    memchr::memmem::find(&submitted_content, b"\r\n\r\n")
        .is_some_and(|body_offset| content.ends_with(&submitted_content[body_offset..]))
}
