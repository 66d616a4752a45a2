//! Configures logging to standard error.

use std::io::{self, IsTerminal, Write};
use std::path::Path;
use std::sync::OnceLock;

use tracing::Level;

use crate::config::{Config, ConfigError, LogFormat};

static DAEMON_LOG_FORMAT: OnceLock<LogFormat> = OnceLock::new();

/// Loads the daemon's configuration and initializes logging. The configured log format applies even
/// if the rest of the configuration is invalid.
pub fn load_config_and_init_logging(config_path: Option<&Path>) -> Result<Config, ConfigError> {
    let config = Config::load_config(config_path);
    let format = config.as_ref().map_or_else(
        |_| LogFormat::detect_format(config_path),
        |config| config.log_format,
    );
    init_logging(*DAEMON_LOG_FORMAT.get_or_init(|| format), Level::INFO);
    config.inspect(log_config_warnings)
}

pub fn log_config_warnings(config: &Config) {
    for warning in config.collect_warnings() {
        tracing::warn!("{warning}");
    }
}

/// Reports the `error` that terminates the process. If the daemon logs JSON, so does this, so that
/// log parsers can read it.
pub fn log_fatal_error(error: &str) {
    if DAEMON_LOG_FORMAT.get() == Some(&LogFormat::Json) {
        tracing::error!(error, "cannot run");
    } else {
        let _ = writeln!(io::stderr(), "smtp-pacer: {error}");
    }
}

/// Installs the global subscriber. Calls after the first have no effect.
pub fn init_logging(format: LogFormat, max_level: Level) {
    // A failed log write must not stop delivery.
    let subscriber = tracing_subscriber::fmt()
        .log_internal_errors(false)
        .with_writer(io::stderr);
    let subscriber = subscriber
        .with_max_level(max_level)
        .with_target(false)
        .with_ansi(io::stderr().is_terminal());
    let _ = match format {
        LogFormat::Json => subscriber.json().flatten_event(true).try_init(),
        // journald adds its own timestamps.
        LogFormat::Text if std::env::var_os("JOURNAL_STREAM").is_some() => {
            subscriber.without_time().try_init()
        }
        LogFormat::Text => subscriber.try_init(),
    };
}
