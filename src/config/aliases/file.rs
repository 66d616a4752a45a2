//! Parses a file in the `/etc/aliases` format, as described in aliases(5).

use std::collections::BTreeMap;

use crate::config::source::{ConfigError, ReferencedFile};
use crate::mime::is_address;

pub const DISCARD_TARGET: &str = "/dev/null";
const TARGET_HINT: &str = "use an address or /dev/null";

/// An alias before expansion, with the file and line (`origin`) that define it.
pub struct AliasDefinition {
    /// Full addresses, local names or [`DISCARD_TARGET`].
    pub targets: Vec<String>,
    pub origin: String,
}

/// The reason that an entry of an aliases file is invalid.
#[derive(Debug, thiserror::Error)]
enum AliasEntryError {
    #[error("expected a local name, a colon and addresses, such as `root: ops@example.net`")]
    Syntax,
    #[error("this target pipes mail to a program, which the relay does not support; {TARGET_HINT}")]
    PipeTarget,
    #[error(
        "this target appends mail to the file {0:?}, which the relay does not support; {TARGET_HINT}"
    )]
    FileTarget(String),
    #[error("the relay does not read `:include:` files; list the addresses here")]
    IncludeTarget,
    #[error("{0:?} is neither an address nor a local name")]
    InvalidTarget(String),
}

/// Reads the aliases in `file`, keyed by lowercase name.
pub fn read_aliases_file(
    file: &ReferencedFile,
) -> Result<BTreeMap<String, AliasDefinition>, ConfigError> {
    let mut aliases = BTreeMap::<_, AliasDefinition>::new();
    for (line_index, entry) in split_entries(&file.read_text()?) {
        let origin = file.format_line_origin(line_index);
        let (name, targets) =
            parse_entry(&entry).map_err(|error| ConfigError::new(&origin, error))?;
        if let Some(conflicting) = aliases
            .get(&name)
            .filter(|existing| existing.targets != targets)
        {
            // Conflicting duplicates are ambiguous: Postfix uses the first, and Sendmail the last.
            return Err(ConfigError::new(
                &origin,
                format!(
                    "{name:?} also has an alias at {}; remove one",
                    conflicting.origin
                ),
            ));
        }
        aliases.insert(name, AliasDefinition { targets, origin });
    }
    Ok(aliases)
}

/// Strips comments from `text` and joins continuation lines. Returns each entry with the zero-based
/// index of its first line.
fn split_entries(text: &str) -> Vec<(usize, String)> {
    let mut entries: Vec<(usize, String)> = Vec::new();
    for (line_index, line) in text.lines().enumerate() {
        let comment_start = line
            .match_indices('#')
            .find(|(index, _)| *index == 0 || line[..*index].ends_with(char::is_whitespace));
        let line = comment_start
            .map_or(line, |(index, _)| &line[..index])
            .trim_end();
        // An indented line continues the previous entry, unless it starts with a local name and a
        // colon.
        let is_continuation = line.starts_with(char::is_whitespace)
            && !line
                .split_once(':')
                .is_some_and(|(name, _)| is_local_name(name.trim()));
        match entries.last_mut() {
            _ if line.is_empty() => {}
            Some((_, entry)) if is_continuation => *entry += line,
            _ => entries.push((line_index, line.into())),
        }
    }
    entries
}

fn parse_entry(entry: &str) -> Result<(String, Vec<String>), AliasEntryError> {
    let (name, targets) = entry.split_once(':').ok_or(AliasEntryError::Syntax)?;
    let name = name.trim().trim_matches('"');
    let targets = targets.split(|c: char| c == ',' || c.is_whitespace());
    let targets = targets
        .filter(|target| !target.is_empty())
        .map(parse_target);
    let targets = targets.collect::<Result<Vec<_>, _>>()?;
    if !is_local_name(name) || targets.is_empty() {
        return Err(AliasEntryError::Syntax);
    }
    Ok((name.to_lowercase(), targets))
}

fn parse_target(raw_target: &str) -> Result<String, AliasEntryError> {
    // A leading backslash denotes the user's local mailbox.
    let target = raw_target
        .trim_matches(['"', '<', '>'])
        .trim_start_matches('\\');
    if target == DISCARD_TARGET {
        Ok(target.into())
    } else if target.starts_with('|') {
        Err(AliasEntryError::PipeTarget)
    } else if target.starts_with('/') {
        Err(AliasEntryError::FileTarget(target.into()))
    } else if target.to_lowercase().starts_with(":include:") {
        Err(AliasEntryError::IncludeTarget)
    } else if is_address(target) || is_local_name(target) {
        Ok(target.into())
    } else {
        Err(AliasEntryError::InvalidTarget(raw_target.into()))
    }
}

fn is_local_name(text: &str) -> bool {
    !text.contains(['@', char::REPLACEMENT_CHARACTER]) && is_address(&format!("{text}@localhost"))
}
