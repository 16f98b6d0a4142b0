//! Jobs as Python sees them. A value is decoded only when it is asked for, so that a job whose value is not in its
//! queue's format can still be acknowledged, given back or listed.

use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyInt};

use super::Object;
use crate::codec::{Codec, Place};
use crate::gil;
use crate::handle::Handle;
use crate::resource::Resource;
use crate::times::parse_time;
use crate::transaction::Transaction;

/// The queue that a job is of.
pub struct Origin {
    pub handle: Arc<Handle>,
    pub queue: String,
    pub codec: Codec,
}

struct Facts {
    id: u64,
    attempts: u32,
    value: Py<PyBytes>,
    origin: Arc<Origin>,
}

impl Facts {
    fn value<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        let Origin { handle, queue, codec } = &*self.origin;
        if let Codec::Bytes = codec {
            return Ok(self.value.bind(py).clone().into_any());
        }
        let place = Place { path: &handle.path, noun: "queue", name: queue };
        place.decode(py, codec, self.value.as_bytes(py), || PyInt::new(py, self.id).into_any())
    }

    fn describe(&self, class: &str) -> String {
        format!("<latchwork.{class} {}, attempt {}>", self.id, self.attempts)
    }
}

/// A claim on one job. Made by `Queue.claim`.
///
/// The claim lasts until the job is acknowledged or given back, its lease ends, or this process dies or
/// closes the database. From then on each method raises ClaimLostError, or after a close ClosedError.
#[pyclass(module = "latchwork", frozen, generic)]
pub struct Job {
    facts: Facts,
    claim: Resource<Arc<latchwork::Job>>,
}

impl Job {
    pub fn new(py: Python<'_>, origin: &Arc<Origin>, mut job: latchwork::Job) -> Self {
        let value = PyBytes::new(py, &job.take_value()).unbind();
        let facts = Facts { id: job.id(), attempts: job.attempts(), value, origin: Arc::clone(origin) };
        Self { facts, claim: origin.handle.registry.keep(py, Arc::new(job)) }
    }

    fn write(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&latchwork::Job) -> latchwork::Result<()> + Send,
    ) -> PyResult<()> {
        let handle = &self.facts.origin.handle;
        let caller = handle.before_commit(py)?;
        let job = self.claim.get(py)?;
        handle.commit_as(py, caller, move || Ok(work(&job)?))
    }
}

#[pymethods]
impl Job {
    /// What its push returned.
    #[getter]
    fn id(&self) -> u64 {
        self.facts.id
    }

    /// What was pushed.
    #[getter]
    fn value<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        self.facts.value(py)
    }

    /// How often it has been claimed, counting this claim.
    #[getter]
    fn attempts(&self) -> u32 {
        self.facts.attempts
    }

    /// Delete the job, which is done.
    ///
    /// With a transaction `tx`, that happens if and only if it commits. If the claim has ended by then,
    /// the commit raises ClaimLostError, and writes nothing.
    #[pyo3(signature = (tx=None))]
    fn ack(&self, py: Python<'_>, tx: Option<&Bound<'_, Transaction>>) -> PyResult<()> {
        let Some(tx) = tx else { return self.write(py, latchwork::Job::ack) };
        tx.get().lend(py, |transaction| {
            let job = self.claim.get(py)?;
            gil::call(py, move || Ok(job.ack_in(transaction)?))
        })
    }

    /// Give the job back unfinished, to be ready after `delay` seconds. After its last attempt, it is kept aside as failed.
    #[pyo3(signature = (delay=None))]
    fn release(&self, py: Python<'_>, delay: Option<&Object<'_>>) -> PyResult<()> {
        let delay = delay.map_or(Ok(Duration::ZERO), |delay| parse_time("delay", delay))?;
        self.write(py, |job| job.release(delay))
    }

    /// Have the lease end so many seconds from now.
    fn extend(&self, py: Python<'_>, lease: &Object<'_>) -> PyResult<()> {
        let lease = parse_time("lease", lease)?;
        self.write(py, |job| job.extend(lease))
    }

    fn __repr__(&self) -> String {
        self.facts.describe("Job")
    }
}

/// A job that has had all its attempts. Made by `Queue.failed`.
#[pyclass(module = "latchwork", frozen, generic)]
pub struct FailedJob(Facts);

impl FailedJob {
    pub fn new(py: Python<'_>, origin: &Arc<Origin>, job: &latchwork::FailedJob) -> Self {
        Self(Facts {
            id: job.id,
            attempts: job.attempts,
            value: PyBytes::new(py, &job.value).unbind(),
            origin: Arc::clone(origin),
        })
    }
}

#[pymethods]
impl FailedJob {
    /// What its push returned, and `Queue.retry` takes.
    #[getter]
    fn id(&self) -> u64 {
        self.0.id
    }

    /// What was pushed.
    #[getter]
    fn value<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        self.0.value(py)
    }

    /// How often it was claimed.
    #[getter]
    fn attempts(&self) -> u32 {
        self.0.attempts
    }

    fn __repr__(&self) -> String {
        self.0.describe("FailedJob")
    }
}
