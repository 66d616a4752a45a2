//! Builds the TLS configurations of clients and servers. A client always verifies the server's
//! certificate.

use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use rustls_platform_verifier::Verifier;

use crate::config::{ConfigError, ReferencedFile};

/// How the CAs in a `ca_file` combine with the system CAs.
#[derive(Clone, Copy)]
pub enum CaFileMode {
    ReplaceSystemCas,
    AddToSystemCas,
}

/// Builds a TLS client configuration that trusts the CAs in `ca_file` as `mode` specifies, or the
/// system CAs if `ca_file` is `None`. `build_error` adds the origin to an error that `ca_file` did
/// not cause.
pub fn load_client_tls_config(
    ca_file: Option<&ReferencedFile>,
    mode: CaFileMode,
    build_error: impl FnOnce(&str) -> ConfigError,
) -> Result<ClientConfig, ConfigError> {
    let Some(file) = ca_file else {
        return build_client_tls_config(Vec::new(), CaFileMode::AddToSystemCas).map_err(|_| {
            build_error("this host trusts no CA; install ca-certificates, or set `ca_file`")
        });
    };
    build_client_tls_config(read_certificates(file)?, mode).map_err(|error| file.build_error(error))
}

fn build_client_tls_config(
    ca_certificates: Vec<CertificateDer<'static>>,
    mode: CaFileMode,
) -> Result<ClientConfig, rustls::Error> {
    let builder = ClientConfig::builder_with_provider(build_crypto_provider())
        .with_safe_default_protocol_versions()?;
    let builder = match mode {
        CaFileMode::ReplaceSystemCas => {
            let mut roots = RootCertStore::empty();
            for certificate in ca_certificates {
                roots.add(certificate)?;
            }
            builder.with_root_certificates(roots)
        }
        CaFileMode::AddToSystemCas => {
            let verifier =
                Verifier::new_with_extra_roots(ca_certificates, build_crypto_provider())?;
            // rustls exposes every custom verifier through `dangerous()`. This one is the rustls
            // project's platform verifier, which uses the system CAs.
            builder
                .dangerous()
                .with_custom_certificate_verifier(Arc::new(verifier))
        }
    };
    Ok(builder.with_no_client_auth())
}

/// Builds a TLS server configuration from the PEM files `certificate` and `key`.
pub fn load_server_tls_config(
    certificate: &ReferencedFile,
    key: &ReferencedFile,
) -> Result<Arc<ServerConfig>, ConfigError> {
    let chain = read_certificates(certificate)?;
    let private_key = key
        .read_pem_items::<PrivateKeyDer>("private key")?
        .swap_remove(0);
    let build_result = ServerConfig::builder_with_provider(build_crypto_provider())
        .with_safe_default_protocol_versions()
        .and_then(|builder| {
            builder
                .with_no_client_auth()
                .with_single_cert(chain, private_key)
        });
    let certificate = certificate.path.display();
    build_result
        .map(Arc::new)
        .map_err(|error| key.build_error(format!("cannot be used with {certificate}: {error}")))
}

/// Returns the certificates in the PEM `file`, or an error if it has none.
pub fn read_certificates(
    file: &ReferencedFile,
) -> Result<Vec<CertificateDer<'static>>, ConfigError> {
    file.read_pem_items("certificate")
}

/// Returns the rustls crypto provider, which is based on `ring`.
#[expect(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but mail-send is built on it"
)]
fn build_crypto_provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}
