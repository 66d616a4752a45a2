//! A loop-mounted file system for simulating a full disk, I/O errors and power loss.

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use crate::harness::*;

/// A mounted ext4 image. It must outlive the relay that uses it.
pub struct DiskImage(TempDir);

impl DiskImage {
    /// Creates and mounts an image of `size`, in `mkfs.ext4` syntax such as `256M`.
    pub fn with_size(size: &str) -> DiskImage {
        let disk = DiskImage(TempDir::new().unwrap());
        disk.run_script(&format!(
            "mkdir mount && mkfs.ext4 -q -m 0 -b 4096 image {size} && mount -o loop image mount"
        ));
        disk
    }

    /// Runs `script` in the directory that contains the file `image` and the mount point `mount`.
    pub fn run_script(&self, script: &str) {
        run_command(
            Command::new("sh").args(["-c", script]).current_dir(&self.0),
            "",
        )
        .expect_success();
    }

    pub fn resolve_path(&self, name: &str) -> PathBuf {
        self.0.path().join("mount").join(name)
    }

    /// Returns a configuration for `provider` with the spool on this file system.
    pub fn build_config(&self, provider: &MockProvider) -> ConfigBuilder {
        ConfigBuilder::new(provider)
            .with_global_keys(&format!("spool = {:?}", self.resolve_path("spool")))
    }

    /// Issues `EXT4_IOC_SHUTDOWN` with `EXT4_GOING_FLAGS_NOLOGFLUSH`: unsynced data is lost, and
    /// every later write or sync fails.
    pub fn shut_down_file_system(&self) {
        let ioctl = "fcntl.ioctl(os.open('mount', os.O_RDONLY), 0x8004587D, struct.pack('I', 2))";
        self.run_script(&format!("python3 -c \"import fcntl, os, struct; {ioctl}\""));
    }

    pub fn remount_image(&self) {
        self.run_script("umount mount && mount -o loop image mount");
    }

    /// Discards unsynced data, kills the daemon of `relay`, and remounts the image.
    pub fn simulate_power_loss(&self, relay: &mut TestRelay) {
        self.shut_down_file_system();
        relay.kill_daemon();
        self.remount_image();
    }

    pub fn get_free_bytes(&self) -> u64 {
        let stats = rustix::fs::statvfs(self.resolve_path("")).unwrap();
        stats.f_bavail * stats.f_frsize
    }

    /// Appends to the file `filler` until no free block remains.
    pub fn fill_free_space(&self) {
        let mut filler_file = fs::File::options()
            .create(true)
            .append(true)
            .open(self.resolve_path("filler"))
            .unwrap();
        for chunk_size in [1 << 20, 4096] {
            while filler_file.write_all(&vec![0; chunk_size]).is_ok() {}
            filler_file.sync_all().unwrap();
        }
    }
}

impl Drop for DiskImage {
    fn drop(&mut self) {
        // One test stores the image on a second file system, mounted at `small`.
        for name in ["mount", "small"] {
            run_command(
                Command::new("umount")
                    .arg("--lazy")
                    .arg(self.0.path().join(name)),
                "",
            );
        }
    }
}
