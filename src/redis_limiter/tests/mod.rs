//! Tests clusters of relays in virtual time. The members, the Lua script and Redis are real; only
//! the script's clock is replaced.

mod simulator;

use std::path::Path;
use std::time::Duration;

use fastrand::Rng;
use mock_provider::{MockQuota, QuotaAlgorithm};
use scheduler::MonotonicTime;
use scheduler::rate_limit::{Channel, Cost, QuotaPriority, RateLimiter, ReserveAccess};

use super::RelayCluster;
use super::member::MemberRole;
use super::rate_limiter::lock_member;
use crate::config::Config;
use simulator::{
    BACKLOG_PRIORITY, ClusterSimulation, LATENCY, SINGLE_MESSAGE_COST, URGENT_PRIORITY, to_time,
};

#[test]
#[ignore = "needs redis-server"]
fn uneven_backlogs_use_quota_without_exceeding_it() {
    let cases: [(&str, &[usize]); 5] = [
        ("2/10s", &[9, 9, 9, 9, 9]),
        ("100/10s", &[1000, 0, 0]),
        ("100/10s", &[1000, 150, 20]),
        ("500/s", &[3000, 900, 40]),
        ("200/5s", &[2000, 500, 200, 100, 50, 20, 10, 5, 1, 0]),
    ];
    for (limit, backlogs) in cases {
        let mut simulation = ClusterSimulation::new(limit, backlogs);
        simulation.advance_time_to(to_time(0) + simulation.limit.window * 5);
        simulation.assert_within_quota();
        assert!(
            simulation.count_sent() as u64 * 100 >= simulation.limit.quota * 5 * 98,
            "{limit}: {:?}",
            simulation.count_sent_by_relay()
        );
    }
}

#[test]
#[ignore = "needs redis-server"]
fn lost_responses_and_bursty_load_neither_exceed_nor_waste_quota() {
    for seed in 0..20 {
        let mut rng = Rng::with_seed(seed);
        let mut simulation = ClusterSimulation::new(
            &format!("{}/3s", rng.u32(1..150)),
            &vec![0; rng.usize(2..6)],
        );
        simulation.redis.response_loss_rng = Some(rng.fork());
        while simulation.now < to_time(15) {
            let relay = rng.choice(&mut simulation.relays).unwrap();
            relay.backlog = rng.usize(..=simulation.limit.quota as usize) * rng.usize(..2);
            relay.priority = if rng.bool() {
                URGENT_PRIORITY
            } else {
                BACKLOG_PRIORITY
            };
            simulation.advance_time_to(simulation.now + Duration::from_millis(rng.u64(1..900)));
        }
        let sent_before = simulation.count_sent();
        simulation.relays[0].backlog = 1000;
        simulation.advance_time_to(simulation.now + (simulation.limit.window + LATENCY * 5) * 3);
        simulation.assert_within_quota();
        assert!(
            (simulation.count_sent() - sent_before) as u64 * 100 >= simulation.limit.quota * 3 * 95,
            "seed {seed}"
        );
    }
}

#[test]
#[ignore = "needs redis-server"]
fn idle_cluster_bursts_half_of_quota() {
    let mut simulation = ClusterSimulation::new("100/1m", &[50, 50]);
    simulation.advance_time_to(to_time(130));
    simulation
        .relays
        .iter_mut()
        .for_each(|relay| relay.backlog = 1000);
    simulation.advance_time_to(to_time(131));
    assert_eq!(simulation.count_sent(), 100 + 50);
}

#[test]
#[ignore = "needs redis-server"]
fn busy_relays_share_quota_regardless_of_lane() {
    let mut simulation = ClusterSimulation::new("60/10s", &[1000, 0, 0]);
    simulation.relays[0].priority = URGENT_PRIORITY;
    simulation.advance_time_to(to_time(21));
    let sent_before = simulation.count_sent();
    simulation.relays[1].backlog = 1000;
    simulation.relays[2].backlog = 1000;
    simulation.advance_time_to(to_time(51));
    let fair_share = (simulation.count_sent() - sent_before) / 3;
    assert!(
        simulation.count_sent_by_relay()[1..]
            .iter()
            .all(|&sent_count| sent_count * 10 >= fair_share * 9),
        "{:?}",
        simulation.count_sent_by_relay()
    );
}

