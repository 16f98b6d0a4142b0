//! Caches, queues and locks, and what their Python objects have in common.

mod cache;
mod job;
mod lock;
mod queue;
mod waiting;

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

pub use cache::Cache;
pub use job::{FailedJob, Job};
pub use lock::Lock;
pub use queue::{Queue, QueueSettings};

use crate::codec::Place;
use crate::database::Database;
use crate::gil;
use crate::handle::Handle;
use crate::imports::imports;
use crate::resource::Resource;

type Object<'py> = Bound<'py, PyAny>;

/// One of the library's structures, and how it was opened.
pub struct Opened<T> {
    database: Py<Database>,
    name: String,
    /// The `Arc` makes a call's clone of it cheap.
    inner: Resource<Arc<T>>,
}

impl<T: Send + Sync + 'static> Opened<T> {
    /// `open` may commit.
    fn new(
        database: &Bound<'_, Database>,
        name: &str,
        open: impl FnOnce(&latchwork::Db) -> latchwork::Result<T> + Send,
    ) -> PyResult<Self> {
        let (py, handle) = (database.py(), database.get().handle());
        let inner = Arc::new(handle.write(py, |db| Ok(open(db)?))?);
        Ok(Self {
            database: database.clone().unbind(),
            name: name.into(),
            inner: handle.registry.keep(py, inner),
        })
    }

    fn handle(&self) -> &Arc<Handle> {
        self.database.get().handle()
    }

    fn place(&self, noun: &'static str) -> Place<'_> {
        Place { path: &self.handle().path, noun, name: &self.name }
    }

    /// Runs `work` as a [`gil::call`].
    #[inline]
    fn call<R>(&self, py: Python<'_>, work: impl FnOnce(&T) -> latchwork::Result<R> + Send) -> PyResult<R> {
        let inner = self.inner.get(py)?;
        gil::call(py, move || Ok(work(&inner)?))
    }

    /// [`call`](Self::call), for work that may commit.
    #[inline]
    fn write<R>(&self, py: Python<'_>, work: impl FnOnce(&T) -> latchwork::Result<R> + Send) -> PyResult<R> {
        let caller = self.handle().before_commit(py)?;
        let inner = self.inner.get(py)?;
        self.handle().commit_as(py, caller, move || Ok(work(&inner)?))
    }

    /// How another process opens it: by this `method` of the database, with these `options`.
    fn reduce<'py>(&self, method: &str, options: Bound<'py, PyDict>) -> PyResult<Bound<'py, PyTuple>> {
        let py = options.py();
        (&imports(py).reopen_structure, (&self.database, method, &self.name, options)).into_pyobject(py)
    }

    fn describe(&self, py: Python<'_>, class: &str) -> String {
        self.handle().describe(py, class, &self.name)
    }
}
