//! Handles control requests from the control socket, or from a command that opened the spool in
//! this process.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use spool::ContentReader;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use scheduler::MessageId;

use super::protocol::{AccessDenied, ControlRequest, ControlResponse, ControlSocketPath};
use crate::admin::AdminService;
use crate::admin::query::filter::MessageFilter;
use crate::admin::web::WebConsole;
use crate::config::SystemUser;
use crate::net::stream::BoxedStream;
use crate::pickup;

/// Much larger than the maximum size of a command line.
const MAX_REQUEST_BYTES: u64 = 16 << 20;
/// Request size limit for read-only peers, which must not be able to exhaust memory or connections.
const MAX_READ_ONLY_REQUEST_BYTES: u64 = 256 << 10;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
const PAGE_SIZE: usize = 512;
const CHUNK_BYTES: usize = 192 << 10;
const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);

/// Accepts connections on the control socket until dropped.
pub struct ControlServer {
    path: ControlSocketPath,
    accept_task: JoinHandle<()>,
}

impl ControlServer {
    /// Binds the control socket in `spool_directory`. The caller holds the spool lock, so an
    /// existing socket file is stale and is replaced.
    pub fn start_listening(
        spool_directory: &Path,
        admin_service: Arc<AdminService>,
        console: Option<Arc<WebConsole>>,
    ) -> io::Result<ControlServer> {
        let path = ControlSocketPath::from_spool_directory(spool_directory)?;
        let _ = fs::remove_file(path.to_proc_path());
        let listener = UnixListener::bind(path.to_proc_path())?;
        // Only the service's user, its group and root can connect.
        fs::set_permissions(path.to_proc_path(), fs::Permissions::from_mode(0o660))?;
        let accept_task = tokio::spawn(async move {
            loop {
                match listener.accept().await {
                    Ok((stream, _)) => {
                        let (admin_service, console) = (admin_service.clone(), console.clone());
                        tokio::spawn(async move {
                            let peer_credentials = PeerCredentials::from_stream(&stream).await;
                            serve_connection(
                                admin_service,
                                console,
                                Box::new(stream),
                                peer_credentials,
                            )
                            .await;
                        });
                    }
                    // Most likely a temporary shortage of file descriptors.
                    Err(_) => sleep(PROGRESS_INTERVAL).await,
                }
            }
        });
        Ok(ControlServer { path, accept_task })
    }
}

impl Drop for ControlServer {
    fn drop(&mut self) {
        self.accept_task.abort();
        let _ = fs::remove_file(self.path.to_proc_path());
    }
}

/// The client's user name and access level. Only root and the service's user can modify.
pub struct PeerCredentials {
    pub name: String,
    pub can_modify: bool,
}

impl PeerCredentials {
    async fn from_stream(stream: &UnixStream) -> PeerCredentials {
        let uid = stream.peer_cred().ok().map(|peer| peer.uid());
        // The lookup may block on a directory service.
        let lookup =
            tokio::task::spawn_blocking(move || Some(SystemUser::from_uid(uid?).to_string()));
        PeerCredentials {
            name: lookup
                .await
                .ok()
                .flatten()
                .unwrap_or("an unknown user".into()),
            can_modify: uid
                .is_some_and(|uid| uid == 0 || uid == rustix::process::geteuid().as_raw()),
        }
    }
}

/// Reads one request from `stream` and writes its responses.
pub async fn serve_connection(
    admin_service: Arc<AdminService>,
    console: Option<Arc<WebConsole>>,
    stream: BoxedStream,
    peer_credentials: PeerCredentials,
) {
    let mut session = ControlSession {
        admin_service,
        console,
        stream,
        actor: peer_credentials.name,
        can_modify: peer_credentials.can_modify,
        output: Vec::new(),
    };
    let final_response = match session.handle_request().await {
        Ok(()) => ControlResponse::Done,
        Err(error) if error.is::<AccessDenied>() => ControlResponse::Denied,
        Err(error) => ControlResponse::Error(format!("{error:#}")),
    };
    // The write fails only if the client has disconnected, so the error is ignored.
    let _ = session.send_response(final_response).await;
}

struct ControlSession {
    admin_service: Arc<AdminService>,
    /// `None` except in the daemon.
    console: Option<Arc<WebConsole>>,
    stream: BoxedStream,
    /// The client's user name, for the log and the history.
    actor: String,
    can_modify: bool,
    output: Vec<u8>,
}

