//! The built-in patterns that map the text of a negative reply to a `RefusalClass`. English only.

use std::sync::LazyLock;

use regex_lite::Regex;
use scheduler::RefusalClass::{self, *};
use scheduler::SmtpStage::{self, *};

/// How a reply mentions the address of a recipient.
#[derive(Clone, Copy, PartialEq)]
pub enum AddressMention {
    Absent,
    /// As in `<address>: reason`, which Postfix uses for any refusal of a RCPT command.
    Prefix,
    InText,
}

/// Returns whether `$words` matches a line of `$patterns`, which are compiled once.
macro_rules! is_match {
    ($patterns:expr, $words:expr) => {{
        static REGEX: LazyLock<Regex> = LazyLock::new(|| compile_alternation(&[$patterns]));
        REGEX.is_match($words)
    }};
}

/// The result of matching a reply against the built-in patterns.
pub struct PhraseMatch {
    /// `None` if no pattern matches.
    pub class: Option<RefusalClass>,
    /// The reply attributes the refusal to a recipient or to the message size.
    pub is_specific: bool,
}

/// Matches the normalized reply `text`, received at `stage`. A reply that is attributed to a
/// recipient is `Reject` or `Defer`. For any other, the first matching table row applies.
pub fn match_phrases(stage: SmtpStage, text: &str, mention: AddressMention) -> PhraseMatch {
    static TABLE_REGEXES: LazyLock<Vec<Regex>> = LazyLock::new(|| {
        CLASSIFICATION_TABLE
            .iter()
            .map(|row| compile_alternation(row.2))
            .collect()
    });
    let words = strip_punctuation(text);
    let mut rows = CLASSIFICATION_TABLE.iter().zip(&*TABLE_REGEXES);
    let table_class = rows
        .find(|((_, stages, _), pattern)| stages.contains(&stage) && pattern.is_match(&words))
        .map(|((class, ..), _)| *class);
    let (class, is_specific) = match (find_recipient_blame(stage, &words, mention), table_class) {
        (None, class) => (class, is_match!(SIZE_ERROR_PATTERN, &words)),
        // This 5xx may concern the recipient or the account, so it must be able to widen.
        (Some(RecipientBlame::Implied), Some(Account)) if words.starts_with('5') => {
            (Some(Reject), false)
        }
        (Some(RecipientBlame::Implied), Some(Throttle)) if words.starts_with('5') => {
            (Some(Defer), false)
        }
        (Some(_), _) if is_match!(TRANSIENT_PATTERN, &words) => (Some(Defer), true),
        (Some(_), _) => (Some(Reject), true),
    };
    PhraseMatch { class, is_specific }
}

/// How clearly a reply attributes the refusal to a recipient.
enum RecipientBlame {
    /// Its wording does.
    Stated,
    /// It mentions the recipient's address, or has a recipient's status code.
    Implied,
}

fn find_recipient_blame(
    stage: SmtpStage,
    words: &str,
    mention: AddressMention,
) -> Option<RecipientBlame> {
    // At MAIL, an address or a user in the reply is the sender.
    if !matches!(stage, Rcpt | Data | End) || is_match!(RELAY_ERROR_PATTERN, words) {
        return None;
    }
    if is_match!(RECIPIENT_ERROR_PATTERN, words)
        || stage == Rcpt && is_match!(RCPT_ERROR_PATTERN, words)
    {
        return Some(RecipientBlame::Stated);
    }
    let has_hint = mention == AddressMention::Prefix || is_match!(RECIPIENT_HINT_PATTERN, words);
    (mention == AddressMention::InText || has_hint && !is_match!(RELAY_HINT_PATTERN, words))
        .then_some(RecipientBlame::Implied)
}

pub const ALL_STAGES: &[SmtpStage] = &[Connect, Auth, Mail, Rcpt, Data, End];
pub const TRANSACTION_STAGES: &[SmtpStage] = &[Mail, Rcpt, Data, End];
const NON_RCPT_STAGES: &[SmtpStage] = &[Connect, Auth, Mail, Data, End];

