//! Plots a short run against a quota, with one urgent message and a period of other traffic.

mod svg;

use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mock_provider::{MockProvider, MockProviderConfig, MockQuota, QuotaAlgorithm, TestMessage};

use crate::relay::BenchmarkRelay;

const QUOTA: usize = 40;
const WINDOW: Duration = Duration::from_secs(4);
const MESSAGE_COUNT: usize = 260;
const URGENT_AT: Duration = Duration::from_millis(6500);
const OTHER_TRAFFIC_AT: Duration = Duration::from_secs(13);
const OTHER_REQUEST_COUNT: usize = 15;

/// Event times, in seconds from the start of the run.
struct PlotData {
    send_times: Vec<f64>,
    other_request_times: Vec<f64>,
    refusal_times: Vec<f64>,
    urgent_submitted_at: f64,
    urgent_sent_at: f64,
}

pub fn write_plot(path: &Path) -> Result<()> {
    std::fs::write(path, svg::render_plot(&collect_plot_data()?))?;
    println!("Wrote {}.", path.display());
    Ok(())
}

fn collect_plot_data() -> Result<PlotData> {
    let quota = Some(MockQuota::new(QuotaAlgorithm::Sliding, QUOTA, WINDOW));
    let provider = MockProvider::start_server(MockProviderConfig {
        quota,
        latency: Duration::from_millis(10),
        ..MockProviderConfig::default()
    })?;
    let relay = BenchmarkRelay::start_relay(
        &provider,
        &format!("limits = ['{QUOTA}/{}s']", WINDOW.as_secs()),
    )?;
    let (generator, started_at) = (relay.create_generator(4)?, Instant::now());
    let to_seconds = |time: Instant| (time - started_at).as_secs_f64();

    generator
        .send_messages(0..MESSAGE_COUNT, TestMessage::from_number)
        .into_result()?;
    sleep(URGENT_AT.saturating_sub(started_at.elapsed()));
    let urgent_submitted_at = to_seconds(Instant::now());
    generator.send_message(TestMessage::from_number(MESSAGE_COUNT).with_high_priority())?;
    sleep(OTHER_TRAFFIC_AT.saturating_sub(started_at.elapsed()));
    let mut other_request_times = Vec::new();
    while other_request_times.len() < OTHER_REQUEST_COUNT {
        ensure!(
            started_at.elapsed() < OTHER_TRAFFIC_AT * 2,
            "timed out waiting for quota for the other traffic"
        );
        other_request_times
            .extend((provider.consume_quota(1) == 1).then(|| to_seconds(Instant::now())));
        sleep(Duration::from_millis(2));
    }
    crate::timing::wait_for_count(MESSAGE_COUNT + 1, || provider.count_accepted())?;

    let recording = provider.take_recording();
    let urgent_message = recording
        .messages
        .iter()
        .find(|message| message.parse_number() == Some(MESSAGE_COUNT))
        .context("no urgent message")?;
    let refusals = recording
        .exchanges
        .iter()
        .filter(|exchange| exchange.reply.starts_with("452"));
    Ok(PlotData {
        send_times: recording
            .messages
            .iter()
            .map(|message| to_seconds(message.received_at))
            .collect(),
        other_request_times,
        refusal_times: refusals
            .map(|exchange| to_seconds(exchange.replied_at))
            .collect(),
        urgent_submitted_at,
        urgent_sent_at: to_seconds(urgent_message.received_at),
    })
}
