//! SMTP AUTH with a password or an OAuth token. Secrets are redacted from errors.

use std::path::Path;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use secrecy::{ExposeSecret, SecretString};
use smtp_proto::{AUTH_LOGIN, AUTH_PLAIN, AUTH_XOAUTH2, EhloResponse};

use super::connect_error::{ConnectError, ConnectStep};
use super::framed_stream::FramedStream;
use crate::config::{self, ReferencedFile, SecretFile, UpstreamCredentials};
use crate::transport::oauth::TokenProvider;

const AUTH_TIMEOUT: Duration = Duration::from_secs(60);

pub struct SmtpAuthenticator {
    username: String,
    method: AuthMethod,
}

enum AuthMethod {
    Password(CachedPassword),
    OAuth(Box<TokenProvider>),
}

/// A password that is re-read for each authentication, so that a change needs no reload.
/// `cached_value` is used if `source` is unreadable.
struct CachedPassword {
    source: SecretFile,
    cached_value: Mutex<SecretString>,
}

impl SmtpAuthenticator {
    pub fn new(
        username: &str,
        credentials: &UpstreamCredentials,
        ca_file: Option<&ReferencedFile>,
        spool_directory: &Path,
    ) -> Result<SmtpAuthenticator, config::ConfigError> {
        let method = match credentials {
            UpstreamCredentials::Password(source) => AuthMethod::Password(CachedPassword {
                cached_value: source.read_secret()?.into(),
                source: source.clone(),
            }),
            UpstreamCredentials::OAuth(oauth_config) => AuthMethod::OAuth(Box::new(
                TokenProvider::new(oauth_config, ca_file, spool_directory)?,
            )),
        };
        Ok(SmtpAuthenticator {
            username: username.into(),
            method,
        })
    }

    /// Authenticates on `stream`. `mechanisms` is the server's advertised set of
    /// `smtp_proto::AUTH_*` flags.
    pub async fn authenticate_connection(
        &self,
        stream: &mut FramedStream,
        mechanisms: u64,
    ) -> Result<(), ConnectError> {
        match &self.method {
            AuthMethod::Password(password) => {
                self.authenticate_with_password(stream, mechanisms, &password.read_password())
                    .await
            }
            AuthMethod::OAuth(token_provider) => {
                self.authenticate_with_token(stream, token_provider).await
            }
        }
    }

    async fn authenticate_with_password(
        &self,
        stream: &mut FramedStream,
        mechanisms: u64,
        password: &SecretString,
    ) -> Result<(), ConnectError> {
        let password = password.expose_secret();
        let credentials = mail_send::Credentials::new(self.username.as_str(), password);
        // Pass only one mechanism, because `mail-send` retries with the other after a refusal.
        let ehlo_response = EhloResponse::<String> {
            auth_mechanisms: match mechanisms & AUTH_PLAIN {
                0 => mechanisms & AUTH_LOGIN,
                plain => plain,
            },
            ..EhloResponse::default()
        };
        let result = stream
            .as_smtp_client(AUTH_TIMEOUT)
            .authenticate(&credentials, &ehlo_response)
            .await
            .map(drop);
        result.map_err(|error| {
            let encoded_credentials = credentials.encode(AUTH_PLAIN, "").unwrap_or_default();
            build_redacted_error(error, password, &encoded_credentials)
        })
    }

    async fn authenticate_with_token(
        &self,
        stream: &mut FramedStream,
        token_provider: &TokenProvider,
    ) -> Result<(), ConnectError> {
        let token = token_provider
            .get_access_token()
            .await
            .map_err(|error| ConnectError {
                needs_operator: error.needs_operator,
                ..ConnectError::new(
                    ConnectStep::Authentication,
                    error.description,
                    error.remediation,
                )
            })?;
        let token = token.expose_secret();
        let credentials = mail_send::Credentials::new_xoauth2(self.username.as_str(), token);
        let encoded_credentials = credentials.encode(AUTH_XOAUTH2, "");
        let encoded_credentials = encoded_credentials
            .map_err(|error| ConnectStep::Authentication.to_connect_error(error))?;
        let result = send_xoauth2(stream, &encoded_credentials).await;
        if result.is_err() {
            token_provider.invalidate_access_token().await;
        }
        result.map_err(|error| build_redacted_error(error, token, &encoded_credentials))
    }
}

impl CachedPassword {
    fn read_password(&self) -> SecretString {
        let mut cached_value = self
            .cached_value
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        match self.source.read_secret() {
            Ok(password) => *cached_value = password,
            Err(error) => tracing::warn!(%error, "logging in with the key that was last read"),
        }
        cached_value.clone()
    }
}

/// Runs AUTH XOAUTH2. Google reports a failure with a 334 challenge and expects an empty line,
/// whereas `mail-send` would resend the token.
async fn send_xoauth2(
    stream: &mut FramedStream,
    encoded_credentials: &str,
) -> mail_send::Result<()> {
    let mut client = stream.as_smtp_client(AUTH_TIMEOUT);
    let mut reply = client
        .cmd(format!("AUTH XOAUTH2 {encoded_credentials}\r\n"))
        .await?;
    if reply.code == 334 {
        reply = client.cmd("\r\n").await?;
    }
    match reply.code {
        235 => Ok(()),
        _ => Err(mail_send::Error::AuthenticationFailed(reply)),
    }
}

/// Converts `error` and redacts `secret` and `encoded_credentials`, because a server may echo
/// either the encoded or the decoded value.
fn build_redacted_error(
    error: mail_send::Error,
    secret: &str,
    encoded_credentials: &str,
) -> ConnectError {
    ConnectStep::Authentication
        .to_connect_error(error)
        .redact_secret(encoded_credentials)
        .redact_secret(&BASE64_STANDARD_NO_PAD.encode(secret))
        .redact_secret(secret)
}
