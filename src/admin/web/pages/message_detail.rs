//! The detail page of one message: its current state from the queue, and its events from the
//! history.

use std::slice;

use axum::extract::Query;
use axum::http::StatusCode;
use axum::response::Response;
use maud::{Html, html};
use serde::Deserialize;

use super::authorization::Viewer;
use super::buttons;
use super::layout::{PageLayout, render_notice};
use super::message_list::render_history_error;
use crate::admin::query::history_search::HistoryQuery;
use crate::admin::view::{EventView, MessageState, MessageView, RecipientView};
use crate::admin::web::context::ServiceUnavailable;
use crate::admin::web::formatting::{
    format_number, format_size, format_subject, render_badge, render_time,
};
use crate::admin::web::selection::{MessageSelection, QueueIdParameter};
use crate::duration::format_duration_short;

#[derive(Deserialize)]
pub struct MessageIdQuery {
    id: QueueIdParameter,
}

pub async fn handle_message_detail(
    Viewer(context): Viewer,
    Query(MessageIdQuery {
        id: QueueIdParameter(id),
    }): Query<MessageIdQuery>,
) -> Result<Response, ServiceUnavailable> {
    let admin_service = &context.app_state.admin_service;
    let selection = MessageSelection::from_id(id);
    let filter = selection.to_filter();
    let entry = admin_service
        .list_messages(&filter, id, 1)
        .await?
        .entries
        .pop();
    let query = HistoryQuery {
        filter,
        limit: 1,
        ..HistoryQuery::default()
    };
    let history_result = if admin_service.get_config().history.retention.is_zero() {
        Ok(Vec::new())
    } else {
        admin_service
            .search_history(query)
            .await
            .map(|page| page.messages)
    };
    let message = match (&entry, history_result.as_deref()) {
        (Some(view), _) | (None, Ok([view, ..])) => view,
        (None, Ok([])) => {
            let reason = "It is not in the queue, and the history does not have it.";
            return Ok(render_notice(
                &context,
                StatusCode::NOT_FOUND,
                "No such message",
                reason,
            ));
        }
        (None, Err(error)) => return Err(error.into()),
    };
    let content = html! {
        div.heading {
            div {
                h1 { (format_subject(&message.subject)) }
                p.faint {
                    (render_badge(message.state)) " "
                    (entry.as_ref().map_or_default(describe_next_action))
                }
            }
            @if let Some(entry) = &entry {
                (buttons::render_edit_buttons(&context, &selection, slice::from_ref(entry)))
            }
        }
        (render_recipients(message))
        @match history_result.as_deref() {
            Ok([view, ..]) => section.card {
                h2 { "What happened" }
                ol.events {
                    @for event in &view.events { (render_event(event, message.recipients.len())) }
                }
            },
            Ok([]) => {}
            Err(error) => (render_history_error(error)),
        }
        (render_details(message))
    };
    let layout = PageLayout {
        title: format_subject(&message.subject),
        is_live: entry.is_some(),
        ..PageLayout::default()
    };
    Ok(layout.render_page(&context, content))
}

fn describe_next_action(entry: &MessageView) -> String {
    let format_delay = |seconds: u64| format_duration_short(seconds as f64);
    match (
        entry.state,
        entry.get_retry_in_seconds(),
        entry.get_eta_seconds(),
    ) {
        (MessageState::Held, ..) => "It waits until someone releases it.".into(),
        (MessageState::Failed, ..) => "It is kept until someone retries or deletes it.".into(),
        (MessageState::Scheduled, Some(delay), _) => {
            format!("It is due in {}.", format_delay(delay))
        }
        (MessageState::Deferred, Some(delay), _) => {
            format!("Its next try is due in {}.", format_delay(delay))
        }
        (.., Some(eta)) => format!("It should be sent in about {}.", format_delay(eta)),
        _ => String::new(),
    }
}

fn render_event(event: &EventView, recipient_count: usize) -> Html {
    html! {
        li data-state=(event.event) {
            (render_time(event.at))
            div {
                strong { (event.event) }
                @if event.times > 1 { " " (format_number(event.times.into())) " times" }
                @if let Some(lane) = event.lane { " to lane " (lane.as_str()) }
                @if let Some(actor) = &event.by { " by " (actor) }
                @if let Some(upstream) = &event.upstream { " through " (upstream) }
                @if recipient_count > 1 && !event.recipients.is_empty() {
                    " for " (event.recipients.join(", "))
                }
                @if let Some(until) = event.until { ", until " (render_time(until)) }
                @if let Some(reply) = &event.reply { samp { (reply) } }
            }
        }
    }
}

fn render_recipients(message: &MessageView) -> Html {
    let select_by_recipient = |address: &str| MessageSelection {
        to: Some(address.into()),
        ..MessageSelection::default()
    };
    html! {
        section.card {
            h2 { "Recipients" }
            ul.recipients {
                @for RecipientView { address, state, reply } in &message.recipients {
                    li {
                        a href=(select_by_recipient(address).build_url("mail")) { (address) } " "
                        (render_badge(state))
                        @if let Some(reply) = reply { samp { (reply) } }
                    }
                }
            }
        }
    }
}

fn render_details(message: &MessageView) -> Html {
    html! {
        section.card {
            h2 { "Details" }
            dl.details {
                dt { "From" } dd { (message.from) }
                @if message.sender != message.from {
                    dt { "Envelope" } dd { "<" (message.sender) ">" }
                }
                @if let Some(name) = &message.sender_name { dt { "Sender" } dd { (name) } }
                @if let Some(login) = &message.login { dt { "Login" } dd { (login) } }
                dt { "Received" } dd { (render_time(message.received)) }
                dt { "Lane" } dd { (message.lane.as_str()) }
                dt { "Size" } dd { (format_size(message.size)) }
                dt { "Message-ID" } dd { (message.message_id) }
                dt { "Queue id" } dd { (message.id) }
            }
        }
    }
}
