//! The server-side SMTP state machine (RFC 5321). It performs no I/O: it consumes bytes and
//! produces replies and events. The output is independent of how the input is split into chunks.

use std::fmt::Display;
use std::io::Write;
use std::mem;
use std::net::IpAddr;
use std::sync::Arc;

use memchr::memchr;
use scheduler::Recipient;

use super::command::{self, SmtpCommand};
use super::command_error::{CommandSequenceError, SmtpCommandError};
use super::data_decoder::DataDecoder;
use super::session_config::SessionConfig;
use crate::auth::{LoginCredentials, SaslState, SaslStep};
use crate::config::TlsMode;
use crate::intake::{Envelope, IntakeError, MessageOrigin, normalize_sender};
use crate::mime::MAX_RECIPIENTS;

/// Maximum length of a command line in bytes, including the line ending. AUTH requires this length
/// (RFC 4954 §4).
const MAX_COMMAND_LEN: usize = 12_288;
/// The connection is closed after this many rejected commands since the last accepted message.
const MAX_COMMAND_ERRORS: usize = 100;
const MAX_FAILED_LOGINS: usize = 3;
const TLS_HANDSHAKE_RECORD_TYPE: u8 = 0x16;

/// The operation that the caller must perform before it calls [`SmtpServerProtocol::process_input`]
/// again.
pub enum ProtocolEvent {
    /// Send the pending replies, then read more input.
    ReadInput,
    /// Store the content, then call [`SmtpServerProtocol::handle_store_result`].
    StoreMessage {
        envelope: Envelope,
        has_long_line: bool,
    },
    /// Verify the credentials, then call [`SmtpServerProtocol::handle_auth_result`].
    VerifyCredentials(LoginCredentials),
    /// Send the pending replies, discard any buffered input, then perform the TLS handshake.
    StartTls,
    /// Send the pending replies, then close the connection.
    Close,
}

#[derive(Default)]
struct ClientState {
    origin: MessageOrigin,
    /// The password hash against which the client authenticated.
    password_hash: Option<String>,
    is_esmtp: bool,
    has_tls: bool,
}

impl ClientState {
    fn new(peer: Option<IpAddr>, has_tls: bool) -> ClientState {
        let origin = MessageOrigin {
            connection_id: Some(fastrand::u64(..)),
            peer,
            ..MessageOrigin::default()
        };
        ClientState {
            origin,
            has_tls,
            ..ClientState::default()
        }
    }

    /// Returns the protocol name for the `Received` field (RFC 3848).
    fn get_protocol_name(&self) -> &'static str {
        match (self.has_tls, self.origin.login.is_some()) {
            (true, true) => "ESMTPSA",
            (true, false) => "ESMTPS",
            (false, true) => "ESMTPA",
            (false, false) if self.is_esmtp => "ESMTP",
            (false, false) => "SMTP",
        }
    }
}

/// The kind of input that the state machine expects next.
enum ProtocolState {
    Command,
    DiscardingLongLine,
    AuthResponse(SaslState),
    Data(DataDecoder),
    Closed,
}

/// The protocol state of one SMTP connection.
pub struct SmtpServerProtocol {
    /// The caller may replace this at any time, for example after a reload.
    pub session_config: Arc<SessionConfig>,
    client: ClientState,
    /// Pending reply bytes. The caller sends and removes them.
    pub replies: Vec<u8>,
    state: ProtocolState,
    transaction: Option<Envelope>,
    error_count: usize,
    failed_login_count: usize,
}

impl SmtpServerProtocol {
    /// Creates the state machine and queues the greeting: 220, or 554 if `peer` is untrusted and
    /// cannot authenticate. `peer` is `None` for a Unix socket.
    pub fn new(session_config: Arc<SessionConfig>, peer: Option<IpAddr>) -> SmtpServerProtocol {
        let mut protocol = SmtpServerProtocol {
            client: ClientState::new(peer, session_config.listener.tls == TlsMode::Implicit),
            session_config: session_config.clone(),
            replies: Vec::new(),
            state: ProtocolState::Command,
            transaction: None,
            error_count: 0,
            failed_login_count: 0,
        };
        let can_authenticate = protocol.has_logins()
            && (protocol.can_accept_password() || protocol.should_offer_starttls());
        if session_config.listener.is_trusted_peer(peer) || can_authenticate {
            protocol.queue_reply(format_args!(
                "220 {} ESMTP smtp-pacer",
                session_config.get_hostname()
            ));
        } else {
            protocol.close_session("554 5.7.1 Your address is not in this listener's networks");
        }
        protocol
    }

