//! A mock SMTP provider on loopback that enforces a quota, applies a script, and records what it
//! receives.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::watch;

use super::certificates::TestCertificates;
use super::config::{MockProviderConfig, MockTlsMode};
use super::recording::{ProviderRecording, RecordedExchange, RecordedMessage};
use super::script::{MockAction, MockSession, MockStage};
use super::server_thread::ServerThread;
use super::smtp_server;
use super::state::{MockProviderContext, MockProviderState};

/// A mock SMTP provider. Dropping it stops the server.
pub struct MockProvider {
    pub address: SocketAddr,
    pub certificates: TestCertificates,
    pub(crate) context: Arc<MockProviderContext>,
    server: Option<ServerThread>,
    /// A bound socket that never listens. It reserves the port while the server is stopped.
    _port_reservation: TcpSocket,
}

impl MockProvider {
    pub fn start_server(config: MockProviderConfig) -> Result<MockProvider> {
        let certificates = TestCertificates::generate_chain()?;
        let context = Arc::new(MockProviderContext {
            state: MockProviderState {
                recording: ProviderRecording::default(),
                quota: config.quota.clone(),
                script: None,
            }
            .into(),
            config,
            acceptor: certificates.build_acceptor()?,
            started_at: Instant::now(),
            is_released: watch::Sender::new(false),
        });
        let port_reservation = bind_socket((Ipv4Addr::LOCALHOST, 0).into())?;
        let mut provider = MockProvider {
            address: port_reservation.local_addr()?,
            certificates,
            context,
            server: None,
            _port_reservation: port_reservation,
        };
        provider.restart_server()?;
        Ok(provider)
    }

    /// Closes every connection, and refuses new ones.
    pub fn stop_server(&mut self) {
        self.server = None;
    }

    /// Restarts the server on the same port, with the same recording, quota and script.
    pub fn restart_server(&mut self) -> Result<()> {
        self.stop_server();
        self.server = Some(ServerThread::spawn_server(|| {
            let listener = bind_socket(self.address)?.listen(1024)?;
            Ok(accept_connections(self.context.clone(), listener))
        })?);
        Ok(())
    }

    /// Returns the first lines of an `[[upstream]]` table that points at this provider.
    pub fn format_upstream_table(&self) -> String {
        let address = self.address;
        let port = self.address.port();
        let tls_keys = match self.context.config.tls {
            MockTlsMode::None => "tls = 'none'".into(),
            MockTlsMode::Starttls => format!("tls = 'starttls'\nca_file = '{port}.ca'"),
            MockTlsMode::Implicit => format!("tls = 'implicit'\nca_file = '{port}.ca'"),
        };
        let credentials = self.context.config.credentials;
        let credential_keys = credentials.map(|(username, _)| {
            format!("username = '{username}'\npassword_file = '{port}.key'\n")
        });
        format!(
            "[[upstream]]\naddress = '{address}'\n{tls_keys}\n{}",
            credential_keys.unwrap_or_default()
        )
    }

    /// Returns the name and content of each file that [`Self::format_upstream_table`] refers to.
    /// Write them to the directory of the configuration file.
    pub fn list_upstream_files(&self) -> [(String, &str); 2] {
        let (port, (_, password)) = (
            self.address.port(),
            self.context.config.credentials.unwrap_or_default(),
        );
        [
            (format!("{port}.ca"), &self.certificates.ca),
            (format!("{port}.key"), password),
        ]
    }

    /// Replaces the script. `script` runs with the state lock held, so it must not call this
    /// provider.
    pub fn set_script(
        &self,
        script: impl FnMut(MockStage, &MockSession) -> MockAction + Send + 'static,
    ) {
        self.context.is_released.send_replace(false);
        self.context.lock_state().script = Some(Box::new(script));
    }

    /// Returns the number of connections that are blocked by [`MockAction::Hold`].
    pub fn count_held_connections(&self) -> usize {
        self.context.is_released.receiver_count()
    }

    /// Unblocks every held connection, and disables [`MockAction::Hold`] until the next script is
    /// set.
    pub fn release_connections(&self) {
        self.context.is_released.send_replace(true);
    }

    /// Consumes up to `units` of the quota, to simulate other traffic. Returns the number consumed.
    pub fn consume_quota(&self, units: usize) -> usize {
        (0..units)
            .take_while(|_| self.context.consume_quota_unit().is_ok())
            .count()
    }

    pub fn count_accepted(&self) -> usize {
        self.context.lock_state().recording.accepted_count
    }

    pub fn count_throttled(&self) -> usize {
        self.context.lock_state().recording.throttled_count
    }

    pub fn get_messages(&self) -> Vec<RecordedMessage> {
        self.context.lock_state().recording.messages.clone()
    }

    pub fn get_exchanges(&self, stage: MockStage) -> Vec<RecordedExchange> {
        self.context
            .lock_state()
            .recording
            .exchanges
            .iter()
            .filter(|exchange| exchange.stage == stage)
            .cloned()
            .collect()
    }

    /// Returns the recording, and clears its messages and exchanges. The counters are not reset.
    pub fn take_recording(&self) -> ProviderRecording {
        let recording = &mut self.context.lock_state().recording;
        ProviderRecording {
            messages: std::mem::take(&mut recording.messages),
            exchanges: std::mem::take(&mut recording.exchanges),
            ..*recording
        }
    }
}

fn bind_socket(address: SocketAddr) -> Result<TcpSocket> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    Ok(socket)
}

async fn accept_connections(context: Arc<MockProviderContext>, listener: TcpListener) {
    while let Ok((socket, _)) = listener.accept().await {
        let connection_count = &mut context.lock_state().recording.connection_count;
        tokio::spawn(smtp_server::serve_connection(
            context.clone(),
            socket,
            *connection_count,
        ));
        *connection_count += 1;
    }
}
