//! The `[metrics]` table, which configures the HTTP server for the metrics and the console.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use ipnet::IpNet;
use serde::Deserialize;
use toml::Spanned;

use super::logins;
use super::network::{parse_socket_address, parse_trusted_networks};
use super::source::{ConfigError, ConfigSource, ReferencedFile};
use super::values::OneOrMany;

pub const DEFAULT_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 9525);

#[derive(Clone, Debug)]
pub struct MetricsConfig {
    pub address: SocketAddr,
    /// Source location of `address`, for error messages.
    pub origin: String,
    /// The certificate chain and its private key.
    pub identity: Option<(ReferencedFile, ReferencedFile)>,
    /// Password hashes by name, for accounts with read-write access.
    pub logins: BTreeMap<String, String>,
    /// Password hashes by name, for accounts with read-only access.
    pub viewers: BTreeMap<String, String>,
    /// Networks, in addition to loopback, that may authenticate without TLS.
    pub plaintext_networks: Vec<IpNet>,
}

impl MetricsConfig {
    /// Returns the union of `logins` and `viewers`, which are disjoint.
    pub fn collect_accounts(&self) -> BTreeMap<String, String> {
        let mut accounts = self.logins.clone();
        accounts.extend(self.viewers.clone());
        accounts
    }

    pub fn is_plaintext_login_allowed(&self, peer: IpAddr) -> bool {
        peer.is_loopback()
            || self
                .plaintext_networks
                .iter()
                .any(|network| network.contains(&peer))
    }

    fn find_validation_error(&self) -> Option<String> {
        if let Some(name) = self
            .viewers
            .keys()
            .find(|name| self.logins.contains_key(*name))
        {
            return Some(format!(
                "{name:?} is in both `logins` and `viewers`; remove one"
            ));
        }
        let is_protected = self.address.ip().to_canonical().is_loopback()
            || self.identity.is_some()
            || !self.plaintext_networks.is_empty();
        let hint = "the console's passwords would cross the network in cleartext; add `certificate_file` \
                   and `key_file`, or name the networks where that is safe in `plaintext_networks`";
        (!is_protected && !self.collect_accounts().is_empty()).then(|| hint.into())
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct RawMetrics {
    address: Option<Spanned<String>>,
    certificate_file: Option<Spanned<PathBuf>>,
    key_file: Option<Spanned<PathBuf>>,
    #[serde(default)]
    logins: BTreeMap<String, Spanned<String>>,
    logins_file: Option<Spanned<PathBuf>>,
    #[serde(default)]
    viewers: BTreeMap<String, Spanned<String>>,
    viewers_file: Option<Spanned<PathBuf>>,
    plaintext_networks: Option<Spanned<OneOrMany<String>>>,
}

impl RawMetrics {
    pub fn validate_config(self, source: &ConfigSource) -> Result<MetricsConfig, ConfigError> {
        let identity = source.resolve_tls_identity(self.certificate_file, self.key_file)?;
        let address_hint = "`address` must be an IP address and a port, such as \"127.0.0.1:9525\"";
        let metrics = MetricsConfig {
            address: match &self.address {
                Some(raw) => parse_socket_address(raw.get_ref())
                    .ok_or_else(|| source.build_error(raw, address_hint))?,
                None => DEFAULT_ADDRESS,
            },
            origin: match &self.address {
                Some(raw) => source.format_origin(raw.span().start),
                None => source.name.clone(),
            },
            identity,
            logins: logins::load_logins(self.logins, self.logins_file, source)?,
            viewers: logins::load_logins(self.viewers, self.viewers_file, source)?,
            plaintext_networks: parse_trusted_networks(self.plaintext_networks, source)?,
        };
        match metrics.find_validation_error() {
            None => Ok(metrics),
            Some(message) => Err(ConfigError::new(metrics.origin, message)),
        }
    }
}
