//! Tests the steady-state quota utilization of a backlog, and its effect on other traffic and on
//! urgent messages.

use crate::backlog_scenario::{BacklogScenario, PacingMeasurement};
use crate::baselines::{
    BaselineEntry, FIXED_WINDOW_BASELINES, SLIDING_WINDOW_BASELINES, TOKEN_BUCKET_BASELINES,
};
use crate::bounds::{Bound, Metric, find_violations};
use crate::contended_quota::TrafficPattern;
use crate::quota::QuotaAlgorithm;

const ALGORITHMS: [QuotaAlgorithm; 3] = [
    QuotaAlgorithm::Fixed,
    QuotaAlgorithm::Sliding,
    QuotaAlgorithm::Bucket,
];
const WARMUP_WINDOWS: u32 = 6;
const MEASURED_WINDOWS: u32 = 15;
/// In percent of the other traffic's requests.
const REFUSAL_RATE_GOAL: f64 = 3.0;
/// In slots.
const RESET_LATENCY_GOAL: f64 = 3.0;

/// Returns the goals of every scenario. `utilization` is in percent, and the worst run may be
/// `tolerance` percentage points below it.
fn list_common_goals(utilization: f64, tolerance: f64) -> [(Metric, f64); 3] {
    [
        (Metric::MeanUtilization, utilization),
        (Metric::WorstUtilization, utilization - tolerance),
        (Metric::ResetLatency, RESET_LATENCY_GOAL),
    ]
}

/// Asserts `goals` for a scenario with no other traffic in its measured period.
fn assert_goals_for_each_algorithm(
    label: &str,
    goals: [(Metric, f64); 3],
    run_scenario: impl Fn(QuotaAlgorithm, usize, u64) -> PacingMeasurement,
) {
    let violations = ALGORITHMS.map(|algorithm| {
        find_violations(
            &format!("{label}, {algorithm:?}"),
            |_| goals.map(|(metric, goal)| Bound::Goal(metric, goal)).into(),
            |quota, seed| run_scenario(algorithm, quota, seed),
        )
    });
    assert_eq!(violations.concat(), [""; 0]);
}

fn measure_steady_state(mut scenario: BacklogScenario) -> PacingMeasurement {
    scenario.run_windows(WARMUP_WINDOWS);
    scenario.run_windows(MEASURED_WINDOWS)
}

/// Asserts the goals for each traffic pattern, except where `baselines` replaces one.
/// `utilization_goal` is in percent.
fn assert_bounds_with_other_traffic(
    algorithm: QuotaAlgorithm,
    utilization_goal: f64,
    baselines: &[BaselineEntry],
) {
    let list_bounds = |traffic, quota: usize| {
        let select_bound = |(metric, goal)| {
            baselines
                .iter()
                .find(|entry| (entry.0, entry.1, entry.2) == (traffic, quota, metric))
                .map_or(Bound::Goal(metric, goal), |&(.., baseline)| {
                    Bound::Baseline(metric, baseline)
                })
        };
        list_common_goals(utilization_goal, 100.0 / (quota as f64).sqrt())
            .into_iter()
            .chain([(Metric::RefusalRate, REFUSAL_RATE_GOAL)])
            .map(select_bound)
            .collect()
    };
    let patterns = [
        TrafficPattern::Steady,
        TrafficPattern::Random,
        TrafficPattern::Bursts,
    ];
    let violations = patterns.map(|traffic| {
        find_violations(
            &format!("{traffic:?} traffic, {algorithm:?}"),
            |quota| list_bounds(traffic, quota),
            |quota, seed| {
                measure_steady_state(BacklogScenario::new(
                    algorithm,
                    quota,
                    Some(quota),
                    traffic,
                    seed,
                ))
            },
        )
    });
    assert_eq!(violations.concat(), [""; 0]);
}

#[test]
fn utilization_recovers_after_outage_with_correct_limit() {
    assert_goals_for_each_algorithm(
        "Right limit, after an outage",
        list_common_goals(98.0, 0.0),
        |algorithm, quota, seed| {
            let mut scenario =
                BacklogScenario::new(algorithm, quota, Some(quota), TrafficPattern::None, seed);
            scenario.run_windows(1);
            scenario.simulate_outage();
            scenario.run_windows(2);
            scenario.run_windows(10)
        },
    );
}

#[test]
fn adaptive_rate_converges_without_configured_limit() {
    assert_goals_for_each_algorithm(
        "No limit",
        list_common_goals(95.0, 3.0),
        |algorithm, quota, seed| {
            measure_steady_state(BacklogScenario::new(
                algorithm,
                quota,
                None,
                TrafficPattern::None,
                seed,
            ))
        },
    );
}

#[test]
fn adaptive_rate_converges_when_limit_is_three_times_quota() {
    assert_goals_for_each_algorithm(
        "Limit three times too high",
        list_common_goals(95.0, 3.0),
        |algorithm, quota, seed| {
            measure_steady_state(BacklogScenario::new(
                algorithm,
                quota,
                Some(3 * quota),
                TrafficPattern::None,
                seed,
            ))
        },
    );
}

#[test]
fn pacer_shares_fixed_window_with_other_traffic() {
    assert_bounds_with_other_traffic(QuotaAlgorithm::Fixed, 90.0, FIXED_WINDOW_BASELINES);
}

#[test]
fn pacer_shares_sliding_window_with_other_traffic() {
    assert_bounds_with_other_traffic(QuotaAlgorithm::Sliding, 85.0, SLIDING_WINDOW_BASELINES);
}

#[test]
fn pacer_shares_token_bucket_with_other_traffic() {
    assert_bounds_with_other_traffic(QuotaAlgorithm::Bucket, 95.0, TOKEN_BUCKET_BASELINES);
}

#[test]
fn adaptive_rate_reaches_doubled_quota_within_ten_windows() {
    assert_goals_for_each_algorithm(
        "Ten windows after the quota doubled",
        list_common_goals(95.0, 0.0),
        |algorithm, quota, seed| {
            let mut scenario = BacklogScenario::new(
                algorithm,
                quota / 2,
                Some(quota),
                TrafficPattern::None,
                seed,
            );
            scenario.run_windows(WARMUP_WINDOWS + seed as u32 % 5);
            scenario.contended_quota.borrow_mut().quota.quota = quota;
            scenario.run_windows(10);
            scenario.run_windows(3)
        },
    );
}

#[test]
fn adaptive_rate_recovers_within_ten_windows_after_other_traffic_stops() {
    assert_goals_for_each_algorithm(
        "Ten windows after others stopped",
        list_common_goals(95.0, 0.0),
        |algorithm, quota, seed| {
            let mut scenario =
                BacklogScenario::new(algorithm, quota, Some(quota), TrafficPattern::Random, seed);
            scenario.run_windows(WARMUP_WINDOWS + seed as u32 % 5);
            scenario.contended_quota.borrow_mut().traffic = TrafficPattern::None;
            scenario.run_windows(10);
            scenario.run_windows(3)
        },
    );
}

#[test]
fn reload_resets_adaptive_rate() {
    for seed in 0..5 {
        let mut scenario = BacklogScenario::new(
            QuotaAlgorithm::Fixed,
            50,
            Some(100),
            TrafficPattern::None,
            seed,
        );
        scenario.run_windows(WARMUP_WINDOWS);
        scenario.contended_quota.borrow_mut().quota.quota = 100;
        scenario.simulation.reload_config();
        let utilization = scenario.run_windows(1).utilization;
        assert!(utilization >= 0.95, "seed {seed}: {utilization}");
    }
}
