//! The `[history]` table.

use std::time::Duration;

use bytesize::ByteSize;
use serde::Deserialize;
use toml::{Spanned, Value};

use super::source::{ConfigError, ConfigSource};
use super::values::NonZeroDuration;
use crate::duration::parse_duration;

/// Retention period and size limit (in bytes) of the history database.
#[derive(Clone, Debug, PartialEq)]
pub struct HistoryConfig {
    /// Zero disables the history.
    pub retention: Duration,
    pub max_size: u64,
}

impl Default for HistoryConfig {
    fn default() -> HistoryConfig {
        HistoryConfig {
            retention: Duration::from_hours(14 * 24),
            max_size: 4_000_000_000,
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct RawHistory {
    keep: Option<Spanned<Value>>,
    max_size: Option<Spanned<Value>>,
}

impl RawHistory {
    pub fn validate_config(self, source: &ConfigSource) -> Result<HistoryConfig, ConfigError> {
        let mut history = HistoryConfig::default();
        if let Some(keep) = self.keep {
            let hint =
                "`keep` must be a duration, such as \"14d\", or \"0s\" to disable the history";
            history.retention =
                parse_retention(keep.get_ref()).ok_or_else(|| source.build_error(&keep, hint))?;
        }
        if let Some(raw) = self.max_size {
            let hint = "`max_size` must be a size of \"1MB\" or more, such as \"4GB\"";
            let size = ByteSize::deserialize(raw.get_ref().clone()).ok();
            let size = size.filter(|size| *size >= ByteSize::mb(1));
            history.max_size = size.ok_or_else(|| source.build_error(&raw, hint))?.0;
        }
        Ok(history)
    }
}

fn parse_retention(value: &Value) -> Option<Duration> {
    match NonZeroDuration::deserialize(value.clone()) {
        Ok(duration) => Some(duration.0),
        Err(_) => parse_duration(value.as_str()?).ok(),
    }
}
