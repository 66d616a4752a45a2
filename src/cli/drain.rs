//! `drain`: sends until the queue is empty, with or without the daemon, and shows the progress.

use std::io::{self, IsTerminal, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use tokio::signal::unix::{SignalKind, signal};
use tracing::Level;

use super::exit::CliExitCode;
use super::logging;
use crate::admin::socket::{ControlClient, ControlRequest, ControlResponse};
use crate::admin::status::model::{RelayStatus, UpstreamAvailability, UpstreamStatus};
use crate::config::Config;
use crate::duration::{format_duration_short, parse_duration};

/// Without `--timeout`, a drain stops after this duration with no actual or expected progress.
const NO_PROGRESS_TIMEOUT: Duration = Duration::from_secs(10);
const STATUS_LINE_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Default, clap::Args)]
pub struct DrainArgs {
    /// Stop after this duration, such as 20s [default: when waiting for quota would not help]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    timeout: Option<Duration>,
}

pub async fn run_drain_command(
    config_path: Option<&Path>,
    DrainArgs { timeout }: DrainArgs,
) -> Result<CliExitCode> {
    let config = Config::load_config(config_path)?;
    logging::init_logging(
        config.log_format,
        if io::stderr().is_terminal() {
            Level::WARN
        } else {
            Level::INFO
        },
    );
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let control = ControlClient::open_spool_or_connect(config, true).await?;
    let progress_bar = ProgressBar::with_draw_target(None, ProgressDrawTarget::stdout());
    progress_bar.set_style(ProgressStyle::with_template(
        "{bar:20} {pos}/{len}  {wide_msg}",
    )?);
    let drain_result = tokio::select! {
        drain_result = track_drain_progress(&control, &progress_bar, timeout.is_none()) => drain_result,
        () = tokio::time::sleep(timeout.unwrap_or(Duration::MAX)) => Ok(()),
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    };
    progress_bar.finish_and_clear();
    let status = control.get_status().await;
    // Submissions that were in flight may have emptied the queue after `status` was read.
    let final_counts = control.close_spool().await?;
    let status = drain_result.and(status)?;
    report_drain_result(&RelayStatus {
        queued: final_counts.map_or(status.queued, |final_counts| final_counts.queued),
        ..status
    })
}

async fn track_drain_progress(
    control: &ControlClient,
    progress_bar: &ProgressBar,
    should_stop_on_stall: bool,
) -> Result<()> {
    let mut responses = control.send_request(ControlRequest::Drain).await?;
    let mut last_progress_at = Instant::now();
    let mut next_line_at = Instant::now();
    let mut queued_count = 0u64;
    while let Some(ControlResponse::Status(status)) = responses.read_response().await? {
        let dequeued_count = queued_count.saturating_sub(status.queued);
        queued_count = status.queued;
        progress_bar.inc(dequeued_count);
        progress_bar.set_length(progress_bar.position() + queued_count);
        progress_bar.set_message(format_progress_message(&status));
        if progress_bar.is_hidden() && queued_count > 0 && Instant::now() >= next_line_at {
            let _ = writeln!(io::stdout(), "{}", status.format_summary_line());
            next_line_at = Instant::now() + STATUS_LINE_INTERVAL;
        }
        if status.will_move || dequeued_count > 0 {
            last_progress_at = Instant::now();
        }
        if status.paused || should_stop_on_stall && last_progress_at.elapsed() > NO_PROGRESS_TIMEOUT
        {
            break;
        }
    }
    Ok(())
}

/// Formats the estimated time and the upstream faults, short enough to fit beside the progress bar.
fn format_progress_message(status: &RelayStatus) -> String {
    let eta = status
        .empty_in_seconds
        .map(|seconds| format!("about {} left", format_duration_short(seconds)));
    let faulted_upstreams = status
        .upstreams
        .iter()
        .filter(|upstream| upstream.state != UpstreamAvailability::Ready);
    let parts: Vec<_> = eta
        .into_iter()
        .chain(faulted_upstreams.map(UpstreamStatus::format_headline))
        .collect();
    if parts.is_empty() {
        "no time estimate".into()
    } else {
        parts.join("; ")
    }
}

fn report_drain_result(status: &RelayStatus) -> Result<CliExitCode> {
    if status.queued > 0 {
        let backlogged_upstreams = status
            .upstreams
            .iter()
            .filter(|upstream| upstream.queued > 0);
        let reasons = backlogged_upstreams.filter_map(|upstream| {
            Some(format!("\n  {}: {}", upstream.name, upstream.why.as_ref()?))
        });
        return Err(CliExitCode::TemporaryFailure.with_message(format!(
            "{} still queued{}",
            status.queued,
            reasons.collect::<String>()
        )));
    }
    let remaining = [
        (status.scheduled, "scheduled"),
        (status.held, "held"),
        (status.failed, "failed"),
    ]
    .into_iter()
    .filter(|(message_count, _)| *message_count > 0);
    let remaining = remaining.map(|(message_count, state_name)| {
        format!(" {message_count} {state_name}; see `smtp-pacer queue list --{state_name}`.")
    });
    // A broken pipe must not affect the exit code.
    let _ = writeln!(
        io::stdout(),
        "Nothing is queued.{}",
        remaining.collect::<String>()
    );
    Ok(CliExitCode::Ok)
}
