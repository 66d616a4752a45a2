//! Several relay processes that share one quota through a real Redis server. The limiter's unit
//! tests cover the edge cases in virtual time.

use std::fs;
use std::ops::Range;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::harness::*;
use crate::history::get_problem_text;

const RELAY_COUNT_POINTER: &str = "/upstreams/0/sharing/relays";
const PROBLEM_POINTER: &str = "/upstreams/0/sharing/problem";
const REMAINING_QUOTA_POINTER: &str = "/upstreams/0/limits/0/left";
const HOUR: Duration = Duration::from_hours(1);

/// Relays that share one configuration, one Redis server and one provider.
struct TestCluster {
    relays: Vec<TestRelay>,
    provider: MockProvider,
    redis: RedisProcess,
    config: ConfigBuilder,
}

impl TestCluster {
    /// Starts `relay_count` relays limited to `quota` messages per `window`. The provider enforces
    /// the same quota with a sliding window, the strictest model.
    fn start_with_quota(relay_count: usize, quota: usize, window: Duration) -> TestCluster {
        let provider_quota = Some(MockQuota::new(QuotaAlgorithm::Sliding, quota, window));
        let limits = format!("limits = ['{quota}/{}s']", window.as_secs());
        TestCluster::start_with_limits(
            relay_count,
            start_provider_with_config(MockProviderConfig {
                quota: provider_quota,
                ..MockProviderConfig::default()
            }),
            &limits,
        )
    }

    fn start_with_limits(relay_count: usize, provider: MockProvider, limits: &str) -> TestCluster {
        TestCluster::start_with_config(
            relay_count,
            ConfigBuilder::new(&provider).with_upstream_keys(limits),
            provider,
        )
    }

    fn start_with_config(
        relay_count: usize,
        config: ConfigBuilder,
        provider: MockProvider,
    ) -> TestCluster {
        let redis = RedisProcess::start_server();
        let config = config.with_global_keys(&format!("shared.url = '{}'", redis.format_url()));
        let relays = (0..relay_count)
            .map(|_| TestRelay::start_daemon(config.clone()))
            .collect();
        let cluster = TestCluster {
            relays,
            provider,
            redis,
            config,
        };
        cluster.wait_for_membership();
        cluster
    }

    fn wait_for_membership(&self) {
        for relay in &self.relays {
            relay.wait_for_status(RELAY_COUNT_POINTER, self.relays.len());
            relay.wait_for_status(PROBLEM_POINTER, ());
        }
    }

    fn wait_for_local_fallback(&self) {
        for relay in &self.relays {
            assert!(
                wait_for_redis_problem(relay)
                    .contains(&format!("Redis at 127.0.0.1:{}", self.redis.port))
            );
            assert_eq!(
                relay.get_status().pointer(RELAY_COUNT_POINTER).unwrap(),
                self.relays.len()
            );
        }
    }

    /// Submits `numbers` to the relay at `relay_index` in the high lane, which may use the reserve
    /// of a long window.
    fn send_high_priority_messages(&self, relay_index: usize, numbers: Range<usize>) {
        self.relays[relay_index]
            .build_load_generator()
            .send_messages(numbers, |number| {
                TestMessage::from_number(number).with_high_priority()
            })
            .into_result()
            .unwrap();
    }

    fn wait_for_accepted_count(&self, min_count: usize) {
        wait_for_accepted_count(&self.provider, min_count);
    }

    fn assert_delivered_once_without_throttling(&self, numbers: Range<usize>) {
        self.wait_for_accepted_count(numbers.len());
        assert_eq!(
            (
                list_sorted_numbers(&self.provider),
                self.provider.count_throttled()
            ),
            (numbers.collect(), 0)
        );
    }

    fn send_redis_signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.redis.process), signal).unwrap();
    }
}

fn wait_for_redis_problem(relay: &TestRelay) -> String {
    let mut problem = None;
    wait_until("the status reports a Redis problem", || {
        problem = relay
            .get_status()
            .pointer(PROBLEM_POINTER)
            .unwrap()
            .as_str()
            .map(String::from);
        problem.is_some()
    });
    problem.unwrap()
}

