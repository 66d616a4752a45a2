//! Builds a relay configuration from TOML fragments.

use std::fs;
use std::path::Path;

use mock_provider::MockProvider;
use toml::Table;

/// A relay configuration and the files that it refers to. Setting a key again replaces its value.
#[derive(Clone)]
pub struct ConfigBuilder {
    global_keys: Table,
    listeners: Vec<Table>,
    upstreams: Vec<Table>,
    files: Vec<(String, Vec<u8>)>,
}

impl ConfigBuilder {
    /// Creates a configuration with one listener on an ephemeral port, `provider` as the only
    /// upstream, and the spool in the relay's directory.
    pub fn new(provider: &MockProvider) -> ConfigBuilder {
        let global_keys = parse_table("spool = 'spool'\nhostname = 'relay.example.com'");
        let listeners = vec![parse_table("address = '127.0.0.1:0'")];
        ConfigBuilder {
            global_keys,
            listeners,
            upstreams: Vec::new(),
            files: Vec::new(),
        }
        .add_upstream(provider)
    }

    /// Adds `provider` as an upstream, with its TLS settings and credentials.
    pub fn add_upstream(mut self, provider: &MockProvider) -> ConfigBuilder {
        self.upstreams.push(parse_table(
            provider
                .format_upstream_table()
                .trim_start_matches("[[upstream]]"),
        ));
        self.files.extend(
            provider
                .list_upstream_files()
                .into_iter()
                .map(|(name, text)| (name, text.into())),
        );
        self
    }

    /// Adds a listener on `address`. For a second ephemeral port, use `127.0.0.2:0`.
    pub fn add_listener(mut self, address: &str) -> ConfigBuilder {
        self.listeners
            .push(parse_table(&format!("address = '{address}'")));
        self
    }

    /// Sets the top-level keys (such as `spool`) and whole tables (such as `[retry]`) in `toml`.
    pub fn with_global_keys(mut self, toml: &str) -> ConfigBuilder {
        self.global_keys.extend(parse_table(toml));
        self
    }

    /// Sets the keys in `toml` on the most recently added listener.
    pub fn with_listener_keys(mut self, toml: &str) -> ConfigBuilder {
        self.listeners.last_mut().unwrap().extend(parse_table(toml));
        self
    }

    /// Sets the keys in `toml` on the most recently added upstream.
    pub fn with_upstream_keys(mut self, toml: &str) -> ConfigBuilder {
        self.upstreams.last_mut().unwrap().extend(parse_table(toml));
        self
    }

    /// Removes `key` from the most recently added upstream.
    pub fn remove_upstream_key(mut self, key: &str) -> ConfigBuilder {
        self.upstreams.last_mut().unwrap().remove(key);
        self
    }

    /// Adds a file in the configuration directory, so that keys can refer to it by `name` alone.
    pub fn with_file(mut self, name: &str, content: impl Into<Vec<u8>>) -> ConfigBuilder {
        self.files.push((name.into(), content.into()));
        self
    }

    pub(super) fn write_files(mut self, config_path: &Path) {
        for (name, content) in self.files {
            fs::write(config_path.with_file_name(name), content).unwrap();
        }
        self.global_keys
            .insert("listen".into(), self.listeners.into());
        self.global_keys
            .insert("upstream".into(), self.upstreams.into());
        fs::write(config_path, self.global_keys.to_string()).unwrap();
    }
}

#[track_caller]
fn parse_table(toml: &str) -> Table {
    toml.parse().unwrap()
}
