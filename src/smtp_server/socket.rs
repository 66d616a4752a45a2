//! TCP and Unix listening sockets, either bound by the relay or inherited from systemd.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::Path;

use listenfd::ListenFd;
use tokio::net::{TcpListener, TcpSocket, UnixListener};

use crate::config::{ConfigError, Endpoint};
use crate::net::stream::BoxedStream;

const LISTEN_BACKLOG: u32 = 4096;

pub struct ListenSocket {
    kind: SocketKind,
    /// The bound address. If port 0 was requested, it has the assigned port.
    pub address: Endpoint,
    pub is_from_systemd: bool,
}

enum SocketKind {
    Tcp(TcpListener),
    Unix(UnixListener),
}

impl ListenSocket {
    pub fn bind_endpoint(endpoint: &Endpoint) -> Result<ListenSocket, ConfigError> {
        let kind = match endpoint {
            Endpoint::Tcp(address) => bind_tcp_listener(*address).map(SocketKind::Tcp),
            Endpoint::Unix(path) => bind_unix_listener(path).map(SocketKind::Unix),
        };
        kind.and_then(|kind| ListenSocket::new(kind, false))
            .map_err(|error| {
                let message = match (error.kind(), endpoint) {
                    (ErrorKind::AddrInUse, _) => {
                        "the address is already in use; stop the process that listens on it, or choose another address"
                            .into()
                    }
                    (ErrorKind::PermissionDenied, Endpoint::Tcp(_)) => {
                        "permission denied; choose a port above 1023, or use smtp-pacer.socket"
                            .into()
                    }
                    _ => error.to_string(),
                };
                ConfigError {
                    origin: format!("cannot listen on {endpoint}"),
                    message,
                }
            })
    }

    /// Takes the socket at `index` from the file descriptors that systemd passed.
    pub fn from_inherited_fd(listen_fds: &mut ListenFd, index: usize) -> io::Result<ListenSocket> {
        let kind = if let Ok(Some(tcp)) = listen_fds.take_tcp_listener(index) {
            tcp.set_nonblocking(true)?;
            SocketKind::Tcp(TcpListener::from_std(tcp)?)
        } else {
            let unix = listen_fds
                .take_unix_listener(index)?
                .ok_or(ErrorKind::NotFound)?;
            unix.set_nonblocking(true)?;
            SocketKind::Unix(UnixListener::from_std(unix)?)
        };
        ListenSocket::new(kind, true)
    }

    fn new(kind: SocketKind, is_from_systemd: bool) -> io::Result<ListenSocket> {
        let address = match &kind {
            SocketKind::Tcp(tcp) => Endpoint::Tcp(tcp.local_addr()?),
            SocketKind::Unix(unix) => Endpoint::Unix(
                unix.local_addr()?
                    .as_pathname()
                    .ok_or(io::Error::other("the Unix socket has no file system path"))?
                    .into(),
            ),
        };
        Ok(ListenSocket {
            kind,
            address,
            is_from_systemd,
        })
    }

    /// Accepts the next connection. Returns its stream and the peer's IP address, which is `None`
    /// for a Unix socket.
    pub async fn accept_connection(&self) -> io::Result<(BoxedStream, Option<IpAddr>)> {
        match &self.kind {
            SocketKind::Tcp(tcp) => {
                let (stream, peer) = tcp.accept().await?;
                // This fails only if the client has disconnected, which the session detects.
                let _ = stream.set_nodelay(true);
                Ok((Box::new(stream), Some(peer.ip().to_canonical())))
            }
            SocketKind::Unix(unix) => Ok((Box::new(unix.accept().await?.0), None)),
        }
    }

    pub fn is_bound_to(&self, endpoint: &Endpoint) -> bool {
        match (&self.address, endpoint) {
            // Compare canonical paths, because /var/run is a symlink to /run.
            (Endpoint::Unix(bound), Endpoint::Unix(configured)) if bound != configured => {
                bound.canonicalize().is_ok_and(|bound| {
                    configured
                        .canonicalize()
                        .is_ok_and(|configured| bound == configured)
                })
            }
            (bound, configured) => bound == configured,
        }
    }
}

impl Drop for ListenSocket {
    fn drop(&mut self) {
        if let (Endpoint::Unix(path), false) = (&self.address, self.is_from_systemd) {
            let _ = fs::remove_file(path);
        }
    }
}

fn bind_tcp_listener(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() {
        TcpSocket::new_v4()
    } else {
        TcpSocket::new_v6()
    }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(LISTEN_BACKLOG)
}

/// Binds a Unix socket at `path`, creating missing directories and replacing a stale socket. Any
/// user may connect, as on loopback. To restrict access, use the permissions of the parent
/// directory.
fn bind_unix_listener(path: &Path) -> io::Result<UnixListener> {
    for directory in path
        .ancestors()
        .skip(1)
        .collect::<Vec<_>>()
        .into_iter()
        .rev()
    {
        if !directory.is_empty() && !directory.exists() {
            fs::create_dir(directory)?;
            fs::set_permissions(directory, Permissions::from_mode(0o755))?;
        }
    }
    if let Ok(existing) = fs::symlink_metadata(path) {
        if !existing.file_type().is_socket() {
            return Err(io::Error::other(
                "the path exists and is not a socket; move that file",
            ));
        }
        if UnixStream::connect(path)
            .is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
        {
            fs::remove_file(path)?;
        }
    }
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o666))?;
    Ok(listener)
}
