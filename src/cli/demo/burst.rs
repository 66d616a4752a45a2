//! The first part of the demo: a burst, an urgent message queued behind it, and external traffic
//! that consumes the same quota.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use console::style;

use super::chart::DeliveryChart;
use super::environment::{DemoEnvironment, QUOTA};
use super::stats::ArrivalStats;
use mock_provider::{LoadGenerator, TestMessage};

pub const BURST_SIZE: usize = 12 * QUOTA;
/// Sequence number of the urgent message.
const URGENT_MESSAGE_NUMBER: usize = BURST_SIZE;
/// Number of arrivals after which the urgent message is submitted.
const URGENT_SUBMIT_THRESHOLD: usize = 2 * QUOTA + QUOTA / 2;
/// Number of messages that the external traffic sends.
const EXTERNAL_MESSAGE_COUNT: usize = QUOTA + QUOTA / 2;
/// Number of arrivals after which the external traffic starts.
const EXTERNAL_TRAFFIC_THRESHOLD: usize = 6 * QUOTA;
/// Shorter than the provider's latency, so that the external traffic takes free quota first.
const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// Returns the delivery time of the burst, or `None` if the demo was interrupted.
pub fn run_burst_demo(mut environment: DemoEnvironment) -> Result<Option<Duration>> {
    print_introduction(&environment)?;
    let load_generator = LoadGenerator::new(environment.relay.get_tcp_address()?);
    let started_at = Instant::now();
    LoadGenerator {
        connection_count: 8,
        ..load_generator.clone()
    }
    .send_messages(0..BURST_SIZE, TestMessage::from_number)
    .into_result()?;
    let submit_seconds = started_at.elapsed().as_secs_f64();
    writeln!(
        io::stdout(),
        "The application submits {BURST_SIZE} messages in {submit_seconds:.2} s, without waiting for delivery.\n"
    )?;

    let mut chart = DeliveryChart::new(BURST_SIZE + 1)?;
    let mut stats = ArrivalStats::default();
    let mut urgent_submitted_at = None;
    let mut external_count = 0;
    // The arrival count at the latest refusal. Reset to `None` once the relay has recovered.
    let mut arrivals_at_refusal = None;
    while stats.count_distinct() <= BURST_SIZE && !stats.is_stalled(started_at) {
        if !environment.sleep_and_check_running(POLL_INTERVAL)? {
            return Ok(None);
        }
        if urgent_submitted_at.is_none() && stats.count_distinct() >= URGENT_SUBMIT_THRESHOLD {
            urgent_submitted_at = Some(Instant::now());
            load_generator.send_message(
                TestMessage::from_number(URGENT_MESSAGE_NUMBER).with_high_priority(),
            )?;
        }
        if stats.count_distinct() >= EXTERNAL_TRAFFIC_THRESHOLD {
            let consumed_count = environment
                .provider
                .consume_quota(EXTERNAL_MESSAGE_COUNT - external_count);
            if external_count == 0 && consumed_count > 0 {
                chart.add_annotation(
                    style("Another program starts to consume the same quota.".into()).yellow(),
                );
            }
            chart.add_external_traffic(consumed_count);
            external_count += consumed_count;
        }

        let now = Instant::now();
        let record = environment.provider.take_recording();
        for message in record.messages {
            stats.record_arrival(&message);
            let is_urgent = message.parse_number() == Some(URGENT_MESSAGE_NUMBER);
            chart.add_arrival(message.received_at, is_urgent)?;
            if let Some(submitted_at) = urgent_submitted_at.filter(|_| is_urgent) {
                let overtaken_count = BURST_SIZE + 1 - stats.count_distinct();
                let latency_seconds = (message.received_at - submitted_at).as_secs_f64();
                let annotation = format!(
                    "An urgent message passes {overtaken_count} others, and arrives in {latency_seconds:.2} s."
                );
                chart.add_annotation(style(annotation).magenta());
            }
            if arrivals_at_refusal
                .take_if(|arrived_count| stats.count_distinct() >= *arrived_count + QUOTA / 2)
                .is_some()
            {
                chart.add_annotation(
                    style(
                        "The relay has waited for the requested delay, and resumes sending.".into(),
                    )
                    .green(),
                );
            }
        }
        if let Some(refusal) = record
            .exchanges
            .iter()
            .find(|event| event.reply.starts_with("452"))
            && arrivals_at_refusal
                .replace(stats.count_distinct())
                .is_none()
        {
            chart.add_annotation(style(format!("The provider replies: {}", refusal.reply)).red());
        }
        chart.draw_rows(now)?;
    }
    chart.finish_chart()?;
    print_summary(&stats, environment.provider.count_throttled())?;
    Ok(stats
        .get_last_arrival_time()
        .map(|last_arrival| last_arrival - started_at))
}

fn print_introduction(environment: &DemoEnvironment) -> Result<()> {
    let relay_address = environment.relay.get_tcp_address()?.to_string();
    let provider_address = environment.provider.address;
    let diagram = style("application ──SMTP──▶ smtp-pacer ──TLS, login──▶ mock provider").bold();
    let addresses = style(format!("{:22}{relay_address:27}{provider_address}", "")).dim();
    let quota_text = format!("The provider takes {QUOTA} messages a second, and refuses any more.");
    Ok(writeln!(
        io::stdout(),
        "\n{diagram}\n{addresses}\n\n{quota_text}"
    )?)
}

fn print_summary(stats: &ArrivalStats, refusal_count: usize) -> Result<()> {
    let sent_count = BURST_SIZE + 1;
    let arrived_count = stats.count_distinct();
    let mut output = io::stdout();
    writeln!(output, "\n{}", style("Counted at the provider").bold())?;
    writeln!(
        output,
        "  arrived         {arrived_count} of {sent_count}, {} lost, {} repeated",
        sent_count - arrived_count,
        stats.count_duplicates()
    )?;
    writeln!(
        output,
        "  busiest second  {} messages, of {QUOTA} allowed",
        stats.compute_peak_window_count()
    )?;
    writeln!(
        output,
        "  refusals        {refusal_count}, none of which reached the application"
    )?;
    ensure!(arrived_count == sent_count, "the relay stopped sending");
    Ok(())
}
