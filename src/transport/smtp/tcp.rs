//! Opens a TCP connection to a host, using the first of its addresses that accepts.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::net::{TcpStream, lookup_host};
use tokio::time::timeout;

use super::connect_error::{ConnectError, ConnectStep};
use super::framed_stream::run_with_timeout;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Delay before the next address is tried concurrently, so that an address that drops packets does
/// not make the host appear stalled (RFC 8305 §5).
const CONNECTION_ATTEMPT_DELAY: Duration = Duration::from_secs(1);

pub async fn connect_to_host(host: &str, port: u16) -> Result<TcpStream, ConnectError> {
    let addresses = lookup_host((host, port)).await.map_err(|error| {
        let description = format!("cannot resolve {host}: {error}");
        ConnectError::new(
            ConnectStep::Dns,
            description,
            "check `address`, and this host's DNS",
        )
    })?;
    race_connections(addresses.collect())
        .await
        .map_err(|error| {
            ConnectError::new(
                ConnectStep::Connection,
                format!("cannot connect to {host}:{port}: {error}"),
                "check the port in `address`, and that no firewall blocks it",
            )
        })
}

async fn race_connections(addresses: Vec<SocketAddr>) -> io::Result<TcpStream> {
    let mut untried = addresses.into_iter();
    let mut attempts = FuturesUnordered::new();
    let mut last_error = io::ErrorKind::NotFound.into();
    loop {
        attempts.extend(untried.next().map(connect_to_address));
        match timeout(CONNECTION_ATTEMPT_DELAY, attempts.next()).await {
            Ok(Some(Ok(stream))) => return Ok(stream),
            Ok(Some(Err(error))) => last_error = error,
            Ok(None) => return Err(last_error),
            Err(_still_connecting) => {}
        }
    }
}

async fn connect_to_address(address: SocketAddr) -> io::Result<TcpStream> {
    let stream = run_with_timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await?;
    // Nagle's algorithm would add 40 ms of latency to each message.
    stream.set_nodelay(true)?;
    Ok(stream)
}
