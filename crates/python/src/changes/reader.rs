//! What a feed and its commits share: the library's steps, and how far they have been taken.
//!
//! Rules:
//! 1. Every step holds our mutex on the steps. So a helper that nobody waits for any more cannot come between a small
//!    commit and its changes. Whoever has the interpreter lock only tries that mutex.
//! 2. `progress` is locked only with the interpreter lock, and never while Python code runs.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError};
use std::time::SystemTime;

use latchwork::changes::{Change, Filled, Header, Steps};
use latchwork::{Error, Unblocked};
use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::Tables;
use crate::failure::{Failure, invalid};
use crate::futures::Future;
use crate::handle::Handle;
use crate::imports::imports;
use crate::resource::Resource;
use crate::{callback, gil, greenlets};

/// The changes of one commit that have been taken from the library, and not yet given.
#[derive(Default)]
pub struct Unread {
    pub changes: VecDeque<Change>,
    /// Whether the commit ends with those.
    pub has_end: bool,
}

impl Unread {
    fn take_from(&mut self, steps: &Steps) {
        while !self.has_end
            && let Some(change) = steps.take_change()
        {
            self.has_end = change.is_none();
            self.changes.extend(change);
        }
    }
}

/// Commits are known by their offsets.
#[derive(Default)]
struct Progress {
    given: u64,
    /// Whether the steps are still at the commit that was `given`.
    is_at_given: bool,
    /// The change at which each commit has failed to decode.
    undecoded: BTreeMap<u64, Change>,
}

pub struct Reader {
    pub handle: Arc<Handle>,
    steps: Resource<Arc<Mutex<Steps>>>,
    tables: Tables,
    progress: Mutex<Progress>,
    pid: u32,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn seconds_since_1970(time: SystemTime) -> f64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

impl Reader {
    pub fn new(py: Python<'_>, handle: &Arc<Handle>, steps: Steps, tables: Tables) -> Self {
        let steps = handle.registry.keep(py, Arc::new(Mutex::new(steps)));
        Self {
            handle: Arc::clone(handle),
            steps,
            tables,
            progress: Mutex::default(),
            pid: std::process::id(),
        }
    }

    pub fn close(&self, py: Python<'_>) {
        self.steps.end(py);
    }

    fn steps(&self, py: Python<'_>) -> PyResult<Arc<Mutex<Steps>>> {
        // The library would say so too, but a child may have inherited our mutex held.
        if self.pid != std::process::id() {
            return Err(Failure::from(Error::Forked).into_exception(py));
        }
        self.steps.get(py)
    }

    /// Fails if the feed is closed or inherited, or a change has failed to decode.
    pub fn expect_usable(&self, py: Python<'_>) -> PyResult<()> {
        self.steps(py)?;
        let Some(change) = lock(&self.progress).undecoded.values().next().cloned() else { return Ok(()) };
        self.convert(py, &change)?;
        Err(invalid(py, "a change that failed to decode is still unread; iterate its commit again"))
    }

    /// `None` if a filling or an acknowledgement is under way.
    fn try_step<T>(&self, py: Python<'_>, step: impl FnOnce(&Steps) -> T) -> PyResult<Option<T>> {
        Ok(match self.steps(py)?.try_lock() {
            Ok(steps) => Some(step(&steps)),
            Err(TryLockError::Poisoned(steps)) => Some(step(steps.get_ref())),
            Err(TryLockError::WouldBlock) => None,
        })
    }

    /// The next commit and its first changes, if the library has them ready.
    pub fn take_commit(&self, py: Python<'_>) -> PyResult<Option<(Header, Unread)>> {
        self.expect_usable(py)?;
        self.try_step(py, |steps| {
            let (header, mut unread, mut progress) =
                (steps.take_commit(), Unread::default(), lock(&self.progress));
            // Even if it found none, it has passed over some of the last.
            (progress.given, progress.is_at_given) = (steps.given(), header.is_some());
            header.inspect(|_| unread.take_from(steps)).map(|header| (header, unread))
        })
        .map(Option::flatten)
    }

    /// For a large commit: adds what the library has ready, once `unread` is empty.
    pub fn take_changes(&self, py: Python<'_>, offset: u64, unread: &mut Unread) -> PyResult<()> {
        let is_passed = {
            let progress = lock(&self.progress);
            progress.given != offset || !progress.is_at_given
        };
        if is_passed {
            return Err(Failure::CommitPassed.into_exception(py));
        } else if unread.changes.is_empty() && !unread.has_end {
            self.try_step(py, |steps| unread.take_from(steps))?;
        }
        Ok(())
    }

