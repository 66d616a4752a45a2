//! Watches the drop and quarantine directories with inotify, without polling.

use std::io;

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe::Receiver;

use super::directories::PickupDirectories;

pub struct DirectoryWatcher(Receiver);

impl DirectoryWatcher {
    pub fn watch_directories(directories: &PickupDirectories) -> io::Result<DirectoryWatcher> {
        let inotify_fd = inotify::init(CreateFlags::NONBLOCK | CreateFlags::CLOEXEC)?;
        inotify::add_watch(
            &inotify_fd,
            &directories.drop,
            WatchFlags::CREATE | WatchFlags::MOVED_TO,
        )?;
        // Removals are watched so that the reported problem is cleared once an operator empties the
        // quarantine directory.
        inotify::add_watch(
            &inotify_fd,
            &directories.quarantine,
            WatchFlags::DELETE | WatchFlags::MOVED_FROM,
        )?;
        // An inotify descriptor can be read like a pipe, and tokio's `AsyncFd` would require unsafe
        // code.
        Receiver::from_owned_fd_unchecked(inotify_fd).map(DirectoryWatcher)
    }

    /// Waits until either directory has changed since the previous call.
    pub async fn wait_for_change(&mut self) -> io::Result<()> {
        let mut event_buffer = vec![0; 64 << 10];
        self.0.read(&mut event_buffer).await.map(drop)
    }
}
