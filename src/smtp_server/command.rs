//! Lenient SMTP command parser that accepts the nonconforming syntax of devices and scripts.
//!
//! smtp-proto rejects an empty HELO argument, a missing angle bracket and `<root>`, parses
//! `<postmaster>` as an empty address, and strips the quotes from a local part. This module
//! therefore extracts host names and addresses itself, and passes only the remainder to smtp-proto.

use smtp_proto::{
    AUTH_LOGIN, AUTH_PLAIN, Error, MAIL_BODY_BINARYMIME, MAIL_REQUIRETLS, MAIL_SMTPUTF8,
    RCPT_NOTIFY_DELAY, RCPT_NOTIFY_FAILURE, RCPT_NOTIFY_NEVER, RCPT_NOTIFY_SUCCESS, Request,
};

use super::command_error::SmtpCommandError;
use crate::auth::AuthMechanism;
use crate::mime::{is_envelope_address, strip_source_route};

/// A parsed client command, which borrows its arguments from the command line.
#[derive(Debug, PartialEq)]
pub enum SmtpCommand<'a> {
    Hello {
        name: &'a str,
        is_esmtp: bool,
    },
    Mail {
        /// The unvalidated reverse path.
        sender: &'a str,
        size: u64,
        requests_smtputf8: bool,
    },
    Rcpt {
        recipient: &'a str,
        is_dsn_requested: bool,
    },
    Data,
    Auth {
        mechanism: AuthMechanism,
        response: Option<&'a str>,
    },
    StartTls,
    Rset,
    Noop,
    Vrfy,
    Help,
    Quit,
}

/// Parses one command `line`.
pub fn parse_command(line: &str) -> Result<SmtpCommand<'_>, SmtpCommandError> {
    let (verb, arguments) = split_first_word(line);
    let is_verb = |name: &str| verb.eq_ignore_ascii_case(name);
    if is_verb("EHLO") || is_verb("HELO") {
        Ok(SmtpCommand::Hello {
            name: split_first_word(arguments).0,
            is_esmtp: is_verb("EHLO"),
        })
    } else if is_verb("MAIL") {
        parse_mail_command(arguments)
    } else if is_verb("RCPT") {
        parse_rcpt_command(arguments)
    } else if is_verb("DATA") && arguments.is_empty() {
        Ok(SmtpCommand::Data)
    } else {
        let response = Some(split_first_word(arguments).1).filter(|response| !response.is_empty());
        let build_auth_command = |mechanism| {
            Ok(SmtpCommand::Auth {
                mechanism,
                response,
            })
        };
        match parse_strict_request("", line)? {
            Request::Data => Ok(SmtpCommand::Data),
            Request::Auth {
                mechanism: AUTH_PLAIN,
                ..
            } => build_auth_command(AuthMechanism::Plain),
            Request::Auth {
                mechanism: AUTH_LOGIN,
                ..
            } => build_auth_command(AuthMechanism::Login),
            Request::Auth { .. } => Err(SmtpCommandError::UnsupportedMechanism),
            Request::StartTls => Ok(SmtpCommand::StartTls),
            Request::Rset => Ok(SmtpCommand::Rset),
            Request::Noop { .. } => Ok(SmtpCommand::Noop),
            Request::Vrfy { .. } => Ok(SmtpCommand::Vrfy),
            Request::Help { .. } => Ok(SmtpCommand::Help),
            Request::Quit => Ok(SmtpCommand::Quit),
            _ => Err(SmtpCommandError::UnsupportedCommand),
        }
    }
}

