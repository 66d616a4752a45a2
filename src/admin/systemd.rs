//! Sends service state notifications to systemd. Does nothing if `NOTIFY_SOCKET` is not set.

use std::sync::Arc;
use std::time::Duration;

use sd_notify::NotifyState;
use tokio::time::sleep;

use super::AdminService;

const STATUS_INTERVAL: Duration = Duration::from_secs(5);

pub fn notify_systemd(state: NotifyState) {
    if let Err(error) = sd_notify::notify(&[state]) {
        tracing::warn!(%error, "cannot notify systemd");
    }
}

/// Periodically sends the status line and the watchdog notification.
///
/// The watchdog is notified only while the scheduler responds and disk writes are not stalled.
/// Waiting for quota or for a provider does not stop it, because a restart would not help.
pub async fn run_notify_loop(admin_service: Arc<AdminService>) {
    let watchdog = sd_notify::watchdog_enabled();
    let interval = watchdog.map_or(STATUS_INTERVAL, |watchdog_timeout| {
        STATUS_INTERVAL.min(watchdog_timeout / 3)
    });
    while std::env::var_os("NOTIFY_SOCKET").is_some() {
        admin_service.ping_scheduler().await;
        if watchdog.is_some_and(|watchdog_timeout| {
            admin_service.get_write_stall_duration() < watchdog_timeout / 2
        }) {
            notify_systemd(NotifyState::Watchdog);
        }
        if let Ok(status) = admin_service.get_status().await {
            notify_systemd(NotifyState::Status(&status.format_summary_line()));
        }
        sleep(interval).await;
    }
}
