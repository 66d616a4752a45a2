//! Measures several relays concurrently, each with its own provider.

use std::thread;

use anyhow::{Result, anyhow};

use crate::report;

/// Calls `measure` for each of `targets` on its own thread, and prints one table row for each, in
/// order: the cells from `get_labels`, then those from `measure`.
pub fn print_concurrent_measurements<T: Sync, const CELL_COUNT: usize>(
    targets: &[T],
    get_labels: impl Fn(&T) -> Vec<&str>,
    measure: impl Fn(&T) -> Result<[String; CELL_COUNT]> + Sync,
) -> Result<()> {
    thread::scope(|scope| {
        let handles: Vec<_> = targets
            .iter()
            .map(|target| scope.spawn(|| measure(target)))
            .collect();
        for (target, handle) in targets.iter().zip(handles) {
            let labels = get_labels(target);
            let cells = handle
                .join()
                .map_err(|_| anyhow!("the measurement of {labels:?} panicked"))??;
            report::print_row(&[&labels[..], &cells.each_ref().map(String::as_str)].concat());
        }
        Ok(())
    })
}
