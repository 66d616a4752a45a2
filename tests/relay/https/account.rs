//! A mock provider with an HTTP API, and the relay configuration for both transports.

use mail_builder::MessageBuilder;
use serde_json::json;

use super::stub::HttpStub;
use crate::harness::api::{MockApi, MockApiKind, MockApiRequest};
use crate::harness::*;

pub const API_KINDS: [MockApiKind; 5] = [
    MockApiKind::Bird,
    MockApiKind::Resend,
    MockApiKind::Graph,
    MockApiKind::Ses,
    MockApiKind::Mailgun,
];
pub const USERNAME: &str = "app@example.com";
pub const API_KEY: &str = "bk_eu1_only-for-testing";

/// A mock provider's SMTP server, HTTP API and OAuth token server, which share one set of
/// credentials.
pub struct MockAccount {
    pub provider: MockProvider,
    pub api: MockApi,
    kind: MockApiKind,
    token_server: HttpStub,
}

impl MockAccount {
    pub fn new(kind: MockApiKind) -> MockAccount {
        MockAccount::with_quotas(kind, None, None)
    }

    pub fn with_quotas(
        kind: MockApiKind,
        quota: Option<MockQuota>,
        batch_quota: Option<MockQuota>,
    ) -> MockAccount {
        let provider = start_provider_with_config(MockProviderConfig {
            quota,
            tls: MockTlsMode::Starttls,
            credentials: Some((USERNAME, API_KEY)),
            ..MockProviderConfig::default()
        });
        let api = MockApi::start_server(kind, &provider, batch_quota).unwrap();
        let token_server =
            HttpStub::start_server(|_, _| (200, json!({ "access_token": API_KEY }).to_string()));
        MockAccount {
            provider,
            api,
            kind,
            token_server,
        }
    }

    /// Returns a configuration that sends to this account over `transport`. SES is given an access
    /// key, so the relay does not consult the AWS credential chain.
    pub fn build_config(&self, transport: &str) -> ConfigBuilder {
        let retry_table =
            "[retry]\nupstream_first = '100ms'\nupstream_longest = '1s'\nmessage_first = '100ms'";
        let config = ConfigBuilder::new(&self.provider)
            .with_upstream_keys(&self.api.format_upstream_keys(transport))
            .with_upstream_keys("limits = []")
            .with_global_keys(retry_table);
        let config = config
            .with_upstream_keys("password_file = 'key'")
            .with_file("key", API_KEY);
        match self.kind {
            MockApiKind::Ses => config.with_upstream_keys("region = 'eu-west-1'"),
            MockApiKind::Graph => config.remove_upstream_key("password_file").with_file("client", "client-secret").with_upstream_keys(&format!(
                "oauth = {{ token_url = 'http://{}', client_id = 'id', client_secret_file = 'client' }}",
                self.token_server.address
            )),
            _ => config,
        }
    }

    pub fn start_relay(&self, transport: &str) -> TestRelay {
        TestRelay::start_daemon(self.build_config(transport))
    }

    /// Returns the API requests that have a body, which are the ones that submit messages.
    pub fn list_send_requests(&self) -> Vec<MockApiRequest> {
        let mut requests = self.api.get_requests();
        requests.retain(|request| !request.body.is_empty());
        requests
    }

    pub fn list_token_requests(&self) -> Vec<String> {
        self.token_server.list_request_bodies()
    }
}

pub const MULTIPART_RECIPIENTS: [&str; 3] =
    ["a@example.net", "b@example.net", "hidden@example.net"];

/// Builds a message with text, HTML, an inline image and an attachment. Its Cc header also names
/// `list@example.org`, which is not in the envelope.
pub fn build_multipart_message() -> TestMessage {
    let content = MessageBuilder::new()
        .from(("Café", USERNAME))
        .to(("Zoë, \"Z\"", "a@example.net"))
        .cc(vec!["b@example.net", "list@example.org"])
        .reply_to("help@example.com")
        .subject("Grüße {{ name }}")
        .message_id("rich@example.com")
        .text_body("Déjà vu")
        .html_body("<img src=\"cid:logo@example.com\">")
        .inline("image/png", "logo@example.com", &b"\x89PNG"[..])
        .attachment("application/pdf", "résumé.pdf", Vec::from_iter(0..=255));
    TestMessage {
        content: content.write_to_vec().unwrap(),
        ..TestMessage::from_number(0)
    }
    .with_recipients(MULTIPART_RECIPIENTS)
}
