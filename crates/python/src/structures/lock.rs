//! Locks and semaphores as Python sees them.

use std::sync::{Mutex, MutexGuard, PoisonError};

use latchwork::LockGuard;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use super::Opened;
use super::waiting::wait;
use crate::database::Database;
use crate::failure::{Failure, invalid};
use crate::futures::{Future, IsOver};
use crate::handle::parse_timeout;
use crate::resource::Resource;
use crate::{gil, greenlets};

/// A guard that may be dropped anywhere.
struct Guard(Option<LockGuard>);

impl Drop for Guard {
    fn drop(&mut self) {
        // The thread's slot is then in use.
        if let Some(guard) = self.0.take_if(|_| gil::is_in_handler()) {
            guard.release_in_background();
        }
    }
}

struct Hold {
    fence: u64,
    /// A forked child has its parent's in its list.
    pid: u32,
    guard: Resource<Guard>,
}

/// A lock or a semaphore among all processes, for `with db.lock(name):`.
///
/// Those who wait get it in order of arrival. It is freed when its holder's process dies, or closes the
/// database, or drops this object. It belongs to no thread, is not re-entrant, and a forked child does not hold it.
#[pyclass(module = "latchwork", frozen, weakref)]
pub struct Lock {
    opened: Opened<latchwork::Lock>,
    limit: u32,
    timeout: Option<f64>,
    /// Locked only with the interpreter lock, and never while Python code runs.
    holds: Mutex<Vec<Hold>>,
}

impl Lock {
    pub fn open(
        database: &Bound<'_, Database>,
        name: &str,
        limit: i128,
        timeout: Option<f64>,
    ) -> PyResult<Self> {
        let py = database.py();
        parse_timeout(py, timeout)?;
        let limit = u32::try_from(limit).map_err(|_| {
            invalid(py, format!("the semaphore's limit is {limit}; allow from 1 to 65,535 holders"))
        })?;
        Ok(Self::new(Opened::new(database, name, |db| db.semaphore(name, limit))?, limit, timeout))
    }

    pub(super) fn new(opened: Opened<latchwork::Lock>, limit: u32, timeout: Option<f64>) -> Self {
        Self { opened, limit, timeout, holds: Mutex::default() }
    }

    fn holds(&self, _py: Python<'_>) -> MutexGuard<'_, Vec<Hold>> {
        self.holds.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// False if there is no guard.
    fn hold(&self, py: Python<'_>, guard: Option<Guard>) -> bool {
        let Some(guard) = guard else { return false };
        let fence = guard.0.as_ref().map_or(0, LockGuard::fence);
        let guard = self.opened.handle().registry.keep(py, guard);
        self.holds(py).push(Hold { fence, pid: std::process::id(), guard });
        true
    }

    fn begin_acquire(this: &Bound<'_, Self>, adapt: fn(LockGuard) -> LockGuard) -> PyResult<Future> {
        let (py, opened, holder) = (this.py(), &this.get().opened, this.clone().unbind());
        let lock = opened.inner.get(py)?;
        let acquire = |is_over: IsOver| async move { lock.acquire_until(move || is_over.get()).await };
        Future::of_wait(py, opened.handle(), acquire, move |py, guard| {
            Ok(holder.get().hold(py, guard.map(|guard| Guard(Some(adapt(guard))))))
        })
    }

    /// False if this object has no hold. One that a parent process has counts, so that a child can leave a `with`.
    fn release_latest(&self, py: Python<'_>) -> bool {
        let latest = self.holds(py).pop();
        latest.is_some()
    }
}

#[pymethods]
impl Lock {
    /// The lock's name.
    #[getter]
    fn name(&self) -> &str {
        &self.opened.name
    }

    /// The fencing number of this object's latest hold, or None if it has none.
    ///
    /// It is higher than that of each who asked for the lock before, across restarts too.
    #[getter]
    fn fence(&self, py: Python<'_>) -> Option<u64> {
        let is_open = !self.opened.handle().registry.is_closed(py);
        self.holds(py).last().filter(|hold| is_open && hold.pid == std::process::id()).map(|hold| hold.fence)
    }

    /// Sleep until the lock is held. Return False if `timeout` seconds pass first; by default, those that it was made with.
    #[pyo3(signature = (timeout=None))]
    fn acquire(this: &Bound<'_, Self>, timeout: Option<f64>) -> PyResult<bool> {
        let (py, lock) = (this.py(), this.get());
        let timeout = parse_timeout(py, timeout.or(lock.timeout))?;
        if greenlets::would_hold_others_up(py, timeout)? {
            return greenlets::wait_for(py, Self::begin_acquire(this, LockGuard::blocking)?, timeout)?
                .is_truthy();
        }
        let guard =
            wait(py, &lock.opened, timeout, latchwork::Lock::begin_acquire, |guard| Guard(Some(guard)))?;
        Ok(lock.hold(py, guard))
    }

    /// For `aio`: `acquire`, as a future. `timeout` is only checked.
    fn _begin_acquire(this: &Bound<'_, Self>, timeout: Option<f64>) -> PyResult<Future> {
        parse_timeout(this.py(), timeout)?;
        Self::begin_acquire(this, |guard| guard)
    }

    /// For `aio`: a future of ending the latest hold, or None if there is none that this process can end.
    fn _begin_release(&self, py: Python<'_>) -> Option<Future> {
        let hold = self.holds(py).pop()?;
        let guard = hold.guard.try_borrow(py).ok()??.0.take()?;
        Some(Future::of_call(self.opened.handle().db.get(py).ok(), guard.release_async(), |py, ()| {
            Ok(py.None())
        }))
    }

    /// Raise what `with` does after its timeout.
    fn _time_out(&self, py: Python<'_>) -> PyResult<()> {
        let holders =
            self.opened.call(py, latchwork::Lock::stats)?.map(|stats| stats.holders).unwrap_or_default();
        let holder = holders.first().map(|pid| format!(", which process {pid} holds")).unwrap_or_default();
        let (path, name, seconds) =
            (self.opened.handle().path.display(), self.name(), self.timeout.unwrap_or_default());
        let reason = format!(
            "{path}: waited {seconds} s for the lock {name:?}{holder}; try again, or raise `timeout`"
        );
        Err(Failure::TimedOut(reason).into_exception(py))
    }

    /// End this object's latest hold. Raise InvalidError if it has none.
    fn release(&self, py: Python<'_>) -> PyResult<()> {
        let reason = || {
            format!(
                "the lock {:?} is not held through this object; release the one that acquired it",
                self.name()
            )
        };
        if self.release_latest(py) { Ok(()) } else { Err(invalid(py, reason())) }
    }

    fn __enter__<'py>(this: Bound<'py, Self>) -> PyResult<Bound<'py, Self>> {
        if !Self::acquire(&this, None)? {
            this.get()._time_out(this.py())?;
        }
        Ok(this)
    }

    #[pyo3(signature = (*_details))]
    fn __exit__(&self, py: Python<'_>, _details: &Bound<'_, PyTuple>) {
        self.release_latest(py);
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        let options = PyDict::new(py);
        options.set_item("limit", self.limit)?;
        options.set_item("timeout", self.timeout)?;
        self.opened.reduce("semaphore", options)
    }

    fn __repr__(&self, py: Python<'_>) -> String {
        self.opened.describe(py, "Lock")
    }
}
