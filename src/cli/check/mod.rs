//! `check`: loads everything that `serve` loads, then authenticates with each upstream and with
//! Redis, and disconnects. Sends no mail. Reports every check, and exits with the code of the first
//! failure.

mod api;
mod redis;
mod smtp;

use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;

use super::exit::CliExitCode;
use crate::admin::web;
use crate::config::upstream::TransportMode;
use crate::config::{Config, UpstreamConfig};
use crate::events::webhook::WebhookSender;
use crate::redis_limiter::RelayCluster;
use crate::smtp_server;
use crate::transport::create_http_transports;
use crate::transport::smtp::SmtpConnector;

#[derive(clap::Args)]
pub struct CheckArgs {
    /// Only validate the configuration, secrets and certificates; open no connections
    #[arg(long)]
    offline: bool,
}

pub async fn run_check_command(
    config_path: Option<&Path>,
    CheckArgs { offline }: CheckArgs,
) -> Result<CliExitCode> {
    let config = Arc::new(Config::load_config(config_path)?);
    for listener in &config.listeners {
        smtp_server::SessionConfig::from_listener(&config, listener)?;
    }
    let mut connectors = Vec::new();
    for upstream in &config.upstreams {
        let connector = (upstream.transport != TransportMode::Https)
            .then(|| SmtpConnector::new(upstream, &config));
        let transports = (upstream.transport != TransportMode::Smtp)
            .then(|| create_http_transports(upstream, &config));
        connectors.push((upstream, connector.transpose()?, transports.transpose()?));
    }
    let cluster = config.shared.as_ref().map(RelayCluster::new).transpose()?;
    WebhookSender::new(&config)?;
    web::read_certificate(&config)?;
    let mut output = io::stdout();
    writeln!(
        output,
        "The configuration, secrets and certificates are valid."
    )?;
    for warning in config.collect_warnings() {
        writeln!(output, "Warning: {warning}")?;
    }
    if offline {
        return Ok(CliExitCode::Ok);
    }

    let mut exit_code = None;
    for (upstream, connector, transports) in connectors {
        writeln!(output, "\n{}: {}", upstream.name, format_limits(upstream))?;
        if let Some(connector) = connector {
            exit_code =
                exit_code.or(smtp::check_smtp_upstream(&mut output, upstream, &connector).await?);
        }
        if let Some(transports) = transports {
            exit_code =
                exit_code.or(api::check_api_upstream(&mut output, upstream, &transports).await?);
        }
    }
    if let Some(cluster) = cluster {
        writeln!(output, "\n[shared]")?;
        exit_code = exit_code.or(redis::check_redis(&mut output, &cluster).await?);
    }
    Ok(exit_code.unwrap_or(CliExitCode::Ok))
}

fn format_limits(upstream: &UpstreamConfig) -> String {
    let limits: Vec<_> = upstream.limits.iter().map(ToString::to_string).collect();
    let is_quota_reported = upstream
        .api
        .as_ref()
        .is_some_and(|api| api.kind.can_report_quota());
    if !limits.is_empty() {
        limits.join(", ")
    } else if is_quota_reported && upstream.transport == TransportMode::Https {
        "no `limits`, so the relay uses the quota that the API reports".into()
    } else {
        "no `limits`, so only the provider's refusals throttle the relay".into()
    }
}
