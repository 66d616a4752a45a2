//! `queue`: inspects and edits messages, selected by id or by filter.

mod details;
mod edit;
mod export;
mod list;
mod selection;
mod top;

use std::path::{Path, PathBuf};

use anyhow::Result;
pub use details::format_message_details;
use scheduler::{Lane, MessageEdit};
use selection::SelectionArgs;

use super::control_session::run_with_control_client;
use super::exit::CliExitCode;
use crate::admin::socket::ControlClient;

#[derive(clap::Subcommand)]
pub enum QueueCommand {
    /// Print one line per message
    List(SelectionArgs),
    /// Print each recipient's state and last reply
    Show(SelectionArgs),
    /// Count messages by sender, recipient and subject
    Top {
        /// Number of rows to show per category
        #[arg(short = 'n', long, default_value_t = 10)]
        count: usize,
        #[command(flatten)]
        selection: SelectionArgs,
    },
    /// Retry deferred and failed mail now
    Retry {
        /// Also send expired mail, regardless of its age
        #[arg(long)]
        expired: bool,
        #[command(flatten)]
        arguments: edit::QueueEditArgs,
    },
    /// Hold mail until it is released
    Hold(edit::QueueEditArgs),
    /// Release held or scheduled mail for sending now
    Release(edit::QueueEditArgs),
    /// Move mail to another lane
    SetLane {
        /// The new lane: high, normal or low
        #[arg(value_name = "LANE")]
        target_lane: Lane,
        #[command(flatten)]
        arguments: edit::QueueEditArgs,
    },
    /// Delete mail permanently, without sending a bounce
    Delete {
        /// Do not prompt for confirmation
        #[arg(short, long)]
        yes: bool,
        #[command(flatten)]
        arguments: edit::QueueEditArgs,
    },
    /// Write each message to ID.eml
    Export {
        /// The output directory
        #[arg(short, long, value_name = "DIRECTORY", default_value = ".")]
        output: PathBuf,
        #[command(flatten)]
        selection: SelectionArgs,
    },
}

pub async fn run_queue_command(
    config_path: Option<&Path>,
    command: QueueCommand,
) -> Result<CliExitCode> {
    let operation = async |control: &ControlClient| match command {
        QueueCommand::List(selection) => list::run_list_command(control, selection).await,
        QueueCommand::Show(selection) => list::run_show_command(control, selection).await,
        QueueCommand::Top { count, selection } => {
            top::run_top_command(control, selection, count).await
        }
        QueueCommand::Retry { expired, arguments } => {
            let retry = if expired {
                MessageEdit::RetryExpired
            } else {
                MessageEdit::Retry
            };
            edit::run_edit_command(control, retry, arguments, true).await
        }
        QueueCommand::Hold(arguments) => {
            edit::run_edit_command(control, MessageEdit::Hold, arguments, true).await
        }
        QueueCommand::Release(arguments) => {
            edit::run_edit_command(control, MessageEdit::Release, arguments, true).await
        }
        QueueCommand::SetLane {
            target_lane,
            arguments,
        } => {
            edit::run_edit_command(control, MessageEdit::SetLane(target_lane), arguments, true)
                .await
        }
        QueueCommand::Delete { yes, arguments } => {
            edit::run_edit_command(control, MessageEdit::Delete, arguments, yes).await
        }
        QueueCommand::Export { output, selection } => {
            export::run_export_command(control, selection, &output).await
        }
    };
    run_with_control_client(config_path, operation)
        .await
        .map(|()| CliExitCode::Ok)
}

pub async fn run_mailq_command(config_path: Option<&Path>) -> Result<CliExitCode> {
    run_queue_command(config_path, QueueCommand::List(SelectionArgs::default())).await
}
