//! Configuration sources, and the files that the configuration references.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use rustls::pki_types::pem::PemObject;
use secrecy::{ExposeSecret, SecretString};
use serde::de::DeserializeOwned;
use toml::Spanned;
use toml::de::{DeTable, Deserializer};

/// A configuration error. `origin` is a file name with an optional line number, or the name of an
/// environment variable.
#[derive(Debug, thiserror::Error)]
#[error("{origin}: {message}")]
pub struct ConfigError {
    pub origin: String,
    pub message: String,
}

impl ConfigError {
    pub fn new(origin: impl Display, message: impl Display) -> ConfigError {
        ConfigError {
            origin: origin.to_string(),
            message: message.to_string(),
        }
    }
}

/// TOML text, read from a file or generated from environment variables.
pub struct ConfigSource {
    pub text: String,
    /// Relative paths are resolved against this directory.
    pub base_directory: PathBuf,
    pub name: String,
    /// The environment variable that produced each line of `text`. Empty for a file.
    pub line_variables: Vec<String>,
    /// File contents supplied directly in environment variables, by variable name.
    pub variable_contents: BTreeMap<PathBuf, SecretString>,
}

impl ConfigSource {
    pub fn from_file(path: &Path) -> Result<ConfigSource, ConfigError> {
        let text = read_normalized_text(path).map_err(|error| ConfigError {
            origin: path.display().to_string(),
            message: match error.kind() {
                io::ErrorKind::NotFound => {
                    "no such file; write one with `smtp-pacer init`, or use --config".into()
                }
                _ => error.to_string(),
            },
        })?;
        Ok(ConfigSource::from_text(text, path))
    }

    pub fn from_text(text: String, path: &Path) -> ConfigSource {
        let base_directory = path.parent().unwrap_or(path).into();
        ConfigSource {
            text,
            base_directory,
            name: path.display().to_string(),
            line_variables: Vec::new(),
            variable_contents: BTreeMap::new(),
        }
    }

    pub fn parse_toml<T: DeserializeOwned>(&self) -> Result<T, ConfigError> {
        toml::from_str(&self.text).map_err(|error| self.convert_toml_error(&error))
    }

    /// Deserializes the top-level `keys` into `T`, ignoring syntax errors that affect only other
    /// keys.
    pub fn parse_partial_toml<T: DeserializeOwned>(&self, keys: &[&str]) -> Result<T, ConfigError> {
        let (table, errors) = DeTable::parse_recoverable(&self.text);
        let is_key_dropped = |key: &&str| {
            let starts_with_key =
                |line: &str| line.trim_start_matches([' ', '\t', '[']).starts_with(key);
            !table.get_ref().contains_key(*key) && self.text.lines().any(starts_with_key)
        };
        let affects_keys = |error: &&toml::de::Error| {
            let line_index = error
                .span()
                .map_or(0, |span| self.find_line_index(span.start));
            let line = self.text.lines().nth(line_index).unwrap_or_default();
            keys.iter()
                .any(|key| line.contains(key) || is_key_dropped(key))
        };
        // Only the first 20 errors are inspected: later ones are not meaningful until those are
        // fixed.
        if let Some(error) = errors.iter().take(20).find(affects_keys) {
            return Err(self.convert_toml_error(error));
        }
        T::deserialize(Deserializer::from(table)).map_err(|error| self.convert_toml_error(&error))
    }

    /// Returns `file:line`, or the variable name, for the byte `offset` in `text`.
    pub fn format_origin(&self, offset: usize) -> String {
        let line_index = self.find_line_index(offset);
        self.line_variables
            .get(line_index)
            .cloned()
            .unwrap_or_else(|| format!("{}:{}", self.name, line_index + 1))
    }

    fn find_line_index(&self, offset: usize) -> usize {
        self.text
            .bytes()
            .take(offset)
            .filter(|&byte| byte == b'\n')
            .count()
    }

    /// Builds an error with `message` at the source location of `value`.
    pub fn build_error<T>(&self, value: &Spanned<T>, message: impl Display) -> ConfigError {
        ConfigError::new(self.format_origin(value.span().start), message)
    }

    /// Converts `error` without the toml crate's source excerpt, which may contain a secret.
    fn convert_toml_error(&self, error: &toml::de::Error) -> ConfigError {
        let message = error
            .message()
            .trim()
            .replace("expected usize", "expected a non-negative integer");
        let Some(span) = error.span() else {
            return ConfigError {
                origin: self.name.clone(),
                message,
            };
        };
        // Detect common artifacts of text pasted from a web page.
        let hint = match self
            .text
            .lines()
            .nth(self.find_line_index(span.start))
            .unwrap_or_default()
        {
            line if line.starts_with("```") => "; remove the code fence",
            line if line.contains('\u{a0}') => "; this line has a no-break space, so retype it",
            line if line.contains(['“', '”', '‘', '’']) => "; use straight quotes",
            _ => "",
        };
        ConfigError {
            origin: self.format_origin(span.start),
            message: message + hint,
        }
    }

