//! A temporary directory for a relay's configuration, spool and log.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use tempfile::TempDir;

use super::provider::MockProvider;
use super::relay_process::RelayProcess;

/// The working directory of one relay under test. Dropping it deletes the directory.
pub struct TestDirectory {
    program: PathBuf,
    directory: TempDir,
}

impl TestDirectory {
    pub fn new(program: impl Into<PathBuf>) -> Result<TestDirectory> {
        Ok(TestDirectory {
            program: program.into(),
            directory: TempDir::with_prefix("smtp-pacer-")?,
        })
    }

    /// Writes a configuration with one listener, defined by `listener_keys`, and `provider` as the
    /// upstream. `extra_config` contains further upstream keys, followed by any other tables.
    pub fn write_config(
        &self,
        listener_keys: &str,
        provider: &MockProvider,
        extra_config: &str,
    ) -> Result<()> {
        for (name, content) in provider.list_upstream_files() {
            fs::write(self.join_path(&name), content)?;
        }
        let upstream = provider.format_upstream_table();
        let config = format!(
            "spool = 'spool'\n[[listen]]\n{listener_keys}\n{upstream}name = 'mock'\n{extra_config}\n"
        );
        Ok(fs::write(self.get_config_path(), config)?)
    }

    pub fn start_relay(&self) -> Result<RelayProcess> {
        RelayProcess::spawn_process(self.build_command().arg("serve"), &self.join_path("log"))
    }

    /// Builds a command that runs `program` with this directory's configuration file.
    pub fn build_command(&self) -> Command {
        let mut command = Command::new(&self.program);
        command.arg("--config").arg(self.get_config_path());
        command
    }

    pub fn get_config_path(&self) -> PathBuf {
        self.join_path("config.toml")
    }

    pub fn join_path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }
}
