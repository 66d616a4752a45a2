//! Benchmarks a backlog against a quota of 1000 per window: alone for five windows, and with other
//! traffic for eight. All relays run concurrently, each with its own provider.

use std::net::SocketAddr;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use mock_provider::{
    LoadGenerator, MockProvider, MockProviderConfig, MockQuota, QuotaAlgorithm, TestMessage,
};
use test_support::PostfixInstance;

use crate::comparison::print_concurrent_measurements;
use crate::relay::BenchmarkRelay;
use crate::report;

const QUOTA: usize = 1000;
const FAST_RETRY_CONFIG: &str =
    "queue_run_delay = 5s\nminimal_backoff_time = 5s\nmaximal_backoff_time = 10s";

#[derive(Clone, Copy)]
struct QuotaScenario {
    name: &'static str,
    algorithm: QuotaAlgorithm,
    /// The fraction of the quota that other traffic requests, at random times.
    other_traffic_fraction: f64,
    window_count: u32,
    /// The number of initial windows that are excluded from the measurement.
    warmup_window_count: u32,
}

const QUOTA_SCENARIOS: [QuotaScenario; 2] = [
    QuotaScenario {
        name: "Alone, on a sliding window",
        algorithm: QuotaAlgorithm::Sliding,
        other_traffic_fraction: 0.0,
        window_count: 5,
        warmup_window_count: 0,
    },
    QuotaScenario {
        name: "Other traffic takes 30% of a fixed window",
        algorithm: QuotaAlgorithm::Fixed,
        other_traffic_fraction: 0.3,
        window_count: 8,
        warmup_window_count: 3,
    },
];

struct QuotaTarget {
    name: &'static str,
    scenario: QuotaScenario,
    address: SocketAddr,
    provider: MockProvider,
}

/// Runs the benchmark. `duration` is the total length of the five measured windows.
pub fn run_benchmark(duration: Duration) -> Result<()> {
    let window = duration / 5;
    let window_text = humantime::format_duration(window);
    let (mut targets, mut relays, mut postfix_instances) = (Vec::new(), Vec::new(), Vec::new());
    for scenario in QUOTA_SCENARIOS {
        let start_provider = || {
            MockProvider::start_server(MockProviderConfig {
                quota: Some(MockQuota::new(scenario.algorithm, QUOTA, window)),
                ..MockProviderConfig::default()
            })
        };
        let provider = start_provider()?;
        let relay =
            BenchmarkRelay::start_relay(&provider, &format!("limits = ['{QUOTA}/{window_text}']"))?;
        let address = relay.process.get_tcp_address()?;
        targets.push(QuotaTarget {
            name: "smtp-pacer",
            scenario,
            address,
            provider,
        });
        relays.push(relay);
        if !PostfixInstance::is_available() {
            continue;
        }
        for (name, extra_config) in [
            ("Postfix, default retries", ""),
            ("Postfix, retries after 5 to 10 s", FAST_RETRY_CONFIG),
        ] {
            let provider = start_provider()?;
            let postfix = PostfixInstance::start_instance(provider.address, None, extra_config)?;
            targets.push(QuotaTarget {
                name,
                scenario,
                address: postfix.address,
                provider,
            });
            postfix_instances.push(postfix);
        }
    }

    println!("A backlog, and a quota of {QUOTA} in {window_text}, over five windows.\n");
    report::print_header(&[
        "Situation",
        "Relay",
        "Available quota used",
        "Refusals",
        "Others' requests refused",
        "Urgent mail waits, at worst",
    ]);
    print_concurrent_measurements(
        &targets,
        |target| vec![target.scenario.name, target.name],
        |target| measure_target(target, window),
    )
}

fn measure_target(target: &QuotaTarget, window: Duration) -> Result<[String; 4]> {
    let QuotaTarget {
        scenario, provider, ..
    } = target;
    let generator = LoadGenerator {
        connection_count: 4,
        ..LoadGenerator::new(target.address)
    };
    let started_at = Instant::now();
    let measured_interval = started_at + window * scenario.warmup_window_count
        ..started_at + window * scenario.window_count;
    let backlog_count = QUOTA * scenario.window_count as usize;
    let (urgent_submissions, other_requests) = thread::scope(|scope| {
        let other_traffic_thread = scope.spawn(|| {
            generate_other_traffic(
                provider,
                scenario.other_traffic_fraction,
                window,
                measured_interval.end,
            )
        });
        let build_message = |number| TestMessage::from_number(number).with_min_size(1000);
        generator
            .send_messages(0..backlog_count, build_message)
            .into_result()?;
        // The offsets fall at different phases of the window.
        let mut urgent_submissions = Vec::new();
        for (number, window_offset) in (backlog_count..).zip([1.1, 1.7, 2.3, 2.9, 3.5]) {
            sleep_until(measured_interval.start + window.mul_f64(window_offset));
            urgent_submissions.push((number, Instant::now()));
            generator.send_message(TestMessage::from_number(number).with_high_priority())?;
        }
        sleep_until(measured_interval.end);
        let other_requests = other_traffic_thread
            .join()
            .map_err(|_| anyhow!("other traffic panicked"))?;
        anyhow::Ok((urgent_submissions, other_requests))
    })?;

    let recording = provider.take_recording();
    let relay_messages = recording
        .messages
        .iter()
        .filter(|message| measured_interval.contains(&message.received_at));
    let other_requests = Vec::from_iter(
        other_requests
            .iter()
            .filter(|(time, _)| measured_interval.contains(time)),
    );
    let other_refused_count = other_requests
        .iter()
        .filter(|(_, is_accepted)| !is_accepted)
        .count();
    let available_quota = QUOTA * (scenario.window_count - scenario.warmup_window_count) as usize
        - other_requests.len();
    let refusals = recording.exchanges.iter().filter(|exchange| {
        measured_interval.contains(&exchange.replied_at) && exchange.reply.starts_with("452")
    });
    let latencies = urgent_submissions.iter().map(|&(number, submitted_at)| {
        let message = recording
            .messages
            .iter()
            .find(|candidate| candidate.parse_number() == Some(number));
        (
            message.map_or(measured_interval.end, |delivered| delivered.received_at) - submitted_at,
            message.is_none(),
        )
    });
    Ok([
        format_percent(relay_messages.count(), available_quota),
        refusals.count().to_string(),
        format_percent(other_refused_count, other_requests.len()),
        match latencies.max().unwrap_or_default() {
            (latency, true) => format!("over {:.0} s", latency.as_secs_f64()),
            (latency, false) => report::format_seconds(latency),
        },
    ])
}

/// Requests `fraction` of the quota as a Poisson process until `end`. Returns the time of each
/// request, and whether it was accepted.
fn generate_other_traffic(
    provider: &MockProvider,
    fraction: f64,
    window: Duration,
    end: Instant,
) -> Vec<(Instant, bool)> {
    let mut rng = fastrand::Rng::with_seed(1);
    let (mut next_request_at, mut requests) = (Instant::now(), Vec::new());
    while fraction > 0.0 && next_request_at < end {
        sleep_until(next_request_at);
        requests.push((next_request_at, provider.consume_quota(1) == 1));
        next_request_at += window.mul_f64(-(1.0 - rng.f64()).ln() / (fraction * QUOTA as f64));
    }
    requests
}

fn sleep_until(deadline: Instant) {
    sleep(deadline.saturating_duration_since(Instant::now()));
}

fn format_percent(numerator: usize, denominator: usize) -> String {
    match denominator {
        0 => "-".into(),
        _ => format!("{:.1}%", numerator as f64 * 100.0 / denominator as f64),
    }
}
