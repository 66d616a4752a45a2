//! Local address detection, sender rewriting, alias lookup and DSN routing.

use std::borrow::Cow;
use std::collections::BTreeMap;

use minicbor::{Decode, Encode};
use serde::de::Error;
use serde::{Deserialize, Deserializer};

use super::{WildcardPattern, is_address};

/// The `[rewrite]` table. Every sender is replaced with `from`, except `from` itself and the
/// addresses that match a pattern in `keep`.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Encode, Decode)]
#[serde(deny_unknown_fields, expecting = "a table")]
#[cbor(map)]
pub struct RewriteConfig {
    #[serde(deserialize_with = "deserialize_qualified_address")]
    #[n(0)]
    pub from: String,
    #[serde(default)]
    #[n(1)]
    pub keep: Vec<WildcardPattern>,
}

impl RewriteConfig {
    fn should_keep_address(&self, address: &str) -> bool {
        address.eq_ignore_ascii_case(&self.from)
            || (!address.is_empty() && self.keep.iter().any(|pattern| pattern.is_match(address)))
    }
}

fn deserialize_qualified_address<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<String, D::Error> {
    let text = String::deserialize(deserializer)?;
    if !is_address(&text) {
        return Err(D::Error::custom(format!(
            "{text:?} is not an address such as \"noreply@example.com\""
        )));
    }
    Ok(text)
}

/// The configuration that determines which addresses are local and how they are rewritten.
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
#[cbor(map)]
pub struct AddressingConfig {
    #[n(0)]
    pub hostname: String,
    /// Additional domains that refer to this host.
    #[n(1)]
    pub local_hostnames: Vec<String>,
    #[n(2)]
    pub rewrite: Option<RewriteConfig>,
    /// Maps each lowercase local name to fully qualified addresses. The key `*` is the catch-all.
    /// An empty list discards the mail.
    #[n(3)]
    pub aliases: BTreeMap<String, Vec<String>>,
}

impl AddressingConfig {
    /// Returns whether `address` has no domain, or a domain that refers to this host.
    pub fn is_local(&self, address: &str) -> bool {
        let local_domains = ["localhost", "localhost.localdomain", &self.hostname];
        let mut local_domains = local_domains
            .into_iter()
            .chain(self.local_hostnames.iter().map(String::as_str));
        address.rsplit_once('@').is_none_or(|(_, domain)| {
            local_domains.any(|local_domain| domain.eq_ignore_ascii_case(local_domain))
        })
    }

    /// Returns the sender to use upstream for `address`. An unqualified name is first qualified
    /// with `hostname`.
    pub fn rewrite_sender<'a>(&'a self, address: &'a str) -> Cow<'a, str> {
        let address = qualify_address(address, &self.hostname);
        match &self.rewrite {
            Some(rewrite) if !rewrite.should_keep_address(&address) => Cow::Borrowed(&rewrite.from),
            _ => address,
        }
    }

    /// Returns the alias keys for `local_address` in lookup order, such as `ops+disk`, `ops`, `*`.
    pub fn list_alias_keys(local_address: &str) -> impl Iterator<Item = String> + use<> {
        let name = extract_local_name(local_address);
        let untagged = name.split_once('+').map(|(name, _)| name.to_owned());
        [Some(name), untagged, Some("*".into())]
            .into_iter()
            .flatten()
    }

    /// Returns the alias targets for `local_address`, which may include a domain, or `None` if no
    /// alias matches. An empty list means that the mail is discarded.
    pub fn resolve_alias(&self, local_address: &str) -> Option<&[String]> {
        let targets = Self::list_alias_keys(local_address).find_map(|key| self.aliases.get(&key));
        targets.map(Vec::as_slice)
    }

    /// Returns the sender and the recipients of a DSN for a message from `sender`, or `None` if no
    /// DSN is sent.
    pub fn resolve_dsn_route(&self, sender: &str) -> Option<(String, Vec<String>)> {
        // RFC 5321 §6.1: no DSN is sent to a null sender.
        if sender.is_empty() {
            return None;
        }
        let to = if self.is_local(sender) || self.rewrite_sender(sender) != sender {
            self.resolve_alias("postmaster")
                .filter(|to| !to.is_empty())?
                .to_vec()
        } else {
            vec![sender.to_owned()]
        };
        // RFC 5321 also requires a null sender on the DSN itself, but providers accept only sender
        // addresses that are registered with them.
        let from = self
            .rewrite
            .as_ref()
            .map(|rewrite| &rewrite.from)
            .or(to.first())?
            .clone();
        Some((from, to))
    }
}

/// Returns the local part of `address` in lowercase.
pub(super) fn extract_local_name(address: &str) -> String {
    address
        .rsplit_once('@')
        .map_or(address, |(name, _)| name)
        .to_lowercase()
}

/// Appends `@hostname` to an unqualified `address`. An empty address is returned unchanged.
pub(super) fn qualify_address<'a>(address: &'a str, hostname: &str) -> Cow<'a, str> {
    if address.is_empty() || address.contains('@') {
        address.into()
    } else {
        format!("{address}@{hostname}").into()
    }
}
