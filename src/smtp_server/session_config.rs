//! The configuration that applies to the sessions of one listener. A reload replaces it as a unit.

use std::sync::Arc;

use rustls::ServerConfig;

use crate::config::{Config, ConfigError, ListenerConfig, TlsMode};
use crate::net::tls::load_server_tls_config;

#[derive(Clone)]
pub struct SessionConfig {
    pub config: Arc<Config>,
    pub listener: ListenerConfig,
    pub tls: Option<Arc<ServerConfig>>,
    /// Whether a reload has removed the listener.
    pub is_closed: bool,
}

impl SessionConfig {
    /// Builds the session configuration for `listener`, and loads its certificate and key if it
    /// uses TLS.
    pub fn from_listener(
        config: &Arc<Config>,
        listener: &ListenerConfig,
    ) -> Result<SessionConfig, ConfigError> {
        let certificate_and_key = listener
            .identity
            .as_ref()
            .filter(|_| listener.tls != TlsMode::None);
        let tls = certificate_and_key
            .map(|(certificate, key)| load_server_tls_config(certificate, key))
            .transpose()?;
        Ok(SessionConfig {
            config: config.clone(),
            listener: listener.clone(),
            tls,
            is_closed: false,
        })
    }

    pub fn get_hostname(&self) -> &str {
        &self.config.addressing.hostname
    }
}