/// Starts one relay per entry of `backlog_sizes` and asserts that together they use at least 95% of
/// the quota. With `--nocapture`, prints a row of the table in `docs/shared.md`.
fn assert_shared_quota_utilization(backlog_sizes: &[usize]) {
    let (quota, window) = (200, Duration::from_secs(6));
    let cluster = TestCluster::start_with_quota(backlog_sizes.len(), quota, window);
    let mut total_count = 0;
    for (relay, backlog_size) in cluster.relays.iter().zip(backlog_sizes) {
        relay.send_messages(total_count..total_count + backlog_size);
        total_count += backlog_size;
    }
    cluster.assert_delivered_once_without_throttling(0..total_count);

    // At full utilization, message `i + quota` arrives exactly one `window` after message `i`.
    let arrival_times: Vec<Instant> = cluster
        .provider
        .get_messages()
        .iter()
        .map(|mail| mail.received_at)
        .collect();
    let total_duration: Duration = arrival_times
        .windows(quota + 1)
        .map(|window_times| window_times[quota] - window_times[0])
        .sum();
    let utilization = (window * (total_count - quota) as u32).div_duration_f64(total_duration);
    let (call_count, total_micros) = cluster.redis.get_script_stats();
    println!(
        "{} relays: {:.1}% of the quota, {:.1} calls a message, {:.0} µs a call",
        backlog_sizes.len(),
        utilization * 100.0,
        call_count / total_count as f64,
        total_micros / call_count
    );
    assert!(utilization >= 0.95, "{utilization}");
}

#[test]
#[ignore = "needs redis-server"]
fn three_relays_use_one_quota_without_throttling() {
    assert_shared_quota_utilization(&[600, 180, 20]);
}

#[test]
#[ignore = "needs redis-server"]
fn ten_relays_use_one_quota_without_throttling() {
    assert_shared_quota_utilization(&[400, 200, 100, 50, 25, 12, 7, 3, 2, 1]);
}

#[test]
#[ignore = "needs redis-server"]
fn backlogged_relay_does_not_starve_low_volume_relay() {
    let cluster = TestCluster::start_with_quota(2, 10, Duration::from_secs(2));
    cluster.send_high_priority_messages(0, 0..300);
    cluster.wait_for_accepted_count(12);
    let build_bulk_message =
        |number| TestMessage::from_number(number).with_header("Precedence: bulk");
    cluster.relays[1]
        .build_load_generator()
        .send_messages(300..305, build_bulk_message)
        .into_result()
        .unwrap();
    let initial_count = cluster.provider.count_accepted();
    cluster.wait_for_accepted_count(initial_count + 20);
    assert_eq!(
        list_message_numbers(&cluster.provider)[..initial_count + 20]
            .iter()
            .filter(|&&number| number >= 300)
            .count(),
        5
    );
}

#[test]
#[ignore = "needs redis-server"]
fn retry_after_on_one_relay_throttles_all_relays() {
    for limits in ["limits = ['100/1m']", "limits = []"] {
        let cluster = TestCluster::start_with_limits(2, start_provider(), limits);
        let throttle_action =
            MockAction::from_reply("452 4.3.1 Rate limit exceeded, retry after 6 seconds");
        set_stage_action_once(&cluster.provider, MockStage::Dot, throttle_action);
        cluster.relays[0].send_messages([0]);
        cluster.relays[0].wait_for_status("/upstreams/0/state", "throttled");
        cluster.relays[1].wait_for_log_text("another relay was told to wait");
        cluster.relays[1].send_messages([1]);
        cluster.wait_for_accepted_count(2);
        let throttled_at = cluster.provider.get_exchanges(MockStage::Dot)[0].replied_at;
        assert!(
            cluster
                .provider
                .get_messages()
                .iter()
                .all(|mail| mail.received_at - throttled_at >= Duration::from_secs(6)),
            "{limits}"
        );
    }
}

