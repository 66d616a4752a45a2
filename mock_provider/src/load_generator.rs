//! An SMTP load generator: submits many messages over concurrent connections.

use std::cell::RefCell;
use std::net::SocketAddr;
use std::rc::Rc;

use anyhow::Result;
use tokio::task::{JoinSet, LocalSet};
use tokio_rustls::TlsConnector;

use crate::client::LoadClient;
use crate::test_message::TestMessage;

#[derive(Clone)]
pub struct LoadGenerator {
    pub address: SocketAddr,
    pub connection_count: usize,
    /// If false, each command waits for its reply.
    pub uses_pipelining: bool,
    /// If true, each message uses a new connection.
    pub reconnects_per_message: bool,
    pub starttls: Option<TlsConnector>,
}

#[derive(Debug, Default)]
#[must_use]
pub struct LoadResult {
    /// The numbers of the messages that received a 250 reply.
    pub acknowledged: Vec<usize>,
    /// The first negative reply or I/O error. Each connection stops at its own first error.
    pub error: Option<anyhow::Error>,
}

impl LoadResult {
    pub fn into_result(self) -> Result<()> {
        self.error.map_or(Ok(()), Err)
    }
}

impl LoadGenerator {
    /// Creates a generator that uses one pipelined plain-text connection to `address`.
    pub fn new(address: SocketAddr) -> LoadGenerator {
        LoadGenerator {
            address,
            connection_count: 1,
            uses_pipelining: true,
            reconnects_per_message: false,
            starttls: None,
        }
    }

    pub fn send_message(&self, message: TestMessage) -> Result<()> {
        self.send_messages([0], move |_| message.clone())
            .into_result()
    }

    /// Submits `build_message(number)` for each of `numbers`. Each idle connection takes the next
    /// number.
    pub fn send_messages(
        &self,
        numbers: impl IntoIterator<Item = usize, IntoIter: 'static>,
        build_message: impl Fn(usize) -> TestMessage + 'static,
    ) -> LoadResult {
        let runtime = match tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
        {
            Ok(runtime) => runtime,
            Err(error) => {
                return LoadResult {
                    acknowledged: Vec::new(),
                    error: Some(error.into()),
                };
            }
        };
        let messages = Rc::new(RefCell::new(
            numbers
                .into_iter()
                .map(move |number| (number, build_message(number))),
        ));
        LocalSet::new().block_on(&runtime, async {
            let mut clients = JoinSet::new();
            for _ in 0..self.connection_count {
                let generator = self.clone();
                let messages = messages.clone();
                clients.spawn_local(async move {
                    let mut acknowledged = Vec::new();
                    let error = generator
                        .run_connection(|| messages.borrow_mut().next(), &mut acknowledged)
                        .await
                        .err();
                    LoadResult {
                        acknowledged,
                        error,
                    }
                });
            }
            clients
                .join_all()
                .await
                .into_iter()
                .fold(LoadResult::default(), |mut total, result| {
                    total.acknowledged.extend(result.acknowledged);
                    LoadResult {
                        error: total.error.or(result.error),
                        ..total
                    }
                })
        })
    }

    async fn run_connection(
        &self,
        next_message: impl Fn() -> Option<(usize, TestMessage)>,
        acknowledged: &mut Vec<usize>,
    ) -> Result<()> {
        let mut idle_client = None;
        while let Some((number, message)) = next_message() {
            let mut client = match idle_client.take() {
                Some(client) => client,
                None => LoadClient::open_connection(self.address, self.starttls.as_ref()).await?,
            };
            client
                .submit_message(&message, self.uses_pipelining)
                .await?;
            acknowledged.push(number);
            if self.reconnects_per_message {
                client.send_quit().await;
            } else {
                idle_client = Some(client);
            }
        }
        if let Some(client) = idle_client {
            client.send_quit().await;
        }
        Ok(())
    }
}
