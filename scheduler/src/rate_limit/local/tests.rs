//! Unit tests of each `LocalRateLimiter` rule, in virtual time. The crate's integration tests
//! combine them against simulated providers.

use fastrand::Rng;

use super::*;

const SINGLE_COST: Cost = Cost::from_message(1, 1);
const BATCH_COST: Cost = Cost::from_batch(100, 100, 100);
const BACKLOG_PRIORITY: QuotaPriority = QuotaPriority {
    reserve_access: ReserveAccess::Backlog,
    is_urgent: false,
};
const URGENT_PRIORITY: QuotaPriority = QuotaPriority {
    reserve_access: ReserveAccess::High,
    is_urgent: true,
};

fn build_time(seconds: f64) -> MonotonicTime {
    MonotonicTime(Duration::from_secs_f64(1000.0 + seconds))
}

fn build_quota(limits: &[&str]) -> Quota {
    let limits = limits.iter().map(|limit| limit.parse().unwrap()).collect();
    Quota {
        limits,
        reserve: 0.1,
    }
}

fn create_limiter(limits: &[&str]) -> LocalRateLimiter {
    LocalRateLimiter::new(&build_quota(limits), &Usage::default(), build_time(0.0))
}

fn build_report(limit: &str, remaining: u64, resets_in: Option<u64>) -> ReportedQuota {
    ReportedQuota {
        limit: limit.parse().unwrap(),
        remaining: Some(remaining),
        resets_in: resets_in.map(Duration::from_secs),
    }
}

impl LocalRateLimiter {
    fn consume_quota(
        &mut self,
        cost: Cost,
        priority: QuotaPriority,
        now: MonotonicTime,
    ) -> Result<(), RateLimitWait> {
        self.check_quota(cost, priority, now)?;
        self.reserve_quota(cost, priority, now);
        self.settle_reservation(cost, cost, now);
        Ok(())
    }

    fn consume_until_blocked(
        &mut self,
        cost: Cost,
        priority: QuotaPriority,
        now_seconds: f64,
    ) -> usize {
        std::iter::from_fn(|| {
            self.consume_quota(cost, priority, build_time(now_seconds))
                .ok()
        })
        .count()
    }

    /// Sends a backlog from `start_seconds` to `end_seconds`, with a timer that fires 1 ms late.
    /// Returns the number of messages sent.
    fn send_backlog(&mut self, start_seconds: f64, end_seconds: f64) -> usize {
        let (mut now, mut sent_count) = (build_time(start_seconds), 0);
        while now < build_time(end_seconds) {
            match self.consume_quota(SINGLE_COST, BACKLOG_PRIORITY, now) {
                Ok(()) => sent_count += 1,
                Err(wait) => now = wait.until + Duration::from_millis(1),
            }
        }
        sent_count
    }
}

#[test]
fn limiter_allows_half_quota_as_burst_and_spreads_remainder() {
    let mut limiter = create_limiter(&["100/1m"]);
    let intervals = [
        (0.0, 1.0),
        (1.0, 30.0),
        (30.0, 60.0),
        (60.0, 61.0),
        (61.0, 120.0),
    ];
    assert_eq!(
        intervals
            .map(|(start_seconds, end_seconds)| limiter.send_backlog(start_seconds, end_seconds)),
        [50, 25, 25, 50, 50]
    );
    assert_eq!(
        limiter.consume_until_blocked(SINGLE_COST, BACKLOG_PRIORITY, 200.0),
        50
    );
}

#[test]
fn urgent_message_waits_at_most_two_slot_intervals() {
    for seed in 0..100 {
        let mut rng = Rng::with_seed(seed);
        let quota = rng.usize(1..60);
        let mut limiter = create_limiter(&[&format!("{quota}/1m")]);
        let (mut now, mut send_times) = (build_time(0.0), Vec::new());
        for _ in 0..40 {
            now = now + Duration::from_millis(rng.u64(..40_000));
            for _ in 0..rng.usize(..=quota) {
                let requested_at = now;
                while let Err(wait) = limiter.consume_quota(SINGLE_COST, URGENT_PRIORITY, now) {
                    now = wait.until;
                }
                assert!(
                    (now - requested_at).as_secs_f64() <= 2.2 * 60.0 / quota as f64,
                    "seed {seed}"
                );
                send_times.push(now);
            }
        }
        let spans_full_window =
            |times: &[MonotonicTime]| times[quota] - times[0] >= Duration::from_mins(1);
        assert!(
            send_times.windows(quota + 1).all(spans_full_window),
            "seed {seed}"
        );
    }
}

