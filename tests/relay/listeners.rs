//! SMTP listeners: TLS, authentication, network allowlists, Unix sockets, connection limits, reload
//! and shutdown.

use std::fs;
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::process::Command;
use std::time::{Duration, Instant};

use argon2::{Argon2, Params, PasswordHasher};
use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::harness::*;

/// Enables TLS with `certificates` on the most recently added listener of `config`.
pub fn add_listener_tls(config: ConfigBuilder, certificates: &TestCertificates) -> ConfigBuilder {
    let config = config
        .with_file("chain.pem", &*certificates.certificate)
        .with_file("key.pem", &*certificates.key);
    config.with_listener_keys("certificate_file = 'chain.pem'\nkey_file = 'key.pem'")
}

/// Requires the login `name` and `password` on the most recently added listener of `config`.
pub fn add_listener_login(config: ConfigBuilder, name: &str, password: &str) -> ConfigBuilder {
    let hash = Argon2::from(Params::new(8, 1, 1, None).unwrap())
        .hash_password(password.as_bytes())
        .unwrap();
    config.with_listener_keys(&format!("logins = {{ {name} = '{hash}' }}"))
}

fn format_auth_plain(name: &str, password: &str) -> String {
    format!(
        "AUTH PLAIN {}",
        BASE64_STANDARD.encode(format!("\0{name}\0{password}"))
    )
}

#[track_caller]
fn submit_message(client: &mut TestClient, number: usize) {
    client.begin_transaction();
    client.write_bytes(TestMessage::from_number(number).content);
    client.expect_reply(".", "250 2.0.0 Ok: queued as ");
}

fn expect_greeting(mut client: TestClient) -> TestClient {
    assert!(client.read_reply().starts_with("220 "));
    client
}

fn negotiate_starttls(mut client: TestClient, certificates: &TestCertificates) -> TestClient {
    client.expect_reply("STARTTLS", "220");
    client.start_tls(certificates)
}

#[test]
fn listener_accepts_messages_over_starttls_and_implicit_tls() {
    let (provider, certificates) = (
        start_provider(),
        TestCertificates::generate_chain().unwrap(),
    );
    let config =
        add_listener_tls(ConfigBuilder::new(&provider), &certificates).add_listener("127.0.0.2:0");
    let relay = TestRelay::start_daemon(
        add_listener_tls(config, &certificates).with_listener_keys("tls = 'implicit'"),
    );

    let mut client = relay.connect_client();
    assert!(client.send_command("EHLO app").contains("STARTTLS"));
    // Plaintext pipelined after STARTTLS is unauthenticated and must be discarded.
    client.write_bytes("STARTTLS\r\nMAIL FROM:<injected@example.com>\r\n");
    assert!(client.read_reply().starts_with("220"));
    let mut client = client.start_tls(&certificates);
    client.expect_reply("RCPT TO:<to@example.net>", "503");
    submit_message(&mut client, 0);

    let implicit_tls_address = relay.daemon().listeners[1].parse().unwrap();
    submit_message(
        &mut expect_greeting(
            TestClient::connect_tcp(implicit_tls_address).start_tls(&certificates),
        ),
        1,
    );
    wait_for_accepted_count(&provider, 2);
    assert!(provider.get_messages().iter().all(|mail| {
        mail.get_header("Received")
            .unwrap()
            .contains("with ESMTPS id")
    }));
}

#[test]
fn listener_logs_unsupported_tls_version() {
    let (provider, certificates) = (
        start_provider(),
        TestCertificates::generate_chain().unwrap(),
    );
    let relay = TestRelay::start_daemon(add_listener_tls(
        ConfigBuilder::new(&provider),
        &certificates,
    ));
    let mut client = relay.connect_client();
    client.expect_reply("STARTTLS", "220");
    // A TLS 1.0 ClientHello with one CBC cipher suite and no extensions (RFC 2246 §7.4.1.2).
    let hello_prefix = b"\x16\x03\x01\x00\x2d\x01\x00\x00\x29\x03\x01";
    client.write_bytes([&hello_prefix[..], &[7; 32], b"\x00\x00\x02\x00\x2f\x01\x00"].concat());
    relay.wait_for_log_text("TLS is too old: it needs TLS 1.2");
}

