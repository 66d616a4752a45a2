//! Applies `[rewrite]` and `[aliases]` to a header at send time. The output is deterministic for a
//! given configuration.

use std::borrow::Cow;

use super::address::is_address;
use super::addressing::{AddressingConfig, extract_local_name, qualify_address};
use super::field::HeaderField;
use super::header::MessageHeader;
use super::mailbox::{Mailbox, MailboxList};

impl<'a> MessageHeader<'a> {
    /// Returns the header to send upstream. It is borrowed and unchanged if no rule in `addressing`
    /// applies.
    ///
    /// An address in `To` or `Cc` is expanded only if its local name is among `aliased_recipients`,
    /// the envelope recipients that were resolved through an alias. Expanding other names would
    /// disclose the targets of the `*` alias.
    pub fn rewrite_addresses(
        &self,
        addressing: &AddressingConfig,
        aliased_recipients: &[&str],
    ) -> Cow<'a, [u8]> {
        let mut needs_reply_to = !self.has_field("Reply-To");
        let mut rewritten_header: Option<Vec<u8>> = None;
        let mut offset = 0;
        for field in &self.entity.fields {
            let replacement = if field.has_any_name(&["From", "Sender"]) {
                rewrite_sender_field(field, addressing, &mut needs_reply_to)
            } else if field.has_any_name(&["To", "Cc"]) && !aliased_recipients.is_empty() {
                rewrite_recipient_field(field, addressing, aliased_recipients)
            } else {
                None
            };
            if replacement.is_some() && rewritten_header.is_none() {
                rewritten_header = self.entity.header.get(..offset).map(Vec::from);
            }
            if let Some(output) = &mut rewritten_header {
                output.extend_from_slice(replacement.as_deref().unwrap_or(field.raw));
            }
            offset += field.raw.len();
        }
        let Some(mut output) = rewritten_header else {
            return self.raw.into();
        };
        output.extend_from_slice(self.entity.blank_line);
        output.into()
    }

    /// Returns the header with the field `name: value` prepended, and all existing fields named
    /// `name` removed.
    pub fn replace_field(&self, name: &str, value: &str) -> Vec<u8> {
        let mut output = format!("{name}: {value}\r\n").into_bytes();
        for field in self
            .entity
            .fields
            .iter()
            .filter(|field| !field.has_name(name))
        {
            output.extend_from_slice(field.raw);
        }
        self.write_header_end(&mut output);
        output
    }
}

/// Returns the replacement for a `From` or `Sender` field, or `None` if it is unchanged. If
/// `needs_reply_to` is set and a rewritten `From` had a non-local author, appends a `Reply-To`
/// field and clears the flag.
fn rewrite_sender_field(
    field: &HeaderField,
    addressing: &AddressingConfig,
    needs_reply_to: &mut bool,
) -> Option<Vec<u8>> {
    let mut senders = MailboxList::from_author_field(field);
    if senders.iter().next().is_none() {
        // Providers also reject a field without an address, such as `From: <>`.
        let address = addressing.rewrite.as_ref()?.from.clone();
        return Some([field.name, b": <", address.as_bytes(), b">\r\n"].concat());
    }
    if senders
        .iter()
        .all(|sender| addressing.rewrite_sender(&sender.address) == sender.address)
    {
        return None;
    }
    for Mailbox { name, address } in senders.iter_mut() {
        let new_address = addressing.rewrite_sender(address).into_owned();
        if name.is_none() && new_address != qualify_address(address, &addressing.hostname) {
            *name = Some(address.clone());
        }
        *address = new_address;
    }
    let mut output = Vec::new();
    senders.write_as_field(field.name, &mut output);

    if field.has_name("From") && *needs_reply_to {
        let is_routable =
            |author: &Mailbox| is_address(&author.address) && !addressing.is_local(&author.address);
        let authors = MailboxList::from_author_field(field)
            .expand_mailboxes(|author| Some(author).into_iter().filter(is_routable).collect());
        if authors.iter().next().is_some() {
            authors.write_as_field(b"Reply-To", &mut output);
            *needs_reply_to = false;
        }
    }
    Some(output)
}

fn rewrite_recipient_field(
    field: &HeaderField,
    addressing: &AddressingConfig,
    aliased_recipients: &[&str],
) -> Option<Vec<u8>> {
    let find_alias_targets = |Mailbox { address, .. }: &Mailbox| {
        let is_aliased = aliased_recipients.iter().any(|aliased_recipient| {
            extract_local_name(aliased_recipient) == extract_local_name(address)
        });
        if is_aliased && addressing.is_local(address) {
            addressing.resolve_alias(address)
        } else {
            None
        }
    };
    let recipients = MailboxList::from_field(field);
    recipients.iter().find_map(find_alias_targets)?;
    let expanded = recipients.expand_mailboxes(|recipient| match find_alias_targets(&recipient) {
        Some(targets) => targets
            .iter()
            .map(|target| Mailbox {
                address: target.clone(),
                ..recipient.clone()
            })
            .collect(),
        None => vec![recipient],
    });
    let mut output = Vec::new();
    expanded.write_as_field(field.name, &mut output);
    Some(output)
}