#[test]
#[ignore = "needs redis-server"]
fn urgent_message_overtakes_peer_backlogs() {
    let mut simulation = ClusterSimulation::new("10/10s", &[0, 99, 99, 99, 99, 99, 99, 99]);
    simulation.advance_time_to(to_time(22));
    let sent_before = simulation.count_sent();
    simulation.relays[0].backlog = 1;
    simulation.relays[0].priority = URGENT_PRIORITY;
    simulation.advance_time_to(to_time(24));
    assert_eq!(simulation.count_sent_by_relay()[0], 1);
    assert!(simulation.count_sent() - sent_before <= 2);
}

#[test]
#[ignore = "needs redis-server"]
fn backlogs_preserve_reserve_for_urgent_messages() {
    let mut simulation = ClusterSimulation::new("1000/24h", &[1000, 1000, 0]);
    simulation.advance_time_to(to_time(5));
    assert_eq!(simulation.count_sent(), 900);
    assert_eq!(
        simulation.relays[2]
            .limiter
            .list_remaining_quota(to_time(5))[0]
            .1,
        100
    );
    simulation.relays[2].backlog = 1;
    simulation.relays[2].priority = URGENT_PRIORITY;
    simulation.advance_time_to(to_time(5) + LATENCY);
    assert!(
        simulation.relays[2]
            .limiter
            .check_quota(SINGLE_MESSAGE_COST, BACKLOG_PRIORITY, simulation.now)
            .is_err(),
        "a backlog message used a grant for an urgent request"
    );
    simulation.relays[2].backlog = 1000;
    simulation.advance_time_to(to_time(10));
    assert_eq!(simulation.count_sent_by_relay()[2], 100);
}

#[test]
#[ignore = "needs redis-server"]
fn retry_delay_pauses_peers_for_full_duration() {
    let mut simulation = ClusterSimulation::new("100/10s", &[0, 1000]);
    simulation.advance_time_to(to_time(2));
    simulation.relays[0].limiter.publish_retry_after(
        Channel::Single,
        "452 wait 5s",
        to_time(7),
        to_time(2),
    );
    simulation.advance_time_to(to_time(8));
    let resumed_at = simulation.relays[1]
        .send_times
        .iter()
        .find(|&&sent_at| sent_at > to_time(2))
        .unwrap();
    let (reason, until) = simulation.relays[1]
        .limiter
        .get_shared_retry_after(Channel::Single)
        .unwrap();
    assert_eq!(reason, "452 wait 5s");
    assert!(
        [resumed_at, &until]
            .iter()
            .all(|end| (to_time(7)..to_time(7) + LATENCY).contains(end))
    );
    assert_eq!(
        simulation.relays[0]
            .limiter
            .get_shared_retry_after(Channel::Single),
        None
    );
}

#[test]
#[ignore = "needs redis-server"]
fn fallback_enforces_share_and_rejoin_counts_usage_once() {
    for (limit, backlog, expected_count) in [("90/10s", 1000, 90), ("2/10s", 1000, 2)] {
        let mut simulation = ClusterSimulation::new(limit, &[0, 0, 0]);
        simulation.advance_time_to(to_time(2));
        simulation.is_redis_down = true;
        simulation.relays[0].backlog = backlog;
        simulation.advance_time_to(to_time(32));
        assert_eq!(
            (
                simulation.count_sent(),
                simulation.count_relays_in_fallback()
            ),
            (expected_count, 3)
        );
        simulation.is_redis_down = false;
        simulation.advance_time_to(to_time(35));
        assert_eq!(simulation.count_relays_in_fallback(), 0);
        simulation.assert_within_quota();
    }
    let mut simulation = ClusterSimulation::new("90/h", &[10, 10, 0]);
    simulation.advance_time_to(to_time(2));
    simulation.is_redis_down = true;
    simulation.relays[0].backlog = 1000;
    simulation.advance_time_to(to_time(4));
    simulation.is_redis_down = false;
    simulation.relays[0].backlog = 0;
    simulation.advance_time_to(to_time(8));
    assert_eq!(simulation.count_sent_by_relay(), [10 + 21, 10, 0]);
    assert_eq!(
        simulation.relays[2]
            .limiter
            .list_remaining_quota(to_time(8))[0]
            .1,
        90 - 41
    );
}

#[test]
#[ignore = "needs redis-server"]
fn relays_restore_usage_after_redis_flush() {
    let mut simulation = ClusterSimulation::new("100/h", &[0, 0, 60]);
    simulation.advance_time_to(to_time(3));
    simulation.redis.server.run_command("FLUSHALL");
    simulation.relays[0].backlog = 1000;
    simulation.advance_time_to(to_time(10));
    assert_eq!(
        (
            simulation.count_sent_by_relay(),
            simulation.count_relays_in_fallback()
        ),
        (vec![30, 0, 60], 0)
    );
}

