//! Message priority.

use std::str::FromStr;

use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantArray};

/// A message's priority. Variants are in dispatch order.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    IntoStaticStr,
    VariantArray,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Lane {
    High,
    #[default]
    Normal,
    Low,
}

impl Lane {
    pub const ALL: [Lane; 3] = *Lane::VARIANTS.as_array().unwrap();

    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

/// The text that could not be parsed as a `Lane`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not one of: {names}", names = Lane::ALL.map(Lane::as_str).join(", "))]
pub struct ParseLaneError(String);

impl FromStr for Lane {
    type Err = ParseLaneError;

    fn from_str(text: &str) -> Result<Lane, ParseLaneError> {
        let lane = Lane::ALL
            .into_iter()
            .find(|lane| text.trim().eq_ignore_ascii_case(lane.as_str()));
        lane.ok_or_else(|| ParseLaneError(text.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lane_names_and_order_are_stable() {
        assert_eq!(Lane::ALL.map(Lane::as_str), ["high", "normal", "low"]);
    }

    #[test]
    fn lane_parser_ignores_case_and_surrounding_whitespace() {
        assert_eq!(" HIGH ".parse(), Ok(Lane::High));
    }

    #[test]
    fn lane_parse_error_lists_names() {
        assert_eq!(
            "urgent".parse::<Lane>().unwrap_err().to_string(),
            r#""urgent" is not one of: high, normal, low"#
        );
    }
}