    /// The work of a filling. It gives whether there is more to take at once, and whether to wait on the watcher.
    fn prepare_fill(
        &self,
        py: Python<'_>,
    ) -> PyResult<impl FnOnce() -> latchwork::Result<(bool, bool)> + use<>> {
        let steps = self.steps(py)?;
        Ok(move || {
            gil::release();
            lock(&steps).fill().map(|filled| (filled == Filled::Some, filled == Filled::Nothing))
        })
    }

    /// If it `gives_way`, gevent's other greenlets run meanwhile.
    pub fn fill(&self, py: Python<'_>, gives_way: bool) -> PyResult<(bool, bool)> {
        if gives_way {
            return greenlets::wait_for(py, self.begin_fill(py)?, None)?.extract();
        }
        let fill = self.prepare_fill(py)?;
        gil::call(py, || Ok(fill()?))
    }

    pub fn begin_fill(&self, py: Python<'_>) -> PyResult<Future> {
        self.on_helper(py, false, self.prepare_fill(py)?)
    }

    /// The work of acknowledging what has been given until now, however much later it is done.
    pub fn prepare_ack(&self, py: Python<'_>) -> PyResult<impl FnOnce() -> latchwork::Result<()> + use<>> {
        self.expect_usable(py)?;
        let (steps, given) = (self.steps(py)?, lock(&self.progress).given);
        Ok(move || {
            gil::release();
            lock(&steps).ack(given)
        })
    }

    /// A future of `work`. No attempt comes first, since the library refuses every one.
    pub fn on_helper<T: for<'py> IntoPyObject<'py> + Send + Unpin + 'static>(
        &self,
        py: Python<'_>,
        is_write: bool,
        work: impl FnOnce() -> latchwork::Result<T> + Send + 'static,
    ) -> PyResult<Future> {
        let db = self.handle.db.get(py)?;
        let kept = db.clone();
        let work = async move { Unblocked::begin(is_write, move || db.as_helper(work)).await?.await? };
        Ok(Future::of_call(Some(kept), work, |_, outcome| Ok(outcome)))
    }

    /// The `Change` for Python, of the commit at `offset`. A failure holds the feed up until it is put right.
    pub fn decode<'py>(&self, py: Python<'py>, offset: u64, change: &Change) -> PyResult<Bound<'py, PyAny>> {
        let converted = self.convert(py, change);
        match &converted {
            Ok(_) => _ = lock(&self.progress).undecoded.remove(&offset),
            Err(error) if error.is_instance_of::<PyException>(py) => {
                lock(&self.progress).undecoded.insert(offset, change.clone());
            }
            // Ctrl-C, or a greenlet's kill, says nothing of the change.
            Err(_) => {}
        }
        converted
    }

    fn convert<'py>(&self, py: Python<'py>, change: &Change) -> PyResult<Bound<'py, PyAny>> {
        let table = self.tables.get(change.table()).and_then(Option::as_ref);
        let raw = |bytes: &[u8]| PyBytes::new(py, bytes).into_any();
        let key_of = |key| table.map_or_else(|| Ok(raw(key)), |table| table.decode_key(py, key)).map(Some);
        let (op, key, value, end, expires) = match change {
            Change::Put { key, value, expires, .. } => {
                let decoded_key = key_of(key)?;
                let value =
                    table.map_or_else(|| Ok(raw(value)), |table| table.decode_value(py, key, value))?;
                ("put", decoded_key, Some(value), None, expires.map(seconds_since_1970))
            }
            Change::Delete { key, .. } => ("delete", key_of(key)?, None, None, None),
            Change::Expire { key, .. } => ("expire", key_of(key)?, None, None, None),
            Change::DeleteRange { start, end, .. } => {
                ("delete_range", Some(raw(start)), None, end.as_deref().map(raw), None)
            }
            Change::CreateTable { .. } => ("create_table", None, None, None, None),
            Change::DropTable { .. } => ("drop_table", None, None, None, None),
            _ => return Err(invalid(py, "the feed has a kind of change that this package does not know")),
        };
        callback::call(imports(py).change.bind(py), (op, change.table(), key, value, end, expires))
    }
}
