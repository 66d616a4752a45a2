//! Extractors that restrict a handler to users with the required access level.

use std::sync::Arc;

use axum::extract::FromRequestParts;
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};

use super::{layout, login};
use crate::admin::web::context::{AppState, RequestContext};

/// Extractor that requires a logged-in user.
pub struct Viewer(pub RequestContext);

/// Extractor that requires a logged-in user with write access.
pub struct Editor {
    pub context: RequestContext,
    /// The user name for the log and the history, such as `ops (console)`.
    pub actor: String,
}

impl FromRequestParts<Arc<AppState>> for Viewer {
    type Rejection = Response;

    async fn from_request_parts(
        parts: &mut Parts,
        app_state: &Arc<AppState>,
    ) -> Result<Viewer, Response> {
        let context = RequestContext::from_request_parts(parts, app_state).await;
        let context = context.map_err(IntoResponse::into_response)?;
        match context.user {
            Some(_) => Ok(Viewer(context)),
            None => Err(login::render_login_page(
                &context,
                StatusCode::FORBIDDEN,
                None,
                &context.url,
            )),
        }
    }
}

impl FromRequestParts<Arc<AppState>> for Editor {
    type Rejection = Response;

    async fn from_request_parts(
        parts: &mut Parts,
        app_state: &Arc<AppState>,
    ) -> Result<Editor, Response> {
        let Viewer(context) = Viewer::from_request_parts(parts, app_state).await?;
        let Some(user) = context.user.as_ref().filter(|user| user.can_modify) else {
            let title = "Nothing was changed";
            let reason = "A viewer may only search.";
            return Err(layout::render_notice(
                &context,
                StatusCode::FORBIDDEN,
                title,
                reason,
            ));
        };
        let actor = format!("{} (console)", user.name);
        Ok(Editor { context, actor })
    }
}
