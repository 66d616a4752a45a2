//! Configuration from environment variables, for containers. Each variable is translated to one
//! line of TOML and validated like a file: `SMTP_PACER_UPSTREAM_LIMITS` is `limits` in
//! `[[upstream]]`.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::iter;

use toml::Value;

use super::source::{ConfigError, ConfigSource};
use super::values::split_limits;

const VARIABLE_PREFIX: &str = "SMTP_PACER_";
const UPSTREAM_PREFIX: &str = "SMTP_PACER_UPSTREAM_";
/// The variable name prefix and the TOML header of each table, in file order. A variable belongs to
/// the last table whose prefix matches.
const TOML_TABLES: [(&str, &str); 13] = [
    ("", ""),
    ("upstream_", "[[upstream]]"),
    ("upstream_oauth_", "[upstream.oauth]"),
    ("listen_", "[[listen]]"),
    ("rewrite_", "[rewrite]"),
    ("aliases_", "[aliases]"),
    ("max_age_", "[max_age]"),
    ("retry_", "[retry]"),
    ("recipients_", "[recipients]"),
    ("history_", "[history]"),
    ("webhook_", "[webhook]"),
    ("metrics_", "[metrics]"),
    ("shared_", "[shared]"),
];
/// Keys whose variable holds the content of the file that `<key>_file` would reference.
const FILE_CONTENT_KEYS: [&str; 9] = [
    "password",
    "secret",
    "client_secret",
    "refresh_token",
    "key",
    "certificate",
    "ca",
    "logins",
    "viewers",
];
/// Keys whose value is a list separated by commas or semicolons.
const LIST_KEYS: [&str; 6] = [
    "networks",
    "plaintext_networks",
    "upstream_senders",
    "rewrite_keep",
    "allow",
    "events",
];
/// Keys whose value is inline TOML: numbers, booleans and tables.
const INLINE_TOML_KEYS: [&str; 10] = [
    "track_opens",
    "track_clicks",
    "templating",
    "connections",
    "max_recipients",
    "spill_over",
    "logins",
    "viewers",
    "rules",
    "sender",
];

/// The non-empty `SMTP_PACER_*` configuration variables, by name.
pub struct ConfigVariables(BTreeMap<String, String>);

impl ConfigVariables {
    pub fn from_environment(
        variables: impl Iterator<Item = (OsString, OsString)>,
    ) -> ConfigVariables {
        let decoded = variables.map(|(name, value)| {
            (
                name.to_string_lossy().into_owned(),
                value.to_string_lossy().trim().to_owned(),
            )
        });
        let is_setting = |(name, value): &(String, String)| {
            name.starts_with(VARIABLE_PREFIX)
                && name != "SMTP_PACER_CONFIG"
                && !value.is_empty()
                && !is_kubernetes_service_variable(name, value)
        };
        ConfigVariables(decoded.filter(is_setting).collect())
    }

    pub fn has_upstream(&self) -> bool {
        self.0.keys().any(|name| name.starts_with(UPSTREAM_PREFIX))
    }

    /// Translates the variables to TOML, recording the variable name for each line.
    pub fn to_source(&self) -> Result<ConfigSource, ConfigError> {
        let mut source = ConfigSource::from_text(String::new(), "the environment".as_ref());
        let mut tables = BTreeMap::<usize, Vec<(String, String)>>::new();
        for (name, value) in &self.0 {
            let (table_index, key) = parse_variable_name(name);
            let line = if is_file_content(table_index, &key, value) {
                if self.0.contains_key(&format!("{name}_FILE")) {
                    return Err(ConfigError {
                        origin: name.clone(),
                        message: format!("{name}_FILE is set too; remove one"),
                    });
                }
                source
                    .variable_contents
                    .insert(name.into(), value.as_str().into());
                format!("{key}_file = {}", quote_toml_string(name))
            } else {
                format!(
                    "{} = {}",
                    quote_toml_string(&key),
                    format_toml_value(table_index, &key, value)
                )
            };
            tables
                .entry(table_index)
                .or_default()
                .push((name.clone(), line));
        }
        for (table_index, lines) in tables {
            let (prefix, header) = TOML_TABLES[table_index];
            let header = (
                format!("{VARIABLE_PREFIX}{}*", prefix.to_uppercase()),
                header.into(),
            );
            for (name, line) in iter::once(header).chain(lines) {
                source.line_variables.push(name);
                source.text += &(line + "\n");
            }
        }
        Ok(source)
    }
}

/// Returns whether Kubernetes injected this variable. It describes each Service to every pod in
/// variables prefixed with the Service's name, which can collide with `VARIABLE_PREFIX`.
fn is_kubernetes_service_variable(name: &str, value: &str) -> bool {
    let segments: Vec<_> = name.split('_').collect();
    let is_service_pattern = |pair: &[&str]| match pair {
        ["SERVICE", "HOST" | "PORT"] => true,
        ["PORT", port] => port.parse::<u16>().is_ok(),
        _ => false,
    };
    name.ends_with("_PORT") && value.contains("://") || segments.windows(2).any(is_service_pattern)
}

/// Splits the variable `name` into an index into `TOML_TABLES` and a key in that table.
fn parse_variable_name(name: &str) -> (usize, String) {
    match name[VARIABLE_PREFIX.len()..].to_lowercase() {
        key if key == "senders" => (0, "sender".into()),
        key if key == "aliases_file" => (0, key),
        key => {
            let table_index = TOML_TABLES
                .iter()
                .rposition(|(prefix, _)| key.starts_with(prefix));
            let table_index = table_index.unwrap_or_default();
            (table_index, key[TOML_TABLES[table_index].0.len()..].into())
        }
    }
}

fn is_aliases_table(table_index: usize) -> bool {
    TOML_TABLES[table_index].0 == "aliases_"
}

fn is_file_content(table_index: usize, key: &str, value: &str) -> bool {
    let is_inline_table = INLINE_TOML_KEYS.contains(&key) && value.starts_with('{');
    FILE_CONTENT_KEYS.contains(&key) && !is_inline_table && !is_aliases_table(table_index)
}

fn format_toml_value(table_index: usize, key: &str, text: &str) -> String {
    let qualified_key = format!("{}{key}", TOML_TABLES[table_index].0);
    if key == "limits" {
        format_toml_array(split_limits(text))
    } else if is_aliases_table(table_index)
        || LIST_KEYS.contains(&key)
        || LIST_KEYS.contains(&qualified_key.as_str())
    {
        format_toml_array(
            text.split([',', ';'])
                .map(str::trim)
                .filter(|item| !item.is_empty()),
        )
    } else if INLINE_TOML_KEYS.contains(&key)
        && let Ok(value) = text.parse::<Value>()
    {
        value.to_string()
    } else {
        quote_toml_string(text)
    }
}

fn format_toml_array<'a>(items: impl Iterator<Item = &'a str>) -> String {
    format!(
        "[{}]",
        items.map(quote_toml_string).collect::<Vec<_>>().join(", ")
    )
}

/// Quotes `text` as a JSON string, which is also a single-line TOML string.
fn quote_toml_string(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}
