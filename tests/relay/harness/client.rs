//! An SMTP client that sends its input verbatim, and panics on an unexpected result.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::unix::net::UnixStream;
use std::path::Path;

use mock_provider::TestCertificates;
use rustls::{ClientConnection, StreamOwned};
use smtp_client::BlockingSmtpClient;

use super::polling::WAIT_TIMEOUT;

trait TestStream: Read + Write + Send {}

impl<T: Read + Write + Send> TestStream for T {}

/// A blocking, line-oriented connection over TCP or a Unix socket, optionally with TLS.
pub struct TestClient(BlockingSmtpClient<Box<dyn TestStream>>);

impl TestClient {
    /// Connects to `address` without reading the greeting.
    pub fn connect_tcp(address: SocketAddr) -> TestClient {
        let socket = TcpStream::connect(address).unwrap();
        socket.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
        socket.set_nodelay(true).unwrap();
        TestClient(BlockingSmtpClient::new(Box::new(socket)))
    }

    /// Connects to the Unix socket at `path` without reading the greeting.
    pub fn connect_unix_socket(path: &Path) -> TestClient {
        let socket = UnixStream::connect(path).unwrap();
        socket.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
        TestClient(BlockingSmtpClient::new(Box::new(socket)))
    }

    /// Connects to `address` and asserts that the greeting has code 220.
    pub fn connect_and_read_greeting(address: SocketAddr) -> TestClient {
        let mut client = TestClient::connect_tcp(address);
        let greeting = client.read_reply();
        assert!(greeting.starts_with("220"), "{greeting}");
        client
    }

    /// Wraps the connection in TLS, trusting the CA in `certificates`. Call it directly after
    /// connecting (implicit TLS) or after the reply to STARTTLS.
    pub fn start_tls(self, certificates: &TestCertificates) -> TestClient {
        let config = certificates.build_connector().unwrap().config().clone();
        let tls_connection =
            ClientConnection::new(config, "localhost".try_into().unwrap()).unwrap();
        TestClient(BlockingSmtpClient::new(Box::new(StreamOwned::new(
            tls_connection,
            self.0.into_stream(),
        ))))
    }

    pub fn write_bytes(&mut self, bytes: impl AsRef<[u8]>) {
        self.0.write_bytes(bytes.as_ref()).unwrap();
    }

    /// Reads one complete reply and returns its lines joined by LF. Returns an empty string if the
    /// server has closed the connection.
    pub fn read_reply(&mut self) -> String {
        let reply = self.0.read_reply().unwrap_or_else(|error| {
            assert_ne!(
                error.kind(),
                ErrorKind::WouldBlock,
                "timed out waiting for a reply"
            );
            None
        });
        let reply = reply.unwrap_or_default();
        let lines = reply.continuation_lines.iter().chain([&reply.last_line]);
        Vec::from_iter(lines.map(|line| line.trim_end())).join("\n")
    }

    /// Sends `line` followed by CRLF and returns the reply.
    pub fn send_command(&mut self, line: &str) -> String {
        self.0.write_commands(&[line]).unwrap();
        self.read_reply()
    }

    /// Sends `line`, asserts that the reply starts with `expected_prefix`, and returns the reply.
    #[track_caller]
    pub fn expect_reply(&mut self, line: &str, expected_prefix: &str) -> String {
        let reply = self.send_command(line);
        assert!(
            reply.starts_with(expected_prefix),
            "expected reply {expected_prefix} to {line:?}, got {reply:?}"
        );
        reply
    }

    /// Sends MAIL, RCPT and DATA, and asserts that each is accepted. `mail_argument` and each of
    /// `rcpt_arguments` are sent verbatim after `MAIL FROM:` and `RCPT TO:`.
    #[track_caller]
    pub fn send_envelope(&mut self, mail_argument: &str, rcpt_arguments: &[&str]) {
        self.expect_reply(&format!("MAIL FROM:{mail_argument}"), "250");
        for rcpt_argument in rcpt_arguments {
            self.expect_reply(&format!("RCPT TO:{rcpt_argument}"), "250");
        }
        self.expect_reply("DATA", "354");
    }

    /// Calls [`Self::send_envelope`] from `app@example.com` to `to@example.net`.
    #[track_caller]
    pub fn begin_transaction(&mut self) {
        self.send_envelope("<app@example.com>", &["<to@example.net>"]);
    }

    /// Sends `content` without dot-stuffing, then the final dot, and returns the reply.
    pub fn send_raw_content(&mut self, content: impl AsRef<[u8]>) -> String {
        self.write_bytes(content);
        self.send_command(".")
    }
}
