//! Judges each target: the two figures, their ratio, and whether it is met.

use latchwork_bench::units::{duration, grouped};

use super::{label, markdown, rate};
use crate::catalog::{Against, Metric, OURS, Row, Target, is_embedded_peer};
use crate::results::{RAW_BYTES, Results};

/// What latchwork's figure is compared with.
pub struct Rival {
    pub name: String,
    pub figure: f64,
    batch: u64,
    mark: &'static str,
}

pub fn rival(results: &Results, row: &Row, target: &Target) -> Option<Rival> {
    let of = |engine: &str, clients, name: &str| {
        let cell = results.cell(&row.name, engine, clients)?;
        // A client that waits all through a run adds only one sample, so starving flatters a p99.
        let name = match cell.figure(Metric::Starved)? {
            starved @ 1.0.. if target.metric == Metric::P99 => {
                format!("{name}, with {starved} clients starved")
            }
            _ => name.into(),
        };
        Some(Rival { name, figure: cell.figure(target.metric)?, batch: cell.batch, mark: cell.mark() })
    };
    let best = |rivals: Vec<Rival>| match target.metric {
        Metric::Rate => rivals.into_iter().max_by(|a, b| a.figure.total_cmp(&b.figure)),
        _ => rivals.into_iter().min_by(|a, b| a.figure.total_cmp(&b.figure)),
    };
    let own_at = |clients| of(OURS, clients, &format!("latchwork at {}", grouped(clients as f64)));
    match target.against {
        Against::Engine(engine) => of(engine, target.clients, label(engine)),
        // The best is unknown until every peer has been measured.
        Against::Best => {
            let peers = row.engines.iter().filter(|engine| is_embedded_peer(engine));
            best(peers.map(|engine| of(engine, target.clients, label(engine))).collect::<Option<_>>()?)
        }
        Against::OwnPeak => {
            row.clients.iter().try_for_each(|&clients| own_at(clients).map(drop))?;
            best(results.counts(&row.name).into_iter().filter_map(own_at).collect())
        }
        Against::OwnAt(clients) => own_at(clients),
        Against::OwnIn(row, clients) => {
            let cell = results.cell(row, OURS, clients)?;
            let name = format!("latchwork in `{row}` at {clients}");
            Some(Rival { name, figure: cell.figure(target.metric)?, batch: cell.batch, mark: cell.mark() })
        }
        Against::OwnMean => {
            // Each client waits for one operation at a time.
            let cell = results.cell(&row.name, OURS, target.clients)?;
            let figure = target.clients as f64 / cell.figure(Metric::Rate)? * 1e6;
            Some(Rival { name: "the mean".into(), figure, batch: cell.batch, mark: cell.mark() })
        }
        Against::Raw => {
            let cell = results.cell(&row.name, OURS, target.clients)?;
            let figure = *cell.runs[0].extra.get(RAW_BYTES)?;
            Some(Rival { name: "keys and values".into(), figure, batch: cell.batch, mark: "" })
        }
        Against::Nothing => None,
    }
}

pub fn show(metric: Metric, figure: f64) -> String {
    match metric {
        Metric::Rate => format!("{}/s", rate(figure)),
        Metric::P99 | Metric::P9999 | Metric::Worst | Metric::LongestSync => duration(figure),
        Metric::Starved => grouped(figure),
        Metric::Size => format!("{:.0} MB", figure / 1e6),
    }
}

pub fn table(results: &Results, rows: &[Row]) -> String {
    let mut lines = Vec::new();
    let (mut met, mut missed, mut unmeasured, mut mixed) = (0, 0, 0, false);
    for (row, target) in rows.iter().flat_map(|row| row.targets.iter().map(move |target| (row, target))) {
        let cell = results.cell(&row.name, OURS, target.clients);
        let own = cell.as_ref().and_then(|cell| cell.figure(target.metric));
        let rival = rival(results, row, target);
        let (Some(cell), Some(own), true) =
            (cell, own, rival.is_some() || target.against == Against::Nothing)
        else {
            unmeasured += 1;
            continue;
        };
        let ratio = rival.as_ref().map_or(own, |rival| own / rival.figure);
        let at_least = target.metric == Metric::Rate;
        let is_met = if at_least { ratio >= target.ratio } else { ratio <= target.ratio };
        *(if is_met { &mut met } else { &mut missed }) += 1;

        let mut line = vec![
            match target.metric {
                Metric::P99 => format!("{}, p99 latency", row.title),
                Metric::P9999 => format!("{}, p99.99 latency", row.title),
                Metric::Worst => format!("{}, worst wait", row.title),
                Metric::Starved => format!("{}, clients starved", row.title),
                _ => row.title.clone(),
            },
            grouped(target.clients as f64),
            // A size is the same each time.
            show(target.metric, own) + if target.metric == Metric::Size { "" } else { cell.mark() },
        ];
        line.extend(match rival {
            Some(rival) => {
                let apart = rival.batch != cell.batch;
                mixed |= apart;
                let best = if target.against == Against::Best { "best: " } else { "" };
                // Rounded away from the target, so that a miss never reads as its target.
                let shown = if at_least { (ratio * 100.0).floor() } else { (ratio * 100.0).ceil() };
                [
                    format!("{best}{}, {}{}", rival.name, show(target.metric, rival.figure), rival.mark),
                    format!("{:.2}×{}", shown / 100.0, if apart { " †" } else { "" }),
                    format!("{} {}×", if at_least { "≥" } else { "≤" }, target.ratio),
                ]
            }
            None => [String::new(), String::new(), "none".into()],
        });
        line.push(if is_met { "met" } else { "**missed**" }.into());
        lines.push(line);
    }
    if lines.is_empty() {
        return "No target has all of its figures yet.".into();
    }
    let heading = ["Workload", "Clients", "latchwork", "Against", "Ratio", "Target", "Result"];
    let mut text = markdown(&heading, &lines) + &format!("\n{met} met, {missed} missed");
    if unmeasured > 0 {
        text += &format!(", {unmeasured} not measured");
    }
    text += ".";
    if text.contains(['¹', '²']) {
        text += " ¹ One run. ² Two runs.";
    }
    text + if mixed { " † The two figures come from separate runs of the command." } else { "" }
}
