//! Paths, permissions and file operations of the drop directory and the quarantine directory
//! (`set-aside/`).

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use ring::rand::{SystemRandom, generate};

use super::drop_file::{self, DropEnvelope};

/// Any user may create a file, but cannot list the directory or remove another user's file (sticky
/// bit). Files inherit the service's group (setgid bit), so that the relay can read them.
const DROP_DIRECTORY_MODE: u32 = 0o3733;
/// Group-readable. Other members of the service's group cannot open the file, because they cannot
/// discover its random name.
const DROP_FILE_MODE: u32 = 0o640;
/// Lets users traverse the spool directory to reach the drop directory and the control socket. All
/// other entries in the spool directory are private.
const TRAVERSE_MODE_BITS: u32 = 0o011;
/// The extension of a file that is still being written.
const PARTIAL_EXTENSION: &str = "part";

/// The drop and quarantine directories of one spool.
#[derive(Clone)]
pub struct PickupDirectories {
    spool: PathBuf,
    pub drop: PathBuf,
    pub quarantine: PathBuf,
}

impl PickupDirectories {
    pub fn from_spool_directory(spool_directory: &Path) -> PickupDirectories {
        PickupDirectories {
            spool: spool_directory.into(),
            drop: spool_directory.join("drop"),
            quarantine: spool_directory.join("set-aside"),
        }
    }

    /// Creates the directories that are missing. If the drop directory exists, no permissions are
    /// changed, so an operator's changes persist.
    pub fn create_directories(&self) -> io::Result<()> {
        let mut builder = DirBuilder::new();
        builder
            .recursive(true)
            .mode(0o700)
            .create(&self.quarantine)?;
        if !self.drop.exists() {
            builder.create(&self.drop)?;
            fs::set_permissions(&self.drop, Permissions::from_mode(DROP_DIRECTORY_MODE))?;
            let mode = self.spool.metadata()?.mode();
            if mode & TRAVERSE_MODE_BITS != TRAVERSE_MODE_BITS {
                fs::set_permissions(
                    &self.spool,
                    Permissions::from_mode(mode | TRAVERSE_MODE_BITS),
                )?;
            }
            File::open(&self.spool)?.sync_all()?;
        }
        Ok(())
    }

    /// Writes `envelope` and `content` to a new file in the drop directory. The file is durable
    /// when this returns `Ok`.
    pub fn write_message(&self, envelope: &DropEnvelope, content: &[u8]) -> io::Result<()> {
        let final_path = self.drop.join(generate_file_name()?);
        let partial_path = final_path.with_extension(PARTIAL_EXTENSION);
        let file = File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(&partial_path)?;
        let write_and_rename = || {
            // Without the setgid bit the file belongs to the user's own group, and must not become
            // group-readable.
            if file.metadata()?.gid() == self.drop.metadata()?.gid() {
                file.set_permissions(Permissions::from_mode(DROP_FILE_MODE))?;
            }
            drop_file::write_drop_file(&file, envelope, content)?;
            file.sync_all()?;
            fs::rename(&partial_path, &final_path)
        };
        // If the removal also fails, the relay later quarantines the partial file.
        write_and_rename().inspect_err(|_| drop(fs::remove_file(&partial_path)))?;
        match File::open(&self.drop) {
            Ok(directory) => directory.sync_all(),
            // Syncing a directory requires read permission on it, so sync the whole file system
            // instead.
            Err(_) => Ok(rustix::fs::syncfs(&file)?),
        }
    }

    /// Removes `file_name` from the drop directory and syncs the directory, so that the file cannot
    /// reappear after a power failure.
    pub fn remove_drop_file(&self, file_name: &OsStr) -> io::Result<()> {
        match fs::remove_file(self.drop.join(file_name)) {
            // The owner may have replaced the file with a directory, which the next scan
            // quarantines.
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::IsADirectory) => {
                Ok(())
            }
            result => result.and_then(|()| File::open(&self.drop)?.sync_all()),
        }
    }

    /// Moves `file_name` to the quarantine directory and returns the new path. The new name is
    /// generated, so it overwrites no file and is safe to log.
    pub fn quarantine_file(&self, file_name: &OsStr) -> io::Result<PathBuf> {
        let path = self.quarantine.join(generate_file_name()?);
        fs::rename(self.drop.join(file_name), &path).map(|()| path)
    }
}

pub fn is_partial_file(file_name: &OsStr) -> bool {
    Path::new(file_name).extension() == Some(PARTIAL_EXTENSION.as_ref())
}

/// Returns a timestamp followed by 128 random bits, so that names sort by creation time and are
/// unguessable.
fn generate_file_name() -> io::Result<String> {
    let random = generate(&SystemRandom::new())
        .map_err(|_| io::Error::other("the system random number generator failed"))?;
    let now = jiff::Timestamp::now();
    let random = u128::from_le_bytes(random.expose());
    Ok(format!(
        "{}-{random:032x}",
        now.strftime("%Y%m%dT%H%M%S%6f")
    ))
}
