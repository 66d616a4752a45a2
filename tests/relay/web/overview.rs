//! The overview page, which requires no login.

use std::net::TcpStream;

use regex_lite::Regex;

use super::console_client::{ConsoleClient, ConsolePage};
use super::fixtures::*;
use crate::harness::*;

/// Returns the last value of the usage plot in `page` as a fraction of the quota.
fn parse_quota_utilization(page: &ConsolePage) -> f64 {
    let plot_pattern =
        Regex::new(r#"<polyline points="0.0,(\S+) .*,(\S+) ">.* y1="(\S+)""#).unwrap();
    let coordinates = plot_pattern.captures(&page.html).unwrap().extract().1;
    let [zero_y, current_y, quota_y] = coordinates.map(|y| y.parse::<f64>().unwrap());
    (zero_y - current_y) / (zero_y - quota_y)
}

#[test]
fn overview_plots_usage_across_restart_and_shows_drain_estimate() {
    let provider = start_provider();
    let mut relay = TestRelay::start_daemon(
        build_web_config(&provider).with_upstream_keys("limits = ['10/30m']"),
    );
    relay.send_messages(0..30);
    relay.wait_for_status("/upstreams/0/outcomes/sent", 5);

    let page = ConsoleClient::new_anonymous(&relay).get_page("");
    page.assert_contains_text("25 queued · relay.example.com")
        .assert_contains_text("mock ready")
        .assert_contains_text("quota 10")
        .assert_contains_text("5 left of 10 messages per 30 minutes")
        .assert_contains_text("Gone in about 1h ");
    assert_eq!(parse_quota_utilization(&page), 0.5);
    relay.restart_daemon();
    assert_eq!(
        parse_quota_utilization(&ConsoleClient::new_anonymous(&relay).get_page("")),
        0.5
    );
}

#[test]
fn overview_formats_large_numbers_and_monthly_limit() {
    let provider = start_provider();
    let relay = TestRelay::start_daemon(
        build_web_config(&provider).with_upstream_keys("limits = ['1234103/month']"),
    );
    let page = ConsoleClient::new_anonymous(&relay).get_page("");
    page.assert_contains_text("quota 1,234,103")
        .assert_contains_text("1,234,103 left of 1,234,103 messages");
    assert!(
        Regex::new(r">15\dd ago<").unwrap().is_match(&page.html),
        "{page:?}"
    );
}

#[test]
fn anonymous_overview_redacts_addresses_but_shows_upstream_name_and_help_link() {
    let provider = start_provider();
    let relay = start_refused_relay_with_name(&provider, "billing@example.com");
    let page = ConsoleClient::new_anonymous(&relay).get_page("");
    page.assert_contains_text("billing@example.com has refused us")
        .assert_contains_text("for <[address]>, see https://help.example.com/530?user=[address]")
        .assert_contains_text("smtp-pacer console");
    let remaining_html = page.html.replace("billing@example.com", "");
    for forbidden_text in ["@", "smith", "Message 0", "`", "<form"] {
        assert!(
            !remaining_html.contains(forbidden_text),
            "{forbidden_text} in {remaining_html}"
        );
    }
    ConsoleClient::log_in_as_operator(&relay)
        .get_page("")
        .assert_contains_text("?user=bob@example.net");
}

#[test]
fn console_escapes_untrusted_text() {
    let provider = start_provider();
    let relay = start_refused_relay(&provider);
    relay.send_message(build_message(
        "app@example.com",
        "a&lt@example.net",
        "<script>x</script>",
    ));
    let mut operator = ConsoleClient::log_in_as_operator(&relay);
    let overview = operator.get_page("");
    overview
        .assert_contains_text("<img src=x>")
        .assert_contains_text(MARKUP_UPSTREAM_NAME);
    let csp_header = "content-security-policy: default-src 'none';";
    assert!(
        overview.response_head.contains(csp_header),
        "{}",
        overview.response_head
    );

    let results_page = operator.get_page("mail?q=%3Cscript%3Ex");
    let message_page = operator.follow_link(&results_page, "<script>x</script>");
    message_page.assert_contains_text("a&lt@example.net");
    for page in [
        overview,
        results_page,
        message_page,
        operator.get_page("top"),
    ] {
        for forbidden_text in ["<img src=x", "<i>", "a&lt@", "<script>x", "private body"] {
            page.assert_omits_html(forbidden_text);
        }
    }
}

#[test]
fn paused_upstream_shows_no_retry_time() {
    let provider = start_provider();
    let relay = start_throttled_relay(&provider);
    ConsoleClient::new_anonymous(&relay)
        .get_page("")
        .assert_contains_text("next try in");
    relay.pause_sending();
    let page = ConsoleClient::new_anonymous(&relay).get_page("");
    page.assert_contains_text("Sending is paused")
        .assert_omits_html("next try");
}

#[test]
fn reload_without_metrics_closes_open_connections() {
    let provider = start_provider();
    let mut relay = TestRelay::start_daemon(build_web_config(&provider));
    let mut scraper = TestClient::connect_tcp(get_web_address(&relay));
    scraper.expect_reply(
        "GET /healthz HTTP/1.1\r\nHost: localhost\r\n",
        "HTTP/1.1 200",
    );
    while scraper.read_reply() != "ok" {}
    assert!(relay.reload_config(ConfigBuilder::new(&provider)));
    assert_eq!(scraper.read_reply(), "");
    assert!(TcpStream::connect(get_web_address(&relay)).is_err());
}
