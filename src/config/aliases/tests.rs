//! Tests for alias parsing and expansion.

use crate::config::{Config, ConfigError};

fn load_config_with_aliases(file_text: &str, table: &str) -> Result<Config, ConfigError> {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("aliases"), file_text).unwrap();
    let text = format!(
        "hostname = 'web1'\naliases_file = 'aliases'\n[[upstream]]\naddress = 'example.com'\n[aliases]\n{table}"
    );
    Config::from_toml(&text, &directory.path().join("config.toml"))
}

fn format_alias_targets(config: &Config, name: &str) -> Option<String> {
    Some(config.addressing.resolve_alias(name)?.join(" "))
}

#[test]
fn aliases_expand_chains_subaddresses_and_dev_null() {
    let file_text = "\u{feff}# Comment\r\nPostmaster:\troot\r\nroot: admins+root@web1, # who\r\n\t b@example.net\r\n\r\n\
                admins : a@example.net b@example.net\r  nobody: /dev/null\r\nroot+disk: d@example.net\r\nwww: x@example.net";
    let config = load_config_with_aliases(file_text, "www = 'nobody'").unwrap();
    for (name, expected) in [
        ("postmaster@localhost", Some("a@example.net b@example.net")),
        ("root+cron", Some("a@example.net b@example.net")),
        ("root+disk", Some("d@example.net")),
        ("nobody", Some("")),
        ("www", Some("")),
        ("other", None),
    ] {
        assert_eq!(
            format_alias_targets(&config, name).as_deref(),
            expected,
            "{name}"
        );
    }
    assert!(config.alias_warnings.is_empty());
}

#[test]
fn unresolved_alias_warns_without_discarding_mail() {
    let file_text =
        "postmaster: alice\nroot: \\root, ops@example.net\na: b\nb: a\nc: /dev/null, alice\n";
    let config = load_config_with_aliases(file_text, "").unwrap();
    assert_eq!(
        format_alias_targets(&config, "root").unwrap(),
        "ops@example.net"
    );
    for name in ["postmaster", "a", "b", "c"] {
        assert_eq!(format_alias_targets(&config, name), None, "{name}");
    }
    let warnings = config.collect_warnings().join("\n");
    assert!(
        warnings.contains("aliases:2: \"root\" gets no mail"),
        "{warnings}"
    );

    let config = load_config_with_aliases(file_text, "'*' = 'all@example.net'").unwrap();
    assert_eq!(
        format_alias_targets(&config, "postmaster").unwrap(),
        "all@example.net"
    );
}

#[test]
fn aliases_file_rejects_invalid_entries_with_line_number() {
    let chain = (0..40).map(|index| format!("a{index}: a{}\n", index + 1));
    for (entry, line, expected_message) in [
        (
            "tickets: \"|/usr/bin/rt --queue x\"",
            2,
            "pipes mail to a program",
        ),
        (
            "log: ops@example.net,\n  /var/mail/log",
            2,
            "the file \"/var/mail/log\"",
        ),
        ("list: :include:/etc/list", 2, ":include:"),
        ("root: other@example.net", 2, "aliases:1; remove one"),
        ("www ops@example.net", 2, "a colon"),
        ("www:", 2, "a colon"),
        ("www: ops@", 2, "neither an address"),
        (&chain.collect::<String>(), 34, "shorten the chain"),
    ] {
        let error =
            load_config_with_aliases(&format!("root: ops@example.net\n{entry}"), "").unwrap_err();
        let is_at_line = error.origin.ends_with(&format!("aliases:{line}"));
        assert!(
            is_at_line && error.message.contains(expected_message),
            "{error}"
        );
    }
}
