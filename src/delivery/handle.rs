//! Starts the delivery thread, and lets other threads send commands to it.

use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result};
use scheduler::{MessageId, SchedulerEvent};
use spool::LogSequenceNumber;
use tokio::runtime::Builder;
use tokio::sync::{mpsc, oneshot};

use super::clients::DeliveryClients;
use super::command::{DeliveryEstimate, DriverCommand, DriverCondition, EditRequest, EditSummary};
use super::driver::{Driver, DriverResources};
use super::snapshot::DeliverySnapshot;
use crate::config::Config;
use crate::intake::AcceptedEventReceiver;

const STOPPED_MESSAGE: &str = "delivery has stopped";

/// Handle to the delivery thread. The thread exits when the handle is dropped.
pub struct DeliveryHandle {
    command_sender: mpsc::UnboundedSender<DriverCommand>,
}

impl DeliveryHandle {
    /// Starts the delivery thread. If `clients` is `None`, it sends nothing and only serves queue
    /// queries and edits.
    pub fn spawn_thread(
        resources: DriverResources,
        accepted_receiver: AcceptedEventReceiver,
        config: Arc<Config>,
        clients: Option<DeliveryClients>,
    ) -> Result<DeliveryHandle> {
        let (command_sender, command_receiver) = mpsc::unbounded_channel();
        let (started_sender, started_receiver) = std::sync::mpsc::channel();
        let thread_main = move || -> Result<()> {
            let runtime = Builder::new_current_thread().enable_all().build()?;
            let driver = runtime.block_on(async { Driver::new(resources, config, clients) })?;
            started_sender.send(())?;
            runtime.block_on(driver.run_event_loop(accepted_receiver, command_receiver));
            // A blocked DNS lookup must not prevent the thread from exiting.
            runtime.shutdown_background();
            Ok(())
        };
        let thread = thread::Builder::new()
            .name("delivery".into())
            .spawn(thread_main)?;
        if started_receiver.recv().is_err() {
            thread.join().ok().context(STOPPED_MESSAGE)??;
        }
        Ok(DeliveryHandle { command_sender })
    }

    /// Applies a reloaded `config`. It neither refills a quota nor shortens a provider's delay.
    pub async fn apply_config(&self, config: Arc<Config>, clients: DeliveryClients) -> Result<()> {
        self.send_command(|reply| DriverCommand::Configure {
            config,
            clients,
            reply,
        })
        .await
    }

    pub async fn take_snapshot(&self) -> Result<DeliverySnapshot> {
        self.send_command(DriverCommand::TakeSnapshot).await
    }

    /// Returns one estimate for each of `ids`, in the same order.
    pub async fn estimate_delivery(&self, ids: Vec<MessageId>) -> Result<Vec<DeliveryEstimate>> {
        self.send_command(|reply| DriverCommand::EstimateDelivery { ids, reply })
            .await
    }

    /// Applies `request`. Also returns the sequence number that covers the resulting spool changes.
    pub async fn edit_messages(
        &self,
        request: EditRequest,
    ) -> Result<(EditSummary, LogSequenceNumber)> {
        Ok(self
            .send_command(|reply| DriverCommand::EditMessages { request, reply })
            .await??)
    }

    pub async fn is_paused(&self) -> Result<bool> {
        self.send_command(DriverCommand::IsPaused).await
    }

    /// Passes `event` to the scheduler. Returns the sequence number that covers the resulting spool
    /// changes.
    pub async fn send_event(&self, event: SchedulerEvent) -> Result<LogSequenceNumber> {
        self.send_command(|reply| DriverCommand::HandleEvent { event, reply })
            .await
    }

    /// Stops starting submissions. Those in flight continue.
    pub async fn stop_sending(&self) -> Result<()> {
        self.send_command(DriverCommand::StopSending).await
    }

    /// Closes all upstream connections, and waits until they are closed.
    pub async fn close_connections(&self) -> Result<()> {
        Ok(self
            .send_command(DriverCommand::CloseConnections)
            .await?
            .await?)
    }

    /// Waits until `condition` holds at the end of an iteration of the event loop.
    pub async fn wait_until(&self, condition: DriverCondition) -> Result<()> {
        self.send_command(|reply| DriverCommand::WaitUntil { condition, reply })
            .await
    }

    /// Sends the command that `build_command` makes from a reply channel, and awaits the reply.
    async fn send_command<T>(
        &self,
        build_command: impl FnOnce(oneshot::Sender<T>) -> DriverCommand,
    ) -> Result<T> {
        let (reply_sender, reply_receiver) = oneshot::channel();
        self.command_sender
            .send(build_command(reply_sender))
            .ok()
            .context(STOPPED_MESSAGE)?;
        reply_receiver.await.context(STOPPED_MESSAGE)
    }
}
