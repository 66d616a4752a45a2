//! Conditions that need an operator, as reported by `status --check`, alerts, metrics and the
//! console.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Problem {
    pub kind: ProblemKind,
    pub upstream: Option<String>,
    /// The description and the suggested fix, with commands in backticks. May contain an email
    /// address.
    pub text: String,
}

/// The type of a problem. The lowercase variant names are shown to users.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    strum::Display,
    strum::VariantArray,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum ProblemKind {
    Outage,
    Refusal,
    /// The provider has throttled the relay for at least `alert_after`.
    Throttle,
    /// Urgent mail is waiting for a long-window rate limit.
    Quota,
    /// All recent messages have failed.
    Failing,
    Flood,
    Stuck,
    Disk,
    Damage,
    Stopped,
    Reload,
    /// A file in the drop directory could not be imported.
    Drop,
    History,
    Webhook,
    /// The Redis server of `[shared]` has been unusable for at least `alert_after`.
    Redis,
}

impl ProblemKind {
    /// Returns the name that metrics, alerts and the log show.
    pub fn get_name(self) -> String {
        self.to_string()
    }
}

/// The current problems reported by background components, at most one per kind.
#[derive(Default)]
pub struct ProblemRegistry(Mutex<BTreeMap<ProblemKind, String>>);

impl ProblemRegistry {
    /// Sets the `text` of problem `kind`. Returns true if the problem was not already raised.
    pub fn raise_problem(&self, kind: ProblemKind, text: String) -> bool {
        self.lock_problems().insert(kind, text).is_none()
    }

    /// Removes problem `kind`. Returns true if it was raised.
    pub fn clear_problem(&self, kind: ProblemKind) -> bool {
        self.lock_problems().remove(&kind).is_some()
    }

    pub fn list_problems(&self) -> Vec<Problem> {
        let build_problem = |(&kind, text): (&ProblemKind, &String)| Problem {
            kind,
            upstream: None,
            text: text.clone(),
        };
        self.lock_problems().iter().map(build_problem).collect()
    }

    fn lock_problems(&self) -> MutexGuard<'_, BTreeMap<ProblemKind, String>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use strum::VariantArray;

    use super::*;

    #[test]
    fn problem_kind_names_are_stable() {
        let expected = "outage refusal throttle quota failing flood stuck disk damage stopped \
                        reload drop history webhook redis";
        let expected = Vec::from_iter(expected.split(' '));
        let kinds = ProblemKind::VARIANTS;
        assert_eq!(
            Vec::from_iter(kinds.iter().map(|kind| kind.get_name())),
            expected
        );
        assert_eq!(json!(kinds), json!(expected));
    }
}
