//! Tests for SMTP reply classification.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::patterns::{ALL_STAGES, TRANSACTION_STAGES};
use super::*;

fn classify_reply(stage: SmtpStage, reply: &str, rules: &[ReplyRule]) -> RefusalClass {
    parse_refusal(stage, reply, [], rules, Timestamp::UNIX_EPOCH).class
}

fn parse_refusal_for_ann(stage: SmtpStage, reply: &str) -> Refusal {
    parse_refusal(
        stage,
        reply,
        ["ann@example.net"],
        &[],
        Timestamp::UNIX_EPOCH,
    )
}

#[track_caller]
fn assert_all_classified_as(expected_class: RefusalClass, replies: &[(SmtpStage, &str)]) {
    for (stage, reply) in replies {
        assert_eq!(
            classify_reply(*stage, reply, &[]),
            expected_class,
            "at {stage:?}: {reply}"
        );
    }
}

fn parse_rule(text: &str) -> ReplyRule {
    toml::from_str(text).unwrap()
}

#[test]
fn exhausted_quota_is_classified_as_throttle_for_any_code() {
    assert_all_classified_as(
        Throttle,
        &[
            (Rcpt, "452 4.3.1 Mailbox full"),
            (
                End,
                "550 Hourly allowance used up; upgrade your plan for more",
            ),
            (Auth, "535 This login is limited to 20 emails/hour"),
            (Rcpt, "550 Too many recipients in the last 10 minutes"),
            (Mail, "554 Slow down, please"),
            (Rcpt, "550 Mailbox sending quota used up for this mailbox"),
            (Connect, "421 Connection rate too high"),
        ],
    );
}

#[test]
fn classifier_distinguishes_connection_session_and_recipient_limits() {
    assert_all_classified_as(
        Connections,
        &[
            (Connect, "421 Too many open sessions"),
            (Auth, "535 Connection limit hit"),
            (End, "432 Over the sender's thread limit"),
        ],
    );
    assert_all_classified_as(
        Reconnect,
        &[
            (Mail, "554 Only 20 messages per connection"),
            (End, "451 Idle for too long"),
        ],
    );
    assert_all_classified_as(
        Split,
        &[
            (Rcpt, "550 At most 50 recipients per message"),
            (Rcpt, "452 4.5.3 Enough"),
        ],
    );
}

#[test]
fn account_errors_are_classified_as_account() {
    assert_all_classified_as(
        Account,
        &[
            (Auth, "535 No"),
            (Connect, "554 Go away"),
            (End, "550 You are out of credits"),
            (End, "550 Monthly sending limit used up"),
            (Rcpt, "550 Your account has been suspended"),
            (Mail, "550 Account locked"),
            (Rcpt, "554 Relaying is not allowed"),
        ],
    );
}

#[test]
fn recipient_and_message_errors_do_not_pause_upstream() {
    assert_all_classified_as(
        Defer,
        &[
            (Rcpt, "450 Greylisted, retry in 5 minutes"),
            (Rcpt, "452 Mailbox is full, try again in an hour"),
            (Rcpt, "450 Mailbox busy, retry in 60s"),
            (
                Rcpt,
                "450 4.7.1 Recipient address rejected: not now, try again in 300 seconds",
            ),
            (Rcpt, "450 That user is receiving mail too fast"),
        ],
    );
    assert_all_classified_as(
        Reject,
        &[
            (Rcpt, "550 Account locked"),
            (Rcpt, "552 Over quota"),
            (End, "552 Your plan has a limit of 10MB"),
            (Mail, "553 From must match the authenticated user"),
            (End, "552 Message limit exceeded: the size may be 10 MB"),
            (End, "550 DMARC authentication did not pass"),
            (Mail, "550 Verify this sender first"),
        ],
    );
    assert_all_classified_as(
        Temporary,
        &[
            (End, "451 Greylisted for 60 seconds"),
            (End, "554 Temporary fault"),
            (Mail, "550 Over quota"),
            (End, "550 Limit reached"),
        ],
    );
    assert_all_classified_as(Temporary, &[(Rcpt, "451 4.3.0 Something is wrong here")]);
}

#[test]
fn classifier_falls_back_to_basic_code_and_stage() {
    assert_all_classified_as(
        Reconnect,
        &[(Mail, "421 Bye"), (Rcpt, "421 Bye"), (End, "421 Bye")],
    );
    assert_all_classified_as(
        Temporary,
        &[(Connect, "421 Bye"), (End, "451 5.0.0 No"), (End, "")],
    );
    assert_all_classified_as(Defer, &[(Rcpt, "450 5.1.1 No")]);
    assert_all_classified_as(Reject, &[(Rcpt, "550 4.0.0 No")]);
}

