//! Typed, validated configuration. Loading it reads no secrets or certificates, so it needs no
//! privileges. Every error names the file and line, or the environment variable, and the fix.

mod aliases;
mod environment;
pub mod history;
mod hostname;
mod listener;
mod logins;
pub mod metrics;
mod network;
mod postfix_image;
mod recipients;
mod senders;
mod source;
mod storage;
mod system_user;
pub mod upstream;
mod values;
pub mod webhook;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;
use toml::Spanned;

pub use listener::{Endpoint, ListenerConfig};
pub use recipients::RecipientsConfig;
pub use senders::{SenderConfig, SenderTable};
pub use source::{ConfigError, ReferencedFile, SecretFile};
pub use system_user::SystemUser;
pub use upstream::{OAuthConfig, Preset, UpstreamConfig, UpstreamCredentials, is_loopback};
pub use values::{TlsMode, split_limits};

use crate::mime::{AddressingConfig, RewriteConfig};
use scheduler::{Backoff, Lane, RetryConfig};
use source::ConfigSource;
use values::{EnumValue, MessageSize, NonZeroDuration, OneOrMany};

pub const DEFAULT_CONFIG_PATH: &str = "/etc/smtp-pacer/config.toml";
const DEFAULT_SPOOL_PATH: &str = "/var/lib/smtp-pacer";
const DEFAULT_MAX_MESSAGE_SIZE: u64 = 25_000_000;

/// The complete validated configuration of the relay.
#[derive(Debug)]
pub struct Config {
    pub spool: PathBuf,
    pub addressing: AddressingConfig,
    /// The name to send in EHLO. `None` if this host has no fully qualified domain name.
    pub ehlo_name: Option<String>,
    pub listeners: Vec<ListenerConfig>,
    pub upstreams: Vec<UpstreamConfig>,
    pub max_message_size: u64,
    pub max_age: BTreeMap<Lane, Duration>,
    pub retry: RetryConfig,
    pub keep_failed: Option<Duration>,
    pub stop_timeout: Duration,
    pub alerts: AlertConfig,
    pub senders: SenderTable,
    pub recipients: RecipientsConfig,
    pub history: history::HistoryConfig,
    pub webhook: Option<webhook::WebhookConfig>,
    pub metrics: Option<metrics::MetricsConfig>,
    pub shared: Option<RedisConfig>,
    pub log_format: LogFormat,
    alias_warnings: Vec<ConfigError>,
}

/// The subset of the configuration that `sendmail` needs, so that an error in another key does not
/// block mail from cron.
pub struct SubmissionConfig {
    pub spool: PathBuf,
    pub listeners: Vec<ListenerConfig>,
}

#[derive(Debug)]
pub struct AlertConfig {
    pub command: Option<String>,
    /// How long an outage or a refusal must last before it is reported as a problem.
    pub after: Duration,
    pub stuck_after: Duration,
}

/// The `[shared]` table: the Redis server through which relays share a quota.
#[derive(Clone, Debug)]
pub struct RedisConfig {
    /// May contain a password.
    pub url: secrecy::SecretString,
    pub password: Option<SecretFile>,
    pub ca: Option<ReferencedFile>,
    /// Source location of `url`, for error messages.
    pub origin: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
struct RawConfig {
    spool: Option<PathBuf>,
    hostname: Option<Spanned<String>>,
    max_message_size: Option<MessageSize>,
    keep_failed: Option<NonZeroDuration>,
    stop_timeout: Option<NonZeroDuration>,
    alert_command: Option<String>,
    alert_after: Option<NonZeroDuration>,
    stuck_after: Option<NonZeroDuration>,
    log_format: Option<EnumValue<LogFormat>>,
    #[serde(default, deserialize_with = "values::deserialize_tables")]
    listen: Vec<Spanned<listener::RawListener>>,
    #[serde(default, deserialize_with = "values::deserialize_tables")]
    upstream: Vec<Spanned<upstream::RawUpstream>>,
    rewrite: Option<RewriteConfig>,
    #[serde(default)]
    aliases: BTreeMap<String, Spanned<OneOrMany<String>>>,
    aliases_file: Option<Spanned<PathBuf>>,
    #[serde(default)]
    max_age: BTreeMap<Lane, NonZeroDuration>,
    #[serde(default)]
    retry: RawRetry,
    #[serde(default, deserialize_with = "values::deserialize_tables")]
    sender: Vec<Spanned<senders::RawSender>>,
    senders_file: Option<Spanned<PathBuf>>,
    #[serde(default)]
    recipients: recipients::RawRecipients,
    #[serde(default)]
    history: history::RawHistory,
    webhook: Option<webhook::RawWebhook>,
    metrics: Option<metrics::RawMetrics>,
    shared: Option<RawRedis>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
struct RawRetry {
    message_first: Option<NonZeroDuration>,
    message_longest: Option<NonZeroDuration>,
    upstream_first: Option<NonZeroDuration>,
    upstream_longest: Option<NonZeroDuration>,
    give_up_after: Option<NonZeroDuration>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
struct RawRedis {
    url: Spanned<String>,
    password_file: Option<Spanned<PathBuf>>,
    ca_file: Option<Spanned<PathBuf>>,
}

impl Config {
    /// Loads the configuration from `path`. If `path` is `None`, loads it from the environment
    /// variables if they define an upstream, and otherwise from `DEFAULT_CONFIG_PATH`.
    pub fn load_config(path: Option<&Path>) -> Result<Config, ConfigError> {
        Config::from_source(&find_source(path)?)
    }

