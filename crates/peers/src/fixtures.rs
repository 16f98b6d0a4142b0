//! Loaded data that outlives a run: each store's keys, the pool's file, PostgreSQL's cluster.
//!
//! A fixture is complete once its receipt exists. latchwork's are made again by each new build,
//! whose formats may differ.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use latchwork_bench::harness::{Scratch, Workload, in_child};
use latchwork_bench::pool::{PAGE_BYTES, PoolWorkload};
use latchwork_bench::store::{self, BATCH, Engine, Settings, Store, data};

use crate::catalog::{OURS, POOL_FILE};
use crate::postgres::{
    self,
    server::{Config, Installation},
};
use crate::stores;

/// How a store's keys were loaded, and what may be done to them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Load {
    Random,
    Sorted,
    /// Random, with twice the keys.
    Twofold,
    /// Sorted, with ten times the keys.
    Tenfold,
    /// A copy of `Random` that each invocation makes, for the workloads that insert.
    Growing,
}

impl Load {
    pub fn keys(self, usual: u64) -> u64 {
        match self {
            Self::Twofold => 2 * usual,
            Self::Tenfold => 10 * usual,
            _ => usual,
        }
    }
}

pub struct Fixtures {
    pub keys: u64,
    pub scratch: Scratch,
    /// The `latchwork` command.
    pub command: PathBuf,
    directory: PathBuf,
    postgres_prefix: PathBuf,
    postgres: OnceCell<Installation>,
    /// The answer of each fixture that this invocation has already looked at.
    known: RefCell<HashMap<PathBuf, String>>,
    lock: File,
}

impl Fixtures {
    pub fn new(directory: &Path, keys: u64, postgres_prefix: &Path, command: &Path) -> Result<Self> {
        let directory = std::path::absolute(directory)?;
        let name = || directory.display().to_string();
        DirBuilder::new().mode(0o755).recursive(true).create(&directory).with_context(name)?;
        let lock = File::open(&directory).with_context(name)?;
        let owned = lock.metadata()?.uid() == rustix::process::geteuid().as_raw();
        ensure!(owned, "{}: belongs to another user; choose another --dir", name());
        ensure!(
            lock.try_lock().is_ok(),
            "{}: another benchmark is using it; wait, or choose another --dir",
            name()
        );
        let tidy = || {
            // After Ctrl-C, our store's region stays for as long as it holds unsynced commits.
            for load in [Load::Random, Load::Sorted, Load::Twofold, Load::Tenfold] {
                let ours = directory.join(store_name(OURS, load, keys));
                let _ = latchwork::Options::new().create(false).open(ours).map(latchwork::Db::close);
            }
        };
        Ok(Self {
            keys,
            scratch: Scratch::new(&directory, tidy)?,
            command: std::path::absolute(command)?,
            directory,
            postgres_prefix: postgres_prefix.into(),
            postgres: OnceCell::new(),
            known: RefCell::default(),
            lock,
        })
    }

    /// Writes out what the last engine left dirty, so that the next does not pay for it.
    pub fn quiesce(&self) {
        _ = rustix::fs::syncfs(&self.lock);
    }

    /// Has a child `build` the fixture at `path` unless it is there, and returns that child's answer.
    fn provide(&self, path: &Path, version: &str, build: impl FnOnce() -> Result<String>) -> Result<String> {
        if let Some(answer) = self.known.borrow().get(path) {
            return Ok(answer.clone());
        }
        let (receipt, heading) = (path.with_extension("receipt"), format!("{version}\n"));
        let kept = fs::read_to_string(&receipt).ok().filter(|_| path.exists());
        let answer = if let Some(answer) = kept.as_ref().and_then(|kept| kept.strip_prefix(&heading)) {
            answer.to_owned()
        } else {
            eprintln!("preparing {}", path.display());
            let _ = fs::remove_file(&receipt);
            let _ = fs::remove_dir_all(path);
            let answer = in_child(build)?;
            self.quiesce();
            fs::write(receipt, heading + &answer)?;
            answer
        };
        self.known.borrow_mut().insert(path.into(), answer.clone());
        Ok(answer)
    }

    pub fn settings(&self, path: PathBuf) -> Settings {
        let memory = self.scratch.memory.clone();
        Settings {
            path,
            memory,
            durable: true,
            cache_size: None,
            transactions: false,
            host: true,
            value_size: data::VALUE_SIZE,
            read_ahead: true,
        }
    }

    /// The cache that data outgrows: 32 MiB at a million keys, and in proportion otherwise.
    pub fn small_cache(&self) -> usize {
        self.pool_bytes(0.25)
    }

