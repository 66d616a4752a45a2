//! Network plumbing shared by the servers and the clients: streams, TLS and the HTTP client.

pub mod http_client;
pub mod stream;
pub mod tls;
