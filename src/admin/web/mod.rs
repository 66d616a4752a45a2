//! The web console, `/metrics` and `/healthz`.
//!
//! Without a login, email addresses are redacted and nothing can be changed. Message bodies are
//! never read. Without a `[metrics]` table, no socket is bound until `smtp-pacer console` requests
//! a login link.

mod context;
mod formatting;
mod listener;
mod login_rate_limiter;
mod metrics;
mod middleware;
mod pages;
mod redact;
mod routes;
mod selection;
mod sessions;

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use anyhow::{Context, Result};
use rustls::ServerConfig;
use tokio::net::TcpListener;
use tracing::info;

pub use sessions::LOGIN_LINK_TTL;

use super::AdminService;
use crate::config::metrics::DEFAULT_ADDRESS;
use crate::config::{self, Config};
use crate::net::tls::load_server_tls_config;
use context::AppState;
use listener::HttpListener;

pub struct WebConsole {
    app_state: Arc<AppState>,
    listener_state: Mutex<ConsoleListenerState>,
}

#[derive(Default)]
struct ConsoleListenerState {
    /// The address in `[metrics]`, or `None` if that table is absent.
    configured_address: Option<SocketAddr>,
    listener: Option<HttpListener>,
}

/// A validated configuration whose resources are acquired, so that applying it cannot fail.
pub struct PreparedConsoleConfig {
    configured_address: Option<SocketAddr>,
    /// The newly bound socket, if the address has changed.
    socket: Option<(TcpListener, SocketAddr)>,
    tls: Option<Arc<ServerConfig>>,
}

impl WebConsole {
    pub fn new(admin_service: Arc<AdminService>) -> Arc<WebConsole> {
        Arc::new(WebConsole {
            app_state: Arc::new(AppState::new(admin_service)),
            listener_state: Mutex::default(),
        })
    }

    /// Reads the certificate and binds the address in `config`. Has no effect on the running
    /// listener until `apply_config` is called.
    pub fn prepare_config(
        &self,
        config: &Config,
    ) -> Result<PreparedConsoleConfig, config::ConfigError> {
        let state = self.lock_listener_state();
        let bound_address = state.listener.as_ref().map(|listener| listener.address);
        let changed_config = (config.metrics.as_ref()).filter(|metrics| {
            ![state.configured_address, bound_address].contains(&Some(metrics.address))
        });
        let socket = changed_config.map(|metrics| {
            listener::bind_socket(metrics.address).map_err(|error| config::ConfigError {
                origin: metrics.origin.clone(),
                message: format!("[metrics]: cannot listen on {}: {error}", metrics.address),
            })
        });
        Ok(PreparedConsoleConfig {
            configured_address: config.metrics.as_ref().map(|metrics| metrics.address),
            socket: socket.transpose()?,
            tls: read_certificate(config)?,
        })
    }

    pub fn apply_config(&self, prepared: PreparedConsoleConfig) {
        let mut state = self.lock_listener_state();
        if let Some(socket) = prepared.socket {
            state.listener = Some(self.start_listener(socket, prepared.tls));
        } else if state.configured_address.is_some() && prepared.configured_address.is_none() {
            state.listener = None;
        } else if let Some(listener) = &state.listener {
            listener.set_tls(prepared.tls);
        }
        state.configured_address = prepared.configured_address;
    }

    /// Returns a one-time URL that logs a browser in as `name` with write access. Starts a loopback
    /// listener if none is running.
    pub fn create_login_link(&self, name: &str) -> Result<String> {
        let mut state = self.lock_listener_state();
        let listener = match &mut state.listener {
            Some(listener) => listener,
            empty_slot => {
                let socket = listener::bind_socket(DEFAULT_ADDRESS)
                    .or_else(|_| listener::bind_socket((Ipv4Addr::LOCALHOST, 0).into()))
                    .context("cannot listen on 127.0.0.1")?;
                empty_slot.insert(self.start_listener(socket, None))
            }
        };
        let token = self
            .app_state
            .lock_sessions()
            .create_login_token(name, Instant::now())?;
        Ok(format!(
            "{}login?key={token}",
            self.build_base_url(listener)
        ))
    }

    /// Stops the listener and closes its open connections.
    pub fn stop_listening(&self) {
        self.lock_listener_state().listener = None;
    }

    fn start_listener(
        &self,
        socket: (TcpListener, SocketAddr),
        tls: Option<Arc<ServerConfig>>,
    ) -> HttpListener {
        let listener =
            HttpListener::start_serving(socket, tls, routes::build_router(self.app_state.clone()));
        info!(url = %self.build_base_url(&listener), "console");
        listener
    }

    /// Returns the base URL of `listener`. With TLS it uses a host name, because certificates
    /// rarely cover IP addresses.
    fn build_base_url(&self, listener: &HttpListener) -> String {
        let mut address = listener.address;
        if listener.has_tls() {
            let config = self.app_state.admin_service.get_config();
            let name = if address.ip().is_loopback() {
                "localhost"
            } else {
                &config.addressing.hostname
            };
            return format!("https://{name}:{}/", address.port());
        }
        if address.ip().is_unspecified() {
            address.set_ip(match address {
                SocketAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
                SocketAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
            });
        }
        format!("http://{address}/")
    }

    fn lock_listener_state(&self) -> MutexGuard<'_, ConsoleListenerState> {
        self.listener_state
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }
}

/// Loads the TLS certificate configured in `[metrics]`, if any.
pub fn read_certificate(config: &Config) -> Result<Option<Arc<ServerConfig>>, config::ConfigError> {
    let certificate_and_key = config
        .metrics
        .as_ref()
        .and_then(|metrics| metrics.identity.as_ref());
    certificate_and_key
        .map(|(certificate, key)| load_server_tls_config(certificate, key))
        .transpose()
}
