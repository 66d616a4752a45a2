//! Detects a spool on storage that does not survive a reboot or a container replacement.

use std::path::Path;

use rustix::fs::{AtFlags, CWD, StatxFlags, statfs, statx};

// Filesystem magic numbers from statfs(2).
const TMPFS_MAGIC: u32 = 0x0102_1994;
const RAMFS_MAGIC: u32 = 0x8584_58f6;
const OVERLAYFS_MAGIC: u32 = 0x794c_7630;

/// Returns a warning if `spool_path` is in memory or on a container's writable layer.
pub fn detect_ephemeral_spool(spool_path: &Path) -> Option<String> {
    let spool_path = std::path::absolute(spool_path).ok()?;
    let existing_ancestor = spool_path
        .ancestors()
        .find(|directory| directory.exists())?;
    let filesystem_type = statfs(existing_ancestor).ok()?.f_type as u32;
    let warning = if matches!(filesystem_type, TMPFS_MAGIC | RAMFS_MAGIC) {
        "is in memory (tmpfs), so a reboot loses queued mail; put it on a disk"
    } else if filesystem_type == OVERLAYFS_MAGIC
        || is_container()
            && get_mount_id(existing_ancestor)? == get_mount_id(Path::new("/"))?
            && !is_root_on_block_device()
    {
        "is on the container's writable layer, so replacing the container loses queued mail; \
         mount a volume there"
    } else {
        return None;
    };
    Some(format!("the spool {} {warning}", spool_path.display()))
}

fn is_container() -> bool {
    let marker_files = ["/.dockerenv", "/run/.containerenv"];
    marker_files
        .iter()
        .any(|marker_file| Path::new(marker_file).exists())
        || std::env::var_os("KUBERNETES_SERVICE_HOST").is_some()
}

/// Distinguishes a container from a virtual machine built from a container image, which has the
/// same marker files.
fn is_root_on_block_device() -> bool {
    let mounts = std::fs::read_to_string("/proc/self/mountinfo").unwrap_or_default();
    // Per proc(5), match a filesystem root that is mounted at / from a device.
    mounts
        .lines()
        .any(|line| line.contains(" / / ") && line.contains(" /dev/"))
}

fn get_mount_id(path: &Path) -> Option<u64> {
    let attributes = statx(CWD, path, AtFlags::empty(), StatxFlags::MNT_ID).ok()?;
    (attributes.stx_mask & StatxFlags::MNT_ID.bits() != 0).then_some(attributes.stx_mnt_id)
}
