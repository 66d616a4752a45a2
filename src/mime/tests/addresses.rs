//! Tests of address syntax, wildcard patterns, sender rewriting, aliases and DSN routing.

use super::*;

#[test]
fn is_address_accepts_only_command_safe_addresses() {
    for valid_address in [
        "a@b",
        "o'neil+x@example.com",
        r#""a \"b"@example.com"#,
        "zoë@bücher.example",
        "a@[IPv6:::1]",
    ] {
        assert!(is_address(valid_address), "{valid_address}");
    }
    for invalid_address in [
        "",
        "root",
        "@b",
        "a@",
        "a b@c",
        "a@b> X=1",
        "a@b\r\n",
        "a@b@c",
        "a@b..c",
        r#""a"b"@c"#,
        r#""a\"@c"#,
    ] {
        assert!(!is_address(invalid_address), "{invalid_address}");
    }
}

#[test]
fn ascii_conversion_encodes_domain_and_rejects_non_ascii_local_part() {
    assert_eq!(
        convert_address_to_ascii("Jo@bücher.example").unwrap(),
        "Jo@xn--bcher-kva.example"
    );
    assert_eq!(convert_address_to_ascii("").unwrap(), "");
    assert_eq!(
        convert_address_to_ascii("zoë@example.com"),
        Err(MessageError::NeedsSmtpUtf8)
    );
    assert_eq!(
        convert_address_to_ascii("a@b\u{ff1e}c"),
        Err(MessageError::NeedsSmtpUtf8)
    );
}

#[test]
fn pattern_matches_entire_address_case_insensitively() {
    let is_match = |pattern: &str, address| {
        pattern
            .parse::<WildcardPattern>()
            .unwrap()
            .is_match(address)
    };
    assert!(
        is_match("*@Example.com", "App@example.COM")
            && is_match("*", "")
            && is_match("a*@*.org", "ab@c.org")
    );
    assert!(!is_match("*@example.com", "a@example.com.evil") && !is_match("a@b.org", "a@b.org.uk"));
    assert!(!is_match("a@b*b", "a@b"));
}

#[test]
fn invalid_pattern_and_rewrite_errors_suggest_correction() {
    for invalid_pattern in ["example.com", "@example.com"] {
        assert!(
            invalid_pattern
                .parse::<WildcardPattern>()
                .unwrap_err()
                .to_string()
                .ends_with("write \"*@example.com\"")
        );
    }
    assert!("*@a.org, *@b.org".parse::<WildcardPattern>().is_err());
    assert!(
        toml::from_str::<RewriteConfig>("from = 'root'")
            .unwrap_err()
            .message()
            .contains("not an address")
    );
    assert!(toml::from_str::<RewriteConfig>("from = 'a@b'\nkept = []").is_err());
}

#[test]
fn rewrite_sender_replaces_addresses_not_in_keep_list() {
    let (with_rewrite, without_rewrite) = (
        build_addressing_config(),
        AddressingConfig {
            rewrite: None,
            ..build_addressing_config()
        },
    );
    let senders = ["app@example.com", "a@other.org", "root", ""];
    let from = "noreply@example.com";
    assert_eq!(
        senders.map(|sender| with_rewrite.rewrite_sender(sender)),
        ["app@example.com", from, from, from]
    );
    assert_eq!(
        senders.map(|sender| without_rewrite.rewrite_sender(sender)),
        ["app@example.com", "a@other.org", "root@relay.test", ""]
    );
}

#[test]
fn resolve_alias_matches_local_name_then_catch_all() {
    let mut addressing = build_addressing_config();
    assert!(
        [
            "root",
            "a@LocalHost",
            "a@localhost.localdomain",
            "a@RELAY.test"
        ]
        .iter()
        .all(|address| addressing.is_local(address))
    );
    assert!(!addressing.is_local("a@sub.relay.test"));
    assert_eq!(
        addressing.resolve_alias("Root@localhost").unwrap(),
        ["a@example.net", "b@example.net"]
    );
    assert_eq!(addressing.resolve_alias("www"), None);
    addressing
        .aliases
        .insert("*".into(), vec!["all@example.net".into()]);
    assert_eq!(
        addressing.resolve_alias("www").unwrap(),
        ["all@example.net"]
    );
}

#[test]
fn dsn_route_targets_sender_or_falls_back_to_postmaster() {
    let build_route = |from: &str, to: &str| Some((from.to_owned(), vec![to.to_owned()]));
    let mut addressing = build_addressing_config();
    assert_eq!(
        addressing.resolve_dsn_route("app@example.com"),
        build_route("noreply@example.com", "app@example.com")
    );
    assert_eq!(
        addressing.resolve_dsn_route("a@other.org"),
        build_route("noreply@example.com", "pm@example.net")
    );
    assert_eq!(addressing.resolve_dsn_route(""), None);
    addressing.rewrite = None;
    assert_eq!(
        addressing.resolve_dsn_route("a@other.org"),
        build_route("a@other.org", "a@other.org")
    );
    assert_eq!(
        addressing.resolve_dsn_route("root"),
        build_route("pm@example.net", "pm@example.net")
    );
    addressing.aliases.clear();
    assert_eq!(addressing.resolve_dsn_route("root"), None);
}

#[test]
fn format_mailbox_prevents_header_injection() {
    assert_eq!(format_mailbox("", "a@b"), "<a@b>");
    assert_eq!(
        format_mailbox("Doe, J\r\nBcc: x", "a@b>"),
        "\"Doe, J  Bcc: x\" <a@b>"
    );
    let message = format!("From: {}\r\n\r\n", format_mailbox("Zoë", "a@b"));
    assert_valid_7bit_message(message.as_bytes());
    assert_eq!(
        parse_message(message.as_bytes())
            .from()
            .unwrap()
            .first()
            .unwrap()
            .name(),
        Some("Zoë")
    );
}

#[test]
fn list_authors_keeps_unusual_addresses() {
    for (value, expected) in [
        ("a@x.org, b\u{1}@y.org", &["a@x.org", "b\u{1}@y.org"][..]),
        ("B <b@y\0.org>, A <a@x.org>", &["b@y\0.org", "a@x.org"]),
        ("\u{7f}\u{10ff0a}@x.org", &["\u{7f}\u{10ff0a}@x.org"]),
        (r#""a b"@x.org"#, &[r#""a b"@x.org"#]),
        (r#"A <"a\"b"@x.org>"#, &[r#""a\"b"@x.org"#]),
        ("root", &["root"]),
    ] {
        let content = format!("From: {value}\r\n\r\n");
        let header = MessageHeader::parse_stored_header(content.as_bytes());
        assert_eq!(header.list_authors(), expected, "{value:?}");
    }
}
