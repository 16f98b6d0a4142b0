//! The table of the probes' figures, each beside its limit if it has one.

use latchwork_bench::units::{duration, grouped};

use super::{markdown, rate};
use crate::catalog::{OURS, Row, Work};
use crate::probes::{Limit, Unit};
use crate::results::{Results, median};

fn show(unit: Unit, figure: f64) -> String {
    match unit {
        Unit::Micros => duration(figure),
        Unit::Bytes => format!("{:.2} MB", figure / 1e6),
        Unit::Count => grouped(figure),
        Unit::Rate => format!("{}/s", rate(figure)),
        Unit::Ratio => format!("{figure:.2}×"),
    }
}

/// Gives nothing unless some probe has results.
pub fn table(results: &Results, rows: &[Row]) -> Option<String> {
    let mut lines = Vec::new();
    for row in rows {
        let (Work::Probe(probe), Some(cell)) = (row.work, results.cell(&row.name, OURS, 1)) else {
            continue;
        };
        for figure in probe.figures() {
            let values = cell.runs.iter().filter_map(|run| run.extra.get(figure.name).copied());
            let value = if figure.worst { values.reduce(f64::max) } else { median(values.collect()) };
            let Some(value) = value else { continue };
            let mut line = vec![format!("{}: {}", row.title, figure.title), show(figure.unit, value)];
            line.extend(figure.limit.map_or_else(Default::default, |limit| {
                let (sign, limit, is_met) = match limit {
                    Limit::AtMost(limit) => ('≤', limit, value <= limit),
                    Limit::AtLeast(limit) => ('≥', limit, value >= limit),
                };
                [
                    format!("{sign} {}", show(figure.unit, limit)),
                    if is_met { "met" } else { "**missed**" }.into(),
                ]
            }));
            lines.push(line);
        }
    }
    (!lines.is_empty()).then(|| markdown(&["Figure", "latchwork", "Target", "Result"], &lines))
}
