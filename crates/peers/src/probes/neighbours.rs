//! How a small writer fares while another client does one heavy thing to another table.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use latchwork::{Db, Durability, Options};

use super::{Figure, Unit, apart, micros};

const SMALL_KEYS: u64 = 10_000;
const VALUE: [u8; 100] = [7; 100];
/// With a million rows, the large value has 256 MB, and the table that is dropped five million rows.
const VALUE_BYTES_PER_ROW: u64 = 256;
const DROPPED_PER_ROW: u64 = 5;

macro_rules! figures {
    ($($name:literal: $title:literal),*) => {
        [Figure::new("alone_per_second", "alone", Unit::Rate), $(
            Figure::new(concat!($name, "_wait_us"), concat!("beside ", $title, ", worst wait beyond the longest sync"), Unit::Micros)
                .worst()
                .at_most(100e3),
            Figure::new(concat!($name, "_share"), concat!("beside ", $title, ", rate"), Unit::Ratio).at_least(0.4),
        )*]
    };
}

pub const FIGURES: [Figure; 13] = figures!(
    "value": "a large value", "commit": "a large commit", "check": "`check`", "backup": "`backup`",
    "range": "`delete_range` and its vacuum", "drop": "`drop_table` and its vacuum"
);

#[derive(Clone, Copy, PartialEq)]
enum Job {
    Sleep,
    Value,
    Commit,
    Check,
    Backup,
    DeleteRange,
    Drop,
}

#[derive(Default)]
struct Tally {
    puts: u64,
    time: Duration,
    worst_beyond_sync: Duration,
}

/// Each job is repeated until it has run for `duration`.
pub fn measure(directory: &Path, rows: u64, duration: Duration) -> Result<Vec<f64>> {
    let beside = |job: Job| {
        apart(|| {
            let mut tally = Tally::default();
            while tally.time < duration {
                run_once(&directory.join("run"), job, rows, duration, &mut tally)?;
            }
            Ok([micros(tally.worst_beyond_sync), tally.puts as f64 / tally.time.as_secs_f64()])
        })
    };
    let [_, alone] = beside(Job::Sleep)?;
    let mut figures = vec![alone];
    for job in [Job::Value, Job::Commit, Job::Check, Job::Backup, Job::DeleteRange, Job::Drop] {
        let [wait, rate] = beside(job)?;
        figures.extend([wait, rate / alone]);
    }
    Ok(figures)
}

fn open(path: &Path) -> Result<Db> {
    Ok(Options::new().durability(Durability::Relaxed).open(path)?)
}

fn load(db: &Db, table: &str, rows: std::ops::Range<u64>) -> Result<()> {
    let (table, mut tx) = (db.table(table)?, db.begin()?);
    rows.into_iter().try_for_each(|row| tx.put(&table, format!("{row:016}"), VALUE))?;
    Ok(tx.commit()?)
}

fn run_once(directory: &Path, job: Job, rows: u64, duration: Duration, tally: &mut Tally) -> Result<()> {
    let path = directory.join("db");
    let loaded = match job {
        Job::Sleep | Job::Value | Job::Commit => 0,
        Job::Check | Job::Backup => rows,
        Job::DeleteRange | Job::Drop => DROPPED_PER_ROW * rows,
    };
    let db = open(&path)?;
    load(&db, "small", 0..SMALL_KEYS)?;
    (0..loaded)
        .step_by(10_000)
        .try_for_each(|first| load(&db, "heavy", first..loaded.min(first + 10_000)))?;
    // So that the longest sync is that of the job.
    db.close()?;

    let (db, is_over) = (open(&path)?, AtomicBool::new(false));
    let (small, keys) = (db.table("small")?, Vec::from_iter((0..SMALL_KEYS).map(|row| format!("{row:016}"))));
    let put = || {
        let (began, mut puts, mut worst) = (Instant::now(), 0, Duration::ZERO);
        let mut last = began;
        // Relaxed: it orders nothing.
        while !is_over.load(Relaxed) {
            small.put(&keys[(puts * 7919 % SMALL_KEYS) as usize], VALUE)?;
            let now = Instant::now();
            (puts, worst, last) = (puts + 1, worst.max(now - last), now);
        }
        anyhow::Ok((puts, last - began, worst))
    };
    let (done, timed) = std::thread::scope(|scope| {
        let writer = scope.spawn(put);
        let done = open(&path).and_then(|db| work(&db, job, rows, duration));
        is_over.store(true, Relaxed);
        (done, writer.join().map_err(|_| anyhow!("the writer panicked")))
    });
    let (puts, time, worst) = done.and(timed?)?;
    tally.puts += puts;
    tally.time += time;
    tally.worst_beyond_sync = tally.worst_beyond_sync.max(worst.saturating_sub(db.stats()?.longest_sync));
    drop((small, db));
    Ok(std::fs::remove_dir_all(directory)?)
}

fn work(db: &Db, job: Job, rows: u64, duration: Duration) -> Result<()> {
    match job {
        Job::Sleep => std::thread::sleep(duration),
        Job::Value => db.table("heavy")?.put("key", vec![7; (VALUE_BYTES_PER_ROW * rows) as usize])?,
        Job::Commit => load(db, "heavy", 0..rows)?,
        Job::Check => ensure!(db.check()?.is_ok(), "the check found a fault"),
        Job::Backup => db.backup(db.path().with_file_name("backup"))?,
        Job::DeleteRange => {
            ensure!(db.table("heavy")?.delete_range(..)? == DROPPED_PER_ROW * rows, "rows are missing")
        }
        Job::Drop => ensure!(db.drop_table("heavy")?, "the table is missing"),
    }
    if matches!(job, Job::DeleteRange | Job::Drop) { Ok(db.reclaim()?) } else { Ok(()) }
}