    /// A loaded store, and the size that its data had after the load.
    pub fn store(&self, name: &str, load: Load) -> Result<(PathBuf, u64)> {
        let engine = stores::engine(name).context("not a store")?;
        let parent = if load == Load::Growing { &self.scratch.disk } else { &self.directory };
        let path = parent.join(store_name(name, load, self.keys));
        let version = if name == OURS { this_build()? } else { versions() };
        let original = (load == Load::Growing).then(|| self.store(name, Load::Random)).transpose()?;
        let bytes = self.provide(&path, &version, || {
            if let Some((original, bytes)) = original {
                return copy_directory(&original, &path).map(|()| bytes.to_string());
            }
            let settings = self.settings(path.clone());
            let store = (engine.open)(&settings)?;
            if matches!(load, Load::Sorted | Load::Tenfold) {
                let mut indexes: Vec<u64> = (0..load.keys(self.keys)).collect();
                indexes.sort_by_cached_key(|&index| data::key(index));
                let mut session = store.session()?;
                indexes.chunks(BATCH).try_for_each(|batch| {
                    store::put_rows(&mut *session, &store::rows(batch.iter().copied()))
                })?;
            } else {
                store::load(&mut *store.session()?, load.keys(self.keys))?;
            }
            finish_load(store, engine, &settings).map(|bytes| bytes.to_string())
        })?;
        Ok((path, bytes.parse()?))
    }

    /// A pool size in bytes: `units` times 128 MiB at a million keys, and in proportion otherwise.
    pub fn pool_bytes(&self, units: f64) -> usize {
        (units * self.keys as f64 / 1e6 * f64::from(128 << 20)) as usize / PAGE_BYTES * PAGE_BYTES
    }

    pub fn pool_pages(&self, units: f64) -> u64 {
        (self.pool_bytes(units) / PAGE_BYTES) as u64
    }

    /// A file of at least `units`. Data that fits has a small one, which is quick to make again.
    pub fn pool_file(&self, units: f64) -> Result<PathBuf> {
        let pages = self.pool_pages(if units <= 1.0 { 1.0 } else { POOL_FILE });
        let directory = self.directory.join(format!("latchwork-pool-{pages}"));
        let path = directory.join("pool");
        self.provide(&directory, &this_build()?, || {
            fs::create_dir(&directory)?;
            let cache_size = self.pool_bytes(1.0);
            let pool =
                PoolWorkload { path: path.clone(), pages, cache_size, huge_pages: true, optimistic: false };
            pool.close(pool.open()?).map(|()| String::new())
        })?;
        Ok(path)
    }

    pub fn postgres(&self) -> Result<&Installation> {
        if let Some(postgres) = self.postgres.get() {
            return Ok(postgres);
        }
        let postgres = Installation::new(&self.postgres_prefix, &self.scratch)?;
        Ok(self.postgres.get_or_init(|| postgres))
    }

    pub fn postgres_version(&self) -> Option<&str> {
        self.postgres.get().map(|postgres| postgres.version.as_str())
    }

    pub fn postgres_config(&self, clients: usize, cache_size: usize, in_memory: bool) -> Config {
        // In memory the log is written so fast that checkpoints need more room to keep up.
        let most = if in_memory { 2048 } else { 1024 };
        let log_mebibytes = (self.keys * most / 1_000_000).clamp(64, most);
        Config { clients, cache_size, log_mebibytes, growing: false }
    }

    pub fn cluster(&self, in_memory: bool) -> Result<PathBuf> {
        let postgres = self.postgres()?;
        let parent = if in_memory { &self.scratch.memory } else { &self.directory };
        let path = parent.join(format!("postgres-{}", self.keys));
        self.provide(&path, &postgres.version, || {
            let tables = (!in_memory).then(|| (self.pool_pages(POOL_FILE), self.keys));
            let config = self.postgres_config(1, stores::DEFAULT_CACHE, in_memory);
            postgres::create(postgres, &path, config, tables).map(|()| String::new())
        })?;
        Ok(path)
    }
}

/// Closes a store that was just loaded, and returns the size of its data.
pub fn finish_load(store: Box<dyn Store>, engine: Engine, settings: &Settings) -> Result<u64> {
    store.settle()?;
    store.close()?;
    // Closing may be what writes the last of it.
    let store = (engine.open)(settings)?;
    let bytes = store.data_bytes()?;
    store.close().map(|()| bytes)
}

fn store_name(engine: &str, load: Load, keys: u64) -> String {
    format!("{engine}-{load:?}-{keys}").to_lowercase()
}

fn copy_directory(from: &Path, to: &Path) -> Result<()> {
    fs::create_dir(to)?;
    for entry in from.read_dir()? {
        let entry = entry?;
        let (from, to) = (entry.path(), to.join(entry.file_name()));
        if from.is_dir() {
            copy_directory(&from, &to)?;
        } else {
            fs::copy(from, to)?;
        }
    }
    Ok(())
}

pub fn versions() -> String {
    format!("{}, {}", stores::versions(), env!("CRATE_VERSIONS"))
}

fn this_build() -> Result<String> {
    let program = fs::metadata("/proc/self/exe")?;
    Ok(format!("{} {}", program.mtime(), program.len()))
}

/// Called just before each use: some kernels drop cached files that lie idle for a minute or two.
pub fn read_into_page_cache(path: &Path) -> Result<()> {
    if path.is_dir() {
        return path.read_dir()?.try_for_each(|entry| read_into_page_cache(&entry?.path()));
    }
    let mut file = std::io::BufReader::with_capacity(1 << 18, File::open(path)?);
    std::io::copy(&mut file, &mut std::io::sink())?;
    Ok(())
}
