//! Typed access to the spool. No other module of the daemon uses [`Spool`] directly.
//!
//! The three stores share one journal, so their changes become durable in the order of the calls.

mod codec;
mod message_store;
mod metadata_store;
mod migration_v1;
mod outbox_store;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::sync::Arc;

use spool::Spool;

pub use message_store::MessageStore;
pub use metadata_store::MetadataStore;
pub use outbox_store::OutboxStore;

/// The stores of one spool.
pub struct Stores {
    pub messages: Arc<MessageStore>,
    pub metadata: Arc<MetadataStore>,
    pub outbox: Arc<OutboxStore>,
}

/// Opens or creates the spool at `path`, and migrates it if it has an earlier format.
pub fn open_stores(path: &Path) -> spool::Result<Stores> {
    let spool = Arc::new(Spool::open_directory(path, migration_v1::MIGRATION)?);
    Ok(Stores {
        messages: Arc::new(MessageStore::new(spool.clone())),
        metadata: Arc::new(MetadataStore::new(spool.clone())),
        outbox: Arc::new(OutboxStore::new(spool)),
    })
}
