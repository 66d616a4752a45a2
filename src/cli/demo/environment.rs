//! The relay process and the mock provider for one part of the demo.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Result, ensure};
use mock_provider::api::{BIRD_API, MockApi};
use mock_provider::{
    MockProvider, MockProviderConfig, MockQuota, MockTlsMode, QuotaAlgorithm, RelayProcess,
    TestDirectory,
};

/// Messages per `QUOTA_WINDOW`: the quota of Bird's Startup plan, with its minute scaled to a
/// second.
pub const QUOTA: usize = 30;
/// Batch requests per `QUOTA_WINDOW`.
pub const BATCH_QUOTA: usize = 10;
pub const QUOTA_WINDOW: Duration = Duration::from_secs(1);

/// Fields drop in declaration order, so the relay stops before its directory is deleted.
pub struct DemoEnvironment {
    pub relay: RelayProcess,
    pub directory: TestDirectory,
    pub provider: MockProvider,
    pub api: MockApi,
    is_interrupted: Arc<AtomicBool>,
}

impl DemoEnvironment {
    /// Starts the mock provider, and a relay that listens on `port` and sends by `transport`.
    pub fn start_services(
        port: u16,
        transport: &str,
        is_interrupted: &Arc<AtomicBool>,
    ) -> Result<DemoEnvironment> {
        let provider = MockProvider::start_server(MockProviderConfig {
            quota: Some(MockQuota::new(QuotaAlgorithm::Sliding, QUOTA, QUOTA_WINDOW)),
            tls: MockTlsMode::Starttls,
            credentials: Some(("demo", "only-for-testing")),
            latency: Duration::from_millis(10),
            ..MockProviderConfig::default()
        })?;
        let api = MockApi::start_server(
            BIRD_API,
            &provider,
            Some(MockQuota::new(
                QuotaAlgorithm::Fixed,
                BATCH_QUOTA,
                QUOTA_WINDOW,
            )),
        )?;
        let directory = TestDirectory::new(std::env::current_exe()?)?;
        let upstream_toml = api.format_upstream_keys(transport);
        let extra_toml =
            format!("{upstream_toml}limits = ['{QUOTA}/1s']\n[aliases]\n'*' = ['you@example.net']");
        directory.write_config(
            &format!("address = '127.0.0.1:{port}'"),
            &provider,
            &extra_toml,
        )?;
        Ok(DemoEnvironment {
            relay: directory.start_relay()?,
            directory,
            provider,
            api,
            is_interrupted: is_interrupted.clone(),
        })
    }

    /// Sleeps for `duration`. Returns `false` if the demo was interrupted, and an error if the
    /// relay exited.
    pub fn sleep_and_check_running(&mut self, duration: Duration) -> Result<bool> {
        // Ctrl-C also stops the relay. Sleeping between the two checks lets `is_interrupted` be set
        // first, so that the relay's exit is not reported as a failure.
        let is_running = self.relay.is_running();
        std::thread::sleep(duration);
        if self.is_interrupted.load(Ordering::Relaxed) {
            return Ok(false);
        }
        ensure!(is_running, "the relay has stopped");
        Ok(true)
    }
}
