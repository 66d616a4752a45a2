//! `queue top`: the most frequent senders, recipients and subjects in the queue. Each line ends
//! with the filter that selects those messages.

use std::io::{self, Write};

use anyhow::{Result, bail};

use super::selection::{SelectionArgs, format_message_count};
use crate::admin::TopEntry;
use crate::admin::query::filter::quote_for_shell;
use crate::admin::socket::{ControlClient, ControlRequest, ControlResponse};

pub async fn run_top_command(
    control: &ControlClient,
    selection: SelectionArgs,
    max_rows: usize,
) -> Result<()> {
    let Some(ControlResponse::Top(top)) = control
        .send_request(ControlRequest::Top(selection.filter, max_rows))
        .await?
        .read_response()
        .await?
    else {
        bail!("missing or unexpected response from the relay");
    };
    let mut output = io::stdout().lock();
    if selection.json {
        return Ok(writeln!(output, "{}", serde_json::to_string(&top)?)?);
    }
    writeln!(output, "{}", format_message_count(top.messages))?;
    let categories = [
        ("sender", top.sender),
        ("from", top.from),
        ("to", top.to),
        ("subject", top.subject),
    ];
    for (flag, rows) in categories.into_iter().filter(|(_, rows)| !rows.is_empty()) {
        writeln!(output)?;
        for TopEntry { text, messages } in rows {
            writeln!(output, "{messages:>9}  --{flag} {}", quote_for_shell(&text))?;
        }
    }
    Ok(())
}
