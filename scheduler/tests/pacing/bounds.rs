//! Checks the measurements of a scenario against goals and regression baselines.

use crate::backlog_scenario::{PacingMeasurement, compute_percentile};

/// Each quota with its default number of seeds. A larger quota takes longer to simulate and has
/// less variance.
const QUOTAS: [(usize, usize); 4] = [(10, 10), (30, 6), (100, 3), (1000, 1)];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Metric {
    /// The mean over all runs, in percent of the available quota.
    MeanUtilization,
    /// The lowest of any run, in percent of the available quota.
    WorstUtilization,
    /// In percent of the other traffic's requests.
    RefusalRate,
    /// The 99th percentile for password resets, in slots.
    ResetLatency,
}

/// A minimum for a utilization, or a maximum for any other metric.
#[derive(Clone, Copy, Debug)]
pub enum Bound {
    /// A requirement of the design, which must hold for any number of seeds.
    Goal(Metric, f64),
    /// A measured value with a small margin. It applies to the default seeds only.
    Baseline(Metric, f64),
}

impl Metric {
    fn compute_value(self, runs: &[PacingMeasurement]) -> f64 {
        let utilizations = runs.iter().map(|run| run.utilization * 100.0);
        match self {
            Metric::MeanUtilization => utilizations.sum::<f64>() / runs.len() as f64,
            Metric::WorstUtilization => utilizations.fold(f64::INFINITY, f64::min),
            Metric::RefusalRate => {
                let request_count: usize = runs.iter().map(|run| run.other_request_count).sum();
                let refused_count: usize = runs.iter().map(|run| run.other_refused_count).sum();
                100.0 * refused_count as f64 / request_count.max(1) as f64
            }
            Metric::ResetLatency => {
                let latencies = runs.iter().flat_map(|run| &run.reset_latencies);
                compute_percentile(latencies.copied().collect(), 99)
            }
        }
    }

    fn is_within_bound(self, value: f64, bound: f64) -> bool {
        match self {
            Metric::MeanUtilization | Metric::WorstUtilization => value >= bound,
            Metric::RefusalRate | Metric::ResetLatency => value <= bound,
        }
    }
}

/// Calls `run_scenario(quota, seed)` for each of `QUOTAS`, prints a table row, and returns a
/// description of each violated bound in `list_bounds(quota)`.
pub fn find_violations(
    label: &str,
    list_bounds: impl Fn(usize) -> Vec<Bound>,
    run_scenario: impl Fn(usize, u64) -> PacingMeasurement,
) -> Vec<String> {
    let seed_multiplier: usize = std::env::var("SEEDS").map_or(1, |text| text.parse().unwrap());
    let (mut row, mut violations) = (format!("| {label} |"), Vec::new());
    for (quota, seed_count) in QUOTAS {
        let seeds = (0..).take(seed_count * seed_multiplier);
        let runs = Vec::from_iter(seeds.map(|seed| run_scenario(quota, seed)));
        let [mean, worst, refusal_rate, latency] = [
            Metric::MeanUtilization,
            Metric::WorstUtilization,
            Metric::RefusalRate,
            Metric::ResetLatency,
        ]
        .map(|metric| metric.compute_value(&runs));
        row += &format!(" {mean:.0}% ({worst:.0}), {refusal_rate:.1}%, {latency:.1} |");
        for bound in list_bounds(quota) {
            let (metric, threshold, runs) = match bound {
                Bound::Goal(metric, threshold) => (metric, threshold, &runs[..]),
                Bound::Baseline(metric, threshold) => (metric, threshold, &runs[..seed_count]),
            };
            let value = metric.compute_value(runs);
            if !metric.is_within_bound(value, threshold) {
                violations.push(format!(
                    "{label}, quota {quota}: {value:.2} violates {bound:?}"
                ));
            }
        }
    }
    println!("{row}");
    violations
}
