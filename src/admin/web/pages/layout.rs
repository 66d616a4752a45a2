//! The layout shared by all pages: the host name, the search box and the navigation.

use axum::http::StatusCode;
use axum::response::{IntoResponse, Redirect, Response};
use maud::{DOCTYPE, Html, html};
use strum::VariantArray;

use crate::admin::query::state_filter::StateFilter;
use crate::admin::status::model::RelayStatus;
use crate::admin::web::context::RequestContext;
use crate::admin::web::formatting::format_number;
use crate::admin::web::selection::{MessageListKind, MessageSelection};

#[derive(Default)]
pub struct PageLayout<'a> {
    pub title: &'a str,
    /// The URL of the navigation link to highlight.
    pub active_url: &'a str,
    pub search_text: Option<&'a str>,
    /// Whether `console.js` refreshes the page periodically.
    pub is_live: bool,
}

impl PageLayout<'_> {
    pub fn render_page(self, context: &RequestContext, content: Html) -> Response {
        let flash_message =
            context.with_session(|session| session.flash_message.take_if(|_| !context.is_refresh));
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    title { (self.title) " · " (context.status.hostname) }
                    link rel="icon" href="icon.svg";
                    link rel="stylesheet" href="console.css";
                    script defer src="console.js" {}
                    @if self.is_live { noscript { meta http-equiv="refresh" content="10"; } }
                }
                body data-live[self.is_live] {
                    a.skip href="#main" { "Skip to the content" }
                    p #stale hidden {
                        strong role="alert" { "The relay is not answering." }
                        " These figures are from " span #age {} "."
                    }
                    (self.render_header(context))
                    div.columns {
                        @if context.user.is_some() { (self.render_navigation(&context.status)) }
                        div.page {
                            @if let Some(flash_message) = flash_message {
                                div #news role="status" { (flash_message) }
                            }
                            main #main { (content) }
                        }
                    }
                }
            }
        };
        axum::response::Html(page.into_string()).into_response()
    }

    fn render_header(&self, context: &RequestContext) -> Html {
        html! {
            header {
                a.brand href="./" {
                    img src="icon.svg" alt="" width="28" height="28";
                    span { strong { "smtp-pacer" } small { (context.status.hostname) } }
                }
                @if let Some(user) = &context.user {
                    form role="search" action="mail" {
                        input #search type="search" name="q" value=[self.search_text]
                            aria-label="Search the queue and the history" aria-keyshortcuts="/"
                            placeholder="Address, subject or id"
                            autocapitalize="none" spellcheck="false";
                        button { "Search" }
                    }
                    form.account method="post" action="logout" {
                        span { (user.name) @if !user.can_modify { " (viewer)" } }
                        button { "Log out" }
                    }
                } @else if !context.url.starts_with("login") {
                    a.button.account href="login" { "Log in" }
                }
            }
        }
    }

    fn render_navigation(&self, status: &RelayStatus) -> Html {
        let render_link = |url: &str, title: &str, count: u64| {
            html! {
                a href=(url) aria-current=[(url == self.active_url).then_some("page")] {
                    (title) span.count { @if count > 0 { " " (format_number(count)) } }
                }
            }
        };
        let render_list_link = |list| {
            render_link(
                &MessageSelection::from_list(list).build_url("mail"),
                list.get_title(),
                list.get_message_count(status),
            )
        };
        html! {
            nav aria-label="Pages" {
                (render_link("./", "Overview", 0))
                @for &state_filter in StateFilter::VARIANTS {
                    (render_list_link(MessageListKind::Queue(state_filter)))
                }
                (render_list_link(MessageListKind::History))
                (render_link("top", "What fills the queue", 0))
            }
        }
    }
}

/// Renders a page with only a `title` and an explanatory `text`.
pub fn render_notice(
    context: &RequestContext,
    status_code: StatusCode,
    title: &str,
    text: &str,
) -> Response {
    let layout = PageLayout {
        title,
        ..PageLayout::default()
    };
    let content = html! { h1 { (title) } p { (text) } };
    (status_code, layout.render_page(context, content)).into_response()
}

/// Returns `url` if it is a console page, and otherwise the overview's URL. This prevents open
/// redirects through a form's `back` parameter.
pub fn sanitize_return_url(url: &str) -> &str {
    let page = url.split('?').next().unwrap_or_default();
    let is_printable_ascii = url.bytes().all(|byte| byte.is_ascii_graphic());
    match page {
        "mail" | "message" | "top" if is_printable_ascii => url,
        _ => "./",
    }
}

pub fn redirect_to_page(url: &str) -> Response {
    Redirect::to(sanitize_return_url(url)).into_response()
}
