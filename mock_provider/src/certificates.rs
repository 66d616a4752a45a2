//! A private CA, and a certificate that it signs for `localhost` and the loopback addresses.

use std::sync::Arc;

use anyhow::Result;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

/// The CA certificate, the server certificate and the server's private key, all PEM-encoded.
#[derive(Clone)]
pub struct TestCertificates {
    pub ca: String,
    pub certificate: String,
    pub key: String,
}

impl TestCertificates {
    pub fn generate_chain() -> Result<TestCertificates> {
        let mut authority = CertificateParams::default();
        authority
            .distinguished_name
            .push(DnType::CommonName, "Mock CA");
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;
        let mut server_params =
            CertificateParams::new(["localhost", "127.0.0.1", "::1"].map(String::from))?;
        server_params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        let certificate = server_params.signed_by(&key, &authority)?.pem();
        Ok(TestCertificates {
            ca: authority.pem(),
            certificate,
            key: key.serialize_pem(),
        })
    }

    pub fn build_acceptor(&self) -> Result<TlsAcceptor> {
        let chain = vec![CertificateDer::from_pem_slice(self.certificate.as_bytes())?];
        let key = PrivateKeyDer::from_pem_slice(self.key.as_bytes())?;
        let builder = ServerConfig::builder_with_provider(get_crypto_provider())
            .with_safe_default_protocol_versions()?;
        Ok(Arc::new(builder.with_no_client_auth().with_single_cert(chain, key)?).into())
    }

    /// Builds a TLS connector that trusts only this CA.
    pub fn build_connector(&self) -> Result<TlsConnector> {
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(self.ca.as_bytes())?)?;
        let builder = ClientConfig::builder_with_provider(get_crypto_provider())
            .with_safe_default_protocol_versions()?;
        Ok(Arc::new(builder.with_root_certificates(roots).with_no_client_auth()).into())
    }
}

#[expect(deprecated, reason = "the relay itself is built on ring")]
fn get_crypto_provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}
