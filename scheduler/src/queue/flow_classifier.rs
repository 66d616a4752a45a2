//! Classifies incoming messages into flows, which determines their ids.
//!
//! Most applications send digests, error reports and password resets from one address, with no
//! priority headers. However, a digest repeats its subject or arrives in a burst, and error reports
//! repeat their recipient. A message therefore joins a queued flow that it matches, and otherwise
//! starts a new flow.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use super::burst_detector::BurstDetector;
use crate::ids::{FlowId, MessageId, SenderId};
use crate::message::{Lane, Message};
use crate::rate_limit::Limit;
use crate::time::MonotonicTime;

/// Minimum bulk threshold: a flow of at most this many messages is treated as transactional.
pub(crate) const MIN_BULK_THRESHOLD: u32 = 5;
/// Bounds memory. With this many flows queued, new messages share one overflow flow per group.
const MAX_FLOWS: usize = 20_000;
const MAX_SENDERS: usize = 4096;
const MAX_SIGNATURES_PER_SENDER: usize = 32;
/// Minimum and maximum idle gap: the pause in arrivals that ends a burst, or a flow with no queued
/// messages.
const IDLE_GAP_BOUNDS: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(30));

/// Returns the message count above which a flow is a backlog: 1% of the smallest long quota in
/// `limits`, clamped to `MIN_BULK_THRESHOLD..=100`. Scaling it lets a busy site's password resets
/// keep reserve access when several accumulate.
pub(crate) fn compute_bulk_threshold<'a>(limits: impl IntoIterator<Item = &'a Limit>) -> u32 {
    let long_limits = limits
        .into_iter()
        .filter(|limit| limit.is_long() && limit.is_count_limit());
    long_limits
        .map(|limit| limit.quota / 100)
        .min()
        .unwrap_or(0)
        .clamp(MIN_BULK_THRESHOLD.into(), 100) as u32
}

/// Returns `window / quota` for the tightest short limit on messages or recipients in `limits`, or
/// zero if there is none.
pub fn compute_slot_interval<'a>(limits: impl IntoIterator<Item = &'a Limit>) -> Duration {
    let short_limits = limits
        .into_iter()
        .filter(|limit| !limit.is_long() && limit.is_count_limit());
    short_limits
        .map(|limit| limit.window.div_f64(limit.quota as f64))
        .max()
        .unwrap_or_default()
}

/// The unit of fair queuing: a hash of the `[[sender]]`, else the login, else the `From` domain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct FairnessKey(u64);

impl FairnessKey {
    pub fn from_message(message: &Message, sender: Option<&SenderId>) -> FairnessKey {
        let from_address = &message.header_summary.from;
        FairnessKey(match (sender, &message.login) {
            (Some(sender), _) => compute_hash(("sender", sender)),
            (None, Some(login)) => compute_hash(("login", login)),
            (None, None) => compute_hash(from_address.rsplit('@').next().map(str::to_lowercase)),
        })
    }
}

/// The queue state that [`FlowClassifier::assign_message_id`] needs.
pub struct FlowContext<'a> {
    pub sender: Option<&'a SenderId>,
    /// Identifies the client connection that the message arrived on, if any.
    pub connection_id: Option<u64>,
    /// Messages that arrive at shorter intervals cannot all be urgent. See
    /// [`compute_slot_interval`].
    pub slot_interval: Duration,
    pub queued_flow_count: usize,
    /// Returns whether a flow still has queued messages.
    pub has_queued_messages: &'a dyn Fn(FlowId) -> bool,
}

/// Assigns each incoming message to a flow.
pub struct FlowClassifier {
    senders: HashMap<FlowGroupKey<FairnessKey>, SenderHistory>,
    overflow: HashMap<FlowGroupKey<Option<SenderId>>, FlowTail>,
    last_flow: FlowId,
}

/// Only messages with the same key can share a flow.
#[derive(Clone, PartialEq, Eq, Hash)]
struct FlowGroupKey<Owner> {
    owner: Owner,
    lane: Lane,
    is_scheduled: bool,
}

/// The id and arrival time of a flow's latest message.
#[derive(Clone, Copy, Default)]
struct FlowTail {
    id: Option<MessageId>,
    arrived_at: MonotonicTime,
}