#[test]
#[ignore = "needs redis-server"]
fn delivery_continues_when_redis_is_killed() {
    let mut cluster = TestCluster::start_with_quota(3, 30, Duration::from_secs(2));
    cluster
        .relays
        .iter()
        .zip([0..80, 80..160, 160..240])
        .for_each(|(relay, numbers)| relay.send_messages(numbers));
    cluster.wait_for_accepted_count(45);
    cluster.redis.process.kill().unwrap();
    cluster.wait_for_local_fallback();
    assert!(
        cluster.relays[0]
            .run_cli(&["status"])
            .stdout
            .contains("Redis")
    );
    cluster.wait_for_accepted_count((cluster.provider.count_accepted() + 60).min(240));
    cluster.redis = RedisProcess::start_on_port(cluster.redis.port, "").unwrap();
    cluster.wait_for_membership();
    cluster.wait_for_accepted_count(240);
    assert_eq!(
        list_sorted_numbers(&cluster.provider),
        Vec::from_iter(0..240)
    );
}

#[test]
#[ignore = "needs redis-server"]
fn unresponsive_redis_limits_each_relay_to_its_share_across_restart() {
    let mut cluster = TestCluster::start_with_quota(3, 30, HOUR);
    cluster.send_redis_signal(Signal::STOP);
    cluster.send_high_priority_messages(0, 0..25);
    cluster.wait_for_local_fallback();
    cluster.wait_for_accepted_count(10);
    cluster.relays[0].restart_daemon();
    cluster.wait_for_local_fallback();
    assert_eq!(cluster.provider.count_accepted(), 10);
    cluster.send_redis_signal(Signal::CONT);
    cluster.wait_for_membership();
    cluster.assert_delivered_once_without_throttling(0..25);
}

#[test]
#[ignore = "needs redis-server"]
fn remaining_quota_survives_redis_flush_reload_and_restart() {
    let mut cluster = TestCluster::start_with_quota(2, 30, HOUR);
    cluster.send_high_priority_messages(0, 0..10);
    cluster.wait_for_accepted_count(10);
    assert!(cluster.relays[0].reload_config(cluster.config.clone()));
    cluster.relays[0].restart_daemon();
    cluster.send_high_priority_messages(1, 10..12);
    cluster.wait_for_accepted_count(12);
    cluster.relays[1].wait_for_status(REMAINING_QUOTA_POINTER, 18);

    cluster.redis.run_command("FLUSHALL");
    wait_until("a relay recreates its Redis keys", || {
        cluster.redis.run_command("INFO keyspace").contains("keys=")
    });
    cluster.send_high_priority_messages(1, 12..40);
    cluster.wait_for_accepted_count(30);
    cluster.wait_for_membership();
    cluster.relays[1].wait_for_status("/queued", 10);
    cluster.assert_delivered_once_without_throttling(0..30);
}

#[test]
#[ignore = "needs redis-server"]
fn killed_relay_reservations_persist_until_expiry() {
    let mut cluster = TestCluster::start_with_limits(2, start_provider(), "limits = ['1/4s']");
    set_stage_action(&cluster.provider, MockStage::Dot, MockAction::Hold);
    cluster.relays[1].send_messages([0]);
    wait_until("the provider holds the reply to the final dot", || {
        cluster.provider.count_held_connections() == 1
    });
    // Sleep for one window. Within it, pacing would delay the surviving relay even if the killed
    // relay held no reservation.
    std::thread::sleep(Duration::from_secs(4));
    let killed_at = Instant::now();
    cluster.relays[1].kill_daemon();
    cluster.provider.release_connections();
    cluster.relays[0].send_messages([1]);
    wait_until("the surviving relay delivers message 1", || {
        list_message_numbers(&cluster.provider).contains(&1)
    });
    assert!(
        cluster.provider.get_messages().last().unwrap().received_at - killed_at
            > Duration::from_secs(2)
    );
    cluster.relays[0].wait_for_status(RELAY_COUNT_POINTER, 1);
}

