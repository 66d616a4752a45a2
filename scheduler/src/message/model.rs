//! A message's envelope, metadata and delivery state. After it is queued, only the scheduler
//! changes it.

use std::net::IpAddr;
use std::ops::{Index, IndexMut};

use super::lane::Lane;
use crate::dispatch::Deferral;
use crate::ids::{MessageId, RecipientId, UpstreamId};
use crate::time::MonotonicTime;

/// A queued message, without its content.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Message {
    pub id: MessageId,
    /// Size of the stored content, in bytes.
    pub size: u64,
    pub received_at: MonotonicTime,
    pub expires_at: Option<MonotonicTime>,
    /// The lane that the client requested or an operator set. The sender's `highest_lane` is
    /// applied when sending.
    pub lane: Lane,
    /// The client's login, only if its password was verified.
    pub login: Option<String>,
    /// `None` for a Unix socket, the drop directory and the relay's own bounces.
    pub client: Option<IpAddr>,
    /// The envelope sender as submitted. Rewriting and aliases are applied when sending.
    pub sender: String,
    pub recipients: Vec<Recipient>,
    pub header_summary: HeaderSummary,
    /// Random input to the idempotency key, so that keys differ between relays. Changing it changes
    /// the key.
    pub nonce: u64,
    pub delivery_state: DeliveryState,
}

/// Values extracted from the content, so that only sending needs to read the content.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HeaderSummary {
    pub from: String,
    pub subject: String,
    pub message_id: String,
    pub header_len: usize,
    pub is_8bit: bool,
    /// The stored header contains UTF-8, which requires SMTPUTF8.
    pub has_utf8_header: bool,
    /// The message is a bounce, from this relay or another, so it never causes one.
    pub is_dsn: bool,
}

/// The mutable, message-level state of delivery.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DeliveryState {
    pub is_held: bool,
    /// The send time that the sender requested. `None` once the message is released.
    pub scheduled_for: Option<MonotonicTime>,
    /// When the message last left the held, scheduled or failed state.
    pub released_at: Option<MonotonicTime>,
    /// When an operator last changed the lane. `max_age` is measured from no earlier than this.
    pub lane_changed_at: Option<MonotonicTime>,
    pub refusals: RefusalCount,
    pub not_before: MonotonicTime,
    pub unconfirmed_submission: Option<UnconfirmedSubmission>,
    /// Recipients per transaction. Set when the provider refused the recipient count without
    /// identifying the excess recipients.
    pub max_recipients: Option<usize>,
    /// Bytes that re-encoding adds to `Message::size`. Reservations under a byte limit include
    /// them.
    pub encoding_overhead: u64,
    /// The message must be sent as a single submission: a batch cannot contain it, or was refused
    /// because of it.
    pub is_unbatchable: bool,
    /// The null sender was refused, so the message is sent with a non-empty envelope sender.
    pub needs_fallback_sender: bool,
    pub failed_at: Option<MonotonicTime>,
    /// An operator retried the message after it failed, so the provider must not treat it as a
    /// duplicate.
    pub was_retried_after_failure: bool,
    /// An operator requested delivery even if the message has expired.
    pub ignores_expiry: bool,
    /// The upstreams that cannot represent the message.
    pub incompatible_upstreams: Vec<UpstreamId>,
    /// The operator who deleted the message while it was in an unconfirmed batch. The deletion
    /// takes effect once the batch is resolved.
    pub deleted_by: Option<String>,
}

/// The refusals of a message that may be caused by either the message or the upstream.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct RefusalCount {
    pub count: u32,
    pub last_refused_at: MonotonicTime,
}

