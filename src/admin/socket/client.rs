//! Control client for CLI commands. It uses the daemon's control socket if a daemon is running, and
//! otherwise opens the spool in this process. The same request handler serves both cases.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use spool::MessageCounts;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;

use super::protocol::{AccessDenied, ControlRequest, ControlResponse, ControlSocketPath};
use super::server::{self, ControlServer, PeerCredentials};
use super::spool_access::{
    is_control_socket_listening, open_spool_unless_served, switch_to_spool_owner,
};
use crate::admin::status::model::RelayStatus;
use crate::admin::{AdminService, DeliveryClients};
use crate::components::RelayComponents;
use crate::config::{Config, SystemUser};
use crate::net::stream::BoxedStream;
use crate::pickup::PickupService;

/// Sends control requests to the daemon, or to a service embedded in this process.
pub struct ControlClient {
    config: Arc<Config>,
    embedded: Option<EmbeddedService>,
}

/// The admin service, run in this process on a dedicated thread. Only that thread drops root
/// privileges.
struct EmbeddedService {
    components: RelayComponents,
    admin_service: Arc<AdminService>,
    runtime: Handle,
    drain_services: Option<DrainServices>,
    shutdown_sender: oneshot::Sender<()>,
}

/// The daemon's services that `drain` also runs, because a drain can take a long time.
struct DrainServices {
    server: ControlServer,
    drop_directory: PickupService,
}

/// The responses to one request.
pub struct ResponseStream {
    stream: BufReader<BoxedStream>,
    line: String,
}

impl ControlClient {
    /// Opens the spool unless another process serves it. If `can_send` is true, the embedded
    /// service also delivers mail.
    pub async fn open_spool_or_connect(config: Config, can_send: bool) -> Result<ControlClient> {
        let config = Arc::new(config);
        if is_control_socket_listening(&config.spool)? {
            return Ok(ControlClient {
                config,
                embedded: None,
            });
        }
        let clients = can_send
            .then(|| DeliveryClients::from_config(&config))
            .transpose()?;
        let (result_sender, result_receiver) = oneshot::channel();
        let thread_config = config.clone();
        std::thread::Builder::new()
            .spawn(move || run_embedded_service(thread_config, clients, result_sender))?;
        Ok(ControlClient {
            config,
            embedded: result_receiver.await??,
        })
    }

    pub async fn send_request(&self, request: ControlRequest) -> Result<ResponseStream> {
        let Some(embedded) = &self.embedded else {
            return ResponseStream::from_daemon(&self.config.spool, request).await;
        };
        let (client_stream, server_stream) = tokio::io::duplex(256 << 10);
        let peer_credentials = PeerCredentials {
            name: SystemUser::get_current_user().to_string(),
            can_modify: true,
        };
        embedded.runtime.spawn(server::serve_connection(
            embedded.admin_service.clone(),
            None,
            Box::new(server_stream),
            peer_credentials,
        ));
        ResponseStream::from_stream(request, Box::new(client_stream)).await
    }

    pub async fn get_status(&self) -> Result<RelayStatus> {
        match self
            .send_request(ControlRequest::Status)
            .await?
            .read_response()
            .await?
        {
            Some(ControlResponse::Status(status)) => Ok(*status),
            other => bail!("unexpected response from the relay: {other:?}"),
        }
    }

    /// Closes the spool and returns its remaining message counts, or `None` if another process
    /// serves the spool.
    pub async fn close_spool(self) -> Result<Option<MessageCounts>> {
        let Some(EmbeddedService {
            components,
            admin_service,
            runtime,
            drain_services,
            shutdown_sender: _shutdown_sender,
        }) = self.embedded
        else {
            return Ok(None);
        };
        let close_task = runtime.spawn(async move {
            let mut server = None;
            if let Some(drain_services) = drain_services {
                drain_services.drop_directory.stop_pickup().await;
                server = Some(drain_services.server);
            }
            admin_service.stop_delivery().await;
            drop(server);
            components
                .close_spool()
                .map(|()| admin_service.get_message_counts())
        });
        Ok(Some(close_task.await??))
    }
}

impl ResponseStream {
    /// Sends `request` to the control socket in `spool_directory`. Never opens the spool.
    pub async fn from_daemon(
        spool_directory: &Path,
        request: ControlRequest,
    ) -> Result<ResponseStream> {
        let connect_future = async {
            let path = ControlSocketPath::from_spool_directory(spool_directory)?;
            UnixStream::connect(path.to_proc_path()).await
        };
        let stream = connect_future.await.context("the relay is not running")?;
        ResponseStream::from_stream(request, Box::new(stream)).await
    }

    async fn from_stream(
        request: ControlRequest,
        mut stream: BoxedStream,
    ) -> Result<ResponseStream> {
        let line = serde_json::to_string(&request)? + "\n";
        stream.write_all(line.as_bytes()).await?;
        Ok(ResponseStream {
            stream: BufReader::with_capacity(64 << 10, stream),
            line: String::new(),
        })
    }

    /// Returns the next response, or `None` after `Done`. `Denied` and `Error` are returned as
    /// errors.
    pub async fn read_response(&mut self) -> Result<Option<ControlResponse>> {
        self.line.clear();
        self.stream.read_line(&mut self.line).await?;
        if !self.line.ends_with('\n') {
            bail!("the relay closed the control connection before completing its response");
        }
        match serde_json::from_str(&self.line).context(
            "cannot parse the response: the running relay is a different version; restart it",
        )? {
            ControlResponse::Done => Ok(None),
            ControlResponse::Denied => bail!(AccessDenied),
            ControlResponse::Error(error) => bail!(error),
            response => Ok(Some(response)),
        }
    }
}

fn run_embedded_service(
    config: Arc<Config>,
    clients: Option<DeliveryClients>,
    result_sender: oneshot::Sender<Result<Option<EmbeddedService>>>,
) {
    let start_service = || {
        switch_to_spool_owner(&config.spool)
            .context("cannot switch to the user that owns the spool")?;
        let Some((components, accepted_receiver)) = open_spool_unless_served(&config)? else {
            return Ok(None);
        };
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let (admin_service, drain_services) = runtime.block_on(async {
            let is_sending = clients.is_some();
            let admin_service = AdminService::start_service(
                &components,
                accepted_receiver,
                config.clone(),
                clients,
            )?;
            let mut drain_services = None;
            if is_sending {
                drain_services = Some(DrainServices {
                    server: ControlServer::start_listening(
                        &config.spool,
                        admin_service.clone(),
                        None,
                    )?,
                    drop_directory: components.start_pickup(&config).await,
                });
            }
            anyhow::Ok((admin_service, drain_services))
        })?;
        Ok(Some((runtime, components, admin_service, drain_services)))
    };
    // `result_sender.send` fails only if the command was interrupted, and then the process is
    // exiting.
    match start_service() {
        Ok(Some((runtime, components, admin_service, drain_services))) => {
            let (shutdown_sender, shutdown_receiver) = oneshot::channel();
            let _ = result_sender.send(Ok(Some(EmbeddedService {
                components,
                admin_service,
                runtime: runtime.handle().clone(),
                drain_services,
                shutdown_sender,
            })));
            let _ = runtime.block_on(shutdown_receiver);
        }
        result => drop(result_sender.send(result.map(|_| None))),
    }
}
