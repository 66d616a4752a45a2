//! The mock HTTP API of every supported provider. Extends and re-exports [`mock_provider::api`].

mod raw_mime;

pub use mock_provider::api::*;

/// The provider whose HTTP API is emulated.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MockApiKind {
    Bird,
    Resend,
    Graph,
    Ses,
    Mailgun,
}

impl From<MockApiKind> for MockApiDefinition {
    fn from(kind: MockApiKind) -> MockApiDefinition {
        match kind {
            MockApiKind::Bird => BIRD_API,
            MockApiKind::Resend => RESEND_API,
            MockApiKind::Graph => raw_mime::GRAPH_API,
            MockApiKind::Ses => raw_mime::SES_API,
            MockApiKind::Mailgun => raw_mime::MAILGUN_API,
        }
    }
}
