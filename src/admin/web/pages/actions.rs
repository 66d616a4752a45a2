//! Handlers for the console's forms. Each calls `AdminService`, and an edit stores a flash message
//! for the next page.

use axum::Form;
use axum::extract::Query;
use axum::http::StatusCode;
use axum::response::Response;
use maud::{Html, html};
use scheduler::MessageEdit;
use serde::Deserialize;

use super::authorization::Editor;
use super::layout::{PageLayout, redirect_to_page, render_notice, sanitize_return_url};
use super::{buttons, message_list};
use crate::admin::EditSummary;
use crate::admin::query::filter::MessageFilter;
use crate::admin::web::context::{RequestContext, ServiceUnavailable};
use crate::admin::web::formatting::{format_message_count, format_number};
use crate::admin::web::selection::MessageSelection;
use crate::admin::web::sessions::{PendingDeletion, generate_token};

/// The number of messages listed on the delete confirmation page.
const DELETE_PREVIEW_COUNT: usize = 5;

#[derive(Deserialize)]
pub struct EditForm {
    edit: MessageEdit,
    #[serde(default)]
    back: String,
}

#[derive(Deserialize)]
pub struct DeleteForm {
    counted: String,
    #[serde(default)]
    back: String,
}

#[derive(Deserialize)]
#[serde(tag = "sending", rename_all = "lowercase")]
pub enum SendingControl {
    Pause,
    Resume,
    /// Equivalent to `resume --now`.
    #[serde(rename = "now")]
    ClearRetryAfter,
}

/// Handles `POST /edit`. For a deletion it only renders the confirmation page, which posts to
/// `handle_delete`.
pub async fn handle_edit(
    editor: Editor,
    Query(selection): Query<MessageSelection>,
    Form(EditForm {
        edit,
        back: return_url,
    }): Form<EditForm>,
) -> Result<Response, ServiceUnavailable> {
    if edit == MessageEdit::Delete {
        return render_delete_confirmation(&editor.context, &selection, &return_url).await;
    }
    let EditSummary { changed, expired } = apply_edit(&editor, edit, selection.to_filter()).await?;
    let flash_message = html! {
        p {
            (format_message_count(changed)) " " (edit.as_past_tense()) "."
            @if expired > 0 { " Skipped " (format_message_count(expired)) " that had expired." }
        }
        @if expired > 0 {
            @let label = "Retry expired mail too";
            @let button = buttons::render_edit_button(MessageEdit::RetryExpired, label);
            (buttons::render_edit_form(&selection, &return_url, button))
        }
    };
    Ok(redirect_with_flash(
        &editor.context,
        flash_message,
        &return_url,
    ))
}

async fn render_delete_confirmation(
    context: &RequestContext,
    selection: &MessageSelection,
    return_url: &str,
) -> Result<Response, ServiceUnavailable> {
    let admin_service = &context.app_state.admin_service;
    let filter = selection.to_filter();
    let (message_count, ids) = admin_service
        .count_editable_messages(MessageEdit::Delete, &filter, usize::MAX)
        .await?;
    // A filter with empty `ids` would also match messages that were not counted.
    if ids.is_empty() {
        let flash_message = html! {
            p {
                "There is nothing to delete. A message that failed for some recipients is not "
                "deleted while others are pending."
            }
        };
        return Ok(redirect_with_flash(context, flash_message, return_url));
    }
    let preview_filter = MessageFilter {
        ids: ids.iter().copied().take(DELETE_PREVIEW_COUNT).collect(),
        ..MessageFilter::default()
    };
    let preview = admin_service
        .list_messages(&preview_filter, Default::default(), DELETE_PREVIEW_COUNT)
        .await?;
    let token = generate_token()?;
    let title = format!("Delete {} for good?", format_message_count(message_count));
    let content = html! {
        h1 { (title) }
        @if selection.id.is_none() { h2 { (selection.render_heading()) } }
        p.faint {
            "Nobody is told, and it cannot be undone. "
            "Mail that arrives after this count is left alone."
        }
        (message_list::render_entries(&preview.entries))
        @if message_count > DELETE_PREVIEW_COUNT as u64 {
            p.faint { "And " (format_number(message_count - DELETE_PREVIEW_COUNT as u64)) " more." }
        }
        form.buttons method="post" action="delete" {
            input type="hidden" name="counted" value=(token);
            input type="hidden" name="back" value=(return_url);
            a.button href=(sanitize_return_url(return_url)) autofocus { "Cancel" }
            button.danger.primary { "Delete " (format_message_count(message_count)) }
        }
    };
    context.with_session(|session| {
        session
            .pending_deletion
            .replace(PendingDeletion { token, filter, ids })
    });
    let layout = PageLayout {
        title: &title,
        ..PageLayout::default()
    };
    Ok(layout.render_page(context, content))
}

/// Handles `POST /delete`: deletes only the confirmed messages that still match the filter.
pub async fn handle_delete(
    editor: Editor,
    Form(form): Form<DeleteForm>,
) -> Result<Response, ServiceUnavailable> {
    let context = &editor.context;
    let pending_deletion = context.with_session(|session| {
        session
            .pending_deletion
            .take_if(|pending| pending.token == form.counted)
    });
    let Some(PendingDeletion { filter, ids, .. }) = pending_deletion else {
        let reason = "That confirmation was already used, or a newer one replaced it. Go back to \
                      the list, and try again.";
        return Ok(render_notice(
            context,
            StatusCode::CONFLICT,
            "Nothing was deleted",
            reason,
        ));
    };
    let summary = apply_edit(
        &editor,
        MessageEdit::Delete,
        MessageFilter { ids, ..filter },
    )
    .await?;
    let flash_message = html! { p { (format_message_count(summary.changed)) " deleted." } };
    Ok(redirect_with_flash(context, flash_message, &form.back))
}

pub async fn handle_sending_control(
    editor: Editor,
    Form(control): Form<SendingControl>,
) -> Result<Response, ServiceUnavailable> {
    let admin_service = &editor.context.app_state.admin_service;
    let actor = &editor.actor;
    match control {
        SendingControl::Pause => admin_service.set_paused(true, actor).await?,
        SendingControl::Resume => admin_service.set_paused(false, actor).await?,
        SendingControl::ClearRetryAfter => admin_service.clear_retry_after(actor).await?,
    }
    Ok(redirect_to_page("./"))
}

/// Applies `edit` in a separate task, so that a client disconnect does not cancel it partway.
async fn apply_edit(
    editor: &Editor,
    edit: MessageEdit,
    filter: MessageFilter,
) -> anyhow::Result<EditSummary> {
    let admin_service = editor.context.app_state.admin_service.clone();
    let actor = editor.actor.clone();
    tokio::spawn(async move { admin_service.apply_edit(edit, &filter, &actor).await }).await?
}

fn redirect_with_flash(
    context: &RequestContext,
    flash_message: Html,
    return_url: &str,
) -> Response {
    context.with_session(|session| session.flash_message.replace(flash_message));
    redirect_to_page(return_url)
}