/// Matches a refusal of the relay or the sender, even in a reply that mentions a recipient.
const RELAY_ERROR_PATTERN: &str = r"
    ^452 4\.3\.1\b|^53[0458]\b|mailbox full .*submission|(sender address|client host|helo command) rejected
    relay\w* (\w+ ){0,2}(denied|not (permitted|allowed))|(unable|not (permitted|allowed)) to relay";

/// Matches an unknown, blocked, over-quota or rate-limited recipient.
const RECIPIENT_ERROR_PATTERN: &str = r"
    (mail ?box|inbox)( \w+){0,3} (full|size|storage|disabled)|(mailbox|disk|storage) (quota|alloc)
    (unknown|no such|invalid) (user|recipient|mailbox)|(user|recipient) (unknown|not found)|out of storage
    (tried|trying) to (reach|contact)|is receiving|receiv\w+ (rate|limit)|delivery error|suppress|unsubscribed|opted out
    recipient( s)? (has|is|was|account|mailbox|domain|blocked|suspended|disabled)\b|(to|for) (this|that|the same) recipient\b|to this mailbox";

/// Matches text that refers to the recipient at RCPT, but may refer to the sender at a later stage.
const RCPT_ERROR_PATTERN: &str = r"
    (this|that) (e?mail )?(address|mailbox) (is|has|was)\b|to (this|that) (address|domain|user)\b|domain not found";

/// Matches text that attributes a refusal to a recipient, unless `RELAY_HINT_PATTERN` also matches.
/// The codes are from RFC 3463 §3.2 and §3.3.
const RECIPIENT_HINT_PATTERN: &str = r"
    ^\d+ \d\.(1\.[1236]|1\.10|2\.[12])\b|gr[ae]y ?list|postgrey|over ?quota|recipient address rejected
    (mail ?box|user|recipient)( \w+){0,2} (busy|unavailable|unknown|invalid|not (found|exist|local)|doesn t exist)";

/// Matches a limit on the relay, an account error or a server fault (RFC 3463 §3.4), which servers
/// also report in the format of a recipient error.
const RELAY_HINT_PATTERN: &str = r"
    (rate)?limit|throttl|per (sec|min|hour|day)|(send|sending|sender|submission|relay|outgoing|outbound) (\w+ )?(rate|quota)|policy .*quota
    too many (e?mail|message|recipient|rcpt|connection)|your (\w+ ){0,2}(quota|account|ip)\b|you (are|re) over|authentication (is )?required|^421\b|^4\d\d 4\.3\.\d";

const SIZE_ERROR_PATTERN: &str = r"
    ^5.* (size|too (big|large))\b|^5.* message (is )?too long|^5.* [\d.]+ ?([kmg]i?b|bytes)\b|^5\d\d 5\.(2\.3|3\.4)\b";

/// Matches a transient condition, which some servers report with a 5xx code.
const TRANSIENT_PATTERN: &str = r"
    gr[ae]y ?list|postgrey|^503\b|^5.* (temporar|(try|retry) (again )?later|(internal|unexpected) (server )?error)";

