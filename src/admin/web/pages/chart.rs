//! Renders an SVG chart of sliding-window send totals against the quota. The SVG stretches to the
//! page width, so the labels are HTML elements, which do not scale.

use maud::{Html, html};

use crate::admin::status::model::SendRateSeries;
use crate::admin::web::formatting::format_amount;
use crate::duration::format_duration_short;

const WINDOW_COUNT: usize = 5;
const WIDTH: f64 = 800.0;
const HEIGHT: f64 = 100.0;

pub fn render_chart(series: &SendRateSeries) -> Html {
    let totals = compute_sliding_totals(series);
    let peak = totals.iter().copied().max().unwrap_or_default();
    let reference_value = series.quota.unwrap_or(peak);
    let to_y_coordinate =
        |units: u64| HEIGHT - HEIGHT * units as f64 / peak.max(reference_value).max(1) as f64;
    let x_step = WIDTH / totals.len().saturating_sub(1).max(1) as f64;
    let format_point = |(index, &total)| {
        format!(
            "{:.1},{:.1} ",
            x_step * index as f64,
            to_y_coordinate(total)
        )
    };
    let points: String = totals.iter().enumerate().map(format_point).collect();
    let latest = totals.last().copied().unwrap_or_default();
    html! {
        figure.plot {
            figcaption {
                span.legend.used {
                    (series.unit.as_str()) " sent in the last "
                    (format_duration_short(series.window_seconds)) ": "
                    (format_amount(latest, series.unit))
                }
                span.legend.mark {
                    @if series.quota.is_some() { "quota " } @else { "no quota; peak " }
                    (format_amount(reference_value, series.unit))
                }
            }
            svg viewBox={ "0 0 " (WIDTH) " " (HEIGHT) }
                preserveAspectRatio="none" aria-hidden="true"
            {
                polygon points={ "0," (HEIGHT) " " (points) (WIDTH) "," (HEIGHT) } {}
                polyline points=(points) {}
                line x1="0" x2=(WIDTH) y1=(to_y_coordinate(reference_value))
                    y2=(to_y_coordinate(reference_value)) {}
            }
            div.axis {
                span { (format_duration_short(series.window_seconds * WINDOW_COUNT as f64)) " ago" }
                span { "now" }
            }
        }
    }
}

/// Returns the total of the window that ends at each bucket, oldest first. Buckets from before the
/// start of `series` count as zero.
fn compute_sliding_totals(series: &SendRateSeries) -> Vec<u64> {
    let buckets_per_window = series.bars_per_window as usize;
    let sum_window = |offset| {
        series
            .bars
            .iter()
            .rev()
            .skip(offset)
            .take(buckets_per_window)
            .sum()
    };
    (0..=WINDOW_COUNT * buckets_per_window)
        .rev()
        .map(sum_window)
        .collect()
}