#[test]
fn auth_requires_correct_password_and_delays_failures() {
    let provider = start_provider();
    let relay = TestRelay::start_daemon(add_listener_login(
        ConfigBuilder::new(&provider),
        "app",
        "open sesame",
    ));
    let (mut client, start_time) = (relay.connect_client(), Instant::now());
    client.expect_reply(&format_auth_plain("app", "open barley"), "535");
    client.expect_reply(&format_auth_plain("open sesame", "open sesame"), "535");
    assert!(start_time.elapsed() >= Duration::from_secs(2));
    client.expect_reply("MAIL FROM:<app@example.com>", "530");
    client.expect_reply(&format_auth_plain("app", "open sesame"), "235");
    submit_message(&mut client, 0);

    wait_for_accepted_count(&provider, 1);
    assert!(
        provider.get_messages()[0]
            .get_header("Received")
            .unwrap()
            .contains("with ESMTPA id")
    );
    let log = relay.read_log();
    assert!(
        log.contains("login failed")
            && !log.contains("open sesame")
            && !log.contains("open barley")
    );
}

#[test]
fn unverified_login_is_not_recorded() {
    let provider = start_provider();
    let relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
    let mut client = relay.connect_client();
    client.expect_reply(&format_auth_plain("mallory", "anything"), "235");
    submit_message(&mut client, 0);
    wait_for_accepted_count(&provider, 1);
    assert!(
        !relay.read_log().contains("mallory")
            && !provider.get_messages()[0].to_text().contains("ESMTPA")
    );
}

#[test]
fn listener_accepts_only_configured_networks() {
    let config = ConfigBuilder::new(&start_provider());
    let mut relay = TestRelay::start_daemon(
        config
            .clone()
            .with_listener_keys("networks = ['10.0.0.0/8']"),
    );
    let mut denied_client = TestClient::connect_tcp(relay.get_address());
    assert!(denied_client.read_reply().starts_with("554 5.7.1"));
    assert_eq!(denied_client.read_reply(), "");
    assert!(relay.reload_config(config.with_listener_keys("networks = ['127.0.0.0/8']")));
    submit_message(&mut relay.connect_client(), 0);
}

#[track_caller]
fn assert_startup_fails(serve_command: &mut Command, expected_error: &str) {
    let output = run_command(serve_command, "");
    assert!(
        output.exit_code == 78 && output.stderr.contains(expected_error),
        "{output:#?}"
    );
}

#[test]
fn invalid_listener_prevents_startup() {
    let (config, occupied_listener) = (
        ConfigBuilder::new(&start_provider()),
        TcpListener::bind("127.0.0.1:0").unwrap(),
    );
    let (occupied_address, certificates) = (
        occupied_listener.local_addr().unwrap(),
        TestCertificates::generate_chain().unwrap(),
    );
    let mismatched_certificates = TestCertificates {
        key: TestCertificates::generate_chain().unwrap().key,
        ..certificates
    };
    for (config, expected_error) in [
        (
            config.clone().add_listener("0.0.0.0:0"),
            "open relay".into(),
        ),
        (
            config.clone().add_listener(&occupied_address.to_string()),
            format!("{occupied_address}: the address is already in use"),
        ),
        (
            config
                .clone()
                .add_listener("./notes")
                .with_file("notes", "keep me"),
            "not a socket".into(),
        ),
        (
            add_listener_tls(config, &mismatched_certificates),
            "key.pem: cannot be used with".into(),
        ),
    ] {
        assert_startup_fails(
            &mut TestRelay::new(config).build_command(&["serve"]),
            &expected_error,
        );
    }
}

#[test]
fn unix_socket_is_world_writable_and_replaced_only_when_stale() {
    let provider = start_provider();
    let mut relay =
        TestRelay::start_daemon(ConfigBuilder::new(&provider).add_listener("run/mail/smtp.sock"));
    let path = relay.resolve_path("run/mail/smtp.sock");
    assert_eq!(
        fs::metadata(&path).unwrap().permissions().mode() & 0o777,
        0o666
    );

    let second_relay =
        TestRelay::new(ConfigBuilder::new(&provider).add_listener(path.to_str().unwrap()));
    assert_startup_fails(
        &mut second_relay.build_command(&["serve"]),
        "already in use",
    );
    submit_message(
        &mut expect_greeting(TestClient::connect_unix_socket(&path)),
        0,
    );

    relay.kill_daemon();
    relay.restart_daemon();
    submit_message(
        &mut expect_greeting(TestClient::connect_unix_socket(&path)),
        1,
    );
    relay.stop_daemon();
    assert!(!path.exists());
}

