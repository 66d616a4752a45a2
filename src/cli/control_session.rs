//! Gives a command access to the queue, whether or not the daemon is running.

use std::path::Path;

use anyhow::Result;
use tracing::Level;

use super::logging;
use crate::admin::socket::ControlClient;
use crate::config::Config;

/// Opens a control client, runs `operation`, and closes the client. For commands that inspect or
/// edit the queue without sending mail.
pub async fn run_with_control_client<T>(
    config_path: Option<&Path>,
    operation: impl AsyncFnOnce(&ControlClient) -> Result<T>,
) -> Result<T> {
    let config = Config::load_config(config_path)?;
    logging::init_logging(config.log_format, Level::WARN);
    let control = ControlClient::open_spool_or_connect(config, false).await?;
    let result = operation(&control).await;
    control.close_spool().await?;
    result
}
