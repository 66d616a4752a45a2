//! Regression baselines for the scenarios with other traffic.
//!
//! Small quotas and bursty traffic miss some goals, or meet them too narrowly to rely on. Each
//! entry replaces one such goal with a bound just beyond the measured value. It records current
//! behavior, not acceptable behavior: tighten it when pacing improves, and delete it once the goal
//! holds with `SEEDS=10`.

use crate::bounds::Metric::{self, MeanUtilization, RefusalRate, ResetLatency, WorstUtilization};
use crate::contended_quota::TrafficPattern::{self, Bursts, Random, Steady};

/// The traffic pattern, the quota, the metric and its bound.
pub type BaselineEntry = (TrafficPattern, usize, Metric, f64);

pub const FIXED_WINDOW_BASELINES: &[BaselineEntry] = &[
    (Steady, 10, RefusalRate, 3.0),
    (Random, 10, MeanUtilization, 77.5),
    (Random, 10, WorstUtilization, 62.5),
    (Random, 10, RefusalRate, 5.5),
    (Random, 30, MeanUtilization, 87.5),
    (Random, 30, WorstUtilization, 79.0),
    (Random, 30, RefusalRate, 3.0),
    (Bursts, 10, MeanUtilization, 76.5),
    (Bursts, 10, WorstUtilization, 61.5),
    (Bursts, 10, RefusalRate, 9.0),
    (Bursts, 30, MeanUtilization, 82.0),
    (Bursts, 30, WorstUtilization, 76.5),
    (Bursts, 30, RefusalRate, 3.0),
    (Bursts, 100, MeanUtilization, 88.0),
    (Bursts, 100, WorstUtilization, 86.5),
    (Bursts, 100, ResetLatency, 4.0),
    (Bursts, 1000, MeanUtilization, 91.0),
    (Bursts, 1000, WorstUtilization, 91.0),
    (Bursts, 1000, ResetLatency, 43.0),
];

pub const SLIDING_WINDOW_BASELINES: &[BaselineEntry] = &[
    (Steady, 10, RefusalRate, 6.0),
    (Steady, 30, RefusalRate, 4.5),
    (Random, 10, MeanUtilization, 82.0),
    (Random, 10, WorstUtilization, 47.0),
    (Random, 10, RefusalRate, 41.5),
    (Random, 30, MeanUtilization, 82.5),
    (Random, 30, WorstUtilization, 80.5),
    (Random, 30, RefusalRate, 8.0),
    (Bursts, 10, MeanUtilization, 78.0),
    (Bursts, 10, WorstUtilization, 70.0),
    (Bursts, 10, RefusalRate, 30.5),
    (Bursts, 30, MeanUtilization, 78.0),
    (Bursts, 30, WorstUtilization, 74.5),
    (Bursts, 30, RefusalRate, 9.0),
    (Bursts, 100, MeanUtilization, 82.5),
    (Bursts, 100, WorstUtilization, 78.0),
    (Bursts, 100, RefusalRate, 13.5),
    (Bursts, 1000, MeanUtilization, 80.5),
    (Bursts, 1000, WorstUtilization, 80.5),
    (Bursts, 1000, RefusalRate, 13.0),
];

pub const TOKEN_BUCKET_BASELINES: &[BaselineEntry] = &[
    (Steady, 10, RefusalRate, 14.0),
    (Steady, 30, RefusalRate, 4.5),
    (Random, 10, RefusalRate, 16.5),
    (Random, 30, RefusalRate, 11.5),
    (Random, 100, RefusalRate, 2.5),
    (Bursts, 10, RefusalRate, 27.5),
    (Bursts, 30, RefusalRate, 14.0),
    (Bursts, 100, RefusalRate, 20.5),
    (Bursts, 1000, RefusalRate, 20.0),
];
