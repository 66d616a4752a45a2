//! Runs `alert_command` once when a problem starts and once when it ends, also across restarts.

use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use minicbor::{Decode, Encode};
use tokio::process::Command;
use tokio::time::{sleep, timeout};

use super::AdminService;
use crate::config::Config;
use crate::problem::Problem;
use crate::storage::MetadataStore;

const METADATA_KEY: &str = "alerts";
const COMMAND_TIMEOUT: Duration = Duration::from_secs(60);
const POLL_INTERVAL_RANGE: (Duration, Duration) =
    (Duration::from_millis(100), Duration::from_secs(10));

/// Polls the relay status and sends alerts until cancelled. Returns immediately if no
/// `alert_command` is configured.
pub async fn run_alert_loop(
    admin_service: Arc<AdminService>,
    metadata: Arc<MetadataStore>,
    config: Arc<Config>,
) {
    let Some(command) = &config.alerts.command else {
        return;
    };
    let interval = (config.alerts.after.min(config.alerts.stuck_after) / 10)
        .clamp(POLL_INTERVAL_RANGE.0, POLL_INTERVAL_RANGE.1);
    loop {
        sleep(interval).await;
        if let Err(error) = send_changed_alerts(
            &admin_service,
            &metadata,
            command,
            &config.addressing.hostname,
        )
        .await
        {
            tracing::error!(%error, "alert_command failed; retrying later");
            sleep(interval * 5).await;
        }
    }
}

/// A problem whose `started` alert was sent. Stored in the spool's metadata, so the CBOR numbers
/// must not change.
#[derive(Clone, PartialEq, Encode, Decode)]
#[cbor(map)]
struct ActiveAlert {
    #[n(0)]
    kind: String,
    #[n(1)]
    upstream: Option<String>,
    /// The most recent problem text, so that the `ended` alert reports the problem's duration.
    #[n(2)]
    text: String,
}

impl ActiveAlert {
    fn is_same_problem(&self, other: &ActiveAlert) -> bool {
        self.kind == other.kind && self.upstream == other.upstream
    }
}

async fn send_changed_alerts(
    admin_service: &AdminService,
    metadata: &MetadataStore,
    command: &str,
    hostname: &str,
) -> Result<()> {
    let mut active_alerts: Vec<ActiveAlert> =
        metadata.get_metadata(METADATA_KEY)?.unwrap_or_default();
    let problems = admin_service.get_status().await?.problems.into_iter();
    let current_alerts: Vec<_> = problems
        .map(
            |Problem {
                 kind,
                 upstream,
                 text,
             }| ActiveAlert {
                kind: kind.get_name(),
                upstream,
                text,
            },
        )
        .collect();
    while let Some(ended_index) = active_alerts.iter().position(|active| {
        !current_alerts
            .iter()
            .any(|current| current.is_same_problem(active))
    }) {
        run_alert_command(
            command,
            "ended",
            &active_alerts.remove(ended_index),
            hostname,
        )
        .await?;
        metadata.set_metadata(METADATA_KEY, &active_alerts);
    }
    for alert in current_alerts {
        if let Some(active) = active_alerts
            .iter_mut()
            .find(|active| active.is_same_problem(&alert))
        {
            *active = alert;
        } else {
            run_alert_command(command, "started", &alert, hostname).await?;
            active_alerts.push(alert);
        }
        metadata.set_metadata(METADATA_KEY, &active_alerts);
    }
    Ok(())
}

/// Runs `command` in a shell. The alert text can contain a provider's reply, so it is passed only
/// in an environment variable.
async fn run_alert_command(
    command: &str,
    event: &str,
    alert: &ActiveAlert,
    hostname: &str,
) -> Result<()> {
    let prefix = if event == "ended" { "resolved: " } else { "" };
    let mut shell = Command::new("/bin/sh");
    shell
        .args(["-c", command])
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .kill_on_drop(true);
    for variable_name in [
        "SMTP_PACER_UPSTREAM_PASSWORD",
        "SMTP_PACER_SHARED_URL",
        "NOTIFY_SOCKET",
    ] {
        shell.env_remove(variable_name);
    }
    shell.envs([
        ("ALERT_EVENT", event),
        ("ALERT_KIND", alert.kind.as_str()),
        (
            "ALERT_UPSTREAM",
            alert.upstream.as_deref().unwrap_or_default(),
        ),
        (
            "ALERT_TEXT",
            &format!("smtp-pacer on {hostname}: {prefix}{}", alert.text),
        ),
    ]);
    let status = timeout(COMMAND_TIMEOUT, shell.status())
        .await
        .context("the command timed out after 60 s and was killed")??;
    ensure!(status.success(), "{status}");
    tracing::info!(
        event,
        kind = alert.kind,
        upstream = alert.upstream,
        "alert sent"
    );
    Ok(())
}
