//! Builds a [`RelayStatus`] from the delivery snapshot and the spool's counts, with human-readable
//! reasons.

use std::time::Duration;

use scheduler::rate_limit::{Channel, Limit, RateLimitWait, ReducedRate, ReserveAccess};
use scheduler::{
    BlockReason, ChannelOverview, DispatchDelay, MessageId, MonotonicTime, UpstreamFaultKind,
    UpstreamOverview,
};

use super::model::{self, LimitStatus, RelayStatus, UpstreamAvailability};
use super::problem_detection;
use crate::config::Config;
use crate::delivery::{DeliverySnapshot, SenderTraffic, UpstreamTraffic};
use crate::duration::format_duration_short;
use crate::pickup;
use crate::problem::ProblemRegistry;
use crate::storage::MessageStore;

/// Minimum backlog (message count, time to drain) for which batching is suggested.
const BATCH_ADVICE_THRESHOLD: (u64, Duration) = (200, Duration::from_mins(10));

/// Returns the status at the time of `snapshot`. Performs blocking I/O.
pub fn build_status(
    mut snapshot: DeliverySnapshot,
    store: &MessageStore,
    problems: &ProblemRegistry,
    config: &Config,
) -> spool::Result<RelayStatus> {
    let now = snapshot.taken_at;
    let counts = snapshot.message_counts;
    let halt_reason = match (snapshot.is_paused, snapshot.is_sending) {
        (true, _) => Some("sending is paused; run `smtp-pacer resume`"),
        (_, false) => Some("the relay is not running; start it, or run `smtp-pacer drain`"),
        _ => None,
    };
    let overview = &snapshot.overview;
    let upstreams = overview.upstreams.iter().filter_map(|upstream| {
        let traffic = snapshot.upstreams.remove(&upstream.id)?;
        let mut status = build_upstream_status(upstream, traffic, config, now);
        if snapshot.is_paused {
            status.state = UpstreamAvailability::Paused;
        }
        status.why = halt_reason
            .filter(|_| upstream.queued_count > 0)
            .map(String::from)
            .or(status.why);
        Some(status)
    });
    let senders = snapshot
        .senders
        .iter()
        .map(|SenderTraffic { id, counts, limits }| model::SenderStatus {
            name: id.to_string(),
            accepted: counts.accepted,
            sent: counts.sent,
            failed: counts.failed,
            waiting: overview.count_by_sender.get(id).copied().unwrap_or(0),
            limits: limits.iter().map(build_limit_status).collect(),
        });
    let mut status = RelayStatus {
        running: snapshot.is_sending,
        hostname: config.addressing.hostname.clone(),
        paused: snapshot.is_paused,
        queued: counts.queued,
        deferred: counts.deferred,
        scheduled: counts.scheduled,
        dropped_off: pickup::count_pending_files(&config.spool),
        held: counts.held,
        failed: counts.failed,
        damaged: store.count_quarantined_files(),
        lanes: overview.count_by_lane.clone(),
        oldest_seconds: find_oldest_waiting_time(store)?.map(|since| (now - since).as_secs_f64()),
        empty_in_seconds: overview
            .drain_time
            .filter(|_| halt_reason.is_none() || counts.queued == 0)
            .map(|duration| duration.as_secs_f64()),
        all_but_deferred_in_seconds: overview
            .ready_drain_time
            .filter(|_| halt_reason.is_none() && counts.queued > counts.deferred)
            .map(|duration| duration.as_secs_f64()),
        will_move: overview.can_make_progress && halt_reason.is_none(),
        free_disk_bytes: store.get_free_space()?,
        not_accepting: store.get_write_error(),
        problems: Vec::new(),
        upstreams: upstreams.collect(),
        senders: senders.collect(),
    };
    status.problems = problem_detection::detect_problems(&status, &snapshot, store, config)?;
    status.problems.extend(problems.list_problems());
    Ok(status)
}

/// Returns the time since which the longest-waiting queued message has been waiting.
fn find_oldest_waiting_time(store: &MessageStore) -> spool::Result<Option<MonotonicTime>> {
    let mut oldest = None::<MonotonicTime>;
    for (flow, _) in store
        .list_flows()
        .into_iter()
        .filter(|(_, totals)| totals.messages > 0)
    {
        // A flow id is the flow's creation time in microseconds, and no message is older than its
        // flow.
        if oldest.is_some_and(|oldest| oldest.0 <= Duration::from_micros(flow.0)) {
            break;
        }
        store.scan_messages(
            MessageId::from_flow(flow),
            |queue_status| queue_status.is_queued(),
            |first_message| {
                oldest = oldest
                    .into_iter()
                    .chain([first_message.get_wait_start_time()])
                    .min();
                false
            },
        )?;
    }
    Ok(oldest)
}

