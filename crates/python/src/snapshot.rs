//! Snapshots.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::resource::Resource;
use crate::scope::Scope;
use crate::source::Source;
use crate::table::Table;

/// Every table as it was at one moment, for reading. It holds no writer up.
#[pyclass(module = "latchwork", frozen, mapping, extends = Scope)]
pub struct Snapshot(Arc<Resource<latchwork::Snapshot>>);

impl Snapshot {
    pub fn take<'py>(py: Python<'py>, main: &Table) -> PyResult<Bound<'py, Self>> {
        let snapshot = main.handle.call(py, |db| Ok(db.snapshot()?))?;
        let snapshot = Arc::new(main.handle.registry.keep(py, snapshot));
        let main = main.seen_through(Source::Snapshot(Arc::clone(&snapshot)));
        Bound::new(py, Scope::over(main).add_subclass(Self(snapshot)))
    }
}

#[pymethods]
impl Snapshot {
    /// End the snapshot, so that the old versions which it sees can go.
    fn close(&self, py: Python<'_>) {
        self.0.end(py);
    }

    fn __enter__<'py>(this: Bound<'py, Self>) -> Bound<'py, Self> {
        this
    }

    #[pyo3(signature = (*_details))]
    fn __exit__(&self, py: Python<'_>, _details: &Bound<'_, PyTuple>) {
        self.close(py);
    }
}
