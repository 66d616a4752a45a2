//! Tracks the acknowledged messages, and the final state of each of their recipients.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use mock_provider::RecordedMessage;
use smtp_pacer::admin::{MessageState, MessageView};

use super::messages::{DELETED_SENDER, UNKNOWN_RECIPIENT_PREFIX, build_message, is_intact};
use super::upstream::{FaultyUpstream, MAX_CONNECTIONS};
use crate::report;

/// Recipients are tracked by address, because no address is used by two messages.
#[derive(Default)]
pub struct DeliveryAudit {
    pub acknowledged_numbers: Vec<usize>,
    pub kill_count: usize,
    pub reload_count: usize,
    pub command_count: usize,
    pub fault_count: usize,
    /// The number of messages that the relay reported as deleted. Each has one recipient.
    pub deleted_count: usize,
    delivered_addresses: HashSet<String>,
    failed_addresses: HashSet<String>,
    /// The number of submissions with a recipient that had already received the message.
    duplicate_count: usize,
    corrupt_count: usize,
    bounce_count: usize,
}

impl DeliveryAudit {
    pub fn record_deliveries(&mut self, messages: Vec<RecordedMessage>) {
        for message in messages {
            let Some(number) = message.parse_number() else {
                let content_type = message.get_header("Content-Type").unwrap_or_default();
                let is_bounce = content_type.starts_with("multipart/report");
                self.bounce_count += usize::from(is_bounce);
                self.corrupt_count += usize::from(!is_bounce);
                continue;
            };
            let expected_recipients = build_message(number).recipients;
            let has_expected_recipients = message
                .recipients
                .iter()
                .all(|address| expected_recipients.contains(address));
            self.corrupt_count +=
                usize::from(!has_expected_recipients || !is_intact(number, &message.content));
            self.duplicate_count += usize::from(
                message
                    .recipients
                    .iter()
                    .any(|address| self.delivered_addresses.contains(address)),
            );
            self.delivered_addresses.extend(message.recipients);
        }
    }

    /// Records the failed recipients in `json_lines`, the output of `queue list --json`.
    pub fn record_failed_recipients(&mut self, json_lines: &str) -> Result<()> {
        for line in json_lines.lines() {
            let recipients = serde_json::from_str::<MessageView>(line)?
                .recipients
                .into_iter();
            let failed = recipients.filter(|recipient| recipient.state == MessageState::Failed);
            self.failed_addresses
                .extend(failed.map(|recipient| recipient.address));
        }
        Ok(())
    }

    /// Prints the totals. Fails if a recipient is missing, a message is corrupt, or there are more
    /// duplicates than the injected faults can cause.
    pub fn verify_deliveries(&self, upstreams: &[FaultyUpstream]) -> Result<()> {
        let (mut delivered_count, mut rejected_count, mut deleted_count) = (0, 0, 0);
        let mut missing_addresses = Vec::new();
        for message in self
            .acknowledged_numbers
            .iter()
            .map(|&number| build_message(number))
        {
            for address in message.recipients {
                if self.delivered_addresses.contains(&address) {
                    delivered_count += 1;
                } else if address.starts_with(UNKNOWN_RECIPIENT_PREFIX)
                    && self.failed_addresses.contains(&address)
                {
                    rejected_count += 1;
                } else if message.sender == DELETED_SENDER && deleted_count < self.deleted_count {
                    deleted_count += 1;
                } else {
                    missing_addresses.push(address);
                }
            }
        }
        let unconfirmed_count: usize = upstreams
            .iter()
            .map(FaultyUpstream::count_unconfirmed)
            .sum();
        let max_duplicate_count =
            unconfirmed_count + self.kill_count * upstreams.len() * MAX_CONNECTIONS * 2;
        report::print_header(&["Soak", "Count"]);
        for (label, count) in [
            ("Messages acknowledged", self.acknowledged_numbers.len()),
            ("Kills", self.kill_count),
            ("Reloads", self.reload_count),
            ("Operators' commands", self.command_count),
            ("Periods of stalls or refusals", self.fault_count),
            (
                "Replies to the dot that were lost or late",
                unconfirmed_count,
            ),
            ("Recipients delivered", delivered_count),
            (
                "Recipients rejected permanently, and kept as failed",
                rejected_count,
            ),
            ("Recipients whose mail an operator deleted", deleted_count),
            ("Recipients not accounted for", missing_addresses.len()),
            ("Bounces", self.bounce_count),
            ("Messages corrupted or misrouted", self.corrupt_count),
            ("Submissions repeated", self.duplicate_count),
            ("Repeats that the faults could explain", max_duplicate_count),
        ] {
            report::print_row(&[label, &count.to_string()]);
        }
        missing_addresses.truncate(10);
        ensure!(
            missing_addresses.is_empty(),
            "recipients neither delivered, failed nor deleted: {missing_addresses:?}"
        );
        ensure!(
            self.corrupt_count == 0,
            "messages were corrupted or misrouted"
        );
        ensure!(
            self.duplicate_count <= max_duplicate_count,
            "more than {max_duplicate_count} submissions were duplicates"
        );
        Ok(())
    }
}