#[test]
#[ignore = "needs redis-server"]
fn dead_relay_reservations_expire_one_window_after_missed_heartbeat() {
    let mut simulation = ClusterSimulation::new("4/h", &[0, 2]);
    simulation.advance_time_to(to_time(0) + LATENCY / 2);
    assert_eq!(
        simulation
            .relays
            .pop()
            .unwrap()
            .limiter
            .get_usage()
            .reserved
            .messages,
        2
    );
    simulation.relays[0].backlog = 1000;
    simulation.advance_time_to(to_time(3601));
    assert_eq!(simulation.count_sent(), 2 + 2);
    simulation.advance_time_to(to_time(3603));
    assert_eq!(
        (
            simulation.count_sent(),
            simulation.relays[0]
                .limiter
                .get_shared_status()
                .unwrap()
                .relays
        ),
        (2 + 4, 1)
    );
}

#[test]
#[ignore = "needs redis-server"]
fn unused_grant_is_released() {
    let mut simulation = ClusterSimulation::new("5000/h", &[1, 0]);
    simulation.advance_time_to(to_time(2));
    assert_eq!(
        simulation.relays[1]
            .limiter
            .list_remaining_quota(to_time(2))[0]
            .1,
        4999
    );
}

/// With `--nocapture`, prints the table in `docs/shared.md`.
#[test]
#[ignore = "needs redis-server"]
fn calls_per_message_stay_bounded_for_all_cluster_sizes() {
    for relay_count in [3, 10, 30, 100, 200] {
        let mut simulation = ClusterSimulation::new("200/12s", &vec![1000; relay_count]);
        simulation.advance_time_to(to_time(24));
        let ((call_count, micros), sent_count) = (
            simulation.redis.server.get_script_stats(),
            simulation.count_sent() as f64,
        );
        let (calls_per_second, micros_per_call, cpu_percent) =
            (call_count / 24.0, micros / call_count, micros / 24e4);
        println!(
            "{relay_count} busy relays: {calls_per_second:.0} calls a second, {micros_per_call:.0} µs each, {cpu_percent:.1}% of a core"
        );
        assert!(
            sent_count >= 0.95 * 400.0 && call_count < 3.0 * sent_count + 24.0 * relay_count as f64,
            "{call_count} calls for {sent_count} messages"
        );
    }
}

#[test]
#[ignore = "needs redis-server"]
fn fallback_divides_remaining_quota_and_preserves_reserve_across_restart() {
    let mut simulation = ClusterSimulation::new("300/24h", &[210, 0, 0]);
    simulation.advance_time_to(to_time(3));
    simulation.is_redis_down = true;
    simulation
        .relays
        .iter_mut()
        .for_each(|relay| relay.backlog = 1000);
    simulation.advance_time_to(to_time(10));
    assert_eq!(simulation.count_sent_by_relay(), [230, 20, 20]);
    (0..3).for_each(|relay_index| simulation.restart_relay(relay_index));
    simulation.advance_time_to(to_time(20));
    assert_eq!(simulation.count_sent(), 270);
    for (reserve_access, expected_counts) in [
        (ReserveAccess::Normal, [235, 25, 25]),
        (ReserveAccess::High, [240, 30, 30]),
    ] {
        simulation.relays.iter_mut().for_each(|relay| {
            relay.priority = QuotaPriority {
                reserve_access,
                ..URGENT_PRIORITY
            }
        });
        simulation.advance_time_to(simulation.now + Duration::from_secs(5));
        assert_eq!(simulation.count_sent_by_relay(), expected_counts);
    }
}

#[test]
#[ignore = "needs redis-server"]
fn exhausted_daily_quota_survives_redis_flush() {
    let mut simulation = ClusterSimulation::new("300/24h", &[1000, 0, 0]);
    simulation.advance_time_to(to_time(3));
    simulation.redis.server.run_command("FLUSHALL");
    simulation
        .relays
        .iter_mut()
        .for_each(|relay| relay.backlog = 1000);
    simulation.relays.reverse();
    simulation.advance_time_to(to_time(10));
    assert_eq!(
        (
            simulation.count_sent(),
            simulation.count_relays_in_fallback()
        ),
        (270, 0)
    );
    simulation.relays[0].priority = QuotaPriority {
        reserve_access: ReserveAccess::Normal,
        ..URGENT_PRIORITY
    };
    simulation.advance_time_to(to_time(12));
    assert_eq!(simulation.count_sent(), 285);
}