/// The recent flows of one sender.
#[derive(Default)]
struct SenderHistory {
    signatures: Vec<FlowSignature>,
    /// The flow for messages that match no signature, used during a burst or when many unrepeated
    /// signatures are open.
    unclassified: FlowTail,
    burst: BurstDetector,
    last_seen_at: MonotonicTime,
}

/// The hashes by which a message is matched to a flow.
struct FlowSignature {
    from_hash: u64,
    subject_hash: u64,
    /// Set only while all messages of the flow have the same first recipient.
    recipient_hash: Option<u64>,
    has_repeated: bool,
    tail: FlowTail,
}

impl FlowClassifier {
    /// Creates a classifier whose flow ids are all greater than `last_flow`.
    pub fn from_last_flow(last_flow: FlowId) -> FlowClassifier {
        FlowClassifier {
            senders: HashMap::new(),
            overflow: HashMap::new(),
            last_flow,
        }
    }

    /// Returns the id for `message`: the next index of a matching flow, or the first of a new flow.
    pub fn assign_message_id(
        &mut self,
        message: &Message,
        flow_context: &FlowContext,
        now: MonotonicTime,
    ) -> MessageId {
        self.evict_idle_senders();
        let idle_gap = flow_context
            .slot_interval
            .clamp(IDLE_GAP_BOUNDS.0, IDLE_GAP_BOUNDS.1);
        let is_open = |tail: &FlowTail| {
            let is_below_max_index = |id: &MessageId| id.index < MessageId::MAX_INDEX;
            tail.id.filter(is_below_max_index).is_some_and(|id| {
                now - tail.arrived_at < idle_gap || (flow_context.has_queued_messages)(id.flow)
            })
        };
        let lane = message.lane;
        let is_scheduled = message.delivery_state.scheduled_for.is_some();
        let owner = FairnessKey::from_message(message, flow_context.sender);
        let history = self
            .senders
            .entry(FlowGroupKey {
                owner,
                lane,
                is_scheduled,
            })
            .or_default();
        let mut tail =
            history.select_flow_tail(message, flow_context.connection_id, &is_open, idle_gap, now);
        let mut is_joining_flow = is_open(tail);
        if !is_joining_flow && flow_context.queued_flow_count >= MAX_FLOWS {
            let owner = flow_context.sender.cloned();
            tail = self
                .overflow
                .entry(FlowGroupKey {
                    owner,
                    lane,
                    is_scheduled,
                })
                .or_default();
            is_joining_flow = tail.id.is_some_and(|id| id.index < MessageId::MAX_INDEX);
        }
        let id = match tail.id {
            Some(id) if is_joining_flow => id.get_next_id(),
            _ => {
                self.last_flow = FlowId((self.last_flow.0 + 1).max(now.0.as_micros() as u64));
                MessageId::from_flow(self.last_flow)
            }
        };
        *tail = FlowTail {
            id: Some(id),
            arrived_at: now,
        };
        id
    }

    fn evict_idle_senders(&mut self) {
        if self.senders.len() >= MAX_SENDERS {
            let mut last_seen_times: Vec<_> = self
                .senders
                .values()
                .map(|history| history.last_seen_at)
                .collect();
            let median = *last_seen_times.select_nth_unstable(MAX_SENDERS / 2).1;
            self.senders
                .retain(|_, history| history.last_seen_at > median);
        }
    }
}

impl SenderHistory {
    fn select_flow_tail(
        &mut self,
        message: &Message,
        connection_id: Option<u64>,
        is_open: &dyn Fn(&FlowTail) -> bool,
        idle_gap: Duration,
        now: MonotonicTime,
    ) -> &mut FlowTail {
        self.last_seen_at = now;
        let from_hash = hash_normalized_local_part(&message.header_summary.from);
        let subject_hash = hash_normalized_subject(&message.header_summary.subject);
        let recipient_hash = message
            .recipients
            .first()
            .map(|first_recipient| compute_hash(first_recipient.address.to_lowercase()));
        let subject_match = self.signatures.iter().position(|signature| {
            (signature.from_hash, signature.subject_hash) == (from_hash, subject_hash)
        });
        let find_recipient_match = || {
            self.signatures.iter().position(|signature| {
                signature.recipient_hash == recipient_hash && is_open(&signature.tail)
            })
        };
        if let Some(index) = subject_match.or_else(find_recipient_match) {
            let signature = &mut self.signatures[index];
            signature.has_repeated = true;
            if signature.recipient_hash != recipient_hash {
                signature.recipient_hash = recipient_hash.filter(|_| !is_open(&signature.tail));
            }
            return &mut signature.tail;
        }

        let count_unrepeated_signatures = || {
            self.signatures
                .iter()
                .filter(|signature| !signature.has_repeated && is_open(&signature.tail))
                .count()
        };
        if self.burst.classify_message(
            &message.header_summary.subject,
            from_hash,
            connection_id,
            idle_gap,
            now,
        ) || count_unrepeated_signatures() >= 2 * MIN_BULK_THRESHOLD as usize
        {
            return &mut self.unclassified;
        }
        if self.signatures.len() == MAX_SIGNATURES_PER_SENDER {
            self.signatures
                .sort_by_key(|signature| (signature.has_repeated, signature.tail.arrived_at));
            self.signatures.remove(0);
        }
        let signature = FlowSignature {
            from_hash,
            subject_hash,
            recipient_hash,
            has_repeated: false,
            tail: FlowTail::default(),
        };
        &mut self.signatures.push_mut(signature).tail
    }
}

