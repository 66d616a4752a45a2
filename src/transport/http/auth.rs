//! Authenticates requests to a provider API. An API key file is re-read for each request.

use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::Request;
use reqwest::header::{AUTHORIZATION, HeaderValue};
use scheduler::{Refusal, RefusalClass, SmtpStage};
use secrecy::{ExposeSecret, SecretString};

use super::aws::AwsSigner;
use super::body::RequestBody;
use super::refusal::{build_account_refusal, build_sanitized_refusal};
use crate::config::upstream::{ApiConfig, ApiKind};
use crate::config::{self, Config, SecretFile, UpstreamConfig, UpstreamCredentials};
use crate::transport::oauth::TokenProvider;

pub enum HttpAuthenticator {
    Bearer(SecretFile),
    /// HTTP Basic authentication for Mailgun, where the username is always `api`.
    Basic(SecretFile),
    OAuth(TokenProvider),
    Aws(Box<AwsSigner>),
}

impl HttpAuthenticator {
    pub fn new(
        upstream: &UpstreamConfig,
        api_config: &ApiConfig,
        config: &Config,
    ) -> Result<HttpAuthenticator, config::ConfigError> {
        let key = match &upstream.login {
            Some((_, UpstreamCredentials::OAuth(oauth_config))) => {
                return TokenProvider::new(oauth_config, upstream.ca.as_ref(), &config.spool)
                    .map(HttpAuthenticator::OAuth);
            }
            Some((username, UpstreamCredentials::Password(key))) => key
                .read_secret()
                .map(|_| Some((username.clone(), key.clone())))?,
            None => None,
        };
        match (api_config.kind, key) {
            (ApiKind::Ses, key) => Ok(HttpAuthenticator::Aws(
                AwsSigner::new(&api_config.account, key, upstream.ca.as_ref())?.into(),
            )),
            (ApiKind::Mailgun, Some((_, key))) => Ok(HttpAuthenticator::Basic(key)),
            (_, Some((_, key))) => Ok(HttpAuthenticator::Bearer(key)),
            (_, None) => Err(upstream.build_error("the API needs its key; add `password_file`")),
        }
    }

    /// Adds the authentication headers to `request`. Returns the secrets that were added, for
    /// redaction.
    pub async fn authenticate_request(
        &self,
        request: &mut Request,
        body: &RequestBody,
    ) -> Result<Vec<SecretString>, Refusal> {
        let (scheme, secrets) = match self {
            HttpAuthenticator::Aws(signer) => {
                return signer.sign_request(request, &body.compute_sha256()).await;
            }
            HttpAuthenticator::Bearer(key) => (
                "Bearer",
                vec![key.read_secret().map_err(build_account_refusal)?],
            ),
            HttpAuthenticator::Basic(key) => {
                let key = key.read_secret().map_err(build_account_refusal)?;
                (
                    "Basic",
                    vec![
                        BASE64_STANDARD
                            .encode(format!("api:{}", key.expose_secret()))
                            .into(),
                        key,
                    ],
                )
            }
            HttpAuthenticator::OAuth(token_provider) => {
                let token = token_provider.get_access_token().await.map_err(|error| {
                    let class = if error.needs_operator {
                        RefusalClass::Account
                    } else {
                        RefusalClass::Temporary
                    };
                    build_sanitized_refusal(
                        SmtpStage::Auth,
                        class,
                        &format!("{}; {}", error.description, error.remediation),
                    )
                })?;
                ("Bearer", vec![token])
            }
        };
        let mut value = HeaderValue::try_from(format!("{scheme} {}", secrets[0].expose_secret()))
            .map_err(|_| {
            build_account_refusal(
                "the key or token contains a character that is invalid in an HTTP header",
            )
        })?;
        value.set_sensitive(true);
        request.headers_mut().insert(AUTHORIZATION, value);
        Ok(secrets)
    }

    /// Clears the cached token or AWS credentials after an authentication failure, so that the next
    /// request fetches new ones.
    pub async fn invalidate_credentials(&self) {
        match self {
            HttpAuthenticator::OAuth(token_provider) => {
                token_provider.invalidate_access_token().await;
            }
            HttpAuthenticator::Aws(signer) => signer.invalidate_credential().await,
            HttpAuthenticator::Bearer(_) | HttpAuthenticator::Basic(_) => {}
        }
    }
}
