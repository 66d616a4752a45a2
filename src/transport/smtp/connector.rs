//! Establishes an SMTP connection up to the first MAIL command: greeting, TLS, EHLO and
//! authentication.
//!
//! `mail-send` performs the TLS handshake and authentication.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use mail_send::SmtpClient;
use smtp_proto::EXT_START_TLS;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::auth::SmtpAuthenticator;
use super::connect_error::{ConnectError, ConnectStep};
use super::connection::SmtpConnection;
use super::ehlo::EhloCapabilities;
use super::framed_stream::FramedStream;
use super::reply::SmtpReply;
use super::tcp::connect_to_host;
use crate::config::{self, Config, TlsMode, UpstreamConfig};
use crate::net::stream::AsyncReadWrite;
use crate::net::tls::{CaFileMode, load_client_tls_config};
use crate::transport::activity::ActivityTracker;

const GREETING_TIMEOUT: Duration = Duration::from_secs(30);
const STEP_TIMEOUT: Duration = Duration::from_secs(60);

/// Opens connections to an upstream, using its loaded secrets and certificates.
pub struct SmtpConnector {
    pub host: String,
    pub port: u16,
    pub(super) upstream: UpstreamConfig,
    tls_connector: Option<TlsConnector>,
    authenticator: Option<SmtpAuthenticator>,
    ehlo_name: Option<String>,
}

impl SmtpConnector {
    pub fn new(
        upstream: &UpstreamConfig,
        config: &Config,
    ) -> Result<SmtpConnector, config::ConfigError> {
        let authenticator = match &upstream.login {
            Some((username, credentials)) => Some(SmtpAuthenticator::new(
                username,
                credentials,
                upstream.ca.as_ref(),
                &config.spool,
            )?),
            None => None,
        };
        let tls_connector = match upstream.tls {
            TlsMode::None => None,
            TlsMode::Starttls | TlsMode::Implicit => {
                let tls_config = load_client_tls_config(
                    upstream.ca.as_ref(),
                    CaFileMode::ReplaceSystemCas,
                    |message| upstream.build_error(message),
                )?;
                Some(Arc::new(tls_config).into())
            }
        };
        Ok(SmtpConnector {
            host: upstream.resolve_host()?,
            port: upstream.port,
            upstream: upstream.clone(),
            tls_connector,
            authenticator,
            ehlo_name: config.ehlo_name.clone(),
        })
    }

    pub async fn open_connection(&self) -> Result<SmtpConnection, ConnectError> {
        self.open_tracked_connection(ActivityTracker::default())
            .await
    }

    pub(super) async fn open_tracked_connection(
        &self,
        activity: ActivityTracker,
    ) -> Result<SmtpConnection, ConnectError> {
        // Recompute the host, because a changed key may select another region. Authentication
        // reports an unreadable key.
        let host = self
            .upstream
            .resolve_host()
            .unwrap_or_else(|_| self.host.clone());
        let socket = connect_to_host(&host, self.port).await?;
        let local_address = socket
            .local_addr()
            .map_err(|error| ConnectStep::Connection.to_connect_error(error.into()))?;
        let ehlo_name = self
            .ehlo_name
            .clone()
            .unwrap_or_else(|| format_address_literal(local_address.ip()));
        let mut stream = self
            .negotiate_tls(FramedStream::new(socket, activity), &host, &ehlo_name)
            .await?;
        let capabilities = match (
            send_ehlo(&mut stream, &ehlo_name).await,
            &self.authenticator,
        ) {
            // Fall back to HELO only without credentials, because HELO does not support AUTH. Any
            // TLS is already established.
            (Err(error), None) => send_helo(&mut stream, &ehlo_name, error).await?,
            (capabilities, _) => capabilities?,
        };
        if let Some(authenticator) = &self.authenticator {
            authenticator
                .authenticate_connection(&mut stream, capabilities.mechanisms)
                .await?;
        }
        Ok(SmtpConnection::from_framed_stream(
            stream,
            capabilities.flags,
        ))
    }

