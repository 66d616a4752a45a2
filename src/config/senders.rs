//! The `[[sender]]` tables, which identify the application that submitted a message and define its
//! limits and permissions.

use std::collections::HashMap;
use std::net::IpAddr;

use ipnet::IpNet;
use scheduler::rate_limit::{Limit, LimitUnit};
use scheduler::{Lane, Message, SenderId};
use serde::Deserialize;
use toml::Spanned;

use super::network::{CidrError, parse_network};
use super::source::{ConfigError, ConfigSource};
use super::values::{InvalidNameError, OneOrMany, ParsedValue, parse_name};
use crate::mime::WildcardPattern;

/// One `[[sender]]` table: its match conditions, rate limits and permissions.
#[derive(Clone, Debug)]
pub struct SenderConfig {
    pub id: SenderId,
    logins: Option<Vec<String>>,
    from: Option<Vec<WildcardPattern>>,
    networks: Option<Vec<IpNet>>,
    pub limits: Vec<Limit>,
    pub highest_lane: Lane,
    may_send_as: Option<Vec<WildcardPattern>>,
}

/// The senders in configuration order, indexed so that lookup time does not grow with their number.
#[derive(Debug, Default)]
pub struct SenderTable {
    senders: Vec<SenderConfig>,
    /// Indexes into `senders`. Each sender is listed under the values of one of its match
    /// conditions.
    index: HashMap<SenderIndexKey, Vec<usize>>,
    prefix_lengths: Vec<u8>,
}

#[derive(Debug, PartialEq, Eq, Hash)]
enum SenderIndexKey {
    Login(String),
    /// A complete `From` address, or its domain.
    From(String),
    Network(IpNet),
    Wildcard,
}

impl SenderConfig {
    pub fn can_send_as(&self, from: &str) -> bool {
        matches_any(self.may_send_as.as_deref(), |pattern| {
            pattern.is_match(from)
        })
    }

    fn matches_submission(&self, login: Option<&str>, from: &str, client: Option<IpAddr>) -> bool {
        matches_any(self.logins.as_deref(), |name| Some(name.as_str()) == login)
            && matches_any(self.networks.as_deref(), |network| {
                client.is_some_and(|ip| network.contains(&ip))
            })
            && matches_any(self.from.as_deref(), |pattern| pattern.is_match(from))
    }

    fn build_index_keys(&self) -> Vec<SenderIndexKey> {
        let pattern_to_key = |pattern: &WildcardPattern| {
            let full_pattern = pattern.as_str();
            let domain = extract_domain(pattern.as_str());
            let literal = [full_pattern, domain]
                .into_iter()
                .find(|text| !text.contains('*'));
            literal.map_or(SenderIndexKey::Wildcard, |text| {
                SenderIndexKey::From(text.into())
            })
        };
        match (&self.logins, &self.from, &self.networks) {
            (Some(logins), ..) => logins.iter().cloned().map(SenderIndexKey::Login).collect(),
            (_, Some(patterns), _) => patterns.iter().map(pattern_to_key).collect(),
            (.., Some(networks)) => networks
                .iter()
                .map(|network| SenderIndexKey::Network(network.trunc()))
                .collect(),
            _ => vec![SenderIndexKey::Wildcard],
        }
    }
}

/// Returns whether an item of `list` satisfies `predicate`. A `list` of `None` matches everything.
fn matches_any<T>(list: Option<&[T]>, predicate: impl FnMut(&T) -> bool) -> bool {
    list.is_none_or(|list| list.iter().any(predicate))
}

fn extract_domain(address: &str) -> &str {
    address
        .rsplit_once('@')
        .map_or(address, |(_, domain)| domain)
}

impl SenderTable {
    pub fn as_slice(&self) -> &[SenderConfig] {
        &self.senders
    }

    pub fn find_by_message(&self, message: &Message) -> Option<&SenderConfig> {
        self.find_sender(
            message.login.as_deref(),
            &message.header_summary.from,
            message.client,
        )
    }

