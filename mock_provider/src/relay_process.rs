//! Runs `smtp-pacer serve` as a child process, with its log in a file.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::net::SocketAddr;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use regex_lite::Regex;
use rustix::process::{Pid, Signal, kill_process};

const PROCESS_TIMEOUT: Duration = Duration::from_mins(2);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// A running relay. Dropping it kills the process.
pub struct RelayProcess {
    child: Child,
    /// Listener addresses and paths, in log order.
    pub listeners: Vec<String>,
}

impl RelayProcess {
    /// Spawns `command`, which must run `serve`, and waits until the relay logs that it is ready.
    /// Its standard error is appended to `log_path`.
    pub fn spawn_process(command: &mut Command, log_path: &Path) -> Result<RelayProcess> {
        let log_writer = File::options().create(true).append(true).open(log_path)?;
        let mut log_reader = File::open(log_path)?;
        log_reader.seek(SeekFrom::Start(fs::metadata(log_path)?.len()))?;
        let child = command
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(log_writer)
            .spawn()?;
        let mut process = RelayProcess {
            child,
            listeners: Vec::new(),
        };

        // These patterns match both the text and the JSON log format.
        let listening_pattern = Regex::new(r#"listening.*address[=":]+([^\s"]+)"#)?;
        let ready_pattern = Regex::new(r#"(?s)listening.*[\s"]ready[\s"]"#)?;
        let started_at = Instant::now();
        let mut bytes = Vec::new();
        loop {
            let exit_status = process.child.try_wait()?;
            log_reader.read_to_end(&mut bytes)?;
            let text = String::from_utf8_lossy(&bytes);
            if ready_pattern.is_match(&text) {
                process.listeners = listening_pattern
                    .captures_iter(&text)
                    .map(|captures| captures[1].into())
                    .collect();
                return Ok(process);
            } else if let Some(status) = exit_status {
                bail!("the relay did not start ({status}): {}", text.trim());
            }
            ensure!(
                started_at.elapsed() < PROCESS_TIMEOUT,
                "timed out waiting for the relay to become ready: {}",
                text.trim()
            );
            sleep(POLL_INTERVAL);
        }
    }

    /// Returns the address of the first TCP listener.
    pub fn get_tcp_address(&self) -> Result<SocketAddr> {
        self.listeners
            .iter()
            .find_map(|text| text.parse().ok())
            .context("the relay has no TCP listener")
    }

    pub fn get_pid(&self) -> u32 {
        self.child.id()
    }

    pub fn is_running(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    pub fn send_signal(&mut self, signal: Signal) -> Result<()> {
        // After the child has been reaped, its PID may be reused by another process.
        ensure!(self.is_running(), "the relay has exited");
        Ok(kill_process(Pid::from_child(&self.child), signal)?)
    }

    /// Waits up to `PROCESS_TIMEOUT` for the process to exit.
    pub fn wait_for_exit(mut self) -> Result<ExitStatus> {
        let started_at = Instant::now();
        while self.is_running() {
            ensure!(
                started_at.elapsed() < PROCESS_TIMEOUT,
                "timed out waiting for the relay to exit"
            );
            sleep(POLL_INTERVAL);
        }
        Ok(self.child.wait()?)
    }

    /// Sends SIGTERM and waits for the process to exit. Fails if the exit status is not 0.
    pub fn stop_process(mut self) -> Result<()> {
        self.send_signal(Signal::TERM)?;
        let status = self.wait_for_exit()?;
        ensure!(
            status.success(),
            "the relay exited with a failure status ({status})"
        );
        Ok(())
    }
}

impl Drop for RelayProcess {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
