//! Runs one submission as an SMTP transaction on a pooled connection, and maps the replies to its
//! outcome.

use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use scheduler::{
    CommitRequest, ConnectionStats, Message, RecipientId, Refusal, RefusalClass, SmtpStage,
    Submission, SubmissionOutcome, SubmissionPart, SubmissionResult,
};
use spool::ContentReader;
use tokio::time::timeout;

use super::connect_error::{ConnectError, ConnectStep};
use super::connection::{ConnectionLost, EnvelopeReplies, SmtpConnection, SmtpEnvelope};
use super::connector::SmtpConnector;
use super::pool::{ConnectionLease, ConnectionPool, LeaseHandle};
use super::reply::SmtpReply;
use crate::mime::{MessageError, SmtpExtensions, convert_address_to_ascii};
use crate::transport::activity::ActivityTracker;
use crate::transport::interface::CommitHook;
use crate::transport::outgoing::{self, EncodingSettings, OutgoingMessage, classify_read_error};
use crate::transport::refusal::{build_refusal, build_specific_refusal};
use crate::transport::reply_classifier::{iter_unambiguous_addresses, parse_refusal};

/// Maximum time that a pipelined submission waits for the reply to the preceding final dot.
const MAX_PIPELINE_WAIT: Duration = Duration::from_secs(1);

/// The SMTP transport of an upstream: the state shared by its transactions.
pub struct SmtpTransport {
    pub connector: SmtpConnector,
    pub spool_directory: PathBuf,
    pub pool: Arc<ConnectionPool>,
}

/// The context of a submission that holds a connection permit.
#[derive(Clone, Copy)]
struct SubmissionContext<'a> {
    transport: &'a SmtpTransport,
    submission: &'a Submission,
    settings: &'a EncodingSettings,
    commit_hook: &'a dyn CommitHook,
    handle: LeaseHandle<'a>,
}

struct SmtpTransaction<'a> {
    context: SubmissionContext<'a>,
    message: &'a Message,
    /// The recipients that have not been refused.
    recipients: Vec<RecipientId>,
    refused: Vec<(RecipientId, Refusal)>,
}

/// Leases a connection and runs `submission` on it. A submission with no parts is a probe, which
/// only connects and authenticates.
pub async fn run_submission(
    transport: &SmtpTransport,
    submission: &Submission,
    settings: &EncodingSettings,
    content: Option<ContentReader>,
    commit_hook: &dyn CommitHook,
) -> SubmissionOutcome {
    let part = submission.parts.first().zip(content);
    let envelope = part
        .as_ref()
        .map(|(part, _)| build_envelope(part, settings));
    let max_connections = submission.max_connections;
    let mut lease = transport
        .pool
        .acquire_lease(max_connections, envelope.clone())
        .await;
    let context = SubmissionContext {
        transport,
        submission,
        settings,
        commit_hook,
        handle: lease.handle,
    };
    let was_reused = part.is_some() && lease.connection.is_some();
    let mut outcome = match part.zip(envelope) {
        Some(((part, content), envelope)) => {
            let mut transaction = SmtpTransaction {
                context,
                message: &part.message,
                recipients: part.recipients.clone(),
                refused: Vec::new(),
            };
            let (Ok(result) | Err(result)) = transaction
                .send_message(&mut lease, envelope, content)
                .await;
            SubmissionOutcome {
                refused_recipients: transaction.refused,
                ..result.into()
            }
        }
        None => context.run_probe(&mut lease).await.into(),
    };
    if let SubmissionResult::Refused(refusal) = &outcome.result
        && let RefusalClass::Reconnect | RefusalClass::Connections | RefusalClass::Account =
            refusal.class
    {
        lease.connection = None;
    }
    outcome.connection_stats = ConnectionStats {
        was_reused,
        other_connection_count: lease.handle.count_other_connections(),
    };
    outcome
}

fn build_envelope(part: &SubmissionPart, settings: &EncodingSettings) -> Arc<SmtpEnvelope> {
    let message = &part.message;
    let sender = outgoing::resolve_envelope_sender(message, &settings.addressing);
    let addresses = || message.iter_addresses(&part.recipients);
    let is_ascii = sender.is_ascii() && addresses().all(str::is_ascii);
    Arc::new(SmtpEnvelope {
        sender,
        recipients: addresses().map(String::from).collect(),
        size: Some(message.size),
        is_8bit: message.header_summary.is_8bit,
        is_utf8: message.header_summary.has_utf8_header || !is_ascii,
    })
}

