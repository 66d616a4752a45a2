//! Stores small values that belong to no message, including the scheduler's saved state.

use std::sync::Arc;

use scheduler::{SavedState, StateChange};
use spool::{LogSequenceNumber, Result, Spool};

use super::codec::{cbor, state};

/// The spool's key-value metadata, encoded as CBOR.
pub struct MetadataStore {
    spool: Arc<Spool>,
}

impl MetadataStore {
    pub(super) fn new(spool: Arc<Spool>) -> MetadataStore {
        MetadataStore { spool }
    }

    /// Decodes the value of `key`. `T` should have numbered CBOR fields, so that fields can be
    /// added later.
    pub fn get_metadata<T: for<'a> minicbor::Decode<'a, ()>>(
        &self,
        key: &str,
    ) -> Result<Option<T>> {
        let bytes = self.spool.get_metadata(key);
        Ok(bytes.map(|bytes| minicbor::decode(&bytes)).transpose()?)
    }

    pub fn set_metadata(&self, key: &str, value: &impl minicbor::Encode<()>) -> LogSequenceNumber {
        self.spool
            .set_metadata(key.into(), Some(cbor::encode_cbor(value)))
    }

    pub fn remove_metadata(&self, key: &str) -> LogSequenceNumber {
        self.spool.set_metadata(key.into(), None)
    }

    /// Returns the keys that start with `prefix`.
    pub fn list_metadata_keys(&self, prefix: &str) -> Vec<String> {
        let entries = self.spool.list_metadata(prefix);
        entries.into_iter().map(|(key, _)| key).collect()
    }

    pub fn load_saved_state(&self) -> Result<SavedState> {
        state::load_state(&self.spool)
    }

    pub fn save_state_change(&self, change: &StateChange) -> LogSequenceNumber {
        state::save_state_change(&self.spool, change)
    }
}
