//! The overview page: the status of the queue, each upstream and each sender. It requires no login.

use axum::response::Response;
use maud::{Html, html};
use scheduler::rate_limit::SharedLimiterStatus;
use strum::VariantArray;

use super::chart;
use super::layout::PageLayout;
use crate::admin::query::state_filter::StateFilter;
use crate::admin::status::model::{
    LimitStatus, RelayStatus, SenderStatus, UpstreamAvailability, UpstreamStatus,
};
use crate::admin::web::context::RequestContext;
use crate::admin::web::formatting::{
    format_amount, format_message_count, format_number, format_size, render_badge,
    render_inline_code,
};
use crate::admin::web::redact::redact_status;
use crate::admin::web::selection::{MessageListKind, MessageSelection};
use crate::duration::format_duration_short;

pub async fn handle_overview(mut context: RequestContext) -> Response {
    if context.user.is_none() {
        redact_status(&mut context.status);
    }
    let status = &context.status;
    let (style_state, headline) = select_headline(status);
    let content = html! {
        div.heading {
            h1.health data-state=(style_state) { (headline) }
            @if context.can_modify() && status.paused {
                (render_sending_button("resume", "Resume sending"))
            } @else if context.can_modify() {
                (render_sending_button("pause", "Pause sending"))
            }
        }
        // Always rendered, so that `console.js` can patch the sibling elements in place when a
        // problem starts or ends.
        div.problems {
            @for problem in &status.problems { p.problem { (render_inline_code(&problem.text)) } }
        }
        (render_queue_tiles(status))
        @for upstream in &status.upstreams { (render_upstream(upstream, context.can_modify())) }
        @if !status.senders.is_empty() { (render_senders(&status.senders)) }
        footer.faint {
            @if context.user.is_none() {
                p {
                    "To search mail or change anything, " a href="login" { "log in" } ", or run "
                    code { "smtp-pacer console" } " on this host for a link."
                }
            }
            p {
                "smtp-pacer " (env!("CARGO_PKG_VERSION")) " · "
                (format_size(status.free_disk_bytes)) " of disk free"
            }
        }
    };
    let warning = if status.problems.is_empty() {
        ""
    } else {
        "⚠ "
    };
    let layout = PageLayout {
        title: &format!("{warning}{} queued", format_number(status.queued)),
        active_url: "./",
        search_text: None,
        is_live: true,
    };
    layout.render_page(&context, content)
}

/// Returns the `data-state` value, which selects the colour, and the headline for the most severe
/// condition in `status`.
fn select_headline(status: &RelayStatus) -> (&'static str, String) {
    let mut upstreams = status.upstreams.iter();
    let unavailable_upstream =
        upstreams.find(|upstream| upstream.state != UpstreamAvailability::Ready);
    match (status.problems.len(), unavailable_upstream) {
        (1, _) => ("failed", "A problem needs attention".into()),
        (problem_count @ 2.., _) => ("failed", format!("{problem_count} problems need attention")),
        _ if status.paused => ("paused", "Sending is paused".into()),
        (_, Some(upstream)) => (upstream.state.as_str(), upstream.format_headline()),
        _ if status.queued == 0 => ("ready", "Nothing is waiting to be sent".into()),
        _ if status.queued == status.deferred => ("deferred", "Mail is waiting for a retry".into()),
        _ => ("ready", "Sending as the limits allow".into()),
    }
}

fn render_sending_button(action: &str, label: &str) -> Html {
    html! {
        form.buttons method="post" action="sending" {
            button.primary[action == "resume"] id=(action) name="sending" value=(action) { (label) }
        }
    }
}

