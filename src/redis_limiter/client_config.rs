//! Converts the Redis configuration to the settings of a `redis` client.

use redis::io::tcp::TcpSettings;
use redis::{Client, ConnectionAddr, IntoConnectionInfo, TlsCertificates};
use secrecy::ExposeSecret;

use crate::config::{ConfigError, RedisConfig, is_loopback};
use crate::net::tls::read_certificates;

/// Validates `redis_config`, reads its secret files and builds a client, without connecting. No
/// error includes the URL, which may contain a password.
pub fn build_redis_client(redis_config: &RedisConfig) -> Result<Client, ConfigError> {
    let build_error = |message: &str| ConfigError {
        origin: redis_config.origin.clone(),
        message: message.into(),
    };
    let invalid_url_error =
        |_| build_error("write `url` like \"redis://127.0.0.1:6379\", or with rediss:// for TLS");
    let url = redis_config.url.expose_secret().trim();
    let info = url.into_connection_info().map_err(invalid_url_error)?;
    let mut redis_settings = info.redis_settings().clone();
    if let Some(password) = &redis_config.password {
        if redis_settings.password().is_some() {
            return Err(build_error(
                "give the password in `url` or in `password_file`, not both",
            ));
        }
        redis_settings = redis_settings.set_password(password.read_secret()?.expose_secret());
    }
    match info.addr() {
        ConnectionAddr::TcpTls { insecure: true, .. } => {
            return Err(build_error(
                "TLS is always verified; remove #insecure, and set `ca_file` for a private CA",
            ));
        }
        ConnectionAddr::TcpTls { .. } => {}
        ConnectionAddr::Tcp(host, _)
            if redis_settings.password().is_some() && !is_loopback(host) =>
        {
            return Err(build_error(
                "the password would be sent to another host in cleartext; start `url` with rediss://",
            ));
        }
        _ if redis_config.ca.is_some() => {
            return Err(build_error(
                "`ca_file` needs TLS; start `url` with rediss://",
            ));
        }
        _ => {}
    }
    let info = info
        .set_redis_settings(redis_settings)
        .set_tcp_settings(TcpSettings::default().set_nodelay(true));
    let client = match &redis_config.ca {
        None => Client::open(info).map_err(invalid_url_error)?,
        Some(file) => {
            // The redis crate takes no rustls configuration, only PEM text that replaces the system
            // CAs. It accepts text with no certificate, and then trusts no server.
            read_certificates(file)?;
            let certificates = TlsCertificates {
                client_tls: None,
                root_cert: Some(file.read_text()?.into()),
            };
            Client::build_with_tls(info, certificates).map_err(|error| file.build_error(error))?
        }
    };
    Ok(client)
}
