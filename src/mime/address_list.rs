//! Lenient address list parser for `sendmail -t`, which accepts the nonconforming syntax that
//! scripts produce.
//!
//! mail-parser merges addresses that are separated only by whitespace, and splits an obsolete local
//! part (RFC 5322 §4.4) in two, which would send mail to the wrong recipient. Text that is not a
//! valid address is returned unchanged, for the caller to reject.

use super::address::{is_envelope_address, strip_source_route};

/// Returns the addresses in the field value `text`, without display names, comments or group names.
pub fn parse_address_list(mut text: &str) -> Vec<String> {
    let mut addresses = Vec::new();
    // The words since the last comma or address. They are a display name if a bracketed address
    // follows.
    let mut words: Vec<String> = Vec::new();
    let mut follows_whitespace = true;
    while !text.is_empty() {
        let Some(token) = take_next_token(&mut text) else {
            words.clear();
            addresses.push(text.into());
            break;
        };
        let last_word = words.last_mut();
        match token.as_bytes() {
            [b' ' | b'\t' | b'\r' | b'\n'] | [b'(', .., b')'] => {
                follows_whitespace = true;
                continue;
            }
            [b',' | b';'] => {
                addresses.extend(parse_unbracketed_addresses(std::mem::take(&mut words)));
            }
            [b':'] => words.clear(),
            [b'<', .., b'>'] => {
                // In `a@x Bob <b@x>`, the first address is ambiguous: it may be a recipient or part
                // of the display name.
                if words.iter().rev().skip(1).any(|word| has_domain(word)) {
                    addresses.push(words.join(" "));
                }
                words.clear();
                addresses.extend(parse_bracketed_address(&token[1..token.len() - 1]));
            }
            _ => match last_word {
                Some(last_word) if !follows_whitespace || should_join_words(last_word, token) => {
                    last_word.push_str(token);
                }
                _ => words.push(token.into()),
            },
        }
        follows_whitespace = false;
    }
    addresses.extend(parse_unbracketed_addresses(words));
    addresses.into_iter().map(normalize_local_part).collect()
}

/// Returns whether `before` and `after` belong to one address. The obsolete syntax allows
/// whitespace around a dot or an `@`.
fn should_join_words(before: &str, after: &str) -> bool {
    before.ends_with(['.', '@']) || after.starts_with(['.', '@'])
}

fn has_domain(word: &str) -> bool {
    word.rsplit('"').next().is_some_and(|end| end.contains('@'))
}

fn parse_unbracketed_addresses(words: Vec<String>) -> Vec<String> {
    let is_unqualified_name = matches!(&words[..], [word] if !word.starts_with(['"', '=']));
    if is_unqualified_name || words.iter().all(|word| has_domain(word)) {
        words
    } else if words.iter().any(|word| word.contains('@')) {
        vec![words.join(" ")]
    } else {
        // A display name without an address, such as `Undisclosed recipients`.
        Vec::new()
    }
}

/// Parses the text between angle brackets. A source route is ignored (RFC 5322 §4.4).
fn parse_bracketed_address(bracket_content: &str) -> Vec<String> {
    let address = strip_source_route(bracket_content.trim().trim_start_matches('<'));
    if address.contains('<') {
        vec![address.into()]
    } else {
        parse_address_list(address)
    }
}

/// Converts an obsolete local part such as `"john".doe` to a single dot-atom or quoted string.
fn normalize_local_part(address: String) -> String {
    if is_envelope_address(&address) || !address.contains('"') {
        return address;
    }
    let Some((local, domain)) = address.rsplit_once('@') else {
        return address;
    };
    let is_dotted = |word: &str| word.starts_with('.') || word.ends_with('.');
    let mut unquoted_segments = local.split('"').step_by(2);
    if local.matches('"').count() % 2 == 1
        || !unquoted_segments.all(|segment| segment.is_empty() || is_dotted(segment))
    {
        return address;
    }
    let local = local.replace('"', "");
    let unquoted_address = format!("{local}@{domain}");
    if is_envelope_address(&unquoted_address) {
        unquoted_address
    } else {
        format!("\"{local}\"@{domain}")
    }
}

/// Removes and returns the next token of `text`: one character, or an entire quoted string,
/// comment, bracketed text or encoded word. Returns `None` if `text` is empty or the token is
/// unterminated.
fn take_next_token<'a>(text: &mut &'a str) -> Option<&'a str> {
    let first = text.chars().next()?;
    let token_len = match first {
        '"' => find_delimited_len(text, None, '"')?,
        '(' => find_delimited_len(text, Some('('), ')')?,
        '<' => find_delimited_len(text, None, '>')?,
        '[' => find_delimited_len(text, None, ']')?,
        '=' if text.starts_with("=?") => text.find([' ', '\t', '\r', '<']).unwrap_or(text.len()),
        _ => first.len_utf8(),
    };
    let (token, rest) = text.split_at(token_len);
    *text = rest;
    Some(token)
}

/// Returns the length in bytes of the token that starts `text` and ends with `closing_delimiter`,
/// or `None` if it is unterminated. Each `nesting_delimiter` opens a nested level.
fn find_delimited_len(
    text: &str,
    nesting_delimiter: Option<char>,
    closing_delimiter: char,
) -> Option<usize> {
    let mut depth = 1;
    let mut characters = text.char_indices().skip(1);
    while let Some((index, character)) = characters.next() {
        match character {
            '\\' => drop(characters.next()),
            _ if character == closing_delimiter && depth == 1 => return Some(index + 1),
            _ if character == closing_delimiter => depth -= 1,
            _ if Some(character) == nesting_delimiter => depth += 1,
            _ => {}
        }
    }
    None
}
