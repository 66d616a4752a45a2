//! The mock provider's SMTP server. At each stage the script can override the default reply.

use std::borrow::Cow;
use std::io;
use std::sync::Arc;
use std::time::Instant;

use base64::prelude::{BASE64_STANDARD, Engine};
use tokio::net::TcpStream;

use super::config::MockTlsMode;
use super::recording::{RecordedExchange, RecordedMessage};
use super::script::{MockAction, MockSession, MockStage};
use super::smtp_stream::BufferedSmtpStream;
use super::state::MockProviderContext;

struct MockSmtpConnection {
    context: Arc<MockProviderContext>,
    stream: BufferedSmtpStream,
    session: MockSession,
}

/// Runs the SMTP session on `socket` until QUIT or a disconnect.
pub async fn serve_connection(
    context: Arc<MockProviderContext>,
    socket: TcpStream,
    connection_index: usize,
) -> io::Result<()> {
    socket.set_nodelay(true)?;
    let stream = BufferedSmtpStream::new(Box::new(socket), context.config.latency);
    let mut connection = MockSmtpConnection {
        context,
        stream,
        session: MockSession {
            connection_index,
            ..MockSession::default()
        },
    };
    if connection.context.config.tls == MockTlsMode::Implicit {
        connection = connection.accept_tls().await?;
    }
    connection.send_reply(MockStage::Greeting).await?;
    loop {
        connection.session.command = connection.stream.read_line().await?;
        let stage = parse_stage(&connection.session.command);
        if stage == MockStage::Auth {
            connection.handle_auth().await?;
        } else if connection.send_reply(stage).await? {
            match stage {
                MockStage::StartTls => connection = connection.accept_tls().await?,
                MockStage::Mail => {
                    connection.session.sender = Some(connection.session.parse_address().into());
                }
                MockStage::Rcpt => connection
                    .session
                    .recipients
                    .push(connection.session.parse_address().into()),
                MockStage::Data => connection.receive_content().await?,
                MockStage::Hello | MockStage::Reset => connection.reset_transaction(),
                MockStage::Quit => return connection.stream.flush_output().await,
                _ => {}
            }
        }
    }
}

fn parse_stage(command: &str) -> MockStage {
    match command
        .split(' ')
        .next()
        .unwrap_or_default()
        .to_ascii_uppercase()
        .as_str()
    {
        "EHLO" | "HELO" => MockStage::Hello,
        "STARTTLS" => MockStage::StartTls,
        "AUTH" => MockStage::Auth,
        "MAIL" => MockStage::Mail,
        "RCPT" => MockStage::Rcpt,
        "DATA" => MockStage::Data,
        "RSET" => MockStage::Reset,
        "QUIT" => MockStage::Quit,
        _ => MockStage::Other,
    }
}

impl MockSmtpConnection {
    async fn accept_tls(mut self) -> io::Result<MockSmtpConnection> {
        self.stream = self.stream.accept_tls(&self.context.acceptor).await?;
        self.session.is_tls = true;
        Ok(self)
    }

    async fn handle_auth(&mut self) -> io::Result<()> {
        let command = self.session.command.clone();
        let mut arguments = command.split(' ').skip(1);
        let mechanism = arguments.next().unwrap_or_default().to_ascii_uppercase();
        let initial_response = match arguments.next() {
            Some(encoded) => decode_base64(encoded),
            None => {
                self.send_challenge(if mechanism == "LOGIN" {
                    "334 VXNlcm5hbWU6"
                } else {
                    "334 "
                })
                .await?
            }
        };
        let to_credentials =
            |(username, secret): (&str, &str)| (username.to_string(), secret.to_string());
        let credentials = match mechanism.as_str() {
            requested if !self.context.config.auth_mechanisms.contains(&requested) => None,
            "LOGIN" => Some((
                initial_response,
                self.send_challenge("334 UGFzc3dvcmQ6").await?,
            )),
            "PLAIN" => initial_response
                .split_once('\0')
                .and_then(|(_, suffix)| suffix.split_once('\0'))
                .map(to_credentials),
            _ => initial_response
                .trim_start_matches("user=")
                .trim_end_matches('\x01')
                .split_once("\x01auth=Bearer ")
                .map(to_credentials),
        };
        let (username, secret) = credentials.unwrap_or_default();
        self.session.username = Some(username);
        self.session.secret = secret;
        if !self.send_reply(MockStage::Auth).await? {
            self.session.username = None;
        }
        Ok(())
    }

    async fn send_challenge(&mut self, challenge: &str) -> io::Result<String> {
        self.stream.write_line(challenge);
        Ok(decode_base64(&self.stream.read_line().await?))
    }

    async fn receive_content(&mut self) -> io::Result<()> {
        if self.context.config.records_details {
            let content = self.stream.read_content().await?;
            for line in content.split_inclusive(|&byte| byte == b'\n') {
                self.session
                    .content
                    .extend(line.strip_prefix(b".").unwrap_or(line));
            }
        } else {
            self.stream.skip_content().await?;
        }
        self.session.accepted_count += usize::from(self.send_reply(MockStage::Dot).await?);
        self.reset_transaction();
        Ok(())
    }

