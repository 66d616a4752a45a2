//! State shared by all connections of a mock provider: its quota, script and recording.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;

use super::config::MockProviderConfig;
use super::quota::MockQuota;
use super::recording::ProviderRecording;
use super::script::{MockAction, MockScript, MockSession, MockStage};

pub struct MockProviderContext {
    pub config: MockProviderConfig,
    pub acceptor: TlsAcceptor,
    pub started_at: Instant,
    pub state: Mutex<MockProviderState>,
    pub is_released: watch::Sender<bool>,
}

pub struct MockProviderState {
    pub recording: ProviderRecording,
    pub quota: Option<MockQuota>,
    pub script: Option<MockScript>,
}

impl MockProviderContext {
    pub fn lock_state(&self) -> MutexGuard<'_, MockProviderState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn run_script(&self, stage: MockStage, session: &MockSession) -> MockAction {
        self.lock_state()
            .script
            .as_mut()
            .map_or(MockAction::Default, |script| script(stage, session))
    }

    /// Consumes one unit of the quota, if there is a quota. The error is the retry delay.
    pub fn consume_quota_unit(&self) -> Result<(), Duration> {
        self.lock_state().quota.as_mut().map_or(Ok(()), |quota| {
            quota.acquire_unit(self.started_at.elapsed())
        })
    }

    pub async fn wait_for_release(&self) {
        let mut is_released = self.is_released.subscribe();
        // Any change ends the wait, because a new script may already have reset the flag to false.
        if !*is_released.borrow_and_update() {
            let _ = is_released.changed().await;
        }
    }
}
