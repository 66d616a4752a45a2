//! A mock provider that alternates between random faults and healthy periods.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::Result;
use fastrand::Rng;
use mock_provider::{MockAction, MockProvider, MockProviderConfig, MockSession, MockStage};

use super::messages::UNKNOWN_RECIPIENT_PREFIX;

pub const MAX_CONNECTIONS: usize = 4;
const MAX_RECIPIENTS: usize = 100;

pub struct FaultyUpstream {
    pub provider: MockProvider,
    /// The number of messages that the provider may have accepted without the relay receiving the
    /// reply.
    unconfirmed_count: Arc<AtomicUsize>,
    is_faulty: bool,
    next_change_at: Instant,
    rng: Rng,
}

/// An action that applies to every session at one stage.
type InjectedFault = (MockStage, MockAction);

fn list_faults() -> [InjectedFault; 13] {
    use MockStage::*;
    [
        (Greeting, MockAction::Hold),
        (Hello, MockAction::Hold),
        (Mail, MockAction::Hold),
        (Rcpt, MockAction::Hold),
        (Data, MockAction::Hold),
        (Dot, MockAction::Hold),
        (Greeting, MockAction::Disconnect),
        (
            Greeting,
            MockAction::from_reply("421 4.3.2 Busy, try again in 10 seconds"),
        ),
        (Rcpt, MockAction::from_reply("451 4.3.0 Temporary failure")),
        (Mail, MockAction::from_reply("554 Transaction failed")),
        (Dot, MockAction::from_reply("554 Transaction failed")),
        (
            Dot,
            MockAction::from_reply("452 4.3.1 Rate limit exceeded, retry after 2 seconds"),
        ),
        (Dot, MockAction::DropReply),
    ]
}

impl FaultyUpstream {
    pub fn start_server(rng: Rng) -> Result<FaultyUpstream> {
        let mut upstream = FaultyUpstream {
            provider: MockProvider::start_server(MockProviderConfig::default())?,
            unconfirmed_count: Arc::default(),
            is_faulty: false,
            next_change_at: Instant::now(),
            rng,
        };
        upstream.set_fault(None);
        Ok(upstream)
    }

    /// Starts or ends a fault if `next_change_at` has passed. Returns whether a fault started.
    pub fn update_fault(&mut self) -> bool {
        if Instant::now() < self.next_change_at {
            return false;
        }
        self.is_faulty = !self.is_faulty;
        let fault = self.rng.choice(list_faults()).filter(|_| self.is_faulty);
        self.set_fault(fault);
        self.is_faulty
    }

    fn set_fault(&mut self, fault: Option<InjectedFault>) {
        // Some periods exceed the relay's stall timeout.
        self.next_change_at = Instant::now() + Duration::from_millis(self.rng.u64(500..16_000));
        let unconfirmed_count = self.unconfirmed_count.clone();
        let mut rng = self.rng.fork();
        self.provider.release_connections();
        self.provider.set_script(move |stage, session| {
            let action = match &fault {
                Some((fault_stage, action)) if *fault_stage == stage => action.clone(),
                _ => find_recipient_refusal(stage, session)
                    .unwrap_or_else(|| choose_random_action(stage, &mut rng)),
            };
            if stage == MockStage::Dot && matches!(action, MockAction::Hold | MockAction::DropReply)
            {
                unconfirmed_count.fetch_add(1, Relaxed);
            }
            action
        });
    }

    pub fn clear_faults(&self) {
        self.provider.release_connections();
        self.provider.set_script(|stage, session| {
            find_recipient_refusal(stage, session).unwrap_or(MockAction::Default)
        });
    }

    pub fn count_unconfirmed(&self) -> usize {
        self.unconfirmed_count.load(Relaxed)
    }
}

/// Returns the refusal for an unknown recipient or too many recipients. These apply even with no
/// fault active.
fn find_recipient_refusal(stage: MockStage, session: &MockSession) -> Option<MockAction> {
    match stage {
        MockStage::Rcpt
            if session
                .parse_address()
                .starts_with(UNKNOWN_RECIPIENT_PREFIX) =>
        {
            Some(MockAction::from_reply("550 5.1.1 No such user"))
        }
        MockStage::Rcpt if session.recipients.len() == MAX_RECIPIENTS => {
            Some(MockAction::from_reply("452 4.5.3 Too many recipients"))
        }
        _ => None,
    }
}

/// Returns a transient failure for at most 0.5% of calls, and otherwise the default action.
fn choose_random_action(stage: MockStage, rng: &mut Rng) -> MockAction {
    match rng.u32(0..10_000) {
        0 => MockAction::from_reply("452 4.3.1 Rate limit exceeded, retry after 1 second"),
        1..5 => MockAction::Disconnect,
        5..15 if stage == MockStage::Dot => MockAction::DropReply,
        15..50 if stage == MockStage::Rcpt => MockAction::from_reply("450 4.2.2 Mailbox full"),
        _ => MockAction::Default,
    }
}
