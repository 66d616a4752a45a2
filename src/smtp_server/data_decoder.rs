//! Decodes the content that follows DATA: detects the end-of-data sequence, removes dot-stuffing
//! (RFC 5321 §4.5.2), and normalizes line endings to CRLF. The output is independent of how the
//! input is split into chunks.

use crate::mime::{LineEnding, MAX_LINE_LEN, scan_line};

/// Incremental decoder for the content of one message.
pub struct DataDecoder {
    /// Whether a bare LF is valid in the end-of-data sequence. True only if the client ended its
    /// DATA command with a bare LF. For any other client it would allow SMTP smuggling: content
    /// could end its own message and be parsed as commands.
    accepts_bare_lf_terminator: bool,
    previous_token: PreviousToken,
    line_len: usize,
    /// Whether any line has exceeded [`MAX_LINE_LEN`] bytes.
    pub has_long_line: bool,
}

/// The token that precedes the next input byte.
#[derive(Clone, Copy, PartialEq)]
enum PreviousToken {
    Crlf,
    BareLf,
    /// Includes a bare CR, because no client stuffs a dot that follows one.
    Text,
}

impl DataDecoder {
    pub fn new(accepts_bare_lf_terminator: bool) -> DataDecoder {
        DataDecoder {
            accepts_bare_lf_terminator,
            previous_token: PreviousToken::Crlf,
            line_len: 0,
            has_long_line: false,
        }
    }

    /// Consumes `input`, passes the decoded content to `output`, and returns whether the end of
    /// data was reached. Up to two bytes that require lookahead remain in `input`.
    pub fn decode_chunk(&mut self, input: &mut &[u8], output: &mut impl FnMut(&[u8])) -> bool {
        // The first `verbatim_len` bytes of `input` need no change, and are emitted as one slice.
        let mut verbatim_len = 0;
        let terminator_len = loop {
            if let (PreviousToken::Crlf | PreviousToken::BareLf, [b'.', rest @ ..]) =
                (self.previous_token, &input[verbatim_len..])
            {
                match rest {
                    [] | [b'\r'] => break 0,
                    [b'\r', b'\n', ..]
                        if self.previous_token == PreviousToken::Crlf
                            || self.accepts_bare_lf_terminator =>
                    {
                        break 3;
                    }
                    [b'\n', ..] if self.accepts_bare_lf_terminator => break 2,
                    // A dot alone on its line is not a stuffing dot, so it is kept.
                    [b'\r' | b'\n', ..] => {}
                    _ => emit_and_skip(input, &mut verbatim_len, 1, output),
                }
                self.previous_token = PreviousToken::Text;
            }
            let (text, line_ending) = scan_line(&input[verbatim_len..]);
            let text_len = text.len();
            if text_len > 0 {
                verbatim_len += text_len;
                self.previous_token = PreviousToken::Text;
                self.line_len = self.line_len.saturating_add(text_len);
                self.has_long_line |= self.line_len > MAX_LINE_LEN;
            }
            self.previous_token = match line_ending {
                None => break 0,
                Some(LineEnding::Crlf) => {
                    verbatim_len += 2;
                    PreviousToken::Crlf
                }
                Some(nonstandard_ending) => {
                    emit_and_skip(
                        input,
                        &mut verbatim_len,
                        nonstandard_ending.as_bytes().len(),
                        output,
                    );
                    output(b"\r\n");
                    match nonstandard_ending {
                        LineEnding::BareCr => PreviousToken::Text,
                        LineEnding::BareLf => PreviousToken::BareLf,
                        LineEnding::Crlf | LineEnding::CrCrLf => PreviousToken::Crlf,
                    }
                }
            };
            self.line_len = 0;
        };
        emit_and_skip(input, &mut verbatim_len, terminator_len, output);
        terminator_len > 0
    }
}

/// Passes the first `verbatim_len` bytes of `input` to `output`, discards the next `skip_len`
/// bytes, and resets `verbatim_len` to 0.
fn emit_and_skip(
    input: &mut &[u8],
    verbatim_len: &mut usize,
    skip_len: usize,
    output: &mut impl FnMut(&[u8]),
) {
    output(&input[..*verbatim_len]);
    *input = &input[*verbatim_len + skip_len..];
    *verbatim_len = 0;
}
