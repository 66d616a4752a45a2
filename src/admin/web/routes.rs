//! The HTTP routes, grouped by required access level.

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::middleware::from_fn;
use axum::response::IntoResponse;
use axum::routing::{get, post};

use super::context::{AppState, ServiceUnavailable};
use super::metrics;
use super::middleware::enforce_request_policy;
use super::pages::{actions, login, message_detail, message_list, overview, top};

pub fn build_router(app_state: Arc<AppState>) -> Router {
    let serve_static =
        |content_type, text: &'static str| get(([(CONTENT_TYPE, content_type)], text));
    Router::new()
        // Public.
        .route("/", get(overview::handle_overview))
        .route(
            "/login",
            get(login::handle_login_page).post(login::handle_password_login),
        )
        .route("/logout", post(login::handle_logout))
        .route("/metrics", get(handle_metrics))
        .route("/healthz", get(handle_health_check))
        .route(
            "/console.css",
            serve_static("text/css", include_str!("console.css")),
        )
        .route(
            "/console.js",
            serve_static("text/javascript", include_str!("console.js")),
        )
        .route(
            "/icon.svg",
            serve_static("image/svg+xml", include_str!("icon.svg")),
        )
        // Require a `Viewer`.
        .route("/mail", get(message_list::handle_message_list))
        .route("/message", get(message_detail::handle_message_detail))
        .route("/top", get(top::handle_top_report))
        // Require an `Editor`.
        .route("/edit", post(actions::handle_edit))
        .route("/delete", post(actions::handle_delete))
        .route("/sending", post(actions::handle_sending_control))
        .layer(from_fn(enforce_request_policy))
        .with_state(app_state)
}

async fn handle_metrics(
    State(app_state): State<Arc<AppState>>,
) -> Result<impl IntoResponse, ServiceUnavailable> {
    let text = metrics::render_metrics(app_state.admin_service.get_status().await?)?;
    Ok(([(CONTENT_TYPE, metrics::METRICS_CONTENT_TYPE)], text))
}

/// Fails only if the spool cannot store mail. Upstream faults do not affect the result, because
/// mail is still accepted.
async fn handle_health_check(
    State(app_state): State<Arc<AppState>>,
) -> Result<&'static str, ServiceUnavailable> {
    match app_state.admin_service.get_write_error() {
        Some(reason) => Err(reason.into()),
        None => Ok("ok\n"),
    }
}
