//! What ten times the keys costs: for each operation, in memory, and for recovery.

use std::time::{Duration, Instant};

use anyhow::Result;
use latchwork_bench::harness::now;
use latchwork_bench::store::data::{Fields, key};
use latchwork_bench::store::ours::Ours;
use latchwork_bench::store::plan::{Mix, Plan};
use latchwork_bench::store::{Session, Settings, Store, perform, read};
use latchwork_bench::verify;

use super::footprint::private_bytes;
use super::{Figure, Unit, apart, micros};
use crate::catalog::OURS;
use crate::fixtures::{Fixtures, Load, read_into_page_cache};

fn relaxed(fixtures: &Fixtures, load: Load) -> Result<Settings> {
    let (path, _) = fixtures.store(OURS, load)?;
    read_into_page_cache(&path)?;
    Ok(Settings { durable: false, ..fixtures.settings(path) })
}

/// What the allocator and the threads' stacks add or leave out from one run to the next.
const MEMORY_NOISE_BYTES: f64 = 250e3;

pub const OUTGROW: [Figure; 6] = [
    Figure::new("put_us", "relaxed put", Unit::Micros),
    Figure::new("tenfold_put_us", "relaxed put, ten times the keys", Unit::Micros),
    Figure::new("put_ratio", "relaxed put, ratio", Unit::Ratio).at_most(2.0),
    Figure::new("private_bytes", "private memory", Unit::Bytes),
    Figure::new("tenfold_private_bytes", "private memory, ten times the keys", Unit::Bytes),
    Figure::new("private_growth_bytes", "private memory, growth", Unit::Bytes).at_most(MEMORY_NOISE_BYTES),
];

/// The mean time of one client's puts, and its memory after them, with the same small cache for both sizes.
pub fn outgrow(fixtures: &Fixtures, duration: Duration) -> Result<[f64; 6]> {
    let measure = |load: Load| {
        let settings = Settings { cache_size: Some(fixtures.small_cache()), ..relaxed(fixtures, load)? };
        let plan = Plan::new(Mix::GetPut(100), load.keys(fixtures.keys), false);
        fixtures.quiesce();
        apart(|| {
            let mut store = Ours::open(&settings)?;
            let figures = [mean_time(&mut store, &plan, duration)?, private_bytes_kept()?];
            Box::new(store).close().map(|()| figures)
        })
    };
    let ([put, memory], [tenfold_put, tenfold_memory]) = (measure(Load::Sorted)?, measure(Load::Tenfold)?);
    Ok([put, tenfold_put, tenfold_put / put, memory, tenfold_memory, tenfold_memory - memory])
}

/// The least of ten looks, since a background thread may hold a batch of pages at any one.
fn private_bytes_kept() -> Result<f64> {
    (0..10).try_fold(f64::INFINITY, |least, _| {
        std::thread::sleep(Duration::from_millis(100));
        private_bytes().map(|bytes| least.min(bytes))
    })
}

fn mean_time(store: &mut Ours, plan: &Plan, duration: Duration) -> Result<f64> {
    let (stamp, mut done, mut buffer) = (now(), 0, Vec::new());
    let mut run = |duration| {
        let (first, began) = (done, Instant::now());
        while done == first || began.elapsed() < duration {
            (done..done + 256).try_for_each(|number| perform(store, plan, stamp, 0, number, &mut buffer))?;
            done += 256;
        }
        Ok(micros(began.elapsed()) / (done - first) as f64)
    };
    run(duration / 5).and_then(|_| run(duration))
}

pub const RECOVERY: [Figure; 5] = [
    Figure::new("log_bytes", "log to replay", Unit::Bytes),
    Figure::new("tenfold_log_bytes", "log to replay, ten times the keys", Unit::Bytes),
    Figure::new("open_us", "time to open", Unit::Micros),
    Figure::new("tenfold_open_us", "time to open, ten times the keys", Unit::Micros),
    Figure::new("open_ratio", "ratio", Unit::Ratio).at_most(2.0),
];

/// A process makes the same commits in either database, and ends without closing it. The next open
/// is timed, up to its first read.
pub fn recovery(fixtures: &Fixtures) -> Result<[f64; 5]> {
    let measure = |load| {
        let settings = relaxed(fixtures, load)?;
        let crash = Crash::make(&settings, fixtures.keys)?;
        apart(|| {
            let (store, time) = crash.reopen()?;
            crash.verify(store).map(|()| [crash.log_bytes, time])
        })
    };
    let ([log, time], [tenfold_log, tenfold_time]) = (measure(Load::Sorted)?, measure(Load::Tenfold)?);
    Ok([log, tenfold_log, time, tenfold_time, tenfold_time / time])
}

/// A database whose last process made some commits, and ended without closing it.
pub struct Crash<'a> {
    settings: &'a Settings,
    stamp: u64,
    written: u64,
    pub log_bytes: f64,
}

impl<'a> Crash<'a> {
    const PASSES: u64 = 5;

    pub fn make(settings: &'a Settings, keys: u64) -> Result<Self> {
        // Too little log to start a checkpoint, and few enough keys that most have a leaf to themselves.
        let (written, stamp) = ((keys / 100).min(10_000), now());
        let [log_bytes] = apart(|| {
            let mut store = Ours::open(settings)?;
            for (number, index) in
                (0..Self::PASSES).flat_map(|number| (0..written).map(move |index| (number, index)))
            {
                store.put(&key(index), &Fields { index, stamp, number, ..Fields::default() }.encode())?;
            }
            store.db.sync()?;
            let log_bytes = store.db.stats()?.log_since_checkpoint;
            std::mem::forget(store);
            Ok([log_bytes as f64])
        })?;
        Ok(Self { settings, stamp, written, log_bytes })
    }

    /// The recovered store, and the microseconds up to its first read.
    pub fn reopen(&self) -> Result<(Ours, f64)> {
        let began = Instant::now();
        let mut store = Ours::open(self.settings)?;
        read(&mut store, 0, &mut Vec::new())?;
        Ok((store, micros(began.elapsed())))
    }

    pub fn verify(&self, mut store: Ours) -> Result<()> {
        let mut buffer = Vec::new();
        for index in 0..self.written {
            let last = Fields { index, stamp: self.stamp, number: Self::PASSES - 1, ..Fields::default() };
            verify!(read(&mut store, index, &mut buffer)? == last, "recovery lost key {index}");
        }
        Box::new(store).close()
    }
}
