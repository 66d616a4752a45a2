//! `queue list` and `queue show`. Both stream their output, regardless of the queue length.

use std::io::{self, BufWriter, IsTerminal, Write};

use anyhow::Result;
use bytesize::ByteSize;

use super::details::{format_message_details, format_seconds};
use super::selection::{SelectionArgs, format_filter_hints, visit_entries};
use crate::admin::socket::ControlClient;
use crate::admin::{MessageState, MessageView};

const TABLE_HEADER: &str =
    "ID                   STATE      LANE        AGE      SIZE  FROM > TO  SUBJECT\n";

pub async fn run_list_command(control: &ControlClient, selection: SelectionArgs) -> Result<()> {
    let should_print_header = io::stdout().is_terminal() && !selection.json;
    print_entries(
        control,
        selection,
        if should_print_header {
            TABLE_HEADER
        } else {
            ""
        },
        format_entry_line,
    )
    .await
}

pub async fn run_show_command(control: &ControlClient, selection: SelectionArgs) -> Result<()> {
    print_entries(control, selection, "", |entry| {
        format_message_details(entry, None)
    })
    .await
}

async fn print_entries(
    control: &ControlClient,
    selection: SelectionArgs,
    mut header: &str,
    format_entry: fn(&MessageView) -> String,
) -> Result<()> {
    let mut output = BufWriter::new(io::stdout().lock());
    let print_entry = |entry: MessageView| {
        let text = if selection.json {
            serde_json::to_string(&entry)?
        } else {
            format_entry(&entry)
        };
        Ok(writeln!(output, "{}{text}", std::mem::take(&mut header))?)
    };
    if visit_entries(control, selection.filter.clone(), print_entry).await? == 0 && !selection.json
    {
        writeln!(
            io::stderr(),
            "No messages in the queue.{}",
            format_filter_hints(&selection.filter)
        )?;
    }
    Ok(output.flush()?)
}

fn format_entry_line(entry: &MessageView) -> String {
    use MessageState::{Aliased, Delivered, Redirected};
    let MessageView {
        id,
        state,
        from,
        subject,
        recipients,
        ..
    } = entry;
    let age = entry
        .timing
        .map_or_default(|timing| format_seconds(timing.age_seconds));
    let size = ByteSize(entry.size).display().si().to_string();
    // Prefer a recipient that keeps the message in the queue.
    let undelivered = recipients
        .iter()
        .find(|recipient| !matches!(recipient.state, Delivered | Aliased | Redirected));
    let first_address = undelivered
        .or(recipients.first())
        .map_or("", |recipient| &recipient.address);
    let overflow_suffix = if recipients.len() > 1 {
        format!(" +{}", recipients.len() - 1)
    } else {
        String::new()
    };
    format!(
        "{id}  {state:9}  {:6}  {age:>7}  {size:>8}  {from} > \
         {first_address}{overflow_suffix}  {subject}",
        entry.lane.as_str()
    )
}
