//! The inputs and outputs of a script, the callback that controls a mock provider's replies.

/// The point in an SMTP session at which the provider is about to reply.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MockStage {
    Greeting,
    Hello,
    StartTls,
    /// The credentials have been read.
    Auth,
    Mail,
    Rcpt,
    Data,
    /// The content and its final dot have been read.
    Dot,
    Reset,
    Quit,
    Other,
}

/// The state of one connection, immediately before a reply.
#[derive(Clone, Debug, Default)]
pub struct MockSession {
    /// Zero-based index of this connection, in order of acceptance.
    pub connection_index: usize,
    /// The number of messages accepted on this connection.
    pub accepted_count: usize,
    pub is_tls: bool,
    pub username: Option<String>,
    /// The password or token of the last AUTH command.
    pub secret: String,
    /// The last command line, verbatim.
    pub command: String,
    pub sender: Option<String>,
    /// The recipients accepted so far in this transaction.
    pub recipients: Vec<String>,
    pub content: Vec<u8>,
}

impl MockSession {
    /// Returns the address in `command` if it is MAIL or RCPT, or else an empty string.
    pub fn parse_address(&self) -> &str {
        let address = self
            .command
            .split_once('<')
            .and_then(|(_, suffix)| suffix.rsplit_once('>'));
        address.map_or("", |(address, _)| address)
    }
}

/// How the mock provider handles one stage.
#[derive(Clone, Debug, PartialEq)]
pub enum MockAction {
    Default,
    /// Sends this reply instead of the default. A positive reply has its normal effect, and 421
    /// closes the connection.
    Reply(String),
    Disconnect,
    /// Processes the stage normally, but closes the connection without sending the reply.
    DropReply,
    /// Blocks until [`super::MockProvider::release_connections`], then sends the default reply.
    Hold,
}

impl MockAction {
    pub fn from_reply(text: impl Into<String>) -> MockAction {
        MockAction::Reply(text.into())
    }
}

pub type MockScript = Box<dyn FnMut(MockStage, &MockSession) -> MockAction + Send>;