    /// Returns the first sender, in configuration order, that matches `login`, `from` and `client`.
    pub fn find_sender(
        &self,
        login: Option<&str>,
        from: &str,
        client: Option<IpAddr>,
    ) -> Option<&SenderConfig> {
        if self.senders.is_empty() {
            return None;
        }
        let client = client.map(|ip| ip.to_canonical());
        let networks = self
            .prefix_lengths
            .iter()
            .filter_map(|&length| Some(IpNet::new(client?, length).ok()?.trunc()));
        let keys = [from, extract_domain(from)]
            .map(|text| SenderIndexKey::From(text.to_lowercase()))
            .into_iter()
            .chain(login.map(|login| SenderIndexKey::Login(login.into())))
            .chain(networks.map(SenderIndexKey::Network))
            .chain([SenderIndexKey::Wildcard]);
        let find_first_match = |key| {
            self.index
                .get(&key)?
                .iter()
                .find(|&&index| self.senders[index].matches_submission(login, from, client))
        };
        keys.filter_map(find_first_match)
            .min()
            .map(|&index| &self.senders[index])
    }

    fn push(&mut self, sender: SenderConfig) {
        for key in sender.build_index_keys() {
            if let SenderIndexKey::Network(network) = key
                && !self.prefix_lengths.contains(&network.prefix_len())
            {
                self.prefix_lengths.push(network.prefix_len());
            }
            self.index.entry(key).or_default().push(self.senders.len());
        }
        self.senders.push(sender);
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct RawSender {
    name: String,
    logins: Option<OneOrMany<String>>,
    from: Option<OneOrMany<WildcardPattern>>,
    networks: Option<OneOrMany<String>>,
    limits: Option<OneOrMany<Limit>>,
    highest_lane: Option<ParsedValue<Lane>>,
    may_send_as: Option<OneOrMany<WildcardPattern>>,
}

/// The reason that a `[[sender]]` table is invalid.
#[derive(Debug, thiserror::Error)]
enum SenderConfigError {
    #[error(transparent)]
    InvalidName(#[from] InvalidNameError),
    #[error("two senders are named {0:?}; give each its own `name`")]
    DuplicateName(String),
    #[error("a sender's `limits` count messages, recipients or bytes, and not batches")]
    BatchLimit,
    #[error(transparent)]
    InvalidNetwork(#[from] CidrError),
}

pub fn validate_senders(
    raw_senders: Vec<Spanned<RawSender>>,
    source: &ConfigSource,
) -> Result<SenderTable, ConfigError> {
    let mut senders = SenderTable::default();
    let mut seen_names = std::collections::HashSet::new();
    for table in raw_senders {
        let offset = table.span().start;
        let build_error = |error| ConfigError::new(source.format_origin(offset), error);
        let sender = table.into_inner().validate_config().map_err(build_error)?;
        if !seen_names.insert(sender.id.clone()) {
            return Err(build_error(SenderConfigError::DuplicateName(
                sender.id.0.to_string(),
            )));
        }
        senders.push(sender);
    }
    Ok(senders)
}

impl RawSender {
    fn validate_config(self) -> Result<SenderConfig, SenderConfigError> {
        let name = parse_name(self.name.trim(), "marketing")?;
        let limits = self.limits.map_or_default(|list| list.0);
        if limits.iter().any(|limit| limit.unit == LimitUnit::Batches) {
            return Err(SenderConfigError::BatchLimit);
        }
        Ok(SenderConfig {
            id: SenderId(name.into()),
            logins: self
                .logins
                .map(|list| list.0.iter().map(|login| login.trim().into()).collect()),
            from: self.from.map(|list| list.0),
            networks: self
                .networks
                .map(|list| {
                    list.0
                        .iter()
                        .map(|text| parse_network(text, "10.2.0.0/16"))
                        .collect()
                })
                .transpose()?,
            limits,
            highest_lane: self.highest_lane.map_or(Lane::High, |lane| lane.0),
            may_send_as: self.may_send_as.map(|list| list.0),
        })
    }
}
