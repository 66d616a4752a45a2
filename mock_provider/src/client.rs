//! One SMTP connection of a [`crate::LoadGenerator`]. A negative reply is returned as an error that
//! contains the reply line.
//!
//! It is asynchronous, unlike [`smtp_client::BlockingSmtpClient`], so that the load generator uses
//! one thread for all its connections and leaves the other cores to the relay under measurement.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Result, ensure};
use smtp_client::{format_envelope_commands, is_last_reply_line};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use crate::smtp_stream::BufferedSmtpStream;
use crate::test_message::TestMessage;

const REPLY_TIMEOUT: Duration = Duration::from_mins(5);
const EHLO_COMMAND: &str = "EHLO source.example";

pub struct LoadClient {
    stream: BufferedSmtpStream,
}

impl LoadClient {
    pub async fn open_connection(
        address: SocketAddr,
        starttls: Option<&TlsConnector>,
    ) -> Result<LoadClient> {
        let socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        let stream = BufferedSmtpStream::new(Box::new(socket), Duration::ZERO);
        let mut client = LoadClient { stream };
        client.expect_positive_reply().await?;
        client.send_command(EHLO_COMMAND).await?;
        if let Some(connector) = starttls {
            client.send_command("STARTTLS").await?;
            client.stream = client.stream.connect_tls(connector).await?;
            client.send_command(EHLO_COMMAND).await?;
        }
        Ok(client)
    }

    pub async fn submit_message(
        &mut self,
        message: &TestMessage,
        uses_pipelining: bool,
    ) -> Result<()> {
        let commands = format_envelope_commands(&message.sender, "", &message.recipients, "");
        for group in commands.chunks(if uses_pipelining { commands.len() } else { 1 }) {
            group
                .iter()
                .for_each(|command| self.stream.write_line(command));
            for _ in group {
                self.expect_positive_reply().await?;
            }
        }
        self.stream.write_content(&message.content)?;
        self.expect_positive_reply().await
    }

    pub async fn send_quit(mut self) {
        // Every message is already acknowledged, so the reply to QUIT is ignored.
        let _ = self.send_command("QUIT").await;
    }

    async fn send_command(&mut self, command: &str) -> Result<()> {
        self.stream.write_line(command);
        self.expect_positive_reply().await
    }

    async fn expect_positive_reply(&mut self) -> Result<()> {
        loop {
            let line = timeout(REPLY_TIMEOUT, self.stream.read_line()).await??;
            if is_last_reply_line(&line) {
                ensure!(line.starts_with(['2', '3']), line);
                return Ok(());
            }
        }
    }
}
