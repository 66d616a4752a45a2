//! Detects problems that need an operator, and describes how to fix each.

use std::cmp::Reverse;

use bytesize::ByteSize;
use scheduler::rate_limit::Channel;
use scheduler::rate_limit::ReserveAccess;
use scheduler::{
    MessageId, MonotonicTime, QuotaExhaustion, RecipientFlood, UpstreamFaultKind, UpstreamOverview,
};

use super::model::RelayStatus;
use crate::admin::query::filter::quote_for_shell;
use crate::config::Config;
use crate::delivery::DeliverySnapshot;
use crate::duration::format_duration_short;
use crate::events::database::LOW_DISK_BYTES;
use crate::problem::{Problem, ProblemKind};
use crate::storage::MessageStore;

/// Fewer consecutive failures could be caused by mistyped addresses.
const MIN_CONSECUTIVE_FAILURES: u64 = 3;
/// Minimum number of queued messages for one address that is reported as a flood.
const MIN_FLOOD_MESSAGES: u64 = 200;
/// Flood detection samples: (number of largest flows, messages per flow).
const FLOOD_SAMPLE_SIZE: (usize, usize) = (3, 20);

pub fn detect_problems(
    status: &RelayStatus,
    snapshot: &DeliverySnapshot,
    store: &MessageStore,
    config: &Config,
) -> spool::Result<Vec<Problem>> {
    let now = snapshot.taken_at;
    let exceeds_alert_delay = |since: MonotonicTime| since + config.alerts.after <= now;
    let stuck_text = status.oldest_seconds.filter(|&age| age >= config.alerts.stuck_after.as_secs_f64()).map(|age| {
        format!("the oldest message has waited {}; `smtp-pacer status` says why, and `smtp-pacer queue top` what is waiting", format_duration_short(age))
    });
    let failures = snapshot
        .consecutive_failures
        .as_ref()
        .filter(|failure_streak| {
            failure_streak.message_count >= MIN_CONSECUTIVE_FAILURES
                && status.failed > 0
                && exceeds_alert_delay(failure_streak.started_at)
        });
    let failing_text = failures.map(|failure_streak| {
        format!("the last {} messages have all failed; fix the cause, then run `smtp-pacer queue retry --failed`: {}", failure_streak.message_count, failure_streak.last_reply)
    });
    let corruption_text = (status.damaged > 0).then(|| {
        format!(
            "corrupt data was quarantined; inspect it, then empty {}",
            config.spool.join("damaged").display()
        )
    });
    let redis_outage = snapshot
        .redis_outage
        .as_ref()
        .filter(|outage| exceeds_alert_delay(outage.since));
    let redis_text = redis_outage.map(|outage| {
        format!(
            "Redis has been unavailable for {}, so this relay is limited to its share of the quota. `smtp-pacer check` tries the connection. The reason: {}",
            format_duration_short((now - outage.since).as_secs_f64()),
            outage.last_error
        )
    });
    let general_problems = [
        (
            ProblemKind::Stopped,
            (!status.running).then(|| "the relay is not running".into()),
        ),
        (ProblemKind::Failing, failing_text),
        (
            ProblemKind::Flood,
            detect_recipient_backlog(store, exceeds_alert_delay)?
                .or_else(|| snapshot.overview.flood.as_ref().map(format_flood_problem)),
        ),
        (ProblemKind::Stuck, stuck_text),
        (ProblemKind::Disk, detect_disk_problem(status)),
        (ProblemKind::Damage, corruption_text),
        (ProblemKind::Redis, redis_text),
    ];
    let general_problems = general_problems.into_iter().filter_map(|(kind, text)| {
        Some(Problem {
            kind,
            upstream: None,
            text: text?,
        })
    });
    let upstream_problems = snapshot
        .overview
        .upstreams
        .iter()
        .flat_map(|upstream| detect_upstream_problems(upstream, exceeds_alert_delay, now));
    Ok(upstream_problems.chain(general_problems).collect())
}

fn detect_upstream_problems(
    upstream: &UpstreamOverview,
    exceeds_alert_delay: impl Fn(MonotonicTime) -> bool,
    now: MonotonicTime,
) -> Vec<Problem> {
    let name = &upstream.id;
    let mut problems = Vec::new();
    for channel in &upstream.channels {
        let Some(fault) = channel
            .fault
            .as_ref()
            .filter(|fault| exceeds_alert_delay(fault.since))
        else {
            continue;
        };
        let elapsed = format_interval(fault.since, now);
        let (kind, description, advice) = match fault.kind {
            UpstreamFaultKind::Throttled if upstream.queued_count == 0 => continue,
            UpstreamFaultKind::Throttled => (
                ProblemKind::Throttle,
                "kept mail waiting",
                "If its quota has been raised, run `smtp-pacer resume --now`.",
            ),
            UpstreamFaultKind::Unreachable => (
                ProblemKind::Outage,
                "been unreachable",
                "Mail is kept; `smtp-pacer check` tries the connection.",
            ),
            UpstreamFaultKind::Refused => (
                ProblemKind::Refusal,
                "refused us",
                "Mail is kept; once this is fixed, reload to retry immediately.",
            ),
        };
        let scope = if channel.channel == Channel::Batch {
            "'s API for batches"
        } else {
            ""
        };
        let remaining_delay = if fault.retry_after_deadline > now {
            format!(
                ", and asks for {} more",
                format_interval(now, fault.retry_after_deadline)
            )
        } else {
            String::new()
        };
        problems.push((
            kind,
            format!(
                "{name}{scope} has {description} for {elapsed}{remaining_delay}. {advice} The reason: {}",
                fault.reason
            ),
        ));
    }
    problems.extend(
        describe_refused_senders(upstream, &exceeds_alert_delay)
            .map(|text| (ProblemKind::Refusal, text)),
    );
    if let Some(batches) = upstream
        .unconfirmed_batches
        .as_ref()
        .filter(|batches| exceeds_alert_delay(batches.since))
    {
        let text = format!(
            "{name}'s API has not confirmed a batch for {}, and {} messages wait for its replay. Mail is kept; `smtp-pacer check` tries the connection. The reason: {}",
            format_interval(batches.since, now),
            batches.message_count,
            batches.reply.as_deref().unwrap_or("no response")
        );
        problems.push((ProblemKind::Outage, text));
    }
    if let Some(exhaustion) = upstream
        .exhaustion
        .filter(|exhaustion| exceeds_alert_delay(exhaustion.since))
    {
        problems.push((
            ProblemKind::Quota,
            describe_exhaustion(upstream, exhaustion, now),
        ));
    }
    // An alert is identified by its kind and upstream.
    problems.sort_by_key(|(kind, _)| *kind);
    problems.dedup_by_key(|(kind, _)| *kind);
    problems
        .into_iter()
        .map(|(kind, text)| Problem {
            kind,
            upstream: Some(name.to_string()),
            text,
        })
        .collect()
}

