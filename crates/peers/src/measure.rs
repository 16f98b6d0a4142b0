//! Measures one row on one engine, at each of some client counts.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use latchwork::log::SyncMethod;
use latchwork_bench::harness::{Measurement, Workload, in_child, sweep};
use latchwork_bench::latch::LatchWorkload;
use latchwork_bench::log::{LogWorkload, template};
use latchwork_bench::pool::PoolWorkload;
use latchwork_bench::store::data::{KEY_SIZE, Key, VALUE_SIZE};
use latchwork_bench::store::plan::{Mix, Plan};
use latchwork_bench::store::{self, Engine, Scanned, Settings, StoreWorkload};
use latchwork_bench::verify;

use crate::catalog::{Cache, OPTIMISTIC, OURS, PGBENCH, POSTGRES, Work};
use crate::cold;
use crate::fixtures::{Fixtures, Load, read_into_page_cache};
use crate::locks::{ParkingLot, Pthread};
use crate::okay::Okay;
use crate::opening::SmallStore;
use crate::pipelined::Pipelined;
use crate::postgres::pgbench::{self, Script};
use crate::postgres::{Backends, Loop};
use crate::results::{DATA_BYTES, RAW_BYTES};
use crate::stores::{self, DEFAULT_CACHE};
use crate::values::{DataSet, ValuesWorkload};

/// How many written keys are read back after a run.
const AUDIT_LIMIT: usize = 10_000;

pub struct Job<'a> {
    pub fixtures: &'a Fixtures,
    pub work: Work,
    pub engine: &'static str,
    pub counts: &'a [usize],
    pub duration: Duration,
    pub report: &'a mut dyn FnMut(Measurement) -> Result<()>,
}

fn load_of(work: Work) -> Option<Load> {
    match work {
        Work::Store { mix: Mix::ShortScans, .. } => Some(Load::Growing),
        Work::Store { cache: Cache::Outgrown, .. } | Work::Cold(_) => Some(Load::Twofold),
        Work::Store { .. } | Work::Pipelined | Work::Scan => Some(Load::Random),
        Work::SortedSpace => Some(Load::Sorted),
        _ => None,
    }
}

/// Makes what a job will need. With `lasting`, only what outlives this invocation.
pub fn prepare(fixtures: &Fixtures, work: Work, engine: &str, lasting: bool) -> Result<()> {
    let in_memory = matches!(work, Work::Log { in_memory: true, .. });
    match (work, engine, load_of(work)) {
        (_, _, load) if lasting && (in_memory || load == Some(Load::Growing)) => Ok(()),
        (_, POSTGRES | PGBENCH, _) => fixtures.cluster(in_memory).map(drop),
        (Work::Pool { data, .. }, ..) => fixtures.pool_file(data).map(drop),
        (Work::Probe(probe), ..) => probe.prepare(fixtures),
        (_, _, Some(load)) => fixtures.store(engine, load).map(drop),
        _ => Ok(()),
    }
}

