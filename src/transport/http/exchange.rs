//! Sends one HTTP request and reads its response.

use reqwest::{Client, Request};
use scheduler::{RefusalClass, SmtpStage, SubmissionResult};
use secrecy::{ExposeSecret, SecretString};

use super::refusal::build_sanitized_refusal;
use super::response::ApiResponse;
use crate::net::http_client;
use crate::transport::redaction::redact_secret;

/// Sends `request` and reads the response. `secrets` are redacted from the response body, because a
/// server may echo the request.
pub async fn send_request(
    client: &Client,
    request: Request,
    secrets: &[SecretString],
) -> Result<ApiResponse, SubmissionResult> {
    let host = request.url().authority().to_owned();
    let to_result = |error| classify_request_error(&host, &error);
    let response = client.execute(request).await.map_err(to_result)?;
    let status = response.status();
    let headers = response.headers().clone();
    let body = http_client::read_body(response).await.map_err(to_result)?;
    let text = String::from_utf8_lossy_owned(body);
    let text = secrets.iter().fold(text, |text, secret| {
        redact_secret(&text, secret.expose_secret())
    });
    Ok(ApiResponse::new(status, headers, text))
}

fn classify_request_error(host: &str, error: &reqwest::Error) -> SubmissionResult {
    let cause = http_client::describe_error(error);
    if !error.is_connect() {
        return SubmissionResult::Indeterminate(format!("no response from {host}: {cause}"));
    }
    let (class, remediation) = if http_client::is_certificate_error(error) {
        (
            RefusalClass::Account,
            "check `api_url` and this host's clock, or set `ca_file` for a private CA",
        )
    } else {
        (
            RefusalClass::Temporary,
            "check `api_url`, this host's DNS and firewall, and HTTPS_PROXY",
        )
    };
    SubmissionResult::Refused(build_sanitized_refusal(
        SmtpStage::Connect,
        class,
        &format!("cannot connect to {host}: {cause}; {remediation}"),
    ))
}
