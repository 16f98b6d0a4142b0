//! The queue as Python sees it.

use std::sync::Arc;
use std::time::Duration;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use super::job::Origin;
use super::waiting::wait;
use super::{FailedJob, Job, Object, Opened};
use crate::codec::{Format, Values};
use crate::database::Database;
use crate::failure::invalid;
use crate::futures::{Future, IsOver};
use crate::handle::{parse_durability, parse_timeout};
use crate::table::release_to_copy;
use crate::times::parse_time;
use crate::transaction::Transaction;
use crate::{gil, greenlets, reports};

/// The arguments of `Database.queue`.
#[derive(IntoPyObjectRef)]
pub struct QueueSettings {
    pub lease: Option<Py<PyAny>>,
    pub max_attempts: Option<i128>,
    pub durability: Option<String>,
}

/// Jobs that any process may push, each of which one consumer at a time may claim. Made by `Database.queue`.
#[pyclass(module = "latchwork", frozen, generic, weakref)]
pub struct Queue {
    opened: Opened<latchwork::Queue>,
    format: Format,
    origin: Arc<Origin>,
    settings: QueueSettings,
}

impl Queue {
    pub fn open(
        database: &Bound<'_, Database>,
        name: &str,
        values: Values,
        settings: QueueSettings,
    ) -> PyResult<Self> {
        let py = database.py();
        let format = Format::of_values(values);
        let durability = settings.durability.as_ref().map(|name| parse_durability(py, name)).transpose()?;
        let lease = settings.lease.as_ref().map(|lease| parse_time("lease", lease.bind(py))).transpose()?;
        let count = |count| {
            u32::try_from(count)
                .map_err(|_| invalid(py, format!("`max_attempts` is {count}; use from 1 to {}", u32::MAX)))
        };
        let max_attempts = settings.max_attempts.map(count).transpose()?;
        let configure = |mut queue: latchwork::Queue| {
            if let Some(durability) = durability {
                queue = queue.with_durability(durability);
            }
            if let Some(lease) = lease {
                queue = queue.with_lease(lease)?;
            }
            max_attempts.map_or(Ok(queue.clone()), |count| queue.with_max_attempts(count))
        };
        let opened = Opened::new(database, name, |db| db.queue_with(name, configure))?;
        let origin =
            Origin { handle: Arc::clone(opened.handle()), queue: name.into(), codec: format.values.clone() };
        Ok(Self { opened, format, origin: Arc::new(origin), settings })
    }
}

fn with_lease(queue: &latchwork::Queue, lease: Option<Duration>) -> latchwork::Result<latchwork::Queue> {
    lease.map_or_else(|| Ok(queue.clone()), |lease| queue.with_lease(lease))
}

#[pymethods]
impl Queue {
    /// The queue's name.
    #[getter]
    fn name(&self) -> &str {
        &self.opened.name
    }

    /// Add a job, and return its id. With a transaction `tx`, it is added if that commits.
    ///
    /// delay: it is ready only after so many seconds.
    /// priority: ready jobs of a higher one are claimed first.
    #[pyo3(signature = (value, /, tx=None, *, delay=None, priority=0))]
    fn push(
        &self,
        py: Python<'_>,
        value: &Object<'_>,
        tx: Option<&Bound<'_, Transaction>>,
        delay: Option<&Object<'_>>,
        priority: i128,
    ) -> PyResult<u64> {
        let value = self.format.value(value)?;
        let delay = delay.map_or(Ok(Duration::ZERO), |delay| parse_time("delay", delay))?;
        let priority = i32::try_from(priority).map_err(|_| {
            invalid(py, format!("`priority` is {priority}; use from {} to {}", i32::MIN, i32::MAX))
        })?;
        let push = |queue: &latchwork::Queue, transaction: Option<&mut latchwork::Transaction>| {
            release_to_copy(value.len());
            let job = queue.new_job(&*value).delay(delay).priority(priority);
            transaction.map_or_else(|| job.push(), |transaction| job.push_in(transaction))
        };
        match tx {
            None => self.opened.write(py, |queue| push(queue, None)),
            Some(tx) => {
                tx.get().lend(py, |transaction| self.opened.call(py, |queue| push(queue, Some(transaction))))
            }
        }
    }

