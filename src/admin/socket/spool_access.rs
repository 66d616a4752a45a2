//! Opens the spool unless another process serves it, and explains permission errors.

use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::process::{Gid, Uid, getegid, geteuid};
use rustix::thread::{set_thread_gid, set_thread_groups, set_thread_uid};

use super::protocol::ControlSocketPath;
use crate::components::RelayComponents;
use crate::config::{Config, SystemUser};
use crate::intake::AcceptedEventReceiver;

/// Maximum wait for the spool lock, which a recovering daemon or another command may hold.
const LOCK_TIMEOUT: Duration = Duration::from_secs(30);
const LOCK_RETRY_INTERVAL: Duration = Duration::from_millis(20);

/// Opens the spool, waiting up to `LOCK_TIMEOUT` for the spool lock. Returns `None` if a daemon or
/// a `drain` command serves the spool.
pub fn open_spool_unless_served(
    config: &Config,
) -> Result<Option<(RelayComponents, AcceptedEventReceiver)>> {
    let spool_directory = &config.spool;
    let started_at = Instant::now();
    loop {
        match RelayComponents::open_spool(config) {
            Err(spool::SpoolError::InUse(_)) if is_control_socket_listening(spool_directory)? => {
                return Ok(None);
            }
            Err(spool::SpoolError::InUse(_)) if started_at.elapsed() < LOCK_TIMEOUT => {
                std::thread::sleep(LOCK_RETRY_INTERVAL);
            }
            Err(error) => return Err(build_open_error(spool_directory, error)),
            Ok(opened) => return Ok(Some(opened)),
        }
    }
}

pub fn is_control_socket_listening(spool_directory: &Path) -> Result<bool> {
    let connect_result = ControlSocketPath::from_spool_directory(spool_directory)
        .and_then(|path| UnixStream::connect(path.to_proc_path()));
    match connect_result {
        Ok(_) => Ok(true),
        Err(error)
            if matches!(
                error.kind(),
                ErrorKind::NotFound | ErrorKind::ConnectionRefused
            ) =>
        {
            Ok(false)
        }
        Err(error) => Err(build_open_error(spool_directory, error.into())),
    }
}

/// If running as root, switches this thread to the user and group that own `spool_directory`, so
/// that the service can access all files it creates. Child threads inherit the credentials.
pub fn switch_to_spool_owner(spool_directory: &Path) -> io::Result<()> {
    if let Ok(metadata) = spool_directory.metadata()
        && geteuid().is_root()
        && metadata.uid() != 0
    {
        set_thread_groups(&[])?;
        set_thread_gid(Gid::from_raw(metadata.gid()))?;
        set_thread_uid(Uid::from_raw(metadata.uid()))?;
    }
    Ok(())
}

fn build_open_error(spool_directory: &Path, error: spool::SpoolError) -> anyhow::Error {
    let advice = match &error {
        spool::SpoolError::Io(error) => suggest_permission_fix(spool_directory, error.kind()),
        _ => None,
    };
    let advice = advice.map_or_default(|advice| format!(" ({advice})"));
    anyhow::Error::from(error).context(format!(
        "cannot open the spool {}{advice}",
        spool_directory.display()
    ))
}

fn suggest_permission_fix(spool_directory: &Path, error_kind: ErrorKind) -> Option<String> {
    let owner_uid = spool_directory
        .ancestors()
        .find_map(|directory| directory.metadata().ok())?
        .uid();
    let current_user = SystemUser::get_current_user();
    match error_kind {
        ErrorKind::ReadOnlyFilesystem => Some("mount a writable volume there".into()),
        ErrorKind::PermissionDenied if owner_uid == 0 => {
            let uid = current_user.uid;
            let gid = getegid().as_raw();
            let spool_directory = spool_directory.display();
            Some(format!(
                "it belongs to root, and this process runs as {current_user}; run this as root, or give it to the relay's user \
                 with `mkdir -p {spool_directory} && chown -R {uid}:{gid} {spool_directory}`, or in Kubernetes with `fsGroup: {gid}`"
            ))
        }
        ErrorKind::PermissionDenied if owner_uid != current_user.uid => Some(format!(
            "run this as root, or as {}; while the relay runs, members of its group have read-only access",
            SystemUser::from_uid(owner_uid)
        )),
        _ => None,
    }
}
