//! The `[[listen]]` tables. A listener that would be an open relay is rejected.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;

use ipnet::IpNet;
use serde::Deserialize;
use toml::Spanned;

use super::logins;
use super::network::{parse_socket_address, parse_trusted_networks};
use super::source::{ConfigError, ConfigSource, ReferencedFile};
use super::values::{EnumValue, OneOrMany, TlsMode};
use scheduler::Lane;

const DEFAULT_PORT: u16 = 2525;

/// The address that a listener binds.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Endpoint {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

impl Endpoint {
    pub fn is_local(&self) -> bool {
        match self {
            Endpoint::Tcp(address) => address.ip().to_canonical().is_loopback(),
            Endpoint::Unix(_) => true,
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Endpoint::Tcp(address) => address.fmt(f),
            Endpoint::Unix(path) => path.display().fmt(f),
        }
    }
}

/// The validated configuration of one listening socket.
#[derive(Clone, Debug)]
pub struct ListenerConfig {
    pub endpoint: Endpoint,
    /// Set for the IPv6 address of "localhost", which a host may lack.
    pub is_optional: bool,
    pub tls: TlsMode,
    /// The certificate chain and its private key.
    pub identity: Option<(ReferencedFile, ReferencedFile)>,
    /// Password hashes by login name.
    pub logins: BTreeMap<String, String>,
    pub networks: Vec<IpNet>,
    /// Client networks that may authenticate without TLS.
    plaintext_networks: Vec<IpNet>,
    pub lane: Option<Lane>,
}

impl ListenerConfig {
    /// Returns listeners on port 2525 of the IPv4 and IPv6 loopback addresses.
    pub fn build_defaults() -> Vec<ListenerConfig> {
        ListenerConfig::from_endpoint(Endpoint::Tcp((Ipv4Addr::LOCALHOST, DEFAULT_PORT).into()))
            .expand_to_dual_stack()
    }

    fn from_endpoint(endpoint: Endpoint) -> ListenerConfig {
        ListenerConfig {
            endpoint,
            is_optional: false,
            tls: TlsMode::None,
            identity: None,
            logins: BTreeMap::new(),
            networks: Vec::new(),
            plaintext_networks: Vec::new(),
            lane: None,
        }
    }

    /// Returns this listener and, for TCP, an optional copy on the IPv6 loopback address.
    fn expand_to_dual_stack(self) -> Vec<ListenerConfig> {
        let Endpoint::Tcp(address) = self.endpoint else {
            return vec![self];
        };
        let endpoint = Endpoint::Tcp((Ipv6Addr::LOCALHOST, address.port()).into());
        vec![
            self.clone(),
            ListenerConfig {
                endpoint,
                is_optional: true,
                ..self
            },
        ]
    }

    /// Returns whether `peer` may authenticate before TLS is established.
    pub fn is_plaintext_login_allowed(&self, peer: Option<IpAddr>) -> bool {
        let is_listed = |peer| {
            self.plaintext_networks
                .iter()
                .any(|network| network.contains(&peer))
        };
        self.endpoint.is_local() || peer.is_some_and(is_listed)
    }

