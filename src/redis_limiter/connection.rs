//! The single Redis connection that all of a relay's shared rate limiters use.

use std::time::{Duration, Instant};

use redis::aio::MultiplexedConnection;
use redis::{
    AsyncConnectionConfig, Client, ConnectionAddr, ErrorKind, RedisError, RedisResult, Script,
};
use tokio::sync::Mutex;

use super::protocol::{LIMITER_SCRIPT, LimiterResponse, MemberReport};

const RESPONSE_TIMEOUT: Duration = Duration::from_millis(500);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// For this long after a failed connection attempt, callers receive the cached error instead of
/// reconnecting.
const RECONNECT_DELAY: Duration = Duration::from_millis(500);

/// A failure to connect to Redis or to run the limiter script.
#[derive(Clone, Debug, thiserror::Error)]
#[error("cannot use Redis at {address}: {cause}")]
pub struct RedisAccessError {
    address: Box<ConnectionAddr>,
    /// The error text, with the password redacted.
    cause: String,
    /// Whether Redis refused the credentials, or the user lacks a permission.
    pub is_access_denied: bool,
}

/// Opens and caches the connection to Redis, and runs the limiter script on it.
pub struct RedisClient {
    client: Client,
    script: Script,
    state: Mutex<RedisConnectionState>,
}

enum RedisConnectionState {
    Closed,
    Open(RedisConnection),
    Failed(RedisAccessError, Instant),
}

/// A handle to an open connection, which `opened_at` identifies.
#[derive(Clone)]
pub struct RedisConnection {
    connection: MultiplexedConnection,
    pub opened_at: Instant,
}

impl RedisClient {
    pub fn new(client: Client) -> RedisClient {
        RedisClient {
            client,
            script: Script::new(LIMITER_SCRIPT),
            state: Mutex::new(RedisConnectionState::Closed),
        }
    }

    /// Returns the open connection, or connects if there is none.
    pub async fn get_connection(&self) -> Result<RedisConnection, RedisAccessError> {
        let mut state = self.state.lock().await;
        match &*state {
            RedisConnectionState::Open(handle) => return Ok(handle.clone()),
            RedisConnectionState::Failed(error, failed_at)
                if failed_at.elapsed() < RECONNECT_DELAY =>
            {
                return Err(error.clone());
            }
            RedisConnectionState::Closed | RedisConnectionState::Failed(..) => {}
        }
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(CONNECT_TIMEOUT))
            .set_response_timeout(Some(RESPONSE_TIMEOUT));
        let connecting = self
            .client
            .get_multiplexed_async_connection_with_config(&config);
        let result = connecting
            .await
            .map_err(|error| self.build_access_error(&error));
        let handle = result.map(|connection| RedisConnection {
            connection,
            opened_at: Instant::now(),
        });
        *state = match &handle {
            Ok(handle) => RedisConnectionState::Open(handle.clone()),
            Err(error) => RedisConnectionState::Failed(error.clone(), Instant::now()),
        };
        handle
    }

    /// Connects and loads the limiter script, which changes no keys. Returns the server's address.
    pub async fn check_access(&self) -> Result<ConnectionAddr, RedisAccessError> {
        let mut handle = self.get_connection().await?;
        let loading = self.script.load_async(&mut handle.connection);
        loading
            .await
            .map_err(|error| self.build_access_error(&error))?;
        Ok(self.client.get_connection_info().addr().clone())
    }

    /// Runs the limiter script with `report` on the keys of `owner_key`. Returns `None` if Redis
    /// needs a full report. An error closes the connection.
    pub async fn send_report(
        &self,
        mut handle: RedisConnection,
        owner_key: &str,
        report: &MemberReport,
    ) -> Result<Option<LimiterResponse>, RedisAccessError> {
        let response = self.run_script(&mut handle, owner_key, report).await;
        if response.is_err() {
            let mut state = self.state.lock().await;
            if matches!(&*state, RedisConnectionState::Open(current) if current.opened_at == handle.opened_at)
            {
                *state = RedisConnectionState::Closed;
            }
        }
        response.map_err(|error| self.build_access_error(&error))
    }

    async fn run_script(
        &self,
        handle: &mut RedisConnection,
        owner_key: &str,
        report: &MemberReport,
    ) -> RedisResult<Option<LimiterResponse>> {
        let mut invocation = self.script.key(report.list_redis_keys(owner_key));
        invocation.arg(serde_json::to_string(report).map_err(std::io::Error::from)?);
        let json: Option<String> = invocation.invoke_async(&mut handle.connection).await?;
        let response = json.as_deref().map(serde_json::from_str).transpose();
        Ok(response.map_err(std::io::Error::from)?)
    }

    fn build_access_error(&self, error: &RedisError) -> RedisAccessError {
        let info = self.client.get_connection_info();
        // An error reply can repeat the arguments of `AUTH`.
        let cause = match info.redis_settings().password() {
            Some(password) if !password.is_empty() => {
                error.to_string().replace(password, "[password]")
            }
            _ => error.to_string(),
        };
        RedisAccessError {
            address: info.addr().clone().into(),
            cause,
            is_access_denied: error.kind() == ErrorKind::AuthenticationFailed
                || matches!(error.code(), Some("NOAUTH" | "NOPERM" | "WRONGPASS")),
        }
    }
}
