//! Authentication, authorization and cross-site request protection in the web console.

use super::console_client::ConsoleClient;
use super::fixtures::*;
use crate::harness::*;

const WRITE_REQUESTS: [(&str, (&str, &str)); 4] = [
    ("edit", ("edit", "Hold")),
    ("edit", ("edit", "Delete")),
    ("delete", ("counted", "")),
    ("sending", ("sending", "resume")),
];

/// Asserts that every request in `WRITE_REQUESTS` from `client` gets 403 and has no effect. `relay`
/// must be paused, with one queued message.
#[track_caller]
fn assert_writes_forbidden(client: &mut ConsoleClient, relay: &TestRelay) {
    for (url, field) in WRITE_REQUESTS {
        assert_eq!(
            client.post_form(url, &[field]).status_code,
            403,
            "{url} {field:?}"
        );
    }
    let status = relay.get_status();
    assert!(
        status["paused"] == true && status["queued"] == 1,
        "{status}"
    );
}

#[test]
fn login_link_works_without_config_and_is_single_use() {
    let provider = start_provider();
    let mut relay = start_paused_relay(ConfigBuilder::new(&provider), 0..1);
    assert!(!relay.read_log().contains("console url="));
    let login_link = create_login_link(&relay);
    let (mut first_client, mut second_client) = (
        ConsoleClient::new_anonymous(&relay),
        ConsoleClient::new_anonymous(&relay),
    );
    first_client
        .open_login_link(&login_link)
        .assert_contains_text("Log out");
    second_client
        .open_login_link(&login_link)
        .assert_contains_text("That link has been used");
    assert_eq!(second_client.get_page("mail").status_code, 403);
    assert!(
        !relay
            .read_log()
            .contains(login_link.rsplit('=').next().unwrap())
    );

    assert!(relay.send_sighup());
    let list_page = first_client.get_page("mail");
    list_page.assert_contains_text("user0@example.net");
    let cookie = first_client.cookie.clone();
    first_client
        .press_button(&list_page, "Log out")
        .assert_omits_html("Log out");
    first_client.cookie = cookie;
    assert_eq!(first_client.get_page("mail").status_code, 403);

    relay.stop_daemon();
    let output = relay.run_cli(&["console"]);
    assert!(
        output.exit_code != 0 && output.stderr.contains("running"),
        "{output:?}"
    );
}

#[test]
fn anonymous_client_is_denied_and_shown_login_instructions() {
    let provider = start_provider();
    let relay = start_paused_relay(build_web_config(&provider), 0..1);
    let list_output = relay.run_cli(&["queue", "list"]).expect_success();
    let message_url = format!("message?id={}", list_output.split(' ').next().unwrap());
    let mut anonymous_client = ConsoleClient::new_anonymous(&relay);
    for url in ["mail", "mail?list=history", "top", &message_url] {
        let page = anonymous_client.get_page(url);
        assert_eq!(page.status_code, 403, "{url}");
        page.assert_contains_text("smtp-pacer console")
            .assert_omits_html("@")
            .assert_omits_html("Message 0");
    }
    assert_writes_forbidden(&mut anonymous_client, &relay);
    assert_eq!(anonymous_client.submit_login("", "").status_code, 403);
}

#[test]
fn viewer_is_read_only_login_can_edit_and_reload_revokes_access() {
    let (provider, accounts) = (start_provider(), build_account_keys());
    let mut relay = start_paused_relay(build_web_config_with_keys(&provider, &accounts), 0..1);
    let (mut viewer_client, mut admin_client) = (
        ConsoleClient::new_anonymous(&relay),
        ConsoleClient::new_anonymous(&relay),
    );
    viewer_client
        .submit_login("support", "wrong")
        .assert_contains_text("Wrong name or password");
    viewer_client
        .submit_login(PASSWORD, PASSWORD)
        .assert_contains_text("Wrong name or password");
    let viewer_login_form = [
        ("name", "support"),
        ("password", PASSWORD),
        ("back", "mail?q=user0"),
    ];
    let results_page = viewer_client.post_form("login", &viewer_login_form);
    results_page
        .assert_contains_text("user0@example.net")
        .assert_omits_html("Delete");
    assert_writes_forbidden(&mut viewer_client, &relay);

    let external_redirect_form = [
        ("name", "ops"),
        ("password", PASSWORD),
        ("back", "//evil.example/mail"),
    ];
    admin_client
        .post_form("login", &external_redirect_form)
        .assert_contains_text("Resume sending");
    let list_page = admin_client.get_page("mail?list=queued");
    admin_client
        .press_button(&list_page, "Hold all")
        .assert_contains_text("1 message held.");
    relay.wait_for_log_text("ops (console)");
    assert!(!relay.read_log().contains(PASSWORD));

    let demoted_accounts = accounts
        .lines()
        .next()
        .unwrap()
        .replace("logins", "viewers");
    assert!(relay.reload_config(build_web_config_with_keys(&provider, &demoted_accounts)));
    assert_eq!(viewer_client.get_page("mail").status_code, 403);
    admin_client
        .get_page("mail")
        .assert_contains_text("ops (viewer)")
        .assert_omits_html("Release");
}

