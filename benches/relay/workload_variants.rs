//! The `wide` scenario: workloads that each change one parameter of the default of 4 KiB messages
//! and 20 clients.

use anyhow::Result;
use mock_provider::TestMessage;
use test_support::RedisProcess;

use crate::row_selection::RowSelection;
use crate::workload::{ClientMode, Workload, compare_workloads};

/// A limit that is never reached, so only the accounting overhead is measured.
const LIMIT_CONFIG: &str = "limits = ['10000000/1m']";

pub fn run_benchmark(selection: RowSelection) -> Result<()> {
    let mut workloads = vec![
        Workload {
            client_mode: ClientMode::ConnectionPerMessage,
            ..Workload::new("reconnect", "A new connection per message", 5000)
        },
        Workload {
            build_message: build_fifty_recipient_message,
            ..Workload::new("recipients", "50 recipients", 2000)
        },
        Workload {
            build_message: build_malformed_message,
            ..Workload::new("repair", "Messages that need repair", 5000)
        },
        Workload {
            build_message: build_unique_sender_message,
            ..Workload::new("strangers", "Each from a different sender", 10_000)
        },
        Workload {
            extra_config: LIMIT_CONFIG.into(),
            ..Workload::new("limit", "A limit in force (Postfix has none)", 5000)
        },
    ];
    let redis = RedisProcess::is_available().then(RedisProcess::start_server);
    if let Some(redis) = &redis {
        let url = redis.format_url();
        let extra_config = format!("{LIMIT_CONFIG}\n[shared]\nurl = '{url}'");
        workloads.push(Workload {
            extra_config,
            ..Workload::new("redis", "That limit shared through Redis", 5000)
        });
    }
    selection.validate_keys(workloads.iter().map(|workload| workload.key))?;
    compare_workloads(workloads, &selection)
}

fn build_fifty_recipient_message(number: usize) -> TestMessage {
    TestMessage::from_number(number)
        .with_min_size(4096)
        .with_recipients((0..50).map(|index| format!("reader{index}@example.net")))
}

fn build_unique_sender_message(number: usize) -> TestMessage {
    TestMessage::from_number(number)
        .with_sender(&format!("app@sender{number}.example.com"))
        .with_min_size(4096)
}

/// Builds a message that needs repair: no `From`, `Date` or `Message-ID`, a `Bcc` header, bare line
/// feeds, and a 4 KiB line.
fn build_malformed_message(number: usize) -> TestMessage {
    let content = format!(
        "Subject: Report\nBcc: audit@example.net\n\n{}\r\n",
        "word ".repeat(820)
    );
    TestMessage {
        content: content.into(),
        ..TestMessage::from_number(number)
    }
}
