//! The limits that apply across upstreams: per sender and per recipient address.

use std::collections::{BTreeMap, HashMap};

use super::persistent_limiter::{PersistentLimiter, PriorUsage};
use super::recipient_limits::{RecipientFlood, RecipientLimits};
use crate::action::SchedulerContext;
use crate::config::SchedulerConfig;
use crate::ids::{MessageId, RecipientId, SenderId};
use crate::message::Message;
use crate::rate_limit::{Channel, Cost, Quota, QuotaPriority, RateLimitWait, RateLimiter, Usage};
use crate::saved::BudgetOwner;
use crate::time::MonotonicTime;

#[derive(Default)]
pub struct SenderLimits {
    limiters: BTreeMap<SenderId, PersistentLimiter>,
    recipient_limits: RecipientLimits,
    has_refunded: bool,
}

/// One message of a submission, with its selected recipients and its reservation.
#[derive(Clone, Debug)]
pub struct SubmissionMember {
    pub id: MessageId,
    pub recipients: Vec<RecipientId>,
    pub sender: Option<SenderId>,
    /// The cost reserved with the sender and recipient limits. `None` once it is settled.
    pub reservation: Option<Cost>,
    /// The reservation was saved, and must be synced before the commit.
    pub is_reservation_saved: bool,
}

impl SubmissionMember {
    pub fn new(
        id: MessageId,
        recipients: Vec<RecipientId>,
        sender: Option<SenderId>,
    ) -> SubmissionMember {
        SubmissionMember {
            id,
            recipients,
            sender,
            reservation: None,
            is_reservation_saved: false,
        }
    }
}

impl SenderLimits {
    pub fn apply_config(
        &mut self,
        config: &SchedulerConfig,
        saved_usage: &mut HashMap<BudgetOwner, Usage>,
        context: &mut SchedulerContext,
    ) {
        let mut previous_limiters = std::mem::take(&mut self.limiters);
        for (id, limits) in &config.sender_limits {
            let owner = BudgetOwner::Sender(id.clone());
            let prior_usage = previous_limiters.remove(id).map_or_else(
                || PriorUsage::Saved(saved_usage.remove(&owner).unwrap_or_default()),
                PriorUsage::Limiter,
            );
            let quota = Quota {
                limits: limits.clone(),
                reserve: 0.0,
            };
            self.limiters.insert(
                id.clone(),
                PersistentLimiter::new(owner, &quota, prior_usage, config, context),
            );
        }
        saved_usage.extend(
            previous_limiters
                .into_iter()
                .map(|(id, persistent_limiter)| {
                    (BudgetOwner::Sender(id), persistent_limiter.get_usage())
                }),
        );
        let upstream_limits = config
            .upstreams
            .iter()
            .flat_map(|upstream| &upstream.quota.limits);
        self.recipient_limits
            .apply_config(&config.recipient_limits, upstream_limits);
    }

    /// Returns the limiter of `sender`, or `None` if it has no limits.
    pub fn get_limiter_mut(&mut self, sender: Option<&SenderId>) -> Option<&mut dyn RateLimiter> {
        Some(self.limiters.get_mut(sender?)?.get_limiter_mut())
    }

    pub fn check_quota(
        &mut self,
        sender: Option<&SenderId>,
        cost: Cost,
        priority: QuotaPriority,
        now: MonotonicTime,
    ) -> Result<(), RateLimitWait> {
        self.get_limiter_mut(sender)
            .map_or(Ok(()), |limiter| limiter.check_quota(cost, priority, now))
    }

    /// Returns when `address` may next receive a message, or `None` if it may at `now`.
    pub fn find_recipient_blocked_until(
        &mut self,
        address: &str,
        now: MonotonicTime,
    ) -> Option<MonotonicTime> {
        self.recipient_limits.find_blocked_until(address, now)
    }

    /// See [`RecipientLimits::is_frequent_recipient`].
    pub fn is_frequent_recipient(&mut self, address: &str, now: MonotonicTime) -> bool {
        self.recipient_limits.is_frequent_recipient(address, now)
    }

    /// See [`RecipientLimits::detect_flood`].
    pub fn detect_recipient_flood(&mut self, now: MonotonicTime) -> Option<RecipientFlood> {
        self.recipient_limits.detect_flood(now)
    }

    /// Returns whether any sender's quota has been refunded since the last call.
    pub fn take_refunded_flag(&mut self) -> bool {
        std::mem::take(&mut self.has_refunded)
    }

    pub fn mark_idle(&mut self, sender: &SenderId) {
        if let Some(limiter) = self.get_limiter_mut(Some(sender)) {
            limiter.mark_idle(Channel::Single);
        }
    }

    /// Reserves `cost` for `member` with its sender's and recipients' limits.
    pub fn reserve_quota(
        &mut self,
        member: &mut SubmissionMember,
        message: &Message,
        cost: Cost,
        priority: QuotaPriority,
        context: &mut SchedulerContext,
    ) {
        message
            .iter_addresses(&member.recipients)
            .for_each(|address| self.recipient_limits.reserve_quota(address));
        let persistent_limiter = member
            .sender
            .as_ref()
            .and_then(|sender| self.limiters.get_mut(sender));
        member.reservation = Some(cost);
        member.is_reservation_saved = persistent_limiter.is_some_and(|persistent_limiter| {
            persistent_limiter.reserve_quota(cost, priority, context)
        });
    }

    /// Settles the reservation of `member`, if it has one. `sent_recipients`, which must be sorted,
    /// received the message or may have.
    pub fn settle_reservation(
        &mut self,
        member: &mut SubmissionMember,
        message: &Message,
        sent_recipients: &[RecipientId],
        context: &mut SchedulerContext,
    ) {
        let Some(reserved) = member.reservation.take() else {
            return;
        };
        for id in &member.recipients {
            self.recipient_limits.settle_reservation(
                &message[*id].address,
                sent_recipients.binary_search(id).is_ok(),
                context.now,
            );
        }
        if let Some(persistent_limiter) = member
            .sender
            .as_ref()
            .and_then(|sender| self.limiters.get_mut(sender))
        {
            let consumed = if sent_recipients.is_empty() {
                Cost::ZERO
            } else {
                Cost::from_message(sent_recipients.len(), reserved.bytes)
            };
            self.has_refunded |= consumed.recipients < reserved.recipients;
            persistent_limiter.settle_reservation(reserved, consumed, context);
        }
    }
}
