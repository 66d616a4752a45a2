//! Resolves AWS credentials and signs requests with Signature Version 4, using the `reqsign`
//! crates.

use reqsign_aws_v4::{
    Credential, DefaultCredentialProvider, PayloadChecksumMode, PayloadHash, RequestSigner,
};
use reqsign_core::{Context, ProvideCredential, SignRequest, SigningCredential};
use reqwest::Request;
use scheduler::{Refusal, RefusalClass, SmtpStage};
use secrecy::{ExposeSecret, SecretString};
use tokio::sync::Mutex;

use super::refusal::{build_account_refusal, build_sanitized_refusal};
use super::reqsign_context::build_reqsign_context;
use crate::config::{ConfigError, ReferencedFile, SecretFile};

pub struct AwsSigner {
    context: Context,
    signer: RequestSigner,
    /// The configured access key ID and secret, which override the default AWS credential chain.
    access_key: Option<(String, SecretFile)>,
    cached_credential: Mutex<Option<Credential>>,
}

impl AwsSigner {
    /// Creates a signer for SES in `region`. Credential lookups also trust the CAs in `ca_file`.
    pub fn new(
        region: &str,
        access_key: Option<(String, SecretFile)>,
        ca_file: Option<&ReferencedFile>,
    ) -> Result<AwsSigner, ConfigError> {
        let signer = RequestSigner::new("ses", region)
            .with_payload_checksum_mode(PayloadChecksumMode::NoHeader);
        Ok(AwsSigner {
            context: build_reqsign_context(ca_file)?,
            signer,
            access_key,
            cached_credential: Mutex::default(),
        })
    }

    /// Signs `request`, whose body has the hexadecimal digest `sha256`. Returns the secrets that
    /// were added to `request`, for redaction.
    pub async fn sign_request(
        &self,
        request: &mut Request,
        sha256: &str,
    ) -> Result<Vec<SecretString>, Refusal> {
        let credential = self.get_credential().await?;
        let to_refusal = |error: &dyn std::error::Error| {
            build_account_refusal(format!("cannot sign the AWS request: {error}"))
        };
        let (mut parts, ()) = http::Request::new(()).into_parts();
        parts.method = request.method().clone();
        parts.uri = request
            .url()
            .as_str()
            .parse()
            .map_err(|error| to_refusal(&error))?;
        parts
            .extensions
            .insert(PayloadHash::new(sha256).map_err(|error| to_refusal(&error))?);
        let signing = self
            .signer
            .sign_request(&self.context, &mut parts, Some(&credential), None);
        signing.await.map_err(|error| to_refusal(&error))?;
        request.headers_mut().extend(parts.headers);
        Ok(credential
            .session_token
            .as_deref()
            .map(SecretString::from)
            .into_iter()
            .collect())
    }

    pub async fn invalidate_credential(&self) {
        *self.cached_credential.lock().await = None;
    }

    async fn get_credential(&self) -> Result<Credential, Refusal> {
        if let Some((access_key_id, secret)) = &self.access_key {
            let secret = secret.read_secret().map_err(build_account_refusal)?;
            return Ok(Credential {
                access_key_id: access_key_id.clone(),
                secret_access_key: secret.expose_secret().into(),
                ..Credential::default()
            });
        }
        let mut cached_credential = self.cached_credential.lock().await;
        if let Some(credential) = cached_credential
            .as_ref()
            .filter(|credential| credential.is_valid())
        {
            return Ok(credential.clone());
        }
        let (class, cause) = match DefaultCredentialProvider::new()
            .provide_credential(&self.context)
            .await
        {
            Ok(Some(credential)) => return Ok(cached_credential.insert(credential).clone()),
            Ok(None) => (RefusalClass::Account, String::new()),
            Err(error) if error.is_retryable() => (RefusalClass::Temporary, format!(" ({error})")),
            Err(error) => (RefusalClass::Account, format!(" ({error})")),
        };
        let remediation = "assign an IAM role to this host, or set an access key in `username` and `password_file`";
        Err(build_sanitized_refusal(
            SmtpStage::Auth,
            class,
            &format!("found no AWS credentials{cause}; {remediation}"),
        ))
    }
}
