//! Delivery statistics since the relay started, for the status report and the metrics.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::Duration;

use scheduler::rate_limit::{Cost, Limit, LimitUnit, Usage};
use scheduler::{
    BudgetOwner, MailEvent, MailEventKind, MonotonicTime, RefusalClass, SenderId,
    SubmissionOutcome, SubmissionResult, UpstreamId,
};

use super::clients::make_upstream_id;
use super::snapshot::{QueueTimeHistogram, SendRateSeries};
use crate::config::Config;

const BUCKETS_PER_WINDOW: u32 = 20;
const BUCKET_COUNT: u64 = 120;
const DEFAULT_WINDOW: Duration = Duration::from_secs(60);
const QUEUE_TIME_BOUNDS_SECONDS: [f64; 10] = [
    0.1, 1.0, 5.0, 15.0, 60.0, 300.0, 900.0, 3600.0, 21_600.0, 86_400.0,
];

#[derive(Default)]
pub struct DeliveryStatistics {
    pub upstreams: HashMap<UpstreamId, UpstreamStatistics>,
    pub senders: HashMap<SenderId, SenderCounts>,
    pub consecutive_failures: Option<ConsecutiveFailures>,
}

/// Message counts of one sender.
#[derive(Clone, Copy, Default)]
pub struct SenderCounts {
    pub accepted: u64,
    pub sent: u64,
    pub failed: u64,
}

/// A sequence of failed messages with no successful delivery between them. Bounces are ignored.
#[derive(Clone)]
pub struct ConsecutiveFailures {
    pub started_at: MonotonicTime,
    pub message_count: u64,
    pub last_reply: String,
}

impl DeliveryStatistics {
    /// Selects each upstream's charted limit. The send histogram is initialized from `saved_usage`,
    /// so that a restart does not clear it.
    pub fn apply_config(&mut self, config: &Config, saved_usage: &HashMap<BudgetOwner, Usage>) {
        for upstream in &config.upstreams {
            let usage = saved_usage.get(&BudgetOwner::Upstream(make_upstream_id(upstream)));
            self.upstreams
                .entry(make_upstream_id(upstream))
                .or_default()
                .select_charted_limit(&upstream.limits, usage);
        }
    }

    pub fn record_outcome(&mut self, upstream: &UpstreamId, outcome: &SubmissionOutcome) {
        let find_primary_refusal = || {
            outcome
                .refused_recipients
                .iter()
                .map(|(_, refusal)| refusal)
                .max_by_key(|refusal| refusal.compute_severity())
        };
        let class = match &outcome.result {
            SubmissionResult::Accepted(_) => None,
            SubmissionResult::Refused(refusal) | SubmissionResult::ServerError(refusal) => {
                Some(refusal.class)
            }
            SubmissionResult::Indeterminate(_) | SubmissionResult::KeyConflict(_) => {
                Some(RefusalClass::Temporary)
            }
            SubmissionResult::Unsupported(_) => Some(RefusalClass::Reject),
            _ => find_primary_refusal().map(|refusal| refusal.class),
        };
        if let Some((class, statistics)) = class.zip(self.upstreams.get_mut(upstream)) {
            statistics.count_outcome(class.as_str());
        }
    }

    pub fn record_mail_event(&mut self, event: &MailEvent) {
        let message = &event.message;
        // A message is counted once, when it has no pending recipient left.
        let completed_count = u64::from(message.iter_pending_recipients().next().is_none());
        let mut discarded_counts = SenderCounts::default();
        let counts = event
            .sender
            .as_ref()
            .map_or(&mut discarded_counts, |sender| {
                self.senders.entry(sender.clone()).or_default()
            });
        match &event.kind {
            MailEventKind::Accepted => counts.accepted += 1,
            MailEventKind::Sent { upstream, .. } => {
                counts.sent += completed_count;
                self.consecutive_failures
                    .take_if(|_| !message.header_summary.is_dsn);
                if let Some(statistics) = self.upstreams.get_mut(upstream) {
                    let cost = Cost::from_message(event.recipients.len(), message.size);
                    statistics.record_sent_message(
                        cost,
                        event.occurred_at - message.get_wait_start_time(),
                        event.occurred_at,
                    );
                }
            }
            MailEventKind::Failed { reply, .. } if !message.header_summary.is_dsn => {
                counts.failed += completed_count;
                let (started_at, previous_count) = self
                    .consecutive_failures
                    .as_ref()
                    .map_or((event.occurred_at, 0), |failures| {
                        (failures.started_at, failures.message_count)
                    });
                self.consecutive_failures = Some(ConsecutiveFailures {
                    started_at,
                    message_count: previous_count + completed_count,
                    last_reply: reply.clone(),
                });
            }
            MailEventKind::Expired | MailEventKind::Failed { .. } => {
                counts.failed += completed_count;
            }
            _ => {}
        }
    }
}

