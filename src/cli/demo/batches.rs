//! The second part of the demo: the same burst with `transport = "both"`.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use console::style;
use mock_provider::{LoadGenerator, TestMessage};

use super::burst::BURST_SIZE;
use super::environment::{BATCH_QUOTA, DemoEnvironment, QUOTA};
use super::stats::ArrivalStats;

const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// Width of the longer bar, in characters.
const MAX_BAR_WIDTH: f64 = 40.0;

/// Sends the burst and compares its delivery time with `smtp_duration`, the time of the first part.
pub fn run_batch_demo(mut environment: DemoEnvironment, smtp_duration: Duration) -> Result<()> {
    let mut output = io::stdout();
    writeln!(
        output,
        "\n{}",
        style("The same burst, with transport = \"both\"").bold()
    )?;
    writeln!(
        output,
        "By SMTP it needs about {} s, even with no other traffic.\n\
         The provider's API also takes {BATCH_QUOTA} batches a second, of 100 messages each.\n",
        BURST_SIZE / QUOTA
    )?;

    let started_at = Instant::now();
    let load_generator = LoadGenerator {
        connection_count: 8,
        ..LoadGenerator::new(environment.relay.get_tcp_address()?)
    };
    load_generator
        .send_messages(0..BURST_SIZE, TestMessage::from_number)
        .into_result()?;
    let mut stats = ArrivalStats::default();
    while stats.count_distinct() < BURST_SIZE && !stats.is_stalled(started_at) {
        if !environment.sleep_and_check_running(POLL_INTERVAL)? {
            return Ok(());
        }
        environment
            .provider
            .take_recording()
            .messages
            .iter()
            .for_each(|message| stats.record_arrival(message));
    }
    ensure!(
        stats.count_distinct() == BURST_SIZE,
        "the relay stopped sending"
    );

    let batch_duration = stats.get_last_arrival_time().unwrap_or(started_at) - started_at;
    for (label, duration) in [
        ("SMTP, as above", smtp_duration),
        ("with batches", batch_duration),
    ] {
        let bar_width =
            (MAX_BAR_WIDTH * duration.div_duration_f64(smtp_duration.max(batch_duration))).ceil();
        let bar = style("■".repeat(bar_width as usize)).cyan();
        writeln!(
            output,
            "  {label:14}  {bar} {:.1} s",
            duration.as_secs_f64()
        )?;
    }
    let batch_count = environment
        .api
        .get_requests()
        .iter()
        .filter(|request| request.method == "POST")
        .count();
    writeln!(
        output,
        "  arrived         {BURST_SIZE} of {BURST_SIZE}, {} repeated, with {batch_count} batches",
        stats.count_duplicates()
    )?;
    writeln!(
        output,
        "\nTry your own application:  {}",
        style("smtp-pacer demo --listen").cyan()
    )?;
    Ok(writeln!(
        output,
        "Set up a real provider:    {}",
        style("smtp-pacer init").cyan()
    )?)
}
