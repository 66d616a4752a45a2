//! The server side of the AUTH PLAIN (RFC 4616) and AUTH LOGIN exchanges.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::password::LoginCredentials;

/// A SASL mechanism that the server supports.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AuthMechanism {
    Plain,
    Login,
}

/// The response that the server expects next in an AUTH exchange.
pub enum SaslState {
    Plain,
    Username,
    Password { username: Option<Vec<u8>> },
}

/// The result of one step of an AUTH exchange.
pub enum SaslStep {
    Challenge(SaslState),
    /// The exchange is complete. Holds `None` if a response was malformed.
    Done(Option<LoginCredentials>),
    Cancelled,
}

impl SaslState {
    /// Starts an exchange for `mechanism`. `response` is the optional initial response of the AUTH
    /// command.
    pub fn start_exchange(mechanism: AuthMechanism, response: Option<&str>) -> SaslStep {
        let state = if mechanism == AuthMechanism::Plain {
            SaslState::Plain
        } else {
            SaslState::Username
        };
        match response {
            Some(response) => state.handle_response(response.as_bytes()),
            None => SaslStep::Challenge(state),
        }
    }

    pub fn get_challenge(&self) -> &'static str {
        match self {
            SaslState::Plain => "334 ",
            // Base64 of "Username:" and "Password:". Some clients require these exact prompts.
            SaslState::Username => "334 VXNlcm5hbWU6",
            SaslState::Password { .. } => "334 UGFzc3dvcmQ6",
        }
    }

    /// Processes the client's base64 `response`. `*` cancels the exchange.
    pub fn handle_response(self, response: &[u8]) -> SaslStep {
        if response == b"*" {
            return SaslStep::Cancelled;
        }
        let decoded = STANDARD.decode(response).ok();
        match self {
            SaslState::Plain => SaslStep::Done(decoded.and_then(|decoded| {
                let mut parts = decoded.splitn(3, |&byte| byte == 0).skip(1);
                LoginCredentials::from_bytes(parts.next()?.into(), parts.next()?.into())
            })),
            SaslState::Username => SaslStep::Challenge(SaslState::Password { username: decoded }),
            SaslState::Password { username } => {
                SaslStep::Done(username.zip(decoded).and_then(|(username, password)| {
                    LoginCredentials::from_bytes(username, password)
                }))
            }
        }
    }
}
