//! The senders that a provider can refuse as a whole.

use std::fmt;

use super::model::Message;

/// A `From` domain or one `From` address, in lowercase.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SenderScope(String);

impl SenderScope {
    pub fn from_address(message: &Message) -> SenderScope {
        SenderScope(message.header_summary.from.to_lowercase())
    }

    pub fn from_domain(message: &Message) -> SenderScope {
        let domain = message.header_summary.from.rsplit('@').next();
        SenderScope(domain.map_or_default(str::to_lowercase))
    }

    /// Returns the address of `message` if `reply` names it, and otherwise its domain.
    pub fn from_reply(message: &Message, reply: &str) -> SenderScope {
        let address = SenderScope::from_address(message);
        if reply.to_lowercase().contains(&address.0) {
            address
        } else {
            SenderScope::from_domain(message)
        }
    }

    pub fn contains(&self, message: &Message) -> bool {
        *self == SenderScope::from_domain(message) || *self == SenderScope::from_address(message)
    }

    /// Returns the pattern that selects this sender's mail in a `--from` filter.
    pub fn to_pattern(&self) -> String {
        if self.0.contains('@') {
            self.0.clone()
        } else {
            format!("*@{self}")
        }
    }
}

impl fmt::Display for SenderScope {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}
