//! Splits the MIME parts of a message into a text body, an HTML body and attachments.

use std::borrow::Cow;
use std::sync::LazyLock;

use base64::display::Base64Display;
use base64::prelude::BASE64_STANDARD;
use regex_lite::{Captures, Regex};
use serde::{Serialize, Serializer};

use super::error::ConversionError;
use super::part::{MAX_PARTS, MimePart};
use crate::mime::sanitize_line;

const MAX_DEPTH: usize = 20;
/// Maximum total size of the text parts in bytes. Bounds memory use, because decoding copies each
/// text several times.
const MAX_TEXT_SIZE: usize = 8_000_000;
const MAX_FILENAME_LENGTH: usize = 255;

#[derive(Debug, Default, Serialize)]
pub struct MessageContent<'a> {
    #[serde(flatten)]
    pub body: TextBodies,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub attachments: Vec<Attachment<'a>>,
}

#[derive(Debug, Default, Serialize)]
pub struct TextBodies {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub text: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub html: String,
}

#[derive(Debug, Serialize)]
pub struct Attachment<'a> {
    pub filename: String,
    pub content_type: String,
    /// Set if the HTML body references this attachment.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content_id: Option<String>,
    #[serde(serialize_with = "serialize_base64")]
    pub content: Cow<'a, [u8]>,
}

fn serialize_base64<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&Base64Display::new(bytes, &BASE64_STANDARD))
}

impl<'a> MessageContent<'a> {
    pub fn from_mime(message: &MimePart<'a>) -> Result<MessageContent<'a>, ConversionError> {
        let mut walker = MimeWalker::default();
        let body = walker.visit_part(message, 0)?;
        let mut content = MessageContent {
            body,
            attachments: walker.attachments,
        };
        content.rewrite_content_ids();
        // The APIs reject a message with an empty body.
        if content.body.get_present_formats() == (false, false) {
            content.body.text = " ".into();
        }
        Ok(content)
    }

    /// Renames each referenced Content-ID to `inline-N` and removes the unreferenced ones. Bird
    /// rejects `@` in a Content-ID, and hides an attachment that has one even if it is not
    /// referenced.
    fn rewrite_content_ids(&mut self) {
        static CID_REFERENCE_REGEX: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(r#"(?i)\bcid:([^\s"'<>()]+)"#).expect("a valid pattern"));
        let content_ids: Vec<_> = self
            .attachments
            .iter_mut()
            .map(|attachment| attachment.content_id.take())
            .collect();
        if content_ids.iter().all(Option::is_none) {
            return;
        }
        let rewrite_reference = |reference: &Captures| {
            // RFC 2392 §2: a reference is a URL, so it may be percent-encoded.
            let unescaped = percent_encoding::percent_decode_str(&reference[1]).decode_utf8_lossy();
            match content_ids.iter().position(|id| {
                id.as_deref()
                    .is_some_and(|id| id == &reference[1] || id == unescaped)
            }) {
                Some(index) => format!(
                    "cid:{}",
                    self.attachments[index]
                        .content_id
                        .insert(format!("inline-{}", index + 1))
                ),
                None => reference[0].into(),
            }
        };
        self.body.html = CID_REFERENCE_REGEX
            .replace_all(&self.body.html, rewrite_reference)
            .into_owned();
    }
}

impl TextBodies {
    /// Returns `(has_text, has_html)`.
    fn get_present_formats(&self) -> (bool, bool) {
        (!self.text.is_empty(), !self.html.is_empty())
    }
}

#[derive(Default)]
struct MimeWalker<'a> {
    attachments: Vec<Attachment<'a>>,
    part_count: usize,
    text_len: usize,
}

impl<'a> MimeWalker<'a> {
    /// Returns the body text and HTML in `part`, and adds its other content to `attachments`.
    fn visit_part(
        &mut self,
        part: &MimePart<'a>,
        depth: usize,
    ) -> Result<TextBodies, ConversionError> {
        self.part_count += 1;
        if self.part_count > MAX_PARTS || depth > MAX_DEPTH {
            return Err(ConversionError::Unsupported("too many parts"));
        }
        // The first text part is the body even if it has a filename, which mutt adds.
        let is_inline =
            !part.is_attachment() && (part.get_filename().is_none() || self.text_len == 0);
        match &*part.media_type {
            "multipart/signed" | "multipart/encrypted" => Err(ConversionError::SignedOrEncrypted),
            "application/pkcs7-mime" | "application/x-pkcs7-mime" if depth == 0 => {
                Err(ConversionError::SignedOrEncrypted)
            }
            "multipart/report" => Err(ConversionError::Report),
            "multipart/alternative" => self.visit_alternative(part, depth),
            "multipart/related" => self.visit_related(part, depth),
            other if other.starts_with("multipart/") => self.visit_mixed(part, depth),
            "text/plain" if is_inline => Ok(TextBodies {
                text: self.decode_text(part)?,
                ..TextBodies::default()
            }),
            "text/html" if is_inline => Ok(TextBodies {
                html: self.decode_text(part)?,
                ..TextBodies::default()
            }),
            _ => self.add_attachment(part).map(|()| TextBodies::default()),
        }
    }

