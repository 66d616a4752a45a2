//! Errors in connecting or authenticating to an SMTP upstream: the failed step, a description and
//! the remediation.

use std::fmt;

use super::reply::SmtpReply;
use crate::transport::redaction::redact_secret;

const TLS_PORT_HINT: &str =
    "check that `tls` matches the port: \"implicit\" for 465, \"starttls\" for 587";

/// A step of connection setup.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum ConnectStep {
    Dns,
    Connection,
    Tls,
    Authentication,
}

#[derive(Debug)]
pub struct ConnectError {
    pub step: ConnectStep,
    /// The provider's negative reply, if one caused the error.
    pub reply: Option<SmtpReply>,
    pub description: String,
    pub remediation: &'static str,
    /// `true` if a retry cannot succeed without operator action.
    pub needs_operator: bool,
}

impl fmt::Display for ConnectError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", self.description, self.remediation)
    }
}

impl ConnectError {
    pub fn new(step: ConnectStep, description: String, remediation: &'static str) -> ConnectError {
        ConnectError {
            step,
            reply: None,
            description,
            remediation,
            needs_operator: false,
        }
    }

    /// Creates an error with `needs_operator` set.
    pub fn new_permanent(
        step: ConnectStep,
        description: String,
        remediation: &'static str,
    ) -> ConnectError {
        ConnectError {
            needs_operator: true,
            ..ConnectError::new(step, description, remediation)
        }
    }

    pub fn redact_secret(mut self, secret: &str) -> ConnectError {
        self.description = redact_secret(&self.description, secret);
        if let Some(reply) = &mut self.reply {
            reply.text = redact_secret(&reply.text, secret);
        }
        self
    }
}

impl ConnectStep {
    /// Returns the error for a negative `reply` at this step.
    pub fn to_reply_error(self, reply: SmtpReply) -> ConnectError {
        let remediation = match self {
            ConnectStep::Authentication => {
                "check `username` and its secret, the region, and that the account may send"
            }
            _ => "if this persists, check `address` and contact the provider",
        };
        ConnectError {
            reply: Some(reply.clone()),
            ..ConnectError::new(self, reply.text, remediation)
        }
    }

    /// Returns the error for a `mail-send` or I/O `error` at this step.
    pub fn to_connect_error(self, error: mail_send::Error) -> ConnectError {
        use mail_send::Error::*;
        let build_permanent_error = |description: &str, remediation| {
            ConnectError::new_permanent(self, description.into(), remediation)
        };
        match error {
            UnexpectedReply(reply) | AuthenticationFailed(reply) => {
                self.to_reply_error(reply.into())
            }
            Tls(error) if error.to_string().contains("CaUsedAsEndEntity") => build_permanent_error(
                "the server's certificate is marked as a CA's",
                "issue it again with basicConstraints=CA:FALSE",
            ),
            Tls(error) if matches!(*error, rustls::Error::InvalidCertificate(_)) => {
                build_permanent_error(
                    &error.to_string(),
                    "check the name in `address` and this host's clock, or set `ca_file` for a private CA",
                )
            }
            MissingStartTls => {
                build_permanent_error("the server does not offer STARTTLS", TLS_PORT_HINT)
            }
            UnsupportedAuthMechanism => build_permanent_error(
                "the server offers neither AUTH PLAIN nor LOGIN",
                "use `oauth`, or remove the login if it needs none",
            ),
            UnparseableReply => {
                let description =
                    "the server closed the connection, or is not an SMTP server".into();
                ConnectError::new(self, description, TLS_PORT_HINT)
            }
            Io(error) => ConnectError::new(self, error.to_string(), TLS_PORT_HINT),
            error => ConnectError::new(self, error.to_string(), TLS_PORT_HINT),
        }
    }
}
