//! Runs a child process to completion and captures its output.

use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;

use rustix::process::{Pid, Signal, kill_process};

use super::polling::WAIT_TIMEOUT;

pub const BINARY: &str = env!("CARGO_BIN_EXE_smtp-pacer");

/// The exit code and captured output of a finished command.
#[derive(Debug)]
pub struct CommandOutput {
    pub exit_code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl CommandOutput {
    /// Asserts that `exit_code` is 0 and returns `stdout`.
    #[track_caller]
    pub fn expect_success(self) -> String {
        assert_eq!(self.exit_code, 0, "{self:#?}");
        self.stdout
    }
}

/// Runs `command` to completion with `input` on standard input. A process that exceeds
/// [`WAIT_TIMEOUT`] is killed. The exit code of a process terminated by a signal is -1.
pub fn run_command(command: &mut Command, input: impl AsRef<[u8]>) -> CommandOutput {
    let piped_command = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = piped_command
        .spawn()
        .unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let mut stdin = child.stdin.take().unwrap();
    let input = input.as_ref();
    let pid = Pid::from_child(&child);
    let (exit_sender, exit_receiver) = mpsc::channel::<()>();
    let output = thread::scope(|scope| {
        let _exit_sender = exit_sender;
        scope.spawn(move || {
            if exit_receiver.recv_timeout(WAIT_TIMEOUT) == Err(RecvTimeoutError::Timeout) {
                let _ = kill_process(pid, Signal::KILL);
            }
        });
        // Write errors are ignored, because the process may exit without reading all of `input`.
        scope.spawn(move || stdin.write_all(input).is_ok());
        child.wait_with_output().unwrap()
    });
    let decode_text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    CommandOutput {
        exit_code: output.status.code().unwrap_or(-1),
        stdout: decode_text(&output.stdout),
        stderr: decode_text(&output.stderr),
    }
}
