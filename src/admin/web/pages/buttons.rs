//! Renders the buttons and forms that edit messages.

use maud::{Html, html};
use scheduler::MessageEdit;

use crate::admin::web::context::RequestContext;
use crate::admin::web::selection::MessageSelection;
use crate::admin::{MessageState, MessageView};

/// Renders a button for each edit that applies to any of `entries`. The buttons act on all messages
/// in `selection`.
pub fn render_edit_buttons(
    context: &RequestContext,
    selection: &MessageSelection,
    entries: &[MessageView],
) -> Html {
    let label_suffix = if selection.id.is_some() { "" } else { " all" };
    let choices = [
        (MessageEdit::Retry, format!("Retry{label_suffix}")),
        (MessageEdit::Hold, format!("Hold{label_suffix}")),
        (MessageEdit::Release, format!("Release{label_suffix}")),
        (MessageEdit::Delete, format!("Delete{label_suffix}…")),
    ];
    let applicable_choices = choices
        .iter()
        .filter(|(edit, _)| entries.iter().any(|entry| is_edit_applicable(*edit, entry)));
    html! {
        @if context.can_modify() {
            (render_edit_form(selection, &context.url, html! {
                @for (edit, label) in applicable_choices { (render_edit_button(*edit, label)) }
            }))
        }
    }
}

/// Renders a form that edits `selection` and then redirects to `return_url`.
pub fn render_edit_form(selection: &MessageSelection, return_url: &str, buttons: Html) -> Html {
    html! {
        form.buttons method="post" action=(selection.build_url("edit")) {
            input type="hidden" name="back" value=(return_url);
            (buttons)
        }
    }
}

pub fn render_edit_button(edit: MessageEdit, label: &str) -> Html {
    // The serde name, because `EditForm` deserializes the button's value.
    let serialized_edit = serde_json::json!(edit);
    let name = serialized_edit.as_str().unwrap_or_default();
    html! {
        button id=(name) .danger[edit == MessageEdit::Delete] name="edit" value=(name) { (label) }
    }
}

fn is_edit_applicable(edit: MessageEdit, entry: &MessageView) -> bool {
    use MessageState::*;
    match edit {
        MessageEdit::FlushDeferred | MessageEdit::Retry | MessageEdit::RetryExpired => {
            entry.has_recipient_in_state(&[Deferred, Failed])
        }
        MessageEdit::Hold => matches!(entry.state, Queued | Sending | Deferred),
        MessageEdit::Release => matches!(entry.state, Held | Scheduled),
        MessageEdit::Delete => true,
        MessageEdit::SetLane(lane) => entry.lane != lane,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn edit_button_names_are_stable() {
        for (edit, name) in [
            (MessageEdit::Retry, "Retry"),
            (MessageEdit::RetryExpired, "RetryExpired"),
            (MessageEdit::Hold, "Hold"),
            (MessageEdit::Release, "Release"),
            (MessageEdit::Delete, "Delete"),
        ] {
            let html = render_edit_button(edit, "label").into_string();
            assert!(html.contains(&format!(r#" id="{name}""#)), "{html}");
            assert!(html.contains(&format!(r#" value="{name}""#)), "{html}");
        }
    }
}
