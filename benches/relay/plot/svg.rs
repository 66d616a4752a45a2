//! Renders a run as SVG: quota usage over time, above one tick mark per message.

use super::{PlotData, QUOTA, WINDOW};

const LEFT_X: f64 = 40.0;
const RIGHT_X: f64 = 740.0;
/// The y coordinates of the quota line, the zero line and the tick marks.
const QUOTA_Y: f64 = 56.0;
const ZERO_Y: f64 = 206.0;
const TICKS_Y: f64 = 214.0;
const SAMPLE_COUNT: u32 = 350;

const BLUE: &str = "#2f6fb7";
const AMBER: &str = "#d9910d";
const PURPLE: &str = "#9333b8";
const RED: &str = "#c92a2a";
const GREY: &str = "#555";

pub fn render_plot(data: &PlotData) -> String {
    let end_time = data.send_times.last().map_or(1.0, |last| last.ceil());
    let to_x = |time: f64| LEFT_X + (RIGHT_X - LEFT_X) * time / end_time;
    let window = WINDOW.as_secs();
    let mut elements = vec![
        render_text(
            LEFT_X,
            20.0,
            "start",
            GREY,
            &format!("Messages accepted in the last {window} s, and a tick for each"),
        ),
        render_text(RIGHT_X - 100.0, 20.0, "end", BLUE, "■ the relay"),
        render_text(RIGHT_X, 20.0, "end", AMBER, "■ other traffic"),
        render_usage_area(
            &[data.send_times.as_slice(), &data.other_request_times].concat(),
            end_time,
            AMBER,
        ),
        render_usage_area(&data.send_times, end_time, BLUE),
        format!(
            r#"<path d="M{LEFT_X} {QUOTA_Y}H{RIGHT_X}" stroke="{GREY}" stroke-dasharray="4 3"/>"#
        ),
        render_text(RIGHT_X, QUOTA_Y - 6.0, "end", GREY, "quota"),
        render_text(LEFT_X - 6.0, QUOTA_Y + 4.0, "end", GREY, &QUOTA.to_string()),
        render_text(LEFT_X - 6.0, ZERO_Y + 4.0, "end", GREY, "0"),
        render_vertical_lines(
            data.send_times.iter().copied().map(to_x),
            TICKS_Y,
            16.0,
            BLUE,
        ),
        render_vertical_lines(
            data.other_request_times.iter().copied().map(to_x),
            TICKS_Y,
            16.0,
            AMBER,
        ),
    ];
    for second in (0..=end_time as u64).step_by(window as usize) {
        elements.push(render_text(
            to_x(second as f64),
            TICKS_Y + 34.0,
            "middle",
            GREY,
            &format!("{second} s"),
        ));
    }
    let latency_ms = (data.urgent_sent_at - data.urgent_submitted_at) * 1e3;
    let mut add_marker = |times: &[f64], colour, label: &str| {
        elements.push(render_vertical_lines(
            times.iter().copied().map(to_x),
            QUOTA_Y - 10.0,
            TICKS_Y - QUOTA_Y + 26.0,
            colour,
        ));
        elements.extend(
            times
                .first()
                .map(|&first| render_text(to_x(first), QUOTA_Y - 14.0, "middle", colour, label)),
        );
    };
    add_marker(
        &[data.urgent_sent_at],
        PURPLE,
        &format!("urgent: waits {latency_ms:.0} ms"),
    );
    add_marker(&data.refusal_times, RED, "452: the relay pauses");
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 760 260\" font-family=\"sans-serif\" font-size=\"13\">\n\
         <title>Sends over time, against a quota of {QUOTA} in {window} s</title>\n\
         <rect width=\"760\" height=\"260\" fill=\"#fff\"/>\n{}\n</svg>\n",
        elements.join("\n")
    )
}

/// Renders a filled area that shows how many of `times` are in the trailing window, from 0 to
/// `end_time`.
fn render_usage_area(times: &[f64], end_time: f64, colour: &str) -> String {
    let format_point = |sample_index| {
        let fraction = f64::from(sample_index) / f64::from(SAMPLE_COUNT);
        let window = fraction * end_time - WINDOW.as_secs_f64()..fraction * end_time;
        let utilization =
            times.iter().filter(|time| window.contains(time)).count() as f64 / QUOTA as f64;
        format!(
            "{:.0},{:.0} ",
            LEFT_X + (RIGHT_X - LEFT_X) * fraction,
            ZERO_Y - (ZERO_Y - QUOTA_Y) * utilization
        )
    };
    let points: String = (0..=SAMPLE_COUNT).map(format_point).collect();
    format!(r#"<polygon points="{points}{RIGHT_X},{ZERO_Y}" fill="{colour}"/>"#)
}

fn render_vertical_lines(
    x_positions: impl Iterator<Item = f64>,
    top: f64,
    length: f64,
    colour: &str,
) -> String {
    let path: String = x_positions
        .map(|x| format!("M{x:.1} {top}v{length}"))
        .collect();
    format!(r#"<path d="{path}" stroke="{colour}"/>"#)
}

fn render_text(x: f64, y: f64, anchor: &str, colour: &str, label: &str) -> String {
    format!(r#"<text x="{x:.0}" y="{y}" text-anchor="{anchor}" fill="{colour}">{label}</text>"#)
}