impl Job<'_> {
    pub fn run(&mut self) -> Result<()> {
        let fixtures = self.fixtures;
        let in_memory = matches!(self.work, Work::Log { in_memory: true, .. } | Work::Latch { .. });
        let parent = if in_memory { &fixtures.scratch.memory } else { &fixtures.scratch.disk };
        let directory = parent.join("job");
        fs::create_dir(&directory)?;
        let outcome = self.run_in(&directory);
        fs::remove_dir_all(directory)?;
        fixtures.quiesce();
        outcome
    }

    fn run_in(&mut self, directory: &std::path::Path) -> Result<()> {
        let fixtures = self.fixtures;
        let raw_bytes = fixtures.keys as usize * (KEY_SIZE + VALUE_SIZE);
        let keys_and_cache = |cache| match cache {
            Cache::Ample => (fixtures.keys, None),
            Cache::Twelfth => (fixtures.keys, Some((raw_bytes / 12).max(256 << 10))),
            Cache::Outgrown => (Load::Twofold.keys(fixtures.keys), Some(fixtures.small_cache())),
        };
        match (self.work, self.engine) {
            (Work::Probe(probe), _) => (self.report)(probe.run(fixtures, directory, self.duration)?),

            (Work::Latch { readers }, OURS) => {
                self.sweep(&LatchWorkload { path: directory.join("latch"), readers })
            }
            (Work::Latch { readers }, POSTGRES) => self.backends(Loop::Latch { readers }, false, 16 << 20),
            (Work::Latch { readers }, "pthread") => self.sweep(&Pthread::new(readers)?),
            (Work::Latch { readers }, _) => self.sweep(&ParkingLot { counter: 0.into(), readers }),

            // The same sizes as PostgreSQL is given.
            (Work::Log { size, synced, .. }, OURS) => self.sweep(&LogWorkload {
                path: directory.join("log"),
                template: template(size),
                synced,
                ring_size: 16 << 20,
                segment_size: 16 << 20,
                sync_method: SyncMethod::Direct,
            }),
            (Work::Log { size, synced, in_memory }, POSTGRES) => {
                self.backends(Loop::Log { size, synced }, in_memory, 16 << 20)
            }
            (Work::Log { size, .. }, _) => {
                self.sweep(&Okay { path: directory.join("okaywal"), template: template(size) })
            }

            (Work::Pool { data, cache }, POSTGRES) => self.backends(
                Loop::Pool { pages: fixtures.pool_pages(data) },
                false,
                fixtures.pool_bytes(cache),
            ),
            (Work::Pool { data, cache }, engine) => self.sweep(&PoolWorkload {
                path: fixtures.pool_file(data).and_then(|path| read_into_page_cache(&path).map(|()| path))?,
                pages: fixtures.pool_pages(data),
                cache_size: fixtures.pool_bytes(cache),
                huge_pages: true,
                optimistic: engine == OPTIMISTIC,
            }),

            (Work::Store { mix, durable, .. }, PGBENCH) => match mix {
                Mix::GetPut(100) => self.pgbench(Script::Put, durable),
                Mix::Add => self.pgbench(Script::Add, durable),
                _ => bail!("pgbench has no script for {mix:?}"),
            },
            (Work::Store { mix, zipfian, durable, cache }, _) => {
                let (engine, settings, _) = self.loaded()?;
                let (keys, cache_size) = keys_and_cache(cache);
                let transactions = matches!(mix, Mix::GetUpdate(_) | Mix::Transfer);
                self.sweep(&StoreWorkload {
                    engine,
                    settings: Settings { durable, cache_size, transactions, ..settings },
                    plan: Plan::new(mix, keys, zipfian),
                    fresh: false,
                    is_cold: true,
                    audit_limit: AUDIT_LIMIT,
                })
            }
            (Work::Pipelined, _) => {
                let ((engine, settings, _), plan) =
                    (self.loaded()?, Plan::new(Mix::GetPut(100), fixtures.keys, false));
                self.sweep(&Pipelined(StoreWorkload {
                    engine,
                    settings,
                    plan,
                    fresh: false,
                    is_cold: true,
                    audit_limit: AUDIT_LIMIT,
                }))
            }
            (Work::Open, name) => {
                let (store, duration) =
                    (SmallStore::new(name, fixtures.settings(directory.join("db")))?, self.duration);
                self.once(|| store.measure_alone(duration))
            }
            (Work::Join, name) => {
                self.sweep(&SmallStore::new(name, fixtures.settings(directory.join("db")))?)
            }
            (Work::Scan, _) => {
                let ((engine, settings, _), duration) = (self.loaded()?, self.duration);
                self.once(|| scan(engine, &settings, fixtures.keys, duration))
            }
            (Work::Values { size, access }, name) => {
                let data = DataSet::new(fixtures, name, directory, size)?;
                data.load()?;
                fixtures.quiesce();
                self.sweep(&ValuesWorkload { data, access, audit_limit: AUDIT_LIMIT })
            }
            (Work::Space { size }, name) => {
                let data = DataSet::new(fixtures, name, directory, size)?;
                self.sizes(data.load()?, data.raw_bytes())
            }
            (Work::Cold(task), name) => {
                let (data, duration) = (cold::DataSet::new(fixtures, name)?, self.duration);
                self.once(|| data.measure(task, duration))
            }
            (Work::Load(cache), name) => {
                let engine = stores::engine(name).context("not a store")?;
                let (keys, cache_size) = keys_and_cache(cache);
                let settings = Settings { cache_size, ..fixtures.settings(directory.join("db")) };
                self.once(|| load(engine, &settings, keys))
            }
            (Work::SortedSpace, _) => self.sizes(self.loaded()?.2, raw_bytes as u64),
        }
    }

    fn sizes(&mut self, data_bytes: u64, raw_bytes: u64) -> Result<()> {
        let sizes = [(DATA_BYTES, data_bytes), (RAW_BYTES, raw_bytes)];
        let extra = sizes.map(|(name, bytes)| (name.to_owned(), bytes as f64)).into();
        (self.report)(Measurement { clients: 1, extra, ..Measurement::default() })
    }

    fn loaded(&self) -> Result<(Engine, Settings, u64)> {
        let (path, bytes) = self.fixtures.store(self.engine, load_of(self.work).context("no data")?)?;
        read_into_page_cache(&path)?;
        Ok((stores::engine(self.engine).context("not a store")?, self.fixtures.settings(path), bytes))
    }

    fn sweep(&mut self, workload: &impl Workload) -> Result<()> {
        sweep(workload, self.counts, self.duration, self.report)
    }

    /// Takes one measurement in a process of its own.
    fn once(&mut self, measure: impl FnOnce() -> Result<Measurement>) -> Result<()> {
        let answer = in_child(|| Ok(serde_json::to_string(&measure()?)?))?;
        (self.report)(serde_json::from_str(&answer)?)
    }

    fn backends(&mut self, work: Loop, in_memory: bool, cache_size: usize) -> Result<()> {
        let fixtures = self.fixtures;
        let config =
            fixtures.postgres_config(self.counts.iter().copied().max().unwrap_or(1), cache_size, in_memory);
        let data = &fixtures.cluster(in_memory)?;
        match work {
            Loop::Log { .. } if !in_memory => read_into_page_cache(&data.join("pg_wal"))?,
            Loop::Pool { .. } => read_into_page_cache(&data.join("base"))?,
            _ => {}
        }
        self.sweep(&Backends { postgres: fixtures.postgres()?, data, config, work })
    }

    fn pgbench(&mut self, script: Script, durable: bool) -> Result<()> {
        let (fixtures, seconds) = (self.fixtures, self.duration.as_secs_f64());
        let (postgres, data) = (fixtures.postgres()?, fixtures.cluster(false)?);
        read_into_page_cache(&data)?;
        self.counts.iter().try_for_each(|&clients| {
            self.once(|| {
                let _server =
                    postgres.start(&data, fixtures.postgres_config(clients, DEFAULT_CACHE, false))?;
                pgbench::run(postgres, script, durable, fixtures.keys, clients, seconds)
            })
        })
    }
}

