//! End-to-end benchmarks of the binary, with default logging. The output is Markdown.
//!
//! `cargo bench` runs `throughput`. `cargo bench -- backlog 50000 idle` runs the named scenarios,
//! each with an optional size. For `throughput` and `wide`, the size can also select rows:
//! `throughput 20mb,sendmail,0.5`.
//!
//! Postfix is measured too, if it is installed and the benchmark runs as root. Spools are created
//! in `TMPDIR`, which should be on a real disk.

mod backlog;
mod batches;
mod comparison;
mod concurrency;
mod history;
mod idle;
mod plot;
mod process;
mod quota;
mod relay;
mod reload;
mod report;
mod row_selection;
mod soak;
mod throughput;
mod timing;
mod workload;
mod workload_variants;

use anyhow::{Context, Result};

/// A scenario's name, its default size, and the function that runs it with a size.
type BenchmarkScenario = (&'static str, &'static str, fn(&str) -> Result<()>);

const SCENARIOS: &[BenchmarkScenario] = &[
    ("throughput", "1", |rows| {
        throughput::run_benchmark(rows.parse()?)
    }),
    ("wide", "1", |rows| {
        workload_variants::run_benchmark(rows.parse()?)
    }),
    ("backlog", "1000000", |message_count| {
        backlog::run_benchmark(message_count.parse()?)
    }),
    ("history", "5000000", |message_count| {
        history::run_benchmark(message_count.parse()?)
    }),
    ("crowd", "1", |scale| {
        concurrency::run_benchmark(scale.parse()?)
    }),
    ("idle", "30s", |duration| {
        idle::run_benchmark(humantime::parse_duration(duration)?)
    }),
    ("soak", "10m", |duration| {
        soak::run_benchmark(humantime::parse_duration(duration)?)
    }),
    ("quota", "5m", |duration| {
        let total_duration = humantime::parse_duration(duration)?;
        quota::run_benchmark(total_duration)?;
        println!();
        batches::run_benchmark(total_duration / 5)
    }),
    ("batches", "1m", |duration| {
        batches::run_benchmark(humantime::parse_duration(duration)?)
    }),
    ("plot", "docs/pacing.svg", |path| {
        plot::write_plot(path.as_ref())
    }),
];

fn main() -> Result<()> {
    let mut arguments: Vec<String> = std::env::args().skip(1).collect();
    // `cargo test --all-targets` also runs this binary, without `--bench`.
    if arguments
        .extract_if(.., |argument| argument == "--bench")
        .count()
        == 0
    {
        return Ok(());
    }
    if arguments.is_empty() {
        arguments.push("throughput".into());
    }
    let find_scenario = |argument: &str| SCENARIOS.iter().find(|(name, ..)| *name == argument);
    let mut arguments = arguments.iter().peekable();
    while let Some(argument) = arguments.next() {
        let scenario_names = SCENARIOS
            .iter()
            .map(|(name, size, _)| format!("{name} [{size}]"))
            .collect::<Vec<_>>()
            .join(", ");
        let (name, default_size, run_scenario) = find_scenario(argument).with_context(|| {
            format!("unknown scenario {argument:?}; expected one of: {scenario_names}")
        })?;
        let size = arguments
            .next_if(|argument| find_scenario(argument).is_none())
            .map_or(*default_size, String::as_str);
        println!("\n## {name}\n");
        run_scenario(size).with_context(|| format!("{name} {size}"))?;
    }
    Ok(())
}
