//! State shared by all SMTP sessions.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::timeout;

use crate::auth::PasswordChecker;
use crate::intake::Intake;

/// The sessions are considered idle after this period without input from any client.
const IDLE_PERIOD: Duration = Duration::from_millis(250);

pub struct SmtpServerState {
    pub intake: Intake,
    pub password_checker: PasswordChecker,
    /// Set after every successful read from a client.
    pub has_received_input: AtomicBool,
    /// The shutdown signal. Every session holds a receiver until it ends.
    pub is_stopping: watch::Sender<bool>,
}

impl SmtpServerState {
    /// Waits until all sessions have ended, or none has received input for [`IDLE_PERIOD`].
    pub async fn wait_until_sessions_idle(&self) {
        self.has_received_input.store(false, Ordering::Relaxed);
        while timeout(IDLE_PERIOD, self.is_stopping.closed())
            .await
            .is_err()
            && self.has_received_input.swap(false, Ordering::Relaxed)
        {}
    }
}
