//! Connects to an upstream's SMTP server, authenticates, and prints the result of each step.

use std::io::{self, Write};

use crate::cli::exit::CliExitCode;
use crate::config::{TlsMode, UpstreamConfig};
use crate::transport::smtp::{ConnectError, ConnectStep, SmtpConnector};

/// Connects to `upstream` through `connector` and writes each step to `output`. Returns the exit
/// code for the failure, or `None` on success.
pub async fn check_smtp_upstream(
    output: &mut impl Write,
    upstream: &UpstreamConfig,
    connector: &SmtpConnector,
) -> io::Result<Option<CliExitCode>> {
    let failure = match connector.open_connection().await {
        Ok(connection) => {
            connection.send_quit().await;
            None
        }
        Err(failure) => Some(failure),
    };
    print_connect_steps(output, upstream, connector, failure.as_ref())?;
    let is_possibly_blocked =
        |failure: &ConnectError| failure.step == ConnectStep::Connection && failure.reply.is_none();
    if upstream.api.is_some() && failure.as_ref().is_some_and(is_possibly_blocked) {
        writeln!(
            output,
            "  Many hosts block SMTP's ports. If this one does, set `transport = \"https\"`."
        )?;
    }
    Ok(failure.as_ref().map(map_connect_error_to_exit_code))
}

fn print_connect_steps(
    output: &mut impl Write,
    upstream: &UpstreamConfig,
    connector: &SmtpConnector,
    failure: Option<&ConnectError>,
) -> io::Result<()> {
    let tls_detail = match upstream.tls {
        TlsMode::Starttls => Some("STARTTLS, certificate verified".into()),
        TlsMode::Implicit => Some("implicit, certificate verified".into()),
        TlsMode::None => None,
    };
    for (step, label, detail) in [
        (ConnectStep::Dns, "name", Some(connector.host.clone())),
        (
            ConnectStep::Connection,
            "connection",
            Some(format!("port {}", connector.port)),
        ),
        (ConnectStep::Tls, "TLS", tls_detail),
        (
            ConnectStep::Authentication,
            "login",
            upstream
                .login
                .as_ref()
                .map(|(username, _)| format!("as {username}")),
        ),
    ] {
        match (failure.filter(|failure| failure.step == step), detail) {
            (
                Some(ConnectError {
                    description,
                    remediation,
                    ..
                }),
                _,
            ) => {
                return writeln!(
                    output,
                    "  FAILED  {label:10}  {description}\n  To fix: {remediation}."
                );
            }
            (None, Some(detail)) => writeln!(output, "  ok      {label:10}  {detail}")?,
            (None, None) => writeln!(output, "  -       {label:10}  not configured")?,
        }
    }
    Ok(())
}

fn map_connect_error_to_exit_code(failure: &ConnectError) -> CliExitCode {
    match (&failure.reply, failure.step) {
        (Some(reply), _) if reply.code < 500 => CliExitCode::TemporaryFailure,
        (Some(_), ConnectStep::Authentication) => CliExitCode::NoPermission,
        _ if failure.needs_operator => CliExitCode::Config,
        _ => CliExitCode::Unavailable,
    }
}
