//! Chooses the faults of a chaos run, and injects them into a provider's responses.

use std::time::Duration;

use fastrand::Rng;
use scheduler::rate_limit::Channel;
use scheduler::*;

use crate::faults::*;
use crate::simulator::*;

pub struct Fault {
    stage: SmtpStage,
    scope: FaultScope,
    kind: FaultKind,
    probability: f64,
}

enum FaultKind {
    Response(SimulatedResponse),
    /// A new random refusal for each request.
    VaryingRefusal,
    Unsupported,
    Unbatchable,
    /// The provider reports a conflict for a first attempt or a completed key, and loses the reply
    /// to other requests.
    KeyConflict,
}

/// Injects faults into one provider, and tracks the retry delays that it has sent.
#[derive(Default)]
pub struct FaultInjector {
    pub fault: Option<Fault>,
    /// For each channel: the time by which the relay has received the latest retry delay, and the
    /// time at which that delay ends.
    pub retry_delays: [(MonotonicTime, MonotonicTime); 2],
}

impl FaultInjector {
    pub fn choose_response(
        &mut self,
        request: &SimulatedRequest,
        rng: &mut Rng,
    ) -> SimulatedResponse {
        let (known_at, until) =
            &mut self.retry_delays[usize::from(request.submission.channel == Channel::Batch)];
        assert!(
            request.stage != SmtpStage::End || request.now <= *known_at || request.now >= *until,
            "a submission was committed before the retry delay ended"
        );
        let response = self
            .fault
            .as_ref()
            .filter(|fault| {
                fault.stage == request.stage
                    && fault.scope.contains_request(request)
                    && rng.f64() < fault.probability
            })
            .map(|fault| fault.build_response(request, rng))
            .filter(|response| !request.is_key_completed || !is_content_refusal(response))
            .unwrap_or(SimulatedResponse::Accept);
        if let SimulatedResponse::Refuse(Refusal {
            retry_after: Some(delay),
            stage: SmtpStage::End,
            class: RefusalClass::Throttle,
            ..
        }) = response
            && request.now >= *until
        {
            *known_at = request.now + Duration::from_millis(10);
            *until = request.now + delay;
        }
        response
    }
}

/// Returns whether `response` results from processing the request's content, which a provider does
/// not do again for a completed key.
fn is_content_refusal(response: &SimulatedResponse) -> bool {
    matches!(
        response,
        SimulatedResponse::AcceptWithServerError
            | SimulatedResponse::Refuse(Refusal {
                class: RefusalClass::Reject | RefusalClass::Split,
                ..
            })
            | SimulatedResponse::Finish(
                SubmissionResult::ServerError(_) | SubmissionResult::Unbatchable(_)
            )
    )
}

impl Fault {
    fn build_response(&self, request: &SimulatedRequest, rng: &mut Rng) -> SimulatedResponse {
        let submission = request.submission;
        let is_batch = submission.batch_key.is_some();
        let is_replay = submission.first_sent_at.is_some();
        match &self.kind {
            FaultKind::Response(response) => response.clone(),
            FaultKind::VaryingRefusal => choose_refusal(rng, self.stage),
            FaultKind::Unsupported if !is_batch => {
                SimulatedResponse::Finish(SubmissionResult::Unsupported("5.6.0 signed mail".into()))
            }
            // A replay is encoded with the settings of its first attempt, so its encoding cannot fail.
            FaultKind::Unbatchable if is_batch && (!is_replay || self.stage == SmtpStage::End) => {
                let mut messages = submission.parts.iter().map(|part| &part.message);
                let ids = messages
                    .find(|message| self.scope.contains_message(message))
                    .map(|message| message.id);
                SimulatedResponse::Finish(SubmissionResult::Unbatchable(ids.into_iter().collect()))
            }
            FaultKind::KeyConflict if request.is_key_completed || !is_replay && rng.bool() => {
                SimulatedResponse::Finish(SubmissionResult::KeyConflict("409 key reused".into()))
            }
            FaultKind::KeyConflict => SimulatedResponse::DropReply,
            FaultKind::Unsupported | FaultKind::Unbatchable => SimulatedResponse::Accept,
        }
    }
}

fn choose_refusal(rng: &mut Rng, stage: SmtpStage) -> SimulatedResponse {
    let class = choose_item(rng, &RefusalClass::ALL);
    SimulatedResponse::Refuse(build_random_refusal(rng, stage, class, 60))
}

/// Returns a fault, or `None` to end the current one. If `is_transient`, the fault must fail no mail.
pub fn choose_random_fault(rng: &mut Rng, is_transient: bool) -> Option<Fault> {
    use FaultKind::Response;
    use SmtpStage::{Data, End, Rcpt};

    let stage = if rng.u8(..4) == 0 {
        End
    } else {
        choose_item(rng, &ALL_STAGES)
    };
    let (stage, kind) = match rng.u8(..if is_transient { 14 } else { 24 }) {
        0 | 1 => return None,
        2 => (stage, Response(SimulatedResponse::Stall)),
        3 | 4 => (End, Response(SimulatedResponse::DropReply)),
        5 => (stage, Response(SimulatedResponse::Disconnect)),
        6 => (End, Response(throttle_request(from_secs(rng.u64(1..20))))),
        7 | 8 => {
            let class = choose_item(
                rng,
                &[
                    RefusalClass::Throttle,
                    RefusalClass::Account,
                    RefusalClass::Temporary,
                ],
            );
            let stage = if stage == Rcpt { Data } else { stage };
            (
                stage,
                Response(SimulatedResponse::Refuse(build_random_refusal(
                    rng, stage, class, 60,
                ))),
            )
        }
        9 => (
            End,
            Response(fail_request(rng.bool().then(|| from_secs(rng.u64(1..20))))),
        ),
        10 => (End, Response(SimulatedResponse::AcceptWithServerError)),
        11 => (End, FaultKind::KeyConflict),
        12 | 13 => (choose_item(rng, &[Data, End]), FaultKind::Unbatchable),
        14 => (Data, FaultKind::Unsupported),
        15 | 16 => (stage, FaultKind::VaryingRefusal),
        17 | 18 => (stage, Response(refuse_request(stage, RefusalClass::Reject))),
        _ => (stage, Response(choose_refusal(rng, stage))),
    };
    let scope = match rng.u8(..6) {
        0 => FaultScope::Recipient(format!("user{}@", rng.u8(..12))),
        1 => FaultScope::MessageIndex(rng.u32(..4)),
        2 => FaultScope::Sender(choose_item(rng, &["@example.com", "@news.example.com"])),
        _ => FaultScope::Everything,
    };
    Some(Fault {
        stage,
        scope,
        kind,
        probability: choose_item(rng, &[0.3, 1.0]),
    })
}
