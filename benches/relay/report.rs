//! Prints Markdown tables one row at a time, and formats their values.

use std::time::Duration;

pub fn print_header(titles: &[&str]) {
    print_row(titles);
    print_row(&vec!["---"; titles.len()]);
}

pub fn print_row(cells: &[&str]) {
    println!("| {} |", cells.join(" | "));
}

pub fn compute_median(samples: &[f64]) -> Option<f64> {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted.get(sorted.len() / 2).copied()
}

/// Formats `samples` as "median (minimum to maximum)", or "-" if there are none.
pub fn format_median_and_range(samples: &[f64]) -> String {
    let Some(median) = compute_median(samples) else {
        return "-".into();
    };
    let (min, max) = samples
        .iter()
        .fold((median, median), |(low, high), &sample| {
            (low.min(sample), high.max(sample))
        });
    let precision = usize::from(median < 100.0);
    format!("{median:.precision$} ({min:.precision$} to {max:.precision$})")
}

pub fn format_milliseconds(durations: &[Duration]) -> String {
    let samples: Vec<f64> = durations
        .iter()
        .map(|duration| duration.as_secs_f64() * 1e3)
        .collect();
    format!("{} ms", format_median_and_range(&samples))
}

pub fn format_seconds(duration: Duration) -> String {
    format!("{:.2} s", duration.as_secs_f64())
}

pub fn format_mebibytes(bytes: u64) -> String {
    format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20))
}
