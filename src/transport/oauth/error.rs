//! Failures to obtain an OAuth access token, with their remediation.

use reqwest::StatusCode;
use serde::Deserialize;

use crate::config;
use crate::net::http_client;

const CHECK_SETTINGS_HINT: &str = "check the `oauth` settings";

/// A failure to obtain an access token.
#[derive(Debug)]
pub struct TokenError {
    pub description: String,
    pub remediation: &'static str,
    /// `false` for a transient failure, which a retry can resolve.
    pub needs_operator: bool,
}

/// A token error response (RFC 6749 §5.2).
#[derive(Deserialize)]
struct TokenErrorResponse {
    error: String,
    #[serde(default)]
    error_description: String,
}

impl TokenError {
    fn new_permanent(description: String, remediation: &'static str) -> TokenError {
        TokenError {
            description: format!("no access token: {description}"),
            remediation,
            needs_operator: true,
        }
    }

    pub(super) fn new_transient(description: String) -> TokenError {
        let remediation = "if this persists, check `token_url` and this host's network";
        TokenError {
            needs_operator: false,
            ..TokenError::new_permanent(description, remediation)
        }
    }

    /// Classifies a token server response that contains no token.
    pub(super) fn from_response(status: StatusCode, body: &[u8]) -> TokenError {
        let is_transient = status.is_server_error() || matches!(status.as_u16(), 408 | 429);
        let Ok(TokenErrorResponse {
            error,
            error_description,
        }) = serde_json::from_slice(body)
        else {
            let description =
                format!("the token server returned HTTP status {status}, with no token");
            return if is_transient || status.is_success() {
                TokenError::new_transient(description)
            } else {
                TokenError::new_permanent(description, CHECK_SETTINGS_HINT)
            };
        };
        let description = format!("{error}: {error_description}");
        // AADSTS7000222 is the Microsoft Entra error code for an expired client secret.
        let has_expired =
            description.contains("AADSTS7000222") || description.to_lowercase().contains("expired");
        match &*error {
            "temporarily_unavailable" | "server_error" => TokenError::new_transient(description),
            _ if is_transient => TokenError::new_transient(description),
            "invalid_client" if has_expired => TokenError::new_permanent(
                format!("the client secret has expired ({description})"),
                "create a new client secret for the app, and save it in `client_secret_file`",
            ),
            "invalid_grant" => TokenError::new_permanent(
                description,
                "obtain a new refresh token, and save it in `refresh_token_file`",
            ),
            _ => TokenError::new_permanent(description, CHECK_SETTINGS_HINT),
        }
    }
}

impl From<config::ConfigError> for TokenError {
    fn from(error: config::ConfigError) -> TokenError {
        TokenError::new_permanent(error.to_string(), CHECK_SETTINGS_HINT)
    }
}

impl From<reqwest::Error> for TokenError {
    fn from(error: reqwest::Error) -> TokenError {
        let description = format!(
            "cannot reach the token server: {}",
            http_client::describe_error(&error)
        );
        if http_client::is_certificate_error(&error) {
            TokenError::new_permanent(
                description,
                "check `token_url` and this host's clock, or set `ca_file` for a private CA",
            )
        } else {
            TokenError::new_transient(description)
        }
    }
}
