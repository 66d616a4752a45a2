//! Times a workload from its first submission to its last delivery: through the relay, through
//! Postfix, and directly to the provider. The runs are interleaved, so that noise affects all three
//! equally.

use std::io::Write;
use std::net::SocketAddr;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use mock_provider::{LoadGenerator, MockProvider, MockProviderConfig, MockTlsMode, TestMessage};
use test_support::PostfixInstance;

use crate::relay::BenchmarkRelay;
use crate::report;
use crate::row_selection::RowSelection;
use crate::timing::{measure_duration, wait_for_count};

pub const RUN_COUNT: usize = 3;

#[derive(Clone)]
pub struct Workload {
    /// The row's name on the command line.
    pub key: &'static str,
    pub name: &'static str,
    pub message_count: usize,
    pub build_message: fn(usize) -> TestMessage,
    pub client_count: usize,
    pub client_mode: ClientMode,
    /// Whether both the inbound and the outbound connections use TLS.
    pub uses_tls: bool,
    pub latency: Duration,
    /// The number of connections to the provider.
    pub connection_count: usize,
    /// TOML that is appended to the relay's configuration.
    pub extra_config: String,
}

#[derive(Clone, Copy, PartialEq)]
pub enum ClientMode {
    Pipelined,
    Unpipelined,
    ConnectionPerMessage,
    Sendmail,
}

impl Workload {
    /// Creates the default workload: 4 KiB messages from 20 clients, and 20 connections to the
    /// provider, which is Postfix's default.
    pub fn new(key: &'static str, name: &'static str, message_count: usize) -> Workload {
        Workload {
            key,
            name,
            message_count,
            build_message: |number| TestMessage::from_number(number).with_min_size(4096),
            client_count: 20,
            client_mode: ClientMode::Pipelined,
            uses_tls: false,
            latency: Duration::ZERO,
            connection_count: 20,
            extra_config: String::new(),
        }
    }
}

/// Measures the `workloads` that `selection` selects, and prints one table row for each.
pub fn compare_workloads(mut workloads: Vec<Workload>, selection: &RowSelection) -> Result<()> {
    workloads.retain(|workload| selection.is_selected(workload.key));
    if workloads.is_empty() {
        return Ok(());
    }
    println!(
        "Messages a second: the median of {RUN_COUNT} runs, then the slowest and the fastest."
    );
    if !PostfixInstance::is_available() {
        println!("Postfix is skipped: it must be installed, and the benchmark must run as root.");
    }
    println!();
    report::print_header(&[
        "Load",
        "Messages",
        "smtp-pacer",
        "Postfix",
        "Ratio",
        "No relay",
    ]);
    for mut workload in workloads {
        workload.message_count = selection.scale_count(workload.message_count);
        let [relay_rates, postfix_rates, direct_rates] =
            workload.measure_rates().context(workload.name)?;
        let ratio =
            report::compute_median(&relay_rates).zip(report::compute_median(&postfix_rates));
        let ratio = ratio.map_or("-".into(), |(relay_rate, postfix_rate)| {
            format!("{:.1}x", relay_rate / postfix_rate)
        });
        let [relay_cell, postfix_cell, direct_cell] = [relay_rates, postfix_rates, direct_rates]
            .map(|rates| report::format_median_and_range(&rates));
        report::print_row(&[
            workload.name,
            &workload.message_count.to_string(),
            &relay_cell,
            &postfix_cell,
            &ratio,
            &direct_cell,
        ]);
    }
    Ok(())
}

