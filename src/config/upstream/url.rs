//! Validates the URLs that credentials are sent to.

use std::net::IpAddr;

use reqwest::Url;

pub fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
}

/// Parses `text` as an `https` URL, or as an `http` URL with a loopback host.
pub fn parse_secure_url(text: &str) -> Option<Url> {
    let url = Url::parse(text.trim()).ok()?;
    let is_local = is_loopback(url.host_str()?.trim_matches(['[', ']']));
    (url.scheme() == "https" || url.scheme() == "http" && is_local).then_some(url)
}
