//! Runs the real binary in a temporary directory.

use std::fs::{self, Permissions};
use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use mock_provider::{LoadGenerator, RelayProcess, TestMessage};
use rustix::process::{Pid, Resource, Rlimit, Signal, prlimit};
use serde_json::Value;
use tempfile::TempDir;

use super::client::TestClient;
use super::command::{BINARY, CommandOutput, run_command};
use super::config_builder::ConfigBuilder;
use super::polling::wait_until;

/// A temporary directory with a configuration file, and the daemon that runs from it.
///
/// Dropping it kills the daemon. During a panic, it also prints the last 100 lines of the log.
pub struct TestRelay {
    daemon: Option<RelayProcess>,
    directory: TempDir,
}

impl TestRelay {
    /// Writes `config` to a new temporary directory and starts the daemon.
    pub fn start_daemon(config: ConfigBuilder) -> TestRelay {
        let mut relay = TestRelay::new(config);
        relay.restart_daemon();
        relay
    }

    /// Like [`Self::start_daemon`], but then pauses sending.
    pub fn start_paused_daemon(config: ConfigBuilder) -> TestRelay {
        let relay = TestRelay::start_daemon(config);
        relay.pause_sending();
        relay
    }

    /// Writes `config` to a new temporary directory without starting the daemon.
    pub fn new(config: ConfigBuilder) -> TestRelay {
        let relay = TestRelay {
            daemon: None,
            directory: TempDir::new().unwrap(),
        };
        relay.write_config(config);
        relay
    }

    /// Starts the daemon, after a graceful shutdown if it is running. Ephemeral ports change.
    pub fn restart_daemon(&mut self) {
        self.restart_with_command(&mut self.build_command(&["serve"]));
    }

    /// Like [`Self::restart_daemon`], but starts the daemon with `serve_command`.
    pub fn restart_with_command(&mut self, serve_command: &mut Command) {
        if self.daemon.is_some() {
            self.stop_daemon();
        }
        self.daemon =
            Some(RelayProcess::spawn_process(serve_command, &self.resolve_path("log")).unwrap());
    }

