//! Runs a command on a pseudo-terminal through `script`.

use std::io::{Read, Write};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};

use crate::harness::{BINARY, TestRelay, wait_until};

/// A command running on an 80x24 pseudo-terminal. Dropping it kills the command.
pub struct TerminalProcess {
    child: Child,
    captured_output: Arc<Mutex<Vec<u8>>>,
}

impl TerminalProcess {
    pub fn spawn_command(relay: &TestRelay, arguments: &str) -> TerminalProcess {
        let mut script_command = Command::new("script");
        script_command.args([
            "-qec",
            &format!("stty cols 80 rows 24; exec \"$BINARY\" {arguments}"),
            "/dev/null",
        ]);
        script_command.envs([("BINARY", BINARY), ("SHELL", "/bin/sh"), ("TERM", "xterm")]);
        script_command
            .env("SMTP_PACER_CONFIG", relay.get_config_path())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped());
        let (mut child, captured_output) = (
            script_command.spawn().unwrap(),
            Arc::<Mutex<Vec<u8>>>::default(),
        );
        let (stdout_reader, output_buffer) = (
            std::io::BufReader::new(child.stdout.take().unwrap()),
            captured_output.clone(),
        );
        std::thread::spawn(move || {
            stdout_reader
                .bytes()
                .map_while(Result::ok)
                .for_each(|byte| output_buffer.lock().unwrap().push(byte));
        });
        TerminalProcess {
            child,
            captured_output,
        }
    }

    #[track_caller]
    pub fn wait_for_text(&self, expected_text: &str) {
        let has_text = || {
            String::from_utf8_lossy(&self.captured_output.lock().unwrap()).contains(expected_text)
        };
        wait_until(&format!("the terminal shows {expected_text:?}"), has_text);
    }

    pub fn send_keys(&mut self, keys: &str) {
        self.child
            .stdin
            .as_mut()
            .unwrap()
            .write_all(keys.as_bytes())
            .unwrap();
    }

    pub fn wait_for_exit(&mut self) -> Option<i32> {
        wait_until("the command exits", || {
            self.child.try_wait().unwrap().is_some()
        });
        self.child.wait().unwrap().code()
    }
}

impl Drop for TerminalProcess {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