/// Whole scans, one after another, once two have filled the cache.
fn scan(engine: Engine, settings: &Settings, keys: u64, duration: Duration) -> Result<Measurement> {
    let (store, expected) = ((engine.open)(settings)?, Scanned::of_all(keys));
    let mut session = store.session()?;
    let mut scan = || -> Result<u64> {
        let found = session.scan(&Key::default(), usize::MAX)?;
        verify!(found == expected, "a scan found {found:?}, not {expected:?}");
        Ok(keys)
    };
    scan().and_then(|_| scan())?;
    let began = Instant::now();
    let mut rows = scan()?;
    while began.elapsed() < duration {
        rows += scan()?;
    }
    let measurement = Measurement::of_rate(1, rows, began.elapsed().as_secs_f64());
    drop(session);
    store.close().map(|()| measurement)
}

/// From an empty store until the last batch is durable.
fn load(engine: Engine, settings: &Settings, keys: u64) -> Result<Measurement> {
    let store = (engine.open)(settings)?;
    let (mut session, began) = (store.session()?, Instant::now());
    store::load(&mut *session, keys)?;
    let measurement = Measurement::of_rate(1, keys, began.elapsed().as_secs_f64());
    let (found, expected) = (session.scan(&Key::default(), usize::MAX)?, Scanned::of_all(keys));
    verify!(found == expected, "after the load, a scan found {found:?}, not {expected:?}");
    drop(session);
    store.close().map(|()| measurement)
}
