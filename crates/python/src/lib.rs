//! The native part of the Python package. Doc comments on Python's objects are their docstrings.
//!
//! Every call into the library that may block goes through [`gil`], and everything that keeps a database
//! attached lives in a [`resource::Resource`]. Every call of Python code goes through [`callback`].
#![deny(unsafe_code)]

mod buffer;
mod callback;
mod changes;
mod codec;
mod database;
mod events;
mod failure;
mod fork;
mod futures;
mod gil;
mod greenlets;
mod handle;
mod imports;
mod interpreter;
mod iterator;
mod json;
mod path;
mod reports;
mod resource;
mod scope;
mod snapshot;
mod source;
mod structures;
mod table;
mod times;
mod transaction;
mod tuples;
mod watcher;

use pyo3::prelude::*;

#[pymodule(gil_used = true)]
fn _latchwork(module: &Bound<'_, PyModule>) -> PyResult<()> {
    interpreter::check(module.py())?;
    latchwork::before_blocking(gil::release);
    latchwork::identify_tasks(|| gil::caller().0);
    module.add_class::<changes::Commit>()?;
    module.add_class::<changes::Feed>()?;
    module.add_class::<database::Database>()?;
    module.add_function(wrap_pyfunction!(database::open, module)?)?;
    module.add_class::<futures::Bell>()?;
    module.add_class::<futures::Future>()?;
    module.add_function(wrap_pyfunction!(futures::unblock, module)?)?;
    module.add_class::<iterator::Entries>()?;
    module.add_class::<transaction::AsyncAttempts>()?;
    module.add_class::<scope::Scope>()?;
    module.add_class::<snapshot::Snapshot>()?;
    module.add_class::<structures::Cache>()?;
    module.add_class::<structures::FailedJob>()?;
    module.add_class::<structures::Job>()?;
    module.add_class::<structures::Lock>()?;
    module.add_class::<structures::Queue>()?;
    module.add_class::<table::Table>()?;
    module.add_class::<transaction::Transaction>()?;
    module.add_class::<watcher::Watcher>()?;
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    // Only now, since the package's Python modules import the names above.
    imports::load(module.py())?;
    events::install();
    fork::install(module.py())?;
    let sync = wrap_pyfunction!(sync_before_exit, module.py())?;
    module.py().import("latchwork._workers")?.call_method1("install", (sync,)).map(drop)
}

#[pyfunction]
fn sync_before_exit(py: Python<'_>) -> PyResult<()> {
    gil::call(py, || {
        latchwork::sync_before_exit();
        Ok(())
    })
}
