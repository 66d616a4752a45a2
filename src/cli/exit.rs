//! Process exit codes, as defined in `sysexits.h`.

use std::fmt::Display;
use std::io::{self, ErrorKind};

use super::logging;
use crate::admin::socket::AccessDenied;
use crate::config;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CliExitCode {
    Ok = 0,
    /// Generic failure: for example, `status --check` found a problem.
    Failure = 1,
    Usage = 64,
    DataError = 65,
    NoInput = 66,
    NoSuchUser = 67,
    Unavailable = 69,
    CannotCreate = 73,
    TemporaryFailure = 75,
    NoPermission = 77,
    Config = 78,
}

/// An error message with the exit code that it causes.
#[derive(Debug, thiserror::Error)]
#[error("{1}")]
struct CliError(CliExitCode, String);

impl CliExitCode {
    /// Builds an error that prints `message` and exits with this code.
    pub fn with_message(self, message: impl Display) -> anyhow::Error {
        CliError(self, message.to_string()).into()
    }

    /// Prints the help text or usage error in `clap_error`, and returns its exit code.
    pub fn report_usage(clap_error: &clap::Error) -> CliExitCode {
        // A write error cannot be reported anywhere.
        let _ = clap_error.print();
        if clap_error.use_stderr() {
            CliExitCode::Usage
        } else {
            CliExitCode::Ok
        }
    }

    /// Prints the `error` that terminated a command, and returns its exit code.
    pub fn report_error(error: &anyhow::Error) -> CliExitCode {
        // A broken pipe is not a failure: the reader, such as `head`, needs no more output.
        if error.downcast_ref().map(io::Error::kind) == Some(ErrorKind::BrokenPipe) {
            return CliExitCode::Ok;
        }
        logging::log_fatal_error(&format!("{error:#}"));
        CliExitCode::from_error(error)
    }

    /// Returns the exit code for `error`. An unrecognized error maps to `TemporaryFailure`.
    pub fn from_error(error: &anyhow::Error) -> CliExitCode {
        match error.downcast_ref() {
            Some(CliError(exit_code, _)) => *exit_code,
            None if error.is::<config::ConfigError>() => CliExitCode::Config,
            None if error.is::<AccessDenied>() => CliExitCode::NoPermission,
            None => match error.downcast_ref() {
                Some(spool::SpoolError::NewerFormat(_)) => CliExitCode::Config,
                Some(spool::SpoolError::Io(error))
                    if error.kind() == ErrorKind::PermissionDenied =>
                {
                    CliExitCode::NoPermission
                }
                _ => CliExitCode::TemporaryFailure,
            },
        }
    }
}
