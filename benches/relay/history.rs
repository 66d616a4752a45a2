//! Benchmarks the history: the cost of writing it, and search latency when it is large.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use mock_provider::{MockProvider, MockProviderConfig, TestMessage};
use rustix::time::{ClockId, clock_gettime};
use scheduler::{
    FlowId, HeaderSummary, MailEvent, MailEventKind, Message, MessageId, MonotonicTime, Recipient,
    RecipientId, RecipientState, UpstreamId,
};
use smtp_pacer::admin::query::filter::MessageFilter;
use smtp_pacer::admin::query::history_search::{HistoryQuery, search_history};
use smtp_pacer::events::history::{self, HistoryWriter};
use smtp_pacer::events::record::{HistoryRecord, UnixMillis, to_cbor};

use crate::relay::BenchmarkRelay;
use crate::report;
use crate::timing::{measure_duration, wait_for_count};

/// Approximately the number of messages that a busy relay writes in one transaction.
const MESSAGES_PER_TRANSACTION: u32 = 2000;
const SEARCH_COUNT: u32 = 21;

/// A label, the expected number of matches, and a function that returns the search text.
type SearchCase = (&'static str, usize, fn(&Message) -> String);

pub fn run_benchmark(message_count: u32) -> Result<()> {
    let directory = tempfile::tempdir()?;
    let spool = directory.path();
    let cpu_time = populate_history(spool, message_count)?;
    let size = history::get_database_path(spool).metadata()?.len();
    report::print_header(&[&format!("A history of {message_count} messages"), "Result"]);
    let micros_per_message = cpu_time.as_secs_f64() * 1e6 / f64::from(message_count);
    report::print_row(&[
        "CPU to store a message",
        &format!("{micros_per_message:.1} µs"),
    ]);
    let bytes_per_message = size / u64::from(message_count);
    report::print_row(&[
        "Size",
        &format!(
            "{}, {bytes_per_message} bytes each",
            report::format_mebibytes(size)
        ),
    ]);

    let searches: [SearchCase; 4] = [
        ("an address", 1, |message| {
            message.recipients[0].address.clone()
        }),
        ("an unknown address", 0, |message| {
            format!("{}@example.org", message.id)
        }),
        ("a queue id", 1, |message| message.id.to_string()),
        ("a Message-ID", 1, |message| {
            message.header_summary.message_id.clone()
        }),
    ];
    for (label, expected_count, get_search_text) in searches {
        let measure_search = |run_index| {
            measure_duration(|| {
                run_search(
                    spool,
                    get_search_text(&build_message(message_count / SEARCH_COUNT * run_index)),
                    expected_count,
                )
            })
        };
        let durations = (0..SEARCH_COUNT)
            .map(measure_search)
            .collect::<Result<Vec<_>>>()?;
        report::print_row(&[
            &format!("Search by {label}"),
            &report::format_milliseconds(&durations),
        ]);
    }
    let scan_time = measure_duration(|| run_search(spool, "no such words".into(), 0))?;
    report::print_row(&[
        "Search all for part of a text",
        &report::format_seconds(scan_time),
    ]);
    let erase_time = measure_duration(|| {
        history::erase_recipient(spool, &build_message(0).recipients[0].address).map(drop)
    })?;
    report::print_row(&["Forget an address", &report::format_seconds(erase_time)]);
    compare_throughput(message_count.min(50_000) as usize)
}

/// Stores the events of `message_count` messages, and returns the CPU time to encode, decode and
/// store them.
fn populate_history(spool: &Path, message_count: u32) -> Result<Duration> {
    let read_cpu_time = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime));
    let mut writer = HistoryWriter::new(spool);
    let mut cpu_time = Duration::ZERO;
    for first_number in (0..message_count).step_by(MESSAGES_PER_TRANSACTION as usize) {
        let events = Vec::from_iter(
            (first_number..message_count.min(first_number + MESSAGES_PER_TRANSACTION))
                .flat_map(build_events),
        );
        let started_at = read_cpu_time()?;
        let encode_event =
            |event| to_cbor(&HistoryRecord::from_mail_event(event, UnixMillis::now()));
        let encoded_events = Vec::from_iter(events.iter().map(encode_event));
        let records = encoded_events.iter().map(|bytes| minicbor::decode(bytes));
        writer.write_records(records.collect::<Result<_, _>>()?, 0, MonotonicTime::ZERO)?;
        cpu_time += read_cpu_time()?.saturating_sub(started_at);
    }
    Ok(cpu_time)
}

