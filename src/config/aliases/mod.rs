//! Loads the `[aliases]` table and `aliases_file`, and expands every alias recursively.

mod file;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;

use toml::Spanned;

use super::source::{ConfigError, ConfigSource};
use super::values::OneOrMany;
use crate::mime::{AddressingConfig, is_address};
use file::{AliasDefinition, DISCARD_TARGET};

const MAX_CHAIN_LENGTH: usize = 32;

/// The expanded aliases. An empty address list in `resolved` discards the mail.
pub struct ResolvedAliases {
    pub resolved: BTreeMap<String, Vec<String>>,
    /// Warnings about local targets that have no alias. The relay has no local mailboxes.
    pub warnings: Vec<ConfigError>,
}

/// Merges and expands the aliases. An entry in `table` overrides one in `file`. `addressing`
/// determines which addresses are local.
pub fn load_aliases(
    table: BTreeMap<String, Spanned<OneOrMany<String>>>,
    file: Option<Spanned<PathBuf>>,
    addressing: &AddressingConfig,
    source: &ConfigSource,
) -> Result<ResolvedAliases, ConfigError> {
    let mut definitions = match file {
        Some(path) => file::read_aliases_file(&source.resolve_file(path))?,
        None => BTreeMap::new(),
    };
    let normalize_name = |name: &str| name.trim().to_lowercase();
    let names: HashSet<_> = table
        .keys()
        .chain(definitions.keys())
        .map(|name| normalize_name(name))
        .collect();
    for (name, list) in table {
        let targets: Vec<String> = list
            .get_ref()
            .0
            .iter()
            .map(|target| target.trim().into())
            .collect();
        let is_valid_target = |target: &String| {
            is_address(target)
                || target == DISCARD_TARGET
                || names.contains(&normalize_name(target))
        };
        if name.contains('@') || targets.is_empty() || !targets.iter().all(is_valid_target) {
            let hint = "an alias must map a local name to full addresses, such as root = [\"ops@example.net\"]";
            return Err(source.build_error(&list, hint));
        }
        let origin = source.format_origin(list.span().start);
        definitions.insert(normalize_name(&name), AliasDefinition { targets, origin });
    }
    expand_aliases(&definitions, addressing)
}

fn expand_aliases(
    definitions: &BTreeMap<String, AliasDefinition>,
    addressing: &AddressingConfig,
) -> Result<ResolvedAliases, ConfigError> {
    let mut resolved = BTreeMap::new();
    let mut unresolved_targets = BTreeMap::new();
    for (name, alias) in definitions {
        let mut expander = AliasExpander {
            definitions,
            addressing,
            chain: vec![name],
            visited: HashSet::from([name.as_str()]),
            addresses: Vec::new(),
            has_discard_target: false,
            has_unresolved_target: false,
            unresolved_targets: &mut unresolved_targets,
        };
        expander.expand_alias(alias)?;
        // An alias that yields no address is omitted, unless it discards mail and has no unresolved
        // target.
        if !expander.addresses.is_empty()
            || expander.has_discard_target && !expander.has_unresolved_target
        {
            resolved.insert(name.clone(), expander.addresses);
        }
    }
    let build_warning = |(name, origin): (&str, &str)| ConfigError {
        origin: origin.into(),
        message: format!(
            "{name:?} gets no mail, as this relay has no local mailboxes; give it an alias to a full address"
        ),
    };
    Ok(ResolvedAliases {
        resolved,
        warnings: unresolved_targets.into_iter().map(build_warning).collect(),
    })
}

/// Collects the addresses that one alias expands to, depth first.
struct AliasExpander<'a, 'b> {
    definitions: &'a BTreeMap<String, AliasDefinition>,
    addressing: &'a AddressingConfig,
    /// The stack of alias names being expanded.
    chain: Vec<&'a str>,
    /// Alias names and addresses already visited, so that each is processed once.
    visited: HashSet<&'a str>,
    addresses: Vec<String>,
    has_discard_target: bool,
    has_unresolved_target: bool,
    /// Maps each unresolved local name to the origin of its first reference.
    unresolved_targets: &'b mut BTreeMap<&'a str, &'a str>,
}

impl<'a> AliasExpander<'a, '_> {
    fn expand_alias(&mut self, alias: &'a AliasDefinition) -> Result<(), ConfigError> {
        if self.chain.len() > MAX_CHAIN_LENGTH {
            return Err(ConfigError {
                origin: alias.origin.clone(),
                message: format!(
                    "aliases are nested more than {MAX_CHAIN_LENGTH} levels deep; shorten the chain"
                ),
            });
        }
        for target in &alias.targets {
            if target == DISCARD_TARGET {
                self.has_discard_target = true;
            } else if self.addressing.is_local(target) {
                self.expand_local_target(target, alias)?;
            } else if self.visited.insert(target) {
                self.addresses.push(target.clone());
            }
        }
        Ok(())
    }

    fn expand_local_target(
        &mut self,
        target: &'a str,
        parent: &'a AliasDefinition,
    ) -> Result<(), ConfigError> {
        // A self-reference, as in `root: root, ops@example.net`, denotes a local mailbox.
        let next_alias = AddressingConfig::list_alias_keys(target)
            .find_map(|key| self.definitions.get_key_value(&key))
            .filter(|(name, _)| !self.chain.contains(&name.as_str()));
        match next_alias {
            None => {
                self.has_unresolved_target = true;
                self.unresolved_targets
                    .entry(target)
                    .or_insert(&parent.origin);
            }
            Some((name, alias)) if self.visited.insert(name) => {
                self.chain.push(name);
                self.expand_alias(alias)?;
                self.chain.pop();
            }
            Some(_) => {}
        }
        Ok(())
    }
}
