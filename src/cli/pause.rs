//! The `pause` and `resume` commands.

use std::io::{self, Write};
use std::path::Path;

use anyhow::Result;

use super::control_session::run_with_control_client;
use super::exit::CliExitCode;
use crate::admin::socket::ControlRequest;

pub async fn run_pause_command(config_path: Option<&Path>) -> Result<CliExitCode> {
    send_requests(
        config_path,
        vec![ControlRequest::SetPaused(true)],
        "Sending is paused. Mail is still accepted.",
    )
    .await
}

pub async fn run_resume_command(
    config_path: Option<&Path>,
    should_clear_delays: bool,
) -> Result<CliExitCode> {
    if should_clear_delays {
        let requests = vec![
            ControlRequest::ClearRetryAfter,
            ControlRequest::SetPaused(false),
        ];
        return send_requests(
            config_path,
            requests,
            "Any stated delay is dropped. One message will be tried now.",
        )
        .await;
    }
    send_requests(
        config_path,
        vec![ControlRequest::SetPaused(false)],
        "Sending is no longer paused.",
    )
    .await
}

/// Sends `requests` in order, then prints `confirmation`.
async fn send_requests(
    config_path: Option<&Path>,
    requests: Vec<ControlRequest>,
    confirmation: &str,
) -> Result<CliExitCode> {
    run_with_control_client(config_path, async |control| {
        for request in requests {
            control.send_request(request).await?.read_response().await?;
        }
        Ok(())
    })
    .await?;
    writeln!(io::stdout(), "{confirmation}")?;
    Ok(CliExitCode::Ok)
}