#[test]
fn inherited_systemd_socket_is_used_and_survives_daemon_exit() {
    let config = ConfigBuilder::new(&start_provider());
    let mut relay = TestRelay::new(config.clone());
    let path = relay.resolve_path("smtp.sock");
    // `dup` clears close-on-exec, so the child process inherits the duplicate.
    let socket = rustix::io::dup(UnixListener::bind(&path).unwrap().as_fd()).unwrap();
    let mut serve_command = relay.build_command(&["serve"]);
    serve_command
        .env("LISTEN_FDS", "1")
        .env("LISTEN_FDS_FIRST_FD", socket.as_raw_fd().to_string());
    assert_startup_fails(&mut serve_command, "no [[listen]] has the address");

    relay.write_config(config.clone().add_listener("./smtp.sock"));
    for number in 0..2 {
        let pending_client = TestClient::connect_unix_socket(&path);
        relay.restart_with_command(&mut serve_command);
        submit_message(&mut expect_greeting(pending_client), number);
        relay.stop_daemon();
    }
    relay.restart_with_command(&mut serve_command);
    assert!(!relay.reload_config(config));
}

#[test]
fn disconnect_before_final_dot_discards_message() {
    let provider = start_provider();
    let mut relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
    for size in [0, 1 << 20] {
        let mut client = relay.connect_client();
        client.begin_transaction();
        client.write_bytes(TestMessage::from_number(0).with_min_size(size).content);
    }
    relay.send_messages([1]);
    wait_for_accepted_count(&provider, 1);
    relay.stop_daemon();
    assert_eq!(
        (
            list_message_numbers(&provider),
            relay.get_status()["queued"].as_u64()
        ),
        (vec![1], Some(0))
    );
}

#[test]
fn listener_accepts_client_despite_1000_idle_and_slow_connections() {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: limit.maximum,
            ..limit
        },
    )
    .unwrap();
    let mut relay = TestRelay::new(ConfigBuilder::new(&start_provider()));
    relay.restart_with_command(&mut build_serve_command(&relay, "ulimit -S -n 256"));
    let mut clients: Vec<_> = (0..1000).map(|_| relay.connect_client()).collect();
    for slow_client in &mut clients[..500] {
        slow_client.begin_transaction();
        slow_client.write_bytes("Subject: slo");
    }
    submit_message(&mut relay.connect_client(), 0);
    clients[0].expect_reply("w\r\n.", "250");
    submit_message(&mut clients[999], 1);
}

/// Builds a command that runs the shell command `shell_prelude` and then executes `serve`.
fn build_serve_command(relay: &TestRelay, shell_prelude: &str) -> Command {
    let mut command = Command::new("sh");
    command.args([
        "-c",
        &format!("{shell_prelude} && exec \"$0\" serve"),
        BINARY,
    ]);
    command.env("SMTP_PACER_CONFIG", relay.get_config_path());
    command
}

#[test]
fn listener_rejects_clients_at_connection_limit_until_one_disconnects() {
    let mut relay =
        TestRelay::new(ConfigBuilder::new(&start_provider()).add_listener("./smtp.sock"));
    relay.restart_with_command(&mut build_serve_command(&relay, "ulimit -n 128"));
    let mut clients: Vec<_> = (0..64).map(|_| relay.connect_client()).collect();
    let read_greeting = || TestClient::connect_tcp(relay.get_address()).read_reply();
    assert!(read_greeting().starts_with("421 4.3.2 Too many connections"));
    submit_message(
        &mut expect_greeting(TestClient::connect_unix_socket(
            &relay.resolve_path("smtp.sock"),
        )),
        0,
    );
    clients.pop();
    wait_until("the listener accepts a connection again", || {
        read_greeting().starts_with("220")
    });
}

#[test]
fn reload_keeps_connections_and_applies_certificates_logins_and_limits() {
    let [old_certificates, new_certificates] =
        [(); 2].map(|()| TestCertificates::generate_chain().unwrap());
    let config = ConfigBuilder::new(&start_provider());
    let mut relay = TestRelay::start_daemon(add_listener_login(
        add_listener_tls(config.clone(), &old_certificates),
        "app",
        "old",
    ));
    let mut existing_client = negotiate_starttls(relay.connect_client(), &old_certificates);
    existing_client.expect_reply(&format_auth_plain("app", "old"), "235");
    existing_client.begin_transaction();

    assert!(
        relay.reload_config(
            add_listener_login(add_listener_tls(config, &new_certificates), "app", "new")
                .with_global_keys("max_message_size = '1MB'")
        )
    );
    existing_client.expect_reply("Subject: under way\r\n.", "250");
    existing_client.expect_reply("MAIL FROM:<app@example.com>", "530");
    let mut new_client = negotiate_starttls(relay.connect_client(), &new_certificates);
    assert!(
        new_client
            .send_command("EHLO shop")
            .contains("SIZE 1000000\n")
    );
    new_client.expect_reply(&format_auth_plain("app", "new"), "235");
}

