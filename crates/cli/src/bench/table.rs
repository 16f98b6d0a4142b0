//! Prints results as they come: as a table for people, or as JSON Lines.

use std::io::{self, Write};

use anyhow::Result;
use latchwork_bench::harness::Measurement;
use latchwork_bench::units::{duration, grouped};
use serde_json::{Map, Value};

pub struct Table {
    json: bool,
    /// The workload's name, then its settings, under the names that JSON gives them.
    settings: Vec<(&'static str, Value)>,
    has_heading: bool,
}

impl Table {
    pub fn new(json: bool, settings: Vec<(&'static str, Value)>) -> Self {
        Self { json, settings, has_heading: false }
    }

    pub fn print(&mut self, measurement: &Measurement) -> Result<()> {
        let mut out = io::stdout().lock();
        if self.json {
            let settings = self.settings.iter().map(|(name, value)| (name.to_string(), value.clone()));
            let mut object: Map<String, Value> = settings.collect();
            if let Value::Object(figures) = serde_json::to_value(measurement)? {
                object.extend(figures);
            }
            return Ok(writeln!(out, "{}", Value::Object(object))?);
        }
        let cells = cells(measurement);
        let line = |text: fn(&(String, String)) -> &String| {
            let padded = cells.iter().map(|cell| format!("{:>1$}", text(cell), cell.0.len().max(11)));
            padded.collect::<Vec<_>>().join("  ")
        };
        if !std::mem::replace(&mut self.has_heading, true) {
            let settings = self.settings.iter().map(|(name, value)| {
                let value = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
                format!("{} {value}", name.replace('_', " "))
            });
            writeln!(out, "{}", settings.collect::<Vec<_>>().join(", "))?;
            writeln!(out, "{}", line(|cell| &cell.0))?;
        }
        Ok(writeln!(out, "{}", line(|cell| &cell.1))?)
    }
}

/// Each column's heading and content.
fn cells(measurement: &Measurement) -> Vec<(String, String)> {
    let latency = |micros: Option<f64>| micros.map_or_else(|| "-".into(), duration);
    let mut cells = vec![
        ("clients".into(), grouped(measurement.clients)),
        ("ops/s".into(), grouped(measurement.ops_per_second)),
        ("p50".into(), latency(measurement.p50_us)),
        ("p99".into(), latency(measurement.p99_us)),
        ("worst".into(), latency(measurement.worst_us)),
        ("starved".into(), grouped(measurement.starved)),
    ];
    cells.extend(measurement.extra.iter().map(|(name, &value)| match name.strip_suffix("_us") {
        Some(name) => (name.replace('_', " "), duration(value)),
        None => (name.replace("_per_second", "/s"), grouped(value)),
    }));
    cells
}
