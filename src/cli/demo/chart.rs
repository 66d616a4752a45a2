//! Draws one row per second, with one marker per message that the provider accepted in that second.
//! On a terminal, the current row is redrawn above a progress line. Otherwise only completed rows
//! are printed.

use std::io::{self, Write};
use std::time::Instant;

use anyhow::Result;
use console::{StyledObject, style};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

use super::environment::{QUOTA, QUOTA_WINDOW};

#[derive(Clone, Copy, PartialEq)]
enum ChartMarker {
    Relayed,
    Urgent,
    External,
}

impl ChartMarker {
    fn render_symbol(self) -> StyledObject<char> {
        match self {
            ChartMarker::Relayed => style('■').cyan(),
            ChartMarker::Urgent => style('◆').magenta().bold(),
            ChartMarker::External => style('□').yellow(),
        }
    }
}

pub struct DeliveryChart {
    progress_bar: ProgressBar,
    /// End of the current row's window. `None` until the first arrival.
    row_end_time: Option<Instant>,
    row_number: usize,
    markers: Vec<ChartMarker>,
    annotations: Vec<StyledObject<String>>,
}

impl DeliveryChart {
    pub fn new(message_count: usize) -> Result<DeliveryChart> {
        let [relayed, urgent, external] = [
            ChartMarker::Relayed,
            ChartMarker::Urgent,
            ChartMarker::External,
        ]
        .map(ChartMarker::render_symbol);
        writeln!(
            io::stdout(),
            "      {relayed} sent by the relay   {urgent} urgent   {external} other traffic"
        )?;
        let progress_bar =
            ProgressBar::with_draw_target(Some(message_count as u64), ProgressDrawTarget::stdout())
                .with_style(ProgressStyle::with_template(
                    "{msg}\n\n      {pos} of {len} have arrived",
                )?)
                .with_finish(ProgressFinish::AndClear);
        Ok(DeliveryChart {
            progress_bar,
            row_end_time: None,
            row_number: 1,
            markers: Vec::new(),
            annotations: Vec::new(),
        })
    }

    pub fn add_arrival(&mut self, arrived_at: Instant, is_urgent: bool) -> Result<()> {
        self.row_end_time.get_or_insert(arrived_at + QUOTA_WINDOW);
        self.draw_rows(arrived_at)?;
        self.markers.push(if is_urgent {
            ChartMarker::Urgent
        } else {
            ChartMarker::Relayed
        });
        self.progress_bar.inc(1);
        Ok(())
    }

    pub fn add_external_traffic(&mut self, message_count: usize) {
        self.markers
            .extend(std::iter::repeat_n(ChartMarker::External, message_count));
    }

    /// Adds `annotation` below the current row.
    pub fn add_annotation(&mut self, annotation: StyledObject<String>) {
        self.annotations.push(annotation);
    }

    /// Prints every row whose window has ended by `now`, and redraws the current row.
    pub fn draw_rows(&mut self, now: Instant) -> Result<()> {
        while let Some(end_time) = self.row_end_time.filter(|&end_time| end_time <= now) {
            self.flush_row()?;
            self.row_end_time = Some(end_time + QUOTA_WINDOW);
        }
        self.progress_bar.set_message(self.render_row());
        Ok(())
    }

    pub fn finish_chart(mut self) -> Result<()> {
        self.flush_row()
    }

    fn flush_row(&mut self) -> Result<()> {
        let row = self.render_row();
        self.row_number += 1;
        self.markers.clear();
        self.annotations.clear();
        self.progress_bar.set_message(self.render_row());
        Ok(self
            .progress_bar
            .suspend(|| writeln!(io::stdout(), "{row}"))?)
    }

    fn render_row(&self) -> String {
        let markers: String = self
            .markers
            .iter()
            .map(|marker| marker.render_symbol().to_string())
            .collect();
        let unused = style("·".repeat(QUOTA.saturating_sub(self.markers.len()))).dim();
        let sent_count = self
            .markers
            .iter()
            .filter(|&&marker| marker != ChartMarker::External)
            .count();
        let annotations: String = self
            .annotations
            .iter()
            .map(|annotation| format!("\n      {annotation}"))
            .collect();
        format!(
            "{:2} s  {markers}{unused} {sent_count:3}{annotations}",
            self.row_number
        )
    }
}
