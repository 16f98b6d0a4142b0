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
        matches!(row.work, Work::Store { .. } | Work::Values { .. } | Work::Scan | Work::Load(_))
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
                line.extend(
                    [OURS, "sqlite", "lmdb"]
                        .map(|engine| cell(engine).map_or_else(String::new, |cell| bounded_rate(&cell))),
                );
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

fn bounded_rate(cell: &Cell) -> String {
    let figure = cell.figure(Metric::Rate).map_or_else(String::new, rate);
    if cell.given_up() { format!("< {figure}") } else { figure }
}

/// A section for each row that has results.
pub fn all(results: &Results, rows: &[Row]) -> String {
    let mut text = String::from(
        "Each figure is a median. `¹` and `²` mark those that rest on only one run or two, and `<` a \
         load that was given up.\n",
    );
    let has_section = |row: &Row| !matches!(row.work, Work::Probe(_)) && sweep_size(&row.name).is_none();
    for row in rows.iter().filter(|row| has_section(row) && !results.counts(&row.name).is_empty()) {
        text += &format!("\n### {}\n\n", row.title);
        if let Work::Size { .. } = row.work {
            text +=
                &figures(results, row, "Size", |cell| Some(show(Metric::Size, cell.figure(Metric::Size)?)));
            continue;
        }
        text += &figures(results, row, "Operations a second", |cell| Some(bounded_rate(cell) + cell.mark()));
        if row.targets.iter().any(|target| target.metric == Metric::P99) {
            for (title, metric) in [("p99 latency", Metric::P99), ("Clients starved", Metric::Starved)] {
                text += "\n";
                // Only an engine that the harness timed has either figure.
                text += &figures(results, row, title, |cell| {
                    cell.figure(Metric::P99).and(Some(show(metric, cell.figure(metric)?)))
                });
            }
        }
        if let Work::Cold(_) = row.work {
            text += "\n";
            text += &figures(results, row, "Page cache, against the keys and values", |cell| {
                Some(format!("{:.0}%", cell.extra(CACHED_SHARE)? * 100.0))
            });
        }
        if plot::draw(results, row).is_some() {
            text += &format!("\n![{}: throughput against clients](plots/{}.svg)\n", row.title, row.name);
        }
    }
    text + &sweep::all(results).iter().map(sweep::Sweep::section).collect::<String>()
}

/// Engines down, client counts across.
fn figures(results: &Results, row: &Row, title: &str, show: impl Fn(&Cell) -> Option<String>) -> String {
    let counts = results.counts(&row.name);
    let mut heading = vec![title.to_owned()];
    heading.extend(
        counts
            .iter()
            .map(|&count| format!("{} client{}", grouped(count as f64), if count == 1 { "" } else { "s" })),
    );
    let lines = row.engines.iter().filter_map(|engine| {
        let cells = counts.iter().map(|&clients| show(&results.cell(&row.name, engine, clients)?));
        let mut line = vec![label(engine).to_owned()];
        line.extend(cells.map(Option::unwrap_or_default));
        line[1..].iter().any(|cell| !cell.is_empty()).then_some(line)
    });
    markdown(&heading, &lines.collect::<Vec<_>>())
}
