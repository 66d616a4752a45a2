//! The control socket's requests, responses and path.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use scheduler::MessageEdit;
use serde::{Deserialize, Serialize};

use crate::admin::query::filter::MessageFilter;
use crate::admin::status::model::RelayStatus;
use crate::admin::{EditSummary, MessageView, TopReport};

/// A request, sent as one line of JSON on a new connection.
#[derive(Debug, Serialize, Deserialize)]
pub enum ControlRequest {
    Status,
    /// Cancels the relay's own retry delays, then reports the status periodically until the queue
    /// is empty.
    Drain,
    SetPaused(bool),
    #[serde(rename = "LiftDelays")]
    ClearRetryAfter,
    List(MessageFilter),
    /// Like `List`, but each entry is followed by the message content.
    Export(MessageFilter),
    Top(MessageFilter, usize),
    /// Returns the ids of the messages that `Apply` would change.
    Count(MessageEdit, MessageFilter),
    Apply(MessageEdit, MessageFilter),
    /// Completes when all earlier mail events are written to the history.
    #[serde(rename = "CatchUp")]
    FlushHistory,
    /// Returns a one-time login link for the web console.
    Console,
    /// Completes when the scheduler has responded.
    Ping,
}

impl ControlRequest {
    /// Returns whether the request neither changes state nor exposes message content. Members of
    /// the service's group may send only these requests.
    pub fn is_read_only(&self) -> bool {
        use ControlRequest::*;
        match self {
            Status | List(_) | Top(..) | Count(..) | FlushHistory | Ping => true,
            Drain | SetPaused(_) | ClearRetryAfter | Export(_) | Apply(..) | Console => false,
        }
    }
}

/// A response, sent as one line of JSON. The last response is `Done`, `Denied` or `Error`.
#[derive(Debug, Serialize, Deserialize)]
pub enum ControlResponse {
    Status(Box<RelayStatus>),
    Entry(Box<MessageView>),
    /// A base64 chunk of message content. An empty chunk marks the end of a complete message.
    Content(String),
    Top(TopReport),
    Ids(Vec<scheduler::MessageId>),
    Applied(EditSummary),
    Link(String),
    Done,
    /// The request needs write access, and the peer has read-only access.
    Denied,
    Error(String),
}

#[derive(Debug, thiserror::Error)]
#[error(
    "the service's group has read-only access; run this as root, or as the user that the relay runs as"
)]
pub struct AccessDenied;

/// The control socket's path. It is inside the spool directory, so a command needs only the spool
/// path.
pub struct ControlSocketPath(OwnedFd);

impl ControlSocketPath {
    pub fn from_spool_directory(spool_directory: &Path) -> io::Result<ControlSocketPath> {
        // O_PATH does not require read permission on the directory.
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        Ok(ControlSocketPath(rustix::fs::open(
            spool_directory,
            flags,
            Mode::empty(),
        )?))
    }

    /// Returns the path through `/proc/self/fd`, because a Unix socket path is limited to 107 bytes
    /// and the spool path may be longer.
    pub fn to_proc_path(&self) -> PathBuf {
        format!("/proc/self/fd/{}/control", self.0.as_raw_fd()).into()
    }
}
