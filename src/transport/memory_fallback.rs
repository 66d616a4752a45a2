//! Buffers outgoing data in memory if its temporary file cannot be written. Delivery must continue
//! on a full disk, because it frees disk space.

use std::fmt::Display;

/// Returns the value in `file_result`. If it is an error, logs a warning that names `description`
/// and returns the result of `buffer_in_memory`.
pub fn fall_back_to_memory<T>(
    file_result: Result<T, impl Display>,
    description: &str,
    buffer_in_memory: impl FnOnce() -> T,
) -> T {
    file_result.unwrap_or_else(|error| {
        tracing::warn!(%error, "cannot write {description} to a temporary file; buffering it in memory");
        buffer_in_memory()
    })
}
