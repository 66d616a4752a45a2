//! Scans the drop directory. Each file is imported, quarantined, or left for the next scan.

use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use scheduler::{Message, Recipient};
use spool::MessageBuffer;
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tracing::warn;

use super::access::find_listener_for_user;
use super::directories::{PickupDirectories, is_partial_file};
use super::{PickupCheckpointStore, drop_file};
use crate::config::{Config, SystemUser};
use crate::intake::{Enqueuer, Envelope, Intake, MessageOrigin};
use crate::problem::{ProblemKind, ProblemRegistry};

/// `sendmail` writes a file without pausing, so a partial file that is unmodified for this long is
/// abandoned.
const PARTIAL_FILE_TIMEOUT: Duration = Duration::from_mins(10);
const RETRY_INTERVAL: Duration = Duration::from_secs(10);
/// Bounds the work and the memory of one scan, regardless of how many files users create.
const MAX_FILES_PER_SCAN: usize = 20_000;

pub struct PickupScanner {
    pub directories: PickupDirectories,
    /// Dropping the sender stops the scanner.
    pub config: watch::Receiver<Arc<Config>>,
    enqueuer: Arc<Enqueuer>,
    checkpoints: PickupCheckpointStore,
    problems: Arc<ProblemRegistry>,
    intake: Intake,
}

enum PickupError {
    /// A failure of the relay, not of the file. The file stays in the drop directory.
    Temporary(anyhow::Error),
    /// The file cannot be imported, and is quarantined.
    InvalidFile(anyhow::Error),
}

impl PickupScanner {
    pub fn new(
        config: watch::Receiver<Arc<Config>>,
        enqueuer: Arc<Enqueuer>,
        checkpoints: PickupCheckpointStore,
        problems: Arc<ProblemRegistry>,
    ) -> PickupScanner {
        let directories = PickupDirectories::from_spool_directory(&config.borrow().spool);
        PickupScanner {
            directories,
            config,
            intake: Intake::new(enqueuer.clone()),
            enqueuer,
            checkpoints,
            problems,
        }
    }

    /// Imports the pending files, and raises or clears [`ProblemKind::Drop`]. Returns the delay
    /// after which to scan again even if the directory does not change, or `None` if no rescan is
    /// needed.
    pub async fn scan_drop_directory(&self) -> Option<Duration> {
        let scan_result = self.import_pending_files().await;
        let quarantined_count = self
            .directories
            .quarantine
            .read_dir()
            .map_or(0, Iterator::count);
        let problem = match &scan_result {
            Err(error) => Some(format!(
                "cannot import the messages that `sendmail` wrote to {}: {error:#}",
                self.directories.drop.display()
            )),
            Ok(_) if quarantined_count > 0 => Some(format!(
                "{quarantined_count} of the files in the drop directory could not be imported (see the log for the reasons); delete them from {}, or move them to {} to try again",
                self.directories.quarantine.display(),
                self.directories.drop.display()
            )),
            Ok(_) => None,
        };
        match problem {
            None => drop(self.problems.clear_problem(ProblemKind::Drop)),
            Some(description)
                if self
                    .problems
                    .raise_problem(ProblemKind::Drop, description.clone()) =>
            {
                warn!("{description}");
            }
            Some(_) => {}
        }
        scan_result.unwrap_or(Some(RETRY_INTERVAL))
    }

    async fn import_pending_files(&self) -> Result<Option<Duration>> {
        self.resolve_checkpoint().await?;
        let directory = self.directories.drop.clone();
        let list_file_names = move || {
            directory
                .read_dir()?
                .take(MAX_FILES_PER_SCAN)
                .map(|entry| Ok(entry?.file_name()))
                .collect()
        };
        let file_names: io::Result<Vec<OsString>> = spawn_blocking(list_file_names).await?;
        let mut file_names = file_names?;
        file_names.sort();

        if let Some(write_error) = self
            .enqueuer
            .get_write_error()
            .filter(|_| !file_names.is_empty())
        {
            return Err(anyhow!(write_error));
        }

        let mut scan_result =
            Ok((file_names.len() == MAX_FILES_PER_SCAN).then_some(RETRY_INTERVAL));
        for file_name in file_names
            .iter()
            .take_while(|_| self.config.has_changed().is_ok())
        {
            let import_result = if !is_partial_file(file_name) {
                self.import_file(file_name).await
            } else if self.is_abandoned(file_name) {
                Err(PickupError::InvalidFile(anyhow!("abandoned partial file")))
            } else {
                scan_result =
                    scan_result.map(|rescan_delay| rescan_delay.or(Some(PARTIAL_FILE_TIMEOUT)));
                continue;
            };
            match import_result {
                Ok(()) => self.resolve_checkpoint().await?,
                // Continue with the next file: a smaller message may still fit on the disk.
                Err(PickupError::Temporary(error)) => scan_result = Err(error),
                Err(PickupError::InvalidFile(reason)) => {
                    scan_result = self.quarantine_file(file_name, reason).and(scan_result);
                }
            }
        }
        scan_result
    }

