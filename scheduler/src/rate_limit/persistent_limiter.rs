//! Wraps the rate limiter of one upstream or sender, and persists each change so that a restart
//! refills no quota.

use crate::action::{SchedulerAction, SchedulerContext};
use crate::config::SchedulerConfig;
use crate::rate_limit::{Cost, Quota, QuotaPriority, RateLimiter, Usage};
use crate::saved::{BudgetOwner, StateChange};
use crate::time::MonotonicTime;

pub struct PersistentLimiter {
    owner: BudgetOwner,
    limiter: Box<dyn RateLimiter>,
}

/// The initial usage of a new `PersistentLimiter`.
pub enum PriorUsage {
    /// The limiter from before a reload. Its reservations will still be settled.
    Limiter(PersistentLimiter),
    /// The usage saved before a restart. Its reservations may have been consumed at any time up to
    /// now, so they are charged at the current time.
    Saved(Usage),
}

impl PersistentLimiter {
    pub fn new(
        owner: BudgetOwner,
        quota: &Quota,
        prior_usage: PriorUsage,
        config: &SchedulerConfig,
        context: &mut SchedulerContext,
    ) -> PersistentLimiter {
        let (usage, unsettled) = match prior_usage {
            PriorUsage::Limiter(previous) => (previous.limiter.get_usage(), Cost::ZERO),
            PriorUsage::Saved(usage) => (usage.clone(), usage.reserved),
        };
        let mut limiter = (config.limiter_factory)(&owner, quota, &usage, context.now);
        if unsettled != Cost::ZERO {
            limiter.settle_reservation(unsettled, unsettled, context.now);
        }
        let is_unused = usage.reserved == Cost::ZERO && usage.records.values().all(Vec::is_empty);
        if config.is_sending && !is_unused {
            context.push_action(SchedulerAction::Save(StateChange::UsageReplaced(
                owner.clone(),
                limiter.get_usage(),
            )));
        }
        PersistentLimiter { owner, limiter }
    }

    /// Returns the limiter. Reserve and settle through `self` instead, which persists the change.
    pub fn get_limiter_mut(&mut self) -> &mut dyn RateLimiter {
        &mut *self.limiter
    }

    pub fn get_usage(&self) -> Usage {
        self.limiter.get_usage()
    }

    /// Reserves `cost`. Returns whether the reservation was saved, in which case it must be synced
    /// before the commit.
    pub fn reserve_quota(
        &mut self,
        cost: Cost,
        priority: QuotaPriority,
        context: &mut SchedulerContext,
    ) -> bool {
        self.limiter.reserve_quota(cost, priority, context.now);
        let has_limits = self.has_limits(context.now);
        if has_limits {
            let usage = Usage {
                reserved: self.limiter.get_latest_usage().reserved,
                ..Usage::default()
            };
            context.push_action(SchedulerAction::Save(StateChange::UsageUpdated(
                self.owner.clone(),
                usage,
            )));
        }
        has_limits
    }

    pub fn settle_reservation(
        &mut self,
        reserved: Cost,
        consumed: Cost,
        context: &mut SchedulerContext,
    ) {
        self.limiter
            .settle_reservation(reserved, consumed, context.now);
        if self.has_limits(context.now) {
            context.push_action(SchedulerAction::Save(StateChange::UsageUpdated(
                self.owner.clone(),
                self.limiter.get_latest_usage(),
            )));
        }
    }

    fn has_limits(&mut self, now: MonotonicTime) -> bool {
        !self.limiter.list_remaining_quota(now).is_empty()
    }
}
