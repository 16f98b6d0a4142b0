//! One client on data that has outgrown both the store's cache and the kernel's, so that it reads the disk.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use latchwork_bench::harness::{Board, Measurement};
use latchwork_bench::store::data::{KEY_SIZE, Key, VALUE_SIZE};
use latchwork_bench::store::plan::{Mix, Plan};
use latchwork_bench::store::{Engine, Scanned, Settings, audit, perform};
use latchwork_bench::verify;

use crate::fixtures::{Fixtures, Load};
use crate::results::CACHED_SHARE;
use crate::{page_cache, stores};

/// How many written keys are read back after a run. Each may cost a read of the disk.
const AUDIT_LIMIT: usize = 1000;

#[derive(Clone, Copy, PartialEq)]
pub enum Task {
    Get,
    Put,
    Scan,
}

pub struct DataSet {
    engine: Engine,
    pub settings: Settings,
    keys: u64,
    /// What the page cache may hold beyond its quarter.
    allowance_bytes: u64,
}

impl DataSet {
    pub fn new(fixtures: &Fixtures, name: &str) -> Result<Self> {
        let (path, cache_size) = (fixtures.store(name, Load::Twofold)?.0, fixtures.small_cache());
        Ok(Self {
            engine: stores::engine(name).context("not a store")?,
            settings: Settings {
                durable: false,
                read_ahead: false,
                cache_size: Some(cache_size),
                ..fixtures.settings(path)
            },
            keys: Load::Twofold.keys(fixtures.keys),
            // LMDB has no cache of its own.
            allowance_bytes: if name == "lmdb" { cache_size as u64 } else { 0 },
        })
    }

    /// Runs `work` with the page cache held to a quarter of the keys and values. Returns its result, and
    /// the share of them that the page cache did hold.
    pub fn hold<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
        let raw_bytes = self.keys * (KEY_SIZE + VALUE_SIZE) as u64;
        let (result, cached) =
            page_cache::hold(&self.settings.path, raw_bytes / 4 + self.allowance_bytes, work)?;
        Ok((result, cached / raw_bytes as f64))
    }

    pub fn measure(&self, task: Task, duration: Duration) -> Result<Measurement> {
        let store = (self.engine.open)(&self.settings)?;
        let (mut session, mut buffer) = (store.session()?, Vec::new());
        let plan = Plan::new(Mix::GetPut(if task == Task::Put { 100 } else { 0 }), self.keys, false);
        let (board, expected) = (Board::new(1, duration, None)?, Scanned::of_all(self.keys));
        let mut done = 0;
        let mut step = || -> Result<u64> {
            if task == Task::Scan {
                let found = session.scan(&Key::default(), usize::MAX)?;
                verify!(found == expected, "a scan found {found:?}, not {expected:?}");
                return Ok(self.keys);
            }
            perform(&mut *session, &plan, board.stamp(), 0, done, &mut buffer)?;
            done += 1;
            Ok(1)
        };
        let mut run = |duration| -> Result<Measurement> {
            let (began, mut ops) = (Instant::now(), 0);
            while ops == 0 || began.elapsed() < duration {
                ops += step()?;
            }
            Ok(Measurement::of_rate(1, ops, began.elapsed().as_secs_f64()))
        };
        let (mut measurement, share) = self.hold(|| {
            if task != Task::Scan {
                run(duration / 5)?;
            }
            run(duration)
        })?;
        measurement.extra.insert(CACHED_SHARE.into(), share);
        board.scores()[0].done.store(done, std::sync::atomic::Ordering::Relaxed);
        audit::verify(&mut *session, &plan, &board, AUDIT_LIMIT)?;
        drop(session);
        store.close().map(|()| measurement)
    }
}
