//! Encodes the request body of a submission. All functions here may block.

use std::io::{BufWriter, Write};
use std::path::Path;

use scheduler::rate_limit::Channel;
use scheduler::{RefusalClass, SmtpStage, SubmissionPart, SubmissionResult};
use spool::ContentReader;

use super::api::{ApiMessage, BatchCapabilities, EncodeError, ProviderApi};
use super::body::RequestBody;
use super::fields::ConversionError;
use crate::config::upstream::ProviderOptions;
use crate::mime::convert_address_to_ascii;
use crate::transport::memory_fallback::fall_back_to_memory;
use crate::transport::outgoing::{self, EncodingSettings, OutgoingMessage};
use crate::transport::refusal::build_specific_refusal;

/// A single request body above this size spills to a file, because many may be in flight.
const MAX_SINGLE_MEMORY_SIZE: usize = 256 << 10;

pub struct RequestEncoder<'a> {
    pub api: &'a dyn ProviderApi,
    pub settings: &'a EncodingSettings,
    /// The options that `settings` has for the submission's upstream.
    pub provider_options: ProviderOptions,
    pub spool_directory: &'a Path,
}

impl RequestEncoder<'_> {
    /// Encodes the body of a request for one message. An `Err` is the final result of the
    /// submission.
    pub fn encode_single(
        &self,
        part: &SubmissionPart,
        content: ContentReader,
    ) -> Result<RequestBody, SubmissionResult> {
        let encode = |max_memory_size| {
            let mut body = RequestBody::new(max_memory_size, self.spool_directory);
            self.encode_part(part, content.clone(), Channel::Single, &mut body)
                .map(|()| body)
        };
        let file_result = match encode(MAX_SINGLE_MEMORY_SIZE) {
            Err(EncodeError::Io(error)) => Err(error),
            encoded => Ok(encoded),
        };
        let encoded = fall_back_to_memory(file_result, "the request body", || encode(usize::MAX));
        encoded.map_err(|error| to_submission_result(part, error))
    }

    /// Encodes the body of a batch request in memory, because an upstream has only one batch in
    /// flight. An `Err` is the final result of the submission.
    pub fn encode_batch(
        &self,
        parts: &[SubmissionPart],
        contents: Vec<ContentReader>,
        capabilities: BatchCapabilities,
    ) -> Result<RequestBody, SubmissionResult> {
        let mut body = RequestBody::new(usize::MAX, self.spool_directory);
        let mut unbatchable_ids = Vec::new();
        for (index, (part, content)) in parts.iter().zip(contents).enumerate() {
            let prefix = if index == 0 {
                capabilities.delimiters.0
            } else {
                ","
            };
            let suffix = if index + 1 == parts.len() {
                capabilities.delimiters.1
            } else {
                ""
            };
            let write_item = || -> Result<(), EncodeError> {
                body.write_all(prefix.as_bytes())?;
                self.encode_part(part, content, Channel::Batch, &mut body)?;
                Ok(body.write_all(suffix.as_bytes())?)
            };
            match write_item() {
                Ok(()) => {}
                Err(EncodeError::Conversion(_)) => unbatchable_ids.push(part.message.id),
                Err(error) => return Err(to_submission_result(part, error)),
            }
            if body.size() > capabilities.max_bytes {
                break;
            }
        }
        if !unbatchable_ids.is_empty() {
            Err(SubmissionResult::Unbatchable(unbatchable_ids))
        } else if body.size() > capabilities.max_bytes {
            Err(build_refused_result(
                RefusalClass::Split,
                "the JSON-encoded batch exceeds the provider's request size limit".into(),
            ))
        } else {
            Ok(body)
        }
    }

    fn encode_part(
        &self,
        part: &SubmissionPart,
        content: ContentReader,
        channel: Channel,
        body: &mut RequestBody,
    ) -> Result<(), EncodeError> {
        let SubmissionPart {
            message,
            recipients,
        } = part;
        // The APIs require ASCII domains. An address with no ASCII form is passed unchanged for the
        // provider to validate.
        let to_ascii = |address: &str| {
            convert_address_to_ascii(address)
                .unwrap_or(address.into())
                .into_owned()
        };
        let api_message = ApiMessage {
            sender: to_ascii(&outgoing::resolve_envelope_sender(
                message,
                &self.settings.addressing,
            )),
            recipients: message.iter_addresses(recipients).map(to_ascii).collect(),
            idempotency_key: outgoing::compute_idempotency_key(message, recipients),
            content: OutgoingMessage::from_stored(message, recipients, content, self.settings)?,
            provider_options: self.provider_options,
            is_local_dsn: message.is_local_dsn(),
        };
        let mut writer = BufWriter::new(body);
        self.api.encode_message(api_message, channel, &mut writer)?;
        Ok(writer.flush()?)
    }
}

fn to_submission_result(part: &SubmissionPart, error: EncodeError) -> SubmissionResult {
    let id = part.message.id;
    match error {
        EncodeError::Conversion(error @ ConversionError::OnlyBcc) => {
            build_refused_result(RefusalClass::Split, error.to_string())
        }
        EncodeError::Conversion(error) => SubmissionResult::Unsupported(format!(
            "5.6.0 The provider's API cannot carry this message, since {error}. \
                 To send it by SMTP, set `transport = \"both\"` and retry it"
        )),
        EncodeError::Spool(error) => outgoing::classify_read_error(id, error),
        EncodeError::Io(error) => {
            SubmissionResult::Unreadable(id, format!("cannot write the request body: {error}"))
        }
    }
}

fn build_refused_result(class: RefusalClass, text: String) -> SubmissionResult {
    SubmissionResult::Refused(build_specific_refusal(SmtpStage::End, class, text))
}