    fn reset_transaction(&mut self) {
        self.session.sender = None;
        self.session.recipients.clear();
        self.session.content.clear();
    }

    /// Applies the script's action for `stage`, and returns whether the reply was positive. An
    /// error closes the connection.
    async fn send_reply(&mut self, stage: MockStage) -> io::Result<bool> {
        let action = self.context.run_script(stage, &self.session);
        if action == MockAction::Hold {
            self.stream.flush_output().await?;
            self.context.wait_for_release().await;
        }
        let reply = match &action {
            MockAction::Reply(text) => text.clone().into(),
            MockAction::Disconnect => "".into(),
            _ => self.build_default_reply(stage),
        };
        let is_positive = reply.starts_with(['2', '3']);
        self.record_exchange(stage, &reply, is_positive);
        let should_disconnect = matches!(action, MockAction::Disconnect | MockAction::DropReply);
        if !should_disconnect {
            self.stream.write_line(&reply);
        }
        if should_disconnect || reply.starts_with("421") {
            self.stream.flush_output().await?;
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        Ok(is_positive)
    }

    fn build_default_reply(&self, stage: MockStage) -> Cow<'static, str> {
        let config = &self.context.config;
        let session = &self.session;
        let requires_starttls = config.tls == MockTlsMode::Starttls && !session.is_tls;
        let credentials = session
            .username
            .as_deref()
            .map(|username| (username, session.secret.as_str()));
        Cow::Borrowed(match stage {
            MockStage::Greeting => "220 mock.example ESMTP",
            MockStage::Hello => return self.build_ehlo_reply(requires_starttls).into(),
            MockStage::StartTls if requires_starttls => "220 2.0.0 Go ahead",
            MockStage::Auth | MockStage::Mail if requires_starttls => {
                "530 5.7.0 Must issue a STARTTLS command first"
            }
            MockStage::Auth if credentials == config.credentials => "235 2.7.0 Logged in",
            MockStage::Auth => "535 5.7.8 Authentication credentials invalid",
            MockStage::Mail if config.credentials.is_some() && credentials.is_none() => {
                "530 5.7.0 Authentication required"
            }
            MockStage::Mail if session.sender.is_some() => "503 5.5.1 Nested MAIL command",
            MockStage::Rcpt | MockStage::Data if session.sender.is_none() => {
                "503 5.5.1 Need MAIL first"
            }
            MockStage::Data if session.recipients.is_empty() => "554 5.5.1 No valid recipients",
            MockStage::Data => "354 Go ahead",
            MockStage::Dot => match self.context.consume_quota_unit() {
                Ok(()) => "250 2.0.0 Accepted",
                Err(retry_after) => {
                    let seconds = retry_after.as_secs_f64().ceil();
                    let unit = if seconds == 1.0 { "second" } else { "seconds" };
                    return format!("452 4.3.1 Rate limit exceeded, retry after {seconds} {unit}")
                        .into();
                }
            },
            MockStage::Mail | MockStage::Rcpt | MockStage::Reset => "250 2.0.0 Ok",
            MockStage::Quit => "221 2.0.0 Bye",
            MockStage::StartTls | MockStage::Other => "502 5.5.1 Not implemented",
        })
    }

    fn build_ehlo_reply(&self, requires_starttls: bool) -> String {
        let config = &self.context.config;
        let mut lines: Vec<String> = config
            .extensions
            .iter()
            .map(|extension| format!("250-{extension}"))
            .collect();
        if requires_starttls {
            lines.push("250-STARTTLS".into());
        } else if config.credentials.is_some() {
            lines.push(format!("250-AUTH {}", config.auth_mechanisms.join(" ")));
        }
        lines.push("250 ENHANCEDSTATUSCODES".into());
        format!("250-mock.example\r\n{}", lines.join("\r\n"))
    }

    fn record_exchange(&self, stage: MockStage, reply: &str, is_positive: bool) {
        let is_accepted = stage == MockStage::Dot && is_positive;
        let recording = &mut self.context.lock_state().recording;
        recording.accepted_count += usize::from(is_accepted);
        recording.throttled_count += usize::from(reply.starts_with("452"));
        if !self.context.config.records_details {
            return;
        }
        let now = Instant::now();
        recording.exchanges.push(RecordedExchange {
            replied_at: now,
            stage,
            session: self.session.clone(),
            reply: reply.into(),
        });
        if is_accepted {
            let MockSession {
                username,
                sender,
                recipients,
                content,
                ..
            } = self.session.clone();
            recording.messages.push(RecordedMessage {
                received_at: now,
                username,
                sender: sender.unwrap_or_default(),
                recipients,
                content,
            });
        }
    }
}

fn decode_base64(base64: &str) -> String {
    String::from_utf8_lossy(&BASE64_STANDARD.decode(base64).unwrap_or_default()).into()
}