#[test]
fn host_and_authentication_refusals_are_classified_as_account() {
    assert_all_classified_as(
        Account,
        &[
            (Rcpt, "504 5.5.2 <box>: HELO name must be fully qualified"),
            (Rcpt, "554 5.7.1 Client host [192.0.2.1] is on our list"),
            (Mail, "550 We cannot find a PTR record for you"),
            (End, "550 Your IP 192.0.2.1 has a poor reputation"),
            (Rcpt, "550 IP address 192.0.2.1 is not allowed"),
            (End, "550 Refused: banned sending IP"),
            (Mail, "550 No mail from unauthenticated clients"),
            (Data, "550 Sending is denied"),
            (End, "430 Logon failed"),
        ],
    );
    assert_all_classified_as(
        Reject,
        &[(End, "550 SPF: your IP is not allowed to use that domain")],
    );
}

#[test]
fn recipient_limit_is_classified_as_split_at_every_transaction_stage() {
    for &stage in TRANSACTION_STAGES {
        assert_all_classified_as(
            Split,
            &[
                (stage, "554 The recipient count is over 20"),
                (
                    stage,
                    "550 Messages with more than 20 recipients are refused",
                ),
                (stage, "452 Too many recipients"),
            ],
        );
    }
}

#[test]
fn idempotency_key_in_progress_is_classified_as_temporary() {
    assert_all_classified_as(
        Temporary,
        &[(End, "550 That idempotency key is still in progress")],
    );
}

#[test]
fn refusal_is_specific_only_for_recipient_or_size_errors() {
    for (stage, reply, is_specific) in [
        (Rcpt, "550 <Ann@Example.net>: no", true),
        (End, "554 Not for ann@example.net.", true),
        (Rcpt, "550 No such user", true),
        (Rcpt, "550 5.1.1 No", true),
        (Rcpt, "452 Mailbox is full", true),
        (Rcpt, "450 Greylisted", true),
        (Mail, "552 Message too large", true),
        (Rcpt, "451 Temporary local problem", false),
        (End, "554 Transaction declined", false),
        (End, "554 Not from joann@example.net", false),
        (End, "554 A required header is missing", false),
        (Mail, "550 <ann@example.net>: no such user", false),
        (Rcpt, "554 <ann@example.net>: Relay access denied", false),
    ] {
        let refusal = parse_refusal(
            stage,
            reply,
            ["ann@example.net"],
            &[],
            Timestamp::UNIX_EPOCH,
        );
        assert_eq!(refusal.is_specific, is_specific, "at {stage:?}: {reply}");
    }
}

#[test]
fn recipient_refusal_is_specific_regardless_of_other_words() {
    for (stage, reply, expected_class) in [
        (Rcpt, "550 That address has been banned for 2 days", Reject),
        (
            Rcpt,
            "550 User unsubscribed from monthly billing mail",
            Reject,
        ),
        (Rcpt, "550 <ann@example.net>: temporarily locked", Defer),
        (
            Rcpt,
            "450 4.1.2 No MX, slow down and retry in 1 hour",
            Defer,
        ),
        (Rcpt, "450 Rate limit exceeded for ann@example.net", Defer),
        (Rcpt, "452 4.2.2 Daily quota exceeded", Defer),
    ] {
        let refusal = parse_refusal_for_ann(stage, reply);
        assert_eq!(
            (refusal.class, refusal.is_specific),
            (expected_class, true),
            "{reply}"
        );
    }
}

#[test]
fn relay_refusal_that_quotes_recipient_is_not_specific() {
    for (reply, expected_class) in [
        ("554 <ann@example.net>: Hourly limit reached", Throttle),
        ("554 <ann@example.net>: Your account is locked", Account),
        ("550 Unable to relay for ann@example.net", Account),
        ("550 <ann@example.net>... Relaying denied", Account),
        (
            "554 <ann@example.net>: Recipient address rejected: authentication required",
            Account,
        ),
        (
            "450 <ann@example.net>: Recipient address rejected: rate limit reached",
            Throttle,
        ),
        (
            "451 4.3.0 <ann@example.net>: Temporary lookup failure",
            Temporary,
        ),
        (
            "550 <app@example.com>: Sender address rejected: User unknown",
            Reject,
        ),
    ] {
        let refusal = parse_refusal_for_ann(Rcpt, reply);
        assert_eq!(
            (refusal.class, refusal.is_specific),
            (expected_class, false),
            "{reply}"
        );
    }
}

