//! Renders the status as Prometheus metrics. Series that alert rules depend on exist from startup
//! with value zero.

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

use crate::admin::status::model::{
    LimitStatus, QueueTimeHistogram, RelayStatus, SenderStatus, UpstreamAvailability,
    UpstreamStatus,
};
use crate::problem::ProblemKind;
use MetricType::{Counter, Gauge};
use scheduler::RefusalClass;
use strum::VariantArray;

/// The Prometheus text format, because `promtool check metrics` does not accept `OpenMetrics`.
pub const METRICS_CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

pub fn render_metrics(status: RelayStatus) -> Result<String, fmt::Error> {
    let mut registry = Registry::with_prefix("smtp_pacer");
    let mut output = String::new();
    registry.register_collector(Box::new(StatusCollector(status)));
    text::encode_registry(&mut output, &registry).map(|()| output)
}

#[derive(Debug)]
struct StatusCollector(RelayStatus);

impl Collector for StatusCollector {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        encode_queue_metrics(&mut encoder, &self.0)?;
        encode_problem_metrics(&mut encoder, &self.0)?;
        encode_upstream_states(&mut encoder, &self.0.upstreams)?;
        let upstreams = self
            .0
            .upstreams
            .iter()
            .map(|upstream| (&upstream.name, &upstream.limits));
        encode_limit_metrics(&mut encoder, "budget", "upstream", upstreams)?;
        encode_outcome_metrics(&mut encoder, &self.0.upstreams)?;
        encode_queue_time_histograms(&mut encoder, &self.0.upstreams)?;
        encode_sender_metrics(&mut encoder, &self.0.senders)?;
        let senders = self
            .0
            .senders
            .iter()
            .map(|sender| (&sender.name, &sender.limits));
        encode_limit_metrics(&mut encoder, "sender_budget", "sender", senders)
    }
}

fn encode_queue_metrics(encoder: &mut DescriptorEncoder, status: &RelayStatus) -> fmt::Result {
    let mut family = encoder.encode_descriptor(
        "queued_messages",
        "Still to be sent.",
        None,
        MetricType::Gauge,
    )?;
    for (lane, count) in &status.lanes {
        family
            .encode_family(&[("lane", lane.as_str())])?
            .encode_gauge(count)?;
    }
    for (name, help, value) in [
        (
            "deferred_messages",
            "Queued, and deferred after a temporary refusal.",
            status.deferred as f64,
        ),
        (
            "scheduled_messages",
            "Waiting for their X-Pacer-Send-At.",
            status.scheduled as f64,
        ),
        (
            "dropped_off_messages",
            "In the drop directory, and not yet imported.",
            status.dropped_off as f64,
        ),
        ("held_messages", "On hold.", status.held as f64),
        (
            "failed_messages",
            "Retained, with a permanently failed recipient.",
            status.failed as f64,
        ),
        (
            "oldest_message_age_seconds",
            "Zero if nothing is queued.",
            status.oldest_seconds.unwrap_or(0.0),
        ),
        (
            "empty_in_seconds",
            "NaN if there is no estimate.",
            status.empty_in_seconds.unwrap_or(f64::NAN),
        ),
        (
            "free_disk_bytes",
            "On the spool's disk.",
            status.free_disk_bytes as f64,
        ),
        (
            "accepting",
            "1 if clients can submit mail.",
            status.not_accepting.is_none().into(),
        ),
    ] {
        encoder
            .encode_descriptor(name, help, None, MetricType::Gauge)?
            .encode_gauge(&value)?;
    }
    Ok(())
}

fn encode_problem_metrics(encoder: &mut DescriptorEncoder, status: &RelayStatus) -> fmt::Result {
    let mut family = encoder.encode_descriptor(
        "problems",
        "Problems that need an operator, by kind.",
        None,
        MetricType::Gauge,
    )?;
    for kind in ProblemKind::VARIANTS
        .iter()
        .copied()
        .filter(|&kind| kind != ProblemKind::Stopped)
    {
        let count = status
            .problems
            .iter()
            .filter(|problem| problem.kind == kind)
            .count();
        family
            .encode_family(&[("kind", kind.get_name())])?
            .encode_gauge(&count)?;
    }
    Ok(())
}

