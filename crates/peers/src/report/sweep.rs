//! The tables and plots of the `sweep-*` rows: speed and space against the size of the values.

use std::collections::BTreeSet;

use super::plot::{self, Line, Tick};
use super::{label, markdown, rate};
use crate::catalog::{Metric, USUAL, size_label, sweep_size};
use crate::results::{RAW_BYTES, Results};

const SPACE: &str = "sweep-space";

pub struct Sweep {
    /// That of its plot, and the start of its rows' names.
    pub name: &'static str,
    title: &'static str,
    /// Those that some engine has a figure for, in order.
    sizes: Vec<usize>,
    lines: Vec<Line>,
}

/// The sweeps that have results.
pub fn all(results: &Results) -> Vec<Sweep> {
    let sweeps = [
        ("sweep-put", "Relaxed put: bytes of values a second"),
        ("sweep-get", "Get: bytes of values a second"),
        (SPACE, "Data file after a random load, against its keys and values"),
    ];
    let sweeps = sweeps.into_iter().map(|(name, title)| Sweep::new(results, name, title));
    sweeps.filter(|sweep| !sweep.sizes.is_empty()).collect()
}

impl Sweep {
    fn new(results: &Results, name: &'static str, title: &'static str) -> Self {
        let records = results.records.iter().filter(|record| record.row.starts_with(name));
        let sizes: BTreeSet<usize> = records.filter_map(|record| sweep_size(&record.row)).collect();
        let point = |engine, size: usize| {
            let row = format!("{name}-{size}");
            let cell = results.cell(&row, engine, *results.counts(&row).first()?)?;
            let figure = match name {
                SPACE => cell.figure(Metric::Size)? / cell.extra(RAW_BYTES)?,
                _ => cell.figure(Metric::Rate)? * size as f64,
            };
            (figure > 0.0).then_some((size as f64, figure))
        };
        let lines =
            USUAL.map(|engine| (engine, sizes.iter().filter_map(|&size| point(engine, size)).collect()));
        Self { name, title, sizes: Vec::from_iter(sizes), lines: lines.into() }
    }

    /// Sizes down, engines across.
    pub fn table(&self) -> String {
        let show = |&(_, figure): &(f64, f64)| match self.name {
            // Rounded up, as in the table of targets.
            SPACE => format!("{:.2}×", (figure * 100.0).ceil() / 100.0),
            _ => rate(figure),
        };
        let line = |&size: &usize| {
            let points =
                self.lines.iter().map(|(_, points)| points.iter().find(|point| point.0 == size as f64));
            [size_label(size)]
                .into_iter()
                .chain(points.map(|point| point.map(show).unwrap_or_default()))
                .collect()
        };
        markdown(
            &[&[self.title][..], &USUAL.map(label)].concat(),
            &self.sizes.iter().map(line).collect::<Vec<_>>(),
        )
    }

    /// Gives nothing unless there are two sizes or more.
    pub fn plot(&self) -> Option<String> {
        let [least, .., most] = self.sizes[..] else {
            return None;
        };
        // Only the powers of ten that leave room for the labels of the two ends.
        let between =
            (1..9).map(|power| 10usize.pow(power)).filter(|size| (4 * least..most / 4).contains(size));
        let sizes = [least].into_iter().chain(between).chain([most]);
        let across: Vec<Tick> = sizes.map(|size| (size as f64, size_label(size))).collect();
        let up = if self.name == SPACE { ratio_ticks(&self.lines) } else { plot::rate_ticks(&self.lines) };
        plot::chart(self.title, "size of a value", &across, &up?, &self.lines)
    }

    pub fn section(&self) -> String {
        let image = self.plot().map(|_| format!("\n![{}](plots/{}.svg)\n", self.title, self.name));
        format!("\n### {}, by size\n\n{}{}", self.title, self.table(), image.unwrap_or_default())
    }
}

/// Four ticks to each doubling, over those that hold the lines.
fn ratio_ticks(lines: &[Line]) -> Option<Vec<Tick>> {
    let (least, most) = plot::range(lines)?;
    let (low, high) = (least.log2().floor() as i32, most.log2().floor() as i32 + 1);
    let steps = (low..high).flat_map(|power| [1.0, 1.25, 1.5, 1.75].map(|step| step * 2f64.powi(power)));
    Some(steps.chain([2f64.powi(high)]).map(|ratio| (ratio, format!("{ratio}×"))).collect())
}
