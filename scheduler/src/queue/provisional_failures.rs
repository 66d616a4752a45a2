//! The recent permanent failures whose reply may yet prove to concern a whole sender or upstream.
//!
//! Such a message is requeued if its refusal widens. Until that is known, its bounce is withheld.

use std::sync::Arc;
use std::time::Duration;

use crate::ids::{MessageId, UpstreamId};
use crate::message::{Message, SenderScope, UnconfirmedSubmission};
use crate::time::MonotonicTime;

/// How long a bounce waits for further evidence, once no other mail is ready to provide it.
const MIN_BOUNCE_DELAY: Duration = Duration::from_secs(2);
const MAX_BOUNCE_DELAY: Duration = Duration::from_mins(10);
const MAX_FAILURES: usize = 256;

pub struct ProvisionalFailure {
    /// The current state of the message.
    pub message: Arc<Message>,
    pub upstream: UpstreamId,
    pub reply: String,
    /// The unconfirmed submission whose replay was refused, if it was a replay.
    pub unconfirmed: Option<UnconfirmedSubmission>,
    /// An acceptance in this scope confirms the failure.
    sender: SenderScope,
    pub failed_at: MonotonicTime,
    is_bounce_withheld: bool,
}

/// Oldest first.
#[derive(Default)]
pub struct ProvisionalFailures(Vec<ProvisionalFailure>);

impl ProvisionalFailures {
    /// Adds a failure. Returns the message of the oldest one if it was dropped to make room.
    pub fn add_failure(
        &mut self,
        message: Arc<Message>,
        upstream: UpstreamId,
        reply: String,
        unconfirmed: Option<UnconfirmedSubmission>,
        now: MonotonicTime,
    ) -> Option<Arc<Message>> {
        let earlier_failure = self
            .take_matching(|failure| failure.message.id == message.id)
            .pop();
        let unconfirmed = unconfirmed.or_else(|| earlier_failure?.unconfirmed);
        let sender = SenderScope::from_reply(&message, &reply);
        self.0.push(ProvisionalFailure {
            message,
            upstream,
            reply,
            unconfirmed,
            sender,
            failed_at: now,
            is_bounce_withheld: true,
        });
        (self.0.len() > MAX_FAILURES).then(|| self.0.remove(0).message)
    }

    pub fn update_message(&mut self, message: &Arc<Message>) {
        for failure in self
            .0
            .iter_mut()
            .filter(|failure| failure.message.id == message.id)
        {
            failure.message = message.clone();
        }
    }

    pub fn remove_message(&mut self, id: MessageId) {
        self.0.retain(|failure| failure.message.id != id);
    }

    pub fn is_bounce_withheld(&self, id: MessageId) -> bool {
        self.0
            .iter()
            .any(|failure| failure.message.id == id && failure.is_bounce_withheld)
    }

    pub fn has_withheld_bounces(&self) -> bool {
        self.0.iter().any(|failure| failure.is_bounce_withheld)
    }

    /// Removes and returns the failures for which `predicate` is true.
    pub fn take_matching(
        &mut self,
        predicate: impl Fn(&ProvisionalFailure) -> bool,
    ) -> Vec<ProvisionalFailure> {
        self.0
            .extract_if(.., |failure| predicate(failure))
            .collect()
    }

    /// Removes and returns the failures that the acceptance of `accepted` by `upstream` confirms.
    pub fn take_confirmed(
        &mut self,
        upstream: &UpstreamId,
        accepted: &Message,
    ) -> Vec<ProvisionalFailure> {
        self.take_matching(|failure| {
            failure.upstream == *upstream && failure.sender.contains(accepted)
        })
    }

    /// Stops withholding the bounces that are due at `now`. Returns their messages, and when the
    /// next one is due. `is_busy` is whether other mail is ready or in flight.
    pub fn release_due_bounces(
        &mut self,
        is_busy: bool,
        now: MonotonicTime,
    ) -> (Vec<Arc<Message>>, MonotonicTime) {
        let delay = if is_busy {
            MAX_BOUNCE_DELAY
        } else {
            MIN_BOUNCE_DELAY
        };
        let mut messages = Vec::new();
        let mut next_due_at = MonotonicTime::NEVER;
        for failure in self
            .0
            .iter_mut()
            .filter(|failure| failure.is_bounce_withheld)
        {
            let due_at = failure.failed_at + delay;
            if due_at <= now {
                failure.is_bounce_withheld = false;
                messages.push(failure.message.clone());
            } else {
                next_due_at = next_due_at.min(due_at);
            }
        }
        (messages, next_due_at)
    }
}
