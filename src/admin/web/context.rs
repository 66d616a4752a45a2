//! State shared by all HTTP requests, and the per-request context.

use std::fmt::Display;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use axum::extract::FromRequestParts;
use axum::http::header::{COOKIE, HOST, ORIGIN};
use axum::http::request::Parts;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use cookie::{Cookie, SameSite};

use super::listener::HttpPeer;
use super::login_rate_limiter::LoginRateLimiter;
use super::sessions::{ConsoleSession, ConsoleUser, SESSION_TTL, SessionStore};
use crate::admin::AdminService;
use crate::admin::status::model::RelayStatus;
use crate::smtp_server::PasswordChecker;

pub struct AppState {
    pub admin_service: Arc<AdminService>,
    pub passwords: PasswordChecker,
    sessions: Mutex<SessionStore>,
    login_rate_limiter: Mutex<LoginRateLimiter>,
}

impl AppState {
    pub fn new(admin_service: Arc<AdminService>) -> AppState {
        AppState {
            admin_service,
            passwords: PasswordChecker::new(),
            sessions: Mutex::default(),
            login_rate_limiter: Mutex::default(),
        }
    }

    pub fn lock_sessions(&self) -> MutexGuard<'_, SessionStore> {
        self.sessions.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn lock_login_rate_limiter(&self) -> MutexGuard<'_, LoginRateLimiter> {
        self.login_rate_limiter
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }
}

/// The context of one page request, with or without a logged-in user.
pub struct RequestContext {
    pub app_state: Arc<AppState>,
    pub peer: HttpPeer,
    pub user: Option<ConsoleUser>,
    pub status: RelayStatus,
    /// The requested URL. Like all console URLs it is relative, so that a reverse proxy can serve
    /// the console under any path.
    pub url: String,
    /// Whether this is a background refresh by `console.js` rather than a navigation by the user.
    pub is_refresh: bool,
    pub cookie: SessionCookie,
}

impl FromRequestParts<Arc<AppState>> for RequestContext {
    type Rejection = ServiceUnavailable;

    async fn from_request_parts(
        parts: &mut Parts,
        app_state: &Arc<AppState>,
    ) -> Result<RequestContext, ServiceUnavailable> {
        let peer =
            *(parts.extensions.get::<HttpPeer>()).ok_or("the request has no HttpPeer extension")?;
        let mut context = RequestContext {
            app_state: app_state.clone(),
            peer,
            user: None,
            status: app_state.admin_service.get_status().await?,
            url: parts.uri.to_string().trim_start_matches('/').into(),
            is_refresh: parts.headers.contains_key("x-refresh"),
            cookie: SessionCookie::from_headers(&parts.headers, peer),
        };
        let config = app_state.admin_service.get_config();
        context.user =
            context.with_session(|session| session.resolve_user(config.metrics.as_ref()));
        Ok(context)
    }
}

impl RequestContext {
    pub fn can_modify(&self) -> bool {
        self.user.as_ref().is_some_and(|user| user.can_modify)
    }

    /// Runs `operation` on the request's session. Returns `None` if there is no valid session.
    pub fn with_session<T>(
        &self,
        operation: impl FnOnce(&mut ConsoleSession) -> Option<T>,
    ) -> Option<T> {
        let mut sessions = self.app_state.lock_sessions();
        operation(sessions.get_session(self.cookie.session_id.as_ref()?, Instant::now())?)
    }
}

pub struct SessionCookie {
    name: String,
    pub session_id: Option<String>,
    is_secure: bool,
}

impl SessionCookie {
    fn from_headers(headers: &HeaderMap, peer: HttpPeer) -> SessionCookie {
        let get_header = |name| headers.get(name)?.to_str().ok();
        // The cookie name includes the port: cookies are shared between a host's ports (RFC 6265
        // §8.5), and each port may be a tunnel to a different relay.
        let port = get_header(HOST).and_then(|host| host.parse::<Authority>().ok()?.port_u16());
        let name = format!("smtp-pacer-{}", port.unwrap_or_default());
        // Cookies of other applications may contain bytes that are not UTF-8.
        let cookie_header = headers.get(COOKIE).map(http::HeaderValue::as_bytes);
        let cookie_header = String::from_utf8_lossy(cookie_header.unwrap_or_default());
        let session_id = Cookie::split_parse(cookie_header)
            .flatten()
            .find(|cookie| cookie.name() == name)
            .map(|cookie| cookie.value().into());
        let is_behind_tls = get_header(ORIGIN).is_some_and(|origin| origin.starts_with("https:"));
        SessionCookie {
            name,
            session_id,
            is_secure: peer.has_tls || is_behind_tls,
        }
    }

    /// Returns the `Set-Cookie` header value for `session_id`. `None` deletes the cookie.
    pub fn format_set_cookie(&self, session_id: Option<&str>) -> String {
        let max_age_seconds = session_id.map_or(0, |_| SESSION_TTL.as_secs().cast_signed());
        Cookie::build((self.name.as_str(), session_id.unwrap_or_default()))
            .max_age(cookie::time::Duration::seconds(max_age_seconds))
            .http_only(true)
            .same_site(SameSite::Lax)
            .secure(self.is_secure)
            .to_string()
    }
}

/// An error that is returned as a 503 response, with its message as the body.
pub struct ServiceUnavailable(String);

impl<E: Display> From<E> for ServiceUnavailable {
    fn from(error: E) -> ServiceUnavailable {
        ServiceUnavailable(format!("{error:#}\n"))
    }
}

impl IntoResponse for ServiceUnavailable {
    fn into_response(self) -> Response {
        (StatusCode::SERVICE_UNAVAILABLE, self.0).into_response()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn set_cookie_attributes_are_stable() {
        let build_cookie = |is_secure| SessionCookie {
            name: "smtp-pacer-80".into(),
            session_id: None,
            is_secure,
        };
        assert_eq!(
            build_cookie(true).format_set_cookie(Some("a-b_c")),
            "smtp-pacer-80=a-b_c; HttpOnly; SameSite=Lax; Secure; Max-Age=43200"
        );
        assert_eq!(
            build_cookie(false).format_set_cookie(None),
            "smtp-pacer-80=; HttpOnly; SameSite=Lax; Max-Age=0"
        );
    }
}
