//! Allocates message buffers whose memory is returned to the operating system when they are freed.

const MAX_SMALL_BUFFER_SIZE: usize = 1 << 20;
/// glibc always serves an allocation of this size with `mmap`. It may retain a smaller freed block
/// in a per-thread arena. Capacity that is never written uses no physical memory.
const MIN_MMAP_ALLOCATION_SIZE: usize = 33 << 20;

/// Returns an empty vector with a capacity of at least `size` bytes.
pub fn allocate_message_buffer(size: usize) -> Vec<u8> {
    Vec::with_capacity(if size > MAX_SMALL_BUFFER_SIZE {
        size.max(MIN_MMAP_ALLOCATION_SIZE)
    } else {
        size
    })
}