    /// Returns whether `peer` may send without authenticating. `peer` is `None` for a Unix socket.
    pub fn is_trusted_peer(&self, peer: Option<IpAddr>) -> bool {
        match peer {
            Some(peer) if !self.networks.is_empty() => {
                self.networks.iter().any(|network| network.contains(&peer))
            }
            _ => self.logins.is_empty() && self.endpoint.is_local(),
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct RawListener {
    address: Option<Spanned<String>>,
    tls: Option<EnumValue<TlsMode>>,
    certificate_file: Option<Spanned<PathBuf>>,
    key_file: Option<Spanned<PathBuf>>,
    #[serde(default)]
    logins: BTreeMap<String, Spanned<String>>,
    logins_file: Option<Spanned<PathBuf>>,
    networks: Option<Spanned<OneOrMany<String>>>,
    plaintext_networks: Option<Spanned<OneOrMany<String>>>,
    lane: Option<super::values::ParsedValue<Lane>>,
}

pub fn validate_listeners(
    raw_listeners: Vec<Spanned<RawListener>>,
    source: &ConfigSource,
) -> Result<Vec<ListenerConfig>, ConfigError> {
    let mut listeners: Vec<ListenerConfig> = Vec::new();
    for table in raw_listeners {
        let origin = source.format_origin(table.span().start);
        for listener in table.into_inner().validate_config(source, &origin)? {
            if listeners
                .iter()
                .any(|existing| existing.endpoint == listener.endpoint)
            {
                return Err(ConfigError {
                    origin,
                    message: format!("{} is listed twice; remove one", listener.endpoint),
                });
            }
            listeners.push(listener);
        }
    }
    Ok(if listeners.is_empty() {
        ListenerConfig::build_defaults()
    } else {
        listeners
    })
}

impl RawListener {
    fn validate_config(
        self,
        source: &ConfigSource,
        origin: &str,
    ) -> Result<Vec<ListenerConfig>, ConfigError> {
        let build_error = |message: &str| ConfigError::new(origin, message);
        let address = self
            .address
            .unwrap_or_else(|| Spanned::new(0..0, format!("localhost:{DEFAULT_PORT}")));
        let identity = source
            .resolve_tls_identity(self.certificate_file, self.key_file)
            .map_err(|error| build_error(&error.message))?;
        let listener = ListenerConfig {
            tls: self.tls.map_or(
                if identity.is_some() {
                    TlsMode::Starttls
                } else {
                    TlsMode::None
                },
                |value| value.0,
            ),
            identity,
            logins: logins::load_logins(self.logins, self.logins_file, source)?,
            networks: parse_trusted_networks(self.networks, source)?,
            plaintext_networks: parse_trusted_networks(self.plaintext_networks, source)?,
            lane: self.lane.map(|value| value.0),
            ..ListenerConfig::from_endpoint(parse_endpoint(&address, source)?)
        };
        let is_exposed = !listener.endpoint.is_local();
        let can_log_in = listener.tls != TlsMode::None || !listener.plaintext_networks.is_empty();
        if listener.tls != TlsMode::None && listener.identity.is_none() {
            Err(build_error(
                "TLS needs a certificate; add `certificate_file` and `key_file`",
            ))
        } else if is_exposed && listener.networks.is_empty() && listener.logins.is_empty() {
            Err(build_error(
                "this would be an open relay; listen on 127.0.0.1, or add `networks = [\"10.0.0.0/8\"]`, \
                 or `logins` with TLS",
            ))
        } else if listener.logins.is_empty() && !listener.plaintext_networks.is_empty() {
            Err(build_error(
                "`plaintext_networks` lists the networks that may log in without TLS; add `logins`, or remove it",
            ))
        } else if is_exposed && !listener.logins.is_empty() && !can_log_in {
            Err(build_error(
                "passwords would cross the network in cleartext; add `certificate_file` and `key_file`, \
                 or name the networks where that is safe in `plaintext_networks`",
            ))
        } else if address
            .get_ref()
            .trim()
            .to_lowercase()
            .starts_with("localhost:")
        {
            Ok(listener.expand_to_dual_stack())
        } else {
            Ok(vec![listener])
        }
    }
}

fn parse_endpoint(
    address: &Spanned<String>,
    source: &ConfigSource,
) -> Result<Endpoint, ConfigError> {
    let text = address.get_ref().trim();
    if text.contains('/') && !text.contains("://") {
        let path = source.base_directory.join(text);
        return match std::os::unix::net::SocketAddr::from_pathname(&path) {
            Ok(_) => Ok(Endpoint::Unix(path)),
            Err(_) => Err(source.build_error(
                address,
                "a Unix socket path is limited to 107 bytes; use a shorter `address`",
            )),
        };
    }
    let hint = "`address` must be an IP address and a port, such as \"127.0.0.1:2525\", or a Unix socket path";
    parse_socket_address(text)
        .map(Endpoint::Tcp)
        .ok_or_else(|| source.build_error(address, hint))
}
