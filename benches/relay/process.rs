//! Reads process statistics from Linux's `/proc`.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

pub fn read_resident_bytes(pid: u32) -> Result<u64> {
    Ok(read_status_field(format!("/proc/{pid}"), "VmRSS:")? << 10)
}

pub fn read_peak_resident_bytes(pid: u32) -> Result<u64> {
    Ok(read_status_field(format!("/proc/{pid}"), "VmHWM:")? << 10)
}

/// Returns the number of voluntary context switches of each running thread of `pid`, by thread ID.
pub fn count_context_switches(pid: u32) -> Result<HashMap<OsString, u64>> {
    let threads = fs::read_dir(format!("/proc/{pid}/task"))?.flatten();
    let read_switch_count = |thread: fs::DirEntry| {
        Some((
            thread.file_name(),
            read_status_field(thread.path(), "voluntary_ctxt_switches:").ok()?,
        ))
    };
    Ok(threads.filter_map(read_switch_count).collect())
}

fn read_status_field(directory: impl AsRef<Path>, name: &str) -> Result<u64> {
    let status = fs::read_to_string(directory.as_ref().join("status"))?;
    let value = status
        .lines()
        .find_map(|line| line.strip_prefix(name)?.split_whitespace().next());
    Ok(value
        .with_context(|| format!("the process status has no field {name}"))?
        .parse()?)
}
