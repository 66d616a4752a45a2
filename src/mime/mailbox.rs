//! Parses, modifies and serializes the mailboxes of an address field.

use mail_builder::headers::Header;
use mail_builder::headers::address::Address;
use mail_parser::HeaderForm;

use super::address::MAX_ADDRESS_LEN;
use super::field::{HeaderField, decode_header_bytes, sanitize_line, write_field};

const MAX_DISPLAY_NAME_CHARS: usize = 200;
/// Start of the private-use range that masks ASCII control characters during parsing.
const MASK_BASE: u32 = 0x10_ff00;

/// An address with an optional display name.
#[derive(Clone, Debug)]
pub struct Mailbox {
    pub name: Option<String>,
    /// May be an unqualified local name, or empty if the mailbox has only a display name.
    pub address: String,
}

impl Mailbox {
    /// Converts a `mail-parser` mailbox. It parses an unqualified name such as `root` as a display
    /// name, which is corrected here. `convert_text` is applied to the name and the address.
    fn from_parsed_mailbox(parsed: mail_parser::Mailbox, convert_text: fn(&str) -> String) -> Self {
        match (
            parsed.name().map(convert_text),
            parsed.address().map(convert_text),
        ) {
            (Some(local), None) if !local.contains(char::is_whitespace) => Mailbox {
                name: None,
                address: local,
            },
            (name, address) => Mailbox {
                name,
                address: address.unwrap_or_default(),
            },
        }
    }
}

impl From<Mailbox> for Address<'_> {
    fn from(Mailbox { name, address }: Mailbox) -> Self {
        if address.is_empty() {
            // RFC 6854 §2: a name without an address is represented as an empty group.
            return Address::new_group(name, Vec::new());
        }
        Address::new_address(name, address.replace(['<', '>'], ""))
    }
}

/// The mailboxes of a field, as pairs of an optional group name and its members (RFC 5322 §3.4).
pub struct MailboxList(Vec<(Option<String>, Vec<Mailbox>)>);

impl MailboxList {
    pub fn from_field(field: &HeaderField) -> Self {
        let mut value = decode_header_bytes(field.value);
        let mut convert_text: fn(&str) -> String = str::to_owned;
        // mail-parser discards an address that has a control character, which would hide it from
        // the `may_send_as` check.
        if value.contains(needs_mask) {
            value = mask_control_characters(&value).into();
            convert_text = unmask_control_characters;
        }
        let parsed = HeaderForm::Addresses.parse(value.as_bytes());
        let groups = parsed
            .value()
            .as_address()
            .into_iter()
            .flat_map(|list| list.groups());
        MailboxList(
            groups
                .map(|(name, members)| {
                    (
                        name.map(convert_text),
                        members
                            .map(|member| Mailbox::from_parsed_mailbox(member, convert_text))
                            .collect(),
                    )
                })
                .collect(),
        )
    }

    /// Parses a `From` or `Sender` field. An unquoted display name, as in `Doe, John <j@x>`, is
    /// parsed as one mailbox and not two.
    pub fn from_author_field(field: &HeaderField) -> Self {
        let mailboxes = MailboxList::from_field(field);
        let may_have_unquoted_name =
            mailboxes.iter().count() > 1 || mailboxes.0.iter().any(|(group, _)| group.is_some());
        let qualified_mailboxes: Vec<_> = mailboxes
            .iter()
            .filter(|mailbox| mailbox.address.contains('@'))
            .collect();
        match (
            &qualified_mailboxes[..],
            decode_header_bytes(field.value).rsplit_once('<'),
        ) {
            ([mailbox], Some((name, _))) if may_have_unquoted_name => {
                let name = format!("{}\r\n", name.trim());
                let name = HeaderField {
                    value: name.as_bytes(),
                    ..*field
                }
                .decode_text();
                MailboxList(vec![(
                    None,
                    vec![Mailbox {
                        name: Some(name),
                        address: mailbox.address.clone(),
                    }],
                )])
            }
            _ => mailboxes,
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Mailbox> {
        self.0.iter().flat_map(|(_, members)| members)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Mailbox> {
        self.0.iter_mut().flat_map(|(_, members)| members)
    }

    /// Returns the addresses. For a mailbox without one, returns its display name if that contains
    /// `@`, which happens after an unclosed comment.
    pub fn into_addresses(self) -> impl Iterator<Item = String> {
        self.0
            .into_iter()
            .flat_map(|(_, members)| members)
            .filter_map(|Mailbox { name, address }| {
                if address.is_empty() {
                    name.filter(|name| name.contains('@'))
                } else {
                    Some(address)
                }
            })
    }

    /// Replaces each mailbox with the mailboxes that `map_mailbox` returns for it.
    pub fn expand_mailboxes(self, map_mailbox: impl Fn(Mailbox) -> Vec<Mailbox>) -> Self {
        let groups = self.0.into_iter();
        MailboxList(
            groups
                .map(|(name, members)| (name, members.into_iter().flat_map(&map_mailbox).collect()))
                .collect(),
        )
    }

    pub fn write_as_field(self, field_name: &[u8], output: &mut Vec<u8>) {
        let build_group = |(name, members): (Option<String>, Vec<Mailbox>)| {
            let members = members.into_iter().map(Address::from).collect();
            Address::new_group(name, members)
        };
        write_field(
            field_name,
            &Address::new_list(self.0.into_iter().map(build_group).collect()),
            output,
        );
    }
}

fn needs_mask(c: char) -> bool {
    c.is_ascii_control() && !matches!(c, '\t' | '\r' | '\n')
}

/// Replaces each character of `text` that satisfies [`needs_mask`] with a private-use character.
fn mask_control_characters(text: &str) -> String {
    let mask = |c: char| needs_mask(c).then(|| char::from_u32(MASK_BASE + u32::from(c)))?;
    text.chars().map(|c| mask(c).unwrap_or(c)).collect()
}

/// Reverses [`mask_control_characters`]. It never produces a CR or an LF.
fn unmask_control_characters(text: &str) -> String {
    let unmask = |c: char| {
        char::from_u32(u32::from(c).checked_sub(MASK_BASE)?).filter(|&control| needs_mask(control))
    };
    text.chars().map(|c| unmask(c).unwrap_or(c)).collect()
}

/// Formats `name <address>` for a header field, quoted or encoded as needed. Both arguments are
/// sanitized to prevent header injection.
pub fn format_mailbox(name: &str, address: &str) -> String {
    let name = Some(sanitize_line(name, MAX_DISPLAY_NAME_CHARS)).filter(|name| !name.is_empty());
    let mut output = Vec::new();
    Address::from(Mailbox {
        name,
        address: sanitize_line(address, MAX_ADDRESS_LEN),
    })
    .write_header(&mut output, "From: ".len());
    String::from_utf8_lossy(&output).trim().to_owned()
}