    async fn import_file(&self, file_name: &OsStr) -> Result<(), PickupError> {
        let config = self.config.borrow().clone();
        let (message, buffer) = self.prepare_message(file_name, &config).await?;
        self.checkpoints.record_import_started(file_name, &message);
        let add_result = self
            .enqueuer
            .enqueue_message(message, buffer, &config)
            .await;
        add_result.map_err(|error| PickupError::Temporary(error.into()))?;
        self.checkpoints.record_message_stored(file_name);
        Ok(())
    }

    async fn prepare_message(
        &self,
        file_name: &OsStr,
        config: &Config,
    ) -> Result<(Message, MessageBuffer), PickupError> {
        let path = self.directories.drop.join(file_name);
        let max_size = config.max_message_size;
        // The user lookup may block too, on a directory service.
        let read_file = move || {
            drop_file::read_drop_file(&path, max_size)
                .map(|file| (SystemUser::from_uid(file.uid), file))
        };
        let (user, parsed_file) = spawn_blocking(read_file)
            .await
            .map_err(|error| PickupError::Temporary(error.into()))?
            .map_err(PickupError::from_read_error)?;
        let listener = find_listener_for_user(&user, &config.listeners).ok_or_else(|| {
            PickupError::InvalidFile(anyhow!("no listener accepts mail from {user}"))
        })?;
        let build_recipient = |address| Recipient {
            is_dsn_requested: !parsed_file.envelope.declines_dsn,
            ..Recipient::new(address)
        };
        let envelope = Envelope {
            sender: parsed_file.envelope.sender,
            recipients: parsed_file
                .envelope
                .recipients
                .into_iter()
                .map(build_recipient)
                .collect(),
            ..Envelope::default()
        };
        let origin = MessageOrigin {
            peer: listener.peer,
            helo: "localhost".into(),
            protocol: "local",
            lane: listener.lane,
            created_at: parsed_file.modified_at,
            ..MessageOrigin::default()
        };
        let prepared = self
            .intake
            .prepare_message(parsed_file.content, envelope, &origin, config)
            .await;
        prepared.map_err(|intake_error| {
            if intake_error.is_temporary() {
                PickupError::Temporary(intake_error.into())
            } else {
                PickupError::InvalidFile(intake_error.into())
            }
        })
    }

    async fn resolve_checkpoint(&self) -> Result<()> {
        let checkpoints = self.checkpoints.clone();
        let directories = self.directories.clone();
        spawn_blocking(move || checkpoints.resolve_checkpoint(&directories)).await?
    }

    fn is_abandoned(&self, file_name: &OsStr) -> bool {
        let modified_time = self
            .directories
            .drop
            .join(file_name)
            .symlink_metadata()
            .and_then(|metadata| metadata.modified());
        modified_time.is_ok_and(|modified_at| {
            modified_at
                .elapsed()
                .is_ok_and(|age| age >= PARTIAL_FILE_TIMEOUT)
        })
    }

    fn quarantine_file(&self, file_name: &OsStr, reason: anyhow::Error) -> Result<()> {
        match self.directories.quarantine_file(file_name) {
            Ok(path) => {
                warn!(file = %path.display(), why = format!("{reason:#}"), "quarantined a file from the drop directory");
            }
            // The owner has already removed the file.
            Err(_)
                if self
                    .directories
                    .drop
                    .join(file_name)
                    .symlink_metadata()
                    .is_err() => {}
            Err(error) => {
                return Err(error).context(format!(
                    "cannot move an invalid file ({reason}) to {}; delete it manually",
                    self.directories.quarantine.display()
                ));
            }
        }
        Ok(())
    }
}

impl PickupError {
    /// Classifies an `error` from reading a drop file. I/O errors other than `NotFound` and
    /// `PermissionDenied`, such as file descriptor exhaustion, are temporary.
    fn from_read_error(error: anyhow::Error) -> PickupError {
        match error.downcast_ref().map(io::Error::kind) {
            None | Some(ErrorKind::NotFound | ErrorKind::PermissionDenied) => {
                PickupError::InvalidFile(error)
            }
            Some(_) => PickupError::Temporary(error),
        }
    }
}
