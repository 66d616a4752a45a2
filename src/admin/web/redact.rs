//! Redacts email addresses in provider replies and problem texts, for users who are not logged in.

use std::sync::LazyLock;

use regex_lite::{Captures, Regex};

use crate::admin::status::model::RelayStatus;

const PLACEHOLDER: &str = "[address]";

/// Matches a URL (group 1) or an email address. A leading quote or backtick is not part of the
/// address.
static LINK_OR_ADDRESS: LazyLock<Regex> = LazyLock::new(|| {
    let local = r#"(?:"(?:[^"\\]|\\.)*"|[^\s<>()\[\],;:@'`"])(?:"(?:[^"\\]|\\.)*"|[^\s<>@])*"#;
    let domain = r#"(?:\[[^\]\s]*\]|[^\s<>()\[\],;:'`"]*[^\s<>()\[\],;:'`".])"#;
    let pattern = format!(r#"(https?://[^\s<>"]+)|{local}(?:@|%40){domain}"#);
    Regex::new(&pattern).expect("the pattern is valid")
});

/// Matches an email address inside a URL, where URL delimiters also end the address.
static ADDRESS_IN_LINK: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"[^/?&=#]+(?:@|%40)[^/?&=#]+").expect("the pattern is valid"));

pub fn redact_status(status: &mut RelayStatus) {
    let upstreams = status.upstreams.iter().map(|upstream| &upstream.name);
    let senders = status.senders.iter().map(|sender| &sender.name);
    let redactor = AddressRedactor::new(upstreams.chain(senders).map(String::as_str));

    let problems = status.problems.iter_mut().map(|problem| &mut problem.text);
    let upstream_texts = status.upstreams.iter_mut().flat_map(|upstream| {
        let sharing_problems = upstream
            .sharing
            .iter_mut()
            .flat_map(|sharing| &mut sharing.problem);
        let texts = upstream.why.iter_mut().chain(&mut upstream.notes);
        texts.chain(sharing_problems)
    });
    for text in problems
        .chain(upstream_texts)
        .chain(&mut status.not_accepting)
    {
        *text = redactor.redact_text(text);
    }
}

/// Redacts all addresses except those in configured upstream and sender names, which the page shows
/// anyway.
struct AddressRedactor(Vec<String>);

impl AddressRedactor {
    fn new<'a>(names: impl Iterator<Item = &'a str>) -> AddressRedactor {
        let matches = names.flat_map(|name| LINK_OR_ADDRESS.find_iter(name));
        AddressRedactor(matches.map(|part| part.as_str().into()).collect())
    }

    fn redact_text(&self, text: &str) -> String {
        let replace = |captures: &Captures| match captures.get(1) {
            _ if self.0.iter().any(|name| *name == captures[0]) => captures[0].to_owned(),
            Some(link) => ADDRESS_IN_LINK
                .replace_all(link.as_str(), PLACEHOLDER)
                .into(),
            None => PLACEHOLDER.into(),
        };
        LINK_OR_ADDRESS.replace_all(text, replace).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn redactor_replaces_addresses_and_preserves_other_text() {
        let redactor = AddressRedactor::new(["billing@example.com (EU)"].into_iter());
        for (text, expected) in [
            (
                "billing@example.com (EU) has refused us: 550 ann@example.net.",
                "billing@example.com (EU) has refused us: 550 [address].",
            ),
            ("not ebilling@example.com", "not [address]"),
            (
                r#"<"ann \" smith"@example.com>, o'brien+x=y@[192.0.2.1]; zoë@bücher.example"#,
                "<[address]>, [address]; [address]",
            ),
            ("a@example.net,b@example.net", "[address],[address]"),
            (
                "see <https://help.example.com/@mail/550?to=ann@example.net\
                 &from=bob%40example.net#why>",
                "see <https://help.example.com/@mail/550?to=[address]&from=[address]#why>",
            ),
            (
                "run `smtp-pacer queue delete --to 'ann@example.net'`",
                "run `smtp-pacer queue delete --to '[address]'`",
            ),
        ] {
            assert_eq!(redactor.redact_text(text), expected);
        }
    }
}
