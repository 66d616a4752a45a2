//! `status`: prints the queue's size, the reasons for delay, and the estimated time to empty it.

use std::io::{self, IsTerminal, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use bytesize::ByteSize;

use super::control_session::run_with_control_client;
use super::exit::CliExitCode;
use crate::admin::status::model::{LimitStatus, RelayStatus, SenderStatus, UpstreamStatus};
use crate::duration::format_duration_short;
use scheduler::rate_limit::{LimitUnit, SharedLimiterStatus};

const REFRESH_INTERVAL: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";

#[derive(clap::Args)]
pub struct StatusArgs {
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
    /// Refresh every second
    #[arg(long, conflicts_with = "check")]
    watch: bool,
    /// Print only problems that need an operator, and exit 1 if there are any
    #[arg(long)]
    check: bool,
}

pub async fn run_status_command(
    config_path: Option<&Path>,
    StatusArgs { json, watch, check }: StatusArgs,
) -> Result<CliExitCode> {
    if watch {
        return watch_status(config_path, json).await;
    }
    let status = fetch_status(config_path).await?;
    let text = match (json, check) {
        (true, _) => serde_json::to_string(&status)?,
        (_, true) if status.problems.is_empty() => format!("OK: {}", status.format_summary_line()),
        (_, true) => format_problems(&status).collect::<Vec<_>>().join("\n"),
        _ => format_status(&status),
    };
    let write_result = writeln!(io::stdout(), "{text}");
    // A broken pipe must not mask the failure exit code.
    if check && !status.problems.is_empty() {
        Ok(CliExitCode::Failure)
    } else {
        Ok(write_result.map(|()| CliExitCode::Ok)?)
    }
}

async fn watch_status(config_path: Option<&Path>, json: bool) -> Result<CliExitCode> {
    let (prefix, suffix) = if io::stdout().is_terminal() {
        (CLEAR_SCREEN, "")
    } else {
        ("", "\n")
    };
    loop {
        match fetch_status(config_path).await {
            Ok(status) if json => writeln!(io::stdout(), "{}", serde_json::to_string(&status)?)?,
            Ok(status) => writeln!(io::stdout(), "{prefix}{}{suffix}", format_status(&status))?,
            // Most likely the daemon stopped during the request.
            Err(error) if CliExitCode::from_error(&error) == CliExitCode::TemporaryFailure => {
                writeln!(io::stderr(), "smtp-pacer: {error:#}")?;
            }
            Err(error) => return Err(error),
        }
        tokio::time::sleep(REFRESH_INTERVAL).await;
    }
}

/// Fetches the status. The spool lock is released after each call, so that the daemon can start
/// during `--watch`.
async fn fetch_status(config_path: Option<&Path>) -> Result<RelayStatus> {
    run_with_control_client(config_path, async |control| control.get_status().await).await
}

fn format_problems(status: &RelayStatus) -> impl Iterator<Item = String> {
    status
        .problems
        .iter()
        .map(|problem| format!("Problem: {}", problem.text))
}

fn format_status(status: &RelayStatus) -> String {
    let mut lines: Vec<_> = format_problems(status).collect();
    lines.push(format_queue_summary(status));
    for (message_count, label, flag) in [
        (status.deferred, "of them deferred", "deferred"),
        (status.scheduled, "scheduled for later", "scheduled"),
        (status.held, "held", "held"),
        (status.failed, "failed", "failed"),
    ] {
        if message_count > 0 {
            lines.push(format!(
                "{message_count} {label}; see `smtp-pacer queue list --{flag}`."
            ));
        }
    }
    if status.dropped_off > 0 {
        lines.push(format!(
            "{} written by sendmail to the drop directory, and not yet queued.",
            status.dropped_off
        ));
    }
    for upstream in &status.upstreams {
        lines.push(format!("\n{}", upstream.format_headline()));
        lines.extend(format_upstream_details(upstream).map(|line| format!("  {line}")));
    }
    for SenderStatus {
        name,
        accepted,
        sent,
        failed,
        waiting,
        limits,
    } in &status.senders
    {
        lines.push(format!("\nSender {name}: {waiting} waiting; {accepted} accepted, {sent} sent and {failed} failed since the start"));
        lines.extend(
            limits
                .iter()
                .map(|limit| format!("  {}", format_remaining_quota(limit))),
        );
    }
    lines.join("\n")
}

fn format_remaining_quota(
    LimitStatus {
        limit,
        unit,
        left: remaining,
        ..
    }: &LimitStatus,
) -> String {
    match unit {
        LimitUnit::Bytes => format!("{} left of {limit}", ByteSize(*remaining).display().si()),
        _ => format!("{remaining} left of {limit}"),
    }
}

fn format_queue_summary(status: &RelayStatus) -> String {
    if status.queued == 0 {
        return "Nothing is queued.".into();
    }
    let lanes = status.format_lane_counts();
    let eta_text = match status.empty_in_seconds {
        Some(..1.0) => "\nIt will all be gone in a moment.".into(),
        Some(seconds) => format!(
            "\nIt will all be gone in about {}.",
            format_duration_short(seconds)
        ),
        None => status
            .all_but_deferred_in_seconds
            .map_or_else(String::new, |seconds| {
                format!(
                    "\nAll but the deferred mail will be gone in about {}.",
                    format_duration_short(seconds.max(1.0))
                )
            }),
    };
    let oldest_age = format_duration_short(status.oldest_seconds.unwrap_or_default());
    format!(
        "{} queued ({}), the oldest for {oldest_age}.{eta_text}",
        status.queued,
        lanes.join(", ")
    )
}

fn format_upstream_details(upstream: &UpstreamStatus) -> impl Iterator<Item = String> {
    let reason = upstream.why.as_ref().map(|reason| match upstream.queued {
        0 => reason.clone(),
        queued => format!("{queued} waiting: {reason}"),
    });
    let limits = upstream.limits.iter().map(format_remaining_quota);
    let sharing = upstream
        .sharing
        .as_ref()
        .map(|SharedLimiterStatus { relays, problem }| match problem {
            None if *relays == 1 => "the quota is shared, but no other relay is using it".into(),
            None => format!("the quota is shared between {relays} relays"),
            Some(problem) => format!("limited to 1/{relays} of the shared quota: {problem}"),
        });
    reason
        .into_iter()
        .chain(upstream.notes.clone())
        .chain(limits)
        .chain(sharing)
}
