//! Runs the SMTP protocol over one client connection.
//!
//! Replies are sent only when the buffered input is exhausted, so a pipelined command group needs
//! one write. The idle timeout or a shutdown interrupts any wait for the client, but never the
//! storing of a message.

use std::error::Error;
use std::net::IpAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;
use std::{io, mem};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::{OwnedSemaphorePermit, watch};
use tokio::task::{spawn_blocking, yield_now};
use tokio::time::{Instant, Sleep, sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tracing::{field, info, warn};

use super::protocol::{ProtocolEvent, SmtpServerProtocol, format_rejection_reply};
use super::session_config::SessionConfig;
use super::shared_state::SmtpServerState;
use crate::auth::LoginCredentials;
use crate::config::TlsMode;
use crate::intake::{Envelope, IncomingMessage};
use crate::net::stream::BoxedStream;

/// The server timeout of RFC 5321 §4.5.3.2.7.
const IDLE_TIMEOUT: Duration = Duration::from_mins(5);
const FAILED_LOGIN_DELAY: Duration = Duration::from_secs(1);
const FINAL_REPLY_TIMEOUT: Duration = Duration::from_secs(1);
const COMMAND_BUFFER_SIZE: usize = 1 << 10;
/// Buffer size for the first read of a message. This capacity is retained between messages, so a
/// small message needs no allocation.
const INITIAL_DATA_BUFFER_SIZE: usize = 8 << 10;
/// Minimum buffer size for subsequent reads. A message larger than this is decoded on the blocking
/// pool.
const DATA_BUFFER_SIZE: usize = 120 << 10;
const MAX_DATA_BUFFER_SIZE: usize = 512 << 10;

/// The reason that an operation on the client connection did not complete.
enum SmtpSessionError {
    Io(io::Error),
    TimedOut,
    Stopping,
}

/// Applies the idle timeout and the shutdown signal to I/O operations. It reuses one timer for the
/// whole session, because extending a timer's deadline is cheap.
struct IdleTimeout<'a> {
    timer: Pin<&'a mut Sleep>,
    stop_receiver: watch::Receiver<bool>,
}

impl IdleTimeout<'_> {
    async fn run_with_timeout<T>(
        &mut self,
        operation: impl Future<Output = io::Result<T>>,
    ) -> Result<T, SmtpSessionError> {
        tokio::select! {
            biased;
            result = operation => result.map_err(SmtpSessionError::Io),
            _ = self.stop_receiver.wait_for(|&is_stopping| is_stopping) => Err(SmtpSessionError::Stopping),
            () = &mut self.timer => Err(SmtpSessionError::TimedOut),
        }
    }

    fn reset_timer(&mut self) {
        self.timer.as_mut().reset(Instant::now() + IDLE_TIMEOUT);
    }
}

struct SmtpServerSession<'a> {
    stream: BoxedStream,
    input: Vec<u8>,
    protocol: SmtpServerProtocol,
    config_receiver: watch::Receiver<Arc<SessionConfig>>,
    server_state: &'a SmtpServerState,
    idle_timeout: IdleTimeout<'a>,
}

/// Serves one client until the connection closes. `_permit` counts the session against the
/// listener's connection limit.
pub async fn run_session(
    stream: BoxedStream,
    peer: Option<IpAddr>,
    config_receiver: watch::Receiver<Arc<SessionConfig>>,
    server_state: Arc<SmtpServerState>,
    _permit: OwnedSemaphorePermit,
) {
    let timer = pin!(sleep(IDLE_TIMEOUT));
    let idle_timeout = IdleTimeout {
        timer,
        stop_receiver: server_state.is_stopping.subscribe(),
    };
    let protocol = SmtpServerProtocol::new(config_receiver.borrow().clone(), peer);
    let mut session = SmtpServerSession {
        stream,
        input: Vec::new(),
        protocol,
        config_receiver,
        server_state: &server_state,
        idle_timeout,
    };
    match session.run_protocol_loop().await {
        Ok(()) => {}
        Err(SmtpSessionError::Io(_)) => return,
        Err(SmtpSessionError::TimedOut) => session
            .protocol
            .close_session("421 4.4.2 Idle for too long"),
        Err(SmtpSessionError::Stopping) => session
            .protocol
            .close_session("421 4.3.2 The relay is stopping; try again later"),
    }
    let SmtpServerSession {
        stream, protocol, ..
    } = &mut session;
    let send_final_replies = async {
        stream
            .write_all(&protocol.replies)
            .await
            .and(stream.shutdown().await)
    };
    let _ = timeout(FINAL_REPLY_TIMEOUT, send_final_replies).await;
}

