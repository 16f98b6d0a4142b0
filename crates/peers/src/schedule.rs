//! Decides what to measure and in which order, runs it, and says how long is left.
//!
//! A round measures every chosen row on every engine once, so a run that is cut short still has a
//! figure for each cell. The engines of a row follow one another, in an order that rotates.

use std::time::{Instant, SystemTime};

use anyhow::{Result, ensure};
use latchwork_bench::harness::{LONGEST_SYNC, Measurement, P9999, check_interrupt, describe};
use latchwork_bench::units::{duration, grouped};

use crate::catalog::{OURS, Row, Work};
use crate::fixtures::{self, Fixtures};
use crate::measure::{self, Job};
use crate::results::{Batch, CACHED_SHARE, DATA_BYTES, Line, RAW_BYTES, Record, Results};
use crate::{Choice, RunArgs, machine};

/// One row on one engine.
struct Entry<'a> {
    row: &'a Row,
    engine: &'static str,
    counts: Vec<usize>,
}

fn entries<'a>(rows: &'a [Row], choice: &Choice) -> Result<Vec<Vec<Entry<'a>>>> {
    let matches = |row: &Row, name: &String| match name.strip_suffix('*') {
        Some(prefix) => row.name.starts_with(prefix),
        None => row.name == *name,
    };
    for name in &choice.rows {
        ensure!(
            rows.iter().any(|row| matches(row, name)),
            "no row is called {name}; `peers list` shows them"
        );
    }
    for name in &choice.engines {
        let known = rows.iter().any(|row| row.engines.contains(&name.as_str()));
        ensure!(known, "no engine is called {name}; `peers list` shows them");
    }
    let entry = |row: &'a Row, engine| {
        let own = if engine == OURS { &row.own_clients[..] } else { &[] };
        let mut counts = match row.work {
            Work::Scan | Work::Load(_) | Work::Cold(_) | Work::Open | Work::Probe(_) => vec![1],
            Work::SortedSpace | Work::Space { .. } => vec![1],
            _ if choice.clients.is_empty() => [&row.clients, own].concat(),
            _ => choice.clients.iter().map(|&count| count.into()).collect(),
        };
        counts.retain(|&clients| if row.needs(engine, clients) { !choice.extras } else { !choice.targets });
        let chosen = choice.engines.is_empty() || choice.engines.iter().any(|name| name == engine);
        (chosen && !counts.is_empty()).then_some(Entry { row, engine, counts })
    };
    let chosen =
        rows.iter().filter(|row| choice.rows.is_empty() || choice.rows.iter().any(|name| matches(row, name)));
    let entries =
        chosen.map(|row| row.engines.iter().filter_map(|engine| entry(row, engine)).collect::<Vec<_>>());
    let entries: Vec<_> = entries.filter(|entries| !entries.is_empty()).collect();
    ensure!(!entries.is_empty(), "those rows, engines and clients have no cell in common");
    Ok(entries)
}

pub fn prepare(choice: &Choice) -> Result<()> {
    let rows = choice.catalog();
    let entries = entries(&rows, choice)?;
    let fixtures = choice.fixtures()?;
    entries
        .iter()
        .flatten()
        .try_for_each(|entry| measure::prepare(&fixtures, entry.row.work, entry.engine, true))
}

pub fn run(args: &RunArgs, results: &mut Results) -> Result<()> {
    let (rows, started) = (args.choice.catalog(), Instant::now());
    let entries = entries(&rows, &args.choice)?;
    let fixtures = args.choice.fixtures()?;
    for entry in entries.iter().flatten() {
        measure::prepare(&fixtures, entry.row.work, entry.engine, false)?;
    }
    let batch = begin_batch(args, &fixtures, results)?;
    let schedule = Schedule { args, batch };

    let mut queue = Vec::new();
    for round in 0..args.repeats as usize {
        for row in &entries {
            queue.extend((0..row.len()).map(|nth| (round, &row[(nth + round) % row.len()])));
        }
    }
    let (began, mut expected, mut failures) = (Instant::now(), 0.0, 0);
    for (done, &(round, entry)) in queue.iter().enumerate() {
        let counts = schedule.due(results, round, entry);
        if counts.is_empty() {
            continue;
        }
        let left: f64 = queue[done..]
            .iter()
            .map(|&(round, entry)| schedule.cost(entry, &schedule.due(results, round, entry)))
            .sum();
        // The guess is corrected by how it has fared so far.
        let left = left * (began.elapsed().as_secs_f64() + 30.0) / (expected + 30.0);
        if args.minutes.is_some_and(|limit| started.elapsed() >= limit) {
            eprintln!(
                "out of time in round {}; --resume measures the rest, in about {}",
                round + 1,
                clock(left)
            );
            break;
        }
        let (row, engine, spent) = (&entry.row.name, entry.engine, started.elapsed().as_secs_f64());
        eprintln!("[{} gone, about {} left] round {}: {row}, {engine}", clock(spent), clock(left), round + 1);
        expected += schedule.cost(entry, &counts);

        let report = &mut |measurement: Measurement| {
            eprintln!("    {}", summary(entry.row.work, &measurement));
            results.append(Line::Record(Record {
                batch,
                row: row.clone(),
                engine: engine.into(),
                measurement,
            }))
        };
        let (work, duration) = (entry.row.work, args.duration(entry.row));
        let outcome = Job { fixtures: &fixtures, work, engine, counts: &counts, duration, report }.run();
        check_interrupt()?;
        if let Err(error) = outcome {
            eprintln!("    FAILED: {}", describe(&error));
            failures += 1;
        }
    }
    eprintln!("ran for {}", clock(started.elapsed().as_secs_f64()));
    ensure!(failures == 0, "{failures} measurements failed, as marked above; the others are saved");
    Ok(())
}

