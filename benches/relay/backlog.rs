//! Benchmarks a large queue of 1 KB messages: memory, restart time, command latency, urgent-message
//! latency, and disk usage after draining.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Stdio;
use std::sync::mpsc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use mock_provider::{MockAction, MockProvider, MockProviderConfig, MockStage, TestMessage};

use crate::relay::BenchmarkRelay;
use crate::report::{self, format_mebibytes, format_milliseconds, format_seconds};
use crate::timing::{measure_duration, wait_for_count};

const RUN_COUNT: usize = 5;
const PAGE_LINES: usize = 25;
const RATE_LIMIT: &str = "100/1s";
const URGENT_RECIPIENT: &str = "urgent@example.net";
/// The provider rejects this recipient, so that a few failed messages are distributed through the
/// spool.
const UNKNOWN_RECIPIENT: &str = "unknown@example.net";
const FAILURE_COUNT: usize = 5;

pub fn run_benchmark(message_count: usize) -> Result<()> {
    let provider = MockProvider::start_server(MockProviderConfig {
        records_details: false,
        ..MockProviderConfig::default()
    })?;
    let (arrival_sender, arrival_receiver) = mpsc::channel();
    provider.set_script(move |stage, session| match stage {
        MockStage::Rcpt if session.parse_address() == UNKNOWN_RECIPIENT => {
            MockAction::from_reply("550 5.1.1 No such user")
        }
        MockStage::Dot if session.recipients == [URGENT_RECIPIENT] => {
            let _ = arrival_sender.send(Instant::now());
            MockAction::Default
        }
        _ => MockAction::Default,
    });
    let relay = BenchmarkRelay::start_relay(&provider, &format!("limits = ['{RATE_LIMIT}']"))?;
    report::print_header(&[
        &format!("{message_count} messages of 1 KB"),
        "Result",
        "Peak memory since the last start",
    ]);

    relay.run_command("pause")?;
    let elapsed = measure_duration(|| {
        relay
            .create_generator(20)?
            .send_messages(0..message_count, move |number| {
                build_message(number, message_count)
            })
            .into_result()
    })?;
    relay.print_result("Accepting them", &format_seconds(elapsed))?;
    relay.print_result(
        "Spool",
        &format_mebibytes(compute_disk_usage(&relay.directory.join_path("spool"))?),
    )?;
    let relay =
        BenchmarkRelay::measure_restart("Serving again after kill -9", relay.kill_process())?;
    let relay =
        BenchmarkRelay::measure_restart("Serving again after a clean stop", relay.stop_process()?)?;
    ensure!(
        relay.get_status_count("queued")? == message_count as u64 + 2,
        "the queued message count changed across the restarts"
    );

    for command in ["status", "queue list", "queue top"] {
        let durations: Result<Vec<_>> = (0..RUN_COUNT)
            .map(|_| measure_first_page(&relay, command))
            .collect();
        relay.print_result(
            &format!("`{command}`, first page"),
            &format_milliseconds(&durations?),
        )?;
    }
    relay.run_command("resume")?;
    let durations: Result<Vec<_>> = (0..RUN_COUNT)
        .map(|_| measure_urgent_latency(&relay, &arrival_receiver))
        .collect();
    relay.print_result(
        &format!("An urgent message, at {RATE_LIMIT}"),
        &format_milliseconds(&durations?),
    )?;
    relay.run_command("pause")?;
    for (command, fraction) in [
        ("queue hold --from app@example.com", "nine tenths"),
        ("queue release --from app@example.com", "nine tenths"),
        ("queue delete --yes --from news@example.com", "a tenth"),
    ] {
        relay.print_result(
            &format!("`{command}`: {fraction}"),
            &format_seconds(measure_duration(|| relay.run_command(command).map(drop))?),
        )?;
    }

    relay.write_config(&provider, "connections = 20")?;
    measure_drain(
        &BenchmarkRelay::from_directory(relay.stop_process()?)?,
        &provider,
    )
}

fn build_message(number: usize, message_count: usize) -> TestMessage {
    let message = TestMessage::from_number(number).with_min_size(1000);
    match number {
        _ if number.is_multiple_of(message_count.div_ceil(FAILURE_COUNT)) => {
            message.with_recipients([UNKNOWN_RECIPIENT])
        }
        _ if number.is_multiple_of(10) => message.with_sender("news@example.com"),
        _ => message,
    }
}

/// Measures the time to read the first `PAGE_LINES` lines that `command` prints, as a pipe to
/// `head` would.
fn measure_first_page(relay: &BenchmarkRelay, command: &str) -> Result<Duration> {
    let started_at = Instant::now();
    let mut child = relay
        .directory
        .build_command()
        .args(command.split(' '))
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()?;
    let line_count = BufReader::new(
        child
            .stdout
            .take()
            .context("the command has no stdout pipe")?,
    )
    .lines()
    .take(PAGE_LINES)
    .count();
    let elapsed = started_at.elapsed();
    ensure!(
        child.wait()?.success() && line_count > 0,
        "`{command}` failed"
    );
    Ok(elapsed)
}

fn measure_urgent_latency(
    relay: &BenchmarkRelay,
    arrival_receiver: &mpsc::Receiver<Instant>,
) -> Result<Duration> {
    // Lets the backlog consume every free slot. The delay is not a multiple of the window, so each
    // run starts at a different phase.
    sleep(Duration::from_millis(1230));
    let started_at = Instant::now();
    relay.create_generator(1)?.send_message(
        TestMessage::from_number(0)
            .with_recipients([URGENT_RECIPIENT])
            .with_high_priority(),
    )?;
    Ok(arrival_receiver.recv_timeout(Duration::from_mins(1))? - started_at)
}

fn measure_drain(relay: &BenchmarkRelay, provider: &MockProvider) -> Result<()> {
    let (queued_count, accepted_before) = (
        relay.get_status_count("queued")? as usize,
        provider.count_accepted(),
    );
    let elapsed = measure_duration(|| {
        relay.run_command("resume")?;
        wait_for_count(queued_count.saturating_sub(FAILURE_COUNT), || {
            provider.count_accepted() - accepted_before
        })?;
        relay.run_command("drain").map(drop)
    })?;
    relay.print_result(
        &format!("Sending the other {queued_count}, with no limit"),
        &format_seconds(elapsed),
    )?;
    // Disk space is reclaimed in the background.
    sleep(Duration::from_secs(10));
    let label = format!(
        "Spool 10 s later, with {} failed messages kept",
        relay.get_status_count("failed")?
    );
    relay.print_result(
        &label,
        &format_mebibytes(compute_disk_usage(&relay.directory.join_path("spool"))?),
    )
}

fn compute_disk_usage(path: &Path) -> Result<u64> {
    // A file may be deleted during the traversal.
    let Ok(metadata) = fs::symlink_metadata(path) else {
        return Ok(0);
    };
    if metadata.is_dir() {
        fs::read_dir(path)?
            .map(|entry| compute_disk_usage(&entry?.path()))
            .sum()
    } else {
        Ok(metadata.blocks() * 512)
    }
}
