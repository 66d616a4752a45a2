//! The HTTP client for all outbound requests: provider APIs, token endpoints and the webhook.
//!
//! TLS certificates are always verified. Redirects are not followed, because a redirect could send
//! a secret to another host.

use std::error::Error;
use std::time::Duration;
use std::{env, io, iter};

use reqwest::{Client, ClientBuilder, NoProxy, Proxy, Response, redirect};

use super::tls::{CaFileMode, load_client_tls_config};
use crate::config::{self, ReferencedFile};

/// Less than `scheduler::STALL_TIMEOUT`, so that a host that drops packets is reported as a connect
/// error, which proves that nothing was sent.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(9);
/// Kept short because servers close idle connections, and a request that races with the close is
/// unconfirmed.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);
/// Read limit for a response body in bytes, far above the size of any response that the relay
/// needs.
pub const MAX_BODY_SIZE: usize = 256 << 10;

/// Builds a client that trusts the system CAs and those in `ca_file`. The client has only a connect
/// timeout, so callers must set a timeout on each request.
pub fn build_client(ca_file: Option<&ReferencedFile>) -> Result<Client, config::ConfigError> {
    build_client_from(Client::builder(), ca_file)
}

/// Builds a client like [`build_client`], whose requests fail unless they complete within
/// `request_timeout`.
pub fn build_client_with_timeout(
    ca_file: Option<&ReferencedFile>,
    request_timeout: Duration,
) -> Result<Client, config::ConfigError> {
    build_client_from(Client::builder().timeout(request_timeout), ca_file)
}

fn build_client_from(
    builder: ClientBuilder,
    ca_file: Option<&ReferencedFile>,
) -> Result<Client, config::ConfigError> {
    let build_error = |message: &str| config::ConfigError {
        origin: "HTTPS".into(),
        message: message.into(),
    };
    let tls_config = load_client_tls_config(ca_file, CaFileMode::AddToSystemCas, build_error)?;
    let mut builder = builder
        .tls_backend_preconfigured(tls_config)
        .user_agent(concat!("smtp-pacer/", env!("CARGO_PKG_VERSION")))
        .redirect(redirect::Policy::none())
        .connect_timeout(CONNECT_TIMEOUT)
        .pool_idle_timeout(IDLE_TIMEOUT)
        .no_proxy();
    if let Some(proxy) = read_proxy_from_env()? {
        builder = builder.proxy(proxy);
    }
    builder
        .build()
        .map_err(|cause| build_error(&describe_error(&cause)))
}

/// Returns the proxy in `HTTPS_PROXY` or `https_proxy`. `HTTP_PROXY` is ignored, because plain HTTP
/// is only used for loopback addresses and must not leave this host.
fn read_proxy_from_env() -> Result<Option<Proxy>, config::ConfigError> {
    let read_variable = |name| {
        Some((
            name,
            env::var(name).ok().filter(|url| !url.trim().is_empty())?,
        ))
    };
    let Some((name, url)) = read_variable("HTTPS_PROXY").or_else(|| read_variable("https_proxy"))
    else {
        return Ok(None);
    };
    // The reqwest error is discarded because it includes the URL, which may contain a password.
    let proxy = Proxy::https(url.trim()).map_err(|_| config::ConfigError {
        origin: name.into(),
        message: "invalid proxy URL; use a URL such as http://proxy.example.com:3128".into(),
    })?;
    Ok(Some(proxy.no_proxy(NoProxy::from_env())))
}

/// Reads the body of `response`, and stops once `MAX_BODY_SIZE` bytes have been read.
pub async fn read_body(mut response: Response) -> reqwest::Result<Vec<u8>> {
    let mut body = Vec::new();
    while body.len() < MAX_BODY_SIZE
        && let Some(chunk) = response.chunk().await?
    {
        body.extend_from_slice(&chunk);
    }
    Ok(body)
}

/// Returns the message of the root cause of `error`, which is the most specific one and contains no
/// URL.
pub fn describe_error(error: &reqwest::Error) -> String {
    match iter_error_chain(error).skip(1).last() {
        _ if error.is_timeout() => "timed out".into(),
        Some(cause) => cause.to_string(),
        None => "the request failed".into(),
    }
}

/// Returns whether verification of the server certificate failed, which a retry does not fix.
pub fn is_certificate_error(error: &reqwest::Error) -> bool {
    iter_error_chain(error).any(|cause| {
        matches!(
            cause.downcast_ref(),
            Some(rustls::Error::InvalidCertificate(_))
        )
    })
}

fn iter_error_chain(error: &reqwest::Error) -> impl Iterator<Item = &(dyn Error + 'static)> {
    iter::successors(Some(error as &dyn Error), |&error| {
        match error.downcast_ref::<io::Error>() {
            // `io::Error::source` skips the wrapped error, so `get_ref` is used.
            Some(error) => error.get_ref().map(|inner| inner as &dyn Error),
            None => error.source(),
        }
    })
}
