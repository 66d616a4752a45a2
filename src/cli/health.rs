//! `health`: a container liveness probe that checks whether the relay is running and responding.
//!
//! A provider outage does not fail the probe, because a restart would not fix it. `status --check`
//! reports outages.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::time::timeout;

use super::exit::CliExitCode;
use crate::admin::socket::{ControlRequest, ResponseStream};
use crate::config::SubmissionConfig;

const PING_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn run_health_command(config_path: Option<&Path>) -> Result<CliExitCode> {
    let ping = async {
        let spool_path = SubmissionConfig::load_config(config_path)?.spool;
        ResponseStream::from_daemon(&spool_path, ControlRequest::Ping)
            .await?
            .read_response()
            .await
    };
    let ping_result = timeout(PING_TIMEOUT, ping)
        .await
        .context("timed out waiting for the relay to respond");
    // Docker defines only the exit codes 0 and 1 for health checks.
    ping_result
        .flatten()
        .map(|_| CliExitCode::Ok)
        .map_err(|error| CliExitCode::Failure.with_message(format!("{error:#}")))
}
