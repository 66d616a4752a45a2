//! The message read from standard input, its envelope, and the `~/dead.letter` fallback.

use std::collections::HashSet;
use std::env;
use std::fs::File;
use std::io::{self, BufRead, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use anyhow::Result;
use jiff::Timestamp;

use super::options::SendmailArgs;
use crate::cli::exit::CliExitCode;
use crate::config::SystemUser;
use crate::mime::{MAX_RECIPIENTS, MessageHeader, format_mailbox, is_address, is_envelope_address};
use crate::pickup::DropEnvelope;

/// Slightly above the maximum `max_message_size`, so that a message truncated at this size is
/// always refused.
const MAX_INPUT_BYTES: u64 = 1 << 30;

#[derive(Default)]
pub struct SendmailMessage {
    pub envelope: DropEnvelope,
    /// Every line ends in CRLF.
    pub content: Vec<u8>,
}

impl SendmailMessage {
    /// Reads `input` and normalizes line endings to CRLF. If `should_end_at_dot` is true, a line
    /// with only a dot ends the message.
    pub fn from_reader(
        input: impl BufRead,
        should_end_at_dot: bool,
    ) -> io::Result<SendmailMessage> {
        let mut content = Vec::new();
        for line in input.take(MAX_INPUT_BYTES).split(b'\n') {
            let mut line = line?;
            // Scripts that convert LF to CRLF unconditionally produce CR CR LF, which would end the
            // header section.
            while line.pop_if(|byte| *byte == b'\r').is_some() {}
            if should_end_at_dot && line == b"." {
                break;
            }
            for segment in line.split(|&byte| byte == b'\r') {
                content.extend_from_slice(segment);
                content.extend_from_slice(b"\r\n");
            }
        }
        Ok(SendmailMessage {
            content,
            ..SendmailMessage::default()
        })
    }

    /// Sets the envelope from `options` and the header. With `-F`, adds a `From` field if there is
    /// none.
    pub fn populate_envelope(&mut self, options: &SendmailArgs) -> Result<()> {
        let envelope = &mut self.envelope;
        let header_section = MessageHeader::parse_client_header(&self.content)
            .map_err(|error| CliExitCode::DataError.with_message(error))?;
        envelope.declines_dsn = options.should_suppress_dsn();
        envelope.sender = match options.sender.as_deref().map(str::trim) {
            // Prefer the `From` address, because providers refuse a sender such as www-data@host.
            None => header_section
                .get_from_address()
                .filter(|from| is_address(from) && is_envelope_address(from))
                .unwrap_or_else(get_user_name),
            Some("" | "<>") => String::new(),
            Some(sender) => parse_addresses(sender)?.swap_remove(0),
        };
        for argument in &options.recipients {
            envelope.recipients.extend(parse_addresses(argument)?);
        }
        if options.reads_recipients {
            if header_section.has_misplaced_recipients() {
                return Err(CliExitCode::DataError.with_message(
                    "a line that is not a header field precedes To or Cc; remove it, or indent it",
                ));
            }
            envelope
                .recipients
                .extend(validate_addresses(header_section.list_recipients())?);
        }
        let mut seen_addresses = HashSet::new();
        envelope
            .recipients
            .retain(|address| seen_addresses.insert(address.clone()));
        match envelope.recipients.len() {
            0 => {
                return Err(CliExitCode::DataError
                    .with_message("the message has no address in To, Cc or Bcc"));
            }
            1..=MAX_RECIPIENTS => {}
            _ => {
                return Err(CliExitCode::DataError.with_message(format!(
                    "a message can have at most {MAX_RECIPIENTS} recipients"
                )));
            }
        }
        if let Some(name) = &options.full_name
            && !header_section.has_field("From")
            && !envelope.sender.is_empty()
        {
            let new_header =
                header_section.replace_field("From", &format_mailbox(name, &envelope.sender));
            self.content
                .splice(..header_section.get_consumed_len(), new_header);
        }
        Ok(())
    }

    /// Validates the `X-Pacer-*` headers, so that an error reaches the caller before the message is
    /// written to the drop directory.
    pub fn validate_control_headers(&self) -> Result<()> {
        let control_headers = MessageHeader::parse_client_header(&self.content)
            .and_then(|header_section| header_section.parse_control_headers(Timestamp::now()));
        control_headers
            .map(drop)
            .map_err(|error| CliExitCode::DataError.with_message(error))
    }

    /// Appends the message to `~/dead.letter` in mbox format (RFC 4155), and returns that path.
    pub fn append_to_dead_letter(&self) -> io::Result<PathBuf> {
        let path = env::home_dir()
            .ok_or(io::Error::other("there is no home directory"))?
            .join("dead.letter");
        let sender = match self.envelope.sender.as_str() {
            "" => "MAILER-DAEMON",
            sender => sender,
        };
        let date = Timestamp::now().strftime("%a %b %e %T %Y");
        let recipients = self.envelope.recipients.join(", ");
        let mut entry = format!("From {sender} {date}\nX-Envelope-To: {recipients}\n").into_bytes();
        for line in self.content.split_inclusive(|&byte| byte == b'\n') {
            let escape_prefix: &[u8] = if line.starts_with(b"From ") {
                b">"
            } else {
                b""
            };
            entry.extend(
                [
                    escape_prefix,
                    line.strip_suffix(b"\r\n").unwrap_or(line),
                    b"\n",
                ]
                .concat(),
            );
        }
        entry.push(b'\n');
        // A single write, so that the output of two concurrent failures does not interleave.
        let mut file = File::options()
            .append(true)
            .create(true)
            .mode(0o600)
            .open(&path)?;
        file.write_all(&entry)
            .and_then(|()| file.sync_all())
            .map(|()| path)
    }
}

/// Parses `argument` into at least one address. It may be a header-style list: `Ann
/// <a@example.com>, b@example.com`.
pub fn parse_addresses(argument: &str) -> Result<Vec<String>> {
    let mut addresses = Vec::new();
    if !is_envelope_address(argument) && !argument.contains(char::is_control) {
        addresses = MessageHeader::parse_stored_header(format!("To: {argument}\r\n").as_bytes())
            .list_recipients();
    }
    validate_addresses(if addresses.is_empty() {
        vec![argument.into()]
    } else {
        addresses
    })
}

fn validate_addresses(addresses: Vec<String>) -> Result<Vec<String>> {
    match addresses
        .iter()
        .find(|address| !is_envelope_address(address))
    {
        Some(invalid_address) => Err(CliExitCode::DataError
            .with_message(format!("{invalid_address:?} is not a valid address"))),
        None => Ok(addresses),
    }
}

/// Returns the current user's name, or else the uid. For a uid that is not in the user database,
/// `LOGNAME` or `USER` supplies the name.
fn get_user_name() -> String {
    let SystemUser { uid, name, .. } = SystemUser::get_current_user();
    let candidates = [name, env::var("LOGNAME").ok(), env::var("USER").ok()];
    let name = candidates
        .into_iter()
        .flatten()
        .find(|name| is_envelope_address(name));
    name.unwrap_or_else(|| uid.to_string())
}