fn encode_upstream_states(
    encoder: &mut DescriptorEncoder,
    upstreams: &[UpstreamStatus],
) -> fmt::Result {
    let mut family = encoder.encode_descriptor(
        "upstream_state",
        "1 for the upstream's current state.",
        None,
        MetricType::Gauge,
    )?;
    for upstream in upstreams {
        for state in UpstreamAvailability::ALL {
            let labels = [
                ("upstream", upstream.name.as_str()),
                ("state", state.as_str()),
            ];
            family
                .encode_family(&labels)?
                .encode_gauge(&u32::from(upstream.state == state))?;
        }
    }
    Ok(())
}

/// Encodes the `{prefix}_quota` and `{prefix}_left` gauges. `owners` yields each upstream's or
/// sender's name, used as the value of `label`, and its limits.
fn encode_limit_metrics<'a>(
    encoder: &mut DescriptorEncoder,
    prefix: &str,
    label: &str,
    owners: impl Iterator<Item = (&'a String, &'a Vec<LimitStatus>)> + Clone,
) -> fmt::Result {
    let mut encode_gauge = |suffix, help, get_value: fn(&LimitStatus) -> u64| {
        let name = format!("{prefix}_{suffix}");
        let mut family = encoder.encode_descriptor(&name, help, None, MetricType::Gauge)?;
        for (owner, limits) in owners.clone() {
            for limit in limits {
                family
                    .encode_family(&[(label, owner), ("limit", &limit.limit)])?
                    .encode_gauge(&(get_value(limit) as f64))?;
            }
        }
        Ok(())
    };
    let help = "Quota per window, in the limit's unit.";
    encode_gauge("quota", help, |limit| limit.quota)?;
    encode_gauge("left", "Remaining quota.", |limit| limit.left)
}

/// Only configured `[[sender]]`s are included, so clients cannot increase the label cardinality.
fn encode_sender_metrics(encoder: &mut DescriptorEncoder, senders: &[SenderStatus]) -> fmt::Result {
    let mut encode_metric = |name, help, metric_type, get_value: fn(&SenderStatus) -> u64| {
        let mut family = encoder.encode_descriptor(name, help, None, metric_type)?;
        for sender in senders {
            family
                .encode_family(&[("sender", &sender.name)])?
                .encode_gauge(&get_value(sender))?;
        }
        Ok(())
    };
    encode_metric(
        "sender_accepted_total",
        "Messages accepted.",
        Counter,
        |sender| sender.accepted,
    )?;
    encode_metric("sender_sent_total", "Messages sent.", Counter, |sender| {
        sender.sent
    })?;
    encode_metric(
        "sender_failed_total",
        "Messages that failed permanently.",
        Counter,
        |sender| sender.failed,
    )?;
    encode_metric(
        "sender_waiting_messages",
        "Still to be sent.",
        Gauge,
        |sender| sender.waiting,
    )
}

fn encode_outcome_metrics(
    encoder: &mut DescriptorEncoder,
    upstreams: &[UpstreamStatus],
) -> fmt::Result {
    let help = "Submissions: sent, or the class of their refusal.";
    let mut family =
        encoder.encode_descriptor("outcomes_total", help, None, MetricType::Counter)?;
    for upstream in upstreams {
        for class in ["sent"]
            .into_iter()
            .chain(RefusalClass::ALL.map(RefusalClass::as_str))
        {
            let count = upstream.outcomes.get(class).unwrap_or(&0);
            // `encode_counter` follows OpenMetrics and would append a second `_total` suffix.
            family
                .encode_family(&[("upstream", upstream.name.as_str()), ("class", class)])?
                .encode_gauge(count)?;
        }
    }
    Ok(())
}

fn encode_queue_time_histograms(
    encoder: &mut DescriptorEncoder,
    upstreams: &[UpstreamStatus],
) -> fmt::Result {
    let help = "From arrival to delivery.";
    let mut family =
        encoder.encode_descriptor("time_in_queue_seconds", help, None, MetricType::Histogram)?;
    for upstream in upstreams {
        let QueueTimeHistogram {
            bounds_seconds,
            counts,
            total_seconds,
        } = &upstream.time_in_queue;
        let bounds = bounds_seconds.iter().copied().chain([f64::INFINITY]);
        let buckets: Vec<_> = bounds.zip(counts.iter().copied()).collect();
        let labels = [("upstream", &upstream.name)];
        let mut histogram = family.encode_family(&labels)?;
        histogram.encode_histogram::<NoLabelSet>(
            *total_seconds,
            counts.iter().sum(),
            &buckets,
            None,
        )?;
    }
    Ok(())
}
