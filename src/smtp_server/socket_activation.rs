//! Matches the sockets inherited from systemd to the configured listeners.

use std::collections::HashMap;
use std::fmt::Display;

use listenfd::ListenFd;

use super::socket::ListenSocket;
use crate::config::{ConfigError, Endpoint, ListenerConfig};

/// Returns the sockets inherited from systemd, keyed by the endpoint of the matching entry of
/// `listeners`. Fails if a socket matches no listener.
pub fn take_systemd_sockets(
    listeners: &[ListenerConfig],
) -> Result<HashMap<Endpoint, ListenSocket>, ConfigError> {
    let mut listen_fds = ListenFd::from_env();
    let socket_count = listen_fds.len();
    let take_socket = |index| {
        let socket =
            ListenSocket::from_inherited_fd(&mut listen_fds, index).map_err(build_systemd_error)?;
        match listeners
            .iter()
            .find(|listener| socket.is_bound_to(&listener.endpoint))
        {
            Some(listener) => Ok((listener.endpoint.clone(), socket)),
            None => Err(build_unmatched_socket_error(&socket.address)),
        }
    };
    (0..socket_count).map(take_socket).collect()
}

/// Returns the error for a systemd socket whose `address` matches no configured listener.
pub fn build_unmatched_socket_error(address: &Endpoint) -> ConfigError {
    build_systemd_error(format!(
        "no [[listen]] has the address {address}; add one, or change ListenStream"
    ))
}

fn build_systemd_error(reason: impl Display) -> ConfigError {
    ConfigError {
        origin: "a socket from systemd".into(),
        message: reason.to_string(),
    }
}
