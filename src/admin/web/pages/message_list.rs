//! Message list pages: search results from the queue and the history, or all messages in one state.

use axum::extract::Query;
use axum::response::Response;
use maud::{Html, html};

use super::authorization::Viewer;
use super::buttons;
use super::layout::PageLayout;
use crate::admin::query::history_search::HistoryQuery;
use crate::admin::web::context::{RequestContext, ServiceUnavailable};
use crate::admin::web::formatting::{format_number, format_subject, render_badge, render_time};
use crate::admin::web::selection::{MessageListKind, MessageSelection, QueueIdParameter};
use crate::admin::{MessageState, MessageView, QueuePage};
use crate::duration::format_duration_short;

const PAGE_SIZE: usize = 50;

pub async fn handle_message_list(
    Viewer(context): Viewer,
    Query(selection): Query<MessageSelection>,
) -> Result<Response, ServiceUnavailable> {
    let is_search = selection.list.is_none();
    let includes_queue =
        selection.list != Some(MessageListKind::History) && selection.before.is_none();
    let includes_history = !includes_queue || (is_search && selection.start.is_none());
    let admin_service = &context.app_state.admin_service;
    let filter = selection.to_filter();
    let start_id = selection.start.map_or_default(|id| id.0);
    let queue_page = if includes_queue {
        Some(
            admin_service
                .list_messages(&filter, start_id, PAGE_SIZE)
                .await?,
        )
    } else {
        None
    };
    let listed_entries = queue_page.as_ref().map_or(&[][..], |page| &page.entries);
    let visible_queue_page = queue_page
        .as_ref()
        .filter(|_| !is_search || !listed_entries.is_empty());
    let content = html! {
        div.heading {
            div {
                h1 { (selection.render_heading()) }
                @if let Some(list) = selection.list { p.faint { (list.get_description()) } }
            }
            @if !is_search { (buttons::render_edit_buttons(&context, &selection, listed_entries)) }
        }
        @if let Some(page) = visible_queue_page {
            @if is_search {
                div.heading {
                    h2 { "In the queue" }
                    (buttons::render_edit_buttons(&context, &selection, listed_entries))
                }
            }
            (render_queue_results(&selection, page))
        }
        @if includes_history {
            @if is_search && !listed_entries.is_empty() { div.heading { h2 { "In the history" } } }
            (render_history_results(&context, &selection, listed_entries).await)
        }
    };
    let active_url = selection
        .list
        .map(|list| MessageSelection::from_list(list).build_url("mail"));
    let layout = PageLayout {
        title: selection.get_title(),
        active_url: &active_url.unwrap_or_default(),
        search_text: selection.get_search_text(),
        is_live: false,
    };
    Ok(layout.render_page(&context, content))
}

fn render_queue_results(selection: &MessageSelection, page: &QueuePage) -> Html {
    let next_page = page.next_id.map(|id| MessageSelection {
        start: Some(QueueIdParameter(id)),
        ..selection.clone()
    });
    html! {
        @if page.entries.is_empty() {
            p.card.empty { "No messages." }
        } @else {
            (render_entries(&page.entries))
        }
        (render_pagination(selection, next_page, "Next page"))
    }
}

/// Renders the history matches, excluding `listed_entries`. A history error is rendered inline, so
/// that the queue results are still shown.
async fn render_history_results(
    context: &RequestContext,
    selection: &MessageSelection,
    listed_entries: &[MessageView],
) -> Html {
    let admin_service = &context.app_state.admin_service;
    let retention = admin_service.get_config().history.retention;
    if retention.is_zero() {
        return html! {
            p.card.empty {
                "The history is turned off, so mail that has left the queue cannot be found."
            }
        };
    }
    let query = HistoryQuery {
        filter: selection.to_filter(),
        cursor: selection.before,
        limit: PAGE_SIZE,
        ..HistoryQuery::default()
    };
    let mut page = match admin_service.search_history(query).await {
        Ok(page) => page,
        Err(error) => return render_history_error(&error),
    };
    let is_listed = |view: &MessageView| listed_entries.iter().any(|entry| entry.id == view.id);
    page.messages.retain(|view| !is_listed(view));
    let older_page = page.next_cursor.map(|before| MessageSelection {
        before: Some(before),
        ..selection.clone()
    });
    let qualifier = if listed_entries.is_empty() {
        ""
    } else {
        " other"
    };
    html! {
        @if !page.messages.is_empty() {
            (render_entries(&page.messages))
        } @else if older_page.is_some() {
            p.card.empty { "No" (qualifier) " messages so far. There is older mail to search." }
        } @else {
            p.card.empty {
                "No" (qualifier) " messages. The history keeps mail for up to "
                (format_duration_short(retention.as_secs_f64())) "."
            }
        }
        (render_pagination(selection, older_page, "Older mail"))
    }
}

pub fn render_history_error(error: &anyhow::Error) -> Html {
    html! { p.problem { "The history cannot be searched: " (format!("{error:#}")) } }
}

fn render_pagination(
    selection: &MessageSelection,
    next_page: Option<MessageSelection>,
    label: &str,
) -> Html {
    let first_page = selection.to_first_page();
    html! {
        p.buttons {
            @if first_page != *selection {
                a.button href=(first_page.build_url("mail")) { "First page" }
            }
            @if let Some(next_page) = next_page {
                a.button rel="next" href=(next_page.build_url("mail")) { (label) }
            }
        }
    }
}

pub fn render_entries(entries: &[MessageView]) -> Html {
    html! { ol.card.rows { @for entry in entries { (render_row(entry)) } } }
}

fn render_row(message: &MessageView) -> Html {
    use MessageState::{Deferred, Expired, Failed};
    let recipients = &message.recipients;
    let first_address = recipients
        .first()
        .map_or("", |recipient| &recipient.address);
    let first_error_reply = recipients
        .iter()
        .filter(|recipient| matches!(recipient.state, Deferred | Failed | Expired))
        .find_map(|recipient| recipient.reply.as_deref());
    html! {
        li {
            a href={ "message?id=" (message.id) } {
                span.what {
                    strong { (format_subject(&message.subject)) }
                    span {
                        bdi { (message.from) } " → " bdi { (first_address) }
                        @if recipients.len() > 1 {
                            " and " (format_number(recipients.len() as u64 - 1)) " more"
                        }
                    }
                    @if let Some(reply) = first_error_reply { samp { (reply) } }
                }
                span.when {
                    span {
                        @if let Some(seconds) = message.get_retry_in_seconds() {
                            "due in " (format_duration_short(seconds as f64)) " "
                        }
                        (render_badge(message.state))
                    }
                    (render_time(message.received))
                }
            }
        }
    }
}
