//! Login names and password hashes, from a TOML table or a file of `name:hash` lines.

use std::collections::BTreeMap;
use std::path::PathBuf;

use argon2::password_hash::phc::PasswordHash;
use toml::Spanned;

use super::source::{ConfigError, ConfigSource};

/// Merges `table` and `file` into a map from login name to password hash. Fails on a duplicate name
/// or an invalid hash.
pub fn load_logins(
    table: BTreeMap<String, Spanned<String>>,
    file: Option<Spanned<PathBuf>>,
    source: &ConfigSource,
) -> Result<BTreeMap<String, String>, ConfigError> {
    let logins = table.into_iter().map(|login| validate_login(login, source));
    let mut logins = logins.collect::<Result<BTreeMap<_, _>, _>>()?;
    let Some(file) = file.map(|path| source.resolve_file(path)) else {
        return Ok(logins);
    };
    for (line_index, line) in file.read_text()?.lines().map(str::trim).enumerate() {
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let build_error = |message| ConfigError {
            origin: file.format_line_origin(line_index),
            message,
        };
        // The error must not quote the line, which may contain a plaintext password by mistake.
        let login = line
            .rsplit_once(':')
            .filter(|(_, hash)| is_argon2_hash(hash.trim()));
        let (name, hash) = login.ok_or_else(|| {
            build_error("expected `name:hash`, with a hash from `smtp-pacer hash-password`".into())
        })?;
        if logins
            .insert(name.trim().into(), hash.trim().into())
            .is_some()
        {
            return Err(build_error(format!("{name:?} is listed twice; remove one")));
        }
    }
    // With no logins, a loopback listener would trust every client.
    if logins.is_empty() {
        return Err(file.build_error("contains no logins; add a `name:hash` line"));
    }
    Ok(logins)
}

fn validate_login(
    (name, hash): (String, Spanned<String>),
    source: &ConfigSource,
) -> Result<(String, String), ConfigError> {
    let text = hash.get_ref().trim();
    if !is_argon2_hash(text) {
        let hint = format!("{name:?} needs a password hash; run `smtp-pacer hash-password`");
        return Err(source.build_error(&hash, hint));
    }
    Ok((name, text.into()))
}

fn is_argon2_hash(text: &str) -> bool {
    text.starts_with("$argon2") && PasswordHash::new(text).is_ok_and(|parsed| parsed.hash.is_some())
}
