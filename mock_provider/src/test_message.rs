//! Generated test messages. Each contains a number that identifies it at the provider.

use super::recording::RecordedMessage;

#[derive(Clone, Debug)]
pub struct TestMessage {
    pub sender: String,
    pub recipients: Vec<String>,
    pub content: Vec<u8>,
}

const SENDER: &str = "app@example.com";
const PADDING_LINE: &[u8] =
    b"The quick brown fox jumps over the lazy dog, and then it does so once more.\r\n";

impl TestMessage {
    /// Builds a valid message from `app@example.com` to `user<number>@example.net`.
    pub fn from_number(number: usize) -> TestMessage {
        let recipient = format!("user{number}@example.net");
        let content = format!(
            "From: {SENDER}\r\nTo: {recipient}\r\nSubject: Message {number}\r\n\
             Date: Thu, 1 Jan 2026 00:00:00 +0000\r\nMessage-ID: <{number}@example.com>\r\n\r\nHello.\r\n"
        );
        TestMessage {
            sender: SENDER.into(),
            recipients: vec![recipient],
            content: content.into(),
        }
    }

    /// Sets the envelope sender and the `From` header to `sender`.
    pub fn with_sender(mut self, sender: &str) -> TestMessage {
        let old_header = format!("From: {}\r\n", self.sender);
        if let Some(offset) = memchr::memmem::find(&self.content, old_header.as_bytes()) {
            self.content.splice(
                offset..offset + old_header.len(),
                format!("From: {sender}\r\n").into_bytes(),
            );
        }
        TestMessage {
            sender: sender.into(),
            ..self
        }
    }

    /// Sets the envelope recipients. The headers are unchanged.
    pub fn with_recipients(
        self,
        recipients: impl IntoIterator<Item = impl Into<String>>,
    ) -> TestMessage {
        TestMessage {
            recipients: recipients.into_iter().map(Into::into).collect(),
            ..self
        }
    }

    pub fn with_header(self, header: &str) -> TestMessage {
        TestMessage {
            content: [header.as_bytes(), b"\r\n", &self.content].concat(),
            ..self
        }
    }

    pub fn with_high_priority(self) -> TestMessage {
        self.with_header("X-Pacer-Priority: high")
    }

    /// Appends lines of text until the content is at least `size` bytes long.
    pub fn with_min_size(mut self, size: usize) -> TestMessage {
        let line_count = size
            .saturating_sub(self.content.len())
            .div_ceil(PADDING_LINE.len());
        self.content.reserve(line_count * PADDING_LINE.len());
        (0..line_count).for_each(|_| self.content.extend_from_slice(PADDING_LINE));
        self
    }
}

impl RecordedMessage {
    pub fn to_text(&self) -> String {
        String::from_utf8_lossy(&self.content).into()
    }

    /// Returns the value of the first header called `name`, unfolded but not decoded.
    pub fn get_header(&self, name: &str) -> Option<String> {
        let message = mail_parser::MessageParser::new().parse_headers(&self.content)?;
        let field = message.headers().all(name).next()?;
        Some(
            String::from_utf8_lossy(field.raw_value())
                .replace("\r\n", "")
                .trim()
                .into(),
        )
    }

    /// Returns the number that was passed to [`TestMessage::from_number`], parsed from the subject.
    pub fn parse_number(&self) -> Option<usize> {
        self.get_header("Subject")?
            .strip_prefix("Message ")?
            .parse()
            .ok()
    }
}