    /// Consumes `input` until the caller must act, and returns that event. The caller must pass the
    /// unconsumed bytes again in the next call. Decoded message content is passed to `on_content`.
    pub fn process_input(
        &mut self,
        input: &mut &[u8],
        mut on_content: impl FnMut(&[u8]),
    ) -> ProtocolEvent {
        loop {
            let event = match &mut self.state {
                ProtocolState::Closed => Some(ProtocolEvent::Close),
                ProtocolState::Data(decoder) => {
                    if !decoder.decode_chunk(input, &mut on_content) {
                        return ProtocolEvent::ReadInput;
                    }
                    let has_long_line = decoder.has_long_line;
                    self.state = ProtocolState::Command;
                    self.client.origin.protocol = self.client.get_protocol_name();
                    self.client.origin.lane = self.session_config.listener.lane;
                    let envelope = self.transaction.take().unwrap_or_default();
                    Some(ProtocolEvent::StoreMessage {
                        envelope,
                        has_long_line,
                    })
                }
                _ => self.process_line(input),
            };
            if let Some(event) = event {
                return event;
            }
        }
    }

    pub fn get_origin(&self) -> &MessageOrigin {
        &self.client.origin
    }

    pub fn is_receiving_data(&self) -> bool {
        matches!(self.state, ProtocolState::Data(_))
    }

    /// Completes [`ProtocolEvent::StoreMessage`]. `result` is the queue id or the reason for
    /// rejection.
    pub fn handle_store_result(&mut self, result: Result<impl Display, IntakeError>) {
        match result {
            Ok(id) => {
                self.error_count = 0;
                self.queue_reply(format_args!("250 2.0.0 Ok: queued as {id}"));
            }
            Err(error) => self.queue_reply(format_rejection_reply(&error)),
        }
    }

    /// Completes [`ProtocolEvent::VerifyCredentials`]. `login` is the authenticated username, or
    /// `None` if verification failed.
    pub fn handle_auth_result(&mut self, login: Option<String>) {
        self.client.password_hash = login
            .as_ref()
            .and_then(|name| self.session_config.listener.logins.get(name))
            .cloned();
        self.client.origin.login = login;
        if self.client.origin.login.is_some() {
            return self.queue_reply("235 2.7.0 Logged in");
        }
        self.queue_reply("535 5.7.8 Invalid username or password");
        self.failed_login_count += 1;
        if self.failed_login_count == MAX_FAILED_LOGINS {
            self.close_session("421 4.7.0 Too many failed logins");
        }
    }

    /// Queues `final_reply` and enters the closed state. Does nothing if the session is already
    /// closed.
    pub fn close_session(&mut self, final_reply: &str) {
        if !matches!(
            mem::replace(&mut self.state, ProtocolState::Closed),
            ProtocolState::Closed
        ) {
            self.queue_reply(final_reply);
        }
    }

    /// Processes one command or AUTH response line from `input`. Returns `None` if the caller need
    /// not act.
    fn process_line(&mut self, input: &mut &[u8]) -> Option<ProtocolEvent> {
        if matches!(self.state, ProtocolState::Command)
            && input.first() == Some(&TLS_HANDSHAKE_RECORD_TYPE)
        {
            self.close_session("421 4.5.0 This port does not start with TLS");
            return None;
        }
        let line_len = memchr(b'\n', &input[..input.len().min(MAX_COMMAND_LEN)])
            .map(|newline_index| newline_index + 1);
        let Some(line) = input.split_off(..line_len.unwrap_or(MAX_COMMAND_LEN)) else {
            return Some(ProtocolEvent::ReadInput);
        };
        let result = match mem::replace(&mut self.state, ProtocolState::Command) {
            ProtocolState::Command if command::is_http_request(line) => {
                self.close_session("421 4.7.0 This is a mail server, not a web server");
                Ok(None)
            }
            _ if line_len.is_none() => {
                self.state = ProtocolState::DiscardingLongLine;
                Ok(None)
            }
            ProtocolState::DiscardingLongLine => Err(SmtpCommandError::LineTooLong),
            ProtocolState::AuthResponse(sasl_state) => {
                self.handle_sasl_step(sasl_state.handle_response(line.trim_ascii()))
            }
            _ => command::parse_command(&String::from_utf8_lossy(line))
                .and_then(|command| self.handle_command(command, !line.ends_with(b"\r\n"))),
        };
        result.unwrap_or_else(|error| {
            self.queue_reply(error);
            // 503 replies are not counted, because one rejected MAIL can cause a 503 for each of
            // 1,000 pipelined recipients.
            self.error_count += usize::from(!matches!(error, SmtpCommandError::BadSequence(_)));
            if self.error_count == MAX_COMMAND_ERRORS {
                self.close_session("421 4.7.0 Too many errors");
            }
            None
        })
    }

