//! HTTPS failures: the message stays queued and the response is logged.

use std::io::{self, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};
use std::{fs, thread};

use super::account::*;
use super::stub::{HttpStub, read_request};
use crate::harness::api::{MockApiAction, MockApiKind, MockApiResponse};
use crate::harness::*;

#[test]
fn unexpected_response_is_logged_and_message_stays_queued() {
    let redirect_target = HttpStub::start_server(|_, _| (200, String::new()));
    for (response, expected_log_text) in [
        (
            MockApiResponse::new(200, "<html>\n<h1>Guest network</h1>"),
            "Guest network",
        ),
        (
            MockApiResponse::new(400, format!("<html>Blocked: Bearer {API_KEY}")),
            "Blocked: Bearer ***",
        ),
        (
            MockApiResponse::new(500, "flood ".repeat(2_000_000)),
            "flood flood",
        ),
        (
            MockApiResponse::new(307, "")
                .with_header("location", format!("http://{}/", redirect_target.address)),
            "never followed",
        ),
    ] {
        let account = MockAccount::new(MockApiKind::Bird);
        account.api.set_script(move |_| {
            MockApiAction::Respond(
                response
                    .clone()
                    .with_header("ratelimit-policy", "email_send;q=0;w=0"),
            )
        });
        let relay = account.start_relay("https");
        relay.send_messages(0..1);
        relay.wait_for_log_text(expected_log_text);
        account.api.set_script(|_| MockApiAction::Default);
        relay.wait_for_status("/queued", 0);
        assert_eq!(list_message_numbers(&account.provider), [0]);
        assert!(!relay.read_log().contains(API_KEY) && relay.read_log().len() < 100_000);
    }
    assert_eq!(redirect_target.list_request_bodies(), Vec::<String>::new());
}

#[test]
fn https_transport_honors_retry_after() {
    let account = MockAccount::new(MockApiKind::Mailgun);
    let mut throttle_response = Some(MockApiResponse::new(429, "").with_header("retry-after", 2));
    account.api.set_script(move |request| {
        throttle_response
            .take_if(|_| !request.body.is_empty())
            .map_or(MockApiAction::Default, MockApiAction::Respond)
    });
    let relay = account.start_relay("https");
    let start_time = Instant::now();
    relay.send_messages(0..1);
    wait_for_accepted_count(&account.provider, 1);
    assert!(account.provider.get_messages()[0].received_at - start_time >= Duration::from_secs(2));
}

#[test]
fn rotated_api_key_is_used_without_reload() {
    let account = MockAccount::new(MockApiKind::Resend);
    let relay = TestRelay::start_daemon(account.build_config("https").with_file("key", "revoked"));
    relay.send_messages(0..3);
    relay.wait_for_status("/upstreams/0/state", "refused");
    fs::write(relay.resolve_path("key"), API_KEY).unwrap();
    wait_for_accepted_count(&account.provider, 3);
}

#[test]
fn https_certificate_is_verified_against_system_roots_or_ca_file() {
    let account = MockAccount::new(MockApiKind::Bird);
    let untrusted_ca = TestCertificates::generate_chain().unwrap().ca;
    let config = account
        .build_config("https")
        .with_upstream_keys("ca_file = 'other.ca'")
        .with_file("other.ca", untrusted_ca);
    let relay =
        TestRelay::new(config.with_file("system.ca", account.provider.certificates.ca.clone()));
    let output = relay.run_cli(&["check"]);
    assert!(
        output.exit_code == 78 && output.stdout.contains("`ca_file`"),
        "{output:#?}"
    );
    assert!(account.api.get_requests().is_empty());
    run_command(
        relay
            .build_command(&["check"])
            .env("SSL_CERT_FILE", relay.resolve_path("system.ca")),
        "",
    )
    .expect_success();
}

#[test]
fn proxy_is_used_for_https_but_not_for_loopback_http() {
    let account = MockAccount::new(MockApiKind::Graph);
    let proxy = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", proxy.local_addr().unwrap());
    let api_address = account.api.address;
    let (line_sender, line_receiver) = std::sync::mpsc::channel();
    thread::spawn(move || -> io::Result<u64> {
        let (mut client, _) = proxy.accept()?;
        line_sender.send(read_request(&client).0).unwrap();
        client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
        let mut server = TcpStream::connect(api_address)?;
        let mut response_streams = (server.try_clone()?, client.try_clone()?);
        thread::spawn(move || io::copy(&mut response_streams.0, &mut response_streams.1));
        io::copy(&mut client, &mut server)
    });
    let relay = TestRelay::new(account.build_config("https"));
    let variables = [
        ("HTTPS_PROXY", &*url),
        ("HTTP_PROXY", &*url),
        ("NO_PROXY", ""),
    ];
    run_command(relay.build_command(&["check"]).envs(variables), "").expect_success();
    assert_eq!(
        line_receiver.try_recv().unwrap(),
        format!("CONNECT {api_address} HTTP/1.1")
    );
}