    /// Reads the greeting, and starts TLS before it (implicit TLS) or after it (STARTTLS) if
    /// configured.
    async fn negotiate_tls(
        &self,
        mut plaintext_stream: FramedStream<TcpStream>,
        host: &str,
        ehlo_name: &str,
    ) -> Result<FramedStream, ConnectError> {
        let activity = plaintext_stream.activity.clone();
        let is_implicit = self.upstream.tls == TlsMode::Implicit;
        if !is_implicit {
            read_greeting(&mut plaintext_stream).await?;
        }
        let Some(tls_connector) = &self.tls_connector else {
            return Ok(FramedStream::new(
                Box::new(plaintext_stream.into_inner()),
                activity,
            ));
        };
        if !is_implicit
            && send_ehlo(&mut plaintext_stream, ehlo_name).await?.flags & EXT_START_TLS == 0
        {
            return Err(ConnectStep::Tls.to_connect_error(mail_send::Error::MissingStartTls));
        }
        let client = SmtpClient {
            stream: plaintext_stream.into_inner(),
            timeout: STEP_TIMEOUT,
        };
        let client = if is_implicit {
            client.into_tls(tls_connector, host).await
        } else {
            client.start_tls(tls_connector, host).await
        };
        let client = client.map_err(|error| ConnectStep::Tls.to_connect_error(error))?;
        activity.record_activity();
        let mut stream: FramedStream = FramedStream::new(Box::new(client.stream), activity);
        if is_implicit {
            read_greeting(&mut stream).await?;
        }
        Ok(stream)
    }
}

async fn send_ehlo(
    stream: &mut FramedStream<impl AsyncReadWrite>,
    ehlo_name: &str,
) -> Result<EhloCapabilities, ConnectError> {
    stream.write_command(&format!("EHLO {ehlo_name}"));
    let reply = expect_positive_reply(stream, ConnectStep::Connection, STEP_TIMEOUT).await?;
    Ok(EhloCapabilities::from_reply(&String::from_utf8_lossy(
        &reply,
    )))
}

/// Sends HELO if `ehlo_error` is a 5xx reply (RFC 5321 §3.2), and otherwise returns `ehlo_error`.
async fn send_helo(
    stream: &mut FramedStream,
    ehlo_name: &str,
    ehlo_error: ConnectError,
) -> Result<EhloCapabilities, ConnectError> {
    if ehlo_error
        .reply
        .as_ref()
        .is_none_or(|reply| reply.code < 500)
    {
        return Err(ehlo_error);
    }
    stream.write_command(&format!("HELO {ehlo_name}"));
    match expect_positive_reply(stream, ConnectStep::Connection, STEP_TIMEOUT).await {
        Ok(_) => Ok(EhloCapabilities::default()),
        Err(helo_error) if helo_error.reply.is_some() => Err(helo_error),
        Err(_connection_error) => Err(ehlo_error),
    }
}

/// Formats `address` as the EHLO argument of a host without a fully qualified name (RFC 5321
/// §4.1.3).
fn format_address_literal(address: IpAddr) -> String {
    match address {
        IpAddr::V4(address) => format!("[{address}]"),
        IpAddr::V6(address) => format!("[IPv6:{address}]"),
    }
}

async fn read_greeting(stream: &mut FramedStream<impl AsyncReadWrite>) -> Result<(), ConnectError> {
    let greeting = expect_positive_reply(stream, ConnectStep::Connection, GREETING_TIMEOUT).await;
    greeting.map(drop)
}

/// Reads a reply within `timeout`. Returns its raw lines if it is 2xx, and otherwise an error for
/// `step`.
async fn expect_positive_reply(
    stream: &mut FramedStream<impl AsyncReadWrite>,
    step: ConnectStep,
    timeout: Duration,
) -> Result<Vec<u8>, ConnectError> {
    match stream.read_raw_reply(timeout).await {
        Ok((200..300, bytes)) => Ok(bytes),
        Ok((code, bytes)) => Err(step.to_reply_error(SmtpReply::from_wire(code, &bytes))),
        Err(error) => Err(step.to_connect_error(error.into())),
    }
}