    /// Executes `command`. Returns `None` if the caller need not act.
    fn handle_command(
        &mut self,
        command: SmtpCommand,
        ends_in_bare_lf: bool,
    ) -> Result<Option<ProtocolEvent>, SmtpCommandError> {
        match command {
            SmtpCommand::Hello { name, is_esmtp } => self.handle_hello(name, is_esmtp),
            SmtpCommand::Mail {
                sender,
                size,
                requests_smtputf8,
            } => self.handle_mail(sender, size, requests_smtputf8)?,
            SmtpCommand::Rcpt {
                recipient,
                is_dsn_requested,
            } => {
                let recipients = &mut self
                    .transaction
                    .as_mut()
                    .ok_or(CommandSequenceError::MailRequired)?
                    .recipients;
                if !recipients
                    .iter()
                    .any(|existing| existing.address == recipient)
                {
                    if recipients.len() == MAX_RECIPIENTS {
                        self.queue_reply(
                            "452 4.5.3 Too many recipients; send the rest in another message",
                        );
                        return Ok(None);
                    }
                    recipients.push(Recipient {
                        is_dsn_requested,
                        ..Recipient::new(recipient.into())
                    });
                }
                self.queue_reply("250 2.1.5 Ok");
            }
            SmtpCommand::Data => {
                if self
                    .transaction
                    .as_ref()
                    .ok_or(CommandSequenceError::MailRequired)?
                    .recipients
                    .is_empty()
                {
                    return Err(CommandSequenceError::RcptRequired.into());
                }
                self.state = ProtocolState::Data(DataDecoder::new(ends_in_bare_lf));
                self.queue_reply("354 Go ahead");
            }
            SmtpCommand::Auth { .. } if self.client.origin.login.is_some() => {
                return Err(CommandSequenceError::AlreadyAuthenticated.into());
            }
            SmtpCommand::Auth { .. } if self.transaction.is_some() => {
                return Err(CommandSequenceError::AuthInTransaction.into());
            }
            SmtpCommand::Auth { .. } if self.has_logins() && !self.can_accept_password() => {
                return Err(SmtpCommandError::TlsRequired);
            }
            SmtpCommand::Auth {
                mechanism,
                response,
            } => {
                return self.handle_sasl_step(SaslState::start_exchange(mechanism, response));
            }
            SmtpCommand::StartTls if !self.should_offer_starttls() => {
                return Err(SmtpCommandError::StartTlsNotOffered);
            }
            SmtpCommand::StartTls => {
                self.queue_reply("220 2.0.0 Go ahead");
                // RFC 3207 §4.2: discard all state that was received before the TLS handshake.
                self.client = ClientState::new(self.client.origin.peer, true);
                self.transaction = None;
                return Ok(Some(ProtocolEvent::StartTls));
            }
            SmtpCommand::Rset => {
                self.transaction = None;
                self.queue_reply("250 2.0.0 Ok");
            }
            SmtpCommand::Noop => self.queue_reply("250 2.0.0 Ok"),
            SmtpCommand::Vrfy => {
                self.queue_reply("252 2.0.0 Cannot verify the address, but will attempt delivery");
            }
            SmtpCommand::Help => self.queue_reply("214 2.0.0 See RFC 5321"),
            SmtpCommand::Quit => self.close_session("221 2.0.0 Bye"),
        }
        Ok(None)
    }

