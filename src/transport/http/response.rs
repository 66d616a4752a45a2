//! A buffered HTTP response from a provider API.

use std::time::Duration;

use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;
use reqwest::StatusCode;
use reqwest::header::HeaderMap;
use serde_json::Value;

/// Upper bound for `Retry-After`. A larger value is assumed to be erroneous and is clamped.
const MAX_RETRY_AFTER: Duration = Duration::from_hours(24);

/// The status, headers and body of a provider's HTTP response.
pub struct ApiResponse {
    pub status: StatusCode,
    pub headers: HeaderMap,
    /// The response body, with secrets redacted.
    pub text: String,
    /// The parsed `text`, or `Null` if it is not valid JSON.
    pub json: Value,
}

impl ApiResponse {
    pub fn new(status: StatusCode, headers: HeaderMap, text: String) -> ApiResponse {
        ApiResponse {
            status,
            headers,
            json: serde_json::from_str(&text).unwrap_or_default(),
            text,
        }
    }

    pub fn get_header(&self, name: &str) -> Option<&str> {
        Some(self.headers.get(name)?.to_str().ok()?.trim())
    }

    /// Returns the string at the JSON `pointer`, such as `/error/code`.
    pub fn get_json_string(&self, pointer: &str) -> Option<&str> {
        self.json.pointer(pointer)?.as_str()
    }

    /// Returns the message IDs of a 2xx response with the body `{"id": …}` or `{"data": [{"id": …},
    /// …]}`. Bird, Resend and Mailgun report acceptance in this format.
    pub fn parse_message_ids(&self) -> Option<Vec<String>> {
        let items = self.json["data"]
            .as_array()
            .map_or(std::slice::from_ref(&self.json), Vec::as_slice);
        let get_id = |item: &Value| Some(item["id"].as_str()?.into());
        self.status
            .is_success()
            .then(|| items.iter().map(get_id).collect())?
    }

    /// Parses the `Retry-After` header, which is a number of seconds or a date (RFC 9110 §10.2.3),
    /// as a delay from `now`.
    pub fn parse_retry_after(&self, now: Timestamp) -> Option<Duration> {
        let text = self.get_header("retry-after")?;
        let delay = match text.parse() {
            Ok(seconds) => Duration::try_from_secs_f64(seconds).ok()?,
            Err(_) => now
                .duration_until(DateTimeParser::new().parse_timestamp(text).ok()?)
                .try_into()
                .ok()?,
        };
        Some(delay.min(MAX_RETRY_AFTER))
    }
}
