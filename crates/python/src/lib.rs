//! The native part of the Python package. Doc comments on Python's objects are their docstrings.
//!
//! Every call into the library goes through [`gil::call`], and everything that keeps a database
//! attached lives in a [`resource::Resource`].
#![deny(unsafe_code)]

mod codec;
mod database;
mod failure;
mod gil;
mod handle;
mod iterator;
mod reports;
mod resource;
mod scope;
mod snapshot;
mod source;
mod table;
mod transaction;
mod watcher;

use pyo3::prelude::*;

#[pymodule(gil_used = true)]
mod _latchwork {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{
        database::{Database, open},
        scope::Scope,
        snapshot::Snapshot,
        table::Table,
        transaction::Transaction,
        watcher::Watcher,
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        latchwork::before_blocking(crate::gil::release);
        crate::failure::classes(module.py())?;
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}