impl SubmissionContext<'_> {
    async fn run_probe(self, lease: &mut ConnectionLease<'_>) -> SubmissionResult {
        if let Some(previous_connection) = lease.connection.take() {
            self.handle.set_connected(false);
            previous_connection.send_quit().await;
        }
        match self.get_or_open_connection(lease).await {
            Ok(_) => SubmissionResult::Accepted(Vec::new()),
            Err(result) => result,
        }
    }

    /// Returns the connection of `lease`, and opens one if it has none.
    async fn get_or_open_connection<'c>(
        self,
        lease: &'c mut ConnectionLease<'_>,
    ) -> Result<&'c mut SmtpConnection, SubmissionResult> {
        if let Some(existing_connection) = lease.connection.take() {
            return Ok(lease.connection.insert(existing_connection));
        }
        let activity = ActivityTracker::default();
        // Boxed because the TLS handshake makes this future large, and few submissions need it.
        let connecting = Box::pin(
            self.transport
                .connector
                .open_tracked_connection(activity.clone()),
        );
        let new_connection = self.monitor_stalls(&activity, connecting).await;
        let new_connection = new_connection
            .map_err(|error| SubmissionResult::Refused(self.classify_connect_error(error)))?;
        self.handle.set_connected(true);
        Ok(lease.connection.insert(new_connection))
    }

    /// Awaits `future`, and reports stalls to the commit hook and the pool. Use for all provider
    /// I/O and for nothing else.
    async fn monitor_stalls<T>(
        self,
        activity: &ActivityTracker,
        future: impl Future<Output = T>,
    ) -> T {
        let on_stall = || {
            self.commit_hook.report_stall();
            self.handle.mark_stalled();
        };
        activity.monitor_stalls(future, on_stall).await
    }

    fn parse_refusal<'r>(
        self,
        stage: SmtpStage,
        reply: &SmtpReply,
        recipients: impl IntoIterator<Item = &'r str>,
    ) -> Refusal {
        let rules = &self.transport.connector.upstream.rules;
        parse_refusal(stage, &reply.text, recipients, rules, Timestamp::now())
    }

    fn classify_connect_error(self, error: ConnectError) -> Refusal {
        let stage = match error.step {
            ConnectStep::Authentication => SmtpStage::Auth,
            _ => SmtpStage::Connect,
        };
        let text = error.to_string();
        match error
            .reply
            .map(|reply| self.parse_refusal(stage, &reply, []))
        {
            Some(refusal) if refusal.class == RefusalClass::Account => Refusal { text, ..refusal },
            Some(refusal) => refusal,
            None if error.needs_operator => build_refusal(stage, RefusalClass::Account, text),
            None => build_refusal(stage, RefusalClass::Temporary, text),
        }
    }
}

