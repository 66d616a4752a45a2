//! Benchmarks the main workloads, and the disk throughput that bounds the largest of them.

use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use mock_provider::TestMessage;

use crate::row_selection::RowSelection;
use crate::timing::measure_duration;
use crate::workload::{ClientMode, RUN_COUNT, Workload, compare_workloads};
use crate::{reload, report};

const HUGE_MESSAGE_BYTES: usize = 20_000_000;
const NAMED_SENDER_COUNT: usize = 1000;

pub fn run_benchmark(selection: RowSelection) -> Result<()> {
    let workloads = build_workloads();
    selection.validate_keys(
        workloads
            .iter()
            .map(|workload| workload.key)
            .chain(["reload"]),
    )?;
    compare_workloads(workloads, &selection)?;
    if selection.is_selected("20mb") || selection.is_selected("20mb-tls") {
        let rates = (0..RUN_COUNT).map(|_| measure_disk_rate(selection.scale_count(20)));
        let rates = report::format_median_and_range(&rates.collect::<Result<Vec<_>>>()?);
        println!("\nThe disk alone writes and syncs {rates} messages of 20 MB a second.");
    }
    if selection.is_selected("reload") {
        reload::run_benchmark(selection.scale_count(100_000))?;
    }
    Ok(())
}

fn build_workloads() -> Vec<Workload> {
    let small = Workload::new("4kib", "4 KiB, 20 clients", 10_000);
    let large = Workload {
        build_message: |number| TestMessage::from_number(number).with_min_size(100_000),
        ..Workload::new("100kb", "100 KB, 20 clients", 2000)
    };
    let huge = Workload {
        build_message: |number| TestMessage::from_number(number).with_min_size(HUGE_MESSAGE_BYTES),
        client_count: 4,
        ..Workload::new("20mb", "20 MB, 4 clients", 20)
    };
    let with_tls = |workload: &Workload, key, name| Workload {
        key,
        name,
        uses_tls: true,
        ..workload.clone()
    };
    vec![
        small.clone(),
        with_tls(&small, "4kib-tls", "4 KiB, TLS on both sides"),
        Workload {
            extra_config: "[history]\nkeep = '0s'".into(),
            ..Workload::new("no-history", "4 KiB, with the history off", 10_000)
        },
        Workload {
            build_message: build_named_sender_message,
            extra_config: (0..NAMED_SENDER_COUNT).map(format_sender_table).collect(),
            ..Workload::new("senders", "4 KiB, 1,000 named senders with limits", 10_000)
        },
        Workload {
            client_count: 1,
            client_mode: ClientMode::Unpipelined,
            ..Workload::new("one", "4 KiB, one client waiting for each reply", 2000)
        },
        large.clone(),
        with_tls(&large, "100kb-tls", "100 KB, TLS on both sides"),
        huge.clone(),
        with_tls(&huge, "20mb-tls", "20 MB, TLS on both sides"),
        Workload {
            client_mode: ClientMode::Sendmail,
            ..Workload::new("sendmail", "`sendmail`, one at a time", 300)
        },
        Workload {
            latency: Duration::from_millis(50),
            connection_count: 4,
            ..Workload::new("distant", "Provider 50 ms away, 4 connections", 400)
        },
    ]
}

/// Returns the `[[sender]]` table for sender `number`. Its limit is never reached, so only the
/// accounting overhead is measured.
fn format_sender_table(number: usize) -> String {
    format!(
        "[[sender]]\nname = 'app{number}'\nfrom = ['*@app{number}.example.com']\nlimits = ['1000000/24h']\n"
    )
}

fn build_named_sender_message(number: usize) -> TestMessage {
    TestMessage::from_number(number)
        .with_sender(&format!(
            "mail@app{}.example.com",
            number % NAMED_SENDER_COUNT
        ))
        .with_min_size(4096)
}

/// Appends `message_count` messages to a file in `TMPDIR`, syncing after each, and returns the
/// messages per second.
fn measure_disk_rate(message_count: usize) -> Result<f64> {
    let content = TestMessage::from_number(0)
        .with_min_size(HUGE_MESSAGE_BYTES)
        .content;
    let mut file = tempfile::tempfile()?;
    let elapsed = measure_duration(|| {
        for _ in 0..message_count {
            file.write_all(&content)?;
            file.sync_data()?;
        }
        Ok(())
    })?;
    Ok(message_count as f64 / elapsed.as_secs_f64())
}
