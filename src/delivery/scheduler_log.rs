//! Logs the scheduler's `LogEvent`s, which are separate from mail events.

use scheduler::rate_limit::Channel;
use scheduler::{LogEvent, UpstreamFault, UpstreamFaultKind};
use tracing::{error, info, warn};

pub fn write_log_event(log_event: LogEvent) {
    match log_event {
        LogEvent::FaultChanged(upstream, channel, fault) => {
            let upstream = &*upstream.0;
            let channel = (channel == Channel::Batch).then_some("batches");
            let Some(UpstreamFault { kind, reason, .. }) = fault else {
                return info!(upstream, channel, "upstream ready");
            };
            match kind {
                UpstreamFaultKind::Throttled => {
                    info!(upstream, channel, reason, "upstream throttled");
                }
                UpstreamFaultKind::Unreachable => warn!(
                    upstream,
                    channel, reason, "upstream unreachable; mail stays queued"
                ),
                UpstreamFaultKind::Refused => error!(
                    upstream,
                    channel, reason, "upstream refuses the relay; mail stays queued"
                ),
            }
        }
        LogEvent::BounceSuppressed(id, reason) => {
            warn!(%id, reason = reason.to_string(), "no failure notice");
        }
        LogEvent::Unreadable(id, error) => {
            error!(%id, %error, "cannot read the message from the spool; it will be retried");
        }
        LogEvent::PossibleDuplicates {
            key,
            message_count,
            reason,
        } => {
            warn!(%key, messages = message_count, reason = reason.to_string(), "resending an unconfirmed batch without its idempotency key; its messages may be delivered twice");
        }
    }
}
