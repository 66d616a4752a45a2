//! Decides whether failed recipients get a delivery status notification (DSN, or bounce). A DSN
//! never gets one, and DSNs are rate-limited to protect the quota. A sender that is over its limit
//! gets one summary an hour.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::model::Message;
use crate::action::{LogEvent, SchedulerAction, SchedulerContext};
use crate::rate_limit::{Cost, Limit, SlidingWindowLog, UsageRecord};
use crate::time::MonotonicTime;

const SENDER_WINDOW: Duration = Duration::from_hours(1);
const MAX_DSNS_PER_SENDER: u32 = 30;
/// DSNs may use at most `1 / QUOTA_DIVISOR` of each long limit.
const QUOTA_DIVISOR: u64 = 10;
/// Bounds memory when envelope senders are unique. Further senders get no DSN in that window.
const MAX_SENDERS: usize = 10_000;

/// Why a failed message gets no DSN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DsnSuppression {
    #[error("the message is itself a bounce")]
    MessageIsDsn,
    #[error("the sender disabled notices with NOTIFY")]
    NotRequested,
    #[error("too many notices in the rate limit window")]
    RateLimited,
}

/// One envelope sender's DSNs in its current window.
struct SenderWindow {
    ends_at: MonotonicTime,
    dsn_count: u32,
    /// The latest message whose DSN was over the limit, and the number of earlier ones.
    summary: Option<(Arc<Message>, u64)>,
}

#[derive(Default)]
pub struct DsnPolicy {
    limits: Vec<(Limit, SlidingWindowLog)>,
    senders: BTreeMap<String, SenderWindow>,
    /// The earliest end of a window that has a summary.
    next_summary_at: Option<MonotonicTime>,
}

impl DsnPolicy {
    pub fn apply_config<'a>(&mut self, limits: impl Iterator<Item = &'a Limit>) {
        let mut previous_limits = std::mem::take(&mut self.limits);
        for &limit in limits.filter(|limit| limit.is_long()) {
            let existing_log = previous_limits
                .iter()
                .position(|(previous_limit, _)| previous_limit.window == limit.window)
                .map(|index| previous_limits.remove(index).1);
            self.limits.push((
                Limit {
                    quota: limit.quota.div_ceil(QUOTA_DIVISOR),
                    ..limit
                },
                existing_log.unwrap_or_else(|| SlidingWindowLog::new(limit.window)),
            ));
        }
    }

    /// Returns the action that bounces the unreported failures of `message`, or that logs why not.
    pub fn build_bounce_action(
        &mut self,
        message: Arc<Message>,
        now: MonotonicTime,
    ) -> SchedulerAction {
        match self.admit_dsn(&message, now) {
            Ok(()) => SchedulerAction::Bounce {
                message,
                other_message_count: 0,
            },
            Err(reason) => SchedulerAction::Log(LogEvent::BounceSuppressed(message.id, reason)),
        }
    }

    /// Sends the summaries of the windows that have ended, and schedules a wakeup for the next.
    pub fn send_due_summaries(&mut self, context: &mut SchedulerContext) {
        let now = context.now;
        if self
            .next_summary_at
            .take_if(|due_at| *due_at <= now)
            .is_some()
        {
            for window in self
                .senders
                .values_mut()
                .filter(|window| window.ends_at <= now)
            {
                if let Some((message, other_message_count)) = window
                    .summary
                    .take_if(|(message, _)| charge_dsn(&mut self.limits, message, now))
                {
                    context.push_action(SchedulerAction::Bounce {
                        message,
                        other_message_count,
                    });
                } else if window.summary.is_some() {
                    window.ends_at = now + SENDER_WINDOW;
                }
            }
            self.next_summary_at = self
                .senders
                .values()
                .filter(|window| window.summary.is_some())
                .map(|window| window.ends_at)
                .min();
        }
        context.schedule_wakeup(self.next_summary_at.unwrap_or(MonotonicTime::NEVER));
    }

    fn admit_dsn(
        &mut self,
        message: &Arc<Message>,
        now: MonotonicTime,
    ) -> Result<(), DsnSuppression> {
        if message.header_summary.is_dsn || message.sender.is_empty() {
            return Err(DsnSuppression::MessageIsDsn);
        }
        if !message
            .iter_unreported_failures()
            .any(|recipient| recipient.is_dsn_requested)
        {
            return Err(DsnSuppression::NotRequested);
        }
        let sender = message.sender.to_lowercase();
        let is_current = |window: &SenderWindow| now < window.ends_at || window.summary.is_some();
        if !self.senders.get(&sender).is_some_and(is_current) {
            self.senders.remove(&sender);
            if self.senders.len() >= MAX_SENDERS {
                self.senders.retain(|_, window| is_current(window));
            }
            (self.senders.len() < MAX_SENDERS).ok_or(DsnSuppression::RateLimited)?;
        }
        let window = self.senders.entry(sender).or_insert(SenderWindow {
            ends_at: now + SENDER_WINDOW,
            dsn_count: 0,
            summary: None,
        });
        if window.dsn_count < MAX_DSNS_PER_SENDER && charge_dsn(&mut self.limits, message, now) {
            window.dsn_count += 1;
            return Ok(());
        }
        let other_message_count = window.summary.as_ref().map_or(0, |(_, count)| count + 1);
        window.summary = Some((message.clone(), other_message_count));
        self.next_summary_at = self
            .next_summary_at
            .into_iter()
            .chain([window.ends_at])
            .min();
        Err(DsnSuppression::RateLimited)
    }
}

/// Charges the DSN of `message` to `limits`. Returns false, and charges nothing, if one is used up.
fn charge_dsn(
    limits: &mut [(Limit, SlidingWindowLog)],
    message: &Message,
    now: MonotonicTime,
) -> bool {
    let has_quota = limits.iter_mut().all(|(limit, window_log)| {
        window_log.remove_expired(now);
        window_log.total_cost().count_units(limit) < limit.quota
    });
    let cost = Cost::from_message(1, message.header_summary.header_len as u64);
    for (_, window_log) in limits.iter_mut().filter(|_| has_quota) {
        window_log.record_usage(UsageRecord {
            recorded_at: now,
            cost,
        });
    }
    has_quota
}