#[test]
fn pacer_spaces_backlog_after_pause_and_charges_urgent_messages() {
    let mut limiter = create_limiter(&["60/1m"]);
    limiter.enable_even_pacing(Channel::Single);
    assert_eq!(limiter.send_backlog(500.0, 509.5), 10);
    (0..5).for_each(|_| {
        limiter
            .consume_quota(SINGLE_COST, URGENT_PRIORITY, build_time(509.5))
            .unwrap();
    });
    assert_eq!(limiter.send_backlog(509.5, 519.5), 5);
    assert_eq!(
        limiter.consume_until_blocked(SINGLE_COST, BACKLOG_PRIORITY, 540.0),
        1,
        "the backlog sent a burst after an idle period"
    );
    assert_eq!(
        limiter.consume_until_blocked(SINGLE_COST, BACKLOG_PRIORITY, 700.0),
        30
    );
}

#[test]
fn long_limit_wait_and_restart_enable_even_pacing() {
    let mut long_limit_limiter = create_limiter(&["60/1m", "100/h"]);
    assert_eq!(long_limit_limiter.send_backlog(0.0, 3000.0), 90);
    assert_eq!(
        long_limit_limiter.consume_until_blocked(SINGLE_COST, BACKLOG_PRIORITY, 4000.0),
        1
    );

    let mut original = create_limiter(&["60/1m"]);
    original
        .consume_quota(SINGLE_COST, BACKLOG_PRIORITY, build_time(0.0))
        .unwrap();
    let mut restarted = LocalRateLimiter::new(
        &build_quota(&["60/1m"]),
        &original.get_usage(),
        build_time(1.0),
    );
    assert_eq!(
        restarted.consume_until_blocked(SINGLE_COST, BACKLOG_PRIORITY, 1.0),
        1
    );
}

#[test]
fn late_timer_preserves_throughput_at_10000_per_second() {
    let mut limiter = create_limiter(&["10000/s"]);
    limiter.enable_even_pacing(Channel::Single);
    assert!((49_500..=50_000).contains(&limiter.send_backlog(0.0, 5.0)));
}

#[test]
fn throttle_reduces_rate_of_one_channel_until_recovery() {
    let mut limiter = create_limiter(&["100/1m", "10 batches/1m"]);
    assert_eq!(limiter.send_backlog(0.0, 24.0), 70);
    limiter.record_throttle(Channel::Single, build_time(60.0), build_time(24.0));
    let get_rate = |now_seconds| {
        limiter
            .get_reduced_rate(Channel::Single, build_time(now_seconds))
            .map(|rate| rate.submissions_per_window.round())
    };
    assert_eq!(
        [60.0, 240.0, 420.0, 600.0].map(get_rate),
        [Some(67.0), Some(69.0), Some(79.0), None]
    );
    assert_eq!(limiter.send_backlog(60.0, 120.0), 67);
    assert_eq!(
        limiter.consume_until_blocked(BATCH_COST, BACKLOG_PRIORITY, 120.0),
        5
    );
}

#[test]
fn adaptive_rate_requires_second_throttle_without_limits() {
    let mut limiter = create_limiter(&[]);
    let reduced_rates = [0.0, 60.0].map(|now_seconds| {
        (0..100).for_each(|_| {
            limiter
                .consume_quota(SINGLE_COST, BACKLOG_PRIORITY, build_time(now_seconds))
                .unwrap();
        });
        limiter.record_throttle(
            Channel::Single,
            build_time(now_seconds + 60.0),
            build_time(now_seconds),
        );
        let reduced_rate = limiter.get_reduced_rate(Channel::Single, build_time(now_seconds));
        reduced_rate.map(|rate| rate.submissions_per_window.round())
    });
    assert_eq!(reduced_rates, [None, Some(95.0)]);
}

#[test]
fn backlog_resumes_after_long_pause_or_contended_window() {
    let mut long_pause_limiter = create_limiter(&["100/1m"]);
    long_pause_limiter.send_backlog(0.0, 10.0);
    long_pause_limiter.record_throttle(Channel::Single, build_time(60_000.0), build_time(10.0));
    assert_eq!(long_pause_limiter.send_backlog(60_000.0, 60_059.9), 100);

    let mut contended_limiter = create_limiter(&["100/1m"]);
    contended_limiter.record_throttle(Channel::Single, build_time(50.0), build_time(0.0));
    assert_eq!(contended_limiter.send_backlog(50.0, 109.9), 50);
    assert_eq!(
        contended_limiter.get_reduced_rate(Channel::Single, build_time(290.0)),
        None
    );
}

#[test]
fn reserve_splits_into_halves_in_limit_unit() {
    let mut limiter = create_limiter(&["10000 recipients/24h"]);
    let sent_counts = [
        ReserveAccess::Backlog,
        ReserveAccess::Normal,
        ReserveAccess::High,
    ]
    .map(|reserve_access| {
        limiter.consume_until_blocked(
            Cost::from_message(100, 1),
            QuotaPriority {
                reserve_access,
                ..URGENT_PRIORITY
            },
            0.0,
        )
    });
    assert_eq!(sent_counts, [90, 5, 5]);
}

