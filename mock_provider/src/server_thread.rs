//! Runs an asynchronous server on a dedicated thread.

use std::thread::{self, JoinHandle};

use anyhow::Result;
use tokio::sync::oneshot;

/// A thread with its own runtime. Dropping it cancels every task and joins the thread.
pub struct ServerThread(Option<(oneshot::Sender<()>, JoinHandle<()>)>);

impl ServerThread {
    /// Calls `build_server` in the context of a new runtime, where it can register sockets, and
    /// runs the future that it returns.
    pub fn spawn_server<F>(build_server: impl FnOnce() -> Result<F>) -> Result<ServerThread>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let server = {
            let _runtime_guard = runtime.enter();
            build_server()?
        };
        runtime.spawn(server);
        let (stop_sender, stop_receiver) = oneshot::channel();
        let thread = thread::spawn(move || drop(runtime.block_on(stop_receiver)));
        Ok(ServerThread(Some((stop_sender, thread))))
    }
}

impl Drop for ServerThread {
    fn drop(&mut self) {
        if let Some((stop_sender, thread)) = self.0.take() {
            drop(stop_sender);
            let _ = thread.join();
        }
    }
}