impl SmtpServerSession<'_> {
    async fn run_protocol_loop(&mut self) -> Result<(), SmtpSessionError> {
        if self.protocol.session_config.listener.tls == TlsMode::Implicit {
            self.perform_tls_handshake().await?;
        }
        let mut incoming = self.server_state.intake.begin_message();
        while !*self.idle_timeout.stop_receiver.borrow() {
            self.protocol.session_config = self.config_receiver.borrow().clone();
            let event;
            if self.protocol.is_receiving_data()
                && incoming.size() + self.input.len() as u64 > DATA_BUFFER_SIZE as u64
            {
                (event, incoming) = self.process_input_on_blocking_pool(incoming).await?;
            } else {
                event = process_buffered_input(&mut self.protocol, &mut self.input, &mut incoming);
            }
            match event {
                ProtocolEvent::ReadInput => {
                    self.send_replies().await?;
                    self.read_input(incoming.size()).await?;
                }
                ProtocolEvent::StoreMessage {
                    envelope,
                    has_long_line,
                } => {
                    self.input.shrink_to(INITIAL_DATA_BUFFER_SIZE);
                    incoming.has_long_line = has_long_line;
                    self.store_message(incoming, envelope).await;
                    incoming = self.server_state.intake.begin_message();
                }
                ProtocolEvent::VerifyCredentials(credentials) => {
                    self.authenticate_client(credentials).await?;
                }
                ProtocolEvent::StartTls => {
                    // RFC 3207 §6: plaintext input that is still buffered must not be processed as
                    // if it were received over TLS.
                    self.input.clear();
                    self.send_replies().await?;
                    self.perform_tls_handshake().await?;
                }
                ProtocolEvent::Close => return Ok(()),
            }
        }
        Err(SmtpSessionError::Stopping)
    }

    /// Calls [`process_buffered_input`] on the blocking pool. A large message is written to a file
    /// as it is decoded, and a slow disk must not block other sessions.
    async fn process_input_on_blocking_pool(
        &mut self,
        mut incoming: IncomingMessage,
    ) -> Result<(ProtocolEvent, IncomingMessage), SmtpSessionError> {
        // The blocking task must own the protocol state, so a placeholder replaces it until the
        // task returns.
        let placeholder = SmtpServerProtocol::new(self.protocol.session_config.clone(), None);
        let mut protocol = mem::replace(&mut self.protocol, placeholder);
        let mut input = mem::take(&mut self.input);
        let task = spawn_blocking(move || {
            let event = process_buffered_input(&mut protocol, &mut input, &mut incoming);
            (event, incoming, protocol, input)
        });
        let (event, incoming, protocol, input) = task
            .await
            .map_err(|error| SmtpSessionError::Io(io::Error::other(error)))?;
        self.protocol = protocol;
        self.input = input;
        Ok((event, incoming))
    }

    async fn send_replies(&mut self) -> Result<(), SmtpSessionError> {
        self.idle_timeout.reset_timer();
        let replies = &mut self.protocol.replies;
        if replies.is_empty() {
            return Ok(());
        }
        let mut unsent = &replies[..];
        let write_future = async {
            self.stream
                .write_all_buf(&mut unsent)
                .await
                .and(self.stream.flush().await)
        };
        let write_result = self.idle_timeout.run_with_timeout(write_future).await;
        replies.drain(..replies.len() - unsent.len());
        replies.shrink_to(COMMAND_BUFFER_SIZE);
        write_result
    }

    /// Appends more bytes to `self.input`. `received_size` is the number of bytes received so far
    /// for the current message.
    async fn read_input(&mut self, received_size: u64) -> Result<(), SmtpSessionError> {
        let buffer_size = match self.protocol.is_receiving_data() {
            false => COMMAND_BUFFER_SIZE,
            true if received_size == 0 => INITIAL_DATA_BUFFER_SIZE,
            // The buffer grows with the message, so that many slow clients use little memory.
            true => (received_size as usize / 4).clamp(DATA_BUFFER_SIZE, MAX_DATA_BUFFER_SIZE),
        };
        // The unconsumed input is at most one line, and usually only a few bytes.
        self.input.reserve(
            buffer_size
                .saturating_sub(self.input.len())
                .max(buffer_size / 2),
        );
        match self
            .idle_timeout
            .run_with_timeout(self.stream.read_buf(&mut self.input))
            .await?
        {
            0 => return Err(SmtpSessionError::Io(io::ErrorKind::UnexpectedEof.into())),
            // Yield after a large read, so that a fast client does not starve other sessions.
            read_len if read_len >= DATA_BUFFER_SIZE / 2 => yield_now().await,
            _ => {}
        }
        self.server_state
            .has_received_input
            .store(true, Ordering::Relaxed);
        Ok(())
    }

    async fn store_message(&mut self, incoming: IncomingMessage, envelope: Envelope) {
        let origin = self.protocol.get_origin();
        let config = &self.protocol.session_config.config;
        let store_result = self
            .server_state
            .intake
            .store_message(incoming, envelope, origin, config)
            .await;
        if let Err(error) = &store_result {
            warn!(
                peer = origin.peer.map(field::display),
                login = origin.login,
                reply = format_rejection_reply(error),
                cause = error.source().map(field::display),
                "refused a message"
            );
        }
        self.protocol.handle_store_result(store_result);
    }

    async fn authenticate_client(
        &mut self,
        credentials: LoginCredentials,
    ) -> Result<(), SmtpSessionError> {
        let username = credentials.username.clone();
        let logins = &self.protocol.session_config.listener.logins;
        let peer = self.protocol.get_origin().peer;
        let verification = async {
            if self
                .server_state
                .password_checker
                .verify_credentials(credentials, logins)
                .await
            {
                return Ok(Some(username));
            }
            // An unknown username is not logged, because it may be a password entered in the wrong
            // field.
            let login = logins.contains_key(&username).then_some(username);
            warn!(
                peer = peer.map(field::display),
                login, "a client's login failed"
            );
            sleep(FAILED_LOGIN_DELAY).await;
            Ok(None)
        };
        let login = self.idle_timeout.run_with_timeout(verification).await?;
        self.protocol.handle_auth_result(login);
        Ok(())
    }

    /// Upgrades the connection to TLS. On failure the connection is closed, and later writes are
    /// discarded.
    async fn perform_tls_handshake(&mut self) -> Result<(), SmtpSessionError> {
        let plaintext_stream = mem::replace(&mut self.stream, Box::new(tokio::io::empty()));
        let tls_config = self
            .protocol
            .session_config
            .tls
            .clone()
            .ok_or(SmtpSessionError::Io(io::ErrorKind::Unsupported.into()))?;
        // The handshake future is boxed, because otherwise it would enlarge the future of every
        // session.
        let handshake_result = self
            .idle_timeout
            .run_with_timeout(Box::pin(
                TlsAcceptor::from(tls_config).accept(plaintext_stream),
            ))
            .await;
        if let Err(SmtpSessionError::Io(error)) = &handshake_result {
            log_tls_failure(self.protocol.get_origin().peer, error);
        }
        self.stream = Box::new(handshake_result?);
        Ok(())
    }
}

/// Passes `input` to `protocol`, appends decoded content to `incoming`, and leaves the unconsumed
/// bytes in `input`.
fn process_buffered_input(
    protocol: &mut SmtpServerProtocol,
    input: &mut Vec<u8>,
    incoming: &mut IncomingMessage,
) -> ProtocolEvent {
    let max_size = protocol.session_config.config.max_message_size;
    let mut unread = &input[..];
    let event = protocol.process_input(&mut unread, |bytes| incoming.append_bytes(bytes, max_size));
    input.drain(..input.len() - unread.len());
    event
}

/// Logs a TLS protocol `error`. A plain disconnect, such as a TCP health check, is not logged.
fn log_tls_failure(peer: Option<IpAddr>, error: &io::Error) {
    let peer = peer.map(field::display);
    match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(rustls::Error::PeerIncompatible(_)) => warn!(
            peer,
            %error,
            "a client's TLS is too old: it needs TLS 1.2 or later, with ECDHE and AES-GCM or ChaCha20. \
             Update it, or turn its TLS off and list its address in the `networks` of a listener on a trusted network"
        ),
        Some(_) => info!(peer, %error, "a client's TLS handshake failed"),
        None => {}
    }
}
