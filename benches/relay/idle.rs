//! Benchmarks the memory usage and wake-ups of an idle relay.

use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use mock_provider::{MockProvider, MockProviderConfig, TestMessage};

use crate::relay::BenchmarkRelay;
use crate::timing::wait_for_count;
use crate::{process, report};

const MESSAGE_COUNT: usize = 1000;
/// Long enough for idle connections to close and idle threads to exit.
const SETTLING_TIME: Duration = Duration::from_secs(12);

pub fn run_benchmark(duration: Duration) -> Result<()> {
    let provider = MockProvider::start_server(MockProviderConfig {
        records_details: false,
        ..MockProviderConfig::default()
    })?;
    let relay = BenchmarkRelay::start_relay(&provider, "limits = ['10000/1m']")?;
    report::print_header(&[
        "Idle",
        "Memory",
        &format!("Wake-ups in {}", humantime::format_duration(duration)),
    ]);
    measure_idle_usage("After starting", &relay, duration)?;
    relay
        .create_generator(4)?
        .send_messages(0..MESSAGE_COUNT, |number| {
            TestMessage::from_number(number).with_min_size(4096)
        })
        .into_result()?;
    wait_for_count(MESSAGE_COUNT, || provider.count_accepted())?;
    measure_idle_usage(&format!("After {MESSAGE_COUNT} messages"), &relay, duration)?;
    relay.run_command("pause")?;
    relay
        .create_generator(1)?
        .send_message(TestMessage::from_number(0))?;
    measure_idle_usage(
        "After a restart with mail in the spool",
        &BenchmarkRelay::from_directory(relay.stop_process()?)?,
        duration,
    )
}

fn measure_idle_usage(label: &str, relay: &BenchmarkRelay, duration: Duration) -> Result<()> {
    let pid = relay.process.get_pid();
    sleep(SETTLING_TIME);
    let switches_before = process::count_context_switches(pid)?;
    sleep(duration);
    let switches_after = process::count_context_switches(pid)?;
    let wake_ups: u64 = switches_after
        .iter()
        .map(|(thread_id, switch_count)| {
            switch_count - switches_before.get(thread_id).unwrap_or(&0)
        })
        .sum();
    report::print_row(&[
        label,
        &report::format_mebibytes(process::read_resident_bytes(pid)?),
        &wake_ups.to_string(),
    ]);
    Ok(())
}
