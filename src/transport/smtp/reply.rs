//! Parses an SMTP reply into a single line that is safe to log, display and store.

use crate::mime::sanitize_line;

const MAX_TEXT_LENGTH: usize = 1000;

#[derive(Clone, Debug)]
pub struct SmtpReply {
    pub code: u16,
    /// The code followed by the joined lines, as in `452 4.3.1 the text of all its lines`.
    pub text: String,
}

/// One line of a reply (RFC 5321 §4.2.1).
pub enum ReplyLine {
    Continued,
    Last { code: u16 },
}

impl ReplyLine {
    /// Parses `line`, or returns `None` if it is not a complete reply line. The last line may
    /// contain only a code.
    pub fn from_bytes(line: &[u8]) -> Option<ReplyLine> {
        let (digits, rest) = line.split_first_chunk::<3>()?;
        let code = str::from_utf8(digits).ok()?.parse().ok()?;
        match rest {
            _ if !(200..600).contains(&code) || !rest.ends_with(b"\n") => None,
            [b'-', ..] => Some(ReplyLine::Continued),
            [b'0'..=b'9', ..] => None,
            _ => Some(ReplyLine::Last { code }),
        }
    }
}

impl SmtpReply {
    /// Parses the `bytes` of a complete reply. The `smtp-proto` parser is not used, because it
    /// truncates an enhanced code such as 4.7.500.
    pub fn from_wire(code: u16, bytes: &[u8]) -> SmtpReply {
        let raw_text = String::from_utf8_lossy(bytes);
        let mut text = code.to_string();
        let mut enhanced_code = None;
        for line in iter_line_texts(&raw_text) {
            // Each line repeats the enhanced code (RFC 2034 §4). Remove the repeats, which would
            // interrupt the joined text.
            let stripped_line = enhanced_code.and_then(|code| line.strip_prefix(code));
            text.push(' ');
            text.push_str(stripped_line.unwrap_or(line).trim_start());
            enhanced_code =
                enhanced_code.or(line.split(' ').next().filter(|word| is_enhanced_code(word)));
        }
        SmtpReply {
            code,
            text: sanitize_line(&text, MAX_TEXT_LENGTH),
        }
    }

    pub fn is_positive(&self) -> bool {
        (200..300).contains(&self.code)
    }
}

impl From<smtp_proto::Response<String>> for SmtpReply {
    fn from(
        smtp_proto::Response { code, esc, message }: smtp_proto::Response<String>,
    ) -> SmtpReply {
        let text = match esc {
            [0, ..] => format!("{code} {message}"),
            [class, subject, detail] => format!("{code} {class}.{subject}.{detail} {message}"),
        };
        SmtpReply {
            code,
            text: sanitize_line(&text, MAX_TEXT_LENGTH),
        }
    }
}

/// Returns the text of each line of `reply`, without the reply code.
pub fn iter_line_texts(reply: &str) -> impl Iterator<Item = &str> {
    let strip_code = |line| str::get(line, 4..).unwrap_or_default().trim();
    reply.lines().map(strip_code)
}

fn is_enhanced_code(word: &str) -> bool {
    word.split('.').count() == 3 && word.split('.').all(|part| part.parse::<u16>().is_ok())
}
