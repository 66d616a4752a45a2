//! The retry policy: what happens to the recipients of a refusal. `docs/replies.md` shows it as a
//! table.

use super::refusal::{Refusal, RefusalClass, RefusalScope, SmtpStage};

/// This many refusals are not attributed to the message, because other traffic can consume the
/// quota before a probe.
pub const MAX_UNATTRIBUTED_REFUSALS: u32 = 2;

/// What to do with the recipients of a refusal.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RetryDecision {
    /// Keep the queue position. A circuit breaker decides when the retry happens.
    Requeue,
    /// Retry with half as many recipients.
    SplitRecipients,
    /// Defer with the upstream's initial backoff, because the message is unlikely to be the cause.
    DeferWithShortBackoff,
    /// Defer with the message backoff, or for the stated delay if that is longer.
    Defer,
    Fail,
}

/// Whether the provider may have accepted the refused submission.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum DuplicateRisk {
    #[default]
    NotAccepted,
    /// It may have, and would discard a replay because of its idempotency key.
    Deduplicated,
    /// It may have, and would deliver a replay too.
    Unprotected,
}

/// What is known about a refusal, apart from the reply itself.
#[derive(Clone, Copy, Debug, Default)]
pub struct RetryState {
    /// The scope after evidence has widened or narrowed it.
    pub scope: RefusalScope,
    /// Evidence made `scope` wider than the reply alone would.
    pub was_widened: bool,
    /// The message was refused before, and other mail has been accepted since.
    pub is_recurring: bool,
    /// The message's earlier refusals that were attributed to its sender or upstream.
    pub refusal_count: u32,
    pub recipient_count: usize,
    pub duplicate_risk: DuplicateRisk,
}

/// Returns what to do with the recipients that received `refusal`.
pub fn decide_retry(refusal: &Refusal, state: RetryState) -> RetryDecision {
    use RefusalClass::{Connections, Reconnect, Reject, Split, Throttle};
    use RefusalScope::{Connection, Message, Recipient, Sender, Upstream};

    let can_split = state.recipient_count > 1 && state.duplicate_risk == DuplicateRisk::NotAccepted;
    // A stated delay that does not pause the upstream, or that one message keeps causing, is the
    // message's own.
    let has_own_delay = refusal.retry_after.is_some()
        && (state.was_widened
            || state.is_recurring && state.refusal_count > MAX_UNATTRIBUTED_REFUSALS);
    match (state.scope, refusal.class) {
        _ if state.duplicate_risk == DuplicateRisk::Unprotected => RetryDecision::Defer,
        (Sender | Upstream, _) if has_own_delay => RetryDecision::Defer,
        (Connection | Sender | Upstream, _) | (Recipient, Split) => RetryDecision::Requeue,
        (_, Reject) => RetryDecision::Fail,
        (Message, Split) if can_split => RetryDecision::SplitRecipients,
        // One recipient may cause the disconnects. Bisection isolates it.
        (Message, Reconnect) if state.refusal_count > 1 && can_split => {
            RetryDecision::SplitRecipients
        }
        (Message, Reconnect | Throttle | Connections) => RetryDecision::DeferWithShortBackoff,
        _ if state.duplicate_risk == DuplicateRisk::Deduplicated => {
            RetryDecision::DeferWithShortBackoff
        }
        _ => RetryDecision::Defer,
    }
}

/// Returns whether `refusal` may be of a null envelope sender, which some providers do not allow.
pub fn may_refuse_null_sender(refusal: &Refusal) -> bool {
    matches!(refusal.class, RefusalClass::Reject | RefusalClass::Account)
        && !refusal.stage.is_before_mail()
        && !(refusal.is_specific && refusal.stage == SmtpStage::Rcpt)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::RefusalClass as Class;
    use super::RefusalScope::*;
    use super::RetryDecision::*;
    use super::*;

    #[test]
    fn decide_retry_follows_policy_table() {
        let plain = RetryState {
            recipient_count: 1,
            ..RetryState::default()
        };
        let multiple = RetryState {
            recipient_count: 4,
            ..plain
        };
        let widened = RetryState {
            was_widened: true,
            ..plain
        };
        let recurring = RetryState {
            is_recurring: true,
            refusal_count: 3,
            ..multiple
        };
        let keyed = RetryState {
            duplicate_risk: DuplicateRisk::Deduplicated,
            ..multiple
        };
        let unkeyed = RetryState {
            duplicate_risk: DuplicateRisk::Unprotected,
            ..plain
        };
        let delay = Some(Duration::from_mins(30));
        #[rustfmt::skip]
        let table = [
            (Recipient,  Class::Reject,    None,  plain,     Fail),
            (Recipient,  Class::Reject,    delay, plain,     Fail),
            (Recipient,  Class::Defer,     delay, plain,     Defer),
            (Recipient,  Class::Split,     None,  multiple,  Requeue),
            (Message,    Class::Reject,    None,  recurring, Fail),
            (Message,    Class::Temporary, None,  plain,     Defer),
            (Message,    Class::Temporary, None,  keyed,     DeferWithShortBackoff),
            (Message,    Class::Temporary, None,  unkeyed,   Defer),
            (Message,    Class::Split,     None,  multiple,  SplitRecipients),
            (Message,    Class::Split,     None,  plain,     Defer),
            (Message,    Class::Account,   None,  recurring, Defer),
            (Message,    Class::Throttle,  None,  recurring, DeferWithShortBackoff),
            (Message,    Class::Reconnect, None,  multiple,  DeferWithShortBackoff),
            (Message,    Class::Reconnect, None,  recurring, SplitRecipients),
            (Sender,     Class::Reject,    None,  widened,   Requeue),
            (Sender,     Class::Reject,    delay, widened,   Defer),
            (Upstream,   Class::Defer,     delay, widened,   Defer),
            (Upstream,   Class::Account,   None,  plain,     Requeue),
            (Upstream,   Class::Throttle,  delay, plain,     Requeue),
            (Upstream,   Class::Throttle,  delay, recurring, Defer),
            (Upstream,   Class::Temporary, None,  keyed,     Requeue),
            (Upstream,   Class::Temporary, None,  unkeyed,   Defer),
            (Connection, Class::Reconnect, None,  plain,     Requeue),
        ];
        for (scope, class, retry_after, state, expected) in table {
            let refusal = Refusal {
                class,
                retry_after,
                ..Refusal::from_failure(SmtpStage::End, String::new())
            };
            let state = RetryState { scope, ..state };
            assert_eq!(
                decide_retry(&refusal, state),
                expected,
                "{refusal:?} in {state:?}"
            );
        }
    }
}
