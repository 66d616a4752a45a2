//! Shared test harness: the real binary in a temporary directory, a mock provider, and clients.
//!
//! ```ignore
//! let provider = start_provider();
//! let config = ConfigBuilder::new(&provider).with_upstream_keys("limits = ['10/1s']");
//! let relay = TestRelay::start_daemon(config);
//! relay.send_messages(0..20);
//! wait_for_accepted_count(&provider, 20);
//! assert_eq!(list_sorted_numbers(&provider), Vec::from_iter(0..20));
//! ```

mod client;
mod command;
mod config_builder;
mod polling;
mod provider;
mod relay;

pub use client::TestClient;
pub use command::{BINARY, CommandOutput, run_command};
pub use config_builder::ConfigBuilder;
pub use mock_provider::*;
pub use polling::wait_until;
pub use provider::*;
pub use relay::TestRelay;
pub use test_support::{PostfixInstance, RedisProcess, api};

/// Pauses `relay`, calls `submit_messages` and resumes, so that every message is queued before the
/// scheduler selects one.
pub fn submit_messages_while_paused(relay: &TestRelay, submit_messages: impl FnOnce()) {
    relay.pause_sending();
    submit_messages();
    relay.run_cli(&["resume"]).expect_success();
}
