//! How long commits are held up: by checkpoints, and by the death of another writer.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use latchwork_bench::harness::{now, sweep};
use latchwork_bench::store::chaos::Chaos;
use latchwork_bench::store::data::Key;
use latchwork_bench::store::ours::Ours;
use latchwork_bench::store::plan::{Mix, Plan};
use latchwork_bench::store::{Session, Settings, Store, perform};

use super::{Figure, Unit, apart, micros};
use crate::catalog::OURS;
use crate::fixtures::{Fixtures, Load};

const CHECKPOINTS: u64 = 2;
const PATIENCE: Duration = Duration::from_secs(300);

pub const STALL: [Figure; 3] = [
    Figure::new("relaxed_worst_us", "longest relaxed commit", Unit::Micros).worst().at_most(50e3),
    Figure::new("durable_worst_us", "longest durable commit", Unit::Micros).worst().at_most(50e3),
    Figure::new("commits_per_second", "commits meanwhile", Unit::Rate),
];

/// A relaxed and a durable writer put as fast as they can, until they have caused `CHECKPOINTS`.
pub fn stall(fixtures: &Fixtures) -> Result<[f64; 3]> {
    let settings = fixtures.settings(fixtures.store(OURS, Load::Random)?.0);
    let plan = Plan::new(Mix::GetPut(100), fixtures.keys, false);
    apart(|| {
        let mut relaxed = Ours::open(&Settings { durable: false, ..settings.clone() })?;
        relaxed.scan(&Key::default(), usize::MAX)?;
        let durable = Ours::open(&settings)?;
        // Relaxed: it orders nothing.
        let over = AtomicBool::new(false);
        let write = |mut store: Ours, client| {
            let (stamp, mut commits, mut longest) = (now(), 0, Duration::ZERO);
            while !over.load(Relaxed) {
                let began = Instant::now();
                perform(&mut store, &plan, stamp, client, commits, &mut Vec::new())
                    .inspect_err(|_| over.store(true, Relaxed))?;
                longest = longest.max(began.elapsed());
                commits += 1;
            }
            anyhow::Ok((commits, micros(longest)))
        };
        let (goal, began) = (durable.db.stats()?.checkpoints + CHECKPOINTS, Instant::now());
        let watch = || {
            while !over.load(Relaxed) && durable.db.stats()?.checkpoints < goal {
                ensure!(began.elapsed() < PATIENCE, "no {CHECKPOINTS} checkpoints within {PATIENCE:?}");
                std::thread::sleep(Duration::from_millis(50));
            }
            Ok(())
        };
        let (watched, [first, second]) = std::thread::scope(|scope| {
            let writers =
                [scope.spawn(|| write(relaxed.clone(), 0)), scope.spawn(|| write(durable.clone(), 1))];
            let watched = watch();
            over.store(true, Relaxed);
            (watched, writers.map(|writer| writer.join().map_err(|_| anyhow!("a writer panicked"))))
        });
        let (seconds, first, second) = (began.elapsed().as_secs_f64(), first??, second??);
        watched?;
        Box::new(relaxed).close()?;
        Box::new(durable).close()?;
        Ok([first.1, second.1, (first.0 + second.0) as f64 / seconds])
    })
}

pub const CHAOS: [Figure; 3] = [
    Figure::new("pause_p50_us", "median pause", Unit::Micros).at_most(50e3),
    Figure::new("pause_worst_us", "longest pause", Unit::Micros).worst().at_most(1e6),
    Figure::new("kills", "kills", Unit::Count),
];

/// `latchwork bench chaos --clients 64`, for ten times `duration`.
pub fn chaos(fixtures: &Fixtures, directory: &Path, duration: Duration) -> Result<[f64; 3]> {
    let workload = Chaos {
        settings: fixtures.settings(directory.join("db")),
        plan: Plan::new(Mix::Transfer, fixtures.keys, false),
        kill_every: Duration::from_millis(100),
        pauses: Vec::new().into(),
    };
    let mut values = [0.0; 3];
    sweep(&workload, &[64], 10 * duration, &mut |measurement| {
        for (value, figure) in values.iter_mut().zip(&CHAOS) {
            *value = *measurement.extra.get(figure.name).context("chaos gave no pauses")?;
        }
        Ok(())
    })?;
    Ok(values)
}