    /// Parses `text` as the content of the file at `path`.
    pub fn from_toml(text: &str, path: &Path) -> Result<Config, ConfigError> {
        Config::from_source(&ConfigSource::from_text(text.into(), path))
    }

    /// Returns warnings about settings that are valid but probably unintended.
    pub fn collect_warnings(&self) -> Vec<String> {
        let alias_warnings = self.alias_warnings.iter().map(ConfigError::to_string);
        storage::detect_ephemeral_spool(&self.spool)
            .into_iter()
            .chain(alias_warnings)
            .collect()
    }

    fn from_source(source: &ConfigSource) -> Result<Config, ConfigError> {
        let raw: RawConfig = source.parse_toml()?;
        let upstreams = upstream::validate_upstreams(raw.upstream, source)?;
        let duration_or = |duration: Option<NonZeroDuration>, default| {
            duration.map_or(default, |duration| duration.0)
        };
        let host_names = hostname::detect_host_names(raw.hostname, source)?;
        let mut addressing = AddressingConfig {
            hostname: host_names.hostname,
            local_hostnames: host_names.local_hostnames,
            rewrite: raw.rewrite,
            ..AddressingConfig::default()
        };
        let aliases = aliases::load_aliases(raw.aliases, raw.aliases_file, &addressing, source)?;
        addressing.aliases = aliases.resolved;
        Ok(Config {
            spool: resolve_spool_path(raw.spool, source),
            addressing,
            ehlo_name: host_names.ehlo_name,
            alias_warnings: aliases.warnings,
            listeners: listener::validate_listeners(raw.listen, source)?,
            max_message_size: compute_max_message_size(raw.max_message_size, &upstreams),
            upstreams,
            max_age: raw
                .max_age
                .into_iter()
                .map(|(lane, age)| (lane, age.0))
                .collect(),
            retry: raw.retry.merge_with_defaults(RetryConfig::default()),
            keep_failed: raw.keep_failed.map(|duration| duration.0),
            stop_timeout: duration_or(raw.stop_timeout, Duration::from_secs(30)),
            alerts: AlertConfig {
                command: raw.alert_command,
                after: duration_or(raw.alert_after, Duration::from_mins(5)),
                stuck_after: duration_or(raw.stuck_after, Duration::from_hours(2)),
            },
            senders: load_senders(raw.sender, raw.senders_file, source)?,
            recipients: raw.recipients.validate_config(source)?,
            history: raw.history.validate_config(source)?,
            webhook: raw
                .webhook
                .map(|webhook| webhook.validate_config(source))
                .transpose()?,
            metrics: raw
                .metrics
                .map(|metrics| metrics.validate_config(source))
                .transpose()?,
            shared: raw.shared.map(|shared| RedisConfig {
                origin: source.format_origin(shared.url.span().start),
                url: shared.url.into_inner().into(),
                password: shared
                    .password_file
                    .map(|path| SecretFile(source.resolve_file(path))),
                ca: shared.ca_file.map(|path| source.resolve_file(path)),
            }),
            log_format: raw.log_format.map_or_default(|value| value.0),
        })
    }
}

impl RawRetry {
    fn merge_with_defaults(self, default: RetryConfig) -> RetryConfig {
        let build_backoff = |initial_delay: Option<NonZeroDuration>,
                             max_delay: Option<NonZeroDuration>,
                             default: Backoff| {
            let initial_delay = initial_delay.map_or(default.initial_delay, |duration| duration.0);
            Backoff {
                initial_delay,
                max_delay: max_delay
                    .map_or(default.max_delay.max(initial_delay), |duration| duration.0),
            }
        };
        RetryConfig {
            upstream_backoff: build_backoff(
                self.upstream_first,
                self.upstream_longest,
                default.upstream_backoff,
            ),
            message_backoff: build_backoff(
                self.message_first,
                self.message_longest,
                default.message_backoff,
            ),
            give_up_after: self
                .give_up_after
                .map_or(default.give_up_after, |duration| duration.0),
        }
    }
}

impl SubmissionConfig {
    pub fn load_config(path: Option<&Path>) -> Result<SubmissionConfig, ConfigError> {
        #[derive(Deserialize)]
        struct RawSubmissionConfig {
            spool: Option<PathBuf>,
            #[serde(default, deserialize_with = "values::deserialize_tables")]
            listen: Vec<Spanned<listener::RawListener>>,
        }
        let source = find_source(path)?;
        let raw: RawSubmissionConfig = source.parse_partial_toml(&["spool", "listen"])?;
        Ok(SubmissionConfig {
            spool: resolve_spool_path(raw.spool, &source),
            listeners: listener::validate_listeners(raw.listen, &source)?,
        })
    }
}

impl LogFormat {
    /// Returns the configured log format, even if the other settings are invalid or missing.
    pub fn detect_format(path: Option<&Path>) -> LogFormat {
        #[derive(Deserialize)]
        struct RawLogConfig {
            log_format: EnumValue<LogFormat>,
        }
        let raw = find_source(path)
            .and_then(|source| source.parse_partial_toml::<RawLogConfig>(&["log_format"]));
        let format_from_environment = || {
            let value = std::env::var("SMTP_PACER_LOG_FORMAT").ok()?;
            clap::ValueEnum::from_str(value.trim(), true).ok()
        };
        let format = raw.ok().map(|raw| raw.log_format.0);
        format.or_else(format_from_environment).unwrap_or_default()
    }
}

fn find_source(path: Option<&Path>) -> Result<ConfigSource, ConfigError> {
    if let Some(path) = path {
        return ConfigSource::from_file(path);
    }
    let variables = environment::ConfigVariables::from_environment(std::env::vars_os());
    if variables.has_upstream() {
        return variables.to_source();
    }
    let default_path = Path::new(DEFAULT_CONFIG_PATH);
    ConfigSource::from_file(default_path).map_err(|error| {
        let migration_error =
            postfix_image::build_migration_error(|name| std::env::var_os(name).is_some());
        migration_error
            .filter(|_| !default_path.exists())
            .unwrap_or(error)
    })
}

fn resolve_spool_path(raw: Option<PathBuf>, source: &ConfigSource) -> PathBuf {
    source
        .base_directory
        .join(raw.unwrap_or(DEFAULT_SPOOL_PATH.into()))
}

/// Loads the senders from either `raw_senders` or `file`. They cannot be combined, because their
/// order is significant.
fn load_senders(
    raw_senders: Vec<Spanned<senders::RawSender>>,
    file: Option<Spanned<PathBuf>>,
    source: &ConfigSource,
) -> Result<SenderTable, ConfigError> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields, expecting = "a table")]
    struct RawSendersFile {
        #[serde(default, deserialize_with = "values::deserialize_tables")]
        sender: Vec<Spanned<senders::RawSender>>,
    }
    let Some(path) = file else {
        return senders::validate_senders(raw_senders, source);
    };
    let file = source.resolve_file(path);
    if !raw_senders.is_empty() {
        return Err(file.build_error("use `senders_file` or [[sender]] tables, not both"));
    }
    let source = ConfigSource::from_text(file.read_text()?, &file.path);
    senders::validate_senders(source.parse_toml::<RawSendersFile>()?.sender, &source)
}

/// Returns the listeners' message size limit in bytes, capped at the largest size that any of
/// `upstreams` accepts.
fn compute_max_message_size(raw: Option<MessageSize>, upstreams: &[UpstreamConfig]) -> u64 {
    let find_largest = |default_size| {
        upstreams
            .iter()
            .map(|upstream| upstream.max_message_size.unwrap_or(default_size))
            .max()
    };
    match raw {
        Some(MessageSize(size)) => find_largest(size).map_or(size, |largest| largest.min(size)),
        None => find_largest(DEFAULT_MAX_MESSAGE_SIZE).unwrap_or(DEFAULT_MAX_MESSAGE_SIZE),
    }
}

#[cfg(test)]
mod tests;
