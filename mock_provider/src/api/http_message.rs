//! Requests and responses of a mock HTTP API, and the actions that a script can select.

use axum::body::Bytes;
use axum::http::HeaderMap;
use serde_json::Value;

#[derive(Clone, Debug)]
pub struct MockApiRequest {
    pub method: String,
    pub path: String,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl MockApiRequest {
    /// Returns the value of the header `name`, or an empty string if it is absent.
    pub fn get_header(&self, name: &str) -> &str {
        self.headers
            .get(name)
            .and_then(|value| value.to_str().ok())
            .unwrap_or_default()
    }

    /// Parses the body as JSON. Returns `Null` if it is not valid JSON.
    pub fn parse_json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }
}

#[derive(Clone, Debug)]
pub struct MockApiResponse {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub body: String,
}

impl MockApiResponse {
    pub fn new(status: u16, body: impl ToString) -> MockApiResponse {
        MockApiResponse {
            status,
            headers: Vec::new(),
            body: body.to_string(),
        }
    }

    pub fn with_header(mut self, name: &'static str, value: impl ToString) -> MockApiResponse {
        self.headers.push((name, value.to_string()));
        self
    }
}

/// How the mock API handles one request.
#[derive(Clone, Debug)]
pub enum MockApiAction {
    Default,
    /// Returns this response without processing the request.
    Respond(MockApiResponse),
    /// Processes the request, then replaces its response with a 504 gateway timeout.
    DropResponse,
}