    fn handle_hello(&mut self, name: &str, is_esmtp: bool) {
        self.client.origin.helo = name.into();
        self.client.is_esmtp = is_esmtp;
        self.transaction = None;
        let session_config = self.session_config.clone();
        if !is_esmtp {
            return self.queue_reply(format_args!("250 {}", session_config.get_hostname()));
        }
        self.queue_reply(format_args!(
            "250-{}\r\n250-SIZE {}",
            session_config.get_hostname(),
            session_config.config.max_message_size
        ));
        if self.should_offer_starttls() {
            self.queue_reply("250-STARTTLS");
        }
        if self.can_accept_password() {
            self.queue_reply("250-AUTH PLAIN LOGIN");
        }
        self.queue_reply(
            "250-PIPELINING\r\n250-8BITMIME\r\n250-SMTPUTF8\r\n250 ENHANCEDSTATUSCODES",
        );
    }

    fn handle_mail(
        &mut self,
        sender: &str,
        size: u64,
        requests_smtputf8: bool,
    ) -> Result<(), SmtpCommandError> {
        let SessionConfig {
            listener,
            config,
            is_closed,
            ..
        } = &*self.session_config;
        let sender =
            normalize_sender(sender, &config.addressing).ok_or(SmtpCommandError::InvalidSender)?;
        // A reload may have removed the login or changed its password hash.
        let password_hash = self
            .client
            .origin
            .login
            .as_ref()
            .and_then(|name| listener.logins.get(name));
        let is_authenticated =
            password_hash.is_some() && password_hash == self.client.password_hash.as_ref();
        if self.transaction.is_some() {
            return Err(CommandSequenceError::NestedMail.into());
        } else if *is_closed {
            self.close_session("421 4.3.2 This listener has been closed");
        } else if !is_authenticated && !listener.is_trusted_peer(self.client.origin.peer) {
            return Err(SmtpCommandError::AuthRequired);
        } else if size > config.max_message_size {
            self.queue_reply(format_rejection_reply(&IntakeError::TooLarge(
                config.max_message_size,
            )));
        } else {
            self.transaction = Some(Envelope {
                sender: sender.into(),
                recipients: Vec::new(),
                requests_smtputf8,
            });
            self.queue_reply("250 2.1.0 Ok");
        }
        Ok(())
    }

    fn handle_sasl_step(
        &mut self,
        step: SaslStep,
    ) -> Result<Option<ProtocolEvent>, SmtpCommandError> {
        match step {
            SaslStep::Challenge(sasl_state) => {
                self.queue_reply(sasl_state.get_challenge());
                self.state = ProtocolState::AuthResponse(sasl_state);
            }
            SaslStep::Cancelled => return Err(SmtpCommandError::AuthCancelled),
            // Many devices always authenticate. A listener with no logins accepts any credentials,
            // and grants no privileges for them.
            SaslStep::Done(_) if !self.has_logins() => {
                self.queue_reply("235 2.7.0 No login is needed");
            }
            SaslStep::Done(Some(credentials)) => {
                return Ok(Some(ProtocolEvent::VerifyCredentials(credentials)));
            }
            SaslStep::Done(None) => return Err(SmtpCommandError::UndecodableAuthResponse),
        }
        Ok(None)
    }

    fn has_logins(&self) -> bool {
        !self.session_config.listener.logins.is_empty()
    }

    /// Returns whether AUTH is allowed: the connection uses TLS, or the listener permits plaintext
    /// logins from this peer.
    fn can_accept_password(&self) -> bool {
        self.client.has_tls
            || self
                .session_config
                .listener
                .is_plaintext_login_allowed(self.client.origin.peer)
    }

    fn should_offer_starttls(&self) -> bool {
        self.session_config.listener.tls == TlsMode::Starttls && !self.client.has_tls
    }

    fn queue_reply(&mut self, reply: impl Display) {
        // Writing to a `Vec` cannot fail.
        let _ = write!(self.replies, "{reply}\r\n");
    }
}

/// Returns the SMTP reply line for `error`, without a line ending.
pub fn format_rejection_reply(error: &IntakeError) -> String {
    let (code, enhanced_code) = match error {
        IntakeError::TooLarge(_) => (552, "5.3.4"),
        IntakeError::InvalidMessage(message_error) => message_error.get_smtp_status(),
        IntakeError::InvalidAddress(_) | IntakeError::InvalidRecipientCount => (554, "5.5.4"),
        IntakeError::ForbiddenFrom { .. } => (550, "5.7.1"),
        IntakeError::LowDiskSpace => (452, "4.3.1"),
        IntakeError::Spool(_) => (451, "4.3.0"),
        IntakeError::Stopping => (451, "4.3.2"),
    };
    format!("{code} {enhanced_code} {error}")
}
