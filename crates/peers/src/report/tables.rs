//! The tables of figures, and the note on where they come from.

use std::collections::{BTreeMap, BTreeSet};

use latchwork_bench::units::grouped;

use super::targets::{rival, show};
use super::{label, markdown, plot, rate, sweep};
use crate::catalog::{Against, Metric, OURS, Row, Target, Work, sweep_size};
use crate::results::{CACHED_SHARE, Cell, Results};

/// The machines, versions and commands behind the figures that still count.
pub fn provenance(results: &Results) -> String {
    let cells = results
        .records
        .iter()
        .filter_map(|record| results.cell(&record.row, &record.engine, record.measurement.clients));
    let current: BTreeSet<u64> = cells.map(|cell| cell.batch).collect();
    let batches = || results.batches.iter().filter(|batch| current.contains(&batch.batch));
    let mut commands_by_setup = BTreeMap::<String, String>::new();
    for batch in batches() {
        let setup = format!("{}; {} keys", batch.machine, grouped(batch.keys as f64));
        let arguments = batch.command.replace('*', r"\*");
        *commands_by_setup.entry(setup).or_default() +=
            &format!("cargo run --release --manifest-path crates/peers/Cargo.toml -- {arguments}\n");
    }
    let setups: String = commands_by_setup
        .iter()
        .map(|(setup, commands)| format!("{setup}:\n\n```sh\n{commands}```\n\n"))
        .collect();
    let versions: BTreeSet<_> = batches().flat_map(|batch| batch.versions.split(", ")).collect();
    format!("{setups}{}.", Vec::from_iter(versions).join(", "))
}

/// The main store cells, each beside SQLite, LMDB and the best of all peers.
pub fn headline(results: &Results, rows: &[Row]) -> String {
    let mut lines = Vec::new();
    for row in rows.iter().filter(|row| {
        matches!(row.work, Work::Store { .. } | Work::Values { .. } | Work::Scan | Work::Load(_) | Work::Open)
    }) {
        let mut seen = BTreeSet::new();
        for target in
            row.targets.iter().filter(|target| matches!(target.against, Against::Best | Against::Engine(_)))
        {
            let cell = |engine| results.cell(&row.name, engine, target.clients);
            let against = |against| rival(results, row, &Target { against, metric: Metric::Rate, ..*target });
            let rival = against(Against::Best).or_else(|| against(target.against));
            let own = cell(OURS).and_then(|cell| cell.figure(Metric::Rate));
            if let (Some(own), Some(rival), true) = (own, rival, seen.insert(target.clients)) {
                let mut line = vec![row.title.clone(), grouped(target.clients as f64)];
                line.extend([OURS, "sqlite", "lmdb"].map(|engine| {
                    cell(engine).and_then(|cell| cell.figure(Metric::Rate)).map_or_else(String::new, rate)
                }));
                line.push(format!("{}, {}", rival.name, rate(rival.figure)));
                // Rounded down, as in the table of targets.
                line.push(format!("{:.2}×", (own / rival.figure * 100.0).floor() / 100.0));
                lines.push(line);
            }
        }
    }
    markdown(
        &["Operations a second", "Clients", "latchwork", "SQLite", "LMDB", "Best peer measured", "Ratio"],
        &lines,
    )
}

/// A section for each row that has results.
pub fn all(results: &Results, rows: &[Row]) -> String {
    let mut text = String::from("`¹` and `²` mark the figures that rest on only one run or two.\n");
    let has_section = |row: &Row| !matches!(row.work, Work::Probe(_)) && sweep_size(&row.name).is_none();
    for row in rows.iter().filter(|row| has_section(row) && !results.counts(&row.name).is_empty()) {
        text += &format!("\n### {}\n\n{}", row.title, figures(results, row));
        if plot::draw(results, row).is_some() {
            text += &format!("\n![{}: throughput against clients](plots/{}.svg)\n", row.title, row.name);
        }
    }
    text + &sweep::all(results).iter().map(sweep::Sweep::section).collect::<String>()
}

type Column = (&'static str, fn(&Cell) -> Option<String>);

fn shown(cell: &Cell, metric: Metric) -> Option<String> {
    cell.figure(metric).filter(|&figure| figure > 0.0).map(|figure| show(metric, figure))
}

const COLUMNS: [Column; 9] = [
    ("Size", |cell| shown(cell, Metric::Size)),
    ("Rate", |cell| Some(shown(cell, Metric::Rate)? + cell.mark())),
    ("Spread", |cell| cell.spread().map(|[least, most]| format!("{} to {}", rate(least), rate(most)))),
    ("p99", |cell| shown(cell, Metric::P99)),
    ("p99.99", |cell| shown(cell, Metric::P9999)),
    ("Worst wait", |cell| shown(cell, Metric::Worst)),
    ("Longest sync", |cell| shown(cell, Metric::LongestSync)),
    ("Starved", |cell| shown(cell, Metric::Starved)),
    ("In the page cache", |cell| Some(format!("{:.0}%", cell.extra(CACHED_SHARE)? * 100.0))),
];

/// A line for each cell, with the columns that any of them has.
fn figures(results: &Results, row: &Row) -> String {
    let cells_at = |clients| {
        row.engines
            .iter()
            .filter_map(move |engine| Some((engine, clients, results.cell(&row.name, engine, clients)?)))
    };
    let cells = Vec::from_iter(results.counts(&row.name).into_iter().flat_map(cells_at));
    let columns = Vec::from_iter(
        COLUMNS.iter().filter(|(_, show)| cells.iter().any(|(.., cell)| show(cell).is_some())),
    );
    let heading =
        Vec::from_iter(["Engine", "Clients"].into_iter().chain(columns.iter().map(|(title, _)| *title)));
    let lines = cells.iter().map(|(engine, clients, cell)| {
        let figures = columns.iter().map(|(_, show)| show(cell).unwrap_or_default());
        [label(engine).to_owned(), grouped(*clients as f64)].into_iter().chain(figures).collect()
    });
    markdown(&heading, &Vec::from_iter(lines))
}
