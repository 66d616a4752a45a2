//! Handlers for login, by one-time link or by password, and for logout.

use std::time::Instant;

use axum::Form;
use axum::extract::Query;
use axum::http::StatusCode;
use axum::http::header::{RETRY_AFTER, SET_COOKIE};
use axum::response::{IntoResponse, Response};
use maud::{Html, html};
use serde::Deserialize;
use tracing::{info, warn};

use super::layout::{PageLayout, redirect_to_page, sanitize_return_url};
use crate::admin::web::context::{RequestContext, ServiceUnavailable};
use crate::admin::web::sessions::SessionCredential;
use crate::config::metrics::MetricsConfig;
use crate::duration::format_duration_short;
use crate::smtp_server::LoginCredentials;

#[derive(Deserialize)]
pub struct LoginQuery {
    key: Option<String>,
}

#[derive(Deserialize)]
pub struct LoginForm {
    name: String,
    password: String,
    #[serde(default)]
    back: String,
}

pub async fn handle_login_page(
    context: RequestContext,
    Query(query): Query<LoginQuery>,
) -> Result<Response, ServiceUnavailable> {
    let redeem_token = |token| {
        context
            .app_state
            .lock_sessions()
            .redeem_login_token(token, Instant::now())
    };
    if let Some(name) = query.key.as_deref().and_then(redeem_token) {
        return start_session(&context, name, SessionCredential::Link, "./");
    }
    let expired_message = "That link has been used, or is too old.";
    Ok(match query.key {
        _ if context.user.is_some() => redirect_to_page("./"),
        Some(_) => render_login_page(&context, StatusCode::FORBIDDEN, Some(expired_message), "./"),
        None => render_login_page(&context, StatusCode::OK, None, "./"),
    })
}

pub async fn handle_password_login(
    context: RequestContext,
    Form(login_form): Form<LoginForm>,
) -> Result<Response, ServiceUnavailable> {
    let render_error = |status_code, reason: &str| {
        render_login_page(&context, status_code, Some(reason), &login_form.back)
    };
    let app_state = &context.app_state;
    let client = context.peer.ip;
    let name = login_form.name.trim();
    let config = app_state.admin_service.get_config();
    let Some(metrics_config) =
        (config.metrics.as_ref()).filter(|metrics| is_safe_for_passwords(&context, metrics))
    else {
        return Ok(render_error(
            StatusCode::FORBIDDEN,
            "Password login is not available on this connection.",
        ));
    };
    let rate_limit_result =
        app_state
            .lock_login_rate_limiter()
            .record_attempt(client, name, Instant::now());
    if let Err(delay) = rate_limit_result {
        let delay_seconds = delay.as_secs_f64().ceil();
        let reason = format!(
            "Too many wrong passwords. Try again in {}.",
            format_duration_short(delay_seconds)
        );
        let response = render_error(StatusCode::TOO_MANY_REQUESTS, &reason);
        return Ok(([(RETRY_AFTER, delay_seconds.to_string())], response).into_response());
    }
    let accounts = metrics_config.collect_accounts();
    let credentials = LoginCredentials {
        username: name.into(),
        password: login_form.password.into_bytes().into(),
    };
    let is_valid = app_state
        .passwords
        .verify_credentials(credentials, &accounts)
        .await;
    let Some(hash) = accounts.get(name).filter(|_| is_valid) else {
        // Log only known names: an unknown name may be a password typed into the wrong field.
        let name = accounts.contains_key(name).then_some(name);
        warn!(%client, name, "console login failed");
        return Ok(render_error(
            StatusCode::FORBIDDEN,
            "Wrong name or password.",
        ));
    };
    app_state
        .lock_login_rate_limiter()
        .clear_attempts(client, name);
    let credential = SessionCredential::Password(hash.clone());
    start_session(&context, name.into(), credential, &login_form.back)
}

pub async fn handle_logout(context: RequestContext) -> Response {
    if let Some(session_id) = &context.cookie.session_id {
        context.app_state.lock_sessions().remove_session(session_id);
    }
    (
        [(SET_COOKIE, context.cookie.format_set_cookie(None))],
        redirect_to_page("./"),
    )
        .into_response()
}

fn start_session(
    context: &RequestContext,
    name: String,
    credential: SessionCredential,
    return_url: &str,
) -> Result<Response, ServiceUnavailable> {
    info!(client = %context.peer.ip, name, "console login");
    let session_id =
        context
            .app_state
            .lock_sessions()
            .create_session(name, credential, Instant::now())?;
    let cookie = context.cookie.format_set_cookie(Some(&session_id));
    Ok(([(SET_COOKIE, cookie)], redirect_to_page(return_url)).into_response())
}

fn is_safe_for_passwords(context: &RequestContext, metrics_config: &MetricsConfig) -> bool {
    context.peer.has_tls || metrics_config.is_plaintext_login_allowed(context.peer.ip)
}

/// Renders the login page with an optional `error_message`. A password login redirects to
/// `return_url`.
pub fn render_login_page(
    context: &RequestContext,
    status_code: StatusCode,
    error_message: Option<&str>,
    return_url: &str,
) -> Response {
    let config = context.app_state.admin_service.get_config();
    let config_with_accounts =
        (config.metrics.as_ref()).filter(|metrics| !metrics.collect_accounts().is_empty());
    let content = html! {
        section.card.dialog {
            h1 { "Log in" }
            @if let Some(error_message) = error_message {
                p.problem role="alert" { (error_message) }
            }
            @match config_with_accounts {
                Some(metrics_config) if is_safe_for_passwords(context, metrics_config) => {
                    (render_login_form(return_url))
                }
                Some(_) => p {
                    "From your network, a password needs TLS. See " code { "[metrics]" }
                    " in the relay's settings."
                },
                None => {}
            }
            p {
                "With a shell on " (context.status.hostname)
                ", run this and open the link that it prints:"
            }
            pre { code { "sudo smtp-pacer console" } }
            @if config_with_accounts.is_none() {
                p.faint {
                    "For people with no shell, add " code { "logins" } " or " code { "viewers" }
                    " to " code { "[metrics]" } "."
                }
            }
        }
    };
    let layout = PageLayout {
        title: "Log in",
        ..PageLayout::default()
    };
    (status_code, layout.render_page(context, content)).into_response()
}

fn render_login_form(return_url: &str) -> Html {
    html! {
        form.fields method="post" action="login" {
            input type="hidden" name="back" value=(sanitize_return_url(return_url));
            label {
                "Name" input name="name" autocomplete="username" autocapitalize="none"
                    required autofocus;
            }
            label {
                "Password" input type="password" name="password" autocomplete="current-password"
                    required;
            }
            button.primary { "Log in" }
        }
    }
}
