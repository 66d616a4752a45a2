//! `serve`: starts the daemon's components, reloads them on SIGHUP, and stops them on SIGTERM.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::{JoinSet, spawn_blocking};
use tracing::{error, info};

use scheduler::MessageEdit;

use super::exit::CliExitCode;
use super::logging;
use crate::admin::query::filter::MessageFilter;
use crate::admin::socket::{ControlServer, open_spool_unless_served};
use crate::admin::web::WebConsole;
use crate::admin::{AdminService, DeliveryClients, alerts, systemd};
use crate::components::RelayComponents;
use crate::config::Config;
use crate::events::webhook::WebhookSender;
use crate::pickup::PickupService;
use crate::problem::ProblemKind;
use crate::smtp_server::SmtpServer;

/// Minimum and maximum interval between two purges of failed messages.
const PURGE_INTERVAL_BOUNDS: (Duration, Duration) =
    (Duration::from_millis(100), Duration::from_hours(1));

/// The running components of the relay.
struct Daemon {
    config: Arc<Config>,
    components: RelayComponents,
    admin_service: Arc<AdminService>,
    smtp_server: SmtpServer,
    pickup_service: PickupService,
    console: Arc<WebConsole>,
    background_tasks: JoinSet<()>,
    control_server: ControlServer,
}

pub async fn run_serve_command(config_path: Option<&Path>) -> Result<CliExitCode> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut hangup = signal(SignalKind::hangup())?;
    // Abort on panic: the spool recovers from a crash, but the relay cannot run correctly after one
    // of its tasks has died.
    let previous_hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic_info| {
        previous_hook(panic_info);
        std::process::abort();
    }));

    let config = Arc::new(logging::load_config_and_init_logging(config_path)?);
    let mut daemon = Daemon::start_services(config).await?;
    info!(
        version = env!("CARGO_PKG_VERSION"),
        queued = daemon.admin_service.get_message_counts().queued,
        "ready"
    );
    loop {
        systemd::notify_systemd(NotifyState::Ready);
        tokio::select! {
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
            _ = hangup.recv() => systemd::notify_systemd(NotifyState::Reloading),
        }
        let reload_result = daemon
            .reload_config(config_path)
            .await
            .map_err(|error| format!("{error:#}"));
        let problems = &daemon.components.problems;
        match reload_result {
            Ok(()) => {
                problems.clear_problem(ProblemKind::Reload);
                info!("reloaded");
            }
            Err(error) => {
                let text = format!(
                    "a reload failed, so the old settings still apply; fix this error and reload again: {error}"
                );
                problems.raise_problem(ProblemKind::Reload, text);
                error!(error, "reload failed; the old settings stay");
            }
        }
    }
    systemd::notify_systemd(NotifyState::Stopping);
    info!("stopping");
    daemon.stop_services().await;
    Ok(CliExitCode::Ok)
}

impl Daemon {
    async fn start_services(config: Arc<Config>) -> Result<Daemon> {
        let delivery_clients = DeliveryClients::from_config(&config)?;
        let webhook = WebhookSender::new(&config)?;
        let Some((components, accepted_receiver)) = open_spool_unless_served(&config)? else {
            bail!(spool::SpoolError::InUse(config.spool.clone()));
        };
        let smtp_server = SmtpServer::start_server(&config, components.enqueuer.clone())
            .inspect_err(|_| close_spool(&components))?;
        let admin_service = AdminService::start_service(
            &components,
            accepted_receiver,
            config.clone(),
            Some(delivery_clients),
        )?;
        let console = WebConsole::new(admin_service.clone());
        console.apply_config(console.prepare_config(&config)?);
        let control_server = ControlServer::start_listening(
            &config.spool,
            admin_service.clone(),
            Some(console.clone()),
        )
        .context("cannot create the control socket")?;
        let pickup_service = components.start_pickup(&config).await;
        let background_tasks =
            spawn_background_tasks(&config, &components, &admin_service, webhook);
        Ok(Daemon {
            config,
            components,
            admin_service,
            smtp_server,
            pickup_service,
            console,
            background_tasks,
            control_server,
        })
    }

    /// Reloads the configuration from `config_path`. All of it is validated before any of it is
    /// applied.
    async fn reload_config(&mut self, config_path: Option<&Path>) -> Result<()> {
        let config_path = config_path.map(Path::to_path_buf);
        // Load on the blocking pool, so that a large file does not stall clients.
        let config =
            Arc::new(spawn_blocking(move || Config::load_config(config_path.as_deref())).await??);
        ensure!(
            config.spool == self.config.spool,
            "changing `spool` needs a restart"
        );
        let delivery_clients = DeliveryClients::from_config(&config)?;
        let webhook = WebhookSender::new(&config)?;
        let console_update = self.console.prepare_config(&config)?;
        self.smtp_server.reload_config(&config)?;
        self.console.apply_config(console_update);
        logging::log_config_warnings(&config);
        self.pickup_service.update_config(&config);
        self.background_tasks.shutdown().await;
        self.background_tasks =
            spawn_background_tasks(&config, &self.components, &self.admin_service, webhook);
        self.config = config.clone();
        self.admin_service
            .apply_config(config, delivery_clients)
            .await
    }

    async fn stop_services(mut self) {
        self.background_tasks.shutdown().await;
        self.console.stop_listening();
        self.smtp_server.stop_server().await;
        self.pickup_service.stop_pickup().await;
        self.admin_service.stop_delivery().await;
        // Drop the control socket first: once the spool is closed, another process may bind the
        // same path.
        drop(self.control_server);
        close_spool(&self.components);
    }
}

fn close_spool(components: &RelayComponents) {
    if let Err(error) = components.close_spool() {
        error!(%error, "the spool did not close cleanly, and will be recovered at the next start");
    }
}

fn spawn_background_tasks(
    config: &Arc<Config>,
    components: &RelayComponents,
    admin_service: &Arc<AdminService>,
    webhook: Option<WebhookSender>,
) -> JoinSet<()> {
    let mut background_tasks = JoinSet::new();
    background_tasks.spawn(systemd::run_notify_loop(admin_service.clone()));
    background_tasks.spawn(alerts::run_alert_loop(
        admin_service.clone(),
        components.metadata.clone(),
        config.clone(),
    ));
    if let Some(webhook) = webhook {
        background_tasks.spawn(webhook.run_delivery_loop(components.events.get_webhook_backlog()));
    }
    if let Some(retention) = config.keep_failed {
        background_tasks.spawn(purge_failed_messages(admin_service.clone(), retention));
    }
    background_tasks
}

/// Periodically deletes messages that have been in the failed state for longer than `retention`.
async fn purge_failed_messages(admin_service: Arc<AdminService>, retention: Duration) {
    let filter = MessageFilter {
        failed: true,
        failed_for: Some(retention),
        ..MessageFilter::default()
    };
    loop {
        if admin_service.get_message_counts().failed > 0
            && let Err(error) = admin_service
                .apply_edit(MessageEdit::Delete, &filter, "keep_failed")
                .await
        {
            error!(%error, "cannot delete old failed mail");
        }
        tokio::time::sleep(
            (retention / 10).clamp(PURGE_INTERVAL_BOUNDS.0, PURGE_INTERVAL_BOUNDS.1),
        )
        .await;
    }
}
