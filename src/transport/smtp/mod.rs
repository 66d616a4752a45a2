//! Submits mail over SMTP on pooled connections.
//!
//! `transaction` runs a submission on a connection leased from the `pool`. The `connector` opens
//! each `connection`, which exchanges commands and replies over a `framed_stream`.

mod auth;
mod connect_error;
mod connection;
mod connector;
mod ehlo;
mod framed_stream;
mod pool;
mod reply;
mod tcp;
mod transaction;

use std::sync::Arc;

use futures_util::future::BoxFuture;
use scheduler::{Idempotency, SingleSubmissionRules, Submission, SubmissionOutcome};
use spool::ContentReader;

pub use connect_error::{ConnectError, ConnectStep};
pub use connection::{ConnectionLost, EnvelopeReplies, SmtpConnection, SmtpEnvelope};
pub use connector::SmtpConnector;
pub use reply::SmtpReply;

use super::interface::{CommitHook, Transport};
use super::outgoing::EncodingSettings;
use crate::config::{self, Config, UpstreamConfig};
use transaction::SmtpTransport;

/// Creates the SMTP transport for `upstream`. Reads its secrets and certificates, but does not
/// connect.
pub fn create_transport(
    upstream: &UpstreamConfig,
    config: &Arc<Config>,
) -> Result<(Arc<dyn Transport>, SingleSubmissionRules), config::ConfigError> {
    let rules = SingleSubmissionRules {
        max_recipients: upstream.max_recipients,
        idempotency: match upstream.idempotency_header {
            Some(_) => Idempotency::AcceptancesOnly,
            None => Idempotency::None,
        },
        probe_reports_quota: false,
        can_pipeline: true,
    };
    let transport = SmtpTransport {
        connector: SmtpConnector::new(upstream, config)?,
        spool_directory: config.spool.clone(),
        pool: Arc::default(),
    };
    Ok((Arc::new(transport), rules))
}

impl Transport for SmtpTransport {
    fn submit_messages<'a>(
        &'a self,
        submission: &'a Submission,
        settings: &'a Arc<EncodingSettings>,
        contents: Vec<ContentReader>,
        commit_hook: &'a dyn CommitHook,
    ) -> BoxFuture<'a, SubmissionOutcome> {
        let content = contents.into_iter().next();
        Box::pin(transaction::run_submission(
            self,
            submission,
            settings,
            content,
            commit_hook,
        ))
    }

    fn count_connections(&self) -> usize {
        self.pool.count_connections()
    }

    fn close_connections(&self) -> BoxFuture<'_, ()> {
        Box::pin(self.pool.close_connections())
    }
}
