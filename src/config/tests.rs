//! Tests for loading the configuration from files and environment variables.

use secrecy::ExposeSecret;

use super::*;

const MINIMAL_UPSTREAM: &str = "[[upstream]]\naddress = \"smtp.example.com\"\n";

fn parse_config(text: &str) -> Result<Config, ConfigError> {
    Config::from_toml(text, Path::new("/etc/relay/config.toml"))
}

#[test]
fn minimal_config_applies_defaults() {
    let config = parse_config(MINIMAL_UPSTREAM).unwrap();
    let upstream = &config.upstreams[0];
    assert_eq!(
        (upstream.port, upstream.tls, upstream.connections),
        (587, TlsMode::Starttls, 4)
    );
    let endpoints: Vec<_> = config
        .listeners
        .iter()
        .map(|listener| listener.endpoint.to_string())
        .collect();
    assert_eq!(endpoints, ["127.0.0.1:2525", "[::1]:2525"]);
    assert_eq!(
        (config.max_message_size, config.retry),
        (25_000_000, RetryConfig::default())
    );
}

#[test]
fn config_error_includes_line_number_and_hint() {
    for (lines, expected_line, expected_hint) in [
        (
            "adress = \"x\"",
            3,
            "expected one of `provider`, `name`, `address`",
        ),
        ("limits = [\"9/s\", \"fast\"]", 3, "\"fast\": a limit needs"),
        ("tls = \"ssl\"", 3, "\"starttls\", \"implicit\", \"none\""),
        ("connections = 0", 3, "from 1 to 200"),
        ("connections = \"4\"", 3, "a non-negative integer"),
        ("name\u{a0}= \"x\"", 3, "no-break space"),
        ("name = “x”", 3, "straight quotes"),
        ("```", 3, "code fence"),
        ("failover_after = 30", 3, "\"30s\""),
        ("max_message_size = 25", 3, "\"25MB\""),
        ("username = \"me\"", 1, "add `password_file`"),
        (
            "tls = \"none\"\nusername = \"me\"\npassword_file = \"key\"",
            1,
            "in cleartext",
        ),
        ("provider = \"pigeon\"", 3, "choose from bird, ses"),
        ("[listen]\naddress = \"127.0.0.1:25\"", 3, "double brackets"),
        ("[[listen]]\naddress = \"0.0.0.0:25\"", 3, "open relay"),
        (
            "[[listen]]\naddress = \"[::]:25\"\nnetworks = [\"0.0.0.0/1\"]",
            5,
            "admits untrusted clients",
        ),
        (
            "[[listen]]\naddress = \"[::]:25\"\nnetworks = [\"::/0\"]",
            5,
            "admits untrusted clients",
        ),
        (
            "[[listen]]\nlogins = { app = \"plain\" }",
            4,
            "hash-password",
        ),
        ("[[listen]]\ntls = \"implicit\"", 3, "certificate_file"),
        ("[aliases]\nroot = \"ops\"", 4, "ops@example.net"),
        (
            "[[upstream]]\nprovider = \"mailgun\"\nregion = \"eu\"",
            3,
            "set `address`",
        ),
        (MINIMAL_UPSTREAM, 3, "its own `name`"),
    ] {
        let error = parse_config(&format!("{MINIMAL_UPSTREAM}{lines}"))
            .unwrap_err()
            .to_string();
        assert!(
            error.starts_with(&format!("/etc/relay/config.toml:{expected_line}: "))
                && error.contains(expected_hint),
            "{error}"
        );
    }
}

#[test]
fn presets_load_and_set_limits_only_for_fixed_quotas() {
    for Preset {
        name,
        quota_hint,
        region_example,
        ..
    } in Preset::list_presets()
        .iter()
        .filter(|preset| preset.has_address())
    {
        let region = if region_example.is_some() {
            "region = 'eu1'"
        } else {
            ""
        };
        let text = format!(
            "[[upstream]]\nprovider = {name:?}\n{region}\nusername = \"u\"\npassword_file = \"k\""
        );
        let upstream = &parse_config(&text).unwrap().upstreams[0];
        assert_eq!((&upstream.name, upstream.tls), (name, TlsMode::Starttls));
        assert_eq!(upstream.limits.is_empty(), quota_hint.is_some(), "{name}");
    }
}

