//! Accepts the connections of one listener, and starts a session for each up to the connection
//! limit.

use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::AsyncWriteExt;
use tokio::sync::{Semaphore, watch};
use tokio::time::sleep;
use tracing::warn;

use super::session;
use super::session_config::SessionConfig;
use super::shared_state::SmtpServerState;
use super::socket::ListenSocket;
use crate::config::TlsMode;

/// The limit is per listener, so that load on a public listener cannot block local clients.
const MAX_CONNECTIONS_PER_LISTENER: u64 = 5000;
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(250);

/// Accepts connections on `socket` until the task is aborted. A client that exceeds
/// `max_connections` is disconnected.
pub async fn run_accept_loop(
    socket: ListenSocket,
    session_config: watch::Receiver<Arc<SessionConfig>>,
    server_state: Arc<SmtpServerState>,
    max_connections: usize,
) {
    let permits = Arc::new(Semaphore::new(max_connections));
    let address = &socket.address;
    let mut was_at_limit = false;
    loop {
        let (mut stream, peer) = match socket.accept_connection().await {
            Ok(connection) => connection,
            Err(error) if error.kind() == std::io::ErrorKind::ConnectionAborted => continue,
            Err(error) => {
                warn!(%address, %error, "cannot accept a client");
                sleep(ACCEPT_RETRY_DELAY).await;
                continue;
            }
        };
        let permit = permits.clone().try_acquire_owned();
        if permit.is_err() && !was_at_limit {
            warn!(%address, limit = max_connections, "connection limit reached; rejecting new connections");
        }
        was_at_limit = permit.is_err();
        if let Ok(permit) = permit {
            tokio::spawn(session::run_session(
                stream,
                peer,
                session_config.clone(),
                server_state.clone(),
                permit,
            ));
        } else if session_config.borrow().listener.tls != TlsMode::Implicit {
            // The send buffer of a new socket is empty, so this write does not block on the client.
            let _ = stream
                .write_all(b"421 4.3.2 Too many connections; try again later\r\n")
                .await;
        }
    }
}

/// Raises the file descriptor limit, and returns the maximum number of connections per listener.
pub fn acquire_connection_limit() -> usize {
    // Half of the file descriptor limit is reserved for the spool and the upstreams.
    MAX_CONNECTIONS_PER_LISTENER.min(raise_open_files_limit() / 2) as usize
}

/// Raises the soft `RLIMIT_NOFILE` to the hard limit, and returns the effective limit. The default
/// soft limit of 1,024 is too low for a busy relay.
fn raise_open_files_limit() -> u64 {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(
        Resource::Nofile,
        Rlimit {
            current: limit.maximum,
            ..limit
        },
    );
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}
