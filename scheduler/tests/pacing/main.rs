//! Tests the real scheduler in virtual time, against providers whose quota is shared with other
//! traffic.
//!
//! With `--nocapture` it prints the measurements in `docs/pacing.md`. `SEEDS=10` runs ten times as
//! many seeds against the goals. Regression baselines always use the default seeds.

mod backlog_scenario;
mod baselines;
mod bounds;
mod contended_quota;
mod django;
// Included by path, because a dependency on `mock_provider` would build axum and rustls.
#[path = "../../../mock_provider/src/quota.rs"]
mod quota;
#[path = "../simulator/mod.rs"]
mod simulator;
mod utilization;
