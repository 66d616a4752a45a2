//! Imports messages from the drop directory, where `sendmail` writes them while the relay cannot
//! accept them.
//!
//! - Any user can add a message. No user can read, modify or remove another user's message.
//! - Each message is imported exactly once, even if the relay crashes.
//! - All files in the directory are untrusted. An invalid file is quarantined, never deleted.

mod access;
mod checkpoint;
mod directories;
mod drop_file;
mod scanner;
#[cfg(test)]
mod tests;
mod watcher;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{oneshot, watch};
use tokio::task::JoinHandle;
use tokio::time::sleep;
use tracing::{error, warn};

pub use access::{find_listener_for_user, list_local_listeners};
pub use checkpoint::PickupCheckpointStore;
pub use directories::PickupDirectories;
pub use drop_file::DropEnvelope;

use crate::config::Config;
use crate::intake::Enqueuer;
use crate::problem::ProblemRegistry;
use scanner::PickupScanner;
use watcher::DirectoryWatcher;

const INITIAL_SCAN_TIMEOUT: Duration = Duration::from_secs(3);
/// Delay between scans, so that a user who continuously modifies the directory cannot cause a busy
/// loop.
const MIN_SCAN_INTERVAL: Duration = Duration::from_millis(50);
/// Scan interval when inotify is unavailable.
const POLL_INTERVAL: Duration = Duration::from_secs(10);

/// Handle to the background task that imports messages from the drop directory.
pub struct PickupService {
    config: watch::Sender<Arc<Config>>,
    task: JoinHandle<()>,
}

impl PickupService {
    /// Spawns the pickup task, which imports the existing files and watches for new ones. Returns
    /// when the first scan completes, or after `INITIAL_SCAN_TIMEOUT` if the backlog is large.
    pub async fn start_pickup(
        config: &Arc<Config>,
        enqueuer: Arc<Enqueuer>,
        checkpoints: PickupCheckpointStore,
        problems: Arc<ProblemRegistry>,
    ) -> PickupService {
        let (config, receiver) = watch::channel(config.clone());
        let scanner = PickupScanner::new(receiver, enqueuer, checkpoints, problems);
        if let Err(error) = scanner.directories.create_directories() {
            let directory = scanner.directories.drop.display();
            warn!(folder = %directory, %error, "cannot make the drop directory writable by other users; create it with mode 3733");
        }
        let watcher = DirectoryWatcher::watch_directories(&scanner.directories)
            .inspect_err(log_watch_failure)
            .ok();
        let (first_scan_sender, first_scan_done) = oneshot::channel::<()>();
        let task = tokio::spawn(async move {
            let rescan_delay = scanner.scan_drop_directory().await;
            drop(first_scan_sender);
            run_pickup_loop(scanner, watcher, rescan_delay).await;
        });
        tokio::select! {
            _ = first_scan_done => {}
            () = sleep(INITIAL_SCAN_TIMEOUT) => {}
        }
        PickupService { config, task }
    }

    pub fn update_config(&self, config: &Arc<Config>) {
        self.config.send_replace(config.clone());
    }

    /// Stops the task after the current message. The remaining files stay in the drop directory.
    pub async fn stop_pickup(self) {
        drop(self.config);
        if let Err(error) = self.task.await {
            error!(%error, "the drop directory pickup task failed");
        }
    }
}

/// Returns the number of files in the drop directory of `spool_directory`, excluding partial files.
pub fn count_pending_files(spool_directory: &Path) -> u64 {
    let entries = PickupDirectories::from_spool_directory(spool_directory)
        .drop
        .read_dir()
        .into_iter()
        .flatten()
        .flatten();
    entries
        .filter(|entry| !directories::is_partial_file(&entry.file_name()))
        .count() as u64
}

/// Waits until the drop directory has no pending files, or their count has not decreased for one
/// second.
pub async fn wait_until_imported(spool_directory: &Path) {
    let mut previous_count = u64::MAX;
    while let pending_count @ 1.. = count_pending_files(spool_directory)
        && pending_count < previous_count
    {
        previous_count = pending_count;
        sleep(Duration::from_secs(1)).await;
    }
}

/// Scans after each directory change, reload or `rescan_delay`, until the configuration sender is
/// dropped.
async fn run_pickup_loop(
    mut scanner: PickupScanner,
    mut watcher: Option<DirectoryWatcher>,
    mut rescan_delay: Option<Duration>,
) {
    loop {
        let changed = async {
            let Some(watcher) = &mut watcher else {
                sleep(POLL_INTERVAL).await;
                return Ok(());
            };
            watcher.wait_for_change().await
        };
        tokio::select! {
            changed = changed => if changed.inspect_err(log_watch_failure).is_err() {
                watcher = None;
            },
            () = sleep(rescan_delay.unwrap_or_default()), if rescan_delay.is_some() => {}
            reloaded = scanner.config.changed() => if reloaded.is_err() {
                return;
            },
        }
        sleep(MIN_SCAN_INTERVAL).await;
        rescan_delay = scanner.scan_drop_directory().await;
    }
}

fn log_watch_failure(error: &std::io::Error) {
    warn!(%error, "cannot watch the drop directory; polling every {POLL_INTERVAL:?}");
}
