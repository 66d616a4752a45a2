//! The SMTP connection to a local listener. One process starts per message, so it uses blocking
//! I/O and only three round trips.

use std::io;
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{Shutdown, shutdown};
use smtp_client::{BlockingSmtpClient, format_envelope_commands};

use super::message::SendmailMessage;
use crate::cli::exit::CliExitCode;
use crate::config::{Endpoint, ListenerConfig};
use crate::pickup::list_local_listeners;

/// systemd's socket accepts connections while the daemon restarts, even if the daemon never starts
/// again.
const GREETING_TIMEOUT: Duration = Duration::from_secs(10);
/// A timeout after the final dot may duplicate the message (RFC 5321 §4.5.3.2.6).
const REPLY_TIMEOUT: Duration = Duration::from_mins(10);
const CONNECTION_LOST_MESSAGE: &str =
    "the connection to the relay was lost before it accepted the message";

/// A TCP or Unix socket. `File` provides `Read` and `Write` for either descriptor.
type RelaySocket = std::fs::File;

/// Submits `message` to the first reachable local listener. `Ok` means that it is spooled for every
/// recipient.
pub fn submit_message(listeners: &[ListenerConfig], message: &SendmailMessage) -> Result<()> {
    let socket = connect_to_relay(listeners)?;
    let mut client = BlockingSmtpClient::new(&socket);
    set_socket_timeout(&socket, Timeout::Recv, Some(GREETING_TIMEOUT))?;
    expect_positive_reply(&mut client)?;
    for direction in [Timeout::Recv, Timeout::Send] {
        set_socket_timeout(&socket, direction, Some(REPLY_TIMEOUT))?;
    }

    let commands = build_envelope_commands(message);
    client
        .write_commands(&commands)
        .context(CONNECTION_LOST_MESSAGE)?;
    // After a refusal the connection closes before the final dot, so no recipient gets the message.
    for _ in &commands {
        expect_positive_reply(&mut client)?;
    }
    client
        .write_content_and_quit(&message.content)
        .context(CONNECTION_LOST_MESSAGE)?;
    expect_positive_reply(&mut client)
}

/// Connects standard input and output to the daemon until it closes the connection.
pub fn proxy_smtp_session(listeners: &[ListenerConfig]) -> Result<CliExitCode> {
    let mut replies = connect_to_relay(listeners)?;
    let mut commands = replies.try_clone()?;
    // If this copy fails, the reply stream ends too, and that is reported below.
    std::thread::spawn(move || {
        (
            io::copy(&mut io::stdin(), &mut commands),
            shutdown(&commands, Shutdown::Write),
        )
    });
    io::copy(&mut replies, &mut io::stdout())
        .context("the SMTP session with the relay was interrupted")?;
    Ok(CliExitCode::Ok)
}

fn connect_to_relay(listeners: &[ListenerConfig]) -> Result<RelaySocket> {
    let mut first_error = None;
    for listener in list_local_listeners(listeners) {
        match connect_to_endpoint(&listener.endpoint) {
            Ok(socket) => return Ok(socket.into()),
            Err(error) => first_error.get_or_insert(anyhow!(
                "cannot reach the relay at {}: {error}",
                listener.endpoint
            )),
        };
    }
    Err(first_error.unwrap_or_else(|| {
        CliExitCode::Config.with_message("no listener accepts mail from this host without a login or TLS; add a [[listen]] with a Unix socket")
    }))
}

fn connect_to_endpoint(endpoint: &Endpoint) -> io::Result<OwnedFd> {
    Ok(match endpoint {
        Endpoint::Unix(path) => UnixStream::connect(path)?.into(),
        Endpoint::Tcp(address) => {
            let stream = TcpStream::connect_timeout(address, GREETING_TIMEOUT)?;
            stream.set_nodelay(true)?;
            stream.into()
        }
    })
}

/// Builds the commands from EHLO through DATA. The listener's extensions are known in advance, so
/// EHLO is pipelined too.
fn build_envelope_commands(SendmailMessage { envelope, content }: &SendmailMessage) -> Vec<String> {
    let notify_parameter = if envelope.declines_dsn {
        " NOTIFY=NEVER"
    } else {
        ""
    };
    let mut commands = format_envelope_commands(
        &envelope.sender,
        &format!(" SIZE={} BODY=8BITMIME", content.len()),
        &envelope.recipients,
        notify_parameter,
    );
    commands.insert(0, "EHLO localhost".into());
    commands
}

fn expect_positive_reply(client: &mut BlockingSmtpClient<&RelaySocket>) -> Result<()> {
    let reply = client
        .read_reply()
        .context("cannot read the relay's reply")?
        .context(CONNECTION_LOST_MESSAGE)?
        .last_line;
    let exit_code = match reply.bytes().next() {
        Some(b'2' | b'3') => return Ok(()),
        Some(b'5') if reply.contains(" 5.7.") => CliExitCode::NoPermission,
        Some(b'5') => CliExitCode::DataError,
        _ => CliExitCode::TemporaryFailure,
    };
    Err(exit_code.with_message(format!("the relay replied {reply:?}")))
}