#[test]
fn config_and_secret_files_accept_bom_crlf_and_utf16() {
    let encode_utf16 = |text: &str| {
        format!("\u{feff}{text}")
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect()
    };
    let encoders: [fn(&str) -> Vec<u8>; 3] = [
        |text| text.into(),
        |text| format!("\u{feff} {}\r\n", text.replace('\n', " \r\n")).into(),
        encode_utf16,
    ];
    for encode in encoders {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("config.toml");
        std::fs::write(
            &path,
            encode("[[upstream]]\nprovider = \"Bird\"\npassword_file = \"key\"\n"),
        )
        .unwrap();
        std::fs::write(directory.path().join("key"), encode("bk_us1_secret\n")).unwrap();
        let config = Config::load_config(Some(&path)).unwrap();
        let Some((_, UpstreamCredentials::Password(key))) = &config.upstreams[0].login else {
            panic!()
        };
        assert_eq!(key.read_secret().unwrap().expose_secret(), "bk_us1_secret");
        assert_eq!(
            config.upstreams[0].resolve_host().unwrap(),
            "us1.smtp.bird.com"
        );
        assert_eq!(config.max_message_size, 20_000_000);
    }
}

#[test]
fn environment_variables_are_parsed_and_validated() {
    let config = load_config_from_variables(&[
        ("UPSTREAM_PROVIDER", "bird"),
        ("UPSTREAM_PASSWORD", "bk_eu1_secret"),
        ("UPSTREAM_LIMITS", "10/s,1,000/hour"),
        ("UPSTREAM_CONNECTIONS", "2"),
        ("LISTEN_ADDRESS", "0.0.0.0:25"),
        ("LISTEN_NETWORKS", "10.0.0.0/8,172.16.0.0/12"),
        ("SPOOL", "/spool"),
        ("PORT_25_TCP", "tcp://10.0.0.1:25"),
    ])
    .unwrap();
    let upstream = &config.upstreams[0];
    assert_eq!(
        upstream
            .limits
            .iter()
            .map(|limit| limit.quota)
            .collect::<Vec<_>>(),
        [10, 1000]
    );
    assert_eq!(
        (
            upstream.connections,
            upstream.resolve_host().unwrap().as_str()
        ),
        (2, "example.com")
    );
    assert_eq!(
        (config.listeners[0].networks.len(), config.spool.to_str()),
        (2, Some("/spool"))
    );
    let error =
        load_config_from_variables(&[("UPSTREAM_ADDRESS", "example.com"), ("UPSTREAM_TLS", "yes")])
            .unwrap_err();
    assert_eq!(error.origin, "SMTP_PACER_UPSTREAM_TLS");
}

const PASSWORD_HASH: &str = "$argon2id$v=19$m=7168,t=5,p=1$UtJC3rAiHhQutXT8Bj8kNg$wI/+tm0uUk2iOGUPz9nwKeS/bt8THeKy2guKO49Xl0A";

fn load_config_from_variables(variables: &[(&str, &str)]) -> Result<Config, ConfigError> {
    let address = [("UPSTREAM_ADDRESS", "example.com")];
    let variables = address.iter().chain(variables);
    let variables =
        variables.map(|(name, value)| (format!("SMTP_PACER_{name}").into(), value.into()));
    Config::from_source(&environment::ConfigVariables::from_environment(variables).to_source()?)
}

#[test]
fn environment_ignores_kubernetes_service_variables() {
    for service in ["", "METRICS_", "REDIS_", "UPSTREAM_", "SHARED_"] {
        for (name, value) in [
            ("SERVICE_HOST", "10.0.0.1"),
            ("SERVICE_PORT", "9525"),
            ("SERVICE_PORT_HTTP", "9525"),
            ("PORT", "tcp://10.0.0.1:9525"),
            ("PORT_9525_TCP", "tcp://10.0.0.1:9525"),
            ("PORT_9525_TCP_ADDR", "10.0.0.1"),
        ] {
            let config =
                load_config_from_variables(&[(&format!("{service}{name}"), value)]).unwrap();
            assert!(config.metrics.is_none());
        }
    }
    let error = load_config_from_variables(&[("UPSTREAM_PORT", "587")]).unwrap_err();
    assert_eq!(error.origin, "SMTP_PACER_UPSTREAM_PORT");
}

