//! Determines this host's names. It reads only local files, so a slow DNS server cannot block a
//! command.

use std::fs;

use toml::Spanned;

use super::source::{ConfigError, ConfigSource};
use crate::mime::is_address;

#[derive(Debug, PartialEq)]
pub struct HostNames {
    pub hostname: String,
    /// Additional domains whose addresses are local.
    pub local_hostnames: Vec<String>,
    /// A fully qualified domain name, as EHLO requires (RFC 5321 §4.1.4).
    pub ehlo_name: Option<String>,
}

/// Derives the names from `configured_name` (the `hostname` key), uname, `/etc/hosts` and
/// `/etc/mailname`.
pub fn detect_host_names(
    configured_name: Option<Spanned<String>>,
    source: &ConfigSource,
) -> Result<HostNames, ConfigError> {
    if let Some(name) = configured_name
        .as_ref()
        .filter(|name| !is_valid_hostname(name.get_ref().trim()))
    {
        let hint = "`hostname` must be a valid hostname, such as \"relay.example.com\"";
        return Err(source.build_error(name, hint));
    }
    let uname = rustix::system::uname();
    // Either file may be missing.
    let read_or_empty = |path| fs::read_to_string(path).unwrap_or_default();
    Ok(select_host_names(
        configured_name.as_ref().map(|name| name.get_ref().trim()),
        &uname.nodename().to_string_lossy(),
        &read_or_empty("/etc/hosts"),
        read_or_empty("/etc/mailname").trim(),
    ))
}

fn select_host_names(
    configured_name: Option<&str>,
    node_name: &str,
    hosts_text: &str,
    mailname: &str,
) -> HostNames {
    let node_name = if is_valid_hostname(node_name) {
        node_name
    } else {
        "localhost"
    };
    let hostname = configured_name.unwrap_or(node_name);
    let short_name = get_first_label(node_name);
    let hosts_file_names = hosts_text
        .lines()
        .flat_map(|line| line.split('#').take(1))
        .flat_map(|line| line.split_whitespace().skip(1));
    let fqdn = std::iter::once(node_name)
        .chain(hosts_file_names)
        .find(|name| is_fqdn(name) && get_first_label(name).eq_ignore_ascii_case(short_name));
    // Neither /etc/mailname nor an FQDN that `hostname` overrides is local. Either may be a domain
    // whose mailboxes are hosted at the provider.
    let local_fqdn = fqdn.filter(|_| hostname.eq_ignore_ascii_case(short_name));
    let local_hostnames = [
        Some(short_name),
        Some(get_first_label(hostname)),
        local_fqdn,
    ];
    let ehlo_name = [configured_name, Some(mailname), fqdn]
        .into_iter()
        .flatten()
        .find(|name| is_fqdn(name));
    HostNames {
        hostname: hostname.into(),
        local_hostnames: local_hostnames
            .into_iter()
            .flatten()
            .map(String::from)
            .collect(),
        ehlo_name: ehlo_name.map(String::from),
    }
}

fn is_valid_hostname(name: &str) -> bool {
    name.is_ascii() && is_address(&format!("postmaster@{name}"))
}

fn is_fqdn(name: &str) -> bool {
    is_valid_hostname(name) && name.contains('.') && !name.ends_with(".localdomain")
}

fn get_first_label(name: &str) -> &str {
    name.split_once('.').map_or(name, |(label, _)| label)
}

#[cfg(test)]
mod tests {
    use super::select_host_names;

    const HOSTS_FILE: &str =
        "127.0.0.1 localhost # web1.old.example\n10.0.0.1 example.com web1.example.com web1\n";

    #[test]
    fn ehlo_name_selects_first_fqdn_or_none() {
        let select_ehlo_name = |configured_name, hosts_text, mailname| {
            select_host_names(configured_name, "web1", hosts_text, mailname).ehlo_name
        };
        assert_eq!(
            select_ehlo_name(Some("a.example"), HOSTS_FILE, "b.example").unwrap(),
            "a.example"
        );
        assert_eq!(
            select_ehlo_name(None, HOSTS_FILE, "b.example").unwrap(),
            "b.example"
        );
        assert_eq!(
            select_ehlo_name(None, HOSTS_FILE, "web1").unwrap(),
            "web1.example.com"
        );
        assert_eq!(
            select_ehlo_name(None, "127.0.1.1 web1.localdomain web1", ""),
            None
        );
    }

    #[test]
    fn local_hostnames_include_short_name_and_fqdn_but_exclude_mail_domain() {
        let is_local = |configured_name, node_name, name: &str| {
            let names = select_host_names(configured_name, node_name, HOSTS_FILE, "example.com");
            names.hostname == name || names.local_hostnames.iter().any(|local| local == name)
        };
        assert!(is_local(None, "web1", "web1.example.com"));
        assert!(is_local(None, "web1.example.com", "web1"));
        assert!(is_local(
            Some("web1"),
            "web1.example.com",
            "web1.example.com"
        ));
        assert!(is_local(Some("relay.example.com"), "web1", "web1"));
        assert!(!is_local(None, "web1", "example.com"));
        assert!(!is_local(
            Some("relay.example.com"),
            "example.com",
            "example.com"
        ));
    }
}
