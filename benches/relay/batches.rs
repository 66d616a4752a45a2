//! Benchmarks batching on Bird's Startup plan: 30 messages and 10 batches of 100 per window.
//! Password resets arrive while a digest of 5,000 messages is queued. The relays run concurrently,
//! each with its own provider.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use mock_provider::api::{BIRD_API, MockApi};
use mock_provider::{
    LoadGenerator, MockProvider, MockProviderConfig, MockQuota, MockTlsMode, QuotaAlgorithm,
    TestMessage,
};
use test_support::PostfixInstance;

use crate::comparison::print_concurrent_measurements;
use crate::relay::BenchmarkRelay;
use crate::report;

const MESSAGE_QUOTA: usize = 30;
const BATCH_QUOTA: usize = 10;
const DIGEST_COUNT: usize = 5000;
const RESET_COUNT: usize = 10;
const WINDOW_COUNT: u32 = 6;

/// Runs the benchmark with a quota window of `window`. The real plan uses one minute.
pub fn run_benchmark(window: Duration) -> Result<()> {
    let start_provider = |tls, credentials| {
        let quota = Some(MockQuota::new(QuotaAlgorithm::Fixed, MESSAGE_QUOTA, window));
        MockProvider::start_server(MockProviderConfig {
            quota,
            tls,
            credentials,
            ..MockProviderConfig::default()
        })
    };
    let window_text = humantime::format_duration(window);
    let mut targets = Vec::new();
    let mut relays = Vec::new();
    for transport in ["both", "smtp"] {
        let provider = start_provider(MockTlsMode::Starttls, Some(("bird", "only-for-testing")))?;
        let api = MockApi::start_server(
            BIRD_API,
            &provider,
            Some(MockQuota::new(QuotaAlgorithm::Fixed, BATCH_QUOTA, window)),
        )?;
        let relay = BenchmarkRelay::start_relay(
            &provider,
            &format!(
                "{}limits = ['{MESSAGE_QUOTA}/{window_text}']",
                api.format_upstream_keys(transport)
            ),
        )?;
        targets.push((
            format!("smtp-pacer, `{transport}`"),
            relay.process.get_tcp_address()?,
            provider,
        ));
        relays.push((relay, api));
    }
    let mut postfix = None;
    if PostfixInstance::is_available() {
        let provider = start_provider(MockTlsMode::None, None)?;
        let address = postfix
            .insert(PostfixInstance::start_instance(provider.address, None, "")?)
            .address;
        targets.push(("Postfix".into(), address, provider));
    }

    println!(
        "{MESSAGE_QUOTA} messages and {BATCH_QUOTA} batches in each {window_text}, with a digest of {DIGEST_COUNT}, for {WINDOW_COUNT} windows.\n"
    );
    report::print_header(&[
        "Relay",
        "The digest",
        "Refusals",
        "Repeats",
        "The slowest reset waits",
    ]);
    print_concurrent_measurements(
        &targets,
        |(name, ..)| vec![name],
        |(_, address, provider)| measure_relay(*address, provider, window),
    )
}

fn measure_relay(
    address: SocketAddr,
    provider: &MockProvider,
    window: Duration,
) -> Result<[String; 4]> {
    let generator = LoadGenerator {
        connection_count: 4,
        ..LoadGenerator::new(address)
    };
    let build_digest_message = |number| {
        TestMessage::from_number(number)
            .with_header("Precedence: bulk")
            .with_min_size(10_000)
    };
    let started_at = Instant::now();
    generator
        .send_messages(0..DIGEST_COUNT, build_digest_message)
        .into_result()?;
    let mut resets = Vec::new();
    for number in DIGEST_COUNT..DIGEST_COUNT + RESET_COUNT {
        sleep(window * 4 / RESET_COUNT as u32);
        resets.push((number, Instant::now()));
        generator.send_message(TestMessage::from_number(number).with_high_priority())?;
    }
    // Allow the last reset at least one window, however long the digest took to submit.
    let remaining = (window * WINDOW_COUNT).saturating_sub(started_at.elapsed());
    sleep(remaining.max(window));

    let recording = provider.take_recording();
    let arrivals: HashMap<usize, Instant> = recording
        .messages
        .iter()
        .rev()
        .filter_map(|message| Some((message.parse_number()?, message.received_at)))
        .collect();
    let arrival_times: Vec<Instant> = (0..DIGEST_COUNT)
        .filter_map(|number| arrivals.get(&number).copied())
        .collect();
    let digest_result = match arrival_times.iter().max() {
        Some(&last_arrival) if arrival_times.len() == DIGEST_COUNT => {
            format!(
                "all in {}",
                report::format_seconds(last_arrival - started_at)
            )
        }
        _ => format!("{} sent", arrival_times.len()),
    };
    let latencies: Vec<Duration> = resets
        .iter()
        .filter_map(|(number, submitted_at)| Some(*arrivals.get(number)? - *submitted_at))
        .collect();
    let reset_latency = match latencies.iter().max() {
        Some(&max_latency) if latencies.len() == RESET_COUNT => report::format_seconds(max_latency),
        _ => format!(
            "{} of {RESET_COUNT} still wait",
            RESET_COUNT - latencies.len()
        ),
    };
    Ok([
        digest_result,
        recording.throttled_count.to_string(),
        (recording.messages.len() - arrivals.len()).to_string(),
        reset_latency,
    ])
}