#[test]
fn secrets_logins_and_senders_load_from_variables_or_files() {
    let directory = tempfile::tempdir().unwrap();
    let logins = format!("shop:{PASSWORD_HASH}\r\n# The blog\r\nblog : {PASSWORD_HASH}\r\n");
    let inline_variables = [
        ("UPSTREAM_OAUTH_CLIENT_SECRET", "one"),
        ("UPSTREAM_OAUTH_REFRESH_TOKEN", "two"),
        ("WEBHOOK_SECRET", "three"),
        ("SHARED_PASSWORD", "four"),
        ("LISTEN_LOGINS", &logins),
        ("METRICS_LOGINS", &logins),
        ("SENDERS", "[\n{ name = 'shop', logins = 'shop' },\n]"),
    ];
    let write_variable_file = |(name, text): (&str, &str)| {
        let path = directory.path().join(name);
        let text = if name == "SENDERS" {
            "[[sender]]\nname = 'shop'\nlogins = 'shop'"
        } else {
            text
        };
        std::fs::write(&path, text).unwrap();
        (format!("{name}_FILE"), path.display().to_string())
    };
    let file_variables = inline_variables.map(write_variable_file);
    let file_variables = file_variables
        .each_ref()
        .map(|(name, path)| (name.as_str(), path.as_str()));
    let common_variables = [
        ("UPSTREAM_USERNAME", "me"),
        ("UPSTREAM_OAUTH_CLIENT_ID", "id"),
        ("UPSTREAM_OAUTH_TOKEN_URL", "https://example.com/token"),
        ("WEBHOOK_URL", "https://example.com/events"),
        ("WEBHOOK_EVENTS", "sent, failed"),
        ("HISTORY_KEEP", "1d"),
        ("SHARED_URL", "redis://example.com"),
    ];
    for secret_variables in [inline_variables, file_variables] {
        let config =
            load_config_from_variables(&[secret_variables, common_variables].concat()).unwrap();
        let Some((_, UpstreamCredentials::OAuth(oauth))) = &config.upstreams[0].login else {
            panic!()
        };
        let secrets = [
            &oauth.client_secret,
            oauth.refresh_token.as_ref().unwrap(),
            &config.webhook.as_ref().unwrap().secret,
            config.shared.as_ref().unwrap().password.as_ref().unwrap(),
        ];
        let texts = secrets.map(|secret| secret.read_secret().unwrap().expose_secret().to_owned());
        assert_eq!(texts, ["one", "two", "three", "four"]);
        assert!(!format!("{config:?}").contains("three"));
        assert_eq!(
            Vec::from_iter(config.listeners[0].logins.keys()),
            ["blog", "shop"]
        );
        assert!(config.senders.find_sender(Some("shop"), "", None).is_some());
    }
    let conflict_error =
        load_config_from_variables(&[inline_variables[3], file_variables[3]]).unwrap_err();
    assert!(
        conflict_error
            .message
            .contains("SHARED_PASSWORD_FILE is set too"),
        "{conflict_error}"
    );
    let plaintext_error = load_config_from_variables(&[("LISTEN_LOGINS", "shop:hunter2")])
        .unwrap_err()
        .to_string();
    assert!(
        plaintext_error.contains("hash-password") && !plaintext_error.contains("hunter2"),
        "{plaintext_error}"
    );
}

#[test]
fn listener_allows_plaintext_login_only_from_listed_networks() {
    let listener_toml = format!(
        "{MINIMAL_UPSTREAM}[[listen]]\naddress = '0.0.0.0:25'\nlogins.app = '{PASSWORD_HASH}'\n"
    );
    assert!(
        parse_config(&listener_toml)
            .unwrap_err()
            .message
            .contains("plaintext_networks")
    );
    let config = parse_config(&format!(
        "{listener_toml}plaintext_networks = '10.1.0.0/16'"
    ))
    .unwrap();
    let (listener, parse_peer) = (&config.listeners[0], |text: &str| text.parse().ok());
    assert!(
        listener.is_plaintext_login_allowed(parse_peer("10.1.2.3"))
            && !listener.is_trusted_peer(parse_peer("10.1.2.3"))
    );
    assert!(!listener.is_plaintext_login_allowed(parse_peer("10.2.2.3")));
}

#[test]
fn wrong_type_for_table_reports_no_rust_type_name() {
    for text in [
        "retry = 1",
        "rewrite = 1",
        "recipients = 1",
        "history = 1",
        "webhook = 1",
        "metrics = 1",
        "shared = 1",
        "listen = [1]",
        "sender = [1]",
        "upstream = [1]",
        "upstream = [{ oauth = 1 }]",
        "upstream = [{ rules = [1] }]",
    ] {
        let error = parse_config(text).unwrap_err();
        assert!(
            error.message.ends_with("expected a table"),
            "{text}: {error}"
        );
    }
}
