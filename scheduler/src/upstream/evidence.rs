//! The refusals that a sender or an upstream has received since its last acceptance, and whether
//! they show that the whole scope is refused.

use std::time::Duration;

use crate::dispatch::{Refusal, RefusalClass};
use crate::time::MonotonicTime;

/// Unspecific deferrals that last this long indicate an outage, even of a single message.
/// Recipient-specific deferrals are forgotten after this time.
pub const OUTAGE_DURATION: Duration = Duration::from_secs(30);
const MAX_OBSERVATIONS: usize = 32;

/// Groups the refusals that count as the same.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EvidenceKind {
    /// A permanent refusal, with the fingerprint of its text.
    Rejection(u64),
    /// Any temporary refusal or lost connection, since the replies in an outage vary.
    Deferral,
    /// A temporary refusal that names its recipient.
    RecipientDeferral,
}

impl EvidenceKind {
    /// Returns `None` for a refusal that never widens.
    pub fn from_refusal(refusal: &Refusal) -> Option<EvidenceKind> {
        match (refusal.class, refusal.is_specific) {
            (RefusalClass::Reject, false) => Some(EvidenceKind::Rejection(
                Refusal::compute_fingerprint(&refusal.text),
            )),
            (RefusalClass::Defer, true) => Some(EvidenceKind::RecipientDeferral),
            (RefusalClass::Defer | RefusalClass::Temporary, _) => Some(EvidenceKind::Deferral),
            _ => None,
        }
    }

    /// Returns how many distinct members of a scope must be refused to widen the refusal to it.
    fn get_threshold(self) -> usize {
        match self {
            EvidenceKind::Deferral => 3,
            EvidenceKind::Rejection(_) => 5,
            EvidenceKind::RecipientDeferral => 10,
        }
    }
}

/// One refusal of one member of a scope.
#[derive(Clone, Copy)]
pub struct Observation {
    pub kind: EvidenceKind,
    /// Hash of the refused recipient's address for `RecipientDeferral`, else of the message id.
    pub member: u64,
    /// When the refused submission started.
    pub started_at: MonotonicTime,
}

#[derive(Default)]
pub struct RefusalEvidence {
    /// Oldest first, with at most one for each kind and member.
    observations: Vec<Observation>,
}

impl RefusalEvidence {
    /// Adds `observation`, and returns whether its kind has reached its threshold.
    pub fn record_observation(&mut self, observation: Observation) -> bool {
        self.observations.retain(|earlier| {
            earlier.kind != EvidenceKind::RecipientDeferral
                || observation.started_at <= earlier.started_at + OUTAGE_DURATION
        });
        if !self
            .iter_kind(observation.kind)
            .any(|earlier| earlier.member == observation.member)
        {
            if self.observations.len() == MAX_OBSERVATIONS {
                self.observations.remove(0);
            }
            self.observations.push(observation);
        }
        self.iter_kind(observation.kind).count() >= observation.kind.get_threshold()
    }

    /// Returns when the first submission that was refused with `kind` started.
    pub fn find_start_time(&self, kind: EvidenceKind) -> Option<MonotonicTime> {
        self.iter_kind(kind)
            .map(|observation| observation.started_at)
            .min()
    }

    pub fn clear(&mut self) {
        self.observations.clear();
    }

    fn iter_kind(&self, kind: EvidenceKind) -> impl Iterator<Item = &Observation> {
        self.observations
            .iter()
            .filter(move |observation| observation.kind == kind)
    }
}
