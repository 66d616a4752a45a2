//! `history`: prints the recorded events and outcome of each message, including sent messages.

use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use rustix::fs::{Access, access};
use rustix::io::Errno;

use super::control_session::run_with_control_client;
use super::exit::CliExitCode;
use super::queue::format_message_details;
use crate::admin::query::filter::MessageFilter;
use crate::admin::query::history_search::{HistoryQuery, search_history};
use crate::admin::socket::{ControlClient, ControlRequest};
use crate::config::Config;
use crate::duration::{format_duration_short, parse_duration};
use crate::events::history::{self, strip_angle_brackets};
use crate::events::webhook;
use crate::problem::ProblemKind;

const PAGE_SIZE: usize = 200;

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct HistoryArgs {
    #[command(subcommand)]
    command: Option<HistoryCommand>,
    /// Print JSON, one object per line
    #[arg(long)]
    json: bool,
    /// Print only the newest COUNT messages
    #[arg(short = 'n', long, value_name = "COUNT")]
    limit: Option<usize>,
    #[command(flatten)]
    filter: MessageFilter,
    /// Select messages received within this duration, such as 2h
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    since: Option<Duration>,
}

#[derive(clap::Subcommand)]
enum HistoryCommand {
    /// Erase a recipient from the history and from the webhook backlog
    Forget {
        /// The complete address (case-insensitive)
        #[arg(long, value_name = "ADDRESS")]
        to: String,
    },
}

pub async fn run_history_command(
    config_path: Option<&Path>,
    arguments: HistoryArgs,
) -> Result<CliExitCode> {
    let config = Config::load_config(config_path)?;
    // Members of the service's group may read the queue, but not the history.
    if access(history::get_database_path(&config.spool), Access::READ_OK) == Err(Errno::ACCESS) {
        return Err(
            CliExitCode::NoPermission.with_message("only the relay's user can read the history")
        );
    }
    match &arguments.command {
        Some(HistoryCommand::Forget { to }) => erase_recipient(config_path, &config, to).await?,
        None => {
            run_with_control_client(config_path, sync_history).await?;
            print_history(&config, arguments)?;
        }
    }
    Ok(CliExitCode::Ok)
}

/// Applies pending events to the history. Prints a warning and returns `false` if the history has
/// an active problem.
async fn sync_history(control: &ControlClient) -> Result<bool> {
    control
        .send_request(ControlRequest::FlushHistory)
        .await?
        .read_response()
        .await?;
    let problems = control.get_status().await?.problems;
    let problem = problems
        .iter()
        .find(|candidate| candidate.kind == ProblemKind::History);
    if let Some(problem) = problem {
        writeln!(io::stderr(), "smtp-pacer: warning: {}", problem.text)?;
    }
    Ok(problem.is_none())
}

fn print_history(config: &Config, arguments: HistoryArgs) -> Result<()> {
    let mut output = BufWriter::new(io::stdout().lock());
    let mut query = HistoryQuery {
        filter: arguments.filter,
        max_age: arguments.since,
        ..HistoryQuery::default()
    };
    let limit = arguments.limit.unwrap_or(usize::MAX);
    let mut printed_count = 0;
    while printed_count < limit {
        query.limit = PAGE_SIZE.min(limit - printed_count);
        let page = search_history(&config.spool, &query)?;
        for message in &page.messages {
            if arguments.json {
                writeln!(output, "{}", serde_json::to_string(message)?)?;
            } else {
                writeln!(
                    output,
                    "{}",
                    format_message_details(message, query.filter.to.as_deref())
                )?;
            }
        }
        output.flush()?;
        printed_count += page.messages.len();
        query.cursor = page.next_cursor;
        if page.next_cursor.is_none() {
            break;
        }
    }
    let no_match_text = match config.history.retention {
        Duration::ZERO => "No history is kept, since `keep` is \"0s\".".into(),
        retention => format!(
            "Nothing in the history matches. The retention period is {}.",
            format_duration_short(retention.as_secs_f64())
        ),
    };
    if printed_count == 0 && !query.filter.ids.is_empty() {
        return Err(CliExitCode::NoInput.with_message(no_match_text));
    }
    if printed_count == 0 && !arguments.json {
        let hint = "A filter must match the whole text. For a part of it, put * on each side.";
        let MessageFilter {
            from, to, subject, ..
        } = &query.filter;
        let mut patterns = [from, to, subject].into_iter().flatten();
        writeln!(io::stderr(), "{no_match_text}")?;
        if patterns.any(|pattern| !pattern.contains('*')) && !config.history.retention.is_zero() {
            writeln!(io::stderr(), "{hint}")?;
        }
    }
    Ok(())
}

async fn erase_recipient(
    config_path: Option<&Path>,
    config: &Config,
    address_argument: &str,
) -> Result<()> {
    let address = strip_angle_brackets(address_argument).to_lowercase();
    if address.is_empty() || address.contains('*') {
        return Err(CliExitCode::Usage
            .with_message("--to requires one complete address, without the * wildcard"));
    }
    let filter = MessageFilter {
        to: Some(address.clone()),
        ..MessageFilter::default()
    };
    let (is_history_healthy, is_queued) = run_with_control_client(config_path, async |control| {
        let is_history_healthy = sync_history(control).await?;
        let mut responses = control.send_request(ControlRequest::List(filter)).await?;
        Ok((
            is_history_healthy,
            responses.read_response().await?.is_some(),
        ))
    })
    .await?;
    let message_count = history::erase_recipient(&config.spool, &address)?;
    let event_count = webhook::backlog::erase_recipient(&config.spool, &address)?;
    let mut output = io::stdout();
    writeln!(
        output,
        "Erased {address}. Messages in the history: {message_count}. Webhook events: {event_count}."
    )?;
    if is_queued {
        writeln!(
            output,
            "The queue still has mail for this address. Delete it with `smtp-pacer queue delete \
             --to`, or let it be sent, and then run this again."
        )?;
    }
    if !is_history_healthy {
        writeln!(
            output,
            "Run this again once the history's problem is fixed."
        )?;
    }
    Ok(())
}