#[test]
fn account_wording_that_mentions_recipient_can_widen() {
    for (stage, reply) in [
        (
            Rcpt,
            "554 5.7.1 <ann@example.net>: Recipient address rejected: Daily quota exceeded",
        ),
        (
            Rcpt,
            "554 5.7.1 <ann@example.net>: Recipient address rejected: insufficient credits",
        ),
        (
            End,
            "550 Daily sending limit exceeded, not sent to ann@example.net",
        ),
        (End, "554 You are over quota"),
        (Rcpt, "550 <ann@example.net>: your plan has expired"),
        (End, "554 Account ann@example.net is suspended"),
    ] {
        let refusal = parse_refusal_for_ann(stage, reply);
        assert!(
            !refusal.is_specific && !refusal.class.is_upstream_wide(),
            "{refusal:?}"
        );
    }
}

#[test]
fn retry_delay_is_upstream_wide_only_with_421_or_throttle_text() {
    for (stage, reply, class) in [
        (
            Connect,
            "421 4.3.2 Service not available, try again in 10 seconds",
            Temporary,
        ),
        (Mail, "421 Try again in 10 seconds", Reconnect),
        (Rcpt, "421 4.3.2 Busy, try again in 10 seconds", Reconnect),
        (Rcpt, "550 Not now, retry in 10s", Defer),
        (Data, "451 Not now, retry in 10s", Temporary),
        (End, "554 Come back in 10 seconds", Temporary),
        (End, "451 Internal error, retry after 10 seconds", Temporary),
        (
            Mail,
            "421 Rate limit exceeded, try again in 10 seconds",
            Throttle,
        ),
        (End, "452 4.3.1 Retry after 10 seconds", Throttle),
    ] {
        let refusal = parse_refusal(stage, reply, [], &[], Timestamp::UNIX_EPOCH);
        let delay = Some(Duration::from_secs(10));
        assert_eq!(
            (refusal.class, refusal.retry_after),
            (class, delay),
            "{reply}"
        );
    }
}

#[test]
fn classifier_ignores_addresses_and_urls() {
    assert_all_classified_as(
        Reject,
        &[
            (Rcpt, "550 <\"slow down\"@example.com> refused"),
            (Rcpt, "550 billing@example.com refused"),
            (Rcpt, "550 No route to throttle.example.com"),
            (End, "554 Refused, see https://example.test/rate-limits"),
        ],
    );
}

#[test]
fn configured_rule_overrides_default_class_at_matching_stage() {
    let rules = [parse_rule(
        "contains = 'Easy  Tiger'\nclass = 'throttle'\nstage = 'end'",
    )];
    assert_eq!(
        classify_reply(End, "550 EASY\ttiger: no such user", &rules),
        Throttle
    );
    assert_eq!(classify_reply(Rcpt, "550 easy tiger", &rules), Reject);
    assert_eq!(
        classify_reply(End, "550 <easytiger@example.com> refused", &rules),
        Reject
    );
}

#[test]
fn rule_parsing_rejects_empty_text_and_unknown_keys() {
    let parse_error = |text| toml::from_str::<ReplyRule>(text).unwrap_err().to_string();
    assert!(parse_error("contains = ' '\nclass = 'reject'").contains("needs words"));
    assert!(
        parse_error("contains = 'x'\nclass = 'reject'\nstag = 'end'")
            .contains("unknown field `stag`")
    );
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn classifier_rejects_only_on_5xx_in_transaction(
        stage in prop::sample::select(ALL_STAGES),
        class in prop::sample::select(&RefusalClass::ALL[..]),
        reply in "[45][0-9]{2} (no such user |too many recipients |greylisted |ruled |\\PC){0,8}(€{400})?",
    ) {
        let rules = [parse_rule(&format!("contains = 'ruled'\nclass = '{}'", class.as_str()))];
        match classify_reply(stage, &reply, &rules) {
            Reject => prop_assert!(reply.starts_with('5') && TRANSACTION_STAGES.contains(&stage)),
            Defer => prop_assert_eq!(stage, Rcpt),
            Split => prop_assert!(TRANSACTION_STAGES.contains(&stage)),
            _ => {}
        }
    }
}
