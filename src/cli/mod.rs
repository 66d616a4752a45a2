//! The command-line interface, with one module per subcommand.

mod check;
mod console;
mod control_session;
mod demo;
mod drain;
mod exit;
mod hash_password;
mod health;
mod history;
mod init;
mod logging;
mod manual;
mod pause;
mod queue;
mod sendmail;
mod serve;
mod status;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

use exit::CliExitCode;

const CONFIG_PATH_VARIABLE: &str = "SMTP_PACER_CONFIG";

/// An SMTP relay that sends mail as fast as a provider's quota allows, and no faster.
#[derive(Parser)]
#[command(name = "smtp-pacer", version)]
struct CliArgs {
    /// The configuration file [default: /etc/smtp-pacer/config.toml]
    #[arg(
        short,
        long,
        global = true,
        env = CONFIG_PATH_VARIABLE,
        value_name = "FILE"
    )]
    config: Option<PathBuf>,
    #[command(subcommand)]
    command: CliCommand,
}

#[derive(Subcommand)]
enum CliCommand {
    /// Demonstrate pacing a burst against a mock provider; needs no account
    Demo(demo::DemoArgs),
    /// Write a configuration for a provider
    Init(init::InitArgs),
    /// Validate the configuration, connect and authenticate, without sending mail
    Check(check::CheckArgs),
    /// Run the relay. SIGHUP reloads the configuration, and SIGTERM stops it gracefully
    Serve,
    /// Show the queued mail, why it is delayed, and the estimated time to send it
    Status(status::StatusArgs),
    /// Exit 0 if the relay is running and responding; for container probes
    Health,
    /// Cancel the relay's own retry delays, and send until the queue is empty
    Drain(drain::DrainArgs),
    /// List, retry, hold, delete or export queued messages
    #[command(subcommand)]
    Queue(queue::QueueCommand),
    /// Stop sending until `resume`; mail is still accepted
    Pause,
    /// Resume sending
    Resume {
        /// Also clear any delay that a provider requested, and try one message
        #[arg(long)]
        now: bool,
    },
    /// Search the delivery history, including sent mail
    History(history::HistoryArgs),
    /// Print a single-use login link for the web console
    Console(console::ConsoleArgs),
    /// Submit mail from standard input; compatible with the sendmail program
    #[command(disable_help_flag = true)]
    Sendmail {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Read a password, and print the hash for a listener's `logins`
    HashPassword,
    /// Print the manual page, or completions for a shell
    Manual(manual::ManualArgs),
}

pub fn main() -> ExitCode {
    let exit_code = match parse_arguments(collect_arguments()) {
        Ok(cli) => run_command(cli).unwrap_or_else(|error| CliExitCode::report_error(&error)),
        Err(clap_error) => CliExitCode::report_usage(&clap_error),
    };
    ExitCode::from(exit_code as u8)
}

/// Returns the process arguments. If the program was invoked as `sendmail` or `mailq`, inserts the
/// equivalent subcommand.
fn collect_arguments() -> Vec<OsString> {
    let mut arguments: Vec<_> = std::env::args_os().collect();
    let implied_arguments: &[&str] = match arguments
        .first()
        .and_then(|path| Path::new(path).file_name()?.to_str())
    {
        Some("sendmail") => &["sendmail"],
        Some("mailq") => &["sendmail", "-bp"],
        _ => &[],
    };
    let insert_index = arguments.len().min(1);
    arguments.splice(
        insert_index..insert_index,
        implied_arguments.iter().map(OsString::from),
    );
    arguments
}

fn parse_arguments(mut arguments: Vec<OsString>) -> Result<CliArgs, clap::Error> {
    // Fast path: `sendmail` runs once per message, and building the parser for every subcommand
    // would be much of its run time.
    let is_config_flag = |argument: &OsString| {
        ["-c", "--config"]
            .iter()
            .any(|flag| argument.to_string_lossy().starts_with(flag))
    };
    if arguments
        .get(1)
        .is_some_and(|argument| argument == "sendmail")
        && !arguments.iter().any(is_config_flag)
    {
        return Ok(CliArgs {
            config: std::env::var_os(CONFIG_PATH_VARIABLE)
                .filter(|value| !value.is_empty())
                .map(PathBuf::from),
            command: CliCommand::Sendmail {
                arguments: arguments.split_off(2),
            },
        });
    }
    // clap consumes a leading `--`. Duplicate it, because `sendmail` needs it to avoid parsing a
    // recipient as an option.
    if let Some(index) = arguments
        .windows(2)
        .position(|pair| pair == ["sendmail", "--"])
    {
        arguments.insert(index + 1, "--".into());
    }
    CliArgs::try_parse_from(arguments)
}

fn run_command(CliArgs { config, command }: CliArgs) -> Result<CliExitCode> {
    // One thread serves all sockets, because most of the work is in the kernel and the journal
    // thread.
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let config_path = config.as_deref();
    let exit_code = runtime.block_on(async {
        match command {
            CliCommand::Demo(arguments) => demo::run_demo_command(arguments).await,
            CliCommand::Init(arguments) => init::run_init_command(config_path, arguments),
            CliCommand::Check(arguments) => check::run_check_command(config_path, arguments).await,
            CliCommand::Serve => serve::run_serve_command(config_path).await,
            CliCommand::Status(arguments) => {
                status::run_status_command(config_path, arguments).await
            }
            CliCommand::Health => health::run_health_command(config_path).await,
            CliCommand::Drain(arguments) => drain::run_drain_command(config_path, arguments).await,
            CliCommand::Queue(command) => queue::run_queue_command(config_path, command).await,
            CliCommand::Pause => pause::run_pause_command(config_path).await,
            CliCommand::Resume { now } => pause::run_resume_command(config_path, now).await,
            CliCommand::History(arguments) => {
                history::run_history_command(config_path, arguments).await
            }
            CliCommand::Console(arguments) => {
                console::run_console_command(config_path, arguments).await
            }
            CliCommand::Sendmail { arguments } => {
                sendmail::run_sendmail_command(config_path, arguments).await
            }
            CliCommand::HashPassword => hash_password::run_hash_password_command(),
            CliCommand::Manual(arguments) => {
                manual::run_manual_command(arguments, CliArgs::command())
            }
        }
    });
    // A blocked DNS lookup must not delay the exit.
    runtime.shutdown_background();
    exit_code
}
