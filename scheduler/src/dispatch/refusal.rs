//! A provider's negative reply, as classified by a transport.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantArray};

use RefusalClass::*;

#[derive(Clone, Debug, PartialEq)]
pub struct Refusal {
    pub stage: SmtpStage,
    pub class: RefusalClass,
    /// The delay that the provider requested, in a Retry-After header or in the reply text.
    pub retry_after: Option<Duration>,
    /// The reply clearly concerns one recipient or message (unknown user, mailbox full, too large),
    /// so repeated refusals do not indicate an upstream or account fault.
    pub is_specific: bool,
    /// The reply text, on one line and with secrets removed.
    pub text: String,
}

/// The mail that a refusal concerns, narrowest first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum RefusalScope {
    /// No mail: a retry on another connection should succeed.
    Connection,
    #[default]
    Recipient,
    Message,
    /// All mail of one `From` domain or address.
    Sender,
    Upstream,
}

impl Refusal {
    /// Returns the temporary refusal that stands for a failure with no reply, described by `text`.
    pub(crate) fn from_failure(stage: SmtpStage, text: String) -> Refusal {
        Refusal {
            stage,
            class: Temporary,
            retry_after: None,
            is_specific: false,
            text,
        }
    }

    /// Returns the narrowest scope that the stage and the class allow.
    pub(crate) fn get_initial_scope(&self) -> RefusalScope {
        if self.stage.is_before_mail() || self.class.is_upstream_wide() {
            RefusalScope::Upstream
        } else if self.stage == SmtpStage::Rcpt && self.class != Split {
            RefusalScope::Recipient
        } else {
            RefusalScope::Message
        }
    }

    /// Returns a hash of `reply` without the words that vary between messages, such as ids and
    /// addresses.
    pub(crate) fn compute_fingerprint(reply: &str) -> u64 {
        let is_constant = |word: &&str| !word.contains(|c: char| c.is_numeric() || c == '@');
        crate::queue::compute_hash(
            reply
                .split_whitespace()
                .filter(is_constant)
                .collect::<String>(),
        )
    }

    /// Returns a sort key. Of several refusals in one transaction, the greatest is the strongest
    /// evidence of an upstream fault.
    pub fn compute_severity(&self) -> impl Ord + use<> {
        (
            self.class.is_upstream_wide(),
            !self.is_specific,
            self.retry_after,
        )
    }
}

/// The SMTP command that the provider replied to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SmtpStage {
    /// The greeting, EHLO or STARTTLS.
    Connect,
    Auth,
    Mail,
    Rcpt,
    Data,
    /// The final dot.
    End,
}

/// The category of a refusal, which determines how it is handled.
#[derive(
    Clone,
    Copy,
    Debug,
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
pub enum RefusalClass {
    /// Pause the whole upstream. The message is not the cause.
    Throttle,
    /// Use fewer connections.
    Connections,
    /// Retry immediately on a new connection.
    Reconnect,
    /// Keep all messages until an operator fixes the credentials, billing or suspension.
    Account,
    /// Retry this recipient later.
    Defer,
    /// Send the remaining recipients in another transaction.
    Split,
    /// Fail this recipient or message permanently.
    Reject,
    /// Retry this message later.
    Temporary,
}

impl RefusalClass {
    pub const ALL: [RefusalClass; 8] = *RefusalClass::VARIANTS.as_array().unwrap();

    /// Returns whether any other message would have received the same refusal.
    pub fn is_upstream_wide(self) -> bool {
        matches!(self, Throttle | Connections | Reconnect | Account)
    }

    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

impl SmtpStage {
    /// Returns whether this stage precedes the MAIL command.
    pub fn is_before_mail(self) -> bool {
        matches!(self, SmtpStage::Connect | SmtpStage::Auth)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn refusal_class_names_are_stable() {
        assert_eq!(
            RefusalClass::ALL.map(RefusalClass::as_str),
            [
                "throttle",
                "connections",
                "reconnect",
                "account",
                "defer",
                "split",
                "reject",
                "temporary"
            ]
        );
    }
}
