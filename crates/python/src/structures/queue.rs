//! The queue as Python sees it.

use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use super::job::Unseen;
use super::waiting::wait;
use super::{FailedJob, Job, Object, Opened};
use crate::codec::Format;
use crate::database::Database;
use crate::failure::invalid;
use crate::handle::{parse_durability, parse_timeout};
use crate::table::release_to_copy;
use crate::times::parse_time;
use crate::transaction::Transaction;
use crate::{gil, reports};

/// The arguments of `Database.queue`.
#[derive(IntoPyObjectRef)]
pub struct QueueSettings {
    pub values: String,
    pub lease: Option<Py<PyAny>>,
    pub max_attempts: Option<i128>,
    pub durability: Option<String>,
}

/// Jobs that any process may push, each of which one consumer at a time may claim. Made by `Database.queue`.
#[pyclass(module = "latchwork", frozen, generic, weakref)]
pub struct Queue {
    opened: Opened<latchwork::Queue>,
    format: Format,
    settings: QueueSettings,
}

impl Queue {
    pub fn open(database: &Bound<'_, Database>, name: &str, settings: QueueSettings) -> PyResult<Self> {
        let py = database.py();
        let format = Format::parse(py, "bytes", &settings.values)?;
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
        Ok(Self { opened, format, settings })
    }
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
    fn claim(
        &self,
        py: Python<'_>,
        timeout: Option<f64>,
        lease: Option<&Object<'_>>,
    ) -> PyResult<Option<Job>> {
        let lease = lease.map(|lease| parse_time("lease", lease)).transpose()?;
        let begin = |queue: &latchwork::Queue| match lease {
            Some(lease) => queue.with_lease(lease)?.begin_claim(),
            None => queue.begin_claim(),
        };
        let claimed = wait(py, &self.opened, parse_timeout(py, timeout)?, begin, Unseen::new)?;
        Ok(claimed.map(|job| Job::new(py, self.opened.handle(), job, self.format.values)))
    }

    /// Return the jobs that have had all their attempts, the oldest first, and at most `limit` of them.
    #[pyo3(signature = (limit=None))]
    fn failed(&self, py: Python<'_>, limit: Option<usize>) -> PyResult<Vec<FailedJob>> {
        let jobs: Vec<_> = self.opened.write(py, |queue| {
            gil::release();
            queue.failed()?.take(limit.unwrap_or(usize::MAX)).collect()
        })?;
        Ok(jobs.iter().map(|job| FailedJob::new(py, job, self.format.values)).collect())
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

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        self.opened.reduce("queue", (&self.settings).into_pyobject(py)?)
    }

    fn __repr__(&self, py: Python<'_>) -> String {
        self.opened.describe(py, "Queue")
    }
}
