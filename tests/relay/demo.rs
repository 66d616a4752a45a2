//! The `demo` command, and Postfix with the relay as its `relayhost`.

use std::fs::{self, File};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{Child, Command};

use regex_lite::Regex;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::{NamedTempFile, TempDir};

use crate::harness::*;

/// A running `demo` command with its own temporary directory and its output redirected to a file.
struct DemoProcess {
    child: Child,
    output_file: NamedTempFile,
    temp_directory: TempDir,
}

impl DemoProcess {
    fn spawn_demo(arguments: &[&str]) -> DemoProcess {
        let (output_file, temp_directory) =
            (NamedTempFile::new().unwrap(), TempDir::new().unwrap());
        let file = File::create(&output_file).unwrap();
        let mut command = Command::new(BINARY);
        command
            .arg("demo")
            .args(arguments)
            .env("TMPDIR", temp_directory.path());
        DemoProcess {
            child: command
                .stdout(file.try_clone().unwrap())
                .stderr(file)
                .spawn()
                .unwrap(),
            output_file,
            temp_directory,
        }
    }

    fn read_output(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.output_file).unwrap()).into()
    }

    /// Waits for the demo to print the relay's address, which is the first address in its output.
    fn wait_for_relay_address(&self) -> SocketAddr {
        let pattern = Regex::new(r"(127\.0\.0\.1:\d+)\D").unwrap();
        wait_until("the demo prints an address", || {
            pattern.is_match(&self.read_output())
        });
        pattern.captures(&self.read_output()).unwrap()[1]
            .parse()
            .unwrap()
    }

    fn send_signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Waits for the process to exit, asserts that `temp_directory` is empty, and returns the exit
    /// code.
    fn wait_for_exit(&mut self) -> Option<i32> {
        wait_until("the demo exits", || {
            self.child.try_wait().unwrap().is_some()
        });
        assert_eq!(fs::read_dir(&self.temp_directory).unwrap().count(), 0);
        self.child.wait().unwrap().code()
    }
}

impl Drop for DemoProcess {
    fn drop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            self.send_signal(Signal::TERM);
            let _ = self.child.wait();
        }
    }
}

#[test]
fn demo_reports_pacing_priority_and_recovery() {
    let mut demo = DemoProcess::spawn_demo(&[]);
    let (exit_code, output) = (demo.wait_for_exit(), demo.read_output());
    assert_eq!(exit_code, Some(0), "{output}");
    for expected_text in [
        "452 4.3.1",
        "resumes sending",
        "361 of 361, 0 lost, 0 repeated",
        "with batches",
        "360 of 360, 0 repeated",
    ] {
        assert!(
            output.contains(expected_text),
            "no {expected_text:?} in {output}"
        );
    }
    // About 285 messages are queued when the high-priority message is submitted.
    assert!(
        Regex::new(r"An urgent message passes \d{3} others")
            .unwrap()
            .is_match(&output),
        "{output}"
    );
    assert!(!output.contains('\x1b'), "{output:?}");
}

#[test]
fn demo_removes_files_and_stops_relay_on_sigint() {
    let mut demo = DemoProcess::spawn_demo(&[]);
    let address = demo.wait_for_relay_address();
    demo.send_signal(Signal::INT);
    assert_eq!(demo.wait_for_exit(), Some(0));
    assert!(!demo.read_output().contains("Counted at the provider"));
    assert!(
        TcpStream::connect(address).is_err(),
        "the relay still listens"
    );
}

#[test]
fn demo_listen_prints_received_messages_without_control_characters() {
    let mut demo = DemoProcess::spawn_demo(&["--listen", "0"]);
    let content = b"Subject: =?utf-8?q?Caf=C3=A9=1B[2J?=\r\n\r\nHello.\r\n".into();
    LoadGenerator::new(demo.wait_for_relay_address())
        .send_message(TestMessage {
            content,
            ..TestMessage::from_number(1)
        })
        .unwrap();
    wait_until("the demo prints the message", || {
        demo.read_output()
            .contains("app@example.com → user1@example.net  Café [2J")
    });
    assert!(
        demo.read_output().contains("/login?"),
        "{}",
        demo.read_output()
    );
    demo.send_signal(Signal::TERM);
    assert_eq!(demo.wait_for_exit(), Some(0));
}

#[test]
fn demo_listen_reports_port_in_use() {
    let occupied_listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = occupied_listener.local_addr().unwrap().port().to_string();
    let mut demo = DemoProcess::spawn_demo(&["--listen", &port]);
    assert_ne!(demo.wait_for_exit(), Some(0));
    assert!(demo.read_output().contains(&port), "{}", demo.read_output());
}

#[test]
#[ignore = "needs root and Postfix"]
fn postfix_delivers_through_relay() {
    assert!(PostfixInstance::is_available());
    let provider = start_provider();
    let relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
    let postfix = PostfixInstance::start_instance(relay.get_address(), None, "").unwrap();
    LoadGenerator::new(postfix.address)
        .send_messages(0..20, TestMessage::from_number)
        .into_result()
        .unwrap();
    wait_for_accepted_count(&provider, 20);
    assert_eq!(list_sorted_numbers(&provider), Vec::from_iter(0..20));
    assert!(
        provider
            .get_messages()
            .iter()
            .all(|mail| mail.to_text().contains("by postfix.example.com (Postfix)"))
    );
}