#[test]
fn reload_adds_and_removes_listeners_atomically() {
    let config = ConfigBuilder::new(&start_provider());
    let mut relay = TestRelay::start_daemon(config.clone().add_listener("./old.sock"));
    let (old_path, new_path) = (
        relay.resolve_path("old.sock"),
        relay.resolve_path("new.sock"),
    );
    let mut client = expect_greeting(TestClient::connect_unix_socket(&old_path));
    client.begin_transaction();

    let occupied_listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let config = config
        .add_listener("./new.sock")
        .with_global_keys("max_message_size = '1MB'");
    assert!(
        !relay.reload_config(
            config
                .clone()
                .add_listener(&occupied_listener.local_addr().unwrap().to_string())
        )
    );
    assert!(
        old_path.exists()
            && !new_path.exists()
            && relay
                .connect_client()
                .send_command("EHLO app")
                .contains("SIZE 25000000")
    );

    assert!(relay.reload_config(config));
    wait_until("the old socket is removed", || !old_path.exists());
    submit_message(
        &mut expect_greeting(TestClient::connect_unix_socket(&new_path)),
        0,
    );
    client.expect_reply("Subject: under way\r\n.", "250");
    client.expect_reply("MAIL FROM:<app@example.com>", "421");
}

#[test]
fn shutdown_sends_421_to_clients_without_waiting() {
    let (provider, certificates) = (
        start_provider(),
        TestCertificates::generate_chain().unwrap(),
    );
    let config = ConfigBuilder::new(&provider)
        .with_global_keys("stop_timeout = '1h'")
        .add_listener("127.0.0.2:0");
    let mut relay = TestRelay::start_daemon(
        add_listener_tls(config, &certificates).with_listener_keys("tls = 'implicit'"),
    );
    let _stalled_connection = TcpStream::connect(&relay.daemon().listeners[1]).unwrap();
    let (mut idle_client, mut busy_client) = (relay.connect_client(), relay.connect_client());
    busy_client.begin_transaction();
    relay.stop_daemon();
    assert!(
        idle_client.read_reply().starts_with("421 4.3.2")
            && busy_client.read_reply().starts_with("421 4.3.2")
    );
    assert_eq!(relay.get_status()["queued"], 0);
}

#[test]
fn shutdown_under_load_persists_exactly_acknowledged_messages() {
    let mut provider = start_provider();
    provider.stop_server();
    let mut relay = TestRelay::start_daemon(ConfigBuilder::new(&provider));
    let load_generator = LoadGenerator {
        connection_count: 20,
        ..relay.build_load_generator()
    };
    // An overlong line needs repair, which slows intake so that the shutdown occurs while some
    // messages are being stored.
    let build_message = |number| {
        let mut message = TestMessage::from_number(number);
        message
            .content
            .extend(("é".repeat(50_000) + "\r\n").bytes());
        message
    };
    let load_thread = std::thread::spawn(move || load_generator.send_messages(0.., build_message));
    wait_until("more than 20 messages are accepted", || {
        relay.read_log().matches("accepted").count() > 20
    });
    relay.stop_daemon();
    assert_eq!(
        relay.get_status()["queued"],
        load_thread.join().unwrap().acknowledged.len()
    );
}

#[test]
fn active_session_completes_message_during_shutdown() {
    let mut relay = TestRelay::start_daemon(ConfigBuilder::new(&start_provider()));
    let mut client = relay.connect_client();
    relay.send_signal(rustix::process::Signal::TERM);
    wait_until("the shutdown begins", || {
        client.send_command("NOOP").is_empty() || relay.read_log().contains("stopping")
    });
    client.begin_transaction();
    client.expect_reply(".", "250");
    client.expect_reply("QUIT", "221");
    assert_eq!(relay.wait_for_exit(), Some(0));
    assert_eq!(relay.get_status()["queued"], 1);
}
