//! Probes: figures of latchwork alone that are not a throughput, such as a stall or a recovery.

mod cold;
mod commits;
mod footprint;
mod garbage;
mod growth;
mod neighbours;
mod overwrite;

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use latchwork_bench::harness::{Measurement, in_child};

use crate::catalog::OURS;
use crate::fixtures::{Fixtures, Load};

#[derive(Clone, Copy, PartialEq)]
pub enum Probe {
    Stall,
    Chaos,
    Idle,
    Command,
    Recovery,
    Neighbours,
    Churn,
    Queue,
    Cold,
    Outgrow,
    Overwrite,
}

#[derive(Clone, Copy)]
pub enum Unit {
    Micros,
    Bytes,
    Count,
    Rate,
    Ratio,
}

/// One figure of a probe.
pub struct Figure {
    /// Its name in `Measurement::extra`.
    pub name: &'static str,
    pub title: &'static str,
    pub unit: Unit,
    /// Whether the greatest of the runs counts, and not their median.
    pub worst: bool,
    pub limit: Option<Limit>,
}

#[derive(Clone, Copy)]
pub enum Limit {
    AtMost(f64),
    AtLeast(f64),
}

impl Figure {
    const fn new(name: &'static str, title: &'static str, unit: Unit) -> Self {
        Self { name, title, unit, worst: false, limit: None }
    }

    const fn at_most(self, limit: f64) -> Self {
        Self { limit: Some(Limit::AtMost(limit)), ..self }
    }

    const fn at_least(self, limit: f64) -> Self {
        Self { limit: Some(Limit::AtLeast(limit)), ..self }
    }

    const fn worst(self) -> Self {
        Self { worst: true, ..self }
    }
}

impl Probe {
    pub fn figures(self) -> &'static [Figure] {
        match self {
            Self::Stall => &commits::STALL,
            Self::Chaos => &commits::CHAOS,
            Self::Idle => &footprint::IDLE,
            Self::Command => &footprint::COMMAND,
            Self::Recovery => &growth::RECOVERY,
            Self::Neighbours => &neighbours::FIGURES,
            Self::Churn => &garbage::CHURN,
            Self::Queue => &garbage::QUEUE,
            Self::Cold => &cold::FIGURES,
            Self::Outgrow => &growth::OUTGROW,
            Self::Overwrite => &overwrite::FIGURES,
        }
    }

    /// The others take many samples in one run, or give the same answer each time.
    pub fn is_repeated(self) -> bool {
        !matches!(self, Self::Chaos | Self::Idle | Self::Command | Self::Churn | Self::Overwrite)
    }

    pub fn prepare(self, fixtures: &Fixtures) -> Result<()> {
        let loads: &[Load] = match self {
            Self::Stall | Self::Idle => &[Load::Random],
            Self::Cold => &[Load::Twofold],
            Self::Recovery | Self::Outgrow => &[Load::Sorted, Load::Tenfold],
            Self::Chaos | Self::Command | Self::Neighbours | Self::Churn | Self::Queue | Self::Overwrite => {
                &[]
            }
        };
        loads.iter().try_for_each(|&load| fixtures.store(OURS, load).map(drop))
    }

    /// `directory` is empty, and is removed afterwards.
    pub fn run(self, fixtures: &Fixtures, directory: &Path, duration: Duration) -> Result<Measurement> {
        let values = match self {
            Self::Stall => commits::stall(fixtures)?.to_vec(),
            Self::Chaos => commits::chaos(fixtures, directory, duration)?.to_vec(),
            Self::Idle => footprint::idle(fixtures)?.to_vec(),
            Self::Command => footprint::command(fixtures, directory)?.to_vec(),
            Self::Recovery => growth::recovery(fixtures)?.to_vec(),
            Self::Neighbours => neighbours::measure(directory, fixtures.keys, duration)?,
            Self::Churn => garbage::churn(directory, duration)?,
            Self::Queue => garbage::queue(directory, fixtures.keys, duration)?.to_vec(),
            Self::Cold => cold::measure(fixtures, directory)?.to_vec(),
            Self::Outgrow => growth::outgrow(fixtures, duration)?.to_vec(),
            Self::Overwrite => overwrite::measure(directory, duration)?,
        };
        let extra = self.figures().iter().map(|figure| figure.name.to_owned()).zip(values).collect();
        Ok(Measurement { clients: 1, extra, ..Measurement::default() })
    }
}

/// Takes some figures in a process of its own.
fn apart<const N: usize>(measure: impl FnOnce() -> Result<[f64; N]>) -> Result<[f64; N]> {
    let answer = in_child(|| Ok(serde_json::to_string(&measure()?[..])?))?;
    Ok(serde_json::from_str::<Vec<f64>>(&answer)?[..].try_into()?)
}

fn micros(time: Duration) -> f64 {
    time.as_secs_f64() * 1e6
}