#[test]
#[ignore = "needs redis-server"]
fn redis_connection_supports_password_and_tls_and_redacts_password() {
    let (provider, directory) = (start_provider(), TempDir::new().unwrap());
    let (certificates, untrusted_certificates) = (
        TestCertificates::generate_chain().unwrap(),
        TestCertificates::generate_chain().unwrap(),
    );
    let pem_path = directory.path().join("redis.pem");
    fs::write(
        &pem_path,
        [certificates.certificate, certificates.key].concat(),
    )
    .unwrap();
    let redis = RedisProcess::start_with_arguments(|port| {
        let tls_arguments = format!("--tls-cert-file {0} --tls-key-file {0}", pem_path.display());
        format!(
            "--port 0 --tls-port {port} {tls_arguments} --tls-auth-clients no --requirepass hunter2"
        )
    });
    let start_relay = |login: &str, extra_keys: &str, ca: &str| {
        let url = format!("rediss://{login}127.0.0.1:{}", redis.port);
        let shared_table = format!("[shared]\nurl = '{url}'\nca_file = 'ca.pem'\n{extra_keys}");
        TestRelay::start_daemon(
            ConfigBuilder::new(&provider)
                .with_global_keys(&shared_table)
                .with_file("ca.pem", ca)
                .with_file("redis.key", "hunter2\n"),
        )
    };
    let relays = [
        start_relay(":hunter2@", "", &certificates.ca),
        start_relay("", "password_file = 'redis.key'", &certificates.ca),
        start_relay(":hunter3@", "", &certificates.ca),
        start_relay(":hunter2@", "", &untrusted_certificates.ca),
    ];
    assert!(wait_for_redis_problem(&relays[2]).contains("WRONGPASS"));
    assert!(wait_for_redis_problem(&relays[3]).contains("certificate"));
    relays[..2]
        .iter()
        .for_each(|relay| relay.wait_for_status(RELAY_COUNT_POINTER, 2));
    for (number, relay) in relays.iter().enumerate() {
        relay.send_messages([number]);
        wait_for_accepted_count(&provider, number + 1);
        assert!(!format!("{}{}", relay.read_log(), relay.get_status()).contains("hunter"));
    }
}

#[test]
#[ignore = "needs redis-server"]
fn message_exceeding_remaining_quota_does_not_block_other_relays() {
    let cluster =
        TestCluster::start_with_limits(2, start_provider(), "limits = ['100 recipients/24h']");
    let build_60_recipient_message = |number| {
        TestMessage::from_number(number)
            .with_high_priority()
            .with_recipients((0..60).map(|index| format!("{index}@example.net")))
    };
    cluster.relays[1].send_message(build_60_recipient_message(0));
    cluster.relays[0].wait_for_status(REMAINING_QUOTA_POINTER, 40);
    cluster.relays[0].send_message(build_60_recipient_message(1));
    cluster.relays[0].wait_for_status("/queued", 1);
    cluster.relays[1].send_messages([2]);
    cluster.wait_for_accepted_count(2);
    assert_eq!(list_message_numbers(&cluster.provider), [0, 2]);
}

#[test]
#[ignore = "needs redis-server"]
fn resume_now_on_any_relay_clears_shared_throttle() {
    let cluster = TestCluster::start_with_limits(2, start_provider(), "limits = ['100/1m']");
    let throttle_action =
        MockAction::from_reply("452 4.3.1 Rate limit exceeded, retry after 61200 seconds");
    set_stage_action_once(&cluster.provider, MockStage::Dot, throttle_action);
    cluster.relays[0].send_messages([0]);
    cluster.relays[1].wait_for_log_text("another relay was told to wait");
    cluster.relays[1].send_messages([1]);
    cluster.relays[1].run_cli(&["resume", "--now"]);
    cluster.wait_for_accepted_count(2);
}

