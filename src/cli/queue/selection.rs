//! Message selection shared by the `queue` subcommands.

use std::collections::BTreeSet;

use anyhow::Result;

use crate::admin::MessageView;
use crate::admin::query::filter::{MessageFilter, quote_for_shell};
use crate::admin::socket::{ControlClient, ControlRequest, ControlResponse};
use crate::cli::exit::CliExitCode;

#[derive(Default, clap::Args)]
pub struct SelectionArgs {
    /// Print JSON, one object per line
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub filter: MessageFilter,
}

/// Calls `visit` for each message that matches `filter`, and returns their count. Fails if an id in
/// `filter.ids` is not among them.
pub async fn visit_entries(
    control: &ControlClient,
    filter: MessageFilter,
    mut visit: impl FnMut(MessageView) -> Result<()>,
) -> Result<u64> {
    let mut missing_ids = collect_requested_ids(&filter);
    let mut message_count = 0;
    let mut responses = control.send_request(ControlRequest::List(filter)).await?;
    while let Some(ControlResponse::Entry(entry)) = responses.read_response().await? {
        missing_ids.remove(&entry.id);
        visit(*entry)?;
        message_count += 1;
    }
    ensure_none_missing(missing_ids).map(|()| message_count)
}

pub fn collect_requested_ids(filter: &MessageFilter) -> BTreeSet<String> {
    filter.ids.iter().map(ToString::to_string).collect()
}

/// Returns a `NoInput` error unless `missing_ids` is empty.
pub fn ensure_none_missing(missing_ids: BTreeSet<String>) -> Result<()> {
    let Some(first_id) = missing_ids.first() else {
        return Ok(());
    };
    let overflow_suffix = if missing_ids.len() > 1 {
        format!(", nor {} more", missing_ids.len() - 1)
    } else {
        String::new()
    };
    Err(CliExitCode::NoInput.with_message(format!(
        "found no message {first_id}{overflow_suffix}; filters apply to ids too, and \
         `smtp-pacer history {first_id}` shows sent mail"
    )))
}

pub fn format_message_count(message_count: u64) -> String {
    format!(
        "{message_count} message{}",
        if message_count == 1 { "" } else { "s" }
    )
}

/// Returns suggestions to print when `filter` matches no message.
pub fn format_filter_hints(filter: &MessageFilter) -> String {
    let text_filters = [
        ("from", &filter.from),
        ("to", &filter.to),
        ("subject", &filter.subject),
        ("sender", &filter.sender),
        ("login", &filter.login),
    ];
    let active_filters = || {
        text_filters
            .iter()
            .filter_map(|(flag, pattern)| Some((flag, pattern.as_ref()?)))
    };
    let wildcard_hint = active_filters()
        .find(|(_, pattern)| !pattern.contains('*'))
        .map(|(flag, pattern)| {
            format!(
                "\nA filter must match the whole text. For a part of it, try --{flag} {}.",
                quote_for_shell(&format!("*{pattern}*"))
            )
        });
    let filter_flags: String = active_filters()
        .map(|(flag, pattern)| format!(" --{flag} {}", quote_for_shell(pattern)))
        .collect();
    let history_hint = (!filter_flags.is_empty()).then(|| {
        format!("\nSent mail has left the queue; see `smtp-pacer history{filter_flags}`.")
    });
    history_hint.into_iter().chain(wildcard_hint).collect()
}