#[test]
fn limiter_enforces_tightest_limit_across_units() {
    let mut limiter = create_limiter(&["100/h", "70 recipients/h", "10MB/h"]);
    assert_eq!(
        limiter.consume_until_blocked(Cost::from_message(1, 4_000_000), URGENT_PRIORITY, 0.0),
        2
    );
    assert_eq!(
        limiter.consume_until_blocked(Cost::from_message(10, 1), URGENT_PRIORITY, 0.0),
        6
    );
}

#[test]
fn limiter_allows_message_larger_than_burst_size() {
    let mut limiter = create_limiter(&["10 recipients/1m"]);
    let sent_counts = [0.0, 59.0, 60.0].map(|now_seconds| {
        limiter.consume_until_blocked(Cost::from_message(9, 1), URGENT_PRIORITY, now_seconds)
    });
    assert_eq!(sent_counts, [1, 0, 1]);
}

#[test]
fn reservation_releases_immediately_if_unused_or_one_window_after_reply() {
    let mut limiter = create_limiter(&["1/1m"]);
    limiter.enable_even_pacing(Channel::Single);
    limiter.reserve_quota(SINGLE_COST, BACKLOG_PRIORITY, build_time(0.0));
    assert!(
        limiter
            .check_quota(SINGLE_COST, URGENT_PRIORITY, build_time(0.0))
            .is_err()
    );
    limiter.settle_reservation(SINGLE_COST, Cost::ZERO, build_time(1.0));
    assert_eq!(
        limiter.check_quota(SINGLE_COST, BACKLOG_PRIORITY, build_time(1.0)),
        Ok(())
    );
    limiter.reserve_quota(SINGLE_COST, BACKLOG_PRIORITY, build_time(1.0));
    limiter.settle_reservation(SINGLE_COST, SINGLE_COST, build_time(10.0));
    assert_eq!(
        limiter
            .check_quota(SINGLE_COST, URGENT_PRIORITY, build_time(69.0))
            .unwrap_err()
            .until,
        build_time(70.0)
    );
    assert_eq!(
        limiter.check_quota(SINGLE_COST, URGENT_PRIORITY, build_time(70.0)),
        Ok(())
    );
}

#[test]
fn limiter_preserves_usage_across_restart_and_limit_change() {
    let mut original = create_limiter(&["10/h"]);
    original.consume_until_blocked(SINGLE_COST, URGENT_PRIORITY, 0.0);
    for (limit, expected_remaining) in [
        ("12/h", 2),
        ("15/24h", 5),
        ("10/30m", 0),
        ("30 recipients/h", 20),
    ] {
        let mut restarted = LocalRateLimiter::new(
            &build_quota(&[limit]),
            &original.get_usage(),
            build_time(1.0),
        );
        assert_eq!(
            restarted.list_remaining_quota(build_time(1.0))[0].1,
            expected_remaining as u64,
            "{limit}"
        );
        assert_eq!(
            restarted.consume_until_blocked(SINGLE_COST, URGENT_PRIORITY, 1.0),
            expected_remaining,
            "{limit}"
        );
    }
}

#[test]
fn sliding_window_log_bounds_record_count_for_monthly_limit() {
    let mut limiter = create_limiter(&["1000000/month"]);
    (0..100_000).for_each(|index| {
        limiter.settle_reservation(SINGLE_COST, SINGLE_COST, build_time(f64::from(index * 26)));
    });
    assert!(
        limiter
            .get_usage()
            .records
            .values()
            .all(|records| records.len() <= 1001)
    );
}

#[test]
fn limiter_estimates_backlog_drain_time() {
    let mut limiter = create_limiter(&["100/1m"]);
    let estimate_seconds = |limiter: &mut LocalRateLimiter| {
        [0, 50, 75, 150, 500].map(|message_count| {
            limiter
                .estimate_drain_time(SINGLE_COST * message_count, build_time(0.0))
                .as_secs()
        })
    };
    assert_eq!(estimate_seconds(&mut limiter), [0, 0, 29, 60, 298]);
    limiter.enable_even_pacing(Channel::Single);
    assert_eq!(estimate_seconds(&mut limiter), [0, 29, 44, 89, 299]);
}

#[test]
fn reported_quota_sets_or_lowers_limit_but_never_raises_it() {
    for (configured_limits, expected_quota) in [(&[][..], 20), (&["30/1m"], 20), (&["10/1m"], 10)] {
        let mut limiter = create_limiter(configured_limits);
        limiter.apply_reported_quota(build_report("20/1m", 20, Some(60)), build_time(0.0));
        assert_eq!(limiter.send_backlog(0.0, 119.0), 2 * expected_quota);
    }
}

