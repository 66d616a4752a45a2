//! The page of the most frequent subjects, addresses and senders in the queue. Each entry links to
//! its messages, where they can be held or deleted.

use axum::response::Response;
use maud::{Html, html};

use super::authorization::Viewer;
use super::layout::PageLayout;
use crate::admin::TopEntry;
use crate::admin::query::state_filter::StateFilter;
use crate::admin::web::context::ServiceUnavailable;
use crate::admin::web::formatting::{format_message_count, format_number};
use crate::admin::web::selection::{MessageListKind, MessageSelection};

const ENTRIES_PER_GROUP: usize = 8;

type SelectionFieldAccessor = fn(&mut MessageSelection) -> &mut Option<String>;

pub async fn handle_top_report(Viewer(context): Viewer) -> Result<Response, ServiceUnavailable> {
    let queued_filter =
        MessageSelection::from_list(MessageListKind::Queue(StateFilter::Queued)).to_filter();
    let report = context
        .app_state
        .admin_service
        .compute_top_report(&queued_filter, ENTRIES_PER_GROUP)
        .await?;
    let groups: [(&str, &[TopEntry], SelectionFieldAccessor); 4] = [
        ("Subject", &report.subject, |selection| {
            &mut selection.subject
        }),
        ("To", &report.to, |selection| &mut selection.to),
        ("From", &report.from, |selection| &mut selection.from),
        ("Sender", &report.sender, |selection| &mut selection.sender),
    ];
    let title = "What fills the queue";
    let content = html! {
        div.heading {
            div {
                h1 { (title) }
                p.faint {
                    (format_message_count(report.messages))
                    " still to be sent. In a subject, * stands for a word with a digit."
                }
            }
        }
        div.halves {
            @for (heading, entries, get_field) in groups {
                @if !entries.is_empty() {
                    section.card {
                        h2 { (heading) }
                        ol.shares {
                            @for entry in entries {
                                (render_top_entry(entry, report.messages, get_field))
                            }
                        }
                    }
                }
            }
        }
    };
    let layout = PageLayout {
        title,
        active_url: "top",
        ..PageLayout::default()
    };
    Ok(layout.render_page(&context, content))
}

fn render_top_entry(entry: &TopEntry, total_count: u64, get_field: SelectionFieldAccessor) -> Html {
    let mut selection = MessageSelection::from_list(MessageListKind::Queue(StateFilter::Queued));
    *get_field(&mut selection) = Some(entry.text.clone());
    html! {
        li {
            a href=(selection.build_url("mail")) {
                @if entry.text.is_empty() { "(none)" } @else { (entry.text) }
            }
            span { (format_number(entry.messages)) }
            progress max=(total_count) value=(entry.messages) aria-hidden="true" {}
        }
    }
}
