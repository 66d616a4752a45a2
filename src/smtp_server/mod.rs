//! The SMTP server: accepts connections, runs the protocol, and adds valid messages to the queue.
//! It does not depend on upstreams.
//!
//! A client receives `250` only after its message is durable. If a client disconnects before the
//! end of data, nothing is stored.

mod accept_loop;
mod command;
mod command_error;
mod data_decoder;
mod protocol;
mod session;
mod session_config;
mod shared_state;
mod socket;
mod socket_activation;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tracing::{info, warn};

use crate::config::{self, Config, Endpoint};
use crate::intake::{Enqueuer, Intake};
use accept_loop::{acquire_connection_limit, run_accept_loop};
use shared_state::SmtpServerState;
use socket::ListenSocket;
use socket_activation::{build_unmatched_socket_error, take_systemd_sockets};

pub use crate::auth::{LoginCredentials, PasswordChecker};
pub use protocol::{ProtocolEvent, SmtpServerProtocol};
pub use session_config::SessionConfig;

/// Maximum time that a shutdown waits for the sessions to become idle.
const SHUTDOWN_GRACE_PERIOD: Duration = Duration::from_secs(1);

/// Owns the SMTP listeners and their accept tasks.
pub struct SmtpServer {
    listeners: HashMap<Endpoint, ActiveListener>,
    server_state: Arc<SmtpServerState>,
    max_connections: usize,
    stop_timeout: Duration,
}

struct ActiveListener {
    session_config: watch::Sender<Arc<SessionConfig>>,
    task: JoinHandle<()>,
    is_from_systemd: bool,
}

impl SmtpServer {
    /// Binds every listener in `config` and starts accepting connections. Must be called within a
    /// tokio runtime.
    pub fn start_server(
        config: &Arc<Config>,
        enqueuer: Arc<Enqueuer>,
    ) -> Result<SmtpServer, config::ConfigError> {
        let server_state = SmtpServerState {
            intake: Intake::new(enqueuer),
            password_checker: PasswordChecker::new(),
            has_received_input: false.into(),
            is_stopping: Default::default(),
        };
        let mut server = SmtpServer {
            listeners: HashMap::new(),
            server_state: server_state.into(),
            max_connections: acquire_connection_limit(),
            stop_timeout: config.stop_timeout,
        };
        server.apply_config(config, take_systemd_sockets(&config.listeners)?)?;
        Ok(server)
    }

    /// Applies `config` atomically: on error, nothing changes. A message in progress is completed
    /// even if its listener is removed.
    pub fn reload_config(&mut self, config: &Arc<Config>) -> Result<(), config::ConfigError> {
        let is_configured = |endpoint: &Endpoint| {
            config
                .listeners
                .iter()
                .any(|listener| listener.endpoint == *endpoint)
        };
        match self.listeners.iter().find(|(endpoint, active_listener)| {
            active_listener.is_from_systemd && !is_configured(endpoint)
        }) {
            Some((endpoint, _)) => Err(build_unmatched_socket_error(endpoint)),
            None => self.apply_config(config, HashMap::new()),
        }
    }

    /// Stops accepting connections. A message that is being stored receives its reply, then every
    /// client receives 421.
    pub async fn stop_server(self) {
        for listener in self.listeners.into_values() {
            listener.task.abort();
            // The join error only reports the abort.
            let _ = listener.task.await;
        }
        // Many applications never retry, so active sessions get a grace period to finish.
        let _ = timeout(
            SHUTDOWN_GRACE_PERIOD,
            self.server_state.wait_until_sessions_idle(),
        )
        .await;
        self.server_state.is_stopping.send_replace(true);
        self.server_state.intake.stop_repairs();
        if timeout(self.stop_timeout, self.server_state.is_stopping.closed())
            .await
            .is_err()
        {
            warn!("stop_timeout expired before every client received its reply");
        }
    }

    /// Starts, updates and closes listeners to match `config`. `sockets` holds sockets that are
    /// already bound.
    fn apply_config(
        &mut self,
        config: &Arc<Config>,
        mut sockets: HashMap<Endpoint, ListenSocket>,
    ) -> Result<(), config::ConfigError> {
        let session_configs = config
            .listeners
            .iter()
            .map(|listener| SessionConfig::from_listener(config, listener));
        let session_configs: Vec<_> = session_configs.collect::<Result<_, _>>()?;
        for config::ListenerConfig {
            endpoint,
            is_optional,
            ..
        } in &config.listeners
        {
            if !self.listeners.contains_key(endpoint) && !sockets.contains_key(endpoint) {
                match ListenSocket::bind_endpoint(endpoint) {
                    Ok(socket) => drop(sockets.insert(endpoint.clone(), socket)),
                    Err(error) if *is_optional => {
                        info!(%error, "skipping an optional listener that cannot be bound");
                    }
                    Err(error) => return Err(error),
                }
            }
        }

        // The remaining steps are infallible, which makes the update atomic.
        let mut previous_listeners = std::mem::take(&mut self.listeners);
        for session_config in session_configs.into_iter().map(Arc::new) {
            let endpoint = session_config.listener.endpoint.clone();
            if let Some(retained) = previous_listeners.remove(&endpoint) {
                retained.session_config.send_replace(session_config);
                self.listeners.insert(endpoint, retained);
            } else if let Some(socket) = sockets.remove(&endpoint) {
                self.listeners
                    .insert(endpoint, self.spawn_listener(socket, session_config));
            }
        }
        for (address, removed) in previous_listeners {
            info!(%address, "listener closed");
            removed
                .session_config
                .send_modify(|session_config| Arc::make_mut(session_config).is_closed = true);
            removed.task.abort();
        }
        self.stop_timeout = config.stop_timeout;
        Ok(())
    }

    fn spawn_listener(
        &self,
        socket: ListenSocket,
        session_config: Arc<SessionConfig>,
    ) -> ActiveListener {
        info!(address = %socket.address, "listening");
        let (session_config, receiver) = watch::channel(session_config);
        let is_from_systemd = socket.is_from_systemd;
        let task = tokio::spawn(run_accept_loop(
            socket,
            receiver,
            self.server_state.clone(),
            self.max_connections,
        ));
        ActiveListener {
            session_config,
            task,
            is_from_systemd,
        }
    }
}