    /// Take the first ready job of the highest priority. Sleep until there is one, or return None after `timeout` seconds.
    ///
    /// lease: the seconds after which the claim ends by itself, in place of the queue's.
    #[pyo3(signature = (timeout=None, *, lease=None))]
    fn claim(&self, py: Python<'_>, timeout: Option<f64>, lease: Option<&Object<'_>>) -> PyResult<Py<PyAny>> {
        let timeout = parse_timeout(py, timeout)?;
        if self.opened.handle().is_copy {
            // The claim must not outlast the task that was sent this copy.
            gil::dispose(py, self.opened.handle().close_keepers(py));
        }
        if greenlets::would_hold_others_up(py, timeout)? {
            return greenlets::wait_for(py, self._begin_claim(py, None, lease)?, timeout).map(Bound::unbind);
        }
        let lease = lease.map(|lease| parse_time("lease", lease)).transpose()?;
        let claimed =
            wait(py, &self.opened, timeout, |queue| with_lease(queue, lease)?.begin_claim(), |job| job)?;
        claimed.map(|job| Job::new(py, &self.origin, job.into_job())).into_py_any(py)
    }

    /// `claim`, as a future. `timeout` is only checked.
    fn _begin_claim(
        &self,
        py: Python<'_>,
        timeout: Option<f64>,
        lease: Option<&Object<'_>>,
    ) -> PyResult<Future> {
        parse_timeout(py, timeout)?;
        let (lease, origin) =
            (lease.map(|lease| parse_time("lease", lease)).transpose()?, Arc::clone(&self.origin));
        let queue = self.opened.call(py, |queue| with_lease(queue, lease))?;
        let claim = |is_over: IsOver| async move { queue.claim_until(move || is_over.get()).await };
        Future::of_wait(py, self.opened.handle(), claim, move |py, job| {
            Ok(job.map(|job| Job::new(py, &origin, job)))
        })
    }

    /// Return the jobs that have had all their attempts, the oldest first, and at most `limit` of them.
    #[pyo3(signature = (limit=None))]
    fn failed(&self, py: Python<'_>, limit: Option<usize>) -> PyResult<Vec<FailedJob>> {
        let jobs: Vec<_> = self.opened.write(py, |queue| {
            gil::release();
            queue.failed()?.take(limit.unwrap_or(usize::MAX)).collect()
        })?;
        Ok(jobs.iter().map(|job| FailedJob::new(py, &self.origin, job)).collect())
    }

    /// Make the failed job with this `id` ready, with all its attempts before it. Return whether there is one.
    #[pyo3(signature = (id, /))]
    fn retry(&self, py: Python<'_>, id: u64) -> PyResult<bool> {
        self.opened.write(py, |queue| queue.retry(id))
    }

    /// Delete the failed job with this `id`. Return whether there is one.
    #[pyo3(signature = (id, /))]
    fn discard(&self, py: Python<'_>, id: u64) -> PyResult<bool> {
        self.opened.write(py, |queue| queue.discard(id))
    }

    /// Delete every job, in one commit, even those that are claimed.
    fn clear(&self, py: Python<'_>) -> PyResult<()> {
        self.opened.write(py, |queue| {
            gil::release();
            queue.clear()
        })
    }

    /// Count the jobs, by reading a short row of each.
    fn stat<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let stats = self.opened.call(py, |queue| {
            gil::release();
            queue.stats()
        })?;
        reports::queue(py, &stats)
    }

    /// For huey's `pending`: the bytes of the ready jobs, in order.
    fn _ready_values(&self, py: Python<'_>, limit: Option<usize>) -> PyResult<Vec<Vec<u8>>> {
        self.opened.call(py, |queue| {
            gil::release();
            queue.ready_values(limit.unwrap_or(usize::MAX))
        })
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        let options = (&self.settings).into_pyobject(py)?;
        options.set_item("values", self.format.values.as_argument(py)?)?;
        self.opened.reduce("queue", options)
    }

    fn __repr__(&self, py: Python<'_>) -> String {
        self.opened.describe(py, "Queue")
    }
}