#[test]
#[ignore = "needs redis-server"]
fn cluster_paces_evenly_after_pause() {
    let mut simulation = ClusterSimulation::new("60/1m", &[1000, 1000, 1000]);
    simulation
        .relays
        .iter_mut()
        .for_each(|relay| relay.limiter.enable_even_pacing(Channel::Single));
    simulation.advance_time_to(to_time(150));
    let send_times = simulation.list_send_times();
    assert!(send_times.len() >= 148, "{}", send_times.len());
    assert!(
        send_times
            .windows(2)
            .all(|pair| pair[1] - pair[0] > Duration::from_millis(900))
    );
}

#[test]
#[ignore = "needs redis-server"]
fn throttle_on_one_relay_reduces_cluster_rate() {
    let mut simulation = ClusterSimulation::new("300/1m", &[9000, 9000, 0]);
    simulation.provider_quota = Some(MockQuota::new(
        QuotaAlgorithm::Fixed,
        100,
        Duration::from_mins(1),
    ));
    simulation.advance_time_to(to_time(300));
    let sent_before = simulation.count_sent();
    simulation.relays[1].backlog = 0;
    simulation.relays[2].backlog = 9000;
    simulation.advance_time_to(to_time(900));
    assert!(
        simulation.count_sent() - sent_before >= 950,
        "{:?}",
        simulation.count_sent_by_relay()
    );
    let send_times = simulation
        .list_send_times()
        .into_iter()
        .skip(sent_before)
        .collect::<Vec<_>>();
    let max_gap = send_times
        .windows(2)
        .map(|pair| pair[1] - pair[0])
        .max()
        .unwrap();
    assert!(max_gap < Duration::from_secs(4), "{max_gap:?}");
}

#[test]
#[ignore = "needs redis-server"]
fn any_relay_cancels_retry_delay_for_cluster() {
    let mut simulation = ClusterSimulation::new("100/10s", &[0, 0, 0]);
    simulation.relays[0].limiter.publish_retry_after(
        Channel::Single,
        "452 wait",
        to_time(60_000),
        to_time(0),
    );
    simulation.relays[2].backlog = 10;
    simulation.advance_time_to(to_time(5));
    assert_eq!(simulation.count_sent(), 0);
    simulation.relays[1].limiter.publish_retry_after(
        Channel::Single,
        "",
        MonotonicTime::ZERO,
        to_time(5),
    );
    simulation.advance_time_to(to_time(8));
    let peer_delays = simulation
        .relays
        .iter()
        .map(|relay| Some(relay.limiter.get_shared_retry_after(Channel::Single)?.1));
    assert_eq!(
        Vec::from_iter(peer_delays),
        [Some(MonotonicTime::ZERO), None, Some(MonotonicTime::ZERO)]
    );
    assert_eq!(simulation.count_sent(), 10);

    simulation.redis.server.run_command("FLUSHALL");
    simulation.relays[2].backlog = 10;
    simulation.advance_time_to(to_time(15));
    assert_eq!(
        simulation.count_sent(),
        20,
        "the cancelled delay was restored after FLUSHALL"
    );
}

#[test]
#[ignore = "needs redis-server"]
fn batch_limit_does_not_block_single_messages() {
    let mut simulation = ClusterSimulation::new("2 batches/10s", &[1000, 1000, 0]);
    simulation
        .relays
        .iter_mut()
        .for_each(|relay| relay.cost = Cost::from_batch(100, 100, 100));
    simulation.relays[2].cost = SINGLE_MESSAGE_COST;
    simulation.relays[2].backlog = 50;
    simulation.advance_time_to(to_time(29));
    assert_eq!(simulation.count_sent_by_relay(), [3, 3, 50]);
}

#[test]
#[ignore = "needs redis-server"]
fn sender_member_enforces_limit_and_sends_no_reports_when_idle() {
    let mut simulation = ClusterSimulation::with_role(MemberRole::Sender, "100/24h", &[0, 0]);
    assert_eq!(
        lock_member(&simulation.relays[0].limiter.member).compute_next_report_time(),
        MonotonicTime::NEVER
    );
    simulation.relays[0].backlog = 60;
    simulation.advance_time_to(to_time(5));
    let (call_count, _) = simulation.redis.server.get_script_stats();
    simulation.advance_time_to(to_time(500));
    assert_eq!(simulation.redis.server.get_script_stats().0, call_count);
    simulation.relays[1].backlog = 60;
    simulation.advance_time_to(to_time(505));
    assert_eq!(
        (
            simulation.count_sent_by_relay(),
            simulation.count_relays_in_fallback()
        ),
        (vec![60, 30], 0)
    );
}

