//! An open database as all of its Python objects share it, and the settings that opened it.

use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use latchwork::{Db, Durability, Options};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyInt;

use crate::database::Database;
use crate::failure::{Failure, invalid};
use crate::futures::Future;
use crate::greenlets::{self, GreenletId};
use crate::imports::imports;
use crate::resource::{Registry, Resource};
use crate::{events, gil};

/// The `Arc` makes a call's clone of it cheap.
pub type StoredTable = Resource<Arc<Stored>>;

/// A table of the library's, with its database, so that a read under way can take a snapshot.
pub struct Stored {
    table: latchwork::Table,
    pub db: Db,
}

impl Deref for Stored {
    type Target = latchwork::Table;

    #[inline]
    fn deref(&self) -> &latchwork::Table {
        &self.table
    }
}

/// The arguments of `open` that another process needs, to open the database alike.
#[derive(Clone, IntoPyObjectRef)]
pub struct Settings {
    pub durability: String,
    pub timeout: Option<f64>,
    pub read_only: bool,
    pub cache_size: Option<i64>,
    pub max_clients: Option<i64>,
    pub region_in_directory: bool,
    pub owner: Option<(u32, u32)>,
}

impl Settings {
    fn options(&self, py: Python<'_>) -> PyResult<Options> {
        let mut options = Options::new()
            .durability(parse_durability(py, &self.durability)?)
            .read_only(self.read_only)
            .region_in_directory(self.region_in_directory)
            .interrupt_when(gil::is_interrupted);
        let count = |name, number: i64| {
            usize::try_from(number)
                .map_err(|_| invalid(py, format!("`{name}` is {number}; use a positive number")))
        };
        if let Some(timeout) = parse_timeout(py, self.timeout)? {
            options = options.timeout(timeout);
        }
        if let Some(bytes) = self.cache_size {
            options = options.cache_size(count("cache_size", bytes)?);
        }
        if let Some(clients) = self.max_clients {
            options = options.max_clients(count("max_clients", clients)?);
        }
        if let Some((uid, gid)) = self.owner {
            options = options.owner(uid, gid);
        }
        Ok(options)
    }
}

pub fn parse_durability(py: Python<'_>, name: &str) -> PyResult<Durability> {
    match name {
        "durable" => Ok(Durability::Durable),
        "relaxed" => Ok(Durability::Relaxed),
        other => Err(invalid(py, format!("`durability` is {other:?}; use \"durable\" or \"relaxed\""))),
    }
}

pub fn durability_name(durability: Durability) -> &'static str {
    if durability == Durability::Durable { "durable" } else { "relaxed" }
}

pub fn parse_owner(owner: &Bound<'_, PyAny>) -> PyResult<(u32, u32)> {
    let (uid, gid) = owner.extract::<(Bound<'_, PyInt>, Bound<'_, PyInt>)>().map_err(|_| {
        PyTypeError::new_err("`owner` must be a tuple of two ints, (uid, gid); `pwd.getpwnam` finds a user's")
    })?;
    let id = |name, number: Bound<'_, PyInt>| {
        let reason = || format!("the {name} of `owner` is out of range; use from 0 to 4,294,967,294");
        number.extract().ok().filter(|&id| id != u32::MAX).ok_or_else(|| invalid(owner.py(), reason()))
    };
    Ok((id("uid", uid)?, id("gid", gid)?))
}

/// `None` for no limit.
pub fn parse_timeout(py: Python<'_>, seconds: Option<f64>) -> PyResult<Option<Duration>> {
    match seconds {
        Some(seconds) if seconds.is_nan() || seconds < 0.0 => {
            Err(invalid(py, format!("`timeout` is {seconds}; use seconds from 0 up, or None for no limit")))
        }
        seconds => Ok(seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())),
    }
}

pub struct Handle {
    pub path: PathBuf,
    pub settings: Settings,
    pub registry: Registry,
    pub db: Resource<Db>,
    /// Whether it was unpickled, and shares its attachment with a *keeper*; see `_pickling.py`.
    pub is_copy: bool,
}

impl Handle {
    pub fn open(py: Python<'_>, path: &Path, settings: Settings, create: bool) -> PyResult<Self> {
        let options = settings.options(py)?.create(create);
        let db = events::logged_at_once(py, || gil::call(py, || Ok(options.open(path)?)))?;
        let registry = Registry::new();
        Ok(Self { path: db.path().into(), settings, db: registry.keep(py, db), registry, is_copy: false })
    }