#[derive(Default)]
pub struct UpstreamStatistics {
    /// Submission counts, keyed by `sent` or by the refusal class.
    pub outcomes: BTreeMap<&'static str, u64>,
    /// Histogram of time in queue: one count per bound in `QUEUE_TIME_BOUNDS_SECONDS`, and one for
    /// longer times.
    queue_time_counts: [u64; QUEUE_TIME_BOUNDS_SECONDS.len() + 1],
    total_queue_time: Duration,
    /// The non-batch limit with the shortest window, against which sends are charted.
    charted_limit: Option<Limit>,
    /// Units sent per time bucket, as (bucket number, units), oldest first.
    send_buckets: VecDeque<(u64, u64)>,
}

impl UpstreamStatistics {
    fn select_charted_limit(&mut self, limits: &[Limit], usage: Option<&Usage>) {
        let charted_limit = limits
            .iter()
            .copied()
            .filter(|limit| limit.unit != LimitUnit::Batches)
            .min_by_key(|limit| limit.window);
        if std::mem::replace(&mut self.charted_limit, charted_limit) != charted_limit {
            self.send_buckets.clear();
            for usage_record in usage
                .and_then(|usage| usage.records.get(&self.get_charted_window()))
                .into_iter()
                .flatten()
            {
                self.add_to_send_histogram(usage_record.cost, usage_record.recorded_at);
            }
        }
    }

    fn count_outcome(&mut self, outcome: &'static str) {
        *self.outcomes.entry(outcome).or_default() += 1;
    }

    fn record_sent_message(&mut self, cost: Cost, queue_time: Duration, now: MonotonicTime) {
        self.count_outcome("sent");
        self.queue_time_counts[QUEUE_TIME_BOUNDS_SECONDS
            .partition_point(|&upper_bound| upper_bound < queue_time.as_secs_f64())] += 1;
        self.total_queue_time = self.total_queue_time.saturating_add(queue_time);
        self.add_to_send_histogram(cost, now);
    }

    fn add_to_send_histogram(&mut self, cost: Cost, sent_at: MonotonicTime) {
        let bucket = self.compute_bucket_number(sent_at);
        let units = self
            .charted_limit
            .map_or(cost.messages, |limit| cost.count_units(&limit));
        match self.send_buckets.back_mut() {
            Some((last_bucket, total)) if *last_bucket == bucket => *total += units,
            _ => self.send_buckets.push_back((bucket, units)),
        }
        while self
            .send_buckets
            .pop_front_if(|(first_bucket, _)| *first_bucket + BUCKET_COUNT <= bucket)
            .is_some()
        {}
    }

    pub fn build_queue_time_histogram(&self) -> QueueTimeHistogram {
        QueueTimeHistogram {
            bounds_seconds: QUEUE_TIME_BOUNDS_SECONDS.into(),
            counts: self.queue_time_counts.into(),
            total_seconds: self.total_queue_time.as_secs_f64(),
        }
    }

    pub fn build_send_histogram(&self, now: MonotonicTime) -> SendRateSeries {
        let get_bucket_units = |bucket| {
            self.send_buckets
                .iter()
                .find(|(bucket_number, _)| *bucket_number == bucket)
                .map_or(0, |(_, units)| *units)
        };
        let last_bucket = self.compute_bucket_number(now);
        SendRateSeries {
            unit: self.get_charted_unit(),
            quota: self.charted_limit.map(|limit| limit.quota),
            window_seconds: self.get_charted_window().as_secs_f64(),
            bars_per_window: BUCKETS_PER_WINDOW,
            bars: (last_bucket.saturating_sub(BUCKET_COUNT - 1)..=last_bucket)
                .map(get_bucket_units)
                .collect(),
        }
    }

    fn get_charted_unit(&self) -> LimitUnit {
        self.charted_limit
            .map_or(LimitUnit::Messages, |limit| limit.unit)
    }

    fn get_charted_window(&self) -> Duration {
        self.charted_limit
            .map_or(DEFAULT_WINDOW, |limit| limit.window)
    }

    fn compute_bucket_number(&self, now: MonotonicTime) -> u64 {
        now.0
            .div_duration_f64(self.get_charted_window() / BUCKETS_PER_WINDOW) as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::events::history::test_fixture::{build_event, build_numbered_message};

    #[test]
    fn consecutive_failures_ignore_bounces() {
        let mut statistics = DeliveryStatistics::default();
        for (is_dsn, reply, expected_reply) in [
            (true, "501 first bounce", None),
            (false, "554 message", Some("554 message")),
            (true, "501 second bounce", Some("554 message")),
        ] {
            let mut message = build_numbered_message(0);
            message.header_summary.is_dsn = is_dsn;
            let kind = MailEventKind::Failed {
                upstream: None,
                reply: reply.into(),
            };
            statistics.record_mail_event(&build_event(&message, 0..1, kind));
            let failures = statistics.consecutive_failures.as_ref();
            assert_eq!(
                failures.map(|failures| failures.last_reply.as_str()),
                expected_reply
            );
        }
    }
}
