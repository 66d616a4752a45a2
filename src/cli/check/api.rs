//! Probes an upstream's HTTP API with the relay's own transport, and prints the reported quota.

use std::io::{self, Write};
use std::sync::Arc;

use futures_util::future::BoxFuture;
use scheduler::rate_limit::{Channel, ReportedQuota};
use scheduler::{
    AbortPolicy, CommitRequest, Refusal, RefusalClass, SmtpStage, Submission, SubmissionId,
    SubmissionResult, UpstreamId,
};

use crate::cli::exit::CliExitCode;
use crate::config::UpstreamConfig;
use crate::transport::{CommitHook, UpstreamTransports};

/// Sends a probe to the API of `upstream` and writes the result to `output`. Returns the exit code
/// for the failure, or `None` on success.
pub async fn check_api_upstream(
    output: &mut impl Write,
    upstream: &UpstreamConfig,
    transports: &UpstreamTransports,
) -> io::Result<Option<CliExitCode>> {
    let probe = Submission {
        id: SubmissionId(0),
        upstream: UpstreamId(upstream.name.as_str().into()),
        channel: Channel::Single,
        parts: Vec::new(),
        batch_key: None,
        first_sent_at: None,
        max_connections: 1,
        abort_policy: AbortPolicy::Never,
    };
    let (transport, _) = &transports.single;
    let outcome = transport
        .submit_messages(&probe, &Arc::default(), Vec::new(), &NoopCommitHook)
        .await;
    let (error_text, exit_code) = match outcome.result {
        SubmissionResult::Refused(refusal) => {
            (refusal.text.clone(), map_refusal_to_exit_code(&refusal))
        }
        SubmissionResult::Indeterminate(error_text) => (error_text, CliExitCode::Unavailable),
        _ => {
            writeln!(
                output,
                "  ok      API         reachable, credentials accepted"
            )?;
            for ReportedQuota {
                limit, remaining, ..
            } in outcome.reported_quotas
            {
                let remaining_suffix =
                    remaining.map_or_default(|remaining| format!(", {remaining} left"));
                writeln!(output, "  ok      quota       {limit}{remaining_suffix}")?;
            }
            return Ok(None);
        }
    };
    writeln!(output, "  FAILED  API         {error_text}")?;
    if exit_code == CliExitCode::NoPermission {
        writeln!(
            output,
            "  To fix: check the key or login, its permissions, and the region."
        )?;
    }
    Ok(Some(exit_code))
}

fn map_refusal_to_exit_code(refusal: &Refusal) -> CliExitCode {
    match (refusal.class, refusal.stage) {
        (RefusalClass::Account, SmtpStage::Auth) => CliExitCode::NoPermission,
        (RefusalClass::Account, _) if refusal.text.starts_with("HTTP 403") => {
            CliExitCode::NoPermission
        }
        (RefusalClass::Account, _) => CliExitCode::Config,
        (RefusalClass::Throttle, _) => CliExitCode::TemporaryFailure,
        _ => CliExitCode::Unavailable,
    }
}

/// A commit hook that does nothing: a probe has no commit to persist and no scheduler to notify.
struct NoopCommitHook;

impl CommitHook for NoopCommitHook {
    fn commit_submission(&self, _: CommitRequest) -> BoxFuture<'_, ()> {
        Box::pin(async {})
    }

    fn report_stall(&self) {}
}
