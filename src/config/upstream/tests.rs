//! Tests for upstream validation and presets.

use std::path::Path;

use crate::config::{Config, ConfigError, UpstreamConfig};

fn parse_upstream(settings: &str) -> Result<UpstreamConfig, ConfigError> {
    let text = format!("[[upstream]]\n{}", settings.replace("; ", "\n"));
    Ok(Config::from_toml(&text, Path::new("config.toml"))?
        .upstreams
        .remove(0))
}

const BIRD_SETTINGS: &str = "provider = 'bird'; region = 'eu1'; password_file = 'key'";

#[test]
fn preset_resolves_api_url() {
    for (settings, expected_url) in [
        (BIRD_SETTINGS, "https://eu1.platform.bird.com/"),
        (
            "provider = 'ses'; region = 'eu-west-1'",
            "https://email.eu-west-1.amazonaws.com/",
        ),
        (
            "provider = 'mailgun'; domain = 'mg.example.com'; password_file = 'key'",
            "https://api.mailgun.net/",
        ),
    ] {
        let upstream = parse_upstream(&format!("{settings}; transport = 'HTTPS'")).unwrap();
        assert_eq!(
            upstream
                .resolve_api_url(upstream.api.as_ref().unwrap())
                .unwrap()
                .as_str(),
            expected_url
        );
        assert!(!upstream.has_unused_batch_support());
    }
    assert!(
        parse_upstream(BIRD_SETTINGS)
            .unwrap()
            .has_unused_batch_support()
    );
}

#[test]
fn reserve_parses_percentage() {
    let parse_reserve = |settings| {
        parse_upstream(&format!("{BIRD_SETTINGS}; {settings}"))
            .unwrap()
            .reserve
    };
    assert_eq!(
        ["", "reserve = '0%'", "reserve = ' 25 % '"].map(parse_reserve),
        [0.1, 0.0, 0.25]
    );
}

#[test]
fn gmail_and_resend_presets_set_max_message_size() {
    let get_max_message_size = |name| {
        parse_upstream(&format!(
            "provider = '{name}'; username = 'u'; password_file = 'key'"
        ))
        .unwrap()
        .max_message_size
    };
    assert_eq!(
        ["gmail", "resend"].map(get_max_message_size),
        [Some(35_882_577), Some(40_000_000)]
    );
}

#[test]
fn upstream_validation_rejects_invalid_settings_with_hint() {
    for (settings, expected_hint) in [
        (
            &*format!("{BIRD_SETTINGS}; reserve = 0.1"),
            "such as \"10%\"",
        ),
        (
            &format!("{BIRD_SETTINGS}; reserve = '100%'"),
            "such as \"10%\"",
        ),
        (
            &format!("{BIRD_SETTINGS}; api_url = 'http://api.example.com'"),
            "only for localhost",
        ),
        (
            &format!("{BIRD_SETTINGS}; api_url = 'https://me:secret@api.example.com'"),
            "no login",
        ),
        (
            "address = 'smtp.example.com'; transport = 'https'",
            "bird, ses, microsoft365, resend, mailgun",
        ),
        (
            "provider = 'bird'; transport = 'https'",
            "add `password_file`",
        ),
        ("provider = 'ses'; transport = 'https'", "needs a region"),
        (
            "provider = 'mailgun'; transport = 'https'; password_file = 'key'",
            "sending domain",
        ),
        (
            "provider = 'resend'; password_file = 'key'; track_opens = false",
            "does not support `track_opens`",
        ),
        (
            "provider = 'microsoft365'; transport = 'https'; username = 'u'; password_file = 'key'",
            "does not accept a password",
        ),
    ] {
        let error = parse_upstream(settings).unwrap_err().message;
        assert!(error.contains(expected_hint), "{settings}: {error}");
    }
}
