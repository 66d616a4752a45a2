//! Parses the socket addresses and CIDR networks in the configuration.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use toml::Spanned;

use super::source::{ConfigError, ConfigSource};
use super::values::OneOrMany;

/// The reason that a network is invalid.
#[derive(Debug, thiserror::Error)]
pub enum CidrError {
    #[error("{text:?} is not a valid network; use CIDR notation, such as {example:?}")]
    Malformed { text: String, example: &'static str },
    #[error("{0} is so wide that it admits untrusted clients; list only your own networks")]
    TooWide(IpNet),
}

/// Parses `text` as an IP address and a port. "localhost" denotes 127.0.0.1.
pub fn parse_socket_address(text: &str) -> Option<SocketAddr> {
    let text = text.trim().to_lowercase();
    text.replace("localhost", "127.0.0.1").parse().ok()
}

/// Parses `text` as a CIDR network or a single IP address. The error suggests `example`.
pub fn parse_network(text: &str, example: &'static str) -> Result<IpNet, CidrError> {
    text.trim()
        .parse()
        .or_else(|_| text.trim().parse::<IpAddr>().map(IpNet::from))
        .map_err(|_| CidrError::Malformed {
            text: text.into(),
            example,
        })
}

/// Parses a `list` of networks whose clients get a privilege. An unset `list` is empty.
pub fn parse_trusted_networks(
    list: Option<Spanned<OneOrMany<String>>>,
    source: &ConfigSource,
) -> Result<Vec<IpNet>, ConfigError> {
    let Some(list) = list else {
        return Ok(Vec::new());
    };
    let networks = list
        .get_ref()
        .0
        .iter()
        .map(|text| parse_trusted_network(text));
    networks
        .collect::<Result<_, _>>()
        .map_err(|error| source.build_error(&list, error))
}

fn parse_trusted_network(text: &str) -> Result<IpNet, CidrError> {
    let network = parse_network(text, "10.0.0.0/8")?;
    // No single organization owns a range wider than the largest private networks.
    let min_prefix_length = match network.network() {
        IpAddr::V4(_) => 8,
        IpAddr::V6(ip) if ip.is_unique_local() || ip.is_unicast_link_local() => 7,
        IpAddr::V6(_) => 16,
    };
    if network.prefix_len() < min_prefix_length {
        return Err(CidrError::TooWide(network));
    }
    Ok(network)
}