    pub fn resolve_file(&self, raw_path: Spanned<PathBuf>) -> ReferencedFile {
        let origin = self.format_origin(raw_path.span().start);
        let raw_path = raw_path.into_inner();
        // systemd's `LoadCredential` names its copy of `secrets/key` `secrets_key`.
        let credential_name = raw_path
            .to_string_lossy()
            .trim_start_matches("./")
            .replace('/', "_");
        let credential_path = env::var_os("CREDENTIALS_DIRECTORY")
            .map(|directory| Path::new(&directory).join(credential_name));
        ReferencedFile {
            variable_content: self.variable_contents.get(&raw_path).cloned(),
            path: self.base_directory.join(raw_path),
            credential_path,
            origin,
        }
    }

    /// Resolves the `certificate_file` and `key_file` keys of a table. Fails if only one is set.
    pub fn resolve_tls_identity(
        &self,
        certificate_file: Option<Spanned<PathBuf>>,
        key_file: Option<Spanned<PathBuf>>,
    ) -> Result<Option<(ReferencedFile, ReferencedFile)>, ConfigError> {
        match (certificate_file, key_file) {
            (Some(certificate), Some(key)) => Ok(Some((
                self.resolve_file(certificate),
                self.resolve_file(key),
            ))),
            (None, None) => Ok(None),
            (Some(path), None) | (None, Some(path)) => Err(self.build_error(
                &path,
                "`certificate_file` and `key_file` must be set together; add the missing key",
            )),
        }
    }
}

/// A file that the configuration references, or an environment variable that supplies its content.
#[derive(Clone, Debug)]
pub struct ReferencedFile {
    pub path: PathBuf,
    /// The value of the environment variable. If this is set, `path` is the variable's name.
    variable_content: Option<SecretString>,
    /// Path of the systemd credential copy, which may not exist.
    credential_path: Option<PathBuf>,
    origin: String,
}

impl ReferencedFile {
    pub fn build_error(&self, message: impl Display) -> ConfigError {
        ConfigError {
            origin: self.origin.clone(),
            message: match self.variable_content {
                Some(_) => message.to_string(),
                None => format!("{}: {message}", self.path.display()),
            },
        }
    }

    /// Returns `path:line` for the zero-based `line_index`, for error messages.
    pub fn format_line_origin(&self, line_index: usize) -> String {
        format!("{}:{}", self.path.display(), line_index + 1)
    }

    /// Returns the content. Falls back to the systemd credential copy only if `path` is unreadable,
    /// because systemd does not refresh that copy on a reload.
    pub fn read_text(&self) -> Result<String, ConfigError> {
        if let Some(text) = &self.variable_content {
            return Ok(text.expose_secret().into());
        }
        read_normalized_text(&self.path).or_else(|error| {
            self.read_credential_copy()
                .ok_or_else(|| self.build_error(error))
        })
    }

    fn read_credential_copy(&self) -> Option<String> {
        let copy_path = self.credential_path.as_ref()?;
        let text = read_normalized_text(copy_path).ok()?;
        let get_modified_time = |path| {
            fs::metadata(path)
                .and_then(|metadata| metadata.modified())
                .ok()
        };
        if get_modified_time(&self.path) > get_modified_time(copy_path) {
            let hint = "let the service's group read it, or restart the service";
            tracing::warn!(file = %self.path.display(), "changed but unreadable, so its old copy is used; {hint}");
        }
        Some(text)
    }

    /// Returns the PEM items of type `T`, or an error that names `item_kind` if there are none.
    pub fn read_pem_items<T: PemObject>(&self, item_kind: &str) -> Result<Vec<T>, ConfigError> {
        let items: Result<Vec<T>, _> = T::pem_slice_iter(self.read_text()?.as_bytes()).collect();
        items
            .ok()
            .filter(|items| !items.is_empty())
            .ok_or_else(|| self.build_error(format!("contains no {item_kind} in PEM format")))
    }
}

/// A referenced file that contains one password or key on a single line.
#[derive(Clone, Debug)]
pub struct SecretFile(pub ReferencedFile);

impl SecretFile {
    pub fn read_secret(&self) -> Result<SecretString, ConfigError> {
        let SecretFile(file) = self;
        match file.read_text()?.trim() {
            "" => Err(file.build_error("is empty; put the password or key in it")),
            text if text.contains(char::REPLACEMENT_CHARACTER) => {
                Err(file.build_error("is not UTF-8; convert it to UTF-8"))
            }
            text if text.contains(char::is_control) => {
                Err(file.build_error("must contain only the secret, on one line"))
            }
            text => Ok(text.into()),
        }
    }
}

fn read_normalized_text(path: &Path) -> io::Result<String> {
    let bytes = fs::read(path)?;
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}
