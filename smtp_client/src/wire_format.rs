//! The client's side of the SMTP wire format.

use std::io::{self, Write};

use memchr::memmem;

/// Returns the MAIL command, one RCPT command for each of `recipients`, and DATA, without CRLF.
///
/// `mail_parameters` and `rcpt_parameters` are appended verbatim, so each parameter needs a leading
/// space. `SMTPUTF8` is added if any address is not ASCII.
pub fn format_envelope_commands(
    sender: &str,
    mail_parameters: &str,
    recipients: &[String],
    rcpt_parameters: &str,
) -> Vec<String> {
    let is_ascii = sender.is_ascii() && recipients.iter().all(|recipient| recipient.is_ascii());
    let smtputf8_parameter = if is_ascii { "" } else { " SMTPUTF8" };
    let mut commands = vec![format!(
        "MAIL FROM:<{sender}>{mail_parameters}{smtputf8_parameter}"
    )];
    commands.extend(
        recipients
            .iter()
            .map(|recipient| format!("RCPT TO:<{recipient}>{rcpt_parameters}")),
    );
    commands.push("DATA".into());
    commands
}

/// Writes `content` with dot-stuffing (RFC 5321 §4.5.2), followed by the final dot. Adds CRLF to an
/// unterminated last line. `output` should be buffered.
pub fn write_content(output: &mut impl Write, content: &[u8]) -> io::Result<()> {
    if content.starts_with(b".") {
        output.write_all(b".")?;
    }
    let mut written_length = 0;
    for line_feed in memmem::find_iter(content, b"\n.") {
        // The dot ends this slice and starts the next one, so it is written twice.
        output.write_all(&content[written_length..line_feed + 2])?;
        written_length = line_feed + 1;
    }
    output.write_all(&content[written_length..])?;
    if content.last().is_some_and(|&last_byte| last_byte != b'\n') {
        output.write_all(b"\r\n")?;
    }
    output.write_all(b".\r\n")
}

/// Returns whether `line` ends its reply, which means that no hyphen follows its code.
pub fn is_last_reply_line(line: &str) -> bool {
    line.as_bytes().get(3) != Some(&b'-')
}