fn render_queue_tiles(status: &RelayStatus) -> Html {
    let render_tile = |state_filter, note: &str| {
        let list = MessageListKind::Queue(state_filter);
        let count = list.get_message_count(status);
        let url = MessageSelection::from_list(list).build_url("mail");
        let name = list.get_title().to_lowercase();
        html! {
            a.card href=(url) data-state=[(count > 0).then_some(&name)] {
                span { (list.get_title()) } " " strong id=(name) { (format_number(count)) } " "
                small { (note) }
            }
        }
    };
    let lanes = status.lanes.iter().filter(|(_, count)| **count > 0);
    let mut parts: Vec<_> = lanes
        .map(|(lane, count)| format!("{}\u{a0}{}", format_number(*count), lane.as_str()))
        .collect();
    if status.dropped_off > 0 {
        parts.push(format!(
            "{} in the drop directory",
            format_message_count(status.dropped_off)
        ));
    }
    let eta = match status.empty_in_seconds {
        _ if status.queued == 0 => "–".into(),
        Some(seconds) => format_duration_short(seconds),
        None => "unknown".into(),
    };
    html! {
        div.tiles {
            (render_tile(StateFilter::Queued, &parts.join(" · ")))
            div.card {
                span { "Gone in about" } " " strong #eta { (eta) } " "
                small {
                    @if let Some(age) = status.oldest_seconds {
                        "oldest: " (format_duration_short(age))
                    }
                }
            }
            @for &state_filter in StateFilter::VARIANTS {
                @if state_filter != StateFilter::Queued { (render_tile(state_filter, "")) }
            }
        }
    }
}

fn render_upstream(upstream: &UpstreamStatus, can_modify: bool) -> Html {
    let is_delayed =
        upstream.resumes_in_seconds > 0.0 && upstream.state != UpstreamAvailability::Paused;
    html! {
        section.card {
            div.heading {
                h2 { (upstream.name) " " (render_badge(upstream.state.as_str())) }
                @if is_delayed && can_modify { (render_sending_button("now", "Try now")) }
            }
            p {
                span {
                    (format_number(upstream.queued)) " waiting"
                    @if is_delayed {
                        ", next try in " (format_duration_short(upstream.resumes_in_seconds))
                    }
                    @if upstream.why.is_some() { ": " }
                }
                span.why { (render_inline_code(upstream.why.as_deref().unwrap_or_default())) }
            }
            div.faint {
                @for note in &upstream.notes { p { (render_inline_code(note)) } }
                @if let Some(SharedLimiterStatus { relays, problem }) = &upstream.sharing {
                    p {
                        "Relays on this quota: " (relays) "."
                        @if let Some(problem) = problem {
                            " Keeping to our part: " (render_inline_code(problem))
                        }
                    }
                }
            }
            (chart::render_chart(&upstream.sends))
            div.limits { @for limit in &upstream.limits { (render_limit(limit)) } }
        }
    }
}

fn render_limit(limit: &LimitStatus) -> Html {
    let description = &limit.limit;
    let quota = limit.quota;
    let formatted_description = description.replacen(&quota.to_string(), &format_number(quota), 1);
    html! {
        label.limit {
            span { (format_amount(limit.left, limit.unit)) " left of " (formatted_description) }
            progress max=(quota) value=(limit.left) {}
        }
    }
}

fn render_senders(senders: &[SenderStatus]) -> Html {
    let headings = [
        "Name", "Waiting", "Accepted", "Sent", "Share", "Failed", "Quota",
    ];
    let total_sent: u64 = senders.iter().map(|sender| sender.sent).sum();
    let select_by_sender = |sender: &SenderStatus| MessageSelection {
        sender: Some(sender.name.clone()),
        ..MessageSelection::default()
    };
    let compute_percentage =
        |sender: &SenderStatus| 100.0 * sender.sent as f64 / total_sent.max(1) as f64;
    html! {
        section.card {
            h2 { "Senders " small.faint { "since the relay started" } }
            table.senders {
                thead {
                    tr { @for name in headings { th scope="col" { (name) } } }
                }
                tbody {
                    @for sender in senders {
                        tr {
                            th scope="row" {
                                a href=(select_by_sender(sender).build_url("mail")) {
                                    (sender.name)
                                }
                            }
                            td data-label="Waiting" { (format_number(sender.waiting)) }
                            td data-label="Accepted" { (format_number(sender.accepted)) }
                            td data-label="Sent" { (format_number(sender.sent)) }
                            td data-label="Share" {
                                (format!("{:.0}%", compute_percentage(sender)))
                            }
                            td data-label="Failed" { (format_number(sender.failed)) }
                            td { @for limit in &sender.limits { (render_limit(limit)) } }
                        }
                    }
                }
            }
        }
    }
}
