//! `console`: prints a single-use login link for the web console.

use std::io::{self, IsTerminal, Write};
use std::path::Path;

use anyhow::{Result, bail};
use http::Uri;

use super::control_session::run_with_control_client;
use super::exit::CliExitCode;
use crate::admin::socket::{ControlRequest, ControlResponse};
use crate::admin::web::LOGIN_LINK_TTL;
use crate::duration::format_duration_short;

#[derive(clap::Args)]
pub struct ConsoleArgs {}

/// Writes only the link to standard output, so that it can be passed to a browser.
pub async fn run_console_command(
    config_path: Option<&Path>,
    _arguments: ConsoleArgs,
) -> Result<CliExitCode> {
    let link = run_with_control_client(config_path, async |control| {
        match control
            .send_request(ControlRequest::Console)
            .await?
            .read_response()
            .await?
        {
            Some(ControlResponse::Link(link)) => Ok(link),
            response => bail!("unexpected response from the relay: {response:?}"),
        }
    })
    .await?;
    writeln!(io::stdout(), "{link}")?;
    if io::stdout().is_terminal() {
        writeln!(
            io::stderr(),
            "\n{}",
            format_link_instructions(&link.parse()?)
        )?;
    }
    Ok(CliExitCode::Ok)
}

fn format_link_instructions(link: &Uri) -> String {
    let lifetime = format_duration_short(LOGIN_LINK_TTL.as_secs_f64());
    let mut instructions = format!("This login link is single-use and expires in {lifetime}.");
    if let Some((host, port)) = link.host().zip(link.port())
        && ["localhost", "127.0.0.1", "[::1]"].contains(&host)
    {
        instructions += "\nFor a browser on another machine, first run this there:\n\n";
        instructions += &format!("  ssh -N -L {port}:{host}:{port} THIS-HOST");
    }
    instructions
}