/// A submission that the provider may have accepted. The retry must be identical to have the same
/// idempotency key.
#[derive(Clone, Debug, PartialEq)]
pub struct UnconfirmedSubmission {
    pub upstream: UpstreamId,
    pub recipients: Vec<RecipientId>,
    /// `None` in a record that 0.2.0 or earlier wrote.
    pub first_sent_at: Option<MonotonicTime>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Recipient {
    pub address: String,
    pub state: RecipientState,
    /// The provider's last reply, or the relay's own failure reason.
    pub reply: Option<String>,
    /// The address came from an alias or a redirect, so it is sent upstream even if its domain is
    /// local.
    pub is_from_alias: bool,
    /// False after `NOTIFY=NEVER` (RFC 3461 §4.1).
    pub is_dsn_requested: bool,
    /// A bounce was sent or suppressed. A failed retry causes no second bounce.
    pub was_bounced: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RecipientState {
    Pending(Deferral),
    Delivered,
    Failed,
    /// A local name. The addresses of its alias, if any, were added to the recipients.
    Aliased,
    /// Not matched by `[recipients] allow`. The `redirect` address was added to the recipients.
    Redirected,
}

/// The summary of a message that queue ordering and counts use.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct QueueStatus {
    /// The number of recipients still to be sent to.
    pub pending_count: u32,
    /// The earliest time of the next attempt. Zero unless the message is deferred or scheduled.
    pub due_at: MonotonicTime,
    pub is_held: bool,
    pub is_scheduled: bool,
    /// At least one recipient failed permanently.
    pub has_failed: bool,
}

impl QueueStatus {
    /// Returns whether the message will be sent without operator action.
    pub fn is_live(&self) -> bool {
        self.pending_count > 0 && !self.is_held
    }

    pub fn is_queued(&self) -> bool {
        self.is_live() && !self.is_scheduled
    }

    pub fn is_deferred(&self) -> bool {
        self.is_queued() && self.due_at != MonotonicTime::ZERO
    }
}

impl Recipient {
    pub fn new(address: String) -> Recipient {
        let state = RecipientState::Pending(Deferral::default());
        Recipient {
            address,
            state,
            reply: None,
            is_from_alias: false,
            is_dsn_requested: true,
            was_bounced: false,
        }
    }

    /// Returns the retry state, or `None` unless the recipient is pending.
    pub fn get_deferral(&self) -> Option<Deferral> {
        if let RecipientState::Pending(deferral) = self.state {
            Some(deferral)
        } else {
            None
        }
    }
}

impl Message {
    pub fn compute_queue_status(&self) -> QueueStatus {
        let DeliveryState {
            is_held,
            scheduled_for,
            not_before,
            ..
        } = self.delivery_state;
        let iter_due_times = || {
            self.iter_pending_recipients()
                .map(|(_, deferral)| deferral.due_at)
        };
        let not_before = not_before.max(scheduled_for.unwrap_or_default());
        QueueStatus {
            pending_count: iter_due_times().count() as u32,
            due_at: iter_due_times()
                .min()
                .map_or(MonotonicTime::ZERO, |due_at| due_at.max(not_before)),
            is_held,
            is_scheduled: scheduled_for.is_some(),
            has_failed: self.iter_failed_recipients().next().is_some(),
        }
    }

    pub fn iter_recipient_ids(&self) -> impl Iterator<Item = RecipientId> + use<> {
        (0..self.recipients.len() as u32).map(RecipientId)
    }

    pub fn iter_pending_recipients(&self) -> impl Iterator<Item = (RecipientId, Deferral)> {
        self.iter_recipient_ids()
            .filter_map(|id| Some((id, self[id].get_deferral()?)))
    }

    pub fn iter_failed_recipients(&self) -> impl Iterator<Item = &Recipient> {
        self.recipients
            .iter()
            .filter(|recipient| recipient.state == RecipientState::Failed)
    }

    /// Returns the failed recipients that no bounce has covered yet.
    pub fn iter_unreported_failures(&self) -> impl Iterator<Item = &Recipient> {
        self.iter_failed_recipients()
            .filter(|recipient| !recipient.was_bounced)
    }

    /// Returns whether the message is a bounce that this relay generated.
    pub fn is_local_dsn(&self) -> bool {
        self.header_summary.is_dsn && self.header_summary.message_id.starts_with("<notice.")
    }

    pub fn iter_addresses(&self, ids: &[RecipientId]) -> impl Iterator<Item = &str> {
        ids.iter().map(|&id| self[id].address.as_str())
    }

    /// Returns when the message was last released, or else when it was received.
    pub fn get_wait_start_time(&self) -> MonotonicTime {
        self.delivery_state.released_at.unwrap_or(self.received_at)
    }
}

impl Index<RecipientId> for Message {
    type Output = Recipient;

    fn index(&self, id: RecipientId) -> &Recipient {
        &self.recipients[id.0 as usize]
    }
}

impl IndexMut<RecipientId> for Message {
    fn index_mut(&mut self, id: RecipientId) -> &mut Recipient {
        &mut self.recipients[id.0 as usize]
    }
}
