//! Determines which listeners accept a local user's mail without authentication. The drop directory
//! grants the same access as those listeners, and no more.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::Path;

use scheduler::Lane;

use crate::config::{Endpoint, ListenerConfig, SystemUser, TlsMode};

/// A listener from the perspective of a client on this host.
pub struct LocalListener {
    pub endpoint: Endpoint,
    /// The client address that the listener would observe. `None` for a Unix socket.
    pub peer: Option<IpAddr>,
    pub lane: Option<Lane>,
}

/// Returns the `listeners` that accept unauthenticated local clients, in order of preference. Unix
/// sockets precede TCP. Within each kind, listeners with a `lane` come last, because they are
/// intended for a specific class of mail.
pub fn list_local_listeners(listeners: &[ListenerConfig]) -> Vec<LocalListener> {
    let mut local_listeners: Vec<_> = listeners
        .iter()
        .filter_map(LocalListener::from_listener)
        .collect();
    local_listeners.sort_by_key(|listener| (listener.peer.is_some(), listener.lane.is_some()));
    local_listeners
}

/// Returns the first local listener that would accept mail from `user`.
pub fn find_listener_for_user(
    user: &SystemUser,
    listeners: &[ListenerConfig],
) -> Option<LocalListener> {
    let is_accessible = |listener: &LocalListener| match &listener.endpoint {
        Endpoint::Tcp(_) => true,
        Endpoint::Unix(socket_path) => can_access_socket(user, socket_path),
    };
    list_local_listeners(listeners)
        .into_iter()
        .find(is_accessible)
}

impl LocalListener {
    fn from_listener(listener: &ListenerConfig) -> Option<LocalListener> {
        let mut endpoint = listener.endpoint.clone();
        let mut peer = None;
        if let Endpoint::Tcp(address) = &mut endpoint {
            let loopback = match address.ip() {
                IpAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
                IpAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
            };
            if address.ip().is_unspecified() {
                address.set_ip(loopback);
            }
            peer = Some(loopback);
        }
        let accepts_local_clients = listener.tls != TlsMode::Implicit
            && endpoint.is_local()
            && listener.is_trusted_peer(peer);
        accepts_local_clients.then_some(LocalListener {
            endpoint,
            peer,
            lane: listener.lane,
        })
    }
}

/// Returns whether `user` may traverse every ancestor directory of `socket_path`. Missing
/// directories are ignored, because the relay creates them with mode 0755.
fn can_access_socket(user: &SystemUser, socket_path: &Path) -> bool {
    let find_existing_ancestor = |socket_path: &Path| {
        socket_path
            .ancestors()
            .skip(1)
            .find_map(|ancestor| ancestor.canonicalize().ok())
    };
    let Some(directory) = std::path::absolute(socket_path)
        .ok()
        .and_then(|absolute_path| find_existing_ancestor(&absolute_path))
    else {
        return false;
    };
    let can_traverse = |directory: &Path| {
        directory
            .metadata()
            .is_ok_and(|metadata| user.can_traverse(&metadata))
    };
    directory.ancestors().all(can_traverse)
}