    fn decode_text(&mut self, part: &MimePart) -> Result<String, ConversionError> {
        self.text_len += part.entity.body.len();
        if self.text_len > MAX_TEXT_SIZE {
            return Err(ConversionError::Unsupported("over 8 MB of text"));
        }
        part.decode_text()
    }

    /// Visits a `multipart/alternative`. Of two alternatives with the same format, the later one is
    /// preferred (RFC 2046 §5.1.4).
    fn visit_alternative(
        &mut self,
        multipart: &MimePart<'a>,
        depth: usize,
    ) -> Result<TextBodies, ConversionError> {
        let mut body = TextBodies::default();
        for bytes in multipart.split_parts()? {
            let part = MimePart::from_bytes(bytes, "text/plain")?;
            let is_body = matches!(&*part.media_type, "text/plain" | "text/html")
                || part.media_type.starts_with("multipart/");
            if !is_body && !part.is_attachment() {
                return Err(ConversionError::UnsupportedAlternative);
            }
            let TextBodies { text, html } = self.visit_part(&part, depth + 1)?;
            for (preferred, candidate) in [(&mut body.text, text), (&mut body.html, html)] {
                if !candidate.is_empty() {
                    *preferred = candidate;
                }
            }
        }
        Ok(body)
    }

    /// Visits a `multipart/related`. The root part is the body, and the parts that it may reference
    /// become attachments (RFC 2387 §3.2).
    fn visit_related(
        &mut self,
        multipart: &MimePart<'a>,
        depth: usize,
    ) -> Result<TextBodies, ConversionError> {
        let start = multipart
            .get_parameter("start")
            .map(|id| id.trim_matches(['<', '>']));
        let mut body = None;
        for bytes in multipart.split_parts()? {
            let part = MimePart::from_bytes(bytes, "text/plain")?;
            if body.is_none()
                && start.is_none_or(|start| part.get_content_id().as_deref() == Some(start))
            {
                body = Some(self.visit_part(&part, depth + 1)?);
            } else {
                self.add_attachment(&part)?;
            }
        }
        Ok(body.unwrap_or_default())
    }

    /// Visits a `multipart/mixed` or any other multipart subtype. A later text part is appended to
    /// the body if it has the same formats. Otherwise it becomes an attachment, so that it is
    /// visible in both the text and the HTML view.
    fn visit_mixed(
        &mut self,
        multipart: &MimePart<'a>,
        depth: usize,
    ) -> Result<TextBodies, ConversionError> {
        let is_digest = multipart.media_type == "multipart/digest";
        let mut body = TextBodies::default();
        for bytes in multipart.split_parts()? {
            let part = MimePart::from_bytes(
                bytes,
                if is_digest {
                    "message/rfc822"
                } else {
                    "text/plain"
                },
            )?;
            let part_body = self.visit_part(&part, depth + 1)?;
            let should_append = body.get_present_formats() == part_body.get_present_formats()
                || body.get_present_formats() == (false, false);
            for (combined, addition, media_type) in [
                (&mut body.text, part_body.text, "text/plain"),
                (&mut body.html, part_body.html, "text/html"),
            ] {
                if should_append {
                    if !combined.is_empty() && !combined.ends_with('\n') {
                        combined.push_str("\r\n");
                    }
                    combined.push_str(&addition);
                } else if !addition.is_empty() {
                    self.attachments.push(Attachment {
                        filename: self.generate_filename(media_type),
                        content_type: format!("{media_type}; charset=utf-8"),
                        content_id: None,
                        content: addition.into_bytes().into(),
                    });
                }
            }
        }
        Ok(body)
    }

    fn add_attachment(&mut self, part: &MimePart<'a>) -> Result<(), ConversionError> {
        if self.attachments.len() >= MAX_PARTS {
            return Err(ConversionError::Unsupported("too many parts"));
        }
        let mut content_type = sanitize_line(&part.media_type, MAX_FILENAME_LENGTH);
        for name in ["charset", "method", "boundary"] {
            if let Some(value) = part
                .get_parameter(name)
                .filter(|value| !value.contains(['"', '\\']))
            {
                content_type +=
                    &format!("; {name}=\"{}\"", sanitize_line(value, MAX_FILENAME_LENGTH));
            }
        }
        let declared_filename = part
            .get_filename()
            .map(|name| sanitize_line(name, MAX_FILENAME_LENGTH))
            .filter(|name| !name.is_empty());
        self.attachments.push(Attachment {
            filename: declared_filename.unwrap_or_else(|| self.generate_filename(&part.media_type)),
            content_type,
            content_id: part.get_content_id(),
            content: part.decode_bytes()?,
        });
        Ok(())
    }

    /// Returns a filename for an unnamed attachment of `media_type`. The APIs require one.
    fn generate_filename(&self, media_type: &str) -> String {
        let extension = match media_type.split_once('/').unwrap_or_default() {
            ("message", "rfc822" | "global") => "eml",
            ("message", _) | (_, "plain" | "rfc822-headers") => "txt",
            (_, "calendar") => "ics",
            (_, subtype)
                if subtype.len() <= 4
                    && subtype.bytes().all(|byte| byte.is_ascii_alphanumeric()) =>
            {
                subtype
            }
            _ => "bin",
        };
        format!("attachment-{}.{extension}", self.attachments.len() + 1)
    }
}
