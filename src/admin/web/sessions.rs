//! Console sessions and unused login tokens. Both are held in memory, so a restart invalidates
//! them.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use maud::Html;
use ring::rand::{self, SystemRandom};
use scheduler::MessageId;

use crate::admin::query::filter::MessageFilter;
use crate::config::metrics::MetricsConfig;

pub const LOGIN_LINK_TTL: Duration = Duration::from_mins(15);
pub const SESSION_TTL: Duration = Duration::from_hours(12);
/// Capacity for login tokens, and separately for sessions. At capacity the oldest entry is evicted.
const MAX_TOKENS: usize = 1000;

#[derive(Default)]
pub struct SessionStore {
    /// Maps each login token to the name of the user who requested it.
    login_links: ExpiringTokenMap<String>,
    sessions: ExpiringTokenMap<ConsoleSession>,
}

pub struct ConsoleSession {
    name: String,
    credential: SessionCredential,
    /// The result of the last action, shown once on the next page.
    pub flash_message: Option<Html>,
    /// The deletion that awaits confirmation.
    pub pending_deletion: Option<PendingDeletion>,
}

/// How a session was authenticated.
pub enum SessionCredential {
    Link,
    /// The password hash that matched at login.
    Password(String),
}

pub struct PendingDeletion {
    /// Binds the confirmation form to the message ids that its page counted.
    pub token: String,
    pub filter: MessageFilter,
    pub ids: Vec<MessageId>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ConsoleUser {
    pub name: String,
    pub can_modify: bool,
}

impl SessionStore {
    pub fn create_login_token(&mut self, name: &str, now: Instant) -> Result<String> {
        self.login_links
            .insert_value(name.into(), now, LOGIN_LINK_TTL)
    }

    /// Consumes `token` and returns its user name, or `None` if it is unknown or expired.
    pub fn redeem_login_token(&mut self, token: &str, now: Instant) -> Option<String> {
        let (expires_at, name) = self.login_links.0.remove(token)?;
        (now < expires_at).then_some(name)
    }

    /// Creates a session for `name` and returns its id, for the session cookie.
    pub fn create_session(
        &mut self,
        name: String,
        credential: SessionCredential,
        now: Instant,
    ) -> Result<String> {
        let session = ConsoleSession {
            name,
            credential,
            flash_message: None,
            pending_deletion: None,
        };
        self.sessions.insert_value(session, now, SESSION_TTL)
    }

    pub fn get_session(&mut self, session_id: &str, now: Instant) -> Option<&mut ConsoleSession> {
        let (expires_at, session) = self.sessions.0.get_mut(session_id)?;
        (now < *expires_at).then_some(session)
    }

    pub fn remove_session(&mut self, session_id: &str) {
        self.sessions.0.remove(session_id);
    }
}

impl ConsoleSession {
    /// Returns the session's user according to the current `metrics_config`, so that a reload
    /// revokes a login or write access immediately.
    pub fn resolve_user(&self, metrics_config: Option<&MetricsConfig>) -> Option<ConsoleUser> {
        let can_modify = match &self.credential {
            SessionCredential::Link => true,
            SessionCredential::Password(hash)
                if metrics_config?.logins.get(&self.name) == Some(hash) =>
            {
                true
            }
            SessionCredential::Password(hash)
                if metrics_config?.viewers.get(&self.name) == Some(hash) =>
            {
                false
            }
            SessionCredential::Password(_) => return None,
        };
        Some(ConsoleUser {
            name: self.name.clone(),
            can_modify,
        })
    }
}

/// Maps random tokens to values, each with its expiry time.
struct ExpiringTokenMap<T>(HashMap<String, (Instant, T)>);

impl<T> Default for ExpiringTokenMap<T> {
    fn default() -> Self {
        ExpiringTokenMap(HashMap::new())
    }
}

impl<T> ExpiringTokenMap<T> {
    fn insert_value(&mut self, value: T, now: Instant, ttl: Duration) -> Result<String> {
        let earliest_expiry = self.0.values().map(|(expires_at, _)| *expires_at).min();
        let cutoff = earliest_expiry
            .filter(|_| self.0.len() >= MAX_TOKENS)
            .unwrap_or(now);
        self.0.retain(|_, (expires_at, _)| *expires_at > cutoff);
        let token = generate_token()?;
        self.0.insert(token.clone(), (now + ttl, value));
        Ok(token)
    }
}

pub fn generate_token() -> Result<String> {
    let bytes = rand::generate::<[u8; 24]>(&SystemRandom::new())
        .map_err(|_| anyhow!("the system random number generator failed"))?;
    Ok(BASE64_URL_SAFE_NO_PAD.encode(bytes.expose()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn login_tokens_and_sessions_expire_after_ttl() {
        let mut sessions = SessionStore::default();
        let now = Instant::now();
        let margin = Duration::from_secs(1);
        let [first_token, second_token] =
            [(); 2].map(|()| sessions.create_login_token("root", now).unwrap());
        let name = sessions.redeem_login_token(
            &first_token,
            (now + LOGIN_LINK_TTL).checked_sub(margin).unwrap(),
        );
        assert_eq!(name.as_deref(), Some("root"));
        assert_eq!(
            sessions.redeem_login_token(&second_token, now + LOGIN_LINK_TTL),
            None
        );

        let session_id = sessions
            .create_session("root".into(), SessionCredential::Link, now)
            .unwrap();
        assert!(
            sessions
                .get_session(
                    &session_id,
                    (now + SESSION_TTL).checked_sub(margin).unwrap()
                )
                .is_some()
        );
        assert!(
            sessions
                .get_session(&session_id, now + SESSION_TTL)
                .is_none()
        );
    }

    #[test]
    fn session_store_evicts_oldest_login_token_at_capacity() {
        let mut sessions = SessionStore::default();
        let start = Instant::now();
        let time_at = |index| start + Duration::from_millis(index as u64);
        let create_token = |index| sessions.create_login_token("root", time_at(index)).unwrap();
        let tokens: Vec<_> = (0..=MAX_TOKENS).map(create_token).collect();
        assert!(
            sessions
                .redeem_login_token(&tokens[0], time_at(MAX_TOKENS))
                .is_none()
        );
        assert!(
            sessions
                .redeem_login_token(&tokens[1], time_at(MAX_TOKENS))
                .is_some()
        );
    }
}
