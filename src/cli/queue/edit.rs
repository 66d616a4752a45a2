//! The `queue retry`, `hold`, `release`, `set-lane` and `delete` commands.

use std::io::{self, IsTerminal, Write};

use anyhow::{Result, bail};

use scheduler::MessageEdit;

use super::selection::{SelectionArgs, format_message_count, visit_entries};
use crate::admin::EditSummary;
use crate::admin::query::filter::MessageFilter;
use crate::admin::socket::{ControlClient, ControlRequest, ControlResponse};
use crate::cli::exit::CliExitCode;

/// Keeps each request within the control socket's size limit.
const MAX_IDS_PER_REQUEST: usize = 50_000;

#[derive(clap::Args)]
pub struct QueueEditArgs {
    /// Select every message; required if no id or filter is given
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    selection: SelectionArgs,
}

/// Applies `edit` to the selected messages. If `is_confirmed` is false and no ids are given,
/// prompts for confirmation and deletes, so it may be false only for a deletion.
pub async fn run_edit_command(
    control: &ControlClient,
    edit: MessageEdit,
    arguments: QueueEditArgs,
    is_confirmed: bool,
) -> Result<()> {
    let SelectionArgs { json, filter } = arguments.selection;
    if filter == MessageFilter::default() && !arguments.all {
        return Err(CliExitCode::Usage.with_message(
            "no messages selected: specify ids, a filter such as --failed, or --all",
        ));
    }
    // An unknown id, such as that of a message just sent, is reported only after the other messages
    // are edited.
    let lookup_result = if filter.ids.is_empty() {
        Ok(0)
    } else {
        visit_entries(
            control,
            MessageFilter {
                ids: filter.ids.clone(),
                ..MessageFilter::default()
            },
            |_| Ok(()),
        )
        .await
    };
    let EditSummary { changed, expired } = if is_confirmed || !filter.ids.is_empty() {
        apply_edit(control, edit, filter).await?
    } else {
        delete_messages_if_confirmed(control, filter).await?
    };
    let verb = edit.as_past_tense();
    let summary = match (json, changed, expired) {
        (true, _, 0) => serde_json::json!({verb: changed}).to_string(),
        (true, ..) => serde_json::json!({verb: changed, "expired": expired}).to_string(),
        (_, 0, 0) => format!(
            "{} {verb}.{}",
            format_message_count(0),
            get_eligibility_hint(edit)
        ),
        (_, _, 0) => format!("{} {verb}.", format_message_count(changed)),
        _ => format!(
            "{} {verb}. Skipped {} that had expired{}.",
            format_message_count(changed),
            format_message_count(expired),
            if edit == MessageEdit::Retry {
                "; add --expired to send those too"
            } else {
                ""
            }
        ),
    };
    writeln!(io::stdout(), "{summary}")?;
    lookup_result.map(drop)
}

fn get_eligibility_hint(edit: MessageEdit) -> &'static str {
    match edit {
        MessageEdit::Retry | MessageEdit::RetryExpired | MessageEdit::FlushDeferred => {
            " Only deferred or failed mail can be retried."
        }
        MessageEdit::Hold => " Only queued mail can be held.",
        MessageEdit::Release => " Only held or scheduled mail can be released.",
        MessageEdit::SetLane(_) => " Only mail in another lane can be moved.",
        MessageEdit::Delete => "",
    }
}

async fn apply_edit(
    control: &ControlClient,
    edit: MessageEdit,
    filter: MessageFilter,
) -> Result<EditSummary> {
    match control
        .send_request(ControlRequest::Apply(edit, filter))
        .await?
        .read_response()
        .await?
    {
        Some(ControlResponse::Applied(applied)) => Ok(applied),
        response => bail!("unexpected response from the relay: {response:?}"),
    }
}

/// Deletes only the messages counted for the prompt, because more may match `filter` by the time
/// the user confirms.
async fn delete_messages_if_confirmed(
    control: &ControlClient,
    filter: MessageFilter,
) -> Result<EditSummary> {
    let ids = match control
        .send_request(ControlRequest::Count(MessageEdit::Delete, filter.clone()))
        .await?
        .read_response()
        .await?
    {
        Some(ControlResponse::Ids(ids)) => ids,
        response => bail!("unexpected response from the relay: {response:?}"),
    };
    if !ids.is_empty() {
        confirm_deletion(&format_message_count(ids.len() as u64))?;
    }
    let mut deleted = EditSummary::default();
    for id_chunk in ids.chunks(MAX_IDS_PER_REQUEST) {
        deleted.changed += apply_edit(
            control,
            MessageEdit::Delete,
            MessageFilter {
                ids: id_chunk.into(),
                ..filter.clone()
            },
        )
        .await?
        .changed;
    }
    Ok(deleted)
}

fn confirm_deletion(count_text: &str) -> Result<()> {
    if !io::stdin().is_terminal() {
        return Err(CliExitCode::Usage.with_message(format!(
            "this would delete {count_text}; add --yes to do so"
        )));
    }
    write!(io::stderr(), "Delete {count_text} permanently? [y/N] ")?;
    match io::stdin().lines().next().transpose()? {
        Some(input) if ["y", "yes"].contains(&input.trim().to_lowercase().as_str()) => {
            return Ok(());
        }
        Some(_) => {}
        None => writeln!(io::stderr())?,
    }
    Err(CliExitCode::Failure.with_message("nothing was deleted"))
}
