//! The I/O and cryptography that the `reqsign` crates use to resolve credentials and sign requests.

use std::time::Duration;

use reqsign_command_execute_tokio::TokioCommandExecute;
use reqsign_core::crypto::CryptoProvider;
use reqsign_core::{Context, Error, OsEnv, Sleep};
use reqsign_file_read_tokio::TokioFileRead;
use reqsign_http_send_reqwest::ReqwestHttpSend;
use ring::{digest, hmac};

use crate::config::{ConfigError, ReferencedFile};
use crate::net::http_client::{MAX_BODY_SIZE, build_client_with_timeout};

/// Timeout for each HTTP request of a credential lookup.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);

/// Builds a context whose HTTP requests trust the system CAs and those in `ca_file`.
pub fn build_reqsign_context(ca_file: Option<&ReferencedFile>) -> Result<Context, ConfigError> {
    let client = build_client_with_timeout(ca_file, LOOKUP_TIMEOUT)?;
    Ok(Context::new()
        .with_env(OsEnv)
        .with_file_read(TokioFileRead)
        .with_http_send(ReqwestHttpSend::new(client).with_max_response_body_size(MAX_BODY_SIZE))
        // Only an executor with a timeout kills a `credential_process` whose future is dropped. The
        // transport enforces the effective timeout, and reports it as a temporary failure.
        .with_command_execute(TokioCommandExecute.with_timeout(Duration::MAX))
        .with_sleep(TokioSleep)
        .with_crypto(RingCryptoProvider))
}

#[derive(Debug)]
struct TokioSleep;

impl Sleep for TokioSleep {
    async fn sleep(&self, duration: Duration) -> reqsign_core::Result<()> {
        tokio::time::sleep(duration).await;
        Ok(())
    }
}

/// Uses `ring`, so that the binary links only one cryptography library.
#[derive(Debug)]
struct RingCryptoProvider;

impl CryptoProvider for RingCryptoProvider {
    fn sha1(&self, input: &[u8]) -> reqsign_core::Result<[u8; 20]> {
        to_digest_array(digest::digest(&digest::SHA1_FOR_LEGACY_USE_ONLY, input))
    }

    fn sha256(&self, input: &[u8]) -> reqsign_core::Result<[u8; 32]> {
        to_digest_array(digest::digest(&digest::SHA256, input))
    }

    fn hmac_sha1(&self, key: &[u8], input: &[u8]) -> reqsign_core::Result<[u8; 20]> {
        to_digest_array(hmac::sign(
            &hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, key),
            input,
        ))
    }

    fn hmac_sha256(&self, key: &[u8], input: &[u8]) -> reqsign_core::Result<[u8; 32]> {
        to_digest_array(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), input))
    }
}

fn to_digest_array<const N: usize>(digest: impl AsRef<[u8]>) -> reqsign_core::Result<[u8; N]> {
    digest
        .as_ref()
        .try_into()
        .map_err(|_| Error::unexpected("a digest has the wrong length"))
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use futures_util::FutureExt;
    use tokio::net::TcpListener;
    use tokio::time::{sleep, timeout};

    use super::*;

    #[tokio::test]
    async fn dropped_command_is_killed() {
        let context = build_reqsign_context(None).unwrap();
        let directory = tempfile::tempdir().unwrap();
        let marker_path = directory.path().join("marker");
        let arguments = [
            "-c",
            r#"sleep 1; touch "$0""#,
            marker_path.to_str().unwrap(),
        ];
        assert!(
            context
                .command_execute("sh", &arguments)
                .now_or_never()
                .is_none()
        );
        sleep(Duration::from_secs(2)).await;
        assert!(!marker_path.exists());

        context.command_execute("sh", &arguments).await.unwrap();
        assert!(marker_path.exists());
    }

    #[tokio::test]
    async fn lookup_without_response_times_out() {
        let context = build_reqsign_context(None).unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let request = http::Request::get(url).body(Default::default()).unwrap();
        let result = timeout(LOOKUP_TIMEOUT * 2, context.http_send(request)).await;
        assert_matches!(result, Ok(Err(_)));
    }
}
