//! Runs `redis-server` on a free loopback port.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::process::{Child, ChildStdout, Command, Stdio};

/// A `redis-server` child process with persistence disabled. Dropping it kills the process.
pub struct RedisProcess {
    pub port: u16,
    pub process: Child,
    _log: BufReader<ChildStdout>,
}

impl RedisProcess {
    /// Returns whether `redis-server` is installed. Starting a server panics if it is not.
    pub fn is_available() -> bool {
        Command::new("redis-server")
            .arg("--version")
            .output()
            .is_ok_and(|output| output.status.success())
    }

    pub fn start_server() -> RedisProcess {
        RedisProcess::start_with_arguments(|_| String::new())
    }

    /// Starts a server with the extra arguments that `build_arguments` returns for its port. Tries
    /// up to five ports, because another test may bind a free port first.
    pub fn start_with_arguments(build_arguments: impl Fn(u16) -> String) -> RedisProcess {
        let find_free_port = || {
            TcpListener::bind("127.0.0.1:0")
                .unwrap()
                .local_addr()
                .unwrap()
                .port()
        };
        let mut ports = std::iter::repeat_with(find_free_port).take(5);
        ports
            .find_map(|port| RedisProcess::start_on_port(port, &build_arguments(port)))
            .expect("redis-server should start on one of five ports")
    }

    /// Starts a server on `port` with the whitespace-separated `extra_arguments`. Returns `None` if
    /// it exits before it is ready.
    pub fn start_on_port(port: u16, extra_arguments: &str) -> Option<RedisProcess> {
        let mut process = Command::new("redis-server")
            .args([
                "--bind",
                "127.0.0.1",
                "--save",
                "",
                "--port",
                &port.to_string(),
            ])
            .args(extra_arguments.split_whitespace())
            .stdout(Stdio::piped())
            .spawn()
            .expect("redis-server should be installed");
        let mut log = BufReader::new(process.stdout.take().unwrap());
        let is_ready = (&mut log)
            .lines()
            .any(|line| line.unwrap().contains("Ready to accept connections"));
        is_ready.then_some(RedisProcess {
            port,
            process,
            _log: log,
        })
    }

    pub fn format_url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn open_connection(&self) -> redis::Connection {
        redis::Client::open(self.format_url())
            .unwrap()
            .get_connection()
            .unwrap()
    }

    pub fn run_command(&self, command: &str) -> String {
        let mut tokens = command.split(' ');
        let mut command = redis::cmd(tokens.next().unwrap());
        command
            .arg(tokens.collect::<Vec<_>>())
            .query(&mut self.open_connection())
            .unwrap()
    }

    /// Returns the number of `EVALSHA` calls and their total duration in microseconds.
    pub fn get_script_stats(&self) -> (f64, f64) {
        let stats = self.run_command("INFO commandstats");
        let line = stats
            .lines()
            .find(|line| line.starts_with("cmdstat_evalsha:"))
            .unwrap();
        let mut numbers = line
            .split(['=', ','])
            .filter_map(|token| token.parse().ok());
        (numbers.next().unwrap(), numbers.next().unwrap())
    }
}

impl Drop for RedisProcess {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