/// Rows of `(class, stages, patterns)`. The first matching row applies, so specific rows precede
/// general ones. Each line is a pattern that is anchored at the start of a word and matched against
/// lowercase text without punctuation (`doesn't` is `doesn t`). `Reject` becomes a retry if the
/// reply code is not 5xx. Only unambiguous text has an upstream-wide class, because the scheduler
/// widens the scope of a refusal that recurs.
#[rustfmt::skip]
const CLASSIFICATION_TABLE: &[(RefusalClass, &[SmtpStage], &[&str])] = &[
    // RFC 3463 §3.4 defines this code as "mail system full". Bird uses it for throttling.
    (Throttle, ALL_STAGES, &[r"^452 4\.3\.1\b"]),
    // The provider is still processing an earlier attempt of this message.
    (Temporary, TRANSACTION_STAGES, &[r"idempoten\w* .*(in progress|concurrent)|concurrent idempoten"]),
    // The sender's own mailbox is full, or authentication fails repeatedly.
    (Account, ALL_STAGES, &[r"
        mailbox full .*submission|outbound ?spam|bad outbound sender
        (failed|invalid|bad) (login|auth)|failed attempts|auth\w* failures|password is (incorrect|wrong)|log ?(on|in) ?(fail|denied)"]),
    (Reconnect, ALL_STAGES, &[r"
        (mails?|emails?|messages?|transactions?|recipients|commands)( \w+){0,3} (per|in|for|on|this) (\w+ ){0,2}(session|connection)\b
        (session|connection) (message|mail|transaction) (limit|count)|reconnect|new (session|connection)\b"]),
    // A quota that resets automatically.
    (Throttle, ALL_STAGES, &[r"
        (hourly|daily|hour|day|24 ?h)( \w+){0,3} (limit|quota|allowance|max)|(limit|quota)( \w+){0,3} today
        (per|an|a|this|last|past|each|in|within) (\d+ ?|one )?(sec|second|min|minute|h|hr|hour|day)s? (\w+ ){0,5}(exceed|reach|allow|limit)
        (limit|quota|exceed|reach|max|only|too m|more than)\w* (.* )?(per|this|last|past|each) (\d+ ?|one )?(sec|second|min|minute|h|hr|hour|day)s?\b
        \d+ (e?mails|messages|recipients|rcpts|requests) (an?|in|within) (\d+ ?|one )?(sec|min|h|day)
        connection (rate|frequency)|too many (recipients|rcpts) (from|in a short)|too many recipient attempts"]),
    (Connections, ALL_STAGES, &[r"
        (too many|max\w*|number of|limit of)( \w+){0,3} (connections|sessions|clients|threads)|concurren|simultaneous
        (connection|session|thread)s? (count |number )?(limit|cap\b)|requests from your host"]),
    (Split, TRANSACTION_STAGES, &[r"
        (recipient|rcpt)s? (count|number|list) (\w+ ){0,2}(exceed|too|over|above)|(more than|at most|up to|exceeds) \d+ (recipients|rcpts)
        (too many|max\w*|number of) (\w+ )?(recipient|rcpt)|(recipients?|rcpts?) per (message|mail|email|envelope)
        (separate|another|per) transaction|rcpt (number|count)|^452 (4\.5\.3 )?recipients? limit"]),
    // The size, format, content or sender address is rejected, although the text may mention a
    // limit or authentication.
    (Reject, TRANSACTION_STAGES, &[SIZE_ERROR_PATTERN, r"
        ^5.* (too long|length|attachments?|hops?|loop|looping|headers?)\b|^5.* (spf|dkim|dmarc|virus|phishing|content)
        ^5.* (send ?as|not owned|(must|not|n t|mis) ?match|same as|domain (is )?not (authenticated|verified))"]),
    // A quota that resets only after a payment or at the start of a month.
    (Account, ALL_STAGES, &[r"
        monthly|(per|this) month|credits|credit (limit|left)|insufficient (balance|funds)|billing|payment (is )?(required|overdue)|unpaid
        upgrade your|your (\w+ )?(plan|trial|balance)\b|plan (limit|quota)|(quota|limit) .*to increase"]),
    (Throttle, ALL_STAGES, &[r"
        rate\b|ratelimit|throttl|frequen|slow down|too (fast|quickly|often)|mi stc\b|(high|unexpected|mail) volume
        too (many|much) (\w+ )?(e?mail|message|msg|request|login|auth|attempt|submission)|^\d+ 4\.7\.(28|500)\b
        (send|sender|submission|relay|outgoing|outbound|messag|e?mail|smtp|recipient)\w* ?(count |sending )?(limit|quota)
        your (\w+ ){0,2}(limit|quota)|(limit|quota) ((\w+ ){0,3}(sending|messages|e?mails)|(\w+ ){0,6}outgoing)|(sender|you) (\w+ ){0,2}(exceeded|reached)\b"]),
    // The relay's hostname, IP address, login or account is rejected.
    (Account, ALL_STAGES, &[r"
        ^5.* (helo|ehlo|client host|reverse (dns|hostname|lookup)|rdns|ptr|dnsbl|rbl|spamhaus|spamcop)\b
        ^5.* (your|sending|client|source|this|banned|blocked) (mail )?(ip|host|hostname|server)\b (\S+ ){0,6}(block|black|ban|listed|denied|reject|refus|reputation|not (allowed|permitted|authori|white))
        ^5.* (banned|blocked|(block|black)listed|unauthori[sz]ed|untrusted) (sending |sender )?(ip|host|client)\b
        ^5.* (ip|ip address) (\S+ ){0,4}(blocked|(block|black)listed|banned|listed|not (allowed|permitted|authori|white))
        ^53[0458]\b|(un)?authenticat|auth\b|not logged in|log ?in (first|required)|credentials|api (key|token)
        starttls (first|is required|required)|must issue|(tls|encryption) (is )?required|unauthori[sz]ed ip|tenant has exceeded
        relay\w* (\w+ ){0,2}(denied|not (permitted|allowed))|(unable|not (permitted|allowed)) to relay
        (your|smtp|sender|sending) (\w+ )?(account|access) .*(suspend|disabl|block|lock|activ|review|approv|expir|clos|restrict|frozen)
        (sending|outgoing mail|outbound mail) (\w+ ){0,4}(paused|suspended|disabled|blocked|denied)|activate your|unusual (\w+ )?(activity|amount)
        domain (is not allowed to send|has been disabled)|compromised"]),
    // At RCPT, the same text would refer to the recipient's account.
    (Account, NON_RCPT_STAGES, &[r"(account|tenant) (\w+ ){0,3}(suspend|disabl|deactiv|inactiv|block|lock|ban|paus|frozen|review|approv)"]),
    (Split, &[Rcpt], &[r"^\d+ \d\.5\.3\b"]),
    (Reconnect, TRANSACTION_STAGES, &[r"^4.* (idle|(session|connection|command) (timeout|timed out|expired)|timeout (waiting|exceeded|closing))"]),
    // A transient fault, a quota or limit of unknown scope, or a 421 that reconnecting would not
    // resolve.
    (Temporary, ALL_STAGES, &[TRANSIENT_PATTERN, r"
        quota|limits? (\w+ ){0,3}(exceeded|reached)|(exceeded|reached) (\w+ ){0,3}limit|^45\d 4\.3\.\d|^421 .*(spam|suspicious|reputation|defer|busy)"]),
];

/// Compiles a regex that matches any line of `patterns`. Anchoring at the start of a word makes
/// matching several times faster.
fn compile_alternation(patterns: &[&str]) -> Regex {
    let lines: Vec<_> = patterns
        .iter()
        .flat_map(|text| text.trim().lines())
        .map(str::trim)
        .collect();
    let pattern = format!(r"\b{{start}}(?:{})", lines.join("|").replace('(', "(?:"));
    Regex::new(&pattern).expect("the table holds valid patterns")
}

/// Replaces the punctuation in `text` with spaces. Preserves the dots inside an enhanced status
/// code, and expands the slash in `100/hour` to `per`.
fn strip_punctuation(text: &str) -> String {
    let text = text.replace('/', " per ");
    let tokens = text
        .split(|c: char| !c.is_alphanumeric() && c != '.')
        .map(|word| word.trim_matches('.'));
    tokens
        .filter(|word| !word.is_empty())
        .collect::<Vec<_>>()
        .join(" ")
}
