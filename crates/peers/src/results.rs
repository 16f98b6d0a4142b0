//! The results file: JSON Lines, appended as they come.
//!
//! Each invocation of `run` is a *batch*. A cell's figure is the median of its runs in the last
//! batch that has any, so measuring a row again replaces it, and files can be concatenated.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use latchwork_bench::harness::{LONGEST_SYNC, Measurement, P9999};
use serde::{Deserialize, Serialize};

use crate::catalog::Metric;

/// Names in `Measurement::extra`.
pub const DATA_BYTES: &str = "data_bytes";
pub const RAW_BYTES: &str = "raw_bytes";
/// The mean bytes in the page cache during a cold run, against its keys and values.
pub const CACHED_SHARE: &str = "cached_share";

#[derive(Serialize, Deserialize)]
pub struct Batch {
    /// Milliseconds since 1970, at its start.
    pub batch: u64,
    pub command: String,
    pub machine: String,
    pub versions: String,
    pub keys: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Record {
    pub batch: u64,
    pub row: String,
    pub engine: String,
    #[serde(flatten)]
    pub measurement: Measurement,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub enum Line {
    Batch(Batch),
    Record(Record),
}

#[derive(Default)]
pub struct Results {
    /// `None` if they are not saved.
    path: Option<PathBuf>,
    pub batches: Vec<Batch>,
    pub records: Vec<Record>,
}

impl Results {
    pub fn read(path: &Path) -> Result<Self> {
        let mut results = Self { path: Some(path.into()), ..Self::default() };
        let text = match fs::read_to_string(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
            text => text.with_context(|| path.display().to_string())?,
        };
        for (index, line) in text.lines().enumerate().filter(|(_, line)| !line.trim().is_empty()) {
            let line = serde_json::from_str(line).ok();
            results.keep(line.with_context(|| {
                format!("{}:{}: not a result; mend or delete the line", path.display(), index + 1)
            })?);
        }
        Ok(results)
    }

    fn keep(&mut self, line: Line) {
        match line {
            Line::Batch(batch) => self.batches.push(batch),
            Line::Record(record) => self.records.push(record),
        }
    }

    pub fn append(&mut self, line: Line) -> Result<()> {
        if let Some(path) = &self.path {
            let text = serde_json::to_string(&line)? + "\n";
            let file = File::options().create(true).append(true).open(path);
            file.and_then(|mut file| file.write_all(text.as_bytes()))
                .with_context(|| path.display().to_string())?;
        }
        self.keep(line);
        Ok(())
    }

    /// The runs of one cell, in the last batch that has any.
    pub fn cell(&self, row: &str, engine: &str, clients: usize) -> Option<Cell<'_>> {
        let records = || {
            self.records.iter().filter(move |record| {
                record.row == row && record.engine == engine && record.measurement.clients == clients
            })
        };
        let batch = records().map(|record| record.batch).max()?;
        let runs = records().filter(|record| record.batch == batch);
        Some(Cell { batch, runs: runs.map(|record| &record.measurement).collect() })
    }

    /// The client counts that a row has results for, in order.
    pub fn counts(&self, row: &str) -> Vec<usize> {
        let records = self.records.iter().filter(|record| record.row == row);
        let counts: std::collections::BTreeSet<_> =
            records.map(|record| record.measurement.clients).collect();
        counts.into_iter().collect()
    }
}

pub struct Cell<'a> {
    pub batch: u64,
    /// At least one.
    pub runs: Vec<&'a Measurement>,
}

impl Cell<'_> {
    fn figures(&self, metric: Metric) -> impl Iterator<Item = f64> {
        self.runs.iter().filter_map(move |run| match metric {
            Metric::Rate => Some(run.ops_per_second),
            Metric::P99 => run.p99_us,
            Metric::P9999 => run.extra.get(P9999).copied(),
            Metric::Worst => run.worst_us,
            Metric::LongestSync => run.extra.get(LONGEST_SYNC).copied(),
            Metric::Starved => Some(run.starved as f64),
            Metric::Size => run.extra.get(DATA_BYTES).copied(),
        })
    }

    /// The median of the runs; but of a longest time, and of starvation, the greatest.
    pub fn figure(&self, metric: Metric) -> Option<f64> {
        match metric {
            Metric::Worst | Metric::LongestSync | Metric::Starved => self.figures(metric).reduce(f64::max),
            _ => median(self.figures(metric).collect()),
        }
    }

    /// The rates of the slowest run and of the quickest, if there are several.
    pub fn spread(&self) -> Option<[f64; 2]> {
        let [least, most] = [f64::min, f64::max].map(|pick| self.figures(Metric::Rate).reduce(pick));
        Some([least?, most?]).filter(|_| self.runs.len() > 1)
    }

    /// The median of one of the runs' other figures.
    pub fn extra(&self, name: &str) -> Option<f64> {
        median(self.runs.iter().filter_map(|run| run.extra.get(name).copied()).collect())
    }

    /// A mark for a median of fewer than three runs.
    pub fn mark(&self) -> &'static str {
        ["", "¹", "²"].get(self.runs.len()).unwrap_or(&"")
    }
}

pub fn median(mut figures: Vec<f64>) -> Option<f64> {
    figures.sort_by(f64::total_cmp);
    Some((figures.get(figures.len() / 2)? + figures[(figures.len() - 1) / 2]) / 2.0)
}