    /// Starts the daemon and returns a closure that sets its `RLIMIT_FSIZE` in bytes (`None` for no
    /// limit).
    pub fn restart_with_file_size_limit(&mut self) -> impl Fn(Option<u64>) + use<> {
        // With SIGXFSZ ignored, a write beyond the limit returns an error and does not kill the
        // process.
        self.restart_with_command(
            Command::new("sh")
                .args(["-c", r#"trap '' XFSZ; exec "$0" serve"#, BINARY])
                .env("SMTP_PACER_CONFIG", self.get_config_path()),
        );
        let daemon_pid = Pid::from_raw(self.daemon().get_pid() as i32).unwrap();
        move |max_bytes| {
            let limit = Rlimit {
                current: max_bytes,
                maximum: None,
            };
            prlimit(Some(daemon_pid), Resource::Fsize, limit).unwrap();
        }
    }

    /// Sends SIGTERM and asserts that the daemon exits with code 0.
    pub fn stop_daemon(&mut self) {
        self.daemon.take().unwrap().stop_process().unwrap();
    }

    /// Terminates the daemon with SIGKILL.
    pub fn kill_daemon(&mut self) {
        self.daemon.take().unwrap();
    }

    pub fn send_signal(&mut self, signal: Signal) {
        self.daemon.as_mut().unwrap().send_signal(signal).unwrap();
    }

    /// Waits for the daemon to exit and returns its exit code.
    pub fn wait_for_exit(&mut self) -> Option<i32> {
        self.daemon.take().unwrap().wait_for_exit().unwrap().code()
    }

    pub fn write_config(&self, config: ConfigBuilder) {
        config.write_files(&self.get_config_path());
    }

    /// Writes `config`, sends SIGHUP, and returns whether the reload succeeded.
    pub fn reload_config(&mut self, config: ConfigBuilder) -> bool {
        self.write_config(config);
        self.send_sighup()
    }

    /// Sends SIGHUP and returns whether the daemon reloaded the configuration file successfully.
    pub fn send_sighup(&mut self) -> bool {
        let log_offset = self.read_log().len();
        self.send_signal(Signal::HUP);
        let is_logged = |text| self.read_log()[log_offset..].contains(text);
        wait_until("the reload is logged", || {
            is_logged("reloaded") || is_logged("reload failed")
        });
        !is_logged("reload failed")
    }

    /// Returns the path of `name`, such as `spool`, in the relay's directory.
    pub fn resolve_path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn get_config_path(&self) -> PathBuf {
        self.resolve_path("config.toml")
    }

    /// Returns the concatenated log of every daemon run in this directory.
    pub fn read_log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.resolve_path("log")).unwrap_or_default()).into()
    }

    pub fn daemon(&self) -> &RelayProcess {
        self.daemon.as_ref().expect("the relay is stopped")
    }

    pub fn get_address(&self) -> SocketAddr {
        self.daemon().get_tcp_address().unwrap()
    }

    /// Builds a command that runs the binary with `arguments` and this relay's configuration file.
    pub fn build_command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(BINARY);
        command
            .env("SMTP_PACER_CONFIG", self.get_config_path())
            .args(arguments);
        command
    }

    /// Copies the binary to `binary` in the relay's directory, makes that directory readable by
    /// other users, and returns the path of the copy. They may have no access to the build
    /// directory.
    pub fn copy_binary_for_other_users(&self) -> PathBuf {
        fs::set_permissions(&self.directory, Permissions::from_mode(0o755)).unwrap();
        let path = self.resolve_path("binary");
        // With `fs::copy`, a child that another test forks could inherit the writable descriptor,
        // and executing the copy would fail with ETXTBSY.
        run_command(Command::new("cp").arg(BINARY).arg(&path), "").expect_success();
        path
    }

    pub fn run_cli(&self, arguments: &[&str]) -> CommandOutput {
        self.run_cli_with_input(arguments, "")
    }

    pub fn run_cli_with_input(&self, arguments: &[&str], input: impl AsRef<[u8]>) -> CommandOutput {
        run_command(&mut self.build_command(arguments), input)
    }

    /// Runs `pause` and asserts that it succeeds.
    #[track_caller]
    pub fn pause_sending(&self) {
        self.run_cli(&["pause"]).expect_success();
    }

    /// Returns the parsed output of `status --json`.
    pub fn get_status(&self) -> Value {
        serde_json::from_str(&self.run_cli(&["status", "--json"]).expect_success()).unwrap()
    }

    /// Opens an SMTP connection to the daemon and reads the greeting.
    pub fn connect_client(&self) -> TestClient {
        TestClient::connect_and_read_greeting(self.get_address())
    }

    pub fn build_load_generator(&self) -> LoadGenerator {
        LoadGenerator::new(self.get_address())
    }

    /// Submits one test message for each of `numbers`, in order. Panics unless every reply is 250.
    #[track_caller]
    pub fn send_messages(&self, numbers: impl IntoIterator<Item = usize, IntoIter: 'static>) {
        self.build_load_generator()
            .send_messages(numbers, TestMessage::from_number)
            .into_result()
            .unwrap();
    }

    #[track_caller]
    pub fn send_message(&self, message: TestMessage) {
        self.build_load_generator().send_message(message).unwrap();
    }

    #[track_caller]
    pub fn wait_for_log_text(&self, expected_text: &str) {
        wait_until(&format!("the log contains {expected_text:?}"), || {
            self.read_log().contains(expected_text)
        });
    }

    /// Waits until `status --json` has `expected_value` at the JSON pointer `pointer`, such as
    /// `"throttled"` at `/upstreams/0/state`.
    #[track_caller]
    pub fn wait_for_status(&self, pointer: &str, expected_value: impl Into<Value>) {
        let expected_value = expected_value.into();
        wait_until(&format!("{pointer} is {expected_value}"), || {
            self.get_status().pointer(pointer) == Some(&expected_value)
        });
    }
}

impl Drop for TestRelay {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.read_log();
            let lines: Vec<_> = log.lines().collect();
            eprintln!(
                "Last lines of the relay's log:\n{}",
                lines[lines.len().saturating_sub(100)..].join("\n")
            );
        }
    }
}
