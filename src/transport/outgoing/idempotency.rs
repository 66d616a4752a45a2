//! The idempotency key of a submission, with which a provider discards a duplicate.

use scheduler::{Message, RecipientId, RecipientState};

use super::OutgoingMessage;
use crate::mime::MessageHeader;

/// Returns the idempotency key for sending `message` to `recipients`. The key differs for each
/// recipient set, so that the provider does not discard later submissions of the message as
/// duplicates.
pub fn compute_idempotency_key(message: &Message, recipients: &[RecipientId]) -> String {
    // FNV-1a is stable across relay versions, which must all compute the same key for an
    // unconfirmed submission.
    let hash_recipient =
        |hash: u64, id: &RecipientId| (hash ^ u64::from(id.0)).wrapping_mul(0x100_0000_01B3);
    let recipients_hash = recipients
        .iter()
        .fold(0xCBF2_9CE4_8422_2325, hash_recipient);
    format!(
        "{}-{:016x}-{recipients_hash:016x}",
        message.id, message.nonce
    )
}

impl OutgoingMessage {
    /// Sets the header `header_name` to the idempotency key. Call once `recipients` is final. A
    /// client-supplied key is preserved if `recipients` includes every recipient and `message` has
    /// not been requeued after a failure.
    pub fn add_idempotency_key(
        &mut self,
        header_name: &str,
        message: &Message,
        recipients: &[RecipientId],
    ) {
        let parsed_header = MessageHeader::parse_stored_header(&self.first_chunk);
        let is_replaced =
            |state| matches!(state, RecipientState::Aliased | RecipientState::Redirected);
        let all_recipients = message.recipients.iter();
        let recipient_count = all_recipients
            .filter(|recipient| !is_replaced(recipient.state))
            .count();
        if parsed_header.has_field(header_name)
            && recipients.len() == recipient_count
            && !message.delivery_state.was_retried_after_failure
        {
            return;
        }
        let header_with_key =
            parsed_header.replace_field(header_name, &compute_idempotency_key(message, recipients));
        self.first_chunk
            .splice(..parsed_header.get_consumed_len(), header_with_key);
    }
}

#[cfg(test)]
mod tests {
    use scheduler::{FlowId, MessageId};

    use super::*;

    #[test]
    fn idempotency_key_is_stable_across_versions() {
        let message = Message {
            id: MessageId {
                flow: FlowId(0x6_4000_0000_0001),
                index: 2,
            },
            nonce: 0xAB,
            ..Message::default()
        };
        assert_eq!(
            compute_idempotency_key(&message, &[RecipientId(0)]),
            "6400000000001000002-00000000000000ab-af63bd4c8601b7df"
        );
    }
}
