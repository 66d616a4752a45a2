//! Opens the spool, and constructs the components that live for as long as it is open.
//!
//! Only the two places that assemble a relay use this: `serve`, and a command that runs without
//! the daemon. They pass each service the components that it needs.

use std::sync::Arc;

use tokio::sync::mpsc;

use crate::clock::Clock;
use crate::config::Config;
use crate::delivery::{DeliveryClients, DeliveryHandle, DriverResources};
use crate::events::EventPublisher;
use crate::intake::{AcceptedEventReceiver, Enqueuer};
use crate::pickup::{PickupCheckpointStore, PickupService};
use crate::problem::ProblemRegistry;
use crate::storage::{self, MessageStore, MetadataStore};

/// The components that depend on an open spool.
#[derive(Clone)]
pub struct RelayComponents {
    pub store: Arc<MessageStore>,
    pub metadata: Arc<MetadataStore>,
    pub clock: Arc<Clock>,
    pub events: Arc<EventPublisher>,
    pub problems: Arc<ProblemRegistry>,
    pub enqueuer: Arc<Enqueuer>,
}

impl RelayComponents {
    /// Opens the spool of `config`, and completes any drop file import that a crash interrupted.
    /// Also returns the receiver that [`Self::spawn_delivery`] takes.
    pub fn open_spool(config: &Config) -> spool::Result<(RelayComponents, AcceptedEventReceiver)> {
        let stores = storage::open_stores(&config.spool)?;
        let clock = Arc::new(Clock::from_store(stores.metadata.clone())?);
        let problems = Arc::new(ProblemRegistry::default());
        let events = Arc::new(EventPublisher::spawn_dispatcher(
            config,
            stores.outbox,
            clock.clone(),
            problems.clone(),
        ));
        let (accepted_sender, accepted_receiver) = mpsc::unbounded_channel();
        let enqueuer = Enqueuer::new(
            stores.messages.clone(),
            clock.clone(),
            events.clone(),
            accepted_sender,
        );
        let components = RelayComponents {
            store: stores.messages,
            metadata: stores.metadata,
            clock,
            events,
            problems,
            enqueuer: Arc::new(enqueuer),
        };
        components
            .create_checkpoint_store()
            .recover_interrupted_import(&config.spool);
        Ok((components, accepted_receiver))
    }

    /// Starts the delivery thread. If `clients` is `None`, no mail is sent.
    pub fn spawn_delivery(
        &self,
        accepted_receiver: AcceptedEventReceiver,
        config: Arc<Config>,
        clients: Option<DeliveryClients>,
    ) -> anyhow::Result<DeliveryHandle> {
        let resources = DriverResources {
            store: self.store.clone(),
            metadata: self.metadata.clone(),
            clock: self.clock.clone(),
            events: self.events.clone(),
            enqueuer: self.enqueuer.clone(),
        };
        DeliveryHandle::spawn_thread(resources, accepted_receiver, config, clients)
    }

    /// Starts importing messages from the drop directory.
    pub async fn start_pickup(&self, config: &Arc<Config>) -> PickupService {
        PickupService::start_pickup(
            config,
            self.enqueuer.clone(),
            self.create_checkpoint_store(),
            self.problems.clone(),
        )
        .await
    }

    pub fn create_checkpoint_store(&self) -> PickupCheckpointStore {
        PickupCheckpointStore::new(self.store.clone(), self.metadata.clone())
    }

    /// Dispatches the remaining mail events, and records a clean shutdown.
    pub fn close_spool(&self) -> spool::Result<()> {
        self.events.stop_dispatcher();
        self.clock.persist_anchor_if_stale();
        self.store.close_journal()
    }
}