#[test]
fn password_login_is_rate_limited_after_ten_failures_but_link_works() {
    let provider = start_provider();
    let relay =
        TestRelay::start_daemon(build_web_config_with_keys(&provider, &build_account_keys()));
    let mut client = ConsoleClient::new_anonymous(&relay);
    for attempt in 0..10 {
        assert_eq!(
            client.submit_login("ops", &attempt.to_string()).status_code,
            403
        );
    }
    let page = client.submit_login("ops", PASSWORD);
    assert!(
        page.status_code == 429 && page.response_head.contains("retry-after: "),
        "{page:?}"
    );
    client
        .open_login_link(&create_login_link(&relay))
        .assert_contains_text("Log out");
}

#[test]
fn console_rejects_cross_site_requests() {
    let provider = start_provider();
    let relay = start_paused_relay(build_web_config(&provider), 0..1);
    let mut operator = ConsoleClient::log_in_as_operator(&relay);
    let host = format!("Host: {}\r\n", get_web_address(&relay));
    for cross_site_header in [
        "",
        "Origin: null\r\n",
        "Origin: http://evil.example\r\n",
        "Origin: http://127.0.0.1:1\r\n",
        "Sec-Fetch-Site: same-site\r\n",
        "Sec-Fetch-Site: cross-site\r\n",
    ] {
        operator.headers = format!("{host}{cross_site_header}");
        assert_writes_forbidden(&mut operator, &relay);
    }
    assert_eq!(operator.get_page("sending?sending=resume").status_code, 405);
    assert!(
        operator
            .get_page("")
            .response_head
            .contains("frame-ancestors 'none'")
    );
    operator.headers = host + "Sec-Fetch-Site: same-origin\r\n";
    operator
        .post_form("edit", &[("edit", "Hold")])
        .assert_contains_text("1 message held.");
}

#[test]
fn loopback_console_rejects_foreign_host_header() {
    let provider = start_provider();
    let relay = TestRelay::start_daemon(build_web_config(&provider));
    let mut client = ConsoleClient::new_anonymous(&relay);
    for (host, expected_status) in [
        ("LOCALHOST:9525", 200),
        ("127.0.0.1:9525", 200),
        ("[::1]:9525", 200),
        ("rebound.example:9525", 403),
        ("localhost.example", 403),
        ("127.0.0.1.example", 403),
    ] {
        client.headers = format!("Host: {host}\r\n");
        for url in ["", "metrics", "login"] {
            assert_eq!(
                client.get_page(url).status_code,
                expected_status,
                "{host}/{url}"
            );
        }
    }
}

#[test]
fn console_serves_tls_and_reload_replaces_certificate() {
    let provider = start_provider();
    let build_config = |certificates: &TestCertificates| {
        build_web_config_with_keys(
            &provider,
            "certificate_file = 'web.pem'\nkey_file = 'web.key'",
        )
        .with_file("web.pem", certificates.certificate.clone())
        .with_file("web.key", certificates.key.clone())
    };
    let [old_certificates, new_certificates] =
        [(); 2].map(|()| TestCertificates::generate_chain().unwrap());
    let mut relay = TestRelay::start_daemon(build_config(&old_certificates));
    assert!(!relay.reload_config(build_config(&new_certificates).with_file("web.key", "no key")));
    let mut client = TestClient::connect_tcp(get_web_address(&relay)).start_tls(&old_certificates);
    client.expect_reply(
        "GET /healthz HTTP/1.1\r\nHost: relay.example.com\r\n",
        "HTTP/1.1 200",
    );

    assert!(relay.reload_config(build_config(&new_certificates)));
    let login_link = create_login_link(&relay);
    assert!(login_link.starts_with("https://localhost:"), "{login_link}");
    let path = login_link.rsplit('/').next().unwrap();
    let mut client = TestClient::connect_tcp(get_web_address(&relay)).start_tls(&new_certificates);
    client.expect_reply(
        &format!("GET /{path} HTTP/1.1\r\nHost: localhost\r\n"),
        "HTTP/1.1 303",
    );
    let mut header_lines =
        std::iter::repeat_with(|| client.read_reply()).take_while(|line| !line.is_empty());
    assert!(header_lines.any(|line| line.contains("HttpOnly; SameSite=Lax; Secure")));
}

#[test]
fn non_loopback_passwords_require_tls_or_plaintext_networks() {
    let (provider, accounts) = (start_provider(), build_account_keys());
    let load_metrics_config = |keys: &str| {
        let table = format!("[metrics]\naddress = '0.0.0.0:9525'\n{keys}");
        let relay = TestRelay::new(ConfigBuilder::new(&provider).with_global_keys(&table));
        let config = smtp_pacer::config::Config::load_config(Some(&relay.get_config_path()));
        config
            .map(|config| config.metrics.unwrap())
            .map_err(|error| error.to_string())
    };
    assert!(load_metrics_config("").is_ok());
    assert!(
        load_metrics_config(&accounts)
            .unwrap_err()
            .contains("in clear")
    );
    assert!(
        load_metrics_config("key_file = 'a'")
            .unwrap_err()
            .contains("must be set together")
    );
    assert!(
        load_metrics_config(&accounts.replace("support", "ops"))
            .unwrap_err()
            .contains("in both")
    );
    let metrics_config =
        load_metrics_config(&format!("{accounts}\nplaintext_networks = ['10.2.0.0/16']")).unwrap();
    let allows_plaintext =
        |ip: &str| metrics_config.is_plaintext_login_allowed(ip.parse().unwrap());
    assert_eq!(
        ["10.2.3.4", "::1", "10.3.0.1"].map(allows_plaintext),
        [true, true, false]
    );
}