fn build_upstream_status(
    upstream: &UpstreamOverview,
    traffic: UpstreamTraffic,
    config: &Config,
    now: MonotonicTime,
) -> model::UpstreamStatus {
    let faulted_channel = upstream
        .channels
        .iter()
        .find(|channel| channel.fault.is_some());
    model::UpstreamStatus {
        name: upstream.id.to_string(),
        state: match faulted_channel
            .and_then(|channel| channel.fault.as_ref())
            .map(|fault| fault.kind)
        {
            None => UpstreamAvailability::Ready,
            Some(UpstreamFaultKind::Throttled) => UpstreamAvailability::Throttled,
            Some(UpstreamFaultKind::Unreachable) => UpstreamAvailability::Unreachable,
            Some(UpstreamFaultKind::Refused) => UpstreamAvailability::Refused,
        },
        resumes_in_seconds: faulted_channel
            .map_or(0.0, |channel| (channel.resumes_at - now).as_secs_f64()),
        queued: upstream.queued_count,
        why: faulted_channel
            .and_then(describe_fault)
            .or_else(|| (upstream.queued_count > 0).then(|| describe_wait_reason(upstream))),
        notes: build_notes(upstream, config),
        connections: traffic.connection_count,
        limits: upstream
            .remaining_quota
            .iter()
            .map(build_limit_status)
            .collect(),
        sharing: upstream.shared_status.clone(),
        outcomes: traffic
            .outcomes
            .into_iter()
            .map(|(outcome, count)| (outcome.into(), count))
            .collect(),
        time_in_queue: traffic.time_in_queue,
        sends: traffic.send_histogram,
    }
}

fn build_limit_status(&(limit, remaining): &(Limit, u64)) -> LimitStatus {
    LimitStatus {
        limit: limit.to_string(),
        unit: limit.unit,
        quota: limit.quota,
        left: remaining,
    }
}

fn describe_fault(channel: &ChannelOverview) -> Option<String> {
    let fault = channel.fault.as_ref()?;
    let description = match fault.kind {
        UpstreamFaultKind::Throttled => "the provider asked us to slow down",
        UpstreamFaultKind::Unreachable => "the provider is failing, or cannot be reached",
        UpstreamFaultKind::Refused => "an operator must fix the cause",
    };
    let scope = if channel.channel == Channel::Batch {
        "for batches, "
    } else {
        ""
    };
    Some(format!("{scope}{description}: {}", fault.reason))
}

fn describe_wait_reason(upstream: &UpstreamOverview) -> String {
    let wait = upstream
        .channels
        .iter()
        .rev()
        .find_map(|channel| match channel.delay? {
            DispatchDelay::RateLimit(wait) => Some(wait),
            _ => None,
        });
    match (wait, &upstream.limited_senders[..]) {
        (Some(RateLimitWait { limit: Some(limit), .. }), _) if limit.is_long() && upstream.exhaustion.is_none_or(|exhaustion| exhaustion.reserve_access == ReserveAccess::Backlog) && upstream.has_reserve => {
            format!("keeping to the limit of {limit}, whose last part is reserved for urgent mail")
        }
        (Some(RateLimitWait { limit: Some(limit), .. }), _) => format!("keeping to the limit of {limit}"),
        (Some(_), _) => "keeping to the rate learned from the provider's replies".into(),
        _ if upstream.in_flight_count > 0 => "sending as fast as the provider answers".into(),
        (_, [sender]) => format!("keeping to the limits of the sender {sender}"),
        (_, [sender, others @ ..]) => format!("keeping to the limits of the sender {sender}, and of {} more", others.len()),
        _ if let Some(reason) = upstream.block_reason => match reason {
            BlockReason::RecipientLimit => "its recipients have reached their rate limits; see `smtp-pacer queue top`".into(),
            BlockReason::QuotaReserve => "keeping to a long limit, whose last part is reserved for small, urgent mail".into(),
            BlockReason::Refusal => "the provider has refused this mail, and it will be retried".into(),
        },
        _ if upstream.unconfirmed_batches.is_some() => "a batch got no clear response, and will be replayed".into(),
        _ if upstream.deferred_count > 0 => "the provider deferred this mail, and it will be retried; see `smtp-pacer queue list --deferred`".into(),
        _ => "about to be sent".into(),
    }
}

fn build_notes(upstream: &UpstreamOverview, config: &Config) -> Vec<String> {
    let standbys = upstream
        .active_standbys
        .iter()
        .map(|standby| format!("{standby} has taken over its mail"));
    let slowdowns = upstream.channels.iter().filter_map(|channel| channel.reduced_rate).map(|slowdown| {
        let ReducedRate { channel, submissions_per_window: submissions, window } = slowdown;
        let unit_name = if channel == Channel::Batch { "batches" } else { "messages" };
        format!("slowed down to {submissions:.0} {unit_name} in {}, to leave room for other traffic and urgent mail", format_duration_short(window.as_secs_f64()))
    });
    let supports_batching = config.upstreams.iter().any(|upstream_config| {
        upstream_config.name == *upstream.id.0 && upstream_config.has_unused_batch_support()
    });
    let is_slow = upstream.queued_count >= BATCH_ADVICE_THRESHOLD.0
        && upstream
            .drain_time
            .is_some_and(|duration| duration >= BATCH_ADVICE_THRESHOLD.1);
    // Batching does not help against a daily or monthly limit.
    let is_held_by_long_limit = upstream.channels.iter().any(|channel| {
        channel
            .delay
            .and_then(DispatchDelay::get_long_limit)
            .is_some()
    });
    let advice = (supports_batching && is_slow && !is_held_by_long_limit).then(|| {
        "this backlog would end much sooner in batches: set `transport = \"both\"` and reload"
            .into()
    });
    let refused_senders = upstream
        .sender_faults
        .iter()
        .filter(|_| upstream.queued_count > 0)
        .map(|(sender, fault)| {
            format!(
                "mail from {sender} waits, because the provider refuses that sender: {}",
                fault.reason
            )
        });
    standbys
        .chain(refused_senders)
        .chain(slowdowns)
        .chain(advice)
        .collect()
}
