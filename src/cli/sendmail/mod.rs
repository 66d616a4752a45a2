//! `sendmail`: the sendmail-compatible interface, for cron, PHP's `mail()`, mailx and git.
//!
//! It needs no privileges and no secrets. It exits 0 only once the message is durable for all its
//! recipients: in the spool, or in the drop directory if the daemon is temporarily unable to accept
//! it. Otherwise nothing is sent, and the message is appended to `~/dead.letter`, because cron does
//! not retry.

mod message;
mod options;
mod relay_connection;

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result};
use clap::Parser;

use super::exit::CliExitCode;
use crate::config::{Config, DEFAULT_CONFIG_PATH, ListenerConfig, SubmissionConfig, SystemUser};
use crate::pickup::{PickupDirectories, find_listener_for_user};
use message::{SendmailMessage, parse_addresses};
use options::{SendmailArgs, SendmailMode};

pub async fn run_sendmail_command(
    config_path: Option<&Path>,
    arguments: Vec<OsString>,
) -> Result<CliExitCode> {
    let arguments = arguments
        .iter()
        .map(|argument| argument.to_string_lossy().into_owned());
    let options =
        match SendmailArgs::try_parse_from(["sendmail".into()].into_iter().chain(arguments)) {
            Ok(options) => options,
            Err(clap_error) => return Ok(CliExitCode::report_usage(&clap_error)),
        };
    match options.resolve_mode() {
        SendmailMode::Submit => submit_from_stdin(config_path, &options),
        SendmailMode::Smtp => relay_connection::proxy_smtp_session(
            &load_submission_config(config_path)?
                .map_or_else(list_default_listeners, |config| config.listeners),
        ),
        SendmailMode::List => super::queue::run_mailq_command(config_path).await,
        SendmailMode::Drain => {
            super::drain::run_drain_command(config_path, Default::default()).await
        }
        SendmailMode::Verify => verify_recipients(config_path, &options),
        SendmailMode::RebuildAliases => {
            let notice =
                "There is no database to rebuild. The relay reads its aliases at each reload.";
            writeln!(io::stdout(), "{notice}")?;
            Ok(CliExitCode::Ok)
        }
    }
}

fn submit_from_stdin(config_path: Option<&Path>, options: &SendmailArgs) -> Result<CliExitCode> {
    if options.recipients.is_empty() && !options.reads_recipients {
        return Err(CliExitCode::Usage
            .with_message("specify the recipients, or use -t to read them from the header"));
    }
    let mut message = SendmailMessage::from_reader(io::stdin().lock(), options.should_end_at_dot())
        .map_err(|error| {
            CliExitCode::NoInput.with_message(format!("cannot read the message: {error}"))
        })?;
    let Err(error) = message
        .populate_envelope(options)
        .and_then(|()| submit_or_write_drop_file(config_path, &message))
    else {
        return Ok(CliExitCode::Ok);
    };
    let dead_letter_status = match message.append_to_dead_letter() {
        Ok(config_path) => format!("the message is saved in {}", config_path.display()),
        Err(error) => format!("the message could not be saved in ~/dead.letter: {error}"),
    };
    Err(CliExitCode::from_error(&error).with_message(format!("{error:#}; {dead_letter_status}")))
}

/// Submits `message` by SMTP. After a temporary failure, writes it to the drop directory if a
/// listener accepts mail from the current user.
fn submit_or_write_drop_file(config_path: Option<&Path>, message: &SendmailMessage) -> Result<()> {
    let Some(SubmissionConfig { spool, listeners }) = load_submission_config(config_path)? else {
        return relay_connection::submit_message(&list_default_listeners(), message);
    };
    match relay_connection::submit_message(&listeners, message) {
        Err(error)
            if CliExitCode::from_error(&error) == CliExitCode::TemporaryFailure
                && find_listener_for_user(&SystemUser::get_current_user(), &listeners)
                    .is_some() =>
        {
            message.validate_control_headers()?;
            let directories = PickupDirectories::from_spool_directory(&spool);
            let write_result = directories.write_message(&message.envelope, &message.content);
            write_result.with_context(|| {
                format!("{error:#}; cannot write to {}", directories.drop.display())
            })
        }
        submit_result => submit_result,
    }
}

/// Loads the spool path and the listeners. Returns `None` if the current user cannot open the
/// configuration file.
fn load_submission_config(config_path: Option<&Path>) -> Result<Option<SubmissionConfig>> {
    match SubmissionConfig::load_config(config_path) {
        Err(_) if File::open(config_path.unwrap_or(Path::new(DEFAULT_CONFIG_PATH))).is_err() => {
            Ok(None)
        }
        load_result => Ok(Some(load_result?)),
    }
}

fn list_default_listeners() -> Vec<ListenerConfig> {
    let mut listeners = ListenerConfig::build_defaults();
    listeners.retain(|listener| !listener.is_optional);
    listeners
}

fn verify_recipients(config_path: Option<&Path>, options: &SendmailArgs) -> Result<CliExitCode> {
    if options.recipients.is_empty() {
        return Err(CliExitCode::Usage.with_message("specify the recipients to look up"));
    }
    let addressing = Config::load_config(config_path)?.addressing;
    let mut exit_code = CliExitCode::Ok;
    for argument in &options.recipients {
        for address in parse_addresses(argument)? {
            let outcome = match addressing.resolve_alias(&address) {
                _ if !addressing.is_local(&address) => "goes to the provider".into(),
                Some([]) => "is discarded".into(),
                Some(targets) => format!("goes to {}", targets.join(", ")),
                None => {
                    exit_code = CliExitCode::NoSuchUser;
                    "is local and has no alias, so its mail would be kept as failed".into()
                }
            };
            writeln!(io::stdout(), "{address} {outcome}")?;
        }
    }
    Ok(exit_code)
}