#[test]
#[ignore = "needs redis-server"]
fn sender_limit_applies_across_relays_with_one_redis_connection_each() {
    let format_sender_table = |name: &str, from: &str| {
        format!("\n[[sender]]\nname = '{name}'\nfrom = ['{from}']\nlimits = ['10/24h']")
    };
    let idle_senders = (0..1000).map(|number| {
        format_sender_table(&format!("idle{number}"), &format!("*@{number}.example"))
    });
    let senders = String::from_iter(idle_senders.chain([format_sender_table("all", "*")]));
    let provider = start_provider();
    let cluster = TestCluster::start_with_config(
        2,
        ConfigBuilder::new(&provider).with_global_keys(&senders),
        provider,
    );
    cluster.relays[0].send_messages(0..7);
    cluster.wait_for_accepted_count(7);
    cluster.relays[1].send_messages(7..20);
    cluster.wait_for_accepted_count(10);
    cluster.relays[1].wait_for_status("/queued", 10);
    assert_eq!(cluster.provider.count_accepted(), 10);
    assert!(
        cluster
            .redis
            .run_command("INFO clients")
            .contains("connected_clients:3\r")
    );
    assert!(cluster.redis.get_script_stats().0 < 1000.0);
}

#[test]
#[ignore = "needs redis-server"]
fn redis_outage_is_a_problem_from_alert_after_until_recovery() {
    let provider = start_provider();
    let mut redis = RedisProcess::start_with_arguments(|_| "--requirepass hunter2".into());
    let address = format!("127.0.0.1:{}", redis.port);
    let build_config = |alert_after: &str| {
        ConfigBuilder::new(&provider).with_global_keys(&format!(
            "alert_after = '{alert_after}'\nshared.url = 'redis://:hunter2@{address}'"
        ))
    };
    let mut relay = TestRelay::start_daemon(build_config("1h"));
    redis.process.kill().unwrap();
    wait_for_redis_problem(&relay);
    relay.run_cli(&["status", "--check"]).expect_success();

    assert!(relay.reload_config(build_config("2s")));
    wait_until("the status lists a `redis` problem", || {
        !get_problem_text(&relay, "redis").is_empty()
    });
    assert!(relay.reload_config(build_config("2s")));
    let text = get_problem_text(&relay, "redis");
    assert!(text.contains(&address), "after a reload: {text:?}");
    assert!(!text.contains("hunter2"), "{text}");
    assert_eq!(relay.run_cli(&["status", "--check"]).exit_code, 1);

    let _redis = RedisProcess::start_on_port(redis.port, "--requirepass hunter2").unwrap();
    wait_until("`status --check` succeeds", || {
        relay.run_cli(&["status", "--check"]).exit_code == 0
    });
}

#[test]
#[ignore = "needs redis-server"]
fn password_in_redis_error_reply_is_redacted() {
    // The reply to an unknown command repeats its arguments.
    let redis = RedisProcess::start_with_arguments(|_| "--rename-command AUTH LOGIN".into());
    let provider = start_provider();
    let relay = TestRelay::start_daemon(ConfigBuilder::new(&provider).with_global_keys(&format!(
        "alert_after = '1ms'\nshared.url = 'redis://:hunter2@127.0.0.1:{}'",
        redis.port
    )));
    wait_for_redis_problem(&relay);
    let output = format!("{}{}", relay.read_log(), relay.get_status());
    assert!(!output.contains("hunter2"), "{output}");
}

#[test]
#[ignore = "needs redis-server"]
fn check_command_reports_cause_of_redis_failure() {
    let provider = start_provider();
    let mut redis = RedisProcess::start_with_arguments(|_| "--requirepass hunter2".into());
    let address = format!("127.0.0.1:{}", redis.port);
    let assert_check_result = |login: &str, arguments: &[&str], exit_code, expected_text: &str| {
        let config = ConfigBuilder::new(&provider)
            .with_global_keys(&format!("shared.url = 'redis://{login}{address}'"));
        let output = TestRelay::new(config).run_cli(arguments);
        assert_eq!(output.exit_code, exit_code, "{output:?}");
        assert!(output.stdout.contains(expected_text), "{output:?}");
        assert!(!format!("{output:?}").contains("hunter"), "{output:?}");
    };
    assert_check_result(":hunter2@", &["check"], 0, &address);
    assert_check_result(":hunter3@", &["check"], 77, "WRONGPASS");
    assert_check_result("", &["check"], 77, "NOAUTH");
    redis.process.kill().unwrap();
    redis.process.wait().unwrap();
    assert_check_result(":hunter2@", &["check"], 69, "Connection refused");
    assert_check_result(":hunter2@", &["check", "--offline"], 0, "are valid");
}
