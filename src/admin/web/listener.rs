//! Accepts HTTP and HTTPS connections. Their number and idle time are limited, so that mail never
//! runs out of file descriptors.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use axum::{Extension, Router};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use rustls::ServerConfig;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tracing::{debug, warn};

use crate::net::stream::BoxedStream;

const MAX_CONNECTIONS: usize = 256;
/// Timeout for the TLS handshake, for the next request's headers, and for a request body.
pub const READ_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_HEADER_BYTES: usize = 64 << 10;
const ACCEPT_RETRY_DELAY: Duration = Duration::from_secs(1);

type OptionalTlsConfig = Option<Arc<ServerConfig>>;

/// Properties of the connection that a request arrived on.
#[derive(Clone, Copy)]
pub struct HttpPeer {
    pub ip: IpAddr,
    pub has_tls: bool,
    /// Whether the listener is bound to a loopback address, so that the client is on this host.
    pub is_on_loopback: bool,
}

/// Serves HTTP until dropped. Dropping it also closes open connections.
pub struct HttpListener {
    pub address: SocketAddr,
    tls: watch::Sender<OptionalTlsConfig>,
    accept_task: JoinHandle<()>,
}

/// Binds `address`. Returns the listener and its local address, which has the assigned port if port
/// 0 was requested.
pub fn bind_socket(address: SocketAddr) -> io::Result<(TcpListener, SocketAddr)> {
    let socket = std::net::TcpListener::bind(address)?;
    socket.set_nonblocking(true)?;
    let address = socket.local_addr()?;
    Ok((TcpListener::from_std(socket)?, address))
}

impl HttpListener {
    pub fn start_serving(
        (socket, address): (TcpListener, SocketAddr),
        tls: OptionalTlsConfig,
        routes: Router,
    ) -> Self {
        let tls = watch::Sender::new(tls);
        let is_on_loopback = address.ip().to_canonical().is_loopback();
        HttpListener {
            address,
            accept_task: tokio::spawn(accept_connections(
                socket,
                is_on_loopback,
                tls.subscribe(),
                routes,
            )),
            tls,
        }
    }

    /// Sets the TLS configuration for new connections.
    pub fn set_tls(&self, tls: OptionalTlsConfig) {
        self.tls.send_replace(tls);
    }

    pub fn has_tls(&self) -> bool {
        self.tls.borrow().is_some()
    }
}

impl Drop for HttpListener {
    fn drop(&mut self) {
        self.accept_task.abort();
    }
}

async fn accept_connections(
    socket: TcpListener,
    is_on_loopback: bool,
    tls: watch::Receiver<OptionalTlsConfig>,
    routes: Router,
) {
    let mut connections = JoinSet::new();
    loop {
        let accepted = tokio::select! {
            accepted = socket.accept(), if connections.len() < MAX_CONNECTIONS => accepted,
            Some(_) = connections.join_next() => continue,
        };
        let (stream, address) = match accepted {
            Ok(accepted) => accepted,
            Err(error) => {
                warn!(%error, "the console cannot accept a connection");
                sleep(ACCEPT_RETRY_DELAY).await;
                continue;
            }
        };
        let tls = tls.borrow().clone();
        let routes = routes.clone().layer(Extension(HttpPeer {
            ip: address.ip().to_canonical(),
            has_tls: tls.is_some(),
            is_on_loopback,
        }));
        connections.spawn(async move {
            if let Err(error) = serve_connection(stream, tls, routes).await {
                debug!(%error, client = %address, "a connection to the console ended");
            }
        });
    }
}

async fn serve_connection(stream: TcpStream, tls: OptionalTlsConfig, routes: Router) -> Result<()> {
    stream.set_nodelay(true)?;
    let stream: BoxedStream = match tls {
        Some(tls) => Box::new(timeout(READ_TIMEOUT, TlsAcceptor::from(tls).accept(stream)).await??),
        None => Box::new(stream),
    };
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(READ_TIMEOUT)
        .max_buf_size(MAX_HEADER_BYTES)
        .serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes));
    Ok(connection.await?)
}