fn build_message(number: u32) -> Message {
    let random = fastrand::Rng::with_seed(number.into()).u64(..);
    Message {
        id: MessageId {
            flow: FlowId((1 << 50) + u64::from(number / 1000)),
            index: number % 1000,
        },
        size: 4096,
        sender: "bounces@example.com".into(),
        recipients: vec![Recipient::new(format!("{random:x}@example.net"))],
        header_summary: HeaderSummary {
            from: "orders@example.com".into(),
            subject: format!("Your order {number} is on its way"),
            message_id: format!("<{random}.{number}@app.example.com>"),
            ..HeaderSummary::default()
        },
        ..Message::default()
    }
}

fn build_events(number: u32) -> [MailEvent; 2] {
    let mut message = build_message(number);
    let build_event = |message: &Message, kind| MailEvent {
        occurred_at: MonotonicTime::ZERO,
        message: Arc::new(message.clone()),
        sender: None,
        recipients: vec![RecipientId(0)],
        kind,
    };
    let accepted = build_event(&message, MailEventKind::Accepted);
    message.recipients[0].state = RecipientState::Delivered;
    let sent = MailEventKind::Sent {
        upstream: UpstreamId("provider".into()),
        reply: format!("250 2.0.0 Ok: queued as {number:032x}"),
    };
    [accepted, build_event(&message, sent)]
}

/// Searches for `text` like the console's search box, but reads every page. Fails unless there are
/// `expected_count` matches.
fn run_search(spool: &Path, text: String, expected_count: usize) -> Result<()> {
    let mut query = HistoryQuery {
        filter: MessageFilter {
            anywhere: Some(text),
            ..MessageFilter::default()
        },
        limit: 50,
        ..HistoryQuery::default()
    };
    let mut match_count = 0;
    loop {
        let page = search_history(spool, &query)?;
        match_count += page.messages.len();
        query.cursor = page.next_cursor;
        if page.next_cursor.is_none() {
            ensure!(
                match_count == expected_count,
                "{match_count} matches for {query:?}"
            );
            return Ok(());
        }
    }
}

fn compare_throughput(message_count: usize) -> Result<()> {
    let retentions = ["14d", "0s"];
    let mut rates = [Vec::new(), Vec::new()];
    // Interleave the runs, so that a change in machine speed affects both configurations equally.
    for _ in 0..5 {
        for (retention, rates) in retentions.iter().zip(&mut rates) {
            rates.push(measure_throughput(retention, message_count)?);
        }
    }
    for (retention, rates) in retentions.iter().zip(rates) {
        let label = format!("Messages a second with `keep = \"{retention}\"`");
        report::print_row(&[&label, &report::format_median_and_range(&rates)]);
    }
    Ok(())
}

fn measure_throughput(retention: &str, message_count: usize) -> Result<f64> {
    let provider = MockProvider::start_server(MockProviderConfig {
        records_details: false,
        ..MockProviderConfig::default()
    })?;
    let relay =
        BenchmarkRelay::start_relay(&provider, &format!("[history]\nkeep = '{retention}'"))?;
    let started_at = Instant::now();
    let build_test_message = |number| TestMessage::from_number(number).with_min_size(4096);
    relay
        .create_generator(20)?
        .send_messages(0..message_count, build_test_message)
        .into_result()?;
    wait_for_count(message_count, || provider.count_accepted())?;
    Ok(message_count as f64 / started_at.elapsed().as_secs_f64())
}
