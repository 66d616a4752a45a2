//! The size parameters of a spool.

use std::num::NonZeroUsize;

/// The default of [`SpoolOptions::max_outbox_bytes`].
pub const DEFAULT_MAX_OUTBOX_BYTES: u64 = 16 << 20;

/// Size parameters for [`Spool::open_with_options`](crate::Spool::open_with_options). None is part
/// of the stored format, so they may differ each time that a spool is opened.
#[derive(Clone, Copy, Debug)]
pub struct SpoolOptions {
    /// The size in bytes at which the journal starts a new segment.
    pub segment_size: u64,
    /// The maximum number of index entries in one page of a scan.
    pub max_scan_page_messages: NonZeroUsize,
    /// The number of cached index pages at which the cache is written back.
    pub max_cached_pages: usize,
    /// The maximum outbox size in bytes. Above it, the oldest events are dropped.
    pub max_outbox_bytes: u64,
}

impl Default for SpoolOptions {
    fn default() -> SpoolOptions {
        SpoolOptions {
            segment_size: 32 << 20,
            max_scan_page_messages: const { NonZeroUsize::new(1024).unwrap() },
            max_cached_pages: 1024,
            max_outbox_bytes: DEFAULT_MAX_OUTBOX_BYTES,
        }
    }
}
