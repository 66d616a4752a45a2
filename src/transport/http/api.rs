//! The interface between the HTTP transport and a provider's API.

use std::io::{self, Write};
use std::time::Duration;

use reqwest::Method;
use scheduler::rate_limit::{Channel, ReportedQuota};
use scheduler::{Idempotency, RefusalClass};

use super::fields::ConversionError;
use super::response::ApiResponse;
use crate::config::upstream::ProviderOptions;
use crate::transport::outgoing::OutgoingMessage;

pub const JSON_CONTENT_TYPE: &str = "application/json";

/// The provider-specific request encoding and response parsing.
pub trait ProviderApi: Send + Sync {
    fn get_capabilities(&self) -> Capabilities;

    fn get_endpoint(&self, kind: RequestKind<'_>) -> ApiEndpoint;

    /// Writes `api_message` to `writer`, as the complete body of a single request or as one item of
    /// a batch. May block.
    fn encode_message(
        &self,
        api_message: ApiMessage,
        channel: Channel,
        writer: &mut dyn Write,
    ) -> Result<(), EncodeError>;

    /// Returns the provider's ID for each message, or `None` unless `response` explicitly confirms
    /// acceptance.
    fn parse_accepted_ids(&self, response: &ApiResponse) -> Option<Vec<String>>;

    /// Returns whether the `response` to a probe shows that the credentials are valid.
    fn is_probe_success(&self, response: &ApiResponse) -> bool;

    /// Returns the error in `response`, or `None` if it is not in the provider's error format.
    fn parse_error(&self, response: &ApiResponse) -> Option<ApiError>;

    /// Returns the quotas that `response` reports.
    fn parse_quotas(&self, _response: &ApiResponse, _channel: Channel) -> Vec<ReportedQuota> {
        Vec::new()
    }
}

/// The limits and optional features of a provider API.
#[derive(Clone, Copy)]
pub struct Capabilities {
    pub max_recipients: usize,
    pub idempotency: Idempotency,
    pub probe_reports_quota: bool,
    pub batch: Option<BatchCapabilities>,
}

/// The limits and framing of a provider's batch endpoint.
#[derive(Clone, Copy)]
pub struct BatchCapabilities {
    pub max_messages: usize,
    /// Maximum size of the request body.
    pub max_bytes: u64,
    pub idempotency_key_ttl: Duration,
    /// The prefix and suffix around the comma-separated batch items.
    pub delimiters: (&'static str, &'static str),
}

impl Capabilities {
    /// Returns the capabilities of an API that supports neither batches nor idempotency keys.
    pub fn with_max_recipients(max_recipients: usize) -> Capabilities {
        Capabilities {
            max_recipients,
            idempotency: Idempotency::None,
            probe_reports_quota: false,
            batch: None,
        }
    }
}

#[derive(Clone, Copy)]
pub enum RequestKind<'a> {
    Probe,
    Single { idempotency_key: &'a str },
    Batch,
}

/// The HTTP method, path and content type of a request.
pub struct ApiEndpoint {
    pub method: Method,
    /// Path segments to append to `api_url`.
    pub path_segments: Vec<String>,
    pub content_type: Option<String>,
}

impl ApiEndpoint {
    pub fn new_get(path_segments: &[&str]) -> ApiEndpoint {
        ApiEndpoint {
            method: Method::GET,
            path_segments: path_segments.iter().map(ToString::to_string).collect(),
            content_type: None,
        }
    }

    pub fn new_post(path_segments: &[&str], content_type: &str) -> ApiEndpoint {
        ApiEndpoint {
            method: Method::POST,
            content_type: Some(content_type.into()),
            ..ApiEndpoint::new_get(path_segments)
        }
    }
}

/// A message and its envelope for one request.
pub struct ApiMessage {
    /// The envelope sender, which may be empty.
    pub sender: String,
    pub recipients: Vec<String>,
    /// Unpredictable to the sender of the message.
    pub idempotency_key: String,
    pub content: OutgoingMessage,
    pub provider_options: ProviderOptions,
    pub is_local_dsn: bool,
}

impl ApiMessage {
    /// Reads the complete MIME message for conversion to JSON fields.
    ///
    /// JSON fields cannot represent `multipart/report`. A locally generated DSN on
    /// `Channel::Single` has no other delivery path, so its type is changed to `multipart/mixed` (a
    /// text body with attachments).
    pub fn read_mime(&mut self, channel: Channel) -> Result<Vec<u8>, EncodeError> {
        const REPORT_CONTENT_TYPE: &[u8] = b"Content-Type: multipart/report";
        let mut message = Vec::with_capacity(self.content.get_remaining_size() as usize);
        copy_content(&mut self.content, &mut message)?;
        if self.is_local_dsn
            && channel == Channel::Single
            && let Some(offset) = memchr::memmem::find(&message, REPORT_CONTENT_TYPE)
        {
            message.splice(
                offset..offset + REPORT_CONTENT_TYPE.len(),
                *b"Content-Type: multipart/mixed",
            );
        }
        Ok(message)
    }
}

/// Writes the unread bytes of `content` to `writer` in chunks.
pub fn copy_content(
    content: &mut OutgoingMessage,
    writer: &mut dyn Write,
) -> Result<(), EncodeError> {
    loop {
        match content.read_chunk()? {
            chunk if chunk.is_empty() => return Ok(()),
            chunk => writer.write_all(&chunk)?,
        }
    }
}

/// An error in encoding a message into a request body.
#[derive(Debug, thiserror::Error)]
pub enum EncodeError {
    #[error(transparent)]
    Conversion(#[from] ConversionError),
    #[error(transparent)]
    Spool(#[from] spool::SpoolError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl From<serde_json::Error> for EncodeError {
    fn from(error: serde_json::Error) -> EncodeError {
        EncodeError::Io(error.into())
    }
}

/// An error returned by a provider API, with its classification.
pub struct ApiError {
    pub class: ApiErrorClass,
    pub text: String,
    /// The zero-based indexes of the batch items that the error names.
    pub item_indexes: Vec<usize>,
}

impl ApiError {
    /// Creates an error that names no batch item.
    pub fn new(class: ApiErrorClass, text: String) -> ApiError {
        ApiError {
            class,
            text,
            item_indexes: Vec::new(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ApiErrorClass {
    /// The error code determines the class, and the request had no effect.
    Refused(RefusalClass),
    /// The error code has several causes. A known phrase in the text overrides this class.
    Generic(RefusalClass),
    /// The key, token or signature is invalid.
    InvalidCredentials,
    /// The idempotency key has completed a request with a different body.
    KeyConflict,
    /// The error is explicitly attributed to this message.
    InvalidMessage,
    /// The HTTP status code determines the class.
    FromStatus,
}