#[test]
fn pending_request_selects_first_urgent_offer() {
    let limit = "100 recipients/h".parse().unwrap();
    let mut limiter = simulator::create_limiter(0, MemberRole::Upstream, limit);
    let mut get_pending_recipient_count = |offers: &[(usize, QuotaPriority)], now| {
        for &(recipient_count, priority) in offers {
            limiter
                .check_quota(Cost::from_message(recipient_count, 1), priority, now)
                .unwrap_err();
        }
        lock_member(&limiter.member).slot_requests[0]
            .pending
            .unwrap()
            .cost
            .recipients
    };
    assert_eq!(
        get_pending_recipient_count(
            &[
                (1, BACKLOG_PRIORITY),
                (2, URGENT_PRIORITY),
                (3, URGENT_PRIORITY),
                (4, BACKLOG_PRIORITY)
            ],
            to_time(0)
        ),
        2
    );
    assert_eq!(
        get_pending_recipient_count(&[(4, BACKLOG_PRIORITY)], to_time(1)),
        4
    );
}

#[test]
fn invalid_config_is_rejected_without_exposing_url() {
    let build_cluster = |shared_keys: &str| {
        let text = format!("[[upstream]]\naddress = \"localhost:25\"\n[shared]\n{shared_keys}");
        RelayCluster::new(
            &Config::from_toml(&text, Path::new("pacer.toml"))
                .unwrap()
                .shared
                .unwrap(),
        )
        .map(drop)
    };
    for (shared_keys, expected_text) in [
        ("url = 'redis://:hunter2@redis.example.com'", "in clear"),
        (
            "url = 'rediss://:hunter2@redis.example.com/#insecure'",
            "always verified",
        ),
        ("url = 'http://:hunter2@localhost'", "write `url` like"),
        (
            "url = 'redis://localhost/?protocol=hunter2'",
            "write `url` like",
        ),
        (
            "url = 'redis://:hunter2@localhost'\npassword_file = 'key'",
            "not both",
        ),
        ("url = 'redis://localhost'\nca_file = 'ca.pem'", "needs TLS"),
    ] {
        let error = build_cluster(shared_keys).unwrap_err().to_string();
        assert!(
            error.starts_with("pacer.toml:4: ")
                && error.contains(expected_text)
                && !error.contains("hunter2"),
            "{error}"
        );
    }
    for url in [
        "redis://:pw@[::1]",
        "rediss://me:pw@redis.example.com/2",
        "redis://redis.example.com",
        "unix:///run/r",
    ] {
        build_cluster(&format!("url = '{url}'")).unwrap();
    }
}

/// The suffixes of the keys that store a limit with a window of one hour.
const HOURLY_KEY_SUFFIXES: [&str; 3] =
    ["", ":messages/3600000ms:ends", ":messages/3600000ms:sizes"];

fn evict_key(simulation: &ClusterSimulation, suffix: &str) {
    let deleted_count: usize = redis::cmd("DEL")
        .arg(format!("smtp-pacer:2:{{provider}}{suffix}"))
        .query(&mut simulation.redis.server.open_connection())
        .unwrap();
    assert_eq!(deleted_count, 1, "{suffix}");
}

#[test]
#[ignore = "needs redis-server"]
fn relays_restore_usage_and_expiry_times_after_key_eviction() {
    for suffix in HOURLY_KEY_SUFFIXES {
        let mut simulation = ClusterSimulation::new("100/h", &[10, 20, 30]);
        simulation.advance_time_to(to_time(600));
        evict_key(&simulation, suffix);
        simulation.relays[0].backlog = 1000;
        simulation.advance_time_to(to_time(610));
        assert_eq!(simulation.count_sent_by_relay(), [40, 20, 30], "{suffix}");
        assert_eq!(simulation.count_relays_in_fallback(), 0, "{suffix}");
        simulation.advance_time_to(to_time(3700));
        assert_eq!(simulation.count_sent(), 90 + 60, "{suffix}");
    }
}

#[test]
#[ignore = "needs redis-server"]
fn usage_of_relay_that_sends_no_reports_survives_key_eviction() {
    for role in [MemberRole::Upstream, MemberRole::Sender] {
        for suffix in HOURLY_KEY_SUFFIXES {
            let mut simulation = ClusterSimulation::with_role(role, "100/h", &[10, 60]);
            simulation.advance_time_to(to_time(10));
            simulation.relays.pop();
            evict_key(&simulation, suffix);
            simulation.relays[0].backlog = 1000;
            simulation.advance_time_to(to_time(30));
            assert_eq!(simulation.count_sent(), 30, "{suffix}");
            simulation.advance_time_to(to_time(3700));
            assert_eq!(simulation.count_sent(), 30 + 90, "{suffix}");
        }
    }
}