fn begin_batch(args: &RunArgs, fixtures: &Fixtures, results: &mut Results) -> Result<u64> {
    let last = results.batches.iter().max_by_key(|batch| batch.batch).filter(|_| args.resume);
    ensure!(
        last.is_none_or(|last| last.keys == fixtures.keys),
        "--resume needs the same --keys as the last run"
    );
    let now = SystemTime::UNIX_EPOCH.elapsed()?.as_millis() as u64;
    let batch = last.map_or(now, |last| last.batch);
    let versions = fixtures.postgres_version().map_or_else(String::new, |version| format!("{version}, "));
    results.append(Line::Batch(Batch {
        batch,
        command: std::env::args().skip(1).collect::<Vec<_>>().join(" "),
        machine: machine::describe(&fixtures.scratch.disk),
        versions: versions + &fixtures::versions(),
        keys: fixtures.keys,
    }))?;
    Ok(batch)
}

struct Schedule<'a> {
    args: &'a RunArgs,
    batch: u64,
}

impl Schedule<'_> {
    /// The client counts at which an entry still needs this round's run.
    fn due(&self, results: &Results, round: usize, entry: &Entry) -> Vec<usize> {
        let is_due = |&clients: &usize| {
            let cell = results.cell(&entry.row.name, entry.engine, clients);
            let runs = cell.filter(|cell| cell.batch == self.batch).map_or(0, |cell| cell.runs.len());
            let repeated = match entry.row.work {
                Work::SortedSpace | Work::Space { .. } => false,
                Work::Probe(probe) => probe.is_repeated(),
                _ => true,
            };
            runs <= round && (round == 0 || repeated)
        };
        entry.counts.iter().copied().filter(is_due).collect()
    }

    /// A guess at how many seconds an entry takes.
    fn cost(&self, entry: &Entry, counts: &[usize]) -> f64 {
        let scale = self.args.choice.keys as f64 / 1e6;
        let is_peer_store = matches!(entry.row.work, Work::Store { .. }) && entry.engine != OURS;
        let per_client = if is_peer_store { 0.006 } else { 0.0015 };
        let run = |&clients: &usize| {
            self.args.duration(entry.row).as_secs_f64() * 1.2 + 0.1 + clients as f64 * per_client
        };
        match entry.row.work {
            _ if counts.is_empty() => 0.0,
            Work::SortedSpace => 0.0,
            Work::Space { .. } => scale * 2.0,
            Work::Probe(_) if entry.row.is_long => 5.0 * run(&1),
            Work::Probe(_) => scale * 8.0,
            Work::Load(_) => scale * 8.0,
            Work::Store { .. } | Work::Scan => scale * 1.5 + counts.iter().map(run).sum::<f64>(),
            _ => 1.0 + counts.iter().map(run).sum::<f64>(),
        }
    }
}

fn clock(seconds: f64) -> String {
    format!("{}:{:02}", seconds as u64 / 60, seconds as u64 % 60)
}

fn summary(work: Work, measurement: &Measurement) -> String {
    if let Work::Probe(_) = work {
        let figures = measurement.extra.iter().map(|(name, figure)| format!("{name} {figure:.2}"));
        return figures.collect::<Vec<_>>().join(", ");
    }
    if let Some(&bytes) = measurement.extra.get(DATA_BYTES) {
        let ratio = bytes / measurement.extra[RAW_BYTES];
        return format!("{} bytes, {ratio:.3} times the keys and values", grouped(bytes));
    }
    let Measurement { clients, ops_per_second, p99_us, worst_us, starved, .. } = *measurement;
    let extra = |name| measurement.extra.get(name).copied();
    let waits = [
        ("p99", p99_us),
        ("p99.99", extra(P9999)),
        ("worst", worst_us),
        ("longest sync", extra(LONGEST_SYNC)),
    ];
    let waits: String = waits
        .into_iter()
        .filter_map(|(name, micros)| Some(format!(", {name} {}", duration(micros?))))
        .collect();
    let starved = if starved > 0 { format!(", {starved} starved") } else { String::new() };
    let share = measurement.extra.get(CACHED_SHARE);
    let cached = share.map_or_else(String::new, |share| format!(", {:.0}% in the page cache", share * 100.0));
    format!("{clients:>4} clients: {}/s{waits}{starved}{cached}", grouped(ops_per_second))
}