fn parse_mail_command(arguments: &str) -> Result<SmtpCommand<'_>, SmtpCommandError> {
    let (sender, parameters) =
        split_path_argument(arguments, "FROM").ok_or(SmtpCommandError::MailSyntax)?;
    let mut mail_from = smtp_proto::MailFrom::default();
    if !parameters.is_empty()
        && let Request::Mail { from } = parse_strict_request("MAIL FROM:<> ", parameters)?
    {
        mail_from = from;
    }
    // REQUIRETLS, BODY=BINARYMIME, HOLDFOR and HOLDUNTIL are not implemented, so they are rejected
    // and not silently ignored.
    if mail_from.flags & (MAIL_REQUIRETLS | MAIL_BODY_BINARYMIME) != 0
        || mail_from.hold_for.max(mail_from.hold_until) > 0
    {
        return Err(SmtpCommandError::UnsupportedParameter);
    }
    Ok(SmtpCommand::Mail {
        sender,
        size: mail_from.size as u64,
        requests_smtputf8: mail_from.flags & MAIL_SMTPUTF8 != 0,
    })
}

fn parse_rcpt_command(arguments: &str) -> Result<SmtpCommand<'_>, SmtpCommandError> {
    let (recipient, parameters) =
        split_path_argument(arguments, "TO").ok_or(SmtpCommandError::RcptSyntax)?;
    if !is_envelope_address(recipient) {
        return Err(SmtpCommandError::InvalidRecipient);
    }
    let mut is_dsn_requested = true;
    if !parameters.is_empty()
        && let Request::Rcpt { to } = parse_strict_request("RCPT TO:<> ", parameters)?
    {
        // RFC 3461 §4.1: a NOTIFY parameter that omits FAILURE suppresses the failure DSN.
        let other_notify_flags = RCPT_NOTIFY_NEVER | RCPT_NOTIFY_SUCCESS | RCPT_NOTIFY_DELAY;
        is_dsn_requested =
            to.flags & RCPT_NOTIFY_FAILURE != 0 || to.flags & other_notify_flags == 0;
    }
    Ok(SmtpCommand::Rcpt {
        recipient,
        is_dsn_requested,
    })
}

/// Returns whether `line` starts like an HTTP request. This blocks cross-protocol attacks, in which
/// a web page makes a browser post SMTP commands to localhost.
pub fn is_http_request(line: &[u8]) -> bool {
    let prefixes = [
        "GET ", "POST ", "PUT ", "HEAD ", "OPTIONS ", "CONNECT ", "DELETE ", "PATCH ", "Host:",
    ];
    prefixes.iter().any(|prefix| {
        line.get(..prefix.len())
            .is_some_and(|line_prefix| line_prefix.eq_ignore_ascii_case(prefix.as_bytes()))
    })
}

/// Parses `prefix` followed by `rest` with smtp-proto.
fn parse_strict_request(prefix: &str, rest: &str) -> Result<Request<String>, SmtpCommandError> {
    let line = [prefix, rest.trim_ascii(), "\r\n"].concat();
    Request::parse(&mut line.as_bytes().iter())
        .map(Request::into_owned)
        .map_err(|error| match error {
            Error::UnknownCommand => SmtpCommandError::UnknownCommand,
            Error::UnsupportedParameter { .. } => SmtpCommandError::UnsupportedParameter,
            _ => SmtpCommandError::MalformedArgument,
        })
}

/// Splits `keyword:<address> parameters` into the address and the parameters. Tolerates missing
/// angle brackets, extra spaces and a display name.
fn split_path_argument<'a>(text: &'a str, keyword: &str) -> Option<(&'a str, &'a str)> {
    let (_, text) = text
        .split_once(':')
        .filter(|(word, _)| word.trim_ascii().eq_ignore_ascii_case(keyword))?;
    let (address, parameters) = match text.split_once('<') {
        // A bracket that follows an equals sign belongs to a parameter, as in `AUTH=<>`.
        Some((before_bracket, after_bracket)) if !before_bracket.contains('=') => {
            match after_bracket.split_once('>') {
                Some((address, rest)) => (
                    address.rsplit('<').next()?.trim_ascii(),
                    rest.trim_start_matches('>'),
                ),
                None => split_first_word(after_bracket),
            }
        }
        _ => split_first_word(text),
    };
    Some((strip_source_route(address), parameters))
}

fn split_first_word(text: &str) -> (&str, &str) {
    let text = text.trim_ascii();
    text.split_once([' ', '\t'])
        .map_or((text, ""), |(word, rest)| (word, rest.trim_ascii_start()))
}