impl ControlSession {
    async fn handle_request(&mut self) -> Result<()> {
        let mut line = String::new();
        let max_bytes = if self.can_modify {
            MAX_REQUEST_BYTES
        } else {
            MAX_READ_ONLY_REQUEST_BYTES
        };
        let mut reader = BufReader::new(&mut self.stream).take(max_bytes);
        timeout(REQUEST_TIMEOUT, reader.read_line(&mut line))
            .await
            .context("timed out waiting for a request")??;
        let request: ControlRequest = serde_json::from_str(&line).context(
            "cannot parse the request: the running relay is a different version; restart it",
        )?;
        ensure!(self.can_modify || request.is_read_only(), AccessDenied);
        match request {
            ControlRequest::FlushHistory => {
                self.admin_service.flush_events().await;
                Ok(())
            }
            ControlRequest::Console => {
                let error_message = "the console needs the relay to be running; start it first";
                let link = self
                    .console
                    .as_ref()
                    .context(error_message)?
                    .create_login_link(&self.actor)?;
                self.buffer_response(ControlResponse::Link(link))
            }
            ControlRequest::Ping => {
                self.admin_service.ping_scheduler().await;
                Ok(())
            }
            ControlRequest::Status => self.send_status().await,
            ControlRequest::Drain => self.handle_drain().await,
            ControlRequest::SetPaused(is_paused) => {
                self.admin_service.set_paused(is_paused, &self.actor).await
            }
            ControlRequest::ClearRetryAfter => {
                self.admin_service.clear_retry_after(&self.actor).await
            }
            ControlRequest::List(filter) => self.send_entries(filter, false).await,
            ControlRequest::Export(filter) => self.send_entries(filter, true).await,
            ControlRequest::Top(filter, limit) => self.buffer_response(ControlResponse::Top(
                self.admin_service
                    .compute_top_report(&filter, limit)
                    .await?,
            )),
            ControlRequest::Count(edit, filter) => self.buffer_response(ControlResponse::Ids(
                self.admin_service
                    .count_editable_messages(edit, &filter, usize::MAX)
                    .await?
                    .1,
            )),
            ControlRequest::Apply(edit, filter) => self.buffer_response(ControlResponse::Applied(
                self.admin_service
                    .apply_edit(edit, &filter, &self.actor)
                    .await?,
            )),
        }
    }

    async fn handle_drain(&mut self) -> Result<()> {
        self.admin_service.flush_deferred(&self.actor).await?;
        let admin_service = self.admin_service.clone();
        let mut queue_empty = pin!(async {
            pickup::wait_until_imported(&admin_service.get_config().spool).await;
            admin_service.wait_until_empty().await;
        });
        self.send_status().await?;
        while timeout(PROGRESS_INTERVAL, &mut queue_empty).await.is_err() {
            self.send_status().await?;
        }
        self.send_status().await
    }

    async fn send_entries(&mut self, filter: MessageFilter, with_content: bool) -> Result<()> {
        let mut next_id = Some(MessageId::default());
        while let Some(start_id) = next_id {
            let page = self
                .admin_service
                .list_messages(&filter, start_id, PAGE_SIZE)
                .await?;
            next_id = page.next_id;
            for entry in page.entries {
                if !with_content {
                    self.buffer_response(ControlResponse::Entry(entry.into()))?;
                } else if let Some(content) = self
                    .admin_service
                    .open_content(entry.id.parse().map_err(anyhow::Error::msg)?)?
                {
                    self.buffer_response(ControlResponse::Entry(entry.into()))?;
                    self.send_content(content).await?;
                }
            }
            self.flush_output().await?;
        }
        Ok(())
    }

    /// Sends `content` in chunks. A corrupt message is truncated, with no empty final chunk, and
    /// the export continues.
    async fn send_content(&mut self, mut content: ContentReader) -> Result<()> {
        while let Ok(chunk) = content.read_chunk(CHUNK_BYTES) {
            self.buffer_response(ControlResponse::Content(BASE64_STANDARD.encode(&chunk)))?;
            if chunk.is_empty() {
                break;
            } else if self.output.len() >= CHUNK_BYTES {
                self.flush_output().await?;
            }
        }
        Ok(())
    }

    async fn send_status(&mut self) -> Result<()> {
        self.send_response(ControlResponse::Status(
            self.admin_service.get_status().await?.into(),
        ))
        .await
    }

    async fn send_response(&mut self, response: ControlResponse) -> Result<()> {
        self.buffer_response(response)?;
        self.flush_output().await
    }

    fn buffer_response(&mut self, response: ControlResponse) -> Result<()> {
        serde_json::to_writer(&mut self.output, &response)?;
        self.output.push(b'\n');
        Ok(())
    }

    async fn flush_output(&mut self) -> Result<()> {
        self.stream.write_all(&self.output).await?;
        self.output.clear();
        Ok(())
    }
}
