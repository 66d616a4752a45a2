//! A simulated provider that responds according to a script, and deduplicates by idempotency key.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use scheduler::rate_limit::ReportedQuota;
use scheduler::*;

/// The input of a script. The script is called at each stage of a submission: `Rcpt` once for each
/// recipient. A batch has no `Mail` or `Rcpt` stage, and a probe ends after `Auth`.
pub struct SimulatedRequest<'a> {
    pub now: MonotonicTime,
    pub stage: SmtpStage,
    pub submission: &'a Submission,
    pub recipient: Option<&'a str>,
    /// At the final dot, whether the provider has already accepted this idempotency key.
    pub is_key_completed: bool,
    /// The script appends here any quota status that the response reports.
    pub reported_quotas: &'a mut Vec<ReportedQuota>,
}

#[derive(Clone, Debug)]
pub enum SimulatedResponse {
    Accept,
    Refuse(Refusal),
    /// Accepts nothing, and ends the submission with this result.
    Finish(SubmissionResult),
    Disconnect,
    Stall,
    /// At the final dot, accepts the message but never replies. At other stages, the same as
    /// `Accept`.
    DropReply,
    /// Like `DropReply`, but replies with a server error.
    AcceptWithServerError,
}

/// Returns a script that gives `response` at `stage`, and accepts at the other stages.
pub fn respond_at_stage(
    stage: SmtpStage,
    response: SimulatedResponse,
) -> impl FnMut(SimulatedRequest) -> SimulatedResponse {
    respond_if(stage, response, |_| true)
}

/// Like `respond_at_stage`, only for the requests that match `predicate`.
pub fn respond_if(
    stage: SmtpStage,
    response: SimulatedResponse,
    predicate: impl Fn(&SimulatedRequest) -> bool,
) -> impl FnMut(SimulatedRequest) -> SimulatedResponse {
    move |request| {
        if request.stage == stage && predicate(&request) {
            response.clone()
        } else {
            SimulatedResponse::Accept
        }
    }
}

impl SimulatedRequest<'_> {
    /// Returns whether any message of the submission matches `predicate`.
    pub fn has_message(&self, predicate: impl Fn(&Message) -> bool) -> bool {
        self.submission
            .parts
            .iter()
            .any(|part| predicate(&part.message))
    }
}

pub fn build_refusal(stage: SmtpStage, class: RefusalClass, delay: Option<Duration>) -> Refusal {
    Refusal {
        stage,
        class,
        retry_after: delay,
        is_specific: false,
        text: format!("no: {}", class.as_str()),
    }
}

pub fn refuse_request(stage: SmtpStage, class: RefusalClass) -> SimulatedResponse {
    SimulatedResponse::Refuse(build_refusal(stage, class, None))
}

/// Returns an HTTP API's 5xx response, with `delay` as its Retry-After.
pub fn fail_request(delay: Option<Duration>) -> SimulatedResponse {
    SimulatedResponse::Finish(SubmissionResult::ServerError(build_refusal(
        SmtpStage::End,
        RefusalClass::Temporary,
        delay,
    )))
}

pub fn throttle_request(delay: Duration) -> SimulatedResponse {
    SimulatedResponse::Refuse(build_refusal(
        SmtpStage::End,
        RefusalClass::Throttle,
        Some(delay),
    ))
}

/// One message that the provider delivered to `recipients`.
#[derive(Clone)]
pub struct SimulatedDelivery {
    pub delivered_at: MonotonicTime,
    pub message: std::sync::Arc<Message>,
    pub recipients: Vec<String>,
    pub upstream: UpstreamId,
    pub batch_key: Option<BatchKey>,
    /// Whether the submission had an idempotency key.
    pub has_key: bool,
}

impl SimulatedDelivery {
    pub fn compute_latency(&self) -> Duration {
        self.delivered_at - self.message.received_at
    }
}

type SubmissionMembers = Vec<(MessageId, Vec<RecipientId>)>;

pub struct SimulatedProvider {
    pub script: Box<dyn FnMut(SimulatedRequest) -> SimulatedResponse>,
    /// The latency of each of a submission's two round trips.
    pub round_trip_time: Duration,
    /// The time of each connection attempt.
    pub attempt_times: Vec<MonotonicTime>,
    idempotency_keys: HashSet<(u64, SubmissionMembers)>,
    batches: HashMap<BatchKey, SubmissionMembers>,
    completed_batches: HashSet<BatchKey>,
}

impl Default for SimulatedProvider {
    fn default() -> SimulatedProvider {
        SimulatedProvider {
            script: Box::new(|_| SimulatedResponse::Accept),
            round_trip_time: Duration::from_millis(10),
            attempt_times: Vec::new(),
            idempotency_keys: HashSet::new(),
            batches: HashMap::new(),
            completed_batches: HashSet::new(),
        }
    }
}

impl SimulatedProvider {
    /// Returns whether the idempotency key of `submission` without `excluded_recipients` has been
    /// accepted. Panics if a batch key was sent before with different members.
    pub fn check_key(
        &mut self,
        submission: &Submission,
        excluded_recipients: &[RecipientId],
    ) -> bool {
        let members = list_members(submission, excluded_recipients);
        let Some(key) = submission.batch_key else {
            return self
                .idempotency_keys
                .contains(&(submission.parts[0].message.nonce, members));
        };
        let first_members = self.batches.entry(key).or_insert_with(|| members.clone());
        assert_eq!(
            *first_members, members,
            "a batch key was reused with different members"
        );
        self.completed_batches.contains(&key)
    }

    /// Accepts `submission`, whose key is not completed, and returns its deliveries, without
    /// `excluded_recipients`. A non-batch submission has a key only if `is_idempotent`.
    pub fn accept_submission(
        &mut self,
        submission: &Submission,
        excluded_recipients: &[RecipientId],
        is_idempotent: bool,
        delivered_at: MonotonicTime,
    ) -> Vec<SimulatedDelivery> {
        let members = list_members(submission, excluded_recipients);
        if let Some(key) = submission.batch_key {
            self.completed_batches.insert(key);
        } else if is_idempotent {
            self.idempotency_keys
                .insert((submission.parts[0].message.nonce, members.clone()));
        }
        let parts = submission.parts.iter().zip(members);
        parts
            .map(|(part, (_, recipients))| SimulatedDelivery {
                delivered_at,
                message: part.message.clone(),
                recipients: part
                    .message
                    .iter_addresses(&recipients)
                    .map(String::from)
                    .collect(),
                upstream: submission.upstream.clone(),
                batch_key: submission.batch_key,
                has_key: is_idempotent || submission.batch_key.is_some(),
            })
            .collect()
    }
}

fn list_members(submission: &Submission, excluded_recipients: &[RecipientId]) -> SubmissionMembers {
    let build_member = |part: &SubmissionPart| {
        let recipients = part.recipients.iter().copied();
        (
            part.message.id,
            recipients
                .filter(|id| !excluded_recipients.contains(id))
                .collect(),
        )
    };
    submission.parts.iter().map(build_member).collect()
}
