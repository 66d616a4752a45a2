//! The file in the spool directory that stores a rotated refresh token.

use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, fchown};
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use ring::digest::{SHA256, digest};
use secrecy::{ExposeSecret, SecretString};

/// Returns the path in `directory` of the token that was derived from `configured_token`. The
/// filename is a hash of `configured_token`, so a newly configured token matches no saved file.
pub fn build_token_path(directory: &Path, configured_token: &SecretString) -> PathBuf {
    let token_digest = digest(&SHA256, configured_token.expose_secret().as_bytes());
    let token_hash = BASE64_URL_SAFE_NO_PAD.encode(&token_digest.as_ref()[..12]);
    directory.join(format!("oauth-{token_hash}.token"))
}

/// Atomically replaces `path` with `token`. The file is readable only by the owner of `directory`,
/// even if root wrote it by running `check`.
pub fn save_refresh_token(directory: &Path, path: &Path, token: &str) -> io::Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(directory)?;
    let mut file = tempfile::NamedTempFile::new_in(directory)?;
    if rustix::process::geteuid().is_root() {
        fchown(&file, Some(directory.metadata()?.uid()), None)?;
    }
    file.write_all(token.as_bytes())?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    fs::File::open(directory)?.sync_all()
}