    /// Another on the same attachment, which is closed apart from its like.
    pub fn copy(&self, py: Python<'_>) -> PyResult<Self> {
        let (registry, path, settings) = (Registry::new(), self.path.clone(), self.settings.clone());
        Ok(Self { path, settings, db: registry.keep(py, self.db.get(py)?), registry, is_copy: true })
    }

    /// Runs `work` as a [`gil::call`].
    pub fn call<T>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&Db) -> Result<T, Failure> + Send,
    ) -> PyResult<T> {
        let db = self.db.get(py)?;
        gil::call(py, move || work(&db))
    }

    /// [`call`](Self::call), for work that may commit.
    pub fn write<T>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&Db) -> Result<T, Failure> + Send,
    ) -> PyResult<T> {
        let caller = self.before_commit(py)?;
        let db = self.db.get(py)?;
        self.commit_as(py, caller, move || work(&db))
    }

    /// Runs `work`, which may commit, for the `caller` that [`before_commit`](Self::before_commit) gave. Under gevent's
    /// patches, a spawned greenlet lets the others run while it waits for the disk.
    #[inline]
    pub fn commit_as<T>(
        &self,
        py: Python<'_>,
        caller: GreenletId,
        work: impl FnOnce() -> Result<T, Failure> + Send,
    ) -> PyResult<T> {
        if caller == GreenletId::MAIN || !greenlets::yields_for_io(py)? {
            return gil::call_as(py, caller, work);
        }
        let db = self.db.get(py)?;
        let (value, synced, db) = gil::call_as(py, caller, move || {
            let mut value = None;
            let synced = db.pipelined(|| work().map(|made| value = Some(made)))?;
            Ok((value.expect("the work has succeeded"), synced, db))
        })?;
        let waited = match synced.is_done() {
            true => gil::call(py, move || Ok(synced.wait().map(|()| drop(db))?)),
            false => {
                greenlets::wait_for(py, Future::of_call(Some(db), synced, |_, ()| Ok(())), None).map(drop)
            }
        };
        match waited {
            Ok(()) => Ok(value),
            Err(error) => {
                gil::dispose(py, value);
                Err(error)
            }
        }
    }

    /// Waits for any greenlet that should commit first. The result is for [`gil::call_as`].
    pub fn before_commit(&self, py: Python<'_>) -> PyResult<GreenletId> {
        let caller = GreenletId::current(py);
        greenlets::defer(py, self, caller).map(|()| caller)
    }

    /// [`call`](Self::call), for work that is long even if it never blocks.
    pub fn long_call<T>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&Db) -> latchwork::Result<T> + Send,
    ) -> PyResult<T> {
        self.call(py, |db| {
            gil::release();
            Ok(work(db)?)
        })
    }

    pub fn table(&self, py: Python<'_>, name: &str, durability: Option<Durability>) -> PyResult<StoredTable> {
        let table = self.call(py, |db| {
            let table = db.table(name)?;
            Ok(Stored {
                table: durability.map_or(table.clone(), |chosen| table.with_durability(chosen)),
                db: db.clone(),
            })
        })?;
        Ok(self.registry.keep(py, Arc::new(table)))
    }

    /// Has the attachments of this database end with their last copies. The caller drops what this returns.
    pub fn close_keepers(&self, py: Python<'_>) -> Vec<Box<dyn Send>> {
        let keepers = imports(py).keepers.bind(py).values();
        let handles = keepers
            .iter()
            .filter_map(|keeper| Some(Arc::clone(keeper.cast::<Database>().ok()?.get().handle())));
        handles
            .filter(|keeper| keeper.path == self.path)
            .flat_map(|keeper| keeper.registry.close(py))
            .collect()
    }

    /// The `repr` of an object of this database.
    pub fn describe(&self, py: Python<'_>, class: &str, name: &str) -> String {
        let state = if self.registry.is_closed(py) { "closed " } else { "" };
        format!("<{state}latchwork.{class} {name:?} in {}>", self.path.display())
    }

    pub fn close(&self, py: Python<'_>) -> PyResult<()> {
        if self.registry.is_closed(py) {
            return Ok(());
        }
        let (db, mut resources) = (self.db.get(py)?, self.registry.close(py));
        resources.append(&mut self.close_keepers(py));
        if gil::is_in_handler() {
            // The interrupted call, if it is on this database, closes it as it ends.
            gil::dispose(py, (resources, db));
            return Ok(());
        }
        gil::call(py, move || {
            gil::release();
            drop(resources);
            Ok(db.close()?)
        })
    }
}
