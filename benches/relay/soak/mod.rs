//! Soak test: sends a constant load to three faulty upstreams while the relay is killed, reloaded
//! and given operator commands. Fails unless every acknowledged recipient is accounted for, with no
//! more duplicates than those faults can cause.

mod audit;
mod messages;
mod upstream;

use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use fastrand::Rng;
use mock_provider::{RelayProcess, TestDirectory};
use rustix::process::Signal;

use crate::relay::BenchmarkRelay;
use audit::DeliveryAudit;
use upstream::{FaultyUpstream, MAX_CONNECTIONS};

/// The delay between submissions.
const SUBMISSION_INTERVAL: Duration = Duration::from_millis(3);
/// The size of the range of message numbers that is reserved for each relay process.
const NUMBERS_PER_PROCESS: usize = 1_000_000;

/// Operator commands. None of them may remove an unsent message.
const COMMANDS: [&str; 13] = [
    "pause",
    "resume",
    "resume",
    "resume --now",
    "status",
    "queue top",
    "queue list --failed",
    "queue hold --from news@news.example.com",
    "queue hold --deferred",
    "queue release --held",
    "queue release --held",
    "queue retry --failed",
    "queue retry --deferred",
];

struct SoakTest {
    upstreams: [FaultyUpstream; 3],
    audit: DeliveryAudit,
    rng: Rng,
}

pub fn run_benchmark(duration: Duration) -> Result<()> {
    let mut rng = Rng::with_seed(1);
    let mut start_upstream = || FaultyUpstream::start_server(rng.fork());
    let mut soak_test = SoakTest {
        upstreams: [start_upstream()?, start_upstream()?, start_upstream()?],
        audit: DeliveryAudit::default(),
        rng,
    };
    let mut directory = TestDirectory::new(env!("CARGO_BIN_EXE_smtp-pacer"))?;
    soak_test.write_random_config(&directory)?;
    let deadline = Instant::now() + duration;
    while Instant::now() < deadline {
        let uptime = Duration::from_millis(soak_test.rng.u64(100..40_000));
        directory = soak_test.run_relay_until(
            BenchmarkRelay::from_directory(directory)?,
            deadline.min(Instant::now() + uptime),
        )?;
    }
    soak_test.drain_and_verify(&BenchmarkRelay::from_directory(directory)?)
}

impl SoakTest {
    /// Sends messages and injects faults until `deadline`, then kills `relay` while clients are
    /// still submitting.
    fn run_relay_until(
        &mut self,
        mut relay: BenchmarkRelay,
        deadline: Instant,
    ) -> Result<TestDirectory> {
        let generator = relay.create_generator(8)?;
        let first_number = self.audit.kill_count * NUMBERS_PER_PROCESS;
        let numbers = (first_number..first_number + NUMBERS_PER_PROCESS)
            .inspect(|_| sleep(SUBMISSION_INTERVAL));
        let client_thread =
            thread::spawn(move || generator.send_messages(numbers, messages::build_message));
        while Instant::now() < deadline {
            sleep(Duration::from_millis(self.rng.u64(..1000)));
            ensure!(relay.process.is_running(), "the relay exited unexpectedly");
            ensure!(
                !client_thread.is_finished(),
                "the relay rejected or disconnected its clients"
            );
            self.inject_random_event(&mut relay)?;
            self.collect_deliveries();
        }
        let directory = relay.kill_process();
        self.audit.kill_count += 1;
        let result = client_thread
            .join()
            .map_err(|_| anyhow!("a client panicked"))?;
        self.audit.acknowledged_numbers.extend(result.acknowledged);
        Ok(directory)
    }

    fn inject_random_event(&mut self, relay: &mut BenchmarkRelay) -> Result<()> {
        for upstream in &mut self.upstreams {
            self.audit.fault_count += usize::from(upstream.update_fault());
        }
        match self.rng.u8(..20) {
            0..2 => self.reload_config(&relay.directory, &mut relay.process),
            2 => self.delete_sender_messages(relay),
            3..10 => {
                self.audit.command_count += 1;
                let command = self.rng.choice(COMMANDS).context("no commands")?;
                relay.run_command(command).map(drop)
            }
            _ => Ok(()),
        }
    }

    fn delete_sender_messages(&mut self, relay: &BenchmarkRelay) -> Result<()> {
        let command = format!(
            "queue delete --yes --json --from {}",
            messages::DELETED_SENDER
        );
        let response: serde_json::Value = serde_json::from_str(&relay.run_command(&command)?)?;
        self.audit.command_count += 1;
        self.audit.deleted_count += response["deleted"]
            .as_u64()
            .context("the output has no `deleted` count")?
            as usize;
        Ok(())
    }

    fn reload_config(
        &mut self,
        directory: &TestDirectory,
        process: &mut RelayProcess,
    ) -> Result<()> {
        self.audit.reload_count += 1;
        self.write_random_config(directory)?;
        process.send_signal(Signal::HUP)
    }

    /// Writes a configuration with a newsletter upstream, a primary and a standby. Each call
    /// selects new random limits, connection counts and `spill_over` values.
    fn write_random_config(&mut self, directory: &TestDirectory) -> Result<()> {
        let mut config = String::from(
            "spool = 'spool'\n[[listen]]\naddress = '127.0.0.1:0'\n\
             [retry]\nmessage_first = '1s'\nmessage_longest = '10s'\nupstream_longest = '10s'\n",
        );
        let roles = [
            ("news", "*@news.example.com"),
            ("main", "*"),
            ("standby", "*"),
        ];
        for (upstream, (name, senders)) in self.upstreams.iter().zip(roles) {
            config += &format!(
                "{}name = '{name}'\nsenders = ['{senders}']\nfailover_after = '3s'\n\
                 limits = ['{}/1s']\nconnections = {}\nspill_over = {}\n",
                upstream.provider.format_upstream_table(),
                self.rng.u32(500..2000),
                self.rng.usize(2..=MAX_CONNECTIONS),
                self.rng.bool(),
            );
        }
        // Replace the file atomically, because the relay may still be reading the previous one.
        std::fs::write(directory.join_path("next.toml"), config)?;
        Ok(std::fs::rename(
            directory.join_path("next.toml"),
            directory.get_config_path(),
        )?)
    }

    fn collect_deliveries(&mut self) {
        for upstream in &self.upstreams {
            self.audit
                .record_deliveries(upstream.provider.take_recording().messages);
        }
    }

    fn drain_and_verify(mut self, relay: &BenchmarkRelay) -> Result<()> {
        self.upstreams.iter().for_each(FaultyUpstream::clear_faults);
        for command in [
            "resume --now",
            "queue release --held",
            "queue retry --failed",
            "drain --timeout 10m",
        ] {
            relay.run_command(command)?;
        }
        self.collect_deliveries();
        self.audit
            .record_failed_recipients(&relay.run_command("queue list --json")?)?;
        self.audit.verify_deliveries(&self.upstreams)
    }
}
