//! Aligns the recipient headers with the envelope, for APIs that have no envelope and deliver to
//! the header addresses.

use crate::mime::{HeaderField, Mailbox, MailboxList, MimeEntity, convert_address_to_ascii};

/// The envelope recipients, grouped by the header that lists them. Each appears once.
#[derive(Debug, Default)]
pub struct HeaderRecipients {
    pub to: Vec<Mailbox>,
    pub cc: Vec<Mailbox>,
    /// The recipients that are in neither `To` nor `Cc`.
    pub bcc: Vec<Mailbox>,
}

impl HeaderRecipients {
    pub fn from_envelope(header: &MimeEntity, envelope_recipients: &[String]) -> HeaderRecipients {
        let mut unmatched: Vec<&String> = envelope_recipients.iter().collect();
        let mut take_matching = |name| {
            let mut matched = Vec::new();
            for field in header.fields.iter().filter(|field| field.has_name(name)) {
                for mailbox in MailboxList::from_field(field).iter() {
                    let match_index = unmatched
                        .iter()
                        .position(|address| is_same_address(&mailbox.address, address));
                    matched.extend(match_index.map(|index| Mailbox {
                        name: mailbox.name.clone(),
                        address: unmatched.remove(index).clone(),
                    }));
                }
            }
            matched
        };
        let to = take_matching("To");
        let cc = take_matching("Cc");
        let to_bcc_mailbox = |address: &String| Mailbox {
            name: None,
            address: address.clone(),
        };
        HeaderRecipients {
            to,
            cc,
            bcc: unmatched.into_iter().map(to_bcc_mailbox).collect(),
        }
    }
}

/// Returns `header` with `To` and `Cc` restricted to `envelope_recipients`, and the remaining
/// envelope recipients in `Bcc`. A field that lists only envelope recipients is copied unchanged.
pub fn rewrite_recipient_headers(header: &MimeEntity, envelope_recipients: &[String]) -> Vec<u8> {
    let is_in_envelope = |mailbox: &Mailbox| {
        envelope_recipients
            .iter()
            .any(|address| is_same_address(&mailbox.address, address))
    };
    let mut output = Vec::with_capacity(header.header.len());
    let bcc = HeaderRecipients::from_envelope(header, envelope_recipients).bcc;
    if !bcc.is_empty() {
        let addresses: Vec<_> = bcc
            .iter()
            .map(|mailbox| format!("<{}>", mailbox.address))
            .collect();
        output.extend_from_slice(format!("Bcc: {}\r\n", addresses.join(",\r\n ")).as_bytes());
    }
    for field in header.fields.iter().filter(|field| !field.has_name("Bcc")) {
        if !field.has_any_name(&["To", "Cc"]) || has_only_envelope_recipients(field, is_in_envelope)
        {
            output.extend_from_slice(field.raw);
            continue;
        }
        let retained = MailboxList::from_field(field)
            .expand_mailboxes(|mailbox| Some(mailbox).into_iter().filter(is_in_envelope).collect());
        if retained.iter().next().is_some() {
            retained.write_as_field(field.name, &mut output);
        }
    }
    output
}

/// Returns whether every mailbox in `field` satisfies `is_in_envelope`. An extra `@` fails the
/// check, because it may be an address that the provider parses and this parser does not.
fn has_only_envelope_recipients(
    field: &HeaderField,
    is_in_envelope: impl Fn(&Mailbox) -> bool,
) -> bool {
    let mailboxes = MailboxList::from_field(field);
    mailboxes.iter().all(is_in_envelope)
        && memchr::memchr_iter(b'@', field.value).count() == mailboxes.iter().count()
}

fn is_same_address(header_address: &str, envelope_address: &str) -> bool {
    convert_address_to_ascii(header_address)
        .unwrap_or(header_address.into())
        .eq_ignore_ascii_case(envelope_address)
}