/// Hashes `subject` without the words that contain digits, such as order numbers and dates.
fn hash_normalized_subject(subject: &str) -> u64 {
    let mut hasher = DefaultHasher::new();
    for word in subject.split_whitespace() {
        // Chinese and Japanese have no spaces around numbers, so non-ASCII letters are kept.
        let has_digit = word.contains(char::is_numeric);
        let is_kept = |c: &char| !has_digit || !c.is_ascii() && c.is_alphabetic();
        word.chars()
            .filter(is_kept)
            .for_each(|c| c.hash(&mut hasher));
    }
    hasher.finish()
}

/// Hashes the local part of `address` without its case, digits and `+` suffix, which often vary
/// within one campaign.
fn hash_normalized_local_part(address: &str) -> u64 {
    let mut hasher = DefaultHasher::new();
    address
        .chars()
        .take_while(|c| !matches!(c, '+' | '@'))
        .filter(|c| !c.is_numeric())
        .for_each(|c| c.to_ascii_lowercase().hash(&mut hasher));
    hasher.finish()
}

pub(crate) fn compute_hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::{HeaderSummary, Recipient};

    /// Assigns an id as if every flow still had queued messages, as under an exhausted quota.
    fn classify_test_message(
        classifier: &mut FlowClassifier,
        from_address: &str,
        subject: &str,
        recipient_address: &str,
        elapsed_millis: u64,
    ) -> MessageId {
        let header_summary = HeaderSummary {
            from: from_address.into(),
            subject: subject.into(),
            ..HeaderSummary::default()
        };
        let message = Message {
            header_summary,
            recipients: vec![Recipient::new(recipient_address.into())],
            ..Message::default()
        };
        let queued_flow_count = (classifier.last_flow.0 as usize).saturating_sub(1_000_000);
        let flow_context = FlowContext {
            sender: None,
            connection_id: None,
            slot_interval: Duration::ZERO,
            queued_flow_count,
            has_queued_messages: &|_| true,
        };
        classifier.assign_message_id(
            &message,
            &flow_context,
            MonotonicTime(Duration::from_millis(1000 + elapsed_millis)),
        )
    }

    #[test]
    fn subject_hash_ignores_only_numbers() {
        assert_eq!(
            hash_normalized_subject("Order #A17 has shipped"),
            hash_normalized_subject("Order #9 has shipped")
        );
        assert_eq!(
            hash_normalized_subject("验证码123456"),
            hash_normalized_subject("验证码7")
        );
        assert_ne!(
            hash_normalized_subject("验证码123456"),
            hash_normalized_subject("第7周周报")
        );
    }

    #[test]
    fn classifier_separates_digest_errors_and_reset_from_one_sender() {
        let mut classifier = FlowClassifier::from_last_flow(FlowId(0));
        let mut assign_id = |subject, recipient_address| {
            classify_test_message(
                &mut classifier,
                "app@example.com",
                subject,
                recipient_address,
                0,
            )
        };
        let digest = assign_id("Your digest for week 7", "a@example.net");
        let error = assign_id("Error in /cart", "admins@example.com");
        assert_eq!(
            assign_id("Your digest for week 8", "b@example.net"),
            digest.get_next_id()
        );
        assert_eq!(
            assign_id("Timeout in search", "Admins@example.com"),
            error.get_next_id()
        );
        assert_eq!(assign_id("Reset your password", "a@example.net").index, 0);
    }

    #[test]
    fn classifier_groups_personalized_burst_and_excludes_known_signature() {
        let mut classifier = FlowClassifier::from_last_flow(FlowId(0));
        let reset = classify_test_message(
            &mut classifier,
            "app@example.com",
            "Reset your password",
            "r@example.net",
            0,
        );
        let names = (0..100u8).map(|index| {
            format!(
                "{}{}",
                (b'a' + index / 10) as char,
                (b'a' + index % 10) as char
            )
        });
        let digest: Vec<_> = names
            .map(|name| classify_test_message(&mut classifier, "app@example.com", &name, &name, 1))
            .collect();
        assert!(digest[99].index >= 94, "{:?}", digest[99]);
        assert_eq!(
            classify_test_message(
                &mut classifier,
                "app@example.com",
                "Reset your password",
                "s@example.net",
                2
            ),
            reset.get_next_id()
        );
    }

    #[test]
    fn classifier_excludes_subject_without_template_words_from_burst() {
        let mut classifier = FlowClassifier::from_last_flow(FlowId(0));
        let mut assign_id = |subject: &str| {
            classify_test_message(&mut classifier, "app@example.com", subject, subject, 0)
        };
        let digest: Vec<_> = ('a'..='z')
            .map(|name| assign_id(&format!("{name}, your weekly digest")))
            .collect();
        assert_eq!(assign_id("Here is your receipt").index, 0);
        assert_eq!(
            assign_id("Zoe, your weekly digest"),
            digest[25].get_next_id()
        );
    }

    #[test]
    fn classifier_separates_from_addresses_except_for_digits_case_and_suffix() {
        let mut classifier = FlowClassifier::from_last_flow(FlowId(0));
        let mut assign_id = |from_address, recipient_address| {
            classify_test_message(
                &mut classifier,
                from_address,
                "Notification",
                recipient_address,
                0,
            )
        };
        let first_id = assign_id("news@example.com", "a@example.net");
        assert_eq!(
            assign_id("News7+ann@example.com", "b@example.net"),
            first_id.get_next_id()
        );
        assert_eq!(assign_id("login@example.com", "c@example.net").index, 0);
    }

    #[test]
    fn classifier_excludes_other_from_address_from_burst() {
        let mut classifier = FlowClassifier::from_last_flow(FlowId(0));
        let mut assign_id = |from_address, subject: &str| {
            classify_test_message(&mut classifier, from_address, subject, subject, 0)
        };
        let digest: Vec<_> = ('a'..='z')
            .map(|name| assign_id("news@example.com", &name.to_string()))
            .collect();
        assert_eq!(assign_id("login@example.com", "Your code").index, 0);
        assert_eq!(
            assign_id("news@example.com", "Zoe"),
            digest[25].get_next_id()
        );
    }

    #[test]
    fn classifier_groups_burst_with_distinct_from_addresses() {
        let mut classifier = FlowClassifier::from_last_flow(FlowId(0));
        let ids: Vec<_> = ('a'..='z')
            .map(|name| {
                let address = format!("{name}@example.com");
                classify_test_message(&mut classifier, &address, "Your digest", &address, 0)
            })
            .collect();
        assert_eq!(ids[25].index, 25 - MIN_BULK_THRESHOLD);
    }

    #[test]
    fn classifier_bounds_memory_with_unique_senders_and_subjects() {
        let mut classifier = FlowClassifier::from_last_flow(FlowId(0));
        let mut started_flow_count = 0;
        for index in 0..60_000 {
            let word: String = index
                .to_string()
                .bytes()
                .map(|digit| (digit + b'1') as char)
                .collect();
            let from_address =
                format!("app@{}.example", if index % 2 == 0 { &word } else { "one" });
            started_flow_count += usize::from(
                classify_test_message(&mut classifier, &from_address, &word, &word, 0).index == 0,
            );
        }
        assert!(
            started_flow_count <= MAX_FLOWS + 2,
            "{started_flow_count} flows"
        );
        assert!(classifier.senders.len() <= MAX_SENDERS);
        assert!(
            classifier
                .senders
                .values()
                .all(|history| history.signatures.len() <= MAX_SIGNATURES_PER_SENDER)
        );
    }
}
