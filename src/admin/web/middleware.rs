//! Middleware that validates every request and adds security headers to every response.

use std::net::IpAddr;

use axum::Extension;
use axum::body::to_bytes;
use axum::extract::Request;
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, HOST, ORIGIN, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use tokio::time::timeout;

use super::listener::{HttpPeer, READ_TIMEOUT};

const CSP_DIRECTIVES: &str = "default-src 'none'; style-src 'self'; script-src 'self'; \
                              connect-src 'self'; img-src 'self'; base-uri 'none'; \
                              form-action 'self'; frame-ancestors 'none'";
const MAX_FORM_BYTES: usize = 64 << 10;

pub async fn enforce_request_policy(
    Extension(peer): Extension<HttpPeer>,
    request: Request,
    next: Next,
) -> Response {
    let headers = [
        (CONTENT_SECURITY_POLICY, CSP_DIRECTIVES),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (CACHE_CONTROL, "no-store"),
        // With `no-referrer`, browsers would also hide the `Origin` of the console's own forms.
        (REFERRER_POLICY, "same-origin"),
    ];
    match validate_request(peer, request).await {
        Ok(request) => (headers, next.run(request).await).into_response(),
        Err((status_code, reason)) => (status_code, headers, reason).into_response(),
    }
}

async fn validate_request(
    peer: HttpPeer,
    request: Request,
) -> Result<Request, (StatusCode, &'static str)> {
    let (parts, body) = request.into_parts();
    // The `Host` check is unnecessary over TLS, where the browser verifies the name against the
    // certificate.
    if peer.is_on_loopback
        && !peer.has_tls
        && !parts
            .headers
            .get(HOST)
            .is_none_or(is_localhost_or_ip_address)
    {
        let reason = "the Host header must be localhost or an IP address\n";
        return Err((StatusCode::FORBIDDEN, reason));
    }
    if !parts.method.is_safe() && !is_same_origin(&parts.headers) {
        let reason = "cross-origin requests are not allowed\n";
        return Err((StatusCode::FORBIDDEN, reason));
    }
    match timeout(READ_TIMEOUT, to_bytes(body, MAX_FORM_BYTES)).await {
        Ok(Ok(body)) => Ok(Request::from_parts(parts, body.into())),
        Ok(Err(_)) => Err((StatusCode::PAYLOAD_TOO_LARGE, "the form is too large\n")),
        Err(_) => Err((StatusCode::REQUEST_TIMEOUT, "timed out reading the form\n")),
    }
}

/// Returns whether `host` is `localhost` or an IP address. A website can resolve any other name to
/// loopback and read the console through a visitor's browser (DNS rebinding).
fn is_localhost_or_ip_address(host: &HeaderValue) -> bool {
    Authority::try_from(host.as_bytes()).is_ok_and(|authority| {
        let name = authority.host();
        name.eq_ignore_ascii_case("localhost")
            || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
    })
}

/// CSRF check based on `headers` that a page cannot forge. `SameSite` cookies are insufficient,
/// because they treat all ports of a host as the same site.
fn is_same_origin(headers: &HeaderMap) -> bool {
    if let Some(fetch_site) = headers.get("sec-fetch-site") {
        return fetch_site == "same-origin";
    }
    // Browsers send `Sec-Fetch-Site` only over TLS or to loopback, so fall back to `Origin`.
    let get_header = |name| headers.get(name)?.to_str().ok();
    let origin = get_header(ORIGIN).and_then(|origin| origin.split_once("://"));
    origin.is_some_and(|(_, authority)| Some(authority) == get_header(HOST))
}
