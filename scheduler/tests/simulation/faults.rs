//! Random provider faults for the seeded tests.

use fastrand::Rng;
use scheduler::*;

use crate::simulator::*;

pub const ALL_STAGES: [SmtpStage; 6] = [
    SmtpStage::Connect,
    SmtpStage::Auth,
    SmtpStage::Mail,
    SmtpStage::Rcpt,
    SmtpStage::Data,
    SmtpStage::End,
];

/// The mail that a fault affects.
#[derive(Clone, Debug)]
pub enum FaultScope {
    /// The recipients whose address starts with this.
    Recipient(String),
    /// The messages with this index in their flow.
    MessageIndex(u32),
    /// The messages whose `From` address ends with this.
    Sender(&'static str),
    Everything,
}

impl FaultScope {
    pub fn contains_message(&self, message: &Message) -> bool {
        match self {
            FaultScope::Recipient(prefix) => message
                .recipients
                .iter()
                .any(|recipient| recipient.address.starts_with(prefix)),
            FaultScope::MessageIndex(index) => message.id.index == *index,
            FaultScope::Sender(suffix) => message.header_summary.from.ends_with(suffix),
            FaultScope::Everything => true,
        }
    }

    pub fn contains_request(&self, request: &SimulatedRequest) -> bool {
        match (self, request.recipient) {
            (FaultScope::Everything, _) => true,
            (FaultScope::Recipient(prefix), Some(address)) => address.starts_with(prefix),
            _ => request.has_message(|message| self.contains_message(message)),
        }
    }
}

pub fn choose_item<T: Clone>(rng: &mut Rng, items: &[T]) -> T {
    items[rng.usize(..items.len())].clone()
}

/// Returns a refusal of `class` at `stage`, with random text and specificity. One in three states a
/// delay, of less than `max_delay_secs`.
pub fn build_random_refusal(
    rng: &mut Rng,
    stage: SmtpStage,
    class: RefusalClass,
    max_delay_secs: u64,
) -> Refusal {
    let words = [
        "blocked",
        "Konto",
        "gesperrt",
        "subscription",
        "24",
        "hours",
        "<app@example.com>",
        "送信",
        "5.7.1",
        "",
    ];
    let text: Vec<_> = (0..rng.usize(..6))
        .map(|_| choose_item(rng, &words))
        .collect();
    Refusal {
        stage,
        class,
        retry_after: (rng.u8(..3) == 0).then(|| from_secs(rng.u64(1..max_delay_secs))),
        is_specific: rng.bool(),
        text: text.join(" "),
    }
}
