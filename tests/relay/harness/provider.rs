//! Starts and scripts mock providers, and queries what they accepted.

use mock_provider::{MockAction, MockProvider, MockProviderConfig, MockStage, RecordedMessage};

use super::polling::wait_until;

pub const UNKNOWN_USER_REPLY: &str = "550 5.1.1 No such user";
pub const MAILBOX_FULL_REPLY: &str = "452 4.2.2 Mailbox full";

/// Starts a mock provider that accepts every message, without TLS or authentication.
pub fn start_provider() -> MockProvider {
    start_provider_with_config(MockProviderConfig::default())
}

pub fn start_provider_with_config(provider_config: MockProviderConfig) -> MockProvider {
    MockProvider::start_server(provider_config).unwrap()
}

/// Restarts `provider` on the same port, retrying until the bind succeeds. A child process that
/// another test is spawning holds a copy of the old listening socket until it calls `exec`.
#[track_caller]
pub fn restart_provider(provider: &mut MockProvider) {
    wait_until("the provider rebinds its port", || {
        provider.restart_server().is_ok()
    });
}

/// Replaces the script of `provider` with one that performs `action` at `target_stage` and the
/// default action at every other stage.
pub fn set_stage_action(provider: &MockProvider, target_stage: MockStage, action: MockAction) {
    provider.set_script(move |stage, _| {
        if stage == target_stage {
            action.clone()
        } else {
            MockAction::Default
        }
    });
}

/// Like [`set_stage_action`], but performs `action` only the first time.
pub fn set_stage_action_once(provider: &MockProvider, target_stage: MockStage, action: MockAction) {
    let mut pending_action = Some(action);
    provider.set_script(move |stage, _| {
        pending_action
            .take_if(|_| stage == target_stage)
            .unwrap_or(MockAction::Default)
    });
}

/// Replaces the script of `provider` with one that overrides the reply to RCPT. Each of `rules` is
/// an address prefix and its reply. The first matching rule applies.
pub fn reject_recipients(provider: &MockProvider, rules: &[(&str, &str)]) {
    let rules: Vec<_> = rules
        .iter()
        .map(|&(prefix, reply)| (prefix.to_owned(), MockAction::from_reply(reply)))
        .collect();
    provider.set_script(move |stage, session| {
        rules
            .iter()
            .find(|(prefix, _)| {
                stage == MockStage::Rcpt && session.parse_address().starts_with(prefix)
            })
            .map_or(MockAction::Default, |(_, action)| action.clone())
    });
}

/// Replaces the script of `provider` with one that performs the default action at every stage.
pub fn reset_script(provider: &MockProvider) {
    provider.set_script(|_, _| MockAction::Default);
}

/// Returns the numbers of the test messages that `provider` accepted, in arrival order and
/// including duplicates.
pub fn list_message_numbers(provider: &MockProvider) -> Vec<usize> {
    provider
        .get_messages()
        .iter()
        .filter_map(RecordedMessage::parse_number)
        .collect()
}

/// Returns the result of [`list_message_numbers`] in ascending order.
pub fn list_sorted_numbers(provider: &MockProvider) -> Vec<usize> {
    let mut numbers = list_message_numbers(provider);
    numbers.sort_unstable();
    numbers
}

/// Returns the recipients of every message that `provider` accepted, sorted and including
/// duplicates.
pub fn list_sorted_recipients(provider: &MockProvider) -> Vec<String> {
    let messages = provider.get_messages().into_iter();
    let mut recipients: Vec<_> = messages.flat_map(|message| message.recipients).collect();
    recipients.sort();
    recipients
}

/// Waits until `provider` has accepted at least `min_count` messages.
#[track_caller]
pub fn wait_for_accepted_count(provider: &MockProvider, min_count: usize) {
    super::wait_until(
        &format!("the provider has accepted {min_count} messages"),
        || provider.count_accepted() >= min_count,
    );
}
