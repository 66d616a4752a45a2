//! Recognizes the line endings that clients send, all of which are stored as CRLF.

use memchr::memchr2;

/// A line ending in unnormalized content.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LineEnding {
    Crlf,
    /// Produced by scripts that convert LF to CRLF twice. As two line endings, it would terminate
    /// the header.
    CrCrLf,
    BareLf,
    BareCr,
}

impl LineEnding {
    pub fn as_bytes(self) -> &'static [u8] {
        match self {
            LineEnding::Crlf => b"\r\n",
            LineEnding::CrCrLf => b"\r\r\n",
            LineEnding::BareLf => b"\n",
            LineEnding::BareCr => b"\r",
        }
    }
}

/// Returns the text of the first line of `bytes`, and its line ending. The line ending is `None` if
/// it depends on further input: at most two CRs follow the text.
#[inline]
pub fn scan_line(bytes: &[u8]) -> (&[u8], Option<LineEnding>) {
    let (text, rest) = bytes.split_at(memchr2(b'\r', b'\n', bytes).unwrap_or(bytes.len()));
    let line_ending = match rest {
        [] | [b'\r'] | [b'\r', b'\r'] => None,
        [b'\r', b'\n', ..] => Some(LineEnding::Crlf),
        [b'\r', b'\r', b'\n', ..] => Some(LineEnding::CrCrLf),
        [b'\n', ..] => Some(LineEnding::BareLf),
        _ => Some(LineEnding::BareCr),
    };
    (text, line_ending)
}

/// Passes the text of each line of the complete `content` to `on_line`. Lookahead is unlimited
/// here, so any run of CRs before an LF or the end of `content` is a single line ending.
pub fn visit_lines(mut content: &[u8], mut on_line: impl FnMut(&[u8])) {
    // The length so far of the current run of bare CRs.
    let mut cr_count = 0;
    while !content.is_empty() {
        let (text, line_ending) = scan_line(content);
        if cr_count == 0 || !text.is_empty() {
            // Text follows the run, so each CR after its first ended an empty line.
            (1..cr_count).for_each(|_| on_line(b""));
            cr_count = 0;
            on_line(text);
        }
        let Some(line_ending) = line_ending else {
            return;
        };
        cr_count = if line_ending == LineEnding::BareCr {
            cr_count + 1
        } else {
            0
        };
        content = &content[text.len() + line_ending.as_bytes().len()..];
    }
}

#[cfg(test)]
mod tests {
    use super::visit_lines;

    #[test]
    fn visit_lines_splits_at_every_line_ending() {
        for (content, expected) in [
            ("", &[][..]),
            ("a\nb\r\nc\rd", &["a", "b", "c", "d"]),
            ("a\r\r\nb\r\r\r\r\n\nc\r\r\r", &["a", "b", "", "c"]),
            ("\r\ra\r\r\rb\r", &["", "", "a", "", "", "b"]),
            ("a\n\r\r\r", &["a", ""]),
        ] {
            let mut lines = Vec::new();
            visit_lines(content.as_bytes(), |line| {
                lines.push(line.escape_ascii().to_string());
            });
            assert_eq!(lines, expected, "{content:?}");
        }
    }
}
