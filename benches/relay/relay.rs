//! The relay process under measurement.

use std::fs;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use mock_provider::{
    LoadGenerator, MockProvider, RelayProcess, TestCertificates, TestDirectory, TestMessage,
};

use crate::{process, report};

const LISTENER_KEYS: &str = "address = '127.0.0.1:0'";

/// Fields are dropped in declaration order, so the process is killed before its directory is
/// deleted.
pub struct BenchmarkRelay {
    pub process: RelayProcess,
    pub directory: TestDirectory,
}

impl BenchmarkRelay {
    /// Starts a relay that sends to `provider`. `extra_config` contains upstream keys, followed by
    /// any other tables.
    pub fn start_relay(provider: &MockProvider, extra_config: &str) -> Result<BenchmarkRelay> {
        BenchmarkRelay::start_relay_with_tls(None, provider, extra_config)
    }

    /// Like [`Self::start_relay`], but the listener offers STARTTLS if `certificates` is given.
    pub fn start_relay_with_tls(
        certificates: Option<&TestCertificates>,
        provider: &MockProvider,
        extra_config: &str,
    ) -> Result<BenchmarkRelay> {
        let directory = TestDirectory::new(env!("CARGO_BIN_EXE_smtp-pacer"))?;
        let mut listener_keys = LISTENER_KEYS.to_string();
        if let Some(certificates) = certificates {
            fs::write(
                directory.join_path("certificate"),
                &certificates.certificate,
            )?;
            fs::write(directory.join_path("key"), &certificates.key)?;
            listener_keys += "\ncertificate_file = 'certificate'\nkey_file = 'key'";
        }
        directory.write_config(&listener_keys, provider, extra_config)?;
        let relay = BenchmarkRelay::from_directory(directory)?;
        // `sendmail` reads the port from the configuration.
        let listener_keys =
            listener_keys.replace("127.0.0.1:0", &relay.process.get_tcp_address()?.to_string());
        relay
            .directory
            .write_config(&listener_keys, provider, extra_config)
            .map(|()| relay)
    }

    /// Starts a relay with the configuration and spool in `directory`.
    pub fn from_directory(directory: TestDirectory) -> Result<BenchmarkRelay> {
        Ok(BenchmarkRelay {
            process: directory.start_relay()?,
            directory,
        })
    }

    /// Starts a relay in `directory`, and prints the time until it accepts a new message with 250.
    pub fn measure_restart(label: &str, directory: TestDirectory) -> Result<BenchmarkRelay> {
        let started_at = Instant::now();
        let relay = BenchmarkRelay::from_directory(directory)?;
        relay
            .create_generator(1)?
            .send_message(TestMessage::from_number(0))?;
        relay
            .print_result(label, &report::format_seconds(started_at.elapsed()))
            .map(|()| relay)
    }

    /// Prints a table row with `label`, `result` and the relay's peak memory.
    pub fn print_result(&self, label: &str, result: &str) -> Result<()> {
        report::print_row(&[
            label,
            result,
            &report::format_mebibytes(process::read_peak_resident_bytes(self.process.get_pid())?),
        ]);
        Ok(())
    }

    pub fn kill_process(self) -> TestDirectory {
        self.directory
    }

    pub fn stop_process(self) -> Result<TestDirectory> {
        self.process.stop_process().map(|()| self.directory)
    }

    /// Rewrites the configuration file. It takes effect at the next start or reload.
    pub fn write_config(&self, provider: &MockProvider, extra_config: &str) -> Result<()> {
        self.directory
            .write_config(LISTENER_KEYS, provider, extra_config)
    }

    pub fn create_generator(&self, connection_count: usize) -> Result<LoadGenerator> {
        Ok(LoadGenerator {
            connection_count,
            ..LoadGenerator::new(self.process.get_tcp_address()?)
        })
    }

    /// Runs the subcommand `command`, and returns its standard output. Fails if its exit status is
    /// not 0.
    pub fn run_command(&self, command: &str) -> Result<String> {
        let output = self
            .directory
            .build_command()
            .args(command.split(' '))
            .output()?;
        ensure!(
            output.status.success(),
            "{command}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        Ok(String::from_utf8(output.stdout)?)
    }

    /// Returns the count called `key`, such as `queued`, from `status --json`.
    pub fn get_status_count(&self, key: &str) -> Result<u64> {
        let status: serde_json::Value = serde_json::from_str(&self.run_command("status --json")?)?;
        status[key]
            .as_u64()
            .with_context(|| format!("`status --json` has no count {key}"))
    }
}
