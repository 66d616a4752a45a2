//! Serves one mock HTTP API on a dedicated thread, applies its script, and records each request.

use std::collections::HashMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use axum::Router;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::response::{AppendHeaders, IntoResponse};
use axum::serve::Listener;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use super::http_message::{MockApiAction, MockApiRequest, MockApiResponse};
use super::state::{MockApiDefinition, MockApiState};
use crate::server_thread::ServerThread;
use crate::{MockProvider, MockQuota};

/// A running mock HTTP API. Dropping it stops the server.
pub struct MockApi {
    pub address: SocketAddr,
    service: Arc<Mutex<MockApiService>>,
    _server: ServerThread,
}

struct MockApiService {
    definition: MockApiDefinition,
    state: MockApiState,
    script: Box<dyn FnMut(&MockApiRequest) -> MockApiAction + Send>,
    requests: Vec<MockApiRequest>,
}

impl MockApi {
    /// Starts an HTTPS server for `definition` with the certificate of `provider`. `batch_quota`
    /// is Bird's `email_batch` quota.
    pub fn start_server(
        definition: impl Into<MockApiDefinition>,
        provider: &MockProvider,
        batch_quota: Option<MockQuota>,
    ) -> Result<MockApi> {
        let state = MockApiState {
            provider: provider.context.clone(),
            batch_quota,
            cached_responses: HashMap::new(),
        };
        let service = MockApiService {
            definition: definition.into(),
            state,
            script: Box::new(|_| MockApiAction::Default),
            requests: Vec::new(),
        };
        let service = Arc::new(Mutex::new(service));
        let router = Router::new()
            .fallback(serve_request)
            .layer(DefaultBodyLimit::disable())
            .with_state(service.clone());

        let socket = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        socket.set_nonblocking(true)?;
        let address = socket.local_addr()?;
        let server = ServerThread::spawn_server(|| {
            let listener = MockTlsListener {
                socket: TcpListener::from_std(socket)?,
                acceptor: provider.context.acceptor.clone(),
            };
            Ok(axum::serve(listener, router).into_future())
        })?;
        Ok(MockApi {
            address,
            service,
            _server: server,
        })
    }

    /// Returns the TOML keys that select this API and `transport`. Append them to the provider's
    /// `[[upstream]]` table, which must set `ca_file`.
    pub fn format_upstream_keys(&self, transport: &str) -> String {
        let preset = lock_service(&self.service).definition.preset;
        format!(
            "provider = '{preset}'\ntransport = '{transport}'\napi_url = 'https://{}'\n",
            self.address
        )
    }

    /// Replaces the script. `script` runs with the service lock held, so it must not call this API.
    pub fn set_script(
        &self,
        script: impl FnMut(&MockApiRequest) -> MockApiAction + Send + 'static,
    ) {
        lock_service(&self.service).script = Box::new(script);
    }

    pub fn get_requests(&self) -> Vec<MockApiRequest> {
        lock_service(&self.service).requests.clone()
    }
}

fn lock_service(service: &Mutex<MockApiService>) -> MutexGuard<'_, MockApiService> {
    service.lock().unwrap_or_else(PoisonError::into_inner)
}

async fn serve_request(
    State(service): State<Arc<Mutex<MockApiService>>>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    body: Bytes,
) -> impl IntoResponse {
    let request = MockApiRequest {
        method: method.to_string(),
        path: uri.path().into(),
        headers,
        body,
    };
    let MockApiResponse {
        status,
        headers,
        body,
    } = lock_service(&service).handle_request(request);
    (
        StatusCode::from_u16(status).unwrap_or_default(),
        AppendHeaders(headers),
        body,
    )
}

impl MockApiService {
    fn handle_request(&mut self, request: MockApiRequest) -> MockApiResponse {
        let response = match (self.script)(&request) {
            MockApiAction::Default => self.build_default_response(&request),
            MockApiAction::Respond(response) => response,
            MockApiAction::DropResponse => {
                self.build_default_response(&request);
                MockApiResponse::new(504, "<html><h1>Gateway Timeout</h1></html>")
            }
        };
        self.requests.push(request);
        response
    }

    fn build_default_response(&mut self, request: &MockApiRequest) -> MockApiResponse {
        (self.definition.handle_request)(&mut self.state, request)
    }
}

struct MockTlsListener {
    socket: TcpListener,
    acceptor: TlsAcceptor,
}

impl Listener for MockTlsListener {
    type Io = TlsStream<TcpStream>;
    type Addr = SocketAddr;

    /// Accepts the next TLS connection, skipping clients whose handshake fails.
    async fn accept(&mut self) -> (Self::Io, SocketAddr) {
        loop {
            let (stream, address) = Listener::accept(&mut self.socket).await;
            if stream.set_nodelay(true).is_ok()
                && let Ok(stream) = self.acceptor.accept(stream).await
            {
                return (stream, address);
            }
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }
}