impl SmtpTransaction<'_> {
    /// Runs the transaction. Returns `Err` if it ends before the final dot.
    async fn send_message(
        &mut self,
        lease: &mut ConnectionLease<'_>,
        mut envelope: Arc<SmtpEnvelope>,
        content: ContentReader,
    ) -> Result<SubmissionResult, SubmissionResult> {
        let SubmissionContext {
            submission,
            settings,
            ..
        } = self.context;
        let outgoing =
            OutgoingMessage::from_stored(self.message, &self.recipients, content, settings);
        let mut outgoing = outgoing.map_err(|error| classify_read_error(self.message.id, error))?;
        let connection = self.context.get_or_open_connection(lease).await?;
        let extensions = connection.get_extensions();
        if !envelope.is_supported_by(extensions) {
            let envelope = Arc::make_mut(&mut envelope);
            outgoing = self.convert_message(envelope, outgoing, extensions).await?;
        }
        self.send_envelope(connection, &envelope).await?;
        let upstream_settings = settings.get_upstream_settings(&submission.upstream);
        if let Some(header_name) = &upstream_settings.idempotency_header {
            outgoing.add_idempotency_key(header_name, self.message, &self.recipients);
        }
        let commit_request = CommitRequest {
            excluded_recipients: self.refused.iter().map(|&(id, _)| id).collect(),
            bytes: outgoing.get_remaining_size(),
        };
        let activity = connection.get_activity_tracker();
        let upload = self.upload_content(connection, outgoing);
        self.context.monitor_stalls(&activity, upload).await?;
        self.context
            .commit_hook
            .commit_submission(commit_request)
            .await;
        Ok(self
            .context
            .monitor_stalls(&activity, self.send_final_dot(connection))
            .await)
    }

    /// Converts `envelope` and `outgoing` for an upstream whose `extensions` lack 8BITMIME or
    /// SMTPUTF8.
    async fn convert_message(
        &mut self,
        envelope: &mut SmtpEnvelope,
        outgoing: OutgoingMessage,
        extensions: SmtpExtensions,
    ) -> Result<OutgoingMessage, SubmissionResult> {
        let to_unsupported_result =
            |error| SubmissionResult::Unsupported(build_conversion_refusal(error).text);
        // Recorded only if the message is sent, because another upstream may support these addresses.
        let mut refused = Vec::new();
        if !extensions.has_smtputf8 {
            let sender =
                convert_address_to_ascii(&envelope.sender).map_err(to_unsupported_result)?;
            envelope.sender = sender.into_owned();
            envelope.recipients.clear();
            for id in std::mem::take(&mut self.recipients) {
                match convert_address_to_ascii(&self.message[id].address) {
                    Ok(address) => {
                        envelope.recipients.push(address.into_owned());
                        self.recipients.push(id);
                    }
                    Err(error) => refused.push((id, build_conversion_refusal(error))),
                }
            }
            if self.recipients.is_empty()
                && let Some((_, refusal)) = refused.pop()
            {
                return Err(SubmissionResult::Unsupported(refusal.text));
            }
        }
        let directory = &self.context.transport.spool_directory;
        let converted = outgoing.convert_encoding(extensions, directory).await;
        let converted = converted.map_err(|error| classify_read_error(self.message.id, error))?;
        let converted = converted.map_err(to_unsupported_result)?;
        self.refused.append(&mut refused);
        envelope.size = Some(converted.get_remaining_size());
        Ok(converted)
    }

    /// Sends `envelope` and handles the replies. Returns `Ok` if the server replies 354 to DATA.
    async fn send_envelope(
        &mut self,
        connection: &mut SmtpConnection,
        envelope: &SmtpEnvelope,
    ) -> Result<(), SubmissionResult> {
        let to_disconnect_result = |text| {
            SubmissionResult::Refused(build_refusal(
                SmtpStage::Mail,
                RefusalClass::Reconnect,
                text,
            ))
        };
        let activity = connection.get_activity_tracker();
        let envelope_replies = self
            .context
            .monitor_stalls(&activity, connection.send_envelope(envelope));
        match envelope_replies.await {
            Err(ConnectionLost { error, .. }) => Err(to_disconnect_result(format!(
                "the connection failed: {error}"
            ))),
            Ok(EnvelopeReplies::SenderRefused(reply)) => {
                Err(self.build_refused_result(SmtpStage::Mail, &reply))
            }
            Ok(EnvelopeReplies::SenderAccepted {
                rcpt_replies,
                data_reply,
            }) => {
                let is_data_accepted = data_reply.as_ref().is_some_and(|reply| reply.code == 354);
                self.handle_rcpt_replies(&rcpt_replies, is_data_accepted)?;
                match data_reply {
                    _ if self.recipients.is_empty() => Err(SubmissionResult::Withdrawn),
                    _ if is_data_accepted => Ok(()),
                    Some(reply) => Err(self.build_refused_result(SmtpStage::Data, &reply)),
                    None => Err(to_disconnect_result(
                        "the provider closed the connection before DATA".into(),
                    )),
                }
            }
        }
    }

    /// Moves each refused recipient from `recipients` to `refused`. Returns `Err` if a refusal
    /// applies to the entire transaction.
    fn handle_rcpt_replies(
        &mut self,
        replies: &[SmtpReply],
        is_data_accepted: bool,
    ) -> Result<(), SubmissionResult> {
        let is_any_accepted = replies.iter().any(SmtpReply::is_positive);
        let mut transaction_refusals = Vec::new();
        let mut replies = replies.iter();
        for id in std::mem::take(&mut self.recipients) {
            let Some(reply) = replies.next().filter(|reply| !reply.is_positive()) else {
                self.recipients.push(id);
                continue;
            };
            let address = self.message[id].address.as_str();
            let mut refusal = self
                .context
                .parse_refusal(SmtpStage::Rcpt, reply, [address]);
            if refusal.class == RefusalClass::Split && !is_any_accepted {
                refusal.class = RefusalClass::Temporary;
            }
            // If DATA was not accepted, no recipient can be delivered, so an upstream-level refusal
            // becomes the result of the transaction.
            if self.context.submission.abort_policy.should_abort(&refusal)
                || refusal.class.is_upstream_wide() && !is_data_accepted
            {
                transaction_refusals.push(refusal);
            } else {
                self.refused.push((id, refusal));
            }
        }
        match transaction_refusals
            .into_iter()
            .max_by_key(Refusal::compute_severity)
        {
            Some(refusal) => Err(SubmissionResult::Refused(refusal)),
            None => Ok(()),
        }
    }

    async fn upload_content(
        &self,
        connection: &mut SmtpConnection,
        mut outgoing: OutgoingMessage,
    ) -> Result<(), SubmissionResult> {
        let to_read_error_result = |error| classify_read_error(self.message.id, error);
        while let chunk @ [_, ..] = outgoing
            .read_chunk()
            .map_err(to_read_error_result)?
            .as_slice()
        {
            connection.write_content(chunk).await.map_err(
                |connection_lost| match connection_lost.reply {
                    Some(reply) => self.build_refused_result(SmtpStage::End, &reply),
                    None => SubmissionResult::Indeterminate(format!(
                        "the connection failed while sending the message content: {}",
                        connection_lost.error
                    )),
                },
            )?;
        }
        Ok(())
    }

    async fn send_final_dot(&self, connection: &mut SmtpConnection) -> SubmissionResult {
        let handle = self.context.handle;
        let mut next_envelope = None;
        if connection.can_pipeline() {
            // The scheduler dispatches the next submission together with this commit, and its task
            // may not have run yet.
            if handle.should_yield_for_waiter() {
                tokio::task::yield_now().await;
            }
            next_envelope = handle.take_pipelined_envelope(connection.get_extensions());
        }
        let mut reply = pin!(connection.send_final_dot(next_envelope.as_deref()));
        let reply = match timeout(MAX_PIPELINE_WAIT, &mut reply).await {
            Ok(reply) => reply,
            Err(_elapsed) => {
                handle.cancel_pipelining();
                reply.await
            }
        };
        match reply {
            Ok(reply) if reply.is_positive() => SubmissionResult::Accepted(vec![reply.text]),
            Ok(reply) => self.build_refused_result(SmtpStage::End, &reply),
            Err(error) => {
                SubmissionResult::Indeterminate(format!("no reply to the message: {error}"))
            }
        }
    }

    fn build_refused_result(&self, stage: SmtpStage, reply: &SmtpReply) -> SubmissionResult {
        let addresses = iter_unambiguous_addresses(self.message, &self.recipients);
        let mut refusal = self.context.parse_refusal(stage, reply, addresses);
        // The only specific rejection at MAIL is that of the declared size (RFC 1870 §6.1).
        if stage == SmtpStage::Mail && refusal.class == RefusalClass::Reject && refusal.is_specific
        {
            return SubmissionResult::Unsupported(refusal.text);
        }
        if refusal.class == RefusalClass::Split && self.recipients.len() == 1 {
            refusal.class = RefusalClass::Temporary;
        }
        SubmissionResult::Refused(refusal)
    }
}

/// Builds the refusal for a message or address that cannot be converted to a form that the upstream
/// supports.
fn build_conversion_refusal(error: MessageError) -> Refusal {
    let text = format!("{} {error}", error.get_smtp_status().1);
    build_specific_refusal(SmtpStage::Rcpt, RefusalClass::Reject, text)
}