impl Workload {
    /// Returns the messages per second of each run: for the relay, for Postfix, and with no relay.
    fn measure_rates(&self) -> Result<[Vec<f64>; 3]> {
        let Workload {
            connection_count,
            latency,
            ref extra_config,
            ..
        } = *self;
        let tls = if self.uses_tls {
            MockTlsMode::Starttls
        } else {
            MockTlsMode::None
        };
        let provider = MockProvider::start_server(MockProviderConfig {
            tls,
            latency,
            records_details: false,
            ..MockProviderConfig::default()
        })?;
        let certificates = self.uses_tls.then_some(&provider.certificates);
        let relay = BenchmarkRelay::start_relay_with_tls(
            certificates,
            &provider,
            &format!("connections = {connection_count}\n{extra_config}"),
        )?;
        let concurrency_config = format!(
            "initial_destination_concurrency = {connection_count}\nsmtp_destination_concurrency_limit = {connection_count}"
        );
        let postfix = PostfixInstance::is_available().then(|| {
            PostfixInstance::start_instance(provider.address, certificates, &concurrency_config)
        });
        let postfix = postfix.transpose()?;

        let [mut relay_rates, mut postfix_rates, mut direct_rates] = [const { Vec::new() }; 3];
        for _ in 0..RUN_COUNT {
            let address = relay.process.get_tcp_address()?;
            relay_rates.push(self.measure_rate(&provider, || match self.client_mode {
                ClientMode::Sendmail => {
                    self.submit_with_sendmail(|| build_relay_sendmail_command(&relay))
                }
                _ => self.submit_over_smtp(address, &provider),
            })?);
            if let Some(postfix) = &postfix {
                postfix_rates.push(self.measure_rate(&provider, || match self.client_mode {
                    ClientMode::Sendmail => {
                        self.submit_with_sendmail(|| build_postfix_sendmail_command(postfix))
                    }
                    _ => self.submit_over_smtp(postfix.address, &provider),
                })?);
            }
            // With latency, the direct rate is not a useful upper bound for a relay that has fewer
            // connections than clients.
            if self.client_mode != ClientMode::Sendmail && latency.is_zero() {
                direct_rates.push(self.measure_rate(&provider, || {
                    self.submit_over_smtp(provider.address, &provider)
                })?);
            }
        }
        Ok([relay_rates, postfix_rates, direct_rates])
    }

    fn measure_rate(
        &self,
        provider: &MockProvider,
        submit: impl FnOnce() -> Result<()>,
    ) -> Result<f64> {
        let expected_count = provider.count_accepted() + self.message_count;
        let elapsed = measure_duration(|| {
            submit().and_then(|()| wait_for_count(expected_count, || provider.count_accepted()))
        })?;
        Ok(self.message_count as f64 / elapsed.as_secs_f64())
    }

    fn submit_over_smtp(&self, address: SocketAddr, provider: &MockProvider) -> Result<()> {
        let generator = LoadGenerator {
            address,
            connection_count: self.client_count,
            uses_pipelining: self.client_mode != ClientMode::Unpipelined,
            reconnects_per_message: self.client_mode == ClientMode::ConnectionPerMessage,
            starttls: self
                .uses_tls
                .then(|| provider.certificates.build_connector())
                .transpose()?,
        };
        generator
            .send_messages(0..self.message_count, self.build_message)
            .into_result()
    }

    /// Runs the `sendmail` command from `build_command` once per message, sequentially.
    fn submit_with_sendmail(&self, build_command: impl Fn() -> Command) -> Result<()> {
        for TestMessage {
            sender,
            recipients,
            content,
        } in (0..self.message_count).map(self.build_message)
        {
            let mut child = build_command()
                .args(["-i", "-f", &sender])
                .args(recipients)
                .stdin(Stdio::piped())
                .spawn()?;
            child
                .stdin
                .take()
                .context("sendmail has no stdin pipe")?
                .write_all(&content)?;
            ensure!(child.wait()?.success(), "sendmail failed");
        }
        Ok(())
    }
}

fn build_relay_sendmail_command(relay: &BenchmarkRelay) -> Command {
    let mut command = relay.directory.build_command();
    // A failure would otherwise write dead.letter to the user's home directory.
    command
        .arg("sendmail")
        .env("HOME", relay.directory.join_path(""));
    command
}

fn build_postfix_sendmail_command(postfix: &PostfixInstance) -> Command {
    let mut command = Command::new("/usr/sbin/sendmail");
    command
        .arg("-C")
        .arg(postfix.directory.path().join("config"));
    command
}
