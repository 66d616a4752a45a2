//! Prevents a crash from causing a drop file to be imported twice.
//!
//! Storing the message and removing its file are not atomic. A checkpoint in the spool's metadata
//! therefore first records the file name and the id of the message. After a crash, the checkpoint
//! determines whether the message was stored.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use minicbor::{Decode, Encode};
use scheduler::Message;

use super::directories::PickupDirectories;
use crate::storage::{MessageStore, MetadataStore};

const METADATA_KEY: &str = "drop";

/// The progress of the most recent import.
#[derive(Encode, Decode)]
enum PickupCheckpoint {
    #[n(0)]
    Idle,
    #[n(1)]
    Storing {
        #[n(0)]
        file_name: Vec<u8>,
        #[n(1)]
        id: String,
        /// The `Message-ID`. It distinguishes this message from a later one, because an `id` that
        /// was never stored is reused.
        #[n(2)]
        message_id: String,
    },
    /// The message was stored. It may since have been delivered and removed from the spool.
    #[n(2)]
    Stored {
        #[n(0)]
        file_name: Vec<u8>,
    },
}

/// Records the progress of the current import in the spool.
#[derive(Clone)]
pub struct PickupCheckpointStore {
    store: Arc<MessageStore>,
    metadata: Arc<MetadataStore>,
}

impl PickupCheckpointStore {
    pub fn new(store: Arc<MessageStore>, metadata: Arc<MetadataStore>) -> PickupCheckpointStore {
        PickupCheckpointStore { store, metadata }
    }

    /// Completes an import that a crash interrupted. Must be called before any message can be
    /// removed from the spool.
    pub fn recover_interrupted_import(&self, spool_directory: &Path) {
        if let Err(error) =
            self.resolve_checkpoint(&PickupDirectories::from_spool_directory(spool_directory))
        {
            tracing::warn!(
                error = format!("{error:#}"),
                "cannot recover an interrupted import from the drop directory"
            );
        }
    }

    /// Records that `file_name` is about to be stored as `message`. The journal preserves write order,
    /// so the checkpoint is durable no later than the message.
    pub(super) fn record_import_started(&self, file_name: &OsStr, message: &Message) {
        let checkpoint = PickupCheckpoint::Storing {
            file_name: file_name.as_bytes().into(),
            id: message.id.to_string(),
            message_id: message.header_summary.message_id.clone(),
        };
        self.metadata.set_metadata(METADATA_KEY, &checkpoint);
    }

    /// Records that the message from `file_name` is in the spool.
    pub(super) fn record_message_stored(&self, file_name: &OsStr) {
        let file_name = file_name.as_bytes().into();
        self.metadata
            .set_metadata(METADATA_KEY, &PickupCheckpoint::Stored { file_name });
    }

    /// Removes the checkpoint's drop file if its message was stored, then resets the checkpoint. No
    /// other file may be imported until this succeeds.
    pub(super) fn resolve_checkpoint(&self, directories: &PickupDirectories) -> Result<()> {
        match self.metadata.get_metadata(METADATA_KEY)? {
            None | Some(PickupCheckpoint::Idle) => return Ok(()),
            Some(PickupCheckpoint::Stored { file_name }) => {
                directories.remove_drop_file(OsStr::from_bytes(&file_name))?;
            }
            Some(PickupCheckpoint::Storing {
                file_name,
                id,
                message_id,
            }) => {
                let stored_message = self
                    .store
                    .load_message(id.parse().map_err(anyhow::Error::msg)?)?;
                if stored_message
                    .is_some_and(|message| message.header_summary.message_id == message_id)
                {
                    self.record_message_stored(OsStr::from_bytes(&file_name));
                    return self.resolve_checkpoint(directories);
                }
            }
        }
        self.metadata
            .set_metadata(METADATA_KEY, &PickupCheckpoint::Idle);
        Ok(())
    }
}