#[test]
fn limiter_subtracts_external_usage_from_sliding_window() {
    let mut limiter = create_limiter(&[]);
    limiter.apply_reported_quota(
        build_report("1000 recipients/24h", 300, None),
        build_time(0.0),
    );
    assert_eq!(limiter.list_remaining_quota(build_time(0.0))[0].1, 300);
    assert_eq!(
        [BACKLOG_PRIORITY, URGENT_PRIORITY].map(|priority| limiter.consume_until_blocked(
            SINGLE_COST,
            priority,
            0.0
        )),
        [200, 100]
    );
}

#[test]
fn out_of_range_reports_have_no_effect_after_one_window() {
    let valid_report = build_report("10/1m", u64::MAX, Some(u64::MAX));
    let build_report_with_limit = |quota, window| ReportedQuota {
        limit: Limit {
            quota,
            window,
            ..valid_report.limit
        },
        ..valid_report
    };
    let minute = valid_report.limit.window;
    for reported in [
        valid_report,
        build_report("10/1m", 0, Some(u64::MAX)),
        build_report_with_limit(0, minute),
        build_report_with_limit(u64::MAX, minute),
        build_report_with_limit(1, Duration::ZERO),
        build_report_with_limit(1, Duration::MAX),
    ] {
        let mut limiter = create_limiter(&["10/1m"]);
        limiter.apply_reported_quota(reported, build_time(0.0));
        assert_eq!(limiter.send_backlog(60.0, 119.0), 10, "{reported:?}");
    }
}

/// Sends `batch_count` batches sequentially to a provider that reports its fixed window of `window`
/// seconds. Other clients use the fraction `external_load` of `quota`. Returns the elapsed seconds,
/// the number of refused batches, and the refusal rate of the other clients.
fn simulate_batch_sending(
    batch_count: usize,
    quota: u64,
    window: u64,
    external_load: f64,
    seed: u64,
) -> (f64, usize, f64) {
    let mut rng = Rng::with_seed(seed);
    let (mut limiter, window_seconds) = (create_limiter(&[]), window as f64);
    let (mut request_count, mut resets_at) = (0, rng.f64() * window_seconds);
    let mut send_request = |now: f64| {
        while resets_at <= now {
            request_count = 0;
            resets_at += window_seconds;
        }
        request_count += 1;
        let limit = format!("{quota} batches/{window}s");
        (
            request_count <= quota,
            build_report(
                &limit,
                quota.saturating_sub(request_count),
                Some((resets_at - now).ceil() as u64),
            ),
        )
    };
    let mut sample_arrival_gap =
        || -(1.0 - rng.f64()).ln() * window_seconds / (external_load * quota as f64);
    let (mut now, mut sent_count, mut refused_count) = (0.0, 0, 0);
    let (mut next_external_at, mut external_refusals) = (sample_arrival_gap(), Vec::new());
    while sent_count < batch_count {
        if let Err(wait) = limiter.check_quota(BATCH_COST, BACKLOG_PRIORITY, build_time(now)) {
            now = (wait.until - build_time(0.0)).as_secs_f64() + 0.001;
            continue;
        }
        limiter.reserve_quota(BATCH_COST, BACKLOG_PRIORITY, build_time(now));
        now += 0.05;
        while next_external_at < now {
            external_refusals.push(f64::from(!send_request(next_external_at).0));
            next_external_at += sample_arrival_gap();
        }
        let (is_accepted, reported) = send_request(now);
        limiter.settle_reservation(
            BATCH_COST,
            BATCH_COST * u64::from(is_accepted),
            build_time(now),
        );
        limiter.apply_reported_quota(reported, build_time(now));
        sent_count += usize::from(is_accepted);
        refused_count += usize::from(!is_accepted);
    }
    (
        now,
        refused_count,
        external_refusals.iter().sum::<f64>() / external_refusals.len().max(1) as f64,
    )
}

#[test]
fn batches_use_quota_reported_only_in_headers() {
    for seed in 0..50 {
        for (batch_count, window, max_seconds) in [(60, 3, 21.0), (50, 60, 300.0)] {
            let (seconds, refused_count, _) =
                simulate_batch_sending(batch_count, 10, window, 0.0, seed);
            assert!(
                seconds < max_seconds && refused_count == 0,
                "seed {seed}: {seconds} s, {refused_count} refused"
            );
        }
    }
}

#[test]
fn reported_quota_prevents_refusals_of_external_traffic() {
    for seed in 0..10 {
        let (seconds, refused_count, external_refusal_rate) =
            simulate_batch_sending(1400, 100, 60, 0.3, seed);
        let utilization = 1200.0 / seconds;
        assert!(
            utilization > 0.9 && refused_count <= 2 && external_refusal_rate < 0.03,
            "seed {seed}: {utilization}, {refused_count}, {external_refusal_rate}"
        );
    }
}
