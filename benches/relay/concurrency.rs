//! Benchmarks many concurrent clients and many senders: memory usage, and the latency for other
//! clients.

use std::io::Write;
use std::net::TcpStream;
use std::time::Duration;

use anyhow::Result;
use mock_provider::{MockProvider, MockProviderConfig, TestMessage};

use crate::relay::BenchmarkRelay;
use crate::report::{self, format_milliseconds, format_seconds};
use crate::timing::{measure_duration, wait_for_count};

const LARGE_MESSAGE_BYTES: usize = 20_000_000;
const RUN_COUNT: usize = 5;

pub fn run_benchmark(scale: f64) -> Result<()> {
    let provider = MockProvider::start_server(MockProviderConfig {
        records_details: false,
        ..MockProviderConfig::default()
    })?;
    let scale_count = |default_count: f64| (default_count * scale).ceil() as usize;
    report::print_header(&["Crowd", "Result", "Peak memory since the last start"]);
    measure_large_messages(&provider, scale_count(100.0), "20 MB", |number| {
        TestMessage::from_number(number).with_min_size(LARGE_MESSAGE_BYTES)
    })?;
    measure_large_messages(
        &provider,
        scale_count(100.0),
        "20 MB on one line",
        build_single_line_message,
    )?;
    measure_stalled_clients(&provider, scale_count(1000.0))?;
    measure_many_senders(&provider, scale_count(100_000.0))
}

fn build_single_line_message(number: usize) -> TestMessage {
    let mut message = TestMessage::from_number(number);
    message
        .content
        .extend(b"word ".repeat(LARGE_MESSAGE_BYTES / 5));
    message
}

fn measure_large_messages(
    provider: &MockProvider,
    client_count: usize,
    description: &str,
    build_message: fn(usize) -> TestMessage,
) -> Result<()> {
    let (relay, expected_count) = (
        BenchmarkRelay::start_relay(provider, "max_message_size = '25MB'")?,
        provider.count_accepted() + client_count,
    );
    let elapsed = measure_duration(|| {
        relay
            .create_generator(client_count)?
            .send_messages(0..client_count, build_message)
            .into_result()?;
        wait_for_count(expected_count, || provider.count_accepted())
    })?;
    relay.print_result(
        &format!("{client_count} clients each send {description}"),
        &format_seconds(elapsed),
    )
}

fn measure_stalled_clients(provider: &MockProvider, client_count: usize) -> Result<()> {
    let relay = BenchmarkRelay::start_relay(provider, "")?;
    let open_stalled_client = |_| -> Result<_> {
        let mut client = TcpStream::connect(relay.process.get_tcp_address()?)?;
        client.write_all(
            b"MAIL FROM:<a@example.com>\r\nRCPT TO:<b@example.net>\r\nDATA\r\nSubject: sl",
        )?;
        Ok(client)
    };
    let _stalled_clients = (0..client_count)
        .map(open_stalled_client)
        .collect::<Result<Vec<_>>>()?;
    let durations = measure_runs(|| {
        relay
            .create_generator(1)?
            .send_message(TestMessage::from_number(0))
    })?;
    relay.print_result(
        &format!("One message, beside {client_count} clients stalled in DATA"),
        &format_milliseconds(&durations),
    )
}

fn measure_many_senders(provider: &MockProvider, sender_count: usize) -> Result<()> {
    let relay = BenchmarkRelay::start_relay(provider, "connections = 20")?;
    relay.run_command("pause")?;
    let build_message = |number| {
        TestMessage::from_number(number).with_sender(&format!("app@sender{number}.example.com"))
    };
    let elapsed = measure_duration(|| {
        relay
            .create_generator(20)?
            .send_messages(0..sender_count, build_message)
            .into_result()
    })?;
    relay.print_result(
        &format!("Accepting one message each from {sender_count} senders"),
        &format_seconds(elapsed),
    )?;
    let relay = BenchmarkRelay::measure_restart(
        "Serving those again after a clean stop",
        relay.stop_process()?,
    )?;
    relay.print_result(
        "`status` over them",
        &format_milliseconds(&measure_runs(|| relay.run_command("status").map(drop))?),
    )?;
    let elapsed = measure_duration(|| {
        relay
            .run_command("resume")
            .and_then(|_| relay.run_command("drain"))
            .map(drop)
    })?;
    relay.print_result("`drain` of them, with no limit", &format_seconds(elapsed))
}

fn measure_runs(operation: impl Fn() -> Result<()>) -> Result<Vec<Duration>> {
    (0..RUN_COUNT)
        .map(|_| measure_duration(&operation))
        .collect()
}
