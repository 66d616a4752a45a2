//! Benchmarks the latency that a reload adds for a client, while many senders have queued messages.

use std::cell::Cell;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use mock_provider::{LoadGenerator, MockProvider, MockProviderConfig, TestMessage};
use rustix::process::Signal;

use crate::relay::BenchmarkRelay;
use crate::report::{self, format_milliseconds};
use crate::workload::RUN_COUNT;

/// The client also sends for this long before and after the reload, which may leave background
/// work.
const MEASUREMENT_MARGIN: Duration = Duration::from_secs(1);

pub fn run_benchmark(sender_count: usize) -> Result<()> {
    let provider = MockProvider::start_server(MockProviderConfig::default())?;
    let mut relay = BenchmarkRelay::start_relay(&provider, "limits = ['1/1h']")?;
    let build_message = |number| {
        TestMessage::from_number(number).with_sender(&format!("app@sender{number}.example.com"))
    };
    relay
        .create_generator(20)?
        .send_messages(0..sender_count, build_message)
        .into_result()?;

    let mut baseline_latencies = Vec::new();
    let mut reload_latencies = Vec::new();
    for run_index in 0..RUN_COUNT {
        baseline_latencies.push(measure_max_latency(relay.create_generator(1)?, || Ok(()))?);
        relay.write_config(&provider, &format!("limits = ['{}/1h']", run_index + 2))?;
        reload_latencies.push(measure_max_latency(relay.create_generator(1)?, || {
            reload_config(&mut relay)
        })?);
    }
    println!();
    let title = format!("With mail queued from {sender_count} senders");
    report::print_header(&[&title, "A client's longest stall"]);
    report::print_row(&["With no reload", &format_milliseconds(&baseline_latencies)]);
    report::print_row(&["During a reload", &format_milliseconds(&reload_latencies)]);
    Ok(())
}

fn reload_config(relay: &mut BenchmarkRelay) -> Result<()> {
    let mut log = File::open(relay.directory.join_path("log"))?;
    log.seek(SeekFrom::End(0))?;
    relay.process.send_signal(Signal::HUP)?;
    let started_at = Instant::now();
    let mut new_log_text = String::new();
    while !new_log_text.contains("reloaded") {
        ensure!(
            started_at.elapsed() < Duration::from_mins(1),
            "the relay did not reload"
        );
        sleep(MEASUREMENT_MARGIN / 10);
        log.read_to_string(&mut new_log_text)?;
    }
    Ok(())
}

/// Returns the maximum latency of the messages that `generator` sends sequentially while
/// `operation` runs.
fn measure_max_latency(
    generator: LoadGenerator,
    operation: impl FnOnce() -> Result<()>,
) -> Result<Duration> {
    let should_stop = Arc::new(AtomicBool::new(false));
    let client_thread = thread::spawn({
        let should_stop = should_stop.clone();
        move || send_until_stopped(should_stop, generator)
    });
    sleep(MEASUREMENT_MARGIN);
    let operation_result = operation();
    sleep(MEASUREMENT_MARGIN);
    should_stop.store(true, Ordering::Relaxed);
    let latency_result = client_thread
        .join()
        .map_err(|_| anyhow!("the client panicked"))?;
    operation_result.and(latency_result)
}

fn send_until_stopped(should_stop: Arc<AtomicBool>, generator: LoadGenerator) -> Result<Duration> {
    let max_latency = Rc::new(Cell::new(Duration::ZERO));
    let mut last_reply_at = Instant::now();
    // The generator requests the next number as soon as the previous message receives its 250.
    let numbers = (0..).take_while({
        let max_latency = max_latency.clone();
        move |_| {
            max_latency.set(max_latency.get().max(last_reply_at.elapsed()));
            last_reply_at = Instant::now();
            !should_stop.load(Ordering::Relaxed)
        }
    });
    generator
        .send_messages(numbers, TestMessage::from_number)
        .into_result()?;
    Ok(max_latency.get())
}
