//! An entry of an upstream's `rules`, which overrides the classification of a reply.

use scheduler::{RefusalClass, SmtpStage};
use serde::{Deserialize, Deserializer, de};

use crate::reply_text::normalize_reply_text;

/// A configured classification rule, such as `{ contains = "slow down", class = "throttle" }`.
/// Matching ignores case and whitespace. A rule without `stage` applies at every stage.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub struct ReplyRule {
    #[serde(deserialize_with = "deserialize_rule_text")]
    contains: String,
    pub class: RefusalClass,
    stage: Option<SmtpStage>,
}

impl ReplyRule {
    /// Returns whether the rule applies to a reply received at `stage`. `text` is the output of
    /// `normalize_reply_text`.
    pub fn is_match(&self, stage: SmtpStage, text: &str) -> bool {
        self.stage.is_none_or(|rule_stage| rule_stage == stage)
            && remove_spaces(text).contains(&self.contains)
    }
}

fn deserialize_rule_text<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    let normalized_text = remove_spaces(&normalize_reply_text(&String::deserialize(deserializer)?));
    if normalized_text.is_empty() {
        return Err(de::Error::custom(
            "`contains` needs words from the reply, such as \"slow down\"; addresses and URLs do not count",
        ));
    }
    Ok(normalized_text)
}

fn remove_spaces(text: &str) -> String {
    text.replace(' ', "")
}
