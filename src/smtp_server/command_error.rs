//! The negative replies to a client's command.

/// The reason that a command was rejected. Its `Display` is the reply line, without a line ending.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum SmtpCommandError {
    #[error("500 5.5.2 That is not an SMTP command")]
    UnknownCommand,
    #[error("500 5.5.2 The line is too long")]
    LineTooLong,
    #[error("501 5.1.3 The recipient is not a valid address")]
    InvalidRecipient,
    #[error("501 5.1.7 The sender is not a valid address")]
    InvalidSender,
    #[error("501 5.5.2 The response cannot be decoded")]
    UndecodableAuthResponse,
    #[error("501 5.5.4 An argument is missing or malformed")]
    MalformedArgument,
    #[error("501 5.5.4 Syntax: MAIL FROM:<address>")]
    MailSyntax,
    #[error("501 5.5.4 Syntax: RCPT TO:<address>")]
    RcptSyntax,
    #[error("501 5.7.0 The login is cancelled")]
    AuthCancelled,
    #[error("502 5.5.1 That command is not supported")]
    UnsupportedCommand,
    #[error("502 5.5.1 STARTTLS is not offered")]
    StartTlsNotOffered,
    #[error("503 5.5.1 {0}")]
    BadSequence(#[from] CommandSequenceError),
    #[error("504 5.5.4 Use AUTH PLAIN or AUTH LOGIN")]
    UnsupportedMechanism,
    #[error("530 5.7.0 Log in first")]
    AuthRequired,
    #[error("538 5.7.11 Send STARTTLS before logging in")]
    TlsRequired,
    #[error("555 5.5.4 A parameter is not supported")]
    UnsupportedParameter,
}

/// The reason that a valid command is not allowed in the current state of the session.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum CommandSequenceError {
    #[error("Send MAIL first")]
    MailRequired,
    #[error("Send a valid RCPT first")]
    RcptRequired,
    #[error("Already logged in")]
    AlreadyAuthenticated,
    #[error("Log in before MAIL")]
    AuthInTransaction,
    #[error("A mail transaction is in progress; send RSET first")]
    NestedMail,
}