fn format_interval(start: MonotonicTime, end: MonotonicTime) -> String {
    format_duration_short((end - start).as_secs_f64())
}

/// Returns the problem text for `exhaustion`, with the commands that help.
fn describe_exhaustion(
    upstream: &UpstreamOverview,
    exhaustion: QuotaExhaustion,
    now: MonotonicTime,
) -> String {
    let name = &upstream.id;
    let QuotaExhaustion {
        limit,
        reserve_access,
        since,
        until,
    } = exhaustion;
    let advice = if upstream.has_reserve && reserve_access < ReserveAccess::High {
        "`smtp-pacer queue set-lane high` with a filter lets mail use the reserve, and `set-lane low` marks it as able to wait; or raise the plan and `limits`, and reload"
    } else {
        "raise the plan and `limits`, or the `reserve`, and reload"
    };
    format!(
        "mail has waited {} for {name}'s limit of {limit}, and must wait {} more; {advice}",
        format_interval(since, now),
        format_interval(now, until)
    )
}

/// Returns a problem text that names the senders which `upstream` has refused for long.
fn describe_refused_senders(
    upstream: &UpstreamOverview,
    exceeds_alert_delay: impl Fn(MonotonicTime) -> bool,
) -> Option<String> {
    let mut faults = upstream
        .sender_faults
        .iter()
        .filter(|(_, fault)| upstream.queued_count > 0 && exceeds_alert_delay(fault.since));
    let (sender, fault) = faults.next()?;
    let other_senders = match faults.count() {
        0 => String::new(),
        count => format!(" and {count} more senders"),
    };
    Some(format!(
        "{} refuses mail from {sender}{other_senders}, and accepts other mail. The mail is kept; once this is fixed, reload to retry immediately. `smtp-pacer queue list --from {}` lists it. The reason: {}",
        upstream.id,
        quote_for_shell(&sender.to_pattern()),
        fault.reason
    ))
}

fn detect_disk_problem(status: &RelayStatus) -> Option<String> {
    let free_space = ByteSize(status.free_disk_bytes).display().si();
    match &status.not_accepting {
        Some(reason) => Some(format!("mail is being refused: {reason}")),
        None => (status.free_disk_bytes < LOW_DISK_BYTES)
            .then(|| format!("the spool's disk has only {free_space} free")),
    }
}

/// Returns a problem text if a large flow consists of mail for one address. Such mail shares a
/// flow, so a sample of each large flow is enough.
fn detect_recipient_backlog(
    store: &MessageStore,
    exceeds_alert_delay: impl Fn(MonotonicTime) -> bool,
) -> spool::Result<Option<String>> {
    let mut flows = store.list_flows();
    flows.retain(|(_, totals)| totals.messages >= MIN_FLOOD_MESSAGES);
    flows.sort_by_key(|(_, totals)| Reverse(totals.messages));
    for (flow, totals) in flows.into_iter().take(FLOOD_SAMPLE_SIZE.0) {
        let mut sample = Vec::new();
        store.scan_messages(
            MessageId::from_flow(flow),
            |queue_status| queue_status.is_queued(),
            |message| {
                sample.push(message);
                sample.len() < FLOOD_SAMPLE_SIZE.1
            },
        )?;
        if let Some(last_id) = store.find_last_id_in_flow(flow)? {
            sample.extend(store.load_message(last_id)?);
        }
        let Some(first_message) = sample
            .first()
            .filter(|first_message| exceeds_alert_delay(first_message.get_wait_start_time()))
        else {
            continue;
        };
        let Some((id, _)) = first_message.iter_pending_recipients().next() else {
            continue;
        };
        let address = &first_message[id].address;
        if sample.iter().all(|message| {
            message
                .recipients
                .iter()
                .any(|recipient| recipient.address.eq_ignore_ascii_case(address))
        }) {
            return Ok(Some(format!(
                "about {} messages for {address} are queued; {}",
                totals.messages,
                format_delete_advice(address)
            )));
        }
    }
    Ok(None)
}

fn format_flood_problem(
    RecipientFlood {
        address,
        message_count: messages,
        limit,
    }: &RecipientFlood,
) -> String {
    format!(
        "{address} has had {messages} of the {limit}; cap it with `limits` under [recipients], and {}",
        format_delete_advice(address)
    )
}

fn format_delete_advice(address: &str) -> String {
    format!(
        "to delete the queued messages, run `smtp-pacer queue delete --queued --to {}`",
        quote_for_shell(address)
    )
}
